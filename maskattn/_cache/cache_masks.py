"""The masks that a cache or a pool of pages adds to the caller's mask."""

import dataclasses

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._api.options import Options
from maskattn._base import checks
from maskattn._base.records import array, record, static
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.mask_kinds import Causal
from maskattn._problem.masks import Combination, Mask, as_mask
from maskattn._problem.patterns import Holes, Pattern


def step_mask(given: object, causal_step: bool) -> Mask | None:
    """`causal() & given`, unless `given` contains `causal()` or `causal_step` is False."""
    mask = None if given is None else as_mask("mask", given)
    is_causal = lambda x: isinstance(x, Causal)
    has_causal = any(map(is_causal, jax.tree.leaves(mask, is_causal)))
    if checks.static_bool("causal_step", causal_step) and not has_causal:
        return intersect(masks.causal(), mask)
    return mask


def intersect(first: Mask, second: object) -> Mask:
    """`first & second`, where `second` may be None."""
    return first if second is None else first & as_mask("mask", second)


def restrict(options: Options, own: Mask) -> Options:
    """Intersects the caller's mask with a mask that the cache has made."""
    return dataclasses.replace(options, mask=intersect(_BySlot(own), options.mask))


@record
class _BySlot(Combination):
    """Evaluates `mask` on raw indices into Q and K, not on the positions of real tokens."""

    mask: Mask

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.mask._define(info.without_padding())

    def _pattern(self, info: CallInfo) -> Pattern:
        return self.mask._compile(info.without_padding())


@record
class RealSlots(Mask):
    """Masks the keys where `slots` is False. `count` estimates each sequence's real keys."""

    slots: jax.Array = array("s")
    count: jax.Array = array("")
    _reads = Reads.NOTHING

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.slots

    def _pattern(self, info: CallInfo) -> Pattern:
        return Holes(self.slots.astype(jnp.int32), self.count)


@record
class WithinWindow(Combination):
    """The caller's mask, with a check that it has no window wider than the rolling cache's."""

    mask: Mask
    window: int = static()

    def _visible(self, info: CallInfo) -> jax.Array:
        self.mask._require_window(info, self.window)
        return self.mask._define(info)

    def _pattern(self, info: CallInfo) -> Pattern:
        self.mask._require_window(info, self.window)
        return self.mask._compile(info)
