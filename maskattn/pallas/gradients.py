"""The step that both backward kernels share: from two products to the cotangent of the dots."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from maskattn import _scores
from maskattn._pattern import Pattern
from maskattn._scores import Scoring
from maskattn.pallas import products, split
from maskattn.pallas.gpu import Family
from maskattn.pallas.products import Shared, Sum
from maskattn.pallas.registers import RegisterTile


class Factors(NamedTuple):
    """Blocks of tokens: Q and the output's cotangent, or K and V."""

    scored: Shared
    weighted: Shared


class TileGradients(NamedTuple):
    weights: tuple[jax.Array, ...]  # After dropout. Like the next, they are a factor's parts.
    d_dots: tuple[jax.Array, ...]
    shares: dict[str, jax.Array]


def tile_gradients(
    family: Family,
    tile: RegisterTile,
    pattern: Pattern | None,
    scoring: Scoring,
    factors: tuple[Factors, Factors],
    statistics: tuple[Callable[[], jax.Array], Callable[[], jax.Array]],
    wanted: frozenset[str] = frozenset(),
) -> TileGradients:
    """`factors` are those of the tile's rows and columns.

    `statistics` load each query's normaliser, as an exponent, and its delta, when they are due.
    """
    (rows, columns), (normaliser, delta), base = factors, statistics, scoring.fastest_base()
    dtype = rows.scored.ref.dtype if rows.scored.low is None else jnp.float32

    def body(dots: Sum, d_weights: Sum) -> TileGradients:
        dots.add(rows.scored, columns.scored.T)
        d_weights.add(rows.weighted, columns.weighted.T)
        scored = scoring.score(tile, dots.read(running=1), pattern, base)
        weights = base.weights(scored.scores, normaliser())
        d_dots, shares = scoring.backward(tile, scored, weights, d_weights.read(), delta(), wanted)
        weights = _scores.drop(scoring.kept(tile), weights)
        return TileGradients(split.parts(weights, dtype), split.parts(d_dots, dtype), shares)

    return products.with_sums(family, body, tile.shape, tile.shape)
