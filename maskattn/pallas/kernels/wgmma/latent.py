"""Latent attention on sm90: a tile of keys is loaded once, and its first features are the values.

The output of 64 rows and 512 features is too much for one warpgroup's registers. So two consumers
each work out all of the scores, and sum half of the features.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn.pallas.kernels.base import stream
from maskattn.pallas.kernels.combine import DecodeOutputs, SplitOutputs
from maskattn.pallas.kernels.decode import DecodeInputs, DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardScratch
from maskattn.pallas.kernels.splits import Split
from maskattn.pallas.parts.pipeline import Pipeline, Stages, WorkPlan
from maskattn.pallas.parts.registers import ROWS, zeros
from maskattn.pallas.parts.shared_memory import SmemBuffer

CONSUMERS = 2

type _State = tuple[OnlineSoftmax, jax.Array]


@dataclasses.dataclass(frozen=True)
class LatentKernel(DecodeKernel):
    name = "latent"

    @property
    def _features(self) -> int:
        """Of the values that one consumer sums."""
        return self.shapes.value_features // CONSUMERS

    def scratch(self) -> ForwardScratch:
        gpu, shapes, (_, keys, stages) = self.gpu, self.shapes, self.tiles
        width, size = math.gcd(self.width, self._features), shapes.key_features
        query = SmemBuffer.of((1, ROWS, size), shapes.dtype, width, panels=shapes.clips_queries)
        key = SmemBuffer.of((stages, keys, size), shapes.dtype, width)
        runs = keys // math.gcd(keys, shapes.page_size or 0)
        return ForwardScratch(
            Stages.of(gpu, CONSUMERS, query), Stages.of(gpu, CONSUMERS, key, runs)
        )

    def plan(  # type: ignore[override]
        self,
        inputs: DecodeInputs,
        results: SplitOutputs | DecodeOutputs,
        scratch: ForwardScratch,
        item: Split,
    ) -> WorkPlan:
        side, batch, head = inputs.side, item.owner[:-1], item.owner[-1]
        tile = side.first_tile(item.owner, item.row)
        steps, live = self.steps(side, tile, item.row, item), side.live_keys(tile)
        query = stream(scratch.query, inputs.query, batch, lambda _: (item.row, head))
        place = lambda step: (steps.column(step), head)
        key = stream(scratch.key, inputs.key, batch, place, source=inputs.addresses, live=live)

        def consume(pipe: Pipeline, consumer: Index) -> None:
            pattern, scoring = tile.hold((side.pattern, side.scoring))
            own = scratch.query.buffer[0]
            rows = ForwardConsumer(
                tile, steps, pattern, scoring, own, key, key, [], pipe, scratch, consumer
            )
            softmax = OnlineSoftmax.start(zeros((ROWS,)), scoring.kernel_softmax_mode())
            done = self.main_loop(rows, softmax, zeros((ROWS, self._features)))
            self._epilogue(rows, *done, side, results, item)

        return WorkPlan([query], [key], steps.total, consume)

    def main_loop(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax, accumulator: jax.Array
    ) -> _State:
        def step(n: Index, state: _State) -> _State:
            softmax, accumulator = state
            keys = rows.scratch.key.buffer[rows.pipe.wait(rows.key, n)]
            # Or the compiler keeps the addresses of Q's 36 pieces in registers, and spills.
            query = rows.query._replace(stage=lax.optimization_barrier(jnp.int32(0)))
            qk = self.matmul(query, keys.T)
            softmax, weights, rescale = self.softmax_step(rows, n, rows.pattern, qk, softmax)
            values = keys.cut(1, rows.consumer * self._features, self._features)
            accumulator *= broadcast_rows(rescale, accumulator)
            accumulator = self.matmul(self.as_operand(weights), values, accumulator)
            rows.pipe.release(rows.key, n)
            return softmax, accumulator

        # Masking a full tile costs little beside these products, and a second loop would spill.
        total = jnp.int32(rows.steps.total)
        return lax.fori_loop(jnp.int32(0), total, step, (softmax, accumulator))

    def _staging(self, scratch: ForwardScratch) -> None:
        """Shared memory is full, and the other consumer may still be reading the queries."""
