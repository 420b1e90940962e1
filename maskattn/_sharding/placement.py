"""Fits a backend to the mesh that a call finds itself on."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from maskattn._base import checks, compat
from maskattn._problem.problem import (
    AttentionResults,
    Gradients,
    JvpBackend,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
)
from maskattn._sharding import automatic, explicit, manual
from maskattn._sharding.layout import Layout
from maskattn._sharding.task import Args, Task
from maskattn._transforms import autodiff


def run(
    backend: JvpBackend,
    problem: Problem,
    layout: Layout | None,
    interpreted: bool,
    ring: Callable[[JvpBackend], JvpBackend] | None = None,
) -> AttentionResults:
    """`autodiff.attend` on any mesh.

    `layout` is given where explicit axes alone decide it. `ring` makes a caller's own ring.
    """
    mesh = compat.mesh_of(problem)
    may_be_split = jax.device_count() > 1 if mesh.empty else explicit.has_open_axes(mesh)
    if checks.is_symbolic(*problem.batch, problem.queries, problem.keys):
        explicit.refuse_symbolic_sizes(mesh)
        may_be_split = False
    # The interpreter is a host callback, which `custom_partitioning` cannot hold.
    if layout is not None or (may_be_split and not interpreted):
        backend = _Partitioned(backend, layout, interpreted)
    if ring is not None:
        backend = ring(backend)
    if varying := manual.varying_axes(problem):
        problem, backend = manual.vary(problem, varying), manual.PerDevice(backend)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return autodiff.attend(backend, problem)
    attend = jax.jit(autodiff.attend, static_argnums=0)  # An eager `shard_map` lacks `custom_jvp`.
    if layout is None:
        return attend(backend, problem)
    # In a `shard_map` over only some axes, what the backward pass needs leaves that `shard_map`,
    # and JAX can bring it back only with the axis types that it has outside.
    specs, _ = Task(backend, None).specs(layout, (problem,))
    inside = functools.partial(attend, _WithAutoAxes(backend, layout))
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return jax.sharding.explicit_axes(inside, axes=axes, in_sharding=specs)(problem)


@dataclasses.dataclass(frozen=True)
class _Wrapper(abc.ABC):
    """A backend that treats all passes of another alike."""

    backend: JvpBackend

    def forward(self, problem: Problem) -> AttentionResults:
        return self._run(Task(self.backend, None), (problem,))

    def tangent(self, problem: Problem, direction: JvpInputs) -> AttentionResults:
        return self._run(Task(self.backend, None), (problem, direction))

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        return self._run(Task(self.backend, wanted), (problem, cotangent))

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        return self.backend.for_reference(problem)

    @abc.abstractmethod
    def _run(self, task: Task, args: Args) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Partitioned(_Wrapper):
    """Runs a backend on each device's part of a problem."""

    layout: Layout | None
    interpreted: bool

    def _run(self, task: Task, args: Args) -> Any:
        batch = task.batch(args)
        if checks.is_symbolic(*batch):  # Of a `vmap`.
            return task.call(args)
        # `vmap` hides how its own axis is sharded, so there only the compiler knows the layout.
        if self.layout is None or (len(batch) > len(self.layout.leading) and not self.interpreted):
            return automatic.run(task, args)
        layout = self.layout.with_batch_axes(len(batch))
        in_specs, out_specs = task.specs(layout, args)
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        part = functools.partial(task.run_part, layout, whole)
        return jax.shard_map(part, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(args)


@dataclasses.dataclass(frozen=True)
class _WithAutoAxes(_Wrapper):
    """Makes the explicit axes automatic for the length of one pass."""

    layout: Layout

    def _run(self, task: Task, args: Args) -> Any:
        axes = jax.sharding.get_abstract_mesh().explicit_axes
        _, specs = task.specs(self.layout.with_batch_axes(len(task.batch(args))), args)
        return jax.sharding.auto_axes(task.call, axes=axes, out_sharding=specs)(args)
