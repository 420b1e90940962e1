"""Matrices in tensor memory, the products that add to them, and the barriers that order both."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from maskattn._base.arrays import Index
from maskattn.pallas.parts.registers import Layout, Ref, span
from maskattn.pallas.parts.shared_memory import SmemTile

LANES = 128  # The rows of every matrix there. Each has 512 columns of 32 bits in all.
CONSUMERS = 2


def matrix(columns: int, dtype: DTypeLike = jnp.float32) -> Ref:
    return plgpu.TMEM((LANES, columns), dtype, packed=jnp.dtype(dtype).itemsize < 4)


def barrier(arrivals: int = 1, count: int | tuple[()] = ()) -> Ref:
    """One that also orders products, and loads and stores of tensor memory."""
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count, orders_tensor_core=True)


class TmemSlice(NamedTuple):
    """A window of a matrix in tensor memory. `start` is a multiple of 16."""

    whole: Ref
    start: Index
    size: int

    @staticmethod
    def of(whole: Ref, index: Index = 0, count: int = 1) -> TmemSlice:
        size = whole.shape[1] // count
        return TmemSlice(whole, index * size, size)

    def cut(self, start: Index, size: int) -> TmemSlice:
        return TmemSlice(self.whole, self.start + start, size)

    def ref(self) -> Ref:
        return self.whole.at[:, span(self.start, self.size, 16)]

    def load(self, layout: Layout) -> jax.Array:
        """The values can be used at once. Only after `wait_load_tmem` can they be overwritten."""
        return plgpu.async_load_tmem(self.ref(), layout=layout)

    def store(self, x: jax.Array) -> None:
        """Nothing sees the values before `commit_tmem`."""
        plgpu.async_store_tmem(self.ref(), x.astype(self.whole.dtype))

    def mma(self, a: SmemTile | TmemSlice, b: SmemTile, *, add: bool | jax.Array = False) -> None:
        """Starts to set this to `a @ b`, or to `add` that. Only the issuer calls it."""
        (depth, columns), width = b.shape, b.contiguous(1)
        step = min(b.contiguous(0), a.contiguous(1) if isinstance(a, SmemTile) else depth)
        for k in range(0, depth, step):
            left = a.cut(1, k, step) if isinstance(a, SmemTile) else a.cut(k, step)
            for n in range(0, columns, width):
                target, right = self.cut(n, width), b.cut(0, k, step).cut(1, n, width)
                plgpu.tcgen05_mma(target.ref(), left.ref(), right.ref(), accumulate=k > 0 or add)
