"""How tiles travel from global to shared memory, ahead of the warpgroups that use them.

A kernel declares `Stream`s, and its consumer warpgroups call `wait` and `release`. Either a
producer warpgroup keeps the streams full, or a lone warpgroup refills each stage as it releases it.
Where one warp issues all products, that *issuer* waits for and releases their factors.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, udivmod
from maskattn._base.records import record, static
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.parts.global_memory import Copy, await_stores
from maskattn.pallas.parts.matmul import Matmul
from maskattn.pallas.parts.registers import Ref
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer
from maskattn.pallas.parts.zeroing import Zeroing

THREAD_AXIS = "warpgroup"


@record
class Stages:
    """A buffer and the barriers of its slots. cp.async has none; a lone warpgroup, only `full`."""

    buffer: SmemBuffer
    copies: int = static()  # That fill one slot.
    full: Ref = None
    empty: Ref = None
    landed: Ref = None  # Stands in for `full` while the producer has yet to zero rows of a tile.
    is_issued: bool = static(default=False)

    @staticmethod
    def of(gpu: Gpu, consumers: int, buffer: SmemBuffer, runs: int = 1, extra: int = 0) -> Stages:
        """A tile comes in `runs` of tokens, and with `extra` copies into other buffers."""
        count, copies = buffer.shape[0], buffer.copies * runs + extra
        barriers: dict[str, Ref] = {}
        if gpu.has_tma:
            barriers["full"] = plgpu.Barrier(num_arrivals=copies, num_barriers=count)
        if consumers > 1:
            barriers["empty"] = plgpu.Barrier(num_arrivals=consumers, num_barriers=count)
            barriers["landed"] = plgpu.Barrier(num_arrivals=copies)
        return Stages(buffer, copies, **barriers)

    def issued(self) -> Stages:
        """The issuer releases a slot, which is empty once its products so far have ended."""
        empty = plgpu.Barrier(num_barriers=self.count, orders_tensor_core=True)
        return dataclasses.replace(self, empty=empty, is_issued=True)

    @property
    def count(self) -> int:
        return self.buffer.shape[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Both functions take a step, and the slot that holds it.

    A producer loads a stream `lag` steps behind the others, if that is when consumers need it.
    """

    stages: Stages
    copies: Callable[[Index, Index], list[Copy]]
    zeroing: Callable[[Index, Index], Zeroing] | None = None
    lag: int = 0

    def start(self, step: Index, slot: Index, barrier: Ref = None) -> None:
        for source, target in self.copies(step, slot):
            if self.stages.full is None:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(source, target, None, oob_mode=in_bounds)
            else:
                done = self.stages.full.at[slot] if barrier is None else barrier
                plgpu.copy_gmem_to_smem(source, target, done)


class Pipeline(Protocol):
    """A consumer's end of the streams. It waits for and releases every step of each."""

    def stage(self, stream: Stream, step: Index) -> Index: ...

    def parity(self, step: Index) -> Index:
        """0 and 1 in turn, from step to step and on into the next item."""

    def wait(self, stream: Stream, step: Index, *, is_full: bool = False) -> Index:
        """Returns the slot that holds `step`. A tile that `is_full` has no unseen row to zero."""

    def release(self, stream: Stream, step: Index) -> None:
        """Within a step, streams are released in the order in which they were declared."""

    def release_resident(self) -> None:
        """Lets the next work item's resident tiles come in."""


class WorkPlan(NamedTuple):
    """One item: the tiles that stay, those that come at each step, and what each consumer does."""

    resident: Sequence[Stream]
    streams: Sequence[Stream]
    steps: Index
    consume: Callable[[Pipeline, Index], None]
    issue: Callable[[jax.Array, Pipeline], None] | None = None  # Takes `steps`.


def run_single_warpgroup(
    gpu: Gpu, matmul: Matmul, scheduler: Scheduler, plan: Callable[[WorkItem], WorkPlan]
) -> None:
    """Runs a block of one warpgroup."""

    def run(item: WorkItem, *_: object) -> None:
        work = plan(item)
        work.consume(SelfLoadingPipeline(gpu, matmul, work), 0)

    scheduler.for_each(run, None)
    if gpu.has_tma:  # The block, and so its shared memory, must outlive its stores.
        await_stores()


def run_warp_specialized(
    consumers: int,
    zeroes: bool,
    has_issuer: bool,
    scheduler: Scheduler,
    plan: Callable[[WorkItem], WorkPlan],
) -> None:
    """Runs `consumers` warpgroups, a producer that `zeroes` rows or does not, and any issuer."""
    # The warpgroups share 512 registers a thread, and 504 if they are three.
    registers = (32, 160) if consumers == 3 else (40, 232) if zeroes else (24, 240)
    if has_issuer:  # Which takes what the others leave.
        registers = (40, 216) if zeroes else (24, 224)
    warpgroup, is_persistent = lax.axis_index(THREAD_AXIS), scheduler.resident is not None

    def each_item(fn: Callable[[SpecializedPipeline, Index], None]) -> SpecializedPipeline:
        """Returns the ring after the last item. Only the stages of its `work` can still be used."""
        traced: list[WorkPlan] = []

        def run(item: WorkItem, number: Index, done: Index) -> Index:
            traced.append(work := plan(item))
            fn(SpecializedPipeline(work, done, is_persistent), number)
            return done + work.steps

        done = scheduler.for_each(run, jnp.int32(0) if is_persistent else 0)
        return SpecializedPipeline(traced[0], done, is_persistent)

    def consume() -> None:
        plgpu.set_max_registers(registers[1], action="increase")
        each_item(lambda ring, _: ring.consume(warpgroup))
        await_stores()

    def produce() -> None:
        plgpu.set_max_registers(registers[0], action="decrease")
        each_item(SpecializedPipeline.produce).await_issued_releases()

    def issue() -> None:
        plgpu.set_max_registers(512 - registers[0] - consumers * registers[1], action="decrease")
        each_item(lambda ring, _: ring.issue())

    serve = (lambda: lax.cond(warpgroup == consumers, produce, issue)) if has_issuer else produce
    lax.cond(warpgroup < consumers, consume, serve)


class SpecializedPipeline(NamedTuple):
    """Both ends of an item's streams. Their slots go on from the `done` steps of earlier items."""

    work: WorkPlan
    done: Index
    is_persistent: bool

    def stage(self, stream: Stream, step: Index) -> Index:
        return udivmod(self.done + step, stream.stages.count)[1]

    def parity(self, step: Index) -> Index:
        return (self.done + step) & 1

    def wait(self, stream: Stream, step: Index, *, is_full: bool = False) -> Index:
        slot = self.stage(stream, step)
        plgpu.barrier_wait(stream.stages.full.at[slot])
        return slot

    def release(self, stream: Stream, step: Index) -> None:
        arrive = plgpu.tcgen05_commit_arrive if stream.stages.is_issued else plgpu.barrier_arrive
        arrive(stream.stages.empty.at[self.stage(stream, step)])

    def release_resident(self) -> None:
        for stream in self.work.resident if self.is_persistent else ():
            self.release(stream, 0)

    def consume(self, consumer: Index) -> None:
        # An issuer's releases do not wait for the consumers, who could then miss a phase.
        if self.work.issue is None or not self.is_persistent:
            self._await_resident()
        self.work.consume(self, consumer)

    def issue(self) -> None:
        # One lane issues, and all 32 wait. Given a known count, LLVM copies the waits into both
        # branches, and the idle lanes could then miss a phase.
        steps = lax.optimization_barrier(jnp.int32(self.work.steps))

        def run() -> None:
            assert self.work.issue is not None
            self._await_resident()
            self.work.issue(steps, self)

        plgpu.warp_map(lambda warp: pl.when(warp == 0)(run))

    def await_issued_releases(self) -> None:
        """They arrive late, and the block, and so its barriers, must outlive them."""
        for stream in self.work.resident if self.is_persistent else ():
            if stream.stages.is_issued:
                plgpu.barrier_wait(stream.stages.empty.at[0])
        for stages in (stream.stages for stream in self.work.streams if stream.stages.is_issued):
            for slot in range(stages.count):
                wait = functools.partial(plgpu.barrier_wait, stages.empty.at[slot])
                pl.when(self.done > slot)(wait)

    def produce(self, number: Index) -> None:
        for stream in self.work.resident:
            self._load(stream, 0, number > 0)
        steps, lag = jnp.int32(self.work.steps), max(stream.lag for stream in self.work.streams)

        @pl.loop(jnp.int32(0), steps + lag)
        def _(n: jax.Array) -> None:
            for stream in self.work.streams:
                step = n - stream.lag
                was_used = self.done + step >= stream.stages.count
                load = functools.partial(self._load, stream, step, was_used)
                pl.when(not lag or (step >= 0) & (step < steps))(load)

    def _await_resident(self) -> None:
        for stream in self.work.resident:
            self.wait(stream, 0)

    def _load(self, stream: Stream, step: Index, was_used: bool | jax.Array) -> None:
        stages, slot = stream.stages, self.stage(stream, step)
        pl.when(was_used)(lambda: plgpu.barrier_wait(stages.empty.at[slot]))
        if stream.zeroing is None:
            stream.start(step, slot)
            return
        zeroing = stream.zeroing(step, slot)

        def load_and_zero() -> None:
            stream.start(step, slot, stages.landed)
            plgpu.barrier_wait(stages.landed)
            zeroing.apply()
            plgpu.commit_smem()
            for _ in range(stages.copies):
                plgpu.barrier_arrive(stages.full.at[slot])

        lax.cond(zeroing.needed, load_and_zero, lambda: stream.start(step, slot))


class SelfLoadingPipeline:
    """The `Pipeline` of a lone warpgroup. All of its streams have the same number of stages."""

    def __init__(self, gpu: Gpu, matmul: Matmul, work: WorkPlan) -> None:
        self._gpu, self._matmul = gpu, matmul
        self._streams, self._steps = list(work.streams), jnp.int32(work.steps)
        self._stages = work.streams[0].stages.count
        self._released = 0  # How many streams the step that is being traced has released.
        for stream in work.resident:
            stream.start(0, 0)
        # A copy past a static last step never runs, but its slice would be refused while tracing.
        most = work.steps if isinstance(work.steps, int) else self._stages
        for step in range(min(most, self._stages)):
            for stream in work.streams:
                self._refill(stream, step)
        for stream in work.resident:
            self._zero(stream, 0, self._await(stream, 0, self._copies(work.streams) * self._stages))

    def stage(self, stream: Stream, step: Index) -> Index:
        return udivmod(step, stream.stages.count)[1]

    def parity(self, step: Index) -> Index:
        return step & 1

    def wait(self, stream: Stream, step: Index, *, is_full: bool = False) -> Index:
        older = self._streams[self._released : self._streams.index(stream) + 1]
        newer = self._copies(self._streams) * self._stages - self._copies(older)
        slot = self._await(stream, step, newer)
        if not is_full:
            self._zero(stream, step, slot)
        return slot

    def release(self, stream: Stream, step: Index) -> None:
        self._released = (self._streams.index(stream) + 1) % len(self._streams)
        if self._gpu.has_tma:
            plgpu.commit_smem()  # Orders this warpgroup's loads before TMA's writes.
        self._refill(stream, step + self._stages)

    def release_resident(self) -> None:
        """A lone warpgroup's block has one item."""

    def _refill(self, stream: Stream, step: Index) -> None:
        pl.when(step < self._steps)(lambda: stream.start(step, self.stage(stream, step)))

    def _await(self, stream: Stream, step: Index, newer: int) -> Index:
        """cp.async can only wait for all but the `newer` copies, and the last steps start none."""
        slot = self.stage(stream, step)
        if self._gpu.has_tma:
            plgpu.barrier_wait(stream.stages.full.at[slot])
        else:
            lax.cond(
                step + self._stages < self._steps,
                lambda: plgpu.wait_gmem_to_smem(newer),
                lambda: plgpu.wait_gmem_to_smem(0),
            )
        return slot

    def _zero(self, stream: Stream, step: Index, slot: Index) -> None:
        if stream.zeroing is not None:
            zeroing = stream.zeroing(step, slot)

            @pl.when(zeroing.needed)
            def _() -> None:
                zeroing.apply()
                self._matmul.fence_smem()

    @staticmethod
    def _copies(streams: Sequence[Stream]) -> int:
        return sum(stream.stages.copies for stream in streams)
