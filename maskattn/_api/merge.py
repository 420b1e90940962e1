"""`merge_attention`: the split-KV combine step, as a public function."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._base import checks, compat
from maskattn._math.merge import merge_stacked


def merge_attention(outputs: ArrayLike, lses: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Merges the results of attention over disjoint sets of keys, by their log-sum-exps.

    It is differentiable. A split whose log-sum-exp is `-inf` adds exactly nothing, whatever its
    output holds. Pass `sinks` to one split only. The result is exact for the log-sum-exps given,
    so splits whose largest scores are huge and tied are weighted only to float32's resolution.

    Args:
      outputs: `[splits, ..., T, N, Dv]`: the splits' outputs, stacked.
      lses: `[splits, ..., T, N]`: their log-sum-exps, from `return_residual=True`.

    Returns:
      The output and the log-sum-exp of attention over all the keys.
    """
    if isinstance(outputs, list | tuple):
        dtypes = [str(x.dtype) for x in outputs if hasattr(x, "dtype")]
        if len(set(dtypes)) > 1:
            raise TypeError(f"outputs must have one dtype, got {dtypes}; cast them yourself")
    stacked, logits = checks.floats("outputs", outputs), checks.floats("lses", lses)
    if stacked.ndim < 2 or stacked.shape[:-1] != logits.shape or stacked.shape[0] == 0:
        raise ValueError(
            "outputs must be [splits, ..., features] and lses [splits, ...], with at least one "
            f"split, got {stacked.shape} and {logits.shape}"
        )
    for name, x in ("outputs", stacked), ("lses", logits):
        if x.dtype.itemsize < 2:
            raise TypeError(f"{name} must have at least 16 bits, got {x.dtype}; cast it yourself")
    with compat.standard_settings():
        dtype = jnp.result_type(stacked.dtype, logits.dtype, jnp.float32)
        output, lse = merge_stacked(stacked, logits.astype(dtype))
        return output.astype(stacked.dtype), lse
