"""A log-sum-exp in two floats, from which later passes recompute the softmax's weights."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from maskattn._base.records import record
from maskattn._math import guard
from maskattn._math.softmax import SoftmaxMode


@record
class Lse:
    """`high + low`, where `low` is what rounding took from `high`.

    Beside a maximum of 1e9, one float32 holds nothing of `log(sum)`. With both parts, the weights
    of a row sum to 1 at any size. The kernels keep `high` alone: their `low` is 0, or NaN in a row
    where that is not good enough.
    """

    high: jax.Array
    low: jax.Array

    @staticmethod
    def of(row_max: jax.Array, row_sum: jax.Array) -> Lse:
        """`row_max + log(row_sum)`, which is `-inf + 0` in an empty row."""
        log_sum = jnp.log(row_sum)
        high = row_max + log_sum
        return Lse(high, jnp.where(row_sum == 0, 0, log_sum - (high - row_max)))

    def weights(self, scores: jax.Array, mode: SoftmaxMode = SoftmaxMode()) -> jax.Array:  # noqa: B008
        return jnp.exp(mode.shifted(scores, self.high) - self.low)

    def with_sink(self, sink: jax.Array) -> Lse:
        """With one more logit in the sum."""
        high = jnp.logaddexp(self.high, sink)
        total = jnp.exp((self.high - high) + self.low) + jnp.exp(sink - high)
        return Lse(high, jnp.where(guard.is_fully_masked(high), 0, jnp.log(total)))
