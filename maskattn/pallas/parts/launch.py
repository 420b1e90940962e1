"""The one place where kernels are launched, and how much SMEM they take."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base.arrays import round_up
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.parts.pipeline import THREAD_AXIS
from maskattn.pallas.parts.scheduler import BLOCK_AXIS, Scheduler

_MAX_ITEMS = 2**31 - 1
_SHARED_ALIGNMENT = 1024
_BARRIER_BYTES = 8
_STATIC_BYTES = 16  # Every kernel has these, and they count towards the GPU's limit.
_DRIVER_BYTES = 1024  # The driver reserves these for each thread block, beyond that limit.
_ALLOCATION_BYTES = 128  # An SM allocates SMEM in multiples of this.


def shared_bytes(scratch: object) -> int:
    """The SMEM that the compiler allocates for a kernel's scratch, and for TMEM's address."""
    total, barriers, address = _STATIC_BYTES, 0, 0
    for x in jax.tree.leaves(scratch):
        if isinstance(x, plgpu.Barrier):
            barriers += int(np.prod(x.num_barriers)) * _BARRIER_BYTES
        elif x.memory_space == plgpu.TMEM:
            address = _BARRIER_BYTES  # All TMEM is one allocation.
        else:
            members = getattr(x, "refs", [x])  # Of a union.
            size = max(math.prod(m.shape) * jnp.dtype(m.dtype).itemsize for m in members)
            total += round_up(size, _SHARED_ALIGNMENT)
    return total + barriers + address


def blocks_in_smem(gpu: Gpu, block_bytes: int) -> int:
    """How many thread blocks fit an SM's SMEM, if `shared_bytes` of each is `block_bytes`."""
    block = round_up(block_bytes + _DRIVER_BYTES, _ALLOCATION_BYTES)
    return (gpu.smem_bytes + _DRIVER_BYTES) // block


def launch[I, R, S](
    gpu: Gpu,
    name: str,
    body: Callable[[I, R, S], None],
    arguments: tuple[I, R, S],
    scheduler: Scheduler,
    *,
    warpgroups: int,
    approximate: bool,
) -> R:
    """Runs `body(inputs, outputs, scratch)` on references, and returns the outputs.

    A leaf of `outputs` is either a `ShapeDtypeStruct`, or an array that the kernel updates.
    """
    if scheduler.items > _MAX_ITEMS:
        raise UnsupportedError(
            f"a kernel takes at most {_MAX_ITEMS} work items, got {scheduler.items}; "
            "split the batch"
        )
    inputs, outputs, scratch = arguments
    is_new = lambda x: isinstance(x, jax.ShapeDtypeStruct)
    new = jax.tree.map(lambda x: x if is_new(x) else None, outputs)
    updated = jax.tree.map(lambda x: None if is_new(x) else x, outputs)

    def join(a: R, b: R) -> R:
        return jax.tree.map(lambda x, y: y if x is None else x, a, b, is_leaf=lambda x: x is None)

    def kernel(inputs: I, updated: R, outputs: R, scratch: S) -> None:
        body(inputs, join(outputs, updated), scratch)

    make: Callable[..., Any] = plgpu.kernel
    if gpu.interpret:
        from maskattn.pallas import interpreter  # It imports JAX's internals, so only on request.

        make = interpreter.kernel
    threads = {"num_threads": warpgroups, "thread_name": THREAD_AXIS} if warpgroups > 1 else {}
    call = make(
        kernel,
        out_type=(new,),
        scratch_types=(scratch,),
        grid=(scheduler.blocks,),
        grid_names=(BLOCK_AXIS,),
        # No reduction crosses warps, so none needs scratch.
        compiler_params=plgpu.CompilerParams(approx_math=approximate, reduction_scratch_bytes=0),
        kernel_name=f"maskattn_{name}_{gpu.family}",
        **threads,
    )
    if not jax.tree.leaves(updated):
        return call(inputs, updated)[0]

    # Not `jax.new_ref`, which JAX cannot discharge from under a custom derivative rule.
    def with_references(references: tuple[R, R]) -> None:
        (made,) = call(inputs, references[1])
        jax.tree.map(lambda ref, x: ref.set(x), references[0], made)

    empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), new)
    return join(*pl.run_state(with_references)((empty, updated)))
