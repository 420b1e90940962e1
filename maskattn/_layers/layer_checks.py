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


def features(**sizes: int | None) -> None:
    for name, size in sizes.items():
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
            f"use_bias must be True, False or a tuple of names from {PROJECTIONS}, but got"
            f" {given!r}."
        )
    if not isinstance(given, tuple | list | set | frozenset):
        return given is not None and checks.static_bool("use_bias", given)
    for name in (name for name in given if name not in PROJECTIONS):
        raise ValueError(f"use_bias may name only {PROJECTIONS}, but got {name!r}.")
    return tuple(name for name in PROJECTIONS if name in given)


def has_bias(use_bias: Any, projection: str) -> bool:
    return projection in use_bias if isinstance(use_bias, tuple) else bool(use_bias)


def hooks(normalize_qk: bool, query_norm: object, key_norm: object, **others: object) -> None:
    for name, hook in dict(query_norm=query_norm, key_norm=key_norm, **others).items():
        if hook is not None and (not callable(hook) or isinstance(hook, type)):
            raise TypeError(f"{name} must be a module instance or a function, but got {hook!r}.")
    if normalize_qk and (query_norm is not None or key_norm is not None):
        raise ValueError(
            "Got normalize_qk=True as well as query_norm or key_norm, which would normalise twice."
            " Pass one or the other."
        )


def dropout_rate(rate: object) -> None:
    if not 0 <= checks.static_float("dropout_rate", rate) < 1:
        raise ValueError(f"dropout_rate must be in [0, 1), but got {rate}.")


def constant(name: str, value: object, shape: tuple[int, ...]) -> Any:
    """Known numbers as Python floats, which keeps them hashable and out of the checkpoint."""
    if value is None:
        return None
    value = checks.array(name, value)
    if value.shape != shape or value.dtype == bool or jnp.iscomplexobj(value):
        wanted = f"{shape[0]} real numbers, one a head" if shape else "a real number"
        raise ValueError(f"{name} must be {wanted}, but got {value.dtype}{list(value.shape)}.")
    if (values := checks.concrete(value)) is None:
        return value
    return tuple(map(float, values)) if shape else float(values)


def cache_options(given: object) -> FrozenDict[str, object]:
    """The options in a form that hashes, if their values are known."""
    if not isinstance(given, Mapping):
        raise TypeError(f"cache_options must be a dict, but got {given!r}.")

    def frozen(x: object) -> object:
        if isinstance(x, np.ndarray | jax.Array) and (values := checks.concrete(x)) is not None:
            x = values.tolist()
        return tuple(map(frozen, x)) if isinstance(x, list) else x

    return FrozenDict({name: frozen(x) for name, x in given.items()})


def inputs(inputs_q: object, inputs_k: object, inputs_v: object) -> tuple[Any, Any, Any]:
    """The three inputs, with Flax's defaults filled in."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError(
            "Got inputs_v without inputs_k. To use one array for both, pass it as inputs_k."
        )
    query = checks.array("inputs_q", inputs_q)
    key = query if inputs_k is None else checks.array("inputs_k", inputs_k)
    value = key if inputs_v is None else checks.array("inputs_v", inputs_v)
    if query.ndim < 2:
        raise ValueError(f"inputs_q must have shape [..., T, features], but got {query.shape}.")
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
    return query, key, value


def memory(inputs_k: object, inputs_v: object) -> KVCache | None:
    """`inputs_k`, if it is keys and values that are projected already."""
    if not isinstance(inputs_k, KVCache):
        return None
    if inputs_v is not None:
        raise ValueError("inputs_k is a KVCache, which holds the values too. Leave inputs_v out.")
    if inputs_k.window is not None:
        raise ValueError(
            "A KVCache as inputs_k must be one that project_kv returned, but got a rolling one,"
            f" with window={inputs_k.window}."
        )
    return inputs_k


def memory_heads(memory: KVCache | None, num_kv_heads: int, head_dim: int, value_dim: int) -> None:
    wanted = num_kv_heads, head_dim, num_kv_heads, value_dim
    if memory is not None and (*memory.key.shape[-2:], *memory.value.shape[-2:]) != wanted:
        sizes = head_dim if head_dim == value_dim else f"{head_dim} and {value_dim}"
        raise ValueError(
            f"A KVCache as inputs_k must have the layer's {num_kv_heads} key/value heads of size"
            f" {sizes}, but holds keys {memory.key.shape} and values {memory.value.shape}."
            " Make it with this layer's project_kv."
        )


def positions(given: object, shape: tuple[int, ...]) -> jax.Array:
    """`shape`, which is `[..., T]`, or `[..., T, A]` if `given` has one axis more than that."""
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
    """Takes Flax's masks of numbers, in which 0 hides, as well as those that the function takes."""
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
    """Read as Flax reads it, an additive mask would show the very pairs that it means to hide."""
    message = lambda _, x: (
        f"mask must be boolean, or 1 to attend and 0 to hide, but holds {x}. Pass an additive mask"
        " as bias=, or as mask=(mask == 0)."
    )
    return faults.raise_or_flag(~(lowest >= 0), message, lowest)


def nan_where_additive[T](output: T, given: object) -> T:
    """Refuses a traced mask that `mask` would refuse: its sequences of the output are NaN."""
    if given is not None and not isinstance(given, masks.Mask):
        given = checks.array("mask", given)
    if not isinstance(given, jax.core.Tracer) or given.dtype == bool:
        return output
    batch = jax.tree.leaves(output)[0].shape[:-3]
    additive = _is_additive(given.min(tuple(range(given.ndim))[-3:], initial=0))
    additive = additive.reshape(additive.shape[max(additive.ndim - len(batch), 0) :])
    return cache_checks.nan_where_failed(output, jnp.broadcast_to(additive, batch))


def unused_positions(given: object) -> None:
    if given is not None:
        raise ValueError(
            "input_positions would have no effect here: only the rope= of maskattn's layers reads"
            " it. Leave it out. For masks, see valid= and the positions= of masks.chunked and"
            " masks.prefix."
        )


def same_cache(options: Mapping[str, Any], cache: KVCache) -> None:
    """Refuses Linen's `cache_options` where they describe another cache than the one passed."""
    held: dict[str, Any] = dict(window=cache.window, capacity=cache.capacity, dtype=cache.key.dtype)
    differs = {n: x for n, x in held.items() if options.get(n) is not None and x != options[n]}
    if options.get("dtype") is float:
        differs.pop("dtype", None)
    for name in "key_scale", "value_scale":
        if (wanted := options.get(name)) is None:
            continue
        if (scale := getattr(cache, name)) is None or is_per_token(scale, cache.key):
            differs[name] = None
        elif (values := checks.concrete(scale)) is not None and not np.allclose(
            values, wanted, atol=0
        ):
            differs[name] = values
    for name, x in differs.items():
        raise ValueError(
            f"cache_options has {name}={options[name]}, but the cache that was passed has"
            f" {name}={x}. Make the cache with this layer's init, or leave that option out."
        )
