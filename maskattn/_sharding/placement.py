"""Wraps a backend for the current mesh, whether its axes are explicit, automatic or manual."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from maskattn._base import checks, compat
from maskattn._problem.backend import JvpBackend
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._sharding import automatic, explicit, manual
from maskattn._sharding.backend_pass import Args, BackendPass
from maskattn._sharding.layout import MeshLayout
from maskattn._transforms import autodiff


def attend(
    backend: JvpBackend,
    problem: Problem,
    layout: MeshLayout | None,
    interpreted: bool,
    as_ring: Callable[[JvpBackend], JvpBackend] | None = None,
) -> AttentionResults:
    """`autodiff.attend` on any mesh.

    `layout` is None unless all sharding is explicit. `as_ring` is `ring_attention`'s wrapper.
    """
    mesh = compat.mesh_of(problem)
    may_be_sharded = jax.device_count() > 1 if mesh.empty else explicit.has_non_manual_axes(mesh)
    if checks.is_symbolic(*problem.batch, problem.queries, problem.keys):
        explicit.reject_symbolic_sizes(mesh)
        may_be_sharded = False
    # The interpreter is a host callback, which `custom_partitioning` does not support.
    if layout is not None or (may_be_sharded and not interpreted):
        backend = _WrappedBackend(backend, _partitioned, (layout, interpreted))
    if as_ring is not None:
        backend = as_ring(backend)
    if varying := manual.varying_axes(problem):
        problem, backend = manual.vary(problem, varying), _WrappedBackend(backend, _untyped)
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return autodiff.attend(backend, problem)
    jitted = jax.jit(autodiff.attend, static_argnums=0)  # An eager `shard_map` lacks `custom_jvp`.
    if layout is None:
        return jitted(backend, problem)
    # In a `shard_map` over only some axes, the backward pass's residuals leave the `shard_map`, and
    # JAX can pass them back in only with the axis types that they have outside: explicit ones.
    specs, _ = BackendPass(backend).specs(layout, (problem,))
    inside = functools.partial(jitted, _WrappedBackend(backend, _with_auto_axes, (layout,)))
    axes = jax.sharding.get_abstract_mesh().auto_axes
    return jax.sharding.explicit_axes(inside, axes=axes, in_sharding=specs)(problem)


@dataclasses.dataclass(frozen=True)
class _WrappedBackend:
    """A `JvpBackend` that runs each pass of `backend` as `wrapper(pass, args, *settings)`."""

    backend: JvpBackend
    wrapper: Callable[..., Any]
    settings: tuple[object, ...] = ()

    def forward(self, *args: Any) -> Any:
        return self.wrapper(BackendPass(self.backend), args, *self.settings)

    tangent = forward  # `BackendPass` tells them apart by the number of arguments.

    def backward(self, problem: Problem, inputs: Any, wanted: Any) -> Any:
        return self.wrapper(BackendPass(self.backend, wanted), (problem, inputs), *self.settings)

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        return self.backend.for_reference(problem)


def _partitioned(pass_: BackendPass, args: Args, layout: MeshLayout | None, interpret: bool) -> Any:
    """Runs the pass on each device's shard."""
    batch = args[-1].batch
    if checks.is_symbolic(*batch):  # The size of a `vmap`.
        return pass_.run(args)
    # `vmap` hides how its own axis is sharded, so there only the compiler knows the layout.
    if layout is None or (len(batch) > len(layout.batch) and not interpret):
        return automatic.run(pass_, args)
    layout = layout.with_batch_rank(len(batch))
    in_specs, out_specs = pass_.specs(layout, args)
    global_args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    run = functools.partial(pass_.run_shard, layout, global_args)
    return jax.shard_map(run, in_specs=(in_specs,), out_specs=out_specs, check_vma=False)(args)


def _untyped(pass_: BackendPass, args: Args) -> Any:
    return manual.vary(pass_.run(manual.untyped(args)), manual.varying_axes(args[0]))


def _with_auto_axes(pass_: BackendPass, args: Args, layout: MeshLayout) -> Any:
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    _, specs = pass_.specs(layout.with_batch_rank(len(args[-1].batch)), args)
    return jax.sharding.auto_axes(pass_.run, axes=axes, out_sharding=specs)(args)
