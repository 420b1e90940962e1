"""The kernel that runs before the backward kernels.

Each thread block takes 64 queries:

    zero their float32 dQ accumulator, if the dK/dV kernel is fused
    store lse, in the units of the kernels' exp2
    store delta = rowsum(O * dO) - d_lse    # The guard: 0 in a fully masked row.
"""

import dataclasses

import jax
import jax.numpy as jnp

from maskattn._base import mosaic
from maskattn._base.arrays import Index, cdiv, pad_to, udivmod
from maskattn._base.records import maybe, record
from maskattn._math import limits
from maskattn._math.softmax import SoftmaxMode
from maskattn._problem.backend import VjpInputs, compute_delta
from maskattn._problem.problem import Problem
from maskattn.pallas.kernels.base import Kernel, Tiles, stream
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, WorkPlan
from maskattn.pallas.parts.registers import ROWS, Ref, load_along, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer

type _Inputs = tuple[list[GmemArray], Ref, Ref]  # O and dO, lse, and d_lse or None.
type _Scratch = tuple[list[Stages], SmemBuffer | None]  # O and dO, and dQ's staging buffer.


@record
class Preprocessed:
    statistics: Ref  # `[*batch, head, chunk, :]`: a chunk of queries' lse, then their delta.
    dq: GmemArray | None


def run(dkv: DkvKernel, problem: Problem, cotangent: VjpInputs) -> Preprocessed:
    gpu, shapes, chunk, staging, dq = dkv.gpu, dkv.shapes, dkv.statistics_chunk, None, None
    if dkv.fused:
        shape, staging = (*cotangent.batch, *problem.query.shape[-3:]), dkv.dq_staging()
        dq = GmemArray.result(gpu, shape, jnp.float32, chunk, shapes.key_features, staging)
    mode, tiles = problem.scoring.kernel_softmax_mode(), Tiles(chunk, 0, 1)
    kernel = PreprocessKernel(gpu, dkv.matmul, shapes, tiles, mode=mode, staging=staging)
    owners, chunks = cotangent.guarded_lse.shape[:-1], cdiv(problem.queries, chunk)
    buffer = kernel.scratch()[0][0].buffer
    inputs = (
        [GmemArray.of(gpu, x, buffer) for x in (cotangent.output, cotangent.d_output)],
        pad_to(cotangent.guarded_lse, -1, chunks * chunk, jnp.inf),
        maybe(lambda x: pad_to(x, -1, chunks * chunk), cotangent.d_lse),
    )
    outputs = Preprocessed(jax.ShapeDtypeStruct((*owners, chunks, 2 * chunk), jnp.float32), dq)
    scheduler = Scheduler(owners, chunks * chunk // ROWS, 1)
    return kernel.launch("preprocess", inputs, outputs, None, scheduler, zeroes=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreprocessKernel(Kernel[_Inputs, Preprocessed, _Scratch]):
    mode: SoftmaxMode
    staging: SmemBuffer | None

    def scratch(self) -> _Scratch:
        shape, panels = (1, ROWS, self.shapes.value_features), self.shapes.clips_queries
        buffer = SmemBuffer.of(shape, self.shapes.dtype, MAX_SWIZZLE, panels=panels)
        return [Stages.of(self.gpu, 1, buffer)] * 2, self.staging

    def plan(
        self, inputs: _Inputs, outputs: Preprocessed, scratch: _Scratch, item: WorkItem
    ) -> WorkPlan:
        (arrays, lse_ref, d_lse_ref), (stages, staging) = inputs, scratch
        batch, head, first = item.owner[:-1], item.owner[-1], item.row * ROWS
        # cp.async does not clip, and the last chunk of statistics may end past O's last tile.
        place = lambda _: (jnp.minimum(item.row, cdiv(arrays[0].shape[-3], ROWS) - 1), head)
        streams = [stream(s, x, batch, place) for s, x in zip(stages, arrays)]

        def consume(pipe: Pipeline, _: Index) -> None:
            if outputs.dq is not None:
                smem = maybe(lambda x: x[0].cut(0, 0, ROWS), staging)
                dq = zeros((ROWS, self.shapes.key_features))
                outputs.dq.store((*batch, first), head, dq, smem)
            per_row = lambda ref: load_along(0, ref.at[(*item.owner, span(first, ROWS))])
            lse, d_lse = per_row(lse_ref), maybe(per_row, d_lse_ref)
            tiles = [x.stages.buffer[pipe.wait(x, 0)] for x in streams]
            o_dot_do, width = zeros((ROWS,)), tiles[0].buffer.width
            cotangent_norm = o_dot_do if d_lse is None else jnp.abs(d_lse)
            for start in range(0, self.shapes.value_features, width):
                o, do = (x.cut(1, start, width).load() for x in tiles)
                o, do = o.astype(jnp.float32), do.astype(jnp.float32)
                o_dot_do += (o * do).sum(axis=1)
                cotangent_norm += jnp.abs(do).sum(axis=1)
            # Too large an lse makes P inexact, which matters if the row's cotangent is not 0.
            is_inexact = limits.is_lse_too_large(lse, self.shapes.dtype) & (cotangent_norm != 0)
            lse = jnp.where(is_inexact, jnp.nan, lse)
            chunk, row = udivmod(first, self.tiles.queries)
            statistics = self.mode.from_logit(lse), compute_delta(o_dot_do, lse, d_lse)
            for which, x in enumerate(statistics):
                at = *item.owner, chunk, span(which * self.tiles.queries + row, ROWS)
                mosaic.store_uncoalesced(outputs.statistics.at[at], x)

        return WorkPlan([], streams, 1, consume)
