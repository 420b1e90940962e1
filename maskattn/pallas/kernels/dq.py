"""The kernel for dQ alone. A work item keeps one tile of queries, so it sums in a fixed order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index, pad_to
from maskattn._base.records import maybe, record
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem, VjpInputs
from maskattn._problem.schedule import RowSchedule
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.kernels.gradients import Derivative, Factors, Terms
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import Ref, SideInput, row_sums, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer
from maskattn.pallas.parts.side_inputs import SideInputs, for_each_tile

type DqSums = tuple[jax.Array, Terms]


@record
class DqInputs:
    query: GmemArray
    d_output: GmemArray
    key: GmemArray
    value: GmemArray
    statistics: tuple[SideInput, ...]
    side: SideInputs


@record
class DqOutputs:
    d_query: GmemArray
    sums: dict[int, Ref]  # Of shares in the terms' gradients, over keys: `[*batch, head, query]`.


@record
class DqScratch:
    stages: tuple[Stages, ...]  # Of Q, dO, K and V.
    turns: Ref = None  # As in the forward kernel.
    staging: SmemBuffer | None = None  # For each consumer's dQ, if that cannot reuse Q's buffer.


class DqConsumer(NamedTuple):
    """What one consumer has of a work item."""

    steps: RowSchedule
    pattern: Pattern | None
    derivative: Callable[[Index, Pattern | None, Terms], Derivative]  # Of a step.
    factors: Factors
    key: Stream
    value: Stream
    pipe: Pipeline
    scratch: DqScratch
    consumer: Index


@dataclasses.dataclass(frozen=True)
class DqKernel(Kernel[DqInputs, DqOutputs, DqScratch]):
    """`width` is as in `Forward`. dQ may leave through Q's buffer, so it is never persistent."""

    _: dataclasses.KW_ONLY
    width: int

    def __call__(
        self, problem: Problem, cotangent: VjpInputs, statistics: jax.Array, wanted: Sequence[int]
    ) -> DqSums:
        """dQ, and the sums for the `wanted` arrays. `statistics` come from `preprocess`."""
        gpu, shapes, scratch = self.gpu, self.shapes, self.scratch()
        grid, owners = problem.grid(*self.tiles[:2]), (*cotangent.batch, problem.heads)
        arrays = problem.query, cotangent.d_output, problem.source.key, problem.source.value
        query, d_output, key, value = (
            GmemArray.of(gpu, x, s.buffer) for x, s in zip(arrays, scratch.stages)
        )
        rows = (
            pad_to(x.reshape(*owners, -1)[..., : grid.queries], -1, grid.padded[0])
            for x in jnp.split(statistics, 2, -1)
        )
        side = SideInputs.of(gpu, problem, grid, key_major=False)
        inputs = DqInputs(
            query, d_output, key, value, tuple(SideInput(x, (0,)) for x in rows), side
        )
        shape, staging = (*cotangent.batch, *problem.query.shape[-3:]), self._staging(scratch)
        results = DqOutputs(
            GmemArray.result(
                gpu, shape, shapes.dtype, grid.query_tile, shapes.key_features, staging
            ),
            dict.fromkeys(wanted, jax.ShapeDtypeStruct((*owners, grid.padded[0]), jnp.float32)),
        )
        scheduler, zeroes = (
            Scheduler(owners, grid.shape[0], shapes.key_bytes(problem)),
            side.hides_tokens,
        )
        results = self.launch("backward_dq", inputs, results, side, scheduler, zeroes=zeroes)
        sums = {n: x[..., : problem.queries, None] for n, x in results.sums.items()}
        return results.d_query.unpadded(problem.queries, problem.head_sizes[0]), sums

    def scratch(self) -> DqScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles

        def staged(count: int, rows: int, features: int, clips: bool) -> Stages:
            shape = count, rows, features
            buffer = SmemBuffer.for_operand(shape, shapes.dtype, self.width, panels=clips)
            return Stages.of(self.gpu, self.consumers, buffer)

        query, d_output = (staged(1, queries, n, shapes.clips_queries) for n in shapes.features)
        key, value = (staged(stages, keys, n, shapes.clips_keys) for n in shapes.features)
        return DqScratch((query, d_output, key, value))

    def plan(
        self, inputs: DqInputs, results: DqOutputs, scratch: DqScratch, item: WorkItem
    ) -> WorkPlan:
        side, batch, head = inputs.side, item.owner[:-1], item.owner[-1]
        row = side.coordinates.grid.shape[0] - 1 - item.row  # Late queries see the most.
        block, stages = side.first_tile(item.owner, row, self.layout), scratch.stages
        group = inputs.query.shape[-2] // inputs.key.shape[-2]
        steps, live = side.row_schedule(block, row), side.live_keys(block)
        own, visited = lambda _: (row, head), lambda step: (steps.column(step), head)
        query = stream(stages[0], inputs.query, batch, own)
        d_output = stream(stages[1], inputs.d_output, batch, own)
        key = stream(stages[2], inputs.key, batch, visited, group=group, live=live)
        value = stream(stages[3], inputs.value, batch, visited, group=group)

        def consume(pipe: Pipeline, consumer: Index) -> None:
            share, shares = self.row_slice(consumer)
            mine = block.subtile(0, share, shares)
            height, first = mine.shape[0], mine.start[0]
            factors = Factors(*(x.buffer[0] for x in stages[:2])).cut(share * height, height)
            pattern, scoring, held = mine.hold((side.pattern, side.scoring, inputs.statistics))
            statistic = lambda which: cast(jax.Array, mine.read(held[which]))

            def derivative(n: Index, pattern: Pattern | None, sums: Terms) -> Derivative:
                tile = mine.at_column(steps.column(n) * mine.shape[1])
                add = lambda shares: {k: x + row_sums(shares[k]) for k, x in sums.items()}
                return Derivative(tile, pattern, scoring, statistic, list(sums), add)

            rows = DqConsumer(
                steps, pattern, derivative, factors, key, value, pipe, scratch, consumer
            )
            sums = {k: zeros((height,), self.layout) for k in results.sums}
            d_query, sums = self.main_loop(rows, sums)
            staging = maybe(lambda _: factors.scored, self._staging(scratch))
            if scratch.staging is not None:
                staging = scratch.staging[consumer]
            feature = self.feature_slice(consumer)[0] * d_query.shape[1]
            results.d_query.store((*batch, first), head, d_query * scoring.scale, staging, feature)

            @pl.when(feature == 0)
            def _() -> None:
                for k, x in sums.items():
                    at = *item.owner, span(first, height)
                    mosaic.store_uncoalesced(results.sums[k].at[at], x)

        return WorkPlan([query, d_output], [value, key], steps.total, consume)

    def main_loop(self, rows: DqConsumer, sums: Terms) -> DqSums:
        """dQ without its factor, and `sums` with the shares of all steps."""
        key, value, pipe = rows.key, rows.value, rows.pipe
        share, shares = self.feature_slice(rows.consumer)
        height, features = rows.factors.scored.shape[0], self.shapes.key_features // shares

        def step(n: jax.Array, pattern: Pattern | None, carry: DqSums) -> DqSums:
            derivative = rows.derivative(n, pattern, carry[1])
            values = value.stages.buffer[pipe.wait(value, n)]
            columns = self.at_step(Factors(key.stages.buffer[pipe.wait(key, n)], values), n)
            found = derivative.in_registers(self, self.at_step(rows.factors, n), columns)
            pipe.release(value, n)
            keys = columns.scored.cut(1, share * features, features)
            d_query = self.matmul(found.d_qk, keys, carry[0])
            pipe.release(key, n)
            return d_query, found.sums

        return for_each_tile(rows.steps, rows.pattern, step, (zeros((height, features)), sums))

    def at_step(self, factors: Factors, step: Index) -> Factors:
        """Tiles in SMEM, as a step addresses them."""
        return factors

    def _staging(self, scratch: DqScratch) -> SmemBuffer | None:
        if scratch.staging is not None:
            return scratch.staging
        return scratch.stages[0].buffer if self.shapes.limbs == 1 else None
