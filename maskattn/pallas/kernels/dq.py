"""The separate dQ kernel. It needs no atomics, so its sums are reproducible.

It always has the no-loop grid, with one thread block for each tile of queries:

    load Q, dO, lse and delta
    for each tile of K and V that the mask leaves, partial tiles first:
        P = exp(Q K^T - lse)    # The guard: a fully masked row has lse = +inf, so P = 0.
        dS = P * (dO V^T - delta)
        dQ += dS K
    store dQ * scale
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index, pad_to
from maskattn._base.records import record
from maskattn._problem.backend import VjpInputs
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem
from maskattn._problem.schedule import RowSchedule
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.kernels.gradients import TermSums, TileBackward
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import Ref, SideInput, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import SideInputs, for_each_tile

type DqSums = tuple[jax.Array, TermSums]


@record
class DqInputs:
    query: GmemArray
    d_output: GmemArray
    key: GmemArray
    value: GmemArray
    statistics: list[Any]  # lse and delta, as side inputs.
    side: SideInputs


@record
class DqOutputs:
    dq: GmemArray
    sums: dict[int, Ref]  # Score terms' gradients, summed over keys: `[*batch, head, query]`.


@record
class DqScratch:
    stages: list[Stages]  # Q, dO, K and V.
    ping_pong: Ref = None  # TMEM and its barriers, on sm100.
    staging: SmemBuffer | None = None  # For dQ's store. By default, dQ reuses Q's buffer.


class DqConsumer(NamedTuple):
    """One consumer warpgroup's view of a work item."""

    number: Index
    steps: RowSchedule
    pattern: Pattern | None
    tile_backward: Callable[[Index, Pattern | None, TermSums], TileBackward]  # Takes a step.
    q: SmemTile
    do: SmemTile
    key: Stream
    value: Stream
    pipe: Pipeline
    scratch: DqScratch


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqKernel(Kernel[DqInputs, DqOutputs, DqScratch]):
    """A persistent grid is impossible here: the next item's Q would overwrite the staged dQ."""

    width: int  # SMEM tiles can be sliced at multiples of this many features.

    def main_loop(self, wg: DqConsumer, term_sums: TermSums) -> DqSums:
        """Visits the item's tiles. The caller applies the softmax scale to dQ."""
        pipe, (feature_slice, slices) = wg.pipe, self.feature_slice(wg.number)
        features = self.shapes.key_features // slices

        def step(n: jax.Array, pattern: Pattern | None, sums: DqSums) -> DqSums:
            dq, term_sums = sums
            backward = wg.tile_backward(n, pattern, term_sums)
            v, k = (x.stages.buffer[pipe.wait(x, n)] for x in (wg.value, wg.key))
            q, do = wg.q, wg.do
            if self.consumers_share_rows:  # At such head sizes, hoisted addresses would spill.
                k, v, q, do = (x.unhoisted(n) for x in (k, v, q, do))
            _, ds, term_sums = backward.p_and_ds(self, qk=(q, k.T), dp=(do, v.T))
            pipe.release(wg.value, n)
            dq = self.matmul(ds, k.cut(1, feature_slice * features, features), dq)
            pipe.release(wg.key, n)
            return dq, term_sums

        start = zeros((wg.q.shape[0], features)), term_sums
        return for_each_tile(wg.steps, wg.pattern, step, start)

    def __call__(
        self, problem: Problem, cotangent: VjpInputs, statistics: jax.Array, wanted: Sequence[int]
    ) -> DqSums:
        """Returns dQ, and the gradients of the `wanted` score-term arrays."""
        gpu, shapes, scratch = self.gpu, self.shapes, self.scratch()
        grid, owners = problem.grid(*self.tiles[:2]), (*cotangent.batch, problem.heads)
        arrays = problem.query, cotangent.d_output, problem.source.key, problem.source.value
        q, do, k, v = (GmemArray.of(gpu, x, s.buffer) for x, s in zip(arrays, scratch.stages))
        chunked = jnp.split(statistics, 2, -1)  # lse and delta.
        side = SideInputs.of(gpu, problem, grid, key_major=False)
        rows = (x.reshape(*owners, -1)[..., : grid.queries] for x in chunked)
        lse_and_delta = [SideInput(pad_to(x, -1, grid.padded[0]), (0,)) for x in rows]
        shape, staging = (*cotangent.batch, *problem.query.shape[-3:]), self._staging(scratch)
        tile = grid.query_tile, shapes.key_features
        dq = GmemArray.result(gpu, shape, shapes.dtype, *tile, staging)
        sums = dict.fromkeys(wanted, jax.ShapeDtypeStruct((*owners, grid.padded[0]), jnp.float32))
        arguments = DqInputs(q, do, k, v, lse_and_delta, side), DqOutputs(dq, sums), side
        scheduler = Scheduler(owners, grid.shape[0], shapes.key_bytes(problem))
        outputs = self.launch("backward_dq", *arguments, scheduler, zeroes=side.hides_tokens)
        term_sums = {n: x[..., : problem.queries, None] for n, x in outputs.sums.items()}
        return outputs.dq.unpadded(problem.queries, problem.head_sizes[0]), term_sums

    def scratch(self) -> DqScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles

        def staged(shape: tuple[int, int, int], clips: bool) -> Stages:
            buffer = SmemBuffer.for_operand(shape, shapes.dtype, self.width, panels=clips)
            return Stages.of(self.gpu, self.consumers, buffer)

        q, do = (staged((1, queries, n), shapes.clips_queries) for n in shapes.features)
        k, v = (staged((stages, keys, n), shapes.clips_keys) for n in shapes.features)
        return DqScratch([q, do, k, v])

    def plan(
        self, inputs: DqInputs, outputs: DqOutputs, scratch: DqScratch, item: WorkItem
    ) -> WorkPlan:
        side, batch, head = inputs.side, item.owner[:-1], item.owner[-1]
        row = side.coordinates.grid.shape[0] - 1 - item.row  # Late queries have the most work.
        first_tile, stages = side.first_tile(item.owner, row, self.layout), scratch.stages
        group = inputs.query.shape[-2] // inputs.key.shape[-2]
        steps, live = side.row_schedule(first_tile, row), side.live_keys(first_tile)
        query_tile, key_tile = lambda _: (row, head), lambda step: (steps.column(step), head)
        query = stream(stages[0], inputs.query, batch, query_tile)
        d_output = stream(stages[1], inputs.d_output, batch, query_tile)
        key = stream(stages[2], inputs.key, batch, key_tile, group=group, live=live)
        value = stream(stages[3], inputs.value, batch, key_tile, group=group)

        def consume(pipe: Pipeline, consumer: Index) -> None:
            row_slice, row_slices = self.row_slice(consumer)
            own = first_tile.subtile(0, row_slice, row_slices)
            height, first = own.shape[0], own.start[0]
            offset = row_slice * height
            q, do = (x.buffer[0].cut(0, offset, height) for x in stages[:2])
            pattern, scoring, statistics = own.hold((side.pattern, side.scoring, inputs.statistics))

            def backward(n: Index, pattern: Pattern | None, sums: TermSums) -> TileBackward:
                tile = own.at_column(steps.column(n) * own.shape[1])
                statistic = lambda which: own.read(statistics[which])
                return TileBackward(tile, pattern, scoring, statistic, sums, list(sums))

            wg = DqConsumer(consumer, steps, pattern, backward, q, do, key, value, pipe, scratch)
            dq, sums = self.main_loop(wg, {k: zeros((height,), self.layout) for k in outputs.sums})
            staging = None if self._staging(scratch) is None else q
            if scratch.staging is not None:
                staging = scratch.staging[consumer]
            feature = self.feature_slice(consumer)[0] * dq.shape[1]
            outputs.dq.store((*batch, first), head, dq * scoring.scale, staging, feature)

            @pl.when(feature == 0)
            def _() -> None:
                for k, x in sums.items():
                    at = *item.owner, span(first, height)
                    mosaic.store_uncoalesced(outputs.sums[k].at[at], x)

        return WorkPlan([query, d_output], [value, key], steps.total, consume)

    def _staging(self, scratch: DqScratch) -> SmemBuffer | None:
        """Float32 dQ does not fit the bfloat16 limbs of Q's buffer, and is stored directly."""
        return scratch.staging or (scratch.stages[0].buffer if self.shapes.limbs == 1 else None)
