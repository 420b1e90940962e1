"""The loop of sm100's kernel for dQ alone. It has the forward loop's turns, with dS for weights."""

from __future__ import annotations

import dataclasses
import functools

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dq import DqConsumer, DqInputs, DqKernel, DqOutputs, DqScratch, DqSums
from maskattn.pallas.kernels.gradients import Terms
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.parts.pipeline import WorkPlan
from maskattn.pallas.parts.registers import TALL_LAYOUT, Layout, zeros
from maskattn.pallas.parts.scheduler import WorkItem
from maskattn.pallas.parts.side_inputs import for_each_tile


@dataclasses.dataclass(frozen=True)
class Tcgen05DqKernel(DqKernel):
    has_issuer = True

    @property
    def layout(self) -> Layout:
        return TALL_LAYOUT

    def scratch(self) -> DqScratch:
        turns = TmemPingPong.of(2, self.tiles.keys, self.shapes.key_features, self.shapes.dtype)
        return DqScratch(tuple(x.issued() for x in super().scratch().stages), turns)

    def init_barriers(self, scratch: DqScratch) -> None:
        scratch.turns.init_barriers()

    def plan(
        self, inputs: DqInputs, results: DqOutputs, scratch: DqScratch, item: WorkItem
    ) -> WorkPlan:
        work = super().plan(inputs, results, scratch, item)
        (query, d_output), (value, key) = work.resident, work.streams
        pairs = (query, key), (d_output, value)
        return work._replace(issue=functools.partial(scratch.turns.issue, pairs, key))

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
