"""FlashAttention's online softmax, for every backend. The last axis of a tile of scores is keys.

start    m = guard.initial_row_max; l = 0; O = 0
update   m' = max(m, rowmax(S)); P = exp(S - m'); rescale = exp(m - m')
         l = l * rescale + rowsum(P); the caller does O = O * rescale + PV
finish   O / l, or 0 in a fully masked row (see `guard`); lse = m + log(l)
"""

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


@record
class OnlineSoftmax:
    row_max: jax.Array  # m, in the units of `mode.exponent`.
    # l. An extra last axis holds per-thread partial sums, which saves a shuffle per tile.
    row_sum: jax.Array
    mode: SoftmaxMode = static()
    exact_max: jax.Array | None = None  # For `max_logit`, where `rescale_threshold` lets m lag.

    @staticmethod
    def start(zeros: jax.Array, mode: SoftmaxMode) -> OnlineSoftmax:
        """`zeros` has one entry per row."""
        return OnlineSoftmax(zeros + mode.initial_row_max(zeros.dtype), zeros, mode)

    def update(
        self, scores: jax.Array, *, autodiff: bool = False, rescale_threshold: float = 0
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        """Takes a tile S. Returns the new state, the unnormalised P, and the rescale factor for O.

        Conditional rescaling: m stays until a logit exceeds it by over `rescale_threshold`. Each
        row decides alone, so that a key that only other rows see cannot change its rounding.
        """
        mode = self.mode
        tile_max = mode.exponent(scores.max(axis=-1))
        if autodiff:  # Softmax is invariant to m. Kernels cannot lower `stop_gradient`.
            tile_max = lax.stop_gradient(tile_max)
        row_max = jnp.maximum(self.row_max, tile_max)
        if rescale_threshold:
            keeps_max = row_max - self.row_max <= mode.from_logit(rescale_threshold)
            if mode.masks_low_scores:  # The initial m must move, or the row counts as fully masked.
                keeps_max &= self.row_max > limits.MASK_THRESHOLD
            row_max = jnp.where(keeps_max, self.row_max, row_max)
        rescale = mode.exp(self.row_max - row_max)
        p = mode.exp(mode.shifted(scores, broadcast_rows(row_max, scores)))
        if self.row_sum.ndim < scores.ndim:
            row_sum = self.row_sum * rescale + p.sum(axis=-1)
        else:  # Partial sums.
            width = self.row_sum.shape[-1]
            pieces = (p[..., n : n + width] for n in range(0, scores.shape[-1], width))
            row_sum = self.row_sum * broadcast_rows(rescale, self.row_sum)
            row_sum += functools.reduce(jnp.add, pieces)
        exact_max = maybe(lambda x: jnp.maximum(x, tile_max), self.exact_max)
        return OnlineSoftmax(row_max, row_sum, mode, exact_max), p, rescale

    def finish(
        self, accumulator: jax.Array, sink: jax.Array | None, scale: jax.Array | float = 1.0
    ) -> jax.Array:
        """The epilogue: `scale * O / l`, with any attention sink in the denominator."""
        denominator = row_sum = self._checked_sum()
        if sink is not None:
            denominator += self.mode.exp(self.mode.from_logit(sink) - self.row_max)
        output = accumulator * broadcast_rows(scale / denominator, accumulator)
        return guard.zero_fully_masked(broadcast_rows(row_sum, accumulator), output)

    def lse(self) -> jax.Array:
        """The log-sum-exp over the keys, without a sink: `-inf` in a fully masked row."""
        return self.mode.to_logit(self.row_max) + jnp.log(self._checked_sum())

    def max_logit(self) -> jax.Array:
        """The largest visible score: `-inf` in a fully masked row, and NaN where `lse` is."""
        row_sum = self._checked_sum()
        largest = self.mode.to_logit(self.row_max if self.exact_max is None else self.exact_max)
        return jnp.where(row_sum == 0, -jnp.inf, largest + row_sum * 0)

    def reduce_partial_sums(self) -> OnlineSoftmax:
        return OnlineSoftmax(self.row_max, self.row_sum.sum(axis=-1), self.mode, self.exact_max)

    @staticmethod
    def of_single_tile(scores: jax.Array, mode: SoftmaxMode) -> tuple[OnlineSoftmax, jax.Array]:
        """`start` and `update` for rows that have only one tile. Returns the state and P."""
        exponents, initial = mode.exponent(scores), mode.initial_row_max(scores.dtype)
        # Same result either way. A CPU fuses the second form with exp, which pays in long rows.
        if scores.shape[-1] < 16:
            row_max = jnp.maximum(exponents.max(axis=-1), initial)
        else:
            row_max = jnp.maximum(exponents, initial).max(axis=-1)
        p = mode.exp(mode.shifted(scores, broadcast_rows(row_max, scores)))
        return OnlineSoftmax(row_max, p.sum(axis=-1), mode), p

    def _checked_sum(self) -> jax.Array:
        """l after the kernels' per-row checks: NaN if m is too large, 0 if m never rose."""
        mode, row_sum, limit = self.mode, self.row_sum, limits.MAX_SCORE
        if mode.any_magnitude:
            return row_sum
        has_score = self.row_max > mode.initial_row_max(row_sum.dtype)
        if mode.masks_low_scores:
            row_sum = jnp.where(has_score, row_sum, row_sum * 0)  # NaN stays NaN.
            limit -= limits.UNDERFLOW  # Any nearer the threshold, masked scores would get weight.
        is_too_large = has_score & (jnp.abs(self.row_max) >= mode.from_logit(limit))
        return jnp.where(is_too_large, jnp.nan, row_sum)


class SoftmaxMode(NamedTuple):
    """How exp(S - m) is computed. The default is the textbook form.

    Attributes:
      exp2_scale: The softmax scale, if S is still unscaled: the logit is `exp2_scale * S`. It is
        folded with log2(e) into the FMA that feeds exp2, and m is kept in base 2.
      any_magnitude: Whether P must be right for all finite scores, at one more operation per
        score. The kernels instead check m once per row, and give NaN from 2^24 on.
      masks_low_scores: Whether scores of -2^24 or less count as masked without being set to
        `-inf`. This is free: m starts at -2^24, and a row whose m never rises is fully masked.
      scores_are_qk: Whether S is the raw QK^T, for which `any_magnitude` costs nothing.
    """

    exp2_scale: float | None = None
    any_magnitude: bool = True
    masks_low_scores: bool = False
    scores_are_qk: bool = False

    def initial_row_max(self, dtype: DTypeLike) -> float:
        return limits.MASK_THRESHOLD if self.masks_low_scores else guard.initial_row_max(dtype)

    def exponent(self, score: jax.Array) -> jax.Array:
        """A score in the units that `exp` takes: scaled, and in base 2, under `exp2_scale`."""
        return score if self.exp2_scale is None else score * (self.exp2_scale / math.log(2))

    def exp(self, exponent: jax.Array) -> jax.Array:
        return jnp.exp(exponent) if self.exp2_scale is None else jnp.exp2(exponent)

    def from_logit[T: (jax.Array, float)](self, logit: T) -> T:
        return logit if self.exp2_scale is None else logit * (1 / math.log(2))

    def to_logit(self, exponent: jax.Array) -> jax.Array:
        return exponent if self.exp2_scale is None else exponent * math.log(2)

    def shifted(self, scores: jax.Array, shift: jax.Array) -> jax.Array:
        """S - m or S - lse. `shift` is an exponent already."""
        exponents = self.exponent(scores)
        if self.any_magnitude and not self.scores_are_qk:
            # Changes no value, but stops the compiler from fusing scale and subtraction into an
            # FMA: unrounded, a score of 1e9 differs from its own maximum by up to 32.
            exponents = jnp.where(exponents > shift, shift, exponents)
        return exponents - shift


def broadcast_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts one value per row to the shape of `like`."""
    return lax.broadcast_in_dim(x, like.shape, tuple(range(x.ndim)))


def to_finite_lse(lse: jax.Array) -> jax.Array:
    """Replaces a fully masked row's `-inf`, which `jax.debug_infs` reports in a `jit`'s result."""
    return jnp.where(lse == -jnp.inf, jnp.finfo(lse.dtype).min, lse)


def from_finite_lse(lse: jax.Array) -> jax.Array:
    return jnp.where(lse == jnp.finfo(lse.dtype).min, -jnp.inf, lse)
