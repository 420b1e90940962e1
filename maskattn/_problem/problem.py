"""A checked call, and the results of its forward pass."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from maskattn._base.arrays import WORD_BITS, Shape, cdiv, pad_to
from maskattn._base.records import array, map_axis, maybe, record, static
from maskattn._math.lse import Lse
from maskattn._problem import ranges
from maskattn._problem.coordinates import Coordinates, TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.schedule import no_token_fully_masked
from maskattn._problem.scoring import Scoring
from maskattn._problem.sources import KVSource


@record
class Problem:
    """A checked call, as a pytree whose arrays declare their axes as `records` describes."""

    query: jax.Array = array("tn-")
    source: KVSource
    coordinates: Coordinates
    scoring: Scoring
    pattern: Pattern | None = None  # The compiled mask.
    sinks: jax.Array | None = None
    failed: jax.Array | None = None  # True for each sequence with a bad traced value.
    # Whether a failed sequence's gradients may be NaN too, which saves two passes over O.
    nan_gradients_ok: bool = static(default=False)
    with_max_logit: bool = static(default=False)  # See `AttentionResults.max_logit`.

    @property
    def batch(self) -> Shape:
        rank = self.query.ndim - 3
        return jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(self)))

    @property
    def queries(self) -> int:
        return self.query.shape[-3]

    @property
    def heads(self) -> int:
        return self.query.shape[-2]

    @property
    def keys(self) -> int:
        return self.source.length

    @property
    def key_heads(self) -> int:
        return self.source.key.shape[-2]

    @property
    def group(self) -> int:
        """The GQA group size."""
        return self.heads // self.key_heads

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.source.value_size

    @property
    def score_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float64 if self.query.dtype == jnp.float64 else jnp.float32)

    @property
    def scoring_with_kv_scales(self) -> Scoring:
        """`scoring` with the source's dequantisation scales, whose terms come first."""
        repeat = lambda x: x if x.shape[-3] in (1, self.heads) else jnp.repeat(x, self.group, -3)
        terms, scale = jax.tree.map(repeat, (self.source.terms, self.source.value_token_scale))
        terms += self.scoring.terms
        return dataclasses.replace(self.scoring, terms=terms, value_token_scale=scale)

    @property
    def may_have_fully_masked_rows(self) -> bool:
        return self.scoring.may_mask or not no_token_fully_masked(self.pattern, self.coordinates)

    def result_types(self) -> AttentionResults:
        """The shapes and dtypes of a forward pass's results."""
        batch, queries, heads, dtype = self.batch, self.queries, self.heads, self.query.dtype
        output: Any = jax.ShapeDtypeStruct((*batch, queries, heads, self.head_sizes[1]), dtype)
        lse: Any = jax.ShapeDtypeStruct((*batch, heads, queries), self.score_dtype)
        return AttentionResults(output, lse, lse, lse if self.with_max_logit else None)

    def fill_failed(self, results: AttentionResults, fill: float = jnp.nan) -> AttentionResults:
        """Fills the results of each `failed` sequence. Every backend must do this."""
        if (failed := self.failed) is None:
            return results
        output = jnp.where(failed, fill, results.output)
        fill_rows = lambda x: jnp.where(failed[..., 0], fill, x)
        max_logit = maybe(fill_rows, results.max_logit)
        return AttentionResults(output, fill_rows(results.lse), results.lse_low, max_logit)

    def grid(self, query_tile: int, key_tile: int) -> TileGrid:
        return TileGrid(self.queries, self.keys, query_tile, key_tile)

    def tiled(self, grid: TileGrid) -> Problem:
        """Pads all but Q, K and V to whole tiles, and masks the added keys."""
        inputs, keys = (self.source, self.scoring, self.pattern, self.sinks), grid.padded[1]
        source, scoring, pattern, sinks = padded(inputs, grid)
        if keys > grid.keys:  # Even a `Range` with no rules masks the keys past the end.
            pattern = ranges.intersect(pattern, ranges.Range(()))
        coords = dataclasses.replace(self.coordinates, grid=grid, batch_rank=self.query.ndim - 3)
        source = source.addressable(keys)
        return Problem(self.query, source, coords, scoring, pattern, sinks, self.failed)


def padded[T](tree: T, grid: TileGrid) -> T:
    """Pads the side inputs and tables in `tree` to whole tiles, by repeating their edges."""
    queries, keys = grid.padded
    extend = lambda size: lambda x, axis: x if x.shape[axis] == 1 else pad_to(x, axis, size, None)
    tree = map_axis(extend(keys), "s", map_axis(extend(queries), "t", tree))
    return map_axis(lambda x, axis: pad_to(x, axis, cdiv(keys, WORD_BITS)), "w", tree)


@record
class AttentionResults:
    output: jax.Array = array("tn-")
    lse: jax.Array = array("nt")  # Over the keys alone, without a sink.
    lse_low: jax.Array | None = array("nt", default=None)  # `Lse.low`. Every backend sets it.
    max_logit: jax.Array | None = array("nt", default=None)  # Each row's largest visible score.

    @property
    def precise_lse(self) -> Lse:
        assert self.lse_low is not None
        return Lse(self.lse, self.lse_low)
