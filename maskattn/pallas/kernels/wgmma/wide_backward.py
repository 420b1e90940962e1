"""sm90's backward kernels for head sizes over 256, whose design and cost `wide.py` gives.

They follow the loops of `backward.py` and `dq.py` on the no-loop grid, but dQ is never fused, and
each consumer computes all of a tile's P and dS for itself.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums
from maskattn.pallas.kernels.dq import DqKernel, DqScratch
from maskattn.pallas.kernels.gradients import TermSums
from maskattn.pallas.parts.matmul import Accumulator
from maskattn.pallas.parts.registers import ROWS, RegisterTile
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import for_each_tile


@dataclasses.dataclass(frozen=True)
class WideDkvKernel(DkvKernel):
    """Two thread blocks take each tile of keys, so a consumer has a quarter of dK and of dV."""

    items_per_tile, feature_slices = 2, 4

    def main_loop(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        scratch, pipe = wg.scratch, wg.pipe

        def step(n: jax.Array, pattern: Pattern | None, sums: DkvSums) -> DkvSums:
            do, tile = (
                scratch.d_output.buffer[pipe.wait(wg.d_output, n)].unhoisted(n),
                wg.tile_at(n),
            )
            pipe.wait(wg.query, n)
            backward = self.tile_backward(wg, n, tile, pattern, sums[2])
            q, (k, v) = scratch.query.buffer[pipe.stage(wg.query, n)].unhoisted(n), wg.own_kv(n)
            p, ds, term_sums = backward.p_and_ds(self, qk=(k, q.T), dp=(v, do.T))
            plgpu.commit_smem()  # Orders the reads of lse and delta before their next load.

            def matmuls(dk: Accumulator, dv: Accumulator) -> tuple[jax.Array, jax.Array]:
                dv.add(p, self.own_features(wg, do))
                dk.add(ds, self.own_features(wg, q))
                new_dv = dv.read()
                pipe.release(wg.d_output, n)
                new_dk = dk.read()
                pipe.release(wg.query, n)
                return new_dk, new_dv

            return *self.matmul.scope(matmuls, *sums[:2]), term_sums

        return for_each_tile(wg.steps, wg.pattern, step, self.zero_sums(wg, term_sums))

    def own_tile(self, tile: RegisterTile, consumer: Index) -> RegisterTile:
        return tile

    def own_slice(self, item_in_tile: Index, consumer: Index) -> Index:
        return item_in_tile * self.consumers + consumer

    def scratch(self) -> DkvScratch:
        width = self.tiles.queries  # dK and dV contract over queries, in whole swizzles.
        staging = SmemBuffer.of((self.consumers, ROWS, width), jnp.float32, width)
        scratch = self.input_scratch(width, self.tiles.stages)
        return dataclasses.replace(scratch, staging=self.with_dkv_staging(staging))


@dataclasses.dataclass(frozen=True)
class WideDqKernel(DqKernel):
    """Each consumer accumulates half of dQ's features."""

    consumers_share_rows = True

    def scratch(self) -> DqScratch:
        """dQ cannot be staged in Q's buffer, which the other consumer may still be reading."""
        dtype, panels = self.shapes.dtype, self.shapes.clips_queries
        width = MAX_SWIZZLE // dtype.itemsize
        staging = SmemBuffer.of((self.consumers, ROWS, width), dtype, width, panels=panels)
        return dataclasses.replace(super().scratch(), staging=staging)

    def at_step(self, tile: SmemTile, step: Index) -> SmemTile:
        return tile.unhoisted(step)
