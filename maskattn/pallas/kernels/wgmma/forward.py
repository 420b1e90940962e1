"""The H100's forward main loop: FlashAttention-3's warp specialization and ping-pong.

On the no-loop grid, each thread block takes one work item: a tile of queries of one head. (On the
persistent grid it takes several in turn.) A producer warpgroup loads Q, K and V by TMA, as
`ForwardKernel.plan` declares. Each consumer warpgroup has 64 queries, and runs:

    m, l, O = lowest finite float, 0, 0      # The guard: exp(-inf - m) is 0, never NaN.
    m, l, P = online softmax of mask(Q K[0]^T)
    for n in 1 ... last:
        wait for this consumer's turn
        issue S = Q K[n]^T and O += P V[n - 1], and signal the next consumer
        wait for S;  m, l, P, rescale = online softmax of mask(S)     # Overlaps the matmuls.
        wait for O;  O *= rescale
    O += P V[last]
    O = O / l if l > 0 else 0                # The guard: a fully masked row gives exactly 0.

K[n] and V[n] are the tiles that the mask does not leave empty, partial tiles first. If there are
none, only the first and last lines run. mask() includes the score terms.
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

_STAGED_BYTES = 256  # The epilogue stages this much of each row of O at a time.

type _State = tuple[OnlineSoftmax, OperandA, jax.Array]  # With the previous tile's P, and O.


@dataclasses.dataclass(frozen=True)
class PingPongKernel(ForwardKernel):
    streams_bias = True
    value_lag = 1

    def main_loop(self, wg: ForwardConsumer) -> SoftmaxAndO:
        pipe, turn = wg.pipe, wg.scratch.ping_pong

        def step(n: Index, pattern: Pattern | None, state: _State) -> _State:
            softmax, p, o = state
            k = wg.scratch.key.buffer[pipe.stage(wg.key, n)]  # The previous step waited for it.
            v, q = wg.wait(wg.value, n - 1), self._q(wg, n)
            plgpu.barrier_wait(turn.at[wg.number])

            def overlapped(qk_acc: WgmmaAccumulator, o_acc: WgmmaAccumulator) -> _State:
                qk_acc.add(q, k.T)
                o_acc.add(p, v)
                is_last = wg.number == self.consumers - 1
                plgpu.barrier_arrive(turn.at[jnp.where(is_last, 0, wg.number + 1)])
                qk = qk_acc.read()
                pipe.release(wg.key, n)
                new_softmax, new_p, rescale = wg.softmax_step(n, qk, pattern, softmax)
                # ptxas would hoist the wait for PV above the softmax. It cannot hoist it past an
                # mbarrier's polling loop, so the wait for the next K stands in between.
                new_p = lax.optimization_barrier(new_p)
                _wait_for_k(wg, n + 1)
                o = o_acc.read()
                pipe.release(wg.value, n - 1)
                p_operand = limbs.of(new_p, self.shapes.dtype)
                return new_softmax, p_operand, o * broadcast_rows(rescale, o)

            return self.matmul.scope(overlapped, wg.tile.shape, o)

        def visit_tiles(softmax: OnlineSoftmax, o: jax.Array) -> SoftmaxAndO:
            state = *self._first_tile(wg, softmax), o
            softmax, p, o = for_each_tile(wg.steps, wg.side.pattern, step, state, first=1)
            pipe.release_resident()
            last = wg.steps.total - 1
            o = self.matmul(p, wg.wait(wg.value, last), o)
            pipe.release(wg.value, last)
            return softmax.reduce_partial_sums(), o

        def no_tiles() -> SoftmaxAndO:
            pipe.release_resident()
            return start

        softmax = OnlineSoftmax.start(zeros((ROWS,)), wg.side.scoring.kernel_softmax_mode())
        start = softmax, zeros((ROWS, self.shapes.value_features))
        softmax, o = lax.cond(wg.steps.total > 0, lambda: visit_tiles(*start), no_tiles)
        return softmax, wg.normalise(softmax, o)

    def _first_tile(
        self, wg: ForwardConsumer, softmax: OnlineSoftmax
    ) -> tuple[OnlineSoftmax, OperandA]:
        """The prologue: QK^T and the softmax, with no PV to overlap."""
        softmax = dataclasses.replace(softmax, row_sum=zeros((ROWS, COLUMNS)))  # Per-thread sums.
        k = wg.wait(wg.key, 0)
        qk = self.matmul(self._q(wg, wg.steps.total), k.T)
        wg.pipe.release(wg.key, 0)
        partial = lambda: wg.softmax_step(0, qk, wg.side.pattern, softmax)[:2]
        full = lambda: wg.softmax_step(0, qk, None, softmax)[:2]
        softmax, p = (
            full() if wg.side.pattern is None else lax.cond(wg.steps.partial > 0, partial, full)
        )
        _wait_for_k(wg, 1)
        return softmax, limbs.of(p, self.shapes.dtype)

    def _q(self, wg: ForwardConsumer, traced: Index) -> SmemTile:
        """Q. If holding its addresses would spill, they depend on `traced`, to stop hoisting."""
        would_spill = self.shapes.key_features > 128 or self.shapes.clips_queries
        return wg.q._replace(stage=opaque_zero(traced)) if would_spill else wg.q

    def scratch(self) -> ForwardScratch:
        key_features, value_features = self.shapes.features
        lacks_smem = value_features <= 128 < key_features  # Halving leaves room for 128 keys.
        staging = self.new_staging(ROWS, _STAGED_BYTES // 2 if lacks_smem else _STAGED_BYTES)
        barriers = plgpu.Barrier(num_barriers=self.consumers)
        return dataclasses.replace(super().scratch(), staging=staging, ping_pong=barriers)

    def init_barriers(self, scratch: ForwardScratch) -> None:
        """Gives consumer 0 the first turn."""
        is_last = lax.axis_index(THREAD_AXIS) == self.consumers - 1
        pl.when(is_last)(lambda: plgpu.barrier_arrive(scratch.ping_pong.at[0]))


def _wait_for_k(wg: ForwardConsumer, step: Index) -> None:
    @pl.when(step < wg.steps.total)
    def _() -> None:
        wg.pipe.wait(wg.key, step)
