"""What every family's dK/dV kernel shares: its loads, its SMEM and its epilogue.

A work item keeps one tile of K and V in SMEM, and streams tiles of Q and dO past it. Score tiles
are transposed, with keys for rows, so `p` and `ds` are the paper's P^T and dS^T. The main loops are
in `mma/backward.py`, `wgmma/backward.py` and `tcgen05/dkv.py`.

A `fused` kernel also accumulates dQ, with float32 atomics whose order varies from run to run. That
takes five matmuls a tile, against seven with the separate kernel of `dq.py`.
"""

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
from maskattn._base.records import maybe, record, static
from maskattn._problem.patterns import Pattern
from maskattn._problem.ranges import Range
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.scoring import Scoring
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.kernels.gradients import TermSums, TileBackward
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import ROWS, Ref, RegisterTile, load_along, span, spread, zeros
from maskattn.pallas.parts.scheduler import WorkItem
from maskattn.pallas.parts.shared_memory import SmemBuffer, SmemTile, opaque_zero
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.zeroing import Live, LiveFlags, LiveSpan

type DkvSums = tuple[jax.Array, jax.Array, TermSums]  # dK, dV and the score terms' gradients.


@record
class DkvInputs:
    query: GmemArray
    d_output: GmemArray
    key: GmemArray
    value: GmemArray
    statistics: Ref  # lse and delta, from `preprocess`.
    live_queries: LiveFlags | None  # The rows that are not fully masked.
    side: SideInputs
    fold: int = static()  # How many query heads of a GQA group one work item takes.
    # Reproducible bias gradients take several launches. Launch `phase[0]` covers one index of each
    # batch or head axis on which `phases` is not 1.
    phases: Shape = static(default=())
    phase: Ref = None


@record
class DkvOutputs:
    """The dicts hold the gradients of score terms' arrays, by index among those arrays."""

    dk: GmemArray
    dv: GmemArray
    dq: GmemArray | None  # Accumulated atomically.
    biases: dict[int, Ref]  # `[*batch, head, key, query]`. Accumulated atomically.
    sums: dict[int, Ref]  # Summed over queries: `[*batch, head, feature slice, key]`.
    tables: dict[int, Ref]  # Of arrays that a score looks up. Accumulated atomically.


@record
class DkvScratch:
    key: Stages
    value: Stages
    query: Stages
    d_output: Stages
    statistics: Ref  # None unless the kernel `stages_statistics`.
    biases: tuple[Stages, ...]
    p: SmemBuffer | None = None  # P and dS, for the matmuls that read them from SMEM.
    ds: SmemBuffer | None = None
    exchange: Ref = None  # The mbarrier for `p` and `ds` on sm90; TMEM and its barriers on sm100.
    staging: SmemBuffer | None = None  # dQ, dK and dV are staged here for their TMA stores.


class DkvConsumer(NamedTuple):
    """One consumer warpgroup's view of a work item."""

    number: Index
    feature_slice: Index  # The slice of dK and dV that it accumulates.
    own: RegisterTile  # Its keys and queries, relative to a score tile.
    steps: RowSchedule  # A step is one tile of Q, of one query head.
    tile_at: Callable[[Index], RegisterTile]  # The whole score tile of a step.
    pattern: Pattern | None
    scoring: Scoring
    inputs: DkvInputs
    outputs: DkvOutputs
    scratch: DkvScratch
    pipe: Pipeline
    d_output: Stream
    query: Stream
    biases: list[Stream]

    def own_kv(self, step: Index) -> list[SmemTile]:
        tiles = [x.buffer[opaque_zero(step)] for x in (self.scratch.key, self.scratch.value)]
        return [x.cut(0, self.own.start[0], self.own.shape[0]) for x in tiles]

    def own_queries(self, *tiles: SmemTile) -> list[SmemTile]:
        return [x.cut(0, self.own.start[1], self.own.shape[1]) for x in tiles]

    def own_scores(self, tile: SmemTile) -> SmemTile:
        (key, query), (keys, queries) = self.own.start, self.own.shape
        return tile.cut(0, key, keys).cut(1, query, queries)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DkvKernel(Kernel[DkvInputs, DkvOutputs, DkvScratch]):
    fused: bool
    stages_statistics: bool = True  # Whether lse and delta come through SMEM with Q, or from GMEM.

    @property
    def items_per_tile(self) -> int:
        """How many work items take each tile of keys. Each recomputes S and dP for itself."""
        return 1

    @property
    def shares_keys(self) -> bool:
        """Whether the consumers have the same keys, and divide the queries and the features."""
        return False

    @property
    def feature_slices(self) -> int:
        """How many warpgroups divide the head dimension of dK and dV among them."""
        return self.consumers if self.shares_keys else self.items_per_tile

    @property
    def statistics_chunk(self) -> int:
        """How many queries' lse and delta one copy loads. cp.async needs 128 floats in all."""
        return max(self.tiles.queries, ROWS)

    def own_tile(self, tile: RegisterTile, consumer: Index) -> RegisterTile:
        """The keys and queries of `tile` whose scores a consumer computes."""
        return tile.subtile(int(self.shares_keys), consumer, self.consumers)

    def own_slice(self, item_in_tile: Index, consumer: Index) -> Index:
        return consumer if self.shares_keys else item_in_tile

    def own_features(self, wg: DkvConsumer, tile: SmemTile) -> SmemTile:
        size = tile.shape[1] // self.feature_slices
        return tile.cut(1, wg.feature_slice * size, size)

    def zero_sums(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        dk, dv = (zeros((wg.own.shape[0], n // self.feature_slices)) for n in self.shapes.features)
        return dk, dv, term_sums

    @abc.abstractmethod
    def main_loop(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        """Visits the item's tiles. The epilogue applies the softmax's and dropout's scales."""

    def dq_staging(self) -> SmemBuffer | None:
        """The buffer in which a fused kernel stages dQ for its TMA reduction, if it uses TMA."""
        return None

    def dkv_staging(self, scratch: DkvScratch, dtype: jnp.dtype) -> list[SmemBuffer | None]:
        """The buffers in which dK and dV of this dtype are staged for their stores."""
        assert scratch.staging is not None
        return [scratch.staging.overlay(1 if dtype == jnp.float32 else 0)] * 2

    def with_dkv_staging(self, dq_staging: SmemBuffer) -> SmemBuffer:
        """Overlays dQ's buffer with two for dK and dV: in the inputs' dtype, and in float32."""
        unit, buffers = math.gcd(*self.shapes.features) // self.feature_slices, []
        for dtype in self.shapes.dtype, jnp.dtype(jnp.float32):
            shape = *dq_staging.shape[:2], dq_staging.shape[2] * 4 // dtype.itemsize
            panels = self.shapes.clips_keys or unit % shape[2] != 0  # For a partly filled buffer.
            buffers.append(SmemBuffer.of(shape, dtype, unit, panels=panels))
        return dq_staging.overlaid(*buffers)

    def input_scratch(self, width: int, d_output_stages: int) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles

        def staged(count: int, rows: int, features: int, clips: bool, extra: int = 0) -> Stages:
            shape = count, rows, features
            buffer = SmemBuffer.for_operand(shape, shapes.dtype, width, panels=clips)
            return Stages.of(self.gpu, self.consumers, buffer, extra=extra)

        statistics = plgpu.SMEM((stages, 2 * self.statistics_chunk), jnp.float32)
        extra = int(self.stages_statistics)
        return DkvScratch(
            key=staged(1, keys, shapes.key_features, shapes.clips_keys),
            value=staged(1, keys, shapes.value_features, shapes.clips_keys),
            query=staged(stages, queries, shapes.key_features, shapes.clips_queries, extra),
            d_output=staged(d_output_stages, queries, shapes.value_features, shapes.clips_queries),
            statistics=statistics if self.stages_statistics else None,
            biases=self.bias_buffers(),
        )

    def plan(
        self, inputs: DkvInputs, outputs: DkvOutputs, scratch: DkvScratch, item: WorkItem
    ) -> WorkPlan:
        side, fold, owner = inputs.side, inputs.fold, item.owner
        row, item_in_tile = udivmod(item.row, self.items_per_tile)  # Early keys have the most work.
        if inputs.phase is not None:
            owner = tuple(a + b for a, b in zip(owner, unravel(inputs.phase[0], inputs.phases)))
        batch, dkv_head = owner[:-1], owner[-1]  # dK and dV have a head for each `fold` of Q's.
        first_tile = side.first_tile((*batch, dkv_head * fold), row, self.layout)
        tiles = side.row_schedule(first_tile, row)
        steps = RowSchedule(tiles.partial * fold, tiles.total * fold, tiles.column)

        def query_tile(step: Index) -> tuple[Index, Index]:
            """The index and the head of a step's tile of Q. The head varies fastest."""
            step, member = udivmod(step, fold)
            return tiles.column(step), dkv_head * fold + member

        key_tile = lambda _: (row, dkv_head * fold)
        group = inputs.query.shape[-2] // inputs.key.shape[-2]
        # Only dQ = dS K would spread a NaN from a key that no query sees.
        live_keys = side.live_keys(first_tile) if self.fused else None
        live = _live_queries(inputs, first_tile)
        key = stream(scratch.key, inputs.key, batch, key_tile, group=group, live=live_keys)
        value = stream(scratch.value, inputs.value, batch, key_tile, group=group)
        d_output = stream(scratch.d_output, inputs.d_output, batch, query_tile, live=live)
        q_alone = stream(scratch.query, inputs.query, batch, query_tile, live=live)

        def with_statistics(step: Index, stage: Index) -> list[Copy]:
            index, head = query_tile(step)
            chunk = udivmod(index, self.statistics_chunk // self.tiles.queries)[0]
            statistics = inputs.statistics.at[(*batch, head, chunk)], scratch.statistics.at[stage]
            return [*q_alone.copies(step, stage), statistics]

        def bias_tile(step: Index) -> tuple[tuple[Index, ...], Index, Index]:
            index, head = query_tile(step)
            return (*batch, head), index, row

        def tile_at(step: Index) -> RegisterTile:
            index, head = query_tile(step)
            tile = dataclasses.replace(first_tile, owner=(*batch, head))
            return tile.at_column(index * tile.shape[1])

        copies = with_statistics if self.stages_statistics else q_alone.copies
        query = dataclasses.replace(q_alone, copies=copies)
        biases = dense_bias.streams(scratch.biases, side.biases, bias_tile)

        def consume(pipe: Pipeline, consumer: Index) -> None:
            own = self.own_tile(dataclasses.replace(first_tile, start=(0, 0)), consumer)
            tile = self.own_tile(first_tile, consumer)
            slice_ = self.own_slice(item_in_tile, consumer)
            pattern, scoring = tile.hold((side.pattern, side.scoring), one_head=fold == 1)
            memory = inputs, outputs, scratch, pipe, d_output, query, biases
            wg = DkvConsumer(consumer, slice_, own, steps, tile_at, pattern, scoring, *memory)
            sums = self.main_loop(wg, {k: zeros(own.shape[:1], own.layout) for k in outputs.sums})
            self._epilogue(wg, sums, (*batch, tile.start[0]), dkv_head)

        return WorkPlan([key, value], [d_output, query, *biases], steps.total, consume)

    def tile_backward(
        self, wg: DkvConsumer, n: Index, tile: RegisterTile, pattern: Pattern | None, sums: TermSums
    ) -> TileBackward:
        """Waits for step `n`'s bias. The caller has waited for Q, which brings lse and delta."""
        outputs, stage, chunk_size = wg.outputs, wg.pipe.stage(wg.query, n), self.statistics_chunk
        tile = self.own_tile(tile, wg.number)
        loads = (wg.own_scores(x.T).load for x in dense_bias.wait(wg.pipe, wg.biases, n))
        # Where registers are short, per-key values are recomputed at each step and not hoisted.
        tile = tile.at_row(tile.start[0] + (0 if self.shapes.is_plain else opaque_zero(n)))
        tile = dataclasses.replace(tile, streamed=(*loads,))

        def statistic(which: int) -> jax.Array:
            chunk, first = udivmod(tile.start[1], chunk_size)
            if chunk_size == self.tiles.queries:  # The offset is then the same at every step.
                first = wg.own.start[1]
            queries = span(which * chunk_size + first, tile.shape[1])
            if self.stages_statistics:
                ref = wg.scratch.statistics.at[stage, queries]
            else:
                ref = wg.inputs.statistics.at[(*tile.owner, chunk, queries)]
            return spread(1, load_along(1, ref, self.layout), tile.shape, self.layout)

        def add_atomically(d_terms: dict[int, Any]) -> None:
            @pl.when(self.items_per_tile == 1 or wg.feature_slice == 0)  # Others have duplicates.
            def _() -> None:
                for k, d_bias in outputs.biases.items():
                    mosaic.atomic_add(d_bias.at[tile.window(d_bias, (0, 1))], d_terms[k])
                for k, d_table in outputs.tables.items():
                    tile.scatter(d_table, d_terms[k])

        wanted = [*outputs.biases, *outputs.sums, *outputs.tables]
        return TileBackward(tile, pattern, wg.scoring, statistic, sums, wanted, add_atomically)

    def _epilogue(self, wg: DkvConsumer, sums: DkvSums, at: tuple[Index, ...], head: Index) -> None:
        """Scales and stores dK and dV. `at` is the index of the consumer's first key."""
        (dk, dv, term_sums), outputs = sums, wg.outputs
        scaled = dk * wg.scoring.scale, dv * wg.scoring.dropout_scale
        buffers = self.dkv_staging(wg.scratch, outputs.dk.data.dtype)
        for gmem, x, buffer in zip((outputs.dk, outputs.dv), scaled, buffers):
            staging = maybe(lambda b: b[wg.number], buffer)
            gmem.store(at, head, x, staging, wg.feature_slice * x.shape[1])
        for k, x in term_sums.items():
            index = *at[:-1], head, wg.feature_slice, span(at[-1], len(x))
            mosaic.store_uncoalesced(outputs.sums[k].at[index], x)


def _live_queries(inputs: DkvInputs, tile: RegisterTile) -> Live | None:
    """The queries that see a key. The guard zeroes Q and dO in the other, fully masked, rows."""
    pattern, grid = inputs.side.pattern, tile.coordinates.grid
    if inputs.live_queries is not None or not inputs.side.hides_tokens:
        return inputs.live_queries
    assert isinstance(pattern, Range)
    hull = tile.read(pattern).hull(tile.coordinates, 0, grid.keys - 1, key_major=True)
    return LiveSpan(hull.any_start, hull.any_stop, grid.queries)
