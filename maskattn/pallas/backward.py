"""Prepares the inputs of the backward kernels, launches them, and finishes their results."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _pattern
from maskattn._coverage import Grid
from maskattn._problem import Cotangent, Gradients, Problem
from maskattn._tile import pad_to, sum_to
from maskattn.pallas import backward_keys, launch
from maskattn.pallas.backward_layout import BackwardKeys, Division, Inputs, Results
from maskattn.pallas.backward_queries import BackwardQueries
from maskattn.pallas.registers import Operand
from maskattn.pallas.scrub import Live
from maskattn.pallas.tokens import Tokens
from maskattn.pallas.walk import Guide

# A key head's query heads are spread over blocks until there are this many a multiprocessor, ...
_WAVES = 3
# ... but a block keeps this many queries, since spreading costs float32 copies of dK and dV.
_QUERIES_A_BLOCK = 2048


def run(
    keys: BackwardKeys,
    queries: BackwardQueries | None,
    problem: Problem,
    cotangent: Cotangent,
    wanted: frozenset[str],
    reproducible: bool,
) -> Gradients:
    """`queries` is None if `keys` is fused."""
    exponents = problem.scoring.fastest_base().from_logit(cotangent.normaliser)
    cotangent = dataclasses.replace(cotangent, normaliser=exponents)
    grid = problem.grid(keys.tiles.queries, keys.tiles.keys)
    inputs = _inputs(keys, problem, cotangent, grid)
    division = Division(problem.batch, problem.heads, _fold(keys, problem, wanted, grid))
    results = _results(keys, problem, wanted, grid, division)
    if reproducible and results.d_bias is not None:
        results = _in_phases(keys, inputs, results, division)
    else:
        results = backward_keys.run(keys, inputs, results, division)

    def by_key_head(result: Tokens, like: jax.Array) -> jax.Array:
        x = result.unpadded(problem.keys, like.shape[3])
        if x.shape != like.shape:
            x = x.reshape(*like.shape[:3], -1, like.shape[3]).sum(3)
        return x.astype(like.dtype)

    if results.d_query is not None:
        total = results.d_query.unpadded(problem.queries, problem.query.shape[3])
        d_query = (total * problem.scoring.fixed_scale).astype(problem.query.dtype)
    else:
        assert queries is not None
        d_query = queries(problem, cotangent)
    return Gradients(
        d_query,
        by_key_head(results.d_key, problem.key),
        by_key_head(results.d_value, problem.value),
        _scoring_gradients(keys, problem, results),
    )


def _inputs(kernel: BackwardKeys, problem: Problem, cotangent: Cotangent, grid: Grid) -> Inputs:
    gpu, shapes, (queries, keys, _) = kernel.gpu, kernel.shapes, kernel.tiles
    statistics = [
        pad_to(x, 2, grid.queries, fill).reshape(*x.shape[:2], -1, queries)
        for x, fill in ((cotangent.normaliser, jnp.inf), (cotangent.delta, 0))
    ]
    live = None
    if problem.may_have_empty_rows:
        live = Live.of(cotangent.normaliser != jnp.inf, problem.queries, queries)
    return Inputs(
        Tokens.of_factor(gpu, problem.query, queries, shapes.key_features),
        Tokens.of_factor(gpu, problem.key, keys, shapes.key_features),
        Tokens.of_factor(gpu, problem.value, keys, shapes.value_features),
        Tokens.of_factor(gpu, cotangent.d_output, queries, shapes.value_features),
        pad_to(jnp.concatenate(statistics, axis=3), 3, kernel.statistics_size),
        live,
        Guide.of(problem, grid, key_major=True),
        phase=None,
    )


def _fold(kernel: BackwardKeys, problem: Problem, wanted: frozenset[str], grid: Grid) -> int:
    """How many query heads a block takes. They must share a schedule, and need no sums apart."""
    if wanted or _pattern.extent(problem.pattern)[1] > 1:
        return 1
    unfolded = problem.batch * problem.heads * grid.shape[1] * kernel.slices
    limit = max(unfolded // (_WAVES * kernel.gpu.multiprocessors), _QUERIES_A_BLOCK // grid.queries)
    return launch.largest_divisor(problem.group, limit)


def _results(
    kernel: BackwardKeys, problem: Problem, wanted: frozenset[str], grid: Grid, division: Division
) -> Results:
    gpu, shapes, whole = kernel.gpu, kernel.shapes, division.fold == problem.group
    d_key, d_value = (
        Tokens.result(
            gpu,
            (problem.batch, problem.keys, problem.heads // division.fold, features),
            shapes.dtype if whole else jnp.float32,
            grid.key_tile,
            staged=whole and kernel.parts == shapes.parts == 1,
        )
        for features in (shapes.key_features, shapes.value_features)
    )
    d_query = d_bias = None
    if kernel.fused:
        total = jnp.zeros(
            (*problem.query.shape[:1], grid.queries, problem.heads, shapes.key_features),
            jnp.float32,
        )
        d_query = Tokens.of(gpu, total, grid.query_tile, shapes.key_features)
    if "bias" in wanted and problem.scoring.bias.shape[2] > 1:
        wanted -= {"bias"}
        shape = *problem.scoring.bias.shape[:2], grid.keys, grid.queries
        d_bias = Operand(jnp.zeros(shape, jnp.float32), (0, 1))
    sums = jax.ShapeDtypeStruct(
        (problem.batch, problem.heads, kernel.parts, grid.keys), jnp.float32
    )
    return Results(d_key, d_value, d_query, d_bias, dict.fromkeys(sorted(wanted), sums))


def _in_phases(
    kernel: BackwardKeys, inputs: Inputs, results: Results, division: Division
) -> Results:
    """Launches the blocks that add to one entry of the bias' gradient one after another."""
    assert results.d_bias is not None
    batch, heads = results.d_bias.data.shape[:2]
    division = division._replace(spacing=(division.batch // batch, division.heads // heads))
    phases = math.prod(division.spacing)
    if phases == 1:
        return backward_keys.run(kernel, inputs, results, division)

    def phase(n: jax.Array, results: Results) -> Results:
        return backward_keys.run(
            kernel, dataclasses.replace(inputs, phase=n.reshape(1)), results, division
        )

    start = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)
    return lax.fori_loop(jnp.int32(0), jnp.int32(phases), phase, start)


def _scoring_gradients(kernel: BackwardKeys, problem: Problem, results: Results) -> dict[str, Any]:
    # Blocks that slice the features find the same sums. Warpgroups that share keys find halves.
    parts = kernel.parts // kernel.slices
    totals = {name: x[:, :, :parts, : problem.keys] for name, x in results.sums.items()}
    if results.d_bias is not None:
        totals["bias"] = results.d_bias.data[..., : problem.keys, : problem.queries].swapaxes(2, 3)
    return {name: sum_to(x, getattr(problem.scoring, name)) for name, x in totals.items()}
