"""Zeroes the rows of a loaded tile that take part in no visible pair, since `0 * NaN` is NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._tile import Index, pad_to, record, round_up
from maskattn.pallas.products import Shared
from maskattn.pallas.registers import ROWS, load_along, span, spread

_ROWS_A_WARP = 16


class Scrub(NamedTuple):
    """Whether a tile has a row to zero, and what does it."""

    needed: jax.Array
    apply: Callable[[], None]


@record
class Live:
    """Flags for each token, `[batch, head, token]`, and for each tile whether all are set."""

    tokens: Any
    tiles: Any

    @staticmethod
    def of(live: jax.Array, length: int, tile: int) -> Live:
        """Tokens past `length` are loaded as zeros already."""
        live = pad_to(live[..., :length], 2, round_up(length, tile), True)
        whole = live.reshape(*live.shape[:2], -1, tile).all(-1)
        return Live(live.astype(jnp.int32), whole.astype(jnp.int32))

    def scrub(self, owner: tuple[Index, Index], index: Index, tile: Shared) -> Scrub:
        def keep(rows: Index, x: jax.Array, layout: Any) -> tuple[jax.Array]:
            flags = self.tokens.at[(*owner, span(index * tile.shape[0] + rows, x.shape[0]))]
            live = spread(0, load_along(0, flags, layout), x.shape, layout) != 0  # type: ignore[arg-type]
            wide = x.astype(jnp.float32) if x.dtype.itemsize == 1 else x  # No select on float8.
            return (jnp.where(live, wide, jnp.zeros((), wide.dtype)).astype(x.dtype),)

        return Scrub(self.tiles[(*owner, index)] == 0, lambda: rewrite(tile, tile, keep))


def rewrite(source: Shared, target: Shared, fn: Callable[[Index, jax.Array, Any], Any]) -> None:
    """Passes a tile through `fn(first row, values, layout)`, in pieces that need few registers."""
    rows, features = source.shape
    height, width = min(rows, ROWS), max(source.width, target.width)
    layout = plgpu.Layout.MMA_ACC(target.ref.dtype, m_warps=height // _ROWS_A_WARP)

    @pl.loop(0, rows // height)
    def _(n: jax.Array) -> None:
        for column in range(0, features, width):
            at = span(n * height, height), slice(column, column + width)
            x = plgpu.load(source.ref.at[at], layout=layout)
            target.part(*at).store(fn(n * height, x, layout))
