"""QK^T and PV by `mma.sync` for 16 queries, with the keys interleaved over four warps in runs of 8.

Each warp multiplies all queries by its own keys, and accumulates its own partial PV. K and V go
from SMEM to registers in their stored dtype, and FP8 and int8 are converted there.

An 8-bit load gives a thread more adjacent features than an `mma` fragment has, but needs no
shuffle. QK^T sums over features, so Q is just loaded in the same order as K. In PV, V's order only
decides which features of the output a thread holds: see `output_layout`.

Pallas has no matmul whose B operand differs from warp to warp, so these are `inline_mgpu`
functions, which only relabel a thread's registers around Mosaic's `mma`. Each has a NumPy `twin`
for the interpreter.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Shape
from maskattn.pallas.parts.registers import LAYOUT, ROWS, Layout
from maskattn.pallas.parts.shared_memory import SmemTile

QUERIES, WARPS = 16, 4
KEYS = 64  # The fewest in a tile: 16 a warp, the depth of one instruction.
SCORES = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=1)  # The layout of `[QUERIES, keys]`.
_RUN = 8  # Consecutive keys that belong to one warp.
_WORD_BYTES = 4
_load = functools.partial(SmemTile.load, optimized=False)

# Converts two int8, in the low bytes of a word's halves, to floats. The conversion instruction is
# slow, so each byte is made the mantissa of a constant, which is then subtracted. bfloat16 has
# room for 7 bits only: its constant is 128, or 256 if the sign bit is set.
_FROM_INT8 = {
    jnp.dtype(jnp.bfloat16): """
        lop3.b32 $0, pair, 0x007f007f, 0x43004300, 0xea;
        lop3.b32 pair, pair, 0x00800080, 0xc300c300, 0xea;
        mov.b32 one, 0x3f803f80;
        fma.rn.bf16x2 $0, $0, one, pair;""",
    jnp.dtype(jnp.float16): """
        lop3.b32 $0, pair, 0x00ff00ff, 0x64806480, 0x6a;
        mov.b32 pair, 0x64806480;
        sub.f16x2 $0, $0, pair;""",
}


def _tiled(tiles: tuple[Shape, ...], warp: int | None, lanes: Shape, vector: int = -1) -> Layout:
    warps = (plgpu.Replicated(WARPS) if warp is None else warp,)
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims=warps, lane_dims=lanes, vector_dim=vector
    )


def _in_every_warp(vector: int) -> Layout:
    return _tiled(((8, 4 * vector), (vector,)), None, (-3, -2))


def _key_layout(vector: int) -> Layout:
    return _tiled(((WARPS * _RUN, 4 * vector), (_RUN, 4 * vector), (vector,)), -5, (-3, -2))


def _value_layout(vector: int) -> Layout:
    if vector == 1:  # As `ldmatrix.trans` delivers it, in the order in which `mma` takes it.
        return _tiled(((KEYS, 16), (WARPS * _RUN, 8), (_RUN, 8), (2, 1)), -6, (-3, -4), -2)
    width = 8 * vector
    return _tiled(((WARPS * _RUN, width), (_RUN, width), (2, width), (vector,)), -7, (-2, -5))


def output_layout(vector: int) -> Layout:
    """The layout of O, with 16 rows per warp, if threads load V `vector` features at a time."""
    if vector == 1:
        return LAYOUT
    width = 8 * vector
    return _tiled(((ROWS, width), (QUERIES, width), (8, width), (2 * vector,), (1,)), -8, (-4, -3))


def load_queries(query: SmemTile, stored: jnp.dtype) -> jax.Array:
    """Loads Q with its features in the order in which keys of this dtype are loaded."""
    return _load(query, _in_every_warp(_WORD_BYTES // stored.itemsize))


def qk(query: jax.Array, keys: SmemTile) -> jax.Array:
    """QK^T, in the layout `SCORES`."""
    vector, width = _WORD_BYTES // keys.buffer.dtype.itemsize, keys.buffer.width
    layouts, height = (SCORES, _in_every_warp(vector), _key_layout(vector)), WARPS * _RUN
    dtypes = query.dtype, keys.buffer.dtype
    matmul = lambda acc, q, k: _mma(acc, _own(acc), q, k, _own(k).T, *dtypes)
    twin = lambda acc, q, k: acc + q.astype(np.float32) @ k.astype(np.float32).T
    acc = plgpu.layout_cast(jnp.zeros((QUERIES, keys.shape[0]), jnp.float32), SCORES)
    for first in range(0, keys.shape[1], width):
        strip = keys.cut(1, first, width)
        k = [_load(strip.cut(0, n, height), layouts[2]) for n in range(0, keys.shape[0], height)]
        arguments = acc, query[:, first : first + width], jnp.concatenate(k)
        acc = _inline(matmul, twin, arguments, layouts, acc.shape, SCORES)
    return acc


def pv(acc: jax.Array, p: jax.Array, values: SmemTile, vector: int) -> jax.Array:
    """Adds PV over each warp's keys to that warp's 16 rows of `acc`."""
    layouts = output_layout(vector), SCORES, _value_layout(vector)
    dtypes = p.dtype, values.buffer.dtype

    def matmul(acc: Any, p: Any, v: Any) -> Any:
        # Column `n` of the j-th instruction is feature `n * vector + j`.
        order = _own(acc).reshape(2, -1, 2, vector).swapaxes(2, 3).reshape(2, -1)
        return _mma(acc, order, p, v, _own(v), *dtypes)

    def twin(acc: np.ndarray, p: np.ndarray, v: np.ndarray) -> np.ndarray:
        p, v = (_by_warp(x.astype(np.float32)).reshape(WARPS, len(x), -1) for x in (p, v.T))
        return acc + (p @ v.mT).reshape(acc.shape)

    for first in range(0, values.shape[0], KEYS):
        v = _load(values.cut(0, first, KEYS), layouts[2])
        arguments = acc, p[:, first : first + KEYS], v
        acc = _inline(matmul, twin, arguments, layouts, acc.shape, layouts[0])
    return acc


def by_warp(x: jax.Array) -> jax.Array:
    """`[16, keys]` as `[64, keys / 4]`: row `16 w + t` has query `t` and the keys of warp `w`."""
    return _relabelled(x, SCORES, (ROWS, x.shape[1] // WARPS), LAYOUT, _by_warp)


def by_query(x: jax.Array) -> jax.Array:
    """Undoes `by_warp`."""
    twin = lambda x: x.reshape(WARPS, QUERIES, -1, _RUN).transpose(1, 2, 0, 3).reshape(QUERIES, -1)
    return _relabelled(x, LAYOUT, (QUERIES, x.shape[1] * WARPS), SCORES, twin)


def in_usual_layout(x: jax.Array, smem: SmemTile) -> jax.Array:
    """Converts one tile from the `output_layout` of 8-bit V to `LAYOUT`, through SMEM.

    A row's four threads each have one run of its features, and need every fourth pair. They store
    their pairs in turn, which has no bank conflicts, and read four neighbouring pairs at a time.
    """
    shape, vector = x.shape, x.shape[1] // 8

    def pairs_moved(sizes: Shape, order: Shape) -> Callable[[np.ndarray], np.ndarray]:
        return lambda x: x.reshape(len(x), *sizes, 2).transpose(0, *order, -1).reshape(x.shape)

    smem = smem.cut(1, 0, shape[1])
    smem.store(_relabelled(x, output_layout(vector), shape, LAYOUT, pairs_moved((4, -1), (2, 1))))
    runs = output_layout(4)
    twin, own = pairs_moved((-1, 4, 4), (3, 1, 2)), pairs_moved((-1, 4), (2, 1))
    return _relabelled(_load(smem, runs), runs, shape, LAYOUT, twin, own)


def across_warps(
    join: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, smem: SmemTile
) -> jax.Array:
    """Reduces the four warps' 16 rows of `x`, in order. Each warp gets the result, in `LAYOUT`."""
    smem, layout = smem.cut(1, 0, x.shape[1]), _in_every_warp(2)
    smem.store(x)
    partials = (_load(smem.cut(0, n, QUERIES), layout) for n in range(0, ROWS, QUERIES))
    twin = lambda x: np.tile(x, (WARPS, 1))
    return _relabelled(functools.reduce(join, partials), layout, x.shape, LAYOUT, twin)


def _by_warp(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1, WARPS, _RUN).transpose(2, 0, 1, 3).reshape(WARPS * len(x), -1)


def _inline(
    fn: Callable[..., Any],
    twin: Callable[..., np.ndarray],
    arguments: tuple[jax.Array, ...],
    layouts: tuple[Layout, ...],
    shape: Shape,
    layout: Layout,
) -> jax.Array:
    """Runs `fn` on Mosaic's arrays, or `twin` if interpreted. It keeps argument 0's dtype."""
    run: Any = lambda _, *arrays: fn(*arrays)
    run.interpreted = twin
    result = plgpu.ShapeDtypeStruct(shape, arguments[0].dtype, layout=layout)
    return plgpu.inline_mgpu(arg_types=layouts, return_type=result)(run)(*arguments)


def _relabelled(
    x: jax.Array,
    layout: Layout,
    shape: Shape,
    new: Layout,
    twin: Callable[[np.ndarray], np.ndarray],
    reorder: Callable[[np.ndarray], np.ndarray] = lambda own: own,
) -> jax.Array:
    """The array of another shape and layout in which each thread has the same entries.

    `twin` says what that does to the whole array, and `reorder` to one thread's entries.
    """

    def relabel(x: Any) -> Any:
        x = mgpu.optimization_barrier(x)  # Or MLIR folds the relabelling away.
        return _arranged(x, reorder(_own(x)), shape, new.to_mgpu())

    return _inline(relabel, twin, (x,), (layout,), shape, new)


# The rest works on Mosaic's arrays. A thread's entries are numbered as its registers hold them.


def _own(x: Any) -> np.ndarray:
    """The numbers of a thread's entries, as a matrix in the order of their rows and columns."""
    layout, columns = x.layout, x.shape[1]
    strides = layout.tiling.tile_strides((columns, 1))
    starts = np.tensordot(strides, np.indices(x.registers.shape), 1).reshape(-1, 1)
    places = (starts + np.arange(layout.vector_length) * strides[layout.vector_dim]).ravel()
    return np.argsort(places).reshape(len(set(places // columns)), -1)


def _entries(x: Any, first: int, count: int = 1) -> Any:
    register, at = divmod(int(first), x.layout.vector_length)
    return utils.vector_slice(x.registers.flat[register], slice(at, at + count))


def _arranged(x: Any, own: np.ndarray, shape: Shape, layout: Any, dtype: Any = None) -> Any:
    """The array in which a thread holds the entries `own` of `x`. `dtype` converts from int8."""
    ir_type = x.mlir_dtype if dtype is None else utils.dtype_to_ir_type(dtype)
    result = mgpu.FragmentedArray.splat(mgpu.c(0, ir_type), shape, layout)
    numbers = np.empty(own.size, int)
    numbers[_own(result)] = own
    for n, held in enumerate(numbers.reshape(-1, layout.vector_length)):
        if dtype is None:
            register = utils.vector_concat([_entries(x, i) for i in held])
        else:
            register = utils.bitcast(_from_int8(x, held, dtype), result.registers.flat[n].type)
        result.registers.flat[n] = register
    return result


def _from_int8(x: Any, pair: np.ndarray, dtype: jnp.dtype) -> Any:
    word = utils.dtype_to_ir_type(jnp.int32)
    low, high = pair % _WORD_BYTES
    words = (utils.bitcast(_entries(x, n - n % _WORD_BYTES, _WORD_BYTES), word) for n in pair)
    select = f"prmt.b32 pair, $1, $2, {low + ((_WORD_BYTES + high) << 8)};"
    code = f"{{ .reg .b32 pair, one; {select} {_FROM_INT8[dtype]} }}"
    return utils.inline_ptx(code, *words, result_types=word)


def _mma(
    c: Any, own_c: np.ndarray, a: Any, b: Any, own_b: np.ndarray, dtype: Any, stored: Any
) -> Any:
    """`c + a @ b` in each warp, whose threads hold these entries of `c` and `b` as fragments."""
    layouts = mgpu.MMALayouts(a.mlir_dtype)
    depth, columns = 4 * len(own_b), 8 * own_b.shape[1]
    if stored == jnp.int8:
        right = _arranged(b, own_b, (depth, columns), layouts.rhs, dtype)
    else:  # FP8 converts to float16 only. Going on through float32 pairs entries for free.
        if stored != dtype:
            b = b.astype(a.mlir_dtype if dtype == jnp.float16 else c.mlir_dtype)
        right = _arranged(b, own_b, (depth, columns), layouts.rhs).astype(a.mlir_dtype)
    left = _arranged(a, _own(a), (ROWS, depth), layouts.lhs)
    total = mgpu.mma(_arranged(c, own_c, (ROWS, columns), layouts.acc), left, right)
    numbers = np.empty(own_c.size, int)
    numbers[own_c] = _own(total)
    return _arranged(total, numbers[_own(c)], c.shape, c.layout)
