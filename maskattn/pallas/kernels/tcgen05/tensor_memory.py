"""Matrices in tensor memory (TMEM), the `tcgen05.mma` that writes them, and their mbarriers."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from maskattn._base.arrays import Index
from maskattn.pallas.parts.registers import Layout, Ref, span
from maskattn.pallas.parts.shared_memory import SmemTile

LANES = 128  # The rows of every matrix in TMEM, which has 512 columns of 32 bits in all.
CONSUMERS = 2


def matrix(columns: int, dtype: DTypeLike = jnp.float32) -> Ref:
    return plgpu.TMEM((LANES, columns), dtype, packed=jnp.dtype(dtype).itemsize < 4)


def barrier(arrivals: int = 1, count: int | tuple[()] = ()) -> Ref:
    """An mbarrier that also orders matmuls, and TMEM loads and stores."""
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count, orders_tensor_core=True)


class TmemSlice(NamedTuple):
    """Some columns of a matrix in TMEM. `start` is a multiple of 16."""

    whole: Ref
    start: Index
    size: int

    @staticmethod
    def of(whole: Ref, index: Index = 0, count: int = 1) -> TmemSlice:
        """Slice `index` of `count` equal slices."""
        size = whole.shape[1] // count
        return TmemSlice(whole, index * size, size)

    def cut(self, start: Index, size: int) -> TmemSlice:
        return TmemSlice(self.whole, self.start + start, size)

    def ref(self) -> Ref:
        return self.whole.at[:, span(self.start, self.size, 16)]

    def load(self, layout: Layout) -> jax.Array:
        """The values can be used at once. TMEM may be overwritten after `wait_load_tmem`."""
        return plgpu.async_load_tmem(self.ref(), layout=layout)

    def store(self, x: jax.Array) -> None:
        """The values become visible at `commit_tmem`."""
        plgpu.async_store_tmem(self.ref(), x.astype(self.whole.dtype))

    def mma(self, a: SmemTile | TmemSlice, b: SmemTile, *, add: bool | jax.Array = False) -> None:
        """Issues `self = a @ b`, or with `add`, `self += a @ b`. Only the issuer calls it."""
        (depth, columns), width = b.shape, b.contiguous(1)
        step = min(b.contiguous(0), a.contiguous(1) if isinstance(a, SmemTile) else depth)
        for k in range(0, depth, step):
            a_slice = a.cut(1, k, step) if isinstance(a, SmemTile) else a.cut(k, step)
            for n in range(0, columns, width):
                target, b_slice = self.cut(n, width), b.cut(0, k, step).cut(1, n, width)
                plgpu.tcgen05_mma(
                    target.ref(), a_slice.ref(), b_slice.ref(), accumulate=k > 0 or add
                )
