"""sm90's kernels for head sizes over 256.

A 64 x 512 accumulator would take 256 registers a thread. So the two consumers have the same tile of
queries and keys. Each computes all of its scores, and accumulates its own part of the features.
They exchange nothing, and need no barrier beyond those of the TMA pipeline. The price is in
products a tile:

    forward, decoding   2 QK^T + PV                      3, in place of 2
    dK and dV           4 (QK^T + dP) + dK + dV          10
    dQ                  2 (QK^T + dP) + dQ               5, so 15 in place of the fused pass's 5
"""

from __future__ import annotations

import dataclasses

from maskattn._base.arrays import Index
from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.base import KernelShapes
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemTile

CONSUMERS = 2
ABOVE, MAX_HEAD_SIZE = 256, 512
FEATURE_MULTIPLE = 128  # A quarter of the features is then whole strips of 32.


def is_needed(shapes: KernelShapes) -> bool:
    return max(shapes.features) * shapes.limbs > ABOVE


@dataclasses.dataclass(frozen=True)
class WideForwardKernel(forward.ForwardKernel):
    """Each consumer accumulates half of the output's features."""

    consumers_share_rows = True

    def scratch(self) -> forward.ForwardScratch:
        return dataclasses.replace(
            super().scratch(), staging=self.output_staging(ROWS, MAX_SWIZZLE)
        )

    def query_at(self, rows: forward.ForwardConsumer, step: Index) -> SmemTile:
        return rows.query.unhoisted(step)

    def _factor(
        self, rows: forward.ForwardConsumer, source: Stream, step: Index, which: int
    ) -> SmemTile:
        tile = super()._factor(rows, source, step, which).unhoisted(step)
        half = tile.shape[1] // CONSUMERS
        return tile.cut(1, rows.consumer * half, half) if source is rows.value else tile


@dataclasses.dataclass(frozen=True)
class WideDecodeKernel(DecodeKernel, WideForwardKernel):
    """The same loop, with split-KV and GQA packing."""
