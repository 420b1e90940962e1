"""Matmuls by `mma.sync`, which is synchronous and takes both operands from registers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn.pallas.parts.matmul import Matmul, OperandA, limb_partners
from maskattn.pallas.parts.registers import ROWS, zeros
from maskattn.pallas.parts.shared_memory import SmemTile

_DEPTH = 16  # One instruction's length along the contracted axis.
STRIP_WIDTH = 32  # Features in a swizzled strip. Each 16 of them take an address register.


class Mma(Matmul):
    def scope[T](self, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
        return body(*(_MmaAccumulator(zeros(x) if isinstance(x, tuple) else x) for x in starts))

    def fence_smem(self) -> None:
        """`mma`'s operands come by ordinary loads, which need no fence."""


def product_for_atomics(a: SmemTile, b: SmemTile) -> jax.Array:
    """`a @ b`, laid out so that each register of a warp holds 4 runs of 8 adjacent columns.

    A float32 atomic then fills four 32-byte sectors. `mma` gives a register every other column of
    8 rows, which would half fill eight, so this computes the transpose, `b.T @ a.T`.
    """
    pieces = []
    for _, panel in b.panels():
        m_warps = math.gcd(panel.shape[1], ROWS) // _DEPTH  # The other warps share the columns.
        layout = plgpu.Layout.MMA_ACC(b.buffer.dtype, m_warps=m_warps)
        start = plgpu.layout_cast(jnp.zeros((panel.shape[1], a.shape[0]), jnp.float32), layout)
        accumulator = _MmaAccumulator(start, m_warps)
        accumulator.add(panel.T, a.T)
        pieces.append(mosaic.transposed_accumulator(accumulator.read(), layout, m_warps))
    return jnp.concatenate(pieces, axis=1)


class _MmaAccumulator:
    """Defers its matmuls until it is read, so that the result takes registers no sooner."""

    def __init__(self, value: jax.Array, m_warps: int = 4) -> None:
        self._value, self._m_warps = value, m_warps
        self._pending: list[tuple[OperandA, SmemTile]] = []

    def add(self, a: OperandA, b: SmemTile) -> None:
        self._pending.append((a, b))

    def read(self) -> jax.Array:
        while self._pending:
            self._multiply(*self._pending.pop())
        return self._value

    def _multiply(self, a: OperandA, b: SmemTile) -> None:
        """Goes through `b` in the smallest pieces that its tiling allows, to spare registers."""
        dtype, (depth, columns) = b.buffer.dtype, b.shape
        step, width = (b.buffer.width, STRIP_WIDTH) if b.transposed else (_DEPTH, b.buffer.width)
        if isinstance(a, SmemTile) and not a.transposed:
            step = math.lcm(step, a.buffer.width)
        acc_layout = plgpu.Layout.MMA_ACC(dtype, m_warps=self._m_warps)
        sums = [self._value[:, n : n + width] for n in range(0, columns, width)]
        for start in range(0, depth, step):
            if isinstance(a, SmemTile):
                layout = plgpu.Layout.MMA_LHS(dtype, m_warps=self._m_warps)
                a_limbs = [x.load(layout) for x in a.cut(1, start, step).limbs()]
            else:
                a_limbs = [mosaic.as_mma_lhs(x[:, start : start + step]) for x in a]
            for i in range(len(sums)):
                for j, limb in enumerate(b.cut(0, start, step).cut(1, i * width, width).limbs()):
                    b_limb = limb.load(plgpu.Layout.MMA_RHS(dtype, m_warps=self._m_warps))
                    for x in limb_partners(a_limbs, j):
                        sums[i] = plgpu.mma(plgpu.layout_cast(sums[i], acc_layout), x, b_limb)
        self._value = plgpu.layout_cast(jnp.concatenate(sums, axis=1), acc_layout)
