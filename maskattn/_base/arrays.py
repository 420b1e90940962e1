"""Small operations on sizes, indices and arrays."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

WORD_BITS = 32  # Keys in one word of a bit-packed mask.

type Index = int | jax.Array
type Shape = tuple[int, ...]


def cdiv(n: int, d: int) -> int:
    """Ceiling division, in a form that JAX can prove positive for a symbolic `n`."""
    return (n - 1) // d + 1


def round_up(n: int, multiple: int) -> int:
    return cdiv(n, multiple) * multiple


def divisors(n: int, limit: int) -> list[int]:
    """The divisors of `n` up to `limit`, largest first. 1 is always included."""
    found = {d for low in range(1, math.isqrt(n) + 1) if n % low == 0 for d in (low, n // low)}
    return sorted((d for d in found if d <= max(limit, 1)), reverse=True)


def udivmod(index: Index, size: int) -> tuple[Index, Index]:
    """Unsigned `divmod`, which takes fewer instructions. `index` must not be negative."""
    if size == 1:
        return index, 0
    if isinstance(index, int):
        return divmod(index, size)
    wide, divisor = index.astype(jnp.uint32), jnp.uint32(size)
    return lax.div(wide, divisor).astype(jnp.int32), lax.rem(wide, divisor).astype(jnp.int32)


def unravel(index: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """`jnp.unravel_index` for kernels. `index` must be in range."""
    if len(shape) < 2:
        return (index,) * len(shape)
    rest, last = udivmod(index, shape[-1])
    return *unravel(rest, shape[:-1]), last


def broadcast_index(index: Sequence[Index], shape: Sequence[int]) -> tuple[Index, ...]:
    """`index` into the leading axes of `shape`, with 0 on each broadcast axis (of size 1)."""
    return tuple(at if size != 1 else 0 for at, size in zip(index, shape))


def negate(x: jax.Array) -> jax.Array:
    """`~x`, which Mosaic GPU cannot lower for booleans."""
    return x ^ True


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> jax.Array:
    """`jnp.where`. Mosaic GPU does not broadcast a scalar condition by itself."""
    shape = jnp.broadcast_shapes(*map(jnp.shape, (condition, x, y)))
    return jnp.where(jnp.broadcast_to(condition, shape), x, y)


def pad_to(x: jax.Array, axis: int, size: int, fill: float | None = 0) -> jax.Array:
    """Pads the end of `axis` to `size`. `fill=None` repeats the last entry."""
    if x.shape[axis] == size:
        return x
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = 0, size - x.shape[axis], 0
    if fill is None:
        return jnp.pad(x, [width[:2] for width in widths], "edge")
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def sum_to(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Sums `x` over the axes that have size 1 in `shape`, as a broadcast's gradient does."""
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


def pack_bits(flags: jax.Array) -> jax.Array:
    """Packs the last axis: entry `s` is bit `s % WORD_BITS` of word `s // WORD_BITS`."""
    count = cdiv(flags.shape[-1], WORD_BITS)
    bits = pad_to(flags, -1, count * WORD_BITS).reshape(*flags.shape[:-1], count, WORD_BITS)
    places = lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)
    return (bits.astype(jnp.uint32) << places).sum(-1, dtype=jnp.uint32)
