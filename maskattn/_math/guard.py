"""The guard for fully masked rows: a query that sees no key gets an output and gradients of 0.

Masked scores are `-inf`, so in such a row a plain online softmax gives NaN three times over:

    forward    P = exp(S - m)    = exp(-inf - -inf)    guard: m starts finite, so P = 0
    epilogue   O = O / l         = 0 / 0               guard: select 0 where l == 0
    backward   P = exp(S - lse)  = exp(-inf - -inf)    guard: lse becomes +inf, so P = 0

The guard is always on, also when partial results merge. It adds no work per score.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def initial_row_max(dtype: DTypeLike) -> float:
    """The running maximum m before any key: the lowest finite number, not `-inf`."""
    return float(jnp.finfo(dtype).min)


def zero_fully_masked(row_sum: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, or exactly 0 where l == 0. A row whose l is NaN keeps its NaN."""
    return jnp.where(row_sum == 0, jnp.zeros((), x.dtype), x)


def is_fully_masked(lse: jax.Array) -> jax.Array:
    return lse == -jnp.inf


def guarded_lse(lse: jax.Array, fully_masked: jax.Array) -> jax.Array:
    """The lse from which the backward pass recomputes P."""
    return jnp.where(fully_masked, jnp.inf, lse)
