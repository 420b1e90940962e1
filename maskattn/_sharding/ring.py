"""A backend for sequences that are split over devices. It takes a spread problem (see `blocks`).

Where the same mesh axes split queries and keys, K and V go round a ring, and each step starts to
pass them on before it works on them. Where other axes split the keys, they stay, and the partial
results are summed.

All that a step sends is joined into one *parcel*. XLA keeps one collective in flight, so of several
transfers only one would overlap the kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._problem import Backend, Cotangent, Gradients, Problem
from maskattn._sharding import blocks
from maskattn._sharding.blocks import Merged, Tokens
from maskattn._sharding.layout import Axes, differentiated
from maskattn._sharding.manual import untyped
from maskattn._softmax import Base, Softmax, by_row
from maskattn._tile import Index, maybe, pad_to, round_up

type _Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Gradients are this device's share: the caller sums those of arrays that devices share."""

    backend: Backend
    mesh_axes: Axes  # All of them, in the mesh's order.
    query_axes: Axes
    key_axes: Axes
    balanced: bool = False

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        if not self.key_axes:
            return self.backend.forward(self._with_local_queries(problem))
        keys_only = dataclasses.replace(problem, sinks=None)  # A sink joins once, at the end.
        merge_in = functools.partial(blocks.merge_in, self.backend)

        def work(step: Index, pair: _Pair, merged: Merged) -> Merged:
            for _, block in self._blocks(keys_only, step, pair):
                merged = blocks.unless_hidden(block, merge_in, merged)
            return merged

        def work_and_pass_on(step: jax.Array, carry: tuple[jax.Array, Merged]) -> Any:
            parcel, merged = carry
            return self._pass_on(parcel), work(step, _part(parcel, pair), merged)

        zeros = jnp.zeros((*problem.query.shape[:3], problem.value.shape[3]), problem.score_dtype)
        pair, merged = (problem.key, problem.value), (Softmax.start(zeros[..., 0], Base()), zeros)
        if last := self._steps() - 1:
            parcel, merged = lax.fori_loop(0, last, work_and_pass_on, (_join(pair), merged))
            pair = _part(parcel, pair)
        merged = work(last, pair, merged)
        softmax, weighted = merged if self._turns else _sum_over(self.key_axes, merged)
        sink = maybe(lambda x: x[..., 0].swapaxes(1, 2), problem.sinks)
        output = softmax.finish(weighted, sink).astype(problem.query.dtype)
        return output, softmax.log_sum_exp().swapaxes(1, 2)

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        if not self.key_axes:
            return self.backend.backward(self._with_local_queries(problem), cotangent, wanted)
        inputs, wide = differentiated(problem, wanted), problem.score_dtype

        def work(step: Index, pair: _Pair, sums: Gradients) -> tuple[_Pair, Gradients]:
            """Returns the gradients of `pair`, and adds the others to `sums`."""
            parts = []
            for keys, block in self._blocks(problem, step, pair):

                def run(block: Problem, carry: Any, keys: Tokens = keys) -> Any:
                    new = self.backend.backward(block, cotangent, wanted)
                    return (new.key, new.value), blocks.add_gradients(carry[1], new, keys)

                nothing = jnp.zeros_like(block.key), jnp.zeros_like(block.value)
                d_pair, sums = blocks.unless_hidden(block, run, (nothing, sums))
                parts.append(d_pair)
            return jax.tree.map(lambda *xs: jnp.concatenate(xs, 1).astype(wide), *parts), sums

        # Each entry of the bias's gradient comes from one block, so it needs no wider sum.
        scoring = {
            name: jnp.zeros(x.shape, x.dtype if name == "bias" else wide)
            for name, x in inputs.scoring.items()
        }
        sums = Gradients(jnp.zeros(problem.query.shape, wide), None, None, scoring)
        pair = problem.key, problem.value
        d_pair, sums = (
            self._circulate(work, pair, sums) if self._steps() > 1 else work(0, pair, sums)
        )
        gradients = dataclasses.replace(sums, key=d_pair[0], value=d_pair[1])
        return jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, inputs)

    def _circulate(self, work: Any, pair: _Pair, sums: Gradients) -> tuple[_Pair, Gradients]:
        """All the steps of a backward pass, after which each pair's gradients are back home.

        They follow the pair one step behind, so that they too travel while the kernel works. The
        parcel has their wide dtype, and holds the pair's bits, on which it does no arithmetic.
        """
        dtype, wide = pair[0].dtype, sums.query.dtype
        multiple = wide.itemsize // dtype.itemsize
        key_bits, value_bits = (
            pad_to(x, 3, round_up(x.shape[3], multiple)).view(wide) for x in pair
        )
        bits = key_bits, value_bits
        cut = key_bits.shape[3] + value_bits.shape[3]

        def work_and_pass_on(step: jax.Array, carry: tuple[jax.Array, Gradients]) -> Any:
            parcel, sums = carry
            arrived = self._pass_on(parcel)
            held = jax.tree.map(
                lambda x, y: x.view(dtype)[..., : y.shape[3]], _part(parcel, bits), pair
            )
            d_pair, sums = work(step, held, sums)
            return _join((arrived[..., :cut], arrived[..., cut:] + _join(d_pair))), sums

        start = _join((_join(bits), jnp.zeros_like(_join(pair), wide))), sums
        parcel, sums = lax.fori_loop(0, self._steps(), work_and_pass_on, start)
        return _part(self._pass_on(parcel[..., cut:].astype(dtype)), pair), sums

    @property
    def _turns(self) -> bool:
        return self.key_axes == self.query_axes

    def _steps(self) -> int:
        return lax.axis_size(self.key_axes) if self._turns else 1

    def _pass_on(self, parcel: jax.Array) -> jax.Array:
        # `ppermute` numbers devices in the order of the mesh's axes, whatever the ring's is.
        axes = tuple(name for name in self.mesh_axes if name in self.key_axes)
        numbers = np.arange(self._steps()).reshape([lax.axis_size(name) for name in axes])
        ring = numbers.transpose([axes.index(name) for name in self.key_axes]).ravel().tolist()
        return untyped(lax.ppermute(parcel, axes, list(zip(ring, ring[1:] + ring[:1]))))

    def _tokens(self, axes: Axes, length: int, step: Index = 0) -> Tokens:
        """The tokens that were `step` devices back at the start."""
        if not axes:
            return Tokens((0,), length)
        count = lax.axis_size(axes)
        device = (untyped(lax.axis_index(axes)) - jnp.int32(step)) % count
        return Tokens.of(device, count, length, self.balanced)

    def _with_local_queries(self, problem: Problem) -> Problem:
        queries = self._tokens(self.query_axes, problem.queries)
        return blocks.block(
            problem, queries, Tokens((0,), problem.keys), problem.key, problem.value
        )

    def _blocks(
        self, problem: Problem, step: Index, pair: _Pair
    ) -> Iterator[tuple[Tokens, Problem]]:
        queries = self._tokens(self.query_axes, problem.queries)
        keys = self._tokens(self.key_axes, problem.keys, step)
        parts = keys.runs() if blocks.needs_single_runs(problem) else [keys]
        for part, key, value in zip(parts, *(jnp.split(x, len(parts), 1) for x in pair)):
            yield part, blocks.block(problem, queries, part, key, value)


def _join(pair: _Pair) -> jax.Array:
    return jnp.concatenate(pair, axis=3)


def _part(joined: jax.Array, like: _Pair) -> _Pair:
    key, value = (x.shape[3] for x in like)
    return joined[..., :key], joined[..., key : key + value]


def _sum_over(axes: Axes, merged: Merged) -> Merged:
    softmax, weighted = merged
    maximum = untyped(lax.pmax(softmax.maximum, axes))
    rescale = softmax.base.exp(softmax.maximum - maximum)
    shares = softmax.total * rescale, weighted * by_row(rescale, weighted)
    total, weighted = untyped(lax.psum(shares, axes))
    return Softmax(maximum, total, softmax.base), weighted
