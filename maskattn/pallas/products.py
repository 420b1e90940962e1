"""How each family multiplies tiles: `wgmma`, which is asynchronous, or `mma`, which is not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn.pallas.gpu import Family
from maskattn.pallas.registers import LAYOUT, zeros

_MMA_DEPTH = 16  # Of one instruction, along the axis that is summed.
# The features of a tile of shared memory, for `mma`. Each 16 take a register to address.
NARROW = 32


class Shared(NamedTuple):
    """A matrix in shared memory, whose tiles are `width` columns wide as it is stored."""

    ref: Any
    width: int
    transposed: bool = False

    @property
    def T(self) -> Shared:
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.ref.shape[::-1] if self.transposed else self.ref.shape

    def part(self, rows: Any = slice(None), columns: Any = slice(None)) -> Shared:
        index = (columns, rows) if self.transposed else (rows, columns)
        return self._replace(ref=self.ref.at[index])

    def view(self) -> Any:
        return self.ref.transpose((1, 0)) if self.transposed else self.ref


class Sum(Protocol):
    """A float32 matrix in registers, to which products are added."""

    def add(self, a: Shared | jax.Array, b: Shared) -> None:
        """Starts to add `a @ b`. Both stay in use until this sum has been `read`."""

    def read(self, running: int = 0) -> jax.Array:
        """The sum, once all but the last `running` products, of any `Sum`, have ended."""


def with_sums[T](family: Family, body: Callable[..., T], *starts: jax.Array | tuple[int, int]) -> T:
    """Calls `body` with a `Sum` for each start, which is an array, or the shape of zeros."""
    if family == "mma":
        return body(*(_MmaSum(zeros(x) if isinstance(x, tuple) else x) for x in starts))

    def scoped(*refs: Any) -> T:
        for ref, start in zip(refs, starts, strict=True):
            if not isinstance(start, tuple):
                ref[...] = start
        return body(*map(_WgmmaSum, refs))

    shapes: Any = (x if isinstance(x, tuple) else x.shape for x in starts)
    return pl.run_scoped(scoped, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def multiply(
    family: Family, a: Shared | jax.Array, b: Shared, onto: jax.Array | None = None
) -> jax.Array:
    """`a @ b`, added to `onto`, and waited for."""

    def body(total: Sum) -> jax.Array:
        total.add(a, b)
        return total.read()

    return with_sums(family, body, (a.shape[0], b.shape[1]) if onto is None else onto)


class _WgmmaSum(NamedTuple):
    ref: Any

    def add(self, a: Shared | jax.Array, b: Shared) -> None:
        plgpu.wgmma(self.ref, a.view() if isinstance(a, Shared) else a, b.view())

    def read(self, running: int = 0) -> jax.Array:
        return plgpu.wgmma_accumulator_load(self.ref, wait_n=running)


class _MmaSum:
    """Multiplies only when it is read, so that a result takes up registers no sooner."""

    def __init__(self, value: jax.Array) -> None:
        self._value = value
        self._terms: list[tuple[Shared | jax.Array, Shared]] = []

    def add(self, a: Shared | jax.Array, b: Shared) -> None:
        self._terms.append((a, b))

    def read(self, running: int = 0) -> jax.Array:
        while self._terms:
            self._multiply(*self._terms.pop())
        return self._value

    def _multiply(self, a: Shared | jax.Array, b: Shared) -> None:
        """Goes through `b` in the smallest pieces that its tiling allows, to spare registers."""
        dtype, (depth, columns) = b.ref.dtype, b.shape
        step, width = (b.width, NARROW) if b.transposed else (_MMA_DEPTH, b.width)
        if isinstance(a, Shared):
            step = math.lcm(step, a.width)
        sums = [self._value[:, n : n + width] for n in range(0, columns, width)]
        for start in range(0, depth, step):
            k = slice(start, start + step)
            if isinstance(a, Shared):
                left = plgpu.load(a.part(columns=k).view(), layout=plgpu.Layout.MMA_LHS(dtype))
            else:
                left = _as_left_operand(a[:, k])
            for i, total in enumerate(sums):
                piece = b.part(k, slice(i * width, (i + 1) * width)).view()
                right = plgpu.load(piece, layout=plgpu.Layout.MMA_RHS(dtype))
                sums[i] = plgpu.mma(plgpu.layout_cast(total, LAYOUT), left, right)
        self._value = plgpu.layout_cast(jnp.concatenate(sums, axis=1), LAYOUT)


def _as_left_operand(x: jax.Array) -> jax.Array:
    """Renames registers, and moves nothing: two 16 x 8 results lie as one 16 x 16 operand does.

    Mosaic has no such cast, and the way through shared memory costs two barriers a tile.
    """
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def relabel(_: Any, array: Any) -> Any:
        target: Any = layout.to_mgpu()
        array = mgpu.optimization_barrier(array)  # Or MLIR folds the renaming away.
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    relabel.interpreted = lambda array: [array]  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(LAYOUT,), return_type=result)(relabel)(x)
