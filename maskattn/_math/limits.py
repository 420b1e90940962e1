"""The magnitudes at which a float32 score masks its pair or loses too much precision."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MAX_SCORE = 2.0**24  # From here on, adjacent float32 numbers differ by more than 1.
MASK_THRESHOLD = -MAX_SCORE  # A bias or a `score=` result at or below this masks its pair.
UNDERFLOW = 128.0  # exp(-UNDERFLOW) is exactly 0 in float32.


def mask_threshold(dtype: DTypeLike) -> float:
    """`MASK_THRESHOLD` for a bias. Float16 cannot reach it, and uses half of its minimum."""
    return max(MASK_THRESHOLD, float(jnp.finfo(dtype).min) / 2)


def is_lse_too_large(lse: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Whether a finite float32 lse is too coarse to recompute P from, for inputs of `dtype`.

    Its rounding error, in base 2, scales the whole row of P, and must stay within one rounding of
    the kernels' matmuls: 2^-7 in bfloat16, and 2^-10 in float16 and TF32.
    """
    size, rounding = jnp.abs(lse), max(float(jnp.finfo(dtype).eps), 2.0**-10)
    return (size > MAX_SCORE * rounding * math.log(2)) & (size != jnp.inf)
