"""The kernel for dK and dV. A block keeps one tile of keys, and streams the queries that see it.

Its tiles have keys for rows. When it is `fused`, it also adds up dQ, by TMA and in float32, which
makes five products a tile in place of seven. The order of that sum differs from run to run.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._pattern import Pattern
from maskattn._schedule import Visits
from maskattn._tile import Index
from maskattn.pallas import launch, pipeline, products, tokens
from maskattn.pallas.backward_layout import BackwardKeys, Division, Inputs, Results, Scratch
from maskattn.pallas.gradients import Factors, TileGradients, tile_gradients
from maskattn.pallas.pipeline import Feed, Stream
from maskattn.pallas.products import Shared, Sum
from maskattn.pallas.registers import (
    RegisterTile,
    load_along,
    span,
    spread,
    store_scattered,
    zeros,
)
from maskattn.pallas.walk import Guide, each_step


def run(kernel: BackwardKeys, inputs: Inputs, results: Results, division: Division) -> Results:
    shapes, rows = kernel.shapes, -(-inputs.key.shape[1] // kernel.tiles.keys)
    streamed = shapes.dtype.itemsize * (shapes.key_features + shapes.value_features)
    streamed += 4 * shapes.key_features * kernel.fused
    blocks = launch.Blocks(
        division.batch // division.spacing[0],
        division.heads // (division.fold * division.spacing[1]),
        rows * kernel.slices,
        inputs.query.shape[1] * division.fold * streamed,
    )
    body = functools.partial(_run_block, kernel, blocks, division)
    name = "backward" if kernel.fused else "backward_dkv"
    return launch.launch(
        kernel.gpu,
        name,
        body,
        inputs,
        results,
        kernel.scratch(),
        blocks,
        kernel.workers,
        shapes.approximates(inputs.guide.scoring),
    )


def _run_block(
    kernel: BackwardKeys,
    blocks: launch.Blocks,
    division: Division,
    inputs: Inputs,
    results: Results,
    scratch: Scratch,
) -> None:
    (queries, keys, _), guide, fold = kernel.tiles, inputs.guide, division.fold
    b, unit, row = blocks.here()  # Early keys are seen the most.
    row, slice_ = launch.divide(row, kernel.slices)
    if inputs.phase is not None:
        entry, member = launch.divide(inputs.phase[0], division.spacing[1])
        b, unit = b * division.spacing[0] + entry, unit * division.spacing[1] + member
    batch, heads = (b, division.batch), (unit * fold, division.heads)
    block = RegisterTile(batch, heads, (row * keys, 0), (keys, queries), key_major=True)
    tiles = guide.schedule.visits(batch, heads, row)

    def place(step: Index) -> tuple[Index, Index]:
        step, member = launch.divide(step, fold)
        return tiles.tile(step), unit * fold + member

    own = lambda _: (row, unit * fold)
    # Only the product for dQ would spread what an unseen key holds.
    key = scratch.key.stream(inputs.key, block, own, guide.live_keys if kernel.fused else None)
    value = scratch.value.stream(inputs.value, block, own)
    d_output = scratch.d_output.stream(inputs.d_output, block, place, inputs.live_queries)
    bare = scratch.query.stream(inputs.query, block, place, inputs.live_queries)

    def with_statistics(step: Index, slot: Index) -> list[tokens.Copy]:
        index, head = place(step)
        statistics = inputs.statistics.at[b, head, index], scratch.statistics.at[slot]
        return [*bare.copies(step, slot), statistics]

    query = dataclasses.replace(bare, copies=with_statistics)
    visits = Visits(tiles.partial * fold, tiles.total * fold, place)  # type: ignore[arg-type]

    def work(feed: Feed, worker: Index) -> None:
        part = worker if kernel.shares_keys else slice_
        rows = _Rows(kernel, scratch, results, feed, (d_output, query), block, worker, part)
        rows.finish(rows.accumulate(guide, visits, one_head=fold == 1), guide, unit)

    pipeline.run(kernel.gpu, kernel.workers, [key, value], [d_output, query], visits.total, work)


def _opaque_zero(step: Index) -> Index:
    """Keeps the compiler from working out, before the loop, the address of each piece of K and V.

    They would overflow the uniform registers, and push accumulators out to local memory.
    """
    return step >> 30


class _Totals(NamedTuple):
    d_key: jax.Array
    d_value: jax.Array
    sums: dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The keys of one warpgroup, and the `part` of their features that it sums."""

    kernel: BackwardKeys
    scratch: Scratch
    results: Results
    feed: Feed
    streams: tuple[Stream, Stream]
    block: RegisterTile
    worker: Index
    part: Index

    def accumulate(self, guide: Guide, visits: Visits, *, one_head: bool) -> _Totals:
        kernel, scratch, results, feed = self.kernel, self.scratch, self.results, self.feed
        mine, (d_output, query) = self._mine(self.block), self.streams
        pattern, scoring = mine.hold((guide.pattern, guide.scoring), one_head=one_head)
        wanted = frozenset([*results.sums, *(() if results.d_bias is None else ["bias"])])

        def step(n: jax.Array, pattern: Pattern | None, totals: _Totals) -> _Totals:
            index, head = visits.tile(n)  # type: ignore[misc]
            whole = self.block.at_head(head).at_column(index * self.block.shape[1])
            tile = self._mine(whole)
            cotangents = scratch.d_output.buffer[feed.wait(d_output, n)]
            slot = feed.wait(query, n)
            queries = Factors(scratch.query.buffer[slot], cotangents)
            factors = self._keys(_opaque_zero(n)), Factors(*(x.part(self._own(1)) for x in queries))
            statistics: Any = [functools.partial(self._statistic, slot, i) for i in (0, 1)]
            found = tile_gradients(
                kernel.gpu.family, tile, pattern, scoring, factors, statistics, wanted
            )
            sums = self._add_shares(tile, found.shares, totals.sums)
            return _Totals(*self._multiply(n, whole, found, queries, totals), sums)

        features = kernel.shapes.key_features, kernel.shapes.value_features
        d_key, d_value = (zeros((mine.shape[0], n // kernel.parts)) for n in features)
        sums = {name: zeros(mine.shape[:1]) for name in results.sums}
        return each_step(visits, pattern, step, _Totals(d_key, d_value, sums))

    def finish(self, totals: _Totals, guide: Guide, unit: Index) -> None:
        kernel, results, scoring = self.kernel, self.results, guide.scoring
        mine = self._mine(self.block)
        b, first = mine.batch[0], mine.start[0]
        if kernel.fused and kernel.parts == 1:  # Both warpgroups read all of K, which dK replaces.
            plgpu.barrier_arrive(self.scratch.exchanged)
            plgpu.barrier_wait(self.scratch.exchanged)
        gradients = totals.d_key * scoring.fixed_scale, totals.d_value * scoring.dropout_gain
        for result, x, room in zip((results.d_key, results.d_value), gradients, self._keys(0)):
            staged = kernel.parts == 1 and result.data.dtype == room.ref.dtype
            result.store((b, first, unit), x, room if staged else None, self.part * x.shape[1])
        for name, x in totals.sums.items():
            store_scattered(results.sums[name].at[b, unit, self.part, span(first, len(x))], x)
        tokens.finish_stores(kernel.gpu)

    def _multiply(
        self, n: Index, whole: RegisterTile, found: TileGradients, queries: Factors, totals: _Totals
    ) -> tuple[jax.Array, jax.Array]:
        """The products that need a tile's weights or their cotangent. Ends the step."""
        kernel, scratch, (d_output, query) = self.kernel, self.scratch, self.streams
        weights: Any = found.weights
        d_dots: Any = found.d_dots
        copy = n & 1
        for buffer, x in (scratch.weights, weights), (scratch.d_dots, d_dots):
            if buffer is not None:
                buffer[copy].part(self._own(0), self._own(1)).store(x)
        if kernel.workers == 2:  # It also orders the reads of the statistics before their refill.
            plgpu.commit_smem()
        if scratch.exchanged is not None:
            plgpu.barrier_arrive(scratch.exchanged)
        if scratch.weights is not None:
            plgpu.barrier_wait(scratch.exchanged)
            weights = scratch.weights[copy]
        if scratch.d_dots is not None:  # Keeping it in registers as well would spill.
            d_dots = scratch.d_dots[copy].part(self._own(0))

        def body(d_key: Sum, d_value: Sum) -> tuple[jax.Array, jax.Array]:
            d_value.add(weights, self._own_features(queries.weighted))
            d_key.add(d_dots, self._own_features(queries.scored))

            def end(running: int) -> tuple[jax.Array, jax.Array]:
                values = d_value.read(running + 1)
                self.feed.release(d_output, n)
                keys = d_key.read(running)
                self.feed.release(query, n)
                return keys, values

            return self._add_d_query(n, whole, end) if kernel.fused else end(0)

        return products.with_sums(kernel.gpu.family, body, totals.d_key, totals.d_value)

    def _add_d_query(self, n: Index, whole: RegisterTile, meanwhile: Any) -> Any:
        """Adds this warpgroup's half of a tile of dQ, and returns `meanwhile(1)`."""
        scratch, result = self.scratch, self.results.d_query
        assert scratch.d_dots is not None and scratch.d_query is not None and result is not None
        (rows, features), staging = self.kernel.d_query_shape, scratch.d_query[self.worker]
        row, first = (
            (self.worker * rows, 0) if rows < whole.shape[1] else (0, self.worker * features)
        )
        at, width = (whole.batch[0], whole.start[1] + row, whole.head[0]), staging.shape[1]
        d_dots = scratch.d_dots[n & 1].T.part(span(row, rows))
        keys = lambda start: scratch.key.buffer[_opaque_zero(n)].part(columns=span(start, width))
        if not self.kernel.shares_keys:
            plgpu.barrier_wait(scratch.exchanged)

        def first_piece(d_query: Sum) -> Any:
            d_query.add(d_dots, keys(first))
            done = meanwhile(1)
            result.add(at, d_query.read(), staging, first)
            return done

        done = products.with_sums("wgmma", first_piece, (rows, width))
        for start in range(width, features, width):
            piece = products.multiply("wgmma", d_dots, keys(first + start))
            result.add(at, piece, staging, first + start)
        return done

    def _add_shares(
        self, tile: RegisterTile, shares: dict[str, jax.Array], sums: dict[str, jax.Array]
    ) -> dict[str, jax.Array]:
        if (d_bias := self.results.d_bias) is not None:
            target = d_bias.data.at[tile.window(d_bias)]
            once = self.kernel.slices == 1 or self.part == 0
            pl.when(once)(lambda: plgpu.atomic_add(target, shares["bias"]))
        return {name: x + shares[name].sum(axis=1) for name, x in sums.items()}

    def _statistic(self, slot: Index, which: int) -> jax.Array:
        tile = self._mine(self.block)
        first = which * self.block.shape[1] + tile.start[1]
        ref = self.scratch.statistics.at[slot, span(first, tile.shape[1])]
        return spread(1, load_along(1, ref), tile.shape)

    def _mine(self, tile: RegisterTile) -> RegisterTile:
        return tile.part(int(self.kernel.shares_keys), self.worker, self.kernel.workers)

    def _own(self, axis: int) -> Any:
        """This warpgroup's keys or queries, within a tile."""
        tile = self._mine(dataclasses.replace(self.block, start=(0, 0)))
        return span(tile.start[axis], tile.shape[axis])

    def _own_features(self, block: Shared) -> Shared:
        size = block.shape[1] // self.kernel.parts
        return block.part(columns=span(self.part * size, size))

    def _keys(self, zero: Index) -> Factors:
        blocks = self.scratch.key.buffer[zero], self.scratch.value.buffer[zero]
        return Factors(*(x.part(self._own(0)) for x in blocks))
