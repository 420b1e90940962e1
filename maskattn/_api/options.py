"""What the public functions take, bundled for `call.check`, and what they return."""

from collections.abc import Iterable
from typing import NamedTuple, TypedDict

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._base.records import record
from maskattn._config import Pallas
from maskattn._problem.masks import Mask
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.scores import Scores
from maskattn._problem.sequences import SequenceInfo

type Shaped = ArrayLike | jax.ShapeDtypeStruct
type Implementation = str | Pallas | None
type AttentionOutput = jax.Array | tuple[jax.Array, jax.Array] | tuple[jax.Array, Stats]


class Stats(NamedTuple):
    """Statistics of each row's scores, from the same pass as the output.

    Both are `[..., T, N]`, in float32 (float64 for float64 inputs), and NaN in a sequence with a
    bad traced value. Dropout changes neither.

    Attributes:
      lse: The natural log-sum-exp, with any sink in it, as `return_residual=True` gives it. It is
        differentiable.
      max_logit: The largest visible score, after the scale, soft cap, bias, ALiBi and `score`, and
        without the sink. It is `-inf` in a fully masked row, and has no gradient.
    """

    lse: jax.Array
    max_logit: jax.Array


@record
class Options:
    """The arguments of `dot_product_attention` other than Q, K and V."""

    bias: ArrayLike | None = None
    mask: Mask | ArrayLike | None = None
    scale: ArrayLike | None = None
    is_causal: bool = False
    query_seq_lengths: ArrayLike | None = None
    key_value_seq_lengths: ArrayLike | None = None
    local_window_size: int | tuple[int, int] | None = None
    implementation: Implementation = None
    return_residual: bool = False
    return_stats: bool = False
    query_offset: ArrayLike | None = None
    softcap: float | None = None
    sinks: ArrayLike | None = None
    alibi_slopes: ArrayLike | None = None
    dropout_rate: float = 0.0
    dropout_rng: jax.Array | None = None
    broadcast_dropout: bool = False
    precision: PrecisionLike = None
    score: Scores = None
    sequences: SequenceInfo | None = None  # Padding and positions, from a layer or a cache.
    rows: jax.Array | None = None  # For `attention_weights`: the queries to compute.

    def wants_stats(self) -> bool:
        """Checks `return_residual` and `return_stats`, and returns the latter."""
        with_stats = checks.static_bool("return_stats", self.return_stats)
        if checks.static_bool("return_residual", self.return_residual) and with_stats:
            raise ValueError(
                "return_residual and return_stats cannot both be True. Pass return_stats=True "
                "alone: its Stats.lse is the log-sum-exp that return_residual gives."
            )
        return with_stats


@record
class StoredKV:
    """Keys and values, and what a paged or quantised cache adds to them."""

    key: ArrayLike
    value: ArrayLike
    page_table: jax.Array | None = None
    key_scale: jax.Array | None = None  # `[..., K]`, or `[..., K, S]` for per-token scales.
    value_scale: jax.Array | None = None
    failed: jax.Array | None = None  # `[...]`: sequences with a bad traced value, which give NaN.
    latent_size: int | None = None  # For MLA: V is `key[..., :latent_size]`.
    query_tiles: QueryTiles | None = None  # For a ragged step, whose results are per query tile.


class ScoreKeywords(TypedDict, total=False):
    """For type checkers: the keywords that do not affect the mask."""

    scale: ArrayLike | None
    implementation: Implementation
    softcap: float | None
    score: Scores
    sinks: ArrayLike | None
    alibi_slopes: ArrayLike | None
    dropout_rate: float
    dropout_rng: jax.Array | None
    broadcast_dropout: bool
    precision: PrecisionLike


class Keywords(ScoreKeywords, total=False):
    """All keywords but `return_residual` and `return_stats`, which select an overload."""

    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    query_offset: ArrayLike | None


def check_keywords(function: str, given: Iterable[str], valid: type) -> None:
    """Raises for a name in a function's `**keywords` that the `TypedDict` `valid` lacks."""
    for name in set(given) - valid.__annotations__.keys():
        raise TypeError(
            f"{function}() got an unexpected keyword argument {name!r}. Valid keywords, apart from "
            f"those in its signature: {', '.join(valid.__annotations__)}."
        )
