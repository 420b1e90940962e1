"""Slices a problem into smaller problems, and combines their results and gradients."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Shape
from maskattn._base.records import map_axis, maybe
from maskattn._math.merge import RunningMerge
from maskattn._problem import coverage
from maskattn._problem.backend import Backend, Gradients, VjpInputs, WantedGradients
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.tile import ArrayTile


def at_tokens(problem: Problem, queries: TokenRuns | None, keys: TokenRuns | None) -> Problem:
    """Slices side inputs along `keys` and sets coordinates. The caller slices everything else."""
    if keys is not None:
        problem = map_axis(keys.take_bits, "w", map_axis(keys.take, "s", problem))
    coords = problem.coordinates.within(queries, keys, problem.query.ndim - 3)
    return dataclasses.replace(problem, coordinates=coords)


def skip_if_masked[T](problem: Problem, run: Callable[[T], T], carry: T) -> T:
    """`run(carry)`, or `carry` with no launch if all of `problem` is masked."""
    if problem.pattern is None:
        return run(carry)
    one_tile = problem.tiled(problem.grid(problem.queries, problem.keys))
    assert one_tile.pattern is not None
    shape = *problem.batch, problem.heads, problem.queries, problem.keys
    whole = ArrayTile(shape, one_tile.coordinates)
    return lax.cond(coverage.estimate(one_tile.pattern, whole).some.any(), run, lambda x: x, carry)


def start_merge(problem: Problem) -> RunningMerge:
    shape = problem.result_types().output.shape
    return RunningMerge.start(shape, problem.score_dtype, problem.with_max_logit)


def merge_in(backend: Backend, subproblem: Problem, merged: RunningMerge) -> RunningMerge:
    """Runs `subproblem` and merges its result. Sinks are added once, in `finish_merge`."""

    def run(merged: RunningMerge) -> RunningMerge:
        results = backend.forward(dataclasses.replace(subproblem, sinks=None))
        by_query = jax.tree.map(jnp.matrix_transpose, (results.precise_lse, results.max_logit))
        return merged.add(results.output, *by_query)

    return skip_if_masked(subproblem, run, merged)


def finish_merge(problem: Problem, merged: RunningMerge) -> AttentionResults:
    output, lse = merged.finish(maybe(lambda x: x[..., 0].mT, problem.sinks))
    by_head = jax.tree.map(jnp.matrix_transpose, (lse.high, lse.low, merged.max_logit))
    return AttentionResults(output.astype(problem.query.dtype), *by_head)


def add_along(
    sums: Gradients, new: Gradients, axes: Gradients, letters: str, tokens: TokenRuns
) -> Gradients:
    """Adds a subproblem's gradients to `sums`, at `tokens` of the axis that `letters` names."""

    def add(total: jax.Array, x: jax.Array, names: str) -> jax.Array:
        x = x.astype(total.dtype)
        axis = next((n for n, c in enumerate(names, total.ndim - len(names)) if c in letters), None)
        return total + x if axis is None else tokens.add(total, x, axis)

    return jax.tree.map(add, sums, new, axes)


def sum_gradients(
    problem: Problem,
    batch: Shape,
    wanted: WantedGradients,
    count: int,
    step: Callable[[jax.Array, Gradients], Gradients],
) -> Gradients:
    """Runs `count` accumulation steps, starting from zeros in the scores' dtype."""
    types = wanted.types(problem, batch)
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, problem.score_dtype), types)
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(count), step, zeros)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), sums, types)


def batch_entry[T](tree: T, axis: int, index: jax.Array) -> T:
    """One entry of a batch axis, which stays as an axis of size 1."""
    return jax.tree.map(lambda x: TokenRuns((index,), 1).take(x, axis), tree)


@dataclasses.dataclass(frozen=True)
class BatchLoop:
    """Runs a backend on the entries of one batch axis, one after another."""

    backend: Backend
    axis: int

    def forward(self, problem: Problem) -> AttentionResults:
        entries = jnp.arange(problem.batch[self.axis], dtype=jnp.int32)
        run = lambda b: self.backend.forward(batch_entry(problem, self.axis, b))
        return jax.tree.map(lambda x: x.swapaxes(0, self.axis + 1)[0], lax.map(run, entries))

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        def step(b: jax.Array, sums: Gradients) -> Gradients:
            new = self.backend.backward(*batch_entry((problem, inputs), self.axis, b), wanted)
            add = lambda total, x: TokenRuns((b,), 1).add(total, x.astype(total.dtype), self.axis)
            return jax.tree.map(add, sums, new)

        return sum_gradients(problem, inputs.batch, wanted, inputs.batch[self.axis], step)
