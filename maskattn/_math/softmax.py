"""The online softmax, for every backend. Rows are all axes but the last."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from maskattn._base.records import maybe, record, static
from maskattn._math import guard, limits


def broadcast_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """Spreads one value a row over the shape of `like`."""
    return lax.broadcast_in_dim(x, like.shape, tuple(range(x.ndim)))


def to_finite_lse(lse: jax.Array) -> jax.Array:
    """A log-sum-exp as it leaves a `jit`, where `jax.debug_infs` would report an empty row's."""
    return jnp.where(lse == -jnp.inf, jnp.finfo(lse.dtype).min, lse)


def from_finite_lse(lse: jax.Array) -> jax.Array:
    """Undoes `to_finite_lse`."""
    return jnp.where(lse == jnp.finfo(lse.dtype).min, -jnp.inf, lse)


class SoftmaxMode(NamedTuple):
    """How scores turn into weights.

    Attributes:
      folded: If given, a logit is `folded * score`, and that factor rides in the one fused
        multiply-add that feeds a base-2 exponential. Otherwise a score is its logit.
      any_size: Whether weights are right for all finite scores, which costs an operation a score.
        The kernels do without: they test each row's maximum once, and give NaN from 2^24 on.
      masks_low_scores: Whether a score of -2^24 or less is hidden, without being `-inf`.
        The running maximum starts there, so this too costs nothing a score.
      scores_are_qk: Whether scores come straight from QK^T, and so need no such operation.
    """

    folded: float | None = None
    any_size: bool = True
    masks_low_scores: bool = False
    scores_are_qk: bool = False

    def initial_row_max(self, dtype: DTypeLike) -> float:
        return limits.MASK_THRESHOLD if self.masks_low_scores else guard.initial_row_max(dtype)

    def exponent(self, score: jax.Array) -> jax.Array:
        return score if self.folded is None else score * (self.folded / math.log(2))

    def exp(self, exponent: jax.Array) -> jax.Array:
        return jnp.exp(exponent) if self.folded is None else jnp.exp2(exponent)

    def from_logit[T: (jax.Array, float)](self, logit: T) -> T:
        return logit if self.folded is None else logit * (1 / math.log(2))

    def to_logit(self, exponent: jax.Array) -> jax.Array:
        return exponent if self.folded is None else exponent * math.log(2)

    def shifted(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        """The exponents of `scores`, less a `shift` that is an exponent, and the row's largest."""
        exponents = self.exponent(scores)
        if self.any_size and not self.scores_are_qk:
            # This changes no value. It keeps the compiler from fusing the scale's multiplication
            # with the subtraction: unrounded, a score of 1e9 is up to 32 from its own maximum.
            exponents = jnp.where(exponents > shift, shift, exponents)
        return exponents - shift

    def weights(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        return self.exp(self.shifted(scores, shift))


@record
class OnlineSoftmax:
    """Each row's largest exponent so far, and its total weight relative to that.

    Until it is `reduce_partial_sums`, `row_sum` may have a last axis of partial sums.
    A kernel's threads then
    need not add up their sums with each other at every tile.
    """

    row_max: jax.Array
    row_sum: jax.Array
    mode: SoftmaxMode = static()
    # The exact maximum, kept only where `max_logit` is needed and `row_max` may lag.
    exact_max: jax.Array | None = None

    @staticmethod
    def start(zeros: jax.Array, mode: SoftmaxMode) -> OnlineSoftmax:
        """The state before any key. `zeros` has one entry a row."""
        return OnlineSoftmax(zeros + mode.initial_row_max(zeros.dtype), zeros, mode)

    @staticmethod
    def of_single_tile(scores: jax.Array, mode: SoftmaxMode) -> tuple[OnlineSoftmax, jax.Array]:
        """The state after a row's only tile, and that tile's weights."""
        exponents, initial = mode.exponent(scores), mode.initial_row_max(scores.dtype)
        # Both give one result. A CPU fuses the second with the exponentials, a gain in long rows.
        if scores.shape[-1] < 16:
            row_max = jnp.maximum(exponents.max(axis=-1), initial)
        else:
            row_max = jnp.maximum(exponents, initial).max(axis=-1)
        weights = mode.weights(scores, broadcast_rows(row_max, scores))
        return OnlineSoftmax(row_max, weights.sum(axis=-1), mode), weights

    def update(
        self, scores: jax.Array, *, autodiff: bool = False, rescale_threshold: float = 0
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        """Takes in a tile. Returns the state, the tile's weights, and the factor for older sums.

        A row keeps its maximum, and so has the factor 1, while no logit exceeds it by over
        `rescale_threshold`.
        Each row decides for itself, so that no key changes a bit of a row that it is hidden from.
        """
        largest = self.mode.exponent(scores.max(axis=-1))
        if autodiff:  # No result depends on the maximum. Kernels cannot lower this primitive.
            largest = lax.stop_gradient(largest)
        row_max = jnp.maximum(self.row_max, largest)
        if rescale_threshold:
            is_near = row_max - self.row_max <= self.mode.from_logit(rescale_threshold)
            if (
                self.mode.masks_low_scores
            ):  # A maximum that is still the initial one means an empty row.
                is_near &= self.row_max > limits.MASK_THRESHOLD
            row_max = jnp.where(is_near, self.row_max, row_max)
        rescale = self.mode.exp(self.row_max - row_max)
        weights = self.mode.weights(scores, broadcast_rows(row_max, scores))
        if self.row_sum.ndim < scores.ndim:
            row_sum = self.row_sum * rescale + weights.sum(axis=-1)
        else:
            width = self.row_sum.shape[-1]
            parts = (weights[..., n : n + width] for n in range(0, scores.shape[-1], width))
            older = self.row_sum * broadcast_rows(rescale, self.row_sum)
            row_sum = older + functools.reduce(jnp.add, parts)
        exact_max = maybe(lambda x: jnp.maximum(x, largest), self.exact_max)
        return OnlineSoftmax(row_max, row_sum, self.mode, exact_max), weights, rescale

    def reduce_partial_sums(self) -> OnlineSoftmax:
        return OnlineSoftmax(self.row_max, self.row_sum.sum(axis=-1), self.mode, self.exact_max)

    def lse(self) -> jax.Array:
        """Over the keys alone, without a sink. It is `-inf` for an empty row."""
        return self.mode.to_logit(self.row_max) + jnp.log(self._checked_sum())

    def max_logit(self) -> jax.Array:
        """The largest visible score: `-inf` in a fully masked row, and NaN where `lse` is."""
        row_sum = self._checked_sum()
        largest = self.mode.to_logit(self.row_max if self.exact_max is None else self.exact_max)
        return jnp.where(row_sum == 0, -jnp.inf, largest + row_sum * 0)

    def finish(
        self, accumulator: jax.Array, sink: jax.Array | None, gain: jax.Array | float = 1.0
    ) -> jax.Array:
        """Normalises the weighted sum of values, and multiplies it by `gain`."""
        row_sum = over_keys = self._checked_sum()
        if sink is not None:
            row_sum += self.mode.exp(self.mode.from_logit(sink) - self.row_max)
        factor = gain / row_sum
        output = accumulator * broadcast_rows(factor, accumulator)
        return guard.zero_fully_masked(broadcast_rows(over_keys, accumulator), output)

    def _checked_sum(self) -> jax.Array:
        """`row_sum` after the tests that a kernel makes once a row, in place of once a score."""
        mode, row_sum, limit = self.mode, self.row_sum, limits.HUGE
        if mode.any_size:
            return row_sum
        has_score = self.row_max > mode.initial_row_max(row_sum.dtype)
        if mode.masks_low_scores:
            row_sum = jnp.where(has_score, row_sum, row_sum * 0)  # NaN stays NaN.
            limit -= limits.UNDERFLOW  # Any nearer to the bound, hidden scores would have weight.
        is_huge = has_score & (jnp.abs(self.row_max) >= mode.from_logit(limit))
        return jnp.where(is_huge, jnp.nan, row_sum)
