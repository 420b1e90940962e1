"""`masks.blocks`: one flag for each block of queries and keys."""

import jax
import jax.numpy as jnp

from maskattn._base import checks
from maskattn._base.arrays import cdiv, divide
from maskattn._base.checks import AnyArray
from maskattn._base.records import TABLE, array, record, static
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.frame import Frame
from maskattn._problem.masks import Mask
from maskattn._problem.patterns import Coverage, Extent, Pattern
from maskattn._problem.tile import ArrayTile, Tile


@record
class BlockMask(Mask):
    array: AnyArray
    size: tuple[int, int] = static()

    def operand(self, frame: Frame) -> jax.Array:
        """`[*batch, head, block of queries, block of keys]`, each of full size or 1."""
        if checks.is_symbolic(frame.queries, frame.keys):
            raise ValueError(
                f"masks.blocks needs fixed lengths, got {frame.queries} and {frame.keys}. For "
                "symbolic ones, use masks.elementwise."
            )
        counts = map(cdiv, (frame.queries, frame.keys), self.size)
        full = (*frame.batch_shape, frame.heads, *counts)
        if not checks.broadcasts(self.array.shape, full):
            raise ValueError(
                f"masks.blocks' array must broadcast to [..., heads, blocks of queries, blocks of "
                f"keys] = {full}, for {frame.queries} queries and {frame.keys} keys in blocks of "
                f"{self.size}, got shape {self.array.shape}"
            )
        return jnp.expand_dims(jnp.asarray(self.array), range(len(full) - self.array.ndim))

    def _define(self, frame: Frame) -> jax.Array:
        shown = self.operand(frame)
        for axis, slots in (-2, frame.query_slots()), (-1, frame.key_positions()):
            if shown.shape[axis] > 1:
                shown = jnp.take(shown, slots.ravel() // self.size[axis], axis, mode="clip")
        return shown

    def _compile(self, frame: Frame) -> Pattern:
        *owners, rows, columns = (shown := self.operand(frame)).shape
        if (rows + 1) * (columns + 1) > checks.INT32.max:
            raise ValueError(
                f"masks.blocks can have fewer than 2**31 blocks a head, got {rows} x {columns}. "
                "Take larger blocks."
            )
        table = shown.astype(jnp.int8).reshape(*owners, 1, rows * columns)
        return Blocks(table, (rows, columns), self.size)


@record
class Blocks(Pattern):
    """`table` holds a matrix of this `shape`, row by row."""

    table: jax.Array = array(TABLE)
    shape: tuple[int, int] = static()
    size: tuple[int, int] = static()

    def visible(self, tile: Tile) -> jax.Array:
        row = tile.per_query(lambda t: self._block(tile.coordinates, t, 0) * self.shape[1])
        column = tile.per_key(lambda s: self._block(tile.coordinates, s, 1))
        return tile.lookup(self.table, row + column) != 0

    def coverage(self, region: ArrayTile, extent: Extent) -> Coverage:
        """Counts the blocks that each tile meets, from the four corners of a summed-area table."""
        sums = self._matrix()
        for axis in -2, -1:
            sums = jnp.cumulative_sum(sums, axis=axis, dtype=jnp.int32, include_initial=True)
        sums, at = sums.reshape(*self.table.shape[:-1], -1), region.coordinates
        by_query = self.table.shape[-2] > 1  # Where decoding has packed heads into rows.
        queries = region.per_query(lambda t: (t, t)) if by_query else extent.queries
        top, bottom = (self._block(at, t, 0) + n for n, t in enumerate(queries))
        left, right = (self._block(at, s, 1) + n for n, s in enumerate(extent.keys))
        before = lambda row, column: region.lookup(sums, row * (self.shape[1] + 1) + column)
        count = (
            before(bottom, right) - before(bottom, left) - before(top, right) + before(top, left)
        )
        found = count > 0, count == (bottom - top) * (right - left)
        height = at.grid.query_tile if by_query else 1
        some, full = (x.reshape(*x.shape[:-2], -1, height, x.shape[-1]) for x in found)
        return Coverage(some.any(-2), full.all(-2))

    def seen_keys(self, whole: ArrayTile) -> jax.Array:
        columns = self._matrix().any((-3, -2))[..., None, :]
        return whole.lookup(columns, whole.per_key(lambda s: self._block(whole.coordinates, s, 1)))

    def _matrix(self) -> jax.Array:
        return self.table.reshape(*self.table.shape[:-1], *self.shape)

    def _block(self, at: Coordinates, index: jax.Array, axis: int) -> jax.Array:
        """Of a query, on axis 0, or of a key. Padding lies in the block of the last real one."""
        slot = at.slot(jnp.clip(index, 0, at.grid[axis] - 1), of_keys=axis == 1)
        return jnp.minimum(divide(slot, self.size[axis])[0], self.shape[axis] - 1)
