"""Arrays of `[..., token, head, feature]` in GMEM, and the loads and stores of their tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index, Shape, broadcast_index, pad_to, round_up
from maskattn._base.records import record, static
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.registers import Ref, span
from maskattn.pallas.parts.shared_memory import TILING_ROWS, SmemBuffer, SmemTile

TMA_ALIGNMENT = 16  # Bytes, of every stride.

type Copy = tuple[Ref, Ref]  # The GMEM source and the SMEM target.
type Locate = Callable[[Index], tuple[Index, ...]]  # From a tile's row to `(*batch, token)`.


@record
class GmemArray:
    """`shape` is the padded array's. `data` is the array with its batch axes flattened.

    Unless its SMEM buffer has panels, `data` also merges heads and features: a head axis would give
    a TMA descriptor whose axes overlap, which Blackwell's drivers are reported to mishandle.
    cp.async takes only two axes, so for it the tokens merge with the batch.
    """

    data: Ref
    shape: Shape = static()
    accumulates: bool = static(default=False)  # Whether every store adds atomically.

    @staticmethod
    def of(
        gpu: Gpu, x: jax.Array, buffer: SmemBuffer, *, is_paged: bool = False, features: int = 0
    ) -> GmemArray:
        """Converts `x` to limbs and pads it with zeros, as far as copies into `buffer` need."""
        if buffer.limbs > 1:
            x = jnp.concatenate(limbs.of(pad_to(x, -1, buffer.shape[2]), x.dtype), axis=-1)
        features = features or buffer.limbs * buffer.shape[2]
        tile = 1 if is_paged else buffer.shape[1]
        padded = GmemArray.result(gpu, x.shape, x.dtype, tile, features, buffer)
        x = pad_to(pad_to(x, -3, padded.shape[-3]), -1, padded.shape[-1])
        return GmemArray(x.reshape(padded.data.shape), padded.shape)

    @staticmethod
    def result(
        gpu: Gpu, shape: Shape, dtype: Any, tile: int, features: int, buffer: SmemBuffer | None
    ) -> GmemArray:
        """An output that is stored in tiles of `[tile, features]`, staged in `buffer` if any."""
        (*outer, length, heads, real), dtype = shape, jnp.dtype(dtype)
        if buffer is not None and buffer.has_panels:
            features = round_up(real, TMA_ALIGNMENT // dtype.itemsize)
            flat: Shape = math.prod(outer), length, heads, features
        else:
            length = round_up(length, TILING_ROWS if gpu.has_tma and buffer is not None else tile)
            tokens = (math.prod(outer), length) if gpu.has_tma else (math.prod(outer) * length,)
            flat = *tokens, heads * features
        return GmemArray(jax.ShapeDtypeStruct(flat, dtype), (*outer, length, heads, features))

    def accumulating(self) -> GmemArray:
        """The same output, zeroed, for several work items to add to."""
        return GmemArray(jnp.zeros(self.data.shape, self.data.dtype), self.shape, accumulates=True)

    def unpadded(self, length: int, features: int) -> jax.Array:
        return self.data.reshape(self.shape)[..., :length, :, :features]

    def window(self, at: tuple[Index, ...], head: Index, feature: Index, size: Shape) -> Ref:
        """`size` tokens and features of one head, from `at = (*batch, token)` and `feature`."""
        *outer, length, _, features = self.shape
        entry: Index = 0
        for index, count in zip(broadcast_index(at, outer), outer, strict=True):
            entry = entry * count + index
        if len(self.data.shape) == 2:
            columns = span(head * features + feature, size[1], features)
            return self.data.at[span(entry * length + at[-1], size[0]), columns]
        traced = lambda n: lax.add(jnp.int32(n), jnp.int32(0))  # A static slice may not overhang.
        rows = span(traced(at[-1]), size[0])
        if len(self.data.shape) == 4:
            return self.data.at[entry, rows, head, span(traced(feature), size[1])]
        return self.data.at[entry, rows, span(head * features + feature, size[1], features)]

    def copies(
        self,
        locate: Locate,
        head: Index,
        tile: SmemTile,
        run: int | None = None,
        feature: Index = 0,
    ) -> list[Copy]:
        """The copies that fill `tile`. In paged KV, only `run` tokens at a time are contiguous."""
        height = math.gcd(tile.size[0], run or 0)
        runs = ((locate(row), tile.cut(0, row, height)) for row in range(0, tile.size[0], height))
        return [
            (self.window(at, head, feature + first, panel.size), panel.ref(for_copy=True))
            for at, rows in runs
            for first, panel in rows.panels()
        ]

    def store(
        self,
        at: tuple[Index, ...],
        head: Index,
        x: jax.Array,
        staging: SmemTile | None,
        feature: Index = 0,
        *,
        add: bool = False,
    ) -> None:
        """Stores a tile, or adds it atomically. Staging it in SMEM coalesces the writes."""
        x, add = x.astype(self.data.dtype), add or self.accumulates
        if staging is None:
            write = mosaic.atomic_add if add else mosaic.store_uncoalesced
            write(self.window(at, head, feature, x.shape), x)
        elif len(self.data.shape) == 2:  # There is no TMA.
            staging.store(x)
            lines = plgpu.Layout.SMEM_GMEM_COPY(x.shape, x.dtype, swizzle=staging.buffer.swizzle)
            x = plgpu.load(staging.ref(), layout=lines, optimized=False)
            self.store(at, head, x, None, feature, add=add)
        else:
            for start in range(0, x.shape[1], staging.size[1]):
                piece = x[:, start : start + staging.size[1]]
                smem = staging.cut(1, 0, piece.shape[1])
                await_stores()
                smem.store(piece)
                plgpu.commit_smem()
                for first, panel in smem.panels():
                    target = self.window(at, head, feature + start + first, panel.size)
                    source = panel.ref(for_copy=True)
                    plgpu.copy_smem_to_gmem(source, target, reduction_op="add" if add else None)


def await_stores() -> None:
    """Waits until this warpgroup's TMA stores have read their SMEM."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
