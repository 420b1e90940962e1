"""The step that both backward kernels share: from two products to the cotangent of the dots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import negate
from maskattn._problem.patterns import Pattern
from maskattn._problem.scoring import Scoring, TileScores
from maskattn._problem.tile import PairGradient
from maskattn.pallas.kernels.base import Kernel
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import SmemTile

type Terms = dict[int, jax.Array]  # For each row, the sums of its shares in the terms' gradients.


class Factors(NamedTuple):
    """Blocks of tokens: Q and the output's cotangent, or K and V."""

    scored: SmemTile
    weighted: SmemTile

    def cut(self, first: jax.Array | int, count: int) -> Factors:
        return Factors(*(x.cut(0, first, count) for x in self))


class TileGradients(NamedTuple):
    weights: tuple[jax.Array, ...]  # After dropout. Like the next, they are a factor's parts.
    d_qk: tuple[jax.Array, ...]
    sums: Terms  # What `add_shares` gave.


class Recomputed(NamedTuple):
    scored: TileScores
    weights: jax.Array  # Before dropout.
    kept: jax.Array | None


class Derivative(NamedTuple):
    """The backward pass of one tile, between its products.

    `statistic(0)` loads each query's guarded_lse, as an exponent, and `statistic(1)` its delta.
    """

    tile: RegisterTile
    pattern: Pattern | None
    scoring: Scoring
    statistic: Callable[[int], jax.Array]
    wanted: Sequence[int]
    add_shares: Callable[[dict[int, PairGradient]], Terms]

    def recompute(self, qk: jax.Array) -> Recomputed:
        tile, scoring, mode = self.tile, self.scoring, self.scoring.kernel_softmax_mode()
        scored = scoring.score(tile, qk, self.pattern, mode)
        weights = scoring.recompute_p(scored, self.statistic(0), mode)
        if scoring.dropout is None:
            return Recomputed(scored, weights, None)
        # Dropout travels in the weights' signs: flags would spill.
        signed = lax.optimization_barrier(jnp.where(scoring.dropout.kept(tile), weights, -weights))
        return Recomputed(scored, jnp.abs(signed), negate(signed <= 0))

    def dropped(self, found: Recomputed) -> jax.Array:
        return self.scoring.p_for_pv(self.tile, found.weights, found.kept)

    def pull_back(self, found: Recomputed, dp: jax.Array) -> tuple[jax.Array, Terms]:
        """The cotangent of the dots, and what `add_shares` gives."""
        scored, weights, kept = found
        d_qk, shares = self.scoring.backward(
            self.tile, scored, weights, dp, self.statistic(1), self.wanted, kept
        )
        return d_qk, self.add_shares(shares)

    def in_registers(self, kernel: Kernel, rows: Factors, columns: Factors) -> TileGradients:
        """The whole step, from the factors of the tile's rows and columns."""

        def body(qk: Accumulator, dp: Accumulator) -> TileGradients:
            qk.add(rows.scored, columns.scored.T)
            dp.add(rows.weighted, columns.weighted.T)
            found = self.recompute(qk.read())
            d_qk, sums = self.pull_back(found, dp.read())
            factors = (limbs.of(x, kernel.shapes.dtype) for x in (self.dropped(found), d_qk))
            return TileGradients(next(factors), next(factors), sums)

        return kernel.matmul.scope(body, self.tile.shape, self.tile.shape)
