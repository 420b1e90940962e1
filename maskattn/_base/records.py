"""Records: frozen dataclasses that are pytrees, and whose arrays declare their axes.

Every array of a `Problem` starts with all the batch axes, each of full size or 1. A string names
the remaining axes, which is all that `vmap`, sharding and padding need to know about the array:

  n  heads             t  queries                      s  keys, in any array but K and V
  k  tokens of K or V  w  keys, bit-packed into words  -  any other axis

A *side input* (bias, ids, slopes...) has the axes "nts", each of full size or 1: the default.
A *table* has the axes "nt-", and each (query, key) pair looks up one entry on the last axis.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, dataclass_transform

import jax

SIDE_INPUT = "nts"
TABLE = "nt-"


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that is static pytree metadata, and not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


def array(axes: str, *, default: Any = dataclasses.MISSING) -> Any:
    """Declares the axes of a field's arrays."""
    return dataclasses.field(default=default, metadata={"axes": axes})


@dataclass_transform(frozen_default=True, field_specifiers=(static, array))
def record[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def axes_of(tree: Any, declared: str = SIDE_INPUT) -> Any:
    """`tree`, with each array replaced by its axes string."""
    if isinstance(tree, tuple):
        return tuple(axes_of(x, declared) for x in tree)
    if not dataclasses.is_dataclass(tree) or isinstance(tree, type):
        return None if tree is None else declared
    fields = {f.name: f.metadata for f in dataclasses.fields(tree) if not f.metadata.get("static")}
    found = {n: axes_of(getattr(tree, n), x.get("axes", declared)) for n, x in fields.items()}
    return dataclasses.replace(tree, **found)


def map_axis[T](fn: Callable[[jax.Array, int], jax.Array], letters: str, tree: T) -> T:
    """Applies `fn(array, axis)` for each axis in `tree` that one of `letters` names."""

    def apply(x: jax.Array, axes: str) -> jax.Array:
        for axis, letter in enumerate(axes, -len(axes)):
            x = fn(x, x.ndim + axis) if letter in letters else x
        return x

    return jax.tree.map(apply, tree, axes_of(tree))


def maybe[X, Y](fn: Callable[[X], Y], x: X | None) -> Y | None:
    return None if x is None else fn(x)
