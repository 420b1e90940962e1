"""sm90's backward kernels for head sizes over 256, whose design and cost `wide.py` gives.

They run the loops of `backward.py` and `../dq.py`, on the no-loop grid. dQ is never fused, and the
consumers exchange nothing: each computes all of a tile's P and dS, and keeps them in registers.
"""

import dataclasses

import jax.numpy as jnp

from maskattn._base.arrays import Index
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvScratch
from maskattn.pallas.kernels.dq import DqKernel, DqScratch
from maskattn.pallas.kernels.wgmma.backward import WgmmaDkvKernel
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile


@dataclasses.dataclass(frozen=True)
class WideDkvKernel(WgmmaDkvKernel):
    """Two thread blocks take each tile of keys, so a consumer has a quarter of dK and of dV."""

    items_per_tile, feature_slices = 2, 4
    shares_keys = streams_bias = False

    def smem_tile(self, wg: DkvConsumer, stream: Stream, stage: Index, n: Index) -> SmemTile:
        return stream.stages.buffer[stage].unhoisted(n)

    def own_tile(self, tile: RegisterTile, consumer: Index) -> RegisterTile:
        return tile

    def own_slice(self, item_in_tile: Index, consumer: Index) -> Index:
        return item_in_tile * self.consumers + consumer

    def scratch(self) -> DkvScratch:
        width = self.tiles.queries  # dK and dV contract over queries, in whole swizzles.
        staging = SmemBuffer.of((self.consumers, ROWS, width), jnp.float32, width)
        scratch = self.input_scratch(width, self.tiles.stages)
        return dataclasses.replace(scratch, staging=self.with_dkv_staging(staging))


@dataclasses.dataclass(frozen=True)
class WideDqKernel(DqKernel):
    """Each consumer accumulates half of dQ's features."""

    consumers_share_rows = True

    def scratch(self) -> DqScratch:
        """dQ cannot be staged in Q's buffer, which the other consumer may still be reading."""
        dtype, panels = self.shapes.dtype, self.shapes.clips_queries
        width = MAX_SWIZZLE // dtype.itemsize
        staging = SmemBuffer.of((self.consumers, ROWS, width), dtype, width, panels=panels)
        return dataclasses.replace(super().scratch(), staging=staging)
