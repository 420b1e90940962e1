"""What every kernel does with a mask: prepare it outside, and walk a row of tiles inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _schedule
from maskattn._coverage import Grid
from maskattn._pattern import Pattern
from maskattn._problem import Problem
from maskattn._schedule import Schedule, Visits
from maskattn._scores import Scoring
from maskattn._tile import Index, maybe, record, shared_index
from maskattn.pallas import split
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.pipeline import Stages, Stream
from maskattn.pallas.registers import ROWS, RegisterTile, as_operands
from maskattn.pallas.scrub import Live
from maskattn.pallas.tokens import Buffer, Tokens


class Tiles(NamedTuple):
    queries: int
    keys: int
    stages: int

    def query_workers(self, gpu: Gpu) -> int:
        """How many warpgroups compute in a block that keeps a tile of queries."""
        return self.queries // ROWS if gpu.family == "wgmma" else 1


class Shapes(NamedTuple):
    """What the size of a kernel's shared memory depends on, beside its tiles."""

    dtype: Any
    stored_dtype: Any  # Of K and V.
    key_features: int  # Padded, like the next.
    value_features: int
    page_size: int | None = None
    converts: bool = False  # Whether the kernel turns K and V into factors, tile by tile.

    @property
    def parts(self) -> int:
        return split.count(self.dtype)

    def approximates(self, scoring: Scoring) -> bool:
        """Whether the GPU's fast functions will do. Its `tanh` is too coarse for float32."""
        return self.parts == 1 or scoring.softcap is None

    def key_bytes(self, problem: Problem) -> int:
        """A query head's share of K and V."""
        features = self.key_features + self.value_features
        return -(-problem.keys * features * self.stored_dtype.itemsize // problem.group)


@record
class Guide:
    """A problem's operands as a kernel reads them, and the schedule of its rows of tiles."""

    pattern: Pattern | None
    scoring: Scoring
    sinks: Any
    value_scale: Any
    schedule: Schedule
    live_keys: Live | None

    @staticmethod
    def of(problem: Problem, grid: Grid, *, key_major: bool) -> Guide:
        padded = problem.with_padded_operands(grid)
        plan = _schedule.plan(padded.pattern, grid)
        operands = padded.pattern, padded.scoring, padded.sinks, padded.value_scale
        # The pages that pad a table are real ones, so their keys are not zeros.
        length = problem.keys if problem.page_table is None else grid.keys
        return Guide(
            *as_operands(operands, grid.keys, key_major=key_major),
            plan.by_key if key_major else plan.by_query,
            maybe(lambda seen: Live.of(seen, length, grid.key_tile), plan.seen_keys),
        )


@record
class Staged:
    """A buffer in shared memory, and the barriers that guard its stages."""

    buffer: Buffer
    stages: Stages

    @staticmethod
    def of(gpu: Gpu, workers: int, buffer: Buffer, copies: int = 1) -> Staged:
        return Staged(buffer, Stages.of(gpu, workers, buffer.ref.shape[0], copies))

    def stream(
        self,
        source: Tokens,
        tile: RegisterTile,
        place: Callable[[Index], tuple[Index, Index]],
        live: Live | None = None,
    ) -> Stream:
        """Brings a tile of `source` a step. `place(step)` is its index and its query head."""
        rows, (b, _), (_, heads) = self.buffer.ref.shape[1], tile.batch, tile.head

        def copies(step: Index, slot: Index) -> Any:
            index, head = place(step)
            head = shared_index(head, heads, source.shape[2])
            return source.copies(b, index * rows, head, self.buffer.whole(slot))

        def scrub(step: Index, slot: Index) -> Any:
            assert live is not None
            index, head = place(step)
            return live.scrub(tile.at_head(head).owner(live.tiles), index, self.buffer.whole(slot))

        return Stream(self.stages, copies, None if live is None else scrub)


def each_step[T](
    visits: Visits,
    pattern: Pattern | None,
    body: Callable[[jax.Array, Pattern | None, T], T],
    carry: T,
    first: int = 0,
) -> T:
    """One loop over the partial tiles, which get the pattern, and one over the full tiles."""
    start = jnp.int32(first)
    if pattern is not None:
        carry = lax.fori_loop(start, visits.partial, lambda n, x: body(n, pattern, x), carry)
        start = jnp.maximum(start, visits.partial)
    return lax.fori_loop(start, jnp.int32(visits.total), lambda n, x: body(n, None, x), carry)
