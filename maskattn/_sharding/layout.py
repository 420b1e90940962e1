"""Which mesh axes split the batch, the queries, the keys and the heads of one call.

An array is split by the axes that it declares. The key axis of an operand stays whole, since each
device meets every key in turn.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

from jax.sharding import PartitionSpec

type Axes = tuple[Hashable, ...]
type Spec = tuple[Axes, ...]


def as_partition_spec(spec: Spec) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The mesh axes of each kind of array axis, major first.

    `keys` is either the same as `queries`, which makes a ring, or shares no axis with it.
    """

    sizes: tuple[tuple[Hashable, int], ...]  # Of the mesh's axes.
    leading: Spec  # For each batch axis.
    queries: Axes
    keys: Axes
    heads: Axes

    def count(self, axes: Axes) -> int:
        """How many parts `axes` make."""
        return math.prod(size for name, size in self.sizes if name in axes)

    def dividing(self, axes: Axes, size: int) -> Axes:
        """The longest start of `axes` that divides `size`: key heads may be fewer than devices."""
        while size % self.count(axes):
            axes = axes[:-1]
        return axes

    def spec(self, axes: str, shape: Sequence[int]) -> Spec:
        """How to split an array that has these axes after the batch axes."""
        by_letter = {"t": self.queries, "k": self.keys, "n": self.heads}
        wanted = *self.leading, *(by_letter.get(letter, ()) for letter in axes)
        return tuple(self.dividing(names, size) for names, size in zip(wanted, shape, strict=True))

    def with_batch_axes(self, count: int) -> Self:
        """Leaves whole the axes that `vmap` has added."""
        return dataclasses.replace(self, leading=((),) * (count - len(self.leading)) + self.leading)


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
