"""All that depends on JAX's version or its private names, apart from the interpreter."""

import contextlib
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify, dispatch
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive, primitives

# Whether each TMA load of a kernel for sm120 also compiles to a call into the driver.
SM120_TMA_CALLS_DRIVER = jax.version.__version_info__ < (0, 12)


@contextlib.contextmanager
def standard_settings() -> Iterator[None]:
    """The settings that attention's own code runs under, wherever JAX may enter this package.

    Half precision is widened on purpose, which strict promotion would refuse. And hidden scores are
    `-inf`, which `debug_infs` would report if `disable_jit` showed it every step. Tracing a kernel
    fails JAX's check for leaked tracers, which still covers the caller's own traces.
    """
    promotion, ranks = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with promotion, ranks, jax.disable_jit(False), jax.check_tracer_leaks(False):
        yield


def device_arch() -> str | None:
    """Such as "sm90", if the default device is an NVIDIA GPU, real or only described."""
    device = get_default_device()
    # JAX 0.11 gives a described device's name in place of the CUDA version.
    if device.platform != "gpu" or not re.search("(?i)cuda|nvidia", device.client.platform_version):
        return None
    return "sm" + device.compute_capability.replace(".", "")


def device_sm_count() -> int | None:
    """How many the default device has, if it is an NVIDIA GPU."""
    return None if device_arch() is None else get_default_device().core_count


# True while `custom_partitioning` traces one device's part, which it does without a mesh.
partitioning = jax.make_user_context(False)


def is_multi_device() -> bool:
    """Whether the code that is being traced belongs to a program for several devices."""
    return partitioning.value or jax.sharding.get_abstract_mesh().size > 1


def mesh_of(tree: object) -> jax.sharding.AbstractMesh:
    """The current mesh, or else that of the first array that has one. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    typed = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in (current, *typed) if not mesh.empty), current)


def await_dispatched_work() -> None:
    for array in jax.live_arrays():
        # A failed computation reports its error to whoever reads its result.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()


def weakly_typed(x: jax.Array) -> jax.Array:
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )


def einsum_with(
    dot_general: Callable[..., jax.Array], precision: jax.lax.PrecisionLike
) -> Callable[..., jax.Array]:
    return functools.partial(jax.numpy.einsum, precision=precision, _dot_general=dot_general)


def lower_with_devices(primitive: Primitive) -> None:
    """Tells `jit` that the primitive may lower to a `custom_partitioning`, which needs them."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def under_checkify(primitive: Primitive, fn: Callable[..., Sequence[jax.Array]]) -> None:
    """Makes `checkify` run `fn`, with any checks in it, in place of a primitive with one result."""

    def rule(context: Any, error: Any, enabled: Any, *operands: Any, **params: Any) -> Any:
        with standard_settings():
            jaxpr = jax.make_jaxpr(functools.partial(fn, **params))(*operands)
            error, (result,) = checkify.checkify_jaxpr(context, jaxpr, enabled, error, *operands)
        return error, result

    checkify.error_checks[primitive] = rule


def parts_by_device(x: jax.ShapeDtypeStruct) -> np.ndarray:
    """`[device, axis]`: which part of each axis a device holds. One row if `x` is not split."""
    # The public `devices_indices_map` fails inside a `shard_map` over some of a mesh's axes.
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.zeros((1, x.ndim), int)
    order = np.argsort(sharding.tile_assignment_devices())
    places = np.unravel_index(order, sharding.tile_assignment_dimensions())
    return np.column_stack(places[: x.ndim])


# Importing Pallas takes a while, which a program without a GPU is spared.


def store_uncoalesced(target: Any, x: jax.Array) -> None:
    """Stores from a kernel's registers, whether or not that fills whole sectors."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu, "store"):  # From JAX 0.12 on, a plain store must fill them.
        plgpu.store(target, x, optimized=False)
    else:
        target[...] = x


def atomic_add(target: Any, x: jax.Array) -> None:
    """Adds atomically from a kernel's registers, whether or not that fills whole cache lines."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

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
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu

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
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu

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
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.mosaic.gpu import utils
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir.dialects import arith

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
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith, memref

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
    from jax.experimental.mosaic.gpu import utils
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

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
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith

    cast = lambda x: arith.index_castui(ir.IndexType.get(), x)
    return list(zip(*(map(cast, _own_values(tile)) for tile in tiles), strict=True))


def _in_range(table: np.ndarray, at: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    np.ravel_multi_index(at, table.shape)  # It raises even for a negative index.
    return at
