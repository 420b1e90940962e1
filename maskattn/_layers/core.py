"""What the NNX and Linen layers share. A layer's call runs:

call = check_call(...)
projected = the layer's Q, K and V projections of call.inputs
heads = prepare(projected, ...)      norms, RoPE, cast
output, cache = attend(heads, ...)   append to the cache if decoding, then attention
the layer's output projection
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options, StoredKV
from maskattn._base import checks
from maskattn._base.arrays import Shape
from maskattn._cache import cache_attention, cache_checks, cache_state, storage
from maskattn._cache.cache_checks import Padding
from maskattn._cache.cache_masks import intersect
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import constant_mask, layer_checks
from maskattn._layers.weight_hooks import Hooks
from maskattn._problem.coordinates import MAX_OFFSET
from maskattn._problem.scores import Scores, as_scores, value_of
from maskattn._problem.sequences import SequenceInfo
from maskattn._sharding import explicit

type QKV = dict[str, jax.Array]  # Some or all of "query", "key" and "value".
type Transform = Callable[[jax.Array], jax.Array]
type Rope = Callable[[jax.Array, jax.Array], jax.Array]


class StorageOptions(TypedDict, total=False):
    """The keywords of `KVCache.create` that `project_kv` takes, beside `dtype`."""

    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    sharding: NamedSharding | PartitionSpec | None


class CacheOptions(StorageOptions, total=False):
    """The keywords of `KVCache.create` that a decoding cache takes, beside `dtype`."""

    capacity: int | None
    window: int | None


class Layer(Protocol):
    """The attributes that have one name and meaning in both layers."""

    precision: PrecisionLike
    implementation: Implementation
    scale: Any
    softcap: float | None
    alibi_slopes: Any
    score: Scores
    mask: Any
    dropout_rate: float
    broadcast_dropout: bool


class HeadTransforms(NamedTuple):
    """What a layer applies to its projected Q, K and V."""

    norms: Mapping[str, Transform | None]
    rope: Rope | None

    def apply(self, projected: QKV, positions: QKV, dtype: jnp.dtype) -> QKV:
        """The norm, then RoPE on the inputs that `positions` names, then a cast."""
        heads = {}
        for name, x in projected.items():
            if (norm := self.norms[name]) is not None:
                x = _same_shape(f"{name}_norm", x, norm(x))
            if self.rope is not None and name in positions:
                x = _same_shape("rope", x, self.rope(x, positions[name]))
            heads[name] = x.astype(dtype)
        return heads


class LayerCall(NamedTuple):
    """The checked arguments of a layer's call."""

    inputs: QKV  # With padding zeroed. Only "query" if there is an `encoder_kv`.
    options: Options
    padding: Padding
    positions: QKV  # `input_positions`, broadcast for "query" and "key". Empty if not given.
    causal_step: bool
    encoder_kv: KVCache | None  # What `project_kv` returned, if that came as `inputs_k`.


def check_call(
    given_inputs: tuple[object, object, object],
    options: Options,
    valid: object,
    input_positions: object,
    causal_step: object,
    *,
    decode: bool,
    has_cache: bool,
) -> LayerCall:
    """Checks a call's arguments. Only Linen's `init` has `decode` without `has_cache`."""
    inputs_q, inputs_k, _ = given_inputs
    inputs, encoder_kv = layer_checks.inputs(*given_inputs)
    shape, keys = inputs["query"].shape[:-1], inputs.get("key", inputs["query"]).shape[-2]
    causal_step = checks.static_bool("causal_step", causal_step)
    paired = dict(valid=valid, input_positions=input_positions)
    for name, given in dict(paired, decode=(has_cache and causal_step) or None).items():
        if given is not None and keys != shape[-1]:
            raise ValueError(
                f"{name} applies to queries and keys alike, so it needs as many of each, but"
                f" got {shape[-1]} and {keys}. For cross-attention, leave it out,"
                " and hide padding with mask=masks.padding(query=..., key=...)."
            )
    has_other_keys = encoder_kv is None and inputs_k is not None and inputs_k is not inputs_q
    if valid is not None and has_other_keys and not decode:
        raise ValueError(
            "valid is ambiguous with an inputs_k that is not inputs_q: it could mark the queries,"
            " the keys or both. For cross-attention, pass mask=masks.padding(query=..., key=...),"
            " or inputs_k=layer.project_kv(..., valid=...). For self-attention, pass"
            " mask=masks.padding(valid), or leave inputs_k out."
        )
    if has_cache and (offset := options.query_offset) is not None:
        raise ValueError(
            f"query_offset must be None while decoding, where the cache sets it, got {offset!r}."
        )
    checks.static_bool("is_causal", options.is_causal)
    padding = cache_checks.padding(valid, shape)
    rotated = [] if input_positions is None else [name for name in inputs if name != "value"]
    positions = {x: layer_checks.positions(input_positions, inputs[x].shape[:-1]) for x in rotated}
    inputs = _zero_padding(inputs, padding)
    return LayerCall(inputs, options, padding, positions, causal_step, encoder_kv)


def compute_dtype(
    dtype: DTypeLike | None, qkv: QKV, encoder_kv: KVCache | None = None
) -> jnp.dtype:
    """`dtype`, or by default the common dtype of Q, K and V, apart from any that are quantised."""
    if encoder_kv is not None and encoder_kv.key_scale is None:
        qkv = dict(qkv, key=encoder_kv.key)
    return jax.dtypes.canonicalize_dtype(jnp.result_type(*qkv.values()) if dtype is None else dtype)


def prepare(
    projected: QKV,
    call: LayerCall,
    cache: KVCache | None,
    transforms: HeadTransforms,
    dtype: jnp.dtype,
) -> QKV:
    """Applies `transforms` at the positions of this call's tokens."""
    *batch, queries, _, _ = projected["query"].shape
    layer_checks.cache_batch(tuple(batch), cache, call.encoder_kv)
    if transforms.rope is None:
        layer_checks.no_positions(call.positions or None)
        return transforms.apply(projected, {}, dtype)
    keys = projected["key"].shape[-3] if call.encoder_kv is None else call.encoder_kv.capacity
    query_start, key_start = call.options.query_offset, None
    if cache is not None:  # As for masks, the last query sits on the last key.
        query_start, key_start = cache.num_tokens + (keys - queries), cache.num_tokens
    elif query_start is not None:
        query_start = checks.int32s("query_offset", query_start).clip(-MAX_OFFSET, MAX_OFFSET)
    elif not call.positions and queries != keys:
        raise ValueError(
            f"rope is ambiguous with {queries} queries and {keys} keys. Pass query_offset, the"
            " first query's position: 0 for a whole sequence, or in a decoding loop the number of"
            " tokens before this step."
        )
    positions = call.positions or {
        name: _default_positions(projected[name], call.padding, start)
        for name, start in dict(query=query_start, key=key_start).items()
        if name in projected
    }
    return transforms.apply(projected, positions, dtype)


def attention_options(
    layer: Layer, call: LayerCall, sinks: jax.Array | None, dropout_rng: jax.Array | None
) -> Options:
    """The call's options, with the layer's settings added. Dropout needs `dropout_rng`."""
    slopes = value_of(layer.alibi_slopes)
    # The masks are joined first, so that a step adds `causal()` only if neither contains it.
    layer_mask, mask = constant_mask.thaw(layer.mask), layer_checks.mask(call.options.mask)
    return dataclasses.replace(
        call.options,
        mask=mask if layer_mask is None else intersect(layer_mask, mask),
        implementation=layer.implementation,
        precision=layer.precision,
        scale=value_of(layer.scale),
        softcap=layer.softcap,
        score=as_scores(layer.score) + as_scores(call.options.score),
        sinks=sinks,
        alibi_slopes=None if slopes is None else jnp.asarray(slopes, float),
        dropout_rate=0.0 if dropout_rng is None else layer.dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=dropout_rng is not None and layer.broadcast_dropout,
    )


def attend(
    heads: QKV, call: LayerCall, cache: KVCache | None, options: Options, hooks: Hooks
) -> tuple[jax.Array, KVCache | None]:
    """The output `[..., T, N, Dv]`, and `cache`, if given, with this step appended."""
    query, padding = heads["query"], call.padding
    result: Any
    options = dataclasses.replace(options, return_stats=hooks.sow_stats)
    with_weights = hooks.run if hooks.needs_weights else None
    if (encoder_kv := call.encoder_kv) is not None:
        query = cache_checks.step("query", query, encoder_kv.key)
        result = cache_attention.attend_encoder(encoder_kv, query, options, padding, with_weights)
    elif cache is None:
        if (real := padding.real) is not None:
            mask = intersect(masks.padding(real), options.mask)
            sequences = SequenceInfo(real, real, slots_aligned=options.query_offset is None)
            options = dataclasses.replace(options, mask=mask, sequences=sequences)
        result = hooks.run(query, StoredKV(heads["key"], heads["value"]), options)
        result = cache_checks.nan_where_failed(result, padding.failed)
    else:
        append = lambda cache: cache.append(heads["key"], heads["value"], valid=padding.valid)
        before, cache = cache, append(cache)
        source, length = cache, query.shape[-3]
        if before.window is not None and length > cache_state.longest_step(before):
            # The step has evicted keys that its first queries see, so attend over a wider copy.
            source = append(cache_state.widen(before, length))
        joined = intersect(masks.causal(), options.mask) if options.is_causal else options.mask
        options = dataclasses.replace(options, mask=joined, is_causal=False)
        query = cache_checks.step("query", query, before.key)
        result = cache_attention.attend_step(
            source, query, options, padding, call.causal_step, with_weights, just_appended=True
        )
    result = layer_checks.nan_where_additive(result, call.options.mask)
    if hooks.sow_stats:
        result, stats = result
        hooks.sow("attention_stats", stats)
    return result, cache


def project_kv(
    given_inputs: tuple[object, object],
    valid: object,
    options: Mapping[str, Any],
    project: Callable[[QKV], QKV],
    transforms: HeadTransforms,
    dtype: DTypeLike | None,
) -> KVCache:
    """A layer's `project_kv`. `project` and `dtype` are the layer's projections and dtype."""
    inputs_k = checks.array("inputs_k", given_inputs[0])
    if inputs_k.ndim < 2:
        raise ValueError(f"inputs_k must have shape [..., S, features], but got {inputs_k.shape}.")
    inputs, _ = layer_checks.inputs(inputs_k, inputs_k, given_inputs[1])
    del inputs["query"]
    padding = cache_checks.padding(valid, inputs_k.shape[:-1])
    _check_options("project_kv", options, StorageOptions)
    projected = project(_zero_padding(inputs, padding))
    has_rope = transforms.rope is not None
    positions = dict(key=_default_positions(projected["key"], padding)) if has_rope else {}
    key, value = transforms.apply(projected, positions, compute_dtype(dtype, projected)).values()
    capacity = 1 if key.shape[-3] == 0 else key.shape[-3]
    cache = cache_like(key, value, dict(options, capacity=capacity))
    return cache.append(key, value, valid=padding.valid)


def cache_like(key: jax.Array, value: jax.Array, options: Mapping[str, Any]) -> KVCache:
    """An empty cache that by default has the length, dtype and sharding of `key`."""
    defaults = dict(dtype=key.dtype, sharding=storage.kv_sharding(key))
    return create_cache(key.shape, value.shape[-1], defaults, options)


def create_cache(
    key_shape: Shape, value_dim: int, defaults: Mapping[str, Any], options: Mapping[str, Any]
) -> KVCache:
    """An empty cache for keys `[..., length, K, D]`. Non-None `options` override `defaults`."""
    _check_options("A layer's cache", options, CacheOptions)
    *batch, length, num_kv_heads, head_dim = key_shape
    given = {name: x for name, x in options.items() if x is not None}
    capacity = cache_checks.size("window", given["window"]) if "window" in given else length
    settings = {"capacity": capacity, "value_head_dim": value_dim, **defaults, **given}
    return KVCache.create(batch, num_kv_heads=num_kv_heads, head_dim=head_dim, **settings)


def _check_options(function: str, options: Mapping[str, Any], listed: type) -> None:
    known = "dtype", *listed.__annotations__
    for name in options.keys() - known:
        raise TypeError(f"{function} takes the options {', '.join(known)}, but got {name!r}.")


def _zero_padding(inputs: QKV, padding: Padding) -> QKV:
    """A NaN in padding would otherwise reach the projections' gradients."""
    if (real := padding.real) is None:
        return inputs
    return {name: jnp.where(real[..., None], x, 0) for name, x in inputs.items()}


def _default_positions(x: jax.Array, padding: Padding, start: Any = None) -> jax.Array:
    """`[..., T]`: `start` plus the number of real tokens before each of `x [..., T, heads, D]`."""
    batch, length = x.shape[:-3], x.shape[-3]
    if padding.real is None:
        positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), x.shape[:-2])
    else:
        real = explicit.unshard_axis(padding.real, -1).astype(jnp.int32)
        positions = jnp.cumsum(real, -1, dtype=jnp.int32) - real
    if start is None:
        return positions
    if not checks.broadcasts(start.shape, batch):
        raise ValueError(f"query_offset must be an int or have shape {batch}, got {start.shape}.")
    return positions + jnp.broadcast_to(start, batch)[..., None]


def _same_shape(name: str, given: jax.Array, result: Any) -> jax.Array:
    if (shape := getattr(result, "shape", type(result).__name__)) != given.shape:
        raise ValueError(f"{name} must return its input's shape, {given.shape}, but gave {shape}.")
    return result
