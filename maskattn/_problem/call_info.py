"""The shape of one call, and how a caller's arrays become operands, as `records` defines them."""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks, faults
from maskattn._base.checks import AnyArray
from maskattn._problem.coordinates import MAX_LENGTH, MAX_OFFSET, Coordinates
from maskattn._problem.tile import Positions

# With these two limits, the number of every sequence, head and row of tiles fits int32.
MAX_HEADS = 2**30
MAX_ROWS = 2**37


class Reads(enum.Flag):
    """What a mask or score uses of a query's position `i` and a key's position `j`."""

    NOTHING = 0  # It may still address slots, through its arrays.
    ORDER = enum.auto()  # Only which of the two comes first. Padding does not change that.
    DISTANCE = enum.auto()  # Only `i - j`.
    QUERY = enum.auto()  # `i` itself.
    KEY = enum.auto()  # `j` itself.


@dataclasses.dataclass(frozen=True)
class CallInfo:
    """The sizes of a call, and where its queries sit among the keys.

    Attributes:
      positions: Set by `reading`, where padding makes positions differ from slots.
      picked: `[R]`, if only the weights of these queries are wanted.
      faults: What `require` found of traced values: operands that are True for a bad sequence.
    """

    batch_shape: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    query_offset: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    positions: Positions | None = None
    picked: jax.Array | None = None
    faults: list[jax.Array] = dataclasses.field(default_factory=list)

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

    @property
    def is_self_attention(self) -> bool:
        """Whether query `t` and key `t` are the same token."""
        return self.coordinates().is_aligned

    @property
    def keys_are_in_order(self) -> bool:
        """False only for a rolling cache that is read where it lies."""
        return True

    def require_alignment(self, feature: str) -> None:
        """Refuses to guess where the queries sit."""
        if self.is_ambiguous:
            raise ValueError(
                f"{feature} is ambiguous with {self.queries} queries and {self.keys} keys. Pass "
                "query_offset=0 to align the first query with the first key, as jax.nn does, or "
                f"query_offset={self.keys - self.queries} to align the last with the last."
            )

    def require_same_tokens(self, name: str) -> None:
        """For an array that describes queries and keys alike."""
        if self.queries != self.keys:
            raise ValueError(
                f"{name} are for self-attention, so they need as many queries as keys, got "
                f"{self.queries} and {self.keys}"
            )

    def require(
        self, name: str, x: AnyArray, holds: Callable[[Any], Any], wanted: str, axes: int = 0
    ) -> None:
        """Raises if a known entry of `x` breaks a rule. A traced one fails its sequence, with NaN.

        `x` has the batch axes, and then so many `axes` of its own.
        """
        values = x if (known := checks.concrete(x)) is None else known
        bad = faults.raise_or_flag(
            ~holds(values), lambda _, x: f"{name} must {wanted}, got {x}", values
        )
        if known is not None:
            return
        bad = bad.any(tuple(range(x.ndim))[max(x.ndim - axes, 0) :])
        bad = bad.reshape(_with_rank(bad.shape, len(self.batch_shape)))
        if checks.broadcasts(bad.shape, self.batch_shape):  # Otherwise the shape is refused next.
            self.faults.append(bad[..., None, None, None])

    def reading(self, reads: Reads, name: str) -> Self:
        """The frame for a mask or score that reads so much, with any `positions` that it needs."""
        return self

    def without_padding(self) -> "CallInfo":
        """A frame of these sizes that knows of no padding or cache, and whose faults go unread."""
        sizes = self.batch_shape, self.heads, self.queries, self.keys
        return CallInfo(*sizes, self.query_offset, picked=self.picked)

    def coordinates(self) -> Coordinates:
        offset = self.query_offset
        if offset is None or (isinstance(offset, np.ndarray) and not offset.any()):
            return Coordinates(None, is_aligned=self.queries == self.keys)
        return Coordinates(self.per_batch("query_offset", offset), is_aligned=False)  # type: ignore[arg-type]

    def local_queries(self, x: jax.Array) -> jax.Array:
        """The `rows` of an operand that has all queries."""
        return self.pick(x)

    def pick(self, x: jax.Array) -> jax.Array:
        """The `picked` rows of an operand."""
        if self.picked is None or (x.shape[-2] == 1 and self.queries != 1):
            return x
        return jnp.take(x, self.picked, -2, mode="clip")

    def query_slots(self) -> jax.Array:
        return self.local_queries(self._per_slot(self.queries).mT)

    def key_slots(self) -> jax.Array:
        rolled = self.rolled_key_slots()
        return self._per_slot(self.keys) if rolled is None else rolled

    def query_positions(self) -> jax.Array:
        if self.positions is not None:
            return self.positions.query
        return self.coordinates().query_position(self.query_slots())

    def key_positions(self) -> jax.Array:
        if self.positions is not None and self.positions.key is not None:
            return self.positions.key
        return self._per_slot(self.keys)

    def block_slots(
        self, name: str, counts: tuple[int, int], size: tuple[int, int]
    ) -> tuple[tuple[int, int], tuple[jax.Array | None, jax.Array | None]]:
        """For an array with `counts` blocks of queries and keys, each block of this `size`.

        Returns how many queries and keys it has to cover. Also returns the slot at which each
        query and each key reads it, or None where that is its own index.
        """
        return (self.queries, self.keys), (None, None)

    def rolled_key_slots(self) -> jax.Array | None:
        """In a rolling cache, each key's slot in its sequence. Elsewhere that is its index."""
        return None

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
