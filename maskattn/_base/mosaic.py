"""Mosaic GPU operations that Pallas lacks, or that differ between JAX versions.

Only the kernels import this module, since importing Pallas is slow.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

_VERSION = jax.version.__version_info__


def store_uncoalesced(target: Any, x: jax.Array) -> None:
    """Stores registers to memory, even if the stores do not fill whole sectors."""
    if hasattr(plgpu, "store"):  # From JAX 0.12 on, a plain store must be coalesced.
        plgpu.store(target, x, optimized=False)
    else:
        target[...] = x


def atomic_add(target: Any, x: jax.Array) -> None:
    """Adds registers to memory atomically, even if the adds do not fill whole cache lines."""
    plgpu.atomic_add(target, x, **(dict(optimized=False) if _VERSION >= (0, 12) else {}))


def ref_union(*members: Any) -> Any:
    """An allocation whose members alias one another."""
    module = "jax.pallas" if _VERSION >= (0, 12, 2) else "jax.experimental.pallas.mosaic_gpu"
    return importlib.import_module(module).RefUnion(*members)


def as_mma_lhs(x: jax.Array) -> jax.Array:
    """Casts an accumulator to the layout of `mma`'s A operand, without moving data.

    Two 16 x 8 accumulator fragments have the register layout of one 16 x 16 A fragment. Mosaic has
    no such cast, and a round trip through SMEM costs two barriers per tile.
    """
    layout: Any = plgpu.Layout.MMA_LHS(x.dtype)

    def relabel(_: object, array: Any) -> Any:
        array = mgpu.optimization_barrier(array)  # Or MLIR folds the cast away.
        return _from_registers(array.registers, layout.to_mgpu(), x.shape)

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return _inline(relabel, lambda x: x, [plgpu.Layout.WGMMA], result)(x)


def transposed_accumulator(x: jax.Array, layout: Any, m_warps: int) -> jax.Array:
    """Transposes an `mma` accumulator of this `layout` by relabelling its registers."""
    # Rows split into (warp, 4 lanes, 2 registers), and columns into (warp, 2 registers, 8 lanes).
    tiling = plgpu.Tiling(((8 * 4 // m_warps, 16 * m_warps), (8, 16), (2, 8), (1,)))
    target = mgpu.TiledLayout(
        tiling, warp_dims=(-6, -7), lane_dims=(-2, -5), vector_dim=-1, _check_canonical=False
    ).canonicalize()

    def relabel(_: object, array: Any) -> Any:
        array = mgpu.optimization_barrier(array)  # Or MLIR folds the cast away.
        pairs = array.registers.reshape(*array.registers.shape[:2], 2).swapaxes(0, 1)
        singles = [utils.vector_slice(x, slice(n, n + 1)) for x in pairs.flat for n in (0, 1)]
        return _from_registers(np.asarray(singles, object), target, x.shape[::-1])

    named = plgpu.Layout.TILED(target.tiling, target.warp_dims, target.lane_dims, target.vector_dim)
    result = plgpu.ShapeDtypeStruct(x.shape[::-1], x.dtype, layout=named)
    return _inline(relabel, lambda x: x.T, [layout], result)(x)


def any_differs(x: jax.Array, value: float, layout: Any) -> jax.Array:
    """`(x != value).any()` as one warpgroup vote. Mosaic's own reduction would use SMEM."""

    def vote(_: object, x: Any) -> Any:
        differs = lambda x: arith.cmpf(arith.CmpFPredicate.UNE, x, mgpu.c(value, x.type))
        mine = functools.reduce(arith.ori, map(differs, _thread_values(x)))
        ptx, barrier = "bar.red.or.pred $0, $1, 128, $2;", utils.warpgroup_barrier_idx(sync=False)
        voted: Any = utils.inline_ptx(
            ptx, barrier, mine, result_types=mine.type, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(voted, (), is_signed=False)

    result = plgpu.ShapeDtypeStruct((), np.dtype(bool), layout=plgpu.Layout.WG_SPLAT(()))
    return _inline(vote, lambda x: (x != value).any(), [layout], result)(x)


def gather(ref: Any, indices: Sequence[jax.Array], layout: Any) -> jax.Array:
    """`ref[indices]`, for tiles of in-range indices. `ref` is float32, or int8 (read as int32)."""
    is_float = ref.dtype == np.float32
    dtype = np.dtype(np.float32 if is_float else np.int32)

    def load(_: object, ref: Any, *indices: Any) -> Any:
        loaded = [memref.load(ref, at) for at in _thread_indices(indices)]
        if not is_float:
            loaded = [arith.extsi(ir.IntegerType.get_signless(32), x) for x in loaded]
        is_signed = None if is_float else True
        return indices[0].foreach(lambda *_: loaded.pop(0), create_array=True, is_signed=is_signed)

    in_numpy = lambda table, *at: table[_in_range(table, at)].astype(dtype)
    read_only = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
    result = plgpu.ShapeDtypeStruct(indices[0].shape, dtype, layout=layout)
    return _inline(load, in_numpy, [read_only, *[layout] * len(indices)], result)(ref, *indices)


def scatter_add(ref: Any, indices: Sequence[jax.Array], values: jax.Array, layout: Any) -> None:
    """Atomically adds the nonzero entries of the float32 tile `values` to `ref[indices]`."""
    ptx = "{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; @p red.global.add.f32 [$0], $1; }"

    def add(_: object, ref: Any, values: Any, *indices: Any) -> None:
        for value, at in zip(_thread_values(values), _thread_indices(indices), strict=True):
            entry, void = utils.memref_ptr(utils.memref_slice(ref, at)), ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [entry, value], ptx, "l,f", has_side_effects=True)

    in_numpy = lambda table, x, *at: np.add.at(table, _in_range(table, at), x)
    _inline(add, in_numpy, [plgpu.RefType(), *[layout] * (1 + len(indices))])(ref, values, *indices)


def _inline(fn: Any, in_numpy: Callable, arg_types: list[Any], result: Any = None) -> Any:
    """`plgpu.inline_mgpu`, where the interpreter runs `in_numpy` in place of `fn`."""
    fn.interpreted = in_numpy
    return plgpu.inline_mgpu(arg_types=tuple(arg_types), return_type=result)(fn)


def _from_registers(registers: np.ndarray, layout: Any, shape: tuple[int, ...]) -> Any:
    registers = registers.reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _thread_values(tile: Any) -> list[Any]:
    """The entries of a register tile that this thread holds."""
    values: list[Any] = []
    tile.foreach(lambda x, _: values.append(x))
    return values


def _thread_indices(tiles: Sequence[Any]) -> list[tuple[Any, ...]]:
    cast = lambda x: arith.index_castui(ir.IndexType.get(), x)
    return list(zip(*(map(cast, _thread_values(tile)) for tile in tiles), strict=True))


def _in_range(table: np.ndarray, at: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    np.ravel_multi_index(at, table.shape)  # Unlike indexing, this raises for a negative index.
    return at
