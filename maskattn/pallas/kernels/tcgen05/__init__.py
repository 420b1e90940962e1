"""The `tcgen05` family, for sm100 and sm103, whose matmuls accumulate in tensor memory (TMEM).

A producer warpgroup loads, an issuer warp issues all matmuls, and two consumers work on the scores.
"""

from maskattn.pallas.gpu import UnsupportedError
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable
from maskattn.pallas.kernels.family import Family
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.mma.matmul import Mma
from maskattn.pallas.kernels.tcgen05.dkv import Tcgen05DkvKernel
from maskattn.pallas.kernels.tcgen05.dq import Tcgen05DqKernel
from maskattn.pallas.kernels.tcgen05.forward import Tcgen05ForwardKernel
from maskattn.pallas.kernels.tcgen05.tensor_memory import CONSUMERS

MAX_HEAD_SIZE = 128  # Two accumulators of this size take half of TMEM.

# The reasons come from the compiler's report: no entry has been timed on hardware.
TILES: TileTable = {
    "forward": {
        64: [(256, 128, 3)],
        128: [(256, 128, 2)],  # With Q and O's staging buffer, 224 KiB.
    },
    "backward": {
        128: [(128, 128, 2)],  # 226 KiB, with one stage of dO. At 64, a bias fits beside it.
    },
    "backward_dq": {128: [(256, 64, 3)]},  # A tile of K serves two steps. Q and dO take 128 KiB.
}


class Tcgen05Family(Family):
    def check_shapes(self, name: KernelName, shapes: KernelShapes) -> None:
        if shapes.limbs > 1:
            raise UnsupportedError(f"tcgen05 takes bfloat16 and float16, got {shapes.dtype}")
        if shapes.converts_kv:
            raise UnsupportedError(
                f"tcgen05 does not dequantise K and V from {shapes.stored_dtype}"
            )
        if name == "decode":
            raise UnsupportedError("so few queries would leave tcgen05's tiles mostly padding")
        if max(shapes.features) > MAX_HEAD_SIZE:
            raise UnsupportedError(f"tcgen05 takes head sizes up to {MAX_HEAD_SIZE}")

    def tile_table(self, is_plain: bool) -> TileTable:
        return TILES

    def forward_kernel(self, shapes: KernelShapes, tiles: Tiles, small: bool) -> ForwardKernel:
        tiles.require("tcgen05's forward_tiles", (256,), (64, 128), 2)
        return Tcgen05ForwardKernel(self.gpu, Mma(), shapes, tiles, CONSUMERS, width=tiles.keys)

    def dkv_kernel(self, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> Tcgen05DkvKernel:
        tiles.require("tcgen05's backward_tiles", (128,), (128,), 2)
        return Tcgen05DkvKernel(self.gpu, Mma(), shapes, tiles, CONSUMERS, fused=fused)

    def dq_kernel(self, shapes: KernelShapes, tiles: Tiles) -> Tcgen05DqKernel:
        tiles.require("tcgen05's tiles for dQ", (256,), (32, 64), 2)
        return Tcgen05DqKernel(self.gpu, Mma(), shapes, tiles, CONSUMERS, False, width=tiles.keys)
