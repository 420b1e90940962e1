"""Attention for a few queries, on the forward kernel's main loop.

The queries of all heads that share a key head become the rows of one tile, so K and V are read
once. The keys are split among blocks as `splits` describes, and `combine` joins the parts.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index, Shape, round_up, udivmod
from maskattn._base.records import axes_of, maybe, record
from maskattn._math.softmax import OnlineSoftmax
from maskattn._problem import problem as problems
from maskattn._problem.coordinates import Repeats
from maskattn._problem.patterns import AllOf, Flags, Holes
from maskattn._problem.problem import Problem
from maskattn._problem.ranges import Range
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.sources import KVSource
from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.combine import CombineKernel, DecodeOutputs, SplitOutputs
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardKernel
from maskattn.pallas.kernels.splits import Split, SplitBudget, SplitScheduler
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.global_memory import Copy, GmemArray, Locate
from maskattn.pallas.parts.registers import (
    COLUMNS,
    ROWS,
    Ref,
    RegisterTile,
    SideInput,
    as_side_inputs,
    span,
)
from maskattn.pallas.parts.shared_memory import SmemTile
from maskattn.pallas.parts.side_inputs import SideInputs

_MOST_RESIDENT = 2  # Blocks a multiprocessor, as far as its registers go.


def suits(problem: Problem) -> bool:
    return problem.queries * problem.group <= ROWS or problem.source.is_latent


def pack(problem: Problem) -> Problem:
    """The same problem with one query head a key head. Row `t * group + g` is query `t`."""
    queries, group, key_heads = problem.queries, problem.group, problem.key_heads
    if group == 1:
        return problem

    def pack_array(x: jax.Array, axes: str) -> jax.Array:
        if axes == "tn-":
            return pack_array(x.swapaxes(-2, -3), "nt-").swapaxes(-2, -3)
        if not axes.startswith("nt") or x.shape[-3:-1] == (1, 1):
            return x
        *batch, heads, rows, last = x.shape
        x = x.reshape(*batch, *((1, 1) if heads == 1 else (key_heads, group)), rows, last)
        x = jnp.broadcast_to(x, (*x.shape[:-3], group, queries, last)).swapaxes(-2, -3)
        return x.reshape(*x.shape[:-3], queries * group, last)

    packed = jax.tree.map(pack_array, problem, axes_of(problem))
    at = problem.coordinates.within(Repeats(group), None, len(problem.batch))
    return dataclasses.replace(packed, coordinates=at)


@record
class HeadMajor:
    """Packed queries as `[..., head, row, 1, feature]`, which is how one token's heads lie."""

    tensor: GmemArray

    @property
    def shape(self) -> Shape:
        *batch, heads, rows, _, features = self.tensor.shape
        return *batch, rows, heads, features

    def copies(self, locate: Locate, head: Index, tile: SmemTile) -> list[Copy]:
        return self.tensor.copies(lambda row: (*locate(row)[:-1], head, locate(row)[-1]), 0, tile)


@record
class DecodeInputs(forward.ForwardInputs):
    before: Ref = None  # The running sum of tiles, where XLA has made it.


@dataclasses.dataclass(frozen=True)
class DecodeKernel(ForwardKernel):
    """With `reproducible`, an entry's bits do not depend on the rest of its batch."""

    _: dataclasses.KW_ONLY
    reproducible: bool = False
    budget: SplitBudget = dataclasses.field(default=SplitBudget(1), compare=False)

    name = "decode"
    consumers_share_rows = True  # Each then has some of the output's features.

    def __call__(self, problem: Problem) -> problems.AttentionResults:
        packed, batch, queries = pack(problem), problem.batch, problem.queries
        budget = self._budget(packed)
        found = dataclasses.replace(self, budget=budget)._run(packed)
        shape = *batch, problem.key_heads, queries, problem.group
        output = found.output.unpadded(packed.queries, problem.head_sizes[1]).reshape(*shape, -1)
        lse, *max_logit = (
            x[..., : packed.queries].reshape(shape).mT.reshape(*batch, -1, queries)
            for x in found.rows
        )
        results = problems.AttentionResults(
            output.swapaxes(-3, -4).reshape(*batch, queries, problem.heads, -1),
            lse,
            None,
            *max_logit,
        )
        return problem.fill_failed(results) if budget.most == 1 else results

    def is_worthwhile(self, problem: Problem) -> bool:
        """Whether there is a GQA group to pack, or keys to split.

        Otherwise the forward kernel does the same work without transposing Q and O, which costs
        nothing only for a single query.
        """
        if problem.group > 1 or problem.queries == 1 or problem.source.page_size is not None:
            return True
        return self._budget(problem).most > 1

    def _budget(self, packed: Problem) -> SplitBudget:
        entries, (rows, tiles) = math.prod(packed.batch), packed.grid(*self.tiles[:2]).shape
        if self.reproducible:  # A page table is as wide as its batch needs, so that may not count.
            return SplitBudget.fixed(entries, None if packed.source.page_size else tiles)
        fit = min(self.gpu.smem_bytes // launch.shared_bytes(self.scratch()), _MOST_RESIDENT)
        resident = self.gpu.sm_count * fit // (packed.heads * rows)
        return SplitBudget.filling(entries, tiles, resident, is_ragged=packed.pattern is not None)

    def _run(self, problem: Problem) -> DecodeOutputs:
        """Of a packed problem."""
        budget, scratch, grid = self.budget, self.scratch(), problem.grid(*self.tiles[:2])
        side = _without_table(SideInputs.of(self.gpu, problem, grid, key_major=False))
        query = problem.query.swapaxes(-2, -3)[..., None, :]
        tiles = functools.partial(self.tiles_of, side, problem.source)
        before = budget.running_sum(problem.batch, tiles)
        by_head = HeadMajor(GmemArray.of(self.gpu, query, scratch.query.buffer))
        inputs = DecodeInputs(by_head, *self.stored(problem), side, before)  # type: ignore[arg-type]

        owners, size = (*problem.batch, problem.heads), problem.head_sizes[1]
        features, staging = self.shapes.value_features, self._staging(scratch)
        shape = budget.slots, problem.heads, problem.queries, 1, size
        output = GmemArray.result(self.gpu, shape, self.shapes.dtype, ROWS, features, staging)
        rows = lambda *last: jax.ShapeDtypeStruct((*owners, grid.padded[0], *last), jnp.float32)
        scheduler = SplitScheduler(budget, owners, grid.shape[0])
        start: Callable[..., Any] = functools.partial(self.launch, self.name, inputs, zeroes=True)
        run = lambda results: start(results, side, scheduler)
        if budget.most == 1:
            return run(DecodeOutputs(output, (rows(),) * (1 + self.with_max_logit)))
        columns, places = rows(round_up(budget.most, COLUMNS)), (*problem.batch, 2)
        parts = run(SplitOutputs(output, columns, columns, jax.ShapeDtypeStruct(places, jnp.int32)))
        mode = side.scoring.kernel_softmax_mode()
        combine = CombineKernel(
            self.gpu, self.matmul, mode, features, staging is not None, self.with_max_logit
        )
        failed = as_side_inputs(problem.failed, key_major=False)
        return combine(
            parts,
            side.sinks,
            failed,  # type: ignore[arg-type]
            problem.queries,
            size,
        )

    def inside(self, scheduler: SplitScheduler, inputs: DecodeInputs) -> SplitScheduler:  # type: ignore[override]
        tiles = functools.partial(self.tiles_of, inputs.side, inputs.addresses)
        return scheduler._replace(tiles=tiles, before=inputs.before)

    def tiles_of(self, side: SideInputs, source: KVSource, batch: tuple[Index, ...]) -> Index:
        """How many tiles an entry's first head visits; with holes, how many its tokens fill."""
        row = side.coordinates.grid.shape[0] - 1
        tile = side.first_tile((*batch, 0), row)
        if (holes := _holes(side)) is None:
            return side.row_schedule(tile, row).total
        first, stop = _span(side, tile)
        filled = jnp.maximum(tile.read(holes.real_count), 0) + tile.shape[1] - 1
        return jnp.minimum(stop - first, udivmod(filled, tile.shape[1])[0])

    def steps(self, side: SideInputs, tile: RegisterTile, row: Index, item: Split) -> RowSchedule:  # type: ignore[override]
        if _holes(side) is None:
            return item.of(side.row_schedule(tile, row))
        first, stop = _span(side, tile)
        assert side.seen_keys is not None
        first = side.seen_keys.first_live(tile.owner, first, stop, tile.shape[1])
        return item.of(RowSchedule(stop - first, stop - first, lambda step: first + step))

    def _epilogue(  # type: ignore[override]
        self,
        rows: ForwardConsumer,
        softmax: OnlineSoftmax,
        accumulator: jax.Array,
        side: SideInputs,
        results: SplitOutputs | DecodeOutputs,
        item: Split,
    ) -> None:
        (*batch, head), first = item.owner, rows.tile.start[0]
        sinks = side.sinks if isinstance(results, DecodeOutputs) else None
        output = self.finish(rows, softmax, accumulator, side, sinks)
        staging = maybe(lambda x: x[rows.consumer], self._staging(rows.scratch))
        share = rows.consumer if self.consumers_share_rows else 0
        feature = share * output.shape[1]
        results.output.store((item.slot, head, first), 0, output, staging, feature)
        at = *item.owner, span(first, ROWS)

        @pl.when(share == 0)
        def _() -> None:
            if isinstance(results, DecodeOutputs):
                results.store_rows(at, softmax)
                return
            mosaic.store_uncoalesced(results.row_max.at[(*at, item.part)], softmax.row_max)
            mosaic.store_uncoalesced(results.row_sum.at[(*at, item.part)], softmax.row_sum)

            @pl.when(item.part + head + item.row == 0)
            def _() -> None:
                results.places[(*batch, 0)], results.places[(*batch, 1)] = item.slot, item.parts


def _holes(side: SideInputs) -> Holes | None:
    """The pattern's `Holes`, if its first part is a range that can schedule it."""
    parts = side.pattern.children if isinstance(side.pattern, AllOf) else ()
    if parts and isinstance(parts[0], Range) and all(isinstance(x, Flags) for x in parts[1:]):
        return next((x for x in parts if isinstance(x, Holes)), None)
    return None


def _without_table(side: SideInputs) -> SideInputs:
    """A cache's holes need no table, and share their flags with the keys that are seen."""
    if (holes := _holes(side)) is None:
        return side
    assert isinstance(side.pattern, AllOf) and side.seen_keys is not None
    seen = dataclasses.replace(holes, flags=SideInput(side.seen_keys.tokens, (1,)))  # type: ignore[arg-type]
    pattern = AllOf(tuple(seen if x is holes else x for x in side.pattern.children))
    return dataclasses.replace(side, pattern=pattern, table=None)


def _span(side: SideInputs, tile: RegisterTile) -> tuple[jax.Array, jax.Array]:
    """The first tile of the pattern's range, and one past its last."""
    start, stop = tile.read(side.pattern.children[0]).seen_span(tile.coordinates)  # type: ignore[union-attr]
    first, last = (udivmod(x, tile.shape[1])[0] for x in (start, stop + tile.shape[1] - 1))
    return jnp.int32(first), jnp.where(start < stop, last, first)
