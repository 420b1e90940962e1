"""The classes behind `maskattn.masks`.

Each says twice what it means: `_define` is the plain definition, pair by pair, for `to_array` and
the reference; `_compile` gives the pattern that the backends run. Tests hold one to the other.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn import _checks, _pattern
from maskattn._checks import INT32
from maskattn._frame import Frame
from maskattn._pattern import Band, Bits, Ids, Pattern, Side
from maskattn._tile import WORD, maybe, record, static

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

    def __and__(self, other: Any) -> Mask:
        return _join(Intersection, self, as_mask("the other operand of &", other))

    def __or__(self, other: Any) -> Mask:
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
        query_offset: Any = None,
        batch_shape: Sequence[int] = (),
        num_heads: int = 1,
    ) -> jax.Array:
        """The dense form: booleans of shape `[*batch_shape, num_heads, T, S]`."""
        if not isinstance(batch_shape, Sequence):
            raise TypeError(f"batch_shape must be a tuple of ints, got {batch_shape!r}")
        size = lambda name, x: x if _checks.is_symbolic(x) else _checks.count(name, x)
        frame = Frame(
            tuple(size("batch_shape", x) for x in batch_shape),
            _checks.count("num_heads", num_heads),
            size("T", T),
            size("S", S),
            query_offset,
        )
        full = frame.batch, frame.heads, frame.queries, frame.keys
        return frame.unflatten(jnp.broadcast_to(self._define(frame), full))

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


def as_mask(name: str, x: Any) -> Mask:
    if isinstance(x, Mask):
        return x
    try:
        x = _checks.array(name, x)
    except TypeError:
        came = type(x).__name__
        raise TypeError(f"{name} must be a masks.Mask or a boolean array, got {came}") from None
    return Dense(_checks.booleans(name, x))


def _add(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a + b`, saturating at the ends of int32."""
    return a + jnp.clip(b, INT32.min - jnp.minimum(a, 0), INT32.max - jnp.maximum(a, 0))


def _band(frame: Frame, queries: Side, keys: Side, *, holds_self: bool) -> Band:
    return Band(
        jax.tree.map(lambda x: jnp.clip(x, 0, frame.keys), queries),
        jax.tree.map(lambda x: jnp.clip(x, 0, frame.queries), keys),
        has_diagonal=holds_self and frame.is_aligned,
    )


@record
class Window(Mask):
    """Sizes are None where there is no bound, and traced sizes below zero count as zero."""

    left: Any
    right: Any
    name: str = static()
    assumes_offset: bool = static(False)

    def _sizes(self, frame: Frame) -> tuple[jax.Array | None, jax.Array | None]:
        frame.require_alignment(self.name, only_warn=self.assumes_offset)
        sizes = self.left, self.right
        return jax.tree.map(lambda x: jnp.maximum(frame.per_batch(self.name, x), 0), sizes)

    def _define(self, frame: Frame) -> jax.Array:
        left, right = (INT32.max if size is None else size for size in self._sizes(frame))
        behind = frame.query_positions() - frame.key_positions()
        return (behind <= left) & (-behind <= right)

    def _compile(self, frame: Frame) -> Pattern:
        left, right = self._sizes(frame)
        i, t = frame.query_positions(), frame.key_positions() - frame.offset()
        queries = Side(maybe(lambda n: _add(i, -n), left), maybe(lambda n: _add(i + 1, n), right))
        keys = Side(maybe(lambda n: _add(t, -n), right), maybe(lambda n: _add(t + 1, n), left))
        return _band(frame, queries, keys, holds_self=True)


@record
class Causal(Mask):
    """Holds no array, so `vmap`, `scan` and `shard_map` have nothing in it to map."""

    def _define(self, frame: Frame) -> jax.Array:
        frame.require_alignment("masks.causal()")
        return frame.key_positions() <= frame.query_positions()

    def _compile(self, frame: Frame) -> Pattern:
        return Window(None, np.int32(0), "masks.causal()")._compile(frame)


def _self_positions(name: str, frame: Frame, positions: Any) -> tuple[jax.Array, jax.Array]:
    if frame.queries != frame.keys:
        raise ValueError(
            f"{name}'s positions are for self-attention, so they need as many queries as keys, "
            f"got {frame.queries} and {frame.keys}"
        )
    name = f"{name}'s positions"
    return frame.per_query(name, positions), frame.per_key(name, positions)


@record
class Chunked(Mask):
    size: Any
    positions: Any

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
            return Ids(i // size, j // size)

        def chunk(position: jax.Array, slot: jax.Array) -> Side:
            return Side(_add(slot, -(position % size)), _add(slot, size - position % size))

        return _band(frame, chunk(i, i), chunk(j, j - frame.offset()), holds_self=True)


@record
class Prefix(Mask):
    length: Any
    positions: Any
    name: str = static()

    def _define(self, frame: Frame) -> jax.Array:
        length = jnp.maximum(frame.per_batch(self.name, self.length), 0)
        if self.positions is None:
            return frame.key_positions() < length
        return _self_positions("masks.prefix", frame, self.positions)[1] < length

    def _compile(self, frame: Frame) -> Pattern:
        if self.positions is not None:
            return _pattern.valid_tokens(keys=self._define(frame))
        length = frame.per_batch(self.name, self.length)
        return _pattern.first_keys(length, frame.key_positions(), frame.queries)


@record
class FirstQueries(Mask):
    length: Any
    name: str = static()

    def _define(self, frame: Frame) -> jax.Array:
        return frame.query_slots() < frame.per_batch(self.name, self.length)

    def _compile(self, frame: Frame) -> Pattern:
        queries = Side(stop=jnp.where(self._define(frame), jnp.int32(frame.keys), 0))
        keys = Side(stop=frame.per_batch(self.name, self.length))
        return _band(frame, queries, keys, holds_self=False)


def lengths(query: tuple[str, Any], key: tuple[str, Any]) -> list[Mask]:
    """The masks for the query and key lengths that are not None, each given with its name."""
    masks: list[Mask] = []
    if query[1] is not None:
        masks.append(FirstQueries(_checks.int32s(*query, low=0), query[0]))
    if key[1] is not None:
        masks.append(Prefix(_checks.int32s(*key, low=0), None, key[0]))
    return masks


@record
class Padding(Mask):
    query: Any
    key: Any

    def _operands(self, frame: Frame) -> tuple[jax.Array | None, jax.Array | None]:
        return (
            maybe(lambda x: frame.per_query("masks.padding's query", x), self.query),
            maybe(lambda x: frame.per_key("masks.padding's key", x), self.key),
        )

    def _define(self, frame: Frame) -> jax.Array:
        return functools.reduce(jnp.logical_and, jax.tree.leaves(self._operands(frame)))

    def _compile(self, frame: Frame) -> Pattern:
        return _pattern.valid_tokens(*self._operands(frame))


@record
class Segments(Mask):
    """Ids are split into int32 digits, the first of which is negative if the id is."""

    query_digits: tuple[Any, ...]
    key_digits: tuple[Any, ...]

    def _operands(self, frame: Frame) -> list[tuple[jax.Array, jax.Array]]:
        return [
            (
                frame.per_query("masks.segments' query_ids", query),
                frame.per_key("masks.segments' key_ids (query_ids by default)", key),
            )
            for query, key in zip(self.query_digits, self.key_digits, strict=True)
        ]

    def _define(self, frame: Frame) -> jax.Array:
        tests = [(query == key) & (query >= 0) for query, key in self._operands(frame)]
        return functools.reduce(jnp.logical_and, tests)

    def _compile(self, frame: Frame) -> Pattern:
        # Negative ids become -1 among queries and -2 among keys, and so match nothing.
        parts: list[Pattern] = [
            Ids(jnp.maximum(query, -1), jnp.where(key < 0, -2, key))
            for query, key in self._operands(frame)
        ]
        return functools.reduce(_pattern.intersect, parts)


@record
class Dense(Mask):
    array: Any

    def _define(self, frame: Frame) -> jax.Array:
        return frame.per_pair("mask", self.array)

    def _compile(self, frame: Frame) -> Pattern:
        visible = frame.align_pairs("mask", self.array)
        if visible.shape[-1] == 1:
            return _pattern.valid_tokens(queries=frame.flatten(visible))
        if visible.shape[-2] == 1:
            return _pattern.valid_tokens(keys=frame.flatten(visible))
        return Bits(frame.flatten(_pattern.pack(jnp.asarray(visible))))


@record
class Function(Mask):
    arrays: tuple[Any, ...]
    fn: Callable[..., Any] = static()

    def _evaluate(self, frame: Frame, i: jax.Array, j: jax.Array) -> jax.Array:
        batch = jnp.arange(frame.batch, dtype=jnp.int32).reshape(frame.batch_shape)
        head = jnp.arange(frame.heads, dtype=jnp.int32).reshape(1, frame.heads, 1, 1)
        indices = frame.per_batch("batch", batch), head, i, j
        name = "the result of masks.from_function's fn"
        result = _checks.array(name, self.fn(*indices, *jax.tree.map(jnp.asarray, self.arrays)))
        if result.dtype != bool:
            raise TypeError(f"{name} must be boolean, got {result.dtype}")
        flat = Frame((frame.batch,), frame.heads, frame.rows, j.shape[3])
        return flat.per_pair(f"{name}, which must be elementwise,", result)

    def _reads_i(self, frame: Frame) -> bool:
        fn = lambda i: self._evaluate(frame, i, frame.key_positions())
        jaxpr = jax.make_jaxpr(fn)(frame.query_positions()).jaxpr
        return any(x is jaxpr.invars[0] for equation in jaxpr.eqns for x in equation.invars)

    def _define(self, frame: Frame) -> jax.Array:
        if frame.is_ambiguous and self._reads_i(frame):
            frame.require_alignment("masks.from_function's i", only_warn=True)
        return self._evaluate(frame, frame.query_positions(), frame.key_positions())

    def _compile(self, frame: Frame) -> Pattern:
        batch, heads, queries, keys = jax.eval_shape(lambda: self._define(frame)).shape
        if 1 in (queries, keys):
            flat = Frame((frame.batch,), frame.heads, frame.rows, frame.keys)
            return Dense(self._define(frame))._compile(flat)

        def word(first: jax.Array) -> jax.Array:
            j = jnp.minimum(first + jnp.arange(WORD, dtype=jnp.int32), keys - 1)
            visible = self._evaluate(frame, frame.query_positions(), j.reshape(1, 1, 1, WORD))
            return _pattern.pack(visible)[..., 0]

        firsts = jnp.arange(_pattern.words_for(keys), dtype=jnp.int32) * WORD
        at_once = None
        if not _checks.is_symbolic(batch, queries, keys):
            at_once = max(1, _FUNCTION_PAIRS // (batch * heads * queries * WORD))
        return Bits(jnp.moveaxis(lax.map(word, firsts, batch_size=at_once), 0, 3))


@record
class Intersection(Mask):
    a: Mask
    b: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return self.a._define(frame) & self.b._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return _pattern.intersect(self.a._compile(frame), self.b._compile(frame))


@record
class Union(Mask):
    a: Mask
    b: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return self.a._define(frame) | self.b._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return _pattern.unite(self.a._compile(frame), self.b._compile(frame))


@record
class Complement(Mask):
    mask: Mask

    def _define(self, frame: Frame) -> jax.Array:
        return ~self.mask._define(frame)

    def _compile(self, frame: Frame) -> Pattern:
        return _pattern.Not(self.mask._compile(frame))
