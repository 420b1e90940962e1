"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn import _checks, _guard, _settings
from maskattn._softmax import Base, Softmax


def merge_attention(outputs: ArrayLike, lses: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Joins the results of attention over disjoint sets of keys. It is differentiable.

    A part whose log-sum-exp is `-inf` adds exactly nothing, whatever its output holds. Pass `sinks`
    to one of the parts only.

    Args:
      outputs: `[parts, ..., T, N, Dv]`: the parts' outputs, stacked.
      lses: `[parts, ..., T, N]`: their log-sum-exps, from `return_residual=True`.

    Returns:
      The output and the log-sum-exp of attention over all the keys.
    """
    if isinstance(outputs, list | tuple):
        dtypes = [str(part.dtype) for part in outputs if hasattr(part, "dtype")]
        if len(set(dtypes)) > 1:
            raise TypeError(f"outputs must have one dtype, got {dtypes}; cast them yourself")
    stacked, logits = _checks.floats("outputs", outputs), _checks.floats("lses", lses)
    if stacked.ndim < 2 or stacked.shape[:-1] != logits.shape or stacked.shape[0] == 0:
        raise ValueError(
            "outputs must be [parts, ..., features] and lses [parts, ...], with at least one part, "
            f"got {stacked.shape} and {logits.shape}"
        )
    for name, x in ("outputs", stacked), ("lses", logits):
        if x.dtype.itemsize < 2:
            raise TypeError(f"{name} must have at least 16 bits, got {x.dtype}; cast it yourself")
    with _settings.standard():
        return merge(stacked, logits)


def merge(outputs: jax.Array, lses: jax.Array, sink: Any = None) -> tuple[jax.Array, jax.Array]:
    """A softmax over the parts. A `sink` joins the output's denominator, but not the lse."""
    dtype = jnp.result_type(outputs.dtype, lses.dtype, jnp.float32)
    logits = jnp.moveaxis(lses.astype(dtype), 0, -1)
    start = Softmax.start(jnp.zeros(lses.shape[1:], dtype), Base())
    softmax, weights, _ = start.update(logits, autodiff=True)
    empty = _guard.is_empty(lses)
    parts = jnp.where(empty[..., None], 0, outputs).astype(dtype)
    weighted = (jnp.moveaxis(weights, -1, 0)[..., None] * parts).sum(0)
    # Where all parts are empty, a total of 1 keeps the derivatives of 1 / x and log(x) finite.
    nothing = empty.all(0)
    safe = Softmax(softmax.maximum, jnp.where(nothing, 1, softmax.total), Base())
    output = jnp.where(nothing[..., None], 0, safe.finish(weighted, sink))
    return output.astype(outputs.dtype), jnp.where(nothing, -jnp.inf, safe.log_sum_exp())
