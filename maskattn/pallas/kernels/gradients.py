"""The softmax's backward pass on one tile, which the dK/dV and dQ kernels share.

    P = exp(scores(Q K^T) - lse)    # The guard: a fully masked row has lse = +inf, so P = 0.
    dS = P * (dO V^T - delta)

The kernels' `ds` is dS pulled back through the score terms, such as a soft cap, to QK^T. The
softmax scale is left out of it, and applied once, to dQ and dK.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import negate, where
from maskattn._problem.patterns import Pattern
from maskattn._problem.scoring import Scoring, TileScores
from maskattn._problem.tile import PairGradient, SparseGradient
from maskattn.pallas.kernels.base import Kernel
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import SmemTile

LSE, DELTA = 0, 1  # A query's two statistics, in the order in which `preprocess` stores them.

type TermSums = dict[int, jax.Array]  # The gradients of score terms' arrays, summed along rows.
type _Operands = tuple[SmemTile, SmemTile]
type _Result = tuple[limbs.Limbs, limbs.Limbs, TermSums]


class RecomputedP(NamedTuple):
    scores: TileScores
    p: jax.Array  # Before dropout.
    kept: jax.Array | None  # The dropout mask.


class TileBackward(NamedTuple):
    tile: RegisterTile
    pattern: Pattern | None  # None on a full tile.
    scoring: Scoring
    statistic: Callable[[int], jax.Array]  # Loads `LSE` or `DELTA`, broadcast over the tile.
    term_sums: TermSums  # Over the earlier tiles.
    wanted: Sequence[int]  # The score terms' arrays that get a gradient.
    add_atomically: Callable[[dict[int, PairGradient]], None] = lambda _: None  # Biases and tables.

    def recompute_p(self, qk: jax.Array) -> RecomputedP:
        tile, scoring, mode = self.tile, self.scoring, self.scoring.kernel_softmax_mode()
        scores = scoring.score(tile, qk, self.pattern, mode)
        lse = self.statistic(LSE)  # Guarded, and in the units of `mode.exponent`.
        p = scoring.zero_fully_masked(lse, mode.exp(mode.shifted(scores.scores, lse)))
        if scoring.dropout is None:
            return RecomputedP(scores, p, None)
        # The dropout mask is kept in P's sign bits. Registers of its own would spill.
        signed = lax.optimization_barrier(jnp.where(scoring.dropout.kept(tile), p, -p))
        return RecomputedP(scores, jnp.abs(signed), negate(signed <= 0))

    def after_dropout(self, recomputed: RecomputedP) -> jax.Array:
        return self.scoring.p_for_pv(self.tile, recomputed.p, recomputed.kept)

    def ds(self, recomputed: RecomputedP, dp: jax.Array) -> tuple[jax.Array, TermSums]:
        """Returns dS, and `term_sums` with this tile added."""
        (scores, p, kept), delta = recomputed, self.statistic(DELTA)
        ds = p * (self.scoring.dp_before_dropout(self.tile, dp, kept) - delta)
        ds, d_terms = self.scoring.terms_vjp(scores, p, ds, self.wanted)
        self.add_atomically(d_terms)
        return ds, {k: x + _row_sums(d_terms[k]) for k, x in self.term_sums.items()}

    def p_and_ds(self, kernel: Kernel, *, qk: _Operands, dp: _Operands) -> _Result:
        """Runs the QK^T and dP matmuls. Returns P after dropout, dS and `term_sums`."""

        def body(qk_acc: Accumulator, dp_acc: Accumulator) -> _Result:
            qk_acc.add(*qk)
            dp_acc.add(*dp)
            recomputed, dtype = self.recompute_p(qk_acc.read()), kernel.shapes.dtype
            ds, term_sums = self.ds(recomputed, dp_acc.read())
            return limbs.of(self.after_dropout(recomputed), dtype), limbs.of(ds, dtype), term_sums

        return kernel.matmul.scope(body, self.tile.shape, self.tile.shape)


def _row_sums(d: PairGradient) -> jax.Array:
    if not isinstance(d, SparseGradient):
        return d.sum(axis=1)
    total = d.values.sum(axis=1)
    if_uniform = lambda: where(d.all_selected, total, 0)
    return lax.cond(d.is_mixed, lambda: d.dense().sum(axis=1), if_uniform)
