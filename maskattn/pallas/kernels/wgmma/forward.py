"""The H100's forward main loop: FlashAttention-3's warp specialization and ping-pong.

On the no-loop grid, each thread block takes one work item: a tile of queries of one head. (On the
persistent grid it takes several in turn.) A producer warpgroup loads Q, K and V by TMA, as
`ForwardKernel.plan` declares. Each consumer warpgroup has 64 queries, and runs:

    m, l, O = lowest finite float, 0, 0      # The guard: exp(-inf - m) is 0, never NaN.
    m, l, P = online softmax of mask(Q K[0]^T)
    for n in the other K/V tiles that the mask does not leave empty:
        wait for this consumer's turn
        issue S = Q K[n]^T and O += P V[n - 1], and signal the next consumer
        wait for S;  m, l, P, rescale = online softmax of mask(S)     # Overlaps the matmuls.
        wait for O;  O *= rescale
    O += P V[last]
    O = O / l if l > 0 else 0                # The guard: a fully masked row gives exactly 0.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.forward import (
    ForwardConsumer,
    ForwardKernel,
    ForwardScratch,
    SoftmaxAndO,
)
from maskattn.pallas.kernels.wgmma.matmul import WgmmaAccumulator
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.matmul import OperandA
from maskattn.pallas.parts.pipeline import THREAD_AXIS
from maskattn.pallas.parts.registers import COLUMNS, ROWS, zeros
from maskattn.pallas.parts.shared_memory import SmemTile, opaque_zero
from maskattn.pallas.parts.side_inputs import for_each_tile

_STAGED_BYTES = 256  # Of each row of O at a time.

type _State = tuple[OnlineSoftmax, OperandA, jax.Array]  # The softmax, the last tile's P, and O.


@dataclasses.dataclass(frozen=True)
class PingPongKernel(ForwardKernel):
    streams_bias = True
    value_lag = 1

    def main_loop(self, me: ForwardConsumer) -> SoftmaxAndO:
        pipe, turn = me.pipe, me.scratch.ping_pong

        def step(n: Index, pattern: Pattern | None, state: _State) -> _State:
            softmax, p, o = state
            k = me.scratch.key.buffer[pipe.stage(me.key, n)]  # The previous step waited for it.
            v, q = me.wait(me.value, n - 1), self._q(me, n)
            plgpu.barrier_wait(turn.at[me.warpgroup])

            def overlapped(qk_acc: WgmmaAccumulator, o_acc: WgmmaAccumulator) -> _State:
                qk_acc.add(q, k.T)
                o_acc.add(p, v)
                is_last = me.warpgroup == self.consumers - 1
                plgpu.barrier_arrive(turn.at[jnp.where(is_last, 0, me.warpgroup + 1)])
                qk = qk_acc.read()
                pipe.release(me.key, n)
                new_softmax, new_p, rescale = me.softmax_step(n, qk, pattern, softmax)
                # ptxas would hoist the wait for PV above the softmax. It cannot hoist it past an
                # mbarrier's polling loop, so the wait for the next K stands in between.
                new_p = lax.optimization_barrier(new_p)
                _wait_for_k(me, n + 1)
                o = o_acc.read()
                pipe.release(me.value, n - 1)
                new_p = limbs.of(new_p, self.shapes.dtype)
                return new_softmax, new_p, o * broadcast_rows(rescale, o)

            return self.matmul.scope(overlapped, me.tile.shape, o)

        def visit_tiles(softmax: OnlineSoftmax, o: jax.Array) -> SoftmaxAndO:
            state = *self._first_tile(me, softmax), o
            softmax, p, o = for_each_tile(me.steps, me.side.pattern, step, state, first=1)
            pipe.release_resident()
            last = me.steps.total - 1
            o = self.matmul(p, me.wait(me.value, last), o)
            pipe.release(me.value, last)
            return softmax.reduce_partial_sums(), o

        def no_tiles() -> SoftmaxAndO:
            pipe.release_resident()
            return start

        softmax = OnlineSoftmax.start(zeros((ROWS,)), me.side.scoring.kernel_softmax_mode())
        start = softmax, zeros((ROWS, self.shapes.value_features))
        softmax, o = lax.cond(me.steps.total > 0, lambda: visit_tiles(*start), no_tiles)
        return softmax, me.normalise(softmax, o)

    def _first_tile(
        self, me: ForwardConsumer, softmax: OnlineSoftmax
    ) -> tuple[OnlineSoftmax, OperandA]:
        """The prologue: QK^T and the softmax, with no PV to overlap."""
        softmax = dataclasses.replace(softmax, row_sum=zeros((ROWS, COLUMNS)))  # Per-thread sums.
        k = me.wait(me.key, 0)
        qk = self.matmul(self._q(me, me.steps.total), k.T)
        me.pipe.release(me.key, 0)
        partial = lambda: me.softmax_step(0, qk, me.side.pattern, softmax)[:2]
        full = lambda: me.softmax_step(0, qk, None, softmax)[:2]
        softmax, p = (
            full() if me.side.pattern is None else lax.cond(me.steps.partial > 0, partial, full)
        )
        _wait_for_k(me, 1)
        return softmax, limbs.of(p, self.shapes.dtype)

    def _q(self, me: ForwardConsumer, varying: Index) -> SmemTile:
        """Where registers are short, Q's addresses are recomputed for each value of `varying`."""
        is_crowded = self.shapes.key_features > 2 * ROWS or self.shapes.clips_queries
        return me.q._replace(stage=opaque_zero(varying)) if is_crowded else me.q

    def scratch(self) -> ForwardScratch:
        key_features, value_features = self.shapes.features
        is_crowded = value_features <= 128 < key_features  # Halving leaves SMEM for 128 keys.
        staging = self.new_staging(ROWS, _STAGED_BYTES // 2 if is_crowded else _STAGED_BYTES)
        barriers = plgpu.Barrier(num_barriers=self.consumers)
        return dataclasses.replace(super().scratch(), staging=staging, ping_pong=barriers)

    def init_barriers(self, scratch: ForwardScratch) -> None:
        """Gives consumer 0 the first turn."""
        is_last = lax.axis_index(THREAD_AXIS) == self.consumers - 1
        pl.when(is_last)(lambda: plgpu.barrier_arrive(scratch.ping_pong.at[0]))


def _wait_for_k(me: ForwardConsumer, step: Index) -> None:
    @pl.when(step < me.steps.total)
    def _() -> None:
        me.pipe.wait(me.key, step)
