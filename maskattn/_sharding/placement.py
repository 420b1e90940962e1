"""Fits a backend to the mesh that a call finds itself on."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Any

import jax
from jax.sharding import AbstractMesh

from maskattn import _flash
from maskattn._batching import Batched
from maskattn._config import Pallas
from maskattn._problem import Backend, Cotangent, Gradients, Problem
from maskattn._sharding import automatic, manual
from maskattn._sharding.layout import Axes, Layout
from maskattn._sharding.ring import Ring
from maskattn._sharding.task import Task


def attend(
    problem: Problem,
    backend: Backend,
    implementation: Any,
    layout: Layout | None,
    ring: tuple[Axes, bool] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`_flash.attend` on any mesh.

    `layout` is given where explicit axes alone decide it. `ring` is a caller's own: its manual
    axes, and whether its order is balanced.
    """
    interpreted = isinstance(implementation, Pallas) and implementation.interpret
    mesh = jax.sharding.get_abstract_mesh()
    if layout is not None or (not interpreted and _may_be_split(problem, mesh)):
        backend = _Partitioned(backend, layout, interpreted)
    else:
        backend = Batched(backend)
    if ring is not None:
        backend = Batched(Ring(backend, ring[0], ring[0], balanced=ring[1]))
    if varying := manual.varying_axes(problem):
        problem, backend = manual.vary(problem, varying), manual.PerDevice(backend)
    if layout is None or not mesh.manual_axes or not mesh.auto_axes:
        return _flash.attend(problem, backend)
    # What the backward pass needs leaves the caller's `shard_map`, and JAX can bring it back only
    # with the axis types that it has outside.
    specs, _ = Task(backend, None).specs(layout, (problem,))
    run = functools.partial(_flash.attend, backend=_WithAutoAxes(backend, layout))
    return jax.sharding.explicit_axes(run, axes=mesh.auto_axes, in_sharding=specs)(problem)


def _open_axes(mesh: AbstractMesh) -> tuple[Any, ...]:
    """The axes that may still split an array."""
    return tuple(n for n, size in mesh.shape.items() if size > 1 and n not in mesh.manual_axes)


def _may_be_split(problem: Problem, context: AbstractMesh) -> bool:
    meshes = context, *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(problem))
    for mesh in meshes:
        if not mesh.empty:
            return bool(_open_axes(mesh))
    return jax.device_count() > 1  # `jit`'s own `in_shardings` leave no trace in a type.


@dataclasses.dataclass(frozen=True)
class _Wrapper(abc.ABC):
    """A backend that treats both passes of another alike."""

    backend: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return self._run(Task(self.backend, None), (problem,))

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        return self._run(Task(self.backend, wanted), (problem, cotangent))

    @abc.abstractmethod
    def _run(self, task: Task, args: tuple[Any, ...]) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Partitioned(_Wrapper):
    """Runs a backend on each device's part of a problem.

    Its `vmap` rule keeps a mapped axis apart from the batch axis until both have been split, since
    joining two sharded axes would move data.
    """

    layout: Layout | None
    interpreted: bool

    def _run(self, task: Task, args: tuple[Any, ...]) -> Any:
        run = jax.custom_batching.custom_vmap(functools.partial(self._split, task))

        @run.def_vmap
        def _(size: int, mapped: Any, args: tuple[Any, ...]) -> Any:
            args = jax.tree.map(lambda x, m: x if m else x[None], args, mapped[0])
            outer = dataclasses.replace(task, mapped_sizes=(size, *task.mapped_sizes))
            results = self._run(outer, args)
            return results, jax.tree.map(lambda _: True, results)

        return run(args)

    def _split(self, task: Task, args: tuple[Any, ...]) -> Any:
        # `vmap` hides how its own axis is sharded, so there only the compiler knows the layout.
        if self.layout is None or (task.mapped_sizes and not self.interpreted):
            return automatic.run(task, args)
        leading = ((),) * len(task.mapped_sizes) + self.layout.leading
        layout = dataclasses.replace(self.layout, leading=leading)
        in_specs, out_specs = task.specs(layout, args)
        whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        part = functools.partial(task.run_part, layout, whole)
        return jax.shard_map(part, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(args)


@dataclasses.dataclass(frozen=True)
class _WithAutoAxes(_Wrapper):
    """Makes the explicit axes automatic for the length of one pass."""

    layout: Layout

    def _run(self, task: Task, args: tuple[Any, ...]) -> Any:
        axes = jax.sharding.get_abstract_mesh().explicit_axes
        _, specs = task.specs(self.layout, args)
        run = functools.partial(task.call, self.backend)
        return jax.sharding.auto_axes(run, axes=axes, out_sharding=specs)(args)
