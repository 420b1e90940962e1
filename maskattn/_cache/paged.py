"""Attention over a pool of pages that sequences share, and writing to it."""

import dataclasses
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn import masks
from maskattn._api import attention
from maskattn._api import call as _call
from maskattn._api.options import Attended, Implementation, Options, Stored
from maskattn._base import checks as _checks
from maskattn._base.arrays import Index
from maskattn._base.checks import AnyArray
from maskattn._cache import addressing, checks, fp8, storage
from maskattn._problem import masks as _masks
from maskattn._problem.frame import Frame
from maskattn._problem.masks import Mask
from maskattn._sharding import explicit

_FAILED = -1  # The length of a sequence whose tokens could not be written.


class _PagedKeywords(TypedDict, total=False):
    """Those of `paged_attention`, for its overloads."""

    mask: Mask | ArrayLike | None
    valid: ArrayLike | None
    causal_step: bool
    scale: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    softcap: float | None
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    implementation: Implementation


@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[False] = False,
    **keywords: Unpack[_PagedKeywords],
) -> jax.Array: ...
@overload
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    return_residual: Literal[True],
    **keywords: Unpack[_PagedKeywords],
) -> tuple[jax.Array, jax.Array]: ...
def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    mask: Mask | ArrayLike | None = None,
    valid: ArrayLike | None = None,
    causal_step: bool = True,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
) -> Attended:
    """Attention of each sequence's last step over its pages. It has no gradient.

    A length, or a table entry in use, that is out of range raises `ValueError` where it is known.
    Where it is traced, that sequence's results are NaN, and the others' are untouched.

    Args:
      query: `[..., T, N, Dk]`. If a sequence is shorter than `T`, its first rows give 0.
      key_pages: `[P, page_size, K, Dk]`, in the query's dtype or `float8_e4m3fn`.
      value_pages: `[P, page_size, K, Dv]`, likewise.
      page_table: `[..., pages]`: the page of each `page_size` tokens. Entries past a sequence's
        end, or wholly before `local_window_size`, may hold anything.
      lengths: `[...]`: the tokens of each sequence, those of `query` included.
      mask: Key `j` is a sequence's token `j`, of `pages * page_size`. `masks.causal()` is added to
        it unless it names that itself, as `causal() | prefix(n)` does.
      valid: `[..., T]`: the step's real tokens, as given to `append_to_pages`. They are the
        sequence's last, wherever the padding lies, and other rows give 0. By default all are real.
      causal_step: False leaves the order to `mask`, so the queries need not be the last tokens.
      scale: As in `dot_product_attention`, as are `softcap`, `sinks` and `alibi_slopes`.
      local_window_size: How many tokens before itself a query sees.
      key_scale: For float8 pages, a scalar or `[K]` that the keys are multiplied by; 1 by default.
      value_scale: The same for the values.
      implementation: The kernels need a page size that is a multiple of 16.
      return_residual: Also returns the log-sum-exp.
    """
    options = Options.among(locals())
    query = _tokens("query", query)
    if query.ndim < 3:
        raise ValueError(f"query must have shape [..., T, heads, head_size], got {query.shape}")
    keys, values = _pools(key_pages, value_pages)
    batch, steps = query.shape[:-3], query.shape[-3]
    table, counts = _addresses(page_table, lengths, query, keys)
    scales = _scale("key_scale", key_scale, keys), _scale("value_scale", value_scale, values)
    flags = checks.valid(valid, query.shape[:-2])
    visible = addressing.step_mask(mask, causal_step)
    added: Index = steps
    if flags is not None:
        real = _by_sequence(flags.real, query)
        added = real.sum(-1, dtype=jnp.int32)
        rows = _real_rows_last(real)
        if steps > 1:
            frame = Frame(batch, query.shape[-2], steps, table.shape[-1] * keys.shape[1])
            query = _move_rows(query, rows)
            visible = addressing.map_parts(lambda x: _move_mask_rows(x, rows, frame), visible)
        is_real = storage.arange(steps, real.ndim) >= (steps - added)[..., None]
        visible = addressing.both(masks.padding(query=is_real), visible)

    first = jnp.zeros_like(counts)
    if local_window_size is not None:
        left = jnp.maximum(_call.window_sizes(local_window_size)[0], 0)
        first = jnp.maximum(jnp.maximum(counts, added) - added - left, 0)
    failed = _out_of_range(keys, table, first, counts, "lengths")
    if flags is not None and causal_step:
        failed |= _too_short(counts, added)
    counts = jnp.where(failed, 0, counts)
    visible = addressing.both(masks.lengths(key=counts), visible)
    options = dataclasses.replace(options, mask=visible, query_offset=counts - steps)
    stored = Stored(keys, values, jnp.clip(table, 0, len(keys) - 1), *scales)
    results = attention.attend(query, stored, options)
    if flags is not None and steps > 1:
        results = jax.tree.map(lambda x: storage.read(x, rows), results)
    return checks.nan_where_failed(results, _or_refused(failed, flags, scales))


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
      valid: `[..., T]`, True or 1 for real tokens. Only those are written, with no gaps. Pass it
        to `paged_attention` too, which needs it to line the step's queries up with them.
      key_scale: For float8 pages, a scalar or `[K]` that the keys are divided by; 1 by default.
      value_scale: The same for the values.

    Returns:
      The key pages, the value pages and the lengths after the step.
    """
    keys, values = _pools(key_pages, value_pages)
    scales = _scale("key_scale", key_scale, keys), _scale("value_scale", value_scale, values)
    key, value = _step("key", key, keys, scales[0]), _step("value", value, values, scales[1])
    shape = key.shape[:-2]
    if value.shape[:-2] != shape:
        raise ValueError(f"key and value must have the same tokens, got {key.shape}, {value.shape}")
    table, before = _addresses(page_table, lengths, key, keys)
    flags = checks.valid(valid, shape)
    real = _by_sequence(jnp.ones(shape, jnp.bool_) if flags is None else flags.real, key)
    added = real.sum(-1, dtype=jnp.int32)
    after = jnp.where(before < 0, before, before + jnp.minimum(added, _checks.INT32.max - before))
    failed = _out_of_range(keys, table, before, after, "lengths plus the step's tokens")
    failed = _or_refused(failed, flags, scales)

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
    keys, values = _checks.array("key_pages", key_pages), _checks.array("value_pages", value_pages)
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:-1] or 0 in keys.shape + values.shape:
        raise ValueError(
            "key_pages and value_pages must be [pages, page_size, heads, head_size], not empty, "
            f"and differ only in head size, got {keys.shape} and {values.shape}"
        )
    slots = keys.shape[0] * keys.shape[1]
    checks.fixed("key_pages' number of pages times their size", slots, _checks.INT32.max)
    return _checks.floats("key_pages", keys), _checks.floats("value_pages", values)


def _addresses(
    page_table: Any, lengths: Any, step: jax.Array, pool: jax.Array
) -> tuple[AnyArray, AnyArray]:
    """The table and the lengths, split over a mesh as the batch of `step [..., T, heads, D]` is."""
    batch = step.shape[:-3]
    table, counts = _checks.integers("page_table", page_table), _checks.int32s("lengths", lengths)
    if table.ndim != len(batch) + 1 or table.shape[:-1] != batch or table.shape[-1] == 0:
        raise ValueError(
            f"page_table must have the batch axes {batch} and then at least one entry, got shape "
            f"{table.shape}"
        )
    if counts.shape != batch:
        raise ValueError(f"lengths must have the batch's shape {batch}, got {counts.shape}")
    checks.fixed("page_table's entries times the page size", table.shape[-1] * pool.shape[1])
    table = _checks.int32s("page_table", table)
    return _by_sequence(table, step), _by_sequence(counts, step)


def _by_sequence(x: Any, step: jax.Array) -> jax.Array:
    if jax.sharding.get_abstract_mesh().empty and not isinstance(step, jax.core.Tracer):
        return x  # Outside `jit`, only a mesh that is set can split host data.
    return storage.shard_like(x, step, step.ndim - 3)


def _tokens(name: str, x: Any) -> jax.Array:
    x = _checks.array(name, x)
    if x.ndim >= 3:
        checks.fixed(f"The number of tokens in {name}", x.shape[-3])
    return _checks.floats(name, x)


def _scale(name: str, scale: Any, pages: jax.Array) -> jax.Array | None:
    return fp8.checked_scale(name, scale, pages.dtype, pages.shape[2])


def _step(name: str, x: Any, pages: jax.Array, scale: jax.Array | None) -> jax.Array:
    """A step's keys or values, as they are stored."""
    x = _tokens(name, x)
    if x.ndim < 3 or x.shape[-2:] != pages.shape[2:]:
        heads, size = pages.shape[2:]
        raise ValueError(f"{name} must have shape [..., T, {heads}, {size}], got {x.shape}")
    stored = fp8.quantise(x, scale)
    if stored.dtype != pages.dtype:
        raise TypeError(f"{name} must have the pages' dtype {pages.dtype}, got {x.dtype}; cast it")
    return stored


def _out_of_range(pool: jax.Array, table: AnyArray, start: Any, stop: Any, name: str) -> jax.Array:
    """Which sequences lack a page for a token in `[start, stop)`. Raises if that is known."""
    count, page_size = pool.shape[:2]
    capacity = table.shape[-1] * page_size
    edges = storage.arange(table.shape[-1], table.ndim) * page_size
    used = jnp.maximum(edges, start[..., None]) < jnp.minimum(edges + page_size, stop[..., None])
    wrong = used & ((table < 0) | (table >= count))
    beyond = jnp.asarray((stop < 0) | (stop > capacity))
    if (at := checks.first_known(beyond)) is not None:
        raise ValueError(
            f"{name} must be from 0 to {capacity}, which is {table.shape[-1]} pages of "
            f"{page_size}, got {np.asarray(stop)[at]}"
        )
    if (at := checks.first_known(wrong)) is not None:
        raise ValueError(
            f"page_table{list(at)} is in use, so it must be a page from 0 to {count - 1}, got "
            f"{np.asarray(table)[at]}"
        )
    return beyond | wrong.any(-1)


def _too_short(counts: AnyArray, added: Index) -> jax.Array:
    """Which sequences have fewer tokens than their own step. Raises if that is known."""
    short = jnp.asarray(added > counts)
    if (index := checks.first_known(short)) is not None:
        raise ValueError(
            f"lengths must include the step's real tokens, but sequence {list(index)} has length "
            f"{np.asarray(counts)[index]} and valid marks {np.asarray(added)[index]}. Pass the "
            "lengths that append_to_pages returned, or causal_step=False for other queries"
        )
    return short


def _or_refused(
    failed: jax.Array, valid: checks.Valid | None, scales: tuple[jax.Array | None, jax.Array | None]
) -> jax.Array:
    """`failed`, and the sequences that a traced `valid` or scale fails."""
    if (unusable := fp8.unusable(*scales)) is not None:
        failed |= unusable
    if valid is not None and valid.failed is not None:
        failed |= storage.shard_like(valid.failed, failed)
    return failed


def _real_rows_last(real: jax.Array) -> jax.Array:
    """`[..., T]`: where each row goes so that the real ones come last, in their order."""
    padding = jnp.cumsum(~real, -1, dtype=jnp.int32)
    later = padding[..., -1:] - padding
    return jnp.where(real, storage.arange(real.shape[-1], real.ndim) + later, padding - 1)


def _move_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Moves row `t` of `[..., T, *rest]` to `rows[..., t]`."""
    return storage.write(x, rows, x, jnp.ones_like(rows, jnp.bool_))


def _move_mask_rows(part: Mask, rows: jax.Array, frame: Frame) -> Mask:
    """`_move_rows` for what a mask holds for each query. Other masks go by its position."""

    def per_query(name: str, x: AnyArray) -> jax.Array:
        x = jnp.broadcast_to(checks.per_token(name, x, rows.shape), rows.shape)
        return _move_rows(storage.shard_like(x, rows), rows)

    addressing.refuse_positions(part)
    match part:
        case _masks.Padding() if part.query is not None:
            return dataclasses.replace(part, query=per_query("masks.padding's query", part.query))
        case _masks.Segments():
            digits = tuple(per_query("masks.segments' query_ids", x) for x in part.query_digits)
            return dataclasses.replace(part, query_digits=digits)
        case _masks.FirstQueries():
            shown = part.to_array(frame.queries, 1, batch_shape=frame.batch_shape)[..., 0, :, 0]
            return masks.padding(query=per_query(part.name, shown))
        case _masks.Dense() if (x := frame.per_pair("mask", part.array)).shape[-2] > 1:
            x = jnp.broadcast_to(x, frame.batch_shape + x.shape[-3:]).swapaxes(-3, -2)
            x = _move_rows(storage.shard_like(x, rows, rows.ndim - 1), rows)
            return masks.dense(x.swapaxes(-3, -2))
    return part
