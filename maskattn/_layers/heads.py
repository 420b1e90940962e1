"""Attention over projected heads: by the chosen implementation, or through the dense weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from maskattn import _attention, _checks
from maskattn._cache import fp8

_DROPOUT = ("dropout_rate", "dropout_rng", "broadcast_dropout")
_MASKING = ("mask", "is_causal", "query_offset")


@dataclasses.dataclass(frozen=True)
class WeightHooks:
    """Flax's arguments that need the `[..., N, T, S]` weights themselves, and so the reference.

    Attributes:
        sow: is given the weights, before dropout.
        qk_einsum: replaces `jnp.einsum` for the scores.
        value_einsum: replaces it for the product of the weights and the values.
    """

    sow: Callable[[jax.Array], Any] | None = None
    qk_einsum: Callable[..., jax.Array] | None = None
    value_einsum: Callable[..., jax.Array] | None = None

    def __post_init__(self) -> None:
        if (self.qk_einsum is None) != (self.value_einsum is None):
            raise ValueError(
                "qk_attn_weights_einsum and attn_weights_value_einsum must be given together, but"
                " got only one."
            )

    @property
    def any(self) -> bool:
        return self.sow is not None or self.qk_einsum is not None


def dropout_options(rate: float, rng: jax.Array | None, broadcast: bool) -> dict[str, Any]:
    return dict(dropout_rate=rate, dropout_rng=rng, broadcast_dropout=broadcast)


def attend(query: jax.Array, arguments: Mapping[str, Any], hooks: WeightHooks) -> jax.Array:
    """Calls `_attention.attend(query, **arguments)`, or its dense equivalent if `hooks` ask."""
    if not hooks.any:
        return _attention.attend(query, **arguments)
    if hooks.qk_einsum is not None and arguments.get("precision") is not None:
        raise ValueError(
            f"Got precision={arguments['precision']!r} as well as qk_attn_weights_einsum, which"
            " sets its own. Pass one or the other."
        )
    if (implementation := arguments.get("implementation")) not in (None, "reference"):
        _checks.warn(
            f"implementation={implementation!r} is not used: sow_weights and custom einsums need"
            ' the T x S weights, so this call runs on "reference".'
        )
    options = {name: x for name, x in arguments.items() if name != "implementation"}
    key = fp8.dequantise(options.pop("key"), options.pop("key_scale", None), query.dtype)
    value = options.pop("value")
    value = fp8.dequantise(value, options.pop("value_scale", None), query.dtype)

    def weights(options: Mapping[str, Any]) -> jax.Array:
        return _attention.attention_weights(query, key, einsum=hooks.qk_einsum, **options)

    # A custom einsum may keep state, so it is called a second time only if there is no other way.
    dropped = None if hooks.value_einsum is None else weights(options)
    if hooks.sow is not None:
        if dropped is not None and not options.get("dropout_rate"):
            hooks.sow(dropped)
        else:
            hooks.sow(weights({name: x for name, x in options.items() if name not in _DROPOUT}))
    if hooks.value_einsum is None:
        return _attention.attend(query, key, value, implementation="reference", **options)
    return hooks.value_einsum("...hqk,...khd->...qhd", dropped, _seen(query, value, options))


def _seen(query: jax.Array, value: jax.Array, options: Mapping[str, Any]) -> jax.Array:
    """The values for each query head, with 0 for those that no query sees, which may be NaN."""
    value = jnp.repeat(value, query.shape[-2] // value.shape[-2], axis=-2)
    masking = {name: options[name] for name in _MASKING if name in options}
    blank_query, blank_key = jnp.zeros_like(query[..., :1]), jnp.zeros_like(value[..., :1])
    visible = _attention.attention_weights(blank_query, blank_key, **masking) > 0
    return jnp.where(visible.any(-2).swapaxes(-1, -2)[..., None], value, 0)
