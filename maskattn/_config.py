"""`Pallas`, the public configuration of the kernels."""

import dataclasses
import re
from typing import Literal

from maskattn._base import checks


@dataclasses.dataclass(frozen=True)
class Pallas:
    """Selects and configures the Pallas kernels, when passed as `implementation`.

    Attributes:
      arch: The GPU to build for: `"sm80"`, `"sm89"`, `"sm90"`, `"sm100"`, `"sm120"` and so on. By
        default that of the default device, or `"sm90"` when interpreting without a GPU.
      interpret: Runs the real kernels on the CPU, with race detection. It is slow.
      reproducible: Makes the backward pass bit-identical from run to run, and a decoding
        sequence's results independent of the rest of its batch. XLA's flags
        `--xla_gpu_deterministic_ops` and `--xla_gpu_exclude_nondeterministic_ops` do so too.
      family: The kernels' matmul instruction. By default `"wgmma"` on sm90, `"tcgen05"` on sm100
        and sm103, and elsewhere `"mma"`, which runs on every supported GPU.
      forward_tiles: `(queries, keys, pipeline stages)`, overriding the forward pass's default.
      backward_tiles: The same for the backward pass.
      persistent: For `"wgmma"` and `"tcgen05"`. True is the persistent grid: at most one thread
        block per SM, which loops over work items. False is the no-loop grid: one thread block per
        work item. None picks one per call. The forward pass gives the same bits on both.
    """

    arch: str | None = None
    interpret: bool = False
    _: dataclasses.KW_ONLY
    reproducible: bool = False
    family: Literal["tcgen05", "wgmma", "mma"] | None = None
    forward_tiles: tuple[int, int, int] | None = None
    backward_tiles: tuple[int, int, int] | None = None
    persistent: bool | None = None

    def __post_init__(self) -> None:
        arch = self.arch
        if arch is not None and not (isinstance(arch, str) and re.fullmatch(r"sm\d{2,3}", arch)):
            raise ValueError(f"Pallas' arch must be None or a name such as 'sm90', got {arch!r}")
        if self.family not in (None, "tcgen05", "wgmma", "mma"):
            raise ValueError(
                f"Pallas' family must be None, 'tcgen05', 'wgmma' or 'mma', got {self.family!r}"
            )
        for name in "interpret", "reproducible", "persistent":
            if (flag := getattr(self, name)) is not None or name != "persistent":
                object.__setattr__(self, name, checks.static_bool(f"Pallas' {name}", flag))
        for name in "forward_tiles", "backward_tiles":
            if (tiles := getattr(self, name)) is None:
                continue
            if not isinstance(tiles, tuple | list) or len(tiles) != 3:
                raise ValueError(f"Pallas' {name} must be (queries, keys, stages), got {tiles!r}")
            tiles = tuple(checks.static_int(f"Pallas' {name}", size, low=1) for size in tiles)
            object.__setattr__(self, name, tiles)


@dataclasses.dataclass(frozen=True)
class PallasOnFewSms(Pallas):
    """For checks: assumes few SMs, so that persistent thread blocks loop even in a small call."""

    sm_count: int = 1
