"""`dot_product_attention`: check, choose, run."""

from collections.abc import Callable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._api import call as calls
from maskattn._api import dispatch
from maskattn._api.options import (
    AttentionOutput,
    Implementation,
    Keywords,
    Options,
    StoredKV,
    check_returns,
)
from maskattn._api.stats import Stats
from maskattn._base import compat
from maskattn._math import softmax
from maskattn._problem.masks import Mask
from maskattn._problem.problem import AttentionResults
from maskattn._problem.scores import Scores
from maskattn._sharding import explicit, placement
from maskattn._sharding.layout import Layout
from maskattn._transforms import autodiff


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_stats: Literal[False] = False,
    **options: Unpack[Keywords],
) -> jax.Array: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: Literal[True],
    return_stats: Literal[False] = False,
    **options: Unpack[Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    return_stats: Literal[True],
    **options: Unpack[Keywords],
) -> tuple[jax.Array, Stats]: ...


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_stats: bool = False,
    **options: Unpack[Keywords],
) -> AttentionOutput: ...


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Implementation = None,
    return_residual: bool = False,
    return_stats: bool = False,
    query_offset: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score: Scores = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> AttentionOutput:
    """Attention that is exact under every mask. A row that sees no key gives exactly 0.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. All the masking arguments
    of one call intersect. A per-batch array has all the batch axes, each of full size or 1.

    Args:
      query: `[..., T, N, Dk]`.
      key: `[..., S, K, Dk]`, in the query's dtype. Query head `n` uses key head `n // (N // K)`.
      value: `[..., S, K, Dv]`, in the query's dtype.
      bias: Added to the scores; broadcasts to `[..., N, T, S]`. An entry of -2^24 or less, such as
        -1e9, hides its pair. In float16 that bound is -32752.
      mask: A `masks.Mask`, or a boolean array that broadcasts to `[..., N, T, S]`. True attends.
      scale: Multiplies `q . k`; `Dk ** -0.5` by default. It may be traced, and is differentiable.
      is_causal: Hides the keys after each query's position.
      query_seq_lengths: Per batch. Queries from this slot on see nothing.
      key_value_seq_lengths: Per batch. Keys from this slot on are hidden.
      local_window_size: `(left, right)`, or one int for both, as in `masks.window`.
      implementation: None (the best that fits), `"pallas"`, a `Pallas`, `"xla"` or `"reference"`.
        `"cudnn"` is taken as `"pallas"`. One that is named and cannot serve the call raises.
      return_residual: Also returns the natural log-sum-exp, `[..., T, N]`, in float32 (float64 for
        float64 inputs). It is differentiable, and `-inf` for a row that sees nothing.
      return_stats: Returns `Stats` in place of that: the log-sum-exp and each row's largest logit.
      query_offset: An int or a per-batch array: query `t` sits at position `t + query_offset`.
        With `T != S`, pass 0 to align the first query and key, or `S - T` to align the last.
      softcap: Caps scaled scores as `softcap * tanh(x / softcap)`, before bias and ALiBi.
      sinks: `[N]`: a logit for each head that joins the softmax's denominator.
      alibi_slopes: `[N]`: adds `-slope * |i - j|`.
      score: A `scores.Score`, or a tuple of them, which run in order after bias and ALiBi.
      dropout_rate: The share of weights that is dropped.
      dropout_rng: A PRNG key. One key gives the same pattern on every implementation.
      broadcast_dropout: Shares the pattern between all batch entries and heads.
      precision: Of the matrix products. The kernels' are exact in half precision, and finer than
        TF32 in float32. `"highest"` gets full float32, on `"xla"`.

    Returns:
      The output `[..., T, N, Dv]` in the query's dtype, and any log-sum-exp or `Stats` beside it.
    """
    options = Options(
        bias=bias,
        mask=mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        return_stats=return_stats,
        query_offset=query_offset,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        score=score,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )
    return attend(query, StoredKV(key, value), options)


@compat.standard_settings()
def attend(query: ArrayLike, stored: StoredKV, options: Options) -> AttentionOutput:
    # `jit`'s own `in_shardings` leave no trace in a type, so there may be a mesh that is not seen.
    is_alone = jax.device_count() == 1 and compat.mesh_of((query, stored)).empty

    def run(
        layout: Layout | None, query: ArrayLike, stored: StoredKV, options: Options
    ) -> AttentionResults:
        call = calls.check(query, stored, options)
        choice = dispatch.choose(call, options.implementation)
        if choice.backend is None:
            return call.on_reference()
        if is_alone:
            return autodiff.attend(choice.backend, call.compile())
        return placement.run(choice.backend, call.compile(), layout, choice.is_interpreted)

    if is_alone:
        return returned(run(None, query, stored, options), options)
    return returned(on_mesh(run, result_axes(options), query, stored, options), options)


def result_axes(options: Options) -> AttentionResults:
    with_stats = check_returns(options.return_residual, options.return_stats)
    return AttentionResults("tn-", "nt", None, "nt" if with_stats else None)  # type: ignore[arg-type]


def returned(results: AttentionResults, options: Options) -> AttentionOutput:
    by_query = lambda x: softmax.from_finite_lse(x).mT
    if results.max_logit is not None:
        # With the log-sum-exp as a common input, XLA does both transposes in one launch.
        max_logit = jnp.where(jnp.isnan(results.lse), results.lse, results.max_logit)
        return results.output, Stats(by_query(results.lse), by_query(max_logit))
    return (results.output, by_query(results.lse)) if options.return_residual else results.output


def on_mesh[T](
    fn: Callable[..., T], axes: object, query: ArrayLike, stored: StoredKV, options: Options
) -> T:
    """Calls `fn(layout, query, stored, options)`, whose results have these `axes`, on any mesh."""
    arrays, is_paged = (query, stored.key, stored.value), stored.page_table is not None
    return explicit.run(fn, axes, (query, stored, options), arrays, is_paged)
