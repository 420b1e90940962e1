"""Chunked prefill in a ragged step on sm90: the ping-pong loop, with split-KV and GQA packing.

A ragged step arrives with 64 packed rows in each batch entry. A thread block takes two adjacent
tiles of one sequence, one for each consumer, so they share each load of K and V and overlap each
other's softmax. The first tile's thread block does the work, and the second's exits at once.

A tile without a partner, such as a single token, goes to both consumers, and the first stores it.
Such a thread block is memory-bound, so the redundant matmuls cost little.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base.arrays import Index, broadcast_index
from maskattn._problem import schedule
from maskattn._problem.problem import Problem
from maskattn._problem.ranges import Hull, Range
from maskattn._problem.sources import KVSource, PagedKV
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardInputs, ForwardScratch
from maskattn.pallas.kernels.wgmma.forward import PingPongKernel
from maskattn.pallas.parts.global_memory import Copy
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.zeroing import LiveSpan

type _Indices = tuple[Index, ...]


def has_pairs(problem: Problem) -> bool:
    has_partners = isinstance(problem.source, PagedKV) and problem.source.partner is not None
    return has_partners and isinstance(problem.pattern, Range)


@dataclasses.dataclass(frozen=True)
class PairedDecodeKernel(DecodeKernel, PingPongKernel):
    """`tiles.queries` counts the queries of one consumer."""

    consumers_share_rows = False

    def scratch(self) -> ForwardScratch:
        both = self.tiles._replace(queries=2 * ROWS)
        scratch = PingPongKernel.scratch(dataclasses.replace(self, tiles=both))
        query = Stages.of(self.gpu, self.consumers, scratch.query.buffer, runs=2)
        return dataclasses.replace(scratch, query=query)

    def count_tiles(self, side: SideInputs, source: KVSource, batch: _Indices) -> Index:
        """The two tiles of a pair get the same count, and so the same number of splits."""
        hull = _pair_hull(side, (*batch, 0), _partner(source, batch))
        return schedule.range_schedule(hull, self.tiles.keys).total

    def bind(self, scheduler: Any, inputs: ForwardInputs) -> Any:
        has_work = lambda batch: _partner(inputs.addresses, batch) >= 0
        return dataclasses.replace(super().bind(scheduler, inputs), has_work=has_work)

    def plan(
        self, inputs: ForwardInputs, outputs: Any, scratch: ForwardScratch, item: Any
    ) -> WorkPlan:
        side, partner = inputs.side, _partner(inputs.addresses, item.owner[:-1])
        hull = _pair_hull(side, item.owner, partner)
        steps = item.steps_of(schedule.range_schedule(hull, self.tiles.keys))
        live = LiveSpan(hull.any_start, hull.any_stop, side.zero_from)
        key, value = self.kv_streams(inputs, scratch, item.owner, steps, live)
        q_of = lambda consumer: scratch.query.buffer[0].cut(0, consumer * ROWS, ROWS)

        def q_copies(consumer: int) -> list[Copy]:
            owner = _advance_entry(item.owner, consumer * partner)
            return inputs.query.copies(lambda row: (*owner, row), 0, q_of(consumer))

        def consume(pipe: Pipeline, consumer: Index) -> None:
            offset = consumer * partner  # Of this consumer's batch entry.
            owner = _advance_entry(item.owner, offset)
            split = item._replace(owner=owner, id=item.id + offset * item.ids_to_next_entry)
            tile, q = side.first_tile(owner, 0), q_of(consumer)
            held = self.hold(side, tile)
            wg = ForwardConsumer(
                consumer, pipe, scratch, held, steps, tile, tile, q, key, value, ()
            )
            softmax, o = self.main_loop(wg)
            pl.when(offset == consumer)(lambda: self.epilogue(wg, softmax, o, outputs, split))

        query = Stream(scratch.query, lambda *_: [*q_copies(0), *q_copies(1)])
        return WorkPlan([query], [key, value], steps.total, consume)


def _partner(source: KVSource, batch: _Indices) -> jax.Array:
    """1 in a pair's first tile, -1 in its second, and else 0. A shard's edge may cut a pair."""
    assert isinstance(source, PagedKV) and source.partner is not None
    shape = source.partner.shape
    at = broadcast_index(batch, shape)
    partner = source.partner[(*at, 0, 0, 0)]
    return jnp.where((at[-1] + partner >= 0) & (at[-1] + partner < shape[-4]), partner, 0)


def _advance_entry(owner: _Indices, entries: Index) -> _Indices:
    *outer, entry, head = owner
    return *outer, entry + entries, head


def _pair_hull(side: SideInputs, owner: _Indices, partner: Index) -> Hull:
    """The keys that a pair of tiles sees. Its queries are consecutive, so there is no gap."""

    def tile_hull(owner: _Indices) -> Hull:
        tile = side.first_tile(owner, 0)
        pattern = tile.read(side.pattern)
        assert isinstance(pattern, Range)
        return pattern.hull(tile.coordinates, 0, ROWS - 1, key_major=False)

    one, other = tile_hull(owner), tile_hull(_advance_entry(owner, partner))
    unless_empty = lambda hull, instead: jax.tree.map(
        functools.partial(jnp.where, hull.any_start >= hull.any_stop), instead[:2], hull[:2]
    )
    starts, stops = zip(unless_empty(one, other), unless_empty(other, one), strict=True)
    return Hull(
        jnp.minimum(*starts),
        jnp.maximum(*stops),
        jnp.maximum(one.all_start, other.all_start),
        jnp.minimum(one.all_stop, other.all_stop),
    )
