"""The attention function for Flax's own layers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jax.typing import ArrayLike, DTypeLike

from maskattn import masks
from maskattn._api.options import Implementation, Options, StoredKV
from maskattn._base import checks, compat
from maskattn._layers import core, layer_checks, weight_hooks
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
    """An `attention_fn=` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    It takes the arguments of both of Flax's `dot_product_attention` functions. Set those from
    `implementation` on, which are `maskattn.dot_product_attention`'s, with `functools.partial`.

    `module` (which a layer passes for `sow_weights`) and the custom einsums need the dense weights,
    and so select the reference. `force_fp32_for_softmax` changes nothing, since the softmax is
    always at least float32. `input_positions` raises, since rotary positions need our layers.
    """
    del force_fp32_for_softmax
    layer_checks.unused_positions(input_positions)
    named = dict(query=query, key=key, value=value)
    q, k, v = (jnp.asarray(checks.array(name, x)) for name, x in named.items())
    if promote_dtype is None:
        q, k, v = (x.astype(core.compute_dtype(dtype, (q, k, v))) for x in (q, k, v))
    else:
        q, k, v = promote_dtype((q, k, v), dtype=dtype)
    if einsum_dot_general is not None:
        if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
            raise ValueError("Got einsum_dot_general as well as an einsum. Pass one or the other.")
        einsum = compat.einsum_with(einsum_dot_general, precision)
        qk_attn_weights_einsum = attn_weights_value_einsum = einsum
        precision = None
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
    hooks = weight_hooks.WeightHooks(
        sower(module), qk_attn_weights_einsum, attn_weights_value_einsum
    )
    return layer_checks.nan_where_additive(hooks.run(q, StoredKV(k, v), options), mask)


def hooks_for(module: object, sow_weights: Any, *einsums: Any) -> weight_hooks.WeightHooks:
    """For a layer's `sow_weights`, which is a flag or the query rows to sow."""
    if np.ndim(checks.array("sow_weights", False if sow_weights is None else sow_weights)):
        return weight_hooks.WeightHooks(sower(module), *einsums, rows=sow_weights)  # type: ignore[misc]
    is_on = sow_weights is not None and checks.static_bool("sow_weights", sow_weights)
    return weight_hooks.WeightHooks(sower(module if is_on else None), *einsums)


def stats_sower(module: object, sow_stats: object) -> Callable[[Any], object] | None:
    return sower(module, "attention_stats") if checks.static_bool("sow_stats", sow_stats) else None


def sower(module: object, name: str = "attention_weights") -> Callable[[Any], object] | None:
    """A function that sows its argument among the intermediates of `module`."""
    if module is None:
        return None
    if isinstance(module, linen.Module):
        return functools.partial(module.sow, "intermediates", name)
    from flax import nnx  # Only here, since Linen also runs on versions of JAX that NNX does not.

    if isinstance(module, nnx.Module):
        return functools.partial(module.sow, nnx.Intermediate, name)
    raise TypeError(f"module must be an NNX or Linen module, but got {type(module).__name__}.")


def refuse_foreign(attention_fn: object, default: object) -> None:
    """Raises unless `attention_fn` asks for plain attention, which is what our layers compute."""
    plain = flax_attention_fn, default, linen.dot_product_attention
    if not any(attention_fn is known for known in plain):
        raise ValueError(
            f"attention_fn must be left out, but got {attention_fn!r}, which would bypass the guard"
            " on empty rows. For rotary positions pass rope=. Otherwise see the layer's"
            " implementation, scale, softcap, alibi_slopes and use_sinks, and its call's bias."
        )
