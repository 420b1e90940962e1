"""Two tiles of queries in flight, as the forward kernel and the kernel for dQ have them.

At each step a consumer takes its dots from tensor memory, and gives back the left factor of a sum.
Dots lie there only until they are in registers, so the consumers take turns at one buffer. That
leaves room for both factors, and so a tile's next dots need not wait for its last sum.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index
from maskattn._base.records import record
from maskattn.pallas.kernels.tcgen05.tensor_memory import (
    CONSUMERS,
    LANES,
    TmemSlice,
    barrier,
    matrix,
)
from maskattn.pallas.parts.pipeline import THREAD_AXIS, Pipeline, Stream
from maskattn.pallas.parts.registers import Layout, Ref


@record
class TmemPingPong:
    """`factors`, `sums` and all barriers but `taken` have a part for each consumer."""

    qk: tuple[Ref, ...]
    factors: Ref
    sums: Ref
    multiplied: Ref  # The dots are there.
    taken: Ref  # They are in registers.
    given: Ref  # The factor is there.
    added: Ref  # It is in the sum.

    @staticmethod
    def of(products: int, keys: int, features: int, dtype: jnp.dtype) -> TmemPingPong:
        each = barrier(count=CONSUMERS)
        factors, sums = matrix(CONSUMERS * keys, dtype), matrix(CONSUMERS * features)
        return TmemPingPong((matrix(keys),) * products, factors, sums, each, barrier(), each, each)

    def init_barriers(self) -> None:
        pl.when(lax.axis_index(THREAD_AXIS) == 0)(lambda: plgpu.barrier_arrive(self.taken))

    def issue(
        self,
        pairs: Sequence[tuple[Stream, Stream]],
        summed: Stream,
        steps: jax.Array,
        pipe: Pipeline,
    ) -> None:
        """A step's dots are those of `pairs` of a resident and a stream. Its sum takes `summed`."""
        streams = [stream for _, stream in pairs]
        tile = lambda stream, n: stream.stages.buffer[pipe.stage(stream, n)]

        def multiply(consumer: int, n: Index) -> None:
            for stream in streams if consumer == 0 else ():
                pipe.wait(stream, n)
            plgpu.barrier_wait(self.taken)
            for qk, (resident, stream) in zip(self.qk, pairs, strict=True):
                rows = resident.stages.buffer[0].cut(0, consumer * LANES, LANES)
                TmemSlice.of(qk).mma(rows, tile(stream, n).T)
            plgpu.tcgen05_commit_arrive(self.multiplied.at[consumer])
            for stream in streams if consumer == CONSUMERS - 1 else ():
                if stream is not summed:
                    pipe.release(stream, n)

        def add(consumer: int, n: Index) -> None:
            if consumer == 0 and summed not in streams:
                pipe.wait(summed, n)
            plgpu.barrier_wait(self.given.at[consumer])
            self._sum(consumer).mma(self._factor(consumer), tile(summed, n), add=n > 0)
            plgpu.tcgen05_commit_arrive(self.added.at[consumer])
            if consumer == CONSUMERS - 1:
                pipe.release(summed, n)

        @pl.loop(jnp.int32(0), steps + 1)
        def _(n: jax.Array) -> None:
            pl.when(n == steps)(pipe.release_resident)
            for consumer in range(CONSUMERS):
                pl.when(n < steps)(functools.partial(multiply, consumer, n))
                pl.when(n > 0)(functools.partial(add, consumer, n - 1))

    def load_products(self, consumer: Index, layout: Layout) -> list[jax.Array]:
        plgpu.barrier_wait(self.multiplied.at[consumer])
        found = [TmemSlice.of(qk).load(layout) for qk in self.qk]
        plgpu.wait_load_tmem()
        plgpu.barrier_arrive(self.taken)
        return found

    def store_operand(
        self,
        consumer: Index,
        n: Index,
        factor: jax.Array,
        adjust: Callable[[TmemSlice], None] = lambda _: None,
    ) -> None:
        """`adjust` may change the sum of the steps before `n`."""
        factor = factor.astype(self.factors.dtype)

        @pl.when(n > 0)
        def _() -> None:
            plgpu.barrier_wait(self.added.at[consumer])
            adjust(self._sum(consumer))

        self._factor(consumer).store(factor)
        plgpu.commit_tmem()
        plgpu.barrier_arrive(self.given.at[consumer])

    def load_accumulator(
        self, consumer: Index, steps: Index, nothing: jax.Array, layout: Layout
    ) -> jax.Array:
        """The sum of all steps, or `nothing` if there were none."""

        def load() -> jax.Array:
            plgpu.barrier_wait(self.added.at[consumer])
            found = self._sum(consumer).load(layout)
            plgpu.wait_load_tmem()
            return found

        return lax.cond(steps > 0, load, lambda: nothing)

    def _factor(self, consumer: Index) -> TmemSlice:
        return TmemSlice.of(self.factors, consumer, CONSUMERS)

    def _sum(self, consumer: Index) -> TmemSlice:
        return TmemSlice.of(self.sums, consumer, CONSUMERS)
