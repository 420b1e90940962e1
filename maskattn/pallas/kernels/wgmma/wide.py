"""sm90's kernels for head sizes over 256.

A 64 x 512 accumulator would take 256 registers a thread. So the two consumers take the same tile of
queries and keys. Each computes all of its scores, and accumulates its own feature slice. They
exchange nothing, and need no barrier beyond those of the TMA pipeline. The price is in matmuls per
tile:

    forward, decoding   2 QK^T + PV                      3, in place of 2
    dK and dV           4 (QK^T + dP) + dK + dV          10
    dQ                  2 (QK^T + dP) + dQ               5, so 15 in place of the fused pass's 5
"""

import dataclasses

from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.base import KernelShapes
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE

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
