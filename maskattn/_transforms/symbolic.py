"""Symbolic sizes, as `jax.export` has them: a loop hands the backend pieces of a fixed size.

Tiles, schedules and kernel grids need numbers. So a symbolic batch is run one entry at a time, and
a symbolic length one block at a time, whose results are merged as a ring's are.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from maskattn._backends.xla import XlaBackend
from maskattn._base.arrays import Index, Shape, cdiv, round_up
from maskattn._base.records import axes_of, map_axis, record
from maskattn._math.merge import RunningMerge
from maskattn._problem import ranges, subproblems
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import (
    AttentionResults,
    Backend,
    Gradients,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
)

CHUNK = 2048  # Tokens. The backend skips the tiles of a block that lie past the end.


@dataclasses.dataclass(frozen=True)
class AnySize:
    """Runs a backend on a problem whose batch sizes and lengths may be symbolic."""

    backend: Backend
    for_tangents: XlaBackend

    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        if _has_symbolic_length(problem) or any(map(is_symbolic_dim, direction.batch)):
            raise ValueError(
                "Forward mode needs fixed sizes, got a symbolic batch or length. Export with "
                'numbers for those, or pass implementation="reference".'
            )
        return self.for_tangents.tangent(problem, direction)

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        return problem, self.for_tangents.precision

    def forward(self, problem: Problem) -> AttentionResults:
        return self._looped(problem, problem.batch).forward(problem)

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        return self._looped(problem, cotangent.batch).backward(problem, cotangent, wanted)

    def _looped(self, problem: Problem, batch: Shape) -> Backend:
        backend = _ByBlock(self.backend) if _has_symbolic_length(problem) else self.backend
        for axis, size in enumerate(batch):
            backend = subproblems.BatchLoop(backend, axis) if is_symbolic_dim(size) else backend
        return backend


def piece(problem: Problem) -> Problem:
    """The shapes of what `AnySize` hands its backend."""

    def first(problem: Problem) -> Problem:
        for axis in (n for n, size in enumerate(problem.batch) if is_symbolic_dim(size)):
            problem = subproblems.batch_entry(problem, axis, jnp.int32(0))
        if _has_symbolic_length(problem):
            problem = _block(problem, _queries(problem, 0), _keys(problem, 0))
        return problem

    is_fixed = not any(map(is_symbolic_dim, (*problem.batch, problem.queries, problem.keys)))
    return problem if is_fixed else jax.eval_shape(first, problem)


def _has_symbolic_length(problem: Problem) -> bool:
    return is_symbolic_dim(problem.queries) or is_symbolic_dim(problem.keys)


@record
class _Overhanging(TokenRuns):
    """One run, which may reach past the end of its axis. It reads zeros there."""

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] == 1:
            return x
        return jnp.take(x, self.indices(), axis, mode="fill", fill_value=0)

    def add(self, x: jax.Array, entries: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] == 1:
            return x + entries
        at = (slice(None),) * axis + (self.indices(),)
        return x.at[at].add(entries, mode="drop", unique_indices=True)


def _nth(length: int, n: Index, size: int) -> _Overhanging:
    size = size if is_symbolic_dim(length) else length
    return _Overhanging((jnp.int32(n) * size,), size)


def _queries(problem: Problem, n: Index) -> _Overhanging:
    return _nth(problem.queries, n, CHUNK)


def _keys(problem: Problem, n: Index) -> _Overhanging:
    return _nth(problem.keys, n, round_up(CHUNK, problem.source.page_size or 1))


def _block(problem: Problem, queries: TokenRuns, keys: TokenRuns) -> Problem:
    """An ordinary problem, in which the tokens past either end are hidden."""
    end = lambda length: jnp.full((1,) * problem.query.ndim, length, jnp.int32)
    last_query = problem.coordinates.query_position(end(problem.queries))
    real = ranges.Range((ranges.QueriesBefore(last_query), ranges.KeysBefore(end(problem.keys))))
    pattern = ranges.intersect(problem.pattern, real)
    problem = dataclasses.replace(problem, source=problem.source.take(keys), pattern=pattern)
    return subproblems.at_tokens(map_axis(queries.take, "t", problem), queries, keys)


@dataclasses.dataclass(frozen=True)
class _ByBlock:
    backend: Backend

    def forward(self, problem: Problem) -> AttentionResults:
        def each_query_block(m: jax.Array, results: AttentionResults) -> AttentionResults:
            queries = _queries(problem, m)
            rows = map_axis(queries.take, "t", problem)

            def each_key_block(n: jax.Array, merged: RunningMerge) -> RunningMerge:
                block = _block(problem, queries, _keys(problem, n))
                return subproblems.merge_in(self.backend, block, merged)

            count = jnp.int32(cdiv(problem.keys, _keys(problem, 0).size))
            merged = lax.fori_loop(
                jnp.int32(0), count, each_key_block, subproblems.start_merge(rows)
            )
            add = lambda x, new, axes: queries.add(x, new, len(problem.batch) + axes.index("t"))
            return jax.tree.map(
                add, results, subproblems.finish_merge(rows, merged), axes_of(results)
            )

        start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), problem.result_types())
        count = jnp.int32(cdiv(problem.queries, _queries(problem, 0).size))
        results = lax.fori_loop(jnp.int32(0), count, each_query_block, start)
        return problem.fill_failed(results)  # Blocks may have been skipped.

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        columns, axes = cdiv(problem.keys, _keys(problem, 0).size), wanted.axes(problem)

        def each_query_block(m: jax.Array, sums: Gradients) -> Gradients:
            queries = _queries(problem, m)
            own = map_axis(queries.take, "t", cotangent)
            real = queries.indices() < problem.queries
            own = dataclasses.replace(own, guarded_lse=jnp.where(real, own.guarded_lse, jnp.inf))

            def each_key_block(n: jax.Array, sums: Gradients) -> Gradients:
                keys = _keys(problem, n)
                block = _block(problem, queries, keys)
                run = lambda: self.backend.backward(block, own, wanted)
                add = lambda sums: subproblems.add_along(sums, run(), axes, "sk", keys)
                return subproblems.skip_if_masked(block, add, sums)

            types = wanted.types(map_axis(queries.take, "t", problem), cotangent.batch)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
            new = lax.fori_loop(jnp.int32(0), jnp.int32(columns), each_key_block, zeros)
            return subproblems.add_along(sums, new, axes, "t", queries)

        rows = cdiv(problem.queries, _queries(problem, 0).size)
        return subproblems.sum_gradients(problem, cotangent.batch, wanted, rows, each_query_block)
