"""The forward kernel: the loads and the epilogue of every family, and the `mma` family's main loop.

On the no-loop grid, each thread block takes one work item: a tile of queries of one head.

    m, l, O = lowest finite float, 0, 0      # The guard: exp(-inf - m) is 0, never NaN.
    for each K/V tile that the mask does not leave empty, partial tiles first:
        S = mask(score terms(Q K^T))         # Full tiles skip the mask.
        m, l, P, rescale = online softmax of S
        O = O * rescale + P V
    O = O / l if l > 0 else 0                # The guard: a fully masked row gives exactly 0.

That is `ForwardKernel.main_loop`. sm90 runs it too, to decode, to dequantise, and for large heads.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._base.records import maybe, record, static
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.sources import KVSource
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.parts import dense_bias, limbs, widening, zeroing
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import Ref, RegisterTile, as_side_inputs, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler
from maskattn.pallas.parts.shared_memory import TILING_ROWS, SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import SideInputs, for_each_tile

type SoftmaxAndO = tuple[OnlineSoftmax, jax.Array]


@record
class ForwardInputs:
    query: GmemArray
    key: GmemArray
    value: GmemArray
    addresses: KVSource  # K/V addressing only: the arrays are replaced by their shapes.
    side: SideInputs
    group: int = static(default=1)  # Query heads per key head.
    tiles_before: Ref = None  # For split-KV: see `SplitBudget.running_sum`.


@record
class ForwardOutputs:
    output: GmemArray
    statistics: tuple[Ref, ...]  # The lse and, if wanted, `max_logit`: `[*batch, head, query]`.

    def store_statistics(
        self, at: tuple[Any, ...], softmax: OnlineSoftmax, fill_failed: Callable = lambda x: x
    ) -> None:
        for ref, compute in zip(self.statistics, (softmax.lse, softmax.max_logit)):
            mosaic.store_uncoalesced(ref.at[at], fill_failed(compute()))


@record
class ForwardScratch:
    query: Stages
    key: Stages
    value: Stages = None  # type: ignore[assignment]  # MLA has none.
    converted: Sequence[SmemBuffer] = ()  # K and V as B operands, if `shapes.converts_kv`.
    biases: tuple[Stages, ...] = ()
    staging: SmemBuffer | None = None  # Where each consumer stages O for its store to GMEM.
    ping_pong: Ref = None  # Barriers on sm90; a `TmemPingPong` on sm100.


@record
class _ShapeOnly:
    shape: tuple[int, ...] = static()


class ForwardConsumer(NamedTuple):
    """One consumer warpgroup's view of a work item. Main loops call it `wg`."""

    number: Index
    pipe: Pipeline
    scratch: ForwardScratch
    side: SideInputs  # With the per-query side inputs already in registers.
    steps: RowSchedule
    tile: RegisterTile  # This consumer's queries, against the first tile of keys.
    score_tile: RegisterTile  # Its scores. The same as `tile`, except in `narrow_decode.py`.
    q: SmemTile
    key: Stream
    value: Stream
    biases: Sequence[Stream]

    def wait(self, source: Stream, step: Index) -> SmemTile:
        return source.stages.buffer[self.pipe.wait(source, step)]

    def scores(
        self, n: Index, qk: jax.Array, pattern: Pattern | None
    ) -> tuple[RegisterTile, jax.Array]:
        """Step `n`'s tile, and its scores: QK^T after the score terms and the mask."""
        tile = self.score_tile.at_column(self.steps.column(n) * self.tile.shape[1])
        height, biases = tile.shape[0], dense_bias.wait(self.pipe, self.biases, n)
        loads = tuple(x.cut(0, self.number * height, height).load for x in biases)
        tile, scoring = dataclasses.replace(tile, streamed=loads), self.side.scoring
        scores = scoring.score(tile, qk, pattern, scoring.kernel_softmax_mode()).scores
        dense_bias.release(self.pipe, self.biases, n)
        return tile, scores

    def softmax_step(
        self,
        n: Index,
        qk: jax.Array,
        pattern: Pattern | None,
        softmax: OnlineSoftmax,
        threshold: float = 0,
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        """From step `n`'s QK^T: the new softmax state, P after dropout, and O's rescale."""
        tile, scores = self.scores(n, qk, pattern)
        softmax, p, rescale = softmax.update(scores, rescale_threshold=threshold)
        return softmax, self.side.scoring.p_for_pv(tile, p), rescale

    def normalise(self, softmax: OnlineSoftmax, o: jax.Array) -> jax.Array:
        """O / l, with any sink, dropout scale and V scale. A fully masked row gives exactly 0."""
        side, per_row = self.side, self.tile.per_row
        value_scale = 1 if side.gain is None else per_row(side.gain)
        o = softmax.finish(o, maybe(per_row, side.sinks), side.scoring.dropout_scale * value_scale)
        return side.fill_failed(self.tile, o)


@dataclasses.dataclass(frozen=True)
class ForwardKernel(Kernel[ForwardInputs, ForwardOutputs, ForwardScratch]):
    _: dataclasses.KW_ONLY
    width: int  # The swizzle width of Q, K and V in SMEM must divide so many features.
    with_max_logit: bool = False

    value_lag: ClassVar[int] = 0  # By how many steps a tile's PV trails its QK^T.

    def main_loop(self, wg: ForwardConsumer) -> SoftmaxAndO:
        """The final softmax state and the normalised output of one consumer."""

        def step(n: Index, pattern: Pattern | None, state: SoftmaxAndO) -> SoftmaxAndO:
            softmax, o = state
            qk = self.matmul(self._at_step(wg.q, n), self._b_operand(wg, wg.key, n).T)
            wg.pipe.release(wg.key, n)
            softmax, p, rescale = wg.softmax_step(n, qk, pattern, softmax)
            o *= broadcast_rows(rescale, o)
            v = self.own_features(wg, self._b_operand(wg, wg.value, n))
            o = self.matmul(limbs.of(p, self.shapes.dtype), v, o)
            wg.pipe.release(wg.value, n)
            return softmax, o

        softmax, o = for_each_tile(wg.steps, wg.side.pattern, step, self.initial_state(wg))
        return softmax, wg.normalise(softmax, o)

    def initial_state(self, wg: ForwardConsumer) -> SoftmaxAndO:
        rows, mode = wg.tile.shape[0], wg.side.scoring.kernel_softmax_mode()
        features = self.shapes.value_features // self.feature_slice(wg.number)[1]
        softmax = OnlineSoftmax.start(zeros((rows,), self.layout), mode)
        return softmax, zeros((rows, features), self.layout)

    def _at_step(self, tile: SmemTile, step: Index) -> SmemTile:
        """Two consumers mean a large head size, and no registers to hold the tile's addresses."""
        return tile.unhoisted(step) if self.consumers > 1 else tile

    def own_features(self, wg: ForwardConsumer, v: SmemTile) -> SmemTile:
        index, count = self.feature_slice(wg.number)
        size = self.shapes.value_features // count
        return v.cut(1, index * size, size)

    def _b_operand(self, wg: ForwardConsumer, source: Stream, step: Index) -> SmemTile:
        """Waits for a tile of K or V, and dequantises it or splits it into limbs if need be."""
        tile = wg.wait(source, step)
        if not self.shapes.converts_kv:
            return self._at_step(tile, step)
        target = wg.scratch.converted[source is wg.value]
        if target.limbs > 1:
            zeroing.rewrite(tile, target[0], lambda _, x, __: limbs.of(x, jnp.float32))
        else:
            widening.widen(tile, target[0])
        self.matmul.fence_smem()
        return target[0]

    # One work item: its loads, main loop and epilogue.

    def plan(
        self, inputs: ForwardInputs, outputs: Any, scratch: ForwardScratch, item: Any
    ) -> WorkPlan:
        side, (batch, head) = inputs.side, self.q_index(item.owner)
        row, tile, steps = self.schedule(side, item)
        query = stream(scratch.query, inputs.query, batch, lambda _: (row, head))
        kv = self.kv_streams(inputs, scratch, item.owner, steps, side.live_keys(tile))
        bias_tile = lambda n: (item.owner, row, steps.column(n))
        biases = dense_bias.streams(scratch.biases, side.biases, bias_tile)

        def consume(pipe: Pipeline, consumer: Index) -> None:
            index, count = self.row_slice(consumer)
            own = tile.subtile(0, index, count)
            q = scratch.query.buffer[0].cut(0, index * own.shape[0], own.shape[0])
            score_tile = self.score_tile(own)
            held = self.hold(side, score_tile)
            wg = ForwardConsumer(
                consumer, pipe, scratch, held, steps, own, score_tile, q, kv[0], kv[-1], biases
            )
            self.epilogue(wg, *self.main_loop(wg), outputs, item)

        return WorkPlan([query], [*kv, *biases], steps.total, consume)

    def schedule(self, side: SideInputs, item: Any) -> tuple[Index, RegisterTile, RowSchedule]:
        """A work item's row of tiles, the first tile of that row, and the tiles to visit."""
        row = side.coordinates.grid.shape[0] - 1 - item.row  # Late queries see the most keys.
        tile = side.first_tile(item.owner, row, self.layout)
        return row, tile, side.row_schedule(tile, row)

    def q_index(self, owner: tuple[Index, ...]) -> tuple[tuple[Index, ...], Index]:
        """A work item's index on Q's batch axes and on its head axis."""
        return owner[:-1], owner[-1]

    def kv_streams(
        self,
        inputs: ForwardInputs,
        scratch: ForwardScratch,
        owner: tuple[Index, ...],
        steps: RowSchedule,
        live: zeroing.Live | None,
    ) -> list[Stream]:
        """K and V, or in MLA one stream for both. V is zeroed where keys are not `live`."""
        at = owner[:-1], lambda step: (steps.column(step), owner[-1])
        group, source = inputs.group, inputs.addresses
        if self.shapes.is_latent:
            return [stream(scratch.key, inputs.key, *at, source=source, live=live)]
        key = stream(scratch.key, inputs.key, *at, group=group, source=source)
        value = stream(scratch.value, inputs.value, *at, group=group, source=source, live=live)
        return [key, dataclasses.replace(value, lag=self.value_lag)]

    def score_tile(self, tile: RegisterTile) -> RegisterTile:
        return tile

    def hold(self, side: SideInputs, tile: RegisterTile) -> SideInputs:
        """Loads the side inputs that do not vary along the keys into registers."""
        pattern, scoring = tile.hold((side.pattern, side.scoring))
        return dataclasses.replace(side, pattern=pattern, scoring=scoring)

    def epilogue(
        self, wg: ForwardConsumer, softmax: OnlineSoftmax, o: jax.Array, outputs: Any, item: Any
    ) -> None:
        (*batch, head), first = item.owner, wg.tile.start[0]
        self.store_o(wg, o, outputs.output, (*batch, first), head)

        @pl.when(self.feature_slice(wg.number)[0] == 0)
        def _() -> None:
            at = *item.owner, span(first, wg.tile.shape[0])
            outputs.store_statistics(at, softmax, lambda x: wg.side.fill_failed(wg.tile, x))

    def store_o(
        self, wg: ForwardConsumer, o: jax.Array, output: GmemArray, at: Any, head: Index
    ) -> None:
        staging = maybe(lambda x: x[wg.number], self.staging(wg.scratch))
        output.store(at, head, o, staging, self.feature_slice(wg.number)[0] * o.shape[1])

    # The launch: SMEM, and the arrays in GMEM.

    def __call__(self, problem: Problem) -> AttentionResults:
        gpu, shapes, scratch = self.gpu, self.shapes, self.scratch()
        grid, owners = self.tiles.grid(problem), (*problem.batch, problem.heads)
        biases = zip(shapes.biases, scratch.biases)
        side = SideInputs.of(gpu, problem, grid, biases, key_major=False)
        failed: Any = as_side_inputs(problem.failed, key_major=False)
        side = dataclasses.replace(side, failed=failed)
        query = GmemArray.of(gpu, problem.query, scratch.query.buffer)
        inputs = ForwardInputs(query, *self.kv_inputs(problem), side, problem.group)
        shape = *problem.batch, problem.queries, problem.heads, problem.head_sizes[1]
        output = GmemArray.result(
            gpu, shape, shapes.dtype, grid.query_tile, shapes.value_features, self.staging(scratch)
        )
        per_row = jax.ShapeDtypeStruct((*owners, grid.padded[0]), jnp.float32)
        outputs = ForwardOutputs(output, (per_row,) * (1 + self.with_max_logit))
        scheduler = Scheduler(owners, grid.shape[0], shapes.key_bytes(problem))
        outputs = self.launch("forward", inputs, outputs, side, scheduler, zeroes=side.hides_tokens)
        o = outputs.output.unpadded(problem.queries, problem.head_sizes[1])
        lse, *max_logit = (x[..., : problem.queries] for x in outputs.statistics)
        return AttentionResults(o, lse, None, *max_logit)

    def kv_inputs(self, problem: Problem) -> tuple[GmemArray, GmemArray, KVSource]:
        """The `key`, `value` and `addresses` of `ForwardInputs`."""
        source = problem.source.addressable(self.tiles.grid(problem).padded[1])
        scratch, is_paged = self.scratch(), self.shapes.page_size is not None
        key, value = (
            stages and GmemArray.of(self.gpu, x, stages.buffer, is_paged=is_paged)
            for x, stages in ((source.key, scratch.key), (source.value, scratch.value))
        )
        shapes = (_ShapeOnly(x.shape) for x in (source.key, source.value))
        return key, value, source.with_storage(*shapes)  # type: ignore[arg-type, return-value]

    def scratch(self) -> ForwardScratch:
        gpu, shapes, (queries, keys, stages) = self.gpu, self.shapes, self.tiles

        def kv_stages(features: int) -> Stages:
            make = SmemBuffer.of if shapes.converts_kv else SmemBuffer.for_operand
            shape, dtype = (stages, keys, features), shapes.stored_dtype
            width = math.gcd(self.width, features // min_strips(gpu, shapes.page_size))
            buffer = make(shape, dtype, width, panels=shapes.clips_keys)
            return Stages.of(gpu, self.consumers, buffer, self.pages_per_tile)

        # Under float32 queries, a single bfloat16 limb holds a float8 or an int8 exactly.
        is_one_limb = shapes.limbs == 2 and shapes.stored_dtype != shapes.dtype
        dtype = limbs.DTYPE if is_one_limb else shapes.dtype
        converted = [
            SmemBuffer.for_operand((1, keys, n), dtype, self.width) for n in shapes.features
        ]
        q = SmemBuffer.for_operand(
            (1, queries, shapes.key_features), shapes.dtype, self.width, panels=shapes.clips_queries
        )
        return ForwardScratch(
            Stages.of(gpu, self.consumers, q),
            kv_stages(shapes.key_features),
            kv_stages(shapes.value_features),
            converted if shapes.converts_kv else (),
            self.bias_buffers(),
        )

    @property
    def pages_per_tile(self) -> int:
        """The contiguous runs of tokens in a tile of K or V."""
        return self.tiles.keys // math.gcd(self.tiles.keys, self.shapes.page_size or 0)

    def new_staging(self, rows: int, row_bytes: int) -> SmemBuffer:
        """A buffer in which each consumer stages O, `row_bytes` of each row at a time."""
        shapes, features = self.shapes, self.shapes.value_features
        staged = min(features, row_bytes // shapes.dtype.itemsize)
        panels = shapes.clips_queries or features % staged != 0  # TMA can store part of a panel.
        return SmemBuffer.of((self.consumers, rows, staged), shapes.dtype, features, panels=panels)

    def staging(self, scratch: ForwardScratch) -> SmemBuffer | None:
        """The buffer in which O is staged, if any. A single warpgroup reuses Q's, if O fits it."""
        if self.consumers > 1:
            return scratch.staging
        fits = self.shapes.key_features == self.shapes.value_features and self.shapes.limbs == 1
        return scratch.query.buffer if fits else None


def min_strips(gpu: Gpu, page_size: int | None) -> int:
    """A row of K or V must be a multiple of this many swizzle widths (strips).

    cp.async gives each of four warps 8 rows of one strip, and a page may have only 16 rows.
    """
    return 1 if gpu.has_tma or page_size is None or page_size % (4 * TILING_ROWS) == 0 else 2
