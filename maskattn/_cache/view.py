"""Attention over a dense or rolling cache, for `KVCache.attend` and the layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn import masks
from maskattn._api import attention
from maskattn._api.options import Attended, Options, Stored
from maskattn._base import checks as _checks
from maskattn._cache import addressing, checks, quantised, storage
from maskattn._problem.masks import Held
from maskattn._problem.scores import as_scores

if TYPE_CHECKING:
    from maskattn._cache.kv_cache import KVCache

type _Run = Callable[[jax.Array, Stored, Options], Attended]


class _View(NamedTuple):
    """Keys and values as a step's queries meet them."""

    stored: Stored
    mask: masks.Mask
    offset: ArrayLike | None  # Of the queries.


def attend_to_cache(
    cache: KVCache,
    query: jax.Array,
    options: Options,
    valid: checks.Valid | None,
    causal_step: bool,
    *,
    run: _Run = attention.attend,
    in_order: bool = False,
) -> Attended:
    """`KVCache.attend`, whose arguments these are, once `query` and `valid` are checked.

    `run` stands in for `attention.attend`, and `in_order` gives it the keys oldest first.
    """
    mask = addressing.step_mask(options.mask, causal_step)
    length, scores = query.shape[-3], as_scores(options.score)
    reads_positions = options.alibi_slopes is not None or any(x._reads_positions for x in scores)
    real = None if valid is None else storage.shard_like(valid.real, cache.valid)
    end = length - cache.trailing_padding  # One past the last real query.
    failures: list[jax.Array | None] = []
    if cache.window is None:
        seen, options = _linear(cache, mask, cache.lengths - end), _over_slots(cache, options)
    else:
        addressing.check_rolling(options.bias, mask, scores, cache.window)
        if length > longest_step(cache):
            raise ValueError(
                f"query has {length} tokens, but a rolling cache of capacity {cache.capacity}"
                f" and window {cache.window} keeps the keys for at most {longest_step(cache)}."
                " Take shorter steps, or create it with a capacity of window + T - 1."
            )
        windowed = addressing.both(masks.window(left=cache.window - 1, right=None), mask)
        by_age = _visible_by_age(cache, windowed)
        as_it_lies = length == 1 and not (in_order or reads_positions)
        seen = _ring(cache, by_age) if as_it_lies else _unrolled(cache, end, windowed)
        failures.append(_needs_evicted(cache, end, real, by_age))
    if valid is not None:
        seen = seen._replace(mask=seen.mask & masks.padding(query=real))
        failures.append(valid.failed)
        if causal_step:
            _warn_if_not_appended(valid, end)

    # Under `jit` the cache is traced, and only this step's padding can still be known.
    is_known = cache.window is None and not isinstance(cache.valid, jax.core.Tracer)
    tokens = cache.valid if is_known else None if valid is None else valid.given
    has_distances = reads_positions or cache.window is not None
    addressing.warn_if_padding_counts(mask, scores, tokens, has_distances=has_distances)
    return _attend(cache, query, seen, options, failures, run, in_order)


def attend_to_projected(
    cache: KVCache,
    query: jax.Array,
    options: Options,
    failed: jax.Array | None,
    *,
    run: _Run,
    in_order: bool,
) -> Attended:
    """Attention over a cache that one step has filled, as over that step's keys without a cache."""
    mask, offset = addressing.step_mask(options.mask, causal_step=False), options.query_offset
    if offset is None and query.shape[-3] == cache.capacity:
        offset = 0  # The call cannot see that, since the storage is longer.
    seen = _linear(cache, mask, offset)
    return _attend(cache, query, seen, _over_slots(cache, options), [failed], run, in_order)


def _attend(
    cache: KVCache,
    query: jax.Array,
    seen: _View,
    options: Options,
    failures: list[jax.Array | None],
    run: _Run,
    in_order: bool,
) -> Attended:
    """Runs attention. The sequences that the cache or `failures [...]` mark give NaN."""
    unusable = quantised.unusable(cache.key, cache.key_scale, cache.value_scale)
    failures, stored = [cache.overflowed, unusable, *failures], seen.stored
    options = dataclasses.replace(options, mask=seen.mask, query_offset=seen.offset)
    if in_order:  # Then `run` may make the weights itself.
        return checks.nan_where_failed(run(query, stored, options), *failures)
    given = (storage.shard_like(x, cache.overflowed) for x in failures if x is not None)
    failed = functools.reduce(jnp.logical_or, given)
    return quantised.attend(run, query, dataclasses.replace(stored, failed=failed), options)


def _stored(cache: KVCache, slots: jax.Array | None = None) -> Stored:
    """The cache's keys and values with their scales: all, or a copy of `slots [..., S]`."""
    key, value = (cache.key, cache.key_scale), (cache.value, cache.value_scale)
    if slots is not None:
        key, value = quantised.read(*key, slots), quantised.read(*value, slots)
    return Stored(key[0], value[0], key_scale=key[1], value_scale=value[1])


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


def _warn_if_not_appended(valid: checks.Valid, end: jax.Array) -> None:
    """A cache records where its last step's real tokens ended, and `valid` has to agree."""
    ends, real = _checks.known(end), _checks.known(valid.real)
    if ends is None or real is None:
        return
    given = np.where(real, np.arange(1, real.shape[-1] + 1), 0).max(-1, initial=0)
    if (given != ends.clip(0)).any():
        _checks.warn(
            "valid is not that of the step last appended: their padding differs, so padding may be"
            " seen. Pass the same valid to append and attend, or causal_step=False for other"
            " queries."
        )


def _over_slots(cache: KVCache, options: Options) -> Options:
    """Extends the key axes of the bias and the scores from the capacity to the storage."""
    bias, capacity = options.bias, cache.capacity
    return dataclasses.replace(
        options,
        bias=None if bias is None else addressing.over_slots("bias", bias, capacity),
        score=tuple(addressing.arrays_over_slots(x, capacity) for x in as_scores(options.score)),
    )


def _linear(cache: KVCache, mask: masks.Mask | None, offset: ArrayLike | None) -> _View:
    """The storage itself, never a slice of it: the mask keeps an implementation to live tiles."""
    live = masks.lengths(key=cache.lengths) & Held(
        storage.rounded_up(cache.valid), cache.num_tokens
    )
    if mask is not None:
        live &= addressing.mask_over_slots(mask, cache.capacity)
    return _View(_stored(cache), live, offset)


def _visible_by_age(cache: KVCache, mask: masks.Mask) -> jax.Array:
    """`[..., capacity]`: whether a rolling cache's mask shows the key so many slots back."""
    batch = cache.lengths.shape
    varies = any(jnp.ndim(size) for size in jax.tree.leaves(mask))
    last = cache.capacity - 1
    row = mask.to_array(1, cache.capacity, query_offset=last, batch_shape=batch if varies else ())
    by_age = jnp.broadcast_to(row[..., 0, 0, ::-1], cache.valid.shape)
    return storage.shard_like(by_age, cache.valid)


def _needs_evicted(
    cache: KVCache, end: jax.Array, real: jax.Array | None, by_age: jax.Array
) -> jax.Array:
    """Where a query sees a key that is gone, as one can between a `truncate` and an `append`."""
    first = end - 1 if real is None else storage.real_span(real)[0]
    reach = jnp.where(by_age, storage.arange(cache.capacity, by_age.ndim), 0).max(-1)
    oldest = jnp.maximum(cache.lengths - (end - first) - reach, 0)
    lost = (end > 0) & (oldest < cache.evicted) & ~cache.overflowed
    if real is not None:
        lost &= real.any(-1)
    if (index := checks.first_known(lost)) is not None:
        raise ValueError(
            f"query sees tokens of sequence {list(index)} that this rolling cache has forgotten."
            " After truncate, append a step before attending, or give the cache a larger capacity."
        )
    return lost


def _ring(cache: KVCache, by_age: jax.Array) -> _View:
    """One query does not mind the order of its keys, so the mask is rotated instead of them."""
    age = cache.lengths[..., None] - 1 - storage.held_index(cache.lengths, cache.capacity)
    in_reach = storage.read(by_age, age)
    live = masks.lengths(key=jnp.minimum(cache.lengths, cache.capacity))
    live &= masks.padding(key=storage.rounded_up(cache.valid & in_reach))
    return _View(_stored(cache), live, None)


def _unrolled(cache: KVCache, end: jax.Array, mask: masks.Mask) -> _View:
    """A copy of the last `capacity` tokens, oldest first."""
    back = storage.arange(cache.key.shape[-3], cache.valid.ndim) - cache.capacity
    stored, valid = _read_tokens(cache, cache.lengths[..., None] + back)
    live = mask & masks.padding(key=valid)
    return _View(stored, live, cache.capacity - end)


def _read_tokens(cache: KVCache, index: jax.Array) -> tuple[Stored, jax.Array]:
    """The keys, values and validity at the given indices of each sequence."""
    held = (index >= cache.evicted[..., None]) & (index < cache.lengths[..., None])
    slots = index % cache.capacity
    return _stored(cache, slots), storage.read(cache.valid, slots) & held
