"""The `wgmma` family, for sm90. Start at `forward.py` and `backward.py`.

A thread block has a producer warpgroup and two or three consumers, or in decoding one warpgroup.
"""

from typing import Any

from maskattn._problem.problem import Problem
from maskattn.pallas.gpu import UnsupportedError
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable, extended
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.family import MAX_HEAD_SIZE, Family
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.mma import narrow_decode
from maskattn.pallas.kernels.wgmma import latent, paired, wide
from maskattn.pallas.kernels.wgmma.backward import WgmmaDkvKernel
from maskattn.pallas.kernels.wgmma.forward import PingPongKernel
from maskattn.pallas.kernels.wgmma.matmul import Wgmma
from maskattn.pallas.parts.registers import ROWS

# The reasons come from the compiler's report: no entry has been timed on hardware.
TILES: TileTable = {
    "forward": {
        64: [(128, 128, 4)],  # Steps are short, so the producer needs a longer lead.
        128: [(128, 128, 2)],  # S, P and O take 160 registers.
        256: [(128, 64, 2)],  # O alone takes 128 registers.
        512: [(64, 64, 1)],  # Q, K and V take 192 KiB. K loads during PV, and V during QK^T.
    },
    # Decoding is memory-bound, so these keep about 100 KiB per SM in flight.
    "decode": {
        64: [(64, 64, 4)],
        128: [(64, 64, 3)],
        256: [(64, 64, 3), (64, 64, 2), (64, 32, 4)],
        512: [(64, 64, 1)],
    },
    "backward": {
        64: [(64, 128, 3), (64, 128, 2)],
        128: [(64, 128, 2)],  # dK, dV, S and dP take 192 registers.
        256: [(64, 64, 2), (64, 64, 1)],  # The consumers share the keys, and halve the features.
        512: [(32, 64, 1)],  # K and V take 128 KiB, and Q and dO 64.
    },
    "backward_dq": {
        128: [(128, 64, 3)],  # 128 keys would take 192 registers, and leave none for masks.
        256: [(128, 32, 2)],  # Q and dO take 128 KiB.
        512: [(64, 32, 1)],  # Q and dO take 128 KiB, and K and V 64.
    },
}
LATENT_TILES = Tiles(64, 64, 2)  # Q and two stages of 576 features take 216 KiB.
_FORWARD_TILE_SIZES = (64, 128, 192), (32, 64, 128, 256)  # The queries and keys allowed.
# For `KernelShapes.is_plain`. These leave no registers for more than a range mask.
PLAIN_TILES: TileTable = {
    "forward": {
        64: [(192, 128, 3), (128, 128, 4)],  # The softmax outlasts the matmuls of two consumers.
        192: [(128, 128, 2), (128, 64, 2)],  # The first fits MLA's head sizes, 192 and 128.
    },
    "backward": {64: [(128, 128, 2), (64, 128, 3)]},  # dK and dV leave registers for 128 queries.
}


class WgmmaFamily(Family):
    """`width` is `tiles.keys`: PV and dS K contract over keys, in whole swizzle widths."""

    def check_large_heads(self, problem: Problem) -> None:
        dtype, stored, sizes = problem.query.dtype, problem.source.key.dtype, problem.head_sizes
        if problem.source.is_latent:
            latent.check(dtype, stored, *sizes)
        elif max(sizes) > wide.MAX_HEAD_SIZE:
            raise UnsupportedError(
                f"head sizes on sm90 can be at most {wide.MAX_HEAD_SIZE}, got {max(sizes)}"
            )
        elif stored != dtype:
            raise UnsupportedError(
                f"with {stored} keys and values, head sizes on sm90 can be at most "
                f"{MAX_HEAD_SIZE}, got {max(sizes)}; keep the cache in {dtype}"
            )

    def check_shapes(self, name: KernelName, shapes: KernelShapes) -> None:
        if wide.is_needed(shapes) and shapes.limbs > 1:
            raise UnsupportedError("head sizes over 128 need half precision, got float32")

    def feature_multiple(self, problem: Problem) -> int:
        is_wide = max(problem.head_sizes) > MAX_HEAD_SIZE and not problem.source.is_latent
        return wide.FEATURE_MULTIPLE if is_wide else 1

    def tile_table(self, is_plain: bool) -> TileTable:
        return extended(TILES, PLAIN_TILES) if is_plain else TILES

    def tile_options(self, name: KernelName, shapes: KernelShapes) -> list[Tiles]:
        return [LATENT_TILES] if shapes.is_latent else super().tile_options(name, shapes)

    def forward_kernel(self, shapes: KernelShapes, tiles: Tiles, small: bool) -> ForwardKernel:
        if small or tiles.queries == ROWS or wide.is_needed(shapes):
            return self._small_kernel(ForwardKernel, wide.WideForwardKernel, shapes, tiles)
        tiles.require("forward_tiles", *_FORWARD_TILE_SIZES, 2)
        consumers = tiles.queries // ROWS
        return PingPongKernel(self.gpu, Wgmma(), shapes, tiles, consumers, width=tiles.keys)

    def decode_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DecodeKernel:
        large = latent.LatentKernel if shapes.is_latent else wide.WideDecodeKernel
        return self._small_kernel(DecodeKernel, large, shapes, tiles)

    def tune_decode(self, kernel: DecodeKernel, problem: Problem, keep_tiles: bool) -> DecodeKernel:
        if kernel.consumers > 1:
            return kernel
        if kernel.shapes.converts_kv:  # Otherwise `wgmma` wins, as it reads K and V from SMEM.
            return narrow_decode.narrow_if_possible(kernel, problem, keep_tiles)
        # Pairing depends on the rest of the batch, which would break batch invariance.
        if keep_tiles or kernel.reproducible or not paired.has_pairs(problem):
            return kernel
        tiles = self.tile_options("forward", kernel.shapes._replace(is_plain=False))[0]
        return self._make(paired.PairedDecodeKernel, kernel.shapes, tiles._replace(queries=ROWS), 2)

    def dkv_kernel(self, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> DkvKernel:
        if wide.is_needed(shapes):  # dQ's matmul needs 64 queries a tile, so it is never fused.
            tiles.require("backward_tiles", (32,), (64,), 1)
            return wide.WideDkvKernel(self.gpu, Wgmma(), shapes, tiles, 2, False, fused=False)
        tiles.require("backward_tiles", (64, 128), (64, 128), 1)
        return WgmmaDkvKernel(self.gpu, Wgmma(), shapes, tiles, 2, fused=fused)

    def dq_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DqKernel:
        if wide.is_needed(shapes):
            return self._make(wide.WideDqKernel, shapes, tiles, 2)
        return self._make(DqKernel, shapes, tiles, tiles.queries // ROWS)

    def _small_kernel(self, usual: type, large: type, shapes: KernelShapes, tiles: Tiles) -> Any:
        """A kernel of 64 queries: `usual` on one warpgroup, or for large heads `large` on two."""
        if shapes.is_latent or wide.is_needed(shapes):
            tiles.require("forward_tiles", (64,), (32, 64), 1)
            return self._make(large, shapes, tiles, 2)
        tiles.require("forward_tiles", *_FORWARD_TILE_SIZES, 1)
        return self._make(usual, shapes, tiles._replace(queries=ROWS), 1)

    def _make(self, kernel: type, shapes: KernelShapes, tiles: Tiles, consumers: int) -> Any:
        """A kernel that always runs on the no-loop grid."""
        return kernel(self.gpu, Wgmma(), shapes, tiles, consumers, False, width=tiles.keys)
