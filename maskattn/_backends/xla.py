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
from maskattn._math.softmax import Softmax, by_row
from maskattn._problem.coordinates import Grid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import (
    Cotangent,
    Direction,
    Gradients,
    Problem,
    Results,
    Wanted,
    padded,
)
from maskattn._problem.scoring import Scored
from maskattn._problem.terms import times
from maskattn._problem.tile import ArrayTile


@dataclasses.dataclass(frozen=True)
class XlaBackend:
    precision: lax.PrecisionLike = None
    steps: xla_steps.StepSizes = dataclasses.field(default_factory=xla_steps.for_default_device)

    def grid(self, problem: Problem) -> Grid:
        return self.steps.grid(problem)

    def forward(self, problem: Problem) -> Results:
        loop = Loop.over(problem, problem.batch, self.steps, self.precision)
        return problem.marked(loop.results(_forward_row, problem.result_types()))

    def tangent(self, problem: Problem, direction: Direction) -> Results:
        loop = Loop.over(problem, direction.batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        direction = Direction(
            pad_to(direction.output, -3, queries),
            pad_to(direction.normaliser, -1, queries, jnp.inf),
            pad_to(direction.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -3, queries), direction.query),
            maybe(lambda x: x.addressable(keys), direction.source),
            padded(direction.terms, loop.grid),
        )
        row = functools.partial(_tangent_row, direction=direction)
        wide = problem.result_types().lse
        return loop.results(row, Results(wide, wide))

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: Wanted) -> Gradients:
        batch = cotangent.batch
        loop = Loop.over(problem, batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        rows = Cotangent(
            pad_to(cotangent.d_output, -3, queries),
            pad_to(cotangent.output, -3, queries),
            pad_to(cotangent.normaliser, -1, queries, jnp.inf),
            pad_to(cotangent.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -1, queries), cotangent.d_lse),
        )
        types = wanted.types(with_padded_keys(loop.problem, keys), batch)
        start = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
        body = _backward_tile if loop.is_one_tile else _backward_row
        sums = loop.each_row(lambda row, sums: body(row, sums, rows), start)
        scale, gain = problem.scoring.scale, problem.scoring.dropout_gain
        d_query, d_key = times(sums.query, scale), times(sums.key, loop.scoring.scale)
        return jax.tree.map(
            lambda x, like: lax.slice(x, (0,) * x.ndim, like.shape).astype(like.dtype),
            Gradients(d_query, d_key, times(sums.value, gain), sums.terms),
            wanted.types(problem, batch),
        )


def _forward_row(row: Row, results: Results) -> Results:
    problem, scoring, base = row.loop.problem, row.loop.scoring, row.loop.base
    source, query = problem.source, row.scaled_queries(problem.query)

    def step(
        tile: ArrayTile, pattern: Pattern | None, carry: tuple[Softmax, jax.Array]
    ) -> tuple[Softmax, jax.Array]:
        (softmax, accumulator), (keys, values) = carry, row.key_and_value(tile)
        scores = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, base).scores
        weigh = lambda weights: row.matmul(
            "qk,kd->qd", scoring.drop(tile, weights), row.zero_unseen(values, tile, pattern)
        )
        if row.loop.grid.shape[1] == 1:  # There are no older sums to rescale.
            softmax, weights = Softmax.of(scores, base)
            return softmax, weigh(weights)
        softmax, weights, rescale = softmax.update(scores)
        return softmax, accumulator * by_row(rescale, accumulator) + weigh(weights)

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    softmax, accumulator = row.each_tile(step, (Softmax.start(zeros[..., 0], base), zeros))
    gain = scoring.dropout_gain * (1 if source.gain is None else row.per_query(source.gain))
    output = softmax.finish(accumulator, maybe(row.per_query, problem.sinks), gain)
    lse = Lse.of(softmax.row_max, softmax.row_sum)
    return row.put(results, output, lse.high, lse.low)


def _backward_row(row: Row, sums: Gradients, cotangent: Cotangent) -> Gradients:
    """FlashAttention's backward pass: P from the saved log-sum-exp, and delta from the output."""
    problem, scoring, base = row.loop.problem, row.loop.scoring, row.loop.base
    lse = Lse(row.column(cotangent.normaliser), row.column(cotangent.lse_low))
    unless_empty = lambda x: jnp.where(lse.high == jnp.inf, 0, x)
    query = unless_empty(row.scaled_queries(problem.query))
    d_output = unless_empty(row.queries(cotangent.d_output))
    terms = row.queries(cotangent.output).astype(lse.high.dtype) * d_output
    delta, size = (x.sum(-1, keepdims=True) for x in (terms, jnp.abs(terms)))
    d_lse = 0 if cotangent.d_lse is None else unless_empty(row.column(cotangent.d_lse))

    def step(tile: ArrayTile, pattern: Pattern | None, sums: Gradients) -> Gradients:
        keys, values = row.key_and_value(tile)
        keys = row.zero_unseen(keys, tile, pattern)
        scored = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, base)
        weights = scoring.unless_empty(lse.high, lse.weights(scored.scores, base))
        d_weights = scoring.before_dropout(tile, row.matmul("qd,kd->qk", d_output, values))
        d_scores = weights * (_cancelled(problem, d_weights - delta, size, weights == 1) + d_lse)
        return _add_gradients(row, tile, sums, scored, weights, d_scores, (query, keys, d_output))

    return _with_own_d_query(row, sums, lambda sums: row.each_tile(step, sums))


def _backward_tile(row: Row, sums: Gradients, cotangent: Cotangent) -> Gradients:
    """Plain attention's backward pass, for a call of one tile. It reads no saved result.

    Up to the exponentials it repeats the forward pass's very operations. So where both passes are
    in one program and in no loop, XLA computes them once.
    """
    problem, scoring, base = row.loop.problem, row.loop.scoring, row.loop.base
    tile, pattern = row.tile(0), problem.pattern
    query, (keys, values) = row.scaled_queries(problem.query), row.key_and_value(tile)
    scored = scoring.score(tile, row.matmul("qd,kd->qk", query, keys), pattern, base)
    softmax, weights = Softmax.of(scored.scores, base)
    inverse = softmax.finish(jnp.ones_like(weights[..., :1]), maybe(row.per_query, problem.sinks))

    d_output, d_lse = row.queries(cotangent.d_output), maybe(row.column, cotangent.d_lse)
    if problem.may_have_empty_rows:
        unless_empty = functools.partial(guard.unless_empty, softmax.row_sum[..., None])
        query, d_output, d_lse = jax.tree.map(unless_empty, (query, d_output, d_lse))
    # The normalisation goes on dO, which saves a pass over P, unless that would round dO again.
    is_wide = d_output.dtype == weights.dtype
    weights, d_output = (weights, d_output * inverse) if is_wide else (weights * inverse, d_output)
    d_weights = scoring.before_dropout(tile, row.matmul("qd,kd->qk", d_output, values))
    if scored.has_hidden or scoring.may_hide:  # A hidden pair's dP may be infinite or NaN.
        d_weights = jnp.where(weights == 0, 0, d_weights)
    delta = (weights * d_weights).sum(-1, keepdims=True)
    delta = delta if d_lse is None else delta - d_lse
    d_scores = weights * (d_weights - (delta * inverse if is_wide else delta))
    factors = query, row.zero_unseen(keys, tile, pattern), d_output
    add = lambda sums: _add_gradients(row, tile, sums, scored, weights, d_scores, factors)
    return _with_own_d_query(row, sums, add)


def _add_gradients(
    row: Row,
    tile: ArrayTile,
    sums: Gradients,
    scored: Scored,
    weights: jax.Array,
    d_scores: jax.Array,
    factors: tuple[jax.Array, jax.Array, jax.Array],
) -> Gradients:
    """dQ += dS K, dK += dS^T Q and dV += P^T dO, where `factors` are Q, K and dO."""
    scoring, (query, keys, d_output) = row.loop.scoring, factors
    d_dots, shares = scoring.pull_back(scored, weights, d_scores, list(sums.terms))
    d_values = row.matmul("qk,qd->kd", scoring.drop(tile, weights), d_output)
    return Gradients(
        sums.query + row.matmul("qk,kd->qd", d_dots, keys),
        row.add(sums.key, tile, row.matmul("qk,qd->kd", d_dots, query), by_key=True),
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


def _tangent_row(row: Row, results: Results, direction: Direction) -> Results:
    problem, moved = row.loop.problem, direction.source
    source, scoring, base = problem.source, row.loop.scoring, row.loop.base
    query, d_query = row.scaled_queries(problem.query), maybe(row.scaled_queries, direction.query)
    lse = Lse(row.column(direction.normaliser), row.column(direction.lse_low))
    terms = (None,) * len(source.terms) + direction.terms

    def step(tile: ArrayTile, pattern: Pattern | None, sums: _Tangents) -> _Tangents:
        keys, values = row.key_and_value(tile)
        dots = row.matmul("qd,kd->qk", query, keys)
        d_dots = jnp.zeros_like(dots) if d_query is None else row.matmul("qd,kd->qk", d_query, keys)
        if moved is not None:
            d_dots += row.matmul("qd,kd->qk", query, row.keys(moved.key, tile))
        scored = scoring.score(tile, dots, pattern, base)
        weights = jnp.where(lse.high == jnp.inf, 0, lse.weights(scored.scores, base))
        d_scores = scoring.tangent(tile, scored, d_dots, terms)
        # Both sums round alike, so that what is common to a row's tangents cancels.
        narrow = jnp.finfo(query.dtype)
        d_weights = jnp.where(weights == 0, 0, weights * d_scores)
        d_weights = lax.reduce_precision(d_weights, narrow.nexp, narrow.nmant)

        def weighted(factor: jax.Array, values: jax.Array) -> jax.Array:
            values = row.zero_unseen(values, tile, pattern)
            return row.matmul("qk,kd->qd", scoring.drop(tile, factor), values)

        by_values = sums.by_values
        if moved is not None:
            by_values += weighted(weights, row.keys(moved.value, tile)[..., : source.value_size])
        return _Tangents(
            sums.by_scores + weighted(d_weights, values),
            by_values,
            sums.d_lse + d_weights.sum(-1, keepdims=True),
            sums.is_one_hot | (weights == 1).any(-1, keepdims=True),
        )

    zeros = jnp.zeros((*query.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    sums = row.each_tile(step, _Tangents(zeros, zeros, zeros[..., :1], zeros[..., :1] != 0))
    gain = scoring.dropout_gain * (1 if source.gain is None else row.tile(0).read(source.gain))
    mean = sums.d_lse * row.queries(direction.output)
    centred = _cancelled(problem, sums.by_scores * gain - mean, jnp.abs(mean), sums.is_one_hot)
    return row.put(results, centred + sums.by_values * gain, sums.d_lse[..., 0])
