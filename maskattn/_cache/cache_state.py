"""The arrays of a dense or rolling cache, and the updates of them that `KVCache` runs.

`lengths` and `evicted` count *logical* slots, which in a rolling cache run past the capacity.
Logical slot `i` is stored in physical slot `i % capacity`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from maskattn._api.call import is_per_token
from maskattn._base import checks
from maskattn._cache import quantised, storage

_MODULUS = 1021  # A prime, so that counts which differ by a power of two are told apart.
_MAX_TRAILING = 2**20  # Packed with the token count and `has_gaps`, it fills 31 bits.


class CacheState(struct.PyTreeNode):
    """The fields of `KVCache`, which describes them. Checkpoints name each one."""

    key: jax.Array
    value: jax.Array
    valid: jax.Array
    lengths: jax.Array
    num_tokens: jax.Array
    evicted: jax.Array
    trailing_padding: jax.Array
    overflowed: jax.Array
    key_scale: jax.Array | None
    value_scale: jax.Array | None
    window: int | None = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        """The most slots that a sequence can hold. As a shape, it is stored with a checkpoint."""
        return self.valid.shape[-1]


class LastStep(NamedTuple):
    """The last step's padding, against which `attend` checks its `valid`. Each array is `[...]`.

    Padding that took a slot shows in the cache's `valid`. Padding that took none is packed into
    `trailing_padding`, because Orbax could not open stored caches if there were another array.

    Attributes:
      trailing: The padding after the step's last real token.
      skipped: Whether padding before that token took no slot. If not, only `trailing` is kept.
      has_gaps: Whether skipped padding lay between real tokens, as it can in a rolling cache.
      tokens: The number of real tokens in the step. It is stored modulo `_MODULUS`.
    """

    trailing: jax.Array
    skipped: jax.Array
    has_gaps: jax.Array
    tokens: jax.Array

    def encode(self) -> jax.Array:
        """`trailing`, or if padding was `skipped`, a negative number that holds all fields."""
        gaps = self.has_gaps.astype(jnp.int32)
        packed = (2 * self.trailing + gaps) * _MODULUS + self.tokens % _MODULUS
        return jnp.where(self.skipped, ~packed, self.trailing)

    @classmethod
    def decode(cls, stored: jax.Array) -> Self:
        skipped = stored < 0
        rest, count = jnp.divmod(~stored, _MODULUS)
        return cls(jnp.where(skipped, rest >> 1, stored), skipped, skipped & (rest & 1 == 1), count)

    def has_count(self, count: jax.Array) -> jax.Array:
        return self.skipped & (count % _MODULUS == self.tokens)


def longest_step(cache: CacheState) -> int:
    """The longest step that evicts no key in the window of its own first query."""
    return cache.capacity - (cache.window or 1) + 1


@jax.jit
def append[C: CacheState](
    cache: C, key: jax.Array, value: jax.Array, real: jax.Array, bad: list[jax.Array | None]
) -> C:
    """Writes the `real` tokens. A True in a `bad` array `[..., T or 1]` fails its sequence."""
    cache = _adopt_sharding(cache, key)
    real, length = storage.shard_like(real, cache.valid), real.shape[-1]
    (first, real_end), count = storage.real_span(real), real.sum(-1, dtype=jnp.int32)
    # Each token's offset from slot `start`, the offsets that real tokens fill, and their end.
    offset, filled, end = storage.arange(length, real.ndim), real, real_end
    if cache.window is not None and length > 2:  # Close the gaps between real tokens.
        end = first + count
        filled = (first[..., None] <= offset) & (offset < end[..., None])
        offset = first[..., None] + jnp.cumsum(real, -1, dtype=jnp.int32) - 1
    start = jnp.where(cache.lengths > 0, cache.lengths - first, 0)
    max_length = cache.capacity if cache.window is None else checks.INT32.max
    overflowed = cache.overflowed | (start > max_length - end)
    trailing, has_gaps = length - real_end, end != real_end
    last = LastStep(trailing, has_gaps | ((first > 0) & (cache.lengths > 0)), has_gaps, count)
    if length > _MAX_TRAILING:
        overflowed |= last.skipped & (trailing > _MAX_TRAILING)
    for flags in jax.tree.leaves(bad):
        overflowed |= storage.shard_like(flags.any(-1), overflowed)
    lengths = jnp.where(overflowed, cache.lengths, start + end)
    evicted = jnp.maximum(cache.evicted, lengths - cache.capacity)

    accepted = real & ~overflowed[..., None]
    # Recomputed from the new lengths, so that XLA can update the old ones in place without a copy.
    start = (lengths - end)[..., None]
    logical = start + offset
    keep, physical = accepted & (logical >= evicted[..., None]), logical % cache.capacity
    held, still_valid = storage.arange(cache.capacity, real.ndim), cache.valid
    if cache.window is not None:  # A slot that padding takes over must lose its old token.
        held = storage.logical_slots(lengths, cache.capacity)
        still_valid &= held < cache.lengths[..., None]
    key, key_scale = quantised.write(cache.key, cache.key_scale, physical, key, keep)
    value, value_scale = quantised.write(cache.value, cache.value_scale, physical, value, keep)
    return cache.replace(
        key=key,
        value=value,
        key_scale=key_scale,
        value_scale=value_scale,
        valid=still_valid | storage.read_or_false(filled & ~overflowed[..., None], held - start),
        lengths=lengths,
        num_tokens=cache.num_tokens + accepted.sum(-1, dtype=jnp.int32),
        evicted=evicted,
        trailing_padding=last.encode(),
        overflowed=overflowed,
    )


@jax.jit
def truncate[C: CacheState](cache: C, limit: jax.Array) -> tuple[C, jax.Array]:
    """Also returns the sequences that fail: `limit` is negative, or needs evicted tokens."""
    lengths = jnp.clip(limit, 0, cache.lengths)
    reset, shortened = lengths == 0, lengths < cache.lengths
    oldest_needed = jnp.maximum(lengths - ((cache.window or cache.capacity + 1) - 1), 0)
    failed = (shortened & ~reset & (oldest_needed < cache.evicted)) | (limit < 0)
    dropped = storage.logical_slots(cache.lengths, cache.capacity) >= lengths[..., None]
    num_tokens = cache.num_tokens - (cache.valid & dropped).sum(-1, dtype=jnp.int32)
    truncated = cache.replace(
        valid=cache.valid & ~dropped,
        lengths=lengths,
        num_tokens=jnp.where(reset, 0, num_tokens),
        evicted=jnp.where(reset, 0, cache.evicted),
        trailing_padding=jnp.where(shortened, 0, cache.trailing_padding),
        overflowed=jnp.where(reset | shortened, failed, cache.overflowed),
    )
    return truncated, failed


def gather[C: CacheState](cache: C, logical: jax.Array) -> C:
    """A copy whose slot `s` has logical slot `logical[..., s]`, or is invalid if not held."""
    is_held = (logical >= cache.evicted[..., None]) & (logical < cache.lengths[..., None])
    return _copy_slots(cache, logical % cache.capacity, is_held)


def widen[C: CacheState](cache: C, extra: int) -> C:
    """A copy of a rolling cache with room for `extra` more tokens."""
    return gather(cache, storage.logical_slots(cache.lengths, cache.capacity + extra))


def close_old_gaps[C: CacheState](cache: C) -> C:
    """Closes the gaps that version 0.1 left in a rolling cache. A traced cache is left as is.

    A gap would evict a token that the window, which counts real tokens, still needs.
    """
    if cache.window is None:
        return cache
    valid, lengths = checks.concrete(cache.valid), checks.concrete(cache.lengths)
    if valid is None or lengths is None:
        return cache
    by_age = (lengths[..., None].astype(np.int64) + np.arange(cache.capacity)) % cache.capacity
    is_real = np.take_along_axis(valid, by_age, -1)  # Oldest first.
    if (is_real[..., :-1] <= is_real[..., 1:]).all():
        return cache
    gaps_first = np.take_along_axis(by_age, np.argsort(is_real, stable=True), -1)
    physical = np.take_along_axis(gaps_first, np.argsort(by_age), -1)
    return _copy_slots(cache, jnp.asarray(physical, jnp.int32), True)


def _copy_slots[C: CacheState](cache: C, physical: jax.Array, is_held: jax.Array | bool) -> C:
    key, key_scale = quantised.read(cache.key, cache.key_scale, storage.pad_slots(physical))
    value, value_scale = quantised.read(cache.value, cache.value_scale, storage.pad_slots(physical))
    cache = cache.replace(key=key, value=value, key_scale=key_scale, value_scale=value_scale)
    return cache.replace(valid=storage.read(cache.valid, physical) & is_held)


def _adopt_sharding[C: CacheState](cache: C, key: jax.Array) -> C:
    """Shards a replicated cache over the explicit mesh axes of the first keys that it is given."""
    sharding = storage.kv_sharding(key)
    if sharding is None or storage.kv_sharding(cache.key) is not None:
        return cache
    for_scales = storage.token_scale_sharding(sharding, cache.lengths.ndim)
    reshard = lambda x: storage.reshard(x, for_scales if is_per_token(x, key) else sharding)
    return jax.tree.map(reshard, cache)
