"""sm100's dK/dV kernel, after FlashAttention-4's backward pass.

A work item is a tile of 128 keys. In the no-loop grid a thread block takes one item; in the
persistent grid, several in turn. One warp issues all matmuls, into TMEM. Each of two consumers has
half of a tile's queries, and half of the features of dK, dV and dQ.

    for each tile n of Q and dO that the mask leaves, partial tiles first:
        the consumers                     meanwhile, the tensor cores
        P = exp(QK^T - lse)               dK += dS^T Q and dQ = dS K, for tile n - 1
        add tile n - 1's dQ to GMEM       dV += P^T dO, then dP = dO V^T
        dS = P * (dP - delta)             QK^T for tile n + 1

`main_loop` is the left column, and `issue` the right. The guard: a fully masked row has
lse = +inf, so its P is 0.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._base.records import record
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums
from maskattn.pallas.kernels.gradients import TermSums
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.tensor_memory import LANES, TmemSlice, barrier, matrix
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.pipeline import WorkPlan
from maskattn.pallas.parts.registers import ROW_LAYOUT, TALL_LAYOUT, Ref, zeros
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer
from maskattn.pallas.parts.side_inputs import for_each_tile

_DQ_FEATURES = 32  # The most that are stored at a time.
_CROWDED_FEATURES = 192  # If K and V together have more, dO gets one stage fewer, to fit SMEM.


@record
class DkvTmem:
    """dK and dV take half of TMEM, so P overwrites QK^T, and dQ overwrites dP."""

    qk_or_p: Ref
    dp_or_dq: Ref
    dk: Ref
    dv: Ref
    # The mbarriers, in the order in which a step passes them.
    qk_ready: Ref
    p_ready: Ref
    p_consumed: Ref
    dq_loaded: Ref  # The last step's dQ is in registers, so dP may overwrite it.
    dp_ready: Ref
    ds_ready: Ref
    ds_consumed: Ref  # dK and dQ are complete.

    def qk(self) -> TmemSlice:
        qk, _ = self.qk_or_p
        return TmemSlice.of(qk)

    def p(self, consumer: Index) -> TmemSlice:
        """P overwrites only this consumer's QK^T, since the other may still be loading its own."""
        _, p = self.qk_or_p
        own = TmemSlice.of(p, consumer, 2)
        return own.cut(0, own.size // 2)


@dataclasses.dataclass(frozen=True)
class Tcgen05DkvKernel(IssuerKernel, DkvKernel):
    shares_keys, layout = True, TALL_LAYOUT

    def main_loop(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        tmem: DkvTmem = wg.scratch.exchange
        ds_smem, first, queries = wg.scratch.ds, wg.own.start[1], wg.own.shape[1]
        assert ds_smem is not None
        allow_dp = lambda: plgpu.barrier_arrive(tmem.dq_loaded)

        def on_dq_loaded() -> None:
            plgpu.wait_load_tmem()
            allow_dp()

        def step(n: jax.Array, pattern: Pattern | None, term_sums: TermSums) -> TermSums:
            plgpu.barrier_wait(tmem.qk_ready)
            tile = wg.tile_at(n)
            wg.pipe.wait(wg.query, n)
            backward = self.tile_backward(wg, n, tile, pattern, term_sums)
            p = backward.recompute_p(tmem.qk().cut(first, queries).load(self.layout))
            plgpu.wait_load_tmem()
            tmem.p(wg.number).store(backward.after_dropout(p))
            plgpu.commit_tmem()
            plgpu.barrier_arrive(tmem.p_ready)

            lax.cond(n > 0, lambda: self._add_dq(wg, n - 1, on_dq_loaded), allow_dp)

            plgpu.barrier_wait(tmem.dp_ready)
            dp = TmemSlice(tmem.dp_or_dq, first, queries).load(self.layout)
            ds, term_sums = backward.ds(p, dp)
            wg.own_scores(ds_smem[0]).store(ds.astype(self.shapes.dtype))
            plgpu.wait_load_tmem()
            plgpu.commit_smem()  # It also orders the reads of lse and delta before their next load.
            plgpu.barrier_arrive(tmem.ds_ready)
            dense_bias.release(wg.pipe, wg.biases, n)
            return term_sums

        term_sums = for_each_tile(wg.steps, wg.pattern, step, term_sums)
        accumulators = [TmemSlice.of(x, wg.number, self.consumers) for x in (tmem.dk, tmem.dv)]

        def load() -> list[jax.Array]:
            self._add_dq(wg, wg.steps.total - 1, lambda: None)
            loaded = [x.load(self.layout) for x in accumulators]
            plgpu.wait_load_tmem()
            return loaded

        if_no_tiles = lambda: [zeros((LANES, x.size), self.layout) for x in accumulators]
        dk, dv = lax.cond(wg.steps.total > 0, load, if_no_tiles)
        return dk, dv, term_sums

    def _add_dq(self, wg: DkvConsumer, n: Index, on_loaded: Callable[[], None]) -> None:
        """Waits for step `n`'s last matmuls. If fused, adds this consumer's half of dQ to GMEM."""
        tmem: DkvTmem = wg.scratch.exchange
        plgpu.barrier_wait(tmem.ds_consumed)
        gmem, staging = wg.outputs.dq, wg.scratch.staging
        if gmem is None or staging is None:
            return on_loaded()
        tile, half = wg.tile_at(n), self.shapes.key_features // self.consumers
        # dP waits for these loads, so they all precede the stores if there are registers for that.
        width = half if self.shapes.is_plain else staging.shape[2]
        for start in range(0, half, width):
            first = wg.number * half + start
            dq = TmemSlice(tmem.dp_or_dq, first, width).load(ROW_LAYOUT)
            if start + width == half:
                on_loaded()
            dq = plgpu.layout_cast(dq, ROW_LAYOUT(4))  # 16 bytes a thread avoid bank conflicts.
            at = *tile.owner[:-1], tile.start[1]
            gmem.store(at, tile.owner[-1], dq, staging[wg.number], first, add=True)

    def issue(self, scratch: DkvScratch, pipe: IssuerPipeline, steps: jax.Array) -> None:
        query, d_output = pipe.work.streams[:2]
        assert scratch.ds is not None
        tmem: DkvTmem = scratch.exchange
        k, v, ds = scratch.key.buffer[0], scratch.value.buffer[0], scratch.ds[0]
        dp_or_dq, half = TmemSlice.of(tmem.dp_or_dq), self.tiles.queries // self.consumers

        def issue_qk(n: Index) -> None:
            @pl.when(n < steps)
            def _() -> None:
                tmem.qk().mma(k, scratch.query.buffer[pipe.wait(query, n)].T)
                plgpu.tcgen05_commit_arrive(tmem.qk_ready)

        issue_qk(jnp.int32(0))

        @pl.loop(jnp.int32(0), steps)
        def _(n: jax.Array) -> None:
            do = scratch.d_output.buffer[pipe.wait(d_output, n)]
            plgpu.barrier_wait(tmem.p_ready)
            for i in range(self.consumers):
                TmemSlice.of(tmem.dv).mma(tmem.p(i), do.cut(0, i * half, half), add=i > 0 or n > 0)
            plgpu.tcgen05_commit_arrive(tmem.p_consumed)

            plgpu.barrier_wait(tmem.dq_loaded)
            dp_or_dq.mma(v, do.T)
            plgpu.tcgen05_commit_arrive(tmem.dp_ready)
            pipe.release(d_output, n)

            plgpu.barrier_wait(tmem.p_consumed)  # dP keeps the tensor cores busy meanwhile.
            issue_qk(n + 1)

            plgpu.barrier_wait(tmem.ds_ready)
            TmemSlice.of(tmem.dk).mma(ds, scratch.query.buffer[pipe.stage(query, n)], add=n > 0)
            pipe.release(query, n)
            if self.fused:
                dp_or_dq.cut(0, k.shape[1]).mma(ds.T, k)
            plgpu.tcgen05_commit_arrive(tmem.ds_consumed)

        pipe.release_resident()

    def plan(self, *arguments: Any) -> WorkPlan:
        """Q is loaded before dO here, since QK^T runs a tile ahead."""
        plan = super().plan(*arguments)
        d_output, query, *biases = plan.streams
        return plan._replace(streams=[query, d_output, *biases])

    @property
    def streams_bias(self) -> bool:  # type: ignore[override]
        """One transposed load reads all of a bias tile's keys, so they cannot span panels."""
        return not any(x.clips for x in self.shapes.biases)

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        width = math.gcd(MAX_SWIZZLE, queries // 2, *shapes.features)  # One swizzle for all.
        scratch = self.input_scratch(width, stages - (sum(shapes.features) > _CROWDED_FEATURES))
        by_issuer, by_consumers = barrier(), barrier(self.consumers)
        tmem = DkvTmem(
            mosaic.ref_union(matrix(queries), matrix(2 * queries, shapes.dtype)),
            matrix(queries),
            matrix(shapes.key_features),
            matrix(shapes.value_features),
            qk_ready=by_issuer,
            p_ready=by_consumers,
            p_consumed=by_issuer,
            dq_loaded=by_consumers,
            dp_ready=by_issuer,
            ds_ready=by_consumers,
            ds_consumed=by_issuer,
        )
        return dataclasses.replace(
            scratch,
            key=released_by_issuer(scratch.key),
            value=released_by_issuer(scratch.value),
            query=released_by_issuer(scratch.query),
            d_output=released_by_issuer(scratch.d_output),
            ds=SmemBuffer.for_operand((1, keys, queries), shapes.dtype, width),
            staging=self.with_dkv_staging(self.dq_staging()),
            exchange=tmem,
        )

    def dq_staging(self) -> SmemBuffer:
        features = math.gcd(self.shapes.key_features // self.consumers, _DQ_FEATURES)
        shape = self.consumers, LANES, features
        return SmemBuffer.of(shape, jnp.float32, features, panels=self.shapes.clips_queries)
