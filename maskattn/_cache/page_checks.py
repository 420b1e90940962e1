"""Checks a paged call's arguments, and that the page table has a page for every token in use."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._api import call
from maskattn._base import checks, faults
from maskattn._base.arrays import Index, cdiv
from maskattn._base.checks import AnyArray
from maskattn._cache import cache_checks, quantised, storage
from maskattn._problem.mask_kinds import Window
from maskattn._problem.masks import Mask
from maskattn._sharding import explicit


class TokenSpan(NamedTuple):
    """The tokens `[start, stop)` of each sequence, and the page table that locates them."""

    table: Any
    start: Any
    stop: Any


class RaggedStep(NamedTuple):
    """A checked `query_starts`. If it is traced and invalid, `failed` is set and `starts` is 0."""

    starts: jax.Array
    failed: jax.Array
    tokens: int

    @property
    def is_empty(self) -> bool:
        return len(self.starts) == 1 or self.tokens == 0

    @property
    def counts(self) -> jax.Array:
        return jnp.diff(self.starts)

    def row_sequences(self) -> tuple[jax.Array, jax.Array]:
        """`[tokens]`: each row's sequence (the nearest, for padding), and whether it is real."""
        row = jnp.arange(self.tokens, dtype=jnp.int32)
        sequence = (self.starts[1:-1] <= row[:, None]).sum(-1, dtype=jnp.int32)
        return sequence, (self.starts[0] <= row) & (row < self.starts[-1])

    def any(self, flags: jax.Array) -> jax.Array:
        """`[sequences]`: whether `flags [tokens]` marks one of a sequence's rows."""
        flags, row = jnp.asarray(explicit.unshard_axis(flags, 0)), jnp.arange(self.tokens)[None]
        owned = (self.starts[:-1, None] <= row) & (row < self.starts[1:, None])
        return (owned & flags[None]).any(-1)


def query_starts(given: object, name: str, step: jax.Array, valid: object) -> RaggedStep | None:
    """Checks `query_starts` against `step`, the queries or keys, which errors call `name`."""
    if given is None:
        return None
    if valid is not None:
        raise ValueError(
            "valid and query_starts both say which tokens are real, so pass only one. In a ragged "
            "step, the spare rows are those after query_starts[-1]."
        )
    if len(shape := step.shape) != 3:
        raise ValueError(
            f"With query_starts, {name} must have shape [tokens, heads, head_size], got {shape}"
        )
    starts, tokens = checks.int32s("query_starts", given), len(step)
    if starts.ndim != 1 or not cache_checks.fixed_size("The size of query_starts", starts.shape[0]):
        raise ValueError(f"query_starts must have shape [sequences + 1], got {starts.shape}")
    message = lambda _, x, before: (
        f"query_starts must lie from 0 to {name}'s {tokens} tokens and never go down, got {x} "
        f"after {before}"
    )

    def check_order(starts: Any, xp: Any) -> Any:
        before = xp.pad(starts, (1, 0))[:-1]
        return faults.raise_or_flag((starts < before) | (starts > tokens), message, starts, before)

    if (known := checks.concrete(starts)) is not None:
        check_order(known, np)  # NumPy raises even inside `jit`.
    starts = jnp.asarray(explicit.unshard_axis(starts, 0))
    failed = check_order(starts, jnp).any()
    return RaggedStep(jnp.where(failed, 0, starts), failed, tokens)


def pools(key_pages: Any, value_pages: Any) -> tuple[jax.Array, jax.Array | None]:
    k_pool = checks.array("key_pages", key_pages)
    v_pool = k_pool if value_pages is None else checks.array("value_pages", value_pages)
    is_empty = 0 in k_pool.shape + v_pool.shape
    if k_pool.ndim != 4 or k_pool.shape[:3] != v_pool.shape[:-1] or is_empty:
        raise ValueError(
            "key_pages and value_pages must be [pages, page_size, heads, head_size], not empty, "
            f"and differ only in head size, got {k_pool.shape} and {v_pool.shape}"
        )
    slots = k_pool.shape[0] * k_pool.shape[1]
    cache_checks.fixed_size("key_pages' number of pages times their size", slots, checks.INT32.max)
    k_pool = call.check_storage("key_pages", k_pool)
    return k_pool, None if value_pages is None else call.check_storage("value_pages", v_pool)


def latent_size(given: object, k_pool: jax.Array, v_pool: jax.Array | None) -> int | None:
    size = None if given is None else checks.static_int("value_head_dim", given, low=1)
    if v_pool is not None:
        if size not in (None, v_pool.shape[-1]):
            raise ValueError(
                f"value_head_dim is for latent attention, with value_pages=None, got {size} and "
                f"value_pages of shape {v_pool.shape}"
            )
        return None
    if size is None or size > k_pool.shape[-1]:
        raise ValueError(
            "With value_pages=None the values are the first features of the keys, so "
            f"value_head_dim must be from 1 to {k_pool.shape[-1]}, got {size}"
        )
    return size


def table_and_lengths(
    page_table: Any, lengths: Any, step: jax.Array, ragged: RaggedStep | None, pool: jax.Array
) -> tuple[AnyArray, AnyArray]:
    """Both as int32, for the sequences of `step`, which is the queries or the new keys."""
    batch = step.shape[:-3] if ragged is None else (len(ragged.starts) - 1,)
    table, counts = checks.integers("page_table", page_table), checks.int32s("lengths", lengths)
    if table.ndim != len(batch) + 1 or table.shape[:-1] != batch or table.shape[-1] == 0:
        raise ValueError(
            f"page_table must have the batch axes {batch} and then at least one entry, got shape "
            f"{table.shape}"
        )
    if counts.shape != batch:
        raise ValueError(f"lengths must have the batch's shape {batch}, got {counts.shape}")
    cache_checks.fixed_size(
        "page_table's entries times the page size", table.shape[-1] * pool.shape[1]
    )
    table = checks.int32s("page_table", table)
    if ragged is None:
        return shard_batch(table, step), shard_batch(counts, step)
    return table, counts


def shard_batch(x: Any, step: jax.Array) -> jax.Array:
    """`x`, sharded as the batch of `step [..., T, heads, D]` is."""
    if jax.sharding.get_abstract_mesh().empty and not isinstance(step, jax.core.Tracer):
        return x  # Outside `jit`, host data can be sharded only if a mesh is set.
    return storage.shard_like(x, step, step.ndim - 3)


def scales(
    key_scale: Any, value_scale: Any, k_pool: jax.Array, v_pool: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    heads = k_pool.shape[2]
    key_scale = quantised.check_scale("key_scale", key_scale, k_pool.dtype, heads)
    if v_pool is not None:
        return key_scale, quantised.check_scale("value_scale", value_scale, v_pool.dtype, heads)
    if value_scale is not None:
        raise ValueError("value_scale must be None with no value_pages: key_scale scales both")
    return key_scale, key_scale


def queries(x: Any) -> jax.Array:
    if (x := checks.array("query", x)).ndim < 3:
        raise ValueError(f"query must have shape [..., T, heads, head_size], got {x.shape}")
    cache_checks.fixed_size("The number of tokens in query", x.shape[-3])
    return checks.floats("query", x)


def new_tokens(name: str, x: Any, pages: jax.Array) -> jax.Array:
    """A step's keys or values, whose shape and dtype must suit `pages`."""
    x, (heads, size) = checks.array(name, x), pages.shape[2:]
    if x.ndim < 3 or x.shape[-2:] != (heads, size):
        raise ValueError(f"{name} must have shape [..., T, {heads}, {size}], got {x.shape}")
    cache_checks.fixed_size(f"The number of tokens in {name}", x.shape[-3])
    x = call.check_storage(name, x) if pages.dtype == call.INT8 else checks.floats(name, x)
    # FP8 tokens are already scaled, so they cannot be quantised again for int8 pages.
    if x.dtype != pages.dtype and (pages.dtype not in call.QUANTISED or x.dtype in call.QUANTISED):
        raise TypeError(f"{name} must have the pages' dtype {pages.dtype}, got {x.dtype}; cast it")
    return x


def first_live(mask: object, local_window_size: Any, counts: AnyArray, added: Index) -> jax.Array:
    """`[...]`: each sequence's oldest token that the step's window or chunk still includes."""
    query = jnp.maximum(counts, added) - added  # The position of the step's first query.
    first = mask._first_key(query) if isinstance(mask, Mask) else jnp.zeros_like(query)
    if local_window_size is None:
        return first
    window = Window(call.window_sizes(local_window_size)[0], None, "local_window_size")
    return jnp.maximum(first, window._first_key(query))


def out_of_range(
    pool: jax.Array, span: TokenSpan, name: str, max_tokens: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """The spans `[...]` that end beyond the table, and the entries in use that name no page.

    If a span has at most `max_tokens`, only the entries that it can reach are read and returned.
    """
    table, start, stop = span
    (num_pages, page_size), width = pool.shape[:2], table.shape[-1]
    capacity = width * page_size
    too_long = lambda _, x: (
        f"{name} must be from 0 to {capacity}, which is {width} pages of {page_size}, got {x}"
    )
    beyond = faults.raise_or_flag(jnp.asarray((stop < 0) | (stop > capacity)), too_long, stop)
    first = (jnp.clip(start, 0, capacity - 1) // page_size)[..., None]
    entry = storage.arange(width, table.ndim)
    # A span that is `beyond` the table counts as one whose pages are all out of range.
    end = jnp.where(beyond, width, jnp.where(start < stop, cdiv(stop, page_size), 0))
    limit = jnp.where(beyond, 0, jnp.uint32(num_pages))
    if max_tokens is None:  # Without the barrier, XLA recomputes these per entry in another kernel.
        end, limit, beyond = lax.optimization_barrier((end, limit, beyond))
    elif (reach := max(cdiv(max_tokens - 1, page_size), 0) + 1) < width:
        entry = first + storage.arange(reach, table.ndim)
        table = jnp.take_along_axis(table, entry, -1, mode="clip")
    used = (first <= entry) & (entry < end[..., None])
    wrong = used & (jnp.asarray(table).astype(jnp.uint32) >= limit[..., None])
    message = lambda at, entry, page: (
        f"page_table[{''.join(f'{n}, ' for n in at[:-1])}{entry}] is in use, so it must be a page "
        f"from 0 to {num_pages - 1}, got {page}"
    )
    return beyond, faults.raise_or_flag(wrong, message, entry, table)


def too_short(counts: AnyArray, added: Index, source: str) -> jax.Array:
    """The sequences shorter than their step's `added` tokens. `source` words the error."""
    message = lambda index, count, added: (
        f"lengths must include the step's real tokens, but sequence {index} has length {count} "
        f"and {source} {added}. Pass the lengths that append_to_pages returned, or "
        "causal_step=False for other queries"
    )
    return faults.raise_or_flag(jnp.asarray(added > counts), message, counts, added)


def or_bad_arguments(
    failed: jax.Array, padding: cache_checks.Padding, pool: jax.Array, *scales: jax.Array | None
) -> jax.Array:
    """`failed`, and the sequences whose traced `valid` or scale is invalid."""
    if (bad_scales := quantised.bad_scales(pool, *scales)) is not None:
        failed |= bad_scales
    return failed if padding.failed is None else failed | storage.shard_like(padding.failed, failed)
