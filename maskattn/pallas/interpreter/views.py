"""Resolves a ref's `.at[...]` and transposes to a box of its buffer, and checks bounds."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from maskattn.pallas.interpreter import memory
from maskattn.pallas.interpreter.block import MBarrier, Warpgroup
from maskattn.pallas.interpreter.memory import AccessKind, Box, Epoch, KernelFault, Site

# Buffers hold their logical shape, so swizzle and tiling change nothing.
_LAYOUT_TRANSFORMS = ("UnswizzleRef", "UntilingTransform")


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """Stands for an equation's operand in a pytree of transforms, until its value is known."""

    position: int
    shape: tuple[int, ...] = ()


type Args = Sequence[Any]  # The values of an equation's operands.


def _offset(chain: Sequence[tuple[Any, int]], args: Args) -> int:
    """Where nested `(start, size)` indices begin. A start is a constant or a `Placeholder`."""
    return sum([int(args[x.position] if type(x) is Placeholder else x) for x, _ in chain])


def logical_shape(shape: tuple[int, ...], transforms: Sequence[Any]) -> tuple[int, ...]:
    """The shape of an allocation as the kernel sees it. JAX 0.11 gives the tiled shape."""
    for transform in transforms:
        if type(transform).__name__ == "UntilingTransform":
            rank = len(transform.tiling)
            counts = shape[-2 * rank : -rank]
            sizes = (n * size for n, size in zip(counts, transform.tiling, strict=True))
            shape = (*shape[: -2 * rank], *sizes)
    return shape


class RefView:
    """The region that the equation at `site` addresses in operand `position`, a ref.

    `dims` are the buffer's dimensions that the view keeps, in the view's order. `member` is the
    index of the `RefUnion` member that it goes through, or 0.
    """

    def __init__(self, site: Site, position: int, transforms: Sequence[Any]) -> None:
        self.site, self.position = site, position
        self._member_dtype, self.member, stored = None, 0, site.eqns[0].invars[position].aval
        if transforms and type(transforms[0]).__name__ == "ExtractAliasedRef":
            alias, *transforms = transforms
            stored = alias.transform_type(stored)
            self._member_dtype, self.member = np.dtype(stored.dtype), alias.alias_group_idx
        self._extents = logical_shape(stored.shape, transforms)
        self.dims = list(range(len(self._extents)))
        # For each dimension, the start and size of every index applied to it, outermost first.
        self._chains: list[list[tuple[Any, int]]] = [[] for _ in self.dims]
        for transform in transforms:
            self._apply(transform)
        self._sizes = [c[-1][1] if c else n for c, n in zip(self._chains, self._extents)]
        self._dynamic = [x.position for c in self._chains for x, _ in c if type(x) is Placeholder]
        self._checked_boxes: dict[tuple[Any, ...], Box] = {}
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
        elif kind not in _LAYOUT_TRANSFORMS:
            raise NotImplementedError(f"the ref transform {kind}")

    def unchecked_box(self, args: Args) -> Box:
        starts = [_offset(chain, args) for chain in self._chains]
        return tuple([(start, start + size) for start, size in zip(starts, self._sizes)])

    def box(self, args: Args) -> Box:
        """The box, which must lie inside the buffer and every view that it was cut from."""
        key = tuple([args[position] for position in self._dynamic])
        if key in self._checked_boxes:
            return self._checked_boxes[key]
        box = self.unchecked_box(args)
        for (start, stop), extent in zip(box, self._extents, strict=True):
            if start < 0 or stop > extent:
                raise self.out_of_bounds(args, f"its shape is {self._extents}")
        for dim, chain in enumerate(self._chains):
            for level, (_, size) in enumerate(chain[:-1], 1):
                if not 0 <= _offset(chain[level:], args) <= size - self._sizes[dim]:
                    why = f"it leaves an enclosing view of size {size} in dimension {dim}"
                    raise self.out_of_bounds(args, why)
        self._checked_boxes[key] = box
        return box

    def clip(self, args: Args) -> tuple[Box, tuple[slice, ...]]:
        """The in-bounds part of the box, which is what TMA copies, and its index in the view.

        Only slices are clipped. The compiler may fold several integer indices into one, and then
        an out-of-range index addresses some other row.
        """
        box = self.unchecked_box(args)
        if any(not 0 <= box[dim][0] < self._extents[dim] for dim in self._dropped):
            why = f"its shape is {self._extents}, and TMA does not clip an integer index"
            raise self.out_of_bounds(args, why)
        clipped, in_view = [], []
        for (start, stop), extent in zip(box, self._extents, strict=True):
            low, high = min(max(start, 0), extent), min(max(stop, 0), extent)
            clipped.append((low, high))
            in_view.append(slice(low - start, high - start) if low < high else slice(0, 0))
        return tuple(clipped), tuple(in_view[dim] for dim in self.dims)

    def access(
        self,
        wg: Warpgroup,
        args: Args,
        kind: AccessKind,
        ended: Iterable[Epoch] | None = None,
        box: Box | None = None,
    ) -> np.ndarray:
        """Checks an access for races and returns its elements. With no `ended`, it ends at once."""
        buffer, box = args[self.position], self.box(args) if box is None else box
        access = memory.Access(kind, wg.index, self.site, [wg.tick()] if ended is None else ended)
        buffer.check_access(self._storage_box(box), access, wg.clock)
        return self.window(buffer, box)

    def barrier(self, args: Args) -> MBarrier:
        return args[self.position].data[tuple(start for start, _ in self.box(args))]

    def window(self, buffer: memory.Buffer, box: Box) -> np.ndarray:
        """The elements of `box` in the view's order, sharing the buffer's memory."""
        data = buffer.data
        if self._member_dtype is not None:
            data = data.view(self._member_dtype).reshape(self._extents)
        return data[memory.slices(box)].transpose(self._order)[self._squeeze]

    def _storage_box(self, box: Box) -> Box:
        """`box` in the buffer's own elements. In a `RefUnion`, those are `[stage, byte]`."""
        if self._member_dtype is None:
            return box
        first = last = 0
        for (start, stop), extent in zip(box[1:], self._extents[1:], strict=True):
            first, last = first * extent + start, last * extent + stop - 1
        itemsize = self._member_dtype.itemsize
        return box[0], (first * itemsize, (last + 1) * itemsize)

    def out_of_bounds(self, args: Args, why: str) -> KernelFault:
        name, box = args[self.position].name, memory.show(self.unchecked_box(args))
        return KernelFault(f"{name}{box} is out of bounds: {why}.\n  at {self.site}")


def views(site: Site, *trees: Any, first_leaf: int | None = None) -> list[RefView]:
    """A view of each leading operand, through the corresponding treedef of transforms.

    The transforms' leaves are the operands after those refs, or from `first_leaf` on.
    """
    leaves = iter(placeholders(site.eqns[0])[first_leaf or len(trees) :])
    result = []
    for position, tree in enumerate(trees):
        taken = [] if tree is None else [next(leaves) for _ in range(tree.num_leaves)]
        result.append(RefView(site, position, () if tree is None else tree.unflatten(taken)))
    return result


def placeholders(eqn: Any) -> list[Placeholder]:
    # A `RefUnion` has no shape.
    return [Placeholder(i, getattr(x.aval, "shape", ())) for i, x in enumerate(eqn.invars)]
