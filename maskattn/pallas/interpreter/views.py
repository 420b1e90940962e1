"""Turns a ref's chain of `.at[...]` and transposes into a box of its buffer, and checks bounds."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from maskattn.pallas.interpreter.memory import Box, KernelFault, Memory, show, slices

# Buffers hold their logical shape, so the transforms that only place elements change nothing.
_PLACEMENTS = ("UnswizzleRef", "UntilingTransform")


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for the operand of an equation at `position` while its pytree is taken apart."""

    position: int
    shape: tuple[int, ...] = ()


def _offset(chain: Sequence[tuple[Any, int]], args: Sequence[Any]) -> int:
    """The sum of the starts of some indices, each a constant or one of an equation's operands."""
    return sum([int(args[x.position] if type(x) is Placeholder else x) for x, _ in chain])


def logical_shape(shape: tuple[int, ...], transforms: Sequence[Any]) -> tuple[int, ...]:
    """Returns the shape that a kernel sees of an allocation. JAX 0.11 types it as tiled."""
    for transform in transforms:
        if type(transform).__name__ == "UntilingTransform":
            rank = len(transform.tiling)
            counts = shape[-2 * rank : -rank]
            sizes = (n * size for n, size in zip(counts, transform.tiling, strict=True))
            shape = (*shape[: -2 * rank], *sizes)
    return shape


class View:
    """The part of a ref, operand `position`, that an equation addresses, given its operands.

    `dims` are the buffer's dimensions that it keeps, in its own order. `member` is the member of a
    union that it goes through, or 0.
    """

    def __init__(self, eqn: Any, position: int, transforms: Sequence[Any]) -> None:
        self.position = position
        self._alias, self.member, stored = None, 0, eqn.invars[position].aval
        if transforms and type(transforms[0]).__name__ == "ExtractAliasedRef":
            alias, *transforms = transforms
            stored = alias.transform_type(stored)
            self._alias, self.member = np.dtype(stored.dtype), alias.alias_group_idx
        self._extents = logical_shape(stored.shape, transforms)
        self.dims = list(range(len(self._extents)))
        # For each dimension, the start and size of every index applied to it, outermost first.
        self._chains: list[list[tuple[Any, int]]] = [[] for _ in self.dims]
        for transform in transforms:
            self._apply(transform)
        self._sizes = [c[-1][1] if c else n for c, n in zip(self._chains, self._extents)]
        self._dynamic = [x.position for c in self._chains for x, _ in c if type(x) is Placeholder]
        self._checked: dict[tuple[Any, ...], Box] = {}
        self._dropped = [dim for dim in range(len(self._chains)) if dim not in self.dims]
        self._order = (*self._dropped, *self.dims)
        self._squeeze: tuple[Any, ...] = (*[0] * len(self._dropped), ...)

    def _apply(self, transform: Any) -> None:
        kind = type(transform).__name__
        if kind == "TransposeTransform":
            self.dims = [self.dims[i] for i in transform.permutation]
        elif kind == "NDIndexer":
            for dim, index in zip(tuple(self.dims), transform.indices, strict=True):
                if isinstance(index, pl.Slice) and index.stride == 1:
                    self._chains[dim].append((index.start, int(index.size)))
                elif not isinstance(index, pl.Slice) and not getattr(index, "shape", ()):
                    self._chains[dim].append((index, 1))
                    self.dims.remove(dim)
                else:
                    raise NotImplementedError("a strided or array index")
        elif kind not in _PLACEMENTS:
            raise NotImplementedError(f"the ref transform {kind}")

    def unchecked_box(self, args: Sequence[Any]) -> Box:
        starts = [_offset(chain, args) for chain in self._chains]
        return tuple([(start, start + size) for start, size in zip(starts, self._sizes)])

    def box(self, args: Sequence[Any], site: object) -> Box:
        """Returns the box, which must lie inside the buffer and every view that it was cut from."""
        key = tuple([args[position] for position in self._dynamic])
        if key in self._checked:
            return self._checked[key]
        box = self.unchecked_box(args)
        for (start, stop), extent in zip(box, self._extents, strict=True):
            if start < 0 or stop > extent:
                raise self._out_of_bounds(args, box, f"its shape is {self._extents}", site)
        for dim, chain in enumerate(self._chains):
            for level, (_, size) in enumerate(chain[:-1], 1):
                if not 0 <= _offset(chain[level:], args) <= size - self._sizes[dim]:
                    why = f"it leaves an enclosing view of size {size} in dimension {dim}"
                    raise self._out_of_bounds(args, box, why, site)
        self._checked[key] = box
        return box

    def clip(self, args: Sequence[Any], site: object) -> tuple[Box, tuple[slice, ...]]:
        """Returns what TMA leaves of the box, and where that part lies in the view.

        Only slices are clipped. The compiler may fold integer indices into one, and then one that
        is out of range addresses some other row.
        """
        box = self.unchecked_box(args)
        if any(not 0 <= box[dim][0] < self._extents[dim] for dim in self._dropped):
            why = f"its shape is {self._extents}, and TMA does not clip an integer index"
            raise self._out_of_bounds(args, box, why, site)
        clipped, part = [], []
        for (start, stop), extent in zip(box, self._extents, strict=True):
            low, high = min(max(start, 0), extent), min(max(stop, 0), extent)
            clipped.append((low, high))
            part.append(slice(low - start, high - start) if low < high else slice(0, 0))
        return tuple(clipped), tuple(part[dim] for dim in self.dims)

    def window(self, buffer: Memory, box: Box) -> np.ndarray:
        """Returns the elements of `box` in the view's order, sharing the buffer's memory."""
        data = buffer.data
        data = data if self._alias is None else data.view(self._alias).reshape(self._extents)
        return data[slices(box)].transpose(self._order)[self._squeeze]

    def stored(self, box: Box) -> Box:
        """`box` in the buffer's own elements. For a union, those are each slot's bytes."""
        if self._alias is None:
            return box
        first = last = 0
        for (start, stop), extent in zip(box[1:], self._extents[1:], strict=True):
            first, last = first * extent + start, last * extent + stop - 1
        return box[0], (first * self._alias.itemsize, (last + 1) * self._alias.itemsize)

    def _out_of_bounds(self, args: Sequence[Any], box: Box, why: str, site: object) -> KernelFault:
        name = args[self.position].name
        return KernelFault(f"{name}{show(box)} is out of bounds: {why}.\n  at {site}")


def views(eqn: Any, *trees: Any, first_leaf: int | None = None) -> list[View]:
    """A view a tree of transforms. The leaves start after the refs, or at `first_leaf`."""
    leaves = iter(placeholders(eqn)[first_leaf or len(trees) :])
    result = []
    for position, tree in enumerate(trees):
        taken = [] if tree is None else [next(leaves) for _ in range(tree.num_leaves)]
        result.append(View(eqn, position, () if tree is None else tree.unflatten(taken)))
    return result


def placeholders(eqn: Any) -> list[Placeholder]:
    # A union has no shape.
    return [Placeholder(i, getattr(x.aval, "shape", ())) for i, x in enumerate(eqn.invars)]
