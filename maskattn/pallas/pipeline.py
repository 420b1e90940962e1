"""How tiles travel from global to shared memory, ahead of the warpgroups that use them.

A kernel declares `Stream`s, and its computing warpgroups call `wait` and `release`. Either a
loader warpgroup keeps the streams full, or a lone warpgroup refills each stage as it releases it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._tile import Index, record, static
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.scrub import Scrub
from maskattn.pallas.tokens import Copy

THREAD_AXIS = "warpgroup"


@record
class Stages:
    """The barriers of a stream. cp.async has none, and a lone warpgroup needs only `ready`."""

    count: int = static()
    copies: int = static()  # That fill one stage.
    ready: Any = None
    free: Any = None
    landed: Any = None  # Stands in for `ready` while the loader has yet to scrub a tile.

    @staticmethod
    def of(gpu: Gpu, workers: int, count: int, copies: int = 1) -> Stages:
        barriers = {}
        if gpu.has_tma:
            barriers["ready"] = plgpu.Barrier(num_arrivals=copies, num_barriers=count)
        if workers > 1:
            barriers["free"] = plgpu.Barrier(num_arrivals=workers, num_barriers=count)
            barriers["landed"] = plgpu.Barrier(num_arrivals=copies)
        return Stages(count, copies, **barriers)

    def slot(self, step: Index) -> Index:
        if isinstance(step, int) or self.count == 1:
            return step % self.count if self.count > 1 else 0
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.count)).astype(jnp.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Both functions take a step, and the slot that holds it."""

    stages: Stages
    copies: Callable[[Index, Index], list[Copy]]
    scrub: Callable[[Index, Index], Scrub] | None = None

    def start(self, step: Index, barrier: Any = None) -> None:
        slot = self.stages.slot(step)
        for source, target in self.copies(step, slot):
            if self.stages.ready is None:
                in_bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS
                plgpu.copy_gmem_to_smem(source, target, None, oob_mode=in_bounds)
            else:
                done = self.stages.ready.at[slot] if barrier is None else barrier
                plgpu.copy_gmem_to_smem(source, target, done)


class Feed(Protocol):
    """A computing warpgroup's side of the streams. It waits for and releases every step of each."""

    def wait(self, stream: Stream, step: Index) -> Index:
        """Returns the slot that holds `step`."""

    def release(self, stream: Stream, step: Index) -> None:
        """Within a step, streams are released in the order in which they were declared."""


def run(
    gpu: Gpu,
    workers: int,
    resident: Sequence[Stream],
    streams: Sequence[Stream],
    steps: Index,
    work: Callable[[Feed, Index], None],
) -> None:
    """Calls `work(feed, worker)` in each computing warpgroup, once the `resident` tiles are in."""
    if workers == 1:
        work(_SelfServed(gpu, resident, streams, steps), 0)
        return
    # 3 warpgroups share 504 registers a thread. Only a loader that scrubs needs more than 24.
    scrubs = any(stream.scrub for stream in (*resident, *streams))
    loader_registers, worker_registers = (40, 232) if scrubs else (24, 240)
    worker = lax.axis_index(THREAD_AXIS)

    def compute() -> None:
        plgpu.set_max_registers(worker_registers, action="increase")
        feed = _Loaded()
        for stream in resident:
            feed.wait(stream, 0)
        work(feed, worker)

    def load() -> None:
        plgpu.set_max_registers(loader_registers, action="decrease")
        for stream in resident:
            _load(stream, 0)

        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: jax.Array) -> None:
            for stream in streams:
                stages = stream.stages
                free = stages.free.at[stages.slot(step)]
                pl.when(step >= stages.count)(functools.partial(plgpu.barrier_wait, free))
                _load(stream, step)

    lax.cond(worker < workers, compute, load)


def _load(stream: Stream, step: Index) -> None:
    """The loader's work for one tile, whose slot is free."""
    if stream.scrub is None:
        stream.start(step)
        return
    stages = stream.stages
    slot = stages.slot(step)
    scrub = stream.scrub(step, slot)

    def load_and_scrub() -> None:
        stream.start(step, stages.landed)
        plgpu.barrier_wait(stages.landed)
        scrub.apply()
        plgpu.commit_smem()
        for _ in range(stages.copies):
            plgpu.barrier_arrive(stages.ready.at[slot])

    lax.cond(scrub.needed, load_and_scrub, lambda: stream.start(step))


class _Loaded:
    """The `Feed` of a warpgroup that has a loader."""

    def wait(self, stream: Stream, step: Index) -> Index:
        slot = stream.stages.slot(step)
        plgpu.barrier_wait(stream.stages.ready.at[slot])
        return slot

    def release(self, stream: Stream, step: Index) -> None:
        plgpu.barrier_arrive(stream.stages.free.at[stream.stages.slot(step)])


class _SelfServed:
    """The `Feed` of a lone warpgroup. All of its streams have the same number of stages."""

    def __init__(
        self, gpu: Gpu, resident: Sequence[Stream], streams: Sequence[Stream], steps: Index
    ) -> None:
        self._gpu, self._streams, self._steps = gpu, list(streams), jnp.int32(steps)
        self._stages = streams[0].stages.count
        self._released = 0  # How many streams the step that is being traced has released.
        for stream in resident:
            stream.start(0)
        for step in range(self._stages):
            for stream in streams:
                self._refill(stream, step)
        for stream in resident:
            self._await(stream, 0, self._copies(self._streams) * self._stages)

    def wait(self, stream: Stream, step: Index) -> Index:
        older = self._streams[self._released : self._streams.index(stream) + 1]
        newer = self._copies(self._streams) * self._stages - self._copies(older)
        return self._await(stream, step, newer)

    def release(self, stream: Stream, step: Index) -> None:
        self._released = (self._streams.index(stream) + 1) % len(self._streams)
        if self._gpu.has_tma:
            plgpu.commit_smem()  # Orders this warpgroup's loads before TMA's writes.
        self._refill(stream, step + self._stages)

    def _refill(self, stream: Stream, step: Index) -> None:
        pl.when(step < self._steps)(lambda: stream.start(step))

    def _await(self, stream: Stream, step: Index, newer: int) -> Index:
        """cp.async can only wait for all but the `newer` copies, and the last steps start none."""
        slot = stream.stages.slot(step)
        if self._gpu.has_tma:
            plgpu.barrier_wait(stream.stages.ready.at[slot])
        else:
            lax.cond(
                step + self._stages < self._steps,
                lambda: plgpu.wait_gmem_to_smem(newer),
                lambda: plgpu.wait_gmem_to_smem(0),
            )
        if stream.scrub is not None:
            scrub = stream.scrub(step, slot)

            @pl.when(scrub.needed)
            def _() -> None:
                scrub.apply()
                if self._gpu.family == "wgmma":
                    plgpu.commit_smem()

        return slot

    @staticmethod
    def _copies(streams: Sequence[Stream]) -> int:
        return sum(stream.stages.copies for stream in streams)
