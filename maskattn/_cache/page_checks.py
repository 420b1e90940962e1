"""Checks of a paged call: its arguments, and whether each sequence has its pages."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._api import call as _call
from maskattn._base import checks, faults
from maskattn._base.arrays import Index, Shape, cdiv
from maskattn._base.checks import AnyArray
from maskattn._base.records import maybe
from maskattn._cache import cache_checks, page_owners, quantised, storage
from maskattn._cache.ragged import Ragged
from maskattn._problem.mask_kinds import Window
from maskattn._problem.masks import Mask


def pools(key_pages: Any, value_pages: Any) -> tuple[jax.Array, jax.Array | None]:
    keys = checks.array("key_pages", key_pages)
    values = keys if value_pages is None else checks.array("value_pages", value_pages)
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:-1] or 0 in keys.shape + values.shape:
        raise ValueError(
            "key_pages and value_pages must be [pages, page_size, heads, head_size], not empty, "
            f"and differ only in head size, got {keys.shape} and {values.shape}"
        )
    slots = keys.shape[0] * keys.shape[1]
    cache_checks.fixed("key_pages' number of pages times their size", slots, checks.INT32.max)
    keys = _call.check_storage("key_pages", keys)
    return keys, None if value_pages is None else _call.check_storage("value_pages", values)


def latent_size(given: object, keys: jax.Array, values: jax.Array | None) -> int | None:
    size = maybe(lambda x: checks.static_int("value_head_dim", x, low=1), given)
    if values is not None:
        if size not in (None, values.shape[-1]):
            raise ValueError(
                f"value_head_dim is for latent attention, with value_pages=None, got {size} and "
                f"value_pages of shape {values.shape}"
            )
        return None
    if size is None or size > keys.shape[-1]:
        raise ValueError(
            "With value_pages=None the values are the first features of the keys, so "
            f"value_head_dim must be from 1 to {keys.shape[-1]}, got {size}"
        )
    return size


def addresses(
    page_table: Any, lengths: Any, batch: Shape, pool: jax.Array
) -> tuple[AnyArray, AnyArray]:
    table, counts = checks.integers("page_table", page_table), checks.int32s("lengths", lengths)
    if table.ndim != len(batch) + 1 or table.shape[:-1] != batch or table.shape[-1] == 0:
        raise ValueError(
            f"page_table must have the batch axes {batch} and then at least one entry, got shape "
            f"{table.shape}"
        )
    if counts.shape != batch:
        raise ValueError(f"lengths must have the batch's shape {batch}, got {counts.shape}")
    cache_checks.fixed("page_table's entries times the page size", table.shape[-1] * pool.shape[1])
    return checks.int32s("page_table", table), counts


def scales(
    key_scale: Any, value_scale: Any, keys: jax.Array, values: jax.Array | None
) -> tuple[jax.Array | None, jax.Array | None]:
    key_scale = quantised.checked_scale("key_scale", key_scale, keys.dtype, keys.shape[2])
    if values is not None:
        return key_scale, quantised.checked_scale(
            "value_scale", value_scale, values.dtype, keys.shape[2]
        )
    if value_scale is not None:
        raise ValueError("value_scale must be None with no value_pages: key_scale scales both")
    return key_scale, key_scale


def tokens(name: str, x: Any, may_be_int8: bool = False) -> jax.Array:
    x = checks.array(name, x)
    if x.ndim >= 3:
        cache_checks.fixed(f"The number of tokens in {name}", x.shape[-3])
    return _call.check_storage(name, x) if may_be_int8 else checks.floats(name, x)


def new_tokens(name: str, x: Any, pages: jax.Array) -> jax.Array:
    """A step's keys or values, which `pages` must be able to take."""
    x = tokens(name, x, may_be_int8=pages.dtype == _call.INT8)
    if x.ndim < 3 or x.shape[-2:] != pages.shape[2:]:
        heads, size = pages.shape[2:]
        raise ValueError(f"{name} must have shape [..., T, {heads}, {size}], got {x.shape}")
    # A step in one quantised dtype has scales of its own, so pages in the other cannot take it.
    if x.dtype != pages.dtype and (
        pages.dtype not in _call.QUANTISED or x.dtype in _call.QUANTISED
    ):
        raise TypeError(f"{name} must have the pages' dtype {pages.dtype}, got {x.dtype}; cast it")
    return x


def first_live(mask: object, local_window_size: Any, counts: AnyArray, added: Index) -> jax.Array:
    """`[...]`: each sequence's first token that is not behind the window or chunk of its step."""
    query = jnp.maximum(counts, added) - added  # The position of the step's first query.
    first = mask._first_key(query) if isinstance(mask, Mask) else jnp.zeros_like(query)
    if local_window_size is None:
        return first
    window = Window(_call.window_sizes(local_window_size)[0], None, "local_window_size")
    return jnp.maximum(first, window._first_key(query))


def unreadable(pool: jax.Array, table: AnyArray, start: jax.Array, stop: Any) -> jax.Array:
    """Which sequences lack a slot of its own for a token in `[start, stop)`. Raises if known."""
    found = _out_of_range(pool, table, start, stop, "lengths")
    return page_owners.read_twice(pool.shape[1], table, start, stop, *found)


def unwritable(
    pool: jax.Array,
    table: AnyArray,
    before: AnyArray,
    after: jax.Array,
    added: jax.Array,
    rows: int,
    step: Ragged | None,
) -> jax.Array:
    """The same for the tokens that each sequence has `added` in a step of so many `rows`."""
    _, missing = _out_of_range(pool, table, before, after, "lengths plus the step's tokens", rows)
    return page_owners.written_twice(pool, table, before, added, rows, step, missing.any(-1))


def _out_of_range(
    pool: jax.Array, table: AnyArray, start: Any, stop: Any, name: str, most: int | None = None
) -> tuple[jax.Array, jax.Array]:
    """Where `stop [...]` is beyond the table, and which entries lack a page for `[start, stop)`.

    Raises if either is known. With the `most` tokens that such a span can have, only the entries
    near it are read.
    """
    (count, page_size), width = pool.shape[:2], table.shape[-1]
    capacity = width * page_size
    beyond = jnp.asarray((stop < 0) | (stop > capacity))
    beyond = faults.raise_or_flag(
        beyond,
        lambda _, x: (
            f"{name} must be from 0 to {capacity}, which is {width} pages of {page_size}, got {x}"
        ),
        stop,
    )
    first = (jnp.clip(start, 0, capacity - 1) // page_size)[..., None]
    entry = storage.arange(width, table.ndim)
    # A span that is `beyond` the table counts as one whose pages are all out of range.
    end = jnp.where(beyond, width, jnp.where(start < stop, cdiv(stop, page_size), 0))
    pages = jnp.where(beyond, 0, jnp.uint32(count))
    if most is None:  # Or XLA works these out for each entry, in a launch of its own.
        end, pages, beyond = lax.optimization_barrier((end, pages, beyond))
    elif (near := max(cdiv(most - 1, page_size), 0) + 1) < width:
        entry = first + storage.arange(near, table.ndim)
        table = jnp.take_along_axis(table, entry, -1, mode="clip")
    used = (first <= entry) & (entry < end[..., None])
    wrong = used & (jnp.asarray(table).astype(jnp.uint32) >= pages[..., None])
    message = lambda at, entry, page: (
        f"page_table[{''.join(f'{n}, ' for n in at[:-1])}{entry}] is in use, so it must be a page "
        f"from 0 to {count - 1}, got {page}"
    )
    return beyond, faults.raise_or_flag(wrong, message, entry, table)


def too_short(counts: AnyArray, added: Index, says: str) -> jax.Array:
    """Which sequences have fewer tokens than their own step. Raises if that is known."""
    message = lambda index, count, added: (
        f"lengths must include the step's real tokens, but sequence {index} has length {count} "
        f"and {says} {added}. Pass the lengths that append_to_pages returned, or "
        "causal_step=False for other queries"
    )
    return faults.raise_or_flag(jnp.asarray(added > counts), message, counts, added)


def or_refused(
    failed: jax.Array,
    valid: cache_checks.Valid | None,
    pool: jax.Array,
    scales: tuple[jax.Array | None, jax.Array | None],
) -> jax.Array:
    """`failed`, and the sequences that a traced `valid` or scale fails."""
    if (unusable := quantised.unusable(pool, *scales)) is not None:
        failed |= unusable
    if valid is not None and valid.failed is not None:
        failed |= storage.shard_like(valid.failed, failed)
    return failed
