"""The step that both backward kernels share: from two products to the cotangent of the dots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import negate
from maskattn._problem.patterns import Pattern
from maskattn._problem.scoring import Scored, Scoring
from maskattn._problem.tile import Share
from maskattn.pallas.kernels.base import Kernel
from maskattn.pallas.parts import split
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import Shared

type Terms = dict[int, jax.Array]  # For each row, the sums of its shares in the terms' gradients.


class Factors(NamedTuple):
    """Blocks of tokens: Q and the output's cotangent, or K and V."""

    scored: Shared
    weighted: Shared

    def cut(self, first: jax.Array | int, count: int) -> Factors:
        return Factors(*(x.cut(0, first, count) for x in self))


class TileGradients(NamedTuple):
    weights: tuple[jax.Array, ...]  # After dropout. Like the next, they are a factor's parts.
    d_dots: tuple[jax.Array, ...]
    sums: Terms  # What `add_shares` gave.


class Recomputed(NamedTuple):
    scored: Scored
    weights: jax.Array  # Before dropout.
    kept: jax.Array | None


class Derivative(NamedTuple):
    """The backward pass of one tile, between its products.

    `statistic(0)` loads each query's normaliser, as an exponent, and `statistic(1)` its delta.
    """

    tile: RegisterTile
    pattern: Pattern | None
    scoring: Scoring
    statistic: Callable[[int], jax.Array]
    wanted: Sequence[int]
    add_shares: Callable[[dict[int, Share]], Terms]

    def recompute(self, dots: jax.Array) -> Recomputed:
        tile, scoring, base = self.tile, self.scoring, self.scoring.fastest_base()
        scored = scoring.score(tile, dots, self.pattern, base)
        weights = scoring.weights(scored, self.statistic(0), base)
        if scoring.dropout is None:
            return Recomputed(scored, weights, None)
        # Dropout travels in the weights' signs: flags would spill.
        signed = lax.optimization_barrier(jnp.where(scoring.dropout.kept(tile), weights, -weights))
        return Recomputed(scored, jnp.abs(signed), negate(signed <= 0))

    def dropped(self, found: Recomputed) -> jax.Array:
        return self.scoring.drop(self.tile, found.weights, found.kept)

    def pull_back(self, found: Recomputed, d_weights: jax.Array) -> tuple[jax.Array, Terms]:
        """The cotangent of the dots, and what `add_shares` gives."""
        scored, weights, kept = found
        d_dots, shares = self.scoring.backward(
            self.tile, scored, weights, d_weights, self.statistic(1), self.wanted, kept
        )
        return d_dots, self.add_shares(shares)

    def in_registers(self, kernel: Kernel, rows: Factors, columns: Factors) -> TileGradients:
        """The whole step, from the factors of the tile's rows and columns."""

        def body(dots: Accumulator, d_weights: Accumulator) -> TileGradients:
            dots.add(rows.scored, columns.scored.T)
            d_weights.add(rows.weighted, columns.weighted.T)
            found = self.recompute(dots.read())
            d_dots, sums = self.pull_back(found, d_weights.read())
            factors = (split.parts(x, kernel.shapes.dtype) for x in (self.dropped(found), d_dots))
            return TileGradients(next(factors), next(factors), sums)

        return kernel.matmul.scope(body, self.tile.shape, self.tile.shape)
