"""The block-sparse schedule: for each row of tiles, which tiles to visit, partial ones first.

A single `Range` has a closed form. Any other pattern gets a table, of size linear in the length.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._base.arrays import WORD_BITS, Index, Shape, broadcast_index, cdiv, pad_to, udivmod
from maskattn._base.records import record, static
from maskattn._problem import coverage
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.patterns import Coverage, Pattern
from maskattn._problem.ranges import Hull, Range
from maskattn._problem.tile import ArrayTile, Tile

_MAX_BITMAP_TILES = WORD_BITS  # A row with at most this many tiles is a bitmap, not a list.
_MAX_ENTRIES = 512  # A row with more non-empty tiles than this lists groups of adjacent tiles.
_TILES_PER_PASS = 2**22  # A larger table is built a few rows at a time.
# A list starts with its partial and total step counts and its group size: `_HEADER` entries.
_PARTIAL, _TOTAL, _GROUP, _HEADER = range(4)


class RowSchedule(NamedTuple):
    """Steps `[0, partial)` apply the mask. Steps `[partial, total)` are full tiles."""

    partial: Index
    total: Index
    column: Callable[[Index], Index]  # The tile that a step visits.


def range_schedule(hull: Hull, tile: int) -> RowSchedule:
    """Starts after the last full tile and wraps around, so both partial edges come first."""
    tile_of = lambda column: jnp.asarray(udivmod(column, tile)[0])
    first, full_stop = tile_of(hull.any_start), tile_of(hull.all_stop)
    total = jnp.where(hull.any_start < hull.any_stop, tile_of(hull.any_stop + tile - 1) - first, 0)
    full = jnp.maximum(full_stop - tile_of(hull.all_start + tile - 1), 0)
    pivot = jnp.where(full > 0, full_stop - first, 0)

    def column(step: Index) -> Index:
        along = pivot + step
        return first + lax.select(along >= total, along - total, along)

    return RowSchedule(total - full, total, column)


def _bit_counts(word: jax.Array) -> list[jax.Array]:
    """A SWAR popcount's stages: `word`, then its counts per 2, 4, 8, 16 and 32 bits."""
    counts = [word]
    for width in 1, 2, 4, 8, 16:
        low = np.uint32((2**WORD_BITS - 1) // (2**width + 1))
        counts.append((counts[-1] & low) + ((counts[-1] >> width) & low))
    return counts


def _bitmap_schedule(word: Callable[[Index], jax.Array]) -> RowSchedule:
    """`word(0)` loads the bitmap of partial tiles, and `word(1)` that of full tiles."""
    partials, fulls = (_bit_counts(word(n))[-1].astype(jnp.int32) for n in (0, 1))

    def column(step: Index) -> Index:
        """Finds the step's set bit by binary search."""
        is_full = step >= partials
        before = jnp.where(is_full, step - partials, step).astype(jnp.uint32)
        # Reloads the word, so that no register stays live between steps.
        bit, levels = jnp.uint32(0), _bit_counts(word(jnp.int32(is_full)))[:-1]
        for level, counts in reversed(list(enumerate(levels))):
            below = (counts >> bit) & np.uint32(2**2**level - 1)
            bit += jnp.where(before >= below, np.uint32(2**level), np.uint32(0))
            before -= jnp.where(before >= below, below, np.uint32(0))
        return bit.astype(jnp.int32)

    return RowSchedule(partials, partials + fulls, column)


@record
class ScheduleTable:
    """`rows [*batch, head, row, :]` holds a header, then the tiles in visiting order.

    A short row is two bitmaps instead, of its partial and its full tiles, which XLA builds in one
    launch.
    """

    rows: jax.Array
    columns: int = static()

    def row(self, owner: tuple[Index, ...], row: Index) -> RowSchedule:
        """`owner` indexes the batch and head axes."""
        index = *broadcast_index(owner, self.rows.shape), row
        read = lambda n: self.rows[(*index, n)]
        if self.columns <= _MAX_BITMAP_TILES:
            return _bitmap_schedule(read)
        partial, total = read(_PARTIAL), read(_TOTAL)
        if self.rows.shape[-1] - _HEADER == self.columns:
            return RowSchedule(partial, total, lambda step: read(_HEADER + step))
        group = read(_GROUP)
        # The last group may be short. It counts as partial, and so ends the partial steps.
        missing = lax.rem(group - lax.rem(partial, group), group)

        def column(step: Index) -> Index:
            step = lax.select(step >= partial, step + missing, jnp.int32(step))
            return read(_HEADER + lax.div(step, group)) * group + lax.rem(step, group)

        return RowSchedule(partial, total, column)


class SchedulePlan(NamedTuple):
    """What is precomputed from a mask. A `Range` needs neither field."""

    table: ScheduleTable | None = None
    seen_keys: jax.Array | None = None  # A side input. None if every key is seen.


def row_schedule(
    pattern: Pattern | None,
    table: ScheduleTable | None,
    tile: Tile,
    owner: tuple[Index, ...],
    row: Index,
) -> RowSchedule:
    """The schedule of the row of tiles that `tile` is in."""
    grid = tile.coordinates.grid
    rows_axis, columns_axis = (-1, -2) if tile.key_major else (-2, -1)
    if table is not None:
        return table.row(owner, row)
    if not isinstance(pattern, Range):
        return RowSchedule(0, grid.shape[columns_axis], lambda step: step)
    height, width = grid[rows_axis], grid[columns_axis]
    first = row * height
    hull = tile.read(pattern).hull(tile.coordinates, first, first + height - 1, tile.key_major)
    return range_schedule(hull.joined(), width)


def no_token_fully_masked(pattern: Pattern | None, coords: Coordinates) -> bool:
    """Whether it is statically known that every query sees a key and every key is seen."""
    if pattern is None or (isinstance(pattern, Range) and not pattern.rules):
        return True
    return coords.is_aligned and pattern.shows_diagonal


@jax.jit(static_argnames=("key_major", "box"))
def plan(
    pattern: Pattern | None, coords: Coordinates, key_major: bool = False, box: Shape | None = None
) -> SchedulePlan:
    """Takes a tiled problem's pattern. A `box` of batch entries and heads shares one schedule."""
    if pattern is None or isinstance(pattern, Range):
        return SchedulePlan()
    leading, grid = coverage.batch_head_shape(pattern, coords), coords.grid
    axis = -1 if key_major else -2
    rows, columns, height = grid.shape[axis], grid.shape[-3 - axis], grid[axis]
    count = max(1, min(rows, _TILES_PER_PASS // (columns * math.prod(leading))))
    whole = ArrayTile((*leading, *grid.padded), coords)

    def encode_rows(first: Index, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
        start: list[Index] = [0] * len(whole.shape)
        shape = list(whole.shape)
        start[axis], shape[axis] = first * height, count * height
        region = dataclasses.replace(whole, shape=tuple(shape), start=tuple(start))
        tiles = coverage.estimate(pattern, region)
        if known_seen is None:  # The seen keys then come from evaluating the partial tiles.
            tiles, seen = coverage.refine(pattern, region, tiles, seen)
        return _encode(Coverage(*(x.mT if key_major else x for x in _per_box(tiles, box)))), seen

    def step(n: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = jnp.minimum(n * count, rows - count)
        new, seen = encode_rows(first, carry[1])
        return lax.dynamic_update_slice_in_dim(carry[0], new, first, -2), seen

    with jax.named_scope("maskattn_schedule"):
        known_seen = coverage.seen_keys(pattern, whole)
        seen = jnp.zeros((*leading, 1, grid.padded[1]), bool) if known_seen is None else known_seen
        if count == rows:
            table, seen = encode_rows(0, seen)
        else:
            *shape, _, width = (rows_type := jax.eval_shape(encode_rows, 0, seen)[0]).shape
            start = jnp.zeros((*shape, rows, width), rows_type.dtype), seen
            table, seen = lax.fori_loop(jnp.int32(0), jnp.int32(cdiv(rows, count)), step, start)
    all_seen = no_token_fully_masked(pattern, coords)
    return SchedulePlan(ScheduleTable(table, columns), None if all_seen else seen)


def _per_box(tiles: Coverage, box: Shape | None) -> Coverage:
    if box is None:
        return tiles
    *leading, rows, columns = tiles.some.shape
    shape = [n for size, most in zip(leading, box) for n in (cdiv(size, most), min(size, most))]
    some, full = (x.reshape(*shape, rows, columns) for x in tiles)
    inner = range(1, len(shape), 2)
    return Coverage(some.any(inner), full.all(inner))


def _encode(tiles: Coverage) -> jax.Array:
    """The rows of a `ScheduleTable`."""
    columns = tiles.some.shape[-1]
    if columns <= _MAX_BITMAP_TILES:
        is_full = jnp.arange(2)[:, None] == 1
        flags = tiles.some[..., None, :] & (tiles.full[..., None, :] == is_full)
        bits = flags.astype(jnp.uint32) << jnp.arange(columns, dtype=jnp.uint32)
        return bits.sum(-1, dtype=jnp.uint32)
    exact = _as_list(tiles, min(columns, _MAX_ENTRIES))
    if columns <= _MAX_ENTRIES:
        return exact
    group = cdiv(columns, _MAX_ENTRIES)
    grouped = lambda x: pad_to(x, -1, group * _MAX_ENTRIES).reshape(*x.shape[:-1], -1, group)
    some, full = map(grouped, tiles)
    groups = Coverage(some.any(-1), full.all(-1))
    short = groups.some[..., columns // group, None] * (-columns % group) if columns % group else 0
    coarse = _as_list(groups, _MAX_ENTRIES)
    coarse = coarse.at[..., :_HEADER].multiply(group).at[..., :_GROUP].subtract(short)
    return jnp.where(exact[..., _TOTAL, None] <= _MAX_ENTRIES, exact, coarse)


def _as_list(tiles: Coverage, width: int) -> jax.Array:
    """Each row's header and first `width` entries, by a prefix sum instead of a sort."""
    some, full = tiles
    columns = some.shape[-1]
    counts = jnp.cumsum(jnp.concatenate([some & ~full, full], -1), -1, dtype=jnp.int32)
    steps = jnp.arange(width, dtype=jnp.int32)
    find = functools.partial(jnp.searchsorted, v=steps, side="right", method="scan_unrolled")
    order = jnp.vectorize(find, signature="(n)->(m)")(counts).astype(jnp.int32) % columns
    partial, total = counts[..., columns - 1, None], counts[..., -1:]
    return jnp.concatenate([partial, total, jnp.ones_like(total), order], -1)
