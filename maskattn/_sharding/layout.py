"""Which mesh axes split the batch, the queries, the keys and the heads of one call.

Each axis of each array has a *role*, one letter: `b` for the batch, `t` for the queries, `s` for
the keys, `n` for the heads, and `-` for an axis that every device holds whole. The key axis of an
operand is whole, since each device meets every key in turn.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from maskattn._problem import Cotangent, Gradients, Problem

type Axes = tuple[Hashable, ...]
type Spec = tuple[Axes, ...]

_OPERAND = "bnt-"
FORWARD_ROLES = "btn-", "bnt"
COTANGENT_ROLES = Cotangent("btn-", "bnt", "bnt")


def problem_roles(problem: Problem) -> Problem:
    paged = problem.page_table is not None
    keys = "--n-" if paged else "bsn-"
    return dataclasses.replace(
        jax.tree.map(lambda _: _OPERAND, problem),
        query="btn-",
        key=keys,
        value=keys,
        page_table="b-" if paged else None,
    )


def differentiated(problem: Problem, wanted: frozenset[str]) -> Gradients:
    """The parts of `problem` that get a gradient, arranged as their gradients are."""
    scoring = {name: getattr(problem.scoring, name) for name in wanted}
    return Gradients(problem.query, problem.key, problem.value, scoring)


def as_spec(spec: Iterable[Any]) -> Spec:
    return tuple(() if x is None else x if isinstance(x, tuple) else (x,) for x in spec)


def as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes of each role, major first.

    `keys` is either the same as `queries`, which makes a ring, or shares no axis with it.
    """

    sizes: tuple[tuple[Hashable, int], ...]  # Of the mesh's axes.
    leading: Spec  # For each batch axis. In a problem only the last is left, after any of `vmap`.
    queries: Axes
    keys: Axes
    heads: Axes

    def count(self, axes: Axes) -> int:
        """How many parts `axes` make."""
        return math.prod(size for name, size in self.sizes if name in axes)

    def axes(self, role: str) -> Axes:
        batch = self.leading[-1] if self.leading else ()
        return {"b": batch, "t": self.queries, "s": self.keys, "n": self.heads, "-": ()}[role]

    def dividing(self, axes: Axes, size: int) -> Axes:
        """The longest start of `axes` that divides `size`: key heads may be fewer than devices."""
        while size % self.count(axes):
            axes = axes[:-1]
        return axes

    def spec(self, roles: str, shape: Sequence[int]) -> Spec:
        """How to split an array. Axes before those with a role come from `vmap`."""
        wanted = *self.leading[: len(shape) - len(roles)], *map(self.axes, roles)
        return tuple(self.dividing(axes, size) for axes, size in zip(wanted, shape, strict=True))

    def with_one_batch_axis(self) -> Layout:
        return dataclasses.replace(self, leading=(sum(self.leading, ()),))


def choose(
    sizes: Mapping[Any, int], shapes: Sequence[Sequence[int]], specs: Sequence[Spec]
) -> Layout:
    """The layout that moves least of a query and a key, both `[..., length, heads, features]`.

    Where the two disagree the larger stays as it is, so that a cache is never moved for a query.
    """
    (*batch, queries, heads, _), (*_, keys, _, _) = shapes
    empty = Layout(tuple(sizes.items()), (), (), (), ())
    lengths = dict(enumerate(batch)) | {-2: heads}
    chosen: dict[int, Axes] = dict.fromkeys(lengths, ())

    def free(axes: Axes, taken: Iterable[Hashable], length: int) -> Axes:
        return empty.dividing(tuple(name for name in axes if name not in tuple(taken)), length)

    for which in sorted((0, 1), key=lambda i: -math.prod(shapes[i])):
        for dim, length in lengths.items():
            others = sum((axes for at, axes in chosen.items() if at != dim), ())
            axes = free(specs[which][dim], others, length)
            if starts(axes, chosen[dim]):
                chosen[dim] = axes
    taken = sum(chosen.values(), ())
    query_axes, key_axes = free(specs[0][-3], taken, queries), free(specs[1][-3], taken, keys)
    if set(query_axes) & set(key_axes):
        longer = key_axes if starts(key_axes, query_axes) else query_axes
        query_axes = key_axes = empty.dividing(longer, math.gcd(queries, keys))
    head_axes = chosen.pop(-2)
    return Layout(empty.sizes, tuple(chosen.values()), query_axes, key_axes, head_axes)


def starts(axes: Axes, start: Axes) -> bool:
    """Whether splitting by `axes` only cuts the parts of `start` further, which moves no data."""
    return axes[: len(start)] == start
