"""The mask leaf in which each query sees one range of keys, given by arrays.

It is what a `Range` becomes when its positions skip padding.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.records import maybe, record, static
from maskattn._problem.patterns import Coverage, Pattern, TileExtent, extremes
from maskattn._problem.ranges import Range
from maskattn._problem.tile import ArrayTile, Tile


@record
class Spans(Pattern):
    """Each query sees the key slots `[start, stop)`. Neither bound falls from query to query."""

    start: jax.Array | None
    stop: jax.Array | None
    reflexive: bool = static(default=False)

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

    @property
    def is_reflexive(self) -> bool:
        return self.reflexive


def seen_keys(
    parts: Sequence[Pattern], whole: ArrayTile, real_queries: jax.Array | None
) -> jax.Array:
    """An operand of the keys that some real query sees through all `parts`, ranges and spans."""
    at, (queries, keys) = whole.coordinates, whole.shape[-2:]
    start, stop = jnp.zeros((queries, 1), jnp.int32), jnp.full((queries, 1), keys, jnp.int32)
    for part in parts:
        if isinstance(part, Range):
            low, high = whole.per_query(functools.partial(part.bounds, at, key_major=False))
        else:
            assert isinstance(part, Spans)
            index = functools.partial(at.before, of_keys=True)
            low, high = maybe(index, part.start), maybe(index, part.stop)
        start = start if low is None else jnp.maximum(start, low)
        stop = stop if high is None else jnp.minimum(stop, high)
    if real_queries is not None:
        stop = jnp.where(real_queries, stop, 0)

    @functools.partial(jnp.vectorize, signature="(t),(t)->(s)")
    def of_sequence(start: jax.Array, stop: jax.Array) -> jax.Array:
        """Starts never fall, so the queries that start at or before a key are the first so many."""
        key = jnp.arange(keys, dtype=jnp.int32)
        started = jnp.searchsorted(start, key, side="right", method="scan_unrolled")
        return (started > 0) & (key < lax.cummax(stop)[started - 1])

    return of_sequence(start[..., 0], stop[..., 0])[..., None, :]
