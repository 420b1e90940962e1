"""The kernel for dK and dV. A work item keeps one tile of keys, and streams its queries.

Its tiles have keys for rows. When it is `fused`, it also adds up dQ, atomically and in float32,
which makes five products a tile in place of seven. The order of that sum differs from run to run.
A family brings the main loop, and the way out for the results.
"""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index, Shape, udivmod, unravel
from maskattn._base.records import record, static
from maskattn._problem.patterns import Pattern
from maskattn._problem.ranges import Range
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.scoring import Scoring
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.kernels.gradients import Derivative, Factors, Terms
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import (
    ROWS,
    Ref,
    RegisterTile,
    SideInput,
    load_along,
    row_sums,
    span,
    spread,
    zeros,
)
from maskattn.pallas.parts.scheduler import WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer, SmemTile, opaque_zero
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.zeroing import Live, LiveFlags, LiveSpan


@record
class DkvInputs:
    """An item takes `fold` query heads of one key head.

    With a `phase [1]`, a launch takes one entry of each batch or head axis whose `phases` is not 1.
    """

    query: GmemArray
    d_output: GmemArray
    key: GmemArray
    value: GmemArray
    statistics: Ref  # As `preprocess` leaves them.
    live_queries: LiveFlags | None
    side: SideInputs
    fold: int = static()
    phases: Shape = static(default=())
    phase: Ref = None


@record
class DkvOutputs:
    d_key: GmemArray
    d_value: GmemArray
    d_query: GmemArray | None  # Added to, like the next.
    biases: dict[int, SideInput]  # The gradients of the terms' arrays that vary along both axes.
    sums: dict[int, Ref]  # Of the other shares, over queries: `[*batch, head, part, key]`.
    tables: dict[int, Ref]  # Added to.


@record
class DkvScratch:
    key: Stages
    value: Stages
    query: Stages
    d_output: Stages
    statistics: Ref  # None unless the kernel `stages_statistics`.
    biases: tuple[Stages, ...]
    # Tiles that go from registers to a product that reads them in another layout.
    weights: SmemBuffer | None = None
    d_qk: SmemBuffer | None = None
    exchange: Ref = None  # What a family has for its warpgroups to hand tiles over.
    staging: SmemBuffer | None = None


class DkvConsumer(NamedTuple):
    """What one consumer has of a work item. It sums one `part` of the features of dK and dV."""

    number: Index
    part: Index
    own: RegisterTile  # Its keys and queries, counted within a tile.
    steps: RowSchedule
    whole: Callable[[Index], RegisterTile]  # A step's tile, of all consumers.
    pattern: Pattern | None
    scoring: Scoring
    statistics: Ref  # In global memory.
    scratch: DkvScratch
    results: DkvOutputs
    pipe: Pipeline
    d_output: Stream
    query: Stream
    biases: list[Stream]

    def keys(self, step: Index) -> Factors:
        """Its rows of K and V."""
        blocks = (x.buffer[opaque_zero(step)] for x in (self.scratch.key, self.scratch.value))
        return Factors(*blocks).cut(self.own.start[0], self.own.shape[0])


class DkvSums(NamedTuple):
    d_key: jax.Array
    d_value: jax.Array
    terms: Terms


@dataclasses.dataclass(frozen=True)
class DkvKernel(Kernel[DkvInputs, DkvOutputs, DkvScratch]):
    _: dataclasses.KW_ONLY
    fused: bool
    # Whether each query's log-sum-exp and delta come through SMEM with Q, or straight from GMEM.
    stages_statistics: bool = True

    @property
    def slices(self) -> int:
        """How many items share a tile's features. Each of them works out all of its scores."""
        return 1

    @property
    def shares_keys(self) -> bool:
        """Whether the consumers have the same keys, and divide the queries and the features."""
        return False

    @property
    def parts(self) -> int:
        """Into how many parts the features of dK and dV fall."""
        return self.consumers if self.shares_keys else self.slices

    @property
    def statistics_block(self) -> int:
        """The queries whose statistics one copy brings. cp.async takes 128 numbers at least."""
        return max(self.tiles.queries, ROWS)

    def own_tile(self, tile: RegisterTile, consumer: Index) -> RegisterTile:
        """The keys and queries of a tile whose scores a consumer computes."""
        return tile.subtile(int(self.shares_keys), consumer, self.consumers)

    def feature_part(self, slice_: Index, consumer: Index) -> Index:
        """Which of the `parts` a consumer accumulates."""
        return consumer if self.shares_keys else slice_

    def d_query_staging(self) -> SmemBuffer | None:
        """What a fused kernel's parts of dQ leave through."""
        return None

    def staging(
        self, scratch: DkvScratch, dtype: jnp.dtype
    ) -> tuple[SmemBuffer, SmemBuffer] | None:
        """What dK and dV of this dtype leave through."""
        assert scratch.staging is not None
        return (scratch.staging.overlay(dtype == jnp.float32),) * 2

    def common_staging(self, d_query: SmemBuffer) -> SmemBuffer:
        """For dQ, and in its place for dK and dV, in the inputs' dtype and in float32."""
        cut = math.gcd(*self.shapes.features) // self.parts

        def like_it(dtype: jnp.dtype) -> SmemBuffer:
            count, rows, features = *d_query.shape[:2], d_query.shape[2] * 4 // dtype.itemsize
            panels = self.shapes.clips_keys or cut % features != 0  # They can go in part.
            return SmemBuffer.of((count, rows, features), dtype, cut, panels=panels)

        return d_query.overlaid(like_it(self.shapes.dtype), like_it(jnp.dtype(jnp.float32)))

    @abc.abstractmethod
    def main_loop(self, me: DkvConsumer, terms: Terms) -> DkvSums:
        """Runs all steps, adding their shares to `terms`. Its dK and dV lack their factors."""

    def inputs_scratch(self, width: int, d_output_stages: int) -> DkvScratch:
        gpu, shapes, (queries, keys, stages) = self.gpu, self.shapes, self.tiles

        def staged(count: int, rows: int, features: int, clips: bool, extra: int = 0) -> Stages:
            buffer = SmemBuffer.for_operand(
                (count, rows, features), shapes.dtype, width, panels=clips
            )
            return Stages.of(gpu, self.consumers, buffer, extra=extra)

        statistics = plgpu.SMEM((stages, 2 * self.statistics_block), jnp.float32)
        extra = int(self.stages_statistics)
        return DkvScratch(
            key=staged(1, keys, shapes.key_features, shapes.clips_keys),
            value=staged(1, keys, shapes.value_features, shapes.clips_keys),
            query=staged(stages, queries, shapes.key_features, shapes.clips_queries, extra),
            d_output=staged(d_output_stages, queries, shapes.value_features, shapes.clips_queries),
            statistics=statistics if self.stages_statistics else None,
            biases=self.bias_buffers(),
        )

    def own_features(self, me: DkvConsumer, block: SmemTile) -> SmemTile:
        size = block.shape[1] // self.parts
        return block.cut(1, me.part * size, size)

    def plan(
        self, inputs: DkvInputs, results: DkvOutputs, scratch: DkvScratch, item: WorkItem
    ) -> WorkPlan:
        side, fold, owner = inputs.side, inputs.fold, item.owner
        row, slice_ = udivmod(item.row, self.slices)  # Early keys are seen the most.
        if inputs.phase is not None:
            owner = tuple(a + b for a, b in zip(owner, unravel(inputs.phase[0], inputs.phases)))
        batch, unit = owner[:-1], owner[-1]
        block = side.first_tile((*batch, unit * fold), row, self.layout)
        tiles = side.row_schedule(block, row)
        steps = RowSchedule(tiles.partial * fold, tiles.total * fold, tiles.column)

        def place(step: Index) -> tuple[Index, Index]:
            step, member = udivmod(step, fold)
            return tiles.column(step), unit * fold + member

        own, group = lambda _: (row, unit * fold), inputs.query.shape[-2] // inputs.key.shape[-2]
        # Only the product for dQ would spread what an unseen key holds.
        seen, live = side.live_keys(block) if self.fused else None, _live_queries(inputs, block)
        key = stream(scratch.key, inputs.key, batch, own, group=group, live=seen)
        value = stream(scratch.value, inputs.value, batch, own, group=group)
        d_output = stream(scratch.d_output, inputs.d_output, batch, place, live=live)
        bare = stream(scratch.query, inputs.query, batch, place, live=live)

        def with_statistics(step: Index, slot: Index) -> list[Copy]:
            index, head = place(step)
            index = udivmod(index, self.statistics_block // self.tiles.queries)[0]
            statistics = inputs.statistics.at[(*batch, head, index)], scratch.statistics.at[slot]
            return [*bare.copies(step, slot), statistics]

        def of_pair(step: Index) -> tuple[tuple[Index, ...], Index, Index]:
            column, head = place(step)
            return (*batch, head), column, row

        copies = with_statistics if self.stages_statistics else bare.copies
        query = dataclasses.replace(bare, copies=copies)
        biases = dense_bias.streams(scratch.biases, side.biases, of_pair)

        def consume(pipe: Pipeline, index: Index) -> None:
            own = self.own_tile(dataclasses.replace(block, start=(0, 0)), index)
            mine, part = self.own_tile(block, index), self.feature_part(slice_, index)
            pattern, scoring = mine.hold((side.pattern, side.scoring), one_head=fold == 1)

            def whole(n: Index) -> RegisterTile:
                column, head = place(n)
                return block.at_head(head).at_column(column * block.shape[1])

            memory, streams = (inputs.statistics, scratch, results), (d_output, query, biases)
            me = DkvConsumer(
                index, part, own, steps, whole, pattern, scoring, *memory, pipe, *streams
            )
            sums = self.main_loop(me, {k: zeros(own.shape[:1], own.layout) for k in results.sums})
            gradients = sums.d_key * scoring.scale, sums.d_value * scoring.dropout_scale
            self._epilogue(me, DkvSums(*gradients, sums.terms), (*batch, mine.start[0]), unit)

        return WorkPlan([key, value], [d_output, query, *biases], steps.total, consume)

    def derivative(
        self,
        me: DkvConsumer,
        n: Index,
        whole: RegisterTile,
        pattern: Pattern | None,
        terms: Terms,
    ) -> Derivative:
        """Waits for a step's queries, their statistics and its pairs."""
        me.pipe.wait(me.query, n)
        return self.derivative_of_loaded(me, n, whole, pattern, terms)

    def derivative_of_loaded(
        self,
        me: DkvConsumer,
        n: Index,
        whole: RegisterTile,
        pattern: Pattern | None,
        terms: Terms,
    ) -> Derivative:
        """For a caller that has waited for the step's queries."""
        results, slot = me.results, me.pipe.stage(me.query, n)
        tile = self.own_tile(whole, me.number)
        loads = (own_part(x.T, me.own).load for x in dense_bias.wait(me.pipe, me.biases, n))
        # Where registers are short, what depends on the keys alone is worked out anew.
        first = tile.start[0] + (0 if self.shapes.is_plain else opaque_zero(n))
        tile = dataclasses.replace(tile, start=(first, tile.start[1]), streamed=(*loads,))
        statistic = lambda which: self._statistic(me, slot, tile, which)
        wanted = [*results.biases, *results.sums, *results.tables]
        add = lambda shares: self._add_shares(me, tile, shares, terms)
        return Derivative(tile, pattern, me.scoring, statistic, wanted, add)

    def _epilogue(self, me: DkvConsumer, sums: DkvSums, at: tuple[Index, ...], unit: Index) -> None:
        results = me.results
        buffers = self.staging(me.scratch, results.d_key.data.dtype) or (None, None)
        for result, x, buffer in zip((results.d_key, results.d_value), sums[:2], buffers):
            result.store(
                at, unit, x, None if buffer is None else buffer[me.number], me.part * x.shape[1]
            )
        for k, x in sums.terms.items():
            mosaic.store_uncoalesced(
                results.sums[k].at[(*at[:-1], unit, me.part, span(at[-1], len(x)))], x
            )

    def _add_shares(
        self,
        me: DkvConsumer,
        tile: RegisterTile,
        shares: dict[int, Any],
        sums: Terms,
    ) -> Terms:
        @pl.when(self.slices == 1 or me.part == 0)
        def _() -> None:
            for k, gradient in me.results.biases.items():
                mosaic.atomic_add(gradient.data.at[tile.window(gradient)], shares[k])
            for k, table in me.results.tables.items():
                tile.scatter(table, shares[k])

        return {k: x + row_sums(shares[k]) for k, x in sums.items()}

    def _statistic(self, me: DkvConsumer, slot: Index, tile: RegisterTile, which: int) -> jax.Array:
        size = self.statistics_block
        block, first = udivmod(tile.start[1], size)
        first = me.own.start[1] if size == self.tiles.queries else first  # Which is a constant.
        queries = span(which * size + first, me.own.shape[1])
        if self.stages_statistics:
            ref = me.scratch.statistics.at[slot, queries]
        else:
            ref = me.statistics.at[(*tile.owner, block, queries)]
        return spread(1, load_along(1, ref, self.layout), me.own.shape, self.layout)


def own_part(block: SmemTile, own: RegisterTile) -> SmemTile:
    """A consumer's part of a tile whose rows are keys."""
    return block.cut(0, own.start[0], own.shape[0]).cut(1, own.start[1], own.shape[1])


def _live_queries(inputs: DkvInputs, tile: RegisterTile) -> Live | None:
    pattern, grid = inputs.side.pattern, tile.coordinates.grid
    if inputs.live_queries is not None or not inputs.side.hides_tokens:
        return inputs.live_queries
    assert isinstance(pattern, Range)
    hull = tile.read(pattern).hull(tile.coordinates, 0, grid.keys - 1, key_major=True)
    return LiveSpan(hull.any_start, hull.any_stop, grid.queries)
