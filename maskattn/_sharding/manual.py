"""Inside a `shard_map`, where the type of an array says over which mesh axes it varies.

A backend is one device's work, and its loops and kernels need no such types. So they are dropped
on the way in, and restored on the way out.
"""

import dataclasses
from collections.abc import Hashable

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from maskattn._problem.problem import (
    AttentionResults,
    Gradients,
    JvpBackend,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
)

# The identity, and no instruction. It has no derivative: it runs only inside a `custom_jvp`.
_untyped_p = Primitive("maskattn_per_device")
_untyped_p.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_untyped_p, lambda _, x: [x])
batching.defvectorized(_untyped_p)


def varying_axes(tree: object) -> frozenset[Hashable]:
    """The mesh axes over which any array in `tree` varies."""
    types = (jax.typeof(x).manual_axis_type for x in jax.tree.leaves(tree))
    return frozenset().union(*(x.varying for x in types))


def vary[T](tree: T, axes: frozenset[Hashable]) -> T:
    """Marks every array as varying over `axes`. The gradient of one that was not is summed."""
    ordered = [name for name in jax.sharding.get_abstract_mesh().axis_names if name in axes]

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(name for name in ordered if name not in varying_axes(x))
        return lax.pcast(x, missing, to="varying")

    return jax.tree.map(cast, tree)


def untyped[T](tree: T) -> T:
    return jax.tree.map(lambda x: _untyped_p.bind(x) if varying_axes(x) else x, tree)


@dataclasses.dataclass(frozen=True)
class PerDevice:
    """Runs a backend on arrays that may vary between devices."""

    backend: JvpBackend

    def forward(self, problem: Problem) -> AttentionResults:
        return vary(self.backend.forward(untyped(problem)), varying_axes(problem))

    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        sums = self.backend.tangent(untyped(problem), untyped(direction))
        return vary(sums, varying_axes(problem))

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        return self.backend.for_reference(problem)

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        gradients = self.backend.backward(untyped(problem), untyped(cotangent), wanted)
        return vary(gradients, varying_axes(problem))
