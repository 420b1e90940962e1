"""The grid of a kernel, its shared memory, and the one place where kernels are launched."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._tile import Index, round_up
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.pipeline import THREAD_AXIS

_BLOCK_AXIS = "block"
_MAX_BLOCKS = 2**31 - 1
_SHARED_ALIGNMENT = 1024
_BARRIER_BYTES = 8
_STATIC_BYTES = 16  # That every kernel has, and that count towards the card's limit.
# What the blocks that run together may stream. It leaves room in an A100's 40 MiB of L2.
_L2_BYTES = 24 * 2**20


def divide(index: Index, size: int) -> tuple[Index, Index]:
    """`divmod` of an index that is not negative."""
    if size == 1:
        return index, 0
    wide, divisor = jnp.asarray(index).astype(jnp.uint32), jnp.uint32(size)
    return lax.div(wide, divisor).astype(jnp.int32), lax.rem(wide, divisor).astype(jnp.int32)


def largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(max(1, min(n, limit)), 0, -1) if n % d == 0)


class Blocks(NamedTuple):
    """One block for each row of tiles, head and batch entry, in the order in which they start.

    Heads go in sections whose streamed arrays, `bytes_a_head` each, fit L2 together. A section
    starts row 0 of all its heads, then row 1, so that callers can put the longest rows first.
    """

    batch: int
    heads: int
    rows: int
    bytes_a_head: int

    @property
    def total(self) -> int:
        return self.batch * self.heads * self.rows

    def here(self) -> tuple[Index, Index, Index]:
        """The running block's batch entry, head and row."""
        together = largest_divisor(self.batch * self.heads, _L2_BYTES // self.bytes_a_head)
        rest, member = divide(lax.axis_index(_BLOCK_AXIS), together)
        section, row = divide(rest, self.rows)
        return *divide(section * together + member, self.heads), row


def shared_bytes(scratch: Any) -> int:
    """What the compiler allocates for a kernel's scratch."""
    total, barriers = _STATIC_BYTES, 0
    for x in jax.tree.leaves(scratch):
        if isinstance(x, plgpu.Barrier):
            barriers += int(np.prod(x.num_barriers)) * _BARRIER_BYTES
        else:
            total += round_up(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize, _SHARED_ALIGNMENT)
    return total + barriers


def launch[T](
    gpu: Gpu,
    name: str,
    body: Callable[[Any, T, Any], None],
    inputs: Any,
    results: T,
    scratch: Any,
    blocks: Blocks,
    workers: int,
    approximate: bool,
) -> T:
    """Runs `body(inputs, results, scratch)` on references, and returns the results.

    A leaf of `results` is either a `ShapeDtypeStruct`, or an array that the kernel updates.
    """
    if blocks.total > _MAX_BLOCKS:
        raise UnsupportedError(
            f"a kernel can have at most {_MAX_BLOCKS} blocks, and this call needs {blocks.total}; "
            "split the batch"
        )
    is_new = lambda x: isinstance(x, jax.ShapeDtypeStruct)
    new = jax.tree.map(lambda x: x if is_new(x) else None, results)
    updated = jax.tree.map(lambda x: None if is_new(x) else x, results)

    def join(a: Any, b: Any) -> Any:
        return jax.tree.map(lambda x, y: y if x is None else x, a, b, is_leaf=lambda x: x is None)

    def kernel(inputs: Any, updated: Any, results: Any, scratch: Any) -> None:
        body(inputs, join(results, updated), scratch)

    make: Callable[..., Any] = plgpu.kernel
    if gpu.interpret:
        from maskattn.pallas import interpreter  # It imports JAX's internals, so only on request.

        make = interpreter.kernel
    threads = {"num_threads": workers + 1, "thread_name": THREAD_AXIS} if workers > 1 else {}
    call = make(
        kernel,
        out_type=(new,),
        scratch_types=(scratch,),
        grid=(blocks.total,),
        grid_names=(_BLOCK_AXIS,),
        # No reduction crosses warps, so none needs scratch.
        compiler_params=plgpu.CompilerParams(approx_math=approximate, reduction_scratch_bytes=0),
        kernel_name=f"maskattn_{name}_{gpu.family}",
        **threads,
    )
    if not jax.tree.leaves(updated):
        return call(inputs, updated)[0]

    # Not `jax.new_ref`, which JAX cannot discharge from under a custom derivative rule.
    def with_references(references: Any) -> None:
        (made,) = call(inputs, references[1])
        jax.tree.map(lambda ref, x: ref.set(x), references[0], made)

    room = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), new)
    return join(*pl.run_state(with_references)((room, updated)))
