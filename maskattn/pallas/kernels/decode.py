"""The decode kernel: the forward kernel's main loop, with GQA packing and split-KV.

The queries of all heads that share a key head become the rows of one tile, so K and V are read
once. `splits.py` divides the keys among thread blocks, and `combine.py` merges their results.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from maskattn._base import mosaic
from maskattn._base.arrays import Index, round_up, udivmod
from maskattn._base.records import axes_of
from maskattn._math.softmax import OnlineSoftmax
from maskattn._problem.coordinates import Repeats
from maskattn._problem.patterns import AllOf, Flags, Holes
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.ranges import Range
from maskattn._problem.schedule import RowSchedule
from maskattn._problem.sources import KVSource
from maskattn.pallas.kernels import forward
from maskattn.pallas.kernels.combine import CombineKernel, SplitOutputs
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardInputs, ForwardOutputs
from maskattn.pallas.kernels.splits import Split, SplitBudget, SplitScheduler
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.registers import COLUMNS, ROWS, RegisterTile, SideInput, span
from maskattn.pallas.parts.side_inputs import SideInputs

_MAX_BLOCKS_PER_SM = 2  # The registers allow no more.


def has_few_queries(problem: Problem) -> bool:
    """Whether a GQA group's queries fit one tile. MLA has only a decode kernel."""
    return problem.queries * problem.group <= ROWS or problem.source.is_latent


def _pack_gqa(problem: Problem) -> Problem:
    """The same problem with one query head per key head. Its rows are `(query, group)`."""
    queries, group, key_heads = problem.queries, problem.group, problem.key_heads
    if group == 1:
        return problem

    def pack(x: jax.Array, axes: str) -> jax.Array:
        if axes == "tn-":
            return pack(x.swapaxes(-2, -3), "nt-").swapaxes(-2, -3)
        if not axes.startswith("nt") or x.shape[-3:-1] == (1, 1):
            return x
        *batch, heads, rows, last = x.shape
        x = x.reshape(*batch, *((1, 1) if heads == 1 else (key_heads, group)), rows, last)
        x = jnp.broadcast_to(x, (*x.shape[:-3], group, queries, last)).swapaxes(-2, -3)
        return x.reshape(*x.shape[:-3], queries * group, last)

    packed = jax.tree.map(pack, problem, axes_of(problem))
    coordinates = problem.coordinates.within(Repeats(group), None, len(problem.batch))
    return dataclasses.replace(packed, coordinates=coordinates)


@dataclasses.dataclass(frozen=True)
class DecodeKernel(forward.ForwardKernel):
    _: dataclasses.KW_ONLY
    reproducible: bool = False  # Batch invariance: a sequence's bits do not depend on the others.
    is_split: bool = False  # Set by `__call__`. The kernel then writes `SplitOutputs`.

    name = "decode"
    consumers_share_rows = True

    def is_worthwhile(self, problem: Problem) -> bool:
        """Whether there is a GQA group to pack, or keys to split.

        Otherwise the forward kernel does the same work without transposing Q and O, which is free
        only for a single query.
        """
        if problem.group > 1 or problem.queries == 1 or problem.source.page_size is not None:
            return True
        return self._budget(problem).max_splits > 1

    def __call__(self, problem: Problem) -> AttentionResults:
        packed, batch, queries = _pack_gqa(problem), problem.batch, problem.queries
        budget = self._budget(packed)
        kernel = dataclasses.replace(self, is_split=budget.max_splits > 1)
        outputs = kernel._attend_packed(packed, budget)
        shape = *batch, problem.key_heads, queries, problem.group
        o = outputs.output.unpadded(packed.queries, problem.head_sizes[1]).reshape(*shape, -1)
        statistics = [x[..., : packed.queries].reshape(shape) for x in outputs.statistics]
        o = o.swapaxes(-3, -4).reshape(*batch, queries, problem.heads, -1)
        lse, *max_logit = (x.mT.reshape(*batch, -1, queries) for x in statistics)
        results = AttentionResults(o, lse, None, *max_logit)
        return results if kernel.is_split else problem.fill_failed(results)

    def _budget(self, packed: Problem) -> SplitBudget:
        entries, (rows, tiles) = math.prod(packed.batch), self.tiles.grid(packed).shape
        if self.reproducible:  # A page table's width depends on the batch, so it must not count.
            return SplitBudget.fixed(entries, None if packed.source.page_size else tiles)
        per_sm = min(self.gpu.smem_bytes // launch.shared_bytes(self.scratch()), _MAX_BLOCKS_PER_SM)
        at_once = self.gpu.sm_count * per_sm // (packed.heads * rows)
        return SplitBudget.filling(entries, tiles, at_once, is_ragged=packed.pattern is not None)

    def _attend_packed(self, problem: Problem, budget: SplitBudget) -> ForwardOutputs:
        gpu, scratch, grid = self.gpu, self.scratch(), self.tiles.grid(problem)
        side = _drop_schedule_table(SideInputs.of(gpu, problem, grid, key_major=False))
        q = problem.query.swapaxes(-2, -3)[..., None, :]  # Head-major: see `q_index`.
        count_tiles = functools.partial(self.count_tiles, side, problem.source)
        tiles_before = budget.running_sum(problem.batch, count_tiles)
        query = GmemArray.of(gpu, q, scratch.query.buffer)
        inputs = ForwardInputs(query, *self.kv_inputs(problem), side, tiles_before=tiles_before)

        owners, features = (*problem.batch, problem.heads), self.shapes.value_features
        shape = budget.ids, problem.heads, problem.queries, 1, problem.head_sizes[1]
        staging = self.staging(scratch)
        output = GmemArray.result(gpu, shape, self.shapes.dtype, ROWS, features, staging)
        per_row = lambda *last: jax.ShapeDtypeStruct((*owners, grid.padded[0], *last), jnp.float32)
        scheduler: Any = SplitScheduler(budget, owners, grid.shape[0])
        run = lambda outputs: self.launch(self.name, inputs, outputs, side, scheduler, zeroes=True)
        statistics = (per_row(),) * (1 + self.with_max_logit)
        if not self.is_split:
            return run(ForwardOutputs(output, statistics))
        per_split = per_row(round_up(budget.max_splits, COLUMNS))
        id_spans = jax.ShapeDtypeStruct((*problem.batch, 2), jnp.int32)
        splits: Any = run(SplitOutputs(output, per_split, per_split, id_spans))
        mode = side.scoring.kernel_softmax_mode()
        combine = CombineKernel(gpu, self.matmul, mode, features, is_staged=staging is not None)
        return combine(problem, splits, side.sinks, statistics)

    def bind(self, scheduler: Any, inputs: ForwardInputs) -> Any:
        count = functools.partial(self.count_tiles, inputs.side, inputs.addresses)
        return dataclasses.replace(scheduler, count_tiles=count, tiles_before=inputs.tiles_before)

    def count_tiles(self, side: SideInputs, source: KVSource, batch: tuple[Index, ...]) -> Index:
        """A batch entry's key tiles. With `Holes`, only as many as its real tokens would fill."""
        row = side.coordinates.grid.shape[0] - 1
        tile = side.first_tile((*batch, 0), row)
        if (holes := _holes(side)) is None:
            return side.row_schedule(tile, row).total
        first, stop = _tiles_in_range(side, tile)
        filled = jnp.maximum(tile.read(holes.real_count), 0) + tile.shape[1] - 1
        return jnp.minimum(stop - first, udivmod(filled, tile.shape[1])[0])

    def schedule(self, side: SideInputs, item: Split) -> tuple[Index, RegisterTile, RowSchedule]:
        tile = side.first_tile(item.owner, item.row)
        if _holes(side) is None:
            return item.row, tile, item.steps_of(side.row_schedule(tile, item.row))
        first, stop = _tiles_in_range(side, tile)
        assert side.seen_keys is not None
        first = side.seen_keys.first_live(tile.owner, first, stop, tile.shape[1])  # Left padding.
        steps = RowSchedule(stop - first, stop - first, lambda step: first + step)
        return item.row, tile, item.steps_of(steps)

    def q_index(self, owner: tuple[Index, ...]) -> tuple[tuple[Index, ...], Index]:
        """Q is `[..., key head, row, 1, feature]`, which for one token needs no transpose."""
        return owner, 0

    def hold(self, side: SideInputs, tile: RegisterTile) -> SideInputs:
        """With split-KV, the combine kernel adds the sinks."""
        return dataclasses.replace(
            super().hold(side, tile), sinks=None if self.is_split else side.sinks
        )

    def epilogue(
        self, wg: ForwardConsumer, softmax: OnlineSoftmax, o: jax.Array, outputs: Any, item: Split
    ) -> None:
        (*batch, head), first = item.owner, wg.tile.start[0]
        self.store_o(wg, o, outputs.output, (item.id, head, first), 0)
        at = *item.owner, span(first, ROWS)

        @pl.when(self.feature_slice(wg.number)[0] == 0)
        def _() -> None:
            if not self.is_split:
                outputs.store_statistics(at, softmax)
                return
            mosaic.store_uncoalesced(outputs.row_max.at[(*at, item.number)], softmax.row_max)
            mosaic.store_uncoalesced(outputs.row_sum.at[(*at, item.number)], softmax.row_sum)

            @pl.when(item.number + head + item.row == 0)
            def _() -> None:
                outputs.id_spans[(*batch, 0)], outputs.id_spans[(*batch, 1)] = item.id, item.splits


def _holes(side: SideInputs) -> Holes | None:
    """The pattern's `Holes`, if its first leaf is a range from which to schedule the tiles."""
    leaves = side.pattern.children if isinstance(side.pattern, AllOf) else ()
    if leaves and isinstance(leaves[0], Range) and all(isinstance(x, Flags) for x in leaves[1:]):
        return next((x for x in leaves if isinstance(x, Holes)), None)
    return None


def _drop_schedule_table(side: SideInputs) -> SideInputs:
    """With `Holes`, every tile in the range is visited and masked, by `seen_keys`'s flags."""
    if (holes := _holes(side)) is None:
        return side
    assert isinstance(side.pattern, AllOf) and side.seen_keys is not None
    seen = dataclasses.replace(holes, flags=SideInput(side.seen_keys.tokens, (1,)))  # type: ignore[arg-type]
    pattern = AllOf(tuple(seen if x is holes else x for x in side.pattern.children))
    return dataclasses.replace(side, pattern=pattern, table=None)


def _tiles_in_range(side: SideInputs, tile: RegisterTile) -> tuple[jax.Array, jax.Array]:
    """The first key tile of the pattern's range, and one past its last."""
    start, stop = tile.read(side.pattern.children[0]).seen_span(tile.coordinates)  # type: ignore[union-attr]
    first, last = (udivmod(x, tile.shape[1])[0] for x in (start, stop + tile.shape[1] - 1))
    return jnp.int32(first), jnp.where(start < stop, last, first)
