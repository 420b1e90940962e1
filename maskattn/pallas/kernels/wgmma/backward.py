"""The main loop of sm90's dK/dV kernel.

Each of two consumers has half of the keys. dQ contracts over all of them, so the consumers exchange
their parts of dS through shared memory, and each then works out half of dQ. At large head sizes
they have the same keys instead, exchange P as well, and each sums half of the features.

The order is FlashAttention-3's, so that the tensor cores run during the exchange and dQ's store:

    issue dV += P^T dO;  wait for the other consumer's dS
    issue dQ = dS K;     issue dK += dS^T Q
    wait for dQ, and add it to global memory;  wait for dK
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, divisors
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums, own_part
from maskattn.pallas.kernels.gradients import Factors, Terms, TileGradients
from maskattn.pallas.parts import dense_bias
from maskattn.pallas.parts.matmul import Accumulator, OperandA
from maskattn.pallas.parts.registers import ROWS, RegisterTile, zeros
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, SmemBuffer, opaque_zero
from maskattn.pallas.parts.side_inputs import for_each_tile

_STAGED_FEATURES = 64  # Of dQ at a time.
_CROWDED_FEATURES = 384  # Of K and V together.

type _Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class WgmmaDkvKernel(DkvKernel):
    streams_bias = True

    @property
    def shares_keys(self) -> bool:
        return self.tiles.keys == ROWS

    @property
    def _d_query_shape(self) -> tuple[int, int]:
        """One consumer's half of a tile of dQ."""
        queries, features = self.tiles.queries, self.shapes.key_features
        return (queries // 2, features) if queries > ROWS else (queries, features // 2)

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        cuts = [n // self.parts for n in shapes.features] + [self._d_query_shape[1]] * self.fused
        width = math.gcd(MAX_SWIZZLE, queries // self.parts, *cuts)  # A `wgmma` takes one swizzle.
        # dO is done with sooner than Q, so at the largest sizes it gives up a stage.
        is_crowded = sum(shapes.features) * shapes.limbs > _CROWDED_FEATURES
        exchanged = SmemBuffer.for_operand((2, keys, queries), shapes.dtype, width)
        exchanges = self.shares_keys or self.fused
        return dataclasses.replace(
            self.inputs_scratch(width, max(stages - is_crowded, 1)),
            weights=exchanged if self.shares_keys else None,
            d_qk=exchanged if exchanges else None,
            exchange=plgpu.Barrier(num_arrivals=2) if exchanges else None,
            staging=self.common_staging(self.d_query_staging()),
        )

    def d_query_staging(self) -> SmemBuffer:
        """Several panels would each keep their addresses in registers, which dK and dV need."""
        half = self._d_query_shape[1]
        strip = math.gcd(half, _STAGED_FEATURES)  # K can be cut at multiples of this.
        features = next(n for n in divisors(half, _STAGED_FEATURES) if n % strip == 0)
        panels = self.shapes.clips_queries and 4 * features <= MAX_SWIZZLE
        return SmemBuffer.of((2, ROWS, features), jnp.float32, features, panels=panels)

    def main_loop(self, me: DkvConsumer, terms: Terms) -> DkvSums:
        def whole(n: Index) -> RegisterTile:
            tile = me.whole(n)
            return dataclasses.replace(
                tile, start=(tile.start[0] + self._unhoisted(n), tile.start[1])
            )

        own, scratch, pipe = me.own, me.scratch, me.pipe

        def step(n: jax.Array, pattern: Pattern | None, sums: DkvSums) -> DkvSums:
            tile, slot = whole(n), pipe.wait(me.d_output, n)
            is_fixed = scratch.d_output.count == 1  # Its addresses are then those of every step.
            cotangents = scratch.d_output.buffer[opaque_zero(n) if is_fixed else slot]
            derivative = self.derivative(me, n, tile, pattern, sums.terms)
            queries = Factors(scratch.query.buffer[pipe.stage(me.query, n)], cotangents)
            found = derivative.in_registers(
                self, me.keys(n), queries.cut(own.start[1], own.shape[1])
            )
            dense_bias.release(pipe, me.biases, n)
            return DkvSums(*self._products(me, n, tile, found, queries, sums), found.sums)

        d_key, d_value = (zeros((own.shape[0], n // self.parts)) for n in self.shapes.features)
        sums = for_each_tile(me.steps, me.pattern, step, DkvSums(d_key, d_value, terms))
        pipe.release_resident()
        return sums

    def _unhoisted(self, n: Index) -> Index:
        """0. With 128 queries, registers are short, so what uses it is recomputed each step."""
        return opaque_zero(n) if self.tiles.queries > ROWS else 0

    def _products(
        self,
        me: DkvConsumer,
        n: Index,
        tile: RegisterTile,
        found: TileGradients,
        queries: Factors,
        sums: DkvSums,
    ) -> _Pair:
        """Adds a step to dK, dV and any dQ, and releases it. `tile` is that of all consumers."""
        # Steps use two copies in turn, so one consumer can be a step ahead of the other.
        scratch, own, copy = me.scratch, me.own, me.pipe.parity(n)
        for buffer, x in (scratch.weights, found.weights), (scratch.d_qk, found.d_qk):
            if buffer is not None:
                own_part(buffer[copy], own).store(*x)
        plgpu.commit_smem()  # It also orders the reads of the statistics before their refill.
        if scratch.exchange is not None:
            plgpu.barrier_arrive(scratch.exchange)
        weights: OperandA = found.weights
        d_qk: OperandA = found.d_qk
        if scratch.weights is not None:
            plgpu.barrier_wait(scratch.exchange)
            weights = scratch.weights[copy]
        if scratch.d_qk is not None:  # Keeping it in registers as well would spill.
            d_qk = scratch.d_qk[copy].cut(0, own.start[0], own.shape[0])

        def body(d_key: Accumulator, d_value: Accumulator) -> _Pair:
            d_value.add(weights, self.own_features(me, queries.weighted))

            def start_d_key() -> jax.Array:
                """Issues dK's product, and waits for dV's."""
                d_key.add(d_qk, self.own_features(me, queries.scored))
                values = d_value.read()
                me.pipe.release(me.d_output, n)
                return values

            values = self._add_d_query(me, n, tile, start_d_key) if self.fused else start_d_key()
            keys = d_key.read()
            me.pipe.release(me.query, n)
            return keys, values

        return self.matmul.scope(body, sums.d_key, sums.d_value)

    def _add_d_query[T](
        self, me: DkvConsumer, n: Index, tile: RegisterTile, issue_next: Callable[[], T]
    ) -> T:
        """Adds this consumer's half of a tile of dQ to global memory, by TMA.

        It calls `issue_next` between its last product and that product's store, so that the tensor
        cores have work during the store, and returns what that gives.
        """
        scratch, result, (rows, features) = me.scratch, me.results.d_query, self._d_query_shape
        assert scratch.d_qk is not None and scratch.staging is not None and result is not None
        row, first = (me.number * rows, 0) if rows < tile.shape[1] else (0, me.number * features)
        at, head, staging = (
            (*tile.owner[:-1], tile.start[1] + row),
            tile.owner[-1],
            scratch.staging[me.number + self._unhoisted(n)],
        )
        d_qk = scratch.d_qk[me.pipe.parity(n)].T.cut(0, row, rows)
        all_keys, width = scratch.key.buffer[opaque_zero(n)], staging.shape[1]
        keys = lambda start: all_keys.cut(1, first + start, width)
        store = lambda start, x: result.store(at, head, x, staging, first + start, add=True)
        if not self.shares_keys:
            plgpu.barrier_wait(scratch.exchange)
        *others, last = range(0, features, width)
        for start in others:
            store(start, self.matmul(d_qk, keys(start)))

        def last_piece(d_query: Accumulator) -> T:
            d_query.add(d_qk, keys(last))
            done = issue_next()
            store(last, d_query.read())
            return done

        return self.matmul.scope(last_piece, (rows, width))
