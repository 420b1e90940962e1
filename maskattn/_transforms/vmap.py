"""`vmap` of a backend: the mapped axis becomes one more batch axis, so there is one launch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maskattn._base import compat


def over_batch_axes[T](fn: Callable[..., T], vmaps: int = 0) -> Callable[..., T]:
    """`fn(vmaps, *trees)` with a `vmap` rule. `vmaps` counts the batch axes that the rule adds.

    An array that is not mapped has size 1 on the new axis, and so is never copied.
    """
    run = jax.custom_batching.custom_vmap(compat.standard_settings()(functools.partial(fn, vmaps)))

    @run.def_vmap
    def vmap_rule(size: int, mapped: list[Any], *trees: Any) -> tuple[T, Any]:
        if size == 0:
            single = lambda x, m: jax.ShapeDtypeStruct(x.shape[1:] if m else x.shape, x.dtype)
            types = jax.eval_shape(run, *jax.tree.map(single, trees, tuple(mapped)))
            results = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        else:
            trees = jax.tree.map(lambda x, m: x if m else x[None], trees, tuple(mapped))
            results = over_batch_axes(fn, vmaps + 1)(*trees)
        return results, jax.tree.map(lambda _: True, results)

    return run
