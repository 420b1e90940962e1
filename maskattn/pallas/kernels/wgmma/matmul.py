"""Products by `wgmma`, which reads shared memory itself and is asynchronous."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn.pallas.parts.matmul import Matmul, OperandA, limb_partners
from maskattn.pallas.parts.registers import Ref
from maskattn.pallas.parts.shared_memory import SmemTile


class Wgmma(Matmul):
    def __init__(self) -> None:
        self.started = 0  # The groups traced so far. They end in order, and a wait counts back.

    def scope[T](self, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
        def scoped(*refs: Ref) -> T:
            for ref, start in zip(refs, starts, strict=True):
                if not isinstance(start, tuple):
                    ref[...] = start
            return body(*(_Accumulator(self, ref) for ref in refs))

        shapes = (x if isinstance(x, tuple) else x.shape for x in starts)
        return pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))  # type: ignore[arg-type]

    def fence_smem(self) -> None:
        plgpu.commit_smem()


class _Accumulator:
    def __init__(self, matmul: Wgmma, ref: Ref) -> None:
        self._matmul, self._ref, self._last = matmul, ref, matmul.started

    def add(self, a: OperandA, b: SmemTile) -> None:
        (depth, columns), width = b.shape, b.contiguous(1)
        step = min(b.contiguous(0), a.contiguous(1) if isinstance(a, SmemTile) else depth)
        for k in range(0, depth, step):
            if isinstance(a, SmemTile):
                left = [x.ref() for x in a.cut(1, k, step).limbs()]
            else:
                left = [x[:, k : k + step] for x in a]
            for n in range(0, columns, width):
                target = self._ref if width == columns else self._ref.at[:, n : n + width]
                for j, right in enumerate(b.cut(0, k, step).cut(1, n, width).limbs()):
                    for x in limb_partners(left, j):
                        plgpu.wgmma(target, x, right.ref())
                        self._last = self._matmul.started = self._matmul.started + 1

    def read(self) -> jax.Array:
        return plgpu.wgmma_accumulator_load(self._ref, wait_n=self._matmul.started - self._last)
