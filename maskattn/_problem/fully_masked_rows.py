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
_TILE_ROWS_PER_BATCH = 256


def count(problem: Problem) -> jax.Array:
    """Counts per `[batch x head, row of tiles]`, over only the axes on which the mask varies."""
    if schedule.no_token_fully_masked(problem.pattern, problem.coordinates):
        return jnp.zeros((1, 1), jnp.int32)
    height, width = min(_TILE, problem.queries), min(_TILE, problem.keys)
    tiled = problem.tiled(problem.grid(height, width))
    pattern, coords = tiled.pattern, tiled.coordinates
    assert pattern is not None
    leading, rows = coverage.batch_head_shape(pattern, coords), coords.grid.shape[0]
    table, box = schedule.plan(pattern, coords).table, (1,) * len(leading) + (height, width)

    def count_row(index: jax.Array) -> jax.Array:
        *owner, row = unravel(index, (*leading, rows))
        tile = lambda column: ArrayTile(box, coords, (*owner, row * height, column * width))
        steps = schedule.row_schedule(pattern, table, tile(0), (*owner,), row)

        def visit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            step, masked = state
            visible = jnp.broadcast_to(pattern.visible(tile(steps.column(step))), box)
            return step + 1, masked & ~visible.any(-1).ravel()

        # A single full tile gives every row a visible key.
        is_real = row * height + jnp.arange(height) < problem.queries
        start = is_real & (steps.total == steps.partial)
        has_more = lambda state: (state[0] < steps.partial) & state[1].any()
        return lax.while_loop(has_more, visit, (jnp.int32(0), start))[1].sum(dtype=jnp.int32)

    indices = jnp.arange(math.prod(leading) * rows, dtype=jnp.int32)
    return lax.map(count_row, indices, batch_size=_TILE_ROWS_PER_BATCH).reshape(-1, rows)
