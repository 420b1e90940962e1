"""The symbolic sizes of `jax.export`: a loop gives the backend subproblems of a fixed size.

Tiles, schedules and kernel grids need concrete sizes. So a symbolic batch runs one entry at a time,
and a symbolic length one chunk at a time, with results merged by their lse.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from maskattn._backends.xla import XlaBackend
from maskattn._base.arrays import Index, Shape, cdiv, round_up
from maskattn._base.records import axes_of, map_axis, record
from maskattn._math.merge import RunningMerge
from maskattn._problem import ranges, subproblems
from maskattn._problem.backend import Backend, Gradients, JvpInputs, VjpInputs, WantedGradients
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import AttentionResults, Problem

CHUNK = 2048  # Tokens. The backend skips the tiles of a chunk that lie past the end.


@dataclasses.dataclass(frozen=True)
class SymbolicSizeBackend:
    """Wraps every backend, to add symbolic sizes and the tangent pass, which runs on "xla"."""

    backend: Backend
    xla: XlaBackend

    def tangent(self, problem: Problem, inputs: JvpInputs) -> AttentionResults:
        if _has_symbolic_length(problem) or any(map(is_symbolic_dim, inputs.batch)):
            raise ValueError(
                "Forward mode needs fixed sizes, got a symbolic batch or length. Export with "
                'numbers for those, or pass implementation="reference".'
            )
        return self.xla.tangent(problem, inputs)

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        return problem, self.xla.precision

    def forward(self, problem: Problem) -> AttentionResults:
        return self._looped(problem, problem.batch).forward(problem)

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        return self._looped(problem, inputs.batch).backward(problem, inputs, wanted)

    def _looped(self, problem: Problem, batch: Shape) -> Backend:
        backend = _ChunkLoop(self.backend) if _has_symbolic_length(problem) else self.backend
        for axis, size in enumerate(batch):
            backend = subproblems.BatchLoop(backend, axis) if is_symbolic_dim(size) else backend
        return backend


def fixed_size_problem(problem: Problem) -> Problem:
    """The shapes of the subproblems that `SymbolicSizeBackend` gives its backend."""

    def first(problem: Problem) -> Problem:
        for axis in (n for n, size in enumerate(problem.batch) if is_symbolic_dim(size)):
            problem = subproblems.batch_entry(problem, axis, jnp.int32(0))
        if _has_symbolic_length(problem):
            problem = _subproblem(problem, _query_chunk(problem, 0), _key_chunk(problem, 0))
        return problem

    is_fixed = not any(map(is_symbolic_dim, (*problem.batch, problem.queries, problem.keys)))
    return problem if is_fixed else jax.eval_shape(first, problem)


def _has_symbolic_length(problem: Problem) -> bool:
    return is_symbolic_dim(problem.queries) or is_symbolic_dim(problem.keys)


@record
class _Chunk(TokenRuns):
    """A run of tokens that may reach past the end of its axis, where it reads zeros."""

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] == 1:
            return x
        return jnp.take(x, self.indices(), axis, mode="fill", fill_value=0)

    def add(self, x: jax.Array, entries: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] == 1:
            return x + entries
        at = (slice(None),) * axis + (self.indices(),)
        return x.at[at].add(entries, mode="drop", unique_indices=True)


def _query_chunk(problem: Problem, n: Index) -> _Chunk:
    size = CHUNK if is_symbolic_dim(problem.queries) else problem.queries
    return _Chunk((jnp.int32(n) * size,), size)


def _key_chunk(problem: Problem, n: Index) -> _Chunk:
    size = round_up(CHUNK, problem.source.page_size or 1)
    size = size if is_symbolic_dim(problem.keys) else problem.keys
    return _Chunk((jnp.int32(n) * size,), size)


def _subproblem(problem: Problem, queries: TokenRuns, keys: TokenRuns) -> Problem:
    """The problem on these chunks, with the tokens past the end of either axis masked."""
    end = lambda length: jnp.full((1,) * problem.query.ndim, length, jnp.int32)
    last_query = problem.coordinates.query_position(end(problem.queries))
    real = ranges.Range((ranges.QueriesBefore(last_query), ranges.KeysBefore(end(problem.keys))))
    pattern = ranges.intersect(problem.pattern, real)
    problem = dataclasses.replace(problem, source=problem.source.take(keys), pattern=pattern)
    return subproblems.at_tokens(map_axis(queries.take, "t", problem), queries, keys)


@dataclasses.dataclass(frozen=True)
class _ChunkLoop:
    backend: Backend

    def forward(self, problem: Problem) -> AttentionResults:
        def query_step(m: jax.Array, results: AttentionResults) -> AttentionResults:
            queries = _query_chunk(problem, m)
            rows = map_axis(queries.take, "t", problem)

            def key_step(n: jax.Array, merged: RunningMerge) -> RunningMerge:
                chunk = _subproblem(problem, queries, _key_chunk(problem, n))
                return subproblems.merge_in(self.backend, chunk, merged)

            merged = _for_key_chunks(problem, key_step, subproblems.start_merge(rows))
            new = subproblems.finish_merge(rows, merged)
            add = lambda x, new, axes: queries.add(x, new, len(problem.batch) + axes.index("t"))
            return jax.tree.map(add, results, new, axes_of(results))

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), problem.result_types())
        count = jnp.int32(cdiv(problem.queries, _query_chunk(problem, 0).size))
        # If every chunk was skipped, no backend has set a failed sequence to NaN.
        return problem.fill_failed(lax.fori_loop(jnp.int32(0), count, query_step, zeros))

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        axes = wanted.axes(problem)

        def query_step(m: jax.Array, sums: Gradients) -> Gradients:
            queries = _query_chunk(problem, m)
            rows = map_axis(queries.take, "t", inputs)
            lse = jnp.where(queries.indices() < problem.queries, rows.guarded_lse, jnp.inf)
            rows = dataclasses.replace(rows, guarded_lse=lse)  # Fully masked past the end.

            def key_step(n: jax.Array, sums: Gradients) -> Gradients:
                keys = _key_chunk(problem, n)
                chunk = _subproblem(problem, queries, keys)
                run = lambda: self.backend.backward(chunk, rows, wanted)
                add = lambda sums: subproblems.add_along(sums, run(), axes, "sk", keys)
                return subproblems.skip_if_masked(chunk, add, sums)

            types = wanted.types(map_axis(queries.take, "t", problem), inputs.batch)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
            new = _for_key_chunks(problem, key_step, zeros)
            return subproblems.add_along(sums, new, axes, "t", queries)

        count = cdiv(problem.queries, _query_chunk(problem, 0).size)
        return subproblems.sum_gradients(problem, inputs.batch, wanted, count, query_step)


def _for_key_chunks[T](problem: Problem, step: Callable[[jax.Array, T], T], start: T) -> T:
    count = jnp.int32(cdiv(problem.keys, _key_chunk(problem, 0).size))
    return lax.fori_loop(jnp.int32(0), count, step, start)
