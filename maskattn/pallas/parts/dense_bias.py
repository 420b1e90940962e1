"""Score operands with an entry a pair, such as a bias, which stream like K."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import Index, round_up
from maskattn._base.records import SIDE_INPUT, axes_of
from maskattn._problem.problem import Problem
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.pipeline import Pipeline, Stages, Stream
from maskattn.pallas.parts.shared_memory import MAX_SWIZZLE, TILING_ROWS, SmemBuffer, SmemTile


class DenseBias(NamedTuple):
    """One such array. With `clips`, TMA fills the last tiles with zeros, and XLA pads nothing."""

    number: int  # Among the arrays of all score terms.
    dtype: jnp.dtype
    clips: bool

    def stages(self, gpu: Gpu, consumers: int, shape: tuple[int, int, int]) -> Stages:
        return Stages.of(
            gpu, consumers, SmemBuffer.of(shape, self.dtype, MAX_SWIZZLE, panels=self.clips)
        )

    def tensor(self, gpu: Gpu, problem: Problem, tiled: Problem, buffer: SmemBuffer) -> GmemArray:
        """Its heads count as a batch axis, its queries as tokens and its keys as features."""
        x = jax.tree.leaves((problem if self.clips else tiled).scoring_with_kv_scales.terms)[
            self.number
        ]
        return GmemArray.of(
            gpu, x[..., None, :], buffer, features=round_up(x.shape[-1], buffer.shape[2])
        )


def find(problem: Problem) -> tuple[DenseBias, ...]:
    terms = problem.source.terms + problem.scoring.terms
    arrays = [
        (x, term) for term in terms for x in zip(*map(jax.tree.leaves, (term, axes_of(term))))
    ]
    is_ragged = problem.queries % (16 * TILING_ROWS) or problem.keys % MAX_SWIZZLE
    # A warpgroup's 64 keys must lie in one panel, which takes 16-bit entries.
    return tuple(
        DenseBias(n, x.dtype, bool(is_ragged) and term.allows_zero_fill and x.dtype.itemsize == 2)
        for n, ((x, axes), term) in enumerate(arrays)
        if axes == SIDE_INPUT
        and min(x.shape[-2:]) > 1
        and x.dtype in ("bfloat16", "float16", "float32")
    )


def streams(
    stages: Sequence[Stages],
    tensors: Sequence[GmemArray],
    place: Callable[[Index], tuple[tuple[Index, ...], Index, Index]],
) -> list[Stream]:
    """`place(step)` is a tile's owner, and its index along the queries and along the keys."""

    def one(own: Stages, tensor: GmemArray) -> Stream:
        def copies(step: Index, slot: Index) -> list[Copy]:
            (owner, query, key), (_, height, width) = place(step), own.buffer.shape
            locate = lambda row: (*owner, query * height + row)
            return tensor.copies(locate, 0, own.buffer[slot], feature=key * width)

        return Stream(own, copies)

    return list(map(one, stages, tensors))


def wait(pipe: Pipeline, given: Sequence[Stream], step: Index) -> list[SmemTile]:
    """Each stream's tile, with queries for rows."""
    return [stream.stages.buffer[pipe.wait(stream, step)] for stream in given]


def release(pipe: Pipeline, given: Sequence[Stream], step: Index) -> None:
    if given:
        plgpu.commit_smem()  # Orders this warpgroup's loads before TMA's writes.
    for stream in given:
        pipe.release(stream, step)
