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

from maskattn._tile import maybe
from maskattn.pallas.gpu import Family
from maskattn.pallas.registers import LAYOUT, zeros

_MMA_DEPTH = 16  # Of one instruction, along the axis that is summed.
# The features of a tile of shared memory, for `mma`. Each 16 take a register to address.
NARROW = 32


class Shared(NamedTuple):
    """A matrix in shared memory, whose tiles are `width` columns wide as it is stored.

    A float32 factor has its high part in `ref`, and its `low` part beside it.
    """

    ref: Any
    width: int
    transposed: bool = False
    low: Any = None

    @property
    def T(self) -> Shared:
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return self.ref.shape[::-1] if self.transposed else self.ref.shape

    def part(self, rows: Any = slice(None), columns: Any = slice(None)) -> Shared:
        index = (columns, rows) if self.transposed else (rows, columns)
        return self._replace(ref=self.ref.at[index], low=maybe(lambda x: x.at[index], self.low))

    def parts(self) -> list[Shared]:
        return [self._replace(ref=x, low=None) for x in (self.ref, self.low) if x is not None]

    def store(self, factor: tuple[jax.Array, ...]) -> None:
        for target, x in zip(self.parts(), factor, strict=True):
            target.ref[...] = x

    def view(self) -> Any:
        return self.ref.transpose((1, 0)) if self.transposed else self.ref


type Factor = Shared | tuple[jax.Array, ...]  # In registers, it is a tuple of its parts.


def _terms(a: Factor, b: Shared) -> list[tuple[Shared | jax.Array, Shared]]:
    """The products of parts that make up `a @ b`. That of two low parts is too small to count."""
    left = a.parts() if isinstance(a, Shared) else a
    return [(x, y) for i, x in enumerate(left) for j, y in enumerate(b.parts()) if i + j < 2]


class Sum(Protocol):
    """A float32 matrix in registers, to which products are added."""

    def add(self, a: Factor, b: Shared) -> None:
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


def multiply(family: Family, a: Factor, b: Shared, onto: jax.Array | None = None) -> jax.Array:
    """`a @ b`, added to `onto`, and waited for."""

    def body(total: Sum) -> jax.Array:
        total.add(a, b)
        return total.read()

    rows = (a if isinstance(a, Shared) else a[0]).shape[0]
    return with_sums(family, body, (rows, b.shape[1]) if onto is None else onto)


class _WgmmaSum:
    def __init__(self, ref: Any) -> None:
        self._ref, self._groups = ref, 1

    def add(self, a: Factor, b: Shared) -> None:
        terms = _terms(a, b)
        self._groups = len(terms)  # Each is awaited as a group. All products have as many.
        for x, y in terms:
            plgpu.wgmma(self._ref, x.view() if isinstance(x, Shared) else x, y.view())

    def read(self, running: int = 0) -> jax.Array:
        return plgpu.wgmma_accumulator_load(self._ref, wait_n=running * self._groups)


class _MmaSum:
    """Multiplies only when it is read, so that a result takes up registers no sooner."""

    def __init__(self, value: jax.Array) -> None:
        self._value = value
        self._terms: list[tuple[Factor, Shared]] = []

    def add(self, a: Factor, b: Shared) -> None:
        self._terms.append((a, b))

    def read(self, running: int = 0) -> jax.Array:
        while self._terms:
            self._multiply(*self._terms.pop())
        return self._value

    def _multiply(self, a: Factor, b: Shared) -> None:
        """Goes through `b` in the smallest pieces that its tiling allows, to spare registers."""
        dtype, (depth, columns) = b.ref.dtype, b.shape
        step, width = (b.width, NARROW) if b.transposed else (_MMA_DEPTH, b.width)
        if isinstance(a, Shared):
            step = math.lcm(step, a.width)
        sums = [self._value[:, n : n + width] for n in range(0, columns, width)]
        for start in range(0, depth, step):
            k = slice(start, start + step)
            if isinstance(a, Shared):
                layout = plgpu.Layout.MMA_LHS(dtype)
                left = [plgpu.load(x.view(), layout=layout) for x in a.part(columns=k).parts()]
            else:
                left = [_as_left_operand(x[:, k]) for x in a]
            for i in range(len(sums)):
                for j, piece in enumerate(b.part(k, slice(i * width, (i + 1) * width)).parts()):
                    right = plgpu.load(piece.view(), layout=plgpu.Layout.MMA_RHS(dtype))
                    for x in left[: 2 - j]:
                        sums[i] = plgpu.mma(plgpu.layout_cast(sums[i], LAYOUT), x, right)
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
