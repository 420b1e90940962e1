"""Symbolic sizes, as `jax.export` has them: a loop hands the backend pieces of a fixed size.

Tiles, schedules and kernel grids need numbers. So a symbolic batch is run one entry at a time, and
a symbolic length one block at a time, whose results are merged as a ring's are.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim

from maskattn import _pattern, _settings
from maskattn._pattern import Band, Side
from maskattn._problem import Backend, Cotangent, Gradients, Problem
from maskattn._sharding import blocks, layout
from maskattn._sharding.blocks import Tokens
from maskattn._softmax import Base, Softmax
from maskattn._tile import maybe, round_up, shared_index

BLOCK = 2048  # Tokens. The backend skips the tiles of a block that lie past the end.


@dataclasses.dataclass(frozen=True)
class AnySize:
    """Runs a backend on a problem whose batch size and lengths may be symbolic."""

    backend: Backend

    @_settings.standard()
    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return self._looped(problem).forward(problem)

    @_settings.standard()
    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        return self._looped(problem).backward(problem, cotangent, wanted)

    def _looped(self, problem: Problem) -> Backend:
        backend = _ByBlock(self.backend) if _has_symbolic_length(problem) else self.backend
        return _ByEntry(backend) if is_symbolic_dim(problem.batch) else backend


def piece(problem: Problem) -> Problem:
    """The shapes of what `AnySize` hands its backend."""

    def first(problem: Problem) -> Problem:
        if is_symbolic_dim(problem.batch):
            problem = _entry(problem, jnp.int32(0))
        if _has_symbolic_length(problem):
            queries, keys = _query_block(problem, 0), _key_block(problem, 0)
            problem = _cut_keys(_cut_queries(problem, queries), queries, keys)
        return problem

    is_fixed = not (is_symbolic_dim(problem.batch) or _has_symbolic_length(problem))
    return problem if is_fixed else jax.eval_shape(first, problem)


def _has_symbolic_length(problem: Problem) -> bool:
    return is_symbolic_dim(problem.queries) or is_symbolic_dim(problem.keys)


@dataclasses.dataclass(frozen=True)
class _ByEntry:
    backend: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        entries = jnp.arange(problem.batch, dtype=jnp.int32)
        output, lse = lax.map(lambda b: self.backend.forward(_entry(problem, b)), entries)
        return output[:, 0], lse[:, 0]

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        def step(b: jax.Array, sums: Gradients) -> Gradients:
            def add(total: jax.Array, share: jax.Array) -> jax.Array:
                row = shared_index(b, problem.batch, total.shape[0])
                return total.at[row].add(share[0].astype(total.dtype))

            own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, b, 1), cotangent)
            return jax.tree.map(add, sums, self.backend.backward(_entry(problem, b), own, wanted))

        return _sum_gradients(problem, wanted, problem.batch, step)


def _entry(problem: Problem, b: jax.Array) -> Problem:
    def take(x: jax.Array, roles: str) -> jax.Array:
        if roles[0] != "b":
            return x
        return lax.dynamic_slice_in_dim(x, shared_index(b, problem.batch, x.shape[0]), 1)

    return jax.tree.map(take, problem, layout.problem_roles(problem))


def _sum_gradients(problem: Problem, wanted: frozenset[str], count: int, step: Any) -> Gradients:
    """Adds up `count` steps in the scores' dtype."""
    inputs = layout.differentiated(problem, wanted)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), inputs)
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(count), step, zeros)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), sums, inputs)


@dataclasses.dataclass(frozen=True)
class _Block(Tokens):
    """One run of an axis of `length` tokens, which may reach past its end."""

    length: int

    @property
    def count(self) -> int:
        """How many such blocks cover the axis."""
        return (self.length + self.size - 1) // self.size

    def real(self) -> jax.Array:
        return self.before(jnp.int32(self.length))

    def take(self, x: jax.Array, axis: int = 3, fill: float = 0) -> jax.Array:
        if x.shape[axis] == 1 and self.size != 1:
            return x
        return jnp.take(x, self.slots(), axis, mode="fill", fill_value=fill)

    def put(self, x: jax.Array, entries: jax.Array, axis: int = 3) -> jax.Array:
        """Adds `entries` to the block's part of `x`, or to all of an `x` that broadcasts."""
        if x.shape[axis] == 1:
            return x + entries.astype(x.dtype)
        at = (slice(None),) * axis + (self.slots(),)
        return x.at[at].add(entries.astype(x.dtype), mode="drop", unique_indices=True)


def _nth_block(length: int, n: Any, size: int) -> _Block:
    size = size if is_symbolic_dim(length) else length
    return _Block((jnp.int32(n) * size,), size, length)


def _query_block(problem: Problem, n: Any) -> _Block:
    return _nth_block(problem.queries, n, BLOCK)


def _key_block(problem: Problem, n: Any) -> _Block:
    page_size = 1 if problem.page_table is None else problem.key.shape[1]
    return _nth_block(problem.keys, n, round_up(BLOCK, page_size))


def _cut_queries(problem: Problem, queries: _Block) -> Problem:
    """A spread problem (see `blocks`) of these queries."""
    take = lambda x, roles: queries.take(x, roles.index("t")) if "t" in roles else x
    return jax.tree.map(take, problem, layout.problem_roles(problem))


def _cut_keys(spread: Problem, queries: _Block, keys: _Block) -> Problem:
    """An ordinary problem, in which the tokens past either end are hidden."""
    if spread.page_table is None:
        pair, table = (keys.take(spread.key, 1), keys.take(spread.value, 1)), None
    else:
        pair, page_size = (spread.key, spread.value), spread.key.shape[1]
        table = jnp.take(spread.page_table, keys.slots()[::page_size] // page_size, 1, mode="clip")

    def side(rows: _Block, columns: _Block, shape: tuple[int, ...]) -> Side:
        return Side(stop=jnp.where(rows.slots() < rows.length, columns.real(), 0).reshape(shape))

    real = Band(side(queries, keys, (1, 1, -1, 1)), side(keys, queries, (1, 1, 1, -1)))
    block = blocks.block(spread, queries, keys, *pair)
    pattern = _pattern.intersect(block.pattern, real)
    return dataclasses.replace(block, pattern=pattern, page_table=table)


@dataclasses.dataclass(frozen=True)
class _ByBlock:
    backend: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        batch, length, heads, _ = problem.query.shape
        features, wide = problem.value.shape[3], problem.score_dtype
        sink = maybe(lambda x: x[..., 0].swapaxes(1, 2), problem.sinks)

        def each_query_block(m: jax.Array, results: Any) -> Any:
            queries = _query_block(problem, m)
            spread = _cut_queries(dataclasses.replace(problem, sinks=None), queries)

            def each_key_block(n: jax.Array, merged: blocks.Merged) -> blocks.Merged:
                block = _cut_keys(spread, queries, _key_block(problem, n))
                run = lambda block, merged: blocks.merge_in(self.backend, block, merged)
                return blocks.unless_hidden(block, run, merged)

            zeros = jnp.zeros((batch, queries.size, heads, features), wide)
            start = Softmax.start(zeros[..., 0], Base()), zeros
            count = jnp.int32(_key_block(problem, 0).count)
            softmax, weighted = lax.fori_loop(jnp.int32(0), count, each_key_block, start)
            new = softmax.finish(weighted, sink), softmax.log_sum_exp()
            return jax.tree.map(lambda x, part: queries.put(x, part, 1), results, new)

        start = (
            jnp.zeros((batch, length, heads, features), problem.query.dtype),
            jnp.zeros((batch, length, heads), wide),
        )
        count = jnp.int32(_query_block(problem, 0).count)
        output, lse = lax.fori_loop(jnp.int32(0), count, each_query_block, start)
        return output, lse.swapaxes(1, 2)

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        def each_query_block(m: jax.Array, sums: Gradients) -> Gradients:
            queries = _query_block(problem, m)
            spread = _cut_queries(problem, queries)
            own = Cotangent(
                queries.take(cotangent.d_output, 1),
                queries.take(cotangent.normaliser, 2, jnp.inf),
                queries.take(cotangent.delta, 2),
            )

            def each_key_block(n: jax.Array, sums: Gradients) -> Gradients:
                keys = _key_block(problem, n)

                def run(block: Problem, sums: Gradients) -> Gradients:
                    new = self.backend.backward(block, own, wanted)
                    key, value = keys.put(sums.key, new.key, 1), keys.put(sums.value, new.value, 1)
                    added = blocks.add_gradients(sums, new, keys)
                    return dataclasses.replace(added, key=key, value=value)

                return blocks.unless_hidden(_cut_keys(spread, queries, keys), run, sums)

            inputs = layout.differentiated(spread, wanted)
            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), inputs)
            start = dataclasses.replace(zeros, key=sums.key, value=sums.value)
            count = jnp.int32(_key_block(problem, 0).count)
            new = lax.fori_loop(jnp.int32(0), count, each_key_block, start)
            scoring = {
                name: queries.put(x, new.scoring[name], 2) for name, x in sums.scoring.items()
            }
            return Gradients(queries.put(sums.query, new.query, 1), new.key, new.value, scoring)

        return _sum_gradients(problem, wanted, _query_block(problem, 0).count, each_query_block)
