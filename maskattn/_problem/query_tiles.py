"""A ragged step as a batch of query tiles, which every backend can run.

The step's operands have the sequences for a batch axis, and all of its rows for queries. A tile is
a few rows of one sequence. It becomes a batch entry, with its own part of each operand.
"""

import dataclasses

import jax
import jax.numpy as jnp

from maskattn._base.records import axes_of, record, static
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.problem import Problem
from maskattn._problem.sources import PagedKV

_ROWS = 64  # Of the decoding kernel's tile, which holds a token's queries of one key head each.
_FEWEST_PAIRED = 4  # Full tiles. A smaller step gains nothing from pairing them.


@record
class QueryTiles:
    """Sequence `b` has the tiles from `b + starts[b] // size`, which needs no running sum.

    That leaves some tiles past the end of their sequence, and always the last. A mask empties them.
    With a `size` of 1, each row is simply its own tile, and nothing is gathered.
    """

    starts: jax.Array  # `[B + 1]`, in order.
    tokens: int = static()
    size: int = static()

    @staticmethod
    def of(starts: jax.Array, tokens: int, group: int, *, is_batch_invariant: bool) -> "QueryTiles":
        """A step with at most a row a sequence is for decoding, and gets a tile for each token.

        That spares it the padding, unless a sequence's bits may not depend on the step's shape.
        """
        is_decoding = tokens < len(starts) and not is_batch_invariant
        return QueryTiles(starts, tokens, 1 if is_decoding else max(_ROWS // group, 1))

    @property
    def count(self) -> int:
        return self.tokens if self.size == 1 else len(self.starts) + self.tokens // self.size

    def take[T](self, tree: T) -> T:
        """The tiles' parts of a tree of operands."""
        sequence, first = self._places()
        rows = jnp.minimum(first[:, None] + jnp.arange(self.size, dtype=jnp.int32), self.tokens - 1)

        def take(x: jax.Array, axes: str) -> jax.Array:
            axis = axes.find("t") + 1
            if not axis or (x.shape[axis] == 1 and axes != "tn-"):
                return x if len(x) == 1 else x.at[sequence].get(mode="promise_in_bounds")
            if self.size == 1 and len(x) == 1:
                return x.swapaxes(0, axis)
            at = 0 if len(x) == 1 else sequence[:, None], rows
            return jnp.moveaxis(
                jnp.moveaxis(x, axis, 1).at[at].get(mode="promise_in_bounds"), 1, axis
            )

        return jax.tree.map(take, tree, axes_of(tree))

    def problem(self, whole: Problem) -> Problem:
        tiled = self.take(whole)
        rows = TokenRuns((self._places()[1][:, None, None, None],), self.size)
        at = dataclasses.replace(tiled.coordinates, queries=(rows,))
        source = tiled.source
        if isinstance(source, PagedKV) and not source.is_quantised and self._has_room_for_chunks:
            source = dataclasses.replace(source, partner=self._partners()[:, None, None, None])
        return dataclasses.replace(tiled, coordinates=at, source=source)

    def rows(self, sequence: jax.Array, is_real: jax.Array) -> jax.Array:
        """Where each row of the step lies among the rows of all tiles, given its sequence."""
        row, start = jnp.arange(self.tokens, dtype=jnp.int32), self.starts[sequence]
        if self.size == 1:
            return row
        found = (sequence + start // self.size) * self.size + row - start
        return jnp.where(is_real, found, (self.count - 1) * self.size)

    @property
    def _has_room_for_chunks(self) -> bool:
        """Whether prefill can be a good part of the step: a full tile for every two sequences."""
        fewest = max(len(self.starts) // 2, _FEWEST_PAIRED)
        return self.size > 1 and self.tokens // self.size >= fewest

    def _partners(self) -> jax.Array:
        """`PagedKV.partner`. Each sequence's tiles pair up from its first."""
        sequence, first = self._places()
        start, stop = self.starts[sequence], self.starts[sequence + 1]
        is_second = (first - start) // self.size % 2 == 1
        is_paired = jnp.where(is_second, first, first + self.size) < stop
        return jnp.where(is_paired, 1 - 2 * is_second.astype(jnp.int32), 0)

    def _places(self) -> tuple[jax.Array, jax.Array]:
        """Each tile's sequence and first row."""
        firsts = self.starts[:-1] // self.size
        if self.size > 1:
            firsts += jnp.arange(len(firsts), dtype=jnp.int32)
        tile = jnp.arange(self.count, dtype=jnp.int32)
        sequence = (firsts[1:] <= tile[:, None]).sum(-1, dtype=jnp.int32)
        own = tile - firsts[sequence]  # Negative ahead of the first sequence.
        return sequence, jnp.where(own < 0, self.tokens, self.starts[sequence] + own * self.size)
