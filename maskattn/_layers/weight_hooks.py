"""Sowing, and Flax's custom einsums, which need the attention weights themselves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from maskattn._api import attention
from maskattn._api.options import AttentionOutput, Options, StoredKV
from maskattn._api.weights import dense_weights
from maskattn._base import checks
from maskattn._cache import quantised

type _Einsum = Callable[..., jax.Array] | None


class Hooks:
    """What a call sows in `module`, and its replacements for `jnp.einsum` in QK^T and PV."""

    def __init__(
        self,
        module: Any,
        sow_weights: Any,
        sow_stats: object,
        qk_einsum: _Einsum = None,
        pv_einsum: _Einsum = None,
    ) -> None:
        sow_weights = False if sow_weights is None else sow_weights
        # With `rows`, only those queries' weights are sown, and the output stays on the kernels.
        self.rows = sow_weights if checks.array("sow_weights", sow_weights).ndim else None
        self.sow_weights = self.rows is not None or checks.static_bool("sow_weights", sow_weights)
        self.sow_stats = checks.static_bool("sow_stats", sow_stats)
        self.module, self.qk_einsum, self.pv_einsum = module, qk_einsum, pv_einsum
        self.needs_weights = self.sow_weights or qk_einsum is not None
        if (qk_einsum is None) != (pv_einsum is None):
            raise ValueError(
                "qk_attn_weights_einsum and attn_weights_value_einsum must be given together, but"
                " got only one."
            )

    def sow(self, name: str, value: object) -> None:
        if isinstance(self.module, linen.Module):
            self.module.sow("intermediates", name, value)
            return
        from flax import nnx  # Only here, since Linen runs on versions of JAX that NNX does not.

        if not isinstance(self.module, nnx.Module):
            given = type(self.module).__name__
            raise TypeError(f"module must be an NNX or Linen module, but got {given}.")
        self.module.sow(nnx.Intermediate, name, value)

    def run(self, query: jax.Array, stored: StoredKV, options: Options) -> AttentionOutput:
        """`attention.attend`, through the dense weights if a hook needs them."""
        if not self.needs_weights:
            return attention.attend(query, stored, options)
        key = quantised.dequantise(jnp.asarray(stored.key), stored.key_scale, query.dtype)
        weights = functools.partial(dense_weights, query, StoredKV(key, key), einsum=self.qk_einsum)
        no_dropout = dataclasses.replace(options, dropout_rate=0.0)
        # A cache's storage is padded past its capacity.
        capacity = None if options.sequences is None else options.sequences.capacity
        sow = lambda p: self.sow("attention_weights", p[..., :capacity])
        if self.rows is not None:
            sow(weights(no_dropout, self.rows))
            if self.qk_einsum is None:
                return quantised.attend(query, stored, options)
        if self.qk_einsum is not None and options.precision is not None:
            raise ValueError(
                f"Got precision={options.precision!r} as well as qk_attn_weights_einsum, which"
                " sets its own. Pass one or the other."
            )
        if options.implementation not in (None, "reference"):
            checks.warn(
                f"implementation={options.implementation!r} is not used: sow_weights and custom"
                ' einsums need the T x S weights, so this call runs on "reference". To keep it,'
                " give sow_weights a list of rows."
            )
        if self.qk_einsum is not None and options.return_stats:
            raise ValueError(
                "sow_stats cannot be used with qk_attn_weights_einsum: the statistics come from"
                " maskattn's own QK^T. Pass one or the other."
            )
        options = dataclasses.replace(options, implementation="reference")
        value = quantised.dequantise(jnp.asarray(stored.value), stored.value_scale, query.dtype)

        # A custom einsum may keep state, so it runs a second time only if dropout forces that.
        p = None if self.pv_einsum is None else weights(options)
        if self.sow_weights and self.rows is None:
            sow(weights(no_dropout) if p is None or options.dropout_rate else p)
        if self.pv_einsum is None:
            return attention.attend(query, StoredKV(key, value), options)
        return self.pv_einsum("...hqk,...khd->...qhd", p, _visible_values(query, value, options))


def _visible_values(query: jax.Array, value: jax.Array, options: Options) -> jax.Array:
    """V for each query head, zeroed at the keys that no query sees, since 0 * NaN is NaN."""
    value = jnp.repeat(value, query.shape[-2] // value.shape[-2], axis=-2)
    masking = Options(mask=options.mask, is_causal=options.is_causal, sequences=options.sequences)
    masking = dataclasses.replace(masking, query_offset=options.query_offset)
    blank_query, blank_key = jnp.zeros_like(query[..., :1]), jnp.zeros_like(value[..., :1])
    visible = dense_weights(blank_query, StoredKV(blank_key, blank_key), masking) > 0
    return jnp.where(visible.any(-2).swapaxes(-1, -2)[..., None], value, 0)
