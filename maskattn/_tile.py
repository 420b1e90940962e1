"""A tile of (query, key) pairs: what mask and score code may ask of the place where it runs.

That code is written once against `Tile`. `ArrayTile` serves XLA; the kernels have their own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, dataclass_transform

import jax
import jax.numpy as jnp
from jax import lax

WORD = 32  # Keys in one word of a packed mask.

type Index = int | jax.Array


@dataclass_transform(frozen_default=True)
def record[T](cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def static(default: Any = dataclasses.MISSING) -> Any:
    """Marks a field of a `record` as part of its structure."""
    return dataclasses.field(default=default, metadata={"static": True})


def maybe[T](fn: Callable[[Any], T], x: Any) -> T | None:
    return None if x is None else fn(x)


def negate(x: jax.Array) -> jax.Array:
    """`~x`, which Mosaic GPU cannot lower for booleans."""
    return x ^ True


def round_up(n: int, multiple: int) -> int:
    return -(-n // multiple) * multiple


def pad_to(x: jax.Array, axis: int, size: int, fill: Any = 0) -> jax.Array:
    """Extends one axis of `x` to `size`, with `fill`, or with its last entry if that is None."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths, "edge") if fill is None else jnp.pad(x, widths, constant_values=fill)


def pad_operand(x: jax.Array, queries: int, keys: int) -> jax.Array:
    """Extends an operand's full axes. Added queries are copies of the last, so they see no more."""
    x = pad_to(x, 2, queries, None) if x.shape[2] > 1 else x
    return pad_to(x, 3, keys) if x.shape[3] > 1 else x


def sum_to(x: jax.Array, operand: Any) -> jax.Array:
    """Sums four axes down to the shape and dtype of an operand, as its gradient is."""
    x = x.reshape(operand.shape[0], -1, *x.shape[1:]).sum(1)
    axes = [axis for axis in (1, 2, 3) if operand.shape[axis] == 1]
    return x.sum(axes, keepdims=True).astype(operand.dtype)


def shared_index(index: Index, full: int, size: int) -> Index:
    """Where entry `index` of `full` lies on an axis of `size`, whose entries neighbours share."""
    if size == 1:
        return 0
    return index if size == full else lax.div(jnp.int32(index), jnp.int32(full // size))


class Tile(Protocol):
    """Every result broadcasts against the tile's scores."""

    @property
    def key_major(self) -> bool:
        """Whether rows are keys and columns queries, not the other way round."""

    def read(self, operand: Any) -> jax.Array:
        """The operand's value at each pair."""

    def read_bits(self, words: Any) -> jax.Array:
        """The bit of each pair, from `[batch, head, query, key // WORD]`."""

    def key_index(self) -> jax.Array:
        """The key of each pair."""

    def columns(self) -> tuple[Index, jax.Array]:
        """The index of the tile's first column, and each pair's distance from it."""


@dataclasses.dataclass(frozen=True)
class ArrayTile:
    """A box of `[batch, head, query, key]` over ordinary arrays."""

    start: tuple[Index, Index, Index, Index]
    shape: tuple[int, int, int, int]
    batch: int
    key_major: bool = False

    def window(self, operand: jax.Array) -> tuple[list[jax.Array], list[int]]:
        """The start and size of the part of `operand` that the tile covers."""
        starts = [at if n > 1 else 0 for at, n in zip(self.start, operand.shape, strict=True)]
        starts[0] = shared_index(self.start[0], self.batch, operand.shape[0])
        sizes = [min(n, size) for n, size in zip(operand.shape, self.shape, strict=True)]
        return [jnp.int32(at) for at in starts], sizes

    def read(self, operand: jax.Array) -> jax.Array:
        part = lax.dynamic_slice(operand, *self.window(operand), allow_negative_indices=False)
        if part.shape[0] in (1, self.shape[0]):
            return part
        return jnp.repeat(part, self.shape[0] // part.shape[0], axis=0)

    def read_bits(self, words: jax.Array) -> jax.Array:
        *start, key = self.start
        *shape, keys = self.shape
        count = -(-keys // WORD)
        box: Any = (*start, key // WORD), (*shape, count)
        part = ArrayTile(box[0], box[1], self.batch).read(words)
        places = lax.broadcasted_iota(words.dtype, (1, 1, 1, 1, WORD), 4)
        bits = (part[..., None] >> places) & 1 != 0
        bits = jnp.broadcast_to(bits, (*part.shape[:3], count, WORD))
        return bits.reshape(*part.shape[:3], count * WORD)[..., :keys]

    def key_index(self) -> jax.Array:
        first, distance = self.columns()
        return first + distance

    def columns(self) -> tuple[Index, jax.Array]:
        return self.start[3], lax.broadcasted_iota(jnp.int32, (1, 1, 1, self.shape[3]), 3)
