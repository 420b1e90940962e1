"""Everything that a layer does between its inputs and its output projection, for NNX and Linen."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from maskattn import masks
from maskattn._api.options import Options, Stored
from maskattn._base import checks as _checks
from maskattn._cache import addressing, view
from maskattn._cache import checks as cache_checks
from maskattn._cache.kv_cache import KVCache
from maskattn._layers import checks, heads
from maskattn._problem.coordinates import MAX_OFFSET
from maskattn._sharding import explicit

Heads = tuple[jax.Array, jax.Array, jax.Array]
"""Query, key and value, each `[..., length, heads, head_dim]`."""

Transform = Callable[[jax.Array], jax.Array]
Rope = Callable[[jax.Array, jax.Array], jax.Array]

_CACHE_OPTIONS = ("capacity", "dtype", "window", "key_scale", "value_scale", "sharding")


class Settings(Protocol):
    """The attributes that have one name and meaning in both layers."""

    precision: Any
    implementation: Any
    scale: Any
    softcap: float | None
    alibi_slopes: Any


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of one call that say which tokens there are, and which see which."""

    mask: Any
    bias: Any
    is_causal: bool
    query_offset: Any
    valid: Any
    input_positions: Any
    causal_step: bool

    def checked(self, query_shape: tuple[int, ...], key_length: int, decode: bool) -> "Call":
        """This call in normal form, for queries of `query_shape = [..., T]`."""
        causal_step = _checks.switch("causal_step", self.causal_step)
        paired = dict(valid=self.valid, input_positions=self.input_positions)
        paired["decode"] = (decode and causal_step) or None
        for name, given in paired.items():
            if given is not None and key_length != query_shape[-1]:
                raise ValueError(
                    f"{name} applies to queries and keys alike, so it needs as many of each, but"
                    f" got {query_shape[-1]} and {key_length}. For cross-attention, leave it out,"
                    " and hide padding with mask=masks.padding(query=..., key=...)."
                )
        if decode and self.query_offset is not None:
            raise ValueError(
                "query_offset must be None while decoding, where the cache sets it, but got"
                f" {self.query_offset!r}."
            )
        positions = self.input_positions
        return dataclasses.replace(
            self,
            is_causal=_checks.switch("is_causal", self.is_causal),
            valid=cache_checks.valid(self.valid, query_shape),
            input_positions=None if positions is None else checks.positions(positions, query_shape),
        )

    def blank_padding(self, x: jax.Array) -> jax.Array:
        """Zeroes an input's padding, where a NaN would reach the projections' gradients."""
        return x if self.valid is None else jnp.where(self.valid.real[..., None], x, 0)


def compute_dtype(dtype: DTypeLike | None, projected: Heads) -> jnp.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.result_type(*projected) if dtype is None else dtype)


def prepare(
    projected: Heads,
    call: Call,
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
        checks.unused_positions(call.input_positions)
    else:
        query_start, key_start = call.query_offset, None
        if query_start is not None:
            query_start = _checks.int32s("query_offset", query_start).clip(-MAX_OFFSET, MAX_OFFSET)
        if cache is not None:  # As for masks, the last query sits on the last key.
            key_start = cache.num_tokens
            query_start = key_start + (key.shape[-3] - query.shape[-3])
        query = _same_shape("rope", query, rope(query, _positions(query, call, query_start)))
        key = _same_shape("rope", key, rope(key, _positions(key, call, key_start)))
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def score_options(layer: Settings, sinks: jax.Array | None) -> Options:
    """The keywords of `dot_product_attention` that a layer's constructor sets."""
    scale, slopes = (
        x[...] if isinstance(x, nnx.Variable) else x for x in (layer.scale, layer.alibi_slopes)
    )
    return Options(
        implementation=layer.implementation,
        precision=layer.precision,
        scale=scale,
        softcap=layer.softcap,
        sinks=sinks,
        alibi_slopes=None if slopes is None else jnp.asarray(slopes, float),
    )


def attend(
    prepared: Heads, call: Call, cache: KVCache | None, options: Options, hooks: heads.WeightHooks
) -> tuple[jax.Array, KVCache | None]:
    """The output `[..., T, N, D]`, and the cache, if there is one, with this step added."""
    mask = checks.mask(call.mask)
    if cache is not None:
        output, cache = _decode(prepared, call, mask, cache, options, hooks)
        return checks.nan_where_additive(output, call.mask), cache
    query, key, value = prepared
    if call.valid is not None:
        mask = addressing.both(masks.padding(query=call.valid.real, key=call.valid.real), mask)
    options = dataclasses.replace(
        options, bias=call.bias, mask=mask, is_causal=call.is_causal, query_offset=call.query_offset
    )
    output = heads.attend(query, Stored(key, value), options, hooks)
    if call.valid is not None:
        output = cache_checks.nan_where_failed(output, call.valid.failed)
    return checks.nan_where_additive(output, call.mask), None


def create_cache(
    key_shape: tuple[int, ...], defaults: Mapping[str, Any], options: Mapping[str, Any]
) -> KVCache:
    """A cache for keys `[..., max_length, K, D]`. By default a rolling one is just its window."""
    for name in options:
        if name not in _CACHE_OPTIONS:
            raise TypeError(
                f"A layer's cache takes the options {', '.join(_CACHE_OPTIONS)}, but got {name!r}."
            )
    *batch, length, num_kv_heads, head_dim = key_shape
    if options.get("window") is not None:
        length = cache_checks.size("window", options["window"])
    given = {name: x for name, x in options.items() if x is not None}
    settings = {"capacity": length, **defaults, **given}
    return KVCache.create(batch, num_kv_heads=num_kv_heads, head_dim=head_dim, **settings)


def checked_cache(stored: Any) -> KVCache:
    if not isinstance(stored, KVCache):
        raise TypeError(
            f"The layer's cache must be a maskattn.KVCache, but got {type(stored).__name__}. To"
            " restore one from a checkpoint, give a fresh cache as the target."
        )
    return stored


def _decode(
    prepared: Heads,
    call: Call,
    mask: Any,
    cache: KVCache,
    options: Options,
    hooks: heads.WeightHooks,
) -> tuple[jax.Array, KVCache]:
    query, key, value = prepared
    valid = None if call.valid is None else call.valid.given
    source = appended = cache.append(key, value, valid=valid)
    length = query.shape[-3]
    if cache.window is not None and length > view.longest_step(cache):
        # The step has pushed out keys that its own first queries see.
        source = view.widened(cache, length).append(key, value, valid=valid)
    if (sow := hooks.sow) is not None:
        hooks = dataclasses.replace(hooks, sow=lambda weights: sow(weights[..., : source.capacity]))
    mask = addressing.both(masks.causal(), mask) if call.is_causal else mask
    output = view.attend(
        source,
        cache_checks.query(query, cache.key),
        dataclasses.replace(options, bias=call.bias, mask=mask),
        call.valid,
        call.causal_step,
        run=lambda *arguments: heads.attend(*arguments, hooks),
        in_order=hooks.any,
    )
    return output, appended


def _positions(x: jax.Array, call: Call, start: _checks.AnyArray | None) -> jax.Array:
    """The caller's positions, or else `start` plus the number of real tokens before each."""
    if call.input_positions is not None:
        return call.input_positions
    if call.valid is None:
        positions = jnp.broadcast_to(jnp.arange(x.shape[-3], dtype=jnp.int32), x.shape[:-2])
    else:
        real = explicit.whole_along(call.valid.real, -1).astype(jnp.int32)
        positions = jnp.cumsum(real, -1, dtype=jnp.int32) - real
    if start is None:
        return positions
    if not cache_checks.broadcasts(start.shape, x.shape[:-3]):
        raise ValueError(
            f"query_offset must be an int or have shape {x.shape[:-3]}, but got {start.shape}."
        )
    return positions + jnp.broadcast_to(start, x.shape[:-3])[..., None]


def _same_shape(name: str, given: jax.Array, result: Any) -> jax.Array:
    if (shape := getattr(result, "shape", type(result).__name__)) != given.shape:
        raise ValueError(f"{name} must return its input's shape, {given.shape}, but gave {shape}.")
    return result
