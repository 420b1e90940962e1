"""Positions and slots of a call that is padded, or whose keys are in a cache.

A token's *position* is the number of real tokens before it, and is the `i` or `j` of every mask
and score. Its *slot* is its index in the caller's arrays or in a cache.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._base.arrays import pad_to
from maskattn._base.checks import AnyArray
from maskattn._base.records import maybe, record, static
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.coordinates import MAX_LENGTH, MAX_OFFSET
from maskattn._problem.tile import Positions


@record
class CacheStep:
    """A decode or prefill step, whose queries are the last tokens of their sequences.

    Attributes:
      tokens: `[...]`, the real tokens so far, including the step's.
      length: `[...]`, the slots used so far, including the step's.
      end: `[...]`, one past the last real query's index. None if the step's padding took no slots,
        so that its real queries have the last slots.
      key_slots: `[..., S]`, each key's slot in a rolling cache. They increase, but may wrap once.
      is_wrapped: Whether that wrap-around is possible.
    """

    tokens: AnyArray
    length: AnyArray
    end: ArrayLike | None
    key_slots: jax.Array | None = None
    is_wrapped: bool = static(default=False)


@record
class SequenceInfo:
    """A layer's or cache's padding. It only sets positions: a mask must still mask it.

    Attributes:
      real_queries: `[..., T]`. None if all are real or, in a step, if `real_keys` says which.
      real_keys: `[..., S]`. None if no padding comes before a real key.
      step: None without a cache step. With one, `query_offset` is the first real query's position.
      capacity: With a cache, the size of the key axis of the caller's arrays.
      slots_aligned: Whether query `t` is the same token as key `t + query_offset`, so that slots
        are ordered as positions are.
    """

    real_queries: jax.Array | None = None
    real_keys: jax.Array | None = None
    step: CacheStep | None = None
    capacity: int | None = static(default=None)
    slots_aligned: bool = static(default=True)


@dataclasses.dataclass(frozen=True)
class PaddedCallInfo(CallInfo):
    """Gives masks and scores the positions of real tokens, and fits their arrays to a cache."""

    sequences: SequenceInfo = dataclasses.field(default_factory=SequenceInfo)

    @property
    def is_ambiguous(self) -> bool:
        return self.sequences.step is None and super().is_ambiguous

    def require_same_tokens(self, name: str) -> None:
        if self.sequences.capacity is not None:
            raise ValueError(
                f"{name} are for self-attention without a cache. Leave positions= out: with a "
                "cache, i and j count real tokens already."
            )
        super().require_same_tokens(name)

    def with_positions(self, reads: Reads, name: str) -> Self:
        sequences, step = self.sequences, self.sequences.step
        slots_suffice = reads == Reads.NOTHING or (reads == Reads.ORDER and sequences.slots_aligned)
        is_unpadded = sequences.real_queries is None and sequences.real_keys is None
        if slots_suffice or is_unpadded or 0 in (self.queries, self.keys):
            return self
        is_absolute = bool(reads & (Reads.QUERY | Reads.KEY))
        if is_absolute and step is not None and step.key_slots is not None:
            wanted = f"be at most {MAX_OFFSET}, since {name} reads more than i - j"
            self.require("The cache's num_tokens", step.tokens, lambda x: x <= MAX_OFFSET, wanted)
        is_wrapped = step is not None and step.is_wrapped
        is_self = sequences.slots_aligned and self.coordinates().is_aligned
        info = dataclasses.replace(self, is_self_attention=is_self, keys_are_wrapped=is_wrapped)
        return dataclasses.replace(info, positions=info._positions(is_absolute))

    def rolled_key_slots(self) -> jax.Array | None:
        slots = None if self.sequences.step is None else self.sequences.step.key_slots
        return maybe(lambda x: self.without_padding().per_key("key_slots", x), slots)

    def per_query(self, name: str, x: AnyArray) -> jax.Array:
        size = x.shape[-1] if x.ndim else 1
        return self._fit_to_cache(name, size, 1, lambda info: info.per_query(name, x))

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        size = x.shape[-1] if x.ndim else 1
        return self._fit_to_cache(name, 1, size, lambda info: info.per_key(name, x))

    def per_pair(self, name: str, x: AnyArray) -> jax.Array:
        rows, columns = (1, 1, *x.shape)[-2:]
        return self._fit_to_cache(name, rows, columns, lambda info: info.per_pair(name, x))

    def _fit_to_cache(
        self, name: str, rows: int, columns: int, reshape: Callable[[CallInfo], jax.Array]
    ) -> jax.Array:
        """Makes a side input of a caller's array, whose key axis is indexed by cache slot.

        Its query axis covers either the step, or the whole cache and is then gathered at the
        step's slots. `reshape` is the `per_*` method that checks it.
        """
        capacity, key_slots = self.sequences.capacity, self.rolled_key_slots()
        if capacity is None:
            return reshape(self.without_padding())
        if key_slots is None and columns not in (1, capacity, self.keys):
            raise ValueError(
                f"With a cache, the last axis of {name} addresses slots, so its size must be the"
                f" capacity, {capacity}, or 1, but got {columns}. To mark padding among a step's"
                " tokens, pass valid=."
            )
        spans_cache = rows not in (1, self.queries) and (rows == capacity or key_slots is not None)
        spans_cache &= self.sequences.step is not None
        sizes = rows if spans_cache else self.queries, capacity if columns == 1 else columns
        x = reshape(CallInfo(self.batch_shape, self.heads, *sizes))
        if spans_cache:
            x = jnp.take_along_axis(x, self.step_slots(), -2, mode="clip")
        if key_slots is None:  # The cache's own mask covers the slots past the capacity.
            return x if columns == 1 else pad_to(x, -1, self.keys)
        for size in [rows] * spans_cache + [columns] * (columns != 1):
            self.require_covered(name, size)
        return x if columns == 1 else jnp.take_along_axis(x, key_slots, -1, mode="clip")

    def require_covered(self, name: str, size: int) -> None:
        """A rolling cache's sequence must not outgrow the `size` slots of the array `name`."""
        assert self.sequences.step is not None
        wanted = f"be at most {size}, the number of slots that {name} covers"
        length = self.sequences.step.length
        self.require("The rolling cache's lengths", length, lambda x: x <= size, wanted)

    def _per_sequence(self, x: ArrayLike) -> jax.Array:
        return self.per_batch("a cache's lengths", jnp.asarray(x, jnp.int32))

    def step_slots(self) -> jax.Array:
        """Each query's slot in the cache. A padding query gets a nearby token's."""
        step, real = self.sequences.step, self._real_queries()
        assert step is not None
        length = self._per_sequence(step.length)
        if step.end is not None:
            first = length - self._per_sequence(step.end)
            return jnp.maximum(first + self._iota(self.queries).mT, 0)
        assert real is not None
        return jnp.maximum(length - _total(real, -2) + _real_before(real, -2), 0)

    def _real_queries(self) -> jax.Array | None:
        real = self.sequences.real_queries
        return None if real is None else self.without_padding().per_query("valid", real)

    def _positions(self, is_absolute: bool) -> Positions:
        """Unless absolute, a rolling cache's positions start at its oldest token, to fit int32."""
        step, plain = self.sequences.step, dataclasses.replace(self.without_padding(), picked=None)
        positions = _positions(
            plain.query_positions(),
            self._real_queries(),
            maybe(lambda x: plain.per_key("valid", x), self.sequences.real_keys),
            None if step is None else self._per_sequence(step.tokens),
            self.rolled_key_slots() if self.keys_are_wrapped else None,
            is_absolute,
        )
        return dataclasses.replace(positions, query=self.pick(positions.query))


def _real_before(real: jax.Array, axis: int) -> jax.Array:
    """How many real tokens come before each token."""
    return jnp.cumsum(real, axis, dtype=jnp.int32) - real


def _total(real: jax.Array, axis: int) -> jax.Array:
    return real.sum(axis, dtype=jnp.int32, keepdims=True)


@jax.jit(static_argnames="is_absolute")
def _positions(
    by_slot: jax.Array,
    real_queries: jax.Array | None,
    real_keys: jax.Array | None,
    tokens: jax.Array | None,
    wrapped_slots: jax.Array | None,
    is_absolute: bool,
) -> Positions:
    """`by_slot` is each query's `t + query_offset`. `tokens` is None outside a cache step."""
    if real_queries is None:
        real_queries = jnp.ones(by_slot.shape, bool)
        if tokens is not None and real_keys is not None and by_slot.shape[-2] != 1:
            own = jnp.take_along_axis(real_keys, by_slot, -1, mode="clip")
            real_queries = (by_slot < 0) | (own & (by_slot < real_keys.shape[-1]))

    j, cached, key_drifts = None, tokens, (jnp.int32(0), jnp.int32(0))
    if real_keys is not None:
        j, cached = _real_before(real_keys, -1), _total(real_keys, -1)
        if wrapped_slots is not None:  # The keys past the wrap are the oldest.
            is_older = wrapped_slots < wrapped_slots[..., :1]
            older = _total(real_keys & is_older, -1)
            j += jnp.where(is_older, older - cached, older)
        key_drifts = _extremes(j - jnp.arange(j.shape[-1], dtype=jnp.int32), real_keys, -1)

    first = by_slot[..., :1, :] if tokens is None else cached - _total(real_queries, -2)  # type: ignore[operator]
    i = first + _real_before(real_queries, -2)
    query_drifts = _extremes(i - by_slot, real_queries, -2)
    if is_absolute and tokens is not None and j is not None:
        evicted = jnp.minimum(tokens, MAX_OFFSET) - cached  # type: ignore[operator]
        i, j = i + evicted, j + evicted
    if j is not None and not checks.is_symbolic(j.shape[-1]) and j.shape[-1] == 1:
        j = None  # A single key has j = 0, and a kernel could not broadcast it along a tile.
    return Positions(i, j, query_drifts[0] - key_drifts[1], query_drifts[1] - key_drifts[0])


def _extremes(x: jax.Array, real: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """The minimum and maximum over real tokens. With none, no pair is visible anyway."""
    bound = MAX_OFFSET + MAX_LENGTH
    least = jnp.where(real, x, bound).min(axis, keepdims=True)
    return least, jnp.where(real, x, -bound).max(axis, keepdims=True)
