"""Argument checks that caches, pages and layers share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from maskattn._api.call import QUANTISED
from maskattn._base import checks, faults
from maskattn._cache import storage
from maskattn._problem.coordinates import MAX_LENGTH


def size(name: str, x: object) -> int:
    """A positive int, small enough that adding two cannot overflow an int32 index."""
    return fixed_size(name, x if checks.is_symbolic(x) else checks.static_int(name, x, low=1))


def batch_shape(shape: object, name: str = "batch_shape") -> tuple[int, ...]:
    """Ints, or `jax.export`'s symbolic sizes."""
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    return tuple(
        n if checks.is_symbolic(n) else checks.static_int(f"Each size in {name}", n) for n in sizes
    )


def fixed_size(name: str, n: Any, limit: int = MAX_LENGTH) -> int:
    """The size of an indexed axis. Unlike a batch axis, it cannot be symbolic."""
    if checks.is_symbolic(n):
        raise ValueError(f"{name} must be a fixed size, but got the symbolic size {n}.")
    if n > limit:
        raise ValueError(f"{name} must be at most {limit}, but got {n}.")
    return n


def storage_dtype(dtype: DTypeLike) -> np.dtype:
    wanted = "dtype must be float16, bfloat16, float32, float64, float8_e4m3fn or int8"
    try:
        result = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{wanted}, but got {dtype!r}.") from None
    if dtype is None or result not in (*checks.FLOATS, *QUANTISED):
        raise TypeError(f"{wanted}, but got {dtype and result}.")
    stored = jax.dtypes.canonicalize_dtype(result)
    if stored != result and dtype is not float:
        raise ValueError(
            f"dtype is {result}, but without jax_enable_x64 a cache would hold only {stored}."
            f" Enable that, or pass dtype={stored}."
        )
    return stored


def sharding(given: object, batch_rank: int) -> NamedSharding | None:
    if given is None:
        return None
    if isinstance(given, PartitionSpec):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(
                f"sharding is {given}, but no mesh is set. Use jax.set_mesh, or a NamedSharding."
            )
        given = NamedSharding(mesh, given)
    if not isinstance(given, NamedSharding):
        raise TypeError(
            f"sharding must be a NamedSharding or a PartitionSpec, but got {type(given).__name__}."
        )
    tail = tuple(given.spec)[batch_rank:]
    if len(tail) > 3 or any(axis is not None for axis in tail[::2]):
        raise ValueError(
            f"sharding may split only the batch and the heads of [..., slots, K, D], here with"
            f" {batch_rank} batch axes, but got {given.spec}."
        )
    return given


def step(name: str, x: object, stored: jax.Array, length: int | None = None) -> jax.Array:
    """A step's queries, keys or values, whose shape and dtype must suit `stored`."""
    x, (*batch, _, heads, features) = checks.array(name, x), stored.shape
    if name == "query":  # Its heads and head size are checked as in any call.
        wanted = *batch, "T", "N", features
        matches = checks.common_batch(x.shape[:-3], batch) is not None
    else:
        wanted = *batch, "T" if length is None else length, heads, features
        matches = all(m == "T" or n == m for n, m in zip(x.shape, wanted))
    if x.ndim != stored.ndim or not matches:
        shape = ", ".join(map(str, wanted))
        raise ValueError(f"{name} must have shape ({shape}) for this cache, but got {x.shape}.")
    fixed_size(f"The number of tokens in {name}", x.shape[-3])
    x = jnp.asarray(x)
    if x.dtype not in (*checks.FLOATS, stored.dtype):
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but got {x.dtype}.")
    if stored.dtype not in (x.dtype, *QUANTISED):
        raise TypeError(
            f"{name} has dtype {x.dtype}, but the cache holds {stored.dtype}. Create the cache"
            f" with dtype={x.dtype}, or compute in {stored.dtype}."
        )
    return x


def per_token(name: str, x: object, shape: tuple[int, ...]) -> checks.AnyArray:
    """An array `[T]`, or `[..., T]` with every batch axis, each of full size or 1."""
    x = checks.array(name, x)
    has_tokens = x.ndim in (1, len(shape)) and x.shape[-1] == shape[-1]
    if not has_tokens or not checks.broadcasts(x.shape, shape):
        raise ValueError(f"{name} must have shape {shape}, one per token, but got {x.shape}.")
    return x


class Padding(NamedTuple):
    """A checked `valid` argument. With `valid=None`, every field is None."""

    valid: checks.AnyArray | None = None  # As given, so that it stays concrete inside `jit`.
    real: jax.Array | None = None  # bool[..., T]
    failed: jax.Array | None = None  # bool[...]: a traced `valid` holds other than 0 and 1.


def padding(valid: object, shape: tuple[int, ...]) -> Padding:
    """Checks `valid [..., T]`: booleans, or 0s and 1s of any real dtype."""
    if valid is None:
        return Padding()
    valid = per_token("valid", valid, shape)
    if valid.dtype == bool:
        return Padding(valid, jnp.broadcast_to(valid, shape))
    if jnp.iscomplexobj(valid):
        raise TypeError(f"valid must be boolean, or hold only 0 and 1, but got {valid.dtype}.")
    real = jnp.broadcast_to(valid != 0, shape)
    values = valid if (known := checks.concrete(valid)) is None else known
    message = lambda _, x: f"valid must be boolean, or hold only 0 and 1, but holds {x}."
    bad = faults.raise_or_flag((values != 0) & (values != 1), message, values)
    failed = jnp.broadcast_to(bad.any(-1), shape[:-1]) if known is None else None
    return Padding(valid, real, failed)


def nan_where_failed[T](results: T, failed: jax.Array | None) -> T:
    """Fills every result with NaN in the sequences that `failed [...]` marks."""

    def fill(x: jax.Array, failed: jax.Array) -> jax.Array:
        failed = jnp.broadcast_to(failed, x.shape[: failed.ndim])  # Beams may share one cache.
        failed = storage.shard_like(failed, x, failed.ndim)
        return jnp.where(jnp.expand_dims(failed, range(failed.ndim, x.ndim)), jnp.nan, x)

    return results if failed is None else jax.tree.map(lambda x: fill(x, failed), results)
