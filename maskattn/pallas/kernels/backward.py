"""Prepares the inputs of the backward kernels, launches them, and finishes their results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Shape, divisors, sum_to
from maskattn._base.records import TABLE
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.problem import Gradients, Problem, VjpInputs, WantedGradients
from maskattn._problem.ranges import Range, WindowRule
from maskattn.pallas.kernels import preprocess
from maskattn.pallas.kernels.base import Tiles
from maskattn.pallas.kernels.dkv import DkvInputs, DkvKernel, DkvOutputs
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.registers import SideInput
from maskattn.pallas.parts.scheduler import Balance, Scheduler
from maskattn.pallas.parts.shared_memory import SmemBuffer
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.tile_order import Downwards, InPhase, TileOrder
from maskattn.pallas.parts.zeroing import LiveFlags

# A key head's query heads are spread over items until there are this many a multiprocessor, ...
_WAVES = 3
# ... but an item keeps this many queries, since spreading costs float32 copies of dK and dV.
_QUERIES_AN_ITEM = 2048


def by_query(problem: Problem, wanted: WantedGradients) -> list[int]:
    """The wanted arrays that vary along queries alone. The kernel for dQ sums their gradients."""
    return [n for n, x in wanted.of(problem).terms.items() if x.shape[-1] == 1 < x.shape[-2]]


def run(
    keys: DkvKernel,
    queries: DqKernel | None,
    problem: Problem,
    cotangent: VjpInputs,
    wanted: WantedGradients,
    reproducible: bool,
) -> Gradients:
    """`queries` is None if `keys` is fused. Batch entries that share K or V add atomically."""
    grid, types = problem.grid(*keys.tiles[:2]), wanted.types(problem, cotangent.batch)
    owners, elsewhere = (*cotangent.batch, problem.heads), by_query(problem, wanted)
    tables = {n: x for n, x in types.terms.items() if wanted.axes(problem).terms[n] == TABLE}
    terms = {n: x.shape for n, x in types.terms.items() if n not in (*elsewhere, *tables)}
    before, fold = _preprocess(keys, problem, cotangent), _fold(keys, problem, owners, terms, grid)
    inputs = _inputs(keys, problem, cotangent, before.statistics, grid, fold)
    results = _results(keys, problem, owners, types, terms, grid, fold)
    # With a row for each key, no two pairs add to one address, and so their order does not matter.
    room = lambda x: (*owners, grid.padded[1], x.shape[-1]) if reproducible else x.shape
    zeros = {n: jnp.zeros(room(x), jnp.float32) for n, x in tables.items()}
    results = dataclasses.replace(results, d_query=before.d_query, tables=zeros)
    results = (_in_phases if reproducible and results.biases else _launch)(
        keys, inputs, results, owners
    )

    def by_key_head(result: GmemArray, like: jax.Array) -> jax.Array:
        x = result.unpadded(problem.keys, like.shape[-1])
        return (
            x if x.shape == like.shape else x.reshape(*like.shape[:-1], -1, like.shape[-1]).sum(-2)
        )

    # Items that slice the features find the same sums. Consumers that share keys find parts.
    distinct = keys.consumers if keys.shares_keys else 1
    sums = {n: x[..., :distinct, : problem.keys] for n, x in results.sums.items()}
    sums |= {
        n: x.data[..., : problem.keys, : problem.queries].mT for n, x in results.biases.items()
    }
    sums |= results.tables
    if results.d_query is not None:
        d_query = (
            results.d_query.unpadded(problem.queries, problem.head_sizes[0]) * problem.scoring.scale
        )
    else:
        assert queries is not None
        d_query, more = queries(problem, cotangent, before.statistics, elsewhere)
        sums |= more
    found = Gradients(
        sum_to(d_query.astype(jnp.float32), types.query.shape),
        by_key_head(results.d_key, types.key),
        by_key_head(results.d_value, types.value),
        {n: sum_to(x, types.terms[n].shape) for n, x in sums.items()},
    )
    return jax.tree.map(lambda x, like: x.astype(like.dtype), found, types)


def _preprocess(
    keys: DkvKernel, problem: Problem, cotangent: VjpInputs
) -> preprocess.PreprocessOutputs:
    gpu, shapes, block = keys.gpu, keys.shapes, keys.statistics_block
    staging, room = keys.d_query_staging() if keys.fused else None, None
    if keys.fused:
        shape, wide = (*cotangent.batch, *problem.query.shape[-3:]), jnp.dtype(jnp.float32)
        room = GmemArray.result(gpu, shape, wide, block, shapes.key_features, staging)
    kernel = preprocess.PreprocessKernel(
        gpu, keys.matmul, shapes, Tiles(block, 0, 1), staging=staging
    )
    return kernel(cotangent, problem.scoring.kernel_softmax_mode(), room)


def _inputs(
    kernel: DkvKernel,
    problem: Problem,
    cotangent: VjpInputs,
    statistics: jax.Array,
    grid: TileGrid,
    fold: int,
) -> DkvInputs:
    gpu, scratch = kernel.gpu, kernel.scratch()
    live = None
    is_range = isinstance(problem.pattern, Range) and not problem.scoring.may_mask
    if (
        problem.may_have_fully_masked_rows and not is_range
    ):  # A range says itself which rows are empty.
        live = LiveFlags.of(cotangent.guarded_lse != jnp.inf, problem.queries, grid.query_tile)
    side = SideInputs.of(
        gpu, problem, grid, zip(kernel.shapes.biases, scratch.biases), key_major=True
    )
    return DkvInputs(
        GmemArray.of(gpu, problem.query, scratch.query.buffer),
        GmemArray.of(gpu, cotangent.d_output, scratch.d_output.buffer),
        GmemArray.of(gpu, problem.source.key, scratch.key.buffer),
        GmemArray.of(gpu, problem.source.value, scratch.value.buffer),
        statistics,
        live,
        dataclasses.replace(side, order=_walk(side) if fold > 1 else None),
        fold,
    )


def _walk(side: SideInputs) -> TileOrder | None:
    """The order of the tiles of an item that folds several query heads."""
    pattern, rows = side.pattern, side.coordinates.grid.shape[1]
    if side.balance is Balance.EQUAL:
        return None
    if isinstance(pattern, Range) and any(isinstance(rule, WindowRule) for rule in pattern.rules):
        return InPhase()
    # Under a causal mask the short rows still walk up. A block starts one as a long row ends, which
    # puts all blocks at the same query again.
    return Downwards(rows // 2 if side.balance is Balance.PAIRED else rows)


def _fold(
    kernel: DkvKernel, problem: Problem, owners: Shape, terms: dict[int, Shape], grid: TileGrid
) -> int:
    """How many query heads an item takes. They must share a schedule, and need no sums apart."""
    if terms or any(x.shape[-3] > 1 for x in jax.tree.leaves(problem.pattern)):
        return 1
    unfolded = math.prod(owners) * grid.shape[1] * kernel.slices
    limit = max(unfolded // (_WAVES * kernel.gpu.sm_count), _QUERIES_AN_ITEM // grid.padded[0])
    return divisors(problem.group, limit)[0]


def _results(
    kernel: DkvKernel,
    problem: Problem,
    owners: Shape,
    types: Gradients,
    terms: dict[int, Shape],
    grid: TileGrid,
    fold: int,
) -> DkvOutputs:
    gpu, shapes, (*batch, heads) = kernel.gpu, kernel.shapes, owners
    is_shared = lambda like: like.shape[:-3] != (*batch,)
    is_whole = fold == problem.group and not is_shared(types.key) and not is_shared(types.value)
    dtype = shapes.dtype if is_whole else jnp.dtype(jnp.float32)

    def room(like: jax.Array, features: int, buffer: SmemBuffer | None) -> GmemArray:
        shape = *like.shape[:-2], heads // fold, like.shape[-1]
        result = GmemArray.result(gpu, shape, dtype, grid.key_tile, features, buffer)
        return result.accumulating() if is_shared(like) else result

    staging: Sequence = kernel.staging(kernel.scratch(), dtype) or (None, None)
    d_key, d_value = map(room, (types.key, types.value), shapes.features, staging)
    if d_key.accumulates and d_value.accumulates:  # XLA would merge their zeros, and log a warning.
        d_key, d_value = lax.optimization_barrier((d_key, d_value))
    biases = {
        n: SideInput(jnp.zeros((*shape[:-2], *grid.padded[::-1]), jnp.float32), (0, 1))
        for n, shape in terms.items()
        if shape[-2] > 1
    }
    sums = jax.ShapeDtypeStruct((*owners, kernel.parts, grid.padded[1]), jnp.float32)
    return DkvOutputs(d_key, d_value, None, biases, {n: sums for n in terms if n not in biases}, {})


def _launch(kernel: DkvKernel, inputs: DkvInputs, results: DkvOutputs, owners: Shape) -> DkvOutputs:
    shapes, grid = kernel.shapes, inputs.side.coordinates.grid
    streamed = shapes.dtype.itemsize * sum(shapes.features) + 4 * shapes.key_features * kernel.fused
    units = *owners[:-1], owners[-1] // inputs.fold
    rows = grid.shape[1] * kernel.slices
    scheduler = Scheduler(units, rows, grid.queries * inputs.fold * streamed)
    if isinstance(inputs.side.order, Downwards):  # A section's long rows start all at once.
        scheduler = scheduler._replace(least_heads=2 * kernel.gpu.sm_count // rows)
    name = "backward" if kernel.fused else "backward_dkv"
    zeroes = inputs.live_queries is not None or inputs.side.hides_tokens
    return kernel.launch(name, inputs, results, inputs.side, scheduler, zeroes=zeroes)


def _in_phases(
    kernel: DkvKernel, inputs: DkvInputs, results: DkvOutputs, owners: Shape
) -> DkvOutputs:
    """Launches the items that add to one entry of a term's gradient one after another."""
    apart = tuple(map(min, owners, *(x.data.shape for x in results.biases.values())))
    phases = tuple(n // together for n, together in zip(owners, apart, strict=True))
    if math.prod(phases) == 1:
        return _launch(kernel, inputs, results, owners)

    def phase(n: jax.Array, results: DkvOutputs) -> DkvOutputs:
        own = dataclasses.replace(inputs, phases=phases, phase=n.reshape(1))
        return _launch(kernel, own, results, apart)

    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)
    return lax.fori_loop(jnp.int32(0), jnp.int32(math.prod(phases)), phase, start)
