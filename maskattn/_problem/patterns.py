"""Compiled masks: a small boolean tree over a few kinds of leaf, of which `ranges` has the last.

A leaf says which pairs of a tile it shows, and which tiles it rules out. Backends ask no more, so
a new leaf needs no code in them.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maskattn._base.arrays import WORD_BITS, negate
from maskattn._base.records import array, record, static
from maskattn._problem.coordinates import MAX_LENGTH
from maskattn._problem.tile import ArrayTile, Tile


class Coverage(NamedTuple):
    """`[*batch, head, query tile, key tile]`: whether some, and whether all pairs are visible."""

    some: jax.Array
    full: jax.Array


class TileExtent(NamedTuple):
    """For each tile, the first and last index of the queries and keys that may be in a pair."""

    queries: tuple[jax.Array, jax.Array]
    keys: tuple[jax.Array, jax.Array]


class Pattern(abc.ABC):
    """A `region` is an `ArrayTile` that spans many tiles of its coordinates' grid."""

    @abc.abstractmethod
    def visible(self, tile: Tile) -> jax.Array: ...

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        """An estimate that errs only towards partial. By default every tile is in doubt."""
        return Coverage(jnp.array(True), jnp.array(False))

    def narrow(self, region: ArrayTile, extent: TileExtent) -> TileExtent:
        """Leaves out of `extent` the tokens at its ends that this pattern pairs with nothing."""
        return extent

    def seen_keys(self, whole: ArrayTile) -> jax.Array | None:
        """An operand of the keys that some query sees, if that needs no look at every pair."""
        return None

    @property
    def is_reflexive(self) -> bool:
        """Whether in aligned self-attention every key that is seen is seen by its own query."""
        return False

    @property
    def shows_diagonal(self) -> bool:
        """Whether in aligned self-attention every query sees its own key."""
        return False


def by_tile(reduce: Callable[..., jax.Array], x: jax.Array, region: ArrayTile) -> jax.Array:
    """Reduces each tile of what was read from `region`."""
    grid, (*rest, queries, keys) = region.unread.grid, x.shape
    height, width = min(queries, grid.query_tile), min(keys, grid.key_tile)
    return reduce(x.reshape(*rest, queries // height, height, keys // width, width), axis=(-3, -1))


def extremes(x: jax.Array, region: ArrayTile) -> tuple[jax.Array, jax.Array]:
    """Each tile's least and greatest entry of what was read from `region`."""
    return by_tile(jnp.min, x, region), by_tile(jnp.max, x, region)


@record
class Flags(Pattern):
    """Pairs whose flag is not 0. As a rule, the int32 flags vary along queries or keys alone."""

    flags: jax.Array

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read(self.flags) != 0

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        return Coverage(*(by_tile(f, self.visible(region), region) for f in (jnp.any, jnp.all)))

    def narrow(self, region: ArrayTile, extent: TileExtent) -> TileExtent:
        def ends(index: jax.Array, old: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first = by_tile(jnp.min, jnp.where(self.visible(region), index, MAX_LENGTH), region)
            last = by_tile(jnp.max, jnp.where(self.visible(region), index, -1), region)
            return jnp.maximum(old[0], first), jnp.minimum(old[1], last)

        queries, keys = self.flags.shape[-2:]
        if keys == 1:
            return extent._replace(queries=region.per_query(lambda t: ends(t, extent.queries)))
        if queries == 1:
            return extent._replace(keys=region.per_key(lambda s: ends(s, extent.keys)))
        return extent

    def seen_keys(self, whole: ArrayTile) -> jax.Array:
        return self.visible(whole).any(-2, keepdims=True)

    @property
    def is_reflexive(self) -> bool:
        return self.flags.shape[-2] == 1


@record
class Holes(Flags):
    """Flags of a cache's slots, which past the left padding hide too few to be worth a table.

    `shown` says about how many are set. It only helps to balance work.
    """

    real_count: jax.Array


@record
class Ids(Pattern):
    """Pairs whose ids are equal. If they are `symmetric`, a token's two match or match nothing."""

    queries: jax.Array
    keys: jax.Array
    symmetric: bool = static(default=False)

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read(self.queries) == tile.read(self.keys)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        def summary(ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            """A tile's least and greatest id, and a bit for each of its ids modulo 32."""
            bits = by_tile(jnp.bitwise_or.reduce, 1 << (ids & (WORD_BITS - 1)), region)
            return *extremes(ids, region), bits

        queries, keys = (summary(region.read(ids)) for ids in (self.queries, self.keys))
        some = (queries[0] <= keys[1]) & (keys[0] <= queries[1]) & (queries[2] & keys[2] != 0)
        return Coverage(some, (queries[0] == keys[1]) & (keys[0] == queries[1]))

    @property
    def is_reflexive(self) -> bool:
        return self.symmetric


@record
class Bits(Pattern):
    """Pairs whose bit is set, as `pack_bits` packs them."""

    words: jax.Array = array("ntw")

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read_bits(self.words)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        grid, words = region.unread.grid, region.read_words(self.words)
        count, spare = -(-grid.key_tile // WORD_BITS), -grid.key_tile % WORD_BITS
        height = min(words.shape[-2], grid.query_tile)
        words = words.reshape(*words.shape[:-2], -1, height, words.shape[-1] // count, count)
        # Only a tile that spans all keys can end inside a word.
        used = jnp.array(
            [2**WORD_BITS - 1] * (count - 1) + [(2**WORD_BITS - 1) >> spare], jnp.uint32
        )
        return Coverage((words & used != 0).any((-3, -1)), (words & used == used).all((-3, -1)))

    def seen_keys(self, whole: ArrayTile) -> jax.Array:
        return whole.read_bits(jnp.bitwise_or.reduce(self.words, axis=-2, keepdims=True))


@record
class AllOf(Pattern):
    children: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_and, [part.visible(tile) for part in self.children])

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        for part in self.children:
            extent = part.narrow(region, extent)
        found = zip(*(part.coverage(region, extent) for part in self.children), strict=True)
        return Coverage(*(functools.reduce(jnp.logical_and, xs) for xs in found))

    @property
    def is_reflexive(self) -> bool:
        return all(part.is_reflexive for part in self.children)

    @property
    def shows_diagonal(self) -> bool:
        return all(part.shows_diagonal for part in self.children)


@record
class AnyOf(Pattern):
    children: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_or, [part.visible(tile) for part in self.children])

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        found = zip(*(part.coverage(region, extent) for part in self.children), strict=True)
        return Coverage(*(functools.reduce(jnp.logical_or, xs) for xs in found))

    @property
    def shows_diagonal(self) -> bool:
        return any(part.shows_diagonal for part in self.children)


@record
class Not(Pattern):
    part: Pattern

    def visible(self, tile: Tile) -> jax.Array:
        return negate(self.part.visible(tile))

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        some, full = self.part.coverage(region, extent)
        return Coverage(~full, ~some)
