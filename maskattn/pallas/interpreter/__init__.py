"""Runs Mosaic GPU kernels on the CPU, and fails on races and other faults.

`plgpu.kernel` itself traces the body, so the interpreter sees the jaxpr that the compiler sees.
NumPy then executes that jaxpr in a single host callback.

Beside `compat`, only this module imports from `jax._src`. It patches nothing.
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
from jax._src import callback, source_info_util
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core
from jax.interpreters import mlir

from maskattn._base import compat
from maskattn.pallas.interpreter.block import Block, LaunchCounts
from maskattn.pallas.interpreter.memory import GlobalMemory, KernelFault, unwritten
from maskattn.pallas.interpreter.program import Origin, Program, translate

__all__ = ["KernelFault", "LaunchCounts", "count_reads", "kernel"]

_FRAMES_SHOWN = 4

# Process-wide, not thread-local: XLA may run a callback on a thread of its own.
_open_counts: dict[object, list[LaunchCounts]] = {}


def kernel(
    body: Callable[..., None],
    *,
    out_type: Any = (),
    scratch_types: Any = (),
    grid: tuple[int, ...] = (),
    grid_names: tuple[str, ...] = (),
    num_threads: int | None = None,
    thread_name: str | None = None,
    compiler_params: plgpu.CompilerParams | None = None,
    kernel_name: str | None = None,
) -> Callable[..., Any]:
    """Returns what `plgpu.kernel` does with the same arguments, but interpreted.

    A call that faults raises `KernelFault`. Under `jit`, JAX wraps that error in one of its own
    and keeps the message. There is no `vmap` rule and no derivative.
    """
    compiled = plgpu.kernel(**locals())
    if compiler_params is not None and compiler_params.unsafe_no_auto_barriers:
        raise ValueError(
            "compiler_params.unsafe_no_auto_barriers must be False: the interpreter treats a "
            "warpgroup as one thread, so it would miss races between its warps."
        )
    outputs = out_type if isinstance(out_type, tuple | list) else (out_type,)

    def interpreted(*operands: Any) -> Any:
        leaves = jax.tree.leaves(operands)
        jaxpr, results = jax.make_jaxpr(compiled, return_shape=True)(*operands)
        launch = _find_launch(jaxpr)
        if len(launch.invars) != len(leaves):
            raise TypeError("body closes over a ref: pass it as an operand instead.")
        refs = tuple(i for i, x in enumerate(leaves) if isinstance(x, jax.Ref))
        names = _leaf_names(body, (*operands, *outputs), scratch_types)
        num_buffers = len(leaves) + len(launch.outvars)
        body_jaxpr = launch.params["jaxprs"][0]
        (scope,) = body_jaxpr.eqns  # The `run_scoped` that allocates the scratch.
        scratch = dict(zip(scope.params["jaxpr"].invars[::-1], names[num_buffers:][::-1]))
        runner = _Runner(
            name=launch.params["name"],
            program=translate(body_jaxpr, Origin(_Site, scratch)),
            grid=dict(zip(grid_names, grid, strict=True)),
            num_threads=num_threads or 1,
            thread_name=thread_name,
            buffer_names=tuple(names[:num_buffers]),
            refs=refs,
            out_avals=[v.aval for v in launch.outvars],
        )
        values = [x[...] if i in refs else x for i, x in enumerate(leaves)]
        flat = _interpret_p.bind(*values, runner=runner)
        for i, value in zip(refs, flat, strict=False):
            leaves[i][...] = value
        return jax.tree.unflatten(jax.tree.structure(results), flat[len(refs) :])

    return interpreted


@contextlib.contextmanager
def count_reads() -> Iterator[list[LaunchCounts]]:
    """Yields a list with a `LaunchCounts` for each kernel that runs inside the `with` block.

    It counts executions, so functions compiled earlier count too. The list is complete once the
    block has ended.
    """
    key = object()
    compat.await_dispatched_work()
    _open_counts[key] = []
    try:
        yield _open_counts[key]
        compat.await_dispatched_work()
    finally:
        del _open_counts[key]


def _find_launch(jaxpr: Any) -> core.JaxprEqn:
    """Returns the equation that holds the kernel, from under `plgpu.kernel`'s `custom_vmap`."""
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


@dataclasses.dataclass(eq=False)
class _Site:
    """Prints as the source lines of nested equations. Only a fault pays for finding them."""

    eqns: Sequence[core.JaxprEqn]

    def __str__(self) -> str:
        lines = dict.fromkeys(
            f"{frame.file_name}:{frame.start_line}"
            for eqn in self.eqns
            for frame in source_info_util.user_frames(eqn.source_info.traceback)
            if frame.file_name != __file__
        )
        return "\n      from ".join(list(lines)[:_FRAMES_SHOWN]) or "an unknown line"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Runner:
    """Maps operands to the final values of those that are `refs`, followed by the outputs."""

    name: str
    program: Program
    grid: dict[str, int]
    num_threads: int
    thread_name: str | None
    buffer_names: tuple[str, ...]
    refs: tuple[int, ...]
    out_avals: list[Any]

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Any) -> tuple[np.ndarray, ...]:
        arrays = [np.array(x) if i in self.refs else np.asarray(x) for i, x in enumerate(operands)]
        arrays += [unwritten(aval.shape, aval.dtype) for aval in self.out_avals]
        writable = (*self.refs, *range(len(operands), len(arrays)))
        buffers = [
            GlobalMemory(name, array, writable=i in writable)
            for i, (name, array) in enumerate(zip(self.buffer_names, arrays, strict=True))
        ]
        launch = LaunchCounts(self.name, math.prod(self.grid.values()), {}, collections.Counter())
        for at in np.ndindex(*self.grid.values()):
            index = dict(zip(self.grid, at, strict=True))
            block = Block(index, self.num_threads, self.thread_name, launch)
            try:
                with np.errstate(all="ignore"):
                    block.run(lambda thread: self.program.run(thread, buffers))
            except KernelFault as fault:
                raise KernelFault(f"Kernel {self.name}, block {index}: {fault}") from None
            for buffer in buffers:
                buffer.end_block(index)
        launch.bytes_read.update((buffer.name, buffer.bytes_read) for buffer in buffers)
        for counts in list(_open_counts.values()):
            counts.append(launch)
        return tuple(arrays[i] for i in writable)


# Not `jax.pure_callback`: an eager call would compile, the callback would wait for transfers on
# XLA's own thread pool, and results would lose the mesh axes that they vary over.
_interpret_p = core.Primitive("maskattn_interpret")
_interpret_p.multiple_results = True
_interpret_p.def_impl(lambda *xs, runner: [jax.device_put(x) for x in runner(*xs)])
_interpret_p.def_abstract_eval(lambda *xs, runner: [xs[i] for i in runner.refs] + runner.out_avals)


def _lower_interpret(ctx: Any, *operands: Any, runner: _Runner) -> Any:
    sharding = callback._callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out)
    call = ctx, runner, None, list(operands), ctx.avals_in, ctx.avals_out
    pure: Any = dict(has_side_effect=False, returns_token=False)
    return callback.emit_python_callback(*call, **pure, sharding=sharding)[0]


mlir.register_lowering(_interpret_p, _lower_interpret, cacheable=False)
