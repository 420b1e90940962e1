"""Identifies the GPU that a check is for, and pins a child process to it."""

import functools
import os
import pathlib
import re
from typing import NamedTuple, Self

from jax.extend.backend import backends

from maskattn._base import compat


class GpuIdentity(NamedTuple):
    name: str
    arch: str
    driver: str
    ordinal: int | None  # Among this process's visible CUDA devices. None for the interpreter.

    @classmethod
    def current(cls) -> Self | None:
        """The default device, if it is a real NVIDIA GPU and not a compile-only one."""
        arch, device = compat.device_arch(), compat.get_default_device()
        if arch is None or device.client not in backends().values():
            return None
        driver = f"{_loaded_driver()}, {device.client.platform_version}"
        return cls(device.device_kind, arch, driver, device.local_hardware_id)

    @classmethod
    def interpreted(cls, arch: str) -> Self:
        return cls(f"{arch} interpreter", arch, "", None)

    @property
    def is_interpreted(self) -> bool:
        return self.ordinal is None

    def environment(self) -> dict[str, str]:
        """For a process that runs a check on this GPU, and the reference on the CPU.

        JAX's flags are left out: `JAX_DEBUG_NANS` would fail a check, whose padding holds NaN.
        """
        flags = "JAX_", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_"
        env = {name: value for name, value in os.environ.items() if not name.startswith(flags)}
        # The parent may hold most of the GPU's memory, and the child must not start checks itself.
        env |= dict(XLA_PYTHON_CLIENT_PREALLOCATE="false", MASKATTN_IMPLEMENTATION="xla")
        if self.ordinal is None:
            return env | dict(JAX_PLATFORMS="cpu")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        device = visible.split(",")[self.ordinal].strip() if visible else str(self.ordinal)
        return env | dict(JAX_PLATFORMS="cuda,cpu", CUDA_VISIBLE_DEVICES=device)


@functools.cache
def _loaded_driver(maps: str = "/proc/self/maps") -> str:
    """The driver library that this process has loaded, such as `libcuda.so.580.65.06`.

    `nvidia-smi` can take a second. Under WSL and on Jetson the name has no version, so the file's
    size stands in for one.
    """
    mapped = set(re.findall(r"/.*/libcuda\.so\S*", pathlib.Path(maps).read_text()))
    paths = map(pathlib.Path, mapped)
    return " ".join(sorted(f"{x.name} ({x.stat().st_size} B)" for x in paths if x.exists()))
