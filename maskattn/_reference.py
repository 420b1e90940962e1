"""Dense attention in plain `jnp`: short enough to check by eye, and differentiable to any order.

It shares no arithmetic with the paths that it checks, apart from the dropout pattern.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maskattn._call import Call
from maskattn._tile import ArrayTile


class Weights(NamedTuple):
    weights: jax.Array  # [B, N, T, S], after dropout.
    lse: jax.Array  # [B, N, T]: the most negative finite number for an empty row.
    seen: jax.Array  # [B, S, N, 1]: whether any query may see a key.
    sees: jax.Array  # [B, T, N, 1]: whether a query sees any key.


class _AllPairs(ArrayTile):
    def read(self, operand: jax.Array) -> jax.Array:
        return operand


def weigh(call: Call, einsum: Callable[..., jax.Array] | None = None) -> Weights:
    """`einsum` stands in for `jnp.einsum` in the product of queries and keys."""
    problem, scoring, dtype = call.unmasked, call.unmasked.scoring, call.unmasked.score_dtype
    shape = problem.batch, problem.heads, problem.queries, problem.keys
    allowed = jnp.broadcast_to(True if call.mask is None else call.mask._define(call.frame), shape)
    visible, bias = allowed, scoring.bias
    if bias is not None:
        if bias.shape[0] not in (1, problem.batch):
            repeated = bias.shape[0], problem.batch // bias.shape[0], *bias.shape[1:]
            bias = jnp.broadcast_to(bias[:, None], repeated).reshape(-1, *bias.shape[1:])
        visible &= ~(bias <= jnp.finfo(bias.dtype).min / 2)
    seen, sees = (x.swapaxes(1, 2)[..., None] for x in (allowed.any(2), visible.any(3)))

    query = jnp.where(sees, problem.query, 0).astype(dtype)
    key = jnp.where(seen, _per_head(call, problem.key), 0)
    if einsum is None:
        x = jnp.einsum("btnd,bsnd->bnts", query, key, precision=call.precision)
    else:
        query, key = (call.frame.unflatten(x).astype(problem.query.dtype) for x in (query, key))
        x = call.frame.flatten(einsum("...qhd,...khd->...hqk", query, key)).astype(dtype)
    x = jnp.where(visible, x, 0) * scoring.fixed_scale
    if scoring.scale is not None:
        x *= scoring.scale
    if scoring.softcap is not None:
        x = scoring.softcap * jnp.tanh(x / scoring.softcap)
    if bias is not None:
        x += jnp.where(visible, bias, 0).astype(dtype)
    if scoring.slopes is not None:
        x -= scoring.slopes * jnp.abs(scoring.positions - call.frame.key_positions()).astype(dtype)

    # No step makes an infinity, which `jax.debug_infs` would report.
    lowest, column = jnp.finfo(dtype).min, (*shape[:3], 1)
    sink = jnp.zeros((), dtype) if problem.sinks is None else problem.sinks
    x = jnp.concatenate([jnp.where(visible, x, 0), jnp.broadcast_to(sink, column)], axis=3)
    counts = jnp.concatenate([visible, jnp.full(column, problem.sinks is not None)], axis=3)
    largest = jnp.maximum(jnp.where(counts, x, lowest).max(3, keepdims=True), lowest)
    largest = jax.lax.stop_gradient(largest)
    weights = jnp.where(counts, jnp.exp(jnp.where(counts, x - largest, 0)), 0)
    total = weights.sum(3, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    lse = (largest + jnp.log(total))[..., 0]
    weights = jnp.where(visible, (weights / total)[..., :-1], 0)

    if scoring.seeds is not None:
        kept: Any = scoring.kept(_AllPairs((0, 0, 0, 0), shape, problem.batch))
        weights = jnp.where(kept, weights / (1 - scoring.dropout_rate), 0)
    return Weights(weights, lse, seen, sees)


def attend(call: Call) -> tuple[jax.Array, jax.Array]:
    """The output `[B, T, N, Dv]` and the log-sum-exp `[B, N, T]`."""
    problem = call.unmasked
    weights, lse, seen, sees = weigh(call)
    if problem.value_scale is not None:
        weights *= problem.value_scale
    value = jnp.where(seen, _per_head(call, problem.value), 0)
    output = jnp.einsum("bnts,bsnd->btnd", weights, value, precision=call.precision)
    return jnp.where(sees, output, 0).astype(problem.query.dtype), lse


def _per_head(call: Call, x: jax.Array) -> jax.Array:
    """Keys or values as `[B, S, N, D]`."""
    problem = call.unmasked
    if problem.page_table is not None:
        x = x[problem.page_table].reshape(problem.batch, problem.keys, *x.shape[2:])
    return jnp.repeat(x.astype(problem.score_dtype), problem.group, axis=2)
