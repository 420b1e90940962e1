"""`attention_weights`: the softmax's weights P, for all queries or a few."""

import dataclasses
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._api import call as calls
from maskattn._api.options import Keywords, Options, StoredKV, check_keywords
from maskattn._base import checks, compat, faults
from maskattn._problem.masks import Mask
from maskattn._sharding import explicit


def attention_weights(
    query: ArrayLike,
    key: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    rows: ArrayLike | None = None,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """Computes the attention weights of `dot_product_attention`, for all queries or a few.

    Masked pairs weigh exactly 0. A row sums to 1, to less with `sinks`, or to 0 if fully masked.
    It is differentiable plain `jnp`, in `R x S` memory, whatever `implementation` says.

    Args:
      query: `[..., T, N, Dk]`: all the queries, even with `rows`, as for `bias` and `mask`.
      key: `[..., S, K, Dk]`.
      bias: As in `dot_product_attention`.
      mask: As in `dot_product_attention`.
      rows: `[R]`: the query slots to compute, from 0 to `T - 1`. By default all. If they are
        traced, one that is out of range gives NaN.
      **keywords: Those of `dot_product_attention`. Any dropout is applied to the weights.

    Returns:
      `[..., N, R, S]`, in the query's dtype.
    """
    check_keywords("attention_weights", keywords, Keywords)
    return dense_weights(query, StoredKV(key, key), Options(bias, mask, **keywords), rows)


@compat.standard_settings()
def dense_weights(
    query: ArrayLike,
    stored: StoredKV,
    options: Options,
    rows: ArrayLike | None = None,
    einsum: Callable | None = None,
) -> jax.Array:
    """`attention_weights`, in which `einsum` may replace `jnp.einsum` for QK^T."""
    query, picked, outside = checks.floats("query", query), None, None
    if rows is not None and query.ndim >= 3:
        picked, outside = _checked_rows(rows, query.shape[-3])
        query = jnp.asarray(explicit.unshard_axis(query, -3))  # The rows may lie on any device.

    def run(_layout: object, query: jax.Array, stored: StoredKV, options: Options) -> jax.Array:
        return calls.check(query, stored, options).reference_weights(einsum).astype(query.dtype)

    options = dataclasses.replace(options, rows=picked)
    weights = explicit.run(run, "nt-", query, stored, options)
    return weights if outside is None else jnp.where(outside[:, None], jnp.nan, weights)


def _checked_rows(given: ArrayLike, queries: int) -> tuple[jax.Array, jax.Array | None]:
    """The rows, and if they are traced, which of them are out of range."""
    rows = checks.int32s("rows", given)
    if rows.ndim != 1:
        raise ValueError(f"rows must have shape [R], a list of query slots, got {rows.shape}")
    values = rows if (known := checks.concrete(rows)) is None else known
    message = lambda _, row: f"rows must be query slots, from 0 to {queries - 1}, got {row}"
    outside = faults.raise_or_flag((values < 0) | (values >= queries), message, values)
    return jnp.clip(rows, 0, queries - 1), jnp.asarray(outside) if known is None else None
