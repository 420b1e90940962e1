"""`attention_weights`: the softmax's weights themselves, for all queries or a few."""

import dataclasses
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._api import attention
from maskattn._api import call as calls
from maskattn._api.options import Keywords, Options, StoredKV, check_keywords
from maskattn._backends import reference
from maskattn._base import checks, compat, faults
from maskattn._problem.masks import Mask
from maskattn._sharding import explicit
from maskattn._sharding.layout import Layout


def attention_weights(
    query: ArrayLike,
    key: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    rows: ArrayLike | None = None,
    **keywords: Unpack[Keywords],
) -> jax.Array:
    """The weights that `dot_product_attention` gives the values, in `R x S` memory.

    Hidden pairs weigh exactly 0. A row sums to 1, or to less with `sinks`, or to 0 if it is fully
    masked. It is plain `jnp` whatever `implementation` says, and is differentiable.

    Args:
      query: `[..., T, N, Dk]`: all the queries, which masks and bias address as in any call.
      key: `[..., S, K, Dk]`.
      bias: As in `dot_product_attention`, as is `mask`.
      rows: `[R]`: the slots of the queries that are wanted, from 0 to `T - 1`. They may be traced,
        and one that is out of range then gives NaN. By default all.
      **keywords: Any other of `dot_product_attention`. Any dropout is applied to the weights.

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
    einsum: reference.Einsum | None = None,
) -> jax.Array:
    """`einsum` stands in for `jnp.einsum` in QK^T."""
    query, picked, outside = checks.floats("query", query), None, None
    if rows is not None and query.ndim >= 3:
        picked, outside = _checked_rows(rows, query.shape[-3])
        query = jnp.asarray(explicit.unshard_axis(query, -3))  # The rows may lie on any device.

    def run(_: Layout | None, query: jax.Array, stored: StoredKV, options: Options) -> jax.Array:
        return calls.check(query, stored, options).reference_weights(einsum).astype(query.dtype)

    options = dataclasses.replace(options, rows=picked)
    weights = attention.on_mesh(run, "nt-", query, stored, options)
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
