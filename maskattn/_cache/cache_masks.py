"""The masks that a cache or a pool of pages adds to its caller's."""

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._base import checks
from maskattn._base.records import array, record, static
from maskattn._problem import masks as _masks
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.mask_kinds import Causal
from maskattn._problem.masks import Mask
from maskattn._problem.patterns import Holes, Pattern


def step_mask(given: object, causal_step: bool) -> Mask | None:
    """The caller's mask and `causal()`, unless it names that itself or `causal_step` is False."""
    mask = None if given is None else _masks.as_mask("mask", given)
    is_causal = lambda x: isinstance(x, Causal)
    names_causal = any(map(is_causal, jax.tree.leaves(mask, is_causal)))
    if checks.static_bool("causal_step", causal_step) and not names_causal:
        return both(masks.causal(), mask)
    return mask


def both(first: Mask, second: object) -> Mask:
    """`first & second`, where `second` may be None."""
    return first if second is None else first & _masks.as_mask("mask", second)


@record
class ByIndex(_masks.Combination):
    """A cache's own mask, whose arrays lie as the call's Q and K do, and need no checks."""

    mask: Mask

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.mask._define(info.without_padding())

    def _pattern(self, info: CallInfo) -> Pattern:
        return self.mask._compile(info.without_padding())


@record
class RealSlots(Mask):
    """The slots of a cache that hold a real token, of which each sequence has about `count`."""

    slots: jax.Array = array("s")
    count: jax.Array = array("")
    _reads = Reads.NOTHING

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.slots

    def _pattern(self, info: CallInfo) -> Pattern:
        return Holes(self.slots.astype(jnp.int32), self.count)


@record
class WithinWindow(_masks.Combination):
    """A caller's mask, which must not ask for more than a rolling cache's `window` shows."""

    mask: Mask
    window: int = static()

    def _visible(self, info: CallInfo) -> jax.Array:
        self.mask._require_window(info, self.window)
        return self.mask._define(info)

    def _pattern(self, info: CallInfo) -> Pattern:
        self.mask._require_window(info, self.window)
        return self.mask._compile(info)
