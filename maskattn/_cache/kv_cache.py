"""`KVCache`: checks each method's arguments, and calls `cache_state` or `cache_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.call import QUANTISED
from maskattn._api.options import AttentionOutput, Options, ScoreKeywords, Stats, check_keywords
from maskattn._base import checks, faults
from maskattn._cache import cache_attention, cache_checks, cache_state, quantised, storage


class KVCache(cache_state.CacheState):
    """The keys and values of a batch of sequences, each of its own length.

    An immutable pytree: `append` and `truncate` return a new cache, which XLA updates in place
    when the old one is donated. Make one with `create`. Every array starts with the batch axes, so
    `jax.tree.map(lambda x: x[order], cache)` reorders beams. The arrays are a checkpoint format.

    Attributes:
      key: `[..., slots, K, Dk]`, where `slots` is `capacity` rounded up to a multiple of 128.
      value: `[..., slots, K, Dv]`.
      valid: `[..., capacity]`, True where a slot holds a real token.
      lengths: `[...]`, the slots that each sequence has used, left padding included. In a rolling
        cache it counts past the capacity.
      num_tokens: `[...]`, the real tokens of each sequence, and so the position of its next one.
      evicted: `[...]`, how many slots a rolling cache has overwritten; 0 in a dense cache.
      trailing_padding: `[...]`, the padding after the last step's last real token, which aligns
        that step's queries with their slots. If earlier padding of the step took no slot, it is a
        negative code that also describes that padding.
      overflowed: `[...]`, True where a step did not fit or could not be stored, or `truncate`
        needed evicted tokens. Such a sequence takes no more tokens, and its output is NaN.
      key_scale: In FP8 or int8, the multiplier that dequantises `key`: `[..., K]` if `create` was
        given it, and otherwise `[..., K, slots]`. None in other dtypes.
      value_scale: The same for `value`.
      window: For a rolling cache, how many tokens a query sees, its own included. Static.
    """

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
          batch_shape: The batch size, or any number of batch axes.
          capacity: The most tokens that a sequence can hold, left padding included.
          num_kv_heads: `K`.
          head_dim: `Dk`.
          dtype: That of the keys and values, or `jnp.float8_e4m3fn` or `jnp.int8` to quantise them.
          value_head_dim: `Dv`, if it is not `Dk`.
          window: Makes a rolling cache. Each query sees itself and the `window - 1` tokens before
            it, the last `capacity` tokens are kept, and a sequence can grow to 2^31 - 1.
          key_scale: In FP8 or int8, the cache by default computes a scale for each token and head
            as it appends, and never saturates. Or give a positive scalar, `[K]` or `[..., K]`: keys
            are divided by it, and saturate at 448 times it in FP8 and 127 times in int8.
          value_scale: The same for the values.
          sharding: Of `[..., slots, K, D]`, by batch and head. The other arrays follow it.
        """
        batch = cache_checks.batch_shape(batch_shape)
        capacity = cache_checks.size("capacity", capacity)
        heads = cache_checks.size("num_kv_heads", num_kv_heads)
        key_dim = value_dim = cache_checks.size("head_dim", head_dim)
        if value_head_dim is not None:
            value_dim = cache_checks.size("value_head_dim", value_head_dim)
        if window is not None and (window := cache_checks.size("window", window)) > capacity:
            raise ValueError(f"window must be at most the capacity, {capacity}, but got {window}.")
        dtype, slots = cache_checks.storage_dtype(dtype), storage.num_slots(capacity)
        placement = cache_checks.sharding(sharding, len(batch))

        def zeros(tail: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            return storage.zeros(batch + tail, dtype, placement)

        def scale(name: str, given: ArrayLike | None) -> jax.Array | None:
            if given is None and dtype in QUANTISED:
                by_head = placement and storage.token_scale_sharding(placement, len(batch))
                return storage.zeros((*batch, heads, slots), jnp.float32, by_head)
            fixed = quantised.check_scale(name, given, dtype, heads, batch)
            # Adding to zeros gives the scale the batch's sharding.
            return None if fixed is None else zeros((1,), jnp.float32) + fixed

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
        """Returns the cache with a step of any number of tokens added to each sequence.

        Padding at either end of the step takes no slot, except for the left padding of an empty
        sequence: the slots of a left-padded prefill are its columns. Padding between two real
        tokens keeps its slot in a dense cache, and takes none in a rolling one.

        A step that does not fit writes nothing to that sequence, and sets its `overflowed`. So
        does a real token that is not finite in an int8 cache, which has no NaN.

        Args:
          key: `[..., T, K, Dk]`, in the cache's dtype, or in any for a quantised cache.
          value: `[..., T, K, Dv]`.
          valid: `[..., T]`, True or 1 for real tokens. By default all are real.

        Raises:
          ValueError: The step cannot be stored, and that does not depend on traced values.
        """
        quantised.require_scale(self.key, self.key_scale)
        key = cache_checks.step("key", key, self.key)
        length, shape = key.shape[-3], key.shape[:-2]
        value = cache_checks.step("value", value, self.value, length)
        if valid is None and self.window is None and length > self.capacity:
            raise ValueError(
                f"A step of {length} tokens cannot fit a cache whose capacity is {self.capacity}."
                " Create the cache with a larger capacity."
            )
        padding = cache_checks.padding(valid, shape)
        real = jnp.ones(shape, jnp.bool_) if padding.real is None else padding.real
        bad_tokens = [
            quantised.unstorable("key", key, self.key.dtype, real),
            quantised.unstorable("value", value, self.value.dtype, real),
            None if padding.failed is None else padding.failed[..., None],
        ]
        new = cache_state.append(cache_state.close_old_gaps(self), key, value, real, bad_tokens)
        full = lambda index, used: (
            f"The cache is full: sequence {index} has length {used}, the capacity is"
            f" {self.capacity}, and a step of {length} does not fit or an earlier one did not."
            " Create the cache with a larger capacity, or truncate that sequence."
            if self.window is None
            else f"Sequence {index} would pass {checks.INT32.max} slots, the most that a rolling"
            " cache counts, or an earlier step failed. Truncate it to 0."
        )
        return new.replace(overflowed=faults.raise_or_flag(new.overflowed, full, self.lengths))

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
        """Computes attention over the cache for the queries of the step last appended.

        Slots that hold no real token are always masked.

        Args:
          query: `[..., T, N, Dk]`, for that step's tokens, or for the last `T` of them. Its batch
            axes broadcast with the cache's.
          bias: Broadcasts to `[..., N, T, capacity]`. Its last axis addresses slots.
          mask: A `masks.Mask` or a boolean array. Its `i` and `j` count real tokens, and its arrays
            address slots. It is intersected with `masks.causal()` unless it contains that already,
            as `causal() | prefix(n)` does.
          valid: `[..., T]`, as given to `append`, to make the output 0 on padding. Real tokens do
            not need it, unless padding lay between them in a rolling cache.
          causal_step: False adds no causal mask, so the queries need not be the cache's last
            tokens, as in cross-attention.
          return_residual: Also returns the log-sum-exp.
          return_stats: Also returns `Stats`.
          **keywords: `scale`, `softcap`, `sinks`, `alibi_slopes`, `score`, `implementation`,
            `precision` and the dropout arguments, as in `dot_product_attention`.

        Returns:
          As `dot_product_attention`, but NaN for a sequence that has overflowed.
        """
        check_keywords("KVCache.attend", keywords, ScoreKeywords)
        options = Options(
            bias, mask, return_residual=return_residual, return_stats=return_stats, **keywords
        )
        query = cache_checks.step("query", query, self.key)
        batch = jnp.broadcast_shapes(query.shape[:-3], self.lengths.shape)
        padding = cache_checks.padding(valid, (*batch, query.shape[-3]))
        causal_step = checks.static_bool("causal_step", causal_step)
        return cache_attention.attend_step(self, query, options, padding, causal_step)

    def truncate(self, lengths: ArrayLike) -> KVCache:
        """Returns the cache with each sequence rolled back to at most `lengths` slots.

        A sequence that is shortened, or reset with a length of 0, is no longer `overflowed`. A
        rolling cache can go back `capacity - window + 1` tokens from the longest that it has been,
        or to 0; any further, and the sequence is `overflowed`.

        Args:
          lengths: An int or a per-batch array. A traced negative length sets `overflowed`.

        Raises:
          ValueError: A length that is not traced is negative, or needs evicted tokens.
        """
        limit, batch = checks.int32s("lengths", lengths, low=0), self.lengths.shape
        if not checks.broadcasts(shape := limit.shape, batch):
            raise ValueError(f"lengths must be a scalar or have shape {batch}, but got {shape}.")
        new_axes = range(len(batch) - limit.ndim)
        truncated, failed = cache_state.truncate(self, jnp.expand_dims(limit, new_axes))
        if isinstance(limit, jax.core.Tracer):  # For `checkify`. `int32s` has checked other values.
            negative = lambda _, x: f"lengths must be at least 0, got {x}"
            faults.raise_or_flag(limit < 0, negative, limit)
        if self.window is not None:
            message = lambda index: (
                f"lengths takes sequence {index} back to tokens that this rolling cache has"
                f" evicted. With capacity {self.capacity} and window {self.window} it can go back"
                f" {cache_state.longest_step(self)} from its longest, or to 0. Raise the capacity."
            )
            faults.raise_or_flag(failed, message)
        return truncated
