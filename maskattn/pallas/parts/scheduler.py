"""The grid: which work items each thread block takes. An item is one head's row of tiles."""

import enum
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index, Shape, cdiv, divisors, udivmod, unravel

BLOCK_AXIS = "block"
# The bytes that concurrent thread blocks may stream. It leaves room in an A100's 40 MiB of L2.
_L2_BYTES = 24 * 2**20
_IDLE_SHARE = 0.05  # The share of SM time that a persistent grid may idle, beyond what it saves.
_STEPS_SAVED = 2  # It saves an item's prologue and epilogue, which take about this many steps.

type Owner = tuple[Index, ...]  # An index on the batch axes and the head axis.


class Balance(enum.Enum):
    """How evenly the mask spreads the work over the items, as far as tracing can tell."""

    EQUAL = enum.auto()  # There is no mask.
    PAIRED = enum.auto()  # Causal: a long row and a short one always add up to the same.
    BANDED = enum.auto()  # One window or chunk size for the batch: rows are short and alike.
    UNEVEN = enum.auto()  # It depends on the mask's data, as with documents or key padding.
    RAGGED = enum.auto()  # Uneven, and whole items may be empty, as with padded queries.


# A persistent grid wins while `steps**2 / (items per thread block)` is at most this. The values
# are fitted with `benchmarks/modelled.py`.
_TOLERANCE = {Balance.UNEVEN: 24, Balance.RAGGED: 8}


class WorkItem(NamedTuple):
    owner: Owner
    row: Index  # Of tiles. Row 0 has the most work.


class Scheduler(NamedTuple):
    """Items are ordered in *sections*: groups of heads whose streamed arrays fit L2 together.

    The no-loop grid has one thread block per item, and the GPU balances them. A section starts
    row 0 of all its heads, then row 1, and so on.

    In the persistent grid, thread blocks loop over pairs of items: the longest and the shortest
    that a section has left. Under a causal mask all pairs cost the same. Under other masks this
    order balances only on average, over many short items.
    """

    owners: Shape  # The batch axes and the heads.
    rows: int
    bytes_per_head: int
    resident: int | None = None  # The persistent grid's thread blocks. None is the no-loop grid.
    rotates: bool = False  # Whether each section starts at a different pair of rows.
    least_heads: int = 1  # A section may have this many even beyond L2, given a `TileOrder`.

    @property
    def items(self) -> int:
        return math.prod(self.owners) * self.rows

    @property
    def blocks(self) -> int:
        return min(self.items, self.resident or self.items)

    def persistent(self, sm_count: int, balance: Balance) -> Self:
        """The same items on a persistent grid.

        If pairs differ in cost, the order rotates, so that a thread block samples the rows evenly.
        That works best if a section is exactly one round, which is worth a few idle SMs.
        """
        if balance in (Balance.EQUAL, Balance.PAIRED) or self.rows % 2:
            return self._replace(resident=sm_count)
        pairs = self._section_heads * self.rows // 2
        if (1 - _IDLE_SHARE) * sm_count <= pairs <= sm_count:
            return self._replace(resident=pairs, rotates=True)
        return self._replace(resident=sm_count, rotates=balance is Balance.BANDED)

    def beats_no_loop_grid(self, steps: int, balance: Balance) -> bool:
        """Whether this persistent grid should be faster, if its rows have up to `steps` tiles.

        It saves each item's launch and prologue, but loses the GPU's dynamic load balancing.
        """
        if self.items == self.blocks:
            return False
        if balance is Balance.EQUAL:
            return True
        idle = 1 - self.items / (2 * self.blocks * cdiv(self.items, 2 * self.blocks))
        if idle >= _IDLE_SHARE + _STEPS_SAVED / steps:
            return False
        if balance not in _TOLERANCE:
            return True
        # The saving shrinks as 1 / steps, and the imbalance as 1 / sqrt(items per thread block).
        tolerance = _TOLERANCE[Balance.UNEVEN if self.rotates else balance]
        return steps**2 * self.blocks <= tolerance * self.items

    def for_each[T](self, body: Callable[[WorkItem, Index, T], T], carry: T) -> T:
        """Calls `body(item, how many came before it, carry)` for this thread block's items."""
        block = lax.axis_index(BLOCK_AXIS)
        if self.resident is None:
            return body(self.item(block, 0), 0, carry)
        step = lambda n, carry: body(self.item(block, n), n, carry)
        return lax.fori_loop(jnp.int32(0), self.item_count(block), step, carry)

    def item_count(self, block: jax.Array) -> Index:
        if self.resident is None:
            return 1
        rounds, rest, pairs = self._rounds()
        return 2 * rounds + ((block < rest).astype(jnp.int32) + (block < pairs).astype(jnp.int32))

    def item(self, block: jax.Array, n: Index) -> WorkItem:
        """A thread block's `n`th item."""
        if self.resident is None:
            return self._item(block)
        (rounds, _, pairs), round_, second = self._rounds(), n >> 1, n & 1
        first = block + lax.select(round_ < rounds, block, jnp.minimum(block, pairs))
        return self._item(2 * self.blocks * round_ + first + second)

    def _rounds(self) -> tuple[int, int, int]:
        """The full rounds of pairs, the items left over, and the fewest pairs that those need."""
        rounds, rest = divmod(self.items, 2 * self.blocks)
        return rounds, rest, max(rest - self.blocks, 0)

    @property
    def _section_heads(self) -> int:
        most = max(_L2_BYTES // self.bytes_per_head, self.least_heads)
        return divisors(math.prod(self.owners), most)[0]

    def _item(self, index: Index) -> WorkItem:
        heads = self._section_heads
        section, place = udivmod(index, heads * self.rows)
        if self.resident is not None:
            pair, is_short = udivmod(place, 2)
            if self.rotates:
                pairs = self.rows // 2
                shift = udivmod(section * _golden_stride(pairs), pairs)[1]
                pair = udivmod(pair + shift * heads, pairs * heads)[1]
            place = jnp.where(is_short == 1, heads * self.rows - 1 - pair, pair)
        row, member = _divide_in_32_bits(place, heads)
        return WorkItem(unravel(section * heads + member, self.owners), row)


def _divide_in_32_bits(index: Index, size: int) -> tuple[Index, Index]:
    """`udivmod` of an index that LLVM knows to be small.

    LLVM would divide in 16 bits, which uniform registers cannot. Each of the item's addresses would
    then take a register in every thread.
    """
    extra = 0 if size.bit_count() == 1 else cdiv(2**16, size)
    quotient, rest = udivmod(index + extra * size, size)
    return quotient - extra, rest


def _golden_stride(count: int) -> int:
    """A stride whose multiples spread evenly modulo `count`, and in the end reach every value."""
    return next(n for n in itertools.count(round(0.382 * count)) if math.gcd(n, count) == 1)
