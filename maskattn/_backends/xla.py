"""The "xla" backend: FlashAttention in plain JAX, for any device and dtype, in linear memory.

This file has each pass's arithmetic on one row of tiles, and `xla_loop.py` the loops around it.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from maskattn._backends import xla_steps
from maskattn._backends.xla_loop import TileLoop, TileRow, add_term_gradient, with_padded_keys
from maskattn._base.arrays import pad_to
from maskattn._base.records import map_axis, maybe
from maskattn._math import guard
from maskattn._math.lse import Lse
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.backend import Gradients, JvpInputs, VjpInputs, WantedGradients
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import AttentionResults, Problem, padded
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
        loop = TileLoop.over(problem, problem.batch, self.steps, self.precision)
        return problem.fill_failed(loop.results(_forward_row, problem.result_types()))

    def tangent(self, problem: Problem, inputs: JvpInputs) -> AttentionResults:
        loop = TileLoop.over(problem, inputs.batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        inputs = JvpInputs(
            pad_to(inputs.output, -3, queries),
            pad_to(inputs.guarded_lse, -1, queries, jnp.inf),
            pad_to(inputs.lse_low, -1, queries),
            maybe(lambda x: pad_to(x, -3, queries), inputs.query),
            maybe(lambda x: x.addressable(keys), inputs.source),
            padded(inputs.terms, loop.grid),
        )
        like = problem.result_types().lse  # Both results have the scores' dtype.
        return loop.results(functools.partial(_tangent_row, inputs), AttentionResults(like, like))

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        loop = TileLoop.over(problem, inputs.batch, self.steps, self.precision)
        queries, keys = loop.grid.padded
        lse = pad_to(inputs.guarded_lse, -1, queries, jnp.inf)  # The added rows are fully masked.
        inputs = dataclasses.replace(inputs, guarded_lse=lse)
        inputs = map_axis(lambda x, axis: pad_to(x, axis, queries), "t", inputs)
        body = _backward_single_tile if loop.is_one_tile else _backward_row

        def add_row(row: TileRow, sums: Gradients) -> Gradients:
            tile = row.tile(0)  # `body` accumulates only this row's tile of dQ.
            dq = jnp.zeros((*tile.shape[:-1], sums.query.shape[-1]), sums.query.dtype)
            new = body(row, dataclasses.replace(sums, query=dq), inputs)
            dq = row.add(sums.query, tile, new.query, by_key=False)
            return dataclasses.replace(new, query=dq)

        types = wanted.types(with_padded_keys(loop.problem, keys), inputs.batch)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
        sums = loop.each_row(add_row, zeros)
        dq, dk = times(sums.query, problem.scoring.scale), times(sums.key, loop.scoring.scale)
        dv = times(sums.value, problem.scoring.dropout_scale)
        unpad = lambda x, like: lax.slice(x, (0,) * x.ndim, like.shape).astype(like.dtype)
        gradients = Gradients(dq, dk, dv, sums.terms)
        return jax.tree.map(unpad, gradients, wanted.types(problem, inputs.batch))


def _forward_row(row: TileRow, results: AttentionResults) -> AttentionResults:
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    q = row.scaled_queries(problem.query)

    def step(tile: ArrayTile, pattern: Pattern | None, carry: tuple) -> tuple:
        (softmax, o), (k, v) = carry, row.key_and_value(tile)
        scores = scoring.score(tile, row.matmul("qd,kd->qk", q, k), pattern, mode).scores
        if row.loop.grid.shape[1] == 1:  # There are no earlier sums to rescale.
            softmax, p = OnlineSoftmax.of_single_tile(scores, mode)
            return softmax, _pv(row, tile, pattern, p, v)
        softmax, p, rescale = softmax.update(scores)
        return softmax, o * broadcast_rows(rescale, o) + _pv(row, tile, pattern, p, v)

    zeros = jnp.zeros((*q.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    softmax, o = row.each_tile(step, (OnlineSoftmax.start(zeros[..., 0], mode), zeros))
    v_scale = problem.source.value_scale
    scale = scoring.dropout_scale * (1 if v_scale is None else row.per_query(v_scale))
    output = softmax.finish(o, maybe(row.per_query, problem.sinks), scale)  # With the guard.
    lse = Lse.of(softmax.row_max, softmax.row_sum)
    max_logit = None if results.max_logit is None else softmax.max_logit()
    return row.store(results, output, *jax.tree.leaves((lse, max_logit)))


def _pv(row: TileRow, tile: ArrayTile, pattern: Pattern | None, p: Array, v: Array) -> Array:
    p = row.loop.scoring.p_for_pv(tile, p)
    return row.matmul("qk,kd->qd", p, row.zero_unseen(v, tile, pattern))


def _backward_row(row: TileRow, sums: Gradients, inputs: VjpInputs) -> Gradients:
    """FlashAttention's backward pass: P from the saved lse, and delta = rowsum(O * dO)."""
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    lse = Lse(row.as_column(inputs.guarded_lse), row.as_column(inputs.lse_low))
    zero_fully_masked = lambda x: jnp.where(lse.high == jnp.inf, 0, x)
    q = zero_fully_masked(row.scaled_queries(problem.query))
    do = zero_fully_masked(row.read_queries(inputs.d_output))
    o_do = row.read_queries(inputs.output).astype(lse.high.dtype) * do
    delta, magnitude = (x.sum(-1, keepdims=True) for x in (o_do, jnp.abs(o_do)))
    d_lse = 0 if inputs.d_lse is None else zero_fully_masked(row.as_column(inputs.d_lse))

    def step(tile: ArrayTile, pattern: Pattern | None, sums: Gradients) -> Gradients:
        k, v = row.key_and_value(tile)
        k = row.zero_unseen(k, tile, pattern)
        scored = scoring.score(tile, row.matmul("qd,kd->qk", q, k), pattern, mode)
        p = scoring.zero_fully_masked(lse.high, lse.weights(scored.scores, mode))
        dp = scoring.dp_before_dropout(tile, row.matmul("qd,kd->qk", do, v))
        ds = p * (_zero_if_rounding_error(problem, dp - delta, magnitude, p == 1) + d_lse)
        return _add_gradients(row, tile, sums, scored, (p, ds, q, k, do))

    return row.each_tile(step, sums)


def _backward_single_tile(row: TileRow, sums: Gradients, inputs: VjpInputs) -> Gradients:
    """Plain attention's backward pass, for a call of one tile. It reads neither O nor the lse.

    Up to the exponentials it repeats the forward pass's operations exactly. So where both passes
    are in one program and outside any loop, XLA computes them once.
    """
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    tile, pattern = row.tile(0), problem.pattern
    q, (k, v) = row.scaled_queries(problem.query), row.key_and_value(tile)
    scored = scoring.score(tile, row.matmul("qd,kd->qk", q, k), pattern, mode)
    softmax, p = OnlineSoftmax.of_single_tile(scored.scores, mode)
    inverse_sum = softmax.finish(jnp.ones_like(p[..., :1]), maybe(row.per_query, problem.sinks))

    do, d_lse = row.read_queries(inputs.d_output), maybe(row.as_column, inputs.d_lse)
    if problem.may_have_fully_masked_rows:
        zero_fully_masked = functools.partial(guard.zero_fully_masked, softmax.row_sum[..., None])
        q, do, d_lse = jax.tree.map(zero_fully_masked, (q, do, d_lse))
    # Normalising dO in place of P saves a pass over P, but would round a half-precision dO again.
    normalises_do = do.dtype == p.dtype
    p, do = (p, do * inverse_sum) if normalises_do else (p * inverse_sum, do)
    dp = scoring.dp_before_dropout(tile, row.matmul("qd,kd->qk", do, v))
    if scored.has_masked or scoring.may_mask:  # A masked pair's dP may be infinite or NaN.
        dp = jnp.where(p == 0, 0, dp)
    delta = (p * dp).sum(-1, keepdims=True)
    delta = delta if d_lse is None else delta - d_lse
    ds = p * (dp - (delta * inverse_sum if normalises_do else delta))
    k = row.zero_unseen(k, tile, pattern)
    return _add_gradients(row, tile, sums, scored, (p, ds, q, k, do))


def _add_gradients(
    row: TileRow, tile: ArrayTile, sums: Gradients, scored: TileScores, tiles: tuple[Array, ...]
) -> Gradients:
    """dQ += dS K, dK += dS^T Q and dV += P^T dO, after the score terms' VJP of dS."""
    scoring, (p, ds, q, k, do) = row.loop.scoring, tiles
    d_qk, d_terms = scoring.terms_vjp(scored, p, ds, list(sums.terms))
    dv = row.matmul("qk,qd->kd", scoring.p_for_pv(tile, p), do)
    return Gradients(
        sums.query + row.matmul("qk,kd->qd", d_qk, k),
        row.add(sums.key, tile, row.matmul("qk,qd->kd", d_qk, q), by_key=True),
        row.add(sums.value, tile, dv, by_key=True),
        {n: add_term_gradient(x, tile, d_terms[n]) for n, x in sums.terms.items()},
    )


def _zero_if_rounding_error(problem: Problem, x: Array, magnitude: Array, one_hot: Array) -> Array:
    """Zeroes the difference `x` where P is `one_hot` and `x` is just rounding at `magnitude`.

    Where one key has a row's whole weight, dP equals delta. Plain attention computes both the same
    way, and gets dS = 0. Here delta comes from the saved output, and a huge Q or K would multiply
    the rounding error into a huge gradient.
    """
    eps = 4 * float(jnp.finfo(magnitude.dtype).eps)
    if problem.scoring.dropout is not None or problem.source.key.dtype != problem.query.dtype:
        eps += float(jnp.finfo(problem.query.dtype).eps)  # The output is a rounded multiple of V.
    return jnp.where(one_hot & (jnp.abs(x) < eps * magnitude), 0, x)


def _tangent_row(inputs: JvpInputs, row: TileRow, results: AttentionResults) -> AttentionResults:
    """The JVP. Here `d` is a tangent: d_lse = rowsum(P * dS), dO = (P * dS) V - d_lse O + P dV."""
    problem, scoring, mode = row.loop.problem, row.loop.scoring, row.loop.mode
    source, d_source = problem.source, inputs.source
    q, dq = row.scaled_queries(problem.query), maybe(row.scaled_queries, inputs.query)
    lse = Lse(row.as_column(inputs.guarded_lse), row.as_column(inputs.lse_low))
    d_terms = (None,) * len(source.terms) + inputs.terms

    def step(tile: ArrayTile, pattern: Pattern | None, sums: tuple) -> tuple:
        (p_ds_v, p_dv, d_lse, one_hot), (k, v) = sums, row.key_and_value(tile)
        qk = row.matmul("qd,kd->qk", q, k)
        d_qk = jnp.zeros_like(qk) if dq is None else row.matmul("qd,kd->qk", dq, k)
        if d_source is not None:
            d_qk += row.matmul("qd,kd->qk", q, row.read_keys(d_source.key, tile))
        scored = scoring.score(tile, qk, pattern, mode)
        p = jnp.where(lse.high == jnp.inf, 0, lse.weights(scored.scores, mode))
        ds = scoring.tangent(tile, scored, d_qk, d_terms)
        # Round P * dS as the matmul will, so that a dS common to the whole row cancels in dO.
        narrow = jnp.finfo(q.dtype)
        p_ds = lax.reduce_precision(jnp.where(p == 0, 0, p * ds), narrow.nexp, narrow.nmant)
        if d_source is not None:
            dv = row.read_keys(d_source.value, tile)[..., : source.value_size]
            p_dv += _pv(row, tile, pattern, p, dv)
        p_ds_v += _pv(row, tile, pattern, p_ds, v)
        d_lse += p_ds.sum(-1, keepdims=True)
        return p_ds_v, p_dv, d_lse, one_hot | (p == 1).any(-1, keepdims=True)

    zeros = jnp.zeros((*q.shape[:-1], problem.head_sizes[1]), problem.score_dtype)
    start = zeros, zeros, zeros[..., :1], zeros[..., :1] != 0
    p_ds_v, p_dv, d_lse, one_hot = row.each_tile(step, start)
    v_scale = source.value_scale
    scale = scoring.dropout_scale * (1 if v_scale is None else row.tile(0).read(v_scale))
    mean = d_lse * row.read_queries(inputs.output)
    centred = _zero_if_rounding_error(problem, p_ds_v * scale - mean, jnp.abs(mean), one_hot)
    return row.store(results, centred + p_dv * scale, d_lse[..., 0])
