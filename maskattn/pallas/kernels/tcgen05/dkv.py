"""The loop of sm100's kernel for dK and dV, and with `fused` for dQ.

Each consumer has half of a tile's queries, and half of the features of each gradient. dK and dV
take half of tensor memory, so P takes the place of the dots, and dQ that of dP. A step is:

    the consumers                  meanwhile, the tensor cores
    turn the dots into P           the last step's dK and dQ
    take out the last step's dQ    dV
    turn dP into dS                dP, and then the next step's dots
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._base.records import record
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import (
    DkvConsumer,
    DkvInputs,
    DkvKernel,
    DkvOutputs,
    DkvScratch,
    DkvSums,
    own_part,
)
from maskattn.pallas.kernels.gradients import Terms
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.tensor_memory import (
    CONSUMERS,
    LANES,
    TmemSlice,
    barrier,
    matrix,
)
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.pipeline import WorkPlan
from maskattn.pallas.parts.registers import ROW_LAYOUT, TALL_LAYOUT, Layout, Ref, zeros
from maskattn.pallas.parts.scheduler import WorkItem
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer
from maskattn.pallas.parts.side_inputs import for_each_tile

_STAGED_FEATURES = 32  # Of dQ at a time.
_CROWDED_FEATURES = 192  # Of K and V together.


@record
class TensorMemory:
    """The matrices, and the barriers in the order in which a step passes them."""

    dots_or_weights: Ref
    d_weights_or_d_query: Ref
    d_key: Ref
    d_value: Ref
    has_dots: Ref
    has_weights: Ref
    used_weights: Ref
    took_d_query: Ref
    has_d_weights: Ref
    has_d_dots: Ref
    used_d_dots: Ref

    def qk(self) -> TmemSlice:
        wide, _ = self.dots_or_weights
        return TmemSlice.of(wide)

    def weights(self, consumer: Index) -> TmemSlice:
        """They cover only the consumer's own dots, since the other may still be loading."""
        _, narrow = self.dots_or_weights
        room = TmemSlice.of(narrow, consumer, CONSUMERS)
        return room.cut(0, room.size // 2)


@dataclasses.dataclass(frozen=True)
class Tcgen05DkvKernel(IssuerKernel, DkvKernel):
    @property
    def streams_bias(self) -> bool:  # type: ignore[override]
        """A tile's keys are the rows of one load, and so must not lie in several panels."""
        return not any(x.clips for x in self.shapes.biases)

    @property
    def layout(self) -> Layout:
        return TALL_LAYOUT

    @property
    def shares_keys(self) -> bool:
        return True

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        width = math.gcd(
            MAX_SWIZZLE, queries // CONSUMERS, *shapes.features
        )  # One swizzle for all.
        # dO is done with sooner than Q, so at the largest sizes it gives up a stage.
        scratch = self.inputs_scratch(width, stages - (sum(shapes.features) > _CROWDED_FEATURES))
        by_issuer, by_consumers = barrier(), barrier(CONSUMERS)
        memory = TensorMemory(
            mosaic.ref_union(matrix(queries), matrix(2 * queries, shapes.dtype)),
            matrix(queries),
            matrix(shapes.key_features),
            matrix(shapes.value_features),
            has_dots=by_issuer,
            has_weights=by_consumers,
            used_weights=by_issuer,
            took_d_query=by_consumers,
            has_d_weights=by_issuer,
            has_d_dots=by_consumers,
            used_d_dots=by_issuer,
        )
        return dataclasses.replace(
            scratch,
            key=released_by_issuer(scratch.key),
            value=released_by_issuer(scratch.value),
            query=released_by_issuer(scratch.query),
            d_output=released_by_issuer(scratch.d_output),
            d_qk=SmemBuffer.for_operand((1, keys, queries), shapes.dtype, width),
            staging=self.common_staging(self.d_query_staging()),
            exchange=memory,
        )

    def d_query_staging(self) -> SmemBuffer:
        features = math.gcd(self.shapes.key_features // CONSUMERS, _STAGED_FEATURES)
        shape = CONSUMERS, LANES, features
        return SmemBuffer.of(shape, jnp.float32, features, panels=self.shapes.clips_queries)

    def plan(
        self, inputs: DkvInputs, results: DkvOutputs, scratch: DkvScratch, item: WorkItem
    ) -> WorkPlan:
        work = super().plan(inputs, results, scratch, item)
        d_output, query, *others = work.streams
        return work._replace(streams=[query, d_output, *others])

    def issue(self, scratch: DkvScratch, pipe: IssuerPipeline, steps: jax.Array) -> None:
        query, d_output, *_ = pipe.work.streams
        assert scratch.d_qk is not None
        memory: TensorMemory = scratch.exchange
        keys, values, d_qk = scratch.key.buffer[0], scratch.value.buffer[0], scratch.d_qk[0]
        reused, half = TmemSlice.of(memory.d_weights_or_d_query), self.tiles.queries // CONSUMERS

        def start_dots(n: Index) -> None:
            @pl.when(n < steps)
            def _() -> None:
                memory.qk().mma(keys, scratch.query.buffer[pipe.wait(query, n)].T)
                plgpu.tcgen05_commit_arrive(memory.has_dots)

        start_dots(jnp.int32(0))

        @pl.loop(jnp.int32(0), steps)
        def _(n: jax.Array) -> None:
            cotangents = scratch.d_output.buffer[pipe.wait(d_output, n)]
            plgpu.barrier_wait(memory.has_weights)
            for part in range(CONSUMERS):
                factors = memory.weights(part), cotangents.cut(0, part * half, half)
                TmemSlice.of(memory.d_value).mma(*factors, add=part > 0 or n > 0)
            plgpu.tcgen05_commit_arrive(memory.used_weights)

            plgpu.barrier_wait(memory.took_d_query)
            reused.mma(values, cotangents.T)
            plgpu.tcgen05_commit_arrive(memory.has_d_weights)
            pipe.release(d_output, n)

            plgpu.barrier_wait(memory.used_weights)  # dP keeps the tensor cores busy meanwhile.
            start_dots(n + 1)

            plgpu.barrier_wait(memory.has_d_dots)
            queries = scratch.query.buffer[pipe.stage(query, n)]
            TmemSlice.of(memory.d_key).mma(d_qk, queries, add=n > 0)
            pipe.release(query, n)
            if self.fused:
                reused.cut(0, keys.shape[1]).mma(d_qk.T, keys)
            plgpu.tcgen05_commit_arrive(memory.used_d_dots)

        pipe.release_resident()

    def main_loop(self, me: DkvConsumer, terms: Terms) -> DkvSums:
        memory: TensorMemory = me.scratch.exchange
        d_dots_buffer, first, count = me.scratch.d_qk, me.own.start[1], me.own.shape[1]
        assert d_dots_buffer is not None
        make_room = lambda: plgpu.barrier_arrive(memory.took_d_query)

        def took_d_query() -> None:
            plgpu.wait_load_tmem()
            make_room()

        def step(n: jax.Array, pattern: Pattern | None, terms: Terms) -> Terms:
            plgpu.barrier_wait(memory.has_dots)
            derivative = self.derivative(me, n, me.whole(n), pattern, terms)
            found = derivative.recompute(memory.qk().cut(first, count).load(self.layout))
            plgpu.wait_load_tmem()
            memory.weights(me.number).store(derivative.dropped(found))
            plgpu.commit_tmem()
            plgpu.barrier_arrive(memory.has_weights)

            lax.cond(n > 0, lambda: self._end_step(me, n - 1, took_d_query), make_room)

            plgpu.barrier_wait(memory.has_d_weights)
            dp = TmemSlice(memory.d_weights_or_d_query, first, count).load(self.layout)
            d_qk, terms = derivative.pull_back(found, dp)
            own_part(d_dots_buffer[0], me.own).store(d_qk.astype(self.shapes.dtype))
            plgpu.wait_load_tmem()
            plgpu.commit_smem()  # It also orders the reads of the statistics before their refill.
            plgpu.barrier_arrive(memory.has_d_dots)
            dense_bias.release(me.pipe, me.biases, n)
            return terms

        terms = for_each_tile(me.steps, me.pattern, step, terms)
        sums = [TmemSlice.of(x, me.part, CONSUMERS) for x in (memory.d_key, memory.d_value)]

        def load() -> list[jax.Array]:
            self._end_step(me, me.steps.total - 1, lambda: None)
            found = [x.load(self.layout) for x in sums]
            plgpu.wait_load_tmem()
            return found

        nothing = lambda: [zeros((LANES, x.size), self.layout) for x in sums]
        d_key, d_value = lax.cond(me.steps.total > 0, load, nothing)
        return DkvSums(d_key, d_value, terms)

    def _end_step(self, me: DkvConsumer, n: Index, when_loaded: Callable[[], None]) -> None:
        """Waits for a step's last products, and adds this consumer's half of its dQ."""
        memory: TensorMemory = me.scratch.exchange
        plgpu.barrier_wait(memory.used_d_dots)
        result, staging = me.results.d_query, me.scratch.staging
        if result is None or staging is None:
            when_loaded()
            return
        tile, half = me.whole(n), self.shapes.key_features // CONSUMERS
        # dP waits for the loads, so they all go first if there are registers for that.
        width = half if self.shapes.is_plain else staging.shape[2]
        for start in range(0, half, width):
            first = me.part * half + start
            piece = TmemSlice(memory.d_weights_or_d_query, first, width).load(ROW_LAYOUT)
            if start + width == half:
                when_loaded()
            piece = plgpu.layout_cast(piece, ROW_LAYOUT(4))  # 16 bytes a thread, for the banks.
            at = *tile.owner[:-1], tile.start[1]
            result.store(at, tile.owner[-1], piece, staging[me.number], first, add=True)
