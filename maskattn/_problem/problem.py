"""The interface between the public functions and a backend."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from maskattn._base.arrays import WORD_BITS, Shape, cdiv, pad_to
from maskattn._base.records import array, axes_of, map_axis, maybe, record, static
from maskattn._math.lse import Lse
from maskattn._problem import ranges
from maskattn._problem.coordinates import Coordinates, TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.schedule import no_token_fully_masked
from maskattn._problem.scoring import Scoring
from maskattn._problem.sources import KVSource
from maskattn._problem.terms import Term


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


@record
class VjpInputs:
    """The saved forward results and their cotangents, for the whole batch."""

    d_output: jax.Array = array("tn-")  # dO. It may hold anything in a fully masked row.
    output: jax.Array = array("tn-")
    guarded_lse: jax.Array = array("nt")  # +inf in a fully masked row.
    lse_low: jax.Array = array("nt")
    d_lse: jax.Array | None = array("nt")

    @property
    def batch(self) -> Shape:
        return self.guarded_lse.shape[:-2]

    def delta(self) -> jax.Array:
        wide = self.guarded_lse.dtype
        o_do = (self.output.astype(wide) * self.d_output.astype(wide)).sum(-1).mT
        return compute_delta(o_do, self.guarded_lse, self.d_lse)


def compute_delta(o_do: jax.Array, guarded_lse: jax.Array, d_lse: jax.Array | None) -> jax.Array:
    """delta (the paper's D), from `o_do` = rowsum(O * dO), less dLSE. 0 if fully masked."""
    return jnp.where(guarded_lse == jnp.inf, 0, o_do if d_lse is None else o_do - d_lse)


@record
class JvpInputs:
    """The saved forward results, and the tangents of a problem's arrays (None for 0)."""

    output: jax.Array = array("tn-")
    guarded_lse: jax.Array = array("nt")
    lse_low: jax.Array = array("nt")
    query: jax.Array | None = array("tn-")  # This field and those below are tangents.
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
    terms: dict[int, jax.Array]  # Keyed by `WantedGradients.terms`.


class WantedGradients(NamedTuple):
    """Which gradients a backward pass gives, beside those of Q, K and V."""

    # Indices into the score terms' arrays, counted from the end, since K's scales are prepended.
    terms: tuple[int, ...] = ()
    # The number of leading batch axes from `vmap`. A shared array's gradient is not summed on them.
    vmap_axes: int = 0
    # Any of "query", "key" and "value" whose gradient is unused, and so is summed on `vmap_axes`.
    unread: tuple[str, ...] = ()

    def of(self, problem: Problem) -> Gradients:
        """The arrays that get a gradient, in the structure of their gradients."""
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
    """Runs a problem. Backends are hashable, and equal ones compile to the same program."""

    def forward(self, problem: Problem) -> AttentionResults: ...

    def backward(
        self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients
    ) -> Gradients: ...


class JvpBackend(Backend, Protocol):
    def tangent(self, problem: Problem, inputs: JvpInputs) -> AttentionResults:
        """The tangents dO = sum(P * (dS * (V - O) + dV)) and dLSE = sum(P * dS), over keys.

        Both have the scores' dtype.
        """

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        """For higher derivatives: the problem with all keys on this device, and the precision."""
