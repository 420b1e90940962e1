"""sm90's dK/dV kernel: FlashAttention-3's backward pass, with a producer and two consumers.

A work item is a tile of keys, and each consumer has half of them. In the no-loop grid a thread
block takes one item; in the persistent grid, several in turn.

    for each tile of Q and dO that the mask leaves, partial tiles first:
        P = exp(Q K^T - lse)    # The guard: a fully masked row has lse = +inf, so P = 0.
        dS = P * (dO V^T - delta)
        store dS to SMEM        # dQ contracts over both consumers' keys.
        issue dV += P^T dO;  wait for the other consumer's dS
        issue dQ = dS K, for this consumer's half of dQ;  issue dK += dS^T Q
        wait for dQ, and add it to GMEM by TMA;  wait for dK

The code computes S^T = K Q^T, so `p` and `ds` are P^T and dS^T. Unless `fused`, it skips dQ.
With tiles of 64 keys (head sizes over 128), both consumers have all keys and half of the queries.
They then exchange P and dS before dV, and each accumulates half of the features of dK and dV.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, divisors
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums
from maskattn.pallas.kernels.gradients import TermSums
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.limbs import Limbs
from maskattn.pallas.parts.matmul import Accumulator, OperandA
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, SmemTile, opaque_zero
from maskattn.pallas.parts.side_inputs import for_each_tile

_DQ_FEATURES = 64  # The most that are computed and stored at a time.
_CROWDED_FEATURES = 384  # If K and V together have more, dO gets one stage fewer, to fit SMEM.


@dataclasses.dataclass(frozen=True)
class WgmmaDkvKernel(DkvKernel):
    streams_bias = True

    def main_loop(self, wg: DkvConsumer, term_sums: TermSums) -> DkvSums:
        pipe = wg.pipe

        def step(n: jax.Array, pattern: Pattern | None, sums: DkvSums) -> DkvSums:
            (dk, dv, term_sums), tile = sums, wg.tile_at(n)
            tile = tile.at_row(tile.start[0] + self._unhoisted_zero(n))
            do = self.smem_tile(wg, wg.d_output, pipe.wait(wg.d_output, n), n)
            pipe.wait(wg.query, n)
            backward = self.tile_backward(wg, n, tile, pattern, term_sums)
            q = self.smem_tile(wg, wg.query, pipe.stage(wg.query, n), n)
            k, v = wg.own_kv(n)
            own_q, own_do = wg.own_queries(q, do)
            own_p, own_ds, term_sums = backward.p_and_ds(self, qk=(k, own_q.T), dp=(v, own_do.T))
            dense_bias.release(pipe, wg.biases, n)
            p, ds = self._exchange(wg, n, own_p, own_ds)

            def matmuls(dk: Accumulator, dv: Accumulator) -> tuple[jax.Array, jax.Array]:
                dv.add(p, self.own_features(wg, do))

                def issue_dk() -> jax.Array:
                    dk.add(ds, self.own_features(wg, q))
                    new_dv = dv.read()
                    pipe.release(wg.d_output, n)
                    return new_dv

                new_dv = self._add_dq(wg, n, tile, issue_dk) if self.fused else issue_dk()
                new_dk = dk.read()
                pipe.release(wg.query, n)
                return new_dk, new_dv

            return *self.matmul.scope(matmuls, dk, dv), term_sums

        sums = for_each_tile(wg.steps, wg.pattern, step, self.zero_sums(wg, term_sums))
        pipe.release_resident()
        return sums

    def _exchange(
        self, wg: DkvConsumer, n: Index, p: Limbs, ds: Limbs
    ) -> tuple[OperandA, OperandA]:
        """Stores what the other consumer needs of P and dS. Returns dV's and dK's A operands."""
        scratch, own = wg.scratch, wg.own
        stage = wg.pipe.parity(n)  # Two stages let one consumer run a step ahead of the other.
        for buffer, x in (scratch.p, p), (scratch.ds, ds):
            if buffer is not None:
                wg.own_scores(buffer[stage]).store(*x)
        plgpu.commit_smem()  # It also orders the reads of lse and delta before their next load.
        if scratch.ds is None:
            return p, ds
        plgpu.barrier_arrive(scratch.exchange)
        if scratch.p is not None:
            plgpu.barrier_wait(scratch.exchange)
        own_ds = scratch.ds[stage].cut(0, own.start[0], own.shape[0])  # In registers, it spills.
        return p if scratch.p is None else scratch.p[stage], own_ds

    def _add_dq[T](
        self, wg: DkvConsumer, n: Index, tile: RegisterTile, issue_dk: Callable[[], T]
    ) -> T:
        """Adds this consumer's half of dQ = dS K to GMEM. Returns what `issue_dk` does.

        dK is issued before dQ's last store, so that the tensor cores have work during the store.
        """
        scratch, gmem, (rows, features) = wg.scratch, wg.outputs.dq, self._dq_shape
        assert scratch.ds is not None and scratch.staging is not None and gmem is not None
        row, first = (wg.number * rows, 0) if rows < tile.shape[1] else (0, wg.number * features)
        at, head = (*tile.owner[:-1], tile.start[1] + row), tile.owner[-1]
        staging = scratch.staging[wg.number + self._unhoisted_zero(n)]
        ds = scratch.ds[wg.pipe.parity(n)].T.cut(0, row, rows)
        k, width = scratch.key.buffer[opaque_zero(n)], staging.shape[1]
        store = lambda start, x: gmem.store(at, head, x, staging, first + start, add=True)
        if not self.shares_keys:
            plgpu.barrier_wait(scratch.exchange)
        *others, last = range(0, features, width)
        for start in others:
            store(start, self.matmul(ds, k.cut(1, first + start, width)))

        def last_slice(dq: Accumulator) -> T:
            dq.add(ds, k.cut(1, first + last, width))
            result = issue_dk()
            store(last, dq.read())
            return result

        return self.matmul.scope(last_slice, (rows, width))

    def smem_tile(self, wg: DkvConsumer, stream: Stream, stage: Index, n: Index) -> SmemTile:
        """A stage of Q or dO. If dO has only one, its addresses would be hoisted, and spill."""
        is_fixed = stream is wg.d_output and stream.stages.count == 1
        return stream.stages.buffer[opaque_zero(n) if is_fixed else stage]

    def _unhoisted_zero(self, n: Index) -> Index:
        """0. With 128 queries a tile it is opaque, since no registers are left to hoist into."""
        return opaque_zero(n) if self.tiles.queries > ROWS else 0

    @property
    def shares_keys(self) -> bool:
        return self.tiles.keys == ROWS

    @property
    def _dq_shape(self) -> tuple[int, int]:
        """One consumer's half of a tile of dQ."""
        queries, features = self.tiles.queries, self.shapes.key_features
        return (queries // 2, features) if queries > ROWS else (queries, features // 2)

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages), slices = self.shapes, self.tiles, self.feature_slices
        cuts = [n // slices for n in (queries, *shapes.features)] + [self._dq_shape[1]] * self.fused
        width = math.gcd(MAX_SWIZZLE, *cuts)  # Both operands of a `wgmma` take the same swizzle.
        is_crowded = sum(shapes.features) * shapes.limbs > _CROWDED_FEATURES
        scores = SmemBuffer.for_operand((2, keys, queries), shapes.dtype, width)
        exchanges = self.shares_keys or self.fused
        return dataclasses.replace(
            self.input_scratch(width, max(stages - is_crowded, 1)),
            p=scores if self.shares_keys else None,
            ds=scores if exchanges else None,
            exchange=plgpu.Barrier(num_arrivals=2) if exchanges else None,
            staging=self.with_dkv_staging(self.dq_staging()),
        )

    def dq_staging(self) -> SmemBuffer:
        half = self._dq_shape[1]
        unit = math.gcd(half, _DQ_FEATURES)  # K can be sliced at multiples of this.
        features = next(n for n in divisors(half, _DQ_FEATURES) if n % unit == 0)
        # TMA clips dQ only if one panel is enough. The addresses of more would take registers.
        panels = self.shapes.clips_queries and 4 * features <= MAX_SWIZZLE
        return SmemBuffer.of((2, ROWS, features), jnp.float32, features, panels=panels)
