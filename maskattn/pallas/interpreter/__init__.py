"""Runs Mosaic GPU kernels on the CPU, and raises on data races, deadlocks and other faults.

`plgpu.kernel` itself traces the body, so the interpreter sees the jaxpr that the compiler sees.
NumPy then executes that jaxpr in a single host callback. JAX is not patched.
"""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.interpreters import mlir

from maskattn._base import compat
from maskattn.pallas.interpreter.block import LaunchCounts, ThreadBlock
from maskattn.pallas.interpreter.memory import GlobalMemory, KernelFault, Site, uninitialised
from maskattn.pallas.interpreter.program import KernelProgram

__all__ = ["KernelFault", "LaunchCounts", "count_reads", "kernel"]

# Process-wide, not thread-local: XLA may run a callback on a thread of its own.
_open_counts: dict[object, list[LaunchCounts]] = {}


def kernel(body: Callable[..., None], **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel(body, **options)`, interpreted. It has no `vmap` rule and no derivative.

    A call that faults raises `KernelFault`, or under `jit` a JAX error with the same message.
    """
    if options.keys() & {"cluster", "cluster_names"}:
        raise TypeError("The interpreter does not model clusters: leave out cluster=.")
    if getattr(options.get("compiler_params"), "unsafe_no_auto_barriers", False):
        raise ValueError(
            "compiler_params.unsafe_no_auto_barriers must be False: the interpreter treats a "
            "warpgroup as one thread, so it would miss races between its warps."
        )
    compiled, out_type = plgpu.kernel(body, **options), options.get("out_type", ())
    outputs = out_type if isinstance(out_type, tuple | list) else (out_type,)

    def interpreted(*operands: Any) -> Any:
        leaves = jax.tree.leaves(operands)
        jaxpr, results = jax.make_jaxpr(compiled, return_shape=True)(*operands)
        launch = _find_launch(jaxpr)
        if len(launch.invars) != len(leaves):
            raise TypeError("body closes over a ref: pass it as an operand instead.")
        refs = tuple(i for i, x in enumerate(leaves) if isinstance(x, jax.Ref))
        names = _leaf_names(body, (*operands, *outputs), options.get("scratch_types", ()))
        num_buffers = len(leaves) + len(launch.outvars)
        body_jaxpr = launch.params["jaxprs"][0]
        (scope,) = body_jaxpr.eqns  # The `run_scoped` that allocates the scratch.
        scratch = dict(zip(scope.params["jaxpr"].invars[::-1], names[num_buffers:][::-1]))
        runner = _GridRunner(
            name=launch.params["name"],
            program=KernelProgram(body_jaxpr, Site(scratch)),
            grid=dict(zip(options.get("grid_names", ()), options.get("grid", ()), strict=True)),
            warpgroups=options.get("num_threads") or 1,
            warpgroup_axis=options.get("thread_name"),
            buffer_names=names[:num_buffers],
            refs=refs,
            out_avals=[v.aval for v in launch.outvars],
        )
        values = [x[...] if i in refs else x for i, x in enumerate(leaves)]
        flat = _interpret_p.bind(*values, runner=runner)
        for i, value in zip(refs, flat):
            leaves[i][...] = value
        return jax.tree.unflatten(jax.tree.structure(results), flat[len(refs) :])

    return interpreted


@contextlib.contextmanager
def count_reads() -> Iterator[list[LaunchCounts]]:
    """Lists each kernel launch that executes in the `with` block. Read the list after the block."""
    key = object()
    compat.await_dispatched_work()
    _open_counts[key] = []
    try:
        yield _open_counts[key]
        compat.await_dispatched_work()
    finally:
        del _open_counts[key]


def _find_launch(jaxpr: Any) -> core.JaxprEqn:
    """The equation that holds the kernel, from under `plgpu.kernel`'s `custom_vmap`."""
    eqn = next(e for e in jaxpr.eqns if "call" in e.params or "jaxprs" in e.params)
    return _find_launch(eqn.params["call"]) if "call" in eqn.params else eqn


def _leaf_names(body: Callable[..., None], args: Sequence[Any], scratch: Any) -> list[str]:
    """Names each leaf of `args` and `scratch` as `body` would spell it, such as `inputs.key`."""

    def parameters() -> Iterator[str]:
        for parameter in inspect.signature(body).parameters.values():
            if parameter.kind is parameter.VAR_POSITIONAL:
                yield from (f"{parameter.name}[{i}]" for i in itertools.count())
            yield parameter.name

    if isinstance(scratch, Mapping):
        named = [*zip(parameters(), args), *sorted(scratch.items())]
    else:
        named = list(zip(parameters(), (*args, *scratch)))
    return [
        name + jax.tree_util.keystr(path)
        for name, tree in named
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _GridRunner:
    """Runs each thread block in turn. Returns the operands that are refs, then the outputs."""

    name: str
    program: KernelProgram
    grid: dict[str, int]
    warpgroups: int
    warpgroup_axis: str | None
    buffer_names: list[str]
    refs: tuple[int, ...]  # The indices of those operands.
    out_avals: list[Any]

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any) -> tuple[np.ndarray, ...]:
        arrays = [np.array(x) if i in self.refs else np.asarray(x) for i, x in enumerate(operands)]
        arrays += [uninitialised(aval.shape, aval.dtype) for aval in self.out_avals]
        writable = (*self.refs, *range(len(operands), len(arrays)))
        buffers = [
            GlobalMemory(name, array, writable=i in writable)
            for i, (name, array) in enumerate(zip(self.buffer_names, arrays, strict=True))
        ]
        counts = LaunchCounts(self.name, math.prod(self.grid.values()), {}, collections.Counter())
        for at in np.ndindex(*self.grid.values()):
            index = dict(zip(self.grid, at, strict=True))
            block = ThreadBlock(index, self.warpgroups, self.warpgroup_axis, counts)
            try:
                with np.errstate(all="ignore"):
                    block.run(lambda wg: self.program.run(wg, buffers))
            except KernelFault as fault:
                raise KernelFault(f"Kernel {self.name}, block {index}: {fault}") from None
            for buffer in buffers:
                buffer.end_block(index)
        counts.bytes_read.update((buffer.name, buffer.bytes_read) for buffer in buffers)
        for launches in list(_open_counts.values()):
            launches.append(counts)
        return tuple(arrays[i] for i in writable)


# Not `jax.pure_callback`: an eager call would compile, the callback would wait for transfers on
# XLA's own thread pool, and results would lose the mesh axes that they vary over.
_interpret_p = core.Primitive("maskattn_interpret")
_interpret_p.multiple_results = True
_interpret_p.def_impl(lambda *xs, runner: [jax.device_put(x) for x in runner(*xs)])
_interpret_p.def_abstract_eval(lambda *xs, runner: [xs[i] for i in runner.refs] + runner.out_avals)


def _lower_interpret(ctx: Any, *operands: Any, runner: _GridRunner) -> Any:
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    call = ctx, runner, None, list(operands), ctx.avals_in, ctx.avals_out
    pure: Any = dict(has_side_effect=False, returns_token=False)
    return callback.emit_python_callback(*call, **pure, sharding=sharding)[0]


mlir.register_lowering(_interpret_p, _lower_interpret, cacheable=False)
