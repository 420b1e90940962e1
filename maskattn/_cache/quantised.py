"""Keys and values in FP8 (e4m3) or int8: a real value is the stored one times its head's scale."""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._api.call import FLOAT8, INT8, QUANTISED
from maskattn._base import checks as _checks
from maskattn._cache import checks, storage

_LARGEST_FLOAT8 = float(jnp.finfo(FLOAT8).max)
_LARGEST_INT8 = 127


def checked_scale(
    name: str, scale: ArrayLike | None, dtype: np.dtype, num_heads: int, batch: tuple[int, ...] = ()
) -> jax.Array | None:
    """The float32 `[*batch, K]` scale of storage in `dtype`, or None if that takes none."""
    if dtype not in QUANTISED:
        if scale is not None:
            raise ValueError(
                f"{name} is for a cache of dtype float8_e4m3fn or int8, but got {dtype}."
            )
        return None
    array = _checks.array(name, 1.0 if scale is None else scale)
    if array.dtype == bool or jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, but got {array.dtype}.")
    shape = (*batch, num_heads)
    if array.shape not in ((), shape[-1:], shape):
        each = f", or {shape} to set each sequence's" if batch else ""
        raise ValueError(
            f"{name} must be a scalar or have shape ({num_heads},), one a key/value head{each}, but"
            f" got shape {array.shape}."
        )
    if (values := _checks.known(array)) is not None:
        limits, values = np.finfo(np.float32), values.astype(np.float64)
        if not np.all((limits.tiny <= values) & (values <= limits.max)):
            raise ValueError(f"{name} must be positive and finite in float32, but got {values}.")
    # A copy, since donating the cache would otherwise delete the caller's array.
    return jnp.array(jnp.broadcast_to(array, shape), jnp.float32, copy=True)


def unusable(key_scale: jax.Array | None, value_scale: jax.Array | None) -> jax.Array | None:
    """`[...]`: where scales `[..., K]` hold a value that would have been refused if known."""
    if not (scales := [scale for scale in (key_scale, value_scale) if scale is not None]):
        return None
    both, limits = jnp.stack(scales, -1), np.finfo(np.float32)
    return ~((both >= limits.tiny) & (both <= limits.max)).all((-2, -1))


def _per_entry(scale: jax.Array, rank: int) -> jax.Array:
    """A scale `[..., K]` or `[K]` with the `rank` axes of `[..., T, K, D]`."""
    return jnp.expand_dims(scale[..., None, :, None], range(rank - scale.ndim - 2))


def unstorable(name: str, x: jax.Array, dtype: np.dtype, real: jax.Array) -> jax.Array | None:
    """`[..., T]`: the `real` tokens of `[..., T, K, D]` that `dtype` cannot stand for.

    Int8 has no NaN, so it would pass a fault on as a number. Raises if there is one that is known.
    """
    if dtype != INT8 or x.dtype == INT8:
        return None
    faulty = storage.shard_like(~jnp.isfinite(x).all((-2, -1)), real) & real
    if (index := checks.first_known(faulty)) is not None:
        raise ValueError(
            f"{name} must be finite to be stored in int8, but token {list(index)} holds NaN or an"
            " infinity. If that token is padding, mark it with valid=."
        )
    return faulty


# As one step, so that `jax.debug_infs` does not see an outlier before it saturates.
@functools.partial(jax.jit, static_argnames="dtype")
def quantise(x: jax.Array, scale: jax.Array | None, dtype: np.dtype) -> jax.Array:
    """`[..., T, K, D]` as storage in `dtype` holds it. Input in `dtype` is taken to be scaled."""
    if scale is None or x.dtype == dtype:
        return x
    scaled = x.astype(jnp.float32) / _per_entry(scale, x.ndim)
    if dtype == INT8:
        return _to_int8(scaled)
    # e4m3 has no infinity, and a plain cast turns an outlier into NaN. So outliers saturate, but
    # an infinite input, which is a fault, still becomes NaN.
    saturated = jnp.clip(scaled, -_LARGEST_FLOAT8, _LARGEST_FLOAT8)
    return jnp.where(jnp.isinf(x), jnp.nan, saturated).astype(FLOAT8)


@jax.custom_jvp
def _to_int8(x: jax.Array) -> jax.Array:
    return jnp.rint(jnp.clip(x, -_LARGEST_INT8, _LARGEST_INT8)).astype(INT8)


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
    return (stored.astype(jnp.float32) * _per_entry(scale, stored.ndim)).astype(dtype)
