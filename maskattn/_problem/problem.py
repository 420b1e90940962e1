"""What passes between the public functions and a backend."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from maskattn._base.arrays import WORD_BITS, Shape, cdiv, pad_to
from maskattn._base.records import array, axes_of, map_axis, maybe, record, static
from maskattn._math.lse import Lse
from maskattn._problem import ranges, schedule
from maskattn._problem.coordinates import Coordinates, TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.scoring import Scoring
from maskattn._problem.sources import KVSource
from maskattn._problem.terms import Term


@record
class Problem:
    """A checked call: a tree of parts, whose arrays declare their axes as `records` describes."""

    query: jax.Array = array("tn-")
    source: KVSource
    coordinates: Coordinates
    scoring: Scoring
    pattern: Pattern | None = None
    sinks: jax.Array | None = None
    failed: jax.Array | None = None  # True for each sequence whose results are to be NaN.
    # Whether that NaN may reach the sequence's gradients, which spares two passes over the output.
    nan_gradients_ok: bool = static(default=False)
    with_max_logit: bool = static(default=False)  # Whether the forward pass returns it.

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
        """How many query heads share a key head."""
        return self.heads // self.key_heads

    @property
    def head_sizes(self) -> tuple[int, int]:
        return self.query.shape[-1], self.source.value_size

    @property
    def score_dtype(self) -> jnp.dtype:
        return jnp.dtype(jnp.float64 if self.query.dtype == jnp.float64 else jnp.float32)

    @property
    def scoring_with_kv_scales(self) -> Scoring:
        """With the source's dequantisation scales, whose terms come first."""

        def per_query_head(x: jax.Array) -> jax.Array:
            return x if x.shape[-3] in (1, self.heads) else jnp.repeat(x, self.group, -3)

        terms, gain = jax.tree.map(
            per_query_head, (self.source.terms, self.source.value_token_scale)
        )
        return dataclasses.replace(
            self.scoring, terms=terms + self.scoring.terms, value_token_scale=gain
        )

    @property
    def may_have_fully_masked_rows(self) -> bool:
        pattern, at = self.pattern, self.coordinates
        return self.scoring.may_mask or not schedule.no_token_fully_masked(pattern, at)

    def result_types(self) -> AttentionResults:
        """The shapes and dtypes of a forward pass's results."""
        batch, queries, heads, dtype = self.batch, self.queries, self.heads, self.query.dtype
        output: Any = jax.ShapeDtypeStruct((*batch, queries, heads, self.head_sizes[1]), dtype)
        lse: Any = jax.ShapeDtypeStruct((*batch, heads, queries), self.score_dtype)
        return AttentionResults(output, lse, lse, lse if self.with_max_logit else None)

    def fill_failed(self, results: AttentionResults, fill: float = jnp.nan) -> AttentionResults:
        """With `fill` throughout each sequence that has `failed`. Every backend owes that."""
        if self.failed is None:
            return results
        output = jnp.where(self.failed, fill, results.output)
        mark_rows = functools.partial(jnp.where, self.failed[..., 0], fill)
        max_logit = maybe(mark_rows, results.max_logit)
        return AttentionResults(output, mark_rows(results.lse), results.lse_low, max_logit)

    def grid(self, query_tile: int, key_tile: int) -> TileGrid:
        return TileGrid(self.queries, self.keys, query_tile, key_tile)

    def tiled(self, grid: TileGrid) -> Problem:
        """Extends all but Q, K and V to whole tiles, with copies, and hides the added keys."""
        parts, keys = (self.source, self.scoring, self.pattern, self.sinks), grid.padded[1]
        source, scoring, pattern, sinks = padded(parts, grid)
        if keys > grid.keys:
            pattern = ranges.intersect(pattern, ranges.Range(()))
        at = dataclasses.replace(self.coordinates, grid=grid, batch_rank=self.query.ndim - 3)
        return Problem(
            self.query, source.addressable(keys), at, scoring, pattern, sinks, self.failed
        )


def padded[T](parts: T, grid: TileGrid) -> T:
    """Extends the operands and tables in `parts` to whole tiles, with copies."""
    queries, keys = grid.padded
    extend = lambda size: lambda x, axis: x if x.shape[axis] == 1 else pad_to(x, axis, size, None)
    parts = map_axis(extend(keys), "s", map_axis(extend(queries), "t", parts))
    return map_axis(lambda x, axis: pad_to(x, axis, cdiv(keys, WORD_BITS)), "w", parts)


@record
class AttentionResults:
    output: jax.Array = array("tn-")
    lse: jax.Array = array("nt")  # Over the keys alone, without a sink.
    lse_low: jax.Array | None = array(
        "nt", default=None
    )  # `Lse.low`, from every `Backend.forward`.
    max_logit: jax.Array | None = array("nt", default=None)  # If `Problem.with_max_logit`.

    @property
    def precise_lse(self) -> Lse:
        assert self.lse_low is not None
        return Lse(self.lse, self.lse_low)


@record
class VjpInputs:
    """What a backward pass needs of the forward pass and its cotangents, for the whole batch."""

    d_output: jax.Array = array("tn-")  # It may hold anything in an empty row.
    output: jax.Array = array("tn-")
    guarded_lse: jax.Array = array("nt")  # The log-sum-exp, or +inf in an empty row.
    lse_low: jax.Array = array("nt")
    d_lse: jax.Array | None = array("nt")

    @property
    def batch(self) -> Shape:
        return self.guarded_lse.shape[:-2]

    def delta(self) -> jax.Array:
        wide = self.guarded_lse.dtype
        along = (self.output.astype(wide) * self.d_output.astype(wide)).sum(-1).mT
        return compute_delta(along, self.guarded_lse, self.d_lse)


def compute_delta(along: jax.Array, guarded_lse: jax.Array, d_lse: jax.Array | None) -> jax.Array:
    """The weighted mean of a row's weights' cotangents, from `output . d_output`. 0 if empty."""
    return jnp.where(guarded_lse == jnp.inf, 0, along if d_lse is None else along - d_lse)


@record
class JvpInputs:
    """What a tangent pass needs: the tangents of a problem's arrays, or None where they are 0."""

    output: jax.Array = array("tn-")  # Like the next two, as in `VjpInputs`.
    guarded_lse: jax.Array = array("nt")
    lse_low: jax.Array = array("nt")
    query: jax.Array | None = array("tn-")
    source: KVSource | None
    terms: tuple[Term, ...]

    @property
    def batch(self) -> Shape:
        return self.guarded_lse.shape[:-2]


@record
class Gradients:
    query: jax.Array
    key: jax.Array
    value: jax.Array
    terms: dict[int, jax.Array]  # As `WantedGradients.terms` counts them.


class WantedGradients(NamedTuple):
    """Which gradients a backward pass gives, beside those of Q, K and V."""

    # Indices into the score terms' arrays. They count from the end, as a source's terms go first.
    terms: tuple[int, ...] = ()
    # So many leading batch axes are a `vmap`'s: each entry gets its own gradient of a shared array.
    vmap_axes: int = 0
    # Those of "query", "key" and "value" whose gradient nobody reads. It is never kept separate.
    unread: tuple[str, ...] = ()

    def of(self, problem: Problem) -> Gradients:
        """The parts of `problem` that get a gradient, arranged as their gradients are."""
        arrays = jax.tree.leaves(problem.scoring.terms)
        terms = {n: arrays[n] for n in self.terms}
        return Gradients(problem.query, problem.source.key, problem.source.value, terms)

    def axes(self, problem: Problem) -> Gradients:
        return self.of(axes_of(problem))

    def types(self, problem: Problem, batch: Shape) -> Gradients:
        """The shapes and dtypes of the gradients."""

        def typed(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.ShapeDtypeStruct:
            count = 0 if path[0].name in self.unread else self.vmap_axes
            return jax.ShapeDtypeStruct(batch[:count] + x.shape[count:], x.dtype)

        return jax.tree.map_with_path(typed, self.of(problem))


class Backend(Protocol):
    """A way to run a problem. It is hashable, and equal backends compile to the same program."""

    def forward(self, problem: Problem) -> AttentionResults: ...

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients: ...


class JvpBackend(Backend, Protocol):
    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        """Two sums over keys, in the scores' dtype, with weights `p` and scores `x`.

        The output is that of `p * (dx * (v - output) + dv)`, and the log-sum-exp that of `p * dx`.
        """

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        """For higher derivatives: the problem with all of its keys here, and the precision."""
