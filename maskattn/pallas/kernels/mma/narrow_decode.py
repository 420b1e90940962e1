"""Decoding at most 16 rows, such as one token of a GQA group, with `mma.sync` on any GPU.

The other kernels give each warp 16 of 64 queries, which here would be padding in three warps out of
four. So the warps share the queries and split each tile's keys, as thread blocks do in split-KV:

    for each tile, in each warp:              # No warp needs another's results.
        S = Q K^T over the warp's keys        # FP8 and int8 are dequantised in registers.
        P = the warp's own online softmax of S
        O = O * rescale + P V
    merge the four softmax states and outputs through SMEM, and normalise as in `forward.py`
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax, broadcast_rows
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem
from maskattn.pallas.kernels.base import KernelShapes, Tiles
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardScratch, SoftmaxAndO
from maskattn.pallas.kernels.mma.matmul import STRIP_WIDTH, Mma
from maskattn.pallas.parts import launch, warp_mma
from maskattn.pallas.parts.registers import COLUMNS, LAYOUT, ROWS, RegisterTile, spread, zeros
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import for_each_tile

_HALF = warp_mma.QUERIES // 2
_MAX_HELD_HEAD_SIZE = 128  # Up to this, Q stays in registers.
_MIN_QUANTISED_HEAD_SIZE = 64  # Below this, Q's buffer is too small for `_merge_warps`.

type _State = tuple[OnlineSoftmax, list[jax.Array]]  # O is in strips, as V is stored.


def narrow_if_possible(kernel: DecodeKernel, problem: Problem, keep_tiles: bool) -> DecodeKernel:
    shapes, rows = kernel.shapes, problem.queries * problem.group
    is_too_small = shapes.converts_kv and shapes.key_features < _MIN_QUANTISED_HEAD_SIZE
    if rows > warp_mma.QUERIES or shapes.limbs > 1 or is_too_small:
        return kernel
    gpu = dataclasses.replace(kernel.gpu, family="mma")
    width = MAX_SWIZZLE if shapes.converts_kv else STRIP_WIDTH
    fields: Any = dict(width=width, reproducible=kernel.reproducible, is_half_padding=rows <= _HALF)
    for tiles in [kernel.tiles] if keep_tiles else _tile_options(shapes, kernel.tiles):
        narrow = NarrowDecodeKernel(gpu, Mma(), shapes, tiles, **fields)
        fits = launch.shared_bytes(narrow.scratch()) <= gpu.smem_bytes
        if fits and tiles.keys % warp_mma.KEYS == 0:
            return narrow
    return kernel


def _tile_options(shapes: KernelShapes, usual: Tiles) -> list[Tiles]:
    """Best first. 8-bit tiles take twice the keys, which halves the loop's overhead per byte."""
    longer = [Tiles(ROWS, 128, 2)] if shapes.converts_kv and max(shapes.features) <= 128 else []
    return [*longer, usual, *(Tiles(ROWS, warp_mma.KEYS, stages) for stages in (2, 1))]


@dataclasses.dataclass(frozen=True)
class NarrowDecodeKernel(DecodeKernel):
    _: dataclasses.KW_ONLY
    is_half_padding: bool = False  # Whether there are at most 8 real rows.

    def main_loop(self, wg: ForwardConsumer) -> SoftmaxAndO:
        shapes, width = self.shapes, wg.scratch.value.buffer.width
        softmax, _ = self.initial_state(wg)
        q = wg.q.cut(0, 0, warp_mma.QUERIES)
        load_q = lambda: warp_mma.load_queries(q, shapes.stored_dtype)
        held_q = load_q() if shapes.key_features <= _MAX_HELD_HEAD_SIZE else None
        vector = _value_vector_size(shapes, width)

        def step(n: Index, pattern: Pattern | None, state: _State) -> _State:
            (softmax, strips), k = state, wg.wait(wg.key, n)
            qk = warp_mma.qk(load_q() if held_q is None else held_q, k)
            wg.pipe.release(wg.key, n)
            tile, scores = wg.scores(n, qk, pattern)
            softmax, p, rescale = softmax.update(warp_mma.by_warp(scores))
            if self.is_half_padding:
                softmax, p = jax.tree.map(lambda x: _fill_second_half(x, 0), (softmax, p))
                rescale = _fill_second_half(rescale, 1)
            p = wg.side.scoring.p_for_pv(tile, warp_mma.by_query(p)).astype(shapes.dtype)
            v = wg.scratch.value.buffer[wg.pipe.wait(wg.value, n, is_full=pattern is None)]
            strips = [
                warp_mma.pv(o * broadcast_rows(rescale, o), p, v.cut(1, i * width, width), vector)
                for i, o in enumerate(strips)
            ]
            wg.pipe.release(wg.value, n)
            return softmax, strips

        softmax = dataclasses.replace(softmax, row_sum=zeros((ROWS, COLUMNS)))  # Per-thread sums.
        zero_strip = zeros((ROWS, width), warp_mma.output_layout(vector))
        strips = [zero_strip] * (shapes.value_features // width)
        softmax, strips = for_each_tile(wg.steps, wg.side.pattern, step, (softmax, strips))
        smem = wg.scratch.query.buffer.overlay(0)[0]
        size = COLUMNS * vector if shapes.converts_kv else math.gcd(width, smem.shape[1])
        pieces = [o[:, n : n + size] for o in strips for n in range(0, width, size)]
        if shapes.converts_kv:
            pieces = [warp_mma.in_usual_layout(o, smem) for o in pieces]
        softmax, o = _merge_warps(softmax.reduce_partial_sums(), pieces, smem)
        return softmax, wg.normalise(softmax, o)

    def score_tile(self, tile: RegisterTile) -> RegisterTile:
        return dataclasses.replace(tile.subtile(0, 0, warp_mma.WARPS), layout=warp_mma.SCORES)

    def scratch(self) -> ForwardScratch:
        """The warps merge their results in Q's buffer."""
        scratch = super().scratch()
        merging = SmemBuffer.of((1, ROWS, self.shapes.key_features // 2), jnp.float32, COLUMNS)
        query = dataclasses.replace(scratch.query, buffer=scratch.query.buffer.overlaid(merging))
        return dataclasses.replace(scratch, query=query, converted=())


def _fill_second_half(x: jax.Array, fill: float) -> jax.Array:
    """`x` in each warp's first 8 rows, and `fill` in its other 8.

    A thread has one row of each half, so the compiler drops its work on the second.
    """
    layout = LAYOUT if x.ndim == 2 else LAYOUT.reduce(1)
    row = plgpu.broadcasted_iota(jnp.int32, x.shape, 0, layout=layout)
    return jnp.where(row & _HALF == 0, x, jnp.float32(fill))


def _value_vector_size(shapes: KernelShapes, width: int) -> int:
    """How many features of V a thread loads at once. Eight times as many must fit Q's buffer."""
    if not shapes.converts_kv:
        return 1
    return min(width // COLUMNS, 8 if shapes.key_features >= 128 else 4)


def _merge_warps(softmax: OnlineSoftmax, pieces: list[jax.Array], smem: SmemTile) -> SoftmaxAndO:
    """The softmax state and O over the keys of all four warps. `pieces` are feature slices of O."""

    def reduce_rows(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return warp_mma.across_warps(reduce, spread(0, x, (ROWS, COLUMNS)), smem).max(1)

    row_max = reduce_rows(jnp.maximum, softmax.row_max)
    rescale = softmax.mode.exp(softmax.row_max - row_max)
    row_sum = reduce_rows(jnp.add, softmax.row_sum * rescale)
    sums = [warp_mma.across_warps(jnp.add, o * broadcast_rows(rescale, o), smem) for o in pieces]
    return dataclasses.replace(softmax, row_max=row_max, row_sum=row_sum), jnp.concatenate(sums, 1)
