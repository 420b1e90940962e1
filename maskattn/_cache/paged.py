"""Paged KV: attention over a pool of pages that sequences share, and appending to it."""

import dataclasses
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn import masks
from maskattn._api import attention, dispatch
from maskattn._api.options import AttentionOutput, Implementation, Options, Stats, StoredKV
from maskattn._base import checks
from maskattn._base.arrays import Index, cdiv
from maskattn._cache import cache_checks, cache_masks, page_checks, page_owners, quantised, storage
from maskattn._cache.page_checks import RaggedStep, TokenSpan, shard_batch
from maskattn._problem.masks import Mask
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.scores import Scores
from maskattn._problem.sequences import CacheStep, SequenceInfo
from maskattn._sharding import explicit

_FAILED = -1  # The length of a sequence whose tokens could not be written.


class _PagedKeywords(TypedDict, total=False):
    """The keywords of `paged_attention`, for its overloads."""

    bias: ArrayLike | None
    mask: Mask | ArrayLike | None
    valid: ArrayLike | None
    query_starts: ArrayLike | None
    value_head_dim: int | None
    causal_step: bool
    scale: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    softcap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    score: Scores
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    implementation: Implementation


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_stats: Literal[False] = False,
    **keywords: Unpack[_PagedKeywords],
) -> jax.Array: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    return_stats: Literal[False] = False,
    **keywords: Unpack[_PagedKeywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    return_stats: Literal[True],
    **keywords: Unpack[_PagedKeywords],
) -> tuple[jax.Array, Stats]: ...
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    valid: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    value_head_dim: int | None = None,
    causal_step: bool = True,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score: Scores = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_stats: bool = False,
) -> AttentionOutput:
    """Computes attention for each sequence's last step over its pages.

    It has forward mode, but no gradient. A length or a table entry in use that is out of range
    raises `ValueError`, as do two live tokens of one sequence in one slot. If the value is traced,
    that sequence's results are NaN instead, and the others' are untouched.

    Args:
      query: `[..., T, N, Dk]`. If a sequence is shorter than `T`, its first rows give 0.
      key_pages: `[P, page_size, K, Dk]`, in the query's dtype, `float8_e4m3fn` or `int8`.
      value_pages: `[P, page_size, K, Dv]`, likewise. None for latent attention (MLA).
      page_table: `[..., pages]`: the page of each `page_size` tokens. Entries past a sequence's
        end, or wholly behind its window, may hold anything.
      lengths: `[...]`: the tokens of each sequence, those of `query` included.
      bias: Broadcasts to `[..., N, T, pages * page_size]`.
      mask: Key `j` is a sequence's token `j`, of `pages * page_size`. It is intersected with
        `masks.causal()` unless it contains that already, as `causal() | prefix(n)` does.
      valid: `[..., T]`: the step's real tokens, as given to `append_to_pages`. They are the
        sequence's last, wherever the padding lies, and other rows give 0. By default all are real.
      query_starts: `[B + 1]`, for a ragged step. `query` is then `[tokens, N, Dk]`, and sequence
        `b` has its rows from `query_starts[b]` to `query_starts[b + 1]`. Other rows give 0. To
        masks and bias, the batch is the `B` sequences, and the queries are all `tokens` rows.
      value_head_dim: With no `value_pages`, how many of the keys' first features are the values.
      causal_step: False adds no causal mask, so the queries need not be the last tokens.
      scale: As in `dot_product_attention`, as are `softcap`, `sinks`, `alibi_slopes` and `score`.
      local_window_size: How many tokens before itself a query sees.
      key_scale: Required for quantised pages: the scalar or `[K]` given to `append_to_pages`.
      value_scale: The same for the values.
      implementation: As in `dot_product_attention`. The kernels need a page size divisible by 16.
      return_residual: Also returns the log-sum-exp.
      return_stats: Also returns `Stats`.
    """
    options = Options(
        bias=bias,
        mask=cache_masks.step_mask(mask, causal_step),
        scale=scale,
        local_window_size=local_window_size,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        score=score,
        implementation=implementation,
        return_residual=return_residual,
        return_stats=return_stats,
    )
    query = page_checks.queries(query)
    k_pool, v_pool = page_checks.pools(key_pages, value_pages)
    ragged = page_checks.query_starts(query_starts, "query", query, valid)
    table, counts = page_checks.table_and_lengths(page_table, lengths, query, ragged, k_pool)
    scales = page_checks.scales(key_scale, value_scale, k_pool, v_pool)
    latent_size = page_checks.latent_size(value_head_dim, k_pool, v_pool)
    padding = cache_checks.padding(valid, query.shape[:-2])
    rows, page_size = query.shape[-3], k_pool.shape[1]
    added: Index = rows if ragged is None else ragged.counts
    if (real := None if padding.real is None else shard_batch(padding.real, query)) is not None:
        added = real.sum(-1, dtype=jnp.int32)
        options = cache_masks.restrict(options, masks.padding(query=real))

    live = TokenSpan(table, page_checks.first_live(mask, local_window_size, counts, added), counts)
    beyond, missing = page_checks.out_of_range(k_pool, live, "lengths")
    failed = page_owners.read_twice(page_size, live, beyond, missing)
    if causal_step and (real is not None or ragged is not None):
        source = "valid marks" if ragged is None else "query_starts gives"
        failed |= page_checks.too_short(counts, added, source)
    failed = page_checks.or_bad_arguments(failed, padding, k_pool, *scales)

    # Clipping keeps a failed sequence in bounds, so attention need not wait for `failed`.
    counts = jnp.clip(counts, 0, capacity := table.shape[-1] * page_size)
    end = rows if ragged is None else ragged.starts[1:]  # One past each sequence's last row.
    options = cache_masks.restrict(options, masks.lengths(key=counts))
    sequences = SequenceInfo(step=CacheStep(counts, counts, end), capacity=capacity)
    if real is not None and rows > 1:  # Padding has no slot, so rows do not map linearly to slots.
        step = CacheStep(counts, counts, None)
        sequences = SequenceInfo(real, None, step, capacity, slots_aligned=False)
    options = dataclasses.replace(options, query_offset=counts - end, sequences=sequences)
    pools = k_pool, k_pool if v_pool is None else v_pool
    stored = StoredKV(*pools, jnp.asarray(table), *scales, latent_size=latent_size)
    if ragged is not None:
        return _attend_ragged(query, stored, options, ragged, failed)
    return attention.attend(query, dataclasses.replace(stored, failed=failed), options)


def _attend_ragged(
    query: jax.Array, stored: StoredKV, options: Options, ragged: RaggedStep, failed: jax.Array
) -> AttentionOutput:
    """Cuts each sequence's rows into query tiles, attends, and gathers the rows back."""
    query = jnp.asarray(explicit.unshard_axis(query, 0))
    if ragged.is_empty:  # There are no tiles, so run one sequence that sees no keys.
        stored = dataclasses.replace(stored, page_table=jnp.zeros((1, 1), jnp.int32))
        kept = {x: getattr(options, x) for x in ("return_residual", "return_stats", "sinks")}
        no_keys = Options(mask=masks.lengths(key=0), implementation="reference", **kept)
        return jax.tree.map(lambda x: x[0], attention.attend(query[None], stored, no_keys))
    group = max(cdiv(query.shape[-2], np.shape(stored.key)[-2]), 1)
    is_invariant = dispatch.is_reproducible(options.implementation)
    tiles = QueryTiles.of(ragged.starts, ragged.tokens, group, is_batch_invariant=is_invariant)
    options = cache_masks.restrict(options, masks.lengths(query=ragged.starts[1:]))
    results = attention.attend(query[None], dataclasses.replace(stored, query_tiles=tiles), options)
    sequence, is_real = ragged.row_sequences()
    rows = tiles.rows(sequence, is_real)
    results = jax.tree.map(lambda x: storage.read(x.reshape(-1, *x.shape[2:]), rows), results)
    return cache_checks.nan_where_failed(results, ragged.failed | (is_real & failed[sequence]))


def append_to_pages(
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    *,
    valid: ArrayLike | None = None,
    query_starts: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
) -> tuple[jax.Array, Any, jax.Array]:
    """Writes a step's keys and values to each sequence's pages, after the tokens that it has.

    Donate the pools to `jit`. `ValueError` is raised if a step outruns its table, meets an entry
    that is out of range, sends two tokens to one slot, or has a non-finite real token for int8
    pages. If the value is traced, nothing is written for those sequences and their lengths become
    -1, which later steps keep and `paged_attention` answers with NaN.

    Args:
      key_pages: `[P, page_size, K, Dk]`.
      value_pages: `[P, page_size, K, Dv]`. For latent attention None, like `value` and the result.
      page_table: `[..., pages]`. The caller has given each sequence the pages that it needs.
      lengths: `[...]`: the tokens of each sequence before this step.
      key: `[..., T, K, Dk]`, in the pages' dtype, or in any for float8 or int8 pages.
      value: `[..., T, K, Dv]`.
      valid: `[..., T]`, True or 1 for real tokens. Only those are written, with no gaps. Pass it
        to `paged_attention` too, which needs it to align the step's queries with them.
      query_starts: As for `paged_attention`, with `key` and `value` as `[tokens, K, D]`.
      key_scale: Required for quantised pages: a scalar or `[K]` that the keys are divided by.
      value_scale: The same for the values.

    Returns:
      The key pages, the value pages and the lengths after the step.
    """
    k_pool, v_pool = page_checks.pools(key_pages, value_pages)
    scales = page_checks.scales(key_scale, value_scale, k_pool, v_pool)
    if (v_pool is None) != (value is None):
        raise ValueError(
            "value and value_pages must both be None, for latent attention, or neither, got None "
            f"only for {'value' if value is None else 'value_pages'}"
        )
    key = page_checks.new_tokens("key", key, k_pool)
    value = None if v_pool is None else page_checks.new_tokens("value", value, v_pool)
    shape = key.shape[:-2]
    if value is not None and value.shape[:-2] != shape:
        raise ValueError(f"key and value must have the same tokens, got {key.shape}, {value.shape}")
    ragged = page_checks.query_starts(query_starts, "key", key, valid)
    table, before = page_checks.table_and_lengths(page_table, lengths, key, ragged, k_pool)
    padding = cache_checks.padding(valid, shape)
    if ragged is None:
        real = shard_batch(jnp.ones(shape, bool) if padding.real is None else padding.real, key)
    added = real.sum(-1, dtype=jnp.int32) if ragged is None else ragged.counts
    after = jnp.where(before < 0, before, before + jnp.minimum(added, checks.INT32.max - before))

    new, rows = TokenSpan(table, before, after), shape[-1]
    _, missing = page_checks.out_of_range(k_pool, new, "lengths plus the step's tokens", rows)
    failed = page_owners.written_twice(k_pool, new, added, rows, ragged, missing.any(-1))
    failed = page_checks.or_bad_arguments(failed, padding, k_pool, *scales)
    if ragged is not None:
        failed |= ragged.failed
        if ragged.is_empty:
            return k_pool, v_pool, jnp.where(failed, _FAILED, after)
        sequence, real = ragged.row_sequences()
    for name, x, pool in ("key", key, k_pool), ("value", value, v_pool):
        if x is None or pool is None:
            continue
        if (bad := quantised.unstorable(name, x, pool.dtype, real)) is not None:
            failed |= bad.any(-1) if ragged is None else ragged.any(bad)

    # Addresses come from the new lengths, so that XLA need not copy the old, donated ones.
    after, page_size = jnp.where(failed, _FAILED, after), k_pool.shape[1]
    if ragged is None:
        token = (after - added)[..., None] + jnp.cumsum(real, -1, dtype=jnp.int32) - 1
        page = jnp.take_along_axis(table, jnp.maximum(token, 0) // page_size, -1, mode="clip")
    else:
        token = (after - ragged.starts[1:])[sequence] + jnp.arange(rows, dtype=jnp.int32)
        page = jnp.asarray(table).at[sequence, token // page_size].get(mode="clip")
    # A failed sequence's `token` is negative. Like padding, it goes out of bounds and is dropped.
    at = jnp.where(real & (token >= 0), page, len(k_pool)), token % page_size

    def write(pool: jax.Array, x: jax.Array, scale: jax.Array | None) -> jax.Array:
        x = quantised.quantise(x, scale, pool.dtype)
        return pool.at[at].set(x, mode="drop", out_sharding=explicit.out_sharding_like(pool))

    v_pool = jax.tree.map(lambda pool, x: write(pool, x, scales[1]), v_pool, value)
    return write(k_pool, key, scales[0]), v_pool, after
