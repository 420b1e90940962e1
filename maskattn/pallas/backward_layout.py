"""How the kernel for dK and dV divides its work, and what it reads, writes and keeps."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._tile import record
from maskattn.pallas import products
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.registers import (
    ROWS,
    Operand,
)
from maskattn.pallas.scrub import Live
from maskattn.pallas.tokens import WIDEST, Buffer, Tokens
from maskattn.pallas.walk import Guide, Shapes, Staged, Tiles

_FEATURES_IN_REGISTERS = 256  # Of dK and dV together, for one warpgroup.
_SMALLEST_COPY = 128  # Elements, for cp.async.
_STAGED_FEATURES = 64  # Of dQ at a time.


@record
class Inputs:
    query: Tokens
    key: Tokens
    value: Tokens
    d_output: Tokens
    statistics: Any  # `[batch, head, query tile, :]`: the normalisers, then the deltas.
    live_queries: Live | None
    guide: Guide
    phase: Any  # `[1]`: see `Division`.


@record
class Results:
    d_key: Tokens
    d_value: Tokens
    d_query: Tokens | None  # Added to, like the next.
    d_bias: Operand | None
    sums: dict[str, Any]  # Of the other shares, over queries: `[batch, head, part, key]`.


class Division(NamedTuple):
    """How the batch entries and query heads are divided among blocks.

    A block takes `fold` query heads of one key head. Of each `spacing` neighbouring batch entries
    and heads, a launch takes only the one that its `phase` names.
    """

    batch: int
    heads: int
    fold: int
    spacing: tuple[int, int] = 1, 1


@record
class Scratch:
    key: Staged
    value: Staged
    query: Staged
    d_output: Staged
    statistics: Any
    # Two warpgroups hand each other their parts of these tiles. Steps use two copies in turn.
    weights: Buffer | None
    d_dots: Buffer | None
    exchanged: Any
    d_query: Buffer | None


@dataclasses.dataclass(frozen=True)
class BackwardKeys:
    gpu: Gpu
    shapes: Shapes
    tiles: Tiles
    fused: bool = False

    @property
    def workers(self) -> int:
        return 2 if self.gpu.family == "wgmma" else 1

    @property
    def shares_keys(self) -> bool:
        """Whether two warpgroups have the same keys, and halve the queries and the features."""
        return self.workers == 2 and self.tiles.keys == ROWS

    @property
    def slices(self) -> int:
        """How many blocks share a tile's features. Each of them works out all of its scores."""
        features = self.shapes.key_features + self.shapes.value_features
        return 2 if self.workers == 1 and features > _FEATURES_IN_REGISTERS else 1

    @property
    def parts(self) -> int:
        """Into how many parts the features of dK and dV fall."""
        return 2 if self.shares_keys else self.slices

    @property
    def d_query_shape(self) -> tuple[int, int]:
        """One warpgroup's half of a tile of dQ."""
        queries, features = self.tiles.queries, self.shapes.key_features
        return (queries // 2, features) if queries > ROWS else (queries, features // 2)

    @property
    def statistics_size(self) -> int:
        return max(2 * self.tiles.queries, _SMALLEST_COPY)

    def scratch(self) -> Scratch:
        gpu, shapes, workers = self.gpu, self.shapes, self.workers
        queries, keys, stages = self.tiles
        dk, dv = shapes.key_features, shapes.value_features
        cuts = [WIDEST if workers == 2 else products.NARROW, dk // self.parts, dv // self.parts]
        if workers == 2:  # The two operands of a `wgmma` must have one swizzle.
            cuts += [queries // self.parts, self.d_query_shape[1] if self.fused else WIDEST]
        width = math.gcd(*cuts)

        def staged(count: int, rows: int, features: int, copies: int = 1) -> Staged:
            return Staged.of(
                gpu,
                workers,
                Buffer.for_factor((count, rows, features), shapes.dtype, width),
                copies,
            )

        exchanged = Buffer.for_factor((2, keys, queries), shapes.dtype, width)
        d_query = Buffer.of(
            (2, ROWS, math.gcd(self.d_query_shape[1], _STAGED_FEATURES)), jnp.float32, WIDEST
        )
        # dO is done with sooner than Q, so at the largest sizes it gives up a stage to dQ.
        crowded = self.fused and (dk + dv) * shapes.parts > 1.5 * _FEATURES_IN_REGISTERS
        return Scratch(
            key=staged(1, keys, dk),
            value=staged(1, keys, dv),
            query=staged(stages, queries, dk, copies=2),
            d_output=staged(max(stages - crowded, 1), queries, dv),
            statistics=plgpu.SMEM((stages, self.statistics_size), jnp.float32),
            weights=exchanged if self.shares_keys else None,
            d_dots=exchanged if self.shares_keys or self.fused else None,
            exchanged=plgpu.Barrier(num_arrivals=2) if self.shares_keys or self.fused else None,
            d_query=d_query if self.fused else None,
        )
