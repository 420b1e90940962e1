"""The log-sum-exp in two floats, from which the backward pass and the JVP recompute P."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from maskattn._base.records import record
from maskattn._math import guard
from maskattn._math.softmax import SoftmaxMode


@record
class Lse:
    """`high + low`, where `low` is the rounding error of `high`.

    With m = 1e9, one float32 keeps nothing of log(l); with both, P sums to 1 at any magnitude.
    The kernels save only `high`: their `low` is 0, or NaN where `limits.is_lse_too_large`.
    """

    high: jax.Array
    low: jax.Array

    @staticmethod
    def of(row_max: jax.Array, row_sum: jax.Array) -> Lse:
        """m + log(l), which is `-inf + 0` in a fully masked row."""
        log_sum = jnp.log(row_sum)
        high = row_max + log_sum
        return Lse(high, jnp.where(row_sum == 0, 0, log_sum - (high - row_max)))

    def weights(self, scores: jax.Array, mode: SoftmaxMode = SoftmaxMode()) -> jax.Array:  # noqa: B008
        return jnp.exp(mode.shifted(scores, self.high) - self.low)

    def with_sink(self, sink: jax.Array) -> Lse:
        """Adds an attention sink's logit to the sum."""
        high = jnp.logaddexp(self.high, sink)
        total = jnp.exp((self.high - high) + self.low) + jnp.exp(sink - high)
        return Lse(high, jnp.where(guard.is_fully_masked(high), 0, jnp.log(total)))
