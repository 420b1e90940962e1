"""The pass before the backward kernels. It finds each query's delta, and zeroes the sums for dQ."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from maskattn._base import mosaic
from maskattn._base.arrays import Index, pad_to, udivmod
from maskattn._base.records import maybe, record, static
from maskattn._math import limits
from maskattn._math.softmax import SoftmaxMode
from maskattn._problem.problem import VjpInputs, compute_delta
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, WorkPlan
from maskattn.pallas.parts.registers import ROWS, Ref, load_along, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer


@record
class PreprocessInputs:
    factors: tuple[GmemArray, ...]  # The output and its cotangent.
    guarded_lse: Ref
    d_lse: Ref
    mode: SoftmaxMode = static()


@record
class PreprocessOutputs:
    statistics: Ref  # `[*batch, head, block of queries, :]`: the normalisers, then the deltas.
    d_query: GmemArray | None


@record
class PreprocessScratch:
    factors: tuple[Stages, ...]
    staging: SmemBuffer | None


@dataclasses.dataclass(frozen=True)
class PreprocessKernel(Kernel[PreprocessInputs, PreprocessOutputs, PreprocessScratch]):
    """`tiles.queries` is a block of the statistics. Zeros leave through a `staging` like this."""

    _: dataclasses.KW_ONLY
    staging: SmemBuffer | None

    def __call__(
        self, cotangent: VjpInputs, mode: SoftmaxMode, d_query: GmemArray | None
    ) -> PreprocessOutputs:
        """The normalisers come out as exponents of `mode`. `d_query` is room for its sums."""
        *owners, queries = cotangent.guarded_lse.shape
        block, scratch = self.tiles.queries, self.scratch()
        blocks = -(-queries // block)
        arrays = zip((cotangent.output, cotangent.d_output), scratch.factors, strict=True)
        inputs = PreprocessInputs(
            tuple(GmemArray.of(self.gpu, x, stages.buffer) for x, stages in arrays),
            pad_to(cotangent.guarded_lse, -1, blocks * block, jnp.inf),
            maybe(lambda x: pad_to(x, -1, blocks * block), cotangent.d_lse),
            mode,
        )
        results = PreprocessOutputs(
            jax.ShapeDtypeStruct((*owners, blocks, 2 * block), jnp.float32), d_query
        )
        scheduler = Scheduler((*owners,), blocks * block // ROWS, 1)
        return self.launch("preprocess", inputs, results, None, scheduler, zeroes=False)

    def scratch(self) -> PreprocessScratch:
        shapes = self.shapes
        shape, panels = (1, ROWS, shapes.value_features), shapes.clips_queries
        stages = Stages.of(
            self.gpu, 1, SmemBuffer.of(shape, shapes.dtype, MAX_SWIZZLE, panels=panels)
        )
        return PreprocessScratch((stages, stages), self.staging)

    def plan(
        self,
        inputs: PreprocessInputs,
        results: PreprocessOutputs,
        scratch: PreprocessScratch,
        item: WorkItem,
    ) -> WorkPlan:
        batch, head, first = item.owner[:-1], item.owner[-1], item.row * ROWS
        # cp.async does not clip, and the last block of the statistics may end past its tiles.
        last = -(-inputs.factors[0].shape[-3] // ROWS) - 1
        place = lambda _: (jnp.minimum(item.row, last), head)
        streams = [stream(s, x, batch, place) for s, x in zip(scratch.factors, inputs.factors)]

        def consume(pipe: Pipeline, _: Index) -> None:
            if results.d_query is not None:
                staging = maybe(lambda x: x[0].cut(0, 0, ROWS), scratch.staging)
                nothing = zeros((ROWS, self.shapes.key_features))
                results.d_query.store((*batch, first), head, nothing, staging)
            per_row = lambda ref: load_along(0, ref.at[(*item.owner, span(first, ROWS))])
            guarded_lse, d_lse = per_row(inputs.guarded_lse), maybe(per_row, inputs.d_lse)
            output, d_output = (x.stages.buffer[pipe.wait(x, 0)] for x in streams)
            along, width = zeros((ROWS,)), output.buffer.width
            d_size = along if d_lse is None else jnp.abs(d_lse)
            for start in range(0, output.shape[1], width):
                a, b = (x.cut(1, start, width).load() for x in (output, d_output))
                a, b = a.astype(jnp.float32), b.astype(jnp.float32)
                along += (a * b).sum(axis=1)
                d_size += jnp.abs(b).sum(axis=1)
            # Weights from a coarse log-sum-exp are wrong, which matters if there is a cotangent.
            is_wrong = limits.is_lse_too_large(guarded_lse, self.shapes.dtype) & (d_size != 0)
            guarded_lse = jnp.where(is_wrong, jnp.nan, guarded_lse)
            block, row = udivmod(first, self.tiles.queries)
            found = inputs.mode.from_logit(guarded_lse), compute_delta(along, guarded_lse, d_lse)
            for which, x in enumerate(found):
                at = *item.owner, block, span(which * self.tiles.queries + row, ROWS)
                mosaic.store_uncoalesced(results.statistics.at[at], x)

        return WorkPlan([], streams, 1, consume)
