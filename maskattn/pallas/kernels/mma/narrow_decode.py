"""Decoding for at most 16 rows, such as one token of a GQA group, with `mma.sync` on any card.

The other kernels give each warp 16 of 64 queries, which here would be padding in three warps out of
four. So the warps share the queries and split each tile's keys, as blocks do in split-KV:

    for each tile, in each warp:              # No warp needs another's results.
        S = Q K^T over the warp's keys        # FP8 and int8 are converted in registers.
        P = the warp's own online softmax of S
        O = O * rescale + P V
    merge the four softmax states and outputs through SMEM

What comes before and after this loop is `DecodeKernel`'s.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.base import KernelShapes, Tiles
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardScratch
from maskattn.pallas.kernels.mma.matmul import NARROW, Mma
from maskattn.pallas.parts import launch, warp_mma
from maskattn.pallas.parts.registers import COLUMNS, LAYOUT, ROWS, RegisterTile, spread, zeros
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import for_each_tile

_HALF = warp_mma.QUERIES // 2
_HELD_FEATURES = 128  # Up to this head size, Q stays in registers.
_SMALLEST_QUANTISED = 64  # Head size. Below it, Q's buffer is too small for `_merged`.

type _State = tuple[OnlineSoftmax, list[jax.Array]]  # With the output, in strips as V is stored.


def in_place_of(wide: DecodeKernel, rows: int, *, keeps_tiles: bool) -> DecodeKernel:
    """This kernel, for so many packed `rows`, if it serves them and is the better one."""
    gpu, shapes = wide.gpu, wide.shapes
    if rows > warp_mma.QUERIES or shapes.limbs > 1:
        return wide
    if not shapes.converts_kv and gpu.family == "wgmma":  # It reads K and V straight from SMEM.
        return wide
    if shapes.converts_kv and shapes.key_features < _SMALLEST_QUANTISED:
        return wide
    gpu, width = (
        dataclasses.replace(gpu, family="mma"),
        MAX_SWIZZLE if shapes.converts_kv else NARROW,
    )
    options: Any = dict(width=width, reproducible=wide.reproducible, is_half_padding=rows <= _HALF)
    for tiles in [wide.tiles] if keeps_tiles else _tiles(shapes, wide.tiles):
        kernel = NarrowDecodeKernel(gpu, Mma(), shapes, tiles, **options)
        fits = launch.shared_bytes(kernel.scratch()) <= gpu.smem_bytes
        if fits and tiles.keys % warp_mma.KEYS == 0:
            return kernel
    return wide


def _tiles(shapes: KernelShapes, usual: Tiles) -> list[Tiles]:
    """Best first. 8-bit tiles take twice the keys, which halves the loop's fixed cost a byte."""
    longer = [Tiles(ROWS, 128, 2)] if shapes.converts_kv and max(shapes.features) <= 128 else []
    return [*longer, usual, *(Tiles(ROWS, warp_mma.KEYS, stages) for stages in (2, 1))]


@dataclasses.dataclass(frozen=True)
class NarrowDecodeKernel(DecodeKernel):
    """With `is_half_padding`, there are at most 8 real rows."""

    _: dataclasses.KW_ONLY
    is_half_padding: bool = False

    def scratch(self) -> ForwardScratch:
        """The warps merge their results in Q's buffer."""
        scratch = dataclasses.replace(super().scratch(), converted=None)
        merging = SmemBuffer.of((1, ROWS, self.shapes.key_features // 2), jnp.float32, COLUMNS)
        query = dataclasses.replace(scratch.query, buffer=scratch.query.buffer.overlaid(merging))
        return dataclasses.replace(scratch, query=query)

    def score_tile(self, tile: RegisterTile) -> RegisterTile:
        return dataclasses.replace(tile.subtile(0, 0, warp_mma.WARPS), layout=warp_mma.SCORES)

    def update(
        self, softmax: OnlineSoftmax, scores: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array, jax.Array]:
        softmax, weights, rescale = softmax.update(warp_mma.by_warp(scores))
        if self.is_half_padding:
            softmax, weights = jax.tree.map(lambda x: _in_first_half(x, 0), (softmax, weights))
            rescale = _in_first_half(rescale, 1)
        return softmax, warp_mma.by_query(weights), rescale

    def main_loop(
        self, rows: ForwardConsumer, softmax: OnlineSoftmax, accumulator: jax.Array
    ) -> tuple[OnlineSoftmax, jax.Array]:
        shapes, pipe, width = self.shapes, rows.pipe, rows.scratch.value.buffer.width
        load_queries = functools.partial(
            warp_mma.load_queries, rows.query.cut(0, 0, warp_mma.QUERIES), shapes.stored_dtype
        )
        held = load_queries() if shapes.key_features <= _HELD_FEATURES else None
        vector = _value_vector(shapes, width)

        def step(n: Index, pattern: Pattern | None, state: _State) -> _State:
            softmax, strips = state
            keys = rows.scratch.key.buffer[pipe.wait(rows.key, n)]
            qk = warp_mma.qk(load_queries() if held is None else held, keys)
            pipe.release(rows.key, n)
            softmax, weights, rescale = self.softmax_step(rows, n, pattern, qk, softmax)
            weights = weights.astype(shapes.dtype)
            values = rows.scratch.value.buffer[pipe.wait(rows.value, n, is_full=pattern is None)]
            strips = [
                warp_mma.pv(
                    x * broadcast_rows(rescale, x), weights, values.cut(1, i * width, width), vector
                )
                for i, x in enumerate(strips)
            ]
            pipe.release(rows.value, n)
            return softmax, strips

        softmax = dataclasses.replace(softmax, row_sum=zeros((ROWS, COLUMNS)))
        nothing = zeros((ROWS, width), warp_mma.output_layout(vector))
        start = softmax, [nothing] * (shapes.value_features // width)
        softmax, strips = for_each_tile(rows.steps, rows.pattern, step, start)
        room = rows.scratch.query.buffer.overlay(0)[0]
        size = COLUMNS * vector if shapes.converts_kv else math.gcd(width, room.shape[1])
        pieces = [x[:, n : n + size] for x in strips for n in range(0, width, size)]
        if shapes.converts_kv:
            pieces = [warp_mma.in_usual_layout(x, room) for x in pieces]
        return _merged(softmax.reduce_partial_sums(), pieces, room)


def _in_first_half(x: jax.Array, fill: float) -> jax.Array:
    """`x` in each warp's first 8 rows, and `fill` in its other 8.

    A thread has one row of each half, so the compiler drops its work on the second.
    """
    layout = LAYOUT if x.ndim == 2 else LAYOUT.reduce(1)
    row = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=layout)
    return jnp.where(row & _HALF == 0, x, jnp.float32(fill))


def _value_vector(shapes: KernelShapes, width: int) -> int:
    """How many features of V a thread loads at once. Eight times as many must fit Q's buffer."""
    if not shapes.converts_kv:
        return 1
    return min(width // COLUMNS, 8 if shapes.key_features >= 128 else 4)


def _merged(
    softmax: OnlineSoftmax, pieces: list[jax.Array], room: SmemTile
) -> tuple[OnlineSoftmax, jax.Array]:
    """The state and the output over the keys of all four warps."""

    def of_rows(join: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return warp_mma.across_warps(join, spread(0, x, (ROWS, COLUMNS)), room).max(1)

    row_max = of_rows(jnp.maximum, softmax.row_max)
    rescale = softmax.mode.exp(softmax.row_max - row_max)
    row_sum = of_rows(jnp.add, softmax.row_sum * rescale)
    sums = [warp_mma.across_warps(jnp.add, x * broadcast_rows(rescale, x), room) for x in pieces]
    return dataclasses.replace(softmax, row_max=row_max, row_sum=row_sum), jnp.concatenate(sums, 1)
