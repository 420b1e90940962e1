"""Joins attention over disjoint sets of keys, for `merge_attention` and the ring.

It is the guarded softmax, in which a part is one key, its lse the score and its output the value.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maskattn._base.arrays import Shape
from maskattn._base.records import record
from maskattn._math import guard
from maskattn._math.lse import Lse
from maskattn._math.softmax import OnlineSoftmax, SoftmaxMode, broadcast_rows


def merge_stacked(outputs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output and log-sum-exp of parts that are stacked on axis 0. It is differentiable."""
    start = OnlineSoftmax.start(jnp.zeros(lses.shape[1:], lses.dtype), SoftmaxMode())
    softmax, weights, _ = start.update(jnp.moveaxis(lses, 0, -1), autodiff=True)
    # Where all parts are empty, a sum of 1 keeps the derivatives of 1 / x and log(x) finite.
    nothing = softmax.row_sum == 0
    safe = OnlineSoftmax(softmax.row_max, jnp.where(nothing, 1, softmax.row_sum), SoftmaxMode())
    # With the weights normalised first, a part that has them all gets an lse gradient of exactly 0.
    weights = jnp.moveaxis(safe.finish(weights, None), -1, 0)
    output = (weights[..., None] * _unless_empty(lses, outputs)).sum(0)
    return jnp.where(nothing[..., None], 0, output), jnp.where(nothing, -jnp.inf, safe.lse())


def _unless_empty(lse: jax.Array, output: jax.Array) -> jax.Array:
    """The output of an empty part may hold anything."""
    return jnp.where(guard.is_fully_masked(lse)[..., None], 0, output).astype(lse.dtype)


@record
class RunningMerge:
    """A merge that takes its parts one at a time."""

    softmax: OnlineSoftmax
    accumulator: jax.Array
    inexact_sum: jax.Array  # The share of `softmax.row_sum` from parts whose `Lse.low` is unknown.
    max_logit: jax.Array | None = None

    @staticmethod
    def start(shape: Shape, dtype: DTypeLike, with_max_logit: bool = False) -> RunningMerge:
        """For outputs of this shape, whose last axis is the features."""
        zeros = jnp.zeros(shape[:-1], dtype)
        max_logit = zeros - jnp.inf if with_max_logit else None
        return RunningMerge(
            OnlineSoftmax.start(zeros, SoftmaxMode()), jnp.zeros(shape, dtype), zeros, max_logit
        )

    def add(self, output: jax.Array, lse: Lse, max_logit: jax.Array | None = None) -> RunningMerge:
        older = self.relative_to(jnp.maximum(self.softmax.row_max, lse.high))
        row_max, is_coarse = older.softmax.row_max, jnp.isnan(lse.low)
        weight = jnp.exp((lse.high - row_max) + jnp.where(is_coarse, 0, lse.low))
        return RunningMerge(
            OnlineSoftmax(row_max, older.softmax.row_sum + weight, SoftmaxMode()),
            older.accumulator + broadcast_rows(weight, output) * _unless_empty(lse.high, output),
            older.inexact_sum + jnp.where(is_coarse, weight, 0),
            jax.tree.map(jnp.maximum, self.max_logit, max_logit),
        )

    def relative_to(self, row_max: jax.Array) -> RunningMerge:
        """The same sums under a maximum that is no smaller, so that several can be added."""
        rescale = jnp.exp(self.softmax.row_max - row_max)
        return RunningMerge(
            OnlineSoftmax(row_max, self.softmax.row_sum * rescale, SoftmaxMode()),
            self.accumulator * broadcast_rows(rescale, self.accumulator),
            self.inexact_sum * rescale,
            self.max_logit,
        )

    def finish(self, sink: jax.Array | None = None) -> tuple[jax.Array, Lse]:
        """The output and the log-sum-exp. A `sink` joins the first's denominator only.

        A row gives NaN if a part whose weight is in doubt counts in it.
        """
        row_max = self.softmax.row_max
        row_sum = jnp.where(self.inexact_sum > 0, jnp.nan, self.softmax.row_sum)
        output = OnlineSoftmax(row_max, row_sum, SoftmaxMode()).finish(self.accumulator, sink)
        return output, Lse.of(row_max, row_sum)
