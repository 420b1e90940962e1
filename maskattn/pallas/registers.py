"""A tile of scores in a warpgroup's registers, and how mask and score operands reach it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._pattern import Bits
from maskattn._tile import WORD, Index, record, shared_index, static

LAYOUT = plgpu.Layout.WGMMA  # `mma` lays its results out in the same way.
ROWS, COLUMNS = 64, 8  # The smallest tile of that layout.
_LANE_BITS = 0b110  # The bits of a column's index that differ from thread to thread.


def zeros(shape: tuple[int, ...]) -> jax.Array:
    """A float32 tile, or one number for each of its rows."""
    layout = LAYOUT if len(shape) == 2 else LAYOUT.reduce(1)
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def span(start: Index, size: int) -> Any:
    """`size` entries from `start`, which is a multiple of `size`."""
    return pl.ds(start if isinstance(start, int) else pl.multiple_of(start, size), size)


def load_along(axis: int, ref: Any, layout: Any = LAYOUT) -> jax.Array:
    """A vector, laid out to spread along `axis` of a tile."""
    return plgpu.load(ref, layout=layout.reduce(1 - axis), optimized=False)


def store_scattered(target: Any, x: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # From JAX 0.12 on, a plain store must fill whole sectors.
        plgpu.store(target, x, optimized=False)
    else:
        target[...] = x


def spread(axis: int, x: jax.Array, shape: tuple[int, int], layout: Any = LAYOUT) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)


@record
class Operand:
    """`data` is `[batch, head]`, then those of a tile's two `axes` along which it varies.

    Once `held`, it is a value in registers, and has only those axes.
    """

    data: Any
    axes: tuple[int, ...] = static()
    held: bool = static(False)


def as_operands[T](tree: T, keys: int, *, key_major: bool) -> T:
    """Lays out padded operands for tiles whose rows are keys, or queries."""

    def convert(x: Any) -> Any:
        if isinstance(x, Bits):  # `[batch, head, word, query]`, whichever way the tiles lie.
            words = x.words.swapaxes(2, 3)
            return Bits(jnp.broadcast_to(words, (*words.shape[:2], keys // WORD, words.shape[3])))
        x = x.swapaxes(2, 3) if key_major else x
        axes = tuple(axis for axis in (0, 1) if x.shape[2 + axis] > 1)
        return Operand(x.reshape(*x.shape[:2], *(x.shape[2 + axis] for axis in axes)), axes)

    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, Bits))


@dataclasses.dataclass(frozen=True)
class RegisterTile:
    """A `Tile`. `batch` and `head` are each an index and the size of the axis that it counts."""

    batch: tuple[Index, int]
    head: tuple[Index, int]
    start: tuple[Index, Index]
    shape: tuple[int, int]
    key_major: bool = False

    def part(self, axis: int, index: Index, count: int) -> RegisterTile:
        """One of `count` equal parts along an axis."""
        start, shape = list(self.start), list(self.shape)
        shape[axis] //= count
        start[axis] += index * shape[axis]
        return dataclasses.replace(self, start=(start[0], start[1]), shape=(shape[0], shape[1]))

    def at_column(self, first: Index) -> RegisterTile:
        return dataclasses.replace(self, start=(self.start[0], first))

    def at_head(self, head: Index) -> RegisterTile:
        return dataclasses.replace(self, head=(head, self.head[1]))

    def owner(self, array: Any) -> tuple[Index, Index]:
        """The tile's index on the batch and head axes of `array`."""
        return shared_index(*self.batch, array.shape[0]), shared_index(*self.head, array.shape[1])

    def window(self, operand: Operand) -> tuple[Any, ...]:
        spans = (span(self.start[axis], self.shape[axis]) for axis in operand.axes)
        return *self.owner(operand.data), *spans

    def hold[T](self, tree: T, *, one_head: bool = True) -> T:
        """Loads, once, the operands that stay the same along a row of tiles."""

        def hold(x: Any) -> Any:
            if not isinstance(x, Operand) or 1 in x.axes or not (one_head or x.data.shape[1] == 1):
                return x
            return Operand(self._load(x), x.axes, held=True)

        return jax.tree.map(hold, tree, is_leaf=lambda x: isinstance(x, Operand))

    def per_row(self, operand: Operand) -> jax.Array:
        x = self._load(operand)
        return (
            x if operand.axes else plgpu.layout_cast(jnp.full(self.shape[:1], x), LAYOUT.reduce(1))
        )

    def read(self, operand: Operand) -> jax.Array:
        x = self._load(operand)
        return spread(operand.axes[0], x, self.shape) if len(operand.axes) == 1 else x

    def read_bits(self, words: Any) -> jax.Array:
        keys = 0 if self.key_major else 1
        queries, first = 1 - keys, lax.div(jnp.int32(self.start[keys]), jnp.int32(WORD))

        def word(n: int, shape: tuple[int, int]) -> jax.Array:
            at = *self.owner(words), first + n
            if words.shape[3] == 1:
                return plgpu.layout_cast(jnp.full(shape, words[(*at, 0)]), LAYOUT)
            ref = words.at[(*at, span(self.start[queries], shape[queries]))]
            return spread(queries, load_along(queries, ref), shape)

        count, key = self.shape[keys] // WORD, self._iota(keys)
        if self.key_major:  # A word's keys are fewer than the layout's rows, so no concatenation.
            bits = word(0, self.shape)
            for n in range(1, count):
                bits = jnp.where(key >= n * WORD, word(n, self.shape), bits)
        else:
            bits = jnp.concatenate([word(n, (self.shape[0], WORD)) for n in range(count)], axis=1)
        return bits & (jnp.uint32(1) << (key & (WORD - 1)).astype(jnp.uint32)) != 0

    def key_index(self) -> jax.Array:
        if self.key_major:
            return self.start[0] + self._iota(0)
        first, distance = self.columns()
        return first + distance

    def columns(self) -> tuple[jax.Array, jax.Array]:
        """Split so that each distance is the same in all threads, and so a constant."""
        column = self._iota(1)
        return self.start[1] + (column & _LANE_BITS), column & ~_LANE_BITS

    def _iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=LAYOUT)

    def _load(self, operand: Operand) -> jax.Array:
        if operand.held:
            return operand.data
        at = self.window(operand)
        if len(operand.axes) == 2:
            return plgpu.load(operand.data.at[at], layout=LAYOUT, optimized=False)
        return (
            load_along(operand.axes[0], operand.data.at[at]) if operand.axes else operand.data[at]
        )
