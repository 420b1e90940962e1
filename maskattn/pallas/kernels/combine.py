"""Split-KV's second kernel: a softmax in which each split is one key, and its output the value.

It adds a row's splits in a fixed order, so its bits do not depend on the shape of the batch.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, broadcast_index, cdiv, udivmod
from maskattn._base.records import maybe, record
from maskattn._math import guard
from maskattn._math.softmax import OnlineSoftmax, SoftmaxMode, broadcast_rows
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.problem import Problem
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.forward import ForwardOutputs
from maskattn.pallas.parts import launch, pipeline, registers
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.matmul import Matmul
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import LAYOUT, ROWS, Ref, RegisterTile, SideInput, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer

_ROW_BYTES = 128  # A thread block sums one feature slice of O, at most this wide.
_MAX_STAGES = 8


@record
class SplitOutputs:
    """The decode kernel's partial results. Elements that belong to no split are uninitialised."""

    output: GmemArray  # `[split id, head, row, 1, feature]`, normalised within each split.
    row_max: Ref  # `[*batch, head, row, split]`.
    row_sum: Ref  # `[*batch, head, row, split]`.
    id_spans: Ref  # `[*batch, 2]`: a batch entry's first split id, and its number of splits.


type _Inputs = tuple[SplitOutputs, SideInput | None, Any]  # With the sinks and `Problem.failed`.
type _Scratch = tuple[Stages, SmemBuffer | None]  # For the splits' outputs, and to stage O.


@dataclasses.dataclass(frozen=True)
class CombineKernel:
    gpu: Gpu
    matmul: Matmul
    mode: SoftmaxMode
    features: int  # V's padded head size.
    is_staged: bool  # Whether O is stored through SMEM.

    def __call__(
        self, problem: Problem, splits: SplitOutputs, sinks: SideInput | None, statistics: Any
    ) -> ForwardOutputs:
        """`problem` is GQA-packed. `statistics` has the shapes of the lse and any `max_logit`."""
        owners, dtype = (*problem.batch, problem.heads), splits.output.data.dtype
        width = math.gcd(self.features, _ROW_BYTES // dtype.itemsize)
        panels = splits.output.data.ndim == 4
        buffer = lambda count: SmemBuffer.of((count, ROWS, width), dtype, width, panels=panels)
        stages = Stages.of(self.gpu, 1, buffer(min(splits.row_max.shape[-1] // 2, _MAX_STAGES)))
        staging = buffer(1) if self.is_staged else None
        shape = *owners, problem.queries, 1, problem.head_sizes[1]
        output = GmemArray.result(self.gpu, shape, dtype, ROWS, self.features, staging)
        scheduler = Scheduler(owners, cdiv(problem.queries, ROWS) * (self.features // width), 1)

        def body(inputs: _Inputs, outputs: ForwardOutputs, scratch: _Scratch) -> None:
            plan = lambda item: self._plan(inputs, outputs, scratch, item)
            pipeline.run_single_warpgroup(self.gpu, self.matmul, scheduler, plan)

        inputs = splits, sinks, registers.as_side_inputs(problem.failed, key_major=False)
        arguments = inputs, ForwardOutputs(output, statistics), (stages, staging)
        return launch.launch(
            self.gpu, "combine", body, arguments, scheduler, warpgroups=1, approximate=True
        )

    def _plan(
        self, inputs: _Inputs, outputs: ForwardOutputs, scratch: _Scratch, item: WorkItem
    ) -> WorkPlan:
        (splits, sinks, failed), (stages, staging) = inputs, scratch
        (*batch, head), width = item.owner, stages.buffer.shape[2]
        first_id, count = (splits.id_spans[(*batch, n)] for n in (0, 1))
        row, feature_slice = udivmod(item.row, self.features // width)
        row, feature = row * ROWS, feature_slice * width
        rows = *item.owner, span(row, ROWS)

        def copies(step: Index, stage: Index) -> list[Copy]:
            source = splits.output.window((first_id + step, head, row), 0, feature, (ROWS, width))
            return [(source, stages.buffer[stage].ref(for_copy=True))]

        partial_outputs = Stream(stages, copies)

        def consume(pipe: Pipeline, _: Index) -> None:
            load = lambda ref: plgpu.load(ref, layout=LAYOUT, optimized=False)
            maxima, sums = load(splits.row_max.at[rows]), load(splits.row_sum.at[rows])
            split = plgpu.broadcasted_iota(jnp.int32, maxima.shape, 1, layout=LAYOUT)
            maxima = jnp.where(split < count, maxima, guard.initial_row_max(jnp.float32))
            row_max = maxima.max(1)
            weights = jnp.where(split < count, sums, 0.0)
            weights *= self.mode.exp(maxima - broadcast_rows(row_max, maxima))

            def add_split(n: jax.Array, o: jax.Array) -> jax.Array:
                weight = jnp.where(split == n, weights, 0.0).sum(1)
                partial_o = load(stages.buffer[pipe.wait(partial_outputs, n)].ref())
                pipe.release(partial_outputs, n)
                return o + broadcast_rows(weight, o) * partial_o.astype(jnp.float32)

            o = lax.fori_loop(jnp.int32(0), count, add_split, zeros((ROWS, width)))
            tile = RegisterTile(item.owner, (row, 0), (ROWS, width), Coordinates(None, False))
            row_sum = weights.sum(1)
            if failed is not None:
                has_failed = failed.data[broadcast_index(item.owner, failed.data.shape)]
                row_sum += jnp.where(has_failed, jnp.float32(jnp.nan), 0)
            softmax = OnlineSoftmax(row_max, row_sum, self.mode)
            o = softmax.finish(o, maybe(tile.per_row, sinks))
            outputs.output.store((*item.owner, row), 0, o, maybe(lambda x: x[0], staging), feature)
            pl.when(feature_slice == 0)(lambda: outputs.store_statistics(rows, softmax))

        return WorkPlan([], [partial_outputs], count, consume)
