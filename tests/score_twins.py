"""Scores, each paired with its definition over all pairs."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from maskattn import scores


@dataclasses.dataclass(frozen=True)
class Twin:
    """A static option of a call. Its arrays lie among the call's, under `names`.

    Attributes:
      make: Gives the `Score`, from the arrays.
      spread: `spread(array, i, j)` is each pair's entry of an array, and linear in it.
      fn: `fn(score, i, j, *entries)`. Whether it hides a pair must not depend on the score.
    """

    names: tuple[str, ...]
    make: Callable
    spread: Callable
    fn: Callable

    def score(self, arrays):
        return self.make(*(arrays[name] for name in self.names))


def elementwise(fn, *names):
    spread = lambda x, i, j: x + jnp.zeros_like(i - j, x.dtype)
    return Twin(names, lambda *arrays: scores.elementwise(fn, *arrays), spread, fn)


def relative(name, left):
    def spread(table, i, j):
        table = jnp.broadcast_to(table, (*i.shape[:-2], table.shape[-1]))[..., None, :]
        return jnp.take_along_axis(table, jnp.clip(j - i + left, 0, table.shape[-1] - 1), -1)

    make = lambda table: scores.relative(table, left=left)
    add = lambda score, i, j, entry: score + jnp.where(entry <= -(2**24), -jnp.inf, entry)
    return Twin((name,), make, spread, add)


def entries(twins, arrays, i, j):
    """`i` and `j` have the shape of all pairs."""
    return {name: twin.spread(arrays[name], i, j) for twin in twins for name in twin.names}


def apply(twins, x, entries, i, j):
    for twin in twins:
        x = twin.fn(x, i, j, *(entries[name] for name in twin.names)).astype(x.dtype)
    return x
