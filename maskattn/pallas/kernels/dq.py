"""The kernel for dQ alone. A work item keeps one tile of queries, so it sums in a fixed order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp

from maskattn._base import compat
from maskattn._base.arrays import Index, pad_to
from maskattn._base.records import maybe, record
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Cotangent, Problem
from maskattn.pallas.kernels.base import Kernel, stream
from maskattn.pallas.kernels.gradients import Factors, tile_gradients
from maskattn.pallas.parts.global_memory import Tensor
from maskattn.pallas.parts.operands import Operands, each_step
from maskattn.pallas.parts.pipeline import Pipe, Stages, Work
from maskattn.pallas.parts.registers import Operand, Ref, row_sums, span, zeros
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.shared_memory import Buffer

type _Sums = tuple[jax.Array, dict[int, jax.Array]]


@record
class Inputs:
    query: Tensor
    d_output: Tensor
    key: Tensor
    value: Tensor
    statistics: tuple[Operand, ...]
    operands: Operands


@record
class Results:
    d_query: Tensor
    sums: dict[int, Ref]  # Of shares in the terms' gradients, over keys: `[*batch, head, query]`.


@dataclasses.dataclass(frozen=True)
class QueryGradients(Kernel[Inputs, Results, tuple[Stages, ...]]):
    """`width` is as in `Forward`. dQ leaves through the buffer of Q, so it is never persistent."""

    _: dataclasses.KW_ONLY
    width: int

    def __call__(
        self, problem: Problem, cotangent: Cotangent, statistics: jax.Array, wanted: Sequence[int]
    ) -> _Sums:
        """dQ, and the sums for the `wanted` arrays. `statistics` come from `preprocess`."""
        gpu, shapes, scratch = self.gpu, self.shapes, self.scratch()
        grid, owners = problem.grid(*self.tiles[:2]), (*cotangent.batch, problem.heads)
        arrays = problem.query, cotangent.d_output, problem.source.key, problem.source.value
        query, d_output, key, value = (Tensor.of(gpu, x, s.buffer) for x, s in zip(arrays, scratch))
        rows = (
            pad_to(x.reshape(*owners, -1)[..., : grid.queries], -1, grid.padded[0])
            for x in jnp.split(statistics, 2, -1)
        )
        operands = Operands.of(gpu, problem, grid, key_major=False)
        inputs = Inputs(
            query, d_output, key, value, tuple(Operand(x, (0,)) for x in rows), operands
        )
        shape, staging = (*cotangent.batch, *problem.query.shape[-3:]), self._staging(scratch)
        results = Results(
            Tensor.result(gpu, shape, shapes.dtype, grid.query_tile, shapes.key_features, staging),
            dict.fromkeys(wanted, jax.ShapeDtypeStruct((*owners, grid.padded[0]), jnp.float32)),
        )
        scheduler, zeroes = (
            Scheduler(owners, grid.shape[0], shapes.key_bytes(problem)),
            operands.hides_tokens,
        )
        results = self.launch("backward_dq", inputs, results, operands, scheduler, zeroes=zeroes)
        sums = {n: x[..., : problem.queries, None] for n, x in results.sums.items()}
        return results.d_query.unpadded(problem.queries, problem.head_sizes[0]), sums

    def scratch(self) -> tuple[Stages, ...]:
        """For Q, dO, K and V."""
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        return tuple(
            Stages.of(
                self.gpu,
                self.consumers,
                Buffer.for_factor((*block, n), shapes.dtype, self.width, panels=clips),
            )
            for block, clips in (
                ((1, queries), shapes.clips_queries),
                ((stages, keys), shapes.clips_keys),
            )
            for n in shapes.features
        )

    def work(
        self, inputs: Inputs, results: Results, scratch: tuple[Stages, ...], item: WorkItem
    ) -> Work:
        operands, batch, head = inputs.operands, item.owner[:-1], item.owner[-1]
        row = operands.coordinates.grid.shape[0] - 1 - item.row  # Late queries see the most.
        block, group = (
            operands.first_tile(item.owner, row),
            inputs.query.shape[-2] // inputs.key.shape[-2],
        )
        steps = operands.row_schedule(block, row)
        own, visited = lambda _: (row, head), lambda step: (steps.column(step), head)
        query = stream(scratch[0], inputs.query, batch, own)
        d_output = stream(scratch[1], inputs.d_output, batch, own)
        key = stream(
            scratch[2], inputs.key, batch, visited, group=group, live=operands.live_keys(block)
        )
        value = stream(scratch[3], inputs.value, batch, visited, group=group)

        def consume(pipe: Pipe, consumer: Index) -> None:
            mine = block.part(0, consumer, self.consumers)
            height, first = mine.shape[0], mine.start[0]
            rows = Factors(scratch[0].buffer[0], scratch[1].buffer[0]).cut(
                consumer * height, height
            )
            pattern, scoring, held = mine.hold(
                (operands.pattern, operands.scoring, inputs.statistics)
            )
            statistic = lambda which: cast(jax.Array, mine.read(held[which]))

            def step(n: jax.Array, pattern: Pattern | None, carry: _Sums) -> _Sums:
                (d_query, sums), tile = carry, mine.at_column(steps.column(n) * mine.shape[1])
                values = scratch[3].buffer[pipe.wait(value, n)]
                columns = Factors(scratch[2].buffer[pipe.wait(key, n)], values)
                add = lambda shares: {k: x + row_sums(shares[k]) for k, x in sums.items()}
                found = tile_gradients(
                    self, tile, pattern, scoring, (rows, columns), statistic, list(sums), add
                )
                pipe.release(value, n)
                d_query = self.matmul(found.d_dots, columns.scored, d_query)
                pipe.release(key, n)
                return d_query, found.sums

            start = (
                zeros((height, self.shapes.key_features)),
                {k: zeros((height,)) for k in results.sums},
            )
            d_query, sums = each_step(steps, pattern, step, start)
            staging = maybe(lambda _: rows.scored, self._staging(scratch))
            results.d_query.store((*batch, first), head, d_query * scoring.scale, staging)
            for k, x in sums.items():
                compat.store_scattered(results.sums[k].at[(*item.owner, span(first, height))], x)

        return Work([query, d_output], [value, key], steps.total, consume)

    def _staging(self, scratch: tuple[Stages, ...]) -> Buffer | None:
        return scratch[0].buffer if self.shapes.parts == 1 else None
