"""A backend for sequences that are split over devices.

It takes one device's Q, K and V, with operands that have that device's queries and all keys. Where
the same mesh axes split queries and keys, K and V go round a ring, and each step starts to pass
them on before it works on them. Where other axes split the keys, they stay, and the partial
results are summed.

All that a step sends is joined into one *parcel*. XLA keeps one collective in flight, so of several
transfers only one would overlap the kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._base.arrays import Index, pad_to, round_up
from maskattn._base.records import map_axis, maybe
from maskattn._math.merge import RunningMerge
from maskattn._math.softmax import OnlineSoftmax
from maskattn._problem import subproblems
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import (
    AttentionResults,
    Gradients,
    JvpBackend,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
)
from maskattn._sharding.layout import Axes
from maskattn._sharding.manual import untyped

type _Pair = tuple[jax.Array, jax.Array]  # K and V, or their gradients.


@dataclasses.dataclass(frozen=True)
class Ring:
    """Gradients are this device's share: the caller sums those of arrays that devices share."""

    backend: JvpBackend
    mesh_axes: Axes  # All of them, in the mesh's order.
    query_axes: Axes
    key_axes: Axes
    zigzag: bool = False

    def forward(self, problem: Problem) -> AttentionResults:
        pair = problem.source.key, problem.source.value
        if not self.key_axes:
            return self.backend.forward(self._block(problem, 0, pair))

        def work(step: Index, pair: _Pair, merged: RunningMerge) -> RunningMerge:
            return subproblems.merge_in(self.backend, self._block(problem, step, pair), merged)

        def work_and_pass_on(step: jax.Array, carry: tuple[jax.Array, RunningMerge]) -> tuple:
            parcel, merged = carry
            return self._pass_on(parcel), work(step, _part(parcel, pair), merged)

        merged = subproblems.start_merge(problem)
        if last := self._steps() - 1:
            parcel, merged = lax.fori_loop(0, last, work_and_pass_on, (_join(pair), merged))
            pair = _part(parcel, pair)
        merged = work(last, pair, merged)
        merged = merged if self._turns else self._summed(merged)
        return problem.fill_failed(
            subproblems.finish_merge(problem, merged)
        )  # Blocks may have been skipped.

    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        def work(step: Index, pairs: tuple[_Pair, _Pair | None]) -> AttentionResults:
            keys = self._runs(self.key_axes, problem.keys, step) if self.key_axes else None
            source = maybe(lambda pair: problem.source.with_storage(*pair), pairs[1])
            terms = direction.terms if keys is None else map_axis(keys.take, "s", direction.terms)
            moved = dataclasses.replace(direction, source=source, terms=terms)
            return self.backend.tangent(self._block(problem, step, pairs[0]), moved)

        def pass_on_and_work(
            step: jax.Array, carry: tuple[Any, AttentionResults]
        ) -> tuple[Any, AttentionResults]:
            pairs = jax.tree.map(self._pass_on, carry[0])
            return pairs, jax.tree.map(jnp.add, carry[1], work(step, pairs))

        pair_of = lambda source: (source.key, source.value)
        pairs = pair_of(problem.source), maybe(pair_of, direction.source)
        sums = work(0, pairs)
        if self.key_axes and self._turns:
            return lax.fori_loop(1, self._steps(), pass_on_and_work, (pairs, sums))[1]
        return untyped(lax.psum(sums, self.key_axes))

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        pair, wide = (problem.source.key, problem.source.value), problem.score_dtype
        if not self.key_axes:
            return self.backend.backward(self._block(problem, 0, pair), cotangent, wanted)
        types, axes = wanted.types(problem, cotangent.batch), wanted.axes(problem)
        but_the_pair = lambda x: dataclasses.replace(x, key=None, value=None)
        no_pair = jnp.zeros_like(types.key), jnp.zeros_like(types.value)

        def work(step: Index, pair: _Pair, sums: Gradients) -> tuple[_Pair, Gradients]:
            """Returns the gradients of `pair`, and adds the others to `sums`."""
            block = self._block(problem, step, pair)
            keys = self._runs(self.key_axes, problem.keys, step)

            def run(carry: tuple[_Pair, Gradients]) -> tuple[_Pair, Gradients]:
                new = self.backend.backward(block, cotangent, wanted)
                added = subproblems.add_along(
                    carry[1], but_the_pair(new), but_the_pair(axes), "s", keys
                )
                return (new.key, new.value), added

            return subproblems.skip_if_masked(block, run, (no_pair, sums))

        def zeros(x: jax.Array, names: str) -> jax.Array:
            """An entry for one key comes from one block, so it needs no wider sum."""
            return jnp.zeros(x.shape, x.dtype if names[-1] == "s" and x.shape[-1] > 1 else wide)

        sums = jax.tree.map(zeros, but_the_pair(types), but_the_pair(axes))
        if self._steps() > 1:
            d_pair, sums = self._circulate(work, pair, no_pair, sums)
        else:
            d_pair, sums = work(0, pair, sums)
        gradients = dataclasses.replace(sums, key=d_pair[0], value=d_pair[1])
        return jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, types)

    def for_reference(self, problem: Problem) -> tuple[Problem, lax.PrecisionLike]:
        def gathered(x: jax.Array) -> jax.Array:
            axis = x.ndim - 3
            parts = lax.all_gather(x, self.key_axes, axis=axis)
            if not self.zigzag:
                return lax.collapse(parts, axis, axis + 2)
            early, late = jnp.split(parts, 2, axis + 1)
            return lax.collapse(
                jnp.concatenate([early, jnp.flip(late, axis)], axis), axis, axis + 2
            )

        source, count = problem.source, lax.axis_size(self.query_axes)
        if self.key_axes:
            source = source.with_storage(gathered(source.key), gathered(source.value))
        queries = TokenRuns.of(lax.axis_index(self.query_axes), count, problem.queries, self.zigzag)
        whole = subproblems.at_tokens(dataclasses.replace(problem, source=source), queries, None)
        return self.backend.for_reference(whole)

    def _circulate(
        self,
        work: Callable[[Index, _Pair, Gradients], tuple[_Pair, Gradients]],
        pair: _Pair,
        no_pair: _Pair,
        sums: Gradients,
    ) -> tuple[_Pair, Gradients]:
        """All the steps of a backward pass, after which each pair's gradients are back home.

        They follow the pair one step behind, so that they too travel while the kernel works. The
        parcel has their wide dtype, and holds the pair's bits, on which it does no arithmetic.
        """
        dtype, wide = pair[0].dtype, sums.query.dtype
        multiple = wide.itemsize // dtype.itemsize
        key, value = (pad_to(x, -1, round_up(x.shape[-1], multiple)).view(wide) for x in pair)
        cut = _join((key, value)).shape[-1]

        def work_and_pass_on(step: jax.Array, carry: tuple[jax.Array, Gradients]) -> tuple:
            parcel, sums = carry
            arrived, bits = self._pass_on(parcel), _part(parcel, (key, value))
            held = jax.tree.map(lambda x, y: x.view(dtype)[..., : y.shape[-1]], bits, pair)
            d_pair, sums = work(step, held, sums)
            total = arrived[..., cut:] + _join(d_pair).astype(wide)
            return jnp.concatenate([arrived[..., :cut], total], -1), sums

        start = jnp.concatenate([_join((key, value)), _join(no_pair).astype(wide)], -1), sums
        parcel, sums = lax.fori_loop(0, self._steps(), work_and_pass_on, start)
        return _part(self._pass_on(parcel[..., cut:].astype(dtype)), no_pair), sums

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

    def _runs(self, axes: Axes, length: int, step: Index = 0) -> TokenRuns:
        """The tokens that were `step` devices back at the start."""
        count = lax.axis_size(axes)
        device = (untyped(lax.axis_index(axes)) - jnp.int32(step)) % count
        return TokenRuns.of(device, count, length, self.zigzag)

    def _block(self, problem: Problem, step: Index, pair: _Pair) -> Problem:
        queries = self._runs(self.query_axes, problem.queries) if self.query_axes else None
        keys = self._runs(self.key_axes, problem.keys, step) if self.key_axes else None
        problem = dataclasses.replace(problem, source=problem.source.with_storage(*pair))
        return subproblems.at_tokens(problem, queries, keys)

    def _summed(self, merged: RunningMerge) -> RunningMerge:
        own = merged.relative_to(untyped(lax.pmax(merged.softmax.row_max, self.key_axes)))
        sums = own.softmax.row_sum, own.accumulator, own.inexact_sum
        row_sum, accumulator, inexact_sum = untyped(lax.psum(sums, self.key_axes))
        max_logit = untyped(lax.pmax(merged.max_logit, self.key_axes))
        softmax = OnlineSoftmax(own.softmax.row_max, row_sum, own.softmax.mode)
        return RunningMerge(softmax, accumulator, inexact_sum, max_logit)


def _join(pair: _Pair) -> jax.Array:
    """Side by side, for each token and head. The batch axes of the two may differ."""
    flat = [jnp.moveaxis(x, (-3, -2), (0, 1)).reshape(*x.shape[-3:-1], -1) for x in pair]
    return jnp.concatenate(flat, -1)


def _part(joined: jax.Array, like: _Pair) -> _Pair:
    """Undoes `_join`."""
    parts, start = list[jax.Array](), 0
    for x in like:
        *batch, tokens, heads, features = x.shape
        stop = start + x.size // (tokens * heads)
        part = joined[..., start:stop].reshape(tokens, heads, *batch, features)
        parts, start = [*parts, jnp.moveaxis(part, (0, 1), (-3, -2))], stop
    return parts[0], parts[1]
