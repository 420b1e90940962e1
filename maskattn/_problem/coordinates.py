"""Maps a problem's query and key indices to positions in their sequence.

An *index* counts along the problem's own arrays, and a *slot* along the caller's sequence. They
differ in ring attention's shards, and where decode packs heads into rows. A query's *position* is
its slot plus `query_offset`; a key's is its slot. Masks and score terms use only positions, so
slicing or packing a problem does not change them.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import WORD_BITS, Index, cdiv, round_up, udivmod
from maskattn._base.records import record, static

# With these two limits, every position and every difference of positions fits int32.
MAX_LENGTH = 2**29
MAX_OFFSET = 2**30


class TileGrid(NamedTuple):
    """The size of the score matrix, and of its tiles."""

    queries: int
    keys: int
    query_tile: int
    key_tile: int

    @property
    def shape(self) -> tuple[int, int]:
        return cdiv(self.queries, self.query_tile), cdiv(self.keys, self.key_tile)

    @property
    def padded(self) -> tuple[int, int]:
        """The lengths, rounded up to whole tiles."""
        return round_up(self.queries, self.query_tile), round_up(self.keys, self.key_tile)

    @property
    def pads_queries(self) -> bool:
        return self.queries % self.query_tile != 0

    def clamp_query(self, index: jax.Array) -> jax.Array:
        return jnp.minimum(index, self.queries - 1) if self.pads_queries else index


@record
class TokenRuns:
    """A subset of an axis: contiguous runs of `size` tokens, at increasing `starts`."""

    starts: tuple[Index, ...]
    size: int = static()

    @staticmethod
    def of(device: Index, devices: int, length: int, zigzag: bool = False) -> TokenRuns:
        """One device's shard, which has `length` tokens."""
        if not zigzag:
            return TokenRuns((device * length,), length)
        size = length // 2
        return TokenRuns((device * size, (2 * devices - 1 - device) * size), size)

    def to_outer(self, index: jax.Array) -> jax.Array:
        """Maps an index in the subset to one on the whole axis."""
        outer = index + self.starts[0]
        for run, start in enumerate(self.starts[1:], 1):
            outer = jnp.where(index >= run * self.size, index + (start - run * self.size), outer)
        return outer

    def count_before(self, outer: jax.Array) -> jax.Array:
        """The inverse of `to_outer`: how many of the subset's tokens come before `outer`."""
        first, *others = (jnp.clip(outer - start, 0, self.size) for start in self.starts)
        return sum(others, first)

    def indices(self) -> jax.Array:
        return self.to_outer(jnp.arange(len(self.starts) * self.size, dtype=jnp.int32))

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        """Slices the subset from `x`, unless `x` broadcasts along `axis`."""
        if x.shape[axis] == 1:
            return x
        runs = [lax.dynamic_slice_in_dim(x, start, self.size, axis) for start in self.starts]
        return jnp.concatenate(runs, axis)

    def add(self, x: jax.Array, entries: jax.Array, axis: int) -> jax.Array:
        """Adds `entries` to the slices that `take` reads."""
        if x.shape[axis] == 1:
            return x + entries
        runs = jnp.split(self.take(x, axis) + entries, len(self.starts), axis)
        for start, run in zip(self.starts, runs, strict=True):
            x = lax.dynamic_update_slice_in_dim(x, run, start, axis)
        return x

    def take_bits(self, words: jax.Array, axis: int) -> jax.Array:
        """`take` for bit-packed keys. A run may start anywhere in a word."""
        count = cdiv(len(self.starts) * self.size, WORD_BITS)
        firsts = jnp.arange(count, dtype=jnp.int32) * WORD_BITS  # The first token of each new word.

        def below(token: int) -> jax.Array:
            """The bits of the result that stand for tokens before this one."""
            bits = jnp.clip(token - firsts, 0, WORD_BITS).astype(jnp.uint32)
            return ~(jnp.uint32(2**WORD_BITS - 1) << bits)  # XLA shifts a whole word out to 0.

        result = jnp.zeros((*words.shape[:axis], count), jnp.uint32)
        for run, start in enumerate(self.starts):
            first = jnp.int32(start - run * self.size)
            near = jnp.take(words, first // WORD_BITS + jnp.arange(count + 1), axis, mode="clip")
            shift = (first % WORD_BITS).astype(jnp.uint32)
            moved = (near[..., :-1] >> shift) | (near[..., 1:] << (WORD_BITS - shift))
            result |= moved & below((run + 1) * self.size) & ~below(run * self.size)
        return result


@record
class Repeats:
    """Each token repeated `count` times, for a GQA group's heads that decode packs into rows."""

    count: int = static()

    def to_outer(self, index: jax.Array) -> jax.Array:
        return jnp.asarray(udivmod(index, self.count)[0])

    def count_before(self, outer: jax.Array) -> jax.Array:
        return jnp.minimum(outer, MAX_LENGTH // self.count) * self.count


@record
class Picked:
    """Arbitrary queries, for `attention_weights(rows=)`. Only the reference supports them."""

    slots: jax.Array

    def to_outer(self, index: jax.Array) -> jax.Array:
        return self.slots.ravel()[index]


@record
class Coordinates:
    """Its arrays are side inputs. To map a tile's indices, use `Tile.coordinates`."""

    offset: jax.Array | None  # `query_offset`, or None for 0.
    is_aligned: bool = static()  # Whether query `t` and key `t` are known to share a position.
    # The maps from an index to a slot, applied in order.
    queries: tuple[TokenRuns | Repeats | Picked, ...] = ()
    keys: tuple[TokenRuns | Repeats, ...] = ()
    grid: TileGrid = static(default=TileGrid(0, 0, 1, 1))  # Set by `Problem.tiled`.
    batch_rank: int = static(default=0)  # Set with `grid`, for patterns that hold no array.

    def query_position(self, index: jax.Array) -> jax.Array:
        slot = self.slot(index, of_keys=False)
        return slot if self.offset is None else slot + self._offset()

    def key_position(self, index: jax.Array) -> jax.Array:
        return self.slot(index, of_keys=True)

    def slot(self, index: jax.Array, *, of_keys: bool) -> jax.Array:
        for step in self.keys if of_keys else self.queries:
            index = step.to_outer(index)
        return index

    def index_at(self, position: jax.Array, *, of_keys: bool) -> jax.Array:
        """The index of the first key, or query, at or after a position. It may be past the end."""
        first = 0 if of_keys or self.offset is None else self._offset()
        index = jnp.clip(position, first, first + MAX_LENGTH) - first
        for step in reversed(self.keys if of_keys else self.queries):
            index = step.count_before(index)  # type: ignore[union-attr]
        return index

    def within(
        self, queries: TokenRuns | Repeats | None, keys: TokenRuns | None, rank: int
    ) -> Coordinates:
        """The coordinates of a subproblem with these tokens and `rank` batch axes."""
        as_side_input = lambda start: jnp.full((1,) * (rank + 3), start, jnp.int32)
        first = lambda step: () if step is None else (jax.tree.map(as_side_input, step),)
        steps = first(queries) + self.queries, first(keys) + self.keys
        return dataclasses.replace(self, is_aligned=False, queries=steps[0], keys=steps[1])

    def _offset(self) -> jax.Array:
        assert self.offset is not None
        return jnp.clip(self.offset, -MAX_OFFSET, MAX_OFFSET)
