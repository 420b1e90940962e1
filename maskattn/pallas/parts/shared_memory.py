"""Matrices in shared memory, swizzled against bank conflicts.

A matrix is stored in strips that are one swizzle wide. As a rule the strips are interleaved, eight
rows at a time, so that one copy fills them and one instruction multiplies them. But such a copy
cannot stop inside eight rows or inside a strip. For arrays that do end there, each strip is a
*panel* of its own, and TMA fills it through a second view that lacks the tiling, and so can clip.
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
MAX_SWIZZLE = 128  # A swizzle's bytes at most.


@record
class SmemBuffer:
    """Room for `[count, rows, features]`. A factor with two `limb_count` has them side by side."""

    ref: Ref
    shape: tuple[int, int, int] = static()
    dtype: jnp.dtype = static()
    swizzle: int = static()
    limbs: int = static()
    has_panels: bool = static()
    view: int | None = static(default=None)  # Its first member of a union that it shares.
    others: tuple[SmemBuffer, ...] = static(default=())

    @staticmethod
    def of(
        shape: tuple[int, int, int],
        dtype: DTypeLike,
        width: int,
        *,
        panels: bool = False,
        limb_count: int = 1,
    ) -> SmemBuffer:
        """It can be cut at any multiple of `width` features."""
        dtype, (count, rows, features) = jnp.dtype(dtype), shape
        swizzle = math.gcd(math.gcd(features, width) * dtype.itemsize, MAX_SWIZZLE)
        views = _views(
            (count, rows, limb_count * features * dtype.itemsize), swizzle, dtype, panels
        )
        ref = mosaic.ref_union(*views) if panels else views[0]
        return SmemBuffer(ref, shape, dtype, swizzle, limb_count, panels)

    @staticmethod
    def for_operand(
        shape: tuple[int, int, int], dtype: DTypeLike, width: int, *, panels: bool = False
    ) -> SmemBuffer:
        """Room for a factor of a product in `dtype`."""
        limb_count = limbs.count(dtype)
        return SmemBuffer.of(
            shape,
            limbs.DTYPE if limb_count > 1 else dtype,
            width,
            panels=panels,
            limb_count=limb_count,
        )

    def overlaid(self, *others: SmemBuffer) -> SmemBuffer:
        """With other buffers in the same memory, whose slots have as many bytes. See `overlay`."""
        views: list[Ref] = []
        placed = []
        for buffer in self, *others:
            placed.append(dataclasses.replace(buffer, ref=None, view=len(views)))
            views += buffer.ref.refs if buffer.has_panels else [buffer.ref]
        return dataclasses.replace(
            placed[0], ref=mosaic.ref_union(*views), others=tuple(placed[1:])
        )

    def overlay(self, n: int) -> SmemBuffer:
        return dataclasses.replace(self.others[n], ref=self.ref)

    @property
    def width(self) -> int:
        """The features of a strip."""
        return self.swizzle // self.dtype.itemsize

    @property
    def copies(self) -> int:
        """How many fill a matrix from contiguous tokens."""
        return self.limbs * self.shape[2] // self.width if self.has_panels else 1

    def __getitem__(self, stage: Index) -> SmemTile:
        return SmemTile(self, stage, (0, 0), self.shape[1:], self.limbs)

    def whole(self, stage: Index) -> SmemTile:
        """As copies see it, with a split factor's parts as one matrix."""
        return SmemTile(self, stage, (0, 0), (self.shape[1], self.limbs * self.shape[2]), 1)


def _views(size: tuple[int, int, int], swizzle: int, dtype: jnp.dtype, panels: bool) -> list[Ref]:
    """`[count, rows, bytes]` as threads and tensor cores see it, and for panels as TMA does."""
    (count, rows, row_bytes), width = size, swizzle // dtype.itemsize
    shape = (
        (count, row_bytes // swizzle, rows, width)
        if panels
        else (count, rows, row_bytes // dtype.itemsize)
    )
    transforms = plgpu.TilingTransform((TILING_ROWS, width)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return [plgpu.SMEM(shape, dtype, transforms=transforms[n:]) for n in range(1 + panels)]


def opaque_zero(step: Index) -> jax.Array:
    """The slot of a resident tile, in a form that the compiler cannot work out before a loop.

    It would then keep the address of each of the tile's pieces, and spill accumulators to do so.
    """
    return lax.optimization_barrier(jnp.int32(step)) >> 30


class SmemTile(NamedTuple):
    """A window of one of a buffer's matrices. `start` and `size` are as it is stored."""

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
        """The most along an axis that one `ref` can hold."""
        is_cut = self.buffer.has_panels and axis ^ self.transposed == 1
        return min(self.buffer.width, self.shape[axis]) if is_cut else self.shape[axis]

    def strips(self) -> list[tuple[int, SmemTile]]:
        """The windows that each have a `ref`, with their first column. It is not transposed."""
        step = self.contiguous(1)
        return [(n, self.cut(1, n, step)) for n in range(0, self.size[1], step)]

    def limbs(self) -> list[SmemTile]:
        """A split factor's high and low part, or the one part of any other."""
        (row, column), apart = self.start, self.buffer.shape[2]
        starts = ((row, column + n * apart) for n in range(self.limb_count))
        return [self._replace(start=start, limb_count=1) for start in starts]

    def ref(self, *, for_copy: bool = False) -> Ref:
        """Of a window with one part, within one panel."""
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

    def load(self, layout: Layout = LAYOUT) -> jax.Array:
        """Of a window with one part."""
        axis = int(not self.transposed)
        size = self.contiguous(axis)
        strips = (self.cut(axis, n, size).ref() for n in range(0, self.shape[axis], size))
        # Only 16-bit entries can be transposed on their way without bank conflicts.
        optimized = not self.transposed or self.buffer.dtype.itemsize == 2
        return jnp.concatenate(
            [plgpu.load(x, layout=layout, optimized=optimized) for x in strips], axis
        )

    def store(self, *values: jax.Array) -> None:
        for target, x in zip(self.limbs(), values, strict=True):
            for first, strip in target.strips():
                strip.ref()[...] = x[:, first : first + strip.size[1]]
