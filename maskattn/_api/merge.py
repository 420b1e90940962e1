"""Joins attention over disjoint sets of keys."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._base import checks, compat
from maskattn._math.merge import merge_stacked


def merge_attention(outputs: ArrayLike, lses: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Joins the results of attention over disjoint sets of keys. It is differentiable.

    A part whose log-sum-exp is `-inf` adds exactly nothing, whatever its output holds. Pass `sinks`
    to one of the parts only. The result is exact for the log-sum-exps given. Parts whose largest
    scores are both huge and tied are weighted only as finely as float32 holds those.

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
    stacked, logits = checks.floats("outputs", outputs), checks.floats("lses", lses)
    if stacked.ndim < 2 or stacked.shape[:-1] != logits.shape or stacked.shape[0] == 0:
        raise ValueError(
            "outputs must be [parts, ..., features] and lses [parts, ...], with at least one part, "
            f"got {stacked.shape} and {logits.shape}"
        )
    for name, x in ("outputs", stacked), ("lses", logits):
        if x.dtype.itemsize < 2:
            raise TypeError(f"{name} must have at least 16 bits, got {x.dtype}; cast it yourself")
    with compat.standard_settings():
        dtype = jnp.result_type(stacked.dtype, logits.dtype, jnp.float32)
        output, lse = merge_stacked(stacked, logits.astype(dtype))
        return output.astype(stacked.dtype), lse
