"""The tile sizes of each kernel. `python -m benchmarks sweep` measures others on a GPU.

The reasons come from the compiler's report: no entry has been timed on hardware.
"""

from __future__ import annotations

from typing import Literal

from maskattn.pallas.gpu import Gpu
from maskattn.pallas.walk import Tiles

type Pass = Literal["forward", "decode", "backward", "backward_dq"]

# "sm80" is the `mma` family where a multiprocessor has 164 KiB of shared memory. It takes the
# entries of "mma" where it has none.
type Group = Literal["wgmma", "mma", "sm80"]

# For head sizes up to the key: (queries, keys, stages), best first. The first that fits is taken.
# Float32 takes the entries of twice its head size, whose tiles have as many bytes.
TABLE: dict[tuple[Group, Pass], dict[int, list[tuple[int, int, int]]]] = {
    ("wgmma", "forward"): {
        64: [(128, 128, 4)],  # Steps are short, so the loader needs a longer lead.
        128: [(128, 128, 2)],  # Scores, weights and output take 160 registers.
        256: [(128, 64, 2)],  # The output alone takes 128 registers.
    },
    ("wgmma", "backward"): {
        64: [(128, 128, 2)],  # dK and dV leave registers for 128 queries.
        128: [(64, 128, 2)],  # dK, dV, the scores and their cotangent take 192 registers.
        256: [(64, 64, 2), (64, 64, 1)],  # The warpgroups share the keys, and halve the features.
    },
    ("wgmma", "backward_dq"): {
        128: [(128, 64, 3)],  # 128 keys would take 192 registers, and leave none for masks.
        256: [(128, 32, 2)],  # Q and dO take 128 KiB.
    },
    # Decoding waits for memory, so these keep some 100 KiB a multiprocessor on their way.
    ("wgmma", "decode"): {
        64: [(64, 64, 4)],
        128: [(64, 64, 3)],
        256: [(64, 64, 3), (64, 64, 2), (64, 32, 4)],
    },
    ("mma", "decode"): {
        128: [(64, 64, 2), (64, 32, 2)],
        256: [(64, 64, 2), (64, 32, 2), (64, 32, 1)],
    },
    # A block is one warpgroup. Up to head size 128, two blocks fit a multiprocessor's 100 KiB.
    ("mma", "forward"): {
        64: [(128, 64, 2)],  # Each fragment of K and V that is loaded serves two products.
        128: [(64, 64, 1)],  # 128 queries would take 64 KiB, and spill from sm100 on.
        256: [(64, 64, 1)],  # 96 KiB. The output alone takes 128 registers.
    },
    ("mma", "backward"): {
        64: [(32, 64, 2)],  # With 64 queries, two blocks would miss by a few bytes.
        128: [(32, 64, 1)],  # 48.5 KiB. dK and dV take 128 registers.
        256: [(32, 64, 2), (32, 64, 1)],  # K and V take 64 KiB. Two blocks halve the features.
    },
    ("mma", "backward_dq"): {
        64: [(64, 64, 2)],  # 48 KiB.
        128: [(64, 32, 1)],  # 48 KiB.
        256: [(64, 32, 2), (64, 32, 1)],  # Q and dO take 64 KiB.
    },
    ("sm80", "forward"): {128: [(128, 64, 1)]},  # Two blocks of 64 KiB fit, here and below.
    ("sm80", "backward"): {64: [(64, 64, 2)], 128: [(32, 64, 2)]},
    ("sm80", "backward_dq"): {128: [(64, 64, 1)]},
}


def group_of(gpu: Gpu) -> Group:
    return "sm80" if gpu.arch in ("sm80", "sm87") else gpu.family


def candidates(group: Group, name: Pass, head_size: int) -> list[Tiles]:
    inherited = TABLE["mma", name] if group == "sm80" else {}
    entries = inherited | TABLE.get((group, name), {})
    return [Tiles(*tiles) for tiles in entries[min(n for n in entries if n >= head_size)]]
