"""Dense attention in plain `jnp`: short enough to check by eye, and differentiable to any order.

It shares no arithmetic with the backends that it checks, apart from the dropout pattern.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike

from maskattn._base.records import SIDE_INPUT, axes_of
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.tile import ArrayTile


class DenseSoftmax(NamedTuple):
    """In a fully masked row, `lse` and `max_logit` are the most negative finite number."""

    weights: jax.Array  # [..., N, T, S], after dropout.
    lse: jax.Array  # [..., N, T], including any sink.
    max_logit: jax.Array | None  # [..., N, T], without the sink.
    key_is_seen: jax.Array  # [..., S, N, 1]: whether the mask shows a key to any query.
    sees_a_key: jax.Array  # [..., T, N, 1]: False in a fully masked row.


def softmax(
    problem: Problem, allowed: jax.Array, precision: PrecisionLike, einsum: Callable | None = None
) -> DenseSoftmax:
    """`allowed` is the mask as a boolean array. `einsum` replaces `jnp.einsum` for QK^T."""
    scoring, dtype = problem.scoring_with_kv_scales, problem.score_dtype
    shape = *problem.batch, problem.heads, problem.queries, problem.keys
    visible = allowed = jnp.broadcast_to(allowed, shape)
    for by_term in (term.define_visible() for term in scoring.terms):
        visible = visible if by_term is None else visible & by_term
    pairs, seen = ArrayTile(shape, problem.coordinates), allowed.any(-2).mT[..., None]
    key = jnp.where(seen, _per_head(problem, problem.source.key), 0)
    i, j = pairs.per_query(pairs.coordinates.query_position), pairs.per_key(lambda s: s)

    def score(visible: jax.Array, einsum: Callable | None) -> jax.Array:
        def stop_masked(x: jax.Array, axes: str) -> jax.Array:
            return jnp.where(visible, x, jax.lax.stop_gradient(x)) if axes == SIDE_INPUT else x

        query = jnp.where(visible.any(-1).mT[..., None], problem.query, 0).astype(dtype)
        if einsum is None:
            x = jnp.einsum("...tnd,...snd->...nts", query, key, precision=precision)
        else:
            narrow = problem.query.dtype
            x = einsum("...qhd,...khd->...hqk", query.astype(narrow), key.astype(narrow))
        x = jnp.where(visible, x.astype(dtype), 0) * scoring.scale
        for term in scoring.terms:
            if term.may_give_infinity:  # Keep a masked pair's infinity out of the gradients.
                x, term = jax.tree.map(stop_masked, (x, term), axes_of((x, term)))
            x = term.define(x, i, j)
        return x

    if any(term.masks_low_scores for term in scoring.terms):
        visible &= ~(score(visible, None) <= -(2.0**24))
    elif any(term.may_give_infinity for term in scoring.terms):
        visible &= score(visible, None) != -jnp.inf
    x, sees = score(visible, einsum), visible.any(-1).mT[..., None]

    # The sink is one more column. No step makes an infinity, which `jax.debug_infs` would report.
    lowest, column = jnp.finfo(dtype).min, (*shape[:-1], 1)
    sink = jnp.zeros((), dtype) if problem.sinks is None else problem.sinks
    x = jnp.concatenate([jnp.where(visible, x, 0), jnp.broadcast_to(sink, column)], axis=-1)
    included = jnp.concatenate([visible, jnp.full(column, problem.sinks is not None)], axis=-1)
    largest = jnp.maximum(jnp.where(included, x, lowest).max(-1, keepdims=True), lowest)
    largest = jax.lax.stop_gradient(largest)
    weights = jnp.where(included, jnp.exp(jnp.where(included, x - largest, 0)), 0)
    total = weights.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    lse = (largest + jnp.log(total))[..., 0]
    weights = jnp.where(visible, (weights / total)[..., :-1], 0)

    if scoring.dropout is not None:
        weights = jnp.where(scoring.dropout.kept(pairs), weights / (1 - scoring.dropout.rate), 0)
    max_logit = None
    if problem.with_max_logit:
        max_logit = jax.lax.stop_gradient(x[..., :-1]).max(-1, initial=lowest, where=visible)
    return DenseSoftmax(weights, lse, max_logit, seen, sees)


def run(problem: Problem, allowed: jax.Array, precision: PrecisionLike) -> AttentionResults:
    """Unlike in other backends, the lse includes any sink."""
    weights, lse, max_logit, seen, sees = softmax(problem, allowed, precision)
    if problem.source.value_scale is not None:
        weights *= problem.source.value_scale
    if (value_token_scale := problem.scoring_with_kv_scales.value_token_scale) is not None:
        weights *= jnp.where(jnp.moveaxis(seen, -3, -1), value_token_scale, 0)
    value = jnp.where(seen, _per_head(problem, problem.source.value), 0)
    value = value[..., : problem.head_sizes[1]]  # In MLA, V is a slice of K.
    output = jnp.einsum("...nts,...snd->...tnd", weights, value, precision=precision)
    output = jnp.where(sees, output, 0).astype(problem.query.dtype)
    return AttentionResults(output, lse, None, max_logit)


def _per_head(problem: Problem, storage: jax.Array) -> jax.Array:
    """K or V as a dense `[..., S, N, D]`, repeated for GQA."""
    x = problem.source.define(storage).astype(problem.score_dtype)
    return jnp.repeat(x, problem.group, axis=-2)
