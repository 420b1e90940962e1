"""A backend for sequences that are split over devices. It takes a spread problem (see `blocks`).

Where the same mesh axes split queries and keys, K and V go round a ring, and each step starts to
pass them on before it works on them. Where other axes split the keys, they stay, and the partial
results are summed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _coverage
from maskattn._problem import Backend, Cotangent, Gradients, Problem
from maskattn._sharding import blocks
from maskattn._sharding.blocks import Tokens
from maskattn._sharding.layout import Axes, differentiated
from maskattn._sharding.manual import untyped
from maskattn._softmax import Base, Softmax, by_row
from maskattn._tile import Index, maybe

type _Pair = tuple[jax.Array, jax.Array]
type _Merged = tuple[Softmax, jax.Array]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Gradients are this device's share: the caller sums those of arrays that devices share."""

    backend: Backend
    query_axes: Axes
    key_axes: Axes
    balanced: bool = False

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        if not self.key_axes:
            return self.backend.forward(self._with_local_queries(problem))
        keys_only = dataclasses.replace(problem, sinks=None)  # A sink joins once, at the end.

        def work(step: Index, pair: _Pair, merged: _Merged) -> _Merged:
            for _, block in self._blocks(keys_only, step, pair):
                merged = _unless_hidden(block, self._merge_in, merged)
            return merged

        def work_and_pass_on(step: jax.Array, carry: tuple[_Pair, _Merged]) -> Any:
            return self._pass_on(carry[0]), work(step, *carry)

        zeros = jnp.zeros((*problem.query.shape[:3], problem.value.shape[3]), problem.score_dtype)
        carry = (problem.key, problem.value), (Softmax.start(zeros[..., 0], Base()), zeros)
        last = self._steps() - 1
        merged = work(last, *_loop(0, last, work_and_pass_on, carry))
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
                    return (new.key, new.value), _add_block(carry[1], new, keys)

                nothing = jnp.zeros_like(block.key), jnp.zeros_like(block.value)
                d_pair, sums = _unless_hidden(block, run, (nothing, sums))
                parts.append(d_pair)
            return jax.tree.map(lambda *xs: jnp.concatenate(xs, 1).astype(wide), *parts), sums

        def work_and_pass_on(step: jax.Array, carry: Any) -> Any:
            # The gradients of K and V follow one step behind, so that they too travel meanwhile.
            pair, d_pair, sums = carry
            pair_next, d_earlier = self._pass_on((pair, d_pair))
            d_pair, sums = work(step, pair, sums)
            return pair_next, jax.tree.map(jnp.add, d_earlier, d_pair), sums

        # Each entry of the bias's gradient comes from one block, so it needs no wider sum.
        scoring = {
            name: jnp.zeros(x.shape, x.dtype if name == "bias" else wide)
            for name, x in inputs.scoring.items()
        }
        sums = Gradients(jnp.zeros(problem.query.shape, wide), None, None, scoring)
        pair = problem.key, problem.value
        carry = self._pass_on(pair), *work(0, pair, sums)
        _, d_pair, sums = _loop(1, self._steps(), work_and_pass_on, carry)
        d_pair = self._pass_on(jax.tree.map(lambda x: x.astype(problem.key.dtype), d_pair))
        gradients = dataclasses.replace(sums, key=d_pair[0], value=d_pair[1])
        return jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, inputs)

    @property
    def _turns(self) -> bool:
        return self.key_axes == self.query_axes

    def _steps(self) -> int:
        return lax.axis_size(self.key_axes) if self._turns else 1

    def _pass_on[T](self, tree: T) -> T:
        count = self._steps()
        if count == 1:
            return tree
        neighbours = [(device, (device + 1) % count) for device in range(count)]
        return untyped(lax.ppermute(tree, self.key_axes, neighbours))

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

    def _merge_in(self, block: Problem, merged: _Merged) -> _Merged:
        """A step of the guarded softmax, in which a block is one key, and its lse the score."""
        output, lse = self.backend.forward(block)
        softmax, weight, rescale = merged[0].update(lse.swapaxes(1, 2)[..., None])
        return softmax, merged[1] * by_row(rescale, output) + weight * output.astype(weight.dtype)


def _loop[T](first: int, stop: int, body: Callable[[Any, T], T], carry: T) -> T:
    return carry if first >= stop else lax.fori_loop(first, stop, body, carry)


def _unless_hidden[T](block: Problem, run: Callable[[Problem, T], T], carry: T) -> T:
    """Launches nothing for a block in which no pair is visible."""
    if block.pattern is None:
        return run(block, carry)
    shown = _coverage.may_show_a_pair(block.pattern, block.queries, block.keys)
    return lax.cond(shown, lambda carry: run(block, carry), lambda carry: carry, carry)


def _add_block(sums: Gradients, new: Gradients, keys: Tokens) -> Gradients:
    scoring = {
        name: keys.put(x, new.scoring[name]) if name == "bias" else x + new.scoring[name]
        for name, x in sums.scoring.items()
    }
    return Gradients(sums.query + new.query.astype(sums.query.dtype), None, None, scoring)


def _sum_over(axes: Axes, merged: _Merged) -> _Merged:
    softmax, weighted = merged
    maximum = untyped(lax.pmax(softmax.maximum, axes))
    rescale = softmax.base.exp(softmax.maximum - maximum)
    shares = softmax.total * rescale, weighted * by_row(rescale, weighted)
    total, weighted = untyped(lax.psum(shares, axes))
    return Softmax(maximum, total, softmax.base), weighted
