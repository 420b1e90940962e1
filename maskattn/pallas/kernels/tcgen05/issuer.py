"""Warp specialization with an *issuer*: one warp that issues every `tcgen05.mma` of a thread block.

The issuer, and not the consumers, waits for and releases the stages that hold matmul operands.
"""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._base.records import record
from maskattn.pallas.kernels.base import Kernel
from maskattn.pallas.parts import pipeline
from maskattn.pallas.parts.global_memory import await_stores
from maskattn.pallas.parts.pipeline import SpecializedPipeline, Stages, Stream
from maskattn.pallas.parts.scheduler import Scheduler


@record
class _IssuerStages(Stages):
    """Marks the stages that `_await_releases` must wait for."""


def released_by_issuer(stages: Stages) -> Stages:
    """A stage then becomes empty when the matmuls issued before its release have completed."""
    empty = plgpu.Barrier(num_barriers=stages.count, orders_tensor_core=True)
    return _IssuerStages(stages.buffer, stages.copies, stages.full, empty, stages.landed)


class IssuerPipeline(SpecializedPipeline):
    def release(self, stream: Stream, step: Index) -> None:
        plgpu.tcgen05_commit_arrive(stream.stages.empty.at[self.stage(stream, step)])


class IssuerKernel(Kernel[Any, Any, Any]):
    """A thread block has the consumers, then the producer, then the issuer's warpgroup."""

    @property
    def warpgroups(self) -> int:
        return self.consumers + 2

    @abc.abstractmethod
    def issue(self, scratch: Any, pipe: IssuerPipeline, steps: jax.Array) -> None:
        """The issuer's main loop over one work item."""

    def run(self, scratch: Any, scheduler: Scheduler, plan: pipeline.Planner, zeroes: bool) -> None:
        producer_registers, consumer_registers = (40, 216) if zeroes else (24, 224)
        warpgroup = lax.axis_index(pipeline.THREAD_AXIS)

        def consume(pipe: SpecializedPipeline, _: Index) -> None:
            # The issuer's releases do not wait for the consumers, which could then miss a phase.
            if not pipe.is_persistent:
                pipe.wait_resident()
            pipe.work.consume(pipe, warpgroup)

        def issue(pipe: SpecializedPipeline, _: Index) -> None:
            # One lane issues, and all 32 wait. Given a known count, LLVM copies the waits into
            # both branches, and the idle lanes could then miss a phase.
            steps = lax.optimization_barrier(jnp.int32(pipe.work.steps))

            def first_warp() -> None:
                pipe.wait_resident()
                self.issue(scratch, IssuerPipeline(*pipe), steps)

            plgpu.warp_map(lambda warp: pl.when(warp == 0)(first_warp))

        def consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            pipeline.for_each_item(scheduler, plan, consume)
            await_stores()

        def producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            _await_releases(pipeline.for_each_item(scheduler, plan, SpecializedPipeline.produce))

        def issuer() -> None:
            rest = 512 - producer_registers - self.consumers * consumer_registers
            plgpu.set_max_registers(rest, action="decrease")
            pipeline.for_each_item(scheduler, plan, issue)

        producer_or_issuer = lambda: lax.cond(warpgroup == self.consumers, producer, issuer)
        lax.cond(warpgroup < self.consumers, consumer, producer_or_issuer)


def _await_releases(pipe: SpecializedPipeline) -> None:
    """The issuer's releases are asynchronous, and the thread block's barriers must outlive them."""
    for stream in pipe.work.resident if pipe.is_persistent else ():  # The issuer releases them all.
        plgpu.barrier_wait(stream.stages.empty.at[0])
    for stages in (x.stages for x in pipe.work.streams if isinstance(x.stages, _IssuerStages)):
        for stage in range(stages.count):
            wait = functools.partial(plgpu.barrier_wait, stages.empty.at[stage])
            pl.when(pipe.done > stage)(wait)
