"""Buffers and tiles in SMEM, swizzled against bank conflicts.

A tile is stored in *strips* that are one swizzle wide. Normally they are interleaved 8 rows at a
time, so that one copy fills them and one matmul reads them, but that copy cannot stop inside 8 rows
or inside a strip. For an array that ends there, each strip is a contiguous *panel*, which TMA fills
through a second, untiled view, clipping at the array's edge.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from maskattn._base import mosaic
from maskattn._base.arrays import Index, udivmod
from maskattn._base.records import record, static
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.registers import LAYOUT, Layout, Ref, span

TILING_ROWS = 8
MAX_SWIZZLE = 128  # Bytes.

type _Shape = tuple[int, int, int]


@record
class SmemBuffer:
    """`[stages, rows, features]`. A float32 operand has its two bfloat16 limbs side by side."""

    ref: Ref
    shape: _Shape = static()
    dtype: jnp.dtype = static()
    swizzle: int = static()
    has_panels: bool = static()
    limbs: int = static(default=1)
    view: int | None = static(default=None)  # Its index in `ref`, if `overlaid` made a union.
    others: tuple[SmemBuffer, ...] = static(default=())  # The buffers that overlay it.

    @staticmethod
    def of(shape: _Shape, dtype: DTypeLike, width: int, *, panels: bool = False) -> SmemBuffer:
        """A buffer whose tiles can be cut at any multiple of `width` features."""
        dtype, (stages, rows, features) = jnp.dtype(dtype), shape
        swizzle = math.gcd(math.gcd(features, width) * dtype.itemsize, MAX_SWIZZLE)
        strip = swizzle // dtype.itemsize
        stored = (stages, features // strip, rows, strip) if panels else shape
        transforms = plgpu.TilingTransform((TILING_ROWS, strip)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
        ref: Ref = plgpu.SMEM(stored, dtype, transforms=transforms)
        if panels:
            ref = mosaic.ref_union(ref, plgpu.SMEM(stored, dtype, transforms=transforms[1:]))
        return SmemBuffer(ref, shape, dtype, swizzle, panels)

    @staticmethod
    def for_operand(
        shape: _Shape, dtype: DTypeLike, width: int, *, panels: bool = False
    ) -> SmemBuffer:
        """A buffer for a matmul operand of this dtype, which for float32 holds limbs."""
        if limbs.count(dtype) == 1:
            return SmemBuffer.of(shape, dtype, width, panels=panels)
        both, width = (*shape[:2], 2 * shape[2]), math.gcd(shape[2], width)
        buffer = SmemBuffer.of(both, limbs.DTYPE, width, panels=panels)
        return dataclasses.replace(buffer, shape=shape, limbs=2)

    def overlaid(self, *others: SmemBuffer) -> SmemBuffer:
        """Shares this buffer's memory with `others`, whose stages must have as many bytes."""
        views: list[Ref] = []
        placed = []
        for buffer in self, *others:
            placed.append(dataclasses.replace(buffer, ref=None, view=len(views)))
            views += buffer.ref.refs if buffer.has_panels else [buffer.ref]
        return dataclasses.replace(placed[0], ref=mosaic.ref_union(*views), others=(*placed[1:],))

    def overlay(self, n: int) -> SmemBuffer:
        return dataclasses.replace(self.others[n], ref=self.ref)

    @property
    def width(self) -> int:
        """The features of a strip."""
        return self.swizzle // self.dtype.itemsize

    @property
    def copies(self) -> int:
        """How many copies fill a stage from contiguous tokens."""
        return self.limbs * self.shape[2] // self.width if self.has_panels else 1

    def __getitem__(self, stage: Index) -> SmemTile:
        return SmemTile(self, stage, (0, 0), self.shape[1:], self.limbs)

    def whole(self, stage: Index) -> SmemTile:
        """A stage as copies see it, with both limbs as one matrix."""
        return SmemTile(self, stage, (0, 0), (self.shape[1], self.limbs * self.shape[2]), 1)


def opaque_zero(step: Index) -> jax.Array:
    """A 0 that the compiler cannot hoist out of the loop over `step`.

    Hoisted addresses of an SMEM tile's pieces each take a register, and spill the accumulators.
    """
    return lax.optimization_barrier(jnp.int32(step)) >> 30


class SmemTile(NamedTuple):
    """A window of one stage of a buffer. `start` and `size` ignore `transposed`."""

    buffer: SmemBuffer
    stage: Index
    start: tuple[Index, Index]
    size: tuple[int, int]
    limb_count: int
    transposed: bool = False

    @property
    def T(self) -> SmemTile:
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.size[::-1] if self.transposed else self.size

    def cut(self, axis: int, start: Index, size: int) -> SmemTile:
        starts, sizes, axis = list(self.start), list(self.size), axis ^ self.transposed
        starts[axis], sizes[axis] = starts[axis] + start, size
        return self._replace(start=(starts[0], starts[1]), size=(sizes[0], sizes[1]))

    def unhoisted(self, step: Index) -> SmemTile:
        """The same tile, with its addresses recomputed at each step: see `opaque_zero`."""
        return self._replace(stage=self.stage + opaque_zero(step))

    def contiguous(self, axis: int) -> int:
        """The longest extent along an axis that one `ref` can address."""
        is_cut = self.buffer.has_panels and axis ^ self.transposed == 1
        return min(self.buffer.width, self.shape[axis]) if is_cut else self.shape[axis]

    def panels(self) -> list[tuple[int, SmemTile]]:
        """Each panel's first feature and window. Without panels, the whole tile is one window."""
        axis = int(not self.transposed)
        step = self.contiguous(axis)
        return [(n, self.cut(axis, n, step)) for n in range(0, self.size[1], step)]

    def limbs(self) -> list[SmemTile]:
        (row, column), apart = self.start, self.buffer.shape[2]
        starts = ((row, column + n * apart) for n in range(self.limb_count))
        return [self._replace(start=start, limb_count=1) for start in starts]

    def ref(self, *, for_copy: bool = False) -> Ref:
        """The tile must have one limb, and lie within one panel. Copies take the untiled view."""
        buffer, (row, column) = self.buffer, self.start
        rows = span(row, self.size[0])
        if buffer.has_panels:
            view = list(buffer.ref)[(buffer.view or 0) + for_copy]
            panel, column = udivmod(column, buffer.width)
            whole = self.size[1] == buffer.width
            columns = slice(None) if whole else span(column, self.size[1], buffer.width)
            ref = view.at[self.stage, panel, rows, columns]
        else:
            view = buffer.ref if buffer.view is None else list(buffer.ref)[buffer.view]
            ref = view.at[self.stage, rows, span(column, self.size[1], buffer.width)]
        return ref.transpose((1, 0)) if self.transposed else ref

    def load(self, layout: Layout = LAYOUT, *, optimized: bool = True) -> jax.Array:
        # Only 16-bit entries can be loaded transposed without bank conflicts.
        optimized &= not self.transposed or self.buffer.dtype.itemsize == 2
        pieces = [plgpu.load(x.ref(), layout=layout, optimized=optimized) for _, x in self.panels()]
        return jnp.concatenate(pieces, int(not self.transposed))

    def store(self, *values: jax.Array) -> None:
        """Takes one array for each limb."""
        for target, x in zip(self.limbs(), values, strict=True):
            for first, panel in target.panels():
                panel.ref()[...] = x[:, first : first + panel.size[1]]
