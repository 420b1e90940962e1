"""`Tile`: the interface through which masks and score terms see a tile of the score matrix.

`ArrayTile` implements it for XLA, and `RegisterTile` for the kernels.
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
    """Per-pair gradient contributions that count only at selected pairs.

    Attributes:
      select: Computes which pairs are selected. Only a mixed tile needs to call it.
      is_mixed: A scalar, False only if all or none of the tile's pairs are selected.
      all_selected: In a tile that is not mixed, whether all are.
      entry: For a lookup table, computes each pair's index. Only mixed tiles add to a table.
    """

    values: jax.Array
    select: Callable[[], jax.Array]
    is_mixed: jax.Array
    all_selected: jax.Array | bool = False
    entry: Callable[[], jax.Array] | None = None

    def dense(self) -> jax.Array:
        return jnp.where(self.select(), self.values, 0)


# Each pair's contribution to the gradient of a score term's array.
type PairGradient = jax.Array | SparseGradient


class Tile(Protocol):
    """Every result broadcasts against the tile's scores."""

    # Replacements, by name, for `lax` operations in a caller's elementwise function.
    operations: ClassVar[Mapping[str, Callable[..., jax.Array]]]

    @property
    def key_major(self) -> bool:
        """Whether the tile is transposed: rows are keys, and columns are queries."""

    @property
    def coordinates(self) -> Coordinates:
        """The problem's coordinates, passed through `read`."""

    def read[T](self, arrays: T) -> T:
        """This tile's slice of a side input, or of each in a pytree."""

    def read_bits(self, words: jax.Array) -> jax.Array:
        """Each pair's bit from a bit-packed mask, which has the axes "ntw"."""

    def lookup(self, table: jax.Array, index: jax.Array) -> jax.Array:
        """Gathers each pair's entry of a table. `index` must be in range."""

    def ends(self) -> tuple[tuple[jax.Array, jax.Array], ...]:
        """The first and last index of the tile's queries, and those of its keys."""

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's query index. It must be elementwise."""

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's key index."""

    def columns(self) -> tuple[Index, jax.Array]:
        """Each pair's column index as `first + offset`. A kernel's `offset` is a constant."""


@record
class Positions:
    """Side inputs with token positions that skip padding, and so differ from slots.

    Attributes:
      query: Each query's `i`.
      key: Each key's `j`, or None if that is its slot.
      least_drift: A pair's *drift* is its `i - j` minus its difference in slots. This and
        `greatest_drift` bound it over a sequence's real pairs, for `distance_range`.
    """

    query: jax.Array
    key: jax.Array | None
    least_drift: jax.Array
    greatest_drift: jax.Array


@dataclasses.dataclass(frozen=True)
class PositionedTile:
    """A tile whose `query_positions`, `key_positions` and `distances` skip padding."""

    tile: Tile
    positions: Positions

    @staticmethod
    def of[T: Tile](tile: T, positions: Positions) -> T:
        return cast(T, PositionedTile(tile, positions))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tile, name)


def query_positions(tile: Tile) -> jax.Array:
    """Each pair's `i`. Queries that pad the last tile repeat the last real one."""
    if isinstance(tile, PositionedTile):
        return tile.read(tile.positions.query)
    coords = tile.coordinates
    return tile.per_query(lambda t: coords.query_position(coords.grid.clamp_query(t)))


def key_positions(tile: Tile) -> jax.Array:
    if isinstance(tile, PositionedTile) and tile.positions.key is not None:
        return tile.read(tile.positions.key)
    return tile.per_key(tile.coordinates.key_position)


def distances(tile: Tile) -> jax.Array:
    """Each pair's `i - j`, if possible as a per-row value plus `columns`' constant offset."""
    if not isinstance(tile, PositionedTile):
        coords, (first, offset) = tile.coordinates, tile.columns()
        # Changes no value, but stops the compiler from regrouping the sum into a register per pair.
        fence = lambda x: jnp.maximum(x, -(2**31 - 1))
        if not tile.key_major and not coords.keys:
            return fence(query_positions(tile) - first) - offset
        if tile.key_major and not coords.queries and not coords.grid.pads_queries:
            return fence(coords.query_position(jnp.asarray(first)) - key_positions(tile)) + offset
    return query_positions(tile) - key_positions(tile)


def distance_range(tile: Tile) -> tuple[jax.Array, jax.Array]:
    """Scalar lower and upper bounds on `i - j` over the tile's real pairs."""
    coords, ((first_query, last_query), (first_key, last_key)) = tile.coordinates, tile.ends()
    least = coords.query_position(first_query) - coords.key_position(last_key)
    greatest = coords.query_position(last_query) - coords.key_position(first_key)
    if isinstance(tile, PositionedTile):
        least += tile.read(tile.positions.least_drift)
        greatest += tile.read(tile.positions.greatest_drift)
    return least, greatest


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """A slice of `[*batch, head, query, key]` in XLA. With no `start`, the whole of it."""

    shape: Shape
    global_coordinates: Coordinates
    start: tuple[Index, ...] | None = None
    key_major: bool = False
    operations: ClassVar[Mapping[str, Callable[..., jax.Array]]] = {}

    @functools.cached_property
    def coordinates(self) -> Coordinates:
        return self.read(self.global_coordinates)

    def window(self, shape: Shape) -> tuple[list[jax.Array], list[int]]:
        """The start and size of this tile's slice of a side input of this shape."""
        starts = broadcast_index(self.start or (0,) * len(shape), shape)
        return [jnp.int32(x) for x in starts], list(map(min, shape, self.shape))

    def read[T](self, arrays: T) -> T:
        if self.start is None:
            return arrays
        cut = lambda x: lax.dynamic_slice(x, *self.window(x.shape), allow_negative_indices=False)
        return jax.tree.map(cut, arrays)

    def read_words(self, words: jax.Array) -> jax.Array:
        start = self.start and (*self.start[:-1], self.start[-1] // WORD_BITS)
        shape = *self.shape[:-1], cdiv(self.shape[-1], WORD_BITS)
        sliced = dataclasses.replace(self, shape=shape, start=start).read(words)
        return jnp.broadcast_to(sliced, (*sliced.shape[:-1], shape[-1]))

    def read_bits(self, words: jax.Array) -> jax.Array:
        sliced = self.read_words(words)
        bits = (sliced[..., None] >> jnp.arange(WORD_BITS, dtype=sliced.dtype)) & 1 != 0
        return bits.reshape(*sliced.shape[:-1], -1)[..., : self.shape[-1]]

    def lookup(self, table: jax.Array, index: jax.Array) -> jax.Array:
        return self._entries(table, index).get(mode="clip", wrap_negative_indices=False)

    def scatter(self, table: jax.Array, gradient: SparseGradient) -> jax.Array:
        """Scatter-adds the pairs' contributions into a table's gradient."""

        def add() -> jax.Array:
            assert gradient.entry is not None
            index = jnp.broadcast_to(jnp.where(gradient.select(), gradient.entry(), -1), self.shape)
            entries = self._entries(table, index)
            return entries.add(gradient.values, mode="drop", wrap_negative_indices=False)

        return lax.cond(gradient.is_mixed, add, lambda: table)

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
