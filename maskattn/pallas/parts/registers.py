"""A tile of scores in a warpgroup's registers, and how mask and score operands reach it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import WORD_BITS, Index, Shape, broadcast_index, udivmod, where
from maskattn._base.records import SIDE_INPUT, axes_of, record, static
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.programs import Operations
from maskattn._problem.tile import PairGradient, SparseGradient
from maskattn.pallas.parts import arithmetic

type Ref = Any  # A reference to memory, or outside a kernel the array or allocation behind it.
type Layout = Any

LAYOUT = plgpu.Layout.WGMMA  # `mma` lays its results out in the same way.
ROWS, COLUMNS = 64, 8  # The smallest tile of that layout.
TALL_LAYOUT = plgpu.Layout.TCGEN05  # The same pattern over 128 rows, which tensor memory has.
ROW_LAYOUT = plgpu.Layout.TCGEN05_TMEM_NATIVE  # Each thread has one of those rows, whole.
_LANE_BITS = 0b110  # But for that one, the bits of a column's index that differ among threads.


def zeros(shape: Shape, layout: Layout = LAYOUT) -> jax.Array:
    """A float32 tile, or one number for each of its rows."""
    layout = layout if len(shape) == 2 else layout.reduce(1)
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def span(start: Index, size: int, unit: int = ROWS) -> pl.Slice:
    """`size` entries from `start`, which is a multiple of whatever divides `size` and `unit`."""
    aligned = start if isinstance(start, int) else pl.multiple_of(start, math.gcd(size, unit))
    return pl.Slice(aligned, size)


def load_along(axis: int, ref: Ref, layout: Layout = LAYOUT) -> jax.Array:
    """A vector, laid out to spread along `axis` of a tile."""
    return plgpu.load(ref, layout=layout.reduce(1 - axis), optimized=False)


def spread(axis: int, x: jax.Array, shape: Shape, layout: Layout = LAYOUT) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)


def load_broadcast(axis: int, ref: Ref, shape: Shape, layout: Layout) -> jax.Array:
    return spread(axis, load_along(axis, ref, layout), shape, layout)


def row_sums(share: PairGradient) -> jax.Array:
    if not isinstance(share, SparseGradient):
        return share.sum(axis=1)
    total = share.values.sum(axis=1)
    alike = lambda: where(share.all_selected, total, 0)
    return lax.cond(share.is_mixed, lambda: share.dense().sum(axis=1), alike)


@record
class SideInput:
    """`data` has the batch and head axes, then those of a tile's two `axes` along which it varies.

    Once `held`, it is a value in registers, and has only the latter.
    """

    data: Ref
    axes: tuple[int, ...] = static()
    held: bool = static(default=False)
    stream: int | None = static(default=None)  # If `data` is None, which of a tile's `streamed`.


def as_side_inputs[T](tree: T, *, key_major: bool) -> T:
    """Lays out a problem's padded arrays for tiles whose rows are keys, or queries."""

    def convert(x: jax.Array, names: str) -> SideInput | jax.Array:
        if names != SIDE_INPUT:  # Words go before queries, whichever way the tiles lie.
            return x.mT if names == "ntw" else x
        x = x.mT if key_major else x
        axes = tuple(axis for axis in (0, 1) if x.shape[axis - 2] > 1)
        return SideInput(x.reshape(*x.shape[:-2], *(x.shape[axis - 2] for axis in axes)), axes)

    return jax.tree.map(convert, tree, axes_of(tree))


def map_side_inputs[T](fn: Callable[[SideInput], Any], tree: T) -> T:
    is_operand = lambda x: isinstance(x, SideInput)
    return jax.tree.map(lambda x: fn(x) if is_operand(x) else x, tree, is_leaf=is_operand)


@dataclasses.dataclass(frozen=True)
class RegisterTile:
    """A `Tile`. `owner` is its index on the batch axes and the head axis."""

    owner: tuple[Index, ...]
    start: tuple[Index, Index]
    shape: tuple[int, int]
    coordinates: Coordinates
    key_major: bool = False
    operations: ClassVar[Operations] = arithmetic.REWRITTEN
    streamed: tuple[Callable[[Layout], jax.Array], ...] = ()  # Loads from shared memory.
    layout: Layout = LAYOUT

    def subtile(self, axis: int, index: Index, count: int) -> RegisterTile:
        """One of `count` equal parts along an axis."""
        start, shape = list(self.start), list(self.shape)
        shape[axis] //= count
        start[axis] += index * shape[axis]
        return dataclasses.replace(self, start=(start[0], start[1]), shape=(shape[0], shape[1]))

    def at_column(self, first: Index) -> RegisterTile:
        return dataclasses.replace(self, start=(self.start[0], first))

    def at_head(self, head: Index) -> RegisterTile:
        return dataclasses.replace(self, owner=(*self.owner[:-1], head))

    def window(self, side_input: SideInput) -> tuple[Index | pl.Slice, ...]:
        spans = (span(self.start[axis], self.shape[axis]) for axis in side_input.axes)
        return *broadcast_index(self.owner, side_input.data.shape), *spans

    def hold[T](self, tree: T, *, one_head: bool = True) -> T:
        """Loads, once, the operands that stay the same along a row of tiles."""

        def hold(x: SideInput) -> SideInput:
            if x.held or 1 in x.axes or not (one_head or x.data.shape[len(self.owner) - 1] == 1):
                return x
            return SideInput(self._load(x), x.axes, held=True)

        return map_side_inputs(hold, tree)

    def per_row(self, side_input: Any) -> jax.Array:
        """An operand that varies along the rows at most, as a vector."""
        x, layout = self._load(side_input), self.layout.reduce(1)
        return x if side_input.axes else plgpu.layout_cast(jnp.full(self.shape[:1], x), layout)

    def read[T](self, side: T) -> T:
        def read(x: SideInput) -> jax.Array:
            value = self._load(x)
            return spread(x.axes[0], value, self.shape, self.layout) if len(x.axes) == 1 else value

        return map_side_inputs(read, side)

    def read_bits(self, words: Ref) -> jax.Array:
        keys = 0 if self.key_major else 1
        queries, first = 1 - keys, udivmod(self.start[keys], WORD_BITS)[0]

        def word(n: int, shape: tuple[int, int]) -> jax.Array:
            at = *broadcast_index(self.owner, words.shape), first + n
            if words.shape[-1] == 1:
                return plgpu.layout_cast(jnp.full(shape, words[(*at, 0)]), self.layout)
            ref = words.at[(*at, span(self.start[queries], shape[queries]))]
            return spread(queries, load_along(queries, ref, self.layout), shape, self.layout)

        count, key = self.shape[keys] // WORD_BITS, self._iota(keys)
        if self.key_major:  # A word's keys are fewer than the layout's rows, so no concatenation.
            bits = word(0, self.shape)
            for n in range(1, count):
                bits = jnp.where(key >= n * WORD_BITS, word(n, self.shape), bits)
        else:
            bits = jnp.concatenate(
                [word(n, (self.shape[0], WORD_BITS)) for n in range(count)], axis=1
            )
        return bits & (jnp.uint32(1) << (key & (WORD_BITS - 1)).astype(jnp.uint32)) != 0

    def lookup(self, table: Ref, index: jax.Array) -> jax.Array:
        return mosaic.gather(*self._entries(table, index), self.layout)

    def scatter(self, table: Ref, share: SparseGradient) -> None:
        @pl.when(share.is_mixed)
        def _() -> None:
            assert share.entry is not None
            mosaic.scatter_add(*self._entries(table, share.entry()), share.dense(), self.layout)

    def ends(self) -> tuple[tuple[jax.Array, jax.Array], ...]:
        ends = ((jnp.int32(x), jnp.int32(x + (n - 1))) for x, n in zip(self.start, self.shape))
        return tuple(ends)[:: -1 if self.key_major else 1]

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        return self._per_token(fn, int(self.key_major))

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        return self._per_token(fn, int(not self.key_major))

    def columns(self) -> tuple[Index, jax.Array]:
        """Split so that each distance is the same in all threads, and so a constant."""
        column = self._iota(1)
        if self.layout is ROW_LAYOUT:
            return self.start[1], column
        return self.start[1] + (column & _LANE_BITS), column & ~_LANE_BITS

    def _per_token[T](self, fn: Callable[[jax.Array], T], axis: int) -> T:
        if axis == 1:
            return fn(jnp.add(*self.columns()))
        types = jax.eval_shape(fn, jax.ShapeDtypeStruct(self.shape[:1], jnp.int32))
        if not any(x.ndim for x in jax.tree.leaves(types)):
            # An iota that nothing reads sends Mosaic's search for layouts astray for minutes.
            return fn(jnp.int32(self.start[0]))
        rows = plgpu.broadcasted_iota(jnp.int32, self.shape[:1], 0, layout=self.layout.reduce(1))
        found = fn(self.start[0] + rows)
        return jax.tree.map(lambda x: spread(0, x, self.shape, self.layout) if x.ndim else x, found)

    def _entries(self, table: Ref, index: jax.Array) -> tuple[Ref, list[jax.Array]]:
        """A table that has rows has one for each of the tile's, be they queries or keys."""
        owner = broadcast_index(self.owner, table.shape)
        if table.shape[-2] == 1:
            return table.at[(*owner, 0)], [index]
        return table.at[(*owner, span(self.start[0], self.shape[0]))], [self._iota(0), index]

    def _iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def _load(self, side_input: SideInput) -> jax.Array:
        if side_input.held:
            return side_input.data
        if side_input.stream is not None:
            return self.streamed[side_input.stream](self.layout)
        at = self.window(side_input)
        if len(side_input.axes) == 2:
            return plgpu.load(side_input.data.at[at], layout=self.layout, optimized=False)
        if side_input.axes:
            return load_along(side_input.axes[0], side_input.data.at[at], self.layout)
        return side_input.data[at]
