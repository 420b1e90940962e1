"""What a step's queries see of a cache, as the arguments of one attention call."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._cache import addressing, storage

if TYPE_CHECKING:
    from maskattn._cache.kv_cache import KVCache


def arguments(
    cache: KVCache,
    step_length: int,
    bias: Any,
    mask: Any,
    valid: jax.Array | None,
    *,
    in_order: bool,
) -> dict[str, Any]:
    """The keywords of `attend`, for the queries of the step last appended to `cache`.

    Args:
        cache: holds the step already.
        step_length: `T`.
        bias: the caller's, over `capacity` slots.
        mask: likewise.
        valid: boolean `[..., T]`, or None to leave the rows of padding as they come.
        in_order: whether the keys must come oldest first, as ALiBi and sown weights need.
    """
    end = step_length - cache.trailing_padding  # One past the last real query.
    if cache.window is None:
        seen = _linear(cache, end, bias, mask)
    else:
        addressing.check_rolling(bias, mask)
        if step_length > longest_step(cache):
            raise ValueError(
                f"query has {step_length} tokens, but a rolling cache of capacity {cache.capacity}"
                f" and window {cache.window} keeps the keys for at most {longest_step(cache)}."
                " Take shorter steps, or create it with a capacity of window + T - 1."
            )
        window = masks.window(left=cache.window - 1, right=0)
        mask = window if mask is None else window & mask
        as_it_lies = step_length == 1 and not in_order
        seen = _ring(cache, mask) if as_it_lies else _unrolled(cache, end, mask)
    if valid is not None:
        seen["mask"] &= masks.padding(query=storage.shard_like(valid, cache.valid))
    return dict(seen, key_scale=cache.key_scale, value_scale=cache.value_scale)


def longest_step(cache: KVCache) -> int:
    """The most queries whose keys are all still held once their step has been appended."""
    return cache.capacity - (cache.window or 1) + 1


def widened(cache: KVCache, extra: int) -> KVCache:
    """A copy of a rolling cache with room for `extra` more tokens."""
    capacity = cache.capacity + extra
    index = storage.held_index(cache.lengths, capacity)
    key, value, valid = _read_tokens(cache, storage.rounded_up(index, fill=-1))
    return dataclasses.replace(cache, key=key, value=value, valid=valid[..., :capacity])


def mark_overflow(x: jax.Array, overflowed: jax.Array) -> jax.Array:
    """NaN throughout each sequence of `x` that has overflowed."""
    flags = overflowed.reshape(overflowed.shape + (1,) * (x.ndim - overflowed.ndim))
    return jnp.where(flags, jnp.nan, x)


def _linear(cache: KVCache, end: jax.Array, bias: Any, mask: Any) -> dict[str, Any]:
    """The storage itself, never a slice of it: the mask keeps an implementation to live tiles."""
    live = masks.causal() & masks.lengths(key=cache.lengths)
    live &= masks.padding(key=storage.rounded_up(cache.valid))
    if mask is not None:
        live &= addressing.mask_over_slots(mask, cache.capacity)
    if bias is not None:
        bias = addressing.over_slots("bias", bias, cache.capacity)
    offset = cache.lengths - end
    return dict(key=cache.key, value=cache.value, bias=bias, mask=live, query_offset=offset)


def _ring(cache: KVCache, mask: masks.Mask) -> dict[str, Any]:
    """One query does not mind the order of its keys, so the mask is rotated instead of them."""
    last = cache.capacity - 1
    oldest_first = mask.to_array(1, cache.capacity, query_offset=last).reshape(cache.capacity)
    age = cache.lengths[..., None] - 1 - storage.held_index(cache.lengths, cache.capacity)
    per_sequence = jnp.broadcast_to(oldest_first, cache.lengths.shape + (cache.capacity,))
    per_sequence = storage.shard_like(per_sequence, cache.valid)
    in_reach = storage.read(per_sequence, last - age)
    live = masks.lengths(key=jnp.minimum(cache.lengths, cache.capacity))
    live &= masks.padding(key=storage.rounded_up(cache.valid & in_reach))
    return dict(key=cache.key, value=cache.value, bias=None, mask=live, query_offset=None)


def _unrolled(cache: KVCache, end: jax.Array, mask: masks.Mask) -> dict[str, Any]:
    """A copy of the last `capacity` tokens, oldest first."""
    back = jnp.arange(cache.key.shape[-3], dtype=jnp.int32) - cache.capacity
    key, value, valid = _read_tokens(cache, cache.lengths[..., None] + back)
    live = mask & masks.padding(key=valid)
    return dict(key=key, value=value, bias=None, mask=live, query_offset=cache.capacity - end)


def _read_tokens(cache: KVCache, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The keys, values and validity at the given indices of each sequence."""
    held = (index >= cache.evicted[..., None]) & (index < cache.lengths[..., None])
    slots = index % cache.capacity
    key, value, valid = (storage.read(x, slots) for x in (cache.key, cache.value, cache.valid))
    return key, value, valid & held
