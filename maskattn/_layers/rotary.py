"""Rotary position embedding (RoPE). It needs no Flax."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._cache import storage


def rotary(
    frequencies: ArrayLike | Sequence[float], *, interleaved: bool = False, gain: float = 1.0
) -> Callable[[ArrayLike, ArrayLike], jax.Array]:
    """Makes a rotary position embedding (RoPE), for a layer's `rope=` or to call yourself.

    It rotates the first `2 * F` features of each head, pair `f` by `position * frequencies[f]`
    radians, and leaves the others alone. It computes in float32, or float64 for float64 inputs.

    Args:
      frequencies: `[F]`, not traced, such as `10_000.0 ** -(np.arange(0, D, 2) / D)`.
      interleaved: Pairs features `2f` and `2f + 1`, as GPT-J does. By default a pair is `f` and
        `f + F`, as in the Llama, Qwen and Gemma checkpoints of `transformers`.
      gain: Multiplies the rotated features, as YaRN's attention factor does.

    Returns:
      `rope(x, positions)`, for `x [..., T, heads, D]` and `positions [..., T]`, with the shape and
      dtype of `x`. It hashes, compares by value, pickles, and adds nothing to a layer's state.
    """
    values = checks.concrete(checks.array("frequencies", frequencies))
    if values is None:
        raise TypeError("frequencies must not be a traced value. Compute them with NumPy.")
    if values.ndim != 1 or values.size == 0 or values.dtype == bool or np.iscomplexobj(values):
        raise ValueError(
            "frequencies must be a non-empty vector of real numbers, one for each pair of features,"
            f" but got {values.dtype}{list(values.shape)}."
        )
    return Rotary(
        tuple(checks.static_float("frequencies", float(value)) for value in values),
        checks.static_bool("interleaved", interleaved),
        checks.static_float("gain", gain),
    )


@dataclasses.dataclass(frozen=True)
class Rotary:
    """What `rotary` returns. Pickled layers name this class and its fields."""

    frequencies: tuple[float, ...]
    interleaved: bool
    gain: float

    def __call__(self, x: ArrayLike, positions: ArrayLike) -> jax.Array:
        x, positions = checks.floats("x", x), checks.array("positions", positions)
        pairs = len(self.frequencies)
        if x.ndim < 3 or x.shape[-1] < 2 * pairs:
            raise ValueError(
                f"rotary has {pairs} frequencies, one for each pair of features, so x must be"
                f" [..., T, heads, D] with D >= {2 * pairs}, but got {x.shape}."
            )
        if positions.dtype == bool or jnp.iscomplexobj(positions):
            raise TypeError(f"positions must be real numbers, but got {positions.dtype}.")
        if not checks.broadcasts(positions.shape, x.shape[:-2]):
            raise ValueError(
                f"rotary takes one position per token, {x.shape[:-2]}, but got {positions.shape}."
                " For several axes of position, apply one rotary to each positions[..., axis]."
            )
        dtype = x.dtype if x.dtype == jnp.float64 else jnp.dtype(jnp.float32)
        positions = jnp.asarray(positions.astype(dtype))
        positions = positions.reshape((1,) * (x.ndim - 2 - positions.ndim) + positions.shape)
        frequencies = np.asarray(self.frequencies, dtype).reshape((1,) * (x.ndim - 1) + (pairs,))
        angles = positions[..., None, None] * frequencies
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)

        head = x[..., : 2 * pairs].astype(dtype)
        axis = -1 if self.interleaved else -2  # Runs over a pair's two features.
        pair_shape = (pairs, 2) if self.interleaved else (2, pairs)
        real, imag = jnp.unstack(head.reshape(*x.shape[:-1], *pair_shape), axis=axis)
        rotated = jnp.stack([real * cos - imag * sin, imag * cos + real * sin], axis)
        rotated = rotated.reshape(head.shape).astype(x.dtype)
        return jnp.concatenate([rotated, x[..., 2 * pairs :]], -1)


def adapt_nnx_rope(rope: Callable[..., jax.Array]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Maps an `nnx.RoPE`, which takes `[T, D]` and `[T]`, over the batch and the heads."""

    def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
        if positions.shape != x.shape[:-2]:
            raise ValueError(
                f"nnx.RoPE takes one position per token, {x.shape[:-2]}, but input_positions has"
                f" shape {positions.shape}. For several axes, pass your own function as rope=."
            )
        over_heads = jax.vmap(lambda x, at: rope(x, at), in_axes=(1, None), out_axes=1)
        over_batch = storage.vmap_leading(over_heads, positions.ndim - 1)
        return over_batch(x, storage.shard_like(positions, x))

    return rotate
