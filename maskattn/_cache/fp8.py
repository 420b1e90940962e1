"""FP8 (e4m3) storage for keys and values: a real value is the stored one times its head's scale."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._api.call import FLOAT8
from maskattn._base import checks as _checks

_LARGEST = float(jnp.finfo(FLOAT8).max)


def checked_scale(
    name: str, scale: ArrayLike | None, dtype: np.dtype, num_heads: int, batch: tuple[int, ...] = ()
) -> jax.Array | None:
    """The float32 `[*batch, K]` scale of storage in `dtype`, or None if that takes none."""
    if dtype != FLOAT8:
        if scale is not None:
            raise ValueError(f"{name} is for a cache of dtype float8_e4m3fn, but got {dtype}.")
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


@jax.jit  # As one step, so that `jax.debug_infs` does not see an outlier before it saturates.
def quantise(x: jax.Array, scale: jax.Array | None) -> jax.Array:
    """The form in which `[..., T, K, D]` is stored. FP8 input is taken to be in it already."""
    if scale is None or x.dtype == FLOAT8:
        return x
    scaled = x.astype(jnp.float32) / _per_entry(scale, x.ndim)
    # e4m3 has no infinity, and a plain cast turns an outlier into NaN. So outliers saturate, but
    # an infinite input, which is a fault, still becomes NaN.
    return jnp.where(jnp.isinf(x), jnp.nan, jnp.clip(scaled, -_LARGEST, _LARGEST)).astype(FLOAT8)


def dequantise(stored: jax.Array, scale: jax.Array | None, dtype: np.dtype) -> jax.Array:
    if scale is None:
        return stored
    return (stored.astype(jnp.float32) * _per_entry(scale, stored.ndim)).astype(dtype)
