"""The guard for rows that see no key. It belongs to the softmax state, and is always on.

Hidden scores are `-inf`. With nothing else in a row, an unguarded softmax computes
`exp(-inf - -inf)` and `0 / 0`. These functions are all that prevents it, in both passes and when
partial results merge. None of them runs once a score.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def initial_row_max(dtype: DTypeLike) -> float:
    """Where a running maximum starts: finite, so that a hidden score weighs `exp(-inf) = 0`."""
    return float(jnp.finfo(dtype).min)


def zero_fully_masked(total: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, or exactly 0 where a row's total weight is 0. A NaN total is not empty."""
    return jnp.where(total == 0, jnp.zeros((), x.dtype), x)


def is_fully_masked(lse: jax.Array) -> jax.Array:
    """Whether a row with this log-sum-exp saw no key."""
    return lse == -jnp.inf


def guarded_lse(lse: jax.Array, empty: jax.Array) -> jax.Array:
    """What a backward pass subtracts from scores: `+inf` in an empty row, for weights of 0."""
    return jnp.where(empty, jnp.inf, lse)
