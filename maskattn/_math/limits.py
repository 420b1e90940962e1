"""The magnitudes at which float32 scores stop being ordinary numbers."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# From here on, neighbouring float32 scores differ by more than 1.
HUGE = 2.0**24
# A bias or a `score` at or below this hides its pair.
MASK_THRESHOLD = -HUGE
# A score this far below its row's maximum has a weight of exactly 0 in float32.
UNDERFLOW = 128.0


def mask_threshold(dtype: DTypeLike) -> float:
    """`MASK_THRESHOLD` for an additive array. Float16 takes half of its minimum."""
    return max(MASK_THRESHOLD, float(jnp.finfo(dtype).min) / 2)


def is_lse_too_large(lse: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Whether a float32 log-sum-exp is too large to recompute weights from, for inputs of `dtype`.

    Its rounding error scales every weight of the row, and must stay within one rounding of the
    kernels' products: 2^-7 in bfloat16, and 2^-10 in float16 and TF32. Empty rows are not coarse.
    """
    size, rounding = jnp.abs(lse), max(float(jnp.finfo(dtype).eps), 2.0**-10)
    return (size > HUGE * rounding * math.log(2)) & (size != jnp.inf)  # They work in base 2.
