"""The token order that gives each device of a ring the same work under a causal mask."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maskattn._base import checks
from maskattn._problem.coordinates import TokenRuns


def zigzag[T](x: T, num_shards: int, axis: int = 1) -> T:
    """Reorders a whole sequence's tokens for `ring_attention(..., order="zigzag")`.

    The sequence is cut into `2 * num_shards` chunks, and shard `i` gets the `i`-th and the `i`-th
    from the end. Reorder token ids, targets and positions, before the model: that is far cheaper
    than reordering activations. A NumPy array stays one, so a data loader can do it.

    Args:
      x: An array, or a pytree of arrays.
      num_shards: How many devices the sequence will be sharded over.
      axis: The sequence axis, whose length must be a multiple of `2 * num_shards`.
    """
    return _reorder(x, _chunk_order(num_shards), axis)


def unzigzag[T](x: T, num_shards: int, axis: int = 1) -> T:
    """Undoes `zigzag`, and takes the same arguments."""
    return _reorder(x, np.argsort(_chunk_order(num_shards)), axis)


def _chunk_order(num_shards: int) -> np.ndarray:
    shards = np.arange(checks.static_int("num_shards", num_shards, low=1))
    runs = TokenRuns.of(shards, num_shards, 2, zigzag=True)  # type: ignore[arg-type]
    return np.stack(runs.starts, axis=1).ravel()


def _reorder[T](tree: T, chunks: np.ndarray, axis: int) -> T:
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
        raise TypeError(f"axis must be a Python int, got {axis!r}")

    def reorder(x: Any) -> Any:
        x = checks.array("x", x)
        if not -x.ndim <= axis < x.ndim or x.shape[axis] % len(chunks):
            raise ValueError(
                f"x must have an axis {axis} whose length is a multiple of 2 * num_shards = "
                f"{len(chunks)}, got shape {x.shape}"
            )
        if isinstance(x, np.ndarray) or (sharding := jax.typeof(x).sharding).spec[axis] is None:
            return move_chunks(x)
        axes = sharding.mesh.explicit_axes  # Tokens change devices, but the sharding is kept.
        return jax.sharding.auto_axes(move_chunks, axes=axes, out_sharding=sharding)(x)

    def move_chunks(x: Any) -> Any:
        numpy: Any = np if isinstance(x, np.ndarray) else jnp
        pieces = numpy.split(x, len(chunks), axis)
        return numpy.concatenate([pieces[i] for i in chunks], axis)

    return jax.tree.map(reorder, tree)
