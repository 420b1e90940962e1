"""What passes between the public functions and a backend."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from maskattn import _pattern
from maskattn._coverage import Grid
from maskattn._pattern import Pattern
from maskattn._scores import Scoring
from maskattn._tile import pad_operand, record, round_up


@record
class Problem:
    """A checked call with one batch axis. Arrays after `value` are operands (see `_frame`).

    With a `page_table [B, pages]`, `key` and `value` are pools `[P, page_size, K, D]`, and every
    entry of the table is in range.
    """

    query: Any  # [B, T, N, Dk]
    key: Any  # [B, S, K, Dk]
    value: Any  # [B, S, K, Dv]
    pattern: Pattern | None
    scoring: Scoring
    sinks: Any = None
    value_scale: Any = None
    page_table: Any = None

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def queries(self) -> int:
        return self.query.shape[1]

    @property
    def heads(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        return self.key.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def key_heads(self) -> int:
        return self.key.shape[2]

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.key_heads

    @property
    def score_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float64 if self.query.dtype == jnp.float64 else jnp.float32)

    @property
    def may_have_empty_rows(self) -> bool:
        return self.scoring.bias is not None or not _pattern.leaves_nothing_out(self.pattern)

    def grid(self, query_tile: int, key_tile: int) -> Grid:
        sizes = round_up(self.queries, query_tile), round_up(self.keys, key_tile)
        return Grid(*sizes, query_tile, key_tile)

    def with_padded_operands(self, grid: Grid) -> Problem:
        """Extends the operands, but not Q, K and V, to whole tiles, and hides the added keys."""
        sizes = grid.queries, grid.keys
        scoring, sinks, value_scale = jax.tree.map(
            lambda x: pad_operand(x, *sizes), (self.scoring, self.sinks, self.value_scale)
        )
        pattern = _pattern.pad(self.pattern, (self.queries, self.keys), sizes)
        return dataclasses.replace(
            self, pattern=pattern, scoring=scoring, sinks=sinks, value_scale=value_scale
        )


@record
class Cotangent:
    """What a backward pass needs of the forward pass and its cotangents."""

    d_output: Any  # [B, T, N, Dv], which may hold anything in an empty row.
    normaliser: Any  # [B, N, T]: the log-sum-exp, or +inf in an empty row.
    delta: Any  # [B, N, T]: the weighted mean of the weights' cotangents, or 0 in an empty row.


@record
class Gradients:
    query: Any
    key: Any
    value: Any
    # For each wanted field of `Scoring`, an array of that field's shape.
    scoring: dict[str, Any]


class Backend(Protocol):
    """A way to run a problem. It is hashable, and equal backends compile to the same program."""

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """The output `[B, T, N, Dv]`, and the log-sum-exp over keys alone, `[B, N, T]`."""

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        """`wanted` may name `scale`, `slopes`, and `bias` if that varies along the keys."""
