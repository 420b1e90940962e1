"""Explicit mesh axes, whose shardings are part of each array's type.

The layout is read off the types of Q, K and V. The call then runs with those axes made automatic,
so that masks, bias and the rest need not be sharded in any particular way.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from maskattn import _checks
from maskattn._checks import AnyArray
from maskattn._frame import Frame
from maskattn._sharding import layout as layouts
from maskattn._sharding.layout import Layout, Spec


@dataclasses.dataclass(frozen=True)
class SplitFrame(Frame):
    """Flattens several batch axes so that each device's entries end up side by side."""

    parts: tuple[int, ...] = ()  # Into how many each batch axis is split.

    def flatten(self, x: AnyArray, *, keep_partial: bool = False) -> jax.Array:
        if not self._interleaves:
            return super().flatten(x, keep_partial=keep_partial)
        rank = len(self.batch_shape)
        x, given, rest = jnp.asarray(x), x.shape[:rank], x.shape[rank:]
        if math.prod(given) == 1:
            return x.reshape(1, *rest)
        x = x.reshape(*self._halves(given), *rest)
        kept = np.maximum(given, self.parts) if keep_partial else self.batch_shape
        x = jnp.broadcast_to(x, (*self._halves(kept), *rest))
        x = jnp.moveaxis(x, self._order(), range(2 * rank))
        return x.reshape(math.prod(kept), *rest)

    def unflatten(self, x: jax.Array) -> jax.Array:
        if not self._interleaves:
            return super().unflatten(x)
        order, rest = self._order(), x.shape[1:]
        x = x.reshape(*self.flat_shape, *rest)
        return jnp.moveaxis(x, range(len(order)), order).reshape(*self.batch_shape, *rest)

    @property
    def flat_shape(self) -> tuple[int, ...]:
        if not self._interleaves:
            return super().flat_shape
        return tuple(self._halves(self.batch_shape)[axis] for axis in self._order())

    @property
    def _interleaves(self) -> bool:
        return len(self.parts) > 1 and max(self.parts) > 1 and self.batch > 0

    def _halves(self, shape: Any) -> list[int]:
        """Each axis as two: the devices, and one device's entries."""
        pairs = (
            (1, 1) if n == 1 else (parts, int(n) // parts) for n, parts in zip(shape, self.parts)
        )
        return [size for pair in pairs for size in pair]

    def _order(self) -> list[int]:
        devices = range(0, 2 * len(self.batch_shape), 2)
        return [*devices, *(2 * axis + 1 for axis in self.flat_order)]


@dataclasses.dataclass(frozen=True)
class Placement:
    """What the explicit axes of a call, if it has any, say of where it runs."""

    mesh: AbstractMesh | None = None
    given: Layout | None = None

    @property
    def layout(self) -> Layout | None:
        """The problem's, unless automatic axes may split it further."""
        if self.mesh is None or self.given is None or self.given.count(self.mesh.auto_axes) > 1:
            return None
        return self.given.with_one_batch_axis()

    @property
    def parts(self) -> tuple[int, ...]:
        return () if self.given is None else tuple(map(self.given.count, self.given.leading))

    def frame(self, *sizes: Any) -> Frame:
        return SplitFrame(*sizes, parts=self.parts)  # type: ignore[misc]


def run(fn: Callable[..., Any], roles: Any, arguments: dict[str, Any]) -> Any:
    """`fn(placement, **arguments)`, whose results have the batch axes and then these `roles`."""
    leaves, tree = jax.tree.flatten(arguments)
    mesh = mesh_of(leaves)
    layout = _layout(mesh, arguments) if mesh.explicit_axes else None
    if layout is None:
        return fn(Placement(), **arguments)
    leaves = [_on_host_if_scalar(x) for x in leaves]
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def inner(arrays: dict[int, jax.Array]) -> Any:
        merged = [arrays.get(i, x) for i, x in enumerate(leaves)]
        try:
            return fn(Placement(mesh, layout), **jax.tree.unflatten(tree, merged))
        except ValueError as error:
            if "should match the aval mesh" not in str(error):
                raise
            raise ValueError(
                "On explicit mesh axes, a function that attention calls must not close over JAX "
                "arrays. Pass them to masks.from_function after fn, or make them NumPy arrays."
            ) from error

    def sharding(roles: str) -> NamedSharding:
        spec = *layout.leading, *map(layout.axes, roles)
        return NamedSharding(mesh, layouts.as_partition_spec(spec))

    shardings = jax.tree.map(sharding, roles)
    return jax.sharding.auto_axes(inner, axes=mesh.explicit_axes, out_sharding=shardings)(arrays)


def whole_along(x: AnyArray, axis: int) -> AnyArray:
    """`x` with one axis unsharded, as a running sum along an explicit axis needs."""
    spec = list(_spec(x))
    if not spec[axis]:
        return x
    spec[axis] = ()
    mesh = jax.typeof(x).sharding.mesh
    return jax.reshard(x, NamedSharding(mesh, layouts.as_partition_spec(tuple(spec))))


def on_host(tree: Any) -> Any:
    """Fetches the arrays that explicit axes split. They must not be traced."""
    is_split = lambda x: isinstance(x, jax.Array) and any(_spec(x))
    return jax.tree.map(lambda x: np.asarray(x) if is_split(x) else x, tree)


def same_sharding(x: jax.Array) -> NamedSharding | None:
    """The `out_sharding` that keeps an update of `x` as it is, on a mesh that needs one."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def mesh_of(leaves: Sequence[Any]) -> AbstractMesh:
    """The current mesh, or else that of the first array that has one. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    typed = (jax.typeof(x).sharding.mesh for x in leaves if isinstance(x, jax.Array))
    return next((mesh for mesh in (current, *typed) if not mesh.empty), current)


def has_open_axes(mesh: AbstractMesh) -> bool:
    """Whether the mesh may split a call further than a `shard_map` has."""
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def refuse_symbolic_sizes(mesh: AbstractMesh) -> None:
    if has_open_axes(mesh):
        raise ValueError(
            f"query and key cannot have symbolic sizes on the mesh {dict(mesh.shape)}, since their "
            "sizes decide how attention is split. Export with fixed sizes, or for one device."
        )


def _on_host_if_scalar(x: Any) -> Any:
    """A known scalar may be a setting, such as `softcap`, and must not become a traced value."""
    if not isinstance(x, jax.Array) or x.ndim or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    value = _checks.known(x)
    return x if value is None else value


def _layout(mesh: AbstractMesh, arguments: dict[str, Any]) -> Layout | None:
    """None if the shapes are wrong, which the checks to come will report."""
    paged = arguments.get("page_table") is not None
    names = "query", "key_pages" if paged else "key", "value_pages" if paged else "value"
    arrays = [_checks.array(n, arguments[n.removesuffix("_pages")]) for n in names]
    shapes, specs = [x.shape for x in arrays], [_spec(x) for x in arrays]
    if _checks.is_symbolic(*sum(shapes, ())):
        refuse_symbolic_sizes(mesh)
        return None
    rank = len(shapes[0])
    if rank < 3 or any(len(shape) != (4 if paged else rank) for shape in shapes[1:]):
        return None
    for name, x, spec in zip(names, arrays, specs, strict=True):
        if spec[-1]:
            raise ValueError(
                f"{name} is sharded along its head size, as {jax.typeof(x)}, and attention needs "
                "whole heads. Use jax.reshard to shard the batch, sequence or heads instead."
            )
        if paged and name != "query" and any(spec[:2]):
            raise ValueError(
                f"{name} is sharded along its pages, as {jax.typeof(x)}, but any sequence may read "
                "any page. Shard it by heads only, or call inside a shard_map in which each device "
                "has a pool and a page table of its own."
            )
    if paged:  # As keys that no axis but the heads' splits.
        specs[1:] = [((),) * (rank - 2) + spec[-2:] for spec in specs[1:]]
        shapes[1:] = [shapes[0][:-3] + shape[1:] for shape in shapes[1:]]
    finer = tuple(max(pair, key=len) for pair in zip(*specs[1:]))
    layout = layouts.choose(mesh.shape, shapes[:2], (specs[0], finer))
    for spec, shape, roles in zip(specs, shapes, ("tn-", "sn-", "sn-"), strict=True):
        if 0 not in shape and not all(map(layouts.starts, layout.spec(roles, shape), spec)):
            came = ", ".join(f"{name} {jax.typeof(x)}" for name, x in zip(names, arrays))
            raise ValueError(
                f"The shardings of {came} disagree, and attending would move one of them between "
                "devices. Use jax.reshard to give all three the same mesh axes for the batch, for "
                "the sequence and for the heads; any of them may also be left unsharded."
            )
    return layout


def _spec(x: AnyArray) -> Spec:
    return (
        layouts.as_spec(jax.typeof(x).sharding.spec) if isinstance(x, jax.Array) else ((),) * x.ndim
    )
