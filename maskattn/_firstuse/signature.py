"""What a first-use check needs to build a small call that launches the same kernels."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from maskattn._base.records import SIDE_INPUT, axes_of
from maskattn._problem.problem import Problem
from maskattn._problem.sources import PagedKV
from maskattn._problem.terms import Bias
from maskattn.pallas.kinds import KernelKind


class ScoreArray(NamedTuple):
    """A bias, or a floating-point array that a score function reads."""

    is_bias: bool
    dtype: str
    by_query: bool  # Whether it varies along the query axis.
    by_key: bool


class PassSignature(NamedTuple):
    """The shapes and dtypes of one pass of a call. It holds none of the caller's data or code."""

    dtype: str
    stored_dtype: str  # Of K and V.
    head_sizes: tuple[int, int]  # Of K and V.
    queries: int
    keys: int
    group: int = 1  # GQA: query heads per KV head.
    page_size: int | None = None
    is_latent: bool = False  # MLA.
    has_token_scales: bool = False
    score_arrays: tuple[ScoreArray, ...] = ()
    features: tuple[str, ...] = ()  # As in `KernelKind`.
    backward: bool = False
    kinds: tuple[KernelKind, ...] = ()  # The kernels that the pass launches.
    chunk_tile: int | None = None  # Tokens per query tile, if a ragged step pairs its tiles.
    with_max_logit: bool = False

    @classmethod
    def of(cls, problem: Problem, kinds: tuple[KernelKind, ...]) -> Self:
        source = problem.source
        score_arrays = tuple(
            ScoreArray(isinstance(term, Bias), x.dtype.name, x.shape[-2] > 1, x.shape[-1] > 1)
            for term in problem.scoring.terms
            for x, axes in zip(*map(jax.tree.leaves, (term, axes_of(term))), strict=True)
            if axes == SIDE_INPUT and jnp.issubdtype(x.dtype, jnp.floating)
            if isinstance(term, Bias) or max(x.shape[-2:]) > 1
        )
        return cls(
            problem.query.dtype.name,
            source.key.dtype.name,
            problem.head_sizes,
            problem.queries,
            problem.keys,
            problem.group,
            source.page_size,
            source.is_latent,
            source.value_token_scale is not None,
            score_arrays,
            tuple(sorted({feature for kind in kinds for feature in kind.features})),
            kinds[-1].is_backward,
            kinds,
            problem.queries if isinstance(source, PagedKV) and source.partner is not None else None,
            problem.with_max_logit,
        )

    def __str__(self) -> str:
        """Such as "wgmma forward kernel (bfloat16, head size 128)"."""
        name = "backward" if self.backward else self.kinds[0].name
        dtypes = " over ".join(dict.fromkeys((self.dtype, self.stored_dtype)))
        sizes = " / ".join(map(str, dict.fromkeys(self.head_sizes)))
        paged = ", paged" if self.page_size else ""
        return f"{self.kinds[-1].family} {name} kernel ({dtypes}, head size {sizes}{paged})"
