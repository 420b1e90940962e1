"""Two tiles of queries in flight through TMEM, in sm100's forward and dQ kernels.

At each step a consumer loads its *products* (QK^T, and for dQ also dP), and stores an A operand
(P or dS) that the issuer multiplies into the consumer's accumulator (O or dQ). Products stay in
TMEM only until they are in registers, so the consumers take turns at one buffer. That leaves room
for both consumers' operands, so the QK^T of step n + 1 need not wait for the PV of step n.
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
from maskattn.pallas.kernels.tcgen05 import tensor_memory
from maskattn.pallas.kernels.tcgen05.tensor_memory import CONSUMERS, LANES, TmemSlice, matrix
from maskattn.pallas.parts.pipeline import THREAD_AXIS, Pipeline, Stream
from maskattn.pallas.parts.registers import Layout, Ref


@record
class TmemPingPong:
    """The consumers share `products` and `products_free`. Each has a slice of the rest."""

    products: tuple[Ref, ...]
    operands: Ref
    accumulators: Ref
    # The mbarriers, in the order in which a step passes them.
    products_ready: Ref
    products_free: Ref
    operand_ready: Ref
    accumulator_ready: Ref

    @staticmethod
    def of(products: int, keys: int, features: int, dtype: jnp.dtype) -> TmemPingPong:
        shared, each = tensor_memory.barrier(), tensor_memory.barrier(count=CONSUMERS)
        operands, sums = matrix(CONSUMERS * keys, dtype), matrix(CONSUMERS * features)
        return TmemPingPong((matrix(keys),) * products, operands, sums, each, shared, each, each)

    def init_barriers(self) -> None:
        pl.when(lax.axis_index(THREAD_AXIS) == 0)(lambda: plgpu.barrier_arrive(self.products_free))

    def issue(
        self, pairs: Sequence[tuple[Stream, Stream]], b: Stream, steps: jax.Array, pipe: Pipeline
    ) -> None:
        """The issuer's loop. In the forward pass, `pairs` is `[(Q, K)]` and `b` is V."""
        streams = [stream for _, stream in pairs]
        tile = lambda stream, n: stream.stages.buffer[pipe.stage(stream, n)]

        def issue_products(consumer: int, n: Index) -> None:
            for stream in streams if consumer == 0 else ():
                pipe.wait(stream, n)
            plgpu.barrier_wait(self.products_free)
            for product, (resident, stream) in zip(self.products, pairs, strict=True):
                rows = resident.stages.buffer[0].cut(0, consumer * LANES, LANES)
                TmemSlice.of(product).mma(rows, tile(stream, n).T)
            plgpu.tcgen05_commit_arrive(self.products_ready.at[consumer])
            for stream in streams if consumer == CONSUMERS - 1 else ():
                if stream is not b:
                    pipe.release(stream, n)

        def accumulate(consumer: int, n: Index) -> None:
            if consumer == 0 and b not in streams:
                pipe.wait(b, n)
            plgpu.barrier_wait(self.operand_ready.at[consumer])
            self._accumulator(consumer).mma(self._operand(consumer), tile(b, n), add=n > 0)
            plgpu.tcgen05_commit_arrive(self.accumulator_ready.at[consumer])
            if consumer == CONSUMERS - 1:
                pipe.release(b, n)

        @pl.loop(jnp.int32(0), steps + 1)
        def _(n: jax.Array) -> None:
            pl.when(n == steps)(pipe.release_resident)
            for consumer in range(CONSUMERS):
                pl.when(n < steps)(functools.partial(issue_products, consumer, n))
                pl.when(n > 0)(functools.partial(accumulate, consumer, n - 1))

    def load_products(self, consumer: Index, layout: Layout) -> list[jax.Array]:
        plgpu.barrier_wait(self.products_ready.at[consumer])
        products = [TmemSlice.of(x).load(layout) for x in self.products]
        plgpu.wait_load_tmem()
        plgpu.barrier_arrive(self.products_free)
        return products

    def store_operand(
        self, consumer: Index, n: Index, a: jax.Array, rescale: Callable = lambda _: None
    ) -> None:
        """Stores P or dS. First `rescale` may change the accumulator of the earlier steps."""
        a = a.astype(self.operands.dtype)

        @pl.when(n > 0)
        def _() -> None:
            plgpu.barrier_wait(self.accumulator_ready.at[consumer])
            rescale(self._accumulator(consumer))

        self._operand(consumer).store(a)
        plgpu.commit_tmem()
        plgpu.barrier_arrive(self.operand_ready.at[consumer])

    def load_accumulator(
        self, consumer: Index, steps: Index, zeros: jax.Array, layout: Layout
    ) -> jax.Array:
        """The sum over all steps, or `zeros` if there were none."""

        def load() -> jax.Array:
            plgpu.barrier_wait(self.accumulator_ready.at[consumer])
            total = self._accumulator(consumer).load(layout)
            plgpu.wait_load_tmem()
            return total

        return lax.cond(steps > 0, load, lambda: zeros)

    def _operand(self, consumer: Index) -> TmemSlice:
        return TmemSlice.of(self.operands, consumer, CONSUMERS)

    def _accumulator(self, consumer: Index) -> TmemSlice:
        return TmemSlice.of(self.accumulators, consumer, CONSUMERS)
