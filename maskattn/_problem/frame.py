"""The shape of one call, and how a caller's arrays become operands, as `records` defines them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._base.checks import AnyArray
from maskattn._problem.coordinates import MAX_LENGTH, MAX_OFFSET, Coordinates

# With these two limits, the number of every sequence, head and row of tiles fits int32.
MAX_HEADS = 2**30
MAX_ROWS = 2**37


@dataclasses.dataclass(frozen=True)
class Frame:
    """The sizes of a call, and where its queries sit among the keys."""

    batch_shape: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    query_offset: ArrayLike | None = None

    def __post_init__(self) -> None:
        for name, length in ("query", self.queries), ("key", self.keys):
            if not checks.is_symbolic(length) and length > MAX_LENGTH:
                raise ValueError(f"{name} length must be at most {MAX_LENGTH}, got {length}")
        for what, count, limit in (
            ("batch x heads", self.batch * self.heads, MAX_HEADS),
            ("batch x heads x length", self.batch * self.heads * self.queries, MAX_ROWS),
        ):
            if not checks.is_symbolic(count) and count > limit:
                raise ValueError(f"query's {what} must be at most {limit}, got {count}")
        if self.query_offset is not None:
            offset = checks.int32s("query_offset", self.query_offset, -MAX_OFFSET, MAX_OFFSET)
            self._batch_axes("query_offset", offset, 0)
            object.__setattr__(self, "query_offset", offset)

    @property
    def batch(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def rows(self) -> int:
        """How many of the queries the operands hold: fewer than all only in a ring."""
        return self.queries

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
        checks.warn(f"{message} Taking 0, as jax.nn does.")

    def coordinates(self) -> Coordinates:
        offset = self.query_offset
        if offset is None or (isinstance(offset, np.ndarray) and not offset.any()):
            return Coordinates(None, is_aligned=self.queries == self.keys)
        return Coordinates(self.per_batch("query_offset", offset), is_aligned=False)  # type: ignore[arg-type]

    def own_queries(self, x: jax.Array) -> jax.Array:
        """The `rows` of an operand that has all queries."""
        return x

    def query_slots(self) -> jax.Array:
        return self.own_queries(self._per_slot(self.queries).mT)

    def query_positions(self) -> jax.Array:
        return self.coordinates().query_position(self.query_slots())

    def key_positions(self) -> jax.Array:
        return self._per_slot(self.keys)

    def per_batch(self, name: str, x: AnyArray) -> jax.Array:
        """A scalar or a per-batch array as an operand."""
        return self._batch_axes(name, x, 0)[..., None, None, None]

    def per_head(self, x: jax.Array) -> jax.Array:
        """A scalar, `[N]` or `[..., N]` as an operand."""
        return x.reshape(*_with_rank(x.shape, len(self.batch_shape) + 1), 1, 1)

    def per_query(self, name: str, x: AnyArray) -> jax.Array:
        """`[..., T]` as an operand."""
        return self._per_token(name, x, self.rows)[..., None, :, None]

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        """`[..., S]` as an operand."""
        return self._per_token(name, x, self.keys)[..., None, None, :]

    def per_pair(self, name: str, x: AnyArray) -> jax.Array:
        """An array that broadcasts to `[..., N, T, S]` as an operand."""
        full = (*self.batch_shape, self.heads, self.rows, self.keys)
        shape = _with_rank(x.shape, len(full))
        if not checks.broadcasts(shape, full):
            is_padding = x.dtype == bool and x.shape == (*self.batch_shape, self.keys)
            hint = "; for one flag a key, use masks.padding(key=...)" if is_padding else ""
            raise ValueError(
                f"{name} must broadcast to [..., heads, queries, keys] = {full}, got shape "
                f"{x.shape}{hint}"
            )
        return jnp.asarray(x).reshape(shape)

    def _per_slot(self, count: int) -> jax.Array:
        return jnp.expand_dims(jnp.arange(count, dtype=jnp.int32), range(len(self.batch_shape) + 2))

    def _per_token(self, name: str, x: AnyArray, length: int) -> jax.Array:
        if x.shape[-1:] != (length,):
            raise ValueError(f"{name} must have shape {(*self.batch_shape, length)}, got {x.shape}")
        return self._batch_axes(name, x, 1)

    def _batch_axes(self, name: str, x: AnyArray, trailing: int) -> jax.Array:
        """Checks that `x` has none or all of the batch axes before its `trailing` own axes."""
        given, rest = x.shape[: x.ndim - trailing], x.shape[x.ndim - trailing :]
        shape = _with_rank(given, len(self.batch_shape))
        if 0 < len(given) < len(shape) or not checks.broadcasts(shape, self.batch_shape):
            raise ValueError(
                f"{name} must have shape {self.batch_shape + rest}, where a batch axis may also "
                f"have size 1, got {x.shape}"
            )
        return jnp.asarray(x).reshape(shape + rest)


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Adds or drops leading axes of size 1."""
    while len(shape) > rank and shape[0] == 1:
        shape = shape[1:]
    return (1,) * (rank - len(shape)) + shape
