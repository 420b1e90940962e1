"""The loop of sm100's kernel for dQ alone. It has the forward loop's turns, with dS for weights."""

from __future__ import annotations

import dataclasses
import functools

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dq import Inputs, QueryGradients, Results, Rows, Scratch, Sums
from maskattn.pallas.kernels.gradients import Terms
from maskattn.pallas.kernels.tcgen05.turns import Turns
from maskattn.pallas.parts.operands import each_step
from maskattn.pallas.parts.pipeline import Work
from maskattn.pallas.parts.registers import TALL_LAYOUT, Layout, zeros
from maskattn.pallas.parts.scheduler import WorkItem


@dataclasses.dataclass(frozen=True)
class Tcgen05QueryGradients(QueryGradients):
    has_issuer = True

    @property
    def layout(self) -> Layout:
        return TALL_LAYOUT

    def scratch(self) -> Scratch:
        turns = Turns.of(2, self.tiles.keys, self.shapes.key_features, self.shapes.dtype)
        return Scratch(tuple(x.issued() for x in super().scratch().stages), turns)

    def begin(self, scratch: Scratch) -> None:
        scratch.turns.begin()

    def work(self, inputs: Inputs, results: Results, scratch: Scratch, item: WorkItem) -> Work:
        work = super().work(inputs, results, scratch, item)
        (query, d_output), (value, key) = work.resident, work.streams
        pairs = (query, key), (d_output, value)
        return work._replace(issue=functools.partial(scratch.turns.issue, pairs, key))

    def main_loop(self, rows: Rows, sums: Terms) -> Sums:
        turns: Turns = rows.scratch.turns

        def step(n: Index, pattern: Pattern | None, sums: Terms) -> Terms:
            derivative = rows.derivative(n, pattern, sums)
            dots, d_weights = turns.take(rows.consumer, self.layout)
            d_dots, sums = derivative.pull_back(derivative.recompute(dots), d_weights)
            turns.give(rows.consumer, n, d_dots)
            return sums

        sums = each_step(rows.steps, rows.pattern, step, sums)
        nothing = zeros(rows.factors.scored.shape, self.layout)
        return turns.total(rows.consumer, rows.steps.total, nothing, self.layout), sums
