"""`Range`: the pattern for causal, window, chunk, prefix and length masks.

Each query sees one contiguous range of keys, given in closed form. So a kernel computes its loop
bounds from a few scalars, and needs no schedule table.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index
from maskattn._base.records import maybe, record
from maskattn._problem.coordinates import MAX_LENGTH, MAX_OFFSET, Coordinates
from maskattn._problem.patterns import AllOf, AnyOf, Coverage, Pattern, TileExtent
from maskattn._problem.tile import ArrayTile, Tile

type Bounds = tuple[jax.Array | None, jax.Array | None]  # `[start, stop)`. None is no bound.

_FIRST, _LAST = -MAX_OFFSET, MAX_OFFSET + MAX_LENGTH  # Every position lies between these.


class RangeRule(abc.ABC):
    """Ranges of positions. From one token to the next, they move only forward and leave no gap."""

    shows_diagonal: ClassVar[bool] = True  # See `Pattern` for this and `seen_on_diagonal`.
    seen_on_diagonal: ClassVar[bool] = True
    is_staircase: ClassVar[bool] = False  # Whether every query's range starts at the first key.

    @abc.abstractmethod
    def keys_of(self, i: jax.Array) -> Bounds:
        """The keys that the query at position `i` sees."""

    @abc.abstractmethod
    def queries_of(self, j: jax.Array) -> Bounds:
        """The queries that see the key at position `j`."""


@record
class CausalRule(RangeRule):
    is_staircase = True

    def keys_of(self, i: jax.Array) -> Bounds:
        return None, i + 1

    def queries_of(self, j: jax.Array) -> Bounds:
        return j, None


@record
class WindowRule(RangeRule):
    """A size below zero counts as zero."""

    left: jax.Array | None
    right: jax.Array | None

    def keys_of(self, i: jax.Array) -> Bounds:
        return _around(i, self.left, self.right)

    def queries_of(self, j: jax.Array) -> Bounds:
        return _around(j, self.right, self.left)


def _around(x: jax.Array, before: jax.Array | None, after: jax.Array | None) -> Bounds:
    """`x - before` and `x + after + 1`, saturating."""
    before, after = (maybe(lambda n: jnp.maximum(n, 0), size) for size in (before, after))
    start = maybe(lambda n: jnp.maximum(x, _FIRST + n) - n, before)
    return start, maybe(lambda n: jnp.minimum(x, _LAST - n) + n + 1, after)


@record
class ChunkRule(RangeRule):
    """A size below 1 counts as 1."""

    size: jax.Array

    def keys_of(self, i: jax.Array) -> Bounds:
        i, size = jnp.broadcast_arrays(i, jnp.maximum(self.size, 1))
        rest = lax.rem(i, size)
        start = i - jnp.where(rest < 0, rest + size, rest)
        return start, jnp.minimum(start, _LAST - size) + size

    def queries_of(self, j: jax.Array) -> Bounds:
        return self.keys_of(j)


def _all_or_none(condition: jax.Array) -> Bounds:
    return jnp.where(condition, jnp.int32(_FIRST), jnp.int32(_LAST)), None


@record
class KeysBefore(RangeRule):
    stop: jax.Array
    shows_diagonal = False
    is_staircase = True

    def keys_of(self, i: jax.Array) -> Bounds:
        return None, self.stop

    def queries_of(self, j: jax.Array) -> Bounds:
        return _all_or_none(j < self.stop)


@record
class KeysFrom(RangeRule):
    start: jax.Array
    shows_diagonal = False

    def keys_of(self, i: jax.Array) -> Bounds:
        return self.start, None

    def queries_of(self, j: jax.Array) -> Bounds:
        return None, jnp.where(j >= self.start, jnp.int32(_LAST), jnp.int32(_FIRST))


@record
class QueriesBefore(RangeRule):
    stop: jax.Array
    shows_diagonal = seen_on_diagonal = False

    def keys_of(self, i: jax.Array) -> Bounds:
        return _all_or_none(i < self.stop)

    def queries_of(self, j: jax.Array) -> Bounds:
        return None, self.stop


@record
class UnionRule(RangeRule):
    """The union of staircases, such as a causal mask and a prefix."""

    rules: tuple[RangeRule, ...]
    is_staircase = True

    @property
    def shows_diagonal(self) -> bool:  # type: ignore[override]
        return any(rule.shows_diagonal for rule in self.rules)

    def keys_of(self, i: jax.Array) -> Bounds:
        return None, _reduce(jnp.maximum, [rule.keys_of(i)[1] for rule in self.rules])

    def queries_of(self, j: jax.Array) -> Bounds:
        return _reduce(jnp.minimum, [rule.queries_of(j)[0] for rule in self.rules]), None


def _reduce(fn: Callable[..., jax.Array], xs: Sequence[Index | None]) -> jax.Array | None:
    given = [jnp.asarray(x, jnp.int32) for x in xs if x is not None]
    return functools.reduce(fn, given) if given else None


class Hull(NamedTuple):
    """Two column ranges: visible to any of a tile's rows, and visible to all of them."""

    any_start: jax.Array
    any_stop: jax.Array
    all_start: jax.Array
    all_stop: jax.Array

    def joined(self) -> Hull:
        """Reduces the hulls of several batch entries to one."""
        if not any(x.ndim for x in self):
            return self
        sees = self.any_start < self.any_stop
        start, stop = jnp.where(sees, self.any_start, _LAST), jnp.where(sees, self.any_stop, 0)
        return Hull(start.min(), stop.max(), self.all_start.max(), self.all_stop.min())


@record
class Range(Pattern):
    """The intersection of `rules`. It also masks the keys that pad the last tile.

    Within a tile, use `tile.read(range)`, and pass `tile.coordinates` as `coords`.
    """

    rules: tuple[RangeRule, ...]

    def bounds(self, coords: Coordinates, row: jax.Array, key_major: bool) -> Bounds:
        """The column indices that are visible in a row. If `key_major`, rows are keys."""
        grid = coords.grid
        if key_major:
            each = [rule.queries_of(coords.key_position(row)) for rule in self.rules]
        else:  # Queries that pad the last tile repeat the last real one.
            row = grid.clamp_query(row)
            each = [rule.keys_of(coords.query_position(row)) for rule in self.rules]
        index = functools.partial(coords.index_at, of_keys=not key_major)
        start = maybe(index, _reduce(jnp.maximum, [x for x, _ in each]))
        stop = maybe(index, _reduce(jnp.minimum, [x for _, x in each]))
        if key_major and grid.pads_queries:
            extend = lambda x: jnp.where(x >= grid.queries, jnp.int32(grid.padded[0]), x)
            start, stop = maybe(extend, start), maybe(extend, stop)
        if grid.keys % grid.key_tile and key_major:
            start = _reduce(jnp.maximum, [start, jnp.where(row < grid.keys, 0, grid.padded[0])])
        elif grid.keys % grid.key_tile:
            stop = _reduce(jnp.minimum, [stop, grid.keys])
        return start, stop

    def hull(self, coords: Coordinates, first: Index, last: Index, key_major: bool) -> Hull:
        """The hull of rows `first` to `last`. Bounds never decrease, so the ends determine it."""
        rows, columns = coords.grid[:2][:: -1 if key_major else 1]
        end = coords.grid.padded[0 if key_major else 1]

        def bounds(row: Index) -> tuple[jax.Array, jax.Array]:
            start, stop = self.bounds(coords, jnp.int32(row), key_major)
            stop = jnp.int32(end) if stop is None else jnp.minimum(stop, end)
            return jnp.int32(0) if start is None else start, stop

        # Rows that start past the last column are fully masked, so their stop must be ignored.
        last_stop = self.bounds(coords, jnp.int32(columns - 1), not key_major)[1]
        live_rows = _reduce(jnp.minimum, [last_stop, rows])
        assert live_rows is not None
        any_start, all_stop = bounds(first)
        any_stop = bounds(jnp.maximum(jnp.minimum(last, live_rows - 1), 0))[1]
        any_stop = jnp.where(first < live_rows, any_stop, 0)
        return Hull(any_start, any_stop, bounds(last)[0], all_stop)

    def seen_span(self, coords: Coordinates) -> tuple[jax.Array, jax.Array]:
        """The range of keys that any query sees. In a ring, perhaps another device's query."""
        return self.hull(coords, 0, coords.grid.queries - 1, key_major=False)[:2]

    def visible(self, tile: Tile) -> jax.Array:
        read, (first, offset) = tile.read(self), tile.columns()
        per_row = tile.per_key if tile.key_major else tile.per_query
        start, stop = per_row(lambda row: read.bounds(tile.coordinates, row, tile.key_major))
        tests = [] if start is None else [offset >= start - first]
        tests += [] if stop is None else [offset < stop - first]
        return functools.reduce(jnp.logical_and, tests)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        hull = region.read(self).hull(region.coordinates, *extent.queries, key_major=False)
        first, last = extent.keys
        some = jnp.maximum(hull.any_start, first) < jnp.minimum(hull.any_stop, last + 1)
        return Coverage(some, (hull.all_start <= first) & (last < hull.all_stop))

    def seen_keys(self, whole: ArrayTile, real_queries: jax.Array | None = None) -> jax.Array:
        """If `real_queries`, a boolean side input, is given, only those queries count."""
        if real_queries is None:
            first, end = self.seen_span(whole.coordinates)
            return whole.per_key(lambda s: (first <= s) & (s < end))
        start, stop = whole.per_key(lambda s: self.bounds(whole.coordinates, s, key_major=True))
        real = jnp.broadcast_to(real_queries, (*real_queries.shape[:-2], whole.shape[-2], 1)).mT
        counts = jnp.cumulative_sum(real, axis=-1, dtype=jnp.int32, include_initial=True)
        before = lambda index: jnp.take_along_axis(counts, index, axis=-1, mode="clip")
        until_stop = counts[..., -1:] if stop is None else before(stop)
        return (0 if start is None else before(start)) < until_stop

    @property
    def seen_on_diagonal(self) -> bool:
        return all(rule.seen_on_diagonal for rule in self.rules)

    @property
    def shows_diagonal(self) -> bool:
        return all(rule.shows_diagonal for rule in self.rules)


def intersect(*patterns: Pattern | None) -> Pattern:
    """The intersection, with all `Range`s joined into one, which comes first."""
    flat = [p for x in patterns if x for p in (x.children if isinstance(x, AllOf) else [x])]
    ranges = [x for x in flat if isinstance(x, Range)]
    children = [x for x in flat if not isinstance(x, Range)]
    if ranges:
        children.insert(0, Range(tuple(rule for x in ranges for rule in x.rules)))
    return children[0] if len(children) == 1 else AllOf(tuple(children))


def unite(*patterns: Pattern) -> Pattern:
    """The union, with all staircases joined into one `Range`."""
    flat = [p for x in patterns for p in (x.children if isinstance(x, AnyOf) else [x])]
    ranges = [x for x in flat if isinstance(x, Range)]
    stairs = [x for x in ranges if len(x.rules) == 1 and x.rules[0].is_staircase]
    children = [x for x in flat if x not in stairs]
    if stairs:
        children.insert(0, Range((UnionRule(tuple(x.rules[0] for x in stairs)),)))
    return children[0] if len(children) == 1 else AnyOf(tuple(children))
