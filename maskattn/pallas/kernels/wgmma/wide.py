"""sm90's kernels for head sizes over 256.

A 64 x 512 accumulator would take 256 registers a thread. So the two consumers have the same tile of
queries and keys. Each computes all of its scores, and accumulates its own part of the features.
They exchange nothing, and need no barrier beyond those of the TMA pipeline. The price is in
products a tile:

    forward, decoding   2 QK^T + PV                      3, in place of 2
    dK and dV           4 (QK^T + dP) + dK + dV          10
    dQ                  2 (QK^T + dP) + dQ               5, so 15 in place of the fused pass's 5
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels import dkv, dq, forward
from maskattn.pallas.kernels.base import KernelShapes
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.gradients import Factors, Terms
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.operands import each_step
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile, zeros
from maskattn.pallas.parts.shared_memory import WIDEST, Buffer, Shared, opaque_zero

CONSUMERS = 2
ABOVE, MAX_HEAD_SIZE = 256, 512
FEATURE_MULTIPLE = 128  # A quarter of the features is then whole strips of 32.


def is_needed(shapes: KernelShapes) -> bool:
    return max(shapes.features) * shapes.limbs > ABOVE


def _unhoisted(tile: Shared, step: Index) -> Shared:
    """Or the compiler keeps the address of each of the tile's pieces in a register, and spills."""
    return tile._replace(slot=tile.slot + opaque_zero(step))


@dataclasses.dataclass(frozen=True)
class WideForwardKernel(forward.ForwardKernel):
    """Each consumer accumulates half of the output's features."""

    consumers_share_rows = True

    def scratch(self) -> forward.ForwardScratch:
        return dataclasses.replace(super().scratch(), staging=self.output_staging(ROWS, WIDEST))

    def query_at(self, rows: forward.ForwardConsumer, step: Index) -> Shared:
        return _unhoisted(rows.query, step)

    def _factor(
        self, rows: forward.ForwardConsumer, source: Stream, step: Index, which: int
    ) -> Shared:
        tile = _unhoisted(super()._factor(rows, source, step, which), step)
        half = tile.shape[1] // CONSUMERS
        return tile.cut(1, rows.consumer * half, half) if source is rows.value else tile


@dataclasses.dataclass(frozen=True)
class WideDecodeKernel(DecodeKernel, WideForwardKernel):
    """The same loop, with split-KV and GQA packing."""


@dataclasses.dataclass(frozen=True)
class WideKeyGradients(dkv.KeyGradients):
    """Two blocks take each tile of keys, so a consumer accumulates a quarter of dK and of dV."""

    @property
    def slices(self) -> int:
        return 2

    @property
    def parts(self) -> int:
        return self.slices * CONSUMERS

    def own_tile(self, tile: RegisterTile, consumer: Index) -> RegisterTile:
        return tile

    def feature_part(self, slice_: Index, consumer: Index) -> Index:
        return slice_ * CONSUMERS + consumer

    def scratch(self) -> dkv.Scratch:
        width = self.tiles.queries  # dK and dV contract over queries, in whole swizzles.
        staging = self.common_staging(Buffer.of((CONSUMERS, ROWS, width), jnp.float32, width))
        return dataclasses.replace(self.inputs_scratch(width, self.tiles.stages), staging=staging)

    def main_loop(self, me: dkv.Consumer, terms: Terms) -> dkv.Sums:
        scratch, pipe = me.scratch, me.pipe

        def step(n: jax.Array, pattern: Pattern | None, sums: dkv.Sums) -> dkv.Sums:
            cotangents = _unhoisted(scratch.d_output.buffer[pipe.wait(me.d_output, n)], n)
            derivative = self.derivative(me, n, me.whole(n), pattern, sums.terms)
            queries = _unhoisted(scratch.query.buffer[pipe.stage(me.query, n)], n)
            found = derivative.in_registers(self, me.keys(n), Factors(queries, cotangents))
            plgpu.commit_smem()  # Orders the reads of the statistics before their refill.

            def products(d_key: Accumulator, d_value: Accumulator) -> dkv.Sums:
                d_value.add(found.weights, self.own_features(me, cotangents))
                d_key.add(found.d_qk, self.own_features(me, queries))
                values = d_value.read()
                pipe.release(me.d_output, n)
                keys = d_key.read()
                pipe.release(me.query, n)
                return dkv.Sums(keys, values, found.sums)

            return self.matmul.scope(products, sums.d_key, sums.d_value)

        d_key, d_value = (zeros((ROWS, n // self.parts)) for n in self.shapes.features)
        return each_step(me.steps, me.pattern, step, dkv.Sums(d_key, d_value, terms))


@dataclasses.dataclass(frozen=True)
class WideQueryGradients(dq.QueryGradients):
    """Each consumer accumulates half of dQ's features."""

    consumers_share_rows = True

    def scratch(self) -> dq.Scratch:
        """dQ cannot leave through Q's buffer, which the other consumer may still be reading."""
        dtype, width = self.shapes.dtype, WIDEST // self.shapes.dtype.itemsize
        staging = Buffer.of(
            (CONSUMERS, ROWS, width), dtype, width, panels=self.shapes.clips_queries
        )
        return dataclasses.replace(super().scratch(), staging=staging)

    def at_step(self, factors: Factors, step: Index) -> Factors:
        return Factors(*(_unhoisted(x, step) for x in factors))
