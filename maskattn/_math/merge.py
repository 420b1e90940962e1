"""Merges partial results over disjoint sets of keys, for `merge_attention` and ring attention.

This is the online softmax again: each partial result is a key, with its lse as S and its O as V.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maskattn._base.arrays import Shape
from maskattn._base.records import record
from maskattn._math import guard
from maskattn._math.lse import Lse
from maskattn._math.softmax import OnlineSoftmax, SoftmaxMode, broadcast_rows

_softmax = functools.partial(OnlineSoftmax, mode=SoftmaxMode())


def merge_stacked(outputs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The output and lse of partial results that are stacked on axis 0. Differentiable."""
    start = OnlineSoftmax.start(jnp.zeros(lses.shape[1:], lses.dtype), SoftmaxMode())
    softmax, weights, _ = start.update(jnp.moveaxis(lses, 0, -1), autodiff=True)
    # In a fully masked row, l = 1 keeps the derivatives of 1 / l and log(l) finite.
    masked = softmax.row_sum == 0
    safe = _softmax(softmax.row_max, jnp.where(masked, 1, softmax.row_sum))
    # Normalising first gives a result that has all of the weight an lse gradient of exactly 0.
    weights = jnp.moveaxis(safe.finish(weights, None), -1, 0)
    output = (weights[..., None] * _guarded(lses, outputs)).sum(0)
    return jnp.where(masked[..., None], 0, output), jnp.where(masked, -jnp.inf, safe.lse())


def _guarded(lse: jax.Array, output: jax.Array) -> jax.Array:
    """Zeroes a partial result's fully masked rows, which may hold anything."""
    return jnp.where(guard.is_fully_masked(lse)[..., None], 0, output).astype(lse.dtype)


@record
class RunningMerge:
    """A merge that takes partial results one at a time."""

    softmax: OnlineSoftmax
    accumulator: jax.Array
    inexact_sum: jax.Array  # The share of l from results whose `Lse.low` is NaN.
    max_logit: jax.Array | None = None

    @staticmethod
    def start(shape: Shape, dtype: DTypeLike, with_max_logit: bool = False) -> RunningMerge:
        """`shape` is that of the output."""
        zeros = jnp.zeros(shape[:-1], dtype)
        max_logit = zeros - jnp.inf if with_max_logit else None
        softmax = OnlineSoftmax.start(zeros, SoftmaxMode())
        return RunningMerge(softmax, jnp.zeros(shape, dtype), zeros, max_logit)

    def add(self, output: jax.Array, lse: Lse, max_logit: jax.Array | None = None) -> RunningMerge:
        older = self.relative_to(jnp.maximum(self.softmax.row_max, lse.high))
        row_max, is_inexact = older.softmax.row_max, jnp.isnan(lse.low)
        weight = jnp.exp((lse.high - row_max) + jnp.where(is_inexact, 0, lse.low))
        return RunningMerge(
            _softmax(row_max, older.softmax.row_sum + weight),
            older.accumulator + broadcast_rows(weight, output) * _guarded(lse.high, output),
            older.inexact_sum + jnp.where(is_inexact, weight, 0),
            jax.tree.map(jnp.maximum, self.max_logit, max_logit),
        )

    def relative_to(self, row_max: jax.Array) -> RunningMerge:
        """Rescales to an m that is no smaller, so that several merges can be added."""
        rescale = jnp.exp(self.softmax.row_max - row_max)
        return RunningMerge(
            _softmax(row_max, self.softmax.row_sum * rescale),
            self.accumulator * broadcast_rows(rescale, self.accumulator),
            self.inexact_sum * rescale,
            self.max_logit,
        )

    def finish(self, sink: jax.Array | None = None) -> tuple[jax.Array, Lse]:
        """The output and the lse, which excludes `sink`. NaN where an inexact lse has weight."""
        row_max = self.softmax.row_max
        row_sum = jnp.where(self.inexact_sum > 0, jnp.nan, self.softmax.row_sum)
        output = _softmax(row_max, row_sum).finish(self.accumulator, sink)
        return output, Lse.of(row_max, row_sum)
