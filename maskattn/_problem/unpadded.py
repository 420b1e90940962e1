"""Rewrites a pattern or score term to use positions that skip padding.

Backends know only slots, and no key is moved: the positions become two more side inputs. A
`by_slot` argument is the pattern or term as it would be without padding.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base import checks
from maskattn._base.records import maybe, record, static
from maskattn._problem import ranges
from maskattn._problem.patterns import Bits, Coverage, Flags, Ids, Pattern, TileExtent, extremes
from maskattn._problem.ranges import Range
from maskattn._problem.terms import LazyGradients, Term, TermResult
from maskattn._problem.tile import ArrayTile, PositionedTile, Positions, Tile


def pattern(by_slot: Pattern, positions: Positions, is_self_attention: bool) -> Pattern:
    if isinstance(by_slot, Flags | Ids | Bits):  # Already computed from the positions.
        return by_slot
    if not isinstance(by_slot, Range):
        return _PositionedPattern(by_slot, positions)
    return ranges.intersect(*(_slots_of(x, positions, is_self_attention) for x in by_slot.rules))


def term(by_slot: Term, positions: Positions) -> Term:
    return cast(Term, _PositionedTerm(by_slot, positions))


def _slots_of(rule: ranges.RangeRule, positions: Positions, is_self_attention: bool) -> Pattern:
    """Positions never decrease along the slots, so a range of positions is a range of slots."""
    first_slot = lambda j: j if positions.key is None else _searchsorted(positions.key, j)
    start, stop = (maybe(first_slot, j) for j in rule.keys_of(positions.query))
    if any(x is not None and x.shape[-2] != 1 for x in (start, stop)):
        return Spans(start, stop, seen_on_diagonal=is_self_attention and rule.seen_on_diagonal)
    # All queries share one range, as in one-token decode, so no schedule table is needed.
    rules = maybe(ranges.KeysFrom, start), maybe(ranges.KeysBefore, stop)
    return Range(tuple(rule for rule in rules if rule is not None))


@jax.jit
def _searchsorted(keys: jax.Array, wanted: jax.Array) -> jax.Array:
    """For each query's `wanted` position, the first slot whose key has at least that position."""
    method = "sort" if checks.is_symbolic(*keys.shape[-1:]) else "scan_unrolled"
    search = functools.partial(jnp.searchsorted, method=method)
    slots = jnp.vectorize(search, signature="(s),(t)->(t)")(keys[..., 0, :], wanted[..., 0])
    return slots.astype(jnp.int32)[..., None]


@record
class _PositionedPattern(Pattern):
    pattern: Pattern
    positions: Positions

    def visible(self, tile: Tile) -> jax.Array:
        return self.pattern.visible(PositionedTile.of(tile, self.positions))

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        return self.pattern.coverage(PositionedTile.of(region, self.positions), extent)


@record
class _PositionedTerm:
    """A `Term` that forwards all other attributes to `term`."""

    term: Term
    positions: Positions

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "term"), name)

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        result = self.term.apply(PositionedTile.of(tile, self.positions), x, scale)
        count = sum(x is not None for x in vars(self.positions).values())

        def pullback(d: jax.Array) -> tuple[jax.Array, LazyGradients]:
            d, gradients = result.pullback(d)
            return d, [*gradients, *[None] * count]  # Positions have no gradient.

        return result._replace(pullback=pullback)

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        key = self.positions.key
        return self.term.define(scores, self.positions.query, j if key is None else key)


@record
class Spans(Pattern):
    """A `Range` under padding: each query sees key slots `[start, stop)`, which never decrease."""

    start: jax.Array | None
    stop: jax.Array | None
    seen_on_diagonal: bool = static(default=False)

    def visible(self, tile: Tile) -> jax.Array:
        slots = tile.per_key(tile.coordinates.key_position)
        tests = [] if self.start is None else [slots >= tile.read(self.start)]
        tests += [] if self.stop is None else [slots < tile.read(self.stop)]
        return functools.reduce(jnp.logical_and, tests)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        first, last = map(region.coordinates.key_position, extent.keys)
        some = full = jnp.array(True)
        if self.start is not None:
            least, greatest = extremes(region.read(self.start), region)
            some, full = some & (least <= last), full & (greatest <= first)
        if self.stop is not None:
            least, greatest = extremes(region.read(self.stop), region)
            some, full = some & (first < greatest), full & (last < least)
        return Coverage(some, full)


def seen_through_spans(
    leaves: Sequence[Pattern], whole: ArrayTile, real_queries: jax.Array | None
) -> jax.Array:
    """`Pattern.seen_keys` for an intersection of `Range`s and `Spans`, by real queries only."""
    coords, (queries, keys) = whole.coordinates, whole.shape[-2:]
    start, stop = jnp.zeros((queries, 1), jnp.int32), jnp.full((queries, 1), keys, jnp.int32)
    for leaf in leaves:
        if isinstance(leaf, Range):
            low, high = whole.per_query(functools.partial(leaf.bounds, coords, key_major=False))
        else:
            assert isinstance(leaf, Spans)
            index = functools.partial(coords.index_at, of_keys=True)
            low, high = maybe(index, leaf.start), maybe(index, leaf.stop)
        start = start if low is None else jnp.maximum(start, low)
        stop = stop if high is None else jnp.minimum(stop, high)
    if real_queries is not None:
        stop = jnp.where(real_queries, stop, 0)

    @functools.partial(jnp.vectorize, signature="(t),(t)->(s)")
    def of_sequence(start: jax.Array, stop: jax.Array) -> jax.Array:
        """Starts are sorted, so the queries that start at or before a key are a prefix."""
        key = jnp.arange(keys, dtype=jnp.int32)
        started = jnp.searchsorted(start, key, side="right", method="scan_unrolled")
        return (started > 0) & (key < lax.cummax(stop)[started - 1])

    return of_sequence(start[..., 0], stop[..., 0])[..., None, :]
