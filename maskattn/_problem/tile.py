"""A tile of (query, key) pairs: what mask and score code may ask of the place where it runs.

That code is written once against `Tile`. `ArrayTile` serves XLA, and the kernels have their own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import WORD_BITS, Index, Shape, broadcast_index, cdiv
from maskattn._base.records import record
from maskattn._problem.coordinates import Coordinates


class SparseGradient(NamedTuple):
    """A share in a gradient that only some pairs have. Most tiles need no look at each pair.

    Attributes:
      select: Gives the pairs that have it.
      is_mixed: A scalar, which is False only if the tile's pairs all have it or all lack it.
      all_selected: Which of those two it is.
      entry: For a table, gives each pair's entry. Only mixed tiles add to a table.
    """

    values: jax.Array
    select: Callable[[], jax.Array]
    is_mixed: jax.Array
    all_selected: jax.Array | bool = False
    entry: Callable[[], jax.Array] | None = None

    def dense(self) -> jax.Array:
        return jnp.where(self.select(), self.values, 0)


type PairGradient = jax.Array | SparseGradient


class Tile(Protocol):
    """Every result broadcasts against the tile's scores."""

    # What stands in for the `lax` operations of these names in a caller's function.
    operations: ClassVar[Mapping[str, Callable[..., jax.Array]]]

    @property
    def key_major(self) -> bool:
        """Whether rows are keys and columns queries, not the other way round."""

    @property
    def coordinates(self) -> Coordinates:
        """The problem's, already read."""

    def read[T](self, operands: T) -> T:
        """The value at each pair of an operand, or of each in a tree."""

    def read_bits(self, words: jax.Array) -> jax.Array:
        """The bit of each pair, from an array with the axes "ntw"."""

    def lookup(self, table: jax.Array, index: jax.Array) -> jax.Array:
        """Each pair's entry of a table. `index` must be in range."""

    def ends(self) -> tuple[tuple[jax.Array, jax.Array], ...]:
        """The first and last index of the tile's queries, and those of its keys."""

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's query index. It must be elementwise."""

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's key index."""

    def columns(self) -> tuple[Index, jax.Array]:
        """Two terms of each pair's column index, of which the second is the cheaper to compare."""


@record
class Positions:
    """Token positions that differ from the slots, because they skip padding. All are operands.

    Attributes:
      query: `i`, for each query.
      key: `j`, for each key. None where each key's position is its slot.
      least_drift: Over a sequence's real pairs, the least by which `i - j` exceeds the same
        difference of slots. With `greatest_drift`, it bounds a tile's distances by scalars.
    """

    query: jax.Array
    key: jax.Array | None
    least_drift: jax.Array
    greatest_drift: jax.Array


@dataclasses.dataclass(frozen=True)
class PositionedTile:
    """A tile for which the functions below give these `positions`, in place of the slots."""

    tile: Tile
    positions: Positions

    @staticmethod
    def of[T: Tile](tile: T, positions: Positions) -> T:
        return cast(T, PositionedTile(tile, positions))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tile, name)


def query_positions(tile: Tile) -> jax.Array:
    """Each pair's `i`. The queries that only fill the last tile are copies of the last real one."""
    if isinstance(tile, PositionedTile):
        return tile.read(tile.positions.query)
    at, grid = tile.coordinates, tile.coordinates.grid
    real = lambda t: jnp.minimum(t, grid.queries - 1) if grid.queries % grid.query_tile else t
    return tile.per_query(lambda t: at.query_position(real(t)))


def key_positions(tile: Tile) -> jax.Array:
    if isinstance(tile, PositionedTile) and tile.positions.key is not None:
        return tile.read(tile.positions.key)
    return tile.per_key(tile.coordinates.key_position)


def distances(tile: Tile) -> jax.Array:
    """Each pair's `i - j`. Where columns are consecutive, a kernel only adds constants to rows."""
    if isinstance(tile, PositionedTile):
        return query_positions(tile) - key_positions(tile)
    at, (first, further) = tile.coordinates, tile.columns()
    # This changes no value. It keeps the compiler from regrouping the sum into one register a pair.
    apart = lambda x: jnp.maximum(x, -(2**31 - 1))
    if not tile.key_major and not at.keys:
        return apart(query_positions(tile) - first) - further
    if tile.key_major and not at.queries and at.grid.queries % at.grid.query_tile == 0:
        return apart(at.query_position(jnp.asarray(first)) - key_positions(tile)) + further
    return query_positions(tile) - key_positions(tile)


def distance_range(tile: Tile) -> tuple[jax.Array, jax.Array]:
    """Scalar bounds on `i - j` over the tile's real pairs: the least, and the greatest."""
    at, ((first_query, last_query), (first_key, last_key)) = tile.coordinates, tile.ends()
    least = at.query_position(first_query) - at.key_position(last_key)
    greatest = at.query_position(last_query) - at.key_position(first_key)
    if isinstance(tile, PositionedTile):
        least += tile.read(tile.positions.least_drift)
        greatest += tile.read(tile.positions.greatest_drift)
    return least, greatest


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """A box of `[*batch, head, query, key]` over ordinary arrays. With no `start`, it is all."""

    shape: Shape
    unread: Coordinates
    start: tuple[Index, ...] | None = None
    key_major: bool = False
    operations: ClassVar[Mapping[str, Callable[..., jax.Array]]] = {}

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        return self.read(self.unread)

    def window(self, shape: Shape) -> tuple[list[jax.Array], list[int]]:
        """The start and size of the part that the tile covers of an operand with this shape."""
        starts = broadcast_index(self.start or (0,) * len(shape), shape)
        return [jnp.int32(at) for at in starts], list(map(min, shape, self.shape))

    def read[T](self, operands: T) -> T:
        if self.start is None:
            return operands
        cut = lambda x: lax.dynamic_slice(x, *self.window(x.shape), allow_negative_indices=False)
        return jax.tree.map(cut, operands)

    def read_words(self, words: jax.Array) -> jax.Array:
        start = self.start and (*self.start[:-1], self.start[-1] // WORD_BITS)
        shape = *self.shape[:-1], cdiv(self.shape[-1], WORD_BITS)
        part = dataclasses.replace(self, shape=shape, start=start).read(words)
        return jnp.broadcast_to(part, (*part.shape[:-1], shape[-1]))

    def read_bits(self, words: jax.Array) -> jax.Array:
        part = self.read_words(words)
        bits = (part[..., None] >> jnp.arange(WORD_BITS, dtype=part.dtype)) & 1 != 0
        return bits.reshape(*part.shape[:-1], -1)[..., : self.shape[-1]]

    def lookup(self, table: jax.Array, index: jax.Array) -> jax.Array:
        return self._entries(table, index).get(mode="clip", wrap_negative_indices=False)

    def scatter(self, table: jax.Array, share: SparseGradient) -> jax.Array:
        """`table` with the pairs' shares added."""

        def add() -> jax.Array:
            assert share.entry is not None
            index = jnp.broadcast_to(jnp.where(share.select(), share.entry(), -1), self.shape)
            entries = self._entries(table, index)
            return entries.add(share.values, mode="drop", wrap_negative_indices=False)

        return lax.cond(share.is_mixed, add, lambda: table)

    def ends(self) -> tuple[tuple[jax.Array, jax.Array], ...]:
        firsts = (jnp.int32(self._first(axis)) for axis in (-2, -1))
        return tuple((x, x + (size - 1)) for x, size in zip(firsts, self.shape[-2:], strict=True))

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        return fn(self._first(-2) + self._iota(-2))

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        return fn(self._first(-1) + self._iota(-1))

    def columns(self) -> tuple[Index, jax.Array]:
        return self._first(-1), self._iota(-1)

    def _entries(self, table: jax.Array, index: jax.Array) -> Any:
        axes = enumerate(table.shape[:-1], -table.ndim)
        return table.at[
            *(self._first(n) + self._iota(n) if size > 1 else 0 for n, size in axes), index
        ]

    def _first(self, axis: int) -> Index:
        return 0 if self.start is None else self.start[axis]

    def _iota(self, axis: int) -> jax.Array:
        shape = [1] * len(self.shape)
        shape[axis] = self.shape[axis]
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)
