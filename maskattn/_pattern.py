"""Compiled masks: a small boolean tree over three kinds of leaf.

Backends know only this tree, so a new kind of mask needs no code in them. All arrays are
operands, as `_frame` defines them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._tile import WORD, Tile, maybe, negate, pad_operand, record, static

type Pattern = Band | Ids | Bits | All | AnyOf | Not


@record
class Side:
    """For each token of one axis, the range `[start, stop)` of the other axis that it pairs with.

    None means no bound. A token that is not `valid` pairs with nothing.
    """

    start: Any = None
    stop: Any = None
    valid: Any = None

    def intersect(self, other: Side) -> Side:
        return Side(
            _join(jnp.maximum, self.start, other.start),
            _join(jnp.minimum, self.stop, other.stop),
            _join(jnp.minimum, self.valid, other.valid),
        )


@record
class Band:
    """Pairs within a range, between valid tokens.

    Both sides' ranges describe the same pairs. A tile reads the side that lies along its rows,
    which takes two numbers a row and nothing a column.
    """

    queries: Side
    keys: Side
    # Known to hold pair (t, t) for every query and key: then no row is empty and no key unseen.
    has_diagonal: bool = static(False)

    @property
    def has_flags(self) -> bool:
        return self.queries.valid is not None or self.keys.valid is not None

    @property
    def is_staircase(self) -> bool:
        """Whether every query sees the first so many keys, and later queries no fewer."""
        return self.queries.start is None and self.keys.stop is None and not self.has_flags

    def visible(self, tile: Tile) -> jax.Array:
        rows = self.keys if tile.key_major else self.queries
        first, distance = tile.columns()
        tests = [tile.read(s.valid) != 0 for s in (self.queries, self.keys) if s.valid is not None]
        if rows.start is not None:
            tests.append(distance >= tile.read(rows.start) - first)
        if rows.stop is not None:
            tests.append(distance < tile.read(rows.stop) - first)
        return functools.reduce(jnp.logical_and, tests)


@record
class Ids:
    """Pairs whose ids are equal."""

    queries: Any
    keys: Any

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read(self.queries) == tile.read(self.keys)


@record
class Bits:
    """Pairs whose bit is set. Key `s` is bit `s % WORD` of word `s // WORD`."""

    words: Any

    def visible(self, tile: Tile) -> jax.Array:
        return tile.read_bits(self.words)


@record
class All:
    parts: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_and, [part.visible(tile) for part in self.parts])


@record
class AnyOf:
    parts: tuple[Pattern, ...]

    def visible(self, tile: Tile) -> jax.Array:
        return functools.reduce(jnp.logical_or, [part.visible(tile) for part in self.parts])


@record
class Not:
    part: Pattern

    def visible(self, tile: Tile) -> jax.Array:
        return negate(self.part.visible(tile))


def _join(fn: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else fn(a, b)


def valid_tokens(queries: jax.Array | None = None, keys: jax.Array | None = None) -> Band:
    """Pairs of a valid query and a valid key, from boolean operands."""
    side = lambda flags: Side(valid=maybe(lambda x: x.astype(jnp.int32), flags))
    return Band(side(queries), side(keys))


def first_keys(count: jax.Array | int, positions: jax.Array, queries: int) -> Band:
    """Pairs whose key, at `positions`, is among the first `count`."""
    stop = jnp.clip(jnp.int32(count), 0, positions.shape[3]) * jnp.ones((1, 1, 1, 1), jnp.int32)
    return Band(Side(stop=stop), Side(start=jnp.where(positions < stop, 0, jnp.int32(queries))))


def words_for(keys: int) -> int:
    """Written so that JAX can prove it positive for a symbolic number of keys."""
    return (keys - 1) // WORD + 1


def pack(visible: jax.Array) -> jax.Array:
    """Packs the last axis of a boolean array into the words of a `Bits`."""
    *shape, keys = visible.shape
    count = words_for(keys)
    widths = [(0, 0, 0)] * len(shape) + [(0, count * WORD - keys, 0)]
    bits = lax.pad(visible, False, widths).reshape(*shape, count, WORD).astype(jnp.uint32)
    places = jnp.broadcast_to(jnp.arange(WORD, dtype=jnp.uint32), bits.shape)
    return (bits << places).sum(-1, dtype=jnp.uint32)


def intersect(a: Pattern | None, b: Pattern) -> Pattern:
    """`a & b`, with all of its bands joined into one."""
    parts = [p for x in (a, b) if x is not None for p in (x.parts if isinstance(x, All) else [x])]
    bands = [part for part in parts if isinstance(part, Band)]
    parts = [part for part in parts if not isinstance(part, Band)]
    if bands:
        parts.insert(0, functools.reduce(_intersect_bands, bands))
    return parts[0] if len(parts) == 1 else All(tuple(parts))


def _intersect_bands(a: Band, b: Band) -> Band:
    diagonal = a.has_diagonal and b.has_diagonal
    return Band(a.queries.intersect(b.queries), a.keys.intersect(b.keys), diagonal)


def unite(a: Pattern, b: Pattern) -> Pattern:
    """`a | b`. All of its staircases, such as a causal mask and a prefix, make one band."""
    parts = [p for x in (a, b) for p in (x.parts if isinstance(x, AnyOf) else [x])]
    stairs = [part for part in parts if isinstance(part, Band) and part.is_staircase]
    parts = [part for part in parts if part not in stairs]
    if stairs:
        parts.insert(0, functools.reduce(_unite_staircases, stairs))
    return parts[0] if len(parts) == 1 else AnyOf(tuple(parts))


def _unite_staircases(a: Band, b: Band) -> Band:
    stop = jnp.maximum(a.queries.stop, b.queries.stop)
    start = jnp.minimum(a.keys.start, b.keys.start)
    return Band(Side(stop=stop), Side(start=start), a.has_diagonal or b.has_diagonal)


def leaves_nothing_out(pattern: Pattern | None) -> bool:
    """Whether it is known while tracing that every query sees a key and every key is seen."""
    match pattern:
        case None:
            return True
        case Band():
            return pattern.has_diagonal
        case All():
            return all(map(leaves_nothing_out, pattern.parts))
        case AnyOf():
            return any(map(leaves_nothing_out, pattern.parts))
    return False


def map_leaves(fn: Callable[[Any], Any], pattern: Pattern | None) -> Any:
    """Applies `fn` to each `Band`, `Ids` and `Bits`."""
    return jax.tree.map(fn, pattern, is_leaf=lambda x: isinstance(x, Band | Ids | Bits))


def extent(tree: Any) -> tuple[int, int]:
    """The sizes of the batch and head axes over which the operands in `tree` vary."""
    shapes = [(1, 1)] + [x.shape[:2] for x in jax.tree.leaves(tree)]
    return max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)


def pad(pattern: Pattern | None, sizes: tuple[int, int], to: tuple[int, int]) -> Pattern | None:
    """Extends a pattern to more queries, which copy the last, and more keys, which are hidden."""
    if sizes == to:
        return pattern
    if to[1] > sizes[1]:
        positions = jnp.arange(to[1], dtype=jnp.int32).reshape(1, 1, 1, -1)
        real = first_keys(sizes[1], positions, to[0])
        # Added keys are zeros, so they need none of the care that unseen keys do.
        real = dataclasses.replace(real, has_diagonal=True)
        return intersect(map_leaves(lambda leaf: _pad_leaf(leaf, sizes, to), pattern), real)
    return map_leaves(lambda leaf: _pad_leaf(leaf, sizes, to), pattern)


def _pad_leaf(leaf: Band | Ids | Bits, sizes: tuple[int, int], to: tuple[int, int]) -> Pattern:
    if isinstance(leaf, Bits):
        return Bits(pad_operand(leaf.words, to[0], -(-to[1] // WORD)))
    if isinstance(leaf, Band):
        # A bound past the last query lies past its copies too.
        stretch = lambda x: jnp.where(x >= sizes[0], jnp.int32(to[0]), x)
        keys = Side(
            maybe(stretch, leaf.keys.start), maybe(stretch, leaf.keys.stop), leaf.keys.valid
        )
        leaf = dataclasses.replace(leaf, keys=keys)
    return jax.tree.map(lambda x: pad_operand(x, *to), leaf)
