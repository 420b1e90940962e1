"""A score tile in a warpgroup's registers, and how it loads the mask's and scores' side inputs."""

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
from maskattn._base.arrays import WORD_BITS, Index, Shape, broadcast_index, udivmod
from maskattn._base.records import SIDE_INPUT, axes_of, record, static
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.programs import Operations
from maskattn._problem.tile import SparseGradient
from maskattn.pallas.parts import arithmetic

type Ref = Any  # A Pallas reference. Outside a kernel, the array or allocation behind it.
type Layout = Any

LAYOUT = plgpu.Layout.WGMMA  # The accumulator layout of both `wgmma` and `mma`.
ROWS, COLUMNS = 64, 8  # Its smallest tile.
TALL_LAYOUT = plgpu.Layout.TCGEN05  # The same pattern over TMEM's 128 rows.
ROW_LAYOUT = plgpu.Layout.TCGEN05_TMEM_NATIVE  # Each thread has one whole row of TMEM.
_LANE_BITS = 0b110  # The bits of a column index that differ among threads, except in `ROW_LAYOUT`.


def zeros(shape: Shape, layout: Layout = LAYOUT) -> jax.Array:
    """A float32 tile, or a vector with an entry for each of a tile's rows."""
    layout = layout if len(shape) == 2 else layout.reduce(1)
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def span(start: Index, size: int, unit: int = ROWS) -> pl.Slice:
    """A slice that promises the compiler that `start` is a multiple of `gcd(size, unit)`."""
    aligned = start if isinstance(start, int) else pl.multiple_of(start, math.gcd(size, unit))
    return pl.Slice(aligned, size)


def load_along(axis: int, ref: Ref, layout: Layout = LAYOUT) -> jax.Array:
    """Loads a vector that runs along `axis` of a tile, ready for `spread` to broadcast."""
    return plgpu.load(ref, layout=layout.reduce(1 - axis), optimized=False)


def spread(axis: int, x: jax.Array, shape: Shape, layout: Layout = LAYOUT) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)


@record
class SideInput:
    """A bias, ids, slopes or other array that is broadcast against the scores."""

    data: Ref  # `[*batch, head, *axes]`.
    axes: tuple[int, ...] = static()  # The axes of a tile along which it varies.
    held: bool = static(default=False)  # Whether `data` is in registers, and so just `[*axes]`.
    stream: int | None = static(default=None)  # Its index in `RegisterTile.streamed`, if in SMEM.


def as_side_inputs[T](tree: T, *, key_major: bool) -> T:
    """Lays out a problem's padded arrays for tiles whose rows are queries, or keys."""

    def convert(x: jax.Array, names: str) -> SideInput | jax.Array:
        if names != SIDE_INPUT:  # Bit masks become `[word, query]` in either case.
            return x.mT if names == "ntw" else x
        x = x.mT if key_major else x
        axes = tuple(axis for axis in (0, 1) if x.shape[axis - 2] > 1)
        return SideInput(x.reshape(*x.shape[:-2], *(x.shape[axis - 2] for axis in axes)), axes)

    return jax.tree.map(convert, tree, axes_of(tree))


def _map_side_inputs[T](fn: Callable[[SideInput], Any], tree: T) -> T:
    is_leaf = lambda x: isinstance(x, SideInput)
    return jax.tree.map(lambda x: fn(x) if is_leaf(x) else x, tree, is_leaf=is_leaf)


@dataclasses.dataclass(frozen=True)
class RegisterTile:
    """Where a score tile lies, and its register layout. It implements `_problem.tile.Tile`."""

    owner: tuple[Index, ...]  # Its index on the batch axes and the head axis.
    start: tuple[Index, Index]
    shape: tuple[int, int]
    coordinates: Coordinates
    key_major: bool = False
    operations: ClassVar[Operations] = arithmetic.REWRITTEN
    streamed: tuple[Callable[[Layout], jax.Array], ...] = ()  # Loads of dense biases from SMEM.
    layout: Layout = LAYOUT

    def subtile(self, axis: int, index: Index, count: int) -> RegisterTile:
        """The `index`th of `count` equal slices along an axis."""
        start, shape = list(self.start), list(self.shape)
        shape[axis] //= count
        start[axis] += index * shape[axis]
        return dataclasses.replace(self, start=(start[0], start[1]), shape=(shape[0], shape[1]))

    def at_row(self, first: Index) -> RegisterTile:
        return dataclasses.replace(self, start=(first, self.start[1]))

    def at_column(self, first: Index) -> RegisterTile:
        return dataclasses.replace(self, start=(self.start[0], first))

    def window(self, ref: Ref, axes: tuple[int, ...]) -> tuple[Index | pl.Slice, ...]:
        """This tile's index in an array of `[*batch, head, *axes]`."""
        spans = (span(self.start[axis], self.shape[axis]) for axis in axes)
        return *broadcast_index(self.owner, ref.shape), *spans

    def hold[T](self, tree: T, *, one_head: bool = True) -> T:
        """Preloads the side inputs that are the same for every tile of a work item."""

        def hold(x: SideInput) -> SideInput:
            if x.held or 1 in x.axes or not (one_head or x.data.shape[len(self.owner) - 1] == 1):
                return x
            return SideInput(self._load(x), x.axes, held=True)

        return _map_side_inputs(hold, tree)

    def per_row(self, side_input: Any) -> jax.Array:
        """Loads a side input that does not vary along the columns, as a vector."""
        x, layout = self._load(side_input), self.layout.reduce(1)
        return x if side_input.axes else plgpu.layout_cast(jnp.full(self.shape[:1], x), layout)

    def read[T](self, tree: T) -> T:
        def read(x: SideInput) -> jax.Array:
            value = self._load(x)
            return spread(x.axes[0], value, self.shape, self.layout) if len(x.axes) == 1 else value

        return _map_side_inputs(read, tree)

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
        if self.key_major:  # A word's 32 keys are too few rows to concatenate in this layout.
            bits = word(0, self.shape)
            for n in range(1, count):
                bits = jnp.where(key >= n * WORD_BITS, word(n, self.shape), bits)
        else:
            shape = self.shape[0], WORD_BITS
            bits = jnp.concatenate([word(n, shape) for n in range(count)], axis=1)
        return bits & (jnp.uint32(1) << (key & (WORD_BITS - 1)).astype(jnp.uint32)) != 0

    def lookup(self, table: Ref, index: jax.Array) -> jax.Array:
        return mosaic.gather(*self._entries(table, index), self.layout)

    def scatter(self, table: Ref, d: SparseGradient) -> None:
        @pl.when(d.is_mixed)
        def _() -> None:
            assert d.entry is not None
            mosaic.scatter_add(*self._entries(table, d.entry()), d.dense(), self.layout)

    def ends(self) -> tuple[tuple[jax.Array, jax.Array], ...]:
        ends = ((jnp.int32(x), jnp.int32(x + (n - 1))) for x, n in zip(self.start, self.shape))
        return tuple(ends)[:: -1 if self.key_major else 1]

    def per_query[T](self, fn: Callable[[jax.Array], T]) -> T:
        return self._per_token(fn, int(self.key_major))

    def per_key[T](self, fn: Callable[[jax.Array], T]) -> T:
        return self._per_token(fn, int(not self.key_major))

    def columns(self) -> tuple[Index, jax.Array]:
        """Each column index, as a thread's base plus an offset that is a compile-time constant."""
        column = self._iota(1)
        if self.layout is ROW_LAYOUT:
            return self.start[1], column
        return self.start[1] + (column & _LANE_BITS), column & ~_LANE_BITS

    def _per_token[T](self, fn: Callable[[jax.Array], T], axis: int) -> T:
        if axis == 1:
            return fn(jnp.add(*self.columns()))
        types = jax.eval_shape(fn, jax.ShapeDtypeStruct(self.shape[:1], jnp.int32))
        if not any(x.ndim for x in jax.tree.leaves(types)):
            # An unused iota makes Mosaic's layout inference take minutes.
            return fn(jnp.int32(self.start[0]))
        rows = plgpu.broadcasted_iota(jnp.int32, self.shape[:1], 0, layout=self.layout.reduce(1))
        found = fn(self.start[0] + rows)
        return jax.tree.map(lambda x: spread(0, x, self.shape, self.layout) if x.ndim else x, found)

    def _entries(self, table: Ref, index: jax.Array) -> tuple[Ref, list[jax.Array]]:
        """A table has either one row, or one for each row of scores, be it a query or a key."""
        owner = broadcast_index(self.owner, table.shape)
        if table.shape[-2] == 1:
            return table.at[(*owner, 0)], [index]
        return table.at[(*owner, span(self.start[0], self.shape[0]))], [self._iota(0), index]

    def _iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def _load(self, x: SideInput) -> jax.Array:
        if x.held:
            return x.data
        if x.stream is not None:
            return self.streamed[x.stream](self.layout)
        at = self.window(x.data, x.axes)
        if len(x.axes) == 2:
            return plgpu.load(x.data.at[at], layout=self.layout, optimized=False)
        return load_along(x.axes[0], x.data.at[at], self.layout) if x.axes else x.data[at]
