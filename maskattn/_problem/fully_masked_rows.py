"""Counts a mask's fully masked rows, for `explain`, from its schedule and its partial tiles."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import unravel
from maskattn._problem import coverage, schedule
from maskattn._problem.problem import Problem
from maskattn._problem.tile import ArrayTile

_TILE = 128
_ROWS_AT_ONCE = 256  # Of tiles.


def count(problem: Problem) -> jax.Array:
    """`[owner, row of tiles]`, for each sequence and head in which the mask differs."""
    if schedule.no_token_fully_masked(problem.pattern, problem.coordinates):
        return jnp.zeros((1, 1), jnp.int32)
    height, width = min(_TILE, problem.queries), min(_TILE, problem.keys)
    tiled = problem.tiled(problem.grid(height, width))
    pattern, at = tiled.pattern, tiled.coordinates
    assert pattern is not None
    owners, rows = coverage.batch_head_shape(pattern, at), at.grid.shape[0]
    table, box = schedule.plan(pattern, at).table, (1,) * len(owners) + (height, width)

    def of_row(index: jax.Array) -> jax.Array:
        *owner, row = unravel(index, (*owners, rows))
        tile = lambda column: ArrayTile(box, at, (*owner, row * height, column * width))
        steps = schedule.row_schedule(pattern, table, tile(0), (*owner,), row)

        def visit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, is_empty = state
            visible = jnp.broadcast_to(pattern.visible(tile(steps.column(step))), box)
            return step + 1, is_empty & ~visible.any(-1).ravel()

        # One full tile shows every row a key.
        is_empty = (row * height + jnp.arange(height) < problem.queries) & (
            steps.total == steps.partial
        )
        is_open = lambda state: (state[0] < steps.partial) & state[1].any()
        return lax.while_loop(is_open, visit, (jnp.int32(0), is_empty))[1].sum(dtype=jnp.int32)

    indices = jnp.arange(math.prod(owners) * rows, dtype=jnp.int32)
    return lax.map(of_row, indices, batch_size=_ROWS_AT_ONCE).reshape(-1, rows)
