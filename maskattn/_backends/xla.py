"""Blockwise attention in plain JAX, for any device and dtype, in linear memory.

It follows the same schedule as the kernels: an outer loop over rows of tiles, and inner loops over
each row's partial and full tiles.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout

from maskattn._backends import xla_steps
from maskattn._base.arrays import Index, Shape, pad_to, sum_to, unravel
from maskattn._base.records import map_axis, maybe
from maskattn._math.lse import Lse
from maskattn._math.softmax import Base, Softmax, by_row
from maskattn._problem import coverage, schedule
from maskattn._problem.coordinates import Grid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import (
    Cotangent,
    Direction,
    Gradients,
    Problem,
    Results,
    Wanted,
    padded,
)
from maskattn._problem.ranges import Range
from maskattn._problem.sources import Source
from maskattn._problem.tile import ArrayTile, Share, Sparse


@dataclasses.dataclass(frozen=True)
class Xla:
    precision: lax.PrecisionLike = None
    steps: xla_steps.Steps = dataclasses.field(default_factory=xla_steps.for_default_device)

    def grid(self, problem: Problem) -> Grid:
        return self.steps.grid(problem)

    def forward(self, problem: Problem) -> Results:
        loop = _Loop.over(problem, problem.batch, self)
        return problem.marked(loop.results(_forward_row, problem.result_types()))

    def tangent(self, problem: Problem, direction: Direction) -> Results:
        loop = _Loop.over(problem, direction.batch, self)
        queries, keys = loop.grid.padded
        direction = Direction(
            pad_to(direction.output, -3, queries),
            pad_to(direction.normaliser, -1, queries, jnp.inf),
            pad_to(direction.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -3, queries), direction.query),
            maybe(lambda x: x.addressable(keys), direction.source),
            padded(direction.terms, loop.grid),
        )
        row = functools.partial(_tangent_row, direction=direction)
        wide = problem.result_types().lse
        return loop.results(row, Results(wide, wide))

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: Wanted) -> Gradients:
        loop, batch = _Loop.over(problem, cotangent.batch, self), cotangent.batch
        queries, keys = loop.grid.padded
        rows = Cotangent(
            pad_to(cotangent.d_output, -3, queries),
            pad_to(cotangent.output, -3, queries),
            pad_to(cotangent.normaliser, -1, queries, jnp.inf),
            pad_to(cotangent.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -1, queries), cotangent.d_lse),
        )
        types = wanted.types(_with_padded_keys(loop.problem, keys), batch)
        start = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
        sums = loop.each_row(lambda row, sums: _backward_row(row, sums, rows), start)
        scale, gain = problem.scoring.scale, problem.scoring.dropout_gain
        return jax.tree.map(
            lambda x, like: lax.slice(x, (0,) * x.ndim, like.shape).astype(like.dtype),
            Gradients(sums.query * scale, sums.key * scale, sums.value * gain, sums.terms),
            wanted.types(problem, batch),
        )


def _with_padded_keys(problem: Problem, length: int) -> Problem:
    source = problem.source
    padded = source.with_storage(*(pad_to(x, -3, length) for x in (source.key, source.value)))
    return dataclasses.replace(problem, source=padded)


@dataclasses.dataclass(frozen=True)
class _Loop:
    """A problem that is padded to whole tiles, and its schedule."""

    problem: Problem
    owners: Shape  # The batch and the heads.
    box: Shape  # How many of each a step takes.
    plan: schedule.Plan
    xla: Xla

    @property
    def grid(self) -> Grid:
        return self.problem.coordinates.grid

    @staticmethod
    def over(problem: Problem, batch: Shape, xla: Xla) -> _Loop:
        grid = xla.grid(problem)
        box, problem = xla.steps.box(problem, batch, grid), problem.tiled(grid)
        problem = dataclasses.replace(problem, query=pad_to(problem.query, -3, grid.padded[0]))
        # One row reads its live keys in less time than a copy takes.
        if problem.source.page_size is None and grid.shape[0] > 1:
            problem = _with_padded_keys(problem, grid.padded[1])
        pattern, at = problem.pattern, problem.coordinates
        plan = schedule.plan(pattern, at, box=box)
        if isinstance(pattern, Range) and not schedule.leaves_nothing_out(pattern, at):
            whole = ArrayTile((*batch, problem.heads, *grid.padded), at)
            plan = plan._replace(seen_keys=coverage.seen_keys(pattern, whole))
        return _Loop(problem, (*batch, problem.heads), box, plan, xla)

    def results(self, body: Callable[[_Row, Results], Results], like: Results) -> Results:
        """Runs a `body` that puts each row's results, in the dtypes of `like`."""
        (*batch, heads), problem, rows = self.owners, self.problem, self.grid.padded[0]
        output = jnp.zeros((*batch, rows, heads, problem.head_sizes[1]), like.output.dtype)
        per_row = lambda x: jnp.zeros((*batch, heads, rows), x.dtype)
        done = self.each_row(body, Results(output, per_row(like.lse), maybe(per_row, like.lse_low)))
        return map_axis(
            lambda x, axis: lax.slice_in_dim(x, 0, self.grid.queries, axis=axis), "t", done
        )

    def each_row[T](self, body: Callable[[_Row, T], T], start: T) -> T:
        counts = *(n // size for n, size in zip(self.owners, self.box)), self.grid.shape[0]

        def step(n: jax.Array, carry: T) -> T:
            *box_index, row = map(jnp.int32, unravel(n, counts))
            return body(_Row(self, tuple(box_index), row), carry)

        return lax.fori_loop(0, math.prod(counts), lambda n, x: step(jnp.int32(n), x), start)


@dataclasses.dataclass(frozen=True)
class _Row:
    """One row of tiles. Blocks of Q, K and V are `[*batch, head, token, feature]`."""

    loop: _Loop
    box_index: tuple[jax.Array, ...]
    row: jax.Array

    @property
    def key_heads(self) -> int:
        return max(1, self.loop.box[-1] // self.loop.problem.group)

    def tile(self, column: Index) -> ArrayTile:
        box, (height, width) = self.loop.box, self.loop.grid[2:]
        start = *map(jnp.multiply, self.box_index, box), self.row * height, column * width
        return ArrayTile((*box, height, width), self.loop.problem.coordinates, start)

    def each_tile[T](self, body: Callable[[ArrayTile, Pattern | None, T], T], carry: T) -> T:
        pattern, table = self.loop.problem.pattern, self.loop.plan.table
        if self.loop.grid.shape[1] == 1:  # Nothing is worth skipping, and a loop would cost more.
            return body(self.tile(0), pattern, carry)
        steps = schedule.of_row(pattern, table, self.tile(0), self.box_index, self.row)

        def loop(first: Index, stop: Index, pattern: Pattern | None, carry: T) -> T:
            step = lambda n, carry: body(self.tile(steps.column(n)), pattern, carry)
            return lax.fori_loop(jnp.int32(first), jnp.int32(stop), step, carry)

        if pattern is not None:
            carry = loop(0, steps.partial, pattern, carry)
        return loop(steps.partial, steps.total, None, carry)

    def per_query(self, operand: jax.Array) -> jax.Array:
        tile = self.tile(0)
        return jnp.broadcast_to(tile.read(operand)[..., 0], tile.shape[:-1])

    def column(self, x: jax.Array) -> jax.Array:
        """The row's block of `[*batch, N, T]`, with a last axis of size 1."""
        return self.per_query(x[..., None])[..., None]

    def queries(self, x: jax.Array) -> jax.Array:
        """The row's block of `[*batch, T, N, D]`."""
        block = lax.dynamic_slice(x, *self._window(x, self.tile(0), by_key=False))
        return jnp.broadcast_to(block.swapaxes(-2, -3), (*self.tile(0).shape[:-1], x.shape[-1]))

    def keys(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        problem = self.loop.problem
        block = problem.source.read(storage, self._by_key_head(tile))
        if self.loop.xla.steps.pins_layout and self.loop.grid.shape[0] == 1:
            block = layout.with_layout_constraint(block, layout.Layout(tuple(range(block.ndim))))
        return block.swapaxes(-2, -3).astype(problem.query.dtype)

    def add(self, x: jax.Array, tile: ArrayTile, block: jax.Array, *, by_key: bool) -> jax.Array:
        """Adds a block to the tile's queries, or keys, in `[*batch, token, head, D]`."""
        return _add_at(x, *self._window(x, tile, by_key), block.swapaxes(-2, -3))

    def put(self, results: Results, output: jax.Array, *lse: jax.Array) -> Results:
        start, _ = self._window(results.output, self.tile(0), by_key=False)
        *batch, query, head, _ = start
        output = output.swapaxes(-2, -3).astype(results.output.dtype)
        parts = zip(jax.tree.leaves(results)[1:], lse, strict=True)
        return Results(
            lax.dynamic_update_slice(results.output, output, start),
            *(lax.dynamic_update_slice(x, new, (*batch, head, query)) for x, new in parts),
        )

    def zero_unseen(self, block: jax.Array, tile: ArrayTile, pattern: Pattern | None) -> jax.Array:
        """Zeroes keys that no query sees, since `0 * NaN` is NaN. Full tiles have none."""
        if pattern is None or self.loop.plan.seen_keys is None:
            return block
        *batch, heads, _, keys = (seen := tile.read(self.loop.plan.seen_keys)).shape
        seen = seen.reshape(*batch, min(heads, self.key_heads), -1, keys)
        return jnp.where(seen.any(-2)[..., None], block, 0)

    def matmul(self, spec: str, by_query: jax.Array, other: jax.Array) -> jax.Array:
        """An einsum in which `q` runs over the queries of all heads that share a key head."""
        problem = self.loop.problem
        # One running sum over a whole group's queries would round more than plain attention does.
        # That shows only if the inputs are as wide as the sum.
        is_wide, is_grouped = problem.query.dtype.itemsize >= 4, self.loop.box[-1] > self.key_heads
        by_head = spec.endswith("kd") and is_wide and is_grouped
        heads = self.key_heads
        grouped = lambda x: x if by_head else x.reshape(*x.shape[:-3], heads, -1, x.shape[-1])
        product = jnp.einsum(
            "...{},...{}->...{}".format(*spec.replace("->", ",").split(",")),
            grouped(by_query.astype(problem.query.dtype)),
            grouped(other),
            precision=self.loop.xla.precision,
            preferred_element_type=problem.score_dtype,
        )
        if by_head:  # Without the barrier, XLA may fold this sum back into the product.
            *batch, _, keys, features = (product := lax.optimization_barrier(product)).shape
            return product.reshape(*batch, self.key_heads, -1, keys, features).sum(-3)
        return product.reshape(*by_query.shape[:-1], -1) if spec[-2] == "q" else product

    def _by_key_head(self, tile: ArrayTile) -> ArrayTile:
        assert tile.start is not None
        *batch, head, query, key = tile.start
        start = *batch, head // self.loop.problem.group, query, key
        shape = *tile.shape[:-3], self.key_heads, *tile.shape[-2:]
        return dataclasses.replace(tile, shape=shape, start=start)

    def _window(
        self, x: jax.Array, tile: ArrayTile, by_key: bool
    ) -> tuple[list[jax.Array], list[int]]:
        *batch, tokens, heads, features = x.shape
        if by_key:
            start, sizes = self._by_key_head(tile).window((*batch, heads, 1, tokens))
        else:
            start, sizes = tile.window((*batch, heads, tokens, 1))
        token = -1 if by_key else -2
        start = [*start[:-3], start[token], start[-3], jnp.int32(0)]
        return start, [*sizes[:-3], sizes[token], sizes[-3], features]


def _add_at(x: jax.Array, start: list[jax.Array], sizes: list[int], block: jax.Array) -> jax.Array:
    """Sums `block` over the axes along which `x` is shared, and adds it."""
    total = lax.dynamic_slice(x, start, sizes) + sum_to(block, sizes)
    return lax.dynamic_update_slice(x, total, start)


def _add_share(x: jax.Array, tile: ArrayTile, share: Share) -> jax.Array:
    if isinstance(share, Sparse) and share.entry is not None:
        return tile.scatter(x, share)
    return _add_at(x, *tile.window(x.shape), share.dense() if isinstance(share, Sparse) else share)


def _forward_row(row: _Row, results: Results) -> Results:
    problem = row.loop.problem
    source, scoring, query = problem.source, problem.whole_scoring, row.queries(problem.query)

    def step(
        tile: ArrayTile, pattern: Pattern | None, carry: tuple[Softmax, jax.Array]
    ) -> tuple[Softmax, jax.Array]:
        softmax, accumulator = carry
        dots = row.matmul("qd,kd->qk", query, row.keys(source.key, tile))
        scores = scoring.score(tile, dots, pattern, Base()).scores
        softmax, weights, rescale = softmax.update(scores)
        values = row.keys(source.value, tile)[..., : source.value_size]
        values = row.zero_unseen(values, tile, pattern)
        added = row.matmul("qk,kd->qd", scoring.drop(tile, weights), values)
        return softmax, accumulator * by_row(rescale, accumulator) + added

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    softmax, accumulator = row.each_tile(step, (Softmax.start(zeros[..., 0], Base()), zeros))
    gain = scoring.dropout_gain * (1 if source.gain is None else row.per_query(source.gain))
    output = softmax.finish(accumulator, maybe(row.per_query, problem.sinks), gain)
    lse = Lse.of(softmax.row_max, softmax.row_sum)
    return row.put(results, output, lse.high, lse.low)


def _backward_row(row: _Row, sums: Gradients, cotangent: Cotangent) -> Gradients:
    problem = row.loop.problem
    source, scoring = problem.source, problem.whole_scoring
    lse = Lse(row.column(cotangent.normaliser), row.column(cotangent.lse_low))
    unless_empty = lambda x: jnp.where(lse.high == jnp.inf, 0, x)
    query, d_output = (unless_empty(row.queries(x)) for x in (problem.query, cotangent.d_output))
    terms = row.queries(cotangent.output).astype(lse.high.dtype) * d_output
    delta, size = (x.sum(-1, keepdims=True) for x in (terms, jnp.abs(terms)))
    d_lse = 0 if cotangent.d_lse is None else unless_empty(row.column(cotangent.d_lse))

    def step(tile: ArrayTile, pattern: Pattern | None, sums: Gradients) -> Gradients:
        keys = row.zero_unseen(row.keys(source.key, tile), tile, pattern)
        scored = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, Base())
        weights = scoring.unless_empty(lse.high, lse.weights(scored.scores))
        d_weights = row.matmul("qd,kd->qk", d_output, row.keys(source.value, tile))
        centred = scoring.before_dropout(tile, d_weights) - delta
        centred = _cancelled(problem, centred, size, weights == 1)
        d_scores = weights * (centred + d_lse)
        d_dots, shares = scoring.pull_back(scored, weights, d_scores, list(sums.terms))
        d_values = row.matmul("qk,qd->kd", scoring.drop(tile, weights), d_output)
        return Gradients(
            sums.query + row.matmul("qk,kd->qd", d_dots, keys),
            row.add(sums.key, tile, row.matmul("qk,qd->kd", d_dots, query), by_key=True),
            row.add(sums.value, tile, d_values, by_key=True),
            {n: _add_share(x, tile, shares[n]) for n, x in sums.terms.items()},
        )

    start = dataclasses.replace(sums, query=jnp.zeros(query.shape, problem.score_dtype))
    done = row.each_tile(step, start)
    d_query = row.add(sums.query, row.tile(0), done.query, by_key=False)
    return dataclasses.replace(done, query=d_query)


def _cancelled(
    problem: Problem, difference: jax.Array, size: jax.Array, is_one_hot: jax.Array
) -> jax.Array:
    """Exactly 0 for a `difference` that is only the rounding error of terms of this `size`.

    Where one key has a row's whole weight, the softmax's derivative is a difference of two equal
    numbers. Plain attention computes both in one way, and gets 0. Here one comes from the saved
    output, and a huge Q or K would multiply the rounding error into a huge gradient.
    """
    eps = 4 * float(jnp.finfo(size.dtype).eps)
    if problem.scoring.dropout is not None or problem.source.key.dtype != problem.query.dtype:
        eps += float(jnp.finfo(problem.query.dtype).eps)  # The output is a rounded multiple of V.
    return jnp.where(is_one_hot & (jnp.abs(difference) < eps * size), 0, difference)


class _Tangents(NamedTuple):
    """Sums over a row's keys, with weights `p` and scores `x`."""

    by_scores: jax.Array  # Of `p * dx * v`.
    by_values: jax.Array  # Of `p * dv`.
    d_lse: jax.Array  # Of `p * dx`.
    is_one_hot: jax.Array


def _tangent_row(row: _Row, results: Results, direction: Direction) -> Results:
    problem, moved = row.loop.problem, direction.source
    source, scoring, query = problem.source, problem.whole_scoring, row.queries(problem.query)
    d_query = maybe(row.queries, direction.query)
    lse = Lse(row.column(direction.normaliser), row.column(direction.lse_low))
    terms = (None,) * len(source.terms) + direction.terms

    def step(tile: ArrayTile, pattern: Pattern | None, sums: _Tangents) -> _Tangents:
        keys = row.keys(source.key, tile)
        dots = row.matmul("qd,kd->qk", query, keys)
        d_dots = jnp.zeros_like(dots) if d_query is None else row.matmul("qd,kd->qk", d_query, keys)
        if moved is not None:
            d_dots += row.matmul("qd,kd->qk", query, row.keys(moved.key, tile))
        scored = scoring.score(tile, dots, pattern, Base())
        weights = jnp.where(lse.high == jnp.inf, 0, lse.weights(scored.scores))
        d_scores = scoring.tangent(tile, scored, d_dots, terms)
        # Both sums round alike, so that what is common to a row's tangents cancels.
        narrow = jnp.finfo(query.dtype)
        d_weights = jnp.where(weights == 0, 0, weights * d_scores)
        d_weights = lax.reduce_precision(d_weights, narrow.nexp, narrow.nmant)

        def weighted(factor: jax.Array, stored: Source) -> jax.Array:
            values = row.keys(stored.value, tile)[..., : source.value_size]
            values = row.zero_unseen(values, tile, pattern)
            return row.matmul("qk,kd->qd", scoring.drop(tile, factor), values)

        return _Tangents(
            sums.by_scores + weighted(d_weights, source),
            sums.by_values if moved is None else sums.by_values + weighted(weights, moved),
            sums.d_lse + d_weights.sum(-1, keepdims=True),
            sums.is_one_hot | (weights == 1).any(-1, keepdims=True),
        )

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    sums = row.each_tile(step, _Tangents(zeros, zeros, zeros[..., :1], zeros[..., :1] != 0))
    gain = scoring.dropout_gain * (1 if source.gain is None else row.tile(0).read(source.gain))
    mean = sums.d_lse * row.queries(direction.output)
    centred = _cancelled(problem, sums.by_scores * gain - mean, jnp.abs(mean), sums.is_one_hot)
    return row.put(results, centred + sums.by_values * gain, sums.d_lse[..., 0])
