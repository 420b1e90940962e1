"""The way from a tile of `q . k` to its scores, dropout, and the way back, for every backend."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maskattn._base.arrays import negate, where
from maskattn._base.records import record, static
from maskattn._math.limits import MASK_THRESHOLD
from maskattn._math.softmax import SoftmaxMode
from maskattn._problem.patterns import Pattern
from maskattn._problem.terms import Term, TermResult, times
from maskattn._problem.tile import PairGradient, SparseGradient, Tile

# Key `s` of a row draws `hash(seed + s * _COUNTER_STEP)`. This is 2**32 over the golden ratio.
_COUNTER_STEP = np.uint32(0x9E3779B9)


@record
class Dropout:
    seeds: jax.Array  # One a query.
    rate: float = static()

    def kept(self, tile: Tile) -> jax.Array:
        """Which pairs survive: a function of the row's seed and the key's position alone."""
        counter = lambda s: tile.coordinates.key_position(s).astype(jnp.uint32) * _COUNTER_STEP
        x = tile.read(self.seeds) + tile.per_key(counter)
        # MurmurHash3's finaliser. Its last shift only mixes low bits, which hardly decide here.
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x >= np.uint32(int(self.rate * 2**32))


class TileScores(NamedTuple):
    """A tile's scores, and what their derivative needs."""

    scores: jax.Array
    has_masked: bool
    steps: Sequence[TermResult]


@record
class Scoring:
    """`q . k` is multiplied by `scale`, and goes through the `terms` in order."""

    scale: float = static()
    terms: tuple[Term, ...] = ()
    dropout: Dropout | None = None
    value_token_scale: jax.Array | None = (
        None  # As `Source.value_token_scale`. It has no backward pass.
    )

    @property
    def dropout_scale(self) -> float:
        """Makes up for dropped weights. It is applied to sums, not to each weight."""
        return 1.0 if self.dropout is None else 1 / (1 - self.dropout.rate)

    @property
    def may_mask(self) -> bool:
        return self.masks_low_scores or any(x.may_mask or x.may_give_infinity for x in self.terms)

    @property
    def masks_low_scores(self) -> bool:
        """Whether a final score of -2^24 or less can occur, and hides. A cap keeps it above."""
        return any(term.masks_low_scores for term in self.terms) and self._factors()[-1] is None

    @property
    def is_singular(self) -> bool:
        """Whether a pair that weighs nothing can have NaN for its score or its derivative."""
        after_infinity = sum(term.may_give_infinity for term in self.terms[:-1])
        return after_infinity > 0 or any(term.is_singular for term in self.terms)

    def kernel_softmax_mode(self) -> SoftmaxMode:
        """The kernels' base. It folds in the last multiplication, unless an addition follows."""
        factor = self._factors()[-1]
        folded = factor if factor is not None and factor > 0 else None
        return SoftmaxMode(folded, any_size=False, masks_low_scores=self.masks_low_scores)

    def score(
        self, tile: Tile, qk: jax.Array, pattern: Pattern | None, mode: SoftmaxMode
    ) -> TileScores:
        """Applies the terms, and hides. `pattern` is None on a full tile."""
        x, steps = qk, []
        *factors, last = (1.0 if factor is None else factor for factor in self._factors())
        visible = None if pattern is None else pattern.visible(tile)
        for term, factor in zip(self.terms, factors, strict=True):
            steps.append(term.apply(tile, x, factor))
            x, _, shown = steps[-1]
            visible = shown if visible is None else visible if shown is None else visible & shown
        x = times(x, last) if mode.folded is None else x
        if self.masks_low_scores and not mode.masks_low_scores:
            shown = negate(x <= MASK_THRESHOLD)  # True for NaN.
            visible = shown if visible is None else visible & shown
        return TileScores(_hide(visible, x, -jnp.inf), visible is not None, steps)

    def recompute_p(
        self, scored: TileScores, guarded_lse: jax.Array, mode: SoftmaxMode
    ) -> jax.Array:
        """Recomputes the weights."""
        return self.zero_fully_masked(guarded_lse, mode.weights(scored.scores, guarded_lse))

    def zero_fully_masked(self, guarded_lse: jax.Array, weights: jax.Array) -> jax.Array:
        """An empty row's query is zeroed, and a term may make NaN of it."""
        return _hide(guarded_lse != jnp.inf if self.is_singular else None, weights, 0)

    def p_for_pv(self, tile: Tile, weights: jax.Array, kept: jax.Array | None = None) -> jax.Array:
        """P as it enters PV, after the row sum: with dropout, and V's scale for each token.

        `kept` is for a caller that has `Dropout.kept` already.
        """
        if self.value_token_scale is not None:  # The scale of a hidden token may be NaN.
            weights = _hide(weights != 0, weights * tile.read(self.value_token_scale), 0)
        if self.dropout is None:
            return weights
        return _hide(self.dropout.kept(tile) if kept is None else kept, weights, 0)

    def backward(
        self,
        tile: Tile,
        scored: TileScores,
        weights: jax.Array,
        dp: jax.Array,
        delta: jax.Array,
        wanted: Sequence[int],
        kept: jax.Array | None = None,
    ) -> tuple[jax.Array, dict[int, PairGradient]]:
        """`terms_vjp` of dS = P * (dP - delta). `dp` is dO V^T."""
        ds = weights * (self.dp_before_dropout(tile, dp, kept) - delta)
        return self.terms_vjp(scored, weights, ds, wanted)

    def dp_before_dropout(
        self, tile: Tile, dp: jax.Array, kept: jax.Array | None = None
    ) -> jax.Array:
        """dP, from the cotangent of the weights after dropout."""
        return times(self.p_for_pv(tile, dp, kept), self.dropout_scale)

    def terms_vjp(
        self, scored: TileScores, weights: jax.Array, d: jax.Array, wanted: Sequence[int]
    ) -> tuple[jax.Array, dict[int, PairGradient]]:
        """From dS, the cotangent of the dots, and each pair's share in the `wanted` gradients.

        The first lacks the factor `scale`, which the caller applies to dQ and dK. `wanted` counts
        through the arrays of the terms. Hidden pairs are selected away, not multiplied away:
        theirs may be infinite or NaN.
        """
        shares: list = []
        for step in reversed(scored.steps):
            d, own = step.pullback(d)
            shares[:0] = own
        # The weights tell which pairs are hidden, so a kernel need not keep the mask as well.
        counted = weights != 0 if scored.has_masked or self.is_singular else None
        d = _hide(counted, d, 0)
        counted = weights != 0 if counted is None and wanted and self.may_mask else counted

        def only_counted(x: PairGradient) -> PairGradient:
            if isinstance(x, SparseGradient):
                return x._replace(values=_hide(counted, x.values, 0))
            return _hide(counted, x, 0)

        return d, {n: only_counted(shares[n]()) for n in wanted}

    def tangent(
        self, tile: Tile, scored: TileScores, d_qk: jax.Array, moved: Sequence[Term | None]
    ) -> jax.Array:
        """The tangent of the scores. `moved` are the terms with tangents, or None, for arrays.

        Terms work pair by pair, so a pullback of ones gives their partial derivatives.
        """
        d = d_qk * self.scale
        for step, term in zip(scored.steps, moved, strict=True):
            slope, shares = step.pullback(jnp.ones_like(d))
            d *= slope
            for share, x in zip(shares, jax.tree.leaves(term, is_leaf=lambda x: x is None)):
                if share is None or x is None:
                    continue
                index = slopes.entry if isinstance(slopes := share(), SparseGradient) else None
                slopes = slopes.dense() if isinstance(slopes, SparseGradient) else slopes
                entries = (tile.read(x) if index is None else tile.lookup(x, index())).astype(
                    d.dtype
                )
                d += jnp.where(slopes == 0, 0, slopes * entries)  # An unused entry may be NaN.
        return d

    def _factors(self) -> list[float | None]:
        """What the scores lack before each term, and after the last."""
        factors: list[float | None] = [self.scale]
        for term in self.terms:
            factors.append(term.factor_after(factors[-1]))
        return factors


def _hide(visible: jax.Array | None, x: jax.Array, fill: float) -> jax.Array:
    return x if visible is None else where(visible, x, jnp.asarray(fill, x.dtype))
