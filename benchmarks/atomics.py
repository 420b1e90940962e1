"""How many 32-byte sectors a warp's atomic add touches. L2 works on one sector at a time.

SASS does not show the lanes' addresses, so this takes them from Mosaic as it lowers each atomic.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from jax.experimental.mosaic import gpu as mgpu

from benchmarks import offline

_FLOATS_A_SECTOR = 8


def sectors(layout: mgpu.TiledLayout, strides: Sequence[int]) -> int:
    """For one float32 register of each lane, in an aligned array with these strides."""
    steps, sizes = layout.tiling.tile_strides(tuple(strides)), layout.tiled_tiling_shape
    offsets = ([n * steps[dim] for n in range(sizes[dim])] for dim in layout.partitioned_lane_dims)
    return len({sum(lane) // _FLOATS_A_SECTOR for lane in itertools.product(*offsets)})


def sectors_an_atomic(target: str, fn: Callable[..., Any], /, *args: Any) -> list[int]:
    """For each `plgpu.atomic_add` to global memory in `fn(*args)`. Call it by `offline.run`."""
    found, store = [], mgpu.FragmentedArray.store_untiled

    def record(array: Any, ref: Any, **options: Any) -> None:
        if options.get("atomic") == "add":
            found.append(sectors(array.layout, ref.type.get_strides_and_offset()[0]))
        store(array, ref, **options)

    with mock.patch.object(mgpu.FragmentedArray, "store_untiled", record):
        offline.lower_for(target, lambda *xs: fn(*xs), *args)
    return found
