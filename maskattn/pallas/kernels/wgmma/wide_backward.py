"""The backward kernels that `wide.py` describes."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels import dkv, dq
from maskattn.pallas.kernels.gradients import Factors, Terms
from maskattn.pallas.kernels.wgmma.wide import CONSUMERS
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import ROWS, RegisterTile, zeros
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer
from maskattn.pallas.parts.side_inputs import for_each_tile


@dataclasses.dataclass(frozen=True)
class WideDkvKernel(dkv.DkvKernel):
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

    def scratch(self) -> dkv.DkvScratch:
        width = self.tiles.queries  # dK and dV contract over queries, in whole swizzles.
        staging = self.common_staging(SmemBuffer.of((CONSUMERS, ROWS, width), jnp.float32, width))
        return dataclasses.replace(self.inputs_scratch(width, self.tiles.stages), staging=staging)

    def main_loop(self, me: dkv.DkvConsumer, terms: Terms) -> dkv.DkvSums:
        scratch, pipe = me.scratch, me.pipe

        def step(n: jax.Array, pattern: Pattern | None, sums: dkv.DkvSums) -> dkv.DkvSums:
            cotangents = scratch.d_output.buffer[pipe.wait(me.d_output, n)].unhoisted(n)
            derivative = self.derivative(me, n, me.whole(n), pattern, sums.terms)
            queries = scratch.query.buffer[pipe.stage(me.query, n)].unhoisted(n)
            found = derivative.in_registers(self, me.keys(n), Factors(queries, cotangents))
            plgpu.commit_smem()  # Orders the reads of the statistics before their refill.

            def products(d_key: Accumulator, d_value: Accumulator) -> dkv.DkvSums:
                d_value.add(found.weights, self.own_features(me, cotangents))
                d_key.add(found.d_qk, self.own_features(me, queries))
                values = d_value.read()
                pipe.release(me.d_output, n)
                keys = d_key.read()
                pipe.release(me.query, n)
                return dkv.DkvSums(keys, values, found.sums)

            return self.matmul.scope(products, sums.d_key, sums.d_value)

        d_key, d_value = (zeros((ROWS, n // self.parts)) for n in self.shapes.features)
        return for_each_tile(me.steps, me.pattern, step, dkv.DkvSums(d_key, d_value, terms))


@dataclasses.dataclass(frozen=True)
class WideDqKernel(dq.DqKernel):
    """Each consumer accumulates half of dQ's features."""

    consumers_share_rows = True

    def scratch(self) -> dq.DqScratch:
        """dQ cannot leave through Q's buffer, which the other consumer may still be reading."""
        dtype, width = self.shapes.dtype, MAX_SWIZZLE // self.shapes.dtype.itemsize
        staging = SmemBuffer.of(
            (CONSUMERS, ROWS, width), dtype, width, panels=self.shapes.clips_queries
        )
        return dataclasses.replace(super().scratch(), staging=staging)

    def at_step(self, factors: Factors, step: Index) -> Factors:
        return Factors(*(x.unhoisted(step) for x in factors))
