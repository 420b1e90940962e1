"""The tile sizes of each kernel. `python -m benchmarks sweep` measures others on a GPU.

The reasons come from the compiler's report: no entry has been timed on hardware.
"""

from __future__ import annotations

from typing import Literal

from maskattn.pallas.gpu import Family
from maskattn.pallas.walk import Tiles

type Pass = Literal["forward", "decode", "backward", "backward_dq"]

# For head sizes up to the key: (queries, keys, stages), best first. The first that fits is taken.
TABLE: dict[tuple[Family, Pass], dict[int, list[tuple[int, int, int]]]] = {
    ("wgmma", "forward"): {
        64: [(128, 128, 4)],  # Steps are short, so the loader needs a longer lead.
        128: [(128, 128, 2)],  # Scores, weights and output take 160 registers.
        256: [(128, 64, 2)],  # The output alone takes 128 registers.
    },
    ("wgmma", "backward"): {
        64: [(128, 128, 2)],  # dK and dV leave room for 128 queries of scores.
        128: [(64, 128, 2)],  # dK, dV, scores and their cotangent take 192 registers.
        256: [(64, 64, 2)],  # The warpgroups share the keys and halve the features.
    },
    ("wgmma", "backward_dq"): {
        128: [(128, 64, 3)],  # Two tiles of scores beside dQ.
        256: [(128, 32, 2)],  # Q and dO take 128 KiB.
    },
    ("mma", "forward"): {
        64: [(128, 64, 2)],  # Each fragment of K and V that is loaded serves two products.
        128: [(128, 64, 1)],  # One stage leaves shared memory for two blocks on an A100.
        256: [(64, 64, 1), (64, 32, 1)],  # The output alone takes 128 registers.
    },
    ("mma", "backward"): {
        64: [(64, 64, 2)],  # Two blocks fit every card.
        128: [(32, 64, 2)],  # dK and dV take 128 registers.
        256: [(32, 64, 2), (32, 64, 1)],  # K and V take 64 KiB. Two blocks halve the features.
    },
    ("mma", "backward_dq"): {
        64: [(64, 64, 2)],
        128: [(64, 64, 1)],
        256: [(64, 32, 2), (64, 32, 1)],
    },
    # Decoding is bound by memory: these keep at least 64 KiB a multiprocessor on their way.
    ("wgmma", "decode"): {64: [(64, 64, 4)], 128: [(64, 64, 3)], 256: [(64, 64, 3), (64, 64, 2)]},
    ("mma", "decode"): {
        64: [(64, 64, 2)],
        128: [(64, 64, 2)],
        256: [(64, 64, 2), (64, 32, 2), (64, 32, 1)],
    },
}


def candidates(family: Family, name: Pass, head_size: int) -> list[Tiles]:
    entries = TABLE[family, name]
    return [Tiles(*tiles) for tiles in entries[min(n for n in entries if n >= head_size)]]
