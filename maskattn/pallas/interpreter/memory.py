"""GMEM, SMEM and TMEM buffers that detect data races with vector clocks.

Two accesses race if they overlap, one writes, and the end of neither happens before the start of
the other. That is a property of the program, whichever access the interpreter ran first.
"""

import dataclasses
import enum
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax._src import source_info_util

type Box = tuple[tuple[int, int], ...]  # A `[start, stop)` for each dimension of a buffer.
type Epoch = tuple[int, int]  # A warpgroup's index, and a time on its clock.

_GARBAGE = b"\xa5" * 8
_FRAMES_SHOWN = 4


class KernelFault(RuntimeError):
    """The kernel did something whose result on a GPU is undefined."""


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """An equation's place in the kernel's source. Lines are looked up only for a message."""

    scratch_names: Mapping[Any, str]  # By jaxpr variable.
    eqns: tuple[Any, ...] = ()  # The equation, then those that enclose it.

    def __str__(self) -> str:
        lines = dict.fromkeys(
            f"{frame.file_name}:{frame.start_line}"
            for eqn in self.eqns
            for frame in source_info_util.user_frames(eqn.source_info.traceback)
            if os.path.dirname(frame.file_name) != os.path.dirname(__file__)
        )
        return "\n      from ".join(list(lines)[:_FRAMES_SHOWN]) or "an unknown line"


class Mode(enum.IntFlag):
    READ = 1
    WRITE = 2
    ATOMIC = 4


_CONFLICTS = {
    Mode.READ: int(Mode.WRITE | Mode.ATOMIC),
    Mode.WRITE: int(Mode.READ | Mode.WRITE | Mode.ATOMIC),
    Mode.ATOMIC: int(Mode.READ | Mode.WRITE),
}


@dataclasses.dataclass(frozen=True, eq=False)
class AccessKind:
    """How one instruction uses one of its operands."""

    name: str
    mode: Mode
    wait: str | None = None  # The call that awaits it, if it is asynchronous.
    async_proxy: bool = False  # It needs a `commit_smem` fence after a plain access to SMEM.
    in_order: bool = True  # One warpgroup's accesses to one box complete in issue order.
    pipelined: bool = False  # Successive accesses of this kind to one box need no wait.


class VectorClock:
    """For each warpgroup, the latest of its times that happens before this point."""

    def __init__(self, warpgroups: int) -> None:
        self.seen = [0] * warpgroups  # By any chain of synchronisation.
        self.fenced = [0] * warpgroups  # By a chain that passes through a `commit_smem`.
        self.tmem = [0] * warpgroups  # By a chain of barriers with `orders_tensor_core`.

    def join(self, other: "VectorClock", orders_tensor_core: bool) -> None:
        if orders_tensor_core:
            self.tmem = list(map(max, self.tmem, other.tmem))
        self.seen = list(map(max, self.seen, other.seen))
        self.fenced = list(map(max, self.fenced, other.fenced))


def any_before(epochs: Iterable[Epoch], times: list[int]) -> bool:
    """Whether any of `epochs` happens before `times`, which is a field of a `VectorClock`."""
    return any(time <= times[warpgroup] for warpgroup, time in epochs)


@dataclasses.dataclass(slots=True, eq=False)
class Access:
    kind: AccessKind
    warpgroup: int
    site: Site
    ended: Iterable[Epoch]  # When it was seen to complete, by each wait. Empty while in flight.

    def __str__(self) -> str:
        return f"{self.kind.name} by warpgroup {self.warpgroup} at {self.site}"


def uninitialised(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """NaN, or for integers a large garbage value."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return np.full(
        shape, np.array(np.nan, dtype) if is_float else np.frombuffer(_GARBAGE, dtype)[0]
    )


@functools.lru_cache(maxsize=1 << 12)
def slices(box: Box) -> tuple[Any, ...]:
    """The NumPy index of `box`. It gives a view even of a 0-d array."""
    return (*[slice(start, stop) for start, stop in box], ...)


def show(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


@functools.lru_cache(maxsize=1 << 14)
def _overlap(a: Box, b: Box) -> bool:
    return all(max(x[0], y[0]) < min(x[1], y[1]) for x, y in zip(a, b, strict=True))


class Buffer:
    """The memory behind a ref. This base class is private to a warpgroup, so checks no races."""

    def __init__(self, name: str, data: np.ndarray) -> None:
        self.name, self.data = name, data

    def check_access(self, box: Box, access: Access, clock: VectorClock) -> None:
        """Logs that `access` starts at `clock`, and faults if it races with an earlier one."""

    def free(self) -> None:
        """Faults if an asynchronous access is still in flight."""


class _RaceCheckedBuffer(Buffer):
    def __init__(self, name: str, data: np.ndarray) -> None:
        super().__init__(name, data)
        # Of the accesses to a box that complete in order, only the last is kept.
        self._latest: dict[Box, dict[object, Access]] = {}
        self._overlapping: dict[Box, list[Box]] = {}

    def check_access(self, box: Box, access: Access, clock: VectorClock) -> None:
        if box not in self._latest:
            self._latest[box], self._overlapping[box] = {}, []
            for other in self._latest:  # A box that TMA has clipped to nothing overlaps none.
                if _overlap(box, other):
                    self._overlapping[other].append(box)
                    self._overlapping[box] += [other] * (other != box)
        kind, conflicts = access.kind, _CONFLICTS[access.kind.mode]
        key = (access.warpgroup, kind) if kind.in_order else access
        for other in self._overlapping[box]:
            for earlier_key, earlier in self._latest[other].items():
                is_pipelined = kind.pipelined and (earlier_key, other) == (key, box)
                if is_pipelined or not conflicts & int(earlier.kind.mode):
                    continue
                if not any_before(earlier.ended, clock.seen):
                    wait, name = earlier.kind.wait, earlier.kind.name
                    what = f"the end of the {name} first" if wait else "these accesses"
                    raise self._race(box, access, earlier, f"no {wait or 'barrier'} orders {what}")
                if why := self._missing_fence(earlier, kind, clock):
                    raise self._race(box, access, earlier, why)
        self._latest[box][key] = access

    def free(self) -> None:
        for box, access in self._accesses():
            if not any(access.ended):
                raise KernelFault(
                    f"a {access.kind.name} is still in flight when {self.name}{show(box)} is "
                    f"freed: it needs a {access.kind.wait}.\n  {access}"
                )

    def _accesses(self) -> Iterator[tuple[Box, Access]]:
        return ((box, x) for box, latest in self._latest.items() for x in latest.values())

    def _missing_fence(self, earlier: Access, kind: AccessKind, clock: VectorClock) -> str | None:
        """Names the fence that is lacking between two accesses that are otherwise ordered."""
        return None

    def _race(self, box: Box, access: Access, earlier: object, why: str) -> KernelFault:
        return KernelFault(f"race on {self.name}{show(box)}: {why}.\n  {access}\n  {earlier}")


class SharedMemory(_RaceCheckedBuffer):
    def __init__(self, name: str, data: np.ndarray, transforms: Sequence[Sequence[object]]) -> None:
        super().__init__(name, data)
        self.transforms = transforms  # The tiling and swizzle of each member of a `RefUnion`.

    def _missing_fence(self, earlier: Access, kind: AccessKind, clock: VectorClock) -> str | None:
        crosses_proxies = kind.async_proxy and not earlier.kind.async_proxy
        is_missing = crosses_proxies and not any_before(earlier.ended, clock.fenced)
        return "no commit_smem lies between them" if is_missing else None


class TensorMemory(_RaceCheckedBuffer):
    def _missing_fence(self, earlier: Access, kind: AccessKind, clock: VectorClock) -> str | None:
        is_ordered = any_before(earlier.ended, clock.tmem)
        return None if is_ordered else "a barrier between them lacks orders_tensor_core"


class GlobalMemory(_RaceCheckedBuffer):
    """An operand or output. Thread blocks are unordered, so any conflict between two is a race."""

    def __init__(self, name: str, data: np.ndarray, *, writable: bool) -> None:
        super().__init__(name, data)
        self.bytes_read, self._writable = 0, writable
        # What the finished thread blocks did: the modes for each element, and each access.
        self._finished_modes = np.zeros(data.shape if writable else (), np.uint8)
        self._finished: list[tuple[dict[str, int], Box, Access]] = []

    def check_access(self, box: Box, access: Access, clock: VectorClock) -> None:
        mode = access.kind.mode
        if mode is Mode.READ:
            self.bytes_read += self.data[slices(box)].nbytes
            if not self._writable:
                return
        elif not self._writable:
            raise KernelFault(f"write to the input {self.name}: use jax.new_ref.\n  {access}")
        if (self._finished_modes[slices(box)] & _CONFLICTS[mode]).any():
            earlier = next(
                f"in block {block}, {earlier}"
                for block, other, earlier in self._finished
                if _CONFLICTS[mode] & earlier.kind.mode and _overlap(box, other)
            )
            raise self._race(box, access, earlier, "two blocks access it, and one writes")
        super().check_access(box, access, clock)

    def end_block(self, block: dict[str, int]) -> None:
        for box, access in self._accesses():
            self._finished_modes[slices(box)] |= int(access.kind.mode)
            self._finished.append((block, box, access))
        self._latest, self._overlapping = {}, {}
