"""How much work one step of the blockwise path does, on each kind of device."""

from __future__ import annotations

import dataclasses
import math
import os

import jax
from jax.extend import backend

from maskattn import _pattern
from maskattn._coverage import Grid
from maskattn._problem import Problem
from maskattn._tile import WORD, round_up


@dataclasses.dataclass(frozen=True)
class Steps:
    """A step takes one tile of each batch entry and head in a box.

    Attributes:
      tiles: The least and the greatest limit on a tile's side. The limit grows while a step over
        the whole batch would still fit.
      multiple: What divides a tile's side, unless the tile spans its whole axis.
      elements: How many scores, keys and values a step may hold, unless one tile has more.
      joins_masks: Whether entries with different masks share a step. Each then visits the tiles
        of all the others.
      pins_layout: Whether a single row of tiles reads keys and values as they lie. Left to itself,
        XLA on a GPU transposes the whole of a cache ahead of the loop.
    """

    tiles: tuple[int, int]
    multiple: int
    elements: int
    joins_masks: bool
    pins_layout: bool

    def grid(self, problem: Problem) -> Grid:
        limit, greatest = self.tiles
        count = problem.batch * problem.heads
        while limit < greatest and count <= self._room(problem, self._grid(problem, 2 * limit)):
            limit *= 2
        return self._grid(problem, limit)

    def box(self, problem: Problem, grid: Grid) -> tuple[int, int]:
        """How many batch entries and heads a step takes. Each divides its axis."""
        room, group = self._room(problem, grid), problem.group
        masks = (
            (1, 1) if self.joins_masks or grid.shape[1] == 1 else _pattern.extent(problem.pattern)
        )
        head_counts = [1] if masks[1] > 1 else _divisors(problem.heads)
        heads = max(n for n in head_counts if n <= room and 0 in (n % group, group % n))
        batches = [1] if masks[0] > 1 else _divisors(problem.batch)
        operands = jax.tree.leaves((problem.pattern, problem.scoring, problem.sinks))
        if any(1 < len(x) < problem.batch for x in operands):
            # A tile can read an operand that neighbours share for one entry, or for all.
            batches = [n for n in batches if n in (1, problem.batch)]
        return max(n for n in batches if n * heads <= room), heads

    def _grid(self, problem: Problem, limit: int) -> Grid:
        key_tile = self._side(problem.keys, limit)
        if problem.page_table is not None and key_tile < problem.keys:
            key_tile = round_up(key_tile, math.lcm(problem.key.shape[1], WORD))
        return problem.grid(self._side(problem.queries, limit), key_tile)

    def _side(self, length: int, limit: int) -> int:
        """Splits an axis evenly, so that little of the last tile is padding."""
        count = -(-length // limit)
        return length if count == 1 else round_up(-(-length // count), self.multiple)

    def _room(self, problem: Problem, grid: Grid) -> int:
        """How many tiles fit a step."""
        features = -(-(problem.key.shape[3] + problem.value.shape[3]) // problem.group)
        return max(1, self.elements // (grid.key_tile * (grid.query_tile + features)))


def _divisors(n: int) -> list[int]:
    return [d for low in range(1, math.isqrt(n) + 1) if n % low == 0 for d in (low, n // low)]


# Every step costs launches and, on a GPU, a wait for the loop's condition. So steps are large,
# and skip less. These sizes are reasoned, not timed.
ACCELERATOR = Steps(
    tiles=(1024, 4096), multiple=128, elements=2**25, joins_masks=True, pins_layout=True
)

# Products run at full speed from a side of 256, and larger tiles waste more along a mask's edge.
# A step stays in the cores' caches: on two cores, one over a whole large batch takes twice as long.
CPU = Steps(
    tiles=(256, 256),
    multiple=WORD,
    elements=min(2**19 * max(2, os.cpu_count() or 1), ACCELERATOR.elements),
    joins_masks=False,
    pins_layout=False,
)


def for_default_device() -> Steps:
    return CPU if backend.get_default_device().platform == "cpu" else ACCELERATOR
