"""A ragged step with long chunks on sm90: the ping-pong loop, with split-KV and GQA packing.

A ragged step arrives as a batch of tiles of 64 rows. Here a block takes two neighbouring tiles of
one sequence, one for each consumer, so they share each load of K and V and overlap each other's
softmax. The block of the pair's first tile does the work, and that of the second exits at once.

A tile without a partner, such as a single token, goes to both consumers, and one of them stores it.
Such a block waits for memory, so the idle products cost little.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base.arrays import Index, broadcast_index
from maskattn._problem import schedule
from maskattn._problem.problem import Problem
from maskattn._problem.ranges import Hull, Range
from maskattn._problem.sources import KVSource, PagedKV
from maskattn.pallas.kernels import wgmma
from maskattn.pallas.kernels.base import Tiles
from maskattn.pallas.kernels.combine import DecodeOutputs, SplitOutputs
from maskattn.pallas.kernels.decode import DecodeInputs, DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardScratch
from maskattn.pallas.kernels.splits import Split, SplitScheduler
from maskattn.pallas.kernels.wgmma.forward import PingPongKernel
from maskattn.pallas.parts.global_memory import Copy
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.zeroing import LiveSpan

_CONSUMERS = 2

type _Batch = tuple[Index, ...]


def in_place_of(alone: DecodeKernel, problem: Problem) -> DecodeKernel:
    """This kernel, if the step has pairs of tiles and it serves them.

    Batch invariance rules it out, since a sequence's kernel would depend on the size of the step.
    """
    source, shapes = problem.source, alone.shapes
    has_pairs = isinstance(source, PagedKV) and source.partner is not None
    serves = alone.gpu.family == "wgmma" and not shapes.converts_kv and not alone.reproducible
    if not (has_pairs and serves and isinstance(problem.pattern, Range)):
        return alone
    table = wgmma.TILES["forward"]
    _, keys, stages = table[min(n for n in table if n >= max(shapes.features))][0]
    tiles = Tiles(ROWS, keys, stages)
    return PairedDecodeKernel(alone.gpu, alone.matmul, shapes, tiles, _CONSUMERS, False, width=keys)


@dataclasses.dataclass(frozen=True)
class PairedDecodeKernel(DecodeKernel, PingPongKernel):
    """`tiles.queries` are those of one consumer."""

    consumers_share_rows = False

    def scratch(self) -> ForwardScratch:
        both = self.tiles._replace(queries=_CONSUMERS * ROWS)
        scratch = PingPongKernel.scratch(dataclasses.replace(self, tiles=both))
        query = Stages.of(self.gpu, _CONSUMERS, scratch.query.buffer, runs=_CONSUMERS)
        return dataclasses.replace(scratch, query=query)

    def tiles_of(self, side: SideInputs, source: KVSource, batch: _Batch) -> Index:
        """Both tiles of a pair count the same, and so get as many splits."""
        hull = _hull(side, (*batch, 0), _partner(source, batch))
        return schedule.range_schedule(hull, self.tiles.keys).total

    def inside(self, scheduler: SplitScheduler, inputs: DecodeInputs) -> SplitScheduler:  # type: ignore[override]
        has_work = lambda batch: _partner(inputs.addresses, batch) >= 0
        return super().inside(scheduler, inputs)._replace(has_work=has_work)

    def plan(  # type: ignore[override]
        self,
        inputs: DecodeInputs,
        results: SplitOutputs | DecodeOutputs,
        scratch: ForwardScratch,
        item: Split,
    ) -> WorkPlan:
        side, partner = inputs.side, _partner(inputs.addresses, item.owner[:-1])
        hull = _hull(side, item.owner, partner)
        steps = item.of(schedule.range_schedule(hull, self.tiles.keys))
        live = LiveSpan(hull.any_start, hull.any_stop, side.zero_from)
        key, value = self.key_streams(inputs, scratch, item.owner, steps, live)
        queries_of = lambda consumer: scratch.query.buffer[0].cut(0, consumer * ROWS, ROWS)

        def query_copies(consumer: int) -> list[Copy]:
            *batch, head = _moved(item.owner, consumer * partner)
            return inputs.query.copies(lambda row: (*batch, row), head, queries_of(consumer))

        def consume(pipe: Pipeline, consumer: Index) -> None:
            ahead = consumer * partner
            own = item._replace(
                owner=_moved(item.owner, ahead), slot=item.slot + ahead * item.slots_to_next
            )
            tile, query = side.first_tile(own.owner, 0), queries_of(consumer)
            pattern, scoring = tile.hold((side.pattern, side.scoring))
            rows = ForwardConsumer(
                tile, steps, pattern, scoring, query, key, value, [], pipe, scratch, consumer
            )
            done = self.accumulate(rows)
            store = functools.partial(self._epilogue, rows, *done, side, results, own)
            pl.when(ahead == consumer)(store)

        query = Stream(scratch.query, lambda *_: [*query_copies(0), *query_copies(1)])
        return WorkPlan([query], [key, value], steps.total, consume)


def _partner(source: KVSource, batch: _Batch) -> jax.Array:
    """1 in a pair's first tile, -1 in its second, and else 0. A shard's edge may cut a pair."""
    assert isinstance(source, PagedKV) and source.partner is not None
    shape = source.partner.shape
    at = broadcast_index(batch, shape)
    partner = source.partner[(*at, 0, 0, 0)]
    return jnp.where((at[-1] + partner >= 0) & (at[-1] + partner < shape[-4]), partner, 0)


def _moved(owner: tuple[Index, ...], entries: Index) -> tuple[Index, ...]:
    *outer, entry, head = owner
    return *outer, entry + entries, head


def _hull(side: SideInputs, owner: tuple[Index, ...], partner: Index) -> Hull:
    """Of a tile and its partner. Their queries are consecutive, so their keys leave no gap."""

    def of_tile(owner: tuple[Index, ...]) -> Hull:
        tile = side.first_tile(owner, 0)
        pattern = tile.read(side.pattern)
        assert isinstance(pattern, Range)
        return pattern.hull(tile.coordinates, 0, ROWS - 1, key_major=False)

    one, other = of_tile(owner), of_tile(_moved(owner, partner))
    is_empty = lambda hull: hull.any_start >= hull.any_stop
    unless_empty = lambda hull, instead: jax.tree.map(
        functools.partial(jnp.where, is_empty(hull)), instead[:2], hull[:2]
    )
    starts, stops = zip(unless_empty(one, other), unless_empty(other, one), strict=True)
    return Hull(
        jnp.minimum(*starts),
        jnp.maximum(*stops),
        jnp.maximum(one.all_start, other.all_start),
        jnp.minimum(one.all_stop, other.all_stop),
    )
