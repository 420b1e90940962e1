"""Split-KV: shares a decoding step's key tiles out among blocks, across the whole batch.

Each batch entry is cut into as many splits as it has whole *chunks* of tiles, and one at least. A
split has a *slot* in the grid and among the partial results. With `before` tiles in the entries
ahead of it, entry `e` has the slots from `e + before // chunk`, so one running sum places them all.
A slot that no split has is idle.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from maskattn._base.arrays import Index, Shape, cdiv, udivmod, unravel
from maskattn._base.checks import INT32
from maskattn._problem.schedule import RowSchedule
from maskattn.pallas.parts.registers import Ref
from maskattn.pallas.parts.scheduler import BLOCK_AXIS

_LEAST_CHUNK = 2  # A block's start and end cost about a tile.
_SHORT = 4  # The tiles that the entries of a batch are taken to have on average, at least.
_FIXED_CHUNK = 8  # Where a sequence's splits may depend on nothing but its own length.
_SPLITS = 8  # What an entry may always have. Each takes room for its rows' maxima and sums.
_MOST_SPLITS = 128  # Whose weights fit the registers of `combine`.
_SKEW = 4  # It may also have this many times its even share.
_SUMMED_IN_KERNEL = (
    16  # Entries. Beyond that, each block's own sum would take longer than a launch.
)
_SUMMED_AT_ONCE = 2048  # Entries that XLA sums in one launch, at a quadratic cost.

type Tiles = Callable[[tuple[Index, ...]], Index]  # About how many a batch entry visits.


class Split(NamedTuple):
    """A work item that visits part `part` of the `parts` of its row of tiles."""

    owner: tuple[Index, ...]
    row: Index
    slot: Index
    part: Index = 0
    parts: Index = 1
    slots_to_next: Index = 1  # From `slot` to that of the same part of the next entry.

    def of(self, steps: RowSchedule) -> RowSchedule:
        if isinstance(self.parts, int):
            return steps
        start, stop = (lax.div(n * steps.total, self.parts) for n in (self.part, self.part + 1))
        partial = jnp.clip(steps.partial - start, 0, stop - start)
        return RowSchedule(partial, stop - start, lambda step: steps.column(start + step))


class SplitBudget(NamedTuple):
    """An entry has at `most` so many splits, and the batch at most so many `chunks`."""

    entries: int
    most: int = 1
    chunks: int = 0
    chunk: int | None = None  # By default it follows the tiles of the whole batch.

    @staticmethod
    def filling(entries: int, tiles: int, resident: int, *, is_ragged: bool) -> "SplitBudget":
        """For a card that runs `resident` splits at once, and entries of up to `tiles`."""
        if tiles * resident <= entries * _SHORT:  # Not even the longest entry would end last.
            return SplitBudget(entries)
        # A batch that takes several waves of blocks gets finer chunks, for an even last wave.
        chunks = resident * (min(cdiv(2 * entries, resident), _SKEW) if is_ragged else 1)
        even = chunks // entries
        most = min(max(_SKEW * even, _SPLITS) if is_ragged else even, chunks, tiles // _LEAST_CHUNK)
        most = min(most, _MOST_SPLITS, INT32.max // tiles)
        return (
            SplitBudget(entries, most, min(chunks, entries * most))
            if most > 1
            else SplitBudget(entries)
        )

    @staticmethod
    def fixed(entries: int, tiles: int | None) -> "SplitBudget":
        """Cuts an entry in the same places in any batch, and on any card."""
        most = _SPLITS if tiles is None else min(_SPLITS, tiles // _FIXED_CHUNK)
        return (
            SplitBudget(entries, most, entries * most, _FIXED_CHUNK)
            if most > 1
            else SplitBudget(entries)
        )

    @property
    def slots(self) -> int:
        return self.entries + self.chunks

    def running_sum(self, batch: Shape, tiles: Tiles) -> jax.Array | None:
        """`before` for each entry and for the end, unless the kernel works that out itself."""
        if self.most == 1 or self.entries <= _SUMMED_IN_KERNEL:
            return None
        ends = jnp.arange(self.entries + 1, dtype=jnp.int32)
        each = jax.vmap(functools.partial(self.counted, batch, tiles))(ends[:-1])
        if self.entries > _SUMMED_AT_ONCE:
            return jnp.cumulative_sum(each, dtype=jnp.int32, include_initial=True)
        return jnp.where(ends[:-1] < ends[:, None], each, 0).sum(-1, dtype=jnp.int32)

    def counted(self, batch: Shape, tiles: Tiles, entry: Index) -> jax.Array:
        limit = INT32.max // self.slots if self.chunk is None else self.most * self.chunk
        return jnp.minimum(jnp.int32(tiles(unravel(entry, batch))), limit)


class SplitScheduler(NamedTuple):
    """A block for each slot, key head and row of tiles. Those that read the same keys are adjacent.

    `tiles`, `before` and `has_work`, which can leave an entry's blocks idle, are for use inside the
    kernel.
    """

    budget: SplitBudget
    owners: Shape
    rows: int
    tiles: Tiles | None = None
    before: Ref = None
    has_work: Callable[[tuple[Index, ...]], bool | jax.Array] = lambda _: True
    resident: None = None

    @property
    def items(self) -> int:
        return self.budget.slots * self.owners[-1] * self.rows

    @property
    def blocks(self) -> int:
        return self.items

    def for_each[T](self, body: Callable[[Split, Index, T], T], carry: T) -> None:
        shape = self.budget.slots, self.owners[-1], self.rows
        slot, head, row = unravel(lax.axis_index(BLOCK_AXIS), shape)
        entry, *place = (slot,) if self.budget.most == 1 else self._find(jnp.int32(slot))
        item = Split((*unravel(entry, self.owners[:-1]), head), row, slot, *place)

        @pl.when((item.part < item.parts) & self.has_work(item.owner[:-1]))
        def _() -> None:
            body(item, 0, carry)

    def _find(self, slot: jax.Array) -> tuple[jax.Array, ...]:
        """The entry that `slot` falls to, and then the last three fields of its `Split`."""
        assert self.tiles is not None
        budget, zero, entries = self.budget, jnp.int32(0), jnp.int32(self.budget.entries)
        count = functools.partial(budget.counted, self.owners[:-1], self.tiles)
        if budget.chunk is not None:
            chunk = jnp.int32(budget.chunk)
        else:
            add = lambda entry, total: total + count(entry)
            total = (
                lax.fori_loop(zero, entries, add, zero)
                if self.before is None
                else self.before[budget.entries]
            )
            chunk = jnp.maximum(udivmod(total + budget.chunks - 1, budget.chunks)[0], _LEAST_CHUNK)
        first = lambda entry, before: entry + lax.div(before, chunk)

        def scan(n: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            *found, before = state
            after, is_reached = before + count(n), first(n, before) <= slot
            new = (lax.select(is_reached, x, old) for x, old in zip((n, before, after), found))
            return *new, after

        def bisect(n: jax.Array, entry: jax.Array) -> jax.Array:
            later = jnp.minimum(entry + (jnp.int32(1) << (bits - 1 - n)), entries - 1)
            return lax.select(first(later, self.before[later]) <= slot, later, entry)

        if self.before is None:
            entry, before, after, _ = lax.fori_loop(zero, entries, scan, (zero,) * 4)
        else:
            bits = jnp.int32(budget.entries.bit_length())
            entry = lax.fori_loop(zero, bits, bisect, zero)
            before, after = self.before[entry], self.before[entry + 1]
        parts = jnp.clip(lax.div(after - before, chunk), 1, budget.most)
        start = first(entry, before)
        return entry, slot - start, parts, first(entry + 1, after) - start
