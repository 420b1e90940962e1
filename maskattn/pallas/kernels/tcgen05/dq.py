"""The loop of sm100's kernel for dQ alone. It has the forward loop's turns, with dS for weights."""

from __future__ import annotations

import dataclasses

import jax

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dq import DqConsumer, DqKernel, DqScratch, DqSums
from maskattn.pallas.kernels.gradients import Terms
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.parts.registers import TALL_LAYOUT, Layout, zeros
from maskattn.pallas.parts.side_inputs import for_each_tile


@dataclasses.dataclass(frozen=True)
class Tcgen05DqKernel(IssuerKernel, DqKernel):
    @property
    def layout(self) -> Layout:
        return TALL_LAYOUT

    def scratch(self) -> DqScratch:
        turns = TmemPingPong.of(2, self.tiles.keys, self.shapes.key_features, self.shapes.dtype)
        return DqScratch(tuple(released_by_issuer(x) for x in super().scratch().stages), turns)

    def init_barriers(self, scratch: DqScratch) -> None:
        scratch.turns.init_barriers()

    def issue(self, scratch: DqScratch, pipe: IssuerPipeline, steps: jax.Array) -> None:
        (query, d_output), (value, key) = pipe.work.resident, pipe.work.streams
        scratch.turns.issue([(query, key), (d_output, value)], key, steps, pipe)

    def main_loop(self, rows: DqConsumer, sums: Terms) -> DqSums:
        turns: TmemPingPong = rows.scratch.turns

        def step(n: Index, pattern: Pattern | None, sums: Terms) -> Terms:
            derivative = rows.derivative(n, pattern, sums)
            qk, dp = turns.load_products(rows.consumer, self.layout)
            d_qk, sums = derivative.pull_back(derivative.recompute(qk), dp)
            turns.store_operand(rows.consumer, n, d_qk)
            return sums

        sums = for_each_tile(rows.steps, rows.pattern, step, sums)
        nothing = zeros(rows.factors.scored.shape, self.layout)
        return turns.load_accumulator(rows.consumer, rows.steps.total, nothing, self.layout), sums
