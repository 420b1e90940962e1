"""The interface between the backend and a kernel family: its limits, tiles and kernels."""

import abc
import dataclasses

from maskattn._problem.problem import Problem
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.kernels.base import KernelName, KernelShapes, Tiles, TileTable
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.forward import ForwardKernel

MAX_HEAD_SIZE = 256  # On every GPU. Only sm90 goes higher.


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC):
    """The `..._kernel` methods raise `UnsupportedError` for tiles that they cannot take."""

    gpu: Gpu

    def check_large_heads(self, problem: Problem) -> None:
        """Raises `UnsupportedError` unless the family can run this MLA or head size over 256."""
        got = f"{self.gpu.arch} with the family {self.gpu.family!r}"
        if problem.source.is_latent:
            raise UnsupportedError(f"latent attention needs sm90's own kernels, got {got}")
        raise UnsupportedError(
            f"head sizes on {got} can be at most {MAX_HEAD_SIZE}, got {max(problem.head_sizes)}; "
            "only sm90's 'wgmma' takes up to 512"
        )

    def check_shapes(self, name: KernelName, shapes: KernelShapes) -> None:  # noqa: B027
        """Raises `UnsupportedError` if the family has no such kernel for these shapes."""

    def feature_multiple(self, problem: Problem) -> int:
        """Head sizes are padded to a multiple of this power of two."""
        return 1

    @abc.abstractmethod
    def tile_table(self, is_plain: bool) -> TileTable: ...

    def tile_options(self, name: KernelName, shapes: KernelShapes) -> list[Tiles]:
        entries, size = self.tile_table(shapes.is_plain)[name], max(shapes.features) * shapes.limbs
        return [Tiles(*tiles) for tiles in entries[min(n for n in entries if n >= size)]]

    @abc.abstractmethod
    def forward_kernel(self, shapes: KernelShapes, tiles: Tiles, small: bool) -> ForwardKernel:
        """A `small` kernel has 64 queries a tile, and up to head size 256 a single warpgroup."""

    def decode_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DecodeKernel:
        raise UnsupportedError(f"{self.gpu.family} has no decode kernel")

    def tune_decode(self, kernel: DecodeKernel, problem: Problem, keep_tiles: bool) -> DecodeKernel:
        """A specialised decode kernel that suits the problem better, or else `kernel`."""
        return kernel

    @abc.abstractmethod
    def dkv_kernel(self, shapes: KernelShapes, tiles: Tiles, *, fused: bool) -> DkvKernel:
        """With `fused`, the kernel also accumulates dQ."""

    @abc.abstractmethod
    def dq_kernel(self, shapes: KernelShapes, tiles: Tiles) -> DqKernel: ...
