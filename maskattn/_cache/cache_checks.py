"""Checks that caches, pages and layers share. Each returns a normal form, or raises."""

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
    return fixed(name, x if checks.is_symbolic(x) else checks.static_int(name, x, low=1))


def batch_shape(shape: object, name: str = "batch_shape") -> tuple[int, ...]:
    """Ints, or `jax.export`'s symbolic sizes."""
    sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    is_symbolic = checks.is_symbolic
    return tuple(
        n if is_symbolic(n) else checks.static_int(f"Each size in {name}", n) for n in sizes
    )


def fixed(name: str, n: Any, limit: int = MAX_LENGTH) -> int:
    """The size of an axis that indices run along. Unlike a batch axis, it cannot be symbolic."""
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
    """A step's keys or values, which must match their storage, or its queries."""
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
    fixed(f"The number of tokens in {name}", x.shape[-3])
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
    """An array `[..., T]` whose batch axes are all there, each full or 1, or all left out."""
    x = checks.array(name, x)
    if (
        x.ndim not in (1, len(shape))
        or x.shape[-1] != shape[-1]
        or not checks.broadcasts(x.shape, shape)
    ):
        raise ValueError(f"{name} must have shape {shape}, one a token, but got {x.shape}.")
    return x


class Valid(NamedTuple):
    """A checked `valid`."""

    given: checks.AnyArray  # As it came, so that values that were known still are.
    real: jax.Array  # bool[..., T]
    failed: jax.Array | None  # bool[...]: a traced entry is neither 0 nor 1. None if none can be.


def valid(given: object, shape: tuple[int, ...]) -> Valid | None:
    """The one rule for `valid [..., T]`: booleans, or 0s and 1s of any real dtype."""
    if given is None:
        return None
    given = per_token("valid", given, shape)
    if given.dtype == bool:
        return Valid(given, jnp.broadcast_to(given, shape), None)
    if jnp.iscomplexobj(given):
        raise TypeError(f"valid must be boolean, or hold only 0 and 1, but got {given.dtype}.")
    real = jnp.broadcast_to(given != 0, shape)
    values = given if (known := checks.concrete(given)) is None else known
    message = lambda _, x: f"valid must be boolean, or hold only 0 and 1, but holds {x}."
    odd = faults.raise_or_flag((values != 0) & (values != 1), message, values)
    return Valid(given, real, jnp.broadcast_to(odd.any(-1), shape[:-1]) if known is None else None)


def nan_where_failed[T](results: T, *failures: jax.Array | None) -> T:
    """Refuses traced values: every result is NaN in the sequences that `failures [...]` mark."""

    def mark(x: jax.Array) -> jax.Array:
        for failed in failures:
            if failed is not None:
                failed = jnp.broadcast_to(failed, x.shape[: failed.ndim])  # Of a shared cache.
                failed = storage.shard_like(failed, x, failed.ndim)
                x = jnp.where(jnp.expand_dims(failed, range(failed.ndim, x.ndim)), jnp.nan, x)
        return x

    return jax.tree.map(mark, results)


def fits(
    overflowed: jax.Array, held: jax.Array, capacity: int, step_length: int, rolls: bool
) -> jax.Array:
    """`overflowed [...]`, of a step appended to sequences that `held` so many slots."""
    if rolls:
        message = lambda index, _: (
            f"Sequence {index} would pass {checks.INT32.max} slots, the most that a rolling cache"
            " counts, or an earlier step failed. Truncate it to 0."
        )
    else:
        message = lambda index, length: (
            f"The cache is full: sequence {index} has length {length}, the capacity is {capacity},"
            f" and a step of {step_length} does not fit or an earlier one did not. Create the cache"
            " with a larger capacity, or truncate that sequence."
        )
    return faults.raise_or_flag(overflowed, message, held)
