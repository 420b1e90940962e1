"""The forward kernel. A block keeps one tile of queries, and streams the keys that it sees."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn import _scores
from maskattn._pattern import Pattern
from maskattn._problem import Problem
from maskattn._schedule import Visits
from maskattn._softmax import Softmax, by_row
from maskattn._tile import Index, maybe, record
from maskattn.pallas import launch, pipeline, products, scrub, split, tokens
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.pipeline import Feed, Stream
from maskattn.pallas.products import Factor, Shared, Sum
from maskattn.pallas.registers import COLUMNS, ROWS, RegisterTile, span, store_scattered, zeros
from maskattn.pallas.tokens import Buffer, Tokens
from maskattn.pallas.walk import Guide, Shapes, Staged, Tiles, each_step


@record
class _Inputs:
    query: Tokens
    key: Tokens
    value: Tokens
    guide: Guide


@record
class _Results:
    """A split of the keys counts as a batch entry. `rows` holds `[batch, head, query]` arrays."""

    output: Tokens
    rows: tuple[Any, ...]


@record
class _Scratch:
    query: Staged
    key: Staged
    value: Staged
    # Tiles that are not stored as factors are converted into these.
    wide_key: Buffer | None
    wide_value: Buffer | None
    turn: Any  # A barrier for each of two warpgroups, which take turns on the tensor cores.


@dataclasses.dataclass(frozen=True)
class Forward:
    """With `splits`, that many blocks share each row of tiles, and the caller merges them."""

    gpu: Gpu
    shapes: Shapes
    tiles: Tiles
    splits: int = 1
    name: str = "forward"

    @property
    def workers(self) -> int:
        return self.tiles.query_workers(self.gpu)

    @property
    def stages_output(self) -> bool:
        """Whether the output fits the shared memory that the queries leave."""
        return self.shapes.key_features == self.shapes.value_features and self.shapes.parts == 1

    def scratch(self) -> _Scratch:
        gpu, shapes, (queries, keys, stages) = self.gpu, self.shapes, self.tiles
        features = shapes.key_features, shapes.value_features
        copies, stored = tokens.pieces(keys, shapes.page_size), shapes.stored_dtype
        # `wgmma` sums over whole tiles of shared memory, and the keys of V are such an axis.
        width = keys if gpu.family == "wgmma" else products.NARROW
        cuts = tokens.column_tiles(gpu, shapes.page_size)
        landing = Buffer.of if shapes.converts else Buffer.for_factor
        key, value = (
            Staged.of(
                gpu,
                self.workers,
                landing((stages, keys, n), stored, math.gcd(width, n // cuts)),
                copies,
            )
            for n in features
        )
        # One bfloat16 part holds a float8 exactly.
        factor = split.PART if shapes.parts == 2 and stored != shapes.dtype else shapes.dtype
        wide_key, wide_value = (
            Buffer.for_factor((1, keys, n), factor, width) if shapes.converts else None
            for n in features
        )
        query = Staged.of(
            gpu, self.workers, Buffer.for_factor((1, queries, features[0]), shapes.dtype, width)
        )
        turn = plgpu.Barrier(num_barriers=2) if self.workers == 2 else None
        return _Scratch(query, key, value, wide_key, wide_value, turn)

    def __call__(self, problem: Problem) -> tuple[jax.Array, ...]:
        """The output and the log-sum-exp; with splits, their outputs, maxima and totals."""
        gpu, shapes, (queries, keys, _) = self.gpu, self.shapes, self.tiles
        grid, table = problem.grid(queries, keys), problem.page_table
        as_stored = shapes.converts or table is not None
        read: Any = functools.partial(Tokens.of, table=table) if as_stored else Tokens.of_factor
        inputs = _Inputs(
            Tokens.of_factor(gpu, problem.query, queries, shapes.key_features),
            read(gpu, problem.key, keys, shapes.key_features),
            read(gpu, problem.value, keys, shapes.value_features),
            Guide.of(problem, grid, key_major=False),
        )
        batch = self.splits * problem.batch
        shape = batch, problem.queries, problem.heads, shapes.value_features
        row = jax.ShapeDtypeStruct((batch, problem.heads, grid.queries), jnp.float32)
        results = _Results(
            Tokens.result(gpu, shape, shapes.dtype, queries, staged=self.stages_output),
            (row,) if self.splits == 1 else (row, row),
        )
        blocks = launch.Blocks(
            problem.batch, problem.heads, grid.shape[0] * self.splits, shapes.key_bytes(problem)
        )
        body = functools.partial(_run_block, self, blocks)
        results = launch.launch(
            gpu,
            self.name,
            body,
            inputs,
            results,
            self.scratch(),
            blocks,
            self.workers,
            shapes.approximates(problem.scoring),
        )
        output = results.output.unpadded(problem.queries, problem.value.shape[3])
        return output, *(x[..., : problem.queries] for x in results.rows)


def _run_block(
    kernel: Forward, blocks: launch.Blocks, inputs: _Inputs, results: _Results, scratch: _Scratch
) -> None:
    (queries, keys, _), guide = kernel.tiles, inputs.guide
    b, head, row = blocks.here()
    row, share = launch.divide(blocks.rows - 1 - row, kernel.splits)  # Late queries see the most.
    batch, heads = (b, blocks.batch), (head, blocks.heads)
    visits = _share(guide.schedule.visits(batch, heads, row), share, kernel.splits)
    tile = RegisterTile(batch, heads, (row * queries, 0), (queries, keys))
    place = lambda step: (visits.tile(step), head)
    query = scratch.query.stream(inputs.query, tile, lambda _: (row, head))
    key = scratch.key.stream(inputs.key, tile, place)
    value = scratch.value.stream(inputs.value, tile, place, guide.live_keys)

    def work(feed: Feed, worker: Index) -> None:
        rows = _Rows(kernel, guide, scratch, feed, (key, value), visits, tile, worker)
        softmax, weighted = rows.attend()
        rows.finish(softmax, weighted, results, share * blocks.batch + b)

    pipeline.run(kernel.gpu, kernel.workers, [query], [key, value], visits.total, work)


def _share(visits: Visits, share: Index, splits: int) -> Visits:
    """An even share of the tiles that are visited, however many of the keys are live."""
    if splits == 1:
        return visits
    start, stop = (launch.divide(n * visits.total, splits)[0] for n in (share, share + 1))
    partial = jnp.clip(visits.partial - start, 0, stop - start)
    return Visits(partial, stop - start, lambda step: visits.tile(start + step))


class _Rows:
    """The queries of one warpgroup."""

    def __init__(
        self,
        kernel: Forward,
        guide: Guide,
        scratch: _Scratch,
        feed: Feed,
        streams: tuple[Stream, Stream],
        visits: Visits,
        tile: RegisterTile,
        worker: Index,
    ) -> None:
        self.kernel, self.guide, self.scratch, self.feed = kernel, guide, scratch, feed
        (self.key, self.value), self.visits, self.worker = streams, visits, worker
        self.tile = tile.part(0, worker, kernel.workers)
        height = self.tile.shape[0]
        self.query = scratch.query.buffer[0].part(rows=span(worker * height, height))
        self.pattern, self.scoring = self.tile.hold((guide.pattern, guide.scoring))
        self.base = guide.scoring.fastest_base()

    def attend(self) -> tuple[Softmax, jax.Array]:
        """The softmax state and the weighted sum of values, after all of the row's tiles."""
        height = self.tile.shape[0]
        softmax = Softmax.start(zeros((height,)), self.base)
        start = softmax, zeros((height, self.kernel.shapes.value_features))
        if self.kernel.workers == 1:
            return each_step(self.visits, self.pattern, self._step, start)
        return lax.cond(self.visits.total > 0, lambda: self._overlapped(*start), lambda: start)

    def finish(self, softmax: Softmax, weighted: jax.Array, results: _Results, b: Index) -> None:
        guide, tile, whole = self.guide, self.tile, self.kernel.splits == 1
        gain: Any = guide.scoring.dropout_gain
        if guide.value_scale is not None:
            gain = gain * tile.per_row(guide.value_scale)
        output = softmax.finish(weighted, maybe(tile.per_row, guide.sinks), gain)
        head, first = tile.head[0], tile.start[0]
        staging = self.query if self.kernel.stages_output else None
        results.output.store((b, first, head), output, staging)
        rows = (softmax.log_sum_exp(),) if whole else (softmax.maximum, softmax.total)
        for ref, x in zip(results.rows, rows, strict=True):
            store_scattered(ref.at[b, head, span(first, tile.shape[0])], x)
        tokens.finish_stores(self.kernel.gpu)

    def _step(self, step: Index, pattern: Pattern | None, state: Any) -> tuple[Softmax, jax.Array]:
        (softmax, weighted), family = state, self.kernel.gpu.family
        dots = products.multiply(family, self.query, self._keys(step).T)
        self.feed.release(self.key, step)
        softmax, weights, rescale = self._weigh(step, pattern, dots, softmax)
        weighted *= by_row(rescale, weighted)
        weighted = products.multiply(family, self._narrow(weights), self._values(step), weighted)
        self.feed.release(self.value, step)
        return softmax, weighted

    def _overlapped(self, softmax: Softmax, weighted: jax.Array) -> tuple[Softmax, jax.Array]:
        """`_step`, rotated so that a tile's softmax runs beside the last tile's product with V."""
        softmax = dataclasses.replace(softmax, total=zeros((ROWS, COLUMNS)))
        pl.when(self.worker == 1)(self._pass_turn)
        dots = products.multiply("wgmma", self.query, self._keys(0).T)
        self.feed.release(self.key, 0)
        first = lambda pattern: lambda: self._weigh(0, pattern, dots, softmax)[:2]
        if self.pattern is None:
            softmax, weights = first(None)()
        else:
            softmax, weights = lax.cond(self.visits.partial > 0, first(self.pattern), first(None))
        self.feed.wait(self.value, 0)
        state = softmax, self._narrow(weights), weighted
        softmax, weights, weighted = each_step(self.visits, self.pattern, self._rotated, state, 1)
        values = self._held_values(self.visits.total - 1)
        return softmax.gathered(), products.multiply("wgmma", weights, values, weighted)

    def _rotated(self, step: Index, pattern: Pattern | None, state: Any) -> Any:
        softmax, weights, weighted = state
        keys, values = self._keys(step), self._held_values(step - 1)
        plgpu.barrier_wait(self.scratch.turn.at[self.worker])

        def body(dots: Sum, sums: Sum) -> Any:
            dots.add(self.query, keys.T)
            sums.add(weights, values)
            self._pass_turn()
            done = dots.read(running=1)
            self.feed.release(self.key, step)
            new_softmax, new_weights, rescale = self._weigh(step, pattern, done, softmax)
            # ptxas moves a `wgmma` wait up as far as it can, but not past this wait's loop.
            new_weights = lax.optimization_barrier(new_weights)
            self.feed.wait(self.value, step)
            total = sums.read()
            self.feed.release(self.value, step - 1)
            return new_softmax, self._narrow(new_weights), total * by_row(rescale, total)

        return products.with_sums("wgmma", body, self.tile.shape, weighted)

    def _pass_turn(self) -> None:
        plgpu.barrier_arrive(self.scratch.turn.at[1 - self.worker])

    def _weigh(
        self, step: Index, pattern: Pattern | None, dots: jax.Array, softmax: Softmax
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        tile = self.tile.at_column(self.visits.tile(step) * self.tile.shape[1])
        scores = self.scoring.score(tile, dots, pattern, self.base).scores
        softmax, weights, rescale = softmax.update(scores)
        return softmax, _scores.drop(self.scoring.kept(tile), weights), rescale

    def _narrow(self, weights: jax.Array) -> Factor:
        return split.parts(weights, self.kernel.shapes.dtype)

    def _held_values(self, step: Index) -> Shared:
        return self.scratch.value.buffer[self.value.stages.slot(step)]

    def _keys(self, step: Index) -> Shared:
        slot = self.feed.wait(self.key, step)
        return self._widened(self.scratch.key.buffer[slot], self.scratch.wide_key)

    def _values(self, step: Index) -> Shared:
        slot = self.feed.wait(self.value, step)
        return self._widened(self.scratch.value.buffer[slot], self.scratch.wide_value)

    def _widened(self, tile: Shared, wide: Buffer | None) -> Shared:
        if wide is None:
            return tile
        dtype = wide.ref.dtype  # The hardware converts float8 to float16 only.
        by_way_of = dtype if dtype == jnp.float16 else jnp.float32

        def convert(_: Index, x: jax.Array, __: Any) -> tuple[jax.Array, ...]:
            return (
                split.parts(x, x.dtype) if wide.is_split else (x.astype(by_way_of).astype(dtype),)
            )

        scrub.rewrite(tile, wide[0], convert)
        if self.kernel.gpu.family == "wgmma":
            plgpu.commit_smem()
        return wide[0]
