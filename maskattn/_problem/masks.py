"""`Mask`, its operators, and the dense boolean mask.

Each mask is defined twice, and tests compare the two: `_visible` is the dense definition, for
`to_array` and the reference, and `_pattern` is what the backends run. Both are called on a copy
whose arrays are side inputs; see `declared`.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._base.arrays import pack_bits
from maskattn._base.checks import AnyArray
from maskattn._base.records import SIDE_INPUT, array, record
from maskattn._problem import ranges, unpadded
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.declared import Declared
from maskattn._problem.patterns import Bits, Flags, Not, Pattern

# Each leaf adds code to the program, and each level adds frames to Python's stack.
MAX_LEAVES = 1024
MAX_DEPTH = 200


class Mask(Declared, abc.ABC):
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
        size = lambda name, x: x if checks.is_symbolic(x) else checks.static_int(name, x)
        batch = tuple(size("batch_shape", x) for x in batch_shape)
        heads = checks.static_int("num_heads", num_heads)
        info = CallInfo(batch, heads, size("T", T), size("S", S), query_offset)
        return jnp.broadcast_to(self._define(info), (*batch_shape, num_heads, T, S))

    @functools.cached_property
    def _leaves(self) -> int:
        return sum(child._leaves for child in self._children()) or 1

    @functools.cached_property
    def _depth(self) -> int:
        return max([child._depth + 1 for child in self._children()], default=0)

    def _children(self) -> list[Mask]:
        return [x for x in vars(self).values() if isinstance(x, Mask)]

    def _define(self, info: CallInfo) -> jax.Array:
        """The dense mask, as a side input."""
        bound, info = self._bound(info)
        return bound._visible(info)

    def _compile(self, info: CallInfo) -> Pattern:
        bound, info = self._bound(info)
        if info.positions is None:
            return bound._pattern(info)
        if info.keys_are_wrapped:  # Such a step has one query, so one flag per key will do.
            return as_pattern(bound._visible(info))
        return unpadded.pattern(bound._pattern(info), info.positions, info.is_self_attention)

    def _first_key(self, i: jax.Array) -> jax.Array:
        """Per sequence, a lower bound on the key positions that queries from `i` on see."""
        return jnp.zeros_like(i)

    def _require_window(self, info: CallInfo, window: int) -> None:
        """Raises if the mask reaches further back than a rolling cache's `window`."""
        for child in self._children():
            child._require_window(info, window)

    @abc.abstractmethod
    def _visible(self, info: CallInfo) -> jax.Array: ...

    def _pattern(self, info: CallInfo) -> Pattern:
        return as_pattern(self._visible(info))


def _join(kind: type[Intersection | Union], a: Mask, b: Mask) -> Mask:
    """`kind(a, b)`, regrouped so that a chain of one operator has logarithmic depth."""
    if isinstance(a, kind) and a.b._leaves + b._leaves <= a.a._leaves:
        return _within_limits(kind(a.a, _join(kind, a.b, b)))
    if isinstance(b, kind) and a._leaves + b.a._leaves <= b.b._leaves:
        return _within_limits(kind(_join(kind, a, b.a), b.b))
    return _within_limits(kind(a, b))


def _within_limits(mask: Mask) -> Mask:
    for what, count, limit in (
        ("leaves", mask._leaves, MAX_LEAVES),
        ("levels of &, | and ~", mask._depth, MAX_DEPTH),
    ):
        if count > limit:
            raise ValueError(
                f"A mask can have at most {limit} {what}, got {count}. Put the pattern in one "
                "masks.from_function, masks.segments or masks.dense."
            )
    return mask


def as_mask(name: str, x: object) -> Mask:
    if isinstance(x, Mask):
        return x
    try:
        x = checks.array(name, x)
    except TypeError:
        got = type(x).__name__
        raise TypeError(f"{name} must be a masks.Mask or a boolean array, got {got}") from None
    return Dense(checks.booleans(name, x))


@record
class Dense(Mask):
    array: AnyArray = array(SIDE_INPUT)
    _reads = Reads.NOTHING

    def _label(self, field: str, index: int) -> str:
        return "mask"

    def _visible(self, info: CallInfo) -> jax.Array:
        return jnp.asarray(self.array)


def as_pattern(visible: jax.Array) -> Pattern:
    """Compiles a dense mask: to per-token flags if it has one token axis, otherwise to bits."""
    return Flags(visible.astype(jnp.int32)) if 1 in visible.shape[-2:] else Bits(pack_bits(visible))


class Combination(Mask):
    """A mask made of other masks, which bind their own arrays and positions."""

    def _bound(self, info: CallInfo) -> tuple[Self, CallInfo]:
        return self, info


@record
class Intersection(Combination):
    a: Mask
    b: Mask

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.a._define(info) & self.b._define(info)

    def _pattern(self, info: CallInfo) -> Pattern:
        return ranges.intersect(self.a._compile(info), self.b._compile(info))

    def _first_key(self, i: jax.Array) -> jax.Array:
        return jnp.maximum(self.a._first_key(i), self.b._first_key(i))


@record
class Union(Combination):
    a: Mask
    b: Mask

    def _visible(self, info: CallInfo) -> jax.Array:
        return self.a._define(info) | self.b._define(info)

    def _pattern(self, info: CallInfo) -> Pattern:
        return ranges.unite(self.a._compile(info), self.b._compile(info))

    def _first_key(self, i: jax.Array) -> jax.Array:
        return jnp.minimum(self.a._first_key(i), self.b._first_key(i))


@record
class Complement(Combination):
    mask: Mask

    def _visible(self, info: CallInfo) -> jax.Array:
        return ~self.mask._define(info)

    def _pattern(self, info: CallInfo) -> Pattern:
        return Not(self.mask._compile(info))
