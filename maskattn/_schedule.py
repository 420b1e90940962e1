"""The tile schedule: for each row of tiles, which tiles to visit, partial ones first."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _coverage, _pattern
from maskattn._coverage import Coverage, Grid
from maskattn._pattern import Band, Pattern
from maskattn._tile import Index, record, shared_index, static

# A list takes four bytes a tile. Beyond this many, a conjunction gets a range for each row instead,
# which visits the empty tiles between two runs of one id.
_MOST_LISTED = 2**26


class Visits(NamedTuple):
    """One row of a schedule. Steps below `partial` need the mask; those up to `total` do not."""

    partial: Any
    total: Any
    tile: Callable[[Index], Index]


@record
class Schedule:
    """Arrays are `[batch, head, row, ...]`, or references to them inside a kernel.

    With no mask there are none. A range of tiles takes four numbers a row: it is walked cyclically
    from the end of its full tiles, so that the partial ones at both ends come first. Any other set
    of tiles is listed in `order`.
    """

    columns: int = static()
    partial: Any = None
    total: Any = None
    first: Any = None
    pivot: Any = None
    order: Any = None

    @property
    def has_partial(self) -> bool:
        return self.partial is not None

    def visits(self, batch: tuple[Index, int], head: tuple[Index, int], row: Index) -> Visits:
        """`batch` and `head` are each an index and the size of the axis that it counts along."""
        if not self.has_partial:
            return Visits(0, self.columns, lambda step: step)
        batches, heads, _ = self.total.shape
        at = shared_index(*batch, batches), shared_index(*head, heads), row
        partial, total = self.partial[at], self.total[at]
        if self.order is not None:
            return Visits(partial, total, lambda step: self.order[(*at, step)])
        first, pivot = self.first[at], self.pivot[at]

        def tile(step: Index) -> Index:
            along = pivot + step
            return first + lax.select(along >= total, along - total, along)

        return Visits(partial, total, tile)


class Plan(NamedTuple):
    """All that a backend needs to know of a mask before it starts."""

    by_query: Schedule
    by_key: Schedule
    # `[batch, head, key]`, or None where it is known that no key goes unseen.
    seen_keys: jax.Array | None


@functools.partial(jax.jit, static_argnums=1)
def plan(pattern: Pattern | None, grid: Grid) -> Plan:
    """Schedules a pattern that is padded to whole tiles. The compiler drops what goes unused."""
    rows, columns = grid.shape
    if pattern is None:
        return Plan(Schedule(columns), Schedule(rows), None)
    with jax.named_scope("maskattn_schedule"):
        if isinstance(pattern, Band) and not pattern.has_flags:
            queries = _coverage.hull(pattern.queries, grid.queries, grid.query_tile, grid.keys)
            keys = _coverage.hull(pattern.keys, grid.keys, grid.key_tile, grid.queries)
            by_query = _as_ranges(queries, grid.key_tile, columns)
            by_key = _as_ranges(keys, grid.query_tile, rows)
            seen = _coverage.seen_keys(pattern, grid)
        elif _prefers_ranges(pattern, grid):
            queries, _ = _coverage.conjunction_hull(pattern, grid, key_major=False)
            keys, seen = _coverage.conjunction_hull(pattern, grid, key_major=True)
            by_query = _as_ranges(queries, grid.key_tile, columns)
            by_key = _as_ranges(keys, grid.query_tile, rows)
        else:
            coverage, seen = _coverage.survey(pattern, grid)
            by_query = _as_lists(coverage)
            by_key = _as_lists(Coverage(*(x.swapaxes(2, 3) for x in coverage)))
    return Plan(by_query, by_key, None if _pattern.leaves_nothing_out(pattern) else seen)


@functools.partial(jax.jit, static_argnums=(1, 2))
def joined(pattern: Pattern, grid: Grid, box: tuple[int, int]) -> tuple[Schedule, jax.Array | None]:
    """A plan's `by_query` and `seen_keys`, with a schedule for each `box` of batches and heads."""
    with jax.named_scope("maskattn_schedule"):
        extent = _pattern.extent(pattern)
        sizes = [min(pair) for pair in zip(box, extent, strict=True)]
        boxed = lambda x: x.reshape(extent[0] // sizes[0], sizes[0], -1, sizes[1], *x.shape[2:])
        if _prefers_ranges(pattern, grid):
            hull, _ = _coverage.conjunction_hull(pattern, grid, key_major=False)
            _, seen = _coverage.conjunction_hull(pattern, grid, key_major=True)
            joins = jnp.min, jnp.max, jnp.max, jnp.min
            hull = _coverage.Hull(*(join(boxed(x), (1, 3)) for join, x in zip(joins, hull)))
            schedule = _as_ranges(hull, grid.key_tile, grid.shape[1])
        else:
            (some, full), seen = _coverage.survey(pattern, grid)
            schedule = _as_lists(Coverage(boxed(some).any((1, 3)), boxed(full).all((1, 3))))
    return schedule, None if _pattern.leaves_nothing_out(pattern) else seen


def _prefers_ranges(pattern: Pattern, grid: Grid) -> bool:
    tiles = math.prod((*_pattern.extent(pattern), *grid.shape))
    return tiles > _MOST_LISTED and _coverage.is_conjunction(pattern)


def _as_ranges(hull: _coverage.Hull, tile: int, columns: int) -> Schedule:
    first = hull.any_start // tile
    total = jnp.maximum((hull.any_stop + tile - 1) // tile - first, 0)
    full_stop = hull.all_stop // tile
    full = jnp.maximum(full_stop - (hull.all_start + tile - 1) // tile, 0)
    pivot = jnp.where(full > 0, full_stop - first, 0)
    return Schedule(columns, total - full, total, first, pivot)


def _as_lists(coverage: Coverage) -> Schedule:
    some, full = coverage
    partial = some & ~full
    rank = jnp.where(partial, 0, jnp.where(full, 1, 2)).astype(jnp.int32)
    order = jnp.argsort(rank, axis=-1, stable=True).astype(jnp.int32)
    count = functools.partial(jnp.sum, axis=-1, dtype=jnp.int32)
    return Schedule(some.shape[-1], count(partial), count(some), order=order)
