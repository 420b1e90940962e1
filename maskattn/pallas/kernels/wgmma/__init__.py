"""The `wgmma` family, for sm90. One warpgroup loads, and two or three compute."""

from __future__ import annotations

from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable, extended
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.wgmma import wide
from maskattn.pallas.kernels.wgmma.backward import WgmmaDkvKernel
from maskattn.pallas.kernels.wgmma.forward import PingPongKernel
from maskattn.pallas.kernels.wgmma.latent import CONSUMERS, LatentKernel
from maskattn.pallas.kernels.wgmma.matmul import Wgmma
from maskattn.pallas.kernels.wgmma.wide_backward import WideDkvKernel, WideDqKernel
from maskattn.pallas.parts.registers import ROWS

# The reasons come from the compiler's report: no entry has been timed on hardware.
TILES: TileTable = {
    "forward": {
        64: [(128, 128, 4)],  # Steps are short, so the producer needs a longer lead.
        128: [(128, 128, 2)],  # Scores, weights and output take 160 registers.
        256: [(128, 64, 2)],  # The output alone takes 128 registers.
        512: [(64, 64, 1)],  # Q, K and V take 192 KiB. K loads during PV, and V during QK^T.
    },
    # Decoding waits for memory, so these keep some 100 KiB a multiprocessor on their way.
    "decode": {
        64: [(64, 64, 4)],
        128: [(64, 64, 3)],
        256: [(64, 64, 3), (64, 64, 2), (64, 32, 4)],
        512: [(64, 64, 1)],
    },
    "backward": {
        64: [(64, 128, 3), (64, 128, 2)],
        128: [(64, 128, 2)],  # dK, dV, the scores and their cotangent take 192 registers.
        256: [(64, 64, 2), (64, 64, 1)],  # The consumers share the keys, and halve the features.
        512: [(32, 64, 1)],  # K and V take 128 KiB, and Q and dO 64.
    },
    "backward_dq": {
        128: [(128, 64, 3)],  # 128 keys would take 192 registers, and leave none for masks.
        256: [(128, 32, 2)],  # Q and dO take 128 KiB.
        512: [(64, 32, 1)],  # So they do here, and K and V take 64.
    },
}
LATENT_TILES = 64, 64, 2  # Q and two stages of 576 features take 216 KiB.


# These leave no registers for more than a range mask.
PLAIN_TILES: TileTable = {
    "forward": {
        64: [(192, 128, 3), (128, 128, 4)],  # The softmax outlasts the products of two consumers.
        192: [(128, 128, 2), (128, 64, 2)],  # The first fits MLA's head sizes, 192 and 128.
    },
    "backward": {64: [(128, 128, 2), (64, 128, 3)]},  # dK and dV leave registers for 128 queries.
}


def require(name: KernelName, shapes: KernelShapes) -> None:
    if wide.is_needed(shapes) and shapes.limbs > 1:
        raise UnsupportedError(
            f"head sizes over {wide.ABOVE // 2} need half precision, got float32"
        )


def tile_table(gpu: Gpu, is_plain: bool) -> TileTable:
    return extended(TILES, PLAIN_TILES) if is_plain else TILES


# In the next two, P @ V or dS @ K contracts over keys, and wgmma needs that axis to be a multiple
# of the swizzle's width.


def forward(gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, alone: bool) -> ForwardKernel:
    if wide.is_needed(shapes):
        tiles.require("forward_tiles", (64,), (32, 64), 1)
        return wide.WideForwardKernel(
            gpu, Wgmma(), shapes, tiles, wide.CONSUMERS, False, width=tiles.keys
        )
    alone = alone or tiles.queries == ROWS
    tiles.require("forward_tiles", (64, 128, 192), (32, 64, 128, 256), 1 if alone else 2)
    if alone:
        return ForwardKernel(gpu, Wgmma(), shapes, tiles._replace(queries=ROWS), width=tiles.keys)
    return PingPongKernel(gpu, Wgmma(), shapes, tiles, tiles.queries // ROWS, width=tiles.keys)


def latent(gpu: Gpu, shapes: KernelShapes, tiles: Tiles) -> LatentKernel:
    tiles.require("forward_tiles", (64,), (32, 64), 1)
    return LatentKernel(gpu, Wgmma(), shapes, tiles, CONSUMERS, False, width=tiles.keys)


def dq_kernel(gpu: Gpu, shapes: KernelShapes, tiles: Tiles) -> DqKernel:
    if wide.is_needed(shapes):
        return WideDqKernel(gpu, Wgmma(), shapes, tiles, wide.CONSUMERS, False, width=tiles.keys)
    return DqKernel(gpu, Wgmma(), shapes, tiles, tiles.queries // ROWS, False, width=tiles.keys)


def dkv_kernel(gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> DkvKernel:
    if wide.is_needed(shapes):  # dQ's product needs 64 queries a tile, so it is never fused.
        tiles.require("backward_tiles", (32,), (64,), 1)
        return WideDkvKernel(gpu, Wgmma(), shapes, tiles, wide.CONSUMERS, False, fused=False)
    tiles.require("backward_tiles", (64, 128), (64, 128), 1)
    return WgmmaDkvKernel(gpu, Wgmma(), shapes, tiles, 2, fused=fused)
