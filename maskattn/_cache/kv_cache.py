"""The key/value cache: its state, and how a step changes it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.call import QUANTISED, is_per_token
from maskattn._api.options import AttentionOutput, Options, ScoreKeywords, check_keywords
from maskattn._api.stats import Stats
from maskattn._base import checks, faults
from maskattn._cache import cache_attention, cache_checks, quantised, storage
from maskattn._cache.last_step import MAX_TRAILING, LastStep


@struct.dataclass
class KVCache:
    """The keys and values of a batch of sequences, each of its own length.

    An immutable pytree: `append` and `truncate` return a new cache, which XLA updates in place
    when the old one is donated. Make one with `create`. Every array starts with the batch axes, so
    `jax.tree.map(lambda x: x[order], cache)` reorders beams. The arrays are a checkpoint format.

    Attributes:
        key: `[..., slots, K, Dk]`, where `slots` is `capacity` rounded up to a multiple of 128.
        value: `[..., slots, K, Dv]`.
        valid: `[..., capacity]`, True where a slot holds a real token.
        lengths: `[...]`, the slots that each sequence has used, which includes left padding. In a
            rolling cache it goes on counting past the capacity.
        num_tokens: `[...]`, the real tokens of each sequence, and so the position of its next one.
        evicted: `[...]`, how many slots a rolling cache has forgotten; 0 in any other.
        trailing_padding: `[...]`, how many tokens of the last step came after its last real one.
            It lines that step's queries up with their slots. It is negative, and holds more, if
            earlier padding of that step took no slot.
        overflowed: `[...]`, True where a step did not fit or could not be stored, or a rolling
            cache was truncated to tokens that it had forgotten. Such a sequence takes no tokens,
            and attends to NaN.
        key_scale: in FP8 or int8, what `key` is multiplied by to give the keys: `[..., K]` if
            `create` was given it, and otherwise `[..., K, slots]`. None in other dtypes.
        value_scale: the same for the values.
        window: for a rolling cache, how many tokens a query sees, its own included. Static.
    """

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
        """The most slots that a sequence can use. As a shape, it is stored with a checkpoint."""
        return self.valid.shape[-1]

    @classmethod
    def create(
        cls,
        batch_shape: int | Sequence[int],
        capacity: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: DTypeLike = jnp.float32,
        value_head_dim: int | None = None,
        window: int | None = None,
        key_scale: ArrayLike | None = None,
        value_scale: ArrayLike | None = None,
        sharding: NamedSharding | PartitionSpec | None = None,
    ) -> KVCache:
        """Makes an empty cache.

        Args:
            batch_shape: the batch size, or any number of batch axes.
            capacity: the most tokens that a sequence can hold, left padding included.
            num_kv_heads: `K`.
            head_dim: `Dk`.
            dtype: that of the keys and values to come, or `jnp.float8_e4m3fn` or `jnp.int8` to
                quantise them.
            value_head_dim: `Dv`, if it is not `Dk`.
            window: makes the cache roll. Each query sees itself and the `window - 1` tokens before
                it, the last `capacity` tokens are kept, and a sequence can grow to 2^31 - 1.
            key_scale: in FP8 or int8, the cache by default finds a scale for each token and head
                as it appends, and never saturates. Or give a positive scalar, `[K]` or `[..., K]`:
                keys are divided by it, and saturate at 448 times it in FP8 and 127 times in int8.
            value_scale: the same for the values.
            sharding: how to split `[..., slots, K, D]` over a mesh, by batch and head. The other
                fields follow.
        """
        batch = cache_checks.batch_shape(batch_shape)
        capacity = cache_checks.size("capacity", capacity)
        heads = cache_checks.size("num_kv_heads", num_kv_heads)
        key_dim = value_dim = cache_checks.size("head_dim", head_dim)
        if value_head_dim is not None:
            value_dim = cache_checks.size("value_head_dim", value_head_dim)
        if window is not None and (window := cache_checks.size("window", window)) > capacity:
            raise ValueError(f"window must be at most the capacity, {capacity}, but got {window}.")
        dtype = cache_checks.storage_dtype(dtype)
        slots = storage.num_slots(capacity)
        placement = cache_checks.sharding(sharding, len(batch))

        def zeros(tail: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            return storage.zeros(batch + tail, dtype, placement)

        def scale(name: str, given: ArrayLike | None) -> jax.Array | None:
            if given is None and dtype in QUANTISED:
                return storage.zeros(
                    (*batch, heads, slots), jnp.float32, _heads_first(placement, len(batch))
                )
            full = quantised.checked_scale(name, given, dtype, heads, batch)
            # Adding to zeros gives it the batch's sharding.
            return None if full is None else zeros((1,), jnp.float32) + full

        return cls(
            key=zeros((slots, heads, key_dim), dtype),
            value=zeros((slots, heads, value_dim), dtype),
            valid=zeros((capacity,), jnp.bool_),
            lengths=zeros((), jnp.int32),
            num_tokens=zeros((), jnp.int32),
            evicted=zeros((), jnp.int32),
            trailing_padding=zeros((), jnp.int32),
            overflowed=zeros((), jnp.bool_),
            key_scale=scale("key_scale", key_scale),
            value_scale=scale("value_scale", value_scale),
            window=window,
        )

    def append(
        self, key: ArrayLike, value: ArrayLike, *, valid: ArrayLike | None = None
    ) -> KVCache:
        """Adds a step of any number of tokens to each sequence.

        A step's real tokens follow directly on those already held: padding at either end of the
        step takes no slot. The exception is the left padding of an empty sequence, which keeps its
        slots, so that those of a left-padded batch line up with its columns. Padding between two
        real tokens keeps its slot in a dense cache, and takes none in a rolling one.

        A step that does not fit writes nothing to that sequence, and sets its `overflowed`. So
        does a real token that is not finite in an int8 cache, which has no NaN.

        Args:
            key: `[..., T, K, Dk]`, in the cache's dtype, or in any for a quantised cache.
            value: `[..., T, K, Dv]`.
            valid: `[..., T]`, True or 1 for real tokens. By default all are.

        Raises:
            ValueError: the step cannot be stored, and that is known here rather than traced.
        """
        quantised.require_scale(self.key, self.key_scale)
        key = cache_checks.step("key", key, self.key)
        value = cache_checks.step("value", value, self.value, length=key.shape[-3])
        length = key.shape[-3]
        if valid is None and self.window is None and length > self.capacity:
            raise ValueError(
                f"A step of {length} tokens cannot fit a cache whose capacity is {self.capacity}."
                " Create the cache with a larger capacity."
            )
        flags = cache_checks.valid(valid, key.shape[:-2])
        real = jnp.ones(key.shape[:-2], jnp.bool_) if flags is None else flags.real
        refused = [
            quantised.unstorable("key", key, self.key.dtype, real),
            quantised.unstorable("value", value, self.value.dtype, real),
            None if flags is None or flags.failed is None else flags.failed[..., None],
        ]
        appended = _append(_migrated(self), key, value, real, [x for x in refused if x is not None])
        rolls = self.window is not None
        overflowed = cache_checks.fits(
            appended.overflowed, self.lengths, self.capacity, length, rolls
        )
        return dataclasses.replace(appended, overflowed=overflowed)

    @overload
    def attend(
        self,
        query: ArrayLike,
        bias: ArrayLike | None = None,
        mask: masks.Mask | ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        causal_step: bool = True,
        return_residual: Literal[False] = False,
        return_stats: Literal[False] = False,
        **keywords: Unpack[ScoreKeywords],
    ) -> jax.Array: ...
    @overload
    def attend(
        self,
        query: ArrayLike,
        bias: ArrayLike | None = None,
        mask: masks.Mask | ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        causal_step: bool = True,
        return_residual: Literal[True],
        return_stats: Literal[False] = False,
        **keywords: Unpack[ScoreKeywords],
    ) -> tuple[jax.Array, jax.Array]: ...
    @overload
    def attend(
        self,
        query: ArrayLike,
        bias: ArrayLike | None = None,
        mask: masks.Mask | ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        causal_step: bool = True,
        return_residual: Literal[False] = False,
        return_stats: Literal[True],
        **keywords: Unpack[ScoreKeywords],
    ) -> tuple[jax.Array, Stats]: ...
    def attend(
        self,
        query: ArrayLike,
        bias: ArrayLike | None = None,
        mask: masks.Mask | ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        causal_step: bool = True,
        return_residual: bool = False,
        return_stats: bool = False,
        **keywords: Unpack[ScoreKeywords],
    ) -> AttentionOutput:
        """Attention over the cache, for the queries of the step last appended.

        Slots that hold no real token are always hidden.

        Args:
            query: `[..., T, N, Dk]`, for that step's tokens, or for the last `T` of them. Its
                batch axes broadcast with the cache's.
            bias: broadcasts to `[..., N, T, capacity]`, and addresses slots.
            mask: a `masks.Mask` or a boolean array. Its `i` and `j` count real tokens, and its
                arrays address slots. `masks.causal()` is added to it unless it names that itself,
                as `causal() | prefix(n)` does.
            valid: `[..., T]`, as given to `append`, to make the output 0 on padding. Real tokens'
                outputs are the same without it, but a rolling cache needs it if padding lay
                between them.
            causal_step: False leaves the order to `mask`, so the queries need not be the cache's
                last tokens, as in cross-attention.
            return_residual: also returns the log-sum-exp.
            return_stats: also returns `Stats`.
            **keywords: for `dot_product_attention`: `scale`, `softcap`, `sinks`, `alibi_slopes`,
                `score`, `implementation`, `precision` and the dropout arguments.

        Returns:
            As `dot_product_attention`, but NaN for a sequence that has overflowed.
        """
        check_keywords("KVCache.attend", keywords, ScoreKeywords)
        options = Options(
            bias, mask, return_residual=return_residual, return_stats=return_stats, **keywords
        )
        query = cache_checks.step("query", query, self.key)
        batch = jnp.broadcast_shapes(query.shape[:-3], self.lengths.shape)
        flags = cache_checks.valid(valid, (*batch, query.shape[-3]))
        causal_step = checks.static_bool("causal_step", causal_step)
        return cache_attention.attend_to_cache(self, query, options, flags, causal_step)

    def truncate(self, lengths: ArrayLike) -> KVCache:
        """Rolls each sequence back to at most `lengths` slots. A length of 0 resets it.

        A sequence that is shortened or reset is no longer `overflowed`. A rolling cache can go
        back `capacity - window + 1` tokens from the longest that it has been, or to 0; any
        further, and the sequence is `overflowed`.

        Args:
            lengths: an int or a per-batch array. A traced negative one sets `overflowed`.

        Raises:
            ValueError: a length is negative, or needs tokens that a rolling cache has forgotten,
                and that is known here rather than traced.
        """
        limit, batch = checks.int32s("lengths", lengths, low=0), self.lengths.shape
        if not checks.broadcasts(shape := limit.shape, batch):
            raise ValueError(f"lengths must be a scalar or have shape {batch}, but got {shape}.")
        truncated, lost = _truncate(self, jnp.expand_dims(limit, range(len(batch) - limit.ndim)))
        if isinstance(limit, jax.core.Tracer):  # One that is known has been checked.
            faults.raise_or_flag(
                limit < 0, lambda _, x: f"lengths must be at least 0, got {x}", limit
            )
        if self.window is not None:
            message = lambda index: (
                f"lengths takes sequence {index} back to tokens that this rolling cache has"
                f" forgotten. With capacity {self.capacity} and window {self.window} it can go back"
                f" {cache_attention.longest_step(self)} from its longest, or to 0."
                " Give it a larger capacity."
            )
            faults.raise_or_flag(lost, message)
        return truncated


def _migrated(cache: KVCache) -> KVCache:
    """Closes the gaps that version 0.1 stored between a rolling cache's tokens, if they are known.

    A gap would push out a token that the window, which counts real tokens, still needs.
    """
    if cache.window is None or (valid := checks.concrete(cache.valid)) is None:
        return cache
    if (lengths := checks.concrete(cache.lengths)) is None:
        return cache
    oldest_first = (
        lengths[..., None].astype(np.int64) + np.arange(cache.capacity)
    ) % cache.capacity
    is_real = np.take_along_axis(valid, oldest_first, -1)
    if (is_real[..., :-1] <= is_real[..., 1:]).all():
        return cache
    source = np.take_along_axis(oldest_first, np.argsort(is_real, stable=True), -1)
    slots = jnp.asarray(np.take_along_axis(source, np.argsort(oldest_first), -1), jnp.int32)
    key, key_scale = quantised.read(cache.key, cache.key_scale, storage.rounded_up(slots))
    value, value_scale = quantised.read(cache.value, cache.value_scale, storage.rounded_up(slots))
    moved = dict(key=key, value=value, key_scale=key_scale, value_scale=value_scale)
    return dataclasses.replace(cache, valid=storage.read(cache.valid, slots), **moved)  # type: ignore[arg-type]


@jax.jit
def _append(
    cache: KVCache, key: jax.Array, value: jax.Array, valid: jax.Array, refused: list[jax.Array]
) -> KVCache:
    """`refused` are `[..., T]` or `[..., 1]`, and True where a sequence's step is refused."""
    cache = _adopt_sharding(cache, key)
    valid = storage.shard_like(valid, cache.valid)
    first, last_end = storage.real_span(valid)
    # Where each token goes within the step, which of those places are real, and where they end.
    place, filled, end = storage.arange(valid.shape[-1], valid.ndim), valid, last_end
    if cache.window is not None and valid.shape[-1] > 2:  # Close the gaps between real tokens.
        end = first + valid.sum(-1, dtype=jnp.int32)
        filled = (first[..., None] <= place) & (place < end[..., None])
        place = first[..., None] + jnp.cumsum(valid, -1, dtype=jnp.int32) - 1
    start = jnp.where(cache.lengths > 0, cache.lengths - first, 0)
    longest = cache.capacity if cache.window is None else checks.INT32.max
    overflowed = cache.overflowed | (start > longest - end)
    count, trailing = valid.sum(-1, dtype=jnp.int32), valid.shape[-1] - last_end
    has_gaps = end != last_end
    last = LastStep(trailing, has_gaps | ((first > 0) & (cache.lengths > 0)), has_gaps, count)
    if valid.shape[-1] > MAX_TRAILING:
        overflowed |= last.skipped & (trailing > MAX_TRAILING)
    for faulty in refused:
        overflowed |= storage.shard_like(faulty.any(-1), overflowed)
    lengths = jnp.where(overflowed, cache.lengths, start + end)
    evicted = jnp.maximum(cache.evicted, lengths - cache.capacity)

    accepted = valid & ~overflowed[..., None]
    # From the new lengths, so that XLA need not copy the old ones that it updates in place.
    start = (lengths - end)[..., None]
    index = start + place
    keep = accepted & (index >= evicted[..., None])
    slots = index % cache.capacity
    held, still_valid = storage.arange(cache.capacity, valid.ndim), cache.valid
    if cache.window is not None:  # A slot that padding takes over must lose its old token.
        held = storage.held_index(lengths, cache.capacity)
        still_valid &= held < cache.lengths[..., None]
    key, key_scale = quantised.write(cache.key, cache.key_scale, slots, key, keep)
    value, value_scale = quantised.write(cache.value, cache.value_scale, slots, value, keep)
    return dataclasses.replace(
        cache,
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
def _truncate(cache: KVCache, limit: jax.Array) -> tuple[KVCache, jax.Array]:
    """The truncated cache, and which sequences it cannot serve, so that they have failed."""
    lengths = jnp.clip(limit, 0, cache.lengths)
    reset, shortened = lengths == 0, lengths < cache.lengths
    oldest_needed = jnp.maximum(lengths - ((cache.window or cache.capacity + 1) - 1), 0)
    lost = shortened & ~reset & (oldest_needed < cache.evicted)
    lost |= limit < 0
    dropped = storage.held_index(cache.lengths, cache.capacity) >= lengths[..., None]
    num_tokens = cache.num_tokens - (cache.valid & dropped).sum(-1, dtype=jnp.int32)
    truncated = dataclasses.replace(
        cache,
        valid=cache.valid & ~dropped,
        lengths=lengths,
        num_tokens=jnp.where(reset, 0, num_tokens),
        evicted=jnp.where(reset, 0, cache.evicted),
        trailing_padding=jnp.where(shortened, 0, cache.trailing_padding),
        overflowed=jnp.where(reset | shortened, lost, cache.overflowed),
    )
    return truncated, lost


def _adopt_sharding(cache: KVCache, key: jax.Array) -> KVCache:
    """Splits a replicated cache over the explicit mesh axes of the first keys that it is given."""
    sharding = storage.storage_sharding(key)
    if sharding is None or storage.storage_sharding(cache.key) is not None:
        return cache
    heads_first = _heads_first(sharding, cache.lengths.ndim)
    split = lambda x: storage.reshard(x, heads_first if is_per_token(x, key) else sharding)
    return jax.tree.map(split, cache)


def _heads_first[S: NamedSharding | None](sharding: S, batch_rank: int) -> S:
    """The sharding of per-token scales `[..., K, slots]`, from that of `[..., slots, K, D]`."""
    if sharding is None:
        return sharding
    spec = tuple(sharding.spec)
    return sharding.update(spec=PartitionSpec(*spec[:batch_rank], *spec[batch_rank + 1 :]))  # type: ignore[return-value]
