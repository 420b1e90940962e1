"""The shape of one call, and how a caller's arrays become operands.

An *operand* is any array beside Q, K and V. It has four axes, `[batch, head, query, key]`, each of
full size or 1, and the caller's batch axes are flattened into one. So one rule serves to read,
pad, batch and shard them all.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import _checks
from maskattn._checks import AnyArray

# With these two limits, every position and every difference of positions fits int32.
MAX_LENGTH = 2**29
MAX_OFFSET = 2**30
# With these two, so does the number of every sequence, head and row of tiles.
MAX_HEADS = 2**30
MAX_ROWS = 2**37


@dataclasses.dataclass(frozen=True)
class Frame:
    """The sizes of a call, and where its queries sit among the keys."""

    batch_shape: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    query_offset: Any = None
    # Batch axes that go first when flattening. A bias that has only some of the batch axes names
    # them here: flat row `b` then reads its row `b // repeats`, and the bias is never repeated.
    leading_axes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name, length in ("query", self.queries), ("key", self.keys):
            if not _checks.is_symbolic(length) and length > MAX_LENGTH:
                raise ValueError(f"{name} length must be at most {MAX_LENGTH}, got {length}")
        for what, count, limit in (
            ("batch x heads", self.batch * self.heads, MAX_HEADS),
            ("batch x heads x length", self.batch * self.heads * self.queries, MAX_ROWS),
        ):
            if not _checks.is_symbolic(count) and count > limit:
                raise ValueError(f"query's {what} must be at most {limit}, got {count}")
        if self.query_offset is not None:
            offset = _checks.int32s("query_offset", self.query_offset, -MAX_OFFSET, MAX_OFFSET)
            self._batch_axes("query_offset", offset, 0)
            object.__setattr__(self, "query_offset", offset)

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def flat_order(self) -> list[int]:
        """The batch axes, in the order in which `flatten` joins them."""
        return sorted(range(len(self.batch_shape)), key=lambda a: a not in self.leading_axes)

    @property
    def flat_shape(self) -> tuple[int, ...]:
        return tuple(self.batch_shape[axis] for axis in self.flat_order)

    @property
    def rows(self) -> int:
        """How many of the queries the operands hold: fewer than all only in a ring."""
        return self.queries

    @property
    def is_aligned(self) -> bool:
        """Whether it is known now that query `t` sits on key `t`, for every query and key."""
        offset = self.query_offset
        at_zero = offset is None or (isinstance(offset, np.ndarray) and not offset.any())
        return at_zero and self.queries == self.keys

    @property
    def is_ambiguous(self) -> bool:
        """Whether nothing says where the queries sit among the keys."""
        return self.query_offset is None and self.queries != self.keys

    def require_alignment(self, feature: str, *, only_warn: bool = False) -> None:
        """Refuses to guess silently where the queries sit."""
        if not self.is_ambiguous:
            return
        message = (
            f"{feature} is ambiguous with {self.queries} queries and {self.keys} keys. Pass "
            "query_offset=0 to align the first query with the first key, or "
            f"query_offset={self.keys - self.queries} to align the last with the last."
        )
        if not only_warn:
            raise ValueError(message)
        _checks.warn(f"{message} Taking 0, as jax.nn does.")

    def offset(self) -> jax.Array:
        offset = np.int32(0) if self.query_offset is None else self.query_offset
        return jnp.clip(self.per_batch("query_offset", offset), -MAX_OFFSET, MAX_OFFSET)

    def query_slots(self) -> jax.Array:
        return jnp.arange(self.queries, dtype=jnp.int32).reshape(1, 1, self.queries, 1)

    def query_positions(self) -> jax.Array:
        return self.query_slots() + self.offset()

    def key_positions(self) -> jax.Array:
        return jnp.arange(self.keys, dtype=jnp.int32).reshape(1, 1, 1, self.keys)

    def per_batch(self, name: str, x: Any) -> jax.Array:
        """A scalar or a per-batch array as an operand."""
        return self.flatten(self._batch_axes(name, x, 0))[:, None, None, None]

    def per_query(self, name: str, x: AnyArray) -> jax.Array:
        """`[..., T]` as an operand."""
        return self._per_token(name, x, self.rows)[:, None, :, None]

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        """`[..., S]` as an operand."""
        return self._per_token(name, x, self.keys)[:, None, None, :]

    def per_pair(self, name: str, x: AnyArray) -> jax.Array:
        """An array that broadcasts to `[..., N, T, S]` as an operand."""
        return self.flatten(self.align_pairs(name, x))

    def align_pairs(self, name: str, x: AnyArray) -> AnyArray:
        """Gives `x` every axis of `[..., N, T, S]`, each of full size or 1."""
        full = (*self.batch_shape, self.heads, self.rows, self.keys)
        shape = _with_rank(x.shape, len(full))
        if not _broadcasts(shape, full):
            is_padding = x.dtype == bool and x.shape == (*self.batch_shape, self.keys)
            hint = "; for one flag a key, use masks.padding(key=...)" if is_padding else ""
            raise ValueError(
                f"{name} must broadcast to [..., heads, queries, keys] = {full}, got shape "
                f"{x.shape}{hint}"
            )
        return x.reshape(shape)

    def flatten(self, x: AnyArray, *, keep_partial: bool = False) -> jax.Array:
        """Joins the batch axes of `x` into one. If all have size 1, so does the result."""
        rank = len(self.batch_shape)
        x, rest = jnp.asarray(x), x.shape[rank:]
        if not keep_partial and any(size != 1 for size in x.shape[:rank]):
            x = jnp.broadcast_to(x, self.batch_shape + rest)
        x = jnp.moveaxis(x, self.leading_axes, tuple(range(len(self.leading_axes))))
        return x.reshape(math.prod(x.shape[:rank]), *rest)

    def unflatten(self, x: jax.Array) -> jax.Array:
        """Undoes `flatten` on an array with a full batch axis."""
        x = x.reshape(self.flat_shape + x.shape[1:])
        return jnp.moveaxis(x, tuple(range(len(self.batch_shape))), self.flat_order)

    def results(self, output: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A backend's results as the caller gets them: `[..., T, N, Dv]` and `[..., T, N]`."""
        return self.unflatten(output), self.unflatten(lse.swapaxes(1, 2))

    def _per_token(self, name: str, x: AnyArray, length: int) -> jax.Array:
        if x.shape[-1:] != (length,):
            raise ValueError(f"{name} must have shape {(*self.batch_shape, length)}, got {x.shape}")
        return self.flatten(self._batch_axes(name, x, 1))

    def _batch_axes(self, name: str, x: AnyArray, trailing: int) -> AnyArray:
        """Checks that `x` has none or all of the batch axes before its `trailing` own axes."""
        given, rest = x.shape[: x.ndim - trailing], x.shape[x.ndim - trailing :]
        shape = _with_rank(given, len(self.batch_shape))
        if 0 < len(given) < len(shape) or not _broadcasts(shape, self.batch_shape):
            raise ValueError(
                f"{name} must have shape {self.batch_shape + rest}, where a batch axis may also "
                f"have size 1, got {x.shape}"
            )
        return x.reshape(shape + rest)


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Adds or drops leading axes of size 1."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return (1,) * (rank - len(shape)) + shape


def _broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    return len(shape) == len(full) and all(a in (1, b) for a, b in zip(shape, full, strict=True))
