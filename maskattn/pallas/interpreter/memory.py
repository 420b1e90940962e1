"""The interpreter's memory: buffers that remember their accesses and refuse unordered ones.

Two accesses race when they overlap, one writes, and no chain of waits orders the end of one before
the start of the other. That is a property of the program, whichever access happened to run first.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

type Box = tuple[tuple[int, int], ...]  # A `[start, stop)` for each dimension of a buffer.
type Epoch = tuple[int, int]  # A warpgroup, and a time on its clock.

_GARBAGE_BYTE = 0xA5


class KernelFault(RuntimeError):
    """The kernel did something whose result on a GPU is undefined."""


class Mode(enum.IntFlag):
    """What an access does to memory. Reads commute with reads, and atomics with atomics."""

    READ = 1
    WRITE = 2
    ATOMIC = 4


_CONFLICTS = {
    Mode.READ: int(Mode.WRITE | Mode.ATOMIC),
    Mode.WRITE: int(Mode.READ | Mode.WRITE | Mode.ATOMIC),
    Mode.ATOMIC: int(Mode.READ | Mode.WRITE),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """A kind of access."""

    name: str  # What a message calls it.
    mode: Mode
    wait: str | None = None  # The call that awaits it, unless it ends at once.
    # TMA and the tensor cores see plain accesses to shared memory only through a `commit_smem`.
    async_proxy: bool = False
    in_order: bool = True  # Whether one warpgroup's accesses to one place end in order.
    pipelined: bool = False  # Whether they may follow each other there without a wait.


class Clock:
    """A vector clock: how far each warpgroup is known to have come."""

    def __init__(self, size: int) -> None:
        self.seen = [0] * size  # For each warpgroup, its latest time that happens before now.
        self.fenced = [0] * size  # The same, over chains that pass through a `commit_smem`.
        self.tensor = [0] * size  # The same, over barriers that all have `orders_tensor_core`.

    def join(self, other: "Clock", orders_tensor_core: bool = False) -> None:
        if orders_tensor_core:
            self.tensor = list(map(max, self.tensor, other.tensor))
        self.seen = list(map(max, self.seen, other.seen))
        self.fenced = list(map(max, self.fenced, other.fenced))

    def follows(self, epochs: Iterable[Epoch]) -> bool:
        """Whether any of `epochs` happens before now."""
        return any(self.seen[thread] >= time for thread, time in epochs)

    def follows_with_fence(self, epochs: Iterable[Epoch]) -> bool:
        return any(self.fenced[thread] >= time for thread, time in epochs)

    def follows_for_tensor_memory(self, epochs: Iterable[Epoch]) -> bool:
        return any(self.tensor[thread] >= time for thread, time in epochs)


@dataclasses.dataclass(slots=True, eq=False)
class Access:
    """One execution of an operation."""

    operation: Operation
    thread: int
    site: object
    ended: Iterable[Epoch]  # When a warpgroup knew it to be over: each wait that covers it.

    def __str__(self) -> str:
        return f"{self.operation.name} by warpgroup {self.thread} at {self.site}"


def unwritten(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Returns memory as a kernel finds it: NaN, or for integers a large garbage value."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.full(shape, np.array(np.nan, dtype))
    return np.full(shape, np.frombuffer(bytes([_GARBAGE_BYTE] * 8), dtype)[0])


@functools.lru_cache(maxsize=1 << 12)
def slices(box: Box) -> tuple[Any, ...]:
    """Returns the NumPy index of `box`. It gives a view even of a 0-d array."""
    return (*[slice(start, stop) for start, stop in box], ...)


def show(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{stop}" for start, stop in box) + "]"


@functools.lru_cache(maxsize=1 << 14)
def _overlap(a: Box, b: Box) -> bool:
    return all(max(x[0], y[0]) < min(x[1], y[1]) for x, y in zip(a, b, strict=True))


class Memory:
    """Memory private to a warpgroup, where nothing can race."""

    def __init__(self, name: str, data: np.ndarray) -> None:
        self.name = name
        self.data = data

    def record(self, box: Box, access: Access, clock: Clock) -> None:
        """Notes that `access` starts at `clock`, and faults if it races with an earlier one."""

    def free(self) -> None:
        """Faults if anything still uses this memory."""


class _RacingMemory(Memory):
    """Memory that the warpgroups and copy engines of a block share."""

    def __init__(self, name: str, data: np.ndarray) -> None:
        super().__init__(name, data)
        # Of the accesses to a box that end in order, the last stands for all.
        self._latest: dict[Box, dict[object, Access]] = {}
        self._overlapping: dict[Box, list[Box]] = {}

    def record(self, box: Box, access: Access, clock: Clock) -> None:
        if box not in self._latest:
            self._add_box(box)
        operation = access.operation
        conflicts = _CONFLICTS[operation.mode]
        for other in self._overlapping[box]:
            for earlier in self._latest[other].values():
                if not conflicts & int(earlier.operation.mode):
                    continue
                is_repeat = (earlier.operation, earlier.thread, other) == (
                    operation,
                    access.thread,
                    box,
                )
                if is_repeat and operation.pipelined:
                    continue
                if not clock.follows(earlier.ended):
                    wait, name = earlier.operation.wait, earlier.operation.name
                    what = f"the end of the {name} first" if wait else "these accesses"
                    raise self._race(box, access, earlier, f"no {wait or 'barrier'} orders {what}")
                if why := self._missing_fence(earlier, operation, clock):
                    raise self._race(box, access, earlier, why)
        self._latest[box][(access.thread, operation) if operation.in_order else access] = access

    def accesses(self) -> Iterator[tuple[Box, Access]]:
        for box, latest in self._latest.items():
            for access in latest.values():
                yield box, access

    def free(self) -> None:
        for box, access in self.accesses():
            if not any(access.ended):
                raise KernelFault(
                    f"a {access.operation.name} is still in flight when {self.name}{show(box)} is "
                    f"freed: it needs a {access.operation.wait}.\n  {access}"
                )

    def _missing_fence(self, earlier: Access, operation: Operation, clock: Clock) -> str | None:
        """What else this memory needs between two accesses that waits have ordered."""
        return None

    def _add_box(self, box: Box) -> None:
        self._latest[box], self._overlapping[box] = {}, []
        for other in self._latest:  # A box that TMA has clipped to nothing overlaps none.
            if _overlap(box, other):
                self._overlapping[other].append(box)
                self._overlapping[box] += [other] * (other != box)

    def _race(self, box: Box, access: Access, earlier: object, why: str) -> KernelFault:
        return KernelFault(f"race on {self.name}{show(box)}: {why}.\n  {access}\n  {earlier}")


class SharedMemory(_RacingMemory):
    """Shared memory, which TMA and the tensor cores see only through fences."""

    def __init__(self, name: str, data: np.ndarray, transforms: Sequence[Sequence[object]]) -> None:
        super().__init__(name, data)
        self.transforms = transforms  # The tiling and swizzle of each member, if it is a union.

    def _missing_fence(self, earlier: Access, operation: Operation, clock: Clock) -> str | None:
        crosses_proxies = operation.async_proxy and not earlier.operation.async_proxy
        is_missing = crosses_proxies and not clock.follows_with_fence(earlier.ended)
        return "no commit_smem lies between them" if is_missing else None


class TensorMemory(_RacingMemory):
    """Blackwell's memory for accumulators. Every access is asynchronous."""

    def _missing_fence(self, earlier: Access, operation: Operation, clock: Clock) -> str | None:
        is_ordered = clock.follows_for_tensor_memory(earlier.ended)
        return None if is_ordered else "a barrier between them lacks orders_tensor_core"


class GlobalMemory(_RacingMemory):
    """An operand or output. Nothing orders two blocks, so any conflict between them is a race."""

    def __init__(self, name: str, data: np.ndarray, *, writable: bool) -> None:
        super().__init__(name, data)
        self.bytes_read = 0
        self._writable = writable
        self._earlier_modes = np.zeros(data.shape if writable else (), np.uint8)
        self._earlier_accesses: list[tuple[dict[str, int], Box, Access]] = []

    def record(self, box: Box, access: Access, clock: Clock) -> None:
        mode = access.operation.mode
        if mode is Mode.READ:
            self.bytes_read += self.data[slices(box)].nbytes
            if not self._writable:
                return
        elif not self._writable:
            raise KernelFault(
                f"write to the input {self.name}: pass it as a jax.new_ref.\n  {access}"
            )
        if (self._earlier_modes[slices(box)] & _CONFLICTS[mode]).any():
            earlier = next(
                f"in block {block}, {earlier}"
                for block, other, earlier in self._earlier_accesses
                if _CONFLICTS[mode] & earlier.operation.mode and _overlap(box, other)
            )
            raise self._race(box, access, earlier, "two blocks access it, and one writes")
        super().record(box, access, clock)

    def end_block(self, block: dict[str, int]) -> None:
        for box, access in self.accesses():
            self._earlier_modes[slices(box)] |= int(access.operation.mode)
            self._earlier_accesses.append((block, box, access))
        self._latest.clear()
        self._overlapping.clear()
