"""Attention over a dense or rolling cache, for `KVCache.attend` and the layers.

The backend gets the cache's whole storage, never a slice of it, and a mask that limits it to the
tiles in use. So one compiled step serves every length.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._api.options import AttentionOutput, Options, StoredKV
from maskattn._base import faults
from maskattn._cache import cache_masks, cache_state, quantised, storage
from maskattn._cache.cache_checks import Padding, nan_where_failed
from maskattn._cache.cache_state import CacheState, LastStep
from maskattn._problem.sequences import CacheStep, SequenceInfo

# Replaces `attention.attend` when a layer materialises P, whose keys must then be oldest first.
type WithWeights = Callable[[jax.Array, StoredKV, Options], AttentionOutput] | None


def attend_step(
    cache: CacheState,
    query: jax.Array,
    options: Options,
    padding: Padding,
    causal_step: bool,
    with_weights: WithWeights = None,
    just_appended: bool = False,
) -> AttentionOutput:
    """Runs `KVCache.attend`. `just_appended` skips comparing `padding` with the last step's."""
    length, capacity = query.shape[-3], cache.capacity
    last = LastStep.decode(cache.trailing_padding)
    real = None if padding.real is None else storage.shard_like(padding.real, cache.valid)
    end = length - last.trailing  # One past the last real query.
    failures = [padding.failed]
    if not just_appended and (causal_step or real is None):
        failures.append(_differs_from_appended(cache, last, real, length))
    step, used = CacheStep(cache.num_tokens, cache.lengths, end), cache.lengths
    mask = cache_masks.step_mask(options.mask, causal_step)
    if cache.window is None:
        failures.append(_restored_without_window(cache))
        slots_aligned = real is None or causal_step or just_appended
    else:
        failures.append(_needs_evicted(cache, last, real, length, options.mask))
        if options.mask is not None and mask is not None:
            mask = cache_masks.WithinWindow(mask, cache.window)
        if cache.window != capacity:
            mask = cache_masks.intersect(masks.window(left=cache.window - 1, right=None), mask)
        elif options.mask is None:  # `window == capacity` allows only one query, which sees all.
            mask = None
        if length == 1 and with_weights is None:  # One query can read the keys unordered.
            slots = storage.pad_slots(storage.logical_slots(cache.lengths, capacity))
            step = dataclasses.replace(step, key_slots=slots, is_wrapped=True)
            used, slots_aligned = jnp.minimum(used, capacity), False
        else:  # Copy the last `capacity` slots, oldest first.
            from_end = storage.arange(cache.key.shape[-3], cache.valid.ndim) - capacity
            slots = cache.lengths[..., None] + jnp.minimum(from_end, 0)
            cache = cache_state.gather(cache, slots)
            step = dataclasses.replace(step, key_slots=slots, end=end if real is None else None)
            used, slots_aligned = jnp.full_like(used, capacity), real is None
    sequences = SequenceInfo(real, storage.pad_slots(cache.valid), step, capacity, slots_aligned)
    options = dataclasses.replace(options, mask=mask, query_offset=used - end, sequences=sequences)
    return _attend(cache, query, options, used, failures, with_weights)


def attend_encoder(
    cache: CacheState, query: jax.Array, options: Options, padding: Padding, weights: WithWeights
) -> AttentionOutput:
    """Cross-attention over a cache from `project_kv`. It equals a call on the uncached K and V."""
    if options.query_offset is None and query.shape[-3] == cache.capacity:
        # `T == S` implies an offset of 0, but the backend sees the storage's padded length.
        options = dataclasses.replace(options, query_offset=0)
    real_keys = storage.pad_slots(cache.valid)
    sequences = SequenceInfo(padding.real, real_keys, None, cache.capacity, slots_aligned=False)
    options = dataclasses.replace(options, sequences=sequences)
    return _attend(cache, query, options, cache.lengths, [padding.failed], weights)


def _attend(
    cache: CacheState,
    query: jax.Array,
    options: Options,
    used: jax.Array,
    failures: list[jax.Array | None],
    with_weights: WithWeights,
) -> AttentionOutput:
    """Attends to the real keys in the first `used` slots. Sequences in `failures` give NaN."""
    sequences = options.sequences
    assert sequences is not None and sequences.real_keys is not None
    live = masks.lengths(key=used) & cache_masks.RealSlots(sequences.real_keys, cache.num_tokens)
    if sequences.real_queries is not None:
        live &= masks.padding(query=sequences.real_queries)
    options = cache_masks.restrict(options, live)
    quantised.require_scale(cache.key, cache.key_scale)
    scales = cache.key_scale, cache.value_scale
    flags = jax.tree.leaves([cache.overflowed, quantised.bad_scales(cache.key, *scales), failures])
    failed = functools.reduce(jnp.logical_or, (storage.shard_like(x, flags[0]) for x in flags))
    stored = StoredKV(cache.key, cache.value, None, *scales)
    if with_weights is not None:
        return nan_where_failed(with_weights(query, stored, options), failed)
    return quantised.attend(query, dataclasses.replace(stored, failed=failed), options)


def _restored_without_window(cache: CacheState) -> jax.Array:
    message = lambda index: (
        f"Sequence {index} comes from a rolling cache, but this cache has no window. Restore it"
        " into a cache that is made with the same window."
    )
    return faults.raise_or_flag(cache.evicted > 0, message)


def _differs_from_appended(
    cache: CacheState, last: LastStep, real: jax.Array | None, length: int
) -> jax.Array | None:
    """The sequences in which `real` is not the `valid` that `append` got."""
    if real is not None:
        differs = _padding_differs(cache, last, real)
    elif cache.window is not None and length > 1:
        differs = (
            last.has_gaps
        )  # Closing gaps moved the keys, so only `valid` can align the queries.
    else:
        return None
    message = lambda index: (
        f"valid is not that of the step last appended: in sequence {index} their padding differs."
        " Pass the same valid to append and attend. For other queries, pass their own valid and"
        " causal_step=False."
    )
    return faults.raise_or_flag(differs & ~cache.overflowed, message)


@jax.jit
def _padding_differs(cache: CacheState, last: LastStep, real: jax.Array) -> jax.Array:
    length, (first, end) = real.shape[-1], storage.real_span(real)
    row = storage.arange(length, real.ndim)
    logical = (cache.lengths - end)[..., None] + row
    is_held = (logical >= cache.evicted[..., None]) & (row < end[..., None])
    valid = jnp.broadcast_to(cache.valid, (*real.shape[:-1], cache.capacity))  # Beams may share it.
    agrees = (storage.read(valid, logical % cache.capacity) == real) | ~is_held
    # Left padding that took no slot would be compared with earlier steps, so compare the count.
    same_count = last.has_count(real.sum(-1, dtype=jnp.int32))
    agrees |= (row < first[..., None]) & same_count[..., None]
    agrees = jnp.where(last.has_gaps & (length > 1), same_count, agrees.all(-1))
    return ~agrees | (end != jnp.maximum(length - last.trailing, 0))


def _needs_evicted(
    cache: CacheState, last: LastStep, real: jax.Array | None, length: int, mask: object
) -> jax.Array:
    """The sequences in which a query's window has an evicted token, as it may after `truncate`."""
    assert cache.window is not None
    if length > (longest := cache_state.longest_step(cache)):
        raise ValueError(
            f"query has {length} tokens, but a rolling cache of capacity {cache.capacity}"
            f" and window {cache.window} keeps the keys for at most {longest}."
            " Take shorter steps, or create it with a capacity of window + T - 1."
        )
    if real is None:  # Left padding that took no slot needs no keys.
        queries = jnp.minimum(length - last.trailing, jnp.where(last.skipped, last.tokens, length))
    else:
        queries = real.sum(-1, dtype=jnp.int32)
    first_query = jnp.maximum(cache.num_tokens - queries, 0)
    first_key = jnp.maximum(first_query - (cache.window - 1), 0)
    if isinstance(mask, masks.Mask):
        first_key = jnp.maximum(first_key, mask._first_key(first_query))
    held, needed = cache.valid.sum(-1, dtype=jnp.int32), cache.num_tokens - first_key
    message = lambda index: (
        f"query sees tokens of sequence {index} that this rolling cache has evicted. After"
        " truncate, append a step before attending, or give the cache a larger capacity."
    )
    return faults.raise_or_flag((queries > 0) & (held < needed) & ~cache.overflowed, message)
