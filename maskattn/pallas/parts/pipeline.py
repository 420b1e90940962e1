"""The software pipeline that loads tiles from GMEM into SMEM ahead of the matmuls.

A kernel declares a `Stream` for each input, and its consumer warpgroups `wait` for and `release`
the stage of every step. With warp specialization, a producer warpgroup keeps the stages full. In a
thread block of a single warpgroup, that warpgroup refills each stage as it releases it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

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

type Pipeline = SpecializedPipeline | SelfLoadingPipeline
type Planner = Callable[[WorkItem], WorkPlan]


@record
class Stages:
    """A circular SMEM buffer and its mbarriers."""

    buffer: SmemBuffer
    copies: int = static()  # The TMA or cp.async copies that fill one stage.
    full: Ref = None  # Only with TMA.
    empty: Ref = None  # Only with a producer.
    landed: Ref = None  # TMA signals this instead of `full` if the producer must zero rows first.

    @staticmethod
    def of(gpu: Gpu, consumers: int, buffer: SmemBuffer, runs: int = 1, extra: int = 0) -> Stages:
        """A stage takes `runs` contiguous runs of tokens, and `extra` copies to other buffers."""
        count, copies = buffer.shape[0], buffer.copies * runs + extra
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=count) if gpu.has_tma else None
        if consumers == 1:
            return Stages(buffer, copies, full)
        empty = plgpu.Barrier(num_arrivals=consumers, num_barriers=count)
        return Stages(buffer, copies, full, empty, plgpu.Barrier(num_arrivals=copies))

    @property
    def count(self) -> int:
        return self.buffer.shape[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """The tiles of one input. `copies` and `zeroing` take a step and the stage that holds it."""

    stages: Stages
    copies: Callable[[Index, Index], list[Copy]]
    zeroing: Callable[[Index, Index], Zeroing] | None = None
    lag: int = 0  # The producer loads this stream so many steps behind the others.

    def start(self, step: Index, stage: Index, barrier: Ref = None) -> None:
        for source, target in self.copies(step, stage):
            if self.stages.full is None:  # cp.async
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(source, target, None, oob_mode=in_bounds)
            else:
                done = self.stages.full.at[stage] if barrier is None else barrier
                plgpu.copy_gmem_to_smem(source, target, done)


class WorkPlan(NamedTuple):
    """The loads and the computation of one work item."""

    resident: Sequence[Stream]  # Loaded once, like Q in the forward pass.
    streams: Sequence[Stream]  # Loaded at each step, like K and V, and released in this order.
    steps: Index
    consume: Callable[[Pipeline, Index], None]  # Each consumer calls it with its own number.


def run_single_warpgroup(gpu: Gpu, matmul: Matmul, scheduler: Scheduler, plan: Planner) -> None:
    def run(item: WorkItem, *_: object) -> None:
        work = plan(item)
        work.consume(SelfLoadingPipeline(gpu, matmul, work), 0)

    scheduler.for_each(run, None)
    if gpu.has_tma:  # The thread block, and so its SMEM, must outlive its TMA stores.
        await_stores()


def run_warp_specialized(consumers: int, zeroes: bool, scheduler: Scheduler, plan: Planner) -> None:
    """Runs `consumers` warpgroups and a producer, which takes more registers to zero rows."""
    # Registers per thread. Their sum over the warpgroups is at most 512, or 504 if there are three.
    per_producer, per_consumer = (32, 160) if consumers == 3 else (40, 232) if zeroes else (24, 240)
    warpgroup = lax.axis_index(THREAD_AXIS)

    def consume(pipe: SpecializedPipeline, _: Index) -> None:
        pipe.wait_resident()
        pipe.work.consume(pipe, warpgroup)

    def consumer() -> None:
        plgpu.set_max_registers(per_consumer, action="increase")
        for_each_item(scheduler, plan, consume)
        await_stores()

    def producer() -> None:
        plgpu.set_max_registers(per_producer, action="decrease")
        for_each_item(scheduler, plan, SpecializedPipeline.produce)

    lax.cond(warpgroup < consumers, consumer, producer)


def for_each_item(
    scheduler: Scheduler, plan: Planner, role: Callable[[SpecializedPipeline, Index], None]
) -> SpecializedPipeline:
    """Calls `role(pipeline, number of earlier items)` for each work item of this thread block.

    Returns the pipeline after the last item. Of its `work`, only the stages are still valid.
    """
    is_persistent, plans = scheduler.resident is not None, []

    def run(item: WorkItem, number: Index, done: Index) -> Index:
        plans.append(work := plan(item))
        role(SpecializedPipeline(work, done, is_persistent), number)
        return done + work.steps

    done = scheduler.for_each(run, jnp.int32(0) if is_persistent else 0)
    return SpecializedPipeline(plans[0], done, is_persistent)


class SpecializedPipeline(NamedTuple):
    """One work item's streams under warp specialization, for the producer and the consumers."""

    work: WorkPlan
    done: Index  # The steps of earlier work items. The circular buffers continue from there.
    is_persistent: bool

    def stage(self, stream: Stream, step: Index) -> Index:
        return udivmod(self.done + step, stream.stages.count)[1]

    def parity(self, step: Index) -> Index:
        """Alternates between 0 and 1 from step to step, also across work items."""
        return (self.done + step) & 1

    def wait(self, stream: Stream, step: Index, *, is_full: bool = False) -> Index:
        """Returns the stage that holds `step`."""
        stage = self.stage(stream, step)
        plgpu.barrier_wait(stream.stages.full.at[stage])
        return stage

    def release(self, stream: Stream, step: Index) -> None:
        plgpu.barrier_arrive(stream.stages.empty.at[self.stage(stream, step)])

    def wait_resident(self) -> None:
        for stream in self.work.resident:
            self.wait(stream, 0)

    def release_resident(self) -> None:
        """Lets the producer load the next work item's resident tiles."""
        for stream in self.work.resident if self.is_persistent else ():
            self.release(stream, 0)

    def produce(self, earlier_items: Index) -> None:
        for stream in self.work.resident:
            self._load(stream, 0, earlier_items > 0)
        steps, lag = jnp.int32(self.work.steps), max(stream.lag for stream in self.work.streams)

        @pl.loop(jnp.int32(0), steps + lag)
        def _(n: jax.Array) -> None:
            for stream in self.work.streams:
                step = n - stream.lag
                was_used = self.done + step >= stream.stages.count
                load = functools.partial(self._load, stream, step, was_used)
                pl.when(not lag or (step >= 0) & (step < steps))(load)

    def _load(self, stream: Stream, step: Index, was_used: bool | jax.Array) -> None:
        stages, stage = stream.stages, self.stage(stream, step)
        pl.when(was_used)(lambda: plgpu.barrier_wait(stages.empty.at[stage]))
        if stream.zeroing is None:
            stream.start(step, stage)
            return
        zeroing = stream.zeroing(step, stage)

        def load_and_zero() -> None:
            stream.start(step, stage, stages.landed)
            plgpu.barrier_wait(stages.landed)
            zeroing.apply()
            plgpu.commit_smem()
            for _ in range(stages.copies):
                plgpu.barrier_arrive(stages.full.at[stage])

        lax.cond(zeroing.needed, load_and_zero, lambda: stream.start(step, stage))


class SelfLoadingPipeline:
    """The streams of a single warpgroup, which must all have the same number of stages."""

    def __init__(self, gpu: Gpu, matmul: Matmul, work: WorkPlan) -> None:
        self._gpu, self._matmul = gpu, matmul
        self._streams, self._steps = list(work.streams), jnp.int32(work.steps)
        self._stages = work.streams[0].stages.count
        self._released = 0  # How many streams the step that is being traced has released.
        self._copies_in_flight = self._stages * sum(x.stages.copies for x in work.streams)
        for stream in work.resident:
            stream.start(0, 0)
        # A copy past a static last step never runs, but its slice would be refused while tracing.
        max_steps = work.steps if isinstance(work.steps, int) else self._stages
        for step in range(min(max_steps, self._stages)):
            for stream in work.streams:
                self._refill(stream, step)
        for stream in work.resident:
            self._wait(stream, 0, self._copies_in_flight)

    def stage(self, stream: Stream, step: Index) -> Index:
        return udivmod(step, stream.stages.count)[1]

    def parity(self, step: Index) -> Index:
        return step & 1

    def wait(self, stream: Stream, step: Index, *, is_full: bool = False) -> Index:
        """`is_full` says that the tile of scores is full, so that no row needs zeroing."""
        older = self._streams[self._released : self._streams.index(stream) + 1]
        newer = self._copies_in_flight - sum(x.stages.copies for x in older)
        return self._wait(stream, step, newer, is_full)

    def release(self, stream: Stream, step: Index) -> None:
        self._released = (self._streams.index(stream) + 1) % len(self._streams)
        if self._gpu.has_tma:
            plgpu.commit_smem()  # Orders this warpgroup's SMEM reads before TMA's writes.
        self._refill(stream, step + self._stages)

    def release_resident(self) -> None:
        """A single warpgroup always runs on the no-loop grid, so there is no next item."""

    def _refill(self, stream: Stream, step: Index) -> None:
        pl.when(step < self._steps)(lambda: stream.start(step, self.stage(stream, step)))

    def _wait(self, stream: Stream, step: Index, newer: int, is_full: bool = False) -> Index:
        stage = self.stage(stream, step)
        if self._gpu.has_tma:
            plgpu.barrier_wait(stream.stages.full.at[stage])
        else:  # cp.async waits for all but the `newer` copies, and the last steps start none.
            lax.cond(
                step + self._stages < self._steps,
                lambda: plgpu.wait_gmem_to_smem(newer),
                lambda: plgpu.wait_gmem_to_smem(0),
            )
        if stream.zeroing is not None and not is_full:
            zeroing = stream.zeroing(step, stage)

            @pl.when(zeroing.needed)
            def _() -> None:
                zeroing.apply()
                self._matmul.fence_smem()

        return stage
