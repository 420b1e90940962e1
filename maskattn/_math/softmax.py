"""The online softmax, for every backend. Rows are all axes but the last."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from maskattn._base.records import record, static
from maskattn._math import guard, limits


def by_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Spreads one value a row over the shape of `like`."""
    return lax.broadcast_in_dim(x, like.shape, tuple(range(x.ndim)))


def finite_lse(lse: jax.Array) -> jax.Array:
    """A log-sum-exp as it leaves a `jit`, where `jax.debug_infs` would report an empty row's."""
    return jnp.where(lse == -jnp.inf, jnp.finfo(lse.dtype).min, lse)


def true_lse(lse: jax.Array) -> jax.Array:
    """Undoes `finite_lse`."""
    return jnp.where(lse == jnp.finfo(lse.dtype).min, -jnp.inf, lse)


class Base(NamedTuple):
    """How scores turn into weights.

    Attributes:
      folded: If given, a logit is `folded * score`, and that factor rides in the one fused
        multiply-add that feeds a base-2 exponential. Otherwise a score is its logit.
      any_size: Whether weights are right for all finite scores, which costs an operation a score.
        The kernels do without: they test each row's maximum once, and give NaN from 2^24 on.
      hides_low: Whether a score of -2^24 or less is hidden, though it has not been made `-inf`.
        The running maximum starts there, so this too costs nothing a score.
      are_dots: Whether scores come straight from QK^T, and so need no such operation.
    """

    folded: float | None = None
    any_size: bool = True
    hides_low: bool = False
    are_dots: bool = False

    def initial_maximum(self, dtype: DTypeLike) -> float:
        return limits.HIDING if self.hides_low else guard.initial_maximum(dtype)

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
        if self.any_size and not self.are_dots:
            # This changes no value. It keeps the compiler from fusing the scale's multiplication
            # with the subtraction: unrounded, a score of 1e9 is up to 32 from its own maximum.
            exponents = jnp.where(exponents > shift, shift, exponents)
        return exponents - shift

    def weights(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        return self.exp(self.shifted(scores, shift))


@record
class Softmax:
    """Each row's largest exponent so far, and its total weight relative to that.

    Until it is `gathered`, `row_sum` may have a last axis of partial sums. A kernel's threads then
    need not add up their sums with each other at every tile.
    """

    row_max: jax.Array
    row_sum: jax.Array
    base: Base = static()

    @staticmethod
    def start(zeros: jax.Array, base: Base) -> Softmax:
        """The state before any key. `zeros` has one entry a row."""
        return Softmax(zeros + base.initial_maximum(zeros.dtype), zeros, base)

    @staticmethod
    def of(scores: jax.Array, base: Base) -> tuple[Softmax, jax.Array]:
        """The state after a row's only tile, and that tile's weights."""
        exponents, initial = base.exponent(scores), base.initial_maximum(scores.dtype)
        # Both give one result. A CPU fuses the second with the exponentials, a gain in long rows.
        if scores.shape[-1] < 16:
            row_max = jnp.maximum(exponents.max(axis=-1), initial)
        else:
            row_max = jnp.maximum(exponents, initial).max(axis=-1)
        weights = base.weights(scores, by_row(row_max, scores))
        return Softmax(row_max, weights.sum(axis=-1), base), weights

    def update(
        self, scores: jax.Array, *, autodiff: bool = False, slack: float = 0
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Takes in a tile. Returns the state, the tile's weights, and the factor for older sums.

        A row keeps its maximum, and so has the factor 1, while no logit exceeds it by over `slack`.
        Each row decides for itself, so that no key changes a bit of a row that it is hidden from.
        """
        largest = self.base.exponent(scores.max(axis=-1))
        if autodiff:  # No result depends on the maximum. Kernels cannot lower this primitive.
            largest = lax.stop_gradient(largest)
        row_max = jnp.maximum(self.row_max, largest)
        if slack:
            is_near = row_max - self.row_max <= self.base.from_logit(slack)
            if self.base.hides_low:  # A maximum that is still the initial one means an empty row.
                is_near &= self.row_max > limits.HIDING
            row_max = jnp.where(is_near, self.row_max, row_max)
        rescale = self.base.exp(self.row_max - row_max)
        weights = self.base.weights(scores, by_row(row_max, scores))
        if self.row_sum.ndim < scores.ndim:
            row_sum = self.row_sum * rescale + weights.sum(axis=-1)
        else:
            width = self.row_sum.shape[-1]
            parts = (weights[..., n : n + width] for n in range(0, scores.shape[-1], width))
            older = self.row_sum * by_row(rescale, self.row_sum)
            row_sum = older + functools.reduce(jnp.add, parts)
        return Softmax(row_max, row_sum, self.base), weights, rescale

    def gathered(self) -> Softmax:
        return Softmax(self.row_max, self.row_sum.sum(axis=-1), self.base)

    def lse(self) -> jax.Array:
        """Over the keys alone, without a sink. It is `-inf` for an empty row."""
        return self.base.to_logit(self.row_max) + jnp.log(self._checked_sum())

    def finish(
        self, accumulator: jax.Array, sink: jax.Array | None, gain: jax.Array | float = 1.0
    ) -> jax.Array:
        """Normalises the weighted sum of values, and multiplies it by `gain`."""
        row_sum = over_keys = self._checked_sum()
        if sink is not None:
            row_sum += self.base.exp(self.base.from_logit(sink) - self.row_max)
        factor = gain / row_sum
        output = accumulator * by_row(factor, accumulator)
        return guard.unless_empty(by_row(over_keys, accumulator), output)

    def _checked_sum(self) -> jax.Array:
        """`row_sum` after the tests that a kernel makes once a row, in place of once a score."""
        base, row_sum, limit = self.base, self.row_sum, limits.HUGE
        if base.any_size:
            return row_sum
        has_score = self.row_max > base.initial_maximum(row_sum.dtype)
        if base.hides_low:
            row_sum = jnp.where(has_score, row_sum, row_sum * 0)  # NaN stays NaN.
            limit -= limits.UNDERFLOW  # Any nearer to the bound, hidden scores would have weight.
        is_huge = has_score & (jnp.abs(self.row_max) >= base.from_logit(limit))
        return jnp.where(is_huge, jnp.nan, row_sum)
