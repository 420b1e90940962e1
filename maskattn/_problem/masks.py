"""The classes behind `maskattn.masks`.

Each says twice what it means: `_define` is the plain definition, pair by pair, for `to_array` and
the reference; `_compile` gives the pattern that the backends run. Tests hold one to the other.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._base.arrays import WORD, cdiv, pack_bits
from maskattn._base.checks import INT32, AnyArray
from maskattn._base.records import maybe, record, static
from maskattn._problem import ranges
from maskattn._problem.frame import Frame
from maskattn._problem.patterns import Bits, Flags, Holes, Ids, Not, Pattern
from maskattn._problem.ranges import Range

# A mask function is evaluated on about this many pairs at a time, and on one word a row at least.
_FUNCTION_PAIRS = 2**20

# Each part adds code to the program, and each level a few frames to Python's stack.
MAX_PARTS = 1024
MAX_DEPTH = 200


class Mask(abc.ABC):
    """Says which keys each query sees. Combine masks with `&`, `|` and `~`.

    A mask is a pytree, so it passes through `jit`, `vmap` and `scan`, and new lengths or ids do not
    recompile. Make one with the functions of `maskattn.masks`; it is not meant to be subclassed.
    """

    __array_ufunc__ = None  # Makes `numpy_array & mask` call `__rand__`.

    def __and__(self, other: Mask | ArrayLike) -> Mask:
        return _join(Intersection, self, as_mask("the other operand of &", other))

    def __or__(self, other: Mask | ArrayLike) -> Mask:
        return _join(Union, self, as_mask("the other operand of |", other))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Mask:
        return self.mask if isinstance(self, Complement) else _within_limits(Complement(self))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A mask has no truth value, so `and`, `or` and `not` cannot combine masks. Use the "
            "operators &, | and ~, or `mask is None` to test for a missing mask."
        )

    def to_array(
        self,
        T: int,
        S: int,
        *,
        query_offset: ArrayLike | None = None,
        batch_shape: Sequence[int] = (),
        num_heads: int = 1,
    ) -> jax.Array:
        """The dense form: booleans of shape `[*batch_shape, num_heads, T, S]`."""
        if not isinstance(batch_shape, Sequence):
            raise TypeError(f"batch_shape must be a tuple of ints, got {batch_shape!r}")
        size = lambda name, x: x if checks.is_symbolic(x) else checks.count(name, x)
        batch = tuple(size("batch_shape", x) for x in batch_shape)
        heads = checks.count("num_heads", num_heads)
        frame = Frame(batch, heads, size("T", T), size("S", S), query_offset)
        return jnp.broadcast_to(self._define(frame), (*batch_shape, num_heads, T, S))

    @functools.cached_property
    def _parts(self) -> int:
        return sum(child._parts for child in self._children()) or 1

    @functools.cached_property
    def _depth(self) -> int:
        return max([child._depth + 1 for child in self._children()], default=0)

    def _children(self) -> list[Mask]:
        return [x for x in vars(self).values() if isinstance(x, Mask)]

    @abc.abstractmethod
    def _define(self, frame: Frame) -> jax.Array:
        """A boolean operand."""

    @abc.abstractmethod
    def _compile(self, frame: Frame) -> Pattern: ...


def _join(kind: type[Intersection | Union], a: Mask, b: Mask) -> Mask:
    """`kind(a, b)`, regrouped so that a chain of one operator has logarithmic depth."""
    if isinstance(a, kind) and a.b._parts + b._parts <= a.a._parts:
        return _within_limits(kind(a.a, _join(kind, a.b, b)))
    if isinstance(b, kind) and a._parts + b.a._parts <= b.b._parts:
        return _within_limits(kind(_join(kind, a, b.a), b.b))
    return _within_limits(kind(a, b))


def _within_limits(mask: Mask) -> Mask:
    for what, count, limit in (
        ("parts", mask._parts, MAX_PARTS),
        ("levels of &, | and ~", mask._depth, MAX_DEPTH),
    ):
        if count > limit:
            raise ValueError(
                f"A mask can have at most {limit} {what}, got {count}. Put the pattern in one "
                "masks.from_function, masks.segments or masks.dense."
            )
    return mask


def intersect(parts: Sequence[Mask]) -> Mask:
    """Joins a call's masking arguments, which do not count towards the limits of its mask."""
    return functools.reduce(Intersection, parts)


def as_mask(name: str, x: object) -> Mask:
    if isinstance(x, Mask):
        return x
    try:
        x = checks.array(name, x)
    except TypeError:
        came = type(x).__name__
        raise TypeError(f"{name} must be a masks.Mask or a boolean array, got {came}") from None
    return Dense(checks.booleans(name, x))


def _flags(shown: jax.Array) -> Flags:
    return Flags(shown.astype(jnp.int32))


@record
class Window(Mask):
    """Sizes are None where there is no bound, and traced sizes below zero count as zero."""

    left: AnyArray | None
    right: AnyArray | None
    name: str = static()
    assumes_offset: bool = static(default=False)

    def _sizes(self, frame: Frame) -> tuple[jax.Array | None, jax.Array | None]:
        frame.require_alignment(self.name, only_warn=self.assumes_offset)
        return jax.tree.map(lambda x: frame.per_batch(self.name, x), (self.left, self.right))

    def _define(self, frame: Frame) -> jax.Array:
        left, right = (INT32.max if n is None else jnp.maximum(n, 0) for n in self._sizes(frame))
        behind = frame.query_positions() - frame.key_positions()
        return (behind <= left) & (-behind <= right)

    def _compile(self, frame: Frame) -> Pattern:
        return Range((ranges.Window(*self._sizes(frame)),))


@record
class Causal(Mask):
    """Holds no array, so `vmap`, `scan` and `shard_map` have nothing in it to map."""

    name: str = static(default="masks.causal()")
    assumes_offset: bool = static(default=False)

    def _define(self, frame: Frame) -> jax.Array:
        frame.require_alignment(self.name, only_warn=self.assumes_offset)
        return frame.key_positions() <= frame.query_positions()

    def _compile(self, frame: Frame) -> Pattern:
        frame.require_alignment(self.name, only_warn=self.assumes_offset)
        return Range((ranges.Causal(),))


def _self_positions(name: str, frame: Frame, positions: AnyArray) -> tuple[jax.Array, jax.Array]:
    if frame.queries != frame.keys:
        raise ValueError(
            f"{name}'s positions are for self-attention, so they need as many queries as keys, "
            f"got {frame.queries} and {frame.keys}"
        )
    name = f"{name}'s positions"
    return frame.per_query(name, positions), frame.per_key(name, positions)


@record
class Chunked(Mask):
    size: AnyArray
    positions: AnyArray | None

    def _operands(self, frame: Frame) -> tuple[jax.Array, jax.Array, jax.Array]:
        size = jnp.maximum(frame.per_batch("masks.chunked's size", self.size), 1)
        if self.positions is not None:
            return size, *_self_positions("masks.chunked", frame, self.positions)
        frame.require_alignment("masks.chunked")
        return size, frame.query_positions(), frame.key_positions()

    def _define(self, frame: Frame) -> jax.Array:
        size, i, j = self._operands(frame)
        return i // size == j // size

    def _compile(self, frame: Frame) -> Pattern:
        size, i, j = self._operands(frame)
        if self.positions is not None:
            return Ids(i // size, j // size, symmetric=True)
        return Range((ranges.Chunks(size),))


@record
class Prefix(Mask):
    length: AnyArray
    positions: AnyArray | None
    name: str = static()

    def _define(self, frame: Frame) -> jax.Array:
        length = jnp.maximum(frame.per_batch(self.name, self.length), 0)
        if self.positions is None:
            return frame.key_positions() < length
        return _self_positions("masks.prefix", frame, self.positions)[1] < length

    def _compile(self, frame: Frame) -> Pattern:
        if self.positions is not None:
            return _flags(self._define(frame))
        return Range((ranges.FirstKeys(frame.per_batch(self.name, self.length)),))


@record
class FirstQueries(Mask):
    length: AnyArray
    name: str = static()

    def _define(self, frame: Frame) -> jax.Array:
        return frame.query_slots() < frame.per_batch(self.name, self.length)

    def _compile(self, frame: Frame) -> Pattern:
        count = jnp.clip(frame.per_batch(self.name, self.length), 0, frame.queries)
        return Range((ranges.FirstQueries(frame.coordinates().query_position(count)),))


def lengths(query: tuple[str, object], key: tuple[str, object]) -> list[Mask]:
    """The masks for the query and key lengths that are not None, each given with its name."""
    masks: list[Mask] = []
    if query[1] is not None:
        masks.append(FirstQueries(checks.int32s(*query, low=0), query[0]))
    if key[1] is not None:
        masks.append(Prefix(checks.int32s(*key, low=0), None, key[0]))
    return masks


@record
class Padding(Mask):
    query: AnyArray | None
    key: AnyArray | None
    symmetric: bool = static(default=False)  # Whether the two were one array.

    def _operands(self, frame: Frame) -> tuple[jax.Array | None, jax.Array | None]:
        query = maybe(lambda x: frame.per_query("masks.padding's query", x), self.query)
        return query, maybe(lambda x: frame.per_key("masks.padding's key", x), self.key)

    def _define(self, frame: Frame) -> jax.Array:
        return functools.reduce(jnp.logical_and, jax.tree.leaves(self._operands(frame)))

    def _compile(self, frame: Frame) -> Pattern:
        query, key = self._operands(frame)
        symmetric = self.symmetric and frame.coordinates().is_aligned
        if symmetric and query is not None and key is not None:
            ids = jnp.where(query, 0, jnp.int32(-1)), jnp.where(key, 0, jnp.int32(-2))
            return Ids(*ids, symmetric=True)
        return ranges.intersect(maybe(_flags, query), maybe(_flags, key))


@record
class Held(Mask):
    """The slots of a cache that hold a real token, of which each sequence has `count`."""

    slots: jax.Array
    count: jax.Array

    def _define(self, frame: Frame) -> jax.Array:
        return frame.per_key("the cache's valid", self.slots)

    def _compile(self, frame: Frame) -> Pattern:
        count = frame.per_batch("the cache's num_tokens", self.count)
        return Holes(self._define(frame).astype(jnp.int32), count)


@record
class Segments(Mask):
    """Ids are split into int32 digits, the first of which is negative if the id is."""

    query_digits: tuple[AnyArray, ...]
    key_digits: tuple[AnyArray, ...]
    symmetric: bool = static(default=False)  # Whether the two were one array.

    def _operands(self, frame: Frame) -> list[tuple[jax.Array, jax.Array]]:
        names = "masks.segments' query_ids", "masks.segments' key_ids (query_ids by default)"
        digits = zip(self.query_digits, self.key_digits, strict=True)
        return [(frame.per_query(names[0], q), frame.per_key(names[1], k)) for q, k in digits]

    def _define(self, frame: Frame) -> jax.Array:
        tests = [(query == key) & (query >= 0) for query, key in self._operands(frame)]
        return functools.reduce(jnp.logical_and, tests)

    def _compile(self, frame: Frame) -> Pattern:
        # Negative ids become -1 among queries and -2 among keys, and so match nothing.
        parts: list[Pattern] = [
            Ids(jnp.maximum(query, -1), jnp.where(key < 0, -2, key), self.symmetric)
            for query, key in self._operands(frame)
        ]
        return ranges.intersect(*parts)


@record
class Dense(Mask):
    array: AnyArray

    def _define(self, frame: Frame) -> jax.Array:
        return frame.per_pair("mask", self.array)

    def _compile(self, frame: Frame) -> Pattern:
        visible = self._define(frame)
        return _flags(visible) if 1 in visible.shape[-2:] else Bits(pack_bits(visible))


@record
class Function(Mask):
    arrays: tuple[Any, ...]
    fn: Callable[..., Any] = static()

    def _evaluate(self, frame: Frame, i: jax.Array, j: jax.Array) -> jax.Array:
        """`fn` sees the batch axes as one."""
        batch = jnp.arange(frame.batch, dtype=jnp.int32).reshape(frame.batch, 1, 1, 1)
        head = jnp.arange(frame.heads, dtype=jnp.int32).reshape(1, frame.heads, 1, 1)
        if any(size != 1 for size in i.shape[:-3]):
            i = jnp.broadcast_to(i, (*frame.batch_shape, *i.shape[-3:]))
        indices = batch, head, *(x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (i, j))
        name = "the result of masks.from_function's fn"
        result = checks.array(name, self.fn(*indices, *jax.tree.map(jnp.asarray, self.arrays)))
        if result.dtype != bool:
            raise TypeError(f"{name} must be boolean, got {result.dtype}")
        flat = Frame((frame.batch,), frame.heads, frame.rows, j.shape[-1])
        pairs = flat.per_pair(f"{name}, which must be elementwise,", result)
        batch_shape = (1,) * len(frame.batch_shape) if pairs.shape[0] == 1 else frame.batch_shape
        return pairs.reshape(*batch_shape, *pairs.shape[1:])

    def _reads_i(self, frame: Frame) -> bool:
        fn = lambda i: self._evaluate(frame, i, frame.key_positions())
        jaxpr = jax.make_jaxpr(fn)(frame.query_positions()).jaxpr
        return any(x is jaxpr.invars[0] for equation in jaxpr.eqns for x in equation.invars)

    def _define(self, frame: Frame) -> jax.Array:
        if frame.is_ambiguous and self._reads_i(frame):
            frame.require_alignment("masks.from_function's i", only_warn=True)
        return self._evaluate(frame, frame.query_positions(), frame.key_positions())

    def _compile(self, frame: Frame) -> Pattern:
        *owners, queries, keys = jax.eval_shape(lambda: self._define(frame)).shape
        if 1 in (queries, keys):
            return _flags(self._define(frame))

        def word(first: jax.Array) -> jax.Array:
            j = jnp.minimum(first + jnp.arange(WORD, dtype=jnp.int32), keys - 1)
            visible = self._evaluate(frame, frame.query_positions(), j.reshape(1, 1, 1, WORD))
            return pack_bits(visible)[..., 0]

        firsts = jnp.arange(cdiv(keys, WORD), dtype=jnp.int32) * WORD
        at_once = None
        if not checks.is_symbolic(*owners, queries, keys):
            at_once = max(1, _FUNCTION_PAIRS // (math.prod(owners) * queries * WORD))
        return Bits(jnp.moveaxis(lax.map(word, firsts, batch_size=at_once), 0, -1))


@record
class Intersection(Mask):
    a: Mask
    b: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return self.a._define(frame) & self.b._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return ranges.intersect(self.a._compile(frame), self.b._compile(frame))


@record
class Union(Mask):
    a: Mask
    b: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return self.a._define(frame) | self.b._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return ranges.unite(self.a._compile(frame), self.b._compile(frame))


@record
class Complement(Mask):
    mask: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return ~self.mask._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return Not(self.mask._compile(frame))
