"""Blockwise attention in plain JAX, for any device and dtype, in linear memory.

It walks the same schedule as the kernels: an outer loop over rows of tiles, and inner loops over
each row's partial and full tiles.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout

from maskattn import _pattern, _schedule, _scores, _xla_steps
from maskattn._coverage import Grid
from maskattn._pattern import Pattern
from maskattn._problem import Cotangent, Gradients, Problem
from maskattn._softmax import Base, Softmax, by_row
from maskattn._tile import ArrayTile, Index, pad_to, sum_to


@dataclasses.dataclass(frozen=True)
class Xla:
    precision: Any = None
    steps: _xla_steps.Steps = dataclasses.field(default_factory=_xla_steps.for_default_device)

    def grid(self, problem: Problem) -> Grid:
        return self.steps.grid(problem)

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        walk = _Walk.plan(problem, self)
        batch, _, heads, _ = problem.query.shape
        rows = batch, walk.grid.queries, heads
        start = (
            jnp.zeros((*rows, problem.value.shape[3]), problem.query.dtype),
            jnp.zeros((batch, heads, walk.grid.queries), problem.score_dtype),
        )
        output, lse = walk.each_row(_forward_row, start)
        return output[:, : problem.queries], lse[..., : problem.queries]

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        walk = _Walk.plan(problem, self)
        padded, queries = walk.problem, walk.grid.queries
        cotangent = Cotangent(
            pad_to(cotangent.d_output, 1, queries),
            pad_to(cotangent.normaliser, 2, queries, jnp.inf),
            pad_to(cotangent.delta, 2, queries),
        )

        def inputs(p: Problem) -> Gradients:
            return Gradients(p.query, p.key, p.value, {n: getattr(p.scoring, n) for n in wanted})

        key, value = (pad_to(x, 1, walk.grid.keys) for x in (padded.key, padded.value))
        padded = dataclasses.replace(padded, key=key, value=value)
        start = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), inputs(padded))
        sums = walk.each_row(functools.partial(_backward_row, cotangent=cotangent), start)
        scale, gain = problem.scoring.fixed_scale, problem.scoring.dropout_gain
        sums = Gradients(sums.query * scale, sums.key * scale, sums.value * gain, sums.scoring)
        return jax.tree.map(
            lambda x, like: lax.slice(x, (0,) * x.ndim, like.shape).astype(like.dtype),
            sums,
            inputs(problem),
        )


@dataclasses.dataclass(frozen=True)
class _Walk:
    """A problem padded to whole tiles, and its schedule."""

    problem: Problem
    grid: Grid
    box: tuple[int, int]
    schedule: _schedule.Schedule
    seen_keys: jax.Array | None
    xla: Xla

    @staticmethod
    def plan(problem: Problem, xla: Xla) -> _Walk:
        grid = xla.grid(problem)
        padded, box = problem.with_padded_operands(grid), xla.steps.box(problem, grid)
        sizes = {"query": grid.queries}
        if problem.page_table is not None:
            sizes["page_table"] = grid.keys // problem.key.shape[1]
        elif grid.shape[0] > 1:  # One row reads its live keys in less time than a copy takes.
            sizes |= {"key": grid.keys, "value": grid.keys}
        arrays: Any = {
            name: pad_to(getattr(problem, name), 1, size) for name, size in sizes.items()
        }
        if any(min(pair) > 1 for pair in zip(box, _pattern.extent(padded.pattern), strict=True)):
            schedule, seen_keys = _schedule.joined(padded.pattern, grid, box)
        else:
            schedule, _, seen_keys = _schedule.plan(padded.pattern, grid)
        padded = dataclasses.replace(padded, **arrays)
        return _Walk(padded, grid, box, schedule, seen_keys, xla)

    def each_row[T](self, body: Callable[[_Row, T], T], start: T) -> T:
        problem, box, rows = self.problem, self.box, self.grid.shape[0]
        counts = problem.batch // box[0], problem.heads // box[1], rows

        def step(n: jax.Array, carry: T) -> T:
            b, h, row = (x.astype(jnp.int32) for x in jnp.unravel_index(n, counts))
            return body(_Row(self, b * box[0], h * box[1], row, box), carry)

        return lax.fori_loop(0, counts[0] * counts[1] * rows, step, start)


@dataclasses.dataclass(frozen=True)
class _Row:
    """One row of tiles. Blocks of Q, K and V are `[batch, head, token, feature]`."""

    walk: _Walk
    b: jax.Array
    h: jax.Array
    row: jax.Array
    box: tuple[int, int]

    @property
    def first_query(self) -> jax.Array:
        return self.row * self.walk.grid.query_tile

    @property
    def key_heads(self) -> int:
        return max(1, self.box[1] // self.walk.problem.group)

    def tile(self, column: Index) -> ArrayTile:
        grid = self.walk.grid
        start = self.b, self.h, self.first_query, column * grid.key_tile
        return ArrayTile(
            start, (*self.box, grid.query_tile, grid.key_tile), self.walk.problem.batch
        )

    def each_tile[T](self, body: Callable[[ArrayTile, Pattern | None, T], T], carry: T) -> T:
        problem, schedule = self.walk.problem, self.walk.schedule
        if schedule.columns == 1:  # Nothing is worth skipping, and a loop would cost more.
            return body(self.tile(0), problem.pattern, carry)
        visits = schedule.visits((self.b, problem.batch), (self.h, problem.heads), self.row)

        def loop(first: Index, stop: Index, pattern: Pattern | None, carry: T) -> T:
            def step(n: jax.Array, carry: T) -> T:
                return body(self.tile(visits.tile(n)), pattern, carry)

            return lax.fori_loop(jnp.int32(first), jnp.int32(stop), step, carry)

        if schedule.has_partial:
            carry = loop(0, visits.partial, problem.pattern, carry)
        return loop(visits.partial, visits.total, None, carry)

    def per_query(self, operand: jax.Array) -> jax.Array:
        return jnp.broadcast_to(
            self.tile(0).read(operand)[..., 0], (*self.box, self.walk.grid.query_tile)
        )

    def queries(self, x: jax.Array) -> jax.Array:
        sizes = self.box[0], self.walk.grid.query_tile, self.box[1], x.shape[3]
        return lax.dynamic_slice(x, self._query_start(), sizes).swapaxes(1, 2)

    def put_queries(self, x: jax.Array, block: jax.Array) -> jax.Array:
        block = block.swapaxes(1, 2).astype(x.dtype)
        return lax.dynamic_update_slice(x, block, self._query_start())

    def keys(self, x: jax.Array, tile: ArrayTile) -> jax.Array:
        problem, count = self.walk.problem, tile.shape[3]
        b, first, head, _ = self._key_start(tile)
        if x.dtype != problem.query.dtype:
            # Or XLA widens the whole of a float8 cache ahead of the loop.
            x, first = lax.optimization_barrier((x, first))
        start = b, first, head, jnp.int32(0)
        if problem.page_table is None and x.shape[1] % count == 0:
            block = lax.dynamic_slice(x, start, (self.box[0], count, self.key_heads, x.shape[3]))
        elif problem.page_table is None:  # The last tile reaches past the keys.
            box = jnp.indices((self.box[0], count, self.key_heads), jnp.int32, sparse=True)
            block = x.at[b + box[0], first + box[1], head + box[2]].get(mode="fill", fill_value=0)
        else:
            size = x.shape[1]
            pages = lax.dynamic_slice(
                problem.page_table, (b, first // size), (self.box[0], count // size)
            )
            block = x.at[pages].get(mode="promise_in_bounds")
            block = block.reshape(self.box[0], count, *x.shape[2:])
            block = lax.dynamic_slice_in_dim(block, head, self.key_heads, 2)
        if self.walk.xla.steps.pins_layout and self.walk.grid.shape[0] == 1:
            block = layout.with_layout_constraint(block, layout.Layout((0, 1, 2, 3)))
        return block.swapaxes(1, 2).astype(problem.query.dtype)

    def add_keys(self, x: jax.Array, tile: ArrayTile, block: jax.Array) -> jax.Array:
        return _add_at(x, self._key_start(tile), block.swapaxes(1, 2))

    def scrub(self, block: jax.Array, tile: ArrayTile, pattern: Pattern | None) -> jax.Array:
        """Zeroes keys that no query sees, since `0 * NaN` is NaN. Full tiles have none."""
        if pattern is None or self.walk.seen_keys is None:
            return block
        seen = tile.read(self.walk.seen_keys[:, :, None])
        seen = seen.reshape(len(seen), min(seen.shape[1], self.key_heads), -1, seen.shape[3])
        return jnp.where(seen.any(2)[..., None], block, 0)

    def multiply(self, spec: str, by_query: jax.Array, other: jax.Array) -> jax.Array:
        """An einsum in which `q` runs over the queries of all heads that share a key head."""
        (_, second), result = (spec[:5].split(","), spec[7:])

        dtype = self.walk.problem.query.dtype
        # One running sum over a whole group's queries would round more than plain attention does.
        # That shows only if the inputs are as wide as the sum.
        by_head = result == "kd" and dtype.itemsize >= 4 and self.box[1] > self.key_heads

        def grouped(x: jax.Array) -> jax.Array:
            return x if by_head else x.reshape(self.box[0], self.key_heads, -1, x.shape[3])

        product = jnp.einsum(
            f"bh{spec[:2]},bh{second}->bh{result}",
            grouped(by_query.astype(dtype)),
            grouped(other),
            precision=self.walk.xla.precision,
            preferred_element_type=self.walk.problem.score_dtype,
        )
        if by_head:  # Without the barrier, XLA may fold this sum back into the product.
            product = lax.optimization_barrier(product)
            return product.reshape(self.box[0], self.key_heads, -1, *product.shape[2:]).sum(2)
        return product.reshape(*by_query.shape[:3], -1) if result[0] == "q" else product

    def _query_start(self) -> tuple[jax.Array, ...]:
        return self.b, self.first_query, self.h, jnp.int32(0)

    def _key_start(self, tile: ArrayTile) -> tuple[jax.Array, ...]:
        return self.b, jnp.int32(tile.start[3]), self.h // self.walk.problem.group, jnp.int32(0)


def _add_at(x: jax.Array, start: Any, block: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(x, lax.dynamic_slice(x, start, block.shape) + block, start)


def _forward_row(row: _Row, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    problem, scoring = row.walk.problem, row.walk.problem.scoring
    query = row.queries(problem.query)

    def step(tile: ArrayTile, pattern: Pattern | None, carry: Any) -> Any:
        softmax, weighted = carry
        dots = row.multiply("qd,kd->qk", query, row.keys(problem.key, tile))
        softmax, weights, rescale = softmax.update(
            scoring.score(tile, dots, pattern, Base()).scores
        )
        values = row.scrub(row.keys(problem.value, tile), tile, pattern)
        added = row.multiply("qk,kd->qd", _scores.drop(scoring.kept(tile), weights), values)
        return softmax, weighted * by_row(rescale, weighted) + added

    zeros = jnp.zeros((*query.shape[:3], problem.value.shape[3]), problem.score_dtype)
    softmax, weighted = row.each_tile(step, (Softmax.start(zeros[..., 0], Base()), zeros))
    sink = None if problem.sinks is None else row.per_query(problem.sinks)
    gain: Any = scoring.dropout_gain
    if problem.value_scale is not None:
        gain = gain * row.per_query(problem.value_scale)
    output, lse = results
    return (
        row.put_queries(output, softmax.finish(weighted, sink, gain)),
        lax.dynamic_update_slice(lse, softmax.log_sum_exp(), (row.b, row.h, row.first_query)),
    )


def _backward_row(row: _Row, sums: Gradients, cotangent: Cotangent) -> Gradients:
    problem, scoring = row.walk.problem, row.walk.problem.scoring
    query, d_output = row.queries(problem.query), row.queries(cotangent.d_output)
    normaliser, delta = (
        row.per_query(x[..., None])[..., None] for x in (cotangent.normaliser, cotangent.delta)
    )
    query, d_output = (jnp.where(normaliser == jnp.inf, 0, x) for x in (query, d_output))

    def step(tile: ArrayTile, pattern: Pattern | None, sums: Gradients) -> Gradients:
        keys = row.scrub(row.keys(problem.key, tile), tile, pattern)
        scored = scoring.score(tile, row.multiply("qd,kd->qk", query, keys), pattern, Base())
        weights = Base().weights(scored.scores, normaliser)
        d_weights = row.multiply("qd,kd->qk", d_output, row.keys(problem.value, tile))
        d_dots, shares = scoring.backward(
            tile, scored, weights, d_weights, delta, frozenset(sums.scoring)
        )
        d_values = row.multiply("qk,qd->kd", _scores.drop(scoring.kept(tile), weights), d_output)
        return Gradients(
            sums.query + row.multiply("qk,kd->qd", d_dots, keys),
            row.add_keys(sums.key, tile, row.multiply("qk,qd->kd", d_dots, query)),
            row.add_keys(sums.value, tile, d_values),
            {name: _add_share(x, tile, shares[name]) for name, x in sums.scoring.items()},
        )

    start = dataclasses.replace(sums, query=jnp.zeros(query.shape, problem.score_dtype))
    done = row.each_tile(step, start)
    return dataclasses.replace(done, query=row.put_queries(sums.query, done.query))


def _add_share(total: jax.Array, tile: ArrayTile, share: jax.Array) -> jax.Array:
    """Adds a tile's share to an operand's gradient, summed over the axes that it broadcasts."""
    start, sizes = tile.window(total)
    return _add_at(total, start, sum_to(share, jax.ShapeDtypeStruct(sizes, total.dtype)))
