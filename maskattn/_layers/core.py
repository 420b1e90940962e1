"""Everything that a layer does between its inputs and its output projection, for NNX and Linen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import PrecisionLike
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options, Stored
from maskattn._base import checks as _checks
from maskattn._cache import addressing, view
from maskattn._cache import checks as cache_checks
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import checks, heads
from maskattn._problem.coordinates import MAX_OFFSET
from maskattn._problem.scores import Scores, as_scores
from maskattn._sharding import explicit

type Heads = tuple[jax.Array, jax.Array, jax.Array]  # Q, K and V, each `[..., length, heads, D]`.
type Transform = Callable[[jax.Array], jax.Array]
type Rope = Callable[[jax.Array, jax.Array], jax.Array]


class CacheOptions(TypedDict, total=False):
    """The keywords of `KVCache.create` that a layer leaves to its user, beside `dtype`."""

    capacity: int | None
    window: int | None
    key_scale: ArrayLike | None
    value_scale: ArrayLike | None
    sharding: NamedSharding | PartitionSpec | None


class Settings(Protocol):
    """The attributes that have one name and meaning in both layers."""

    precision: PrecisionLike
    implementation: Implementation
    scale: Any
    softcap: float | None
    alibi_slopes: Any
    score: Scores
    dropout_rate: float
    broadcast_dropout: bool


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """One call of a layer: which tokens there are, where they sit, and which see which."""

    options: Options
    valid: cache_checks.Valid | None
    positions: jax.Array | None
    causal_step: bool


def check_call(arguments: Mapping[str, Any], decode: bool) -> tuple[LayerCall, Heads]:
    """Checks the `locals()` of a layer's call. Returns also its inputs, with padding zeroed."""
    inputs = checks.inputs(arguments["inputs_q"], arguments["inputs_k"], arguments["inputs_v"])
    options, shape, keys = Options.among(arguments), inputs[0].shape[:-1], inputs[1].shape[-2]
    valid, positions = arguments["valid"], arguments["input_positions"]
    causal_step = _checks.switch("causal_step", arguments["causal_step"])
    paired = dict(valid=valid, input_positions=positions, decode=(decode and causal_step) or None)
    for name, given in paired.items():
        if given is not None and keys != shape[-1]:
            raise ValueError(
                f"{name} applies to queries and keys alike, so it needs as many of each, but"
                f" got {shape[-1]} and {keys}. For cross-attention, leave it out,"
                " and hide padding with mask=masks.padding(query=..., key=...)."
            )
    if decode and options.query_offset is not None:
        raise ValueError(
            "query_offset must be None while decoding, where the cache sets it, but got"
            f" {options.query_offset!r}."
        )
    _checks.switch("is_causal", options.is_causal)
    valid = cache_checks.valid(valid, shape)
    positions = None if positions is None else checks.positions(positions, shape)
    blank = lambda x: x if valid is None else jnp.where(valid.real[..., None], x, 0)
    # Zeroed, since a NaN in the padding would reach the projections' gradients.
    return LayerCall(options, valid, positions, causal_step), jax.tree.map(blank, inputs)


def compute_dtype(dtype: DTypeLike | None, projected: Heads) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.result_type(*projected) if dtype is None else dtype)


def prepare(
    projected: Heads,
    call: LayerCall,
    cache: KVCache | None,
    *,
    norms: tuple[Transform | None, Transform | None],
    rope: Rope | None,
    dtype: jnp.dtype,
) -> Heads:
    """Norm, then rope, then a cast to the compute dtype."""
    query, key, value = projected
    if cache is not None and key.shape[:-3] != cache.lengths.shape:
        raise ValueError(
            f"inputs_q has batch axes {key.shape[:-3]}, but the cache was made for"
            f" {cache.lengths.shape}."
        )
    if norms[0] is not None:
        query = _same_shape("query_norm", query, norms[0](query))
    if norms[1] is not None:
        key = _same_shape("key_norm", key, norms[1](key))
    if rope is None:
        checks.unused_positions(call.positions)
    else:
        query_start, key_start = call.options.query_offset, None
        if query_start is not None:
            query_start = _checks.int32s("query_offset", query_start).clip(-MAX_OFFSET, MAX_OFFSET)
        if cache is not None:  # As for masks, the last query sits on the last key.
            key_start = cache.num_tokens
            query_start = key_start + (key.shape[-3] - query.shape[-3])
        query = _same_shape("rope", query, rope(query, _positions(query, call, query_start)))
        key = _same_shape("rope", key, rope(key, _positions(key, call, key_start)))
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def options_of(
    layer: Settings, call: LayerCall, sinks: jax.Array | None, rng: jax.Array | None
) -> Options:
    """Adds what the layer's constructor has set to a call's options. `rng` turns dropout on."""
    value_of = lambda x: x[...] if isinstance(x, nnx.Variable) else x
    slopes = value_of(layer.alibi_slopes)
    return dataclasses.replace(
        call.options,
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
    hooks: heads.WeightHooks,
) -> tuple[jax.Array, KVCache | None]:
    """The output `[..., T, N, D]`, and the cache, if there is one, with this step added."""
    (query, key, value), valid, mask = prepared, call.valid, checks.mask(options.mask)
    if cache is None:
        if valid is not None:
            mask = addressing.both(masks.padding(query=valid.real, key=valid.real), mask)
        output = hooks.run(query, Stored(key, value), dataclasses.replace(options, mask=mask))
        output = cache_checks.nan_where_failed(output, None if valid is None else valid.failed)
        return checks.nan_where_additive(output, options.mask), None

    given, length = None if valid is None else valid.given, query.shape[-3]
    source = appended = cache.append(key, value, valid=given)
    if cache.window is not None and length > view.longest_step(cache):
        # The step has pushed out keys that its own first queries see.
        source = view.widened(cache, length).append(key, value, valid=given)
    if (sow := hooks.sow) is not None:
        hooks = dataclasses.replace(hooks, sow=lambda weights: sow(weights[..., : source.capacity]))
    mask = addressing.both(masks.causal(), mask) if options.is_causal else mask
    masked = dataclasses.replace(options, mask=mask, is_causal=False)
    query = cache_checks.step("query", query, cache.key)
    output = view.attend_to_cache(
        source, query, masked, valid, call.causal_step, run=hooks.run, in_order=hooks.any
    )
    return checks.nan_where_additive(output, options.mask), appended


def create_cache(
    key_shape: tuple[int, ...], defaults: Mapping[str, Any], options: Mapping[str, Any]
) -> KVCache:
    """A cache for keys `[..., max_length, K, D]`. By default a rolling one is just its window."""
    known = "dtype", *CacheOptions.__annotations__
    for name in options.keys() - known:
        raise TypeError(f"A layer's cache takes the options {', '.join(known)}, but got {name!r}.")
    *batch, length, num_kv_heads, head_dim = key_shape
    if options.get("window") is not None:
        length = cache_checks.size("window", options["window"])
    given = {name: x for name, x in options.items() if x is not None}
    settings = {"capacity": length, **defaults, **given}
    return KVCache.create(batch, num_kv_heads=num_kv_heads, head_dim=head_dim, **settings)


def checked_cache(stored: object) -> KVCache:
    if not isinstance(stored, KVCache):
        raise TypeError(
            f"The layer's cache must be a maskattn.KVCache, but got {type(stored).__name__}. To"
            " restore one from a checkpoint, give a fresh cache as the target."
        )
    return stored


def _positions(x: jax.Array, call: LayerCall, start: _checks.AnyArray | None) -> jax.Array:
    """The caller's positions, or else `start` plus the number of real tokens before each."""
    if call.positions is not None:
        return call.positions
    if call.valid is None:
        positions = jnp.broadcast_to(jnp.arange(x.shape[-3], dtype=jnp.int32), x.shape[:-2])
    else:
        real = explicit.whole_along(call.valid.real, -1).astype(jnp.int32)
        positions = jnp.cumsum(real, -1, dtype=jnp.int32) - real
    if start is None:
        return positions
    if not _checks.broadcasts(start.shape, x.shape[:-3]):
        raise ValueError(
            f"query_offset must be an int or have shape {x.shape[:-3]}, but got {start.shape}."
        )
    return positions + jnp.broadcast_to(start, x.shape[:-3])[..., None]


def _same_shape(name: str, given: jax.Array, result: Any) -> jax.Array:
    if (shape := getattr(result, "shape", type(result).__name__)) != given.shape:
        raise ValueError(f"{name} must return its input's shape, {given.shape}, but gave {shape}.")
    return result
