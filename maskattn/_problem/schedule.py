"""The tile schedule: for each row of tiles, which tiles to visit, partial ones first.

A lone `Range` needs no table. Any other pattern gets one in memory that is linear in the length.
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

_MAX_BITMAP_TILES = WORD_BITS  # A row of up to so many tiles is two words of bits, and not a list.
_MAX_ENTRIES = 512  # Entries a row, at most. A row with more tiles lists them in groups.
_TILES_PER_PASS = 2**22  # A table is made a few rows at a time, once it has more tiles than this.
_PARTIAL, _TOTAL, _GROUP, _HEADER = range(4)  # What a row of a table starts with.


class RowSchedule(NamedTuple):
    """Steps below `partial` need the mask, and those from there to `total` do not."""

    partial: Index
    total: Index
    column: Callable[[Index], Index]  # The tile that a step visits.


def range_schedule(hull: Hull, tile: int) -> RowSchedule:
    """A range is visited in a cycle from the end of its full tiles, so both edges come first."""
    down = lambda column: jnp.asarray(udivmod(column, tile)[0])
    first, full_stop = down(hull.any_start), down(hull.all_stop)
    total = jnp.where(hull.any_start < hull.any_stop, down(hull.any_stop + tile - 1) - first, 0)
    full = jnp.maximum(full_stop - down(hull.all_start + tile - 1), 0)
    pivot = jnp.where(full > 0, full_stop - first, 0)

    def column(step: Index) -> Index:
        along = pivot + step
        return first + lax.select(along >= total, along - total, along)

    return RowSchedule(total - full, total, column)


def _bit_counts(word: jax.Array) -> list[jax.Array]:
    """`word`, and then how many bits it has set in each field of 2, 4, 8, 16 and 32 bits."""
    counts = [word]
    for width in 1, 2, 4, 8, 16:
        low = np.uint32((2**WORD_BITS - 1) // (2**width + 1))
        counts.append((counts[-1] & low) + ((counts[-1] >> width) & low))
    return counts


def _of_bits(word: Callable[[Index], jax.Array]) -> RowSchedule:
    """`word(0)` has the partial tiles, and `word(1)` the full ones."""
    partials, fulls = (_bit_counts(word(n))[-1].astype(jnp.int32) for n in (0, 1))

    def column(step: Index) -> Index:
        """A binary search for the set bit that has so many before it."""
        is_full = step >= partials
        before = jnp.where(is_full, step - partials, step).astype(jnp.uint32)
        # It reads the word again, to keep no register from step to step.
        found, tables = jnp.uint32(0), _bit_counts(word(jnp.int32(is_full)))[:-1]
        for level, counts in reversed(list(enumerate(tables))):
            below = (counts >> found) & np.uint32(2**2**level - 1)
            found += jnp.where(before >= below, np.uint32(2**level), np.uint32(0))
            before -= jnp.where(before >= below, below, np.uint32(0))
        return found.astype(jnp.int32)

    return RowSchedule(partials, partials + fulls, column)


@record
class ScheduleTable:
    """`rows [*batch, head, row, :]` holds a header, and then the tiles in the order of their steps.

    In a row that has too many tiles, an entry stands for a group of neighbours. A short row is just
    two words, with a bit for each partial tile and each full one. XLA makes those in one launch.
    """

    rows: jax.Array
    columns: int = static()

    def row(self, owner: tuple[Index, ...], row: Index) -> RowSchedule:
        """`owner` is an index on the batch axes and the head axis."""
        at = *broadcast_index(owner, self.rows.shape), row
        read = lambda n: self.rows[(*at, n)]
        if self.columns <= _MAX_BITMAP_TILES:
            return _of_bits(read)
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
    """All that a backend needs to know of a mask before it starts. A `Range` needs neither."""

    table: ScheduleTable | None = None
    seen_keys: jax.Array | None = None  # An operand. None where no key goes unseen.


def row_schedule(
    pattern: Pattern | None,
    table: ScheduleTable | None,
    tile: Tile,
    owner: tuple[Index, ...],
    row: Index,
) -> RowSchedule:
    """The schedule of the row that `tile` lies in. `owner` is as for `ScheduleTable.row`."""
    grid, axis = tile.coordinates.grid, -1 if tile.key_major else -2
    if table is not None:
        return table.row(owner, row)
    if not isinstance(pattern, Range):
        return RowSchedule(0, grid.shape[-3 - axis], lambda step: step)
    first = row * grid[axis]
    hull = tile.read(pattern).hull(tile.coordinates, first, first + grid[axis] - 1, tile.key_major)
    return range_schedule(hull.joined(), grid[-3 - axis])


def no_token_fully_masked(pattern: Pattern | None, at: Coordinates) -> bool:
    """Whether it is known while tracing that every query sees a key and every key is seen."""
    shows_all = pattern is None or (isinstance(pattern, Range) and not pattern.rules)
    return shows_all or (at.is_aligned and pattern is not None and pattern.shows_diagonal)


@functools.partial(jax.jit, static_argnames=("key_major", "box"))
def plan(
    pattern: Pattern | None, at: Coordinates, *, key_major: bool = False, box: Shape | None = None
) -> SchedulePlan:
    """Schedules a padded pattern. With a `box` of batch entries and heads, those share a row."""
    if pattern is None or isinstance(pattern, Range):
        return SchedulePlan()
    owners, grid = coverage.batch_head_shape(pattern, at), at.grid
    axis = -1 if key_major else -2
    rows, columns, height = grid.shape[axis], grid.shape[-3 - axis], grid[axis]
    count = max(1, min(rows, _TILES_PER_PASS // (columns * math.prod(owners))))
    whole = ArrayTile((*owners, *grid.padded), at)

    def some_rows(first: Index, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
        start: list[Index] = [0] * len(whole.shape)
        shape = list(whole.shape)
        start[axis], shape[axis] = first * height, count * height
        region = dataclasses.replace(whole, shape=tuple(shape), start=tuple(start))
        found = coverage.estimate(pattern, region)
        if known is None:
            found, seen = coverage.settle(pattern, region, found, seen)
        found = Coverage(*(x.mT if key_major else x for x in _joined(found, box)))
        return _listed(found), seen

    def step(n: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first = jnp.minimum(n * count, rows - count)
        new, seen = some_rows(first, carry[1])
        return lax.dynamic_update_slice_in_dim(carry[0], new, first, -2), seen

    with jax.named_scope("maskattn_schedule"):
        known = coverage.seen_keys(pattern, whole)
        seen = jnp.zeros((*owners, 1, grid.padded[1]), bool) if known is None else known
        if count == rows:
            table, seen = some_rows(0, seen)
        else:
            *shape, _, width = (some := jax.eval_shape(some_rows, 0, seen)[0]).shape
            start = jnp.zeros((*shape, rows, width), some.dtype), seen
            table, seen = lax.fori_loop(jnp.int32(0), jnp.int32(cdiv(rows, count)), step, start)
    return SchedulePlan(
        ScheduleTable(table, columns), None if no_token_fully_masked(pattern, at) else seen
    )


def _joined(found: Coverage, box: Shape | None) -> Coverage:
    if box is None:
        return found
    *owners, rows, columns = found.some.shape
    shape = [n for size, most in zip(owners, box) for n in (cdiv(size, most), min(size, most))]
    some, full = (x.reshape(*shape, rows, columns) for x in found)
    inner = range(1, len(shape), 2)
    return Coverage(some.any(inner), full.all(inner))


def _listed(found: Coverage) -> jax.Array:
    """Rows of a `ScheduleTable`."""
    columns = found.some.shape[-1]
    if columns <= _MAX_BITMAP_TILES:
        wanted = jnp.arange(2)[:, None] == 1
        shown = found.some[..., None, :] & (found.full[..., None, :] == wanted)
        return (shown.astype(jnp.uint32) << jnp.arange(columns, dtype=jnp.uint32)).sum(
            -1, dtype=jnp.uint32
        )
    exact = _in_order(found, min(columns, _MAX_ENTRIES))
    if columns <= _MAX_ENTRIES:
        return exact
    group = cdiv(columns, _MAX_ENTRIES)
    some, full = (
        pad_to(x, -1, group * _MAX_ENTRIES).reshape(*x.shape[:-1], -1, group) for x in found
    )
    groups = Coverage(some.any(-1), full.all(-1))
    short = groups.some[..., columns // group, None] * (-columns % group) if columns % group else 0
    coarse = _in_order(groups, _MAX_ENTRIES)
    coarse = coarse.at[..., :_HEADER].multiply(group).at[..., :_GROUP].subtract(short)
    return jnp.where(exact[..., _TOTAL, None] <= _MAX_ENTRIES, exact, coarse)


def _in_order(found: Coverage, width: int) -> jax.Array:
    """The header and the first `width` entries of each row, found by counting and not sorting."""
    some, full = found
    columns = some.shape[-1]
    counts = jnp.cumsum(jnp.concatenate([some & ~full, full], -1), -1, dtype=jnp.int32)
    steps = jnp.arange(width, dtype=jnp.int32)
    find = functools.partial(jnp.searchsorted, v=steps, side="right", method="scan_unrolled")
    order = jnp.vectorize(find, signature="(n)->(m)")(counts).astype(jnp.int32) % columns
    partial, total = counts[..., columns - 1, None], counts[..., -1:]
    return jnp.concatenate([partial, total, jnp.ones_like(total), order], -1)
