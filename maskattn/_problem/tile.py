"""A tile of (query, key) pairs: what mask and score code may ask of the place where it runs.

That code is written once against `Tile`. `ArrayTile` serves XLA, and the kernels have their own.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import WORD, Index, Shape, broadcast_index, cdiv
from maskattn._problem.coordinates import Coordinates


class Tile(Protocol):
    """Every result broadcasts against the tile's scores."""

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

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's query index. It must be elementwise."""

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        """`fn` of each pair's key index."""

    def columns(self) -> tuple[Index, jax.Array]:
        """Two terms of each pair's column index, of which the second is the cheaper to compare."""


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """A box of `[*batch, head, query, key]` over ordinary arrays. With no `start`, it is all."""

    shape: Shape
    unread: Coordinates
    start: tuple[Index, ...] | None = None
    key_major: bool = False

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
        start = self.start and (*self.start[:-1], self.start[-1] // WORD)
        shape = *self.shape[:-1], cdiv(self.shape[-1], WORD)
        part = dataclasses.replace(self, shape=shape, start=start).read(words)
        return jnp.broadcast_to(part, (*part.shape[:-1], shape[-1]))

    def read_bits(self, words: jax.Array) -> jax.Array:
        part = self.read_words(words)
        bits = (part[..., None] >> jnp.arange(WORD, dtype=part.dtype)) & 1 != 0
        return bits.reshape(*part.shape[:-1], -1)[..., : self.shape[-1]]

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        return fn(self._first(-2) + self._iota(-2))

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        return fn(self._first(-1) + self._iota(-1))

    def columns(self) -> tuple[Index, jax.Array]:
        return self._first(-1), self._iota(-1)

    def _first(self, axis: int) -> Index:
        return 0 if self.start is None else self.start[axis]

    def _iota(self, axis: int) -> jax.Array:
        shape = [1] * len(self.shape)
        shape[axis] = self.shape[axis]
        return lax.broadcasted_iota(jnp.int32, shape, len(shape) + axis)
