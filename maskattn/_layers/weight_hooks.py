"""Attention over projected heads: by the chosen implementation, or through the dense weights."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._api import attention
from maskattn._api.options import AttentionOutput, Options, StoredKV
from maskattn._api.weights import dense_weights
from maskattn._base import checks
from maskattn._cache import quantised


@dataclasses.dataclass(frozen=True)
class WeightHooks:
    """Flax's arguments that need the `[..., N, T, S]` weights themselves, and so the reference."""

    sow: Callable[[jax.Array], object] | None = None  # It is given the weights, before dropout.
    qk_einsum: Callable[..., jax.Array] | None = None  # In place of `jnp.einsum`, for the scores.
    value_einsum: Callable[..., jax.Array] | None = None  # The same for weights times values.
    rows: ArrayLike | None = (
        None  # The only queries to sow, which leaves the output to the kernels.
    )

    def __post_init__(self) -> None:
        if (self.qk_einsum is None) != (self.value_einsum is None):
            raise ValueError(
                "qk_attn_weights_einsum and attn_weights_value_einsum must be given together, but"
                " got only one."
            )

    @property
    def any(self) -> bool:
        return self.sow is not None or self.qk_einsum is not None

    def run(self, query: jax.Array, stored: StoredKV, options: Options) -> AttentionOutput:
        """`attention.attend`, or its dense equivalent if there is a hook."""
        if not self.any:
            return attention.attend(query, stored, options)
        key = quantised.dequantise(jnp.asarray(stored.key), stored.key_scale, query.dtype)
        weights = functools.partial(dense_weights, query, StoredKV(key, key), einsum=self.qk_einsum)
        undropped = dataclasses.replace(options, dropout_rate=0.0)
        if self.sow is not None and self.rows is not None:
            self.sow(weights(undropped, self.rows))
            if self.qk_einsum is None:
                return quantised.attend(attention.attend, query, stored, options)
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

        # A custom einsum may keep state, so it runs a second time only if there is no other way.
        dropped = None if self.value_einsum is None else weights(options)
        if self.sow is not None and self.rows is None:
            self.sow(weights(undropped) if dropped is None or options.dropout_rate else dropped)
        if self.value_einsum is None:
            return attention.attend(query, StoredKV(key, value), options)
        return self.value_einsum("...hqk,...khd->...qhd", dropped, _seen(query, value, options))


def _seen(query: jax.Array, value: jax.Array, options: Options) -> jax.Array:
    """The values for each query head, with 0 for those that no query sees, which may be NaN."""
    value = jnp.repeat(value, query.shape[-2] // value.shape[-2], axis=-2)
    masking = Options(mask=options.mask, is_causal=options.is_causal, sequences=options.sequences)
    masking = dataclasses.replace(masking, query_offset=options.query_offset)
    blank_query, blank_key = jnp.zeros_like(query[..., :1]), jnp.zeros_like(value[..., :1])
    visible = dense_weights(blank_query, StoredKV(blank_key, blank_key), masking) > 0
    return jnp.where(visible.any(-2).swapaxes(-1, -2)[..., None], value, 0)
