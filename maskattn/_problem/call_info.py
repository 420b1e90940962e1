"""`CallInfo`: a call's sizes, and the checks that reshape its arrays into side inputs."""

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

# With these two limits, a flat index over sequences, heads and rows of tiles fits int32.
MAX_HEADS = 2**30
MAX_ROWS = 2**37


class Reads(enum.Flag):
    """What a mask or score uses of a query's position `i` and a key's position `j`."""

    NOTHING = 0  # Its arrays may still be indexed by slot.
    ORDER = enum.auto()  # Only which comes first, which padding does not change.
    DISTANCE = enum.auto()  # Only `i - j`.
    QUERY = enum.auto()  # `i` itself.
    KEY = enum.auto()  # `j` itself.


@dataclasses.dataclass(frozen=True)
class CallInfo:
    """What masks and scores are compiled against. `PaddedCallInfo` adds padding and caches.

    Attributes:
      positions: Set by `with_positions`, where padding makes positions differ from slots.
      is_self_attention: Set with `positions`. Whether query `t` and key `t` are the same token.
      keys_are_wrapped: Set with `positions`. True for a rolling cache that is read in place.
      picked: `[R]`, the query indices of `attention_weights(rows=)`.
      faults: Side inputs, True for each sequence in which `require` found a bad traced value.
    """

    batch_shape: tuple[int, ...]
    heads: int
    queries: int
    keys: int
    query_offset: ArrayLike | None = None
    _: dataclasses.KW_ONLY
    positions: Positions | None = None
    is_self_attention: bool = False
    keys_are_wrapped: bool = False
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
    def local_length(self) -> int:
        """The query length of side inputs: only this device's in ring attention."""
        return self.queries

    @property
    def is_ambiguous(self) -> bool:
        """Whether T != S with no `query_offset` to align queries and keys."""
        return self.query_offset is None and self.queries != self.keys

    def require_alignment(self, feature: str) -> None:
        if self.is_ambiguous:
            raise ValueError(
                f"{feature} is ambiguous with {self.queries} queries and {self.keys} keys. Pass "
                "query_offset=0 to align the first query with the first key, as jax.nn does, or "
                f"query_offset={self.keys - self.queries} to align the last with the last."
            )

    def require_same_tokens(self, name: str) -> None:
        """For `positions=`, which serves both queries and keys."""
        if self.queries != self.keys:
            raise ValueError(
                f"{name} are for self-attention, so they need as many queries as keys, got "
                f"{self.queries} and {self.keys}"
            )

    def require(
        self, name: str, x: AnyArray, holds: Callable[[Any], Any], wanted: str, axes: int = 0
    ) -> None:
        """Raises if a concrete `x` breaks a rule. A traced `x` makes its sequence NaN instead.

        `x` has the batch axes, followed by `axes` of its own.
        """
        values = x if (concrete := checks.concrete(x)) is None else concrete
        message = lambda _, x: f"{name} must {wanted}, got {x}"
        bad = faults.raise_or_flag(~holds(values), message, values)
        if concrete is not None:
            return
        bad = bad.any(tuple(range(x.ndim))[max(x.ndim - axes, 0) :])
        bad = bad.reshape(_with_rank(bad.shape, len(self.batch_shape)))
        if checks.broadcasts(bad.shape, self.batch_shape):  # Otherwise a shape check raises.
            self.faults.append(bad[..., None, None, None])

    def with_positions(self, reads: Reads, name: str) -> Self:
        """Adds the `positions` that a mask or score with these `reads` needs, if any."""
        return self

    def without_padding(self) -> "CallInfo":
        """The same sizes, with no padding or cache. Its `faults` are discarded."""
        sizes = self.batch_shape, self.heads, self.queries, self.keys
        return CallInfo(*sizes, self.query_offset, picked=self.picked)

    def coordinates(self) -> Coordinates:
        offset = self.query_offset
        if offset is None or (isinstance(offset, np.ndarray) and not offset.any()):
            return Coordinates(None, is_aligned=self.queries == self.keys)
        return Coordinates(self.per_batch("query_offset", offset), is_aligned=False)  # type: ignore[arg-type]

    def local_queries(self, x: jax.Array) -> jax.Array:
        """This call's rows of a side input that covers all queries."""
        return self.pick(x)

    def pick(self, x: jax.Array) -> jax.Array:
        """The `picked` queries of a side input."""
        if self.picked is None or (x.shape[-2] == 1 and self.queries != 1):
            return x
        return jnp.take(x, self.picked, -2, mode="clip")

    def query_slots(self) -> jax.Array:
        return self.local_queries(self._iota(self.queries).mT)

    def key_slots(self) -> jax.Array:
        rolled = self.rolled_key_slots()
        return self._iota(self.keys) if rolled is None else rolled

    def query_positions(self) -> jax.Array:
        if self.positions is not None:
            return self.positions.query
        return self.coordinates().query_position(self.query_slots())

    def key_positions(self) -> jax.Array:
        if self.positions is not None and self.positions.key is not None:
            return self.positions.key
        return self._iota(self.keys)

    def rolled_key_slots(self) -> jax.Array | None:
        """Each key's slot in its sequence, or None outside a rolling cache."""
        return None

    def per_batch(self, name: str, x: AnyArray) -> jax.Array:
        """Takes a scalar or `[...]`. Each `per_*` method returns a side input."""
        return self._batch_axes(name, x, 0)[..., None, None, None]

    def per_head(self, x: jax.Array) -> jax.Array:
        """Takes a scalar, `[N]` or `[..., N]`."""
        return x.reshape(*_with_rank(x.shape, len(self.batch_shape) + 1), 1, 1)

    def per_query(self, name: str, x: AnyArray) -> jax.Array:
        return self._per_token(name, x, self.local_length)[..., None, :, None]

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        return self._per_token(name, x, self.keys)[..., None, None, :]

    def per_pair(self, name: str, x: AnyArray) -> jax.Array:
        full = (*self.batch_shape, self.heads, self.local_length, self.keys)
        shape = _with_rank(x.shape, len(full))
        if not checks.broadcasts(shape, full):
            is_padding = x.dtype == bool and x.shape == (*self.batch_shape, self.keys)
            hint = "; for one flag per key, use masks.padding(key=...)" if is_padding else ""
            raise ValueError(
                f"{name} must broadcast to [..., heads, queries, keys] = {full}, got shape "
                f"{x.shape}{hint}"
            )
        return jnp.asarray(x).reshape(shape)

    def _iota(self, count: int) -> jax.Array:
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
