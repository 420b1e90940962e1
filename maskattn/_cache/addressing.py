"""Fits a caller's mask and bias, which cover a cache's capacity, to its rounded-up storage."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import _checks, _masks
from maskattn._cache import storage


def over_slots(name: str, x: Any, capacity: int) -> Any:
    """Pads an array's key axis with zeros. The cache's own mask hides what is added."""
    x, slots = _checks.array(name, x), storage.num_slots(capacity)
    if x.ndim == 0 or x.shape[-1] in (1, slots):
        return x
    if x.shape[-1] != capacity:
        raise ValueError(
            f"With a cache, the last axis of {name} addresses slots, so its size must be the"
            f" capacity, {capacity}, or 1, but got shape {x.shape}. To mark padding among a step's"
            " tokens, pass valid=."
        )
    pad = jnp.pad if isinstance(x, jax.Array) else np.pad
    return pad(x, [(0, 0)] * (x.ndim - 1) + [(0, slots - capacity)])


def mask_over_slots(mask: Any, capacity: int) -> _masks.Mask:
    """`over_slots` for every array in `mask` that has a key axis."""
    pad = functools.partial(over_slots, capacity=capacity)

    def fit(part: _masks.Mask) -> _masks.Mask:
        match part:
            case _masks.Dense():
                return dataclasses.replace(part, array=pad("mask", part.array))
            case _masks.Padding() if part.key is not None:
                return dataclasses.replace(part, key=pad("masks.padding's key", part.key))
            case _masks.Segments():
                digits = tuple(pad("masks.segments' key_ids", x) for x in part.key_digits)
                return dataclasses.replace(part, key_digits=digits)
            case _masks.Chunked() | _masks.Prefix() if part.positions is not None:
                raise ValueError(
                    "With a cache, mask must address slots, but got one with positions=, which is"
                    " for self-attention without a cache. Leave positions out, and pad prompts on"
                    " the right: a token's slot is then its position."
                )
        return part

    return jax.tree.map(fit, _masks.as_mask("mask", mask), is_leaf=_is_part)


def check_rolling(bias: Any, mask: Any) -> None:
    """A rolling cache has no lasting slots to address, so only a key's distance can count."""
    if bias is not None:
        raise ValueError(
            "A rolling cache takes no bias, since its slots are reused. Use alibi_slopes, or a"
            " cache with no window."
        )
    if mask is None:
        return
    for part in jax.tree.leaves(_masks.as_mask("mask", mask), is_leaf=_is_part):
        if not isinstance(part, _masks.Causal | _masks.Window):
            raise ValueError(
                "With a rolling cache, whose slots are reused, mask must be made of masks.causal"
                f" and masks.window, but got a {type(part).__name__} mask. Mark padding with"
                " valid=, or use a cache with no window."
            )


def _is_part(mask: Any) -> bool:
    return not isinstance(mask, _masks.Intersection | _masks.Union | _masks.Complement)
