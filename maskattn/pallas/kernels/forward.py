"""The forward kernel. A work item keeps one tile of queries, and streams the keys that it sees.

The main loop here is the plain one, for a block of one warpgroup. A family may bring its own.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._base.records import maybe, record, static
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem import problem as problems
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.scoring import Scoring
from maskattn._problem.sources import KVSource
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.parts import dense_bias, limbs, widening, zeroing
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.matmul import OperandA
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import (
    Ref,
    RegisterTile,
    SideInput,
    as_side_inputs,
    span,
    zeros,
)
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import TILING_ROWS, SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import SideInputs, for_each_tile
from maskattn.pallas.parts.zeroing import Live


@record
class ForwardInputs:
    query: GmemArray
    key: GmemArray
    value: GmemArray
    addresses: KVSource  # With the shapes of its storage in place of that.
    side: SideInputs


@record
class ForwardOutputs:
    """`rows` holds the log-sum-exp and any `max_logit`, each as `[*batch, head, query]`."""

    output: GmemArray
    rows: tuple[Ref, ...]


@record
class ForwardScratch:
    query: Stages
    key: Stages
    value: Stages = None  # type: ignore[assignment]  # LatentKernel attention has none.
    converted: tuple[SmemBuffer, SmemBuffer] | None = None  # K and V as factors, if not stored so.
    biases: tuple[Stages, ...] = ()
    staging: SmemBuffer | None = None  # For each consumer's output.
    turns: Ref = None  # What a family has for its consumers to take turns.


@record
class _ShapeOnly:
    shape: tuple[int, ...] = static()


class ForwardConsumer(NamedTuple):
    """What one consumer has of a work item. `tile` is the first of its row."""

    tile: RegisterTile
    steps: RowSchedule
    pattern: Pattern | None
    scoring: Scoring
    query: SmemTile
    key: Stream
    value: Stream
    biases: list[Stream]
    pipe: Pipeline
    scratch: ForwardScratch
    consumer: Index


@dataclasses.dataclass(frozen=True)
class ForwardKernel(Kernel[ForwardInputs, ForwardOutputs, ForwardScratch]):
    """`width` is a multiple of the features at which the family's products cut a factor."""

    _: dataclasses.KW_ONLY
    width: int
    with_max_logit: bool = False

    slack: ClassVar[float] = 0  # As in `OnlineSoftmax.update`.

    def __call__(self, problem: Problem) -> problems.AttentionResults:
        gpu, shapes, scratch = self.gpu, self.shapes, self.scratch()
        grid, owners = problem.grid(*self.tiles[:2]), (*problem.batch, problem.heads)
        side = SideInputs.of(
            gpu, problem, grid, zip(shapes.biases, scratch.biases), key_major=False
        )
        failed: Any = as_side_inputs(problem.failed, key_major=False)
        inputs = ForwardInputs(
            GmemArray.of(gpu, problem.query, scratch.query.buffer),
            *self.stored(problem),
            dataclasses.replace(side, failed=failed),
        )
        shape = *problem.batch, problem.queries, problem.heads, problem.head_sizes[1]
        staging = self._staging(scratch)
        results = ForwardOutputs(
            GmemArray.result(
                gpu, shape, shapes.dtype, grid.query_tile, shapes.value_features, staging
            ),
            (jax.ShapeDtypeStruct((*owners, grid.padded[0]), jnp.float32),)
            * (1 + self.with_max_logit),
        )
        scheduler = Scheduler(owners, grid.shape[0], shapes.key_bytes(problem))
        zeroes = inputs.side.hides_tokens
        results = self.launch("forward", inputs, results, inputs.side, scheduler, zeroes=zeroes)
        output = results.output.unpadded(problem.queries, problem.head_sizes[1])
        lse, *max_logit = (x[..., : problem.queries] for x in results.rows)
        return problems.AttentionResults(output, lse, None, *max_logit)

    def stored(self, problem: Problem) -> tuple[GmemArray, GmemArray, KVSource]:
        """K, V and their addresses, as `ForwardInputs` has them."""
        source = problem.source.addressable(problem.grid(*self.tiles[:2]).padded[1])
        scratch, is_paged = self.scratch(), self.shapes.page_size is not None
        key, value = (
            stages and GmemArray.of(self.gpu, x, stages.buffer, is_paged=is_paged)
            for x, stages in ((source.key, scratch.key), (source.value, scratch.value))
        )
        shapes = (_ShapeOnly(x.shape) for x in (source.key, source.value))
        return key, value, source.with_storage(*shapes)  # type: ignore[arg-type, return-value]

    def scratch(self) -> ForwardScratch:
        gpu, shapes, (queries, keys, stages) = self.gpu, self.shapes, self.tiles
        runs, cuts = (
            keys // math.gcd(keys, shapes.page_size or 0),
            column_tiles(gpu, shapes.page_size),
        )
        landing = SmemBuffer.of if shapes.converts_kv else SmemBuffer.for_operand
        key, value = (
            landing(
                (stages, keys, n),
                shapes.stored_dtype,
                math.gcd(self.width, n // cuts),
                panels=shapes.clips_keys,
            )
            for n in shapes.features
        )
        # One bfloat16 part holds a float8 or an int8 exactly.
        is_narrow = shapes.limbs == 2 and shapes.stored_dtype != shapes.dtype
        factor = lambda n: SmemBuffer.for_operand(
            (1, keys, n), limbs.DTYPE if is_narrow else shapes.dtype, self.width
        )
        query = SmemBuffer.for_operand(
            (1, queries, shapes.key_features), shapes.dtype, self.width, panels=shapes.clips_queries
        )
        return ForwardScratch(
            Stages.of(gpu, self.consumers, query),
            Stages.of(gpu, self.consumers, key, runs),
            Stages.of(gpu, self.consumers, value, runs),
            (factor(shapes.key_features), factor(shapes.value_features))
            if shapes.converts_kv
            else None,
            self.bias_buffers(),
        )

    def plan(
        self,
        inputs: ForwardInputs,
        results: ForwardOutputs,
        scratch: ForwardScratch,
        item: WorkItem,
    ) -> WorkPlan:
        side, (*batch, head) = inputs.side, item.owner
        row = side.coordinates.grid.shape[0] - 1 - item.row  # Late queries see the most.
        block = side.first_tile(item.owner, row, self.layout)
        steps = self.steps(side, block, row, item)
        query = stream(scratch.query, inputs.query, (*batch,), lambda _: (row, head))
        key, value = self.key_streams(inputs, scratch, item.owner, steps, side.live_keys(block))
        biases = dense_bias.streams(
            scratch.biases, side.biases, lambda n: (item.owner, row, steps.column(n))
        )

        def consume(pipe: Pipeline, consumer: Index) -> None:
            share, shares = self.row_slice(consumer)
            tile = block.subtile(0, share, shares)
            own = scratch.query.buffer[0].cut(0, share * tile.shape[0], tile.shape[0])
            pattern, scoring = self.score_tile(tile).hold((side.pattern, side.scoring))
            rows = ForwardConsumer(
                tile, steps, pattern, scoring, own, key, value, biases, pipe, scratch, consumer
            )
            self._epilogue(rows, *self.accumulate(rows), side, results, item)

        return WorkPlan([query], [key, value, *biases], steps.total, consume)

    def key_streams(
        self,
        inputs: ForwardInputs,
        scratch: ForwardScratch,
        owner: tuple[Index, ...],
        steps: RowSchedule,
        live: Live | None,
    ) -> tuple[Stream, Stream]:
        """Of K and V. The values of keys that are not `live` are zeroed."""
        batch, place = owner[:-1], lambda step: (steps.column(step), owner[-1])
        group, source = inputs.query.shape[-2] // inputs.key.shape[-2], inputs.addresses
        key = stream(scratch.key, inputs.key, batch, place, group=group, source=source)
        value = stream(
            scratch.value, inputs.value, batch, place, group=group, source=source, live=live
        )
        return key, dataclasses.replace(value, lag=self.value_lag)

    def accumulate(self, rows: ForwardConsumer) -> tuple[OnlineSoftmax, jax.Array]:
        """`main_loop`, from the state before any key."""
        tile = rows.tile
        softmax = OnlineSoftmax.start(
            zeros(tile.shape[:1], tile.layout), rows.scoring.kernel_softmax_mode()
        )
        features = self.shapes.value_features // self.feature_slice(rows.consumer)[1]
        return self.main_loop(rows, softmax, zeros((tile.shape[0], features), tile.layout))

    def steps(
        self, side: SideInputs, tile: RegisterTile, row: Index, item: WorkItem
    ) -> RowSchedule:
        """The tiles that an item visits."""
        return side.row_schedule(tile, row)

    @property
    def value_lag(self) -> int:
        """How many steps after a tile's keys `main_loop` needs its values."""
        return 0

    def main_loop(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax, accumulator: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array]:
        """The softmax state and the weighted sum of values, after all of the row's tiles."""

        def step(
            n: Index, pattern: Pattern | None, state: tuple[OnlineSoftmax, jax.Array]
        ) -> tuple[OnlineSoftmax, jax.Array]:
            softmax, accumulator = state
            qk = self.matmul(self.query_at(rows, n), self._factor(rows, rows.key, n, 0).T)
            rows.pipe.release(rows.key, n)
            softmax, weights, rescale = self.softmax_step(rows, n, pattern, qk, softmax)
            accumulator *= broadcast_rows(rescale, accumulator)
            values = self._factor(rows, rows.value, n, 1)
            accumulator = self.matmul(self.as_operand(weights), values, accumulator)
            rows.pipe.release(rows.value, n)
            return softmax, accumulator

        return for_each_tile(rows.steps, rows.pattern, step, (softmax, accumulator))

    def query_at(self, rows: ForwardConsumer, step: Index) -> SmemTile:
        """Q, as a step of the plain loop addresses it."""
        return rows.query

    def output_staging(self, rows: int, row_bytes: int) -> SmemBuffer:
        """Room for each consumer's output to leave through, so many bytes of a row at a time."""
        shapes = self.shapes
        staged = min(shapes.value_features, row_bytes // shapes.dtype.itemsize)
        panels = shapes.clips_queries or shapes.value_features % staged != 0  # They can go in part.
        shape = self.consumers, rows, staged
        return SmemBuffer.of(shape, shapes.dtype, shapes.value_features, panels=panels)

    def softmax_step(
        self,
        rows: ForwardConsumer,
        n: Index,
        pattern: Pattern | None,
        qk: jax.Array,
        softmax: OnlineSoftmax,
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        """The new state, the tile's weights after dropout, and the factor for older sums."""
        tile = self.score_tile(rows.tile).at_column(rows.steps.column(n) * rows.tile.shape[1])
        height, streamed = tile.shape[0], dense_bias.wait(rows.pipe, rows.biases, n)
        loads = tuple(x.cut(0, rows.consumer * height, height).load for x in streamed)
        tile = dataclasses.replace(tile, streamed=loads)
        scores = rows.scoring.score(tile, qk, pattern, softmax.mode).scores
        dense_bias.release(rows.pipe, rows.biases, n)
        softmax, weights, rescale = self.update(softmax, scores)
        return softmax, rows.scoring.p_for_pv(tile, weights), rescale

    def score_tile(self, tile: RegisterTile) -> RegisterTile:
        """The rows of a consumer's tile for which it computes scores, and their layout."""
        return tile

    def update(
        self, softmax: OnlineSoftmax, scores: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        """`OnlineSoftmax.update`, for scores and weights in the layout of `score_tile`."""
        return softmax.update(scores, rescale_threshold=self.slack)

    def as_operand(self, weights: jax.Array) -> OperandA:
        return limbs.of(weights, self.shapes.dtype)

    def _epilogue(
        self,
        rows: ForwardConsumer,
        softmax: OnlineSoftmax,
        accumulator: jax.Array,
        side: SideInputs,
        results: ForwardOutputs,
        item: WorkItem,
    ) -> None:
        (*batch, head), first = item.owner, rows.tile.start[0]
        output = self.finish(rows, softmax, accumulator, side, side.sinks)
        staging = maybe(lambda x: x[rows.consumer], self._staging(rows.scratch))
        share = self.feature_slice(rows.consumer)[0]
        results.output.store((*batch, first), head, output, staging, share * output.shape[1])

        @pl.when(share == 0)
        def _() -> None:
            at = *item.owner, span(first, rows.tile.shape[0])
            for ref, statistic in zip(results.rows, (softmax.lse, softmax.max_logit)):
                mosaic.store_uncoalesced(ref.at[at], side.fill_failed(rows.tile, statistic()))

    def finish(
        self,
        rows: ForwardConsumer,
        softmax: OnlineSoftmax,
        accumulator: jax.Array,
        side: SideInputs,
        sinks: SideInput | None,
    ) -> jax.Array:
        gain = 1 if side.gain is None else rows.tile.per_row(side.gain)
        sink = maybe(rows.tile.per_row, sinks)
        output = softmax.finish(accumulator, sink, rows.scoring.dropout_scale * gain)
        return side.fill_failed(rows.tile, output)

    def _staging(self, scratch: ForwardScratch) -> SmemBuffer | None:
        """What the output leaves through. Where it fits, a lone warpgroup reuses the queries'."""
        if scratch.staging is not None:
            return scratch.staging
        fits = self.shapes.key_features == self.shapes.value_features and self.shapes.limbs == 1
        return scratch.query.buffer if fits else None

    def _factor(self, rows: ForwardConsumer, source: Stream, step: Index, which: int) -> SmemTile:
        """Waits for a tile of K or V, and converts it if it is not stored as a factor."""
        tile = source.stages.buffer[rows.pipe.wait(source, step)]
        if rows.scratch.converted is None:
            return tile
        target = rows.scratch.converted[which]
        if target.limbs > 1:
            zeroing.rewrite(tile, target[0], lambda _, x, __: limbs.of(x, jnp.float32))
        else:
            widening.widen(tile, target[0])
        self.matmul.fence_smem()
        return target[0]


def column_tiles(gpu: Gpu, page_size: int | None) -> int:
    """What the strips across a row must be a multiple of: cp.async gives four warps one each."""
    return 1 if gpu.has_tma or page_size is None or page_size % (4 * TILING_ROWS) == 0 else 2
