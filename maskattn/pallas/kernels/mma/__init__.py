"""The `mma` family, for every GPU since sm80. A thread block is one warpgroup, with no producer.

Its forward main loop is `ForwardKernel.main_loop`, in `kernels/forward.py`, which sm90 shares.
"""

from maskattn._problem.problem import Problem
from maskattn.pallas.kernels.base import KernelShapes, Tiles, TileTable, extended
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.family import Family
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.mma import narrow_decode
from maskattn.pallas.kernels.mma.backward import MmaDkvKernel
from maskattn.pallas.kernels.mma.matmul import STRIP_WIDTH, Mma
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE

# The reasons come from the compiler's report: no entry has been timed on hardware.
# Up to head size 128, two thread blocks fit an SM's 100 KiB.
TILES: TileTable = {
    "forward": {
        64: [(128, 64, 2)],  # Each fragment of K and V that is loaded serves two MMAs.
        128: [(64, 64, 1)],  # 128 queries would take 64 KiB, and spill from sm100 on.
        256: [(64, 64, 1)],  # 96 KiB. O alone takes 128 registers.
    },
    "decode": {
        128: [(64, 64, 2), (64, 32, 2)],
        256: [(64, 64, 2), (64, 32, 2), (64, 32, 1)],
    },
    "backward": {
        64: [(32, 64, 2)],  # In float32, dS of 64 queries would not fit in the place of Q.
        128: [(32, 64, 1)],  # 48 KiB. dK and dV take 128 registers.
        256: [(32, 64, 2), (32, 64, 1)],  # K and V take 64 KiB. Two CTAs halve the features.
    },
    "backward_dq": {
        64: [(64, 64, 2)],  # 48 KiB.
        128: [(64, 32, 1)],  # 48 KiB.
        256: [(64, 32, 2), (64, 32, 1)],  # Q and dO take 64 KiB.
    },
}
PLAIN_TILES: TileTable = {"backward": {64: [(64, 64, 2)]}}  # 48 KiB. Float32 is never plain.
# An SM of sm80 or sm87 has 164 KiB, so two thread blocks of 80 KiB fit.
SM80_TILES: TileTable = {
    "forward": {128: [(128, 64, 1)]},
    "backward": {
        64: [(64, 64, 2)],
        128: [(64, 64, 1)],  # 73 KiB. dQ's matmul overlaps the next loads.
    },
    "backward_dq": {128: [(64, 64, 1)]},
}


class MmaFamily(Family):
    def tile_table(self, is_plain: bool) -> TileTable:
        table = extended(TILES, PLAIN_TILES) if is_plain else TILES
        return extended(table, SM80_TILES) if self.gpu.arch in ("sm80", "sm87") else table

    def forward_kernel(self, shapes: KernelShapes, tiles: Tiles, small: bool) -> ForwardKernel:
        tiles = _forward_tiles(tiles, small)
        return ForwardKernel(self.gpu, Mma(), shapes, tiles, width=STRIP_WIDTH)

    def decode_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DecodeKernel:
        return DecodeKernel(self.gpu, Mma(), shapes, _forward_tiles(tiles, True), width=STRIP_WIDTH)

    def tune_decode(self, kernel: DecodeKernel, problem: Problem, keep_tiles: bool) -> DecodeKernel:
        return narrow_decode.narrow_if_possible(kernel, problem, keep_tiles)

    def dkv_kernel(self, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> MmaDkvKernel:
        tiles.require("backward_tiles", (32, 64, 128), (64, 128), 1)
        return MmaDkvKernel(self.gpu, Mma(), shapes, tiles, fused=fused).fitted()

    def dq_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DqKernel:
        return DqKernel(self.gpu, Mma(), shapes, tiles, width=MAX_SWIZZLE)


def _forward_tiles(tiles: Tiles, small: bool) -> Tiles:
    # On sm100, a decode step falls back here with the 256 queries given for tcgen05's prefill.
    tiles.require("forward_tiles", (64, 128, 256) if small else (64, 128), (32, 64, 128, 256), 1)
    return tiles._replace(queries=ROWS) if small else tiles
