"""One interpreted thread block: its warpgroups, which run as coroutines, and its mbarriers."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskattn.pallas.interpreter.memory import (
    Access,
    Buffer,
    Epoch,
    KernelFault,
    Site,
    VectorClock,
    any_before,
)

# A warpgroup's code. For as long as it is blocked, it yields the barrier and the site of its wait.
type Coroutine[T] = Generator[tuple["MBarrier", Site], None, T]


class LaunchCounts(NamedTuple):
    name: str
    blocks: int
    # For each GMEM buffer, named as in the body: `inputs.key`. TMA's zero fill does not count.
    bytes_read: dict[str, int]
    matmuls: collections.Counter[tuple[str, int, int, int]]  # By `(family, m, n, k)`.


class WgmmaAccumulator(Buffer):
    last_wgmma: Access | None = None

    def require_idle(self, verb: str, site: Site) -> None:
        if self.last_wgmma is not None and not self.last_wgmma.ended:
            raise KernelFault(
                f"an accumulator is {verb} before the wgmma_wait that covers its last wgmma.\n"
                f"  at {site}\n  {self.last_wgmma}"
            )


class CommitGroup:
    """Asynchronous instructions that are awaited together. Each `Access.ended` is a list here."""

    def __init__(self) -> None:
        self.ended: list[Epoch] = []  # The wait that saw the group complete.
        self.source_read: list[Epoch] = []  # The waits that saw a TMA store finish reading SMEM.
        self.deliver: Callable[[], None] = lambda: None  # Writes a `cp.async`'s data, at its wait.


class Warpgroup:
    """128 CUDA threads, run as one: the compiler puts barriers around their stores and copies."""

    def __init__(self, block: "ThreadBlock", index: int, axes: dict[Any, np.int32]) -> None:
        self.block, self.index, self.axes = block, index, axes
        self.clock = VectorClock(block.num_warpgroups)
        # Oldest first, for "wgmma", "cp.async", "tma_store", "tmem_load" and "tmem_store".
        self.in_flight: dict[str, list[CommitGroup]] = collections.defaultdict(list)
        self.uncommitted_stores = CommitGroup()
        self.tcgen05_commits: list[list[Epoch]] = []  # The waits that saw each commit arrive.
        self.warp: int | None = None  # Inside a `warp_map`.
        self.scopes_entered: collections.Counter[Site] = collections.Counter()

    def tick(self) -> Epoch:
        """Advances the clock, and returns an epoch that no other warpgroup has seen yet."""
        self.clock.seen[self.index] += 1
        self.clock.tmem[self.index] += 1
        return self.index, self.clock.seen[self.index]

    def commit_smem(self) -> None:
        self.clock.fenced = list(self.clock.seen)

    def commit_stores(self) -> None:
        self.in_flight["tma_store"].append(self.uncommitted_stores)
        self.uncommitted_stores = CommitGroup()

    def issue(self, instruction: str) -> CommitGroup:
        self.in_flight[instruction].append(group := CommitGroup())
        return group

    def wait(self, instruction: str, pending: int = 0, read_only: bool = False) -> None:
        """Awaits all but the newest `pending` groups, or if `read_only` only their SMEM reads."""
        now, groups = self.tick(), self.in_flight[instruction]
        for group in groups[: max(len(groups) - pending, 0)]:
            if not group.source_read:
                group.source_read.append(now)
            if not read_only:
                groups.pop(0)
                group.ended.append(now)
                group.deliver()


class _BarrierPhase:
    """The arrivals between two flips of an mbarrier's parity, and the waits that they release."""

    def __init__(self, warpgroups: int) -> None:
        self.clock = VectorClock(warpgroups)
        self.arrivals: list[tuple[Epoch, Site]] = []
        self.waits: dict[Epoch, Site] = {}
        self.async_arrivals: list[list[Epoch]] = []  # The `ended` of each TMA load or commit.
        self.fault_if_awaited: KernelFault | None = None


class MBarrier:
    """An mbarrier, which faults unless waits pair with the same arrivals in every interleaving.

    The hardware keeps only the phase's parity. So each arrival must happen after the end of the
    previous phase, and no phase may end before all waits for the previous one.
    """

    def __init__(self, name: str, barrier_type: Any, warpgroups: int) -> None:
        self.name, self._type = name, barrier_type
        self._phases = [_BarrierPhase(warpgroups)]  # The last is incomplete.
        self._waits_done = [0] * warpgroups
        self._waiting_warps: dict[int, int | None] = {}

    def arrive(self, wg: Warpgroup, site: Site, *, ended: list[Epoch] | None = None) -> None:
        """For a TMA load or a `tcgen05` commit, `ended` collects the waits that see it arrive."""
        number = len(self._phases) - 1
        phase = self._phases[number]
        if number:
            self._require_phase_ended(number - 1, wg, site)
        phase.arrivals.append((wg.tick(), site))
        phase.clock.join(wg.clock, self._type.orders_tensor_core)
        if ended is not None:
            phase.async_arrivals.append(ended)
        if len(phase.arrivals) == self._type.num_arrivals:
            for epoch, wait_site in self._phases[number - 1].waits.items() if number else ():
                if not any_before([epoch], phase.clock.seen):
                    raise self._overrun(number - 1, epoch[0], wait_site)
            self._phases.append(_BarrierPhase(wg.block.num_warpgroups))

    def is_ready(self, wg: Warpgroup) -> bool:
        return self._waits_done[wg.index] < len(self._phases) - 1

    def wait(self, wg: Warpgroup, site: Site) -> Coroutine[None]:
        if self._waiting_warps.setdefault(wg.index, wg.warp) != wg.warp:
            raise KernelFault(
                f"the warps of warpgroup {wg.index} disagree on the phase of {self.name}: only "
                f"some have waited for it before.\n  barrier_wait at {site}"
            )
        while not self.is_ready(wg):
            yield self, site
        number = self._waits_done[wg.index]
        if number < len(self._phases) - 2:
            raise self._overrun(number, wg.index, site)
        phase = self._phases[number]
        if phase.fault_if_awaited is not None:
            raise phase.fault_if_awaited
        self._waits_done[wg.index] += 1
        wg.clock.join(phase.clock, self._type.orders_tensor_core)
        now = wg.tick()
        phase.waits[now] = site
        for ended in phase.async_arrivals:
            ended.append(now)

    def free(self) -> None:
        for phase in self._phases[-2:]:
            if phase.async_arrivals and not phase.waits:
                raise KernelFault(
                    f"an arrival is still in flight when {self.name} is freed: it needs a "
                    f"barrier_wait.\n  at {phase.arrivals[-1][1]}"
                )

    def describe_wait(self, wg: Warpgroup) -> str:
        return (
            f"warpgroup {wg.index} waits for phase {self._waits_done[wg.index]} of {self.name}, "
            f"which has {len(self._phases[-1].arrivals)} of {self._type.num_arrivals} arrivals"
        )

    def _require_phase_ended(self, number: int, wg: Warpgroup, site: Site) -> None:
        phase, seen = self._phases[number], wg.clock.seen
        if any_before(phase.waits, seen):
            return
        if not phase.async_arrivals and all(any_before([e], seen) for e, _ in phase.arrivals):
            return
        phase.fault_if_awaited = KernelFault(
            f"an arrival meant for phase {number + 1} of {self.name} may come before phase "
            f"{number} has ended.\n  arrival by warpgroup {wg.index} at {site}"
        )
        if phase.waits:
            raise phase.fault_if_awaited

    def _overrun(self, number: int, waiter: int, site: Site) -> KernelFault:
        (arriver, _), arrival_site = self._phases[number + 1].arrivals[-1]
        return KernelFault(
            f"{self.name} may run two phases ahead of a waiter: phase {number + 1} can end before "
            f"warpgroup {waiter} has waited for phase {number}. A warpgroup must wait for every "
            f"phase in turn.\n  barrier_wait at {site}\n"
            f"  arrival by warpgroup {arriver} at {arrival_site}"
        )


class MBarrierArray(Buffer):
    def free(self) -> None:
        for barrier in self.data.flat:
            barrier.free()


@dataclasses.dataclass
class ScopedBuffers:
    """The allocations of one `run_scoped`, and how many warpgroups have yet to leave it."""

    buffers: Sequence[Buffer]
    users: int


class ThreadBlock:
    """Runs its warpgroups round-robin, each until it blocks on an mbarrier."""

    def __init__(
        self, index: dict[str, int], warpgroups: int, axis: str | None, counts: LaunchCounts
    ) -> None:
        self.num_warpgroups, self.counts = warpgroups, counts
        self.collective_scopes: dict[object, ScopedBuffers] = {}
        axes = {name: np.int32(i) for name, i in index.items()}
        self._wgs = [Warpgroup(self, i, {**axes, axis: np.int32(i)}) for i in range(warpgroups)]

    def run(self, start: Callable[[Warpgroup], Coroutine[Any]]) -> None:
        running = {wg: start(wg) for wg in self._wgs}
        waiting: dict[Warpgroup, tuple[MBarrier, Site]] = {}
        while running:
            ready = [wg for wg in running if wg not in waiting or waiting[wg][0].is_ready(wg)]
            if not ready:
                lines = (f"  {b.describe_wait(wg)}, at {site}" for wg, (b, site) in waiting.items())
                raise KernelFault("deadlock.\n" + "\n".join(lines))
            for wg in ready:
                try:
                    waiting[wg] = next(running[wg])
                except StopIteration:
                    del running[wg]
                    waiting.pop(wg, None)
        if any(scope.users for scope in self.collective_scopes.values()):
            raise KernelFault("only some of the warpgroups entered a collective run_scoped.")
