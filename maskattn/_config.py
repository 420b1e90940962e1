"""`Pallas`, the public configuration of the kernels."""

import dataclasses
import re
from typing import Literal

from maskattn._base import checks


@dataclasses.dataclass(frozen=True)
class Pallas:
    """Runs the Pallas kernels. Pass it as `implementation`.

    Attributes:
      arch: The GPU to build for: `"sm80"`, `"sm89"`, `"sm90"`, `"sm100"`, `"sm120"` and so on. By
        default that of the default device, or `"sm90"` when interpreting without a GPU.
      interpret: Runs the real kernels on the CPU, with race detection. It is slow.
      reproducible: Makes the backward pass bit-identical from run to run, and a decoding
        sequence's results independent of the rest of its batch. XLA's flags
        `--xla_gpu_deterministic_ops` and `--xla_gpu_exclude_nondeterministic_ops` do so too.
      family: `"mma"` runs the kernels that serve every card, in place of sm90's `"wgmma"` or of
        sm100's and sm103's `"tcgen05"`.
      forward_tiles: `(queries, keys, stages)`, in place of the forward pass's table entry.
      backward_tiles: The same for the backward pass.
      persistent: With `"wgmma"` and `"tcgen05"`, True launches at most one block a
        multiprocessor, which takes several work items, and False one block an item. None chooses.
        The forward pass gives the same bits either way.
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
        for name in ("interpret", "reproducible") + ("persistent",) * (self.persistent is not None):
            object.__setattr__(
                self, name, checks.static_bool(f"Pallas' {name}", getattr(self, name))
            )
        for name in "forward_tiles", "backward_tiles":
            tiles = getattr(self, name)
            if tiles is None:
                continue
            if not isinstance(tiles, tuple | list) or len(tiles) != 3:
                raise ValueError(f"Pallas' {name} must be (queries, keys, stages), got {tiles!r}")
            tiles = tuple(checks.static_int(f"Pallas' {name}", size, low=1) for size in tiles)
            object.__setattr__(self, name, tiles)


@dataclasses.dataclass(frozen=True)
class PallasOnFewSms(Pallas):
    """Plans for so few multiprocessors that a small check has persistent blocks loop over items."""

    multiprocessors: int = 1
