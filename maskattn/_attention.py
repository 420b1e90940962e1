"""`dot_product_attention`: check, choose, run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn import _call, _checks, _dispatch, _reference, _settings, _softmax
from maskattn._dispatch import Implementation
from maskattn._masks import Mask
from maskattn._sharding import explicit, placement


@overload
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: Literal[False] = False,
    **options: Any,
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
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def dot_product_attention(  # type: ignore[misc]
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
    query_offset: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attention that is exact under every mask. A row that sees no key gives exactly 0.

    It takes the arguments of `jax.nn.dot_product_attention`, and more. All the masking arguments
    of one call intersect. A per-batch array has all the batch axes, each of full size or 1.

    Args:
      query: `[..., T, N, Dk]`.
      key: `[..., S, K, Dk]`, in the query's dtype. Query head `n` uses key head `n // (N // K)`.
      value: `[..., S, K, Dv]`, in the query's dtype.
      bias: Added to the scores; broadcasts to `[..., N, T, S]`. An entry at or below half of its
        dtype's most negative finite value hides its pair.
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
      query_offset: An int or a per-batch array: query `t` sits at position `t + query_offset`.
        With `T != S`, pass 0 to align the first query and key, or `S - T` to align the last.
      softcap: Caps scaled scores as `softcap * tanh(x / softcap)`, before bias and ALiBi.
      sinks: `[N]`: a logit for each head that joins the softmax's denominator.
      alibi_slopes: `[N]`: adds `-slope * |i - j|`.
      dropout_rate: The share of weights that is dropped.
      dropout_rng: A PRNG key. One key gives the same pattern on every implementation.
      broadcast_dropout: Shares the pattern between all batch entries and heads.
      precision: Of the matrix products. The kernels' are exact in half precision, and finer than
        TF32 in float32. `"highest"` gets full float32, on `"xla"`.

    Returns:
      The output `[..., T, N, Dv]` in the query's dtype, and the log-sum-exp if it was asked for.
    """
    return attend(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        implementation=implementation,
        return_residual=return_residual,
        query_offset=query_offset,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        dropout_rate=dropout_rate,
        dropout_rng=dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )


@_settings.standard()
def attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    implementation: Implementation = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """`dot_product_attention` with the further arguments of `_call.check`, for caches."""
    return_residual = _checks.switch("return_residual", return_residual)

    def run(where: explicit.Placement, **arguments: Any) -> tuple[jax.Array, jax.Array]:
        call = _call.check(make_frame=where.frame, **arguments)
        backend = _dispatch.choose(call, implementation).backend
        if backend is None:
            return call.frame.results(*_reference.attend(call))
        return placement.attend(call.compile(), call.frame, backend, implementation, where.layout)

    arguments = dict(query=query, key=key, value=value, bias=bias, mask=mask, **options)
    output, lse = explicit.run(run, ("tn-", "tn"), arguments)
    return (output, _softmax.true_lse(lse)) if return_residual else output


@_settings.standard()
def attention_weights(
    query: Any,
    key: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    einsum: Callable[..., jax.Array] | None = None,
    **options: Any,
) -> jax.Array:
    """The reference's dense weights `[..., N, T, S]`, after dropout, in the query's dtype."""

    def run(where: explicit.Placement, **arguments: Any) -> jax.Array:
        call = _call.check(make_frame=where.frame, **arguments)
        weights = _reference.weigh(call, einsum).weights
        return call.frame.unflatten(jnp.asarray(weights, call.unmasked.query.dtype))

    arguments = dict(query=query, key=key, value=key, bias=bias, mask=mask, **options)
    return explicit.run(run, "nt-", arguments)
