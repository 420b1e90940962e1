"""sm90's kernels for head sizes over 256.

A 64 x 512 accumulator would take 256 registers a thread. So the two consumers take the same tile of
queries and keys. Each computes all of its scores, and accumulates its own feature slice. They
exchange nothing, and need no barrier beyond those of the TMA pipeline. The price is in matmuls per
tile:

    forward, decoding   2 QK^T + PV                      3, in place of 2
    dK and dV           4 (QK^T + dP) + dK + dV          10
    dQ                  2 (QK^T + dP) + dQ               5, so 15 in place of the fused pass's 5

They run the usual main loops, on the no-loop grid. dQ is never fused.
"""

import dataclasses

import jax.numpy as jnp

from maskattn._base.arrays import Index
from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.base import KernelShapes
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvScratch
from maskattn.pallas.kernels.dq import DqKernel, DqScratch
from maskattn.pallas.kernels.wgmma.backward import WgmmaDkvKernel
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile

NEEDED_ABOVE, MAX_HEAD_SIZE = 256, 512  # Head sizes.
FEATURE_MULTIPLE = 128  # The dK/dV kernel cuts the features in four, each a multiple of 32.


def is_needed(shapes: KernelShapes) -> bool:
    return max(shapes.features) * shapes.limbs > NEEDED_ABOVE


@dataclasses.dataclass(frozen=True)
class WideForwardKernel(forward.ForwardKernel):
    consumers_share_rows = True

    def scratch(self) -> forward.ForwardScratch:
        return dataclasses.replace(super().scratch(), staging=self.new_staging(ROWS, MAX_SWIZZLE))


@dataclasses.dataclass(frozen=True)
class WideDecodeKernel(DecodeKernel, WideForwardKernel):
    """The same loop, with split-KV and GQA packing."""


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
