"""Attention for a few queries, on the forward kernel.

The queries of all heads that share a key head become the rows of one tile, so K and V are read
once. The keys are then split among blocks until the card is full, and the parts are merged.
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from maskattn._base.arrays import cdiv
from maskattn._base.records import axes_of, maybe
from maskattn._math.merge import Merge
from maskattn._math.softmax import Softmax
from maskattn._problem.coordinates import Repeats
from maskattn._problem.problem import Problem, Results
from maskattn.pallas.kernels.forward import Forward
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.registers import ROWS

_TILES_A_SPLIT = 2  # At least, when the cache is full: a block's start and end cost about a tile.
_MOST_RESIDENT = 2  # Blocks a multiprocessor, as far as its registers go.


def suits(problem: Problem) -> bool:
    return problem.queries * problem.group <= ROWS


def pack(problem: Problem) -> Problem:
    """The same problem with one query head a key head. Row `t * group + g` is query `t`."""
    queries, group, key_heads = problem.queries, problem.group, problem.key_heads
    if group == 1:
        return problem

    def pack_array(x: jax.Array, axes: str) -> jax.Array:
        if axes == "tn-":
            return pack_array(x.swapaxes(-2, -3), "nt-").swapaxes(-2, -3)
        if not axes.startswith("nt") or x.shape[-3:-1] == (1, 1):
            return x
        *batch, heads, rows, last = x.shape
        x = x.reshape(*batch, *((1, 1) if heads == 1 else (key_heads, group)), rows, last)
        x = jnp.broadcast_to(x, (*x.shape[:-3], group, queries, last)).swapaxes(-2, -3)
        return x.reshape(*x.shape[:-3], queries * group, last)

    packed = jax.tree.map(pack_array, problem, axes_of(problem))
    at = problem.coordinates.within(Repeats(group), None, len(problem.batch))
    return dataclasses.replace(packed, coordinates=at)


def splits(kernel: Forward, problem: Problem) -> int:
    """As many as make all blocks run at once."""
    fit = kernel.gpu.shared_bytes // launch.shared_bytes(kernel.scratch())
    room = kernel.gpu.multiprocessors * min(fit, _MOST_RESIDENT)
    most = cdiv(problem.keys, kernel.tiles.keys * _TILES_A_SPLIT)
    return max(1, min(room // (math.prod(problem.batch) * problem.key_heads), most))


def run(kernel: Forward, problem: Problem) -> Results:
    kernel = dataclasses.replace(kernel, splits=splits(kernel, problem), name="decode")
    packed, batch = pack(problem), problem.batch
    output, lse = kernel(packed) if kernel.splits == 1 else _in_parts(kernel, packed)
    queries, group, key_heads = problem.queries, problem.group, problem.key_heads
    output = output.reshape(*batch, queries, group, key_heads, -1).swapaxes(-2, -3)
    lse = lse.reshape(*batch, key_heads, queries, group).mT
    return Results(
        output.reshape(*batch, queries, problem.heads, -1), lse.reshape(*batch, -1, queries)
    )


def _in_parts(kernel: Forward, problem: Problem) -> tuple[jax.Array, jax.Array]:
    outputs, maxima, sums = kernel(dataclasses.replace(problem, sinks=None))
    # Relative to the largest of all, since a whole log-sum-exp loses its sum at large scores.
    base, largest = problem.whole_scoring.fastest_base(), maxima.max(0)
    lses, shift = Softmax(maxima - largest, sums, base).lse(), base.to_logit(largest)
    merged = Merge.start(outputs.shape[1:], jnp.float32).add(outputs, lses.mT)
    output, lse = merged.finish(maybe(lambda x: (x[..., 0] - shift).mT, problem.sinks))
    return output.astype(outputs.dtype), lse.mT + shift
