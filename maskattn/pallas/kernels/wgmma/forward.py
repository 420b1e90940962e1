"""The forward loop of sm90, in which the consumers take turns on the tensor cores."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardKernel, ForwardScratch
from maskattn.pallas.parts.matmul import Accumulator, OperandA
from maskattn.pallas.parts.pipeline import THREAD_AXIS
from maskattn.pallas.parts.registers import COLUMNS, ROWS, zeros
from maskattn.pallas.parts.shared_memory import SmemTile, opaque_zero
from maskattn.pallas.parts.side_inputs import for_each_tile

_STAGED_BYTES = 256  # Of a row of the output at a time.

type _State = tuple[
    OnlineSoftmax, OperandA, jax.Array
]  # With the last tile's weights, not yet summed.


@dataclasses.dataclass(frozen=True)
class PingPongKernel(ForwardKernel):
    """A step starts its own product with K and the last tile's with V, and passes the turn on.

    Its softmax then runs beside the second product, and beside those of the other consumers.
    """

    streams_bias = True

    @property
    def value_lag(self) -> int:
        return 1

    def scratch(self) -> ForwardScratch:
        key_features, value_features = self.shapes.features
        is_crowded = value_features <= 128 < key_features  # Half leaves room for 128 keys a tile.
        staging = self.output_staging(ROWS, _STAGED_BYTES // 2 if is_crowded else _STAGED_BYTES)
        turn = plgpu.Barrier(num_barriers=self.consumers)
        return dataclasses.replace(super().scratch(), staging=staging, turns=turn)

    def init_barriers(self, scratch: ForwardScratch) -> None:
        is_last = lax.axis_index(THREAD_AXIS) == self.consumers - 1
        pl.when(is_last)(lambda: plgpu.barrier_arrive(scratch.turns.at[0]))

    def main_loop(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax, accumulator: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array]:
        def visit() -> tuple[OnlineSoftmax, jax.Array]:
            state = *self._first_step(rows, softmax), accumulator
            step = lambda n, pattern, state: self._step(rows, n, pattern, state)
            done, weights, total = for_each_tile(rows.steps, rows.pattern, step, state, first=1)
            rows.pipe.release_resident()
            last = rows.steps.total - 1
            values = rows.scratch.value.buffer[rows.pipe.wait(rows.value, last)]
            total = self.matmul(weights, values, total)
            rows.pipe.release(rows.value, last)
            return done.reduce_partial_sums(), total

        def skip() -> tuple[OnlineSoftmax, jax.Array]:
            rows.pipe.release_resident()
            return softmax, accumulator

        return lax.cond(rows.steps.total > 0, visit, skip)

    def _first_step(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax
    ) -> tuple[OnlineSoftmax, OperandA]:
        softmax = dataclasses.replace(softmax, row_sum=zeros((ROWS, COLUMNS)))
        keys = rows.scratch.key.buffer[rows.pipe.wait(rows.key, 0)]
        qk = self.matmul(self._query(rows, rows.steps.total), keys.T)
        rows.pipe.release(rows.key, 0)
        weigh = lambda pattern: lambda: self.softmax_step(rows, 0, pattern, qk, softmax)[:2]
        if rows.pattern is None:
            softmax, weights = weigh(None)()
        else:
            softmax, weights = lax.cond(rows.steps.partial > 0, weigh(rows.pattern), weigh(None))
        _await_keys(rows, 1)
        return softmax, self.as_operand(weights)

    def _step(
        self, rows: ForwardConsumer, n: Index, pattern: Pattern | None, state: _State
    ) -> _State:
        (softmax, weights, accumulator), pipe, turn = state, rows.pipe, rows.scratch.turns
        keys = rows.scratch.key.buffer[pipe.stage(rows.key, n)]
        values = rows.scratch.value.buffer[pipe.wait(rows.value, n - 1)]
        query = self._query(rows, n)
        plgpu.barrier_wait(turn.at[rows.consumer])

        def body(qk: Accumulator, sums: Accumulator) -> _State:
            qk.add(query, keys.T)
            sums.add(weights, values)
            is_last = rows.consumer == self.consumers - 1
            plgpu.barrier_arrive(turn.at[jnp.where(is_last, 0, rows.consumer + 1)])
            done = qk.read()
            pipe.release(rows.key, n)
            new_softmax, new_weights, rescale = self.softmax_step(rows, n, pattern, done, softmax)
            # ptxas would move the wait for `sums` above the softmax. It cannot move it past the
            # loop of a barrier's wait, so the wait for the next keys stands here.
            new_weights = lax.optimization_barrier(new_weights)
            _await_keys(rows, n + 1)
            total = sums.read()
            pipe.release(rows.value, n - 1)
            return new_softmax, self.as_operand(new_weights), total * broadcast_rows(rescale, total)

        return self.matmul.scope(body, rows.tile.shape, accumulator)

    def _query(self, rows: ForwardConsumer, varying: Index) -> SmemTile:
        """Where registers are short, Q's addresses are worked out anew with each `varying`."""
        is_crowded = self.shapes.key_features > 2 * ROWS or self.shapes.clips_queries
        return rows.query._replace(stage=opaque_zero(varying)) if is_crowded else rows.query


def _await_keys(rows: ForwardConsumer, step: Index) -> None:
    @pl.when(step < rows.steps.total)
    def _() -> None:
        rows.pipe.wait(rows.key, step)
