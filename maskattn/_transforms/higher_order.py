"""Second and higher derivatives in linear memory.

A backend computes the first derivative. Where that is differentiated in turn, JAX differentiates an
equivalent pass from this file: the dense reference, run on one *chunk* of queries at a time. Each
chunk's derivative is under `jax.checkpoint`, so the next order recomputes the chunk's `rows x S`
scores and never stores them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from maskattn._backends import reference
from maskattn._base import checks, compat
from maskattn._base.arrays import cdiv, pad_to, round_up
from maskattn._base.records import axes_of, record, static
from maskattn._problem import subproblems
from maskattn._problem.backend import JvpBackend
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.tile import ArrayTile

type Arrays = dict[str, jax.Array]  # Some arrays of a problem, by their pytree paths.

_CHUNK_PAIRS = 2**23  # Pairs per chunk, over batch and heads. Each keeps about 20 floats alive.
_MIN_ROWS, _MAX_ROWS = 16, 256


def jvp(fn: Callable, primals: Sequence, tangents: Sequence, results: Sequence) -> list[jax.Array]:
    """The tangents of `results`, which equal `fn(*primals)`. `tangents` may hold symbolic zeros.

    Under `jax.checkpoint`, linearising saves no residuals, so an unused tangent costs nothing.
    """

    @jax.checkpoint
    def run(primals: Sequence[Any], tangents: dict[int, jax.Array]) -> list[jax.Array]:
        of_perturbed = lambda new: fn(*(new.get(n, x) for n, x in enumerate(primals)))
        return jax.jvp(of_perturbed, ({n: primals[n] for n in tangents},), (tangents,))[1]

    if axes := jax.sharding.get_abstract_mesh().explicit_axes:  # Let XLA partition the chunks.
        shardings = [jax.typeof(x).sharding for x in results]
        run = jax.sharding.auto_axes(run, axes=axes, out_sharding=shardings)
    with compat.standard_settings(), jax.named_scope("maskattn_second_order"):
        return run(list(primals), nonzero(tangents))


def nonzero(tangents: Sequence[Any]) -> dict[int, jax.Array]:
    """The tangents that are not symbolic zeros, by their indices."""
    is_zero = lambda x: isinstance(x, SymbolicZero | ad.Zero) or x.dtype == jax.dtypes.float0
    return {n: x for n, x in enumerate(tangents) if not is_zero(x)}


def arrays_of(problem: Any) -> Arrays:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(problem)}


def tangent(backend: JvpBackend, problem: Problem, tangents: Arrays) -> AttentionResults:
    """The JVP, in the scores' dtype. A tangent may have batch entries that its primal shares."""
    arrays = arrays_of(problem)
    given = {name: jnp.broadcast_to(arrays[name], x.shape) for name, x in tangents.items()}
    gather = functools.partial(_gathered, backend, problem)
    _, tangents, chunks = jax.jvp(gather, (given,), (tangents,), has_aux=True)

    @jax.checkpoint
    def of_chunk(start: jax.Array, local: Arrays, d_local: Arrays) -> AttentionResults:
        arrays, d_arrays = chunks.shared | local, chunks.uncut(tangents) | d_local
        run = lambda new: chunks.run(arrays | new, start)
        return jax.jvp(run, ({name: arrays[name] for name in d_arrays},), (d_arrays,))[1]

    results = lax.map(lambda xs: of_chunk(*xs), (*chunks.xs, chunks.cut_arrays(tangents, 0)))
    return jax.tree.map(chunks.join, results, axes_of(results))


def backward(
    backend: JvpBackend, problem: Problem, names: Sequence[str], d_results: AttentionResults
) -> Arrays:
    """The VJP: the gradients of the arrays that have these `names`."""
    given = {name: arrays_of(problem)[name] for name in names}
    gather = functools.partial(_gathered, backend, problem)
    gathered, scatter, chunks = jax.vjp(gather, given, has_aux=True)
    d_results = jax.tree.map(lambda x: x.astype(problem.score_dtype), d_results)

    @jax.checkpoint
    def of_chunk(start: jax.Array, local: Arrays, d_local: AttentionResults) -> Arrays:
        arrays = chunks.shared | local

        def run(new: Arrays) -> AttentionResults:
            results = chunks.run(arrays | new, start)
            return results if d_local.lse is not None else dataclasses.replace(results, lse=None)

        return jax.vjp(run, {name: arrays[name] for name in names})[1](d_local)[0]

    def step(sums: Arrays, xs: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        gradients = of_chunk(*xs)
        return {name: x + gradients.pop(name) for name, x in sums.items()}, gradients

    cut = jax.tree.map(lambda x, axes: chunks.cut(x, axes, 0), d_results, axes_of(d_results))
    zeros = jax.tree.map(jnp.zeros_like, chunks.uncut(gathered))
    sums, by_chunk = lax.scan(step, zeros, (*chunks.xs, cut))
    joined = {name: chunks.join(x, chunks.axes[name]) for name, x in by_chunk.items()}
    return scatter(sums | joined)[0]


def _gathered(
    backend: JvpBackend, problem: Problem, given: Arrays
) -> tuple[Arrays, "_QueryChunks"]:
    """Puts `given` into the problem. Returns those arrays, widened and gathered over any ring."""
    problem, precision = backend.for_reference(_replaced(problem, given))
    wide = lambda x: x.astype(problem.score_dtype) if x.dtype == problem.query.dtype else x
    source = jax.tree.map(wide, problem.source)  # So that the chunks' gradients add up in float32.
    problem = dataclasses.replace(problem, query=wide(problem.query), source=source)
    return {name: arrays_of(problem)[name] for name in given}, _QueryChunks(problem, precision)


def _replaced(problem: Problem, arrays: Arrays) -> Problem:
    return jax.tree.map_with_path(lambda at, x: arrays.get(jax.tree_util.keystr(at), x), problem)


@record
class _QueryChunks:
    """A problem's queries in equal chunks. Masked copies of the last row pad the last chunk."""

    problem: Problem
    precision: lax.PrecisionLike = static()

    @property
    def rows(self) -> int:
        problem = self.problem
        if checks.is_symbolic(*problem.batch, problem.queries, problem.keys):
            raise ValueError(
                "Second derivatives need fixed sizes, got a symbolic batch or length. Export with "
                'numbers for those, or pass implementation="reference".'
            )
        fitting = _CHUNK_PAIRS // (math.prod(problem.batch) * problem.heads * problem.keys)
        count = cdiv(problem.queries, min(max(fitting, _MIN_ROWS), _MAX_ROWS))
        return cdiv(problem.queries, count)

    @property
    def axes(self) -> dict[str, str]:
        return arrays_of(axes_of(self.problem))  # type: ignore[return-value]

    @property
    def shared(self) -> Arrays:
        return self.uncut(arrays_of(self.problem))

    @property
    def xs(self) -> tuple[jax.Array, Arrays]:
        """The `xs` of a scan: each chunk's first row, and its slices of the per-query arrays."""
        starts = jnp.arange(0, self.problem.queries, self.rows, dtype=jnp.int32)
        return starts, self.cut_arrays(arrays_of(self.problem), None)

    def uncut(self, arrays: Arrays) -> Arrays:
        return {name: x for name, x in arrays.items() if not self._is_per_query(name, x)}

    def cut_arrays(self, arrays: Arrays, fill: float | None) -> Arrays:
        local = {name: x for name, x in arrays.items() if self._is_per_query(name, x)}
        return {name: self.cut(x, self.axes[name], fill) for name, x in local.items()}

    def cut(self, x: jax.Array, axes: str, fill: float | None) -> jax.Array:
        """Stacks the chunks of `x` on a new first axis. `fill` is as for `pad_to`."""
        axis = x.ndim - len(axes) + axes.index("t")
        x = pad_to(x, axis, round_up(self.problem.queries, self.rows), fill)
        x = x.reshape(*x.shape[:axis], -1, self.rows, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    def join(self, x: jax.Array, axes: str) -> jax.Array:
        """Undoes `cut`."""
        axis = x.ndim - 1 - len(axes) + axes.index("t")
        x = lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)
        return lax.slice_in_dim(x, 0, self.problem.queries, axis=axis)

    def run(self, arrays: Arrays, start: jax.Array) -> AttentionResults:
        """Runs the reference on the chunk that begins at row `start`, given its `arrays`."""
        queries = TokenRuns((start,), self.rows)
        chunk = subproblems.at_tokens(_replaced(self.problem, arrays), queries, None)
        chunk = chunk.tiled(chunk.grid(self.rows, chunk.keys))
        pairs = ArrayTile((*chunk.batch, chunk.heads, self.rows, chunk.keys), chunk.coordinates)
        allowed = pairs.per_query(lambda row: start + row < self.problem.queries)
        if chunk.pattern is not None:
            allowed &= chunk.pattern.visible(pairs)
        return reference.run(chunk, allowed, self.precision)

    def _is_per_query(self, name: str, x: jax.Array) -> bool:
        axes = self.axes[name]
        return "t" in axes and x.shape[axes.index("t") - len(axes)] == self.problem.queries
