"""How much work one loop step of the "xla" backend does, on each kind of device."""

import dataclasses
import math
import os

import jax.numpy as jnp
from jax.extend import backend

from maskattn._base.arrays import WORD_BITS, Shape, cdiv, divisors, round_up
from maskattn._problem import coverage
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.problem import Problem


@dataclasses.dataclass(frozen=True)
class StepSizes:
    """A step computes one tile for each batch entry and head in a *box* of them."""

    # A tile's longest side doubles from the first to the second, while the batch fits one step.
    max_side: tuple[int, int]
    multiple: int  # A tile's side is a multiple of this, unless it spans its whole axis.
    elements: int  # How many scores, keys and values a step may hold, unless one tile has more.
    mixes_masks: bool  # Whether a box's masks may differ. It visits the union of their tiles.
    # Whether a single row of tiles pins the memory layout of K and V. Otherwise XLA on a GPU
    # transposes the whole cache ahead of the loop.
    pins_layout: bool
    # (length, scores): a call within both limits is computed in a single step.
    single_step: tuple[int, int] = 0, 0

    def grid(self, problem: Problem) -> TileGrid:
        if self._is_single_step(problem, problem.batch):
            return problem.grid(problem.queries, problem.keys)
        limit, max_limit = self.max_side
        count = math.prod(problem.batch) * problem.heads
        while limit < max_limit and count <= self._room(problem, self._grid(problem, 2 * limit)):
            limit *= 2
        return self._grid(problem, limit)

    def box(self, problem: Problem, batch: Shape, grid: TileGrid) -> Shape:
        """How many entries of each batch axis, and how many heads, a step takes."""
        room, group, sizes = self._room(problem, grid), problem.group, (*batch, problem.heads)
        if self._is_single_step(problem, batch):
            return sizes
        masks: Shape = (1,) * len(sizes)
        if problem.pattern is not None and not (self.mixes_masks or grid.shape[1] == 1):
            shape = coverage.batch_head_shape(problem.pattern, problem.coordinates)
            masks = jnp.broadcast_shapes(masks, shape)
        box: Shape = ()
        for size, varying in zip(sizes[::-1], masks[::-1], strict=True):
            fitting = divisors(size, 1 if varying > 1 else room // math.prod(box))
            # The head axis is chosen first. It takes whole GQA groups, or a divisor of one.
            box = next(n for n in fitting if box or 0 in (n % group, group % n)), *box
        return box

    def _is_single_step(self, problem: Problem, batch: Shape) -> bool:
        (side, scores), sides = self.single_step, (problem.queries, problem.keys)
        count = math.prod((*batch, problem.heads, *sides))
        return problem.source.is_differentiable and max(sides) <= side and count <= scores

    def _grid(self, problem: Problem, limit: int) -> TileGrid:
        key_tile = self._side(problem.keys, limit)
        if problem.source.page_size is not None and key_tile < problem.keys:
            key_tile = round_up(key_tile, math.lcm(problem.source.page_size, WORD_BITS))
        return problem.grid(self._side(problem.queries, limit), key_tile)

    def _side(self, length: int, limit: int) -> int:
        """Divides an axis evenly, so that little of the last tile is padding."""
        count = cdiv(length, limit)
        return length if count == 1 else round_up(cdiv(length, count), self.multiple)

    def _room(self, problem: Problem, grid: TileGrid) -> int:
        """How many tiles fit a step."""
        features = cdiv(sum(problem.head_sizes), problem.group)
        return max(1, self.elements // (grid.key_tile * (grid.query_tile + features)))


# Every step costs launches and, on a GPU, a wait for the loop's condition. So steps are large,
# and skip less. These sizes are reasoned, not timed.
ACCELERATOR = StepSizes(
    max_side=(1024, 4096), multiple=128, elements=2**25, mixes_masks=True, pins_layout=True
)

# Matmuls run at full speed from a side of 256, and larger tiles waste more along a mask's edge.
# A step stays in the cores' caches: on two cores, a step over a large batch is twice as slow.
# Up to 8 MiB of scores, though, a single step wins, since its backward pass recomputes nothing.
CPU = StepSizes(
    max_side=(256, 256),
    multiple=WORD_BITS,
    elements=min(2**19 * max(2, os.cpu_count() or 1), ACCELERATOR.elements),
    mixes_masks=False,
    pins_layout=False,
    single_step=(512, 2**21),
)


def for_default_device() -> StepSizes:
    return CPU if backend.get_default_device().platform == "cpu" else ACCELERATOR
