"""Turns a ragged (varlen) step into a batch of query tiles, which every backend can run.

The step's side inputs have a batch axis of sequences, and a query axis of all of the step's rows.
Each tile is a few rows of one sequence, and becomes a batch entry with its slice of each input.
"""

import dataclasses

import jax
import jax.numpy as jnp

from maskattn._base.records import axes_of, record, static
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import Problem
from maskattn._problem.sources import PagedKV

_ROWS = 64  # The decode kernel's tile height. A token takes one row per head of its GQA group.
_MIN_PAIRED_TILES = 4  # A step with fewer full tiles gains nothing from pairing them.


@record
class QueryTiles:
    """Sequence `b`'s tiles start at `b + starts[b] // size`, which needs no prefix sum.

    So some tiles, and always the last, lie past the end of their sequence and are fully masked.
    If `size` is 1, each row is its own tile, and nothing is gathered.
    """

    starts: jax.Array  # `[B + 1]`: each sequence's first row, then the end.
    tokens: int = static()
    size: int = static()

    @staticmethod
    def of(starts: jax.Array, tokens: int, group: int, *, is_batch_invariant: bool) -> "QueryTiles":
        """A decode step, with at most one row per sequence, gets a tile per token to save padding.

        `is_batch_invariant` forbids that, since rounding would then depend on the step's shape.
        """
        is_decoding = tokens < len(starts) and not is_batch_invariant
        return QueryTiles(starts, tokens, 1 if is_decoding else max(_ROWS // group, 1))

    @property
    def count(self) -> int:
        return self.tokens if self.size == 1 else len(self.starts) + self.tokens // self.size

    def take[T](self, tree: T) -> T:
        """Gathers each tile's slice of every array in `tree`."""
        sequence, first = self._origins()
        rows = jnp.minimum(first[:, None] + jnp.arange(self.size, dtype=jnp.int32), self.tokens - 1)

        def take(x: jax.Array, axes: str) -> jax.Array:
            axis = axes.find("t") + 1
            if not axis or (x.shape[axis] == 1 and axes != "tn-"):
                return x if len(x) == 1 else x.at[sequence].get(mode="promise_in_bounds")
            if self.size == 1 and len(x) == 1:
                return x.swapaxes(0, axis)
            index = 0 if len(x) == 1 else sequence[:, None], rows
            gathered = jnp.moveaxis(x, axis, 1).at[index].get(mode="promise_in_bounds")
            return jnp.moveaxis(gathered, 1, axis)

        return jax.tree.map(take, tree, axes_of(tree))

    def problem(self, whole: Problem) -> Problem:
        tiled = self.take(whole)
        rows = TokenRuns((self._origins()[1][:, None, None, None],), self.size)
        coords = dataclasses.replace(tiled.coordinates, queries=(rows,))
        source = tiled.source
        if isinstance(source, PagedKV) and not source.is_quantised and self._may_have_prefill:
            source = dataclasses.replace(source, partner=self._partners()[:, None, None, None])
        return dataclasses.replace(tiled, coordinates=coords, source=source)

    def rows(self, sequence: jax.Array, is_real: jax.Array) -> jax.Array:
        """Each of the step's rows, given its sequence, as an index into the rows of all tiles."""
        row, start = jnp.arange(self.tokens, dtype=jnp.int32), self.starts[sequence]
        if self.size == 1:
            return row
        index = (sequence + start // self.size) * self.size + row - start
        return jnp.where(is_real, index, (self.count - 1) * self.size)

    @property
    def _may_have_prefill(self) -> bool:
        """Whether prefill can be much of the step: a full tile for every two sequences."""
        fewest = max(len(self.starts) // 2, _MIN_PAIRED_TILES)
        return self.size > 1 and self.tokens // self.size >= fewest

    def _partners(self) -> jax.Array:
        """`PagedKV.partner`. Each sequence's tiles pair up from its first."""
        sequence, first = self._origins()
        start, stop = self.starts[sequence], self.starts[sequence + 1]
        is_second = (first - start) // self.size % 2 == 1
        is_paired = jnp.where(is_second, first, first + self.size) < stop
        return jnp.where(is_paired, 1 - 2 * is_second.astype(jnp.int32), 0)

    def _origins(self) -> tuple[jax.Array, jax.Array]:
        """Each tile's sequence and first row."""
        firsts = self.starts[:-1] // self.size
        if self.size > 1:
            firsts += jnp.arange(len(firsts), dtype=jnp.int32)
        tile = jnp.arange(self.count, dtype=jnp.int32)
        sequence = (firsts[1:] <= tile[:, None]).sum(-1, dtype=jnp.int32)
        own = tile - firsts[sequence]  # Negative ahead of the first sequence.
        return sequence, jnp.where(own < 0, self.tokens, self.starts[sequence] + own * self.size)
