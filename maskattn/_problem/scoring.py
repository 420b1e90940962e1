"""The elementwise work between the matmuls, for every backend: QK^T to S, dropout, and dS."""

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
    seeds: jax.Array  # One per query.
    rate: float = static()

    def kept(self, tile: Tile) -> jax.Array:
        """The keep mask. It depends only on the row's seed and the key's position, not on tiles."""
        counter = lambda s: tile.coordinates.key_position(s).astype(jnp.uint32) * _COUNTER_STEP
        x = tile.read(self.seeds) + tile.per_key(counter)
        # MurmurHash3's finaliser, less its last shift, which mixes only the low bits.
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x >= np.uint32(int(self.rate * 2**32))


class TileScores(NamedTuple):
    """A tile of S, and what its VJP needs."""

    scores: jax.Array
    has_masked: bool  # Whether any mask was applied.
    terms: Sequence[TermResult]


@record
class Scoring:
    """S is QK^T times `scale`, passed through `terms` in order, and then masked."""

    scale: float = static()
    terms: tuple[Term, ...] = ()
    dropout: Dropout | None = None
    value_token_scale: jax.Array | None = None  # Dequantises V. It has no backward pass.

    def score(
        self, tile: Tile, qk: jax.Array, pattern: Pattern | None, mode: SoftmaxMode
    ) -> TileScores:
        """S from QK^T, with `-inf` at masked pairs. `pattern` is None on a full tile."""
        x, results = qk, []
        *scales, last = (1.0 if scale is None else scale for scale in self._deferred_scales())
        visible = None if pattern is None else pattern.visible(tile)
        for term, scale in zip(self.terms, scales, strict=True):
            results.append(term.apply(tile, x, scale))
            x, visible = results[-1].scores, _both(visible, results[-1].visible)
        x = times(x, last) if mode.exp2_scale is None else x
        if self.masks_low_scores and not mode.masks_low_scores:
            visible = _both(visible, negate(x <= MASK_THRESHOLD))  # NaN stays visible.
        return TileScores(_select(visible, x, -jnp.inf), visible is not None, results)

    def p_for_pv(self, tile: Tile, p: jax.Array, kept: jax.Array | None = None) -> jax.Array:
        """Applies V's per-token scale and dropout to P. `kept` is a precomputed `Dropout.kept`."""
        if self.value_token_scale is not None:  # A masked token's scale may be NaN.
            p = _select(p != 0, p * tile.read(self.value_token_scale), 0)
        if self.dropout is None:
            return p
        return _select(self.dropout.kept(tile) if kept is None else kept, p, 0)

    def zero_fully_masked(self, guarded_lse: jax.Array, p: jax.Array) -> jax.Array:
        """Zeroes P in fully masked rows, where a singular term may turn the zeroed Q into NaN."""
        return _select(guarded_lse != jnp.inf if self.is_singular else None, p, 0)

    def dp_before_dropout(
        self, tile: Tile, dp: jax.Array, kept: jax.Array | None = None
    ) -> jax.Array:
        return times(self.p_for_pv(tile, dp, kept), self.dropout_scale)

    def terms_vjp(
        self, scored: TileScores, p: jax.Array, ds: jax.Array, wanted: Sequence[int]
    ) -> tuple[jax.Array, dict[int, PairGradient]]:
        """From dS, the cotangent of QK^T and the gradients of the terms' `wanted` arrays.

        The cotangent lacks the factor `scale`, which the caller applies to dQ and dK. Masked pairs
        are zeroed by a select, not a multiplication, since their values may be infinite or NaN.
        """
        gradients: list = []
        for term in reversed(scored.terms):
            ds, own = term.pullback(ds)
            gradients[:0] = own
        # P is 0 at masked pairs, so a kernel need not keep the mask in registers too.
        visible = p != 0 if scored.has_masked or self.is_singular else None
        d_qk = _select(visible, ds, 0)
        visible = p != 0 if visible is None and wanted and self.may_mask else visible

        def zero_masked(x: PairGradient) -> PairGradient:
            if isinstance(x, SparseGradient):
                return x._replace(values=_select(visible, x.values, 0))
            return _select(visible, x, 0)

        return d_qk, {n: zero_masked(gradients[n]()) for n in wanted}

    def tangent(
        self, tile: Tile, scored: TileScores, d_qk: jax.Array, d_terms: Sequence[Term | None]
    ) -> jax.Array:
        """The JVP of `score`. `d_terms` are the terms with tangents, or None, in place of arrays.

        Terms are elementwise, so the pullback of ones gives their partial derivatives.
        """
        ds = d_qk * self.scale
        for term, d_term in zip(scored.terms, d_terms, strict=True):
            slope, partials = term.pullback(jnp.ones_like(ds))
            ds *= slope
            for partial, x in zip(partials, jax.tree.leaves(d_term, is_leaf=lambda x: x is None)):
                if partial is None or x is None:
                    continue
                index = slopes.entry if isinstance(slopes := partial(), SparseGradient) else None
                slopes = slopes.dense() if isinstance(slopes, SparseGradient) else slopes
                dx = (tile.read(x) if index is None else tile.lookup(x, index())).astype(ds.dtype)
                ds += jnp.where(slopes == 0, 0, slopes * dx)  # An unused entry may be NaN.
        return ds

    def kernel_softmax_mode(self) -> SoftmaxMode:
        """Folds the last deferred scale into exp2, if there is one and it is positive."""
        scale = self._deferred_scales()[-1]
        scale = scale if scale is not None and scale > 0 else None
        return SoftmaxMode(scale, any_magnitude=False, masks_low_scores=self.masks_low_scores)

    @property
    def dropout_scale(self) -> float:
        """Applied once to O and dV, not to every entry of P."""
        return 1.0 if self.dropout is None else 1 / (1 - self.dropout.rate)

    @property
    def may_mask(self) -> bool:
        return self.masks_low_scores or any(x.may_mask or x.may_give_infinity for x in self.terms)

    @property
    def masks_low_scores(self) -> bool:
        """Whether a final score can be -2^24 or less, and so mask. A last softcap prevents it."""
        return any(x.masks_low_scores for x in self.terms) and self._deferred_scales()[-1] is None

    @property
    def is_singular(self) -> bool:
        """Whether a pair with P = 0 can have NaN for its score or its derivative."""
        feeds_infinity = any(term.may_give_infinity for term in self.terms[:-1])
        return feeds_infinity or any(term.is_singular for term in self.terms)

    def _deferred_scales(self) -> list[float | None]:
        """The deferred scale (see `Term`) before each term, and after the last."""
        scales: list[float | None] = [self.scale]
        for term in self.terms:
            scales.append(term.deferred_scale(scales[-1]))
        return scales


def _both(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
    return b if a is None else a if b is None else a & b


def _select(keep: jax.Array | None, x: jax.Array, fill: float) -> jax.Array:
    return x if keep is None else where(keep, x, jnp.asarray(fill, x.dtype))
