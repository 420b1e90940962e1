"""Attention over a dense or rolling cache, for `KVCache.attend` and the layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._api import attention
from maskattn._api.options import AttentionOutput, Options, StoredKV
from maskattn._base import faults
from maskattn._cache import cache_checks, cache_masks, quantised, storage
from maskattn._cache.last_step import LastStep
from maskattn._problem.sequences import CacheStep, SequenceInfo

if TYPE_CHECKING:
    from maskattn._cache.kv_cache import KVCache

type _Run = Callable[[jax.Array, StoredKV, Options], AttentionOutput]


def attend_to_cache(
    cache: KVCache,
    query: jax.Array,
    options: Options,
    valid: cache_checks.Valid | None,
    causal_step: bool,
    *,
    run: _Run = attention.attend,
    in_order: bool = False,
    just_appended: bool = False,
) -> AttentionOutput:
    """`KVCache.attend`, whose arguments these are, once `query` and `valid` are checked.

    `run` stands in for `attention.attend`, and `in_order` gives it the keys oldest first.
    `just_appended` says that the caller has appended the step itself, with this `valid`.
    """
    length, last = query.shape[-3], LastStep.decode(cache.trailing_padding)
    real = None if valid is None else storage.shard_like(valid.real, cache.valid)
    end = length - last.trailing  # One past the last real query.
    failures = [None if valid is None else valid.failed]
    if not just_appended and (causal_step or real is None):
        failures.append(_differs_from_appended(cache, last, real, length))
    step = CacheStep(cache.num_tokens, cache.lengths, end)
    if cache.window is None:
        slots_aligned = real is None or causal_step or just_appended
        mask = cache_masks.step_mask(options.mask, causal_step)
        options = dataclasses.replace(options, mask=mask, query_offset=cache.lengths - end)
        sequences = SequenceInfo(
            real, storage.rounded_up(cache.valid), step, cache.capacity, slots_aligned
        )
        stored, used = _stored(cache), cache.lengths
        failures.append(_has_rolled(cache))
    else:
        failures.append(_needs_evicted(cache, last, real, length, options.mask))
        options = dataclasses.replace(options, mask=_rolling_mask(cache, options, causal_step))
        read = _as_it_lies if length == 1 and not in_order else _unrolled
        stored, sequences, used = read(cache, step, real)
        options = dataclasses.replace(options, query_offset=used - end)
    return _attend(cache, query, stored, used, options, sequences, failures, run, in_order)


def attend_to_projected(
    cache: KVCache,
    query: jax.Array,
    options: Options,
    valid: cache_checks.Valid | None,
    *,
    run: _Run,
    in_order: bool,
) -> AttentionOutput:
    """Attention over a cache that one step has filled, as over that step's keys without a cache."""
    if options.query_offset is None and query.shape[-3] == cache.capacity:
        options = dataclasses.replace(options, query_offset=0)  # The storage is longer.
    real, failed = (None, None) if valid is None else (valid.real, valid.failed)
    sequences = SequenceInfo(real, storage.rounded_up(cache.valid), None, cache.capacity, False)
    stored, used = _stored(cache), cache.lengths
    return _attend(cache, query, stored, used, options, sequences, [failed], run, in_order)


def _attend(
    cache: KVCache,
    query: jax.Array,
    stored: StoredKV,
    used: jax.Array,
    options: Options,
    sequences: SequenceInfo,
    failures: list[jax.Array | None],
    run: _Run,
    in_order: bool,
) -> AttentionOutput:
    """Attends to the real keys among the first `used`. What `failures [...]` mark gives NaN.

    It takes the storage whole, never a slice: the mask keeps an implementation to the live tiles.
    """
    assert sequences.real_keys is not None
    live = masks.lengths(key=used) & cache_masks.RealSlots(sequences.real_keys, cache.num_tokens)
    if sequences.real_queries is not None:
        live &= masks.padding(query=sequences.real_queries)
    mask = cache_masks.both(cache_masks.ByIndex(live), options.mask)
    options = dataclasses.replace(options, mask=mask, sequences=sequences)
    quantised.require_scale(cache.key, cache.key_scale)
    unusable = quantised.unusable(cache.key, cache.key_scale, cache.value_scale)
    failures = [cache.overflowed, unusable, *failures]
    if in_order:  # Then `run` may make the weights itself.
        return cache_checks.nan_where_failed(run(query, stored, options), *failures)
    given = (storage.shard_like(x, cache.overflowed) for x in failures if x is not None)
    failed = functools.reduce(jnp.logical_or, given)
    return quantised.attend(run, query, dataclasses.replace(stored, failed=failed), options)


def _stored(cache: KVCache, slots: jax.Array | None = None) -> StoredKV:
    """The cache's keys and values with their scales: all, or a copy of `slots [..., S]`."""
    key, value = (cache.key, cache.key_scale), (cache.value, cache.value_scale)
    if slots is not None:
        key, value = quantised.read(*key, slots), quantised.read(*value, slots)
    return StoredKV(key[0], value[0], key_scale=key[1], value_scale=value[1])


def _has_rolled(cache: KVCache) -> jax.Array:
    """Where a cache without a window holds a rolling cache's state, as a restore can make it."""
    message = lambda index: (
        f"Sequence {index} comes from a rolling cache, but this cache has no window. Restore it"
        " into a cache that is made with the same window."
    )
    return faults.raise_or_flag(cache.evicted > 0, message)


def _differs_from_appended(
    cache: KVCache, last: LastStep, real: jax.Array | None, length: int
) -> jax.Array | None:
    """Where `real` is not the `valid` that the last step was appended with. Raises if known."""
    if real is None:  # The queries are then taken to lie as their keys do.
        differs = last.has_gaps if cache.window is not None and length > 1 else None
    else:
        differs = _padding_differs(cache, last, real)
    if differs is None:
        return None
    message = lambda index: (
        f"valid is not that of the step last appended: in sequence {index} their padding differs."
        " Pass the same valid to append and attend, or causal_step=False and the valid of other"
        " queries."
    )
    return faults.raise_or_flag(differs & ~cache.overflowed, message)


@jax.jit
def _padding_differs(cache: KVCache, last: LastStep, real: jax.Array) -> jax.Array:
    length, (first, end) = real.shape[-1], storage.real_span(real)
    row = storage.arange(length, real.ndim)
    index = (cache.lengths - end)[..., None] + row
    is_kept = (index >= cache.evicted[..., None]) & (row < end[..., None])
    held = jnp.broadcast_to(cache.valid, (*real.shape[:-1], cache.capacity))  # If it is shared.
    agrees = (storage.read(held, index % cache.capacity) == real) | ~is_kept
    # The rows of left padding that took no slot lie over the tokens of earlier steps.
    same_count = last.has_count(real.sum(-1, dtype=jnp.int32))
    agrees |= (row < first[..., None]) & same_count[..., None]
    agrees = jnp.where(last.has_gaps & (length > 1), same_count, agrees.all(-1))
    return ~agrees | (end != jnp.maximum(length - last.trailing, 0))


def longest_step(cache: KVCache) -> int:
    """The most queries whose keys are all still held once their step has been appended."""
    return cache.capacity - (cache.window or 1) + 1


def widened(cache: KVCache, extra: int) -> KVCache:
    """A copy of a rolling cache with room for `extra` more tokens."""
    capacity = cache.capacity + extra
    index = storage.held_index(cache.lengths, capacity)
    stored, valid = _read_tokens(cache, storage.rounded_up(index, fill=-1))
    fields = {name: getattr(stored, name) for name in ("key", "value", "key_scale", "value_scale")}
    return dataclasses.replace(cache, valid=valid[..., :capacity], **fields)


def _rolling_mask(cache: KVCache, options: Options, causal_step: bool) -> masks.Mask | None:
    assert cache.window is not None
    mask = cache_masks.step_mask(options.mask, causal_step)
    if options.mask is not None and mask is not None:
        mask = cache_masks.WithinWindow(mask, cache.window)
    if cache.window == cache.capacity:  # Steps have one token, which sees all that is held.
        return None if options.mask is None else mask
    return cache_masks.both(masks.window(left=cache.window - 1, right=None), mask)


def _needs_evicted(
    cache: KVCache, last: LastStep, real: jax.Array | None, length: int, mask: object
) -> jax.Array:
    """Where a query's window holds a token that is gone, as between `truncate` and `append`."""
    assert cache.window is not None
    if length > longest_step(cache):
        raise ValueError(
            f"query has {length} tokens, but a rolling cache of capacity {cache.capacity}"
            f" and window {cache.window} keeps the keys for at most {longest_step(cache)}."
            " Take shorter steps, or create it with a capacity of window + T - 1."
        )
    if real is None:  # Left padding that took no slot needs no keys.
        queries = jnp.minimum(length - last.trailing, jnp.where(last.skipped, last.tokens, length))
    else:
        queries = real.sum(-1, dtype=jnp.int32)
    held = cache.valid.sum(-1, dtype=jnp.int32)
    first = jnp.maximum(cache.num_tokens - queries, 0)  # The first query's position.
    oldest = jnp.maximum(first - (cache.window - 1), 0)
    if isinstance(mask, masks.Mask):
        oldest = jnp.maximum(oldest, mask._first_key(first))
    needed = cache.num_tokens - oldest
    message = lambda index: (
        f"query sees tokens of sequence {index} that this rolling cache has forgotten. After"
        " truncate, append a step before attending, or give the cache a larger capacity."
    )
    return faults.raise_or_flag((queries > 0) & (held < needed) & ~cache.overflowed, message)


def _as_it_lies(
    cache: KVCache, step: CacheStep, real: jax.Array | None
) -> tuple[StoredKV, SequenceInfo, jax.Array]:
    """One query does not mind the order of its keys, so the ring is read in place."""
    slots = storage.rounded_up(storage.held_index(cache.lengths, cache.capacity))
    step = dataclasses.replace(step, key_slots=slots, is_wrapped=True)
    sequences = SequenceInfo(real, storage.rounded_up(cache.valid), step, cache.capacity, False)
    return _stored(cache), sequences, jnp.minimum(cache.lengths, cache.capacity)


def _unrolled(
    cache: KVCache, step: CacheStep, real: jax.Array | None
) -> tuple[StoredKV, SequenceInfo, jax.Array]:
    """A copy of the last `capacity` tokens, oldest first."""
    back = storage.arange(cache.key.shape[-3], cache.valid.ndim) - cache.capacity
    slots = cache.lengths[..., None] + jnp.minimum(back, 0)
    stored, held = _read_tokens(cache, slots)
    step = dataclasses.replace(step, key_slots=slots, end=step.end if real is None else None)
    sequences = SequenceInfo(real, held, step, cache.capacity, slots_aligned=real is None)
    return stored, sequences, jnp.full_like(cache.lengths, cache.capacity)


def _read_tokens(cache: KVCache, index: jax.Array) -> tuple[StoredKV, jax.Array]:
    """The keys, values and validity at the given indices of each sequence."""
    held = (index >= cache.evicted[..., None]) & (index < cache.lengths[..., None])
    slots = index % cache.capacity
    return _stored(cache, slots), storage.read(cache.valid, slots) & held
