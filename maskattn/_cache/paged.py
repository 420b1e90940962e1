"""Attention over a pool of pages that sequences share, and writing to it."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn import _attention, _call, _checks, masks
from maskattn._cache import fp8, view
from maskattn._checks import AnyArray
from maskattn._dispatch import Implementation
from maskattn._masks import Mask, as_mask
from maskattn._sharding import explicit

_FAILED = -1  # The length of a sequence whose tokens could not be written.


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    mask: Mask | ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
) -> Any:
    """Causal attention of each sequence's last `T` tokens over its pages. It has no gradient.

    A length, or a table entry in use, that is out of range raises `ValueError` where it is known.
    Where it is traced, that sequence's results are NaN, and the others' are untouched.

    Args:
      query: `[..., T, N, Dk]`. If a sequence is shorter than `T`, its first rows give 0.
      key_pages: `[P, page_size, K, Dk]`, in the query's dtype or `float8_e4m3fn`.
      value_pages: `[P, page_size, K, Dv]`, likewise.
      page_table: `[..., pages]`: the page of each `page_size` tokens. Entries past a sequence's
        end, or wholly before `local_window_size`, may hold anything.
      lengths: `[...]`: the tokens of each sequence, those of `query` included.
      mask: Hides more. Key `j` is a sequence's token `j`, of `pages * page_size`.
      scale: As in `dot_product_attention`, like all that follow but the two scales of the pages.
      local_window_size: How many tokens before itself a query sees.
      softcap: Caps the scaled scores.
      sinks: `[N]`.
      alibi_slopes: `[N]`.
      key_scale: For float8 pages, a scalar or `[K]` that the keys are multiplied by; 1 by default.
      value_scale: The same for the values.
      implementation: The kernels need a page size that is a multiple of 16.
      return_residual: Also returns the log-sum-exp.
    """
    query = _checks.floats("query", query)
    if query.ndim < 3:
        raise ValueError(f"query must have shape [..., T, heads, head_size], got {query.shape}")
    keys, values = _pools(key_pages, value_pages)
    table, counts = _addresses(page_table, lengths, query.shape[:-3])
    steps = query.shape[-3]
    first: Any = np.int32(0)
    if local_window_size is not None:
        left = _call.window_sizes(local_window_size)[0]
        first = jnp.maximum(jnp.maximum(counts - steps, 0) - left, 0)
    failed = _out_of_range(keys, table, first, counts, "lengths")
    counts = jnp.where(failed, 0, counts)
    visible = masks.causal() if mask is None else masks.causal() & as_mask("mask", mask)
    results = _attention.attend(
        query,
        keys,
        values,
        mask=visible,
        page_table=jnp.clip(table, 0, len(keys) - 1),
        query_offset=counts - steps,
        scale=scale,
        local_window_size=local_window_size,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        key_scale=_scale("key_scale", key_scale, keys),
        value_scale=_scale("value_scale", value_scale, values),
        implementation=implementation,
        return_residual=return_residual,
    )
    return jax.tree.map(lambda x: view.mark_overflow(x, failed), results)


def append_to_pages(
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    valid: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Writes a step's tokens after those that each sequence has. Donate the pools to `jit`.

    A step that outruns its table, or meets an entry that is out of range, raises `ValueError` where
    that is known. Where it is traced, nothing is written for that sequence and its length becomes
    -1, which later steps keep and `paged_attention` answers with NaN.

    Args:
      key_pages: `[P, page_size, K, Dk]`.
      value_pages: `[P, page_size, K, Dv]`.
      page_table: `[..., pages]`. The caller has given each sequence the pages that it needs.
      lengths: `[...]`: the tokens of each sequence before this step.
      key: `[..., T, K, Dk]`, in the pages' dtype, or in any for float8 pages.
      value: `[..., T, K, Dv]`.
      valid: `[..., T]`, True for real tokens. Only those are written, with no gaps. Pad on the
        left, so that the step's queries line up for `paged_attention`.
      key_scale: For float8 pages, a scalar or `[K]` that the keys are divided by; 1 by default.
      value_scale: The same for the values.

    Returns:
      The key pages, the value pages and the lengths after the step.
    """
    keys, values = _pools(key_pages, value_pages)
    key, value = _step("key", key, keys, key_scale), _step("value", value, values, value_scale)
    shape = key.shape[:-2]
    if value.shape[:-2] != shape:
        raise ValueError(f"key and value must have the same tokens, got {key.shape}, {value.shape}")
    table, before = _addresses(page_table, lengths, shape[:-1])
    real = np.ones(shape, bool) if valid is None else _checks.flags("valid", valid)
    if real.shape != shape:
        raise ValueError(f"valid must have shape {shape}, got {real.shape}")
    added = real.sum(-1, dtype=np.int32)
    after = jnp.where(before < 0, before, before + jnp.minimum(added, _checks.INT32.max - before))
    failed = _out_of_range(keys, table, before, after, "lengths plus the step's tokens")

    page_size = keys.shape[1]
    token = jnp.maximum(before[..., None] + jnp.cumsum(real, -1, dtype=jnp.int32) - 1, 0)
    page = jnp.take_along_axis(table, token // page_size, axis=-1, mode="clip")
    at = jnp.where(real & ~failed[..., None], page, len(keys)), token % page_size
    return (
        keys.at[at].set(key, mode="drop", out_sharding=explicit.same_sharding(keys)),
        values.at[at].set(value, mode="drop", out_sharding=explicit.same_sharding(values)),
        jnp.where(failed, _FAILED, after),
    )


def _pools(key_pages: Any, value_pages: Any) -> tuple[jax.Array, jax.Array]:
    keys = _checks.floats("key_pages", key_pages)
    values = _checks.floats("value_pages", value_pages)
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:-1] or 0 in keys.shape + values.shape:
        raise ValueError(
            "key_pages and value_pages must be [pages, page_size, heads, head_size], not empty, "
            f"and differ only in head size, got {keys.shape} and {values.shape}"
        )
    return keys, values


def _addresses(page_table: Any, lengths: Any, batch: tuple[int, ...]) -> tuple[AnyArray, AnyArray]:
    table, counts = _checks.int32s("page_table", page_table), _checks.int32s("lengths", lengths)
    if table.ndim != len(batch) + 1 or table.shape[:-1] != batch or table.shape[-1] == 0:
        raise ValueError(
            f"page_table must have the batch axes {batch} and then at least one entry, got shape "
            f"{table.shape}"
        )
    if counts.shape != batch:
        raise ValueError(f"lengths must have the batch's shape {batch}, got {counts.shape}")
    return table, counts


def _scale(name: str, scale: Any, pages: jax.Array) -> jax.Array | None:
    return fp8.checked_scale(name, scale, pages.dtype, pages.shape[2])


def _step(name: str, x: Any, pages: jax.Array, scale: Any) -> jax.Array:
    """A step's keys or values, as they are stored."""
    x = _checks.floats(name, x)
    if x.ndim < 3 or x.shape[-2:] != pages.shape[2:]:
        heads, size = pages.shape[2:]
        raise ValueError(f"{name} must have shape [..., T, {heads}, {size}], got {x.shape}")
    stored = fp8.quantise(x, _scale(f"{name}_scale", scale, pages))
    if stored.dtype != pages.dtype:
        raise TypeError(f"{name} must have the pages' dtype {pages.dtype}, got {x.dtype}; cast it")
    return stored


def _out_of_range(pool: jax.Array, table: AnyArray, start: Any, stop: Any, name: str) -> jax.Array:
    """Which sequences lack a page for a token in `[start, stop)`. Raises if that is known."""
    count, page_size = pool.shape[:2]
    capacity = table.shape[-1] * page_size
    edges = jnp.arange(table.shape[-1], dtype=jnp.int32) * page_size
    used = jnp.maximum(edges, start[..., None]) < jnp.minimum(edges + page_size, stop[..., None])
    wrong = used & ((table < 0) | (table >= count))
    beyond = jnp.asarray((stop < 0) | (stop > capacity))
    if (flags := _checks.known(beyond)) is not None and flags.any():
        raise ValueError(
            f"{name} must be from 0 to {capacity}, which is {table.shape[-1]} pages of "
            f"{page_size}, got {np.asarray(stop)[flags][0]}"
        )
    if (flags := _checks.known(wrong)) is not None and flags.any():
        at = np.argwhere(flags)[0]
        raise ValueError(
            f"page_table{at.tolist()} is in use, so it must be a page from 0 to {count - 1}, got "
            f"{np.asarray(table)[tuple(at)]}"
        )
    return beyond | wrong.any(-1)
