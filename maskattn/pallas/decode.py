"""Attention for a few queries, on the forward kernel.

The queries of all heads that share a key head become the rows of one tile, so K and V are read
once. The keys are then split among blocks until the card is full, and the parts are merged.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from maskattn import _merge, _pattern
from maskattn._pattern import All, Band, Bits, Side
from maskattn._problem import Problem
from maskattn._softmax import Softmax
from maskattn._tile import maybe
from maskattn.pallas import launch
from maskattn.pallas.forward import Forward
from maskattn.pallas.registers import ROWS

_TILES_A_SPLIT = 2  # At least, when the cache is full: a block's start and end cost about a tile.
_MOST_RESIDENT = 2  # Blocks a multiprocessor, as far as its registers go.


def suits(problem: Problem) -> bool:
    return problem.queries * problem.group <= ROWS


def pack(problem: Problem) -> Problem:
    """The same problem with one query head a key head. Row `t * group + g` is query `t`."""
    queries, group, key_heads = problem.queries, problem.group, problem.key_heads
    if group == 1:
        return problem

    def operand(x: jax.Array) -> jax.Array:
        batch, heads, rows, keys = x.shape
        if heads == rows == 1:
            return x
        x = x.reshape(batch, *((1, 1) if heads == 1 else (key_heads, group)), rows, keys)
        x = jnp.broadcast_to(x, (*x.shape[:2], group, queries, keys)).swapaxes(2, 3)
        return x.reshape(*x.shape[:2], queries * group, keys)

    def leaf(part: Any) -> Any:
        if not isinstance(part, Band):
            return jax.tree.map(operand, part)
        # No range varies with the head, so a key's rows stay a range.
        start, stop = (maybe(lambda x: x * group, x) for x in (part.keys.start, part.keys.stop))
        flags = part.keys.valid
        if flags is None or flags.shape[1] == 1:
            return Band(
                jax.tree.map(operand, part.queries), Side(start, stop, flags), part.has_diagonal
            )
        # Keys that are valid for some heads are now valid for some rows, which takes a bit a pair.
        flags = jnp.broadcast_to(flags != 0, (*flags.shape[:3], problem.keys))
        bits = Bits(operand(_pattern.pack(flags)))
        if not jax.tree.leaves((part.queries, start, stop)):
            return bits
        return All((Band(jax.tree.map(operand, part.queries), Side(start, stop)), bits))

    scoring, sinks, value_scale = jax.tree.map(
        operand, (problem.scoring, problem.sinks, problem.value_scale)
    )
    query = problem.query.reshape(problem.batch, queries, key_heads, group, -1).swapaxes(2, 3)
    return dataclasses.replace(
        problem,
        query=query.reshape(problem.batch, queries * group, key_heads, -1),
        pattern=_pattern.map_leaves(leaf, problem.pattern),
        scoring=scoring,
        sinks=sinks,
        value_scale=value_scale,
    )


def splits(kernel: Forward, problem: Problem) -> int:
    """As many as make all blocks run at once."""
    fit = kernel.gpu.shared_bytes // launch.shared_bytes(kernel.scratch())
    room = kernel.gpu.multiprocessors * min(fit, _MOST_RESIDENT)
    most = -(-problem.keys // (kernel.tiles.keys * _TILES_A_SPLIT))
    return max(1, min(room // (problem.batch * problem.key_heads), most))


def run(kernel: Forward, problem: Problem) -> tuple[jax.Array, jax.Array]:
    kernel = dataclasses.replace(kernel, splits=splits(kernel, problem), name="decode")
    packed = pack(problem)
    output, lse = kernel(packed) if kernel.splits == 1 else _in_parts(kernel, packed)
    batch, queries, heads = problem.query.shape[:3]
    output = output.reshape(batch, queries, problem.group, problem.key_heads, -1).swapaxes(2, 3)
    lse = lse.reshape(batch, problem.key_heads, queries, problem.group).swapaxes(2, 3)
    return output.reshape(batch, queries, heads, -1), lse.reshape(batch, heads, queries)


def _in_parts(kernel: Forward, problem: Problem) -> tuple[jax.Array, jax.Array]:
    parts = kernel(dataclasses.replace(problem, sinks=None))
    outputs, maxima, totals = (x.reshape(kernel.splits, -1, *x.shape[1:]) for x in parts)
    # Relative to the largest of all, since a whole log-sum-exp loses its sum at large scores.
    base, largest = problem.scoring.fastest_base(), maxima.max(0)
    lses, shift = Softmax(maxima - largest, totals, base).log_sum_exp(), base.to_logit(largest)
    sink = maybe(lambda x: (x[..., 0] - shift).swapaxes(1, 2), problem.sinks)
    output, lse = _merge.merge(outputs, lses.swapaxes(2, 3), sink)
    return output, lse.swapaxes(1, 2) + shift
