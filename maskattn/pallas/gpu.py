"""The properties of the GPU that the kernels are built for."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

from maskattn._base import compat

type FamilyName = Literal["tcgen05", "wgmma", "mma"]


class _ArchSpec(NamedTuple):
    smem_kib: int  # The most that one thread block may have.
    sm_count: int  # Of the largest such GPU, for when no device is present.
    family: FamilyName = "mma"  # The fastest. Every GPU can run `mma`.


_ARCH_SPECS = {
    "sm80": _ArchSpec(163, 108),
    "sm86": _ArchSpec(99, 84),
    "sm87": _ArchSpec(163, 16),
    "sm89": _ArchSpec(99, 142),
    "sm90": _ArchSpec(227, 132, "wgmma"),
    "sm100": _ArchSpec(227, 148, "tcgen05"),
    "sm103": _ArchSpec(227, 160, "tcgen05"),
    "sm110": _ArchSpec(227, 20),
    "sm120": _ArchSpec(99, 188),
    "sm121": _ArchSpec(99, 48),
}
ARCHS = tuple(_ARCH_SPECS)


class UnsupportedError(ValueError):
    """The kernels cannot serve a call. The message says why, and what to change."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    arch: str
    family: FamilyName
    interpret: bool
    sm_count: int  # It decides only how work is divided among thread blocks.

    @staticmethod
    def named(arch: str, family: FamilyName | None = None, interpret: bool = False) -> Gpu:
        if arch not in _ARCH_SPECS:
            raise UnsupportedError(f"there is no kernel for {arch}, only for {', '.join(ARCHS)}")
        spec = _ARCH_SPECS[arch]
        if family not in (None, "mma", spec.family):
            archs = " or ".join(name for name, x in _ARCH_SPECS.items() if x.family == family)
            raise UnsupportedError(f"family={family!r} needs {archs}, got {arch}; leave family out")
        sm_count = compat.device_sm_count() or spec.sm_count
        return Gpu(arch, family or spec.family, interpret, sm_count)

    def require_runs_on(self, arch: str) -> None:
        """The compiler targets the installed GPU's `arch`, even if `self.arch` is another."""
        real = Gpu.named(arch, self.family)
        lacks = real.smem_bytes < self.smem_bytes or real.converts_float8 < self.converts_float8
        if lacks or real.has_tma != self.has_tma:
            raise UnsupportedError(
                f"{self.arch}'s kernels do not run on this GPU, which is {arch}; leave arch out"
            )

    def require_suitable_jax(self) -> None:
        """Keeps the kernels from being the default on a JAX that compiles them wastefully."""
        if self.arch in ("sm120", "sm121") and compat.SM120_TMA_CALLS_DRIVER and not self.interpret:
            raise UnsupportedError(
                f"on {self.arch}, JAX 0.11 compiles each TMA load to a call into the driver, which "
                "is reported to reserve gigabytes of GPU memory; upgrade to JAX 0.12 with "
                '`pip install -U "jax[cuda13]>=0.12,<0.12.2"`'
            )

    @property
    def fallback(self) -> Gpu | None:
        """The same GPU with the `mma` family, if that takes the calls that this family refuses."""
        return dataclasses.replace(self, family="mma") if self.family == "tcgen05" else None

    @property
    def has_tma(self) -> bool:
        """Whether copies are TMA, which clips at an array's edge, or cp.async, which does not."""
        return int(self.arch[2:]) >= 90

    @property
    def converts_float8(self) -> bool:
        return int(self.arch[2:]) >= 89

    @property
    def smem_bytes(self) -> int:
        return _ARCH_SPECS[self.arch].smem_kib * 1024
