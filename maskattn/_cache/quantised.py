"""Keys and values in FP8 (e4m3) or int8: a real value is the stored one times a float32 scale.

A fixed scale from the caller is `[..., K]`. Without one, a `KVCache` computes a scale for each
token and head. Those are `[..., K, slots]`, so that a kernel loads a tile's scales contiguously.
"""

import dataclasses
import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._api import attention
from maskattn._api.call import FLOAT8, INT8, QUANTISED, is_per_token
from maskattn._api.options import AttentionOutput, Options, StoredKV
from maskattn._base import checks, faults
from maskattn._cache import storage

_LARGEST = {FLOAT8: int(jnp.finfo(FLOAT8).max), INT8: 127}


def check_scale(
    name: str, scale: ArrayLike | None, dtype: np.dtype, num_heads: int, batch: tuple[int, ...] = ()
) -> jax.Array | None:
    """The float32 `[*batch, K]` scale of storage in `dtype`, or None if it is not quantised."""
    if dtype not in QUANTISED:
        if scale is None:
            return None
        raise ValueError(f"{name} is for a cache of dtype float8_e4m3fn or int8, but got {dtype}.")
    if scale is None:
        raise ValueError(
            f"{name} is required for {dtype} pages, and must be the same in append_to_pages and"
            f" paged_attention. Pass (the largest magnitude that you expect) / {_LARGEST[dtype]}."
        )
    array = checks.array(name, scale)
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, but got {array.dtype}.")
    shape = (*batch, num_heads)
    if array.shape not in ((), shape[-1:], shape):
        each = f", or {shape} to set each sequence's" if batch else ""
        raise ValueError(
            f"{name} must be a scalar or have shape ({num_heads},), one per key/value head{each},"
            f" but got shape {array.shape}."
        )
    if (values := checks.concrete(array)) is not None:
        _out_of_range(name, values.astype(np.float64))
    # A copy, since donating the cache would otherwise delete the caller's array.
    return jnp.array(jnp.broadcast_to(array, shape), jnp.float32, copy=True)


def require_scale(stored: jax.Array, scale: jax.Array | None) -> None:
    if stored.dtype in QUANTISED and scale is None:
        raise ValueError(
            f"The cache holds {stored.dtype} but has no key_scale, as when Orbax casts a stored"
            " cache to a target of another dtype. Restore it with the dtype that it was stored in."
        )


def bad_scales(
    key: jax.Array, key_scale: jax.Array | None, value_scale: jax.Array | None
) -> jax.Array | None:
    """`[...]`: the sequences with a fixed scale that is not positive and finite."""
    scales = dict(key_scale=key_scale, value_scale=value_scale).items()
    bad = [_out_of_range(n, x) for n, x in scales if x is not None and not is_per_token(x, key)]
    return jnp.stack(bad, -1).any((-2, -1)) if bad else None


def _out_of_range[T: checks.AnyArray](name: str, scale: T) -> T:
    limits: Any = np.finfo(np.float32)
    message = lambda _, x: f"{name} must be positive and finite in float32, but got {x}."
    return faults.raise_or_flag(~((scale >= limits.tiny) & (scale <= limits.max)), message, scale)


def _broadcast_scale(scale: jax.Array, rank: int) -> jax.Array:
    """Lays out a scale `[K]`, `[..., K]` or `[..., K, T]` on the `rank` axes `[..., T, K, D]`."""
    if scale.ndim == rank - 1:
        return scale.mT[..., None]
    return jnp.expand_dims(scale[..., None, :, None], range(rank - scale.ndim - 2))


def unstorable(name: str, x: jax.Array, dtype: np.dtype, real: jax.Array) -> jax.Array | None:
    """`[..., T]`: the `real` tokens of `x` with a NaN or Inf, which int8 cannot store."""
    if dtype != INT8 or x.dtype == INT8:
        return None
    finite = jnp.isfinite(x.astype(jnp.float32) if x.dtype == jnp.float64 else x)
    non_finite = storage.shard_like(~finite.all((-2, -1)), real) & real
    message = lambda index: (
        f"{name} must be finite to be stored in int8, but token {index} holds NaN or an infinity."
        " If that token is padding, mark it with valid=."
    )
    return faults.raise_or_flag(non_finite, message)


# Compiled, so that `jax.debug_infs` does not see an outlier before it saturates.
@functools.partial(jax.jit, static_argnames="dtype")
def quantise(x: jax.Array, scale: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """Scales and casts `x [..., T, K, D]` to `dtype`, unless it has that dtype already."""
    if scale is None or x.dtype == dtype:
        return x
    scaled = x.astype(jnp.float32) / _broadcast_scale(scale, x.ndim)
    if dtype == INT8:
        return _to_int8(scaled)
    # e4m3 has no infinity, and a plain cast turns an outlier into NaN. So outliers saturate, but
    # an infinite input, which is a fault, still becomes NaN.
    saturated = jnp.clip(scaled, -float(_LARGEST[FLOAT8]), float(_LARGEST[FLOAT8]))
    return jnp.where(jnp.isinf(x.astype(jnp.float32)), jnp.nan, saturated).astype(FLOAT8)


def _token_scales(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """`[..., K, T]`: the scales that map each head's largest finite entry to the dtype's largest.

    They are finite and positive whatever `x [..., T, K, D]` holds. Input in `dtype` gets 1.
    """
    magnitude = jnp.abs(jax.lax.stop_gradient(x).astype(jnp.float32))
    largest = jnp.where(jnp.isfinite(magnitude), magnitude, 0).max(-1).mT
    if x.dtype == dtype:
        return jnp.ones_like(largest)
    # The upper bound keeps the largest float32 finite when it is dequantised.
    limits = np.finfo(np.float32)
    max_scale = np.nextafter(limits.max / np.float32(_LARGEST[dtype]), np.float32(0))
    return jnp.clip(largest / _LARGEST[dtype], limits.tiny, max_scale)


def write(
    stored: jax.Array, scale: jax.Array | None, slots: jax.Array, new: jax.Array, keep: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """`storage.write`, quantising if `stored` needs it. Also returns the updated scale."""
    if scale is None or not is_per_token(scale, stored):
        return storage.write(stored, slots, quantise(new, scale, stored.dtype), keep), scale
    new = storage.shard_like(new, stored)
    token_scales = _token_scales(new, stored.dtype)
    scale = storage.write(
        scale, _each_head(slots, token_scales), token_scales, _each_head(keep, token_scales)
    )
    return storage.write(stored, slots, quantise(new, token_scales, stored.dtype), keep), scale


def read(
    stored: jax.Array, scale: jax.Array | None, slots: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """`storage.read`, and the scale of the tokens that it returns."""
    if scale is not None and is_per_token(scale, stored):
        scale = storage.read(scale, _each_head(slots, scale))
    return storage.read(stored, slots), scale


def _each_head(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`[..., T]` as `[..., K, T]`, sharded like `scale`."""
    x = jnp.broadcast_to(x[..., None, :], (*scale.shape[:-1], x.shape[-1]))
    return storage.shard_like(x, scale)


def attend(query: jax.Array, stored: StoredKV, options: Options) -> AttentionOutput:
    """`attention.attend`, in float32 if the query is float16 and V has per-token scales.

    That scale multiplies P before PV, and float16 has too few exponent bits for the product.
    """
    if query.dtype != jnp.float16 or not is_per_token(stored.value_scale, stored.value):
        return attention.attend(query, stored, options)
    # TF32 and the kernels' two bfloat16 limbs both hold float16 exactly, so HIGH is enough.
    options = dataclasses.replace(options, precision=jax.lax.Precision.HIGH)
    result: Any = attention.attend(query.astype(jnp.float32), stored, options)
    if isinstance(result, tuple):
        return result[0].astype(query.dtype), result[1]
    return result.astype(query.dtype)


@jax.custom_jvp
def _to_int8(x: jax.Array) -> jax.Array:
    return jnp.rint(jnp.clip(x, -_LARGEST[INT8], _LARGEST[INT8])).astype(INT8)


@_to_int8.defjvp
def _refuse_tangent(primals: object, tangents: object) -> NoReturn:
    """JAX would give an integer a derivative of 0, silently."""
    raise TypeError(
        "Keys and values stored in int8 are for inference, and have no derivative. To"
        " differentiate, keep them in the query's dtype, or pass them through stop_gradient."
    )


def dequantise(stored: jax.Array, scale: jax.Array | None, dtype: np.dtype) -> jax.Array:
    if scale is None:
        return stored
    return (stored.astype(jnp.float32) * _broadcast_scale(scale, stored.ndim)).astype(dtype)
