"""Fits a backend to the mesh that a call finds itself on."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from maskattn import _checks, _flash, _symbolic
from maskattn._batching import Batched, no_results
from maskattn._config import Pallas
from maskattn._frame import Frame
from maskattn._problem import Backend, Cotangent, Gradients, Problem
from maskattn._sharding import automatic, manual
from maskattn._sharding import layout as layouts
from maskattn._sharding.explicit import has_open_axes, mesh_of, refuse_symbolic_sizes
from maskattn._sharding.layout import Layout
from maskattn._sharding.task import Task


def attend(
    problem: Problem,
    frame: Frame,
    backend: Backend,
    implementation: Any,
    layout: Layout | None,
    ring: Callable[[Backend], Backend] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`_flash.attend` on any mesh, with its results in the caller's shapes.

    `layout` is given where explicit axes alone decide it. `ring` makes a caller's own ring.
    """
    # The interpreter is a host callback, which `custom_partitioning` cannot hold.
    interpreted = isinstance(implementation, Pallas) and implementation.interpret
    mesh, backend = mesh_of(jax.tree.leaves(problem)), _symbolic.AnySize(backend)
    # `jit`'s own `in_shardings` leave no trace in a type, so there may be a mesh that is not seen.
    may_be_split = jax.device_count() > 1 if mesh.empty else has_open_axes(mesh)
    if _checks.is_symbolic(*problem.query.shape, *problem.key.shape, problem.keys):
        refuse_symbolic_sizes(mesh)
        may_be_split = False
    is_automatic = layout is None and may_be_split and not interpreted
    if is_automatic or layout is not None:
        backend = _Partitioned(backend, layout, interpreted)
    else:
        backend = Batched(backend)
    if ring is not None:
        backend = Batched(ring(backend))
    if varying := manual.varying_axes(problem):
        problem, backend = manual.vary(problem, varying), manual.PerDevice(backend)

    if is_automatic and not mesh.empty:
        return frame.results(*_attend_by_batch_axis(problem, frame, backend))
    if layout is not None and mesh.manual_axes:
        return frame.results(*_attend_explicitly(problem, layout, backend))
    return frame.results(*_attend(problem, backend))


def _attend(problem: Problem, backend: Backend) -> Any:
    if jax.sharding.get_abstract_mesh().manual_axes:  # An eager `shard_map` lacks `custom_vjp`.
        return jax.jit(_flash.attend, static_argnames="backend")(problem, backend)
    return _flash.attend(problem, backend)


def _attend_by_batch_axis(problem: Problem, frame: Frame, backend: Backend) -> Any:
    """Undoes the flattening of the batch, which would gather any axis but the first if sharded.

    XLA cancels the two reshapes. A bias that several entries of an outer axis share rules this
    out, since `vmap` would give each of them a gradient of the bias's whole size.
    """
    outer = frame.flat_shape[:-1]
    count, bias = math.prod(outer), problem.scoring.bias
    if count == 1 or (bias is not None and len(bias) % count):
        return _attend(problem, backend)
    axes = jax.tree.map(
        lambda x, roles: 0 if roles[0] == "b" and len(x) > 1 else None,
        problem,
        layouts.problem_roles(problem),
    )
    problem = jax.tree.map(
        lambda x, axis: x if axis is None else x.reshape(*outer, -1, *x.shape[1:]), problem, axes
    )
    run: Any = functools.partial(_attend, backend=backend)
    for _ in outer:
        run = jax.vmap(run, (axes,))
    return jax.tree.map(lambda x: x.reshape(frame.batch, *x.shape[len(outer) + 1 :]), run(problem))


def _attend_explicitly(problem: Problem, layout: Layout, backend: Backend) -> Any:
    """For a `shard_map` over only some of a mesh's axes.

    What the backward pass needs leaves that `shard_map`, and JAX can bring it back only with the
    axis types that it has outside.
    """
    specs, _ = Task(backend, None).specs(layout, (problem,))
    run = functools.partial(_attend, backend=_WithAutoAxes(backend, layout))
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return jax.sharding.explicit_axes(run, axes=axes, in_sharding=specs)(problem)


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
            if size == 0:
                return no_results(task.run_whole, mapped, args)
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
