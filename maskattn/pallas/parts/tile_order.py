"""Orders for a dK/dV work item's full tiles, in which its neighbours find Q, dO and dQ in L2.

Ascending from the diagonal, each thread block trails its neighbour by a key tile's worth of
queries. With several GQA heads folded into an item, L2 evicts a tile within that time. In these
orders the thread blocks reach a tile together. Partial tiles still come first.
"""

import dataclasses

import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index
from maskattn._problem.schedule import RowSchedule

type TileOrder = Downwards | InPhase


@dataclasses.dataclass(frozen=True)
class Downwards:
    """Work items of the first `rows` tiles of keys descend from the last tile of queries."""

    rows: int

    def __call__(self, steps: RowSchedule, row: Index) -> RowSchedule:
        turn = jnp.where(row < self.rows, steps.partial, steps.total)
        mirror = steps.partial + steps.total - 1
        column = lambda step: steps.column(jnp.where(step < turn, step, mirror - step))
        return steps._replace(column=column)


@dataclasses.dataclass(frozen=True)
class InPhase:
    """For a sliding window, whose rows all have `n` full tiles: tile `t` comes at step `t % n`."""

    def __call__(self, steps: RowSchedule, row: Index) -> RowSchedule:
        full = jnp.int32(steps.total - steps.partial)
        phase = lax.rem(jnp.int32(steps.column(steps.partial)), jnp.maximum(full, 1))

        def column(step: Index) -> Index:
            moved = jnp.where(step - phase < steps.partial, step - phase + full, step - phase)
            return steps.column(jnp.where(step < steps.partial, step, moved))

        return steps._replace(column=column)
