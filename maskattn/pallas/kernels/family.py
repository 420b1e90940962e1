"""The boundary of a kernel family. It owns its instructions, main loops, barriers and tiles."""

from __future__ import annotations

from typing import Protocol

from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.forward import ForwardKernel


class Family(Protocol):
    """A module. Its functions raise `UnsupportedError` for tiles that they cannot take."""

    def require(self, name: KernelName, shapes: KernelShapes) -> None:
        """Raises `UnsupportedError` for what it leaves to the card's `fallback`."""

    def tile_table(self, gpu: Gpu, is_plain: bool) -> TileTable:
        """`is_plain` is as in `KernelShapes`."""

    def forward(
        self, gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, alone: bool
    ) -> ForwardKernel:
        """With `alone`, the kernel has one warpgroup and 64 queries, as decoding needs."""

    def dkv_kernel(self, gpu: Gpu, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> DkvKernel:
        """With `fused`, the kernel adds up dQ too."""

    def dq_kernel(self, gpu: Gpu, shapes: KernelShapes, tiles: Tiles) -> DqKernel: ...
