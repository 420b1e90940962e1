"""Patterns: compiled masks, as a boolean tree over leaves. `ranges` has the most common leaf.

A pattern masks a tile, and classifies tiles as empty, partial or full. Backends ask nothing more,
so a new leaf needs no backend code.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maskattn._base.arrays import WORD_BITS, cdiv, negate
from maskattn._base.records import array, record, static
from maskattn._problem.coordinates import MAX_LENGTH
from maskattn._problem.tile import ArrayTile, Tile


class Coverage(NamedTuple):
    """Per tile, `[*batch, head, row, column]`: whether some, and whether all, pairs are visible."""

    some: jax.Array
    full: jax.Array


class TileExtent(NamedTuple):
    """Per tile, the first and last query and key index, less any that `Pattern.narrow` trims."""

    queries: tuple[jax.Array, jax.Array]
    keys: tuple[jax.Array, jax.Array]


class Pattern(abc.ABC):
    """A `region` argument spans many tiles of the score matrix, and `whole` spans all of it."""

    @abc.abstractmethod
    def visible(self, tile: Tile) -> jax.Array: ...

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        """Conservative: it may call an empty or full tile partial, and by default always does."""
        return Coverage(jnp.array(True), jnp.array(False))

    def narrow(self, region: ArrayTile, extent: TileExtent) -> TileExtent:
        """Trims from `extent` the tokens at either end that this pattern masks entirely."""
        return extent

    def seen_keys(self, whole: ArrayTile) -> jax.Array | None:
        """Per key, whether any query sees it. None if that takes evaluating every pair."""
        return None

    @property
    def seen_on_diagonal(self) -> bool:
        """Whether, in self-attention, any key that is seen at all is seen by its own query."""
        return False

    @property
    def shows_diagonal(self) -> bool:
        """Whether, in self-attention, every query sees its own key."""
        return False


def _by_tile(reduce: Callable[..., jax.Array], x: jax.Array, region: ArrayTile) -> jax.Array:
    """Reduces `x`, which was read from `region`, to one value per tile."""
    grid, (*rest, queries, keys) = region.global_coordinates.grid, x.shape
    height, width = min(queries, grid.query_tile), min(keys, grid.key_tile)
    return reduce(x.reshape(*rest, queries // height, height, keys // width, width), axis=(-3, -1))


def extremes(x: jax.Array, region: ArrayTile) -> tuple[jax.Array, jax.Array]:
    """The minimum and maximum of `x` in each tile."""
    return _by_tile(jnp.min, x, region), _by_tile(jnp.max, x, region)


@record
class Flags(Pattern):
    """Visible where an int32 flag is not 0. Usually one flag per query or key, as for padding."""

    flags: jax.Array

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read(self.flags) != 0

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        return Coverage(*(_by_tile(f, self.visible(region), region) for f in (jnp.any, jnp.all)))

    def narrow(self, region: ArrayTile, extent: TileExtent) -> TileExtent:
        def ends(index: jax.Array, old: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first = _by_tile(jnp.min, jnp.where(self.visible(region), index, MAX_LENGTH), region)
            last = _by_tile(jnp.max, jnp.where(self.visible(region), index, -1), region)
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
    def seen_on_diagonal(self) -> bool:
        return self.flags.shape[-2] == 1


@record
class Holes(Flags):
    """Flags for a cache's real tokens. Decode expects few holes, and builds no schedule table."""

    real_count: jax.Array  # About how many flags are set. Only for load balancing.


@record
class Ids(Pattern):
    """Visible where the query's id equals the key's, as for packed documents."""

    queries: jax.Array
    keys: jax.Array
    seen_on_diagonal: bool = static(default=False)

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read(self.queries) == tile.read(self.keys)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        def summary(ids: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            """Per tile: the least id, the greatest, and a bitset of the ids modulo 32."""
            bits = _by_tile(jnp.bitwise_or.reduce, 1 << (ids & (WORD_BITS - 1)), region)
            return *extremes(ids, region), bits

        q_min, q_max, q_bits = summary(region.read(self.queries))
        k_min, k_max, k_bits = summary(region.read(self.keys))
        some = (q_min <= k_max) & (k_min <= q_max) & (q_bits & k_bits != 0)
        return Coverage(some, (q_min == k_max) & (k_min == q_max))


@record
class Bits(Pattern):
    """A dense mask with one bit per pair, from `pack_bits`."""

    words: jax.Array = array("ntw")

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read_bits(self.words)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        grid, words = region.global_coordinates.grid, region.read_words(self.words)
        count, spare = cdiv(grid.key_tile, WORD_BITS), -grid.key_tile % WORD_BITS
        height = min(words.shape[-2], grid.query_tile)
        words = words.reshape(*words.shape[:-2], -1, height, words.shape[-1] // count, count)
        # Only a tile that spans all keys can end inside a word.
        ones = 2**WORD_BITS - 1
        used = jnp.array([ones] * (count - 1) + [ones >> spare], jnp.uint32)
        return Coverage((words & used != 0).any((-3, -1)), (words & used == used).all((-3, -1)))

    def seen_keys(self, whole: ArrayTile) -> jax.Array:
        return whole.read_bits(jnp.bitwise_or.reduce(self.words, axis=-2, keepdims=True))


@record
class AllOf(Pattern):
    children: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_and, [x.visible(tile) for x in self.children])

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        for child in self.children:
            extent = child.narrow(region, extent)
        each = zip(*(child.coverage(region, extent) for child in self.children), strict=True)
        return Coverage(*(functools.reduce(jnp.logical_and, xs) for xs in each))

    @property
    def seen_on_diagonal(self) -> bool:
        return all(child.seen_on_diagonal for child in self.children)

    @property
    def shows_diagonal(self) -> bool:
        return all(child.shows_diagonal for child in self.children)


@record
class AnyOf(Pattern):
    children: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_or, [x.visible(tile) for x in self.children])

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        each = zip(*(child.coverage(region, extent) for child in self.children), strict=True)
        return Coverage(*(functools.reduce(jnp.logical_or, xs) for xs in each))

    @property
    def shows_diagonal(self) -> bool:
        return any(child.shows_diagonal for child in self.children)


@record
class Not(Pattern):
    child: Pattern

    def visible(self, tile: Tile) -> jax.Array:
        return negate(self.child.visible(tile))

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        some, full = self.child.coverage(region, extent)
        return Coverage(~full, ~some)
