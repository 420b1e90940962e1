"""Arrays of `[..., token, head, feature]` in global memory, and the copies of their tiles."""

from __future__ import annotations

import math
from collections.abc import Callable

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

type Copy = tuple[Ref, Ref]  # From global to shared memory.
type Locate = Callable[[Index], tuple[Index, ...]]  # A token's index, on all axes up to its own.


@record
class GmemArray:
    """`shape` is the array's, with any padding. `data` joins all axes before the tokens into one.

    For a buffer without panels, `data` joins heads and features too. Given a head axis there, the
    compiler would make a TMA descriptor whose axes overlap, which Blackwell's drivers are reported
    to mishandle. cp.async takes only two axes, so there the tokens join the first.
    """

    data: Ref
    shape: Shape = static()
    accumulates: bool = static(default=False)  # Whether every store adds atomically.

    @staticmethod
    def of(
        gpu: Gpu, x: jax.Array, buffer: SmemBuffer, *, is_paged: bool = False, features: int = 0
    ) -> GmemArray:
        """Splits `x` and pads it with zeros, as far as the copies into `buffer` need."""
        if buffer.limbs > 1:
            x = jnp.concatenate(limbs.of(pad_to(x, -1, buffer.shape[2]), x.dtype), axis=-1)
        features = features or buffer.limbs * buffer.shape[2]
        room = GmemArray.result(
            gpu, x.shape, x.dtype, buffer.shape[1] if not is_paged else 1, features, buffer
        )
        x = pad_to(pad_to(x, -3, room.shape[-3]), -1, room.shape[-1])
        return GmemArray(x.reshape(room.data.shape), room.shape)

    @staticmethod
    def result(
        gpu: Gpu,
        shape: Shape,
        dtype: jnp.dtype,
        tile: int,
        features: int,
        buffer: SmemBuffer | None,
    ) -> GmemArray:
        """Room for tiles of so many tokens and features, which leave through `buffer`, if any."""
        (*outer, length, heads, real), dtype = shape, jnp.dtype(dtype)
        if buffer is not None and buffer.has_panels:
            features = round_up(real, TMA_ALIGNMENT // dtype.itemsize)
            folded: Shape = math.prod(outer), length, heads, features
        else:
            length = round_up(length, TILING_ROWS if gpu.has_tma and buffer is not None else tile)
            tokens = (math.prod(outer), length) if gpu.has_tma else (math.prod(outer) * length,)
            folded = *tokens, heads * features
        return GmemArray(jax.ShapeDtypeStruct(folded, dtype), (*outer, length, heads, features))

    def accumulating(self) -> GmemArray:
        """The same room, zeroed, for a result to which several work items add."""
        return GmemArray(jnp.zeros(self.data.shape, self.data.dtype), self.shape, accumulates=True)

    def unpadded(self, length: int, features: int) -> jax.Array:
        return self.data.reshape(self.shape)[..., :length, :, :features]

    def window(self, at: tuple[Index, ...], head: Index, feature: Index, size: Shape) -> Ref:
        """A block of tokens and features, from the token with the index `at`."""
        *outer, length, _, features = self.shape
        entry: Index = 0
        first = at[-1]
        for index, count in zip(broadcast_index(at, outer), outer, strict=True):
            entry = entry * count + index
        if len(self.data.shape) == 2:
            columns = span(head * features + feature, size[1], features)
            return self.data.at[span(entry * length + first, size[0]), columns]
        traced = lambda n: lax.add(jnp.int32(n), jnp.int32(0))  # A static slice may not overhang.
        rows = span(traced(first), size[0])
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
        """What fills `tile`, of which only `run` tokens at a time may lie side by side."""
        height = math.gcd(tile.size[0], run or 0)
        blocks = ((locate(row), tile.cut(0, row, height)) for row in range(0, tile.size[0], height))
        return [
            (self.window(at, head, feature + first, strip.size), strip.ref(for_copy=True))
            for at, block in blocks
            for first, strip in block.strips()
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
        """Writes a tile, in whole lines if it can go by way of `staging`, or adds it atomically."""
        x, add = x.astype(self.data.dtype), add or self.accumulates
        if staging is None:
            write = mosaic.atomic_add if add else mosaic.store_uncoalesced
            write(self.window(at, head, feature, x.shape), x)
        elif len(self.data.shape) == 2:  # There is no TMA.
            staging.store(x)
            lines = plgpu.Layout.SMEM_GMEM_COPY(x.shape, x.dtype, swizzle=staging.buffer.swizzle)
            self.store(
                at, head, plgpu.load(staging.ref(), layout=lines, optimized=False), None, feature
            )
        else:
            for start in range(0, x.shape[1], staging.size[1]):
                piece = x[:, start : start + staging.size[1]]
                room = staging.cut(1, 0, piece.shape[1])
                await_stores()
                room.store(piece)
                plgpu.commit_smem()
                for first, strip in room.strips():
                    target = self.window(at, head, feature + start + first, strip.size)
                    source = strip.ref(for_copy=True)
                    plgpu.copy_smem_to_gmem(source, target, reduction_op="add" if add else None)


def await_stores() -> None:
    """Waits until TMA has read all that this warpgroup has stored through shared memory."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
