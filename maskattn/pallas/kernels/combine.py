"""Split-KV's second kernel: a softmax in which each split is one key, and its output the value.

It adds a row's splits in their order, so its bits do not depend on the shape of the batch.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index, broadcast_index, cdiv, udivmod
from maskattn._base.records import maybe, record
from maskattn._math import guard
from maskattn._math.softmax import OnlineSoftmax, SoftmaxMode, broadcast_rows
from maskattn._problem.coordinates import Coordinates
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.parts import launch, pipeline
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.matmul import Matmul
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import LAYOUT, ROWS, Ref, RegisterTile, SideInput, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer

_ROW_BYTES = 128  # That a block sums, at most.
_MOST_STAGES = 8


@record
class SplitOutputs:
    """What the splits leave. Slots and columns that no split has hold anything."""

    output: GmemArray  # `[slot, head, row, 1, feature]`, each normalised by its own sum.
    row_max: Ref  # `[*batch, head, row, split]`, like the next.
    row_sum: Ref
    places: Ref  # `[*batch, 2]`: an entry's first slot, and how many splits it has.


@record
class DecodeOutputs:
    output: GmemArray  # `[*batch, head, row, 1, feature]`.
    rows: tuple[Ref, ...]  # The log-sum-exp and any `max_logit`, each `[*batch, head, row]`.

    def store_rows(self, at: tuple[object, ...], softmax: OnlineSoftmax) -> None:
        for ref, statistic in zip(self.rows, (softmax.lse, softmax.max_logit)):
            mosaic.store_uncoalesced(ref.at[at], statistic())


class _Inputs(NamedTuple):
    parts: SplitOutputs
    sinks: SideInput | None
    failed: SideInput | None


class _Scratch(NamedTuple):
    parts: Stages
    staging: SmemBuffer | None


@dataclasses.dataclass(frozen=True)
class CombineKernel:
    """`features` are padded. With `is_staged`, the output leaves through shared memory."""

    gpu: Gpu
    matmul: Matmul
    mode: SoftmaxMode
    features: int
    is_staged: bool
    with_max_logit: bool

    def __call__(
        self,
        parts: SplitOutputs,
        sinks: SideInput | None,
        failed: SideInput | None,
        rows: int,
        size: int,
    ) -> DecodeOutputs:
        """For so many real `rows`, of `size` real features."""
        *owners, padded, splits = parts.row_max.shape
        dtype, has_panels = parts.output.data.dtype, parts.output.data.ndim == 4
        width = math.gcd(self.features, _ROW_BYTES // dtype.itemsize)
        room = lambda count: SmemBuffer.of((count, ROWS, width), dtype, width, panels=has_panels)
        stages = Stages.of(self.gpu, 1, room(min(splits // 2, _MOST_STAGES)))
        scratch = _Scratch(stages, room(1) if self.is_staged else None)
        shape = *owners, rows, 1, size
        results = DecodeOutputs(
            GmemArray.result(self.gpu, shape, dtype, ROWS, self.features, scratch.staging),
            (jax.ShapeDtypeStruct((*owners, padded), jnp.float32),) * (1 + self.with_max_logit),
        )
        scheduler = Scheduler((*owners,), cdiv(rows, ROWS) * (self.features // width), 1)

        def body(inputs: _Inputs, results: DecodeOutputs, scratch: _Scratch) -> None:
            plan = lambda item: self._work(inputs, results, scratch, item)
            pipeline.run_single_warpgroup(self.gpu, self.matmul, scheduler, plan)

        arguments = _Inputs(parts, sinks, failed), results, scratch
        return launch.launch(
            self.gpu, "combine", body, arguments, scheduler, warpgroups=1, approximate=True
        )

    def _work(
        self, inputs: _Inputs, results: DecodeOutputs, scratch: _Scratch, item: WorkItem
    ) -> WorkPlan:
        parts, (*batch, head), width = inputs.parts, item.owner, scratch.parts.buffer.shape[2]
        first_slot, count = (parts.places[(*batch, n)] for n in (0, 1))
        row, strip = udivmod(item.row, self.features // width)
        row, feature = row * ROWS, strip * width
        rows = *item.owner, span(row, ROWS)

        def copies(step: Index, slot: Index) -> list[Copy]:
            source = parts.output.window((first_slot + step, head, row), 0, feature, (ROWS, width))
            return [(source, scratch.parts.buffer[slot].ref(for_copy=True))]

        outputs = Stream(scratch.parts, copies)

        def consume(pipe: Pipeline, _: Index) -> None:
            load = lambda ref: plgpu.load(ref, layout=LAYOUT, optimized=False)
            maxima, sums = load(parts.row_max.at[rows]), load(parts.row_sum.at[rows])
            split = plgpu.broadcasted_iota(jnp.int32, maxima.shape, 1, layout=LAYOUT)
            maxima = jnp.where(split < count, maxima, guard.initial_row_max(jnp.float32))
            largest = maxima.max(1)
            weights = jnp.where(split < count, sums, 0.0)
            weights *= self.mode.exp(maxima - broadcast_rows(largest, maxima))

            def add(n: jax.Array, accumulator: jax.Array) -> jax.Array:
                weight = jnp.where(split == n, weights, 0.0).sum(1)
                output = load(scratch.parts.buffer[pipe.wait(outputs, n)].ref())
                pipe.release(outputs, n)
                return accumulator + broadcast_rows(weight, accumulator) * output.astype(
                    jnp.float32
                )

            accumulator = lax.fori_loop(jnp.int32(0), count, add, zeros((ROWS, width)))
            tile = RegisterTile(item.owner, (row, 0), (ROWS, width), Coordinates(None, False))
            row_sum = weights.sum(1)
            if inputs.failed is not None:
                failed = inputs.failed.data[broadcast_index(item.owner, inputs.failed.data.shape)]
                row_sum += jnp.where(failed, jnp.float32(jnp.nan), 0)
            softmax = OnlineSoftmax(largest, row_sum, self.mode)
            output = softmax.finish(accumulator, maybe(tile.per_row, inputs.sinks))
            staging = maybe(lambda x: x[0], scratch.staging)
            results.output.store((*item.owner, row), 0, output, staging, feature)
            pl.when(strip == 0)(lambda: results.store_rows(rows, softmax))

        return WorkPlan([], [outputs], count, consume)
