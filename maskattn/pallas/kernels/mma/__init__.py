"""The `mma` family, for every card since sm80. A block is one warpgroup, and loads for itself."""

from __future__ import annotations

from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable, extended
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.mma.backward import MmaDkvKernel
from maskattn.pallas.kernels.mma.matmul import NARROW, Mma
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE

# The reasons come from the compiler's report: no entry has been timed on hardware.
# Up to head size 128, two blocks fit a multiprocessor's 100 KiB.
TILES: TileTable = {
    "forward": {
        64: [(128, 64, 2)],  # Each fragment of K and V that is loaded serves two products.
        128: [(64, 64, 1)],  # 128 queries would take 64 KiB, and spill from sm100 on.
        256: [(64, 64, 1)],  # 96 KiB. The output alone takes 128 registers.
    },
    "decode": {
        128: [(64, 64, 2), (64, 32, 2)],
        256: [(64, 64, 2), (64, 32, 2), (64, 32, 1)],
    },
    "backward": {
        64: [(32, 64, 2)],  # In float32, dS of 64 queries would not fit in the place of Q.
        128: [(32, 64, 1)],  # 48 KiB. dK and dV take 128 registers.
        256: [(32, 64, 2), (32, 64, 1)],  # K and V take 64 KiB. Two blocks halve the features.
    },
    "backward_dq": {
        64: [(64, 64, 2)],  # 48 KiB.
        128: [(64, 32, 1)],  # 48 KiB.
        256: [(64, 32, 2), (64, 32, 1)],  # Q and dO take 64 KiB.
    },
}
PLAIN_TILES: TileTable = {"backward": {64: [(64, 64, 2)]}}  # 48 KiB. Float32 is never plain.
# Where a multiprocessor has 164 KiB, two blocks of 80 KiB fit.
SM80_TILES: TileTable = {
    "forward": {128: [(128, 64, 1)]},
    "backward": {
        64: [(64, 64, 2)],
        128: [(64, 64, 1)],  # 73 KiB. dQ's product overlaps the next loads.
    },
    "backward_dq": {128: [(64, 64, 1)]},
}


def require(name: KernelName, shapes: KernelShapes) -> None:
    """It serves all that the kernels do."""


def tile_table(gpu: Gpu, is_plain: bool) -> TileTable:
    table = extended(TILES, PLAIN_TILES) if is_plain else TILES
    return extended(table, SM80_TILES) if gpu.arch in ("sm80", "sm87") else table


def forward(gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, alone: bool) -> ForwardKernel:
    # A step also comes here with the tiles that were given for tcgen05's prefill.
    tiles.require("forward_tiles", (64, 128, 256) if alone else (64, 128), (32, 64, 128, 256), 1)
    return ForwardKernel(
        gpu, Mma(), shapes, tiles._replace(queries=ROWS) if alone else tiles, width=NARROW
    )


def dkv_kernel(gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> MmaDkvKernel:
    tiles.require("backward_tiles", (32, 64, 128), (64, 128), 1)
    return MmaDkvKernel(gpu, Mma(), shapes, tiles, fused=fused).fitted()


def dq_kernel(gpu: Gpu, shapes: KernelShapes, tiles: Tiles) -> DqKernel:
    return DqKernel(gpu, Mma(), shapes, tiles, width=MAX_SWIZZLE)
