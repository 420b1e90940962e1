"""Mosaic GPU operations that Pallas lacks, or that differ between JAX versions.

Importing this module imports Pallas, which is slow, so only the kernels do. The `interpreted`
attribute of an `inline_mgpu` function is what the interpreter runs in its place.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref


def store_uncoalesced(target: Any, x: jax.Array) -> None:
    """Stores from a kernel's registers, whether or not that fills whole sectors."""
    if hasattr(plgpu, "store"):  # From JAX 0.12 on, a plain store must fill them.
        plgpu.store(target, x, optimized=False)
    else:
        target[...] = x


def atomic_add(target: Any, x: jax.Array) -> None:
    """Adds atomically from a kernel's registers, whether or not that fills whole cache lines."""
    must_fill = jax.version.__version_info__ >= (0, 12)
    plgpu.atomic_add(target, x, **(dict(optimized=False) if must_fill else {}))


def ref_union(*members: Any) -> Any:
    """An allocation whose members share their memory. JAX 0.12.2 moved it to `jax.pallas`."""
    has_moved = jax.version.__version_info__ >= (0, 12, 2)
    home = "jax.pallas" if has_moved else "jax.experimental.pallas.mosaic_gpu"
    return importlib.import_module(home).RefUnion(*members)


def as_mma_lhs(x: jax.Array) -> jax.Array:
    """Renames registers, and moves nothing: two 16 x 8 results lie as one 16 x 16 operand does.

    Mosaic has no such cast, and the way through shared memory costs two barriers a tile.
    """
    layout = plgpu.Layout.MMA_LHS(x.dtype)

    def relabel(_: object, array: Any) -> Any:
        target: Any = layout.to_mgpu()
        array = mgpu.optimization_barrier(array)  # Or MLIR folds the renaming away.
        registers = array.registers.reshape(target.registers_shape(array.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    relabel.interpreted = lambda array: array  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=(plgpu.Layout.WGMMA,), return_type=result)(relabel)(x)


def transposed_accumulator(x: jax.Array, layout: Any, m_warps: int) -> jax.Array:
    """The transpose of a result of `mma` in this `layout`. It only renames registers."""
    # Rows split into (warp, 4 lanes, 2 registers), and columns into (warp, 2 registers, 8 lanes).
    tiling = plgpu.Tiling(((8 * 4 // m_warps, 16 * m_warps), (8, 16), (2, 8), (1,)))
    target = mgpu.TiledLayout(
        tiling, warp_dims=(-6, -7), lane_dims=(-2, -5), vector_dim=-1, _check_canonical=False
    ).canonicalize()

    def relabel(_: object, array: Any) -> Any:
        array = mgpu.optimization_barrier(array)  # Or MLIR folds the renaming away.
        pairs = array.registers.reshape(*array.registers.shape[:2], 2).swapaxes(0, 1)
        singles = [mgpu.utils.vector_slice(x, slice(n, n + 1)) for x in pairs.flat for n in (0, 1)]
        registers = np.asarray(singles, object).reshape(target.registers_shape(x.shape[::-1]))
        return mgpu.FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    relabel.interpreted = lambda array: array.T  # type: ignore[attr-defined]
    named = plgpu.Layout.TILED(target.tiling, target.warp_dims, target.lane_dims, target.vector_dim)
    result = plgpu.ShapeDtypeStruct(x.shape[::-1], x.dtype, layout=named)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(relabel)(x)


def any_differs(x: jax.Array, value: float, layout: Any) -> jax.Array:
    """`(x != value).any()` as one vote of the warpgroup. A reduction takes shared memory."""

    def vote(_: object, x: Any) -> Any:
        differs = lambda x: arith.cmpf(arith.CmpFPredicate.UNE, x, mgpu.c(value, x.type))
        own = functools.reduce(arith.ori, map(differs, _own_values(x)))
        code, barrier = "bar.red.or.pred $0, $1, 128, $2;", utils.warpgroup_barrier_idx(sync=False)
        found: Any = utils.inline_ptx(
            code, barrier, own, result_types=own.type, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    vote.interpreted = lambda x: (x != value).any()  # type: ignore[attr-defined]
    result = plgpu.ShapeDtypeStruct((), np.dtype(bool), layout=plgpu.Layout.WG_SPLAT(()))
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(vote)(x)


# Pallas has no names for a load or an atomic add at an index for each pair of a tile.


def gather(ref: Any, indices: Sequence[jax.Array], layout: Any) -> jax.Array:
    """`ref[indices]`, which must be in range, of float32 or of int8. The latter comes as int32."""
    is_float = ref.dtype == np.float32
    dtype = np.dtype(np.float32 if is_float else np.int32)

    def load(_: object, ref: Any, *indices: Any) -> Any:
        found = [memref.load(ref, at) for at in _own_indices(indices)]
        if not is_float:
            found = [arith.extsi(ir.IntegerType.get_signless(32), x) for x in found]
        is_signed = None if is_float else True
        return indices[0].foreach(lambda *_: found.pop(0), create_array=True, is_signed=is_signed)

    load.interpreted = lambda table, *at: table[_in_range(table, at)].astype(dtype)  # type: ignore[attr-defined]
    read_only = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
    types = read_only, *[layout] * len(indices)
    result = plgpu.ShapeDtypeStruct(indices[0].shape, dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(load)(ref, *indices)


def scatter_add(ref: Any, indices: Sequence[jax.Array], values: jax.Array, layout: Any) -> None:
    """Adds those float32 `values` that are not 0 to `ref[indices]`, atomically."""
    code = "{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; @p red.global.add.f32 [$0], $1; }"

    def add(_: object, ref: Any, values: Any, *indices: Any) -> None:
        for value, at in zip(_own_values(values), _own_indices(indices), strict=True):
            entry, void = utils.memref_ptr(utils.memref_slice(ref, at)), ir.Type.parse("!llvm.void")
            llvm.inline_asm(void, [entry, value], code, "l,f", has_side_effects=True)

    add.interpreted = lambda table, x, *at: np.add.at(table, _in_range(table, at), x)  # type: ignore[attr-defined]
    types = plgpu.RefType(), *[layout] * (1 + len(indices))
    plgpu.inline_mgpu(arg_types=types)(add)(ref, values, *indices)


def _own_values(tile: Any) -> list[Any]:
    """Those of a tile that this thread holds."""
    found: list[Any] = []
    tile.foreach(lambda x, _: found.append(x))
    return found


def _own_indices(tiles: Sequence[Any]) -> list[tuple[Any, ...]]:
    cast = lambda x: arith.index_castui(ir.IndexType.get(), x)
    return list(zip(*(map(cast, _own_values(tile)) for tile in tiles), strict=True))


def _in_range(table: np.ndarray, at: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    np.ravel_multi_index(at, table.shape)  # It raises even for a negative index.
    return at
