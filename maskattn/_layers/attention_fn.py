"""The attention function for Flax's own layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options, StoredKV
from maskattn._base import checks, compat
from maskattn._layers import core, layer_checks
from maskattn._layers.weight_hooks import Hooks
from maskattn._problem.scores import Scores

if TYPE_CHECKING:
    from flax import nnx


def flax_attention_fn(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: masks.Mask | ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: nnx.Module | linen.Module | None = None,
    *,
    # Linen passes only the keywords that a signature names, so none may hide in a **kwargs.
    is_causal: bool = False,
    input_positions: ArrayLike | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    implementation: Implementation = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    sinks: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    score: Scores = None,
    query_offset: ArrayLike | None = None,
) -> jax.Array:
    """Computes maskattn's attention as the `attention_fn=` of Flax's own NNX and Linen layers.

    The arguments up to `attn_weights_value_einsum` are those of Flax's two `dot_product_attention`
    functions, with the differences below. Those from `implementation` on are as in
    `maskattn.dot_product_attention`; set them with `functools.partial`.

    Args:
      mask: May also be a `masks.Mask`.
      module: Gets the dense weights sown in it. Like a custom einsum, it selects `"reference"`.
      input_positions: Must be None. Only maskattn's layers apply RoPE.
      force_fp32_for_softmax: Has no effect: the softmax is always at least float32.
    """
    del force_fp32_for_softmax
    layer_checks.no_positions(input_positions)
    given = dict(query=query, key=key, value=value)
    qkv = {name: jnp.asarray(checks.array(name, x)) for name, x in given.items()}
    if promote_dtype is None:
        q, k, v = (x.astype(core.compute_dtype(dtype, qkv)) for x in qkv.values())
    else:
        q, k, v = promote_dtype(tuple(qkv.values()), dtype=dtype)
    einsums = qk_attn_weights_einsum, attn_weights_value_einsum
    if einsum_dot_general is not None:
        if einsums != (None, None):
            raise ValueError("Got einsum_dot_general as well as an einsum. Pass one or the other.")
        einsum = compat.einsum_with(einsum_dot_general, precision)
        einsums, precision = (einsum, einsum), None
    options = Options(
        bias=bias,
        mask=layer_checks.mask(mask),
        scale=scale,
        is_causal=is_causal,
        implementation=implementation,
        query_offset=query_offset,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        score=score,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_rng=None if deterministic else dropout_rng,
        broadcast_dropout=broadcast_dropout,
        precision=precision,
    )
    hooks = Hooks(module, module is not None, False, *einsums)
    return layer_checks.nan_where_additive(hooks.run(q, StoredKV(k, v), options), mask)


def require_default(attention_fn: object, default: object) -> None:
    """Raises unless a layer's `attention_fn` is plain attention, which is what it computes."""
    if attention_fn not in (flax_attention_fn, default, linen.dot_product_attention):
        raise ValueError(
            f"attention_fn must be left out, but got {attention_fn!r}, which would bypass the guard"
            " on fully masked rows. For rotary positions pass rope=. Otherwise see the layer's"
            " implementation, scale, softcap, alibi_slopes and use_sinks, and its call's bias."
        )
