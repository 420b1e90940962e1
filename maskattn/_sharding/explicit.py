"""Explicit mesh axes, whose shardings are part of each array's type.

The layout is read off the types of Q, K and V. The call then runs with those axes made automatic,
so that masks, bias and the rest need not be sharded in any particular way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding

from maskattn._base import checks, compat
from maskattn._base.checks import AnyArray
from maskattn._sharding.layout import MeshLayout, Spec, as_partition_spec, has_prefix


def run[T](fn: Callable[..., T], result_axes: object, query: Any, stored: Any, options: Any) -> T:
    """Calls `fn(layout, query, stored, options)` on any mesh, and shards its results to match.

    `result_axes` has each result's axes string. `layout` is None unless all sharding is explicit.
    """
    leaves, tree = jax.tree.flatten((query, stored, options))
    mesh, qkv = compat.mesh_of(leaves), (query, stored.key, stored.value)
    layout = _layout(mesh, qkv, stored.page_table is not None) if mesh.explicit_axes else None
    if layout is None:
        return fn(None, query, stored, options)
    leaves = [_on_host_if_scalar(x) for x in leaves]
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
    final_layout = None if layout.shards(mesh.auto_axes) > 1 else layout

    def inner(arrays: dict[int, jax.Array]) -> T:
        merged = [arrays.get(i, x) for i, x in enumerate(leaves)]
        try:
            return fn(final_layout, *jax.tree.unflatten(tree, merged))
        except ValueError as error:
            if "should match the aval mesh" not in str(error):
                raise
            raise ValueError(
                "On explicit mesh axes, a function that attention calls must not close over JAX "
                "arrays. Pass them to masks.from_function after fn, or make them NumPy arrays."
            ) from error

    def sharding(axes: str) -> NamedSharding:
        spec = layout.spec(axes, (0,) * (len(layout.batch) + len(axes)))  # All sizes divide 0.
        return NamedSharding(mesh, as_partition_spec(spec))

    shardings = jax.tree.map(sharding, result_axes)
    return jax.sharding.auto_axes(inner, axes=mesh.explicit_axes, out_sharding=shardings)(arrays)


def unshard_axis(x: AnyArray, axis: int) -> AnyArray:
    """`x` with one axis unsharded, as a cumulative sum or a gather along that axis needs."""
    spec = list(_spec(x))
    if not spec[axis]:
        return x
    spec[axis] = ()
    return jax.reshard(x, NamedSharding(jax.typeof(x).sharding.mesh, as_partition_spec(spec)))


def on_host[T](tree: T) -> T:
    """Copies to the host the arrays that explicit axes shard. They must not be traced."""
    is_sharded = lambda x: isinstance(x, jax.Array) and any(_spec(x))
    return jax.tree.map(lambda x: np.asarray(x) if is_sharded(x) else x, tree)


def out_sharding_like(x: jax.Array) -> NamedSharding | None:
    """The `out_sharding` for an update of `x`: its own, or None without explicit axes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def has_non_manual_axes(mesh: AbstractMesh) -> bool:
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def reject_symbolic_sizes(mesh: AbstractMesh) -> None:
    if has_non_manual_axes(mesh):
        raise ValueError(
            f"query and key cannot have symbolic sizes on the mesh {dict(mesh.shape)}, since their "
            "sizes decide how attention is sharded. Export with fixed sizes, or for one device."
        )


def _on_host_if_scalar(x: object) -> object:
    """A concrete scalar may be a static setting, such as `softcap`, and must not be traced."""
    if not isinstance(x, jax.Array) or x.ndim or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return x if (value := checks.concrete(x)) is None else value


def _layout(mesh: AbstractMesh, qkv: Sequence[object], paged: bool) -> MeshLayout | None:
    """The layout of Q, K and V. None for symbolic shapes, or bad ones that `call.check` reports."""
    names = ("query", "key_pages", "value_pages") if paged else ("query", "key", "value")
    arrays = [checks.array(name, x) for name, x in zip(names, qkv, strict=True)]
    shapes, specs = [x.shape for x in arrays], [_spec(x) for x in arrays]
    if checks.is_symbolic(*sum(shapes, ())):
        reject_symbolic_sizes(mesh)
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
    if paged:  # Treat the pools as dense K and V that are sharded only by head.
        specs[1:] = [((),) * (rank - 2) + spec[-2:] for spec in specs[1:]]
        shapes[1:] = [shapes[0][:-3] + shape[1:] for shape in shapes[1:]]
    if (batch := checks.common_batch(shapes[0][:-3], shapes[1][:-3])) is None:
        return None
    kv_spec = tuple(max(pair, key=len) for pair in zip(*specs[1:]))
    layout = MeshLayout.choose(mesh.shape, (batch + shapes[0][-3:], shapes[1]), (specs[0], kv_spec))
    for spec, shape, axes in zip(specs, shapes, ("tn-", "kn-", "kn-"), strict=True):
        if 0 not in shape and not all(map(has_prefix, layout.spec(axes, shape), spec)):
            types = ", ".join(f"{name} {jax.typeof(x)}" for name, x in zip(names, arrays))
            raise ValueError(
                f"The shardings of {types} disagree, and attending would move one of them between "
                "devices. Use jax.reshard to give all three the same mesh axes for the batch, for "
                "the sequence and for the heads; any of them may also be left unsharded."
            )
    return layout


def _spec(x: AnyArray) -> Spec:
    spec = jax.typeof(x).sharding.spec if isinstance(x, jax.Array) else (None,) * x.ndim
    return tuple(() if n is None else n if isinstance(n, tuple) else (n,) for n in spec)
