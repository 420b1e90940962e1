"""The loops of the "xla" backend: over rows of tiles, and over each row's partial and full tiles.

They follow the same schedule as the kernels. A loop of one step is inlined.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import layout

from maskattn._backends import xla_steps
from maskattn._base.arrays import Index, Shape, pad_to, sum_to, unravel
from maskattn._base.records import map_axis
from maskattn._math.softmax import SoftmaxMode
from maskattn._problem import coverage, schedule
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.ranges import Range
from maskattn._problem.scoring import Scoring
from maskattn._problem.sources import DenseKV
from maskattn._problem.terms import times
from maskattn._problem.tile import ArrayTile, PairGradient, SparseGradient

# From this many rows of tiles on, transposing K and V once beats transposing tile by tile.
_ROWS_TO_TRANSPOSE = 4


def with_padded_keys(problem: Problem, length: int) -> Problem:
    source = problem.source
    padded = source.with_storage(*(pad_to(x, -3, length) for x in (source.key, source.value)))
    return dataclasses.replace(problem, source=padded)


@dataclasses.dataclass(frozen=True)
class TileLoop:
    """A problem that is padded to whole tiles, and its schedule."""

    problem: Problem
    batch_heads: Shape
    box: Shape  # The batch entries and heads that one step computes: a size for each axis.
    plan: schedule.SchedulePlan
    steps: xla_steps.StepSizes
    precision: lax.PrecisionLike
    transposed_kv: tuple[jax.Array, jax.Array] | None  # Each `[*batch, head, token, feature]`.

    @property
    def grid(self) -> TileGrid:
        return self.problem.coordinates.grid

    @property
    def is_one_tile(self) -> bool:
        """Whether one tile has the whole softmax. A ring step has only some of the keys."""
        return self.grid.shape == (1, 1) and not self.problem.coordinates.keys

    @property
    def query_scale(self) -> float:
        """The softmax scale if it is applied to Q rather than to each score, and otherwise 1.

        Half precision would round Q again, and a scale far from 1 could take Q out of range.
        """
        scale, is_wide = self.problem.scoring.scale, self.problem.query.dtype.itemsize >= 4
        return scale if is_wide and 2**-8 <= abs(scale) <= 1 else 1.0

    @property
    def scoring(self) -> Scoring:
        """The scoring of QK^T, where Q is already multiplied by `query_scale`."""
        scoring = self.problem.scoring_with_kv_scales
        return dataclasses.replace(scoring, scale=scoring.scale / self.query_scale)

    @property
    def mode(self) -> SoftmaxMode:
        return SoftmaxMode(scores_are_qk=self.scoring.scale == 1 and not self.scoring.terms)

    @staticmethod
    def over(
        problem: Problem, batch: Shape, steps: xla_steps.StepSizes, precision: lax.PrecisionLike
    ) -> TileLoop:
        grid = steps.grid(problem)
        box, problem = steps.box(problem, batch, grid), problem.tiled(grid)
        problem = dataclasses.replace(problem, query=pad_to(problem.query, -3, grid.padded[0]))
        # With a single row of tiles, padding K and V would cost more than reading them.
        if problem.source.page_size is None and grid.shape[0] > 1:
            problem = with_padded_keys(problem, grid.padded[1])
        pattern, coords = problem.pattern, problem.coordinates
        plan = schedule.plan(pattern, coords, box=box)
        if isinstance(pattern, Range) and not schedule.no_token_fully_masked(pattern, coords):
            whole = ArrayTile((*batch, problem.heads, *grid.padded), coords)
            plan = plan._replace(seen_keys=coverage.seen_keys(pattern, whole))
        source, transposed = problem.source, None
        is_dense = isinstance(source, DenseKV) and not source.is_quantised
        if is_dense and grid.shape[0] >= _ROWS_TO_TRANSPOSE:
            transposed = source.key.swapaxes(-2, -3), source.value.swapaxes(-2, -3)
        return TileLoop(problem, (*batch, problem.heads), box, plan, steps, precision, transposed)

    def results(self, body: Callable, like: AttentionResults) -> AttentionResults:
        """Runs `body(row, results)` for each row. The results have the dtypes of `like`."""
        (*batch, heads), problem, rows = self.batch_heads, self.problem, self.grid.padded[0]
        output = jnp.zeros((*batch, rows, heads, problem.head_sizes[1]), like.output.dtype)
        per_row = lambda x: jnp.zeros((*batch, heads, rows), x.dtype)
        statistics = jax.tree.map(per_row, (like.lse, like.lse_low, like.max_logit))
        unpad = lambda x, axis: lax.slice_in_dim(x, 0, self.grid.queries, axis=axis)
        return map_axis(unpad, "t", self.each_row(body, AttentionResults(output, *statistics)))

    def each_row[T](self, body: Callable[[TileRow, T], T], start: T) -> T:
        counts = *(n // size for n, size in zip(self.batch_heads, self.box)), self.grid.shape[0]

        def step(n: jax.Array, carry: T) -> T:
            *box_index, row = map(jnp.int32, unravel(jnp.int32(n), counts))
            return body(TileRow(self, tuple(box_index), row), carry)

        if math.prod(counts) == 1:
            return body(TileRow(self, (0,) * len(self.box), 0), start)
        return lax.fori_loop(0, math.prod(counts), step, start)


@dataclasses.dataclass(frozen=True)
class TileRow:
    """One row of tiles, for one box. Tiles of Q, K and V are `[*batch, head, token, feature]`."""

    loop: TileLoop
    box_index: tuple[Index, ...]
    row: Index

    @property
    def key_heads(self) -> int:
        return max(1, self.loop.box[-1] // self.loop.problem.group)

    def tile(self, column: Index) -> ArrayTile:
        box, (height, width) = self.loop.box, self.loop.grid[2:]
        start = *map(operator.mul, self.box_index, box), self.row * height, column * width
        return ArrayTile((*box, height, width), self.loop.problem.coordinates, start)

    def each_tile[T](self, body: Callable[[ArrayTile, Pattern | None, T], T], carry: T) -> T:
        pattern, table = self.loop.problem.pattern, self.loop.plan.table
        if self.loop.grid.shape[1] == 1:  # Nothing is worth skipping, and a loop would cost more.
            return body(self.tile(0), pattern, carry)
        steps = schedule.row_schedule(pattern, table, self.tile(0), self.box_index, self.row)

        def loop(first: Index, stop: Index, pattern: Pattern | None, carry: T) -> T:
            step = lambda n, carry: body(self.tile(steps.column(n)), pattern, carry)
            return lax.fori_loop(jnp.int32(first), jnp.int32(stop), step, carry)

        if pattern is not None:
            carry = loop(0, steps.partial, pattern, carry)
        return loop(steps.partial, steps.total, None, carry)

    def per_query(self, side_input: jax.Array) -> jax.Array:
        tile = self.tile(0)
        return jnp.broadcast_to(tile.read(side_input)[..., 0], tile.shape[:-1])

    def as_column(self, x: jax.Array) -> jax.Array:
        """The row's slice of `[*batch, N, T]`, with a last axis of size 1."""
        return self.per_query(x[..., None])[..., None]

    def read_queries(self, x: jax.Array) -> jax.Array:
        """The row's tile of `[*batch, T, N, D]`."""
        data = lax.dynamic_slice(x, *self._window(x, self.tile(0), by_key=False))
        return jnp.broadcast_to(data.swapaxes(-2, -3), (*self.tile(0).shape[:-1], x.shape[-1]))

    def scaled_queries(self, x: jax.Array) -> jax.Array:
        return times(self.read_queries(x), self.loop.query_scale)

    def key_and_value(self, tile: ArrayTile) -> tuple[jax.Array, jax.Array]:
        source, transposed = self.loop.problem.source, self.loop.transposed_kv
        if transposed is None:
            value = self.read_keys(source.value, tile)[..., : source.value_size]
            return self.read_keys(source.key, tile), value

        def read(x: jax.Array) -> jax.Array:
            start, sizes = self._by_key_head(tile).window((*x.shape[:-2], 1, x.shape[-2]))
            start, sizes = [*start[:-2], start[-1], jnp.int32(0)], [*sizes[:-2], sizes[-1]]
            return lax.dynamic_slice(x, start, (*sizes, x.shape[-1]))

        return read(transposed[0]), read(transposed[1])

    def read_keys(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        problem = self.loop.problem
        data = problem.source.read(storage, self._by_key_head(tile))
        if self.loop.steps.pins_layout and self.loop.grid.shape[0] == 1:
            data = layout.with_layout_constraint(data, layout.Layout(tuple(range(data.ndim))))
        return data.swapaxes(-2, -3).astype(problem.query.dtype)

    def add(self, x: jax.Array, tile: ArrayTile, update: jax.Array, *, by_key: bool) -> jax.Array:
        """Adds `update` at the tile's queries, or keys, of `x [*batch, token, head, D]`."""
        return _add_at(x, *self._window(x, tile, by_key), update.swapaxes(-2, -3))

    def store(self, results: AttentionResults, output: jax.Array, *stats: Any) -> AttentionResults:
        start, _ = self._window(results.output, self.tile(0), by_key=False)
        *batch, query, head, _ = start
        output = output.swapaxes(-2, -3).astype(results.output.dtype)
        pairs = zip(jax.tree.leaves(results)[1:], stats, strict=True)
        return AttentionResults(
            lax.dynamic_update_slice(results.output, output, start),
            *(lax.dynamic_update_slice(x, new, (*batch, head, query)) for x, new in pairs),
        )

    def zero_unseen(self, kv: jax.Array, tile: ArrayTile, pattern: Pattern | None) -> jax.Array:
        """Zeroes K or V at keys that no query sees, as `0 * NaN` is NaN. Full tiles have none."""
        if pattern is None or self.loop.plan.seen_keys is None:
            return kv
        *batch, heads, _, keys = (seen := tile.read(self.loop.plan.seen_keys)).shape
        seen = seen.reshape(*batch, min(heads, self.key_heads), -1, keys)
        return jnp.where(seen.any(-2)[..., None], kv, 0)

    def matmul(self, spec: str, by_query: jax.Array, other: jax.Array) -> jax.Array:
        """An einsum over queries `q`, keys `k` and features `d`. `q` spans a whole GQA group."""
        problem = self.loop.problem
        # Float32 and float64 dK and dV are summed head by head: one sum over a whole group's
        # queries would round more than plain attention does.
        is_wide, is_grouped = problem.query.dtype.itemsize >= 4, self.loop.box[-1] > self.key_heads
        by_head = spec.endswith("kd") and is_wide and is_grouped
        heads = self.key_heads
        grouped = lambda x: x if by_head else x.reshape(*x.shape[:-3], heads, -1, x.shape[-1])
        product = jnp.einsum(
            "...{},...{}->...{}".format(*spec.replace("->", ",").split(",")),
            grouped(by_query.astype(problem.query.dtype)),
            grouped(other),
            precision=self.loop.precision,
            preferred_element_type=problem.score_dtype,
        )
        if by_head:  # Without the barrier, XLA may fold this sum back into the matmul.
            *batch, _, keys, features = (product := lax.optimization_barrier(product)).shape
            return product.reshape(*batch, heads, -1, keys, features).sum(-3)
        return product.reshape(*by_query.shape[:-1], -1) if spec[-2] == "q" else product

    def _by_key_head(self, tile: ArrayTile) -> ArrayTile:
        assert tile.start is not None
        *batch, head, query, key = tile.start
        start = *batch, head // self.loop.problem.group, query, key
        shape = *tile.shape[:-3], self.key_heads, *tile.shape[-2:]
        return dataclasses.replace(tile, shape=shape, start=start)

    def _window(self, x: jax.Array, tile: ArrayTile, by_key: bool) -> tuple[list, list[int]]:
        """The start and sizes of the tile's queries, or keys, in `x [*batch, token, head, D]`."""
        *batch, tokens, heads, features = x.shape
        if by_key:
            start, sizes = self._by_key_head(tile).window((*batch, heads, 1, tokens))
        else:
            start, sizes = tile.window((*batch, heads, tokens, 1))
        token = -1 if by_key else -2
        start = [*start[:-3], start[token], start[-3], jnp.int32(0)]
        return start, [*sizes[:-3], sizes[token], sizes[-3], features]


def _add_at(x: jax.Array, start: list[jax.Array], sizes: list[int], update: jax.Array) -> jax.Array:
    """Adds `update` to a slice of `x`, summed over the axes along which `x` is broadcast."""
    total = lax.dynamic_slice(x, start, sizes) + sum_to(update, sizes)
    return lax.dynamic_update_slice(x, total, start)


def add_term_gradient(x: jax.Array, tile: ArrayTile, new: PairGradient) -> jax.Array:
    """Adds one tile's contribution to the gradient of a score term's array."""
    if isinstance(new, SparseGradient) and new.entry is not None:
        return tile.scatter(x, new)
    window = tile.window(x.shape)
    return _add_at(x, *window, new.dense() if isinstance(new, SparseGradient) else new)
