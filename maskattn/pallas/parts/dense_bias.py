"""Streams a bias, or another `[query, key]` array of the score terms, through SMEM, like K."""

import functools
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

_DTYPES = "bfloat16", "float16", "float32"

type Place = Callable[[Index], tuple[tuple[Index, ...], Index, Index]]


class DenseBias(NamedTuple):
    number: int  # Its index among the arrays of all score terms.
    dtype: jnp.dtype
    clips: bool  # Whether TMA fills its ragged edge with zeros, so that XLA need not pad it.

    def stages(self, gpu: Gpu, consumers: int, shape: tuple[int, int, int]) -> Stages:
        buffer = SmemBuffer.of(shape, self.dtype, MAX_SWIZZLE, panels=self.clips)
        return Stages.of(gpu, consumers, buffer)

    def in_gmem(self, gpu: Gpu, problem: Problem, buffer: SmemBuffer) -> GmemArray:
        """Its heads count as a batch axis, its queries as tokens and its keys as features."""
        x = jax.tree.leaves(problem.scoring_with_kv_scales.terms)[self.number][..., None, :]
        return GmemArray.of(gpu, x, buffer, features=round_up(x.shape[-1], buffer.shape[2]))


def find(problem: Problem) -> tuple[DenseBias, ...]:
    terms, leaves = problem.source.terms + problem.scoring.terms, jax.tree.leaves
    arrays = [(*x, term) for term in terms for x in zip(leaves(term), leaves(axes_of(term)))]
    is_ragged = bool(problem.queries % (16 * TILING_ROWS) or problem.keys % MAX_SWIZZLE)
    # To clip, a warpgroup's 64 keys must lie in one panel, which needs 16-bit entries.
    return tuple(
        DenseBias(n, x.dtype, is_ragged and term.allows_zero_fill and x.dtype.itemsize == 2)
        for n, (x, axes, term) in enumerate(arrays)
        if axes == SIDE_INPUT and min(x.shape[-2:]) > 1 and x.dtype in _DTYPES
    )


def streams(stages: Sequence[Stages], arrays: Sequence[GmemArray], place: Place) -> list[Stream]:
    """`place(step)` is a tile's index on the batch and head axes, along queries and along keys."""

    def copies(buffer: SmemBuffer, gmem: GmemArray, step: Index, stage: Index) -> list[Copy]:
        (owner, query, key), (_, height, width) = place(step), buffer.shape
        locate = lambda row: (*owner, query * height + row)
        return gmem.copies(locate, 0, buffer[stage], feature=key * width)

    return [Stream(x, functools.partial(copies, x.buffer, gmem)) for x, gmem in zip(stages, arrays)]


def wait(pipe: Pipeline, biases: Sequence[Stream], step: Index) -> list[SmemTile]:
    """Returns each bias's tile, with queries for rows."""
    return [stream.stages.buffer[pipe.wait(stream, step)] for stream in biases]


def release(pipe: Pipeline, biases: Sequence[Stream], step: Index) -> None:
    if biases:
        plgpu.commit_smem()  # Orders this warpgroup's loads before TMA's writes.
    for stream in biases:
        pipe.release(stream, step)
