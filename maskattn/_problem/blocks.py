"""`masks.blocks`: block-sparse attention, with one flag per block of queries and keys."""

import jax
import jax.numpy as jnp

from maskattn._base import checks
from maskattn._base.arrays import cdiv, udivmod
from maskattn._base.checks import AnyArray
from maskattn._base.records import TABLE, array, maybe, record, static
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.masks import Mask
from maskattn._problem.patterns import Coverage, Pattern, TileExtent, extremes
from maskattn._problem.sequences import PaddedCallInfo
from maskattn._problem.tile import ArrayTile, Tile

# The slots at which queries and keys look up their block. None stands for a token's own slot.
type BlockSlots = tuple[jax.Array | None, jax.Array | None]


@record
class BlockMask(Mask):
    array: AnyArray = array("-")
    size: tuple[int, int] = static()
    _name = "masks.blocks"
    _reads = Reads.NOTHING

    def _matrix(self, info: CallInfo) -> tuple[jax.Array, BlockSlots]:
        """The flags as `[*batch, head, query block, key block]`, and where tokens look them up."""
        if checks.is_symbolic(info.queries, info.keys):
            raise ValueError(
                f"masks.blocks needs fixed lengths, got {info.queries} and {info.keys}. For "
                "symbolic ones, use masks.elementwise."
            )
        tokens = info.queries, info.keys
        slots: BlockSlots = None, None
        if isinstance(info, PaddedCallInfo) and info.sequences.capacity is not None:
            tokens, slots = self._in_cache(info, info.sequences.capacity)
        full = (*info.batch_shape, info.heads, *map(cdiv, tokens, self.size))
        if not checks.broadcasts(self.array.shape, full):
            raise ValueError(
                f"masks.blocks' array must broadcast to [..., heads, blocks of queries, blocks of "
                f"keys] = {full}, for {tokens[0]} queries and {tokens[1]} keys in blocks of "
                f"{self.size}, got shape {self.array.shape}"
            )
        return jnp.expand_dims(jnp.asarray(self.array), range(len(full) - self.array.ndim)), slots

    def _in_cache(self, info: PaddedCallInfo, capacity: int) -> tuple[tuple[int, int], BlockSlots]:
        """The numbers of queries and keys that the blocks must cover, and the tokens' slots."""
        (rows, columns), (height, width) = (1, 1, *self.array.shape)[-2:], self.size
        queries, query_slots, key_slots = info.queries, None, info.rolled_key_slots()
        keys = length = capacity
        if is_rolling := key_slots is not None:  # The array's size limits the sequence's length.
            keys = columns * width
            length = keys if columns > 1 else rows * height
        # If the rows fit both the step's queries and the whole sequence, assume the sequence.
        spans_cache = 1 < rows == cdiv(length, height) and info.sequences.step is not None
        if is_rolling and (columns > 1 or spans_cache):
            info.require_covered("masks.blocks' array", length)
        if spans_cache and (is_rolling or queries != capacity):
            queries, query_slots = length, info.pick(info.step_slots())
        return (queries, keys), (query_slots, maybe(lambda x: jnp.maximum(x, 0), key_slots))

    def _visible(self, info: CallInfo) -> jax.Array:
        flags, slots = self._matrix(info)
        for axis, own in (-2, info.query_slots()), (-1, info.key_slots()):
            if flags.shape[axis] > 1:
                slot = own if (given := slots[axis]) is None else given
                flags = jnp.take_along_axis(flags, slot // self.size[axis], axis, mode="clip")
        return flags

    def _pattern(self, info: CallInfo) -> Pattern:
        flags, slots = self._matrix(info)
        *leading, rows, columns = flags.shape
        if (rows + 1) * (columns + 1) > checks.INT32.max:
            raise ValueError(
                f"masks.blocks must have fewer than 2**31 blocks per head, got {rows} x {columns}. "
                "Use larger blocks."
            )
        table = flags.astype(jnp.int8).reshape(*leading, 1, rows * columns)
        return Blocks(table, slots, (rows, columns), self.size)


@record
class Blocks(Pattern):
    """`table` holds the `shape` matrix of flags, flattened row-major. `slots` are at least 0."""

    table: jax.Array = array(TABLE)
    slots: BlockSlots
    shape: tuple[int, int] = static()
    size: tuple[int, int] = static()

    def visible(self, tile: Tile) -> jax.Array:
        coords, (query_slots, key_slots) = tile.coordinates, tile.read(self.slots)
        if query_slots is None:
            row = tile.per_query(lambda t: self._block(coords, t, 0) * self.shape[1])
        else:
            row = self._block_of_slot(query_slots, 0) * self.shape[1]
        if key_slots is None:
            column = tile.per_key(lambda s: self._block(coords, s, 1))
        else:
            column = self._block_of_slot(key_slots, 1)
        return tile.lookup(self.table, row + column) != 0

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        """Counts the visible blocks that each tile overlaps, with a summed-area table."""
        sums = self._matrix()
        for axis in -2, -1:
            sums = jnp.cumulative_sum(sums, axis=axis, dtype=jnp.int32, include_initial=True)
        sums, coords = sums.reshape(*self.table.shape[:-1], -1), region.coordinates
        by_query = self.table.shape[-2] > 1  # Where decode has packed heads into rows.
        queries = region.per_query(lambda t: (t, t)) if by_query else extent.queries

        def edges(ends: tuple[jax.Array, ...], axis: int) -> tuple[jax.Array, jax.Array]:
            if (slots := region.read(self.slots[axis])) is None:
                return self._block(coords, ends[0], axis), self._block(coords, ends[1], axis) + 1
            first, last = (slots, slots) if by_query and axis == 0 else extremes(slots, region)
            first, last = (jnp.broadcast_arrays(x, ends[0])[0] for x in (first, last))
            return self._block_of_slot(first, axis), self._block_of_slot(last, axis) + 1

        (top, bottom), (left, right) = edges(queries, 0), edges(extent.keys, 1)
        area = lambda row, column: region.lookup(sums, row * (self.shape[1] + 1) + column)
        count = area(bottom, right) - area(bottom, left) - area(top, right) + area(top, left)
        exact = count > 0, count == (bottom - top) * (right - left)
        height = coords.grid.query_tile if by_query else 1
        some, full = (x.reshape(*x.shape[:-2], -1, height, x.shape[-1]) for x in exact)
        return Coverage(some.any(-2), full.all(-2))

    def seen_keys(self, whole: ArrayTile) -> jax.Array | None:
        if any(slots is not None for slots in self.slots):
            return None
        columns = self._matrix().any((-3, -2))[..., None, :]
        return whole.lookup(columns, whole.per_key(lambda s: self._block(whole.coordinates, s, 1)))

    def _matrix(self) -> jax.Array:
        return self.table.reshape(*self.table.shape[:-1], *self.shape)

    def _block(self, coords: Coordinates, index: jax.Array, axis: int) -> jax.Array:
        """The block of a query (axis 0) or key (axis 1). Padding takes the last real token's."""
        slot = coords.slot(jnp.clip(index, 0, coords.grid[axis] - 1), of_keys=axis == 1)
        return self._block_of_slot(slot, axis)

    def _block_of_slot(self, slot: jax.Array, axis: int) -> jax.Array:
        return jnp.minimum(udivmod(slot, self.size[axis])[0], self.shape[axis] - 1)
