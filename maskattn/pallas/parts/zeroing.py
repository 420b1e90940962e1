"""Zeroes fully masked queries and unseen keys in a loaded SMEM tile, since `0 * NaN` is NaN.

A token is *live* if it takes part in a visible pair.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, Shape, broadcast_index, pad_to, round_up
from maskattn._base.records import record
from maskattn.pallas.parts.registers import ROWS, Layout, Ref, load_along, span, spread
from maskattn.pallas.parts.scheduler import Owner
from maskattn.pallas.parts.shared_memory import SmemTile

# For 32 rows, 8 per warp. Warps that divided a strip's float32 columns would have bank conflicts.
_SHORT_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((32, 8), (8, 8), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


class Zeroing(NamedTuple):
    needed: jax.Array  # Whether the tile has a row to zero.
    apply: Callable[[], None]


@record
class LiveFlags:
    tokens: Ref  # `[*batch, head, token]`: 1 if the token is live.
    tiles: Ref  # `[*batch, head, tile]`: how many of the tile's tokens are not.

    @classmethod
    def of(cls, live: jax.Array, length: int, tile: int) -> Self:
        """Tokens past `length` are loaded as zeros already."""
        live = pad_to(live[..., :length], -1, round_up(length, tile), True)
        flags = live.astype(jnp.int32)
        return cls(flags, (1 - flags).reshape(*live.shape[:-1], -1, tile).sum(-1, jnp.int32))

    def first_live(self, owner: Owner, first: jax.Array, stop: jax.Array, tile: int) -> jax.Array:
        """The first tile from `first` that has a live token, or else `stop`."""
        at, last = broadcast_index(owner, self.tiles.shape), self.tiles.shape[-1] - 1
        state = lambda n: (n, (n < stop) & (self.tiles[(*at, jnp.minimum(n, last))] == tile))
        return lax.while_loop(lambda x: x[1], lambda x: state(x[0] + 1), state(first))[0]

    def zeroing(self, owner: Owner, index: Index, tile: SmemTile) -> Zeroing:
        at = broadcast_index(owner, self.tiles.shape)

        def is_live(first: Index, shape: Shape, layout: Layout) -> jax.Array:
            flags = self.tokens.at[(*at, span(index * tile.size[0] + first, shape[0]))]
            return spread(0, load_along(0, flags, layout), shape, layout) != 0

        return Zeroing(self.tiles[(*at, index)] != 0, lambda: _zero_rows(tile, is_live))


class LiveSpan(NamedTuple):
    """Tokens in `[start, stop)` are live. Those past `length` are loaded as zeros already."""

    start: jax.Array
    stop: jax.Array
    length: int

    def zeroing(self, owner: Owner, index: Index, tile: SmemTile) -> Zeroing:
        low = index * tile.size[0]

        def is_live(first: Index, shape: Shape, layout: Layout) -> jax.Array:
            token = low + first + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=layout)
            return (token >= self.start) & (token < self.stop)

        needed = (low < self.start) | (self.stop < jnp.minimum(low + tile.size[0], self.length))
        return Zeroing(needed, lambda: _zero_rows(tile, is_live))


type Live = LiveFlags | LiveSpan


def _zero_rows(tile: SmemTile, is_live: Callable[[Index, Shape, Layout], jax.Array]) -> None:
    def keep(first: Index, x: jax.Array, layout: Layout) -> tuple[jax.Array]:
        wide = x.astype(jnp.float32) if x.dtype.itemsize == 1 else x  # Float8 has no select.
        kept = jnp.where(is_live(first, x.shape, layout), wide, jnp.zeros((), wide.dtype))
        return (kept.astype(x.dtype),)

    if tile.buffer.dtype != jnp.int8:  # int8 has no NaN.
        rewrite(tile, tile, keep)


def rewrite(source: SmemTile, target: SmemTile, fn: Callable[..., tuple[jax.Array, ...]]) -> None:
    """Stores the limbs `fn(first row, values, layout)`, in pieces that need few registers."""
    rows, features = source.size
    height, width = math.gcd(rows, ROWS), max(source.buffer.width, target.buffer.width)
    layout = plgpu.Layout.MMA_ACC(target.buffer.dtype, m_warps=height // 16)
    if height < ROWS and source.buffer.dtype == jnp.float32:
        layout = _SHORT_LAYOUT

    @pl.loop(0, rows // height)
    def _(n: jax.Array) -> None:
        for column in range(0, features, width):
            piece = lambda x, column=column: x.cut(0, n * height, height).cut(1, column, width)
            piece(target).store(*fn(n * height, piece(source).load(layout), layout))
