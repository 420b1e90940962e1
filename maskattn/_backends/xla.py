"""Blockwise attention in plain JAX, for any device and dtype, in linear memory.

This file has each pass's arithmetic on one row of tiles, and `xla_loop.py` the loops around it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._backends import xla_steps
from maskattn._backends.xla_loop import Loop, Row, add_share, with_padded_keys
from maskattn._base.arrays import pad_to
from maskattn._base.records import maybe
from maskattn._math import guard
from maskattn._math.lse import Lse
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import (
    AttentionResults,
    Gradients,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
    padded,
)
from maskattn._problem.scoring import TileScores
from maskattn._problem.terms import times
from maskattn._problem.tile import ArrayTile


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    precision: lax.PrecisionLike = None
    steps: xla_steps.StepSizes = dataclasses.field(default_factory=xla_steps.for_default_device)

    def grid(self, problem: Problem) -> TileGrid:
        return self.steps.grid(problem)

    def forward(self, problem: Problem) -> AttentionResults:
        loop = Loop.over(problem, problem.batch, self.steps, self.precision)
        return problem.fill_failed(loop.results(_forward_row, problem.result_types()))

    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        loop = Loop.over(problem, direction.batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        direction = JvpInputs(
            pad_to(direction.output, -3, queries),
            pad_to(direction.guarded_lse, -1, queries, jnp.inf),
            pad_to(direction.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -3, queries), direction.query),
            maybe(lambda x: x.addressable(keys), direction.source),
            padded(direction.terms, loop.grid),
        )
        row = functools.partial(_tangent_row, direction=direction)
        wide = problem.result_types().lse
        return loop.results(row, AttentionResults(wide, wide))

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        batch = cotangent.batch
        loop = Loop.over(problem, batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        rows = VjpInputs(
            pad_to(cotangent.d_output, -3, queries),
            pad_to(cotangent.output, -3, queries),
            pad_to(cotangent.guarded_lse, -1, queries, jnp.inf),
            pad_to(cotangent.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -1, queries), cotangent.d_lse),
        )
        types = wanted.types(with_padded_keys(loop.problem, keys), batch)
        start = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
        body = _backward_tile if loop.is_one_tile else _backward_row
        sums = loop.each_row(lambda row, sums: body(row, sums, rows), start)
        scale, gain = problem.scoring.scale, problem.scoring.dropout_scale
        d_query, d_key = times(sums.query, scale), times(sums.key, loop.scoring.scale)
        return jax.tree.map(
            lambda x, like: lax.slice(x, (0,) * x.ndim, like.shape).astype(like.dtype),
            Gradients(d_query, d_key, times(sums.value, gain), sums.terms),
            wanted.types(problem, batch),
        )


def _forward_row(row: Row, results: AttentionResults) -> AttentionResults:
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    source, query = problem.source, row.scaled_queries(problem.query)

    def step(
        tile: ArrayTile, pattern: Pattern | None, carry: tuple[OnlineSoftmax, jax.Array]
    ) -> tuple[OnlineSoftmax, jax.Array]:
        (softmax, accumulator), (keys, values) = carry, row.key_and_value(tile)
        scores = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, mode).scores
        weigh = lambda weights: row.matmul(
            "qk,kd->qd", scoring.p_for_pv(tile, weights), row.zero_unseen(values, tile, pattern)
        )
        if row.loop.grid.shape[1] == 1:  # There are no older sums to rescale.
            softmax, weights = OnlineSoftmax.of_single_tile(scores, mode)
            return softmax, weigh(weights)
        softmax, weights, rescale = softmax.update(scores)
        return softmax, accumulator * broadcast_rows(rescale, accumulator) + weigh(weights)

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    softmax, accumulator = row.each_tile(step, (OnlineSoftmax.start(zeros[..., 0], mode), zeros))
    gain = scoring.dropout_scale * (
        1 if source.value_scale is None else row.per_query(source.value_scale)
    )
    output = softmax.finish(accumulator, maybe(row.per_query, problem.sinks), gain)
    lse = Lse.of(softmax.row_max, softmax.row_sum)
    max_logit = None if results.max_logit is None else softmax.max_logit()
    return row.put(results, output, *jax.tree.leaves((lse, max_logit)))


def _backward_row(row: Row, sums: Gradients, cotangent: VjpInputs) -> Gradients:
    """FlashAttention's backward pass: P from the saved log-sum-exp, and delta from the output."""
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    lse = Lse(row.column(cotangent.guarded_lse), row.column(cotangent.lse_low))
    zero_fully_masked = lambda x: jnp.where(lse.high == jnp.inf, 0, x)
    query = zero_fully_masked(row.scaled_queries(problem.query))
    d_output = zero_fully_masked(row.queries(cotangent.d_output))
    terms = row.queries(cotangent.output).astype(lse.high.dtype) * d_output
    delta, size = (x.sum(-1, keepdims=True) for x in (terms, jnp.abs(terms)))
    d_lse = 0 if cotangent.d_lse is None else zero_fully_masked(row.column(cotangent.d_lse))

    def step(tile: ArrayTile, pattern: Pattern | None, sums: Gradients) -> Gradients:
        keys, values = row.key_and_value(tile)
        keys = row.zero_unseen(keys, tile, pattern)
        scored = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, mode)
        weights = scoring.zero_fully_masked(lse.high, lse.weights(scored.scores, mode))
        dp = scoring.dp_before_dropout(tile, row.matmul("qd,kd->qk", d_output, values))
        ds = weights * (_cancelled(problem, dp - delta, size, weights == 1) + d_lse)
        return _add_gradients(row, tile, sums, scored, weights, ds, (query, keys, d_output))

    return _with_own_d_query(row, sums, lambda sums: row.each_tile(step, sums))


def _backward_tile(row: Row, sums: Gradients, cotangent: VjpInputs) -> Gradients:
    """Plain attention's backward pass, for a call of one tile. It reads no saved result.

    Up to the exponentials it repeats the forward pass's very operations. So where both passes are
    in one program and in no loop, XLA computes them once.
    """
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    tile, pattern = row.tile(0), problem.pattern
    query, (keys, values) = row.scaled_queries(problem.query), row.key_and_value(tile)
    scored = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, mode)
    softmax, weights = OnlineSoftmax.of_single_tile(scored.scores, mode)
    inverse = softmax.finish(jnp.ones_like(weights[..., :1]), maybe(row.per_query, problem.sinks))

    d_output, d_lse = row.queries(cotangent.d_output), maybe(row.column, cotangent.d_lse)
    if problem.may_have_fully_masked_rows:
        zero_fully_masked = functools.partial(guard.zero_fully_masked, softmax.row_sum[..., None])
        query, d_output, d_lse = jax.tree.map(zero_fully_masked, (query, d_output, d_lse))
    # The normalisation goes on dO, which saves a pass over P, unless that would round dO again.
    is_wide = d_output.dtype == weights.dtype
    weights, d_output = (weights, d_output * inverse) if is_wide else (weights * inverse, d_output)
    dp = scoring.dp_before_dropout(tile, row.matmul("qd,kd->qk", d_output, values))
    if scored.has_masked or scoring.may_mask:  # A hidden pair's dP may be infinite or NaN.
        dp = jnp.where(weights == 0, 0, dp)
    delta = (weights * dp).sum(-1, keepdims=True)
    delta = delta if d_lse is None else delta - d_lse
    ds = weights * (dp - (delta * inverse if is_wide else delta))
    factors = query, row.zero_unseen(keys, tile, pattern), d_output
    add = lambda sums: _add_gradients(row, tile, sums, scored, weights, ds, factors)
    return _with_own_d_query(row, sums, add)


def _add_gradients(
    row: Row,
    tile: ArrayTile,
    sums: Gradients,
    scored: TileScores,
    weights: jax.Array,
    ds: jax.Array,
    factors: tuple[jax.Array, jax.Array, jax.Array],
) -> Gradients:
    """dQ += dS K, dK += dS^T Q and dV += P^T dO, where `factors` are Q, K and dO."""
    scoring, (query, keys, d_output) = row.loop.scoring, factors
    d_qk, shares = scoring.terms_vjp(scored, weights, ds, list(sums.terms))
    d_values = row.matmul("qk,qd->kd", scoring.p_for_pv(tile, weights), d_output)
    return Gradients(
        sums.query + row.matmul("qk,kd->qd", d_qk, keys),
        row.add(sums.key, tile, row.matmul("qk,qd->kd", d_qk, query), by_key=True),
        row.add(sums.value, tile, d_values, by_key=True),
        {n: add_share(x, tile, shares[n]) for n, x in sums.terms.items()},
    )


def _with_own_d_query(
    row: Row, sums: Gradients, add: Callable[[Gradients], Gradients]
) -> Gradients:
    """Gives `add` the row's block of dQ in place of the whole, and then adds that to the whole."""
    tile = row.tile(0)
    zeros = jnp.zeros((*tile.shape[:-1], sums.query.shape[-1]), sums.query.dtype)
    done = add(dataclasses.replace(sums, query=zeros))
    return dataclasses.replace(done, query=row.add(sums.query, tile, done.query, by_key=False))


def _cancelled(
    problem: Problem, difference: jax.Array, size: jax.Array, is_one_hot: jax.Array
) -> jax.Array:
    """Exactly 0 for a `difference` that is only the rounding error of terms of this `size`.

    Where one key has a row's whole weight, the softmax's derivative is a difference of two equal
    numbers. Plain attention computes both in one way, and gets 0. Here one comes from the saved
    output, and a huge Q or K would multiply the rounding error into a huge gradient.
    """
    eps = 4 * float(jnp.finfo(size.dtype).eps)
    if problem.scoring.dropout is not None or problem.source.key.dtype != problem.query.dtype:
        eps += float(jnp.finfo(problem.query.dtype).eps)  # The output is a rounded multiple of V.
    return jnp.where(is_one_hot & (jnp.abs(difference) < eps * size), 0, difference)


class _Tangents(NamedTuple):
    """Sums over a row's keys, with weights `p` and scores `x`."""

    by_scores: jax.Array  # Of `p * dx * v`.
    by_values: jax.Array  # Of `p * dv`.
    d_lse: jax.Array  # Of `p * dx`.
    is_one_hot: jax.Array


def _tangent_row(row: Row, results: AttentionResults, direction: JvpInputs) -> AttentionResults:
    problem, moved = row.loop.problem, direction.source
    source, scoring, mode = problem.source, row.loop.scoring, row.loop.mode
    query, d_query = row.scaled_queries(problem.query), maybe(row.scaled_queries, direction.query)
    lse = Lse(row.column(direction.guarded_lse), row.column(direction.lse_low))
    terms = (None,) * len(source.terms) + direction.terms

    def step(tile: ArrayTile, pattern: Pattern | None, sums: _Tangents) -> _Tangents:
        keys, values = row.key_and_value(tile)
        qk = row.matmul("qd,kd->qk", query, keys)
        d_qk = jnp.zeros_like(qk) if d_query is None else row.matmul("qd,kd->qk", d_query, keys)
        if moved is not None:
            d_qk += row.matmul("qd,kd->qk", query, row.keys(moved.key, tile))
        scored = scoring.score(tile, qk, pattern, mode)
        weights = jnp.where(lse.high == jnp.inf, 0, lse.weights(scored.scores, mode))
        ds = scoring.tangent(tile, scored, d_qk, terms)
        # Both sums round alike, so that what is common to a row's tangents cancels.
        narrow = jnp.finfo(query.dtype)
        dp = jnp.where(weights == 0, 0, weights * ds)
        dp = lax.reduce_precision(dp, narrow.nexp, narrow.nmant)

        def weighted(factor: jax.Array, values: jax.Array) -> jax.Array:
            values = row.zero_unseen(values, tile, pattern)
            return row.matmul("qk,kd->qd", scoring.p_for_pv(tile, factor), values)

        by_values = sums.by_values
        if moved is not None:
            by_values += weighted(weights, row.keys(moved.value, tile)[..., : source.value_size])
        return _Tangents(
            sums.by_scores + weighted(dp, values),
            by_values,
            sums.d_lse + dp.sum(-1, keepdims=True),
            sums.is_one_hot | (weights == 1).any(-1, keepdims=True),
        )

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    sums = row.each_tile(step, _Tangents(zeros, zeros, zeros[..., :1], zeros[..., :1] != 0))
    gain = scoring.dropout_scale * (
        1 if source.value_scale is None else row.tile(0).read(source.value_scale)
    )
    mean = sums.d_lse * row.queries(direction.output)
    centred = _cancelled(problem, sums.by_scores * gain - mean, jnp.abs(mean), sums.is_one_hot)
    return row.put(results, centred + sums.by_values * gain, sums.d_lse[..., 0])
