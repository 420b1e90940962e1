"""Matmuls by `wgmma`, which is asynchronous and reads its B operand straight from SMEM."""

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
        self.issued = 0  # How many wgmmas have been traced. They complete in order.

    def scope[T](self, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
        def scoped(*refs: Ref) -> T:
            for ref, start in zip(refs, starts, strict=True):
                if not isinstance(start, tuple):
                    ref[...] = start
            return body(*(WgmmaAccumulator(self, ref) for ref in refs))

        shapes = (x if isinstance(x, tuple) else x.shape for x in starts)
        return pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))  # type: ignore[arg-type]

    def fence_smem(self) -> None:
        plgpu.commit_smem()


class WgmmaAccumulator:
    def __init__(self, matmul: Wgmma, ref: Ref) -> None:
        self._matmul, self._ref, self._last = matmul, ref, matmul.issued

    def add(self, a: OperandA, b: SmemTile) -> None:
        """Issues `self += a @ b`: one `wgmma` for each contiguous panel and pair of limbs."""
        (depth, columns), width = b.shape, b.contiguous(1)
        step = min(b.contiguous(0), a.contiguous(1) if isinstance(a, SmemTile) else depth)
        for k in range(0, depth, step):
            if isinstance(a, SmemTile):
                a_limbs = [x.ref() for x in a.cut(1, k, step).limbs()]
            else:
                a_limbs = [x[:, k : k + step] for x in a]
            for n in range(0, columns, width):
                target = self._ref if width == columns else self._ref.at[:, n : n + width]
                for j, b_limb in enumerate(b.cut(0, k, step).cut(1, n, width).limbs()):
                    for a_limb in limb_partners(a_limbs, j):
                        plgpu.wgmma(target, a_limb, b_limb.ref())
                        self._last = self._matmul.issued = self._matmul.issued + 1

    def read(self) -> jax.Array:
        """Waits for this accumulator's last `wgmma`, and leaves later ones running."""
        return plgpu.wgmma_accumulator_load(self._ref, wait_n=self._matmul.issued - self._last)
