"""Manual mesh axes: inside a `shard_map`, an array's type says over which axes it varies.

A backend's loops and kernels are one device's work, and need no such types. So the types are
dropped on the way in (`untyped`) and restored on the way out (`vary`).
"""

from collections.abc import Hashable

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

# The identity. It needs no derivative, since it runs only inside a `custom_jvp`.
_untyped_p = Primitive("maskattn_per_device")
_untyped_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_untyped_p, lambda _, x: [x])
batching.defvectorized(_untyped_p)


def varying_axes(tree: object) -> frozenset[Hashable]:
    """The mesh axes over which any array in `tree` varies."""
    types = (jax.typeof(x).manual_axis_type for x in jax.tree.leaves(tree))
    return frozenset().union(*(x.varying for x in types))


def vary[T](tree: T, axes: frozenset[Hashable]) -> T:
    """Marks every array as varying over `axes`. A replicated array's gradient gets a `psum`."""
    ordered = [name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes]
    missing = lambda x: tuple(name for name in ordered if name not in varying_axes(x))
    return jax.tree.map(lambda x: jax.lax.pcast(x, missing(x), to="varying"), tree)


def untyped[T](tree: T) -> T:
    return jax.tree.map(lambda x: _untyped_p.bind(x) if varying_axes(x) else x, tree)
