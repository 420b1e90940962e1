"""The step that both backward kernels share: from two products to the cotangent of the dots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import negate
from maskattn._problem.patterns import Pattern
from maskattn._problem.scoring import Scoring
from maskattn._problem.tile import Share
from maskattn.pallas.kernels.base import Kernel
from maskattn.pallas.parts import split
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import Shared


class Factors(NamedTuple):
    """Blocks of tokens: Q and the output's cotangent, or K and V."""

    scored: Shared
    weighted: Shared

    def cut(self, first: jax.Array | int, count: int) -> Factors:
        return Factors(*(x.cut(0, first, count) for x in self))


class TileGradients(NamedTuple):
    weights: tuple[jax.Array, ...]  # After dropout. Like the next, they are a factor's parts.
    d_dots: tuple[jax.Array, ...]
    sums: dict[int, jax.Array]  # What `add_shares` gave.


def tile_gradients(
    kernel: Kernel,
    tile: RegisterTile,
    pattern: Pattern | None,
    scoring: Scoring,
    factors: tuple[Factors, Factors],
    statistic: Callable[[int], jax.Array],
    wanted: Sequence[int],
    add_shares: Callable[[dict[int, Share]], dict[int, jax.Array]],
) -> TileGradients:
    """`factors` are those of the tile's rows and columns.

    `statistic(0)` loads each query's normaliser, as an exponent, and `statistic(1)` its delta.
    """
    (rows, columns), base, dtype = factors, scoring.fastest_base(), kernel.shapes.dtype

    def body(dots: Accumulator, d_weights: Accumulator) -> TileGradients:
        dots.add(rows.scored, columns.scored.T)
        d_weights.add(rows.weighted, columns.weighted.T)
        scored = scoring.score(tile, dots.read(), pattern, base)
        weights = scoring.weights(scored, statistic(0), base)
        kept = None
        if scoring.dropout is not None:  # Dropout travels in the weights' signs: flags would spill.
            signed = jnp.where(scoring.dropout.kept(tile), weights, -weights)
            signed = lax.optimization_barrier(signed)
            weights, kept = jnp.abs(signed), negate(signed <= 0)
        d_dots, shares = scoring.backward(
            tile, scored, weights, d_weights.read(), statistic(1), wanted, kept
        )
        weights = scoring.drop(tile, weights, kept)
        sums = add_shares(shares)
        return TileGradients(split.parts(weights, dtype), split.parts(d_dots, dtype), sums)

    return kernel.matmul.scope(body, tile.shape, tile.shape)
