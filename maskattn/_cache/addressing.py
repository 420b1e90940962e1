"""Fits a caller's mask, bias and scores to a step through a cache, and warns of misfits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import masks
from maskattn._base import checks as _checks
from maskattn._base.arrays import cdiv
from maskattn._cache import storage
from maskattn._problem import masks as _masks
from maskattn._problem.blocks import BlockMask
from maskattn._problem.elementwise import Function
from maskattn._problem.frame import Frame
from maskattn._problem.masks import Mask
from maskattn._problem.scores import Score


def parts(mask: Mask | None) -> list[Mask]:
    """The masks that `&`, `|` and `~` have joined."""
    return jax.tree.leaves(mask, is_leaf=_is_part)


def map_parts[M: Mask | None](fn: Callable[[Mask], Mask], mask: M) -> M:
    return jax.tree.map(fn, mask, is_leaf=_is_part)


def _is_part(x: object) -> bool:
    joins = _masks.Intersection | _masks.Union | _masks.Complement
    return isinstance(x, Mask) and not isinstance(x, joins)


def step_mask(given: object, causal_step: bool) -> Mask | None:
    """The caller's mask and `causal()`, unless it names that itself or `causal_step` is False."""
    mask = None if given is None else _masks.as_mask("mask", given)
    names_causal = any(isinstance(part, _masks.Causal) for part in parts(mask))
    if _checks.switch("causal_step", causal_step) and not names_causal:
        return both(masks.causal(), mask)
    return mask


def both(first: Mask, second: object) -> Mask:
    """`first & second`, where `second` may be None."""
    return first if second is None else first & _masks.as_mask("mask", second)


def over_slots(name: str, x: object, capacity: int) -> _checks.AnyArray:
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


def mask_over_slots(mask: Mask, capacity: int) -> Mask:
    """`over_slots` for every array in `mask` that has a key axis."""
    pad = functools.partial(over_slots, capacity=capacity)

    def fit(part: Mask) -> Mask:
        refuse_positions(part)
        match part:
            case _masks.Dense():
                return dataclasses.replace(part, array=pad("mask", part.array))
            case _masks.Padding() if part.key is not None:
                return dataclasses.replace(part, key=pad("masks.padding's key", part.key))
            case _masks.Segments():
                digits = tuple(pad("masks.segments' key_ids", x) for x in part.key_digits)
                return dataclasses.replace(part, key_digits=digits)
            case BlockMask() if part.array.shape[-1:] == (cdiv(capacity, part.size[1]),):
                spare = cdiv(storage.num_slots(capacity), part.size[1]) - part.array.shape[-1]
                widths = [(0, 0)] * (part.array.ndim - 1) + [(0, spare)]
                return dataclasses.replace(part, array=jnp.pad(part.array, widths))
        return arrays_over_slots(part, capacity)

    return map_parts(fit, mask)


def arrays_over_slots[P: Mask | Score](part: P, capacity: int) -> P:
    """`over_slots` for the arrays of an elementwise mask or score."""
    if not isinstance(part, Function):
        return part
    return jax.tree.map(lambda x: over_slots(f"{part.program.name}'s arrays", x, capacity), part)


def map_rows[P: Mask | Score](fn: Callable[[jax.Array], jax.Array], part: P, frame: Frame) -> P:
    """Applies `fn` to what an elementwise part, or blocks, hold as `[..., N, T, :]`."""
    if isinstance(part, Function):
        return jax.tree.map(lambda x: fn(frame.per_pair(f"{part.program.name}'s arrays", x)), part)
    if isinstance(part, BlockMask) and (shown := part.operand(frame)).shape[-2] > 1:
        rows = jnp.repeat(shown, part.size[0], -2, total_repeat_length=frame.queries)
        return dataclasses.replace(part, array=fn(rows), size=(1, part.size[1]))
    return part


def refuse_positions(part: Mask) -> None:
    if isinstance(part, _masks.Chunked | _masks.Prefix) and part.positions is not None:
        raise ValueError(
            "With a cache, mask must address slots, but got one with positions=, which is for"
            " self-attention without a cache. Leave positions out, and pad prompts on the right: a"
            " token's slot is then its position."
        )


def check_rolling(bias: object, mask: Mask | None, scores: Sequence[Score], window: int) -> None:
    """A rolling cache has no lasting slots to address, so only a key's distance can count."""
    if bias is not None:
        raise ValueError(
            "A rolling cache takes no bias, since its slots are reused. Use alibi_slopes, or a"
            " cache with no window."
        )
    for score in (x for x in scores if isinstance(x, Function)):
        by_key = _has_key_axis(score)
        if by_key or not score.program.is_shift_invariant:
            came = "an array with an entry a key" if by_key else "another use of i or j"
            raise ValueError(
                "With a rolling cache, whose slots are reused, scores.elementwise can tell keys"
                f" apart only by i - j or by comparing i with j, but got {came}. Rewrite fn so, or"
                " use a cache with no window."
            )
    for part in parts(mask):
        if not isinstance(part, _masks.Causal | _masks.Window):
            raise ValueError(
                "With a rolling cache, whose slots are reused, mask must be made of masks.causal"
                f" and masks.window, but got a {type(part).__name__} mask. Mark padding with"
                " valid=, or use a cache with no window."
            )
        if isinstance(part, _masks.Window) and part.left is not None:
            left = _checks.known(part.left)
            if left is not None and (left >= window).any():
                _checks.warn(
                    f"masks.window's left is {left.max()}, but a rolling cache with"
                    f" window={window} shows a query only itself and the {window - 1} slots before"
                    f" it. Create the cache with window={int(left.max()) + 1}, or narrow the mask."
                )


def warn_if_padding_counts(
    mask: Mask | None,
    scores: Sequence[Score],
    real: _checks.AnyArray | None,
    *,
    has_distances: bool,
) -> None:
    """Warns where padding that takes slots makes a step differ from the run without padding.

    `real [..., n]` marks the real tokens among consecutive slots. `has_distances` says whether
    a score, ALiBi or a rolling cache's window measures distances between slots.
    """
    if real is None or real.shape[-1] < 2:
        return
    counted = (*map(_counts_from_first_slot, parts(mask)), *map(_counts_from_first_slot, scores))
    names = dict.fromkeys(filter(None, counted))
    has_distances |= any(isinstance(part, _masks.Window | Function) for part in parts(mask))
    if not names and not has_distances:
        return
    if (values := _checks.known(real)) is None:
        # Traced padding may be on the right, so only the mask that it always shifts is reported.
        if "masks.chunked" in names:
            _checks.warn(
                "masks.chunked counts a cache's slots, which include left padding, and valid is"
                " traced, so that cannot be checked. Chunks are those of the run without padding"
                " only if prompts are padded on the right."
            )
        return
    values = values != 0
    resumes = values[..., 1:] & ~values[..., :-1]
    if names and resumes.any():
        _checks.warn(
            f"With a cache, {' and '.join(names)} will count slots, and padding before a real token"
            " can take some, so the result may differ from the unpadded run. Pad on the right."
        )
    elif has_distances and (resumes & np.logical_or.accumulate(values, -1)[..., :-1]).any():
        _checks.warn(
            "With a cache, windows, ALiBi and scores count slots, and padding between the real"
            " tokens of a step takes some, so the result is not that of the run without padding."
            " Pad a step only at its ends."
        )


def _has_key_axis(part: Function) -> bool:
    return any(x.shape[-1:] > (1,) for x in part.arrays)


def _counts_from_first_slot(part: Mask | Score) -> str | None:
    """The name of a mask that left padding shifts. One that is given slots' data addresses them."""
    match part:
        case _masks.Chunked():
            return "masks.chunked"
        case _masks.Prefix() if part.name.startswith("masks.prefix"):  # Not `masks.lengths`.
            return "masks.prefix"
        case _masks.Function() if all(np.ndim(x) == 0 for x in jax.tree.leaves(part.arrays)):
            return "masks.from_function"
        case Function() if not (part.program.is_shift_invariant or _has_key_axis(part)):
            return part.program.name
    return None
