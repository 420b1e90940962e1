"""The arguments of a call as the caller gave them: made once, by the public function."""

from typing import TypedDict

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from maskattn._api.stats import Stats
from maskattn._base import checks
from maskattn._base.records import record
from maskattn._config import Pallas
from maskattn._problem.masks import Mask
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.scores import Scores
from maskattn._problem.sequences import SequenceInfo

type Implementation = str | Pallas | None
# The output, and the log-sum-exp or the statistics if they are asked for.
type AttentionOutput = jax.Array | tuple[jax.Array, jax.Array] | tuple[jax.Array, Stats]


@record
class Options:
    """`dot_product_attention` describes each."""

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
    sequences: SequenceInfo | None = None  # Not the caller's: a layer or a cache adds it.
    rows: jax.Array | None = None  # For `attention_weights`: the only queries that are wanted.


@record
class StoredKV:
    """Keys and values, and what a paged or quantised cache adds to them."""

    key: ArrayLike
    value: ArrayLike
    page_table: jax.Array | None = None
    key_scale: jax.Array | None = None  # `[..., K]`, or `[..., K, S]` with one for each token.
    value_scale: jax.Array | None = None
    failed: jax.Array | None = None  # `[...]`: the sequences that a traced value has spoilt.
    latent_size: int | None = None  # With it, `value` is `key`, and only so many features count.
    query_tiles: QueryTiles | None = None  # With them, `query` and the results have other shapes.


class ScoreKeywords(TypedDict, total=False):
    """The keywords that do not say which keys a query sees, for a type checker."""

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
    """With those that do. `return_residual` and `return_stats` are left: they decide the type."""

    is_causal: bool
    query_seq_lengths: ArrayLike | None
    key_value_seq_lengths: ArrayLike | None
    local_window_size: int | tuple[int, int] | None
    query_offset: ArrayLike | None


def check_returns(return_residual: object, return_stats: object) -> bool:
    """Checks both keywords, and returns `return_stats`."""
    with_stats = checks.static_bool("return_stats", return_stats)
    if checks.static_bool("return_residual", return_residual) and with_stats:
        raise ValueError(
            "return_residual and return_stats cannot both be True. Pass return_stats=True alone: "
            "its Stats.lse is the log-sum-exp that return_residual gives."
        )
    return with_stats


def check_keywords(function: str, given: ScoreKeywords, known: type) -> None:
    """What Python does for a function that spells its keywords out."""
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(
            f"{function}() got an unexpected keyword argument {name!r}. It takes no {name}, but "
            f"beside its own {', '.join(known.__annotations__)}."
        )
