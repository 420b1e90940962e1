"""Checks of single arguments. Each error names the argument, its value and what is expected."""

import contextlib
import math
import numbers
import os
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

INT32 = np.iinfo(np.int32)
FLOATS = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
ONLY_FLAGS = "hold only 0 and 1 (document ids go in masks.segments)"

type AnyArray = jax.Array | np.ndarray


def warn(message: str) -> None:
    """Warns at the line that called into this package."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    decorators = contextlib.__file__.removesuffix(".py")  # As in `@compat.standard_settings()`.
    warnings.warn(message, stacklevel=2, skip_file_prefixes=(package, decorators))


def is_symbolic(*sizes: object) -> bool:
    """Whether any of `sizes` is one of `jax.export`'s symbolic dimensions."""
    return any(map(jax.export.is_symbolic_dim, sizes))  # type: ignore[arg-type]


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    """Whether an array of `shape` broadcasts to exactly `full`."""
    return len(shape) <= len(full) and all(n in (1, m) for n, m in zip(shape[::-1], full[::-1]))


def common_batch(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...] | None:
    """The broadcast of the batch shapes of Q and of K/V, or None if there is none.

    The ranks must agree: aligned from the right, `[batch, beams]` and `[batch]` would silently
    pair each beam with another sequence's keys whenever the two sizes are equal.
    """
    both = tuple(m if n == 1 else n for n, m in zip(a, b))
    return both if len(a) == len(b) and broadcasts(b, both) else None


def array(name: str, x: object) -> AnyArray:
    """`x` as an array. Host data stays on the host, so 64-bit integers are not truncated."""
    if isinstance(x, jax.Array):
        return x
    if is_symbolic(x):
        return jnp.asarray(x)
    traced = any(isinstance(n, jax.core.Tracer) or is_symbolic(n) for n in jax.tree.leaves(x))
    try:
        host = jnp.asarray(x) if traced and isinstance(x, list | tuple) else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if not (host.dtype == bool or jnp.issubdtype(host.dtype, jnp.number)):
        raise TypeError(f"{name} must be an array of numbers, got {type(x).__name__}")
    return host


def concrete(x: AnyArray) -> np.ndarray | None:
    """The values of `x`, or None if they are traced or partly on other hosts."""
    if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True):
        return None
    return np.asarray(x)


def floats(name: str, x: object) -> jax.Array:
    x = array(name, x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    return jnp.asarray(x)


def integers(name: str, x: object) -> AnyArray:
    x = array(name, x)
    if isinstance(x, np.ndarray) and x.size == 0:  # NumPy makes floats of an empty list.
        return x.astype(np.int32)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {x.dtype}")
    return x


def int32s(name: str, x: object, low: int | None = None, high: int | None = None) -> AnyArray:
    """`x` as int32, saturating. Concrete values must lie in `[low, high]`."""
    x = integers(name, x)
    values = concrete(x) if (low, high) != (None, None) else None
    if values is not None and values.size:
        if low is not None and int(values.min()) < low:
            raise ValueError(f"{name} must be at least {low}, got {values.min()}")
        if high is not None and int(values.max()) > high:
            raise ValueError(f"{name} must be at most {high}, got {values.max()}")
    limits = jnp.iinfo(x.dtype)
    if limits.max > INT32.max:
        x = x.clip(max(limits.min, INT32.min), INT32.max)
    return np.asarray(x, np.int32) if isinstance(x, np.ndarray | np.generic) else x.astype(np.int32)


def fits(x: AnyArray, dtype: DTypeLike) -> AnyArray:
    """Which entries of the integer array `x` are representable in `dtype`."""
    own, other = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    low, high = (x.dtype.type(n) for n in (max(own.min, other.min), min(own.max, other.max)))
    return (low <= x) & (x <= high)


def require_fit(name: str, x: AnyArray, dtype: np.dtype) -> None:
    """Raises if `x` holds concrete integers that `dtype` cannot represent."""
    values = concrete(x) if x.dtype != dtype and dtype.kind in "iu" else None
    if values is not None and not fits(values, dtype).all():
        raise ValueError(
            f"{name} must fit {dtype}, got values from {values.min()} to {values.max()}. Renumber "
            "them; masks.segments takes ids of any size."
        )


def flags(name: str, x: object) -> AnyArray:
    """`x` as booleans. It may hold a tokenizer's 0s and 1s, which stay integers if traced."""
    x = array(name, x)
    if x.dtype != bool and not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be boolean or hold integer 0s and 1s, got {x.dtype}")
    if x.dtype == bool or (values := concrete(x)) is None:
        return x
    if (odd := values[(values != 0) & (values != 1)]).size:
        raise ValueError(f"{name} must {ONLY_FLAGS}, got {odd[0]}")
    return x.astype(bool)


def booleans(name: str, x: object) -> AnyArray:
    """`x`, which must be boolean: a 0/1 mask cannot be told from an additive one."""
    x = array(name, x)
    if x.dtype != bool:
        raise TypeError(
            f"{name} must be boolean (True attends), got {x.dtype}. For a 0/1 array pass "
            "`array != 0`; an additive 0/-inf array goes in `bias`"
        )
    return x


def static_float(name: str, x: object) -> float:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python number, got a traced value; make it static")
    if isinstance(x, jax.Array | np.ndarray | np.generic) and x.shape == ():
        x = x.item()
    if isinstance(x, bool) or not isinstance(x, numbers.Real):
        raise TypeError(f"{name} must be a number, got {x!r}")
    if not math.isfinite(x):
        raise ValueError(f"{name} must be finite, got {x}")
    return float(x)


def dropout_rate(x: object) -> float:
    if not 0 <= (rate := static_float("dropout_rate", x)) < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    return rate


def static_int(name: str, x: object, low: int = 0) -> int:
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, got {x!r}")
    if int(x) < low:
        raise ValueError(f"{name} must be at least {low}, got {x}")
    return int(x)


def static_bool(name: str, x: object) -> bool:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} must be a Python bool, got a traced value; make it static")
    if np.ndim(x) != 0 or x not in (False, True):  # type: ignore[arg-type]
        raise TypeError(f"{name} must be True or False, got {x!r}")
    return bool(x)
