"""The steps from `q . k` to a score, dropout, and their derivatives, for every backend.

A step whose field is None adds no instruction.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maskattn._pattern import Pattern
from maskattn._softmax import Base
from maskattn._tile import Tile, negate, record, static

# Key `s` of a row draws `hash(seed + s * COUNTER_STEP)`. This is 2**32 over the golden ratio.
COUNTER_STEP = np.uint32(0x9E3779B9)


class Scored(NamedTuple):
    """A tile's scores, and what their derivative needs."""

    scores: jax.Array
    visible: jax.Array | None
    dots: jax.Array
    tanh: jax.Array | None


@record
class Scoring:
    """Arrays are operands, as `_frame` defines them."""

    fixed_scale: float = static()
    softcap: float | None = static(None)
    dropout_rate: float = static(0.0)
    scale: Any = None  # Multiplies `fixed_scale`.
    bias: Any = None
    slopes: Any = None
    positions: Any = None  # Of the queries, for ALiBi.
    seeds: Any = None  # One a query, for dropout.

    def fastest_base(self) -> Base:
        """Leaves the last multiplication to the softmax, unless something is added after it."""
        if self.bias is not None or self.slopes is not None:
            return Base()
        if self.softcap is not None:
            return Base(self.softcap)
        return Base(self.fixed_scale if self.fixed_scale > 0 else None)

    def score(self, tile: Tile, dots: jax.Array, pattern: Pattern | None, base: Base) -> Scored:
        """Scales, caps, adds and hides. `pattern` is None on a full tile."""
        x, factor, tanh = dots, self.fixed_scale, None
        if self.scale is not None:
            x = x * tile.read(self.scale)
        if self.softcap is not None:
            x = tanh = jnp.tanh(x * (factor / self.softcap))
            factor = self.softcap
        if base.folded is None and factor != 1:
            x = x * factor
        visible = None if pattern is None else pattern.visible(tile)
        if self.bias is not None:
            bias = tile.read(self.bias)
            wide = bias.astype(jnp.promote_types(bias.dtype, x.dtype))
            shown = negate(wide <= float(jnp.finfo(bias.dtype).min) / 2)  # True for NaN.
            visible = shown if visible is None else visible & shown
            x = x + wide.astype(x.dtype)
        if self.slopes is not None:
            x = x - tile.read(self.slopes) * self._distance(tile, x.dtype)
        return Scored(_hide(visible, x, -jnp.inf), visible, dots, tanh)

    def kept(self, tile: Tile) -> jax.Array | None:
        """Which pairs survive dropout: a function of the row's seed and the key's index alone."""
        if self.seeds is None:
            return None
        x = tile.read(self.seeds) + tile.key_index().astype(jnp.uint32) * COUNTER_STEP
        # MurmurHash3's finaliser. Its last shift only mixes low bits, which hardly decide here.
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        return x >= np.uint32(int(self.dropout_rate * 2**32))

    @property
    def dropout_gain(self) -> float:
        """Makes up for dropped weights. It is applied to sums, not to each weight."""
        return 1 / (1 - self.dropout_rate)

    def backward(
        self,
        tile: Tile,
        scored: Scored,
        weights: jax.Array,
        d_weights: jax.Array,
        delta: jax.Array,
        wanted: frozenset[str],
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The cotangent of the dots, and each pair's share in those of the `wanted` fields.

        The first lacks the factor `fixed_scale`, which the caller applies to dQ and dK. Hidden
        pairs are selected away, not multiplied away: theirs may be infinite or NaN.
        """
        if self.seeds is not None:
            d_weights = drop(self.kept(tile), d_weights) * self.dropout_gain
        d = weights * (d_weights - delta)
        shares = {}
        if "bias" in wanted:
            shares["bias"] = d
        if "slopes" in wanted:
            shares["slopes"] = -d * self._distance(tile, d.dtype)
        if scored.tanh is not None:
            d = d * (1 - scored.tanh * scored.tanh)
        if "scale" in wanted:
            shares["scale"] = d * scored.dots * self.fixed_scale
        if self.scale is not None:
            d = d * tile.read(self.scale)
        # The weights tell which pairs are hidden, so a kernel need not keep the mask as well.
        counted = None if scored.visible is None else weights != 0
        return jax.tree.map(lambda x: _hide(counted, x, 0), (d, shares))

    def _distance(self, tile: Tile, dtype: Any) -> jax.Array:
        return jnp.abs((tile.read(self.positions) - tile.key_index()).astype(dtype))


def drop(kept: jax.Array | None, weights: jax.Array) -> jax.Array:
    return _hide(kept, weights, 0)


def _hide(visible: jax.Array | None, x: jax.Array, fill: float) -> jax.Array:
    if visible is None:
        return x
    # Mosaic does not broadcast a scalar condition, as that of a mask of shape [B, 1, 1, 1] is.
    return jnp.where(jnp.broadcast_to(visible, x.shape), x, jnp.asarray(fill, x.dtype))
