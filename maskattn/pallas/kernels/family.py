"""The boundary of a kernel family. It owns its instructions, main loops, barriers and tiles."""

from __future__ import annotations

from typing import Protocol

from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.base import Pass, Shapes, Tiles, TileTable
from maskattn.pallas.kernels.dkv import KeyGradients
from maskattn.pallas.kernels.dq import QueryGradients
from maskattn.pallas.kernels.forward import Forward


class Family(Protocol):
    """A module. Its functions raise `UnsupportedError` for tiles that they cannot take."""

    def require(self, name: Pass, shapes: Shapes) -> None:
        """Raises `UnsupportedError` for what it leaves to the card's `fallback`."""

    def tile_table(self, gpu: Gpu, is_plain: bool) -> TileTable:
        """`is_plain` is as in `Shapes`."""

    def forward(self, gpu: Gpu, shapes: Shapes, tiles: Tiles, *, alone: bool) -> Forward:
        """With `alone`, the kernel has one warpgroup and 64 queries, as decoding needs."""

    def key_gradients(self, gpu: Gpu, shapes: Shapes, tiles: Tiles, *, fused: bool) -> KeyGradients:
        """With `fused`, the kernel adds up dQ too."""

    def query_gradients(self, gpu: Gpu, shapes: Shapes, tiles: Tiles) -> QueryGradients: ...
