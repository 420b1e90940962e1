"""Gives each block its work items. An item is one row of tiles, of one head and batch entry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index, Shape, cdiv, divide, divisors, unravel

BLOCK_AXIS = "block"
# What the blocks that run together may stream. It leaves room in an A100's 40 MiB of L2.
_L2_BYTES = 24 * 2**20


class WorkItem(NamedTuple):
    owner: tuple[Index, ...]  # On the batch axes and the head axis.
    row: Index  # Callers number their rows from the longest.


class Scheduler(NamedTuple):
    """Items go in sections of heads whose streamed arrays, `bytes_a_head` each, fit L2 together.

    In the no-loop grid each item has a block. A section starts row 0 of all its heads, then row 1,
    and the GPU hands out blocks in that order.

    A persistent grid has `resident` blocks, which take turns at pairs of items: the longest and the
    shortest that a section has left. Under a causal mask all pairs cost the same. Each sequence's
    pairs are dealt to many blocks, which evens out a ragged batch.
    """

    owners: Shape
    rows: int
    bytes_a_head: int
    resident: int | None = None

    @property
    def items(self) -> int:
        return math.prod(self.owners) * self.rows

    @property
    def blocks(self) -> int:
        return min(self.items, self.resident or self.items)

    def idle_share(self, resident: int) -> float:
        """How much of a persistent grid's time is lost to its last round, if rows differ."""
        return 1 - self.items / (2 * resident * cdiv(self.items, 2 * resident))

    def for_each[T](self, body: Callable[[WorkItem, Index, T], T], carry: T) -> T:
        """Calls `body(item, how many came before it, carry)` for this block's items."""
        block, blocks = lax.axis_index(BLOCK_AXIS), self.blocks
        if self.resident is None:
            return body(self._item(block), 0, carry)
        rounds, rest = divmod(self.items, 2 * blocks)
        pairs = max(rest - blocks, 0)  # The last round has as few as it can.

        def step(n: jax.Array, carry: T) -> T:
            turn, second = n >> 1, n & 1
            first = block + lax.select(turn < rounds, block, jnp.minimum(block, pairs))
            return body(self._item(2 * blocks * turn + first + second), n, carry)

        last = (block < rest).astype(jnp.int32) + (block < pairs).astype(jnp.int32)
        return lax.fori_loop(jnp.int32(0), 2 * rounds + last, step, carry)

    def _item(self, index: Index) -> WorkItem:
        together = divisors(math.prod(self.owners), _L2_BYTES // self.bytes_a_head)[0]
        section, place = divide(index, together * self.rows)
        if self.resident is not None:
            half, is_short = divide(place, 2)
            place = jnp.where(is_short == 1, together * self.rows - 1 - half, half)
        row, member = divide(place, together)
        return WorkItem(unravel(section * together + member, self.owners), row)
