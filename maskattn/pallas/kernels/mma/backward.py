"""The `mma` family's dK/dV kernel: FlashAttention-2's backward pass, with one warpgroup.

It has the no-loop grid, with one thread block for each tile of keys. Where dK and dV together have
over 256 features, two thread blocks take half of the features each.

    for each tile of Q and dO that the mask leaves, partial tiles first:
        for each subtile of 32 or 64 queries:
            P = exp(Q K^T - lse)    # The guard: a fully masked row has lse = +inf, so P = 0.
            dS = P * (dO V^T - delta)
            dV += P^T dO
            dK += dS^T Q
        store dS to SMEM            # dQ contracts over the keys, which lie across warps.
        start to load the next dO and Q
        dQ += dS K, atomically

The code computes S^T = K Q^T, so `p` and `ds` are P^T and dS^T. Unless `fused`, it skips dQ. Where
dS overwrites Q or dO in SMEM, that tile's next load starts only after dQ's last matmul.
"""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from maskattn._base import mosaic
from maskattn._base.arrays import Index, divisors
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums
from maskattn.pallas.kernels.gradients import TermSums
from maskattn.pallas.kernels.mma.matmul import STRIP_WIDTH, product_for_atomics
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile
from maskattn.pallas.parts.shared_memory import SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import for_each_tile

_MAX_FEATURES = 256  # The most that a warpgroup's registers hold, of dK and dV together.
_DQ_ENTRIES = 8192  # Computed at a time, in the 64 registers a thread that S and dP have freed.
_MAX_RESIDENT = 2  # Thread blocks on an SM, at 255 registers a thread.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MmaDkvKernel(DkvKernel):
    overlays_ds: bool = True  # dS overwrites Q or dO in SMEM, whose next load then waits for dQ.

    def main_loop(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        pipe, scratch, streams = wg.pipe, wg.scratch, [wg.d_output, wg.query]
        # Streams are released in order, so the one that dS overlays and any later one wait for dQ.
        held = next((streams[i:] for i, x in enumerate(streams) if x.stages.buffer.others), [])

        def step(n: jax.Array, pattern: Pattern | None, sums: DkvSums) -> DkvSums:
            (dk, dv, term_sums), tile, ds_subtiles = sums, wg.tile_at(n), []
            do_tile, q_tile = (x.stages.buffer[pipe.wait(x, n)] for x in streams)
            for i in range(self.subtiles):
                sub = wg._replace(own=wg.own.subtile(1, i, self.subtiles))
                q, do = sub.own_queries(q_tile, do_tile)
                subtile = tile.subtile(1, i, self.subtiles)
                backward = self.tile_backward(sub, n, subtile, pattern, term_sums)
                k, v = wg.own_kv(n + i)  # Reloaded for each subtile, to hold no registers.
                p, ds, term_sums = backward.p_and_ds(self, qk=(k, q.T), dp=(v, do.T))
                dv = self.matmul(p, self.own_features(wg, do), dv)
                dk = self.matmul(ds, self.own_features(wg, q), dk)
                ds_subtiles.append(ds)
                if scratch.ds is not None:
                    scratch.ds[0].cut(1, sub.own.start[1], sub.own.shape[1]).store(*ds)
            # dO could be released after dV, but the branch that reloads it causes spills there.
            for stream in streams[: len(streams) - len(held)]:
                pipe.release(stream, n)
            if held:
                overlay = held[0].stages.buffer.overlay(0)[pipe.stage(held[0], n)]
                ds_smem = overlay.cut(0, 0, self.tiles.keys)
                ds_smem.store(*(jnp.concatenate(limb, axis=1) for limb in zip(*ds_subtiles)))
                self._add_dq(wg, n, tile, ds_smem, held)
            elif scratch.ds is not None:
                self._add_dq(wg, n, tile, scratch.ds[0], held)
            return dk, dv, term_sums

        return for_each_tile(wg.steps, wg.pattern, step, self.zero_sums(wg, term_sums))

    def _add_dq(
        self, wg: DkvConsumer, n: Index, tile: RegisterTile, ds: SmemTile, held: list[Stream]
    ) -> None:
        """dQ += dS K. The `held` streams' next loads overlap the last atomics."""
        assert wg.outputs.dq is not None
        k = self.own_features(wg, wg.own_kv(n)[0])
        features, unit = k.shape[1], k.buffer.width
        width = unit * divisors(features // unit, _DQ_ENTRIES // (tile.shape[1] * unit))[0]
        at, head = (*tile.owner[:-1], tile.start[1]), tile.owner[-1]
        for first in range(0, features, width):
            dq = product_for_atomics(ds.T, k.cut(1, first, width))
            for stream in held if first + width == features else ():
                wg.pipe.release(stream, n)
            mosaic.atomic_add(wg.outputs.dq.window(at, head, k.start[1] + first, dq.shape), dq)

    def fitted(self) -> Self:
        """Gives dS, lse and delta SMEM of their own, unless that costs a resident thread block."""
        options = [self, dataclasses.replace(self, stages_statistics=False)]
        if self.tiles.stages == 1:  # With more stages, a late load still has a whole step to land.
            options.insert(0, dataclasses.replace(self, overlays_ds=False))
        resident = lambda x: launch.blocks_in_smem(x.gpu, launch.shared_bytes(x.scratch()))
        return max(options, key=lambda x: min(resident(x), _MAX_RESIDENT))  # Ties go to the first.

    @property
    def items_per_tile(self) -> int:
        return 2 if sum(self.shapes.features) > _MAX_FEATURES else 1

    @property
    def subtiles(self) -> int:
        """Where dK and dV take over 64 registers, S and dP have room for only 32 queries."""
        (queries, keys, _), features = self.tiles, sum(self.shapes.features) * self.shapes.limbs
        return queries // min(queries, ROWS if keys * features <= ROWS * 128 else 32)

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        width = math.gcd(STRIP_WIDTH, *(n // self.feature_slices for n in shapes.features))
        scratch = self.input_scratch(width, stages)
        if not self.fused:
            return scratch
        if not self.overlays_ds or keys > max(shapes.features):
            ds = SmemBuffer.for_operand((1, keys, queries), shapes.dtype, STRIP_WIDTH)
            return dataclasses.replace(scratch, ds=ds)
        name = "query" if keys <= shapes.key_features else "d_output"  # Q is released later anyway.
        host = getattr(scratch, name)
        shape = stages, host.buffer.shape[2], queries
        ds = SmemBuffer.for_operand(shape, shapes.dtype, STRIP_WIDTH)
        host = dataclasses.replace(host, buffer=host.buffer.overlaid(ds))
        return dataclasses.replace(scratch, **{name: host})

    def dkv_staging(self, scratch: DkvScratch, dtype: jnp.dtype) -> list[SmemBuffer | None]:
        """dK and dV reuse the buffers of K and V, if they fit."""
        fits = self.feature_slices == 1 and dtype == scratch.key.buffer.dtype
        return [x.buffer if fits else None for x in (scratch.key, scratch.value)]
