"""Checks of array values: a bad concrete value raises; a traced one gives NaN or fails `checkify`.

`checkify.debug_check` would give every caller's program an effect, which takes `jit` off its fast
dispatch path. So the check is a primitive with no effect, which lowers to the identity.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from maskattn._base import checks, compat
from maskattn._base.checks import AnyArray


def raise_or_flag[T: AnyArray](bad: T, message: Callable[..., str], *values: Any) -> T:
    """Raises `ValueError(message(index, *entries))` at the first True of a concrete `bad`.

    `entries` are the `values` at `index`. `message` may only format its arguments, as it also makes
    `checkify`'s template. A traced `bad` is returned, for the caller to turn into NaN.
    """
    if (known := checks.concrete(bad)) is not None:
        if known.any():
            index = [int(n) for n in np.unravel_index(known.argmax(), known.shape)]
            entries = (np.broadcast_to(x, known.shape)[*index] for x in values)
            raise ValueError(message(index, *entries))
        return bad
    fields = [_Placeholder(n) for n in range(bad.ndim + len(values))]
    template = message(fields[: bad.ndim], *fields[bad.ndim :])
    values = tuple(lax.stop_gradient(jnp.broadcast_to(x, bad.shape)) for x in values)
    return _fault_p.bind(bad, *values, template=template, rank=bad.ndim)


class _Placeholder(int):
    """Prints as a `str.format` field: `{0}`, `{1}` and so on."""

    def __repr__(self) -> str:
        return f"{{{int(self)}}}"


def _checkify(bad: jax.Array, *values: jax.Array, template: str, rank: int) -> list[jax.Array]:
    """Finds the first bad entry by reductions, which work however `bad` is sharded."""
    first, index = bad, []
    for axis in range(bad.ndim):
        iota = lax.broadcasted_iota(jnp.int32, bad.shape, axis)
        index.append(jnp.where(first, iota, checks.INT32.max).min(initial=checks.INT32.max))
        first &= iota == index[-1]
    entries = (jnp.where(first, x, jnp.zeros((), x.dtype)).sum(dtype=x.dtype) for x in values)
    checkify.check(~bad.any(), template, *index[bad.ndim - rank :], *entries)  # Skip vmap's axes.
    return [bad]


def _vmap_rule(
    axis: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    if axes[0] is None:
        firsts = (x if at is None else x.take(0, at) for x, at in zip(operands, axes, strict=True))
        return _fault_p.bind(*firsts, **params), None
    move = functools.partial(batching.bdim_at_front, size=axis.size)
    return _fault_p.bind(*map(move, operands, axes), **params), 0


_fault_p = Primitive("maskattn_fault")
_fault_p.def_abstract_eval(lambda bad, *_, **params: bad)
_fault_p.def_impl(lambda bad, *_, **params: bad)
mlir.register_lowering(_fault_p, lambda _, bad, *values, **params: [bad])
batching.fancy_primitive_batchers[_fault_p] = _vmap_rule
compat.under_checkify(_fault_p, _checkify)
