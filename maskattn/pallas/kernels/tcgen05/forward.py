"""The forward loop of sm100, where the softmax takes longer than the products."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.forward import (
    ForwardConsumer,
    ForwardKernel,
)
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.kernels.tcgen05.tensor_memory import LANES, TmemSlice
from maskattn.pallas.parts.registers import ROW_LAYOUT, TALL_LAYOUT, Layout, SideInput, spread
from maskattn.pallas.parts.shared_memory import opaque_zero
from maskattn.pallas.parts.side_inputs import SideInputs, for_each_tile

_STAGED_BYTES = 128  # Of a row of the output at a time.
_RESCALED = 16  # Features at a time.


@dataclasses.dataclass(frozen=True)
class Tcgen05ForwardKernel(IssuerKernel, ForwardKernel):
    """A rescale is a round trip to tensor memory, so it waits until a weight would pass 256."""

    streams_bias = True
    slack = math.log(256)

    @property
    def layout(self) -> Layout:
        """A thread with a whole row needs no shuffles, but would load every column's operands."""
        return ROW_LAYOUT if self.shapes.is_plain else TALL_LAYOUT

    @property
    def value_lag(self) -> int:
        return 1

    def scratch(self) -> forward.ForwardScratch:
        shapes, scratch = self.shapes, super().scratch()
        return dataclasses.replace(
            scratch,
            query=released_by_issuer(scratch.query),
            key=released_by_issuer(scratch.key),
            value=released_by_issuer(scratch.value),
            staging=self.output_staging(LANES, _STAGED_BYTES),
            turns=TmemPingPong.of(1, self.tiles.keys, shapes.value_features, shapes.dtype),
        )

    def init_barriers(self, scratch: forward.ForwardScratch) -> None:
        scratch.turns.init_barriers()

    def issue(
        self, scratch: forward.ForwardScratch, pipe: IssuerPipeline, steps: jax.Array
    ) -> None:
        (query,), (key, value, *_) = pipe.work.resident, pipe.work.streams
        scratch.turns.issue([(query, key)], value, steps, pipe)

    def main_loop(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax, accumulator: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array]:
        turns: TmemPingPong = rows.scratch.turns

        def step(n: Index, pattern: Pattern | None, softmax: OnlineSoftmax) -> OnlineSoftmax:
            (qk,) = turns.load_products(rows.consumer, self.layout)
            softmax, weights, rescale = self.softmax_step(rows, n, pattern, qk, softmax)
            weights = lax.optimization_barrier(weights)  # Or dropout's flags would spill.
            turns.store_operand(
                rows.consumer, n, weights, functools.partial(self._rescale, n, rescale)
            )
            return softmax

        if self.with_max_logit:
            softmax = dataclasses.replace(softmax, exact_max=softmax.row_max)
        softmax = for_each_tile(rows.steps, rows.pattern, step, softmax)
        return softmax, turns.load_accumulator(
            rows.consumer, rows.steps.total, accumulator, self.layout
        )

    def finish(
        self,
        rows: ForwardConsumer,
        softmax: OnlineSoftmax,
        accumulator: jax.Array,
        side: SideInputs,
        sinks: SideInput | None,
    ) -> jax.Array:
        output = super().finish(rows, softmax, accumulator, side, sinks)
        if self.layout is not ROW_LAYOUT:
            return output
        # Only stores of 16 bytes a thread avoid bank conflicts.
        return plgpu.layout_cast(output.astype(self.shapes.dtype), ROW_LAYOUT(8))

    def _rescale(self, step: Index, factor: jax.Array, total: TmemSlice) -> None:
        """A row whose maximum has stayed is multiplied by 1, and so keeps its bits."""

        @pl.when(mosaic.any_differs(factor, 1, self.layout.reduce(1)))
        def _() -> None:
            # The compiler would unroll known bounds, into much code that seldom runs.
            @pl.loop(opaque_zero(step), total.size // _RESCALED)
            def _(n: jax.Array) -> None:
                piece = total.cut(n * _RESCALED, _RESCALED)
                x = piece.load(self.layout)
                plgpu.wait_load_tmem()
                piece.store(x * spread(0, factor, x.shape, self.layout))
