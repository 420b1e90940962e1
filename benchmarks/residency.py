"""Resident warps: how many of a kernel's warps one SM holds at once (occupancy).

With 4, each of its schedulers has one warp, and idles whenever that waits for a load or a barrier.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax

import maskattn
from benchmarks import cases, offline, sass
from maskattn._api import call
from maskattn._api.options import Options, StoredKV
from maskattn._base.arrays import round_up
from maskattn._problem.backend import WantedGradients
from maskattn._problem.problem import Problem
from maskattn.pallas.backend import FAMILIES, PallasBackend
from maskattn.pallas.gpu import ARCHS, FamilyName, Gpu, UnsupportedError
from maskattn.pallas.kernels.base import Kernel, KernelName, Tiles
from maskattn.pallas.kernels.family import Family
from maskattn.pallas.parts import launch

WARP, WARPGROUP = 32, 128  # Threads.
_REGISTERS, _MOST_REGISTERS = 65_536, 255  # Per SM, and per thread.
_REGISTER_UNIT = 8  # A thread's are allocated in such steps.
_LENGTH = 3072  # Every tile divides it.


def resident_warps(arch: str, threads: int, registers: int, shared_bytes: int) -> int:
    """`shared_bytes` is a thread block's static and dynamic SMEM, less the driver's share."""
    by_registers = _REGISTERS // (threads * round_up(registers, _REGISTER_UNIT))
    blocks = min(by_registers, launch.blocks_in_smem(Gpu.named(arch), shared_bytes))
    return blocks * threads // WARP


def compiled_warps(target: str, kernel: sass.Kernel) -> int:
    shared = kernel.shared_memory_bytes + kernel.static_shared_bytes
    return resident_warps(offline.TARGETS[target].arch, kernel.threads, kernel.registers, shared)


class Entry(NamedTuple):
    """One choice of tiles in a family's table, on one GPU, for a causal call that reaches it.

    A call that is not plain has a soft cap. Float32 has half of the head sizes.
    """

    arch: str
    family: FamilyName
    name: KernelName
    head_size: int  # The table's key.
    value_head_size: int
    tiles: Tiles
    is_plain: bool
    dtype: str

    def __str__(self) -> str:
        how = f"{self.dtype}{'' if self.is_plain else ' with a soft cap'}"
        sizes = f"{self.head_size} / {self.value_head_size}"
        return f"{self.arch} {self.family} {self.name}, {sizes}, {tuple(self.tiles)}, {how}"

    def kernel(self) -> Kernel[Any, Any, Any] | None:
        """None if the GPU's SMEM cannot hold these tiles, or the family leaves out float32."""
        problem = _problem(self._arrays(), self._softcap)
        kernels = PallasBackend(Gpu.named(self.arch, self.family), self.name == "backward_dq")
        try:
            with self._as_only_choice():
                if self.name in ("forward", "decode"):
                    return kernels.forward_kernel(problem)
                return kernels.backward_kernels(problem, WantedGradients())[
                    self.name == "backward_dq"
                ]
        except UnsupportedError as why:
            if "bytes of shared memory" in str(why) or "got float32" in str(why):
                return None
            raise

    def fewest_warps(self) -> int | None:
        """Without compiling: with its real scratch, and all the registers that ptxas may take."""
        if (kernel := self.kernel()) is None:
            return None
        threads = WARPGROUP * kernel.warpgroups
        registers = min(_MOST_REGISTERS, _REGISTERS // threads // _REGISTER_UNIT * _REGISTER_UNIT)
        return resident_warps(self.arch, threads, registers, launch.shared_bytes(kernel.scratch()))

    def compile(self, target: str) -> sass.Kernel:
        """Runs in the target's worker: see `offline.run`."""
        config = maskattn.Pallas(
            self.arch, family=self.family, reproducible=self.name == "backward_dq"
        )
        options = dict(is_causal=True, query_offset=0, softcap=self._softcap)
        attend = functools.partial(maskattn.dot_product_attention, implementation=config, **options)
        gradient = jax.grad(lambda *arrays: attend(*arrays).sum(), (0, 1, 2))
        fn = gradient if self.name.startswith("backward") else attend
        with self._as_only_choice(), cases.traced_afresh():
            report = offline.compile_for(target, fn, *self._arrays())
        return report.kernel(f"maskattn_{self.name}_{self.family}")

    @property
    def _softcap(self) -> float | None:
        return None if self.is_plain else 30.0

    def _arrays(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """Q, K and V. A decoding step has 16 tokens of 4 query heads, which fill its tile."""
        sizes = self.head_size, self.value_head_size
        key, value = (size // (2 if self.dtype == "float32" else 1) for size in sizes)
        queries = 16 if self.name == "decode" else _LENGTH
        shapes = (queries, 4, key), (_LENGTH, 1, key), (_LENGTH, 1, value)
        return tuple(jax.ShapeDtypeStruct((1, *shape), self.dtype) for shape in shapes)

    @contextlib.contextmanager
    def _as_only_choice(self) -> Iterator[None]:
        listed = Family.tile_options

        def options(family: Family, name: KernelName, *args: Any) -> list[Tiles]:
            return [self.tiles] if name == self.name else listed(family, name, *args)

        with (
            mock.patch.object(Family, "tile_options", options),
            mock.patch.object(Gpu, "fallback", None),  # It would bring another family.
        ):
            yield


def entries() -> Iterator[Entry]:
    """All of each table that any GPU has: its own family's, and `mma`'s."""
    calls = (True, "bfloat16"), (False, "bfloat16"), (False, "float32")
    for arch, (is_plain, dtype) in itertools.product(ARCHS, calls):
        for gpu in dict.fromkeys([Gpu.named(arch), Gpu.named(arch, "mma")]):
            for name, sizes in FAMILIES[gpu.family](gpu).tile_table(is_plain).items():
                for size, choices in sizes.items():
                    # Some entries are for MLA, whose values are narrower than its keys.
                    for value, tiles in itertools.product(sorted({min(size, 128), size}), choices):
                        how = is_plain, dtype
                        yield Entry(arch, gpu.family, name, size, value, Tiles(*tiles), *how)


@functools.cache
def _problem(arrays: tuple[jax.ShapeDtypeStruct, ...], softcap: float | None) -> Problem:
    options = Options(is_causal=True, query_offset=0, softcap=softcap)
    return jax.eval_shape(lambda q, *kv: call.check(q, StoredKV(*kv), options).compile(), *arrays)
