"""`dot_product_attention`, and `attend`, which the layers, the caches and the ring also call."""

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
    Stats,
    StoredKV,
)
from maskattn._base import compat
from maskattn._math import softmax
from maskattn._problem.masks import Mask
from maskattn._problem.problem import AttentionResults
from maskattn._problem.scores import Scores
from maskattn._sharding import explicit, placement
from maskattn._sharding.layout import MeshLayout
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
    """Flash attention that is exact under every mask: a fully masked row gives exactly 0.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. A pair is visible only if
    all masking arguments allow it. A per-batch array has all batch axes, each of full size or 1.

    Args:
      query: `[..., T, N, Dk]`.
      key: `[..., S, K, Dk]`, in the query's dtype. Query head `n` uses key head `n // (N // K)`.
      value: `[..., S, K, Dv]`, in the query's dtype.
      bias: Added to the scores; broadcasts to `[..., N, T, S]`. An entry of -2^24 or less, such as
        -1e9, masks its pair. In float16 that bound is -32752.
      mask: A `masks.Mask`, or a boolean array that broadcasts to `[..., N, T, S]`. True attends.
      scale: Multiplies `q . k`; `Dk ** -0.5` by default. It may be traced, and is differentiable.
      is_causal: Masks the keys after each query's position.
      query_seq_lengths: Per batch. Queries from this slot on are fully masked.
      key_value_seq_lengths: Per batch. Keys from this slot on are masked.
      local_window_size: `(left, right)`, or one int for both, as in `masks.window`.
      implementation: `"pallas"` (or `"cudnn"`), a `Pallas`, `"xla"` or `"reference"`. Each raises
        if it cannot serve the call. None takes the kernels where possible, and otherwise `"xla"`.
      return_residual: Also returns the natural log-sum-exp, `[..., T, N]`, in float32 (float64 for
        float64 inputs). It is differentiable, and `-inf` for a fully masked row.
      return_stats: Also returns `Stats`: each row's log-sum-exp and largest score.
      query_offset: An int or a per-batch array: query `t` sits at position `t + query_offset`.
        With `T != S`, pass 0 to align the first query and key, or `S - T` to align the last.
      softcap: Caps scaled scores as `softcap * tanh(x / softcap)`, before bias and ALiBi.
      sinks: `[N]`: a logit for each head that joins the softmax's denominator.
      alibi_slopes: `[N]`: adds `-slope * |i - j|`.
      score: A `scores.Score`, or a tuple of them, which run in order after bias and ALiBi.
      dropout_rate: The probability that a weight is dropped.
      dropout_rng: A PRNG key. One key gives the same pattern on every implementation.
      broadcast_dropout: Shares the pattern between all batch entries and heads.
      precision: Of the matmuls. The kernels multiply half precision exactly, and float32 more
        finely than TF32. `"highest"` gets full float32, on `"xla"`.

    Returns:
      The output `[..., T, N, Dv]` in the query's dtype, then the log-sum-exp or `Stats` if asked.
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


def _run(
    layout: MeshLayout | None, query: ArrayLike, stored: StoredKV, options: Options
) -> AttentionResults:
    call = calls.check(query, stored, options)
    backend, is_interpreted = dispatch.backend_to_run(call, options.implementation)
    if backend is None:
        return call.run_reference()
    if _is_single_device(query, stored):
        return autodiff.attend(backend, call.compile())
    return placement.attend(backend, call.compile(), layout, is_interpreted)


@compat.standard_settings()
def attend(
    query: ArrayLike, stored: StoredKV, options: Options, run: Callable = _run
) -> AttentionOutput:
    """Checks a call, chooses its backend and runs it. Only `ring_attention` replaces `run`."""
    if _is_single_device(query, stored):
        results = run(None, query, stored, options)
    else:
        max_logit_axes = "nt" if options.wants_stats() else None
        axes = AttentionResults("tn-", "nt", None, max_logit_axes)  # type: ignore[arg-type]
        results = explicit.run(run, axes, query, stored, options)
    to_public = lambda x: softmax.from_finite_lse(x).mT
    if results.max_logit is not None:
        # Taking NaN from the lse also makes both transposes read it, so that XLA fuses them.
        max_logit = jnp.where(jnp.isnan(results.lse), results.lse, results.max_logit)
        return results.output, Stats(to_public(results.lse), to_public(max_logit))
    return (results.output, to_public(results.lse)) if options.return_residual else results.output


def _is_single_device(*arrays: object) -> bool:
    # With several devices, `jit`'s `in_shardings` may shard an array whose type has no mesh.
    return jax.device_count() == 1 and compat.mesh_of(arrays).empty
