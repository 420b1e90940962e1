"""The loop of sm100's kernel for dQ alone. It has the forward loop's turns, with dS for weights."""

from __future__ import annotations

import dataclasses
import functools

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dq import Inputs, QueryGradients, Results, Rows, Scratch, Sums
from maskattn.pallas.kernels.gradients import Terms
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.parts.operands import each_step
from maskattn.pallas.parts.pipeline import WorkPlan
from maskattn.pallas.parts.registers import TALL_LAYOUT, Layout, zeros
from maskattn.pallas.parts.scheduler import WorkItem


@dataclasses.dataclass(frozen=True)
class Tcgen05QueryGradients(QueryGradients):
    has_issuer = True

    @property
    def layout(self) -> Layout:
        return TALL_LAYOUT

    def scratch(self) -> Scratch:
        turns = TmemPingPong.of(2, self.tiles.keys, self.shapes.key_features, self.shapes.dtype)
        return Scratch(tuple(x.issued() for x in super().scratch().stages), turns)

    def init_barriers(self, scratch: Scratch) -> None:
        scratch.turns.init_barriers()

    def plan(self, inputs: Inputs, results: Results, scratch: Scratch, item: WorkItem) -> WorkPlan:
        work = super().plan(inputs, results, scratch, item)
        (query, d_output), (value, key) = work.resident, work.streams
        pairs = (query, key), (d_output, value)
        return work._replace(issue=functools.partial(scratch.turns.issue, pairs, key))

    def main_loop(self, rows: Rows, sums: Terms) -> Sums:
        turns: TmemPingPong = rows.scratch.turns

        def step(n: Index, pattern: Pattern | None, sums: Terms) -> Terms:
            derivative = rows.derivative(n, pattern, sums)
            qk, dp = turns.load_products(rows.consumer, self.layout)
            d_qk, sums = derivative.pull_back(derivative.recompute(qk), dp)
            turns.store_operand(rows.consumer, n, d_qk)
            return sums

        sums = each_step(rows.steps, rows.pattern, step, sums)
        nothing = zeros(rows.factors.scored.shape, self.layout)
        return turns.load_accumulator(rows.consumer, rows.steps.total, nothing, self.layout), sums
