"""Cuts the problem of one device's queries and one block of keys out of a global one.

A *spread* problem has one device's Q, K and V. Its operands have that device's queries and all of
the keys, and they count in global slots.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _coverage, _pattern
from maskattn._pattern import Band, Bits, Ids, Pattern, Side
from maskattn._problem import Backend, Gradients, Problem
from maskattn._scores import COUNTER_STEP
from maskattn._softmax import Softmax, by_row
from maskattn._tile import WORD, Index, maybe

type Merged = tuple[Softmax, jax.Array]  # With the weighted sum of the blocks' outputs.


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The global slots that a device holds: runs of one `size`, in rising order."""

    starts: tuple[Index, ...]
    size: int

    @staticmethod
    def of(device: Index, devices: int, length: int, balanced: bool) -> Tokens:
        """The share of one of `devices`, each of which holds `length` tokens."""
        if not balanced:
            return Tokens((device * length,), length)
        size = length // 2
        return Tokens((device * size, (2 * devices - 1 - device) * size), size)

    def runs(self) -> list[Tokens]:
        return [Tokens((start,), self.size) for start in self.starts]

    def slots(self) -> jax.Array:
        run = jnp.arange(self.size, dtype=jnp.int32)
        return jnp.concatenate([start + run for start in self.starts])

    def before(self, slot: jax.Array) -> jax.Array:
        """How many of the tokens lie before `slot`. So a range of slots stays a range."""
        return sum(jnp.clip(slot - start, 0, self.size) for start in self.starts)  # type: ignore[return-value]

    def take(self, x: jax.Array, axis: int = 3) -> jax.Array:
        """The tokens' entries of an operand."""
        if x.shape[axis] == 1:
            return x
        runs = [lax.dynamic_slice_in_dim(x, start, self.size, axis) for start in self.starts]
        return jnp.concatenate(runs, axis)

    def put(self, x: jax.Array, entries: jax.Array) -> jax.Array:
        """Undoes `take` along the keys."""
        for start, run in zip(self.starts, jnp.split(entries, len(self.starts), 3), strict=True):
            x = lax.dynamic_update_slice_in_dim(x, run, start, 3)
        return x


def block(spread: Problem, queries: Tokens, keys: Tokens, key: Any, value: Any) -> Problem:
    """An ordinary problem. With ALiBi or dropout, `keys` must be a single run."""
    scoring, first = spread.scoring, jnp.int32(keys.starts[0])
    scoring = dataclasses.replace(
        scoring,
        bias=maybe(keys.take, scoring.bias),
        positions=maybe(lambda x: x - first, scoring.positions),
        seeds=maybe(lambda x: x + first.astype(jnp.uint32) * COUNTER_STEP, scoring.seeds),
    )
    pattern = cut(spread.pattern, queries, keys)
    return dataclasses.replace(spread, key=key, value=value, pattern=pattern, scoring=scoring)


def unless_hidden[T](block: Problem, run: Callable[[Problem, T], T], carry: T) -> T:
    """Launches nothing for a block in which no pair is visible."""
    if block.pattern is None:
        return run(block, carry)
    shown = _coverage.may_show_a_pair(block.pattern, block.queries, block.keys)
    return lax.cond(shown, lambda carry: run(block, carry), lambda carry: carry, carry)


def merge_in(backend: Backend, block: Problem, merged: Merged) -> Merged:
    """A step of the guarded softmax, in which a block is one key, and its lse the score."""
    output, lse = backend.forward(block)
    softmax, weight, rescale = merged[0].update(lse.swapaxes(1, 2)[..., None])
    return softmax, merged[1] * by_row(rescale, output) + weight * output.astype(weight.dtype)


def add_gradients(sums: Gradients, new: Gradients, keys: Tokens) -> Gradients:
    """Adds a block's gradients to those of a spread problem, apart from dK and dV."""
    scoring = {
        name: keys.put(x, new.scoring[name]) if name == "bias" else x + new.scoring[name]
        for name, x in sums.scoring.items()
    }
    return Gradients(sums.query + new.query.astype(sums.query.dtype), None, None, scoring)


def needs_single_runs(problem: Problem) -> bool:
    """ALiBi and dropout read a key's index, which is its slot less a constant only within a run."""
    return problem.scoring.positions is not None or problem.scoring.seeds is not None


def cut(pattern: Pattern | None, queries: Tokens, keys: Tokens) -> Pattern | None:
    """The part of a spread problem's pattern that lies on `keys`, in local slots."""
    return _pattern.map_leaves(lambda leaf: _cut_leaf(leaf, queries, keys), pattern)


def _cut_leaf(leaf: Band | Ids | Bits, queries: Tokens, keys: Tokens) -> Pattern:
    def counted_in(tokens: Tokens, side: Side) -> Side:
        return Side(maybe(tokens.before, side.start), maybe(tokens.before, side.stop), side.valid)

    match leaf:
        case Band():
            by_key = jax.tree.map(keys.take, leaf.keys)
            return Band(counted_in(keys, leaf.queries), counted_in(queries, by_key))
        case Ids():
            return Ids(leaf.queries, keys.take(leaf.keys))
        case Bits():
            return Bits(_take_bits(leaf.words, keys))


def _take_bits(words: jax.Array, keys: Tokens) -> jax.Array:
    """Shifts the keys' bits into place, a word at a time: a run may start anywhere in a word."""
    count = -(-len(keys.starts) * keys.size // WORD)
    # Word `i` of the result holds the tokens from `firsts[i]` on.
    firsts = jnp.arange(count, dtype=jnp.int32) * WORD

    def below(token: int) -> jax.Array:
        """The bits of the result that stand for tokens before this one."""
        bits = jnp.clip(token - firsts, 0, WORD).astype(jnp.uint32)
        return ~(jnp.uint32(2**WORD - 1) << bits)  # XLA shifts a whole word out to 0.

    result = jnp.zeros((*words.shape[:3], count), jnp.uint32)
    for run, start in enumerate(keys.starts):
        first = jnp.int32(start - run * keys.size)
        near = jnp.take(words, first // WORD + jnp.arange(count + 1), axis=3, mode="clip")
        shift = (first % WORD).astype(jnp.uint32)
        moved = (near[..., :-1] >> shift) | (near[..., 1:] << (WORD - shift))
        result |= moved & below((run + 1) * keys.size) & ~below(run * keys.size)
    return result
