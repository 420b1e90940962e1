"""Which mesh axes shard the batch, the queries, the keys and the heads of one call.

Each array is sharded along the axes that its record declares. The key axis of a side input stays
unsharded, since in a ring each device meets every key in turn.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

from jax.sharding import PartitionSpec

type Axes = tuple[Hashable, ...]  # Names of mesh axes, major first.
type Spec = tuple[Axes, ...]


def as_partition_spec(spec: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))


def has_prefix(axes: Axes, prefix: Axes) -> bool:
    """If so, resharding from `prefix` to `axes` only subdivides shards, and moves no data."""
    return axes[: len(prefix)] == prefix


@dataclasses.dataclass(frozen=True)
class MeshLayout:
    """The mesh axes of `keys` are either those of `queries` (ring attention) or disjoint."""

    sizes: tuple[tuple[Hashable, int], ...]  # Of the mesh's axes.
    batch: Spec = ()
    queries: Axes = ()
    keys: Axes = ()
    heads: Axes = ()

    def shards(self, axes: Axes) -> int:
        return math.prod(size for name, size in self.sizes if name in axes)

    def dividing(self, axes: Axes, size: int) -> Axes:
        """The longest prefix of `axes` that shards `size` evenly, e.g. for few KV heads."""
        while size % self.shards(axes):
            axes = axes[:-1]
        return axes

    def spec(self, axes: str, shape: Sequence[int]) -> Spec:
        """How to shard an array whose record declares these `axes`."""
        by_letter = {"t": self.queries, "k": self.keys, "n": self.heads}
        wanted = *self.batch, *(by_letter.get(letter, ()) for letter in axes)
        return tuple(self.dividing(names, size) for names, size in zip(wanted, shape, strict=True))

    def with_batch_rank(self, rank: int) -> Self:
        """Leaves unsharded the leading batch axes that `vmap` has added."""
        return dataclasses.replace(self, batch=((),) * (rank - len(self.batch)) + self.batch)

    @classmethod
    def choose(cls, sizes: Mapping[Any, int], shapes: Sequence[Any], specs: Sequence[Spec]) -> Self:
        """The layout that moves the least data, given the `shapes` and `specs` of (Q, K).

        Where the two disagree the larger keeps its sharding, so a cache never moves for a query.
        """
        (*batch, queries, heads, _), (*_, keys, _, _) = shapes
        mesh = cls(tuple(sizes.items()))
        lengths = dict(enumerate(batch)) | {-2: heads}
        chosen: dict[int, Axes] = dict.fromkeys(lengths, ())

        def usable(axes: Axes, taken: Axes, length: int) -> Axes:
            return mesh.dividing(tuple(name for name in axes if name not in taken), length)

        for array in sorted((0, 1), key=lambda i: -math.prod(shapes[i])):
            for dim, length in lengths.items():
                taken = sum((axes for at, axes in chosen.items() if at != dim), ())
                if has_prefix(axes := usable(specs[array][dim], taken, length), chosen[dim]):
                    chosen[dim] = axes
        taken = sum(chosen.values(), ())
        query_axes = usable(specs[0][-3], taken, queries)
        key_axes = usable(specs[1][-3], taken, keys)
        if set(query_axes) & set(key_axes):
            longer = key_axes if has_prefix(key_axes, query_axes) else query_axes
            query_axes = key_axes = mesh.dividing(longer, math.gcd(queries, keys))
        *batch_axes, head_axes = chosen.values()
        return cls(mesh.sizes, tuple(batch_axes), query_axes, key_axes, head_axes)
