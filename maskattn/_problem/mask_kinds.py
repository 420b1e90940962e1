"""The masks behind the constructors of `maskattn.masks`, apart from `blocks` and `elementwise`."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._base import checks
from maskattn._base.arrays import WORD_BITS, cdiv, pack_bits
from maskattn._base.checks import INT32, AnyArray
from maskattn._base.records import array, maybe, record, static
from maskattn._problem import programs, ranges
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.masks import Mask, as_pattern
from maskattn._problem.patterns import Bits, Ids, Pattern
from maskattn._problem.ranges import Range

# `from_function` is evaluated on about this many pairs at a time, and at least 32 keys per query.
_FUNCTION_PAIRS = 2**20


def _per_sequence(size: AnyArray | None, i: jax.Array, low: int) -> jax.Array:
    """`size` in the shape of `i`. None is unbounded, as is a bad shape, which `_bound` rejects."""
    if size is None or not checks.broadcasts(size.shape, i.shape):
        return jnp.full_like(i, INT32.max)
    return jnp.maximum(jnp.broadcast_to(size, i.shape), low)


class _SizedMask(Mask):
    """A mask whose arrays are sizes or lengths, with a lower bound."""

    _minimum: ClassVar[int] = 0

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        info.require(label, x, lambda x: x >= self._minimum, f"be at least {self._minimum}")
        return x


@record
class Window(_SizedMask):
    left: AnyArray | None = array("")  # None is unbounded.
    right: AnyArray | None = array("")
    name: str = static()
    _reads = Reads.DISTANCE

    def _label(self, field: str, index: int) -> str:
        return self.name if self.name == "local_window_size" else f"{self.name}'s {field}"

    def _first_key(self, i: jax.Array) -> jax.Array:
        return jnp.maximum(i - _per_sequence(self.left, i, 0), 0)

    def _require_window(self, info: CallInfo, window: int) -> None:
        if self.left is not None:
            wanted = f"be below the rolling cache's window={window} (or enlarge that window)"
            info.require(f"{self.name}'s left", self.left, lambda x: x < window, wanted)

    def _visible(self, info: CallInfo) -> jax.Array:
        left, right = (INT32.max if n is None else n for n in (self.left, self.right))
        distance = info.query_positions() - info.key_positions()
        return (distance <= left) & (-distance <= right)

    def _pattern(self, info: CallInfo) -> Pattern:
        return Range((ranges.WindowRule(self.left, self.right),))  # type: ignore[arg-type]


@record
class Causal(Mask):
    """Holds no array, so `vmap`, `scan` and `shard_map` have nothing in it to map."""

    name: str = static(default="masks.causal()")
    _reads = Reads.ORDER

    def _visible(self, info: CallInfo) -> jax.Array:
        return info.key_positions() <= info.query_positions()

    def _pattern(self, info: CallInfo) -> Pattern:
        return Range((ranges.CausalRule(),))


@record
class Chunked(_SizedMask):
    size: AnyArray = array("")
    _name = "masks.chunked"
    _reads = Reads.QUERY | Reads.KEY
    _minimum = 1

    def _first_key(self, i: jax.Array) -> jax.Array:
        return i - i % _per_sequence(self.size, i, 1)

    def _visible(self, info: CallInfo) -> jax.Array:
        return info.query_positions() // self.size == info.key_positions() // self.size

    def _pattern(self, info: CallInfo) -> Pattern:
        return Range((ranges.ChunkRule(jnp.asarray(self.size)),))


@record
class Prefix(_SizedMask):
    length: AnyArray = array("")
    _name = "masks.prefix"
    _reads = Reads.KEY

    def _require_window(self, info: CallInfo, window: int) -> None:
        raise ValueError(
            "A rolling cache evicts its first tokens, so mask cannot hold masks.prefix. Use a "
            "cache with no window."
        )

    def _visible(self, info: CallInfo) -> jax.Array:
        return info.key_positions() < self.length

    def _pattern(self, info: CallInfo) -> Pattern:
        return Range((ranges.KeysBefore(jnp.asarray(self.length)),))


@record
class _ByGivenPositions(_SizedMask):
    """`masks.chunked` or `masks.prefix` with `positions=`, held as `query` and `key`."""

    size: AnyArray = array("")
    query: AnyArray = array("t")
    key: AnyArray = array("s")
    _reads = Reads.NOTHING

    def _label(self, field: str, index: int) -> str:
        return f"{self._name}'s {'size' if field == 'size' else 'positions'}"

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        if field == "size":
            return super()._checked(info, label, field, x)
        info.require_same_tokens(label)
        if not np.can_cast(x.dtype, np.int32):
            info.require(label, x, lambda x: checks.fits(x, np.int32), "fit int32", axes=1)
        return checks.int32s(label, x)


@record
class ChunkedAt(_ByGivenPositions):
    _name = "masks.chunked"
    _minimum = 1

    def _visible(self, info: CallInfo) -> jax.Array:
        return jnp.asarray(self.query // self.size == self.key // self.size)

    def _pattern(self, info: CallInfo) -> Pattern:
        query, key = (jnp.asarray(x // self.size) for x in (self.query, self.key))
        return Ids(query, key, seen_on_diagonal=True)


@record
class PrefixAt(_ByGivenPositions):
    _name = "masks.prefix"

    def _visible(self, info: CallInfo) -> jax.Array:
        return jnp.asarray(self.key < self.size)


@record
class _Length(_SizedMask):
    """Right padding, which counts slots and not positions."""

    length: AnyArray = array("")
    name: str = static()
    _reads = Reads.NOTHING

    def _label(self, field: str, index: int) -> str:
        return self.name


@record
class FirstQueries(_Length):
    def _visible(self, info: CallInfo) -> jax.Array:
        return info.query_slots() < self.length

    def _pattern(self, info: CallInfo) -> Pattern:
        count = jnp.clip(self.length, 0, info.queries)
        return Range((ranges.QueriesBefore(info.coordinates().query_position(count)),))


@record
class FirstKeys(_Length):
    def _visible(self, info: CallInfo) -> jax.Array:
        return info.key_slots() < self.length

    def _pattern(self, info: CallInfo) -> Pattern:
        if info.rolled_key_slots() is not None:
            return as_pattern(self._visible(info))
        return Range((ranges.KeysBefore(jnp.asarray(self.length)),))


def lengths(query: tuple[str, object], key: tuple[str, object]) -> list[Mask]:
    """One mask for each (name, lengths) pair whose lengths are not None."""
    sides = (FirstQueries, *query), (FirstKeys, *key)
    return [kind(checks.int32s(name, x, low=0), name) for kind, name, x in sides if x is not None]


@record
class Padding(Mask):
    query: AnyArray | None = array("t")
    key: AnyArray | None = array("s")
    symmetric: bool = static(default=False)  # Whether queries and keys share one array.
    _name = "masks.padding"
    _reads = Reads.NOTHING

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        if x.dtype != bool:
            info.require(label, x, lambda x: (x == 0) | (x == 1), checks.ONLY_FLAGS, axes=1)
        return x.astype(bool)

    def _visible(self, info: CallInfo) -> jax.Array:
        return functools.reduce(jnp.logical_and, jax.tree.leaves(self))

    def _pattern(self, info: CallInfo) -> Pattern:
        query, key = (maybe(jnp.asarray, x) for x in (self.query, self.key))
        symmetric = self.symmetric and info.coordinates().is_aligned
        if symmetric and query is not None and key is not None:
            # Real tokens share the id 0, and padding matches nothing.
            ids = jnp.where(query, 0, jnp.int32(-1)), jnp.where(key, 0, jnp.int32(-2))
            return Ids(*ids, seen_on_diagonal=True)
        return ranges.intersect(maybe(as_pattern, query), maybe(as_pattern, key))


@record
class Segments(Mask):
    """Ids of any width, as 31-bit digits. A negative id has a negative first digit."""

    query_digits: tuple[AnyArray, ...] = array("t")
    key_digits: tuple[AnyArray, ...] = array("s")
    symmetric: bool = static(default=False)  # Whether queries and keys share one array.
    _reads = Reads.NOTHING

    def _label(self, field: str, index: int) -> str:
        ids = "query_ids" if field == "query_digits" else "key_ids (query_ids by default)"
        return f"masks.segments' {ids}"

    def _visible(self, info: CallInfo) -> jax.Array:
        digits = zip(self.query_digits, self.key_digits, strict=True)
        matches: list[Any] = [(q == k) & (q >= 0) for q, k in digits]
        return functools.reduce(jnp.logical_and, matches)

    def _pattern(self, info: CallInfo) -> Pattern:
        # Negative ids become -1 among queries and -2 among keys, and so match nothing.
        digits = zip(self.query_digits, self.key_digits, strict=True)
        ids = (Ids(jnp.maximum(q, -1), jnp.where(k < 0, -2, k), self.symmetric) for q, k in digits)
        return ranges.intersect(*ids)


@record
class Function(Mask):
    arrays: tuple[Any, ...] = array("-")
    fn: Callable[..., Any] = static()
    _name = "masks.from_function"
    _reads = Reads.KEY  # Whether it reads `i` too is found by tracing `fn`.

    def _indices(self, info: CallInfo, i: jax.Array, j: jax.Array) -> tuple[jax.Array, ...]:
        """The first four arguments of `fn`, with the batch axes flattened into one."""

        def flat(x: jax.Array) -> jax.Array:
            if any(size != 1 for size in x.shape[:-3]):
                x = jnp.broadcast_to(x, (*info.batch_shape, *x.shape[-3:]))
            return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

        batch = jnp.arange(info.batch, dtype=jnp.int32).reshape(info.batch, 1, 1, 1)
        head = jnp.arange(info.heads, dtype=jnp.int32).reshape(1, info.heads, 1, 1)
        return batch, head, flat(i), flat(j)

    def _call(self, *indices: jax.Array) -> Any:
        with programs.int32_constants(self._name):
            return self.fn(*indices, *jax.tree.map(jnp.asarray, self.arrays))

    def _evaluate(self, info: CallInfo, i: jax.Array, j: jax.Array) -> jax.Array:
        name = "the result of masks.from_function's fn"
        result = checks.array(name, self._call(*self._indices(info, i, j)))
        if result.dtype != bool:
            raise TypeError(f"{name} must be boolean, got {result.dtype}")
        flat = CallInfo((info.batch,), info.heads, i.shape[-2], j.shape[-1])
        pairs = flat.per_pair(f"{name}, which must be elementwise,", result)
        batch_shape = (1,) * len(info.batch_shape) if pairs.shape[0] == 1 else info.batch_shape
        return pairs.reshape(*batch_shape, *pairs.shape[1:])

    def _reads_i(self, info: CallInfo) -> bool:
        indices = self._indices(info, info.query_positions(), info.key_positions())
        jaxpr = jax.make_jaxpr(self._call)(*indices).jaxpr
        return any(x is jaxpr.invars[2] for equation in jaxpr.eqns for x in equation.invars)

    def _visible(self, info: CallInfo) -> jax.Array:
        visible = self._evaluate(info, info.query_positions(), info.key_positions())
        if info.is_ambiguous and self._reads_i(info):
            info.require_alignment("masks.from_function's i")
        return visible

    def _pattern(self, info: CallInfo) -> Pattern:
        """Evaluates `fn` for 32 keys at a time, straight into a bit-packed mask."""
        *leading, queries, keys = jax.eval_shape(lambda: self._visible(info)).shape
        if 1 in (queries, keys):
            return as_pattern(self._visible(info))

        def word(first: jax.Array) -> jax.Array:
            slots = jnp.minimum(first + jnp.arange(WORD_BITS, dtype=jnp.int32), keys - 1)
            j = slots.reshape(1, 1, 1, WORD_BITS)
            if info.positions is not None:
                j = jnp.take(info.key_positions(), slots, -1, mode="clip")
            return pack_bits(self._evaluate(info, info.query_positions(), j))[..., 0]

        firsts = jnp.arange(cdiv(keys, WORD_BITS), dtype=jnp.int32) * WORD_BITS
        words_per_step = None
        if not checks.is_symbolic(*leading, queries, keys):
            words_per_step = max(1, _FUNCTION_PAIRS // (math.prod(leading) * queries * WORD_BITS))
        return Bits(jnp.moveaxis(lax.map(word, firsts, batch_size=words_per_step), 0, -1))
