"""Split-KV: divides a decode step's key tiles among thread blocks, across the whole batch.

Each batch entry gets one split for each whole `split_tiles` of its tiles, and at least one. A
split's *id* is its index in the grid and among the partial results. If the entries ahead of entry
`e` have `before` tiles, its ids start at `e + before // split_tiles`, so one running sum places all
splits. The thread block of an id that no split has exits at once.
"""

import dataclasses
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

_MIN_SPLIT_TILES = 2  # A thread block's prologue and epilogue cost about one.
_MIN_MEAN_TILES = 4  # The entries of a batch are assumed to average at least so many.
_FIXED_SPLIT_TILES = 8  # Where a sequence's splits may depend only on its own length.
_BASE_SPLITS = 8  # An entry may always have so many. Each costs GMEM for its rows' m and l.
_SKEW = 4  # An entry may also have this many times its even share of the splits.
_MAX_SPLITS = 128  # Their weights must fit the combine kernel's registers.
_SUMMED_IN_KERNEL = 16  # Entries. For more, a sum in each thread block costs more than a launch.
_SUMMED_AT_ONCE = 2048  # Entries that XLA sums in one launch, at a quadratic cost.

type TileCounter = Callable[[tuple[Index, ...]], Index]  # A batch entry's key tiles, roughly.


class Split(NamedTuple):
    """A work item that is split `number` of the `splits` of one row of tiles."""

    owner: tuple[Index, ...]
    row: Index
    id: Index
    number: Index = 0
    splits: Index = 1
    ids_to_next_entry: Index = 1  # From `id` to the next entry's split of the same `number`.

    def steps_of(self, row: RowSchedule) -> RowSchedule:
        if isinstance(self.splits, int):
            return row
        start, stop = (lax.div(n * row.total, self.splits) for n in (self.number, self.number + 1))
        partial = jnp.clip(row.partial - start, 0, stop - start)
        return RowSchedule(partial, stop - start, lambda step: row.column(start + step))


class SplitBudget(NamedTuple):
    """Static bounds on the splits, which size the grid and the partial results."""

    entries: int
    max_splits: int = 1  # Of one entry.
    target_splits: int = 0  # Of the whole batch. Entries shorter than `split_tiles` add one each.
    split_tiles: int | None = None  # By default, the batch's tiles divided by `target_splits`.

    @staticmethod
    def filling(entries: int, tiles: int, at_once: int, *, is_ragged: bool) -> "SplitBudget":
        """Fills a GPU that runs `at_once` splits at a time, for entries of up to `tiles`."""
        if tiles * at_once <= entries * _MIN_MEAN_TILES:  # The longest entry would not end last.
            return SplitBudget(entries)
        # A batch that takes several waves of thread blocks gets finer splits, to even out the last.
        target_splits = at_once * (min(cdiv(2 * entries, at_once), _SKEW) if is_ragged else 1)
        even = target_splits // entries
        most = max(_SKEW * even, _BASE_SPLITS) if is_ragged else even
        most = min(most, target_splits, tiles // _MIN_SPLIT_TILES, _MAX_SPLITS, INT32.max // tiles)
        if most <= 1:
            return SplitBudget(entries)
        return SplitBudget(entries, most, min(target_splits, entries * most))

    @staticmethod
    def fixed(entries: int, tiles: int | None) -> "SplitBudget":
        """Splits an entry in the same places in any batch, and on any GPU."""
        most = _BASE_SPLITS if tiles is None else min(_BASE_SPLITS, tiles // _FIXED_SPLIT_TILES)
        if most <= 1:
            return SplitBudget(entries)
        return SplitBudget(entries, most, entries * most, _FIXED_SPLIT_TILES)

    @property
    def ids(self) -> int:
        return self.entries + self.target_splits

    def running_sum(self, batch: Shape, count_tiles: TileCounter) -> jax.Array | None:
        """The tiles before each entry and in all, or None if the kernel sums them itself."""
        if self.max_splits == 1 or self.entries <= _SUMMED_IN_KERNEL:
            return None
        ends = jnp.arange(self.entries + 1, dtype=jnp.int32)
        each = jax.vmap(functools.partial(self.capped_count, batch, count_tiles))(ends[:-1])
        if self.entries > _SUMMED_AT_ONCE:
            return jnp.cumulative_sum(each, dtype=jnp.int32, include_initial=True)
        return jnp.where(ends[:-1] < ends[:, None], each, 0).sum(-1, dtype=jnp.int32)

    def capped_count(self, batch: Shape, count_tiles: TileCounter, entry: Index) -> jax.Array:
        size = self.split_tiles
        limit = INT32.max // self.ids if size is None else self.max_splits * size
        return jnp.minimum(jnp.int32(count_tiles(unravel(entry, batch))), limit)


@dataclasses.dataclass(frozen=True)
class SplitScheduler:
    """A no-loop grid over split ids, key heads and rows of tiles.

    Thread blocks that read the same keys are adjacent. `Kernel.bind` sets `count_tiles`,
    `tiles_before` and `has_work`.
    """

    budget: SplitBudget
    owners: Shape
    rows: int
    count_tiles: TileCounter | None = None
    tiles_before: Ref = None
    has_work: Callable[[tuple[Index, ...]], bool | jax.Array] = lambda _: True
    resident = None  # As in `Scheduler`: the grid is never persistent.

    @property
    def items(self) -> int:
        return self.budget.ids * self.owners[-1] * self.rows

    blocks = items

    def for_each[T](self, body: Callable[[Split, Index, T], T], carry: T) -> None:
        shape = self.budget.ids, self.owners[-1], self.rows
        id_, head, row = unravel(lax.axis_index(BLOCK_AXIS), shape)
        entry, *fields = (id_,) if self.budget.max_splits == 1 else self._find(jnp.int32(id_))
        item = Split((*unravel(entry, self.owners[:-1]), head), row, id_, *fields)

        @pl.when((item.number < item.splits) & self.has_work(item.owner[:-1]))
        def _() -> None:
            body(item, 0, carry)

    def _find(self, id_: jax.Array) -> tuple[jax.Array, ...]:
        """The batch entry that has this split id, and its `Split`'s fields from `number` on."""
        assert self.count_tiles is not None
        budget, sums = self.budget, self.tiles_before
        zero, entries = jnp.int32(0), jnp.int32(budget.entries)
        count = functools.partial(budget.capped_count, self.owners[:-1], self.count_tiles)
        if budget.split_tiles is not None:
            split_tiles = jnp.int32(budget.split_tiles)
        else:
            add = lambda entry, total: total + count(entry)
            total = (
                lax.fori_loop(zero, entries, add, zero) if sums is None else sums[budget.entries]
            )
            even_share = udivmod(total + budget.target_splits - 1, budget.target_splits)[0]
            split_tiles = jnp.maximum(even_share, _MIN_SPLIT_TILES)
        first_id = lambda entry, before: entry + lax.div(before, split_tiles)

        def scan(n: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            *found, before = state
            after, is_reached = before + count(n), first_id(n, before) <= id_
            new = (lax.select(is_reached, x, old) for x, old in zip((n, before, after), found))
            return *new, after

        def bisect(n: jax.Array, entry: jax.Array) -> jax.Array:
            later = jnp.minimum(entry + (jnp.int32(1) << (bits - 1 - n)), entries - 1)
            return lax.select(first_id(later, sums[later]) <= id_, later, entry)

        if sums is None:
            entry, before, after, _ = lax.fori_loop(zero, entries, scan, (zero,) * 4)
        else:
            bits = jnp.int32(budget.entries.bit_length())
            entry = lax.fori_loop(zero, bits, bisect, zero)
            before, after = sums[entry], sums[entry + 1]
        splits = jnp.clip(lax.div(after - before, split_tiles), 1, budget.max_splits)
        start = first_id(entry, before)
        return entry, id_ - start, splits, first_id(entry + 1, after) - start
