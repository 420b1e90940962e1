"""One thread block of an interpreted kernel: its warpgroups, their barriers and their turns."""

import collections
import dataclasses
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np

from maskattn.pallas.interpreter.memory import Access, Clock, Epoch, KernelFault, Memory

type Coroutine[T] = Generator[tuple["Barrier", object], None, T]
"""A warpgroup's work. It yields a barrier and a source line for as long as it cannot go on."""


@dataclasses.dataclass
class LaunchCounts:
    """What one run of a kernel did."""

    name: str
    blocks: int
    # What copies and loads read of each operand and output, named as in the body: `inputs.key`.
    # What TMA fills in out of bounds does not count.
    bytes_read: dict[str, int]
    products: collections.Counter[tuple[str, int, int, int]]  # By `(family, m, n, k)`.


class Registers(Memory):
    """The registers that `wgmma` adds into."""

    last_product: Access | None = None

    def require_idle(self, verb: str, site: object) -> None:
        if self.last_product is not None and not self.last_product.ended:
            raise KernelFault(
                f"an accumulator is {verb} before the wgmma_wait that covers its last product.\n"
                f"  at {site}\n  {self.last_product}"
            )


@dataclasses.dataclass
class Group:
    """Asynchronous work that is awaited as one. Its accesses share these lists of epochs."""

    ended: list[Epoch] = dataclasses.field(default_factory=list)  # When it was known to be over.
    read: list[Epoch] = dataclasses.field(default_factory=list)  # The same for a store's reads.
    deliver: Callable[[], None] | None = None  # Makes the data of a `cp.async` appear.


class Warpgroup:
    """128 CUDA threads, taken as one: the compiler puts barriers around their stores and copies."""

    def __init__(self, block: "Block", index: int, axes: dict[Any, np.int32]) -> None:
        self.block = block
        self.index = index
        self.axes = axes
        self.clock = Clock(block.num_threads)
        self.products: collections.deque[Group] = collections.deque()
        self.loads: collections.deque[Group] = collections.deque()
        self.stores: collections.deque[Group] = collections.deque()
        self.uncommitted_stores = Group()
        self.tensor_loads: collections.deque[Group] = collections.deque()
        self.tensor_stores: collections.deque[Group] = collections.deque()
        self.commits: list[list[Epoch]] = []  # For each `tcgen05` commit, the waits that saw it.
        self.warp: int | None = None  # Inside a `warp_map`.
        self.scopes_entered: collections.Counter[object] = collections.Counter()

    def tick(self) -> Epoch:
        """Returns a new moment, later than all that this warpgroup has told anyone of."""
        self.clock.seen[self.index] += 1
        self.clock.tensor[self.index] += 1
        return self.index, self.clock.seen[self.index]

    def commit_smem(self) -> None:
        self.clock.fenced = list(self.clock.seen)

    def commit_stores(self) -> None:
        self.stores.append(self.uncommitted_stores)
        self.uncommitted_stores = Group()

    def wait(self, groups: collections.deque[Group], allowed: int) -> None:
        """Waits for all but the last `allowed` of `groups`."""
        now = self.tick()
        while len(groups) > allowed:
            group = groups.popleft()
            group.ended.append(now)
            group.read.append(now)
            if group.deliver is not None:
                group.deliver()

    def wait_for_store_reads(self, allowed: int) -> None:
        now = self.tick()
        for group in list(self.stores)[: max(len(self.stores) - allowed, 0)]:
            if not group.read:
                group.read.append(now)


@dataclasses.dataclass
class _Phase:
    """The arrivals between two flips of a barrier's parity, and the waits that they end."""

    clock: Clock
    arrivals: list[tuple[Epoch, object]] = dataclasses.field(default_factory=list)
    waits: list[Epoch] = dataclasses.field(default_factory=list)
    wait_sites: list[object] = dataclasses.field(default_factory=list)
    copies: list[list[Epoch]] = dataclasses.field(default_factory=list)
    ambiguity: KernelFault | None = None


class Barrier:
    """An mbarrier.

    The hardware keeps one bit of the phase's number, and each warpgroup one bit of how often it
    has waited. So every schedule pairs waits with the same arrivals only if each arrival follows
    the end of the phase before, and no phase ends until all waits for the one before have.
    """

    def __init__(
        self, name: str, num_arrivals: int, num_threads: int, orders_tensor_core: bool
    ) -> None:
        self.name = name
        self._num_arrivals = num_arrivals
        self._num_threads = num_threads
        self._phases = [_Phase(Clock(num_threads))]  # The last one is incomplete.
        self._waits_done = [0] * num_threads
        self._orders_tensor_core = orders_tensor_core
        self._waiting_warps: dict[int, int | None] = {}

    def arrive(self, thread: Warpgroup, site: object, *, copy: list[Epoch] | None = None) -> None:
        """Arrives. For a TMA load or a commit, `copy` collects the waits that see it land."""
        phase = self._phases[-1]
        if len(self._phases) > 1:
            self._check_previous_phase_ended(thread, site)
        phase.arrivals.append((thread.tick(), site))
        phase.clock.join(thread.clock, self._orders_tensor_core)
        if copy is not None:
            phase.copies.append(copy)
        if len(phase.arrivals) == self._num_arrivals:
            if len(self._phases) > 1:
                previous = self._phases[-2]
                for epoch, wait_site in zip(previous.waits, previous.wait_sites, strict=True):
                    if not phase.clock.follows([epoch]):
                        raise self._overrun(len(self._phases) - 2, epoch[0], wait_site)
            self._phases.append(_Phase(Clock(self._num_threads)))

    def is_ready(self, thread: Warpgroup) -> bool:
        return self._waits_done[thread.index] < len(self._phases) - 1

    def wait(self, thread: Warpgroup, site: object) -> Coroutine[None]:
        if self._waiting_warps.setdefault(thread.index, thread.warp) != thread.warp:
            raise KernelFault(
                f"the warps of warpgroup {thread.index} disagree on the phase of {self.name}: only "
                f"some have waited for it before.\n  barrier_wait at {site}"
            )
        while not self.is_ready(thread):
            yield self, site
        number = self._waits_done[thread.index]
        if number < len(self._phases) - 2:
            raise self._overrun(number, thread.index, site)
        phase = self._phases[number]
        if phase.ambiguity is not None:
            raise phase.ambiguity
        self._waits_done[thread.index] += 1
        thread.clock.join(phase.clock, self._orders_tensor_core)
        phase.waits.append(thread.tick())
        phase.wait_sites.append(site)
        for copy in phase.copies:
            copy.append(phase.waits[-1])

    def require_idle(self) -> None:
        for phase in self._phases[-2:]:
            if phase.copies and not phase.waits:
                raise KernelFault(
                    f"an arrival is still in flight when {self.name} is freed: it needs a "
                    f"barrier_wait.\n  at {phase.arrivals[-1][1]}"
                )

    def describe_wait(self, thread: Warpgroup) -> str:
        return (
            f"warpgroup {thread.index} waits for phase {self._waits_done[thread.index]} of "
            f"{self.name}, which has {len(self._phases[-1].arrivals)} of {self._num_arrivals} "
            "arrivals"
        )

    def _check_previous_phase_ended(self, thread: Warpgroup, site: object) -> None:
        previous, clock = self._phases[-2], thread.clock
        if clock.follows(previous.waits):
            return
        if not previous.copies and all(clock.follows([e]) for e, _ in previous.arrivals):
            return
        number = len(self._phases) - 2
        previous.ambiguity = KernelFault(
            f"an arrival meant for phase {number + 1} of {self.name} may come before phase "
            f"{number} has ended.\n  arrival by warpgroup {thread.index} at {site}"
        )
        if previous.waits:  # Otherwise it matters only once somebody waits.
            raise previous.ambiguity

    def _overrun(self, number: int, waiter: int, site: object) -> KernelFault:
        (arriver, _), arrival_site = self._phases[number + 1].arrivals[-1]
        return KernelFault(
            f"{self.name} may run two phases ahead of a waiter: phase {number + 1} can end before "
            f"warpgroup {waiter} has waited for phase {number}. A warpgroup must wait for every "
            f"phase in turn.\n  barrier_wait at {site}\n"
            f"  arrival by warpgroup {arriver} at {arrival_site}"
        )


class Barriers(Memory):
    def free(self) -> None:
        for barrier in self.data.flat:
            barrier.require_idle()


@dataclasses.dataclass
class Scope:
    """The allocations of one `run_scoped`, and how many warpgroups have yet to leave it."""

    buffers: Sequence[Memory]
    users: int

    def leave(self) -> None:
        self.users -= 1
        if not self.users:
            for buffer in self.buffers:
                buffer.free()


class Block:
    """Runs warpgroups in turn, each until it has to wait."""

    def __init__(
        self, index: dict[str, int], num_threads: int, thread_name: str | None, launch: LaunchCounts
    ) -> None:
        self.num_threads = num_threads
        self.launch = launch
        self.collective_scopes: dict[object, Scope] = {}
        axes = {name: np.int32(i) for name, i in index.items()}
        self._threads = [
            Warpgroup(self, i, {**axes, thread_name: np.int32(i)}) for i in range(num_threads)
        ]

    def run(self, start: Callable[[Warpgroup], Coroutine[Any]]) -> None:
        running = {thread: start(thread) for thread in self._threads}
        waiting: dict[Warpgroup, tuple[Barrier, object]] = {}
        while running:
            ready = [t for t in running if t not in waiting or waiting[t][0].is_ready(t)]
            if not ready:
                lines = (f"  {b.describe_wait(t)}, at {site}" for t, (b, site) in waiting.items())
                raise KernelFault("deadlock.\n" + "\n".join(lines))
            for thread in ready:
                try:
                    waiting[thread] = next(running[thread])
                except StopIteration:
                    del running[thread]
                    waiting.pop(thread, None)
        if any(scope.users for scope in self.collective_scopes.values()):
            raise KernelFault("only some of the warpgroups entered a collective run_scoped.")
