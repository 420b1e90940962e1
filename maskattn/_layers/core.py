"""Everything that a layer does between its inputs and its output projection, for NNX and Linen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypedDict

import jax
import jax.numpy as jnp
from flax.typing import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options, StoredKV
from maskattn._api.stats import Stats
from maskattn._base import checks
from maskattn._cache import cache_attention, cache_checks, cache_masks, storage
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import constant_mask, layer_checks, weight_hooks
from maskattn._problem.coordinates import MAX_OFFSET
from maskattn._problem.scores import Scores, as_scores, value_of
from maskattn._problem.sequences import SequenceInfo
from maskattn._sharding import explicit

# Q, K and V, each `[..., length, heads, D]`, or those of them that a call projects.
type Heads = tuple[jax.Array, ...]
type Transform = Callable[[jax.Array], jax.Array]
type Norms = tuple[Transform | None, Transform | None, Transform | None]  # Of Q, K and V.
type Rope = Callable[[jax.Array, jax.Array], jax.Array]


class StorageOptions(TypedDict, total=False):
    """The keywords of `KVCache.create` that `project_kv` leaves to its user, beside `dtype`."""

    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    sharding: NamedSharding | PartitionSpec | None


class CacheOptions(StorageOptions, total=False):
    """The same for a layer's own cache."""

    capacity: int | None
    window: int | None


class Settings(Protocol):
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


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One call of a layer: which tokens there are, where they sit, and which see which."""

    options: Options
    valid: cache_checks.Valid | None
    query_positions: jax.Array | None  # `input_positions`, with the batch axes of `inputs_q`.
    key_positions: jax.Array | None  # The same with those of `inputs_k`.
    causal_step: bool
    memory: KVCache | None  # What `project_kv` returned, if that came as `inputs_k`.


def check_call(
    given_inputs: tuple[object, object, object],
    options: Options,
    valid: Any,
    positions: object,
    causal_step: object,
    *,
    decode: bool,
    has_cache: bool,
) -> tuple[LayerCall, Heads]:
    """Checks the arguments of a layer's call. Returns also its inputs, with padding zeroed.

    Linen's `init` decodes, and has no cache yet.
    """
    x_q, x_k, x_v = given_inputs
    memory = layer_checks.memory(x_k, x_v)
    inputs = (
        layer_checks.inputs(x_q, x_k, x_v)
        if memory is None
        else layer_checks.inputs(x_q, None, None)[:1]
    )
    shape, keys = inputs[0].shape[:-1], inputs[-1].shape[-2]
    causal_step = checks.static_bool("causal_step", causal_step)
    paired = dict(
        valid=valid, input_positions=positions, decode=(has_cache and causal_step) or None
    )
    for name, given in paired.items():
        if given is not None and keys != shape[-1]:
            raise ValueError(
                f"{name} applies to queries and keys alike, so it needs as many of each, but"
                f" got {shape[-1]} and {keys}. For cross-attention, leave it out,"
                " and hide padding with mask=masks.padding(query=..., key=...)."
            )
    if valid is not None and not decode and memory is None and not (x_k is None or x_k is x_q):
        raise ValueError(
            "valid is ambiguous with an inputs_k that is not inputs_q: it could mark the queries,"
            " the keys or both. For cross-attention, pass mask=masks.padding(query=..., key=...),"
            " or inputs_k=layer.project_kv(..., valid=...). For self-attention, pass"
            " mask=masks.padding(valid), or leave inputs_k out."
        )
    if has_cache and options.query_offset is not None:
        raise ValueError(
            "query_offset must be None while decoding, where the cache sets it, but got"
            f" {options.query_offset!r}."
        )
    checks.static_bool("is_causal", options.is_causal)
    valid = cache_checks.valid(valid, shape)
    at_q, at_k = (
        None if positions is None else layer_checks.positions(positions, x.shape[:-1])
        for x in (inputs[0], inputs[-1])
    )
    return LayerCall(options, valid, at_q, at_k, causal_step, memory), _blank(inputs, valid)


def check_kv(inputs_k: object, inputs_v: object, valid: object) -> Heads:
    """Checks the arguments of `project_kv`. Returns its inputs, with padding zeroed."""
    key = checks.array("inputs_k", inputs_k)
    if key.ndim < 2:
        raise ValueError(f"inputs_k must have shape [..., S, features], but got {key.shape}.")
    inputs = layer_checks.inputs(key, key, inputs_v)[1:]
    return _blank(inputs, cache_checks.valid(valid, key.shape[:-1]))


def store_kv(
    projected: Heads,
    valid: ArrayLike | None,
    options: Mapping[str, Any],
    *,
    norms: Norms,
    rope: Rope | None,
    dtype: jnp.dtype,
) -> KVCache:
    """A cache of K and V as `prepare` would leave them, in which token `s` has slot `s`."""
    key, value = projected
    _require_known("project_kv", options, StorageOptions)
    key, value = _normed("key_norm", norms[1], key), _normed("value_norm", norms[2], value)
    if rope is not None:
        flags = cache_checks.valid(valid, key.shape[:-2])
        key = _same_shape("rope", key, rope(key, _real_before(key, flags)))
    capacity = 1 if key.shape[-3] == 0 else key.shape[-3]
    defaults = dict(dtype=dtype, sharding=storage.storage_sharding(key), capacity=capacity)
    cache = create_cache(key.shape, value.shape[-1], defaults, options)
    return cache.append(key.astype(dtype), value.astype(dtype), valid=valid)


def compute_dtype(
    dtype: DTypeLike | None, projected: Heads, memory: KVCache | None = None
) -> jnp.dtype:
    if memory is not None and memory.key_scale is None:
        projected = *projected, memory.key
    return jax.dtypes.canonicalize_dtype(jnp.result_type(*projected) if dtype is None else dtype)


def prepare(
    projected: Heads,
    call: LayerCall,
    cache: KVCache | None,
    *,
    norms: Norms,
    rope: Rope | None,
    dtype: jnp.dtype,
) -> Heads:
    """Norm, then rope, then a cast to the compute dtype."""
    query, batch = projected[0], projected[0].shape[:-3]
    if cache is not None and batch != cache.lengths.shape:
        raise ValueError(
            f"inputs_q has batch axes {batch}, but the cache was made for {cache.lengths.shape}."
        )
    if call.memory is not None and checks.common_batch(batch, call.memory.lengths.shape) is None:
        raise ValueError(
            f"inputs_q has batch axes {batch}, but the cache was made for"
            f" {call.memory.lengths.shape}. They must be as many, each of equal size or 1: for"
            " queries [batch, beams, T, features], pass encoded[:, None] to project_kv."
        )
    query = _normed("query_norm", norms[0], query)
    if rope is None:
        layer_checks.unused_positions(call.query_positions)
    else:
        start = call.options.query_offset
        keys = projected[1].shape[-3] if call.memory is None else call.memory.capacity
        if start is not None:
            start = checks.int32s("query_offset", start).clip(-MAX_OFFSET, MAX_OFFSET)
        elif cache is None and call.query_positions is None and query.shape[-3] != keys:
            raise ValueError(
                f"rope is ambiguous with {query.shape[-3]} queries and {keys} keys. Pass"
                " query_offset, the first query's position: 0 for a whole sequence, or in a"
                " decoding loop the number of tokens before this step."
            )
        if cache is not None:  # As for masks, the last query sits on the last key.
            start = cache.num_tokens + (projected[1].shape[-3] - query.shape[-3])
        positions = _positions(query, call.query_positions, call.valid, start)
        query = _same_shape("rope", query, rope(query, positions))
    if call.memory is not None:
        return (query.astype(dtype),)
    key = _normed("key_norm", norms[1], projected[1])
    value = _normed("value_norm", norms[2], projected[2])
    if rope is not None:
        held = None if cache is None else cache.num_tokens
        key = _same_shape(
            "rope", key, rope(key, _positions(key, call.key_positions, call.valid, held))
        )
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def options_of(
    layer: Settings, call: LayerCall, sinks: jax.Array | None, rng: jax.Array | None
) -> Options:
    """Adds what the layer's constructor has set to a call's options. `rng` turns dropout on."""
    slopes = value_of(layer.alibi_slopes)
    # The masks are joined first, so that a step adds `causal()` only if neither of them names it.
    own, mask = constant_mask.thawed(layer.mask), layer_checks.mask(call.options.mask)
    return dataclasses.replace(
        call.options,
        mask=mask if own is None else cache_masks.both(own, mask),
        implementation=layer.implementation,
        precision=layer.precision,
        scale=value_of(layer.scale),
        softcap=layer.softcap,
        score=as_scores(layer.score) + as_scores(call.options.score),
        sinks=sinks,
        alibi_slopes=None if slopes is None else jnp.asarray(slopes, float),
        dropout_rate=0.0 if rng is None else layer.dropout_rate,
        dropout_rng=rng,
        broadcast_dropout=rng is not None and layer.broadcast_dropout,
    )


def run(
    prepared: Heads,
    call: LayerCall,
    cache: KVCache | None,
    options: Options,
    hooks: weight_hooks.WeightHooks,
    sow_stats: Callable[[Stats], object] | None,
) -> tuple[jax.Array, KVCache | None]:
    """The output `[..., T, N, D]`, and the cache, if there is one, with this step added."""
    options = dataclasses.replace(options, return_stats=sow_stats is not None)
    output, cache = _attend(prepared, call, cache, options, hooks)
    if sow_stats is not None:
        output, stats = output
        sow_stats(stats)
    return output, cache


def _attend(
    prepared: Heads,
    call: LayerCall,
    cache: KVCache | None,
    options: Options,
    hooks: weight_hooks.WeightHooks,
) -> tuple[Any, KVCache | None]:
    query, valid, mask = prepared[0], call.valid, options.mask
    if call.memory is not None:
        query = cache_checks.step("query", query, call.memory.key)
        run = _sowing(hooks, call.memory).run
        output = cache_attention.attend_to_projected(
            call.memory, query, options, valid, run=run, in_order=hooks.any
        )
        return layer_checks.nan_where_additive(output, call.options.mask), None

    _, key, value = prepared
    if cache is None:
        masked, failed = options, None
        if valid is not None:
            mask, failed = cache_masks.both(masks.padding(valid.real), mask), valid.failed
            sequences = SequenceInfo(
                valid.real, valid.real, slots_aligned=options.query_offset is None
            )
            masked = dataclasses.replace(options, mask=mask, sequences=sequences)
        output = cache_checks.nan_where_failed(
            hooks.run(query, StoredKV(key, value), masked), failed
        )
        return layer_checks.nan_where_additive(output, call.options.mask), None

    given, length = None if valid is None else valid.given, query.shape[-3]
    source = appended = cache.append(key, value, valid=given)
    if cache.window is not None and length > cache_attention.longest_step(cache):
        # The step has pushed out keys that its own first queries see.
        source = cache_attention.widened(cache, length).append(key, value, valid=given)
    hooks = _sowing(hooks, source)
    mask = cache_masks.both(masks.causal(), mask) if options.is_causal else mask
    masked = dataclasses.replace(options, mask=mask, is_causal=False)
    query = cache_checks.step("query", query, cache.key)
    output = cache_attention.attend_to_cache(
        source,
        query,
        masked,
        valid,
        call.causal_step,
        run=hooks.run,
        in_order=hooks.any,
        just_appended=True,
    )
    return layer_checks.nan_where_additive(output, call.options.mask), appended


def _sowing(hooks: weight_hooks.WeightHooks, cache: KVCache) -> weight_hooks.WeightHooks:
    """Hooks that sow the weights of a cache's capacity, and not of all its storage."""
    if (sow := hooks.sow) is None:
        return hooks
    return dataclasses.replace(hooks, sow=lambda weights: sow(weights[..., : cache.capacity]))


def create_cache(
    key_shape: tuple[int, ...],
    value_dim: int,
    defaults: Mapping[str, Any],
    options: Mapping[str, Any],
) -> KVCache:
    """A cache for keys `[..., max_length, K, D]`. By default a rolling one is just its window."""
    _require_known("A layer's cache", options, CacheOptions)
    *batch, length, num_kv_heads, head_dim = key_shape
    if options.get("window") is not None:
        length = cache_checks.size("window", options["window"])
    given = {name: x for name, x in options.items() if x is not None}
    settings = {"capacity": length, "value_head_dim": value_dim, **defaults, **given}
    return KVCache.create(batch, num_kv_heads=num_kv_heads, head_dim=head_dim, **settings)


def checked_cache(stored: object) -> KVCache:
    if not isinstance(stored, KVCache):
        raise TypeError(
            f"The layer's cache must be a maskattn.KVCache, but got {type(stored).__name__}. To"
            " restore one from a checkpoint, give a fresh cache as the target."
        )
    return stored


def _require_known(who: str, options: Mapping[str, Any], listed: type) -> None:
    known = "dtype", *listed.__annotations__
    for name in options.keys() - known:
        raise TypeError(f"{who} takes the options {', '.join(known)}, but got {name!r}.")


def _blank(inputs: Heads, valid: cache_checks.Valid | None) -> Heads:
    """Zeroes padding, since a NaN there would reach the projections' gradients."""
    return tuple(x if valid is None else jnp.where(valid.real[..., None], x, 0) for x in inputs)


def _normed(name: str, norm: Transform | None, x: jax.Array) -> jax.Array:
    return x if norm is None else _same_shape(name, x, norm(x))


def _real_before(x: jax.Array, valid: cache_checks.Valid | None) -> jax.Array:
    """`[..., T]`: how many real tokens come before each of `x [..., T, heads, D]`."""
    if valid is None:
        return jnp.broadcast_to(jnp.arange(x.shape[-3], dtype=jnp.int32), x.shape[:-2])
    real = explicit.unshard_axis(valid.real, -1).astype(jnp.int32)
    return jnp.cumsum(real, -1, dtype=jnp.int32) - real


def _positions(
    x: jax.Array,
    given: jax.Array | None,
    valid: cache_checks.Valid | None,
    start: checks.AnyArray | None,
) -> jax.Array:
    """The caller's positions, or else `start` plus the number of real tokens before each."""
    if given is not None:
        return given
    positions = _real_before(x, valid)
    if start is None:
        return positions
    if not checks.broadcasts(start.shape, x.shape[:-3]):
        raise ValueError(
            f"query_offset must be an int or have shape {x.shape[:-3]}, but got {start.shape}."
        )
    return positions + jnp.broadcast_to(start, x.shape[:-3])[..., None]


def _same_shape(name: str, given: jax.Array, result: Any) -> jax.Array:
    if (shape := getattr(result, "shape", type(result).__name__)) != given.shape:
        raise ValueError(f"{name} must return its input's shape, {given.shape}, but gave {shape}.")
    return result
