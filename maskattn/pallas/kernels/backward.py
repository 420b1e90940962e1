"""The backward pass: launches the preprocess kernel, the dK/dV kernel and any dQ kernel."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Shape, divisors, sum_to
from maskattn._base.records import TABLE
from maskattn._problem.backend import Gradients, VjpInputs, WantedGradients
from maskattn._problem.problem import Problem
from maskattn._problem.ranges import Range, WindowRule
from maskattn.pallas.kernels import preprocess
from maskattn.pallas.kernels.dkv import DkvInputs, DkvKernel, DkvOutputs
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.scheduler import Balance, Scheduler
from maskattn.pallas.parts.shared_memory import SmemBuffer
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.tile_order import Downwards, InPhase, TileOrder
from maskattn.pallas.parts.zeroing import LiveFlags

# A GQA group's query heads are spread over work items until each SM has this many items, ...
_WAVES = 3
# ... but an item keeps this many queries, since spreading costs float32 copies of dK and dV.
_QUERIES_PER_ITEM = 2048


def by_query(problem: Problem, wanted: WantedGradients) -> list[int]:
    """The wanted score-term arrays that vary along queries alone. Only the dQ kernel sums those."""
    return [n for n, x in wanted.of(problem).terms.items() if x.shape[-1] == 1 < x.shape[-2]]


def run(
    dkv_kernel: DkvKernel,
    dq_kernel: DqKernel | None,
    problem: Problem,
    cotangent: VjpInputs,
    wanted: WantedGradients,
    reproducible: bool,
) -> Gradients:
    """`dq_kernel` is None if `dkv_kernel` is fused."""
    types, per_query = wanted.types(problem, cotangent.batch), by_query(problem, wanted)
    tables = {n: x for n, x in types.terms.items() if wanted.axes(problem).terms[n] == TABLE}
    terms = {n: x.shape for n, x in types.terms.items() if n not in (*per_query, *tables)}
    prepared = preprocess.run(dkv_kernel, problem, cotangent)
    fold = 1 if terms else _fold(dkv_kernel, problem, cotangent.batch)  # Terms are summed per head.
    inputs = _inputs(dkv_kernel, problem, cotangent, prepared.statistics, fold)
    outputs, owners = _outputs(dkv_kernel, inputs, types, terms), (*cotangent.batch, problem.heads)
    # To be reproducible, each key gets its own gradient of a table, so atomics cannot race.
    per_key = *owners, inputs.side.coordinates.grid.padded[1]
    table_shape = lambda x: (*per_key, x.shape[-1]) if reproducible else x.shape
    d_tables = {n: jnp.zeros(table_shape(x), jnp.float32) for n, x in tables.items()}
    outputs = dataclasses.replace(outputs, dq=prepared.dq, tables=d_tables)
    launch = _launch_in_phases if reproducible and outputs.biases else _launch
    outputs = launch(dkv_kernel, inputs, outputs, owners)

    def sum_over_group(gmem: GmemArray, like: jax.Array) -> jax.Array:
        *outer, features = like.shape
        x = gmem.unpadded(problem.keys, features)
        return x if x.shape == like.shape else x.reshape(*outer, -1, features).sum(-2)

    # Consumers that divide the queries hold partial sums. Otherwise all slices hold the same sum.
    distinct, keys = dkv_kernel.consumers if dkv_kernel.shares_keys else 1, problem.keys
    d_terms = {n: x[..., :distinct, :keys] for n, x in outputs.sums.items()}
    d_terms |= {n: x[..., :keys, : problem.queries].mT for n, x in outputs.biases.items()}
    d_terms |= outputs.tables
    if outputs.dq is not None:
        dq = outputs.dq.unpadded(problem.queries, problem.head_sizes[0]) * problem.scoring.scale
    else:
        assert dq_kernel is not None
        dq, term_sums = dq_kernel(problem, cotangent, prepared.statistics, per_query)
        d_terms |= term_sums
    gradients = Gradients(
        sum_to(dq.astype(jnp.float32), types.query.shape),
        sum_over_group(outputs.dk, types.key),
        sum_over_group(outputs.dv, types.value),
        {n: sum_to(x, types.terms[n].shape) for n, x in d_terms.items()},
    )
    return jax.tree.map(lambda x, like: x.astype(like.dtype), gradients, types)


def _fold(kernel: DkvKernel, problem: Problem, batch: Shape) -> int:
    """How many query heads of a GQA group one work item takes. They must have the same mask."""
    if any(x.shape[-3] > 1 for x in jax.tree.leaves(problem.pattern)):
        return 1
    grid = problem.grid(*kernel.tiles[:2])
    items = math.prod(batch) * problem.heads * grid.shape[1] * kernel.items_per_tile
    limit = max(items // (_WAVES * kernel.gpu.sm_count), _QUERIES_PER_ITEM // grid.padded[0])
    return divisors(problem.group, limit)[0]


def _inputs(
    kernel: DkvKernel, problem: Problem, cotangent: VjpInputs, statistics: jax.Array, fold: int
) -> DkvInputs:
    gpu, scratch, grid, live = kernel.gpu, kernel.scratch(), problem.grid(*kernel.tiles[:2]), None
    # From a range mask, the kernel works out the fully masked rows itself.
    is_range = isinstance(problem.pattern, Range) and not problem.scoring.may_mask
    if problem.may_have_fully_masked_rows and not is_range:
        live = LiveFlags.of(cotangent.guarded_lse != jnp.inf, problem.queries, grid.query_tile)
    biases = zip(kernel.shapes.biases, scratch.biases)
    side = SideInputs.of(gpu, problem, grid, biases, key_major=True)
    return DkvInputs(
        GmemArray.of(gpu, problem.query, scratch.query.buffer),
        GmemArray.of(gpu, cotangent.d_output, scratch.d_output.buffer),
        GmemArray.of(gpu, problem.source.key, scratch.key.buffer),
        GmemArray.of(gpu, problem.source.value, scratch.value.buffer),
        statistics,
        live,
        dataclasses.replace(side, order=_tile_order(side) if fold > 1 else None),
        fold,
    )


def _tile_order(side: SideInputs) -> TileOrder | None:
    """The order in which a work item that folds several query heads visits its tiles of Q."""
    pattern, rows = side.pattern, side.coordinates.grid.shape[1]
    if side.balance is Balance.EQUAL:
        return None
    if isinstance(pattern, Range) and any(isinstance(rule, WindowRule) for rule in pattern.rules):
        return InPhase()
    # Under a causal mask the short rows still ascend. A thread block starts one as a long row ends,
    # which puts all thread blocks at the same query again.
    return Downwards(rows // 2 if side.balance is Balance.PAIRED else rows)


def _outputs(
    kernel: DkvKernel, inputs: DkvInputs, types: Gradients, terms: dict[int, Shape]
) -> DkvOutputs:
    """dK and dV are float32 if they are partial sums, over a GQA group or a broadcast batch."""
    owners, grid = inputs.statistics.shape[:-2], inputs.side.coordinates.grid
    is_broadcast = lambda like: like.shape[:-3] != owners[:-1]
    heads = owners[-1] // inputs.fold
    is_partial = heads != types.key.shape[-2] or any(map(is_broadcast, (types.key, types.value)))
    dtype = jnp.dtype(jnp.float32) if is_partial else kernel.shapes.dtype

    def allocate(like: jax.Array, features: int, staging: SmemBuffer | None) -> GmemArray:
        shape = *like.shape[:-2], heads, like.shape[-1]
        gmem = GmemArray.result(kernel.gpu, shape, dtype, grid.key_tile, features, staging)
        return gmem.accumulating() if is_broadcast(like) else gmem

    staging = kernel.dkv_staging(kernel.scratch(), dtype)
    dk, dv = map(allocate, (types.key, types.value), kernel.shapes.features, staging)
    if dk.accumulates and dv.accumulates:  # XLA would merge their zeros, and log a warning.
        dk, dv = lax.optimization_barrier((dk, dv))
    d_bias = lambda shape: jnp.zeros((*shape[:-2], *grid.padded[::-1]), jnp.float32)
    biases = {n: d_bias(shape) for n, shape in terms.items() if shape[-2] > 1}
    sums = jax.ShapeDtypeStruct((*owners, kernel.feature_slices, grid.padded[1]), jnp.float32)
    return DkvOutputs(dk, dv, None, biases, {n: sums for n in terms if n not in biases}, {})


def _launch(kernel: DkvKernel, inputs: DkvInputs, outputs: DkvOutputs, owners: Shape) -> DkvOutputs:
    shapes, grid, fold = kernel.shapes, inputs.side.coordinates.grid, inputs.fold
    dq_bytes = 4 * shapes.key_features * kernel.fused
    streamed_bytes = grid.queries * fold * (shapes.dtype.itemsize * sum(shapes.features) + dq_bytes)
    rows = grid.shape[1] * kernel.items_per_tile
    scheduler = Scheduler((*owners[:-1], owners[-1] // fold), rows, streamed_bytes)
    if isinstance(inputs.side.order, Downwards):  # A section's long rows must all start at once.
        scheduler = scheduler._replace(least_heads=2 * kernel.gpu.sm_count // rows)
    name = "backward" if kernel.fused else "backward_dkv"
    zeroes = inputs.live_queries is not None or inputs.side.hides_tokens
    return kernel.launch(name, inputs, outputs, inputs.side, scheduler, zeroes=zeroes)


def _launch_in_phases(
    kernel: DkvKernel, inputs: DkvInputs, outputs: DkvOutputs, owners: Shape
) -> DkvOutputs:
    """Batch entries and heads that share a bias add to its gradient in successive launches."""
    concurrent = tuple(map(min, owners, *(x.shape for x in outputs.biases.values())))
    phases = tuple(n // at_once for n, at_once in zip(owners, concurrent, strict=True))
    if math.prod(phases) == 1:
        return _launch(kernel, inputs, outputs, owners)

    def phase(n: jax.Array, outputs: DkvOutputs) -> DkvOutputs:
        phased = dataclasses.replace(inputs, phases=phases, phase=n.reshape(1))
        return _launch(kernel, phased, outputs, concurrent)

    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), outputs)
    return lax.fori_loop(jnp.int32(0), jnp.int32(math.prod(phases)), phase, start)
