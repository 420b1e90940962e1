"""The kernel for dQ alone. A block keeps one tile of queries, so its sums have a fixed order."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax

from maskattn._pattern import Pattern
from maskattn._problem import Cotangent, Problem
from maskattn._tile import Index, pad_to, record
from maskattn.pallas import launch, pipeline, products, tokens
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.gradients import Factors, tile_gradients
from maskattn.pallas.pipeline import Feed
from maskattn.pallas.registers import Operand, RegisterTile, span, zeros
from maskattn.pallas.tokens import WIDEST, Buffer, Tokens
from maskattn.pallas.walk import Guide, Shapes, Staged, Tiles, each_step


@record
class _Inputs:
    query: Tokens
    key: Tokens
    value: Tokens
    d_output: Tokens
    statistics: tuple[Operand, ...]
    guide: Guide


@record
class _Scratch:
    query: Staged
    d_output: Staged
    key: Staged
    value: Staged


@dataclasses.dataclass(frozen=True)
class BackwardQueries:
    gpu: Gpu
    shapes: Shapes
    tiles: Tiles

    @property
    def workers(self) -> int:
        return self.tiles.query_workers(self.gpu)

    def scratch(self) -> _Scratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        width = keys if self.gpu.family == "wgmma" else WIDEST
        return _Scratch(
            *(
                Staged.of(
                    self.gpu,
                    self.workers,
                    Buffer.for_factor((*block, features), shapes.dtype, width),
                )
                for block in ((1, queries), (stages, keys))
                for features in (shapes.key_features, shapes.value_features)
            )
        )

    def __call__(self, problem: Problem, cotangent: Cotangent) -> jax.Array:
        """The cotangent's normaliser is an exponent already."""
        gpu, shapes, (queries, keys, _) = self.gpu, self.shapes, self.tiles
        grid = problem.grid(queries, keys)
        inputs = _Inputs(
            Tokens.of_factor(gpu, problem.query, queries, shapes.key_features),
            Tokens.of_factor(gpu, problem.key, keys, shapes.key_features),
            Tokens.of_factor(gpu, problem.value, keys, shapes.value_features),
            Tokens.of_factor(gpu, cotangent.d_output, queries, shapes.value_features),
            tuple(
                Operand(pad_to(x, 2, grid.queries), (0,))
                for x in (cotangent.normaliser, cotangent.delta)
            ),
            Guide.of(problem, grid, key_major=False),
        )
        shape = *problem.query.shape[:3], shapes.key_features
        result = Tokens.result(gpu, shape, shapes.dtype, queries, staged=shapes.parts == 1)
        blocks = launch.Blocks(
            problem.batch, problem.heads, grid.shape[0], shapes.key_bytes(problem)
        )
        body = functools.partial(_run_block, self, blocks)
        result = launch.launch(
            gpu,
            "backward_dq",
            body,
            inputs,
            result,
            self.scratch(),
            blocks,
            self.workers,
            shapes.approximates(problem.scoring),
        )
        return result.unpadded(problem.queries, problem.query.shape[3])


def _run_block(
    kernel: BackwardQueries,
    blocks: launch.Blocks,
    inputs: _Inputs,
    result: Tokens,
    scratch: _Scratch,
) -> None:
    (queries, keys, _), guide, family = kernel.tiles, inputs.guide, kernel.gpu.family
    b, head, row = blocks.here()
    row = blocks.rows - 1 - row  # Late queries see the most.
    block = RegisterTile(
        (b, blocks.batch), (head, blocks.heads), (row * queries, 0), (queries, keys)
    )
    visits = guide.schedule.visits(block.batch, block.head, row)
    own, visited = lambda _: (row, head), lambda step: (visits.tile(step), head)
    query = scratch.query.stream(inputs.query, block, own)
    d_output = scratch.d_output.stream(inputs.d_output, block, own)
    key = scratch.key.stream(inputs.key, block, visited, guide.live_keys)
    value = scratch.value.stream(inputs.value, block, visited)

    def work(feed: Feed, worker: Index) -> None:
        mine = block.part(0, worker, kernel.workers)
        height = mine.shape[0]
        own_rows = span(worker * height, height)
        rows = Factors(*(x.buffer[0].part(own_rows) for x in (scratch.query, scratch.d_output)))
        pattern, scoring, held = mine.hold((guide.pattern, guide.scoring, inputs.statistics))
        statistics: Any = tuple(functools.partial(mine.read, x) for x in held)

        def step(n: jax.Array, pattern: Pattern | None, d_query: jax.Array) -> jax.Array:
            tile = mine.at_column(visits.tile(n) * keys)
            values = scratch.value.buffer[feed.wait(value, n)]
            columns = Factors(scratch.key.buffer[feed.wait(key, n)], values)
            found = tile_gradients(family, tile, pattern, scoring, (rows, columns), statistics)
            feed.release(value, n)
            d_query = products.multiply(family, found.d_dots, columns.scored, d_query)
            feed.release(key, n)
            return d_query

        d_query = each_step(visits, pattern, step, zeros((height, kernel.shapes.key_features)))
        staging = rows.scored if kernel.shapes.parts == 1 else None
        result.store((b, mine.start[0], head), d_query * scoring.fixed_scale, staging)
        tokens.finish_stores(kernel.gpu)

    pipeline.run(kernel.gpu, kernel.workers, [query, d_output], [value, key], visits.total, work)
