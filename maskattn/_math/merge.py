"""Joins attention over disjoint sets of keys, for `merge_attention` and the ring."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from maskattn._base.arrays import Shape
from maskattn._base.records import record
from maskattn._math import guard
from maskattn._math.softmax import Base, Softmax, by_row


@record
class Merge:
    """The guarded softmax, in which a part is one key, its lse the score and its output the value.

    It is differentiable.
    """

    softmax: Softmax
    accumulator: jax.Array

    @staticmethod
    def start(shape: Shape, dtype: DTypeLike) -> Merge:
        """For outputs of this shape, whose last axis is the features."""
        return Merge(Softmax.start(jnp.zeros(shape[:-1], dtype), Base()), jnp.zeros(shape, dtype))

    def add(self, outputs: jax.Array, lses: jax.Array) -> Merge:
        """Takes parts that are stacked on axis 0. An empty one may hold anything."""
        dtype = self.accumulator.dtype
        logits = jnp.moveaxis(lses.astype(dtype), 0, -1)
        softmax, weights, rescale = self.softmax.update(logits, autodiff=True)
        parts = jnp.where(guard.is_empty(lses)[..., None], 0, outputs).astype(dtype)
        added = (jnp.moveaxis(weights, -1, 0)[..., None] * parts).sum(0)
        return Merge(softmax, self.accumulator * by_row(rescale, added) + added)

    def relative_to(self, row_max: jax.Array) -> Merge:
        """The same sums under a maximum that is no smaller, so that several can be added."""
        rescale = jnp.exp(self.softmax.row_max - row_max)
        softmax = Softmax(row_max, self.softmax.row_sum * rescale, Base())
        return Merge(softmax, self.accumulator * by_row(rescale, self.accumulator))

    def finish(self, sink: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The output and the log-sum-exp. A `sink` joins the first's denominator only."""
        # Where all parts are empty, a sum of 1 keeps the derivatives of 1 / x and log(x) finite.
        nothing = self.softmax.row_sum == 0
        safe = Softmax(self.softmax.row_max, jnp.where(nothing, 1, self.softmax.row_sum), Base())
        output = jnp.where(nothing[..., None], 0, safe.finish(self.accumulator, sink))
        return output, jnp.where(nothing, -jnp.inf, safe.lse())
