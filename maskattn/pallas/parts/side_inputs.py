"""A problem's mask, score terms and tile schedule, laid out as a kernel's inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index
from maskattn._base.records import maybe, record, static
from maskattn._problem import schedule
from maskattn._problem.coordinates import Coordinates, TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem
from maskattn._problem.ranges import Range
from maskattn._problem.schedule import RowSchedule, ScheduleTable
from maskattn._problem.scoring import Scoring
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.parts.dense_bias import DenseBias
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.pipeline import Stages
from maskattn.pallas.parts.registers import LAYOUT, Layout, RegisterTile, SideInput, as_side_inputs
from maskattn.pallas.parts.scheduler import Balance, Owner
from maskattn.pallas.parts.tile_order import TileOrder
from maskattn.pallas.parts.zeroing import Live, LiveFlags, LiveSpan


@record
class SideInputs:
    coordinates: Coordinates
    pattern: Pattern | None
    scoring: Scoring
    sinks: SideInput | None
    gain: SideInput | None  # The scale that dequantises V.
    table: ScheduleTable | None
    seen_keys: LiveFlags | None
    biases: tuple[GmemArray, ...]  # The arrays of `scoring` that stream through SMEM.
    key_major: bool = static()  # Whether a tile's rows are keys.
    zero_from: int = static()  # Keys from here on are padding, and load as zeros.
    balance: Balance = static()
    order: TileOrder | None = static(default=None)  # Reorders each row's full tiles.
    failed: SideInput | None = None  # The sequences for which the forward kernel stores NaN.

    @staticmethod
    def of(
        gpu: Gpu,
        problem: Problem,
        grid: TileGrid,
        streamed: Iterable[tuple[DenseBias, Stages]] = (),
        *,
        key_major: bool,
    ) -> SideInputs:
        tiled = problem.tiled(grid)
        plan = schedule.plan(tiled.pattern, tiled.coordinates, key_major=key_major)
        scores = tiled.scoring_with_kv_scales, tiled.sinks, tiled.source.value_scale
        arrays: tuple[Any, ...] = tiled.coordinates, tiled.pattern, *scores
        # A page table is padded with real pages, whose keys are not zeros.
        length = grid.keys if problem.source.page_size is None else grid.padded[1]
        seen = maybe(lambda x: LiveFlags.of(x[..., 0, :], length, grid.key_tile), plan.seen_keys)
        at, pattern, scoring, sinks, gain = as_side_inputs(arrays, key_major=key_major)
        leaves, tree = jax.tree.flatten(scoring.terms, lambda x: isinstance(x, SideInput))
        biases: list[GmemArray] = []
        for bias, stages in streamed:
            leaves[bias.number] = SideInput(None, (0, 1), stream=len(biases))
            biases.append(bias.in_gmem(gpu, problem if bias.clips else tiled, stages.buffer))
        scoring = dataclasses.replace(scoring, terms=jax.tree.unflatten(tree, leaves))
        facts = key_major, length, _balance(tiled, key_major)
        return SideInputs(at, pattern, scoring, sinks, gain, plan.table, seen, (*biases,), *facts)

    @property
    def hides_tokens(self) -> bool:
        """Whether there may be a fully masked row, or a key that no query sees."""
        return not schedule.no_token_fully_masked(self.pattern, self.coordinates)

    def fill_failed(self, tile: RegisterTile, x: jax.Array) -> jax.Array:
        """`x`, or NaN in a sequence that has `failed`. After the kernel, it would reread O."""
        if self.failed is None:
            return x
        failed: Any = tile.read(self.failed)
        return x * jnp.where(failed, jnp.float32(jnp.nan), jnp.float32(1))

    def first_tile(self, owner: Owner, row: Index, layout: Layout = LAYOUT) -> RegisterTile:
        queries, keys = self.coordinates.grid[2:]
        shape = (keys, queries) if self.key_major else (queries, keys)
        tile = RegisterTile(owner, (row * shape[0], 0), shape, self.coordinates, self.key_major)
        return dataclasses.replace(tile, coordinates=tile.read(self.coordinates), layout=layout)

    def row_schedule(self, tile: RegisterTile, row: Index) -> RowSchedule:
        steps = schedule.row_schedule(self.pattern, self.table, tile, tile.owner, row)
        return steps if self.order is None else self.order(steps, row)

    def live_keys(self, tile: RegisterTile) -> Live | None:
        if not (isinstance(self.pattern, Range) and self.hides_tokens):
            return self.seen_keys
        return LiveSpan(*tile.read(self.pattern).seen_span(tile.coordinates), self.zero_from)


def _balance(tiled: Problem, key_major: bool) -> Balance:
    pattern = tiled.pattern
    if pattern is None or (isinstance(pattern, Range) and not pattern.rules):
        return Balance.EQUAL
    is_shared = all(x.size == 1 for x in jax.tree.leaves((pattern, tiled.coordinates)))
    if is_shared and isinstance(pattern, Range):
        if not jax.tree.leaves(pattern):  # Only a causal range has no parameter.
            return Balance.PAIRED
        # Not backward, where persistent thread blocks that drift apart on a wide band miss L2.
        if not key_major and not all(rule.is_staircase for rule in pattern.rules):
            return Balance.BANDED
    return Balance.UNEVEN if pattern.seen_on_diagonal else Balance.RAGGED


def for_each_tile[T](
    steps: RowSchedule,
    pattern: Pattern | None,
    body: Callable[[jax.Array, Pattern | None, T], T],
    carry: T,
    first: int = 0,
) -> T:
    """Loops over the partial tiles, then over the full tiles, for which `body` gets no pattern."""
    start = jnp.int32(first)
    if pattern is not None:
        carry = lax.fori_loop(start, steps.partial, lambda n, x: body(n, pattern, x), carry)
        start = jnp.maximum(start, steps.partial)
    return lax.fori_loop(start, jnp.int32(steps.total), lambda n, x: body(n, None, x), carry)
