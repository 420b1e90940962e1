"""The mask that a layer is constructed with, in a form that can be a static attribute."""

import functools
from typing import Any

import jax
import numpy as np

from maskattn._base import checks
from maskattn._problem.masks import Mask, as_mask


class ConstantMask:
    """A mask with concrete arrays, which hashes and compares by value.

    It is not a pytree, so its arrays, such as a window's sizes, stay out of the layer's state.
    Pickled layers name this class.
    """

    def __init__(self, mask: Mask) -> None:
        self.mask = jax.tree.map(lambda x: np.array(x) if _is_array(x) else x, mask)

    @functools.cached_property
    def _identity(self) -> tuple[object, ...]:
        leaves, structure = jax.tree.flatten(self.mask)
        return structure, *((x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantMask) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[type, tuple[Mask]]:
        return ConstantMask, (self.mask,)

    def __repr__(self) -> str:
        return repr(self.mask)


def freeze(given: object) -> Any:
    """A constructor's `mask` as a `ConstantMask`, or as a `Mask` if it has a traced array."""
    if (mask := thaw(given)) is None:
        return None
    is_traced = any(_is_array(x) and checks.concrete(x) is None for x in jax.tree.leaves(mask))
    return mask if is_traced else ConstantMask(mask)


def thaw(field: Any) -> Mask | None:
    """The `Mask` in a layer's attribute, which may also be an `nnx.Variable`."""
    if isinstance(field, ConstantMask):
        return field.mask
    if field is None:
        return None
    return as_mask("The layer's mask", field.get_value() if hasattr(field, "get_value") else field)


def _is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray)
