"""Checks of the arguments that both layers take."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jax.typing import DTypeLike

from maskattn import masks
from maskattn._api.call import is_per_token
from maskattn._base import checks, faults
from maskattn._cache import cache_checks
from maskattn._cache.kv_cache import KVCache

PROJECTIONS = "query", "key", "value", "out"


def head_dim(qkv_features: int, num_heads: int, num_kv_heads: int | None) -> int:
    heads = cache_checks.size("num_heads", num_heads)
    width = cache_checks.size("qkv_features", qkv_features)
    if num_kv_heads is not None and heads % cache_checks.size("num_kv_heads", num_kv_heads):
        raise ValueError(f"num_kv_heads must divide num_heads, {heads}, but got {num_kv_heads}.")
    if width % heads:
        raise ValueError(f"qkv_features must be divisible by num_heads, {heads}, but is {width}.")
    return width // heads


def sizes(**given: int | None) -> None:
    for name, size in given.items():
        if size is not None:
            cache_checks.size(name, size)


def dtypes(**given: DTypeLike | None) -> None:
    for name, dtype in given.items():
        with contextlib.suppress(TypeError):
            if dtype is None or jnp.issubdtype(dtype, jnp.floating):
                continue
        raise TypeError(f"{name} must be a floating-point dtype, but got {dtype!r}.")


def use_bias(given: object) -> bool | tuple[str, ...]:
    """A flag, or the names of the projections that have a bias, in their usual order."""
    if isinstance(given, str | Mapping):
        raise TypeError(
            f"use_bias must be a bool or a tuple of names from {PROJECTIONS}, but got {given!r}."
        )
    if not isinstance(given, tuple | list | set | frozenset):
        return given is not None and checks.static_bool("use_bias", given)
    for name in (name for name in given if name not in PROJECTIONS):
        raise ValueError(f"use_bias may name only {PROJECTIONS}, but got {name!r}.")
    return tuple(name for name in PROJECTIONS if name in given)


def has_bias(use_bias: Any, projection: str) -> bool:
    return projection in use_bias if isinstance(use_bias, tuple) else bool(use_bias)


def transforms(
    normalize_qk: bool, query_norm: Any, key_norm: Any, value_norm: Any, rope: Any
) -> None:
    given = dict(query_norm=query_norm, key_norm=key_norm, value_norm=value_norm, rope=rope)
    for name, fn in given.items():
        if fn is not None and (not callable(fn) or isinstance(fn, type)):
            raise TypeError(f"{name} must be a module instance or a function, but got {fn!r}.")
    if normalize_qk and (query_norm is not None or key_norm is not None):
        raise ValueError(
            "Got normalize_qk=True as well as query_norm or key_norm, which would normalise twice."
            " Pass one or the other."
        )


def constant(name: str, value: object, shape: tuple[int, ...]) -> Any:
    """Concrete values as Python floats, which hash and stay out of the checkpoint."""
    if value is None:
        return None
    value = checks.array(name, value)
    if value.shape != shape or value.dtype == bool or jnp.iscomplexobj(value):
        wanted = f"{shape[0]} real numbers, one per head" if shape else "a real number"
        raise ValueError(f"{name} must be {wanted}, but got {value.dtype}{list(value.shape)}.")
    if (values := checks.concrete(value)) is None:
        return value
    return tuple(map(float, values)) if shape else float(values)


def cache_options(given: object) -> FrozenDict[str, object]:
    """The options in a form that hashes, unless a value is traced."""
    if not isinstance(given, Mapping):
        raise TypeError(f"cache_options must be a dict, but got {given!r}.")

    def frozen(x: object) -> object:
        if isinstance(x, np.ndarray | jax.Array) and (values := checks.concrete(x)) is not None:
            x = values.tolist()
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    return FrozenDict({name: frozen(x) for name, x in given.items()})


def inputs(inputs_q: Any, inputs_k: Any, inputs_v: Any) -> tuple[dict[str, Any], KVCache | None]:
    """The inputs to project, with Flax's defaults, and `inputs_k` if it is already projected."""
    query = checks.array("inputs_q", inputs_q)
    if query.ndim < 2:
        raise ValueError(f"inputs_q must have shape [..., T, features], but got {query.shape}.")
    if isinstance(inputs_k, KVCache):
        if inputs_v is not None:
            raise ValueError("inputs_k is a KVCache, which has the values too. Leave inputs_v out.")
        if inputs_k.window is not None:
            raise ValueError(
                "A KVCache as inputs_k must be one that project_kv returned, but got a rolling one,"
                f" with window={inputs_k.window}."
            )
        return dict(query=query), inputs_k
    if inputs_k is None and inputs_v is not None:
        raise ValueError("Got inputs_v without inputs_k. Pass an array for both as inputs_k.")
    key = query if inputs_k is None else checks.array("inputs_k", inputs_k)
    value = key if inputs_v is None else checks.array("inputs_v", inputs_v)
    if key.ndim != query.ndim or checks.common_batch(query.shape[:-2], key.shape[:-2]) is None:
        raise ValueError(
            f"inputs_k must have shape [..., S, features], with the batch axes of inputs_q"
            f" {query.shape}, each of equal size or 1, but got {key.shape}."
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"inputs_v must have the batch axes and length of inputs_k {key.shape}, but got"
            f" {value.shape}. If it is a mask, pass it as mask=."
        )
    return dict(query=query, key=key, value=value), None


def encoder_heads(cache: KVCache | None, num_kv_heads: int, head_dim: int, value_dim: int) -> None:
    wanted = num_kv_heads, head_dim, num_kv_heads, value_dim
    if cache is not None and (*cache.key.shape[-2:], *cache.value.shape[-2:]) != wanted:
        dims = head_dim if head_dim == value_dim else f"{head_dim} and {value_dim}"
        raise ValueError(
            f"A KVCache as inputs_k must have the layer's {num_kv_heads} key/value heads of size"
            f" {dims}, but holds keys {cache.key.shape} and values {cache.value.shape}."
            " Make it with this layer's project_kv."
        )


def cache_batch(batch: tuple[int, ...], cache: KVCache | None, encoder_kv: KVCache | None) -> None:
    """The queries' batch axes must equal a decoding cache's, and broadcast with an encoder's."""
    message = f"inputs_q has batch axes {batch}, but the cache was made for"
    if cache is not None and batch != cache.lengths.shape:
        raise ValueError(f"{message} {cache.lengths.shape}.")
    if encoder_kv is not None and checks.common_batch(batch, encoder_kv.lengths.shape) is None:
        raise ValueError(
            f"{message} {encoder_kv.lengths.shape}. They must be as many, each of equal size or 1:"
            " for queries [batch, beams, T, features], pass encoded[:, None] to project_kv."
        )


def stored_cache(value: object) -> KVCache:
    if not isinstance(value, KVCache):
        raise TypeError(
            f"The layer's cache must be a maskattn.KVCache, but got {type(value).__name__}. To"
            " restore one from a checkpoint, give a fresh cache as the target."
        )
    return value


def positions(given: object, shape: tuple[int, ...]) -> jax.Array:
    """`given` broadcast to `shape [..., T]`, or to `[..., T, A]` if it has one more axis."""
    given = checks.array("input_positions", given)
    if given.ndim != len(shape) + 1:
        given = cache_checks.per_token("input_positions", given, shape)
    elif given.shape[-2] == shape[-1] and checks.broadcasts(given.shape[:-1], shape):
        shape = *shape, given.shape[-1]
    else:
        raise ValueError(
            f"input_positions must have shape {shape}, or that and a last axis over a token's"
            f" several positions, but got {given.shape}."
        )
    if given.dtype == bool or jnp.iscomplexobj(given):
        raise TypeError(f"input_positions must be real numbers, but got {given.dtype}.")
    return jnp.broadcast_to(given, shape)


def mask(given: object) -> masks.Mask | checks.AnyArray | None:
    """Turns Flax's numeric masks, in which 0 is masked, into booleans. Other masks pass through."""
    if given is None or isinstance(given, masks.Mask):
        return given
    given = checks.array("mask", given)
    if given.dtype == bool:
        return given
    if not isinstance(given, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            _is_additive(given.min(initial=0))
    return given != 0


def _is_additive(lowest: Any) -> Any:
    """Flax takes any nonzero entry as visible, which would invert an additive mask."""
    message = lambda _, x: (
        f"mask must be boolean, or 1 to attend and 0 to hide, but holds {x}. Pass an additive mask"
        " as bias=, or as mask=(mask == 0)."
    )
    return faults.raise_or_flag(~(lowest >= 0), message, lowest)


def nan_where_additive(output: Any, given: object) -> Any:
    """NaN in the sequences whose traced mask is additive. A concrete one raises in `mask()`."""
    if given is not None and not isinstance(given, masks.Mask):
        given = checks.array("mask", given)
    if not isinstance(given, jax.core.Tracer) or given.dtype == bool:
        return output
    batch = jax.tree.leaves(output)[0].shape[:-3]
    additive = _is_additive(given.min(tuple(range(given.ndim))[-3:], initial=0))
    additive = additive.reshape(additive.shape[max(additive.ndim - len(batch), 0) :])
    return cache_checks.nan_where_failed(output, jnp.broadcast_to(additive, batch))


def no_positions(given: object) -> None:
    if given is not None:
        raise ValueError(
            "input_positions would have no effect here: only the rope= of maskattn's layers reads"
            " it. Leave it out. For masks, see valid= and the positions= of masks.chunked and"
            " masks.prefix."
        )


def same_cache(options: Mapping[str, Any], cache: KVCache) -> None:
    """Raises if Linen's `cache_options` disagree with the cache that was passed."""
    held: dict[str, Any] = dict(window=cache.window, capacity=cache.capacity, dtype=cache.key.dtype)
    differs = {n: x for n, x in held.items() if options.get(n) is not None and x != options[n]}
    if options.get("dtype") is float:
        differs.pop("dtype", None)
    for name in "key_scale", "value_scale":
        if (wanted := options.get(name)) is None:
            continue
        if (scale := getattr(cache, name)) is None or is_per_token(scale, cache.key):
            differs[name] = None
            continue
        values = checks.concrete(scale)
        if values is not None and not np.allclose(values, wanted, atol=0):
            differs[name] = values
    for name, x in differs.items():
        raise ValueError(
            f"cache_options has {name}={options[name]}, but the cache that was passed has"
            f" {name}={x}. Make the cache with this layer's init, or leave that option out."
        )
