"""`scores.relative`: a T5-style bias, looked up in a table by the distance `j - i`."""

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base import checks
from maskattn._base.arrays import negate, where
from maskattn._base.checks import AnyArray
from maskattn._base.records import TABLE, array, record, static
from maskattn._math.limits import mask_threshold
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.scores import Score
from maskattn._problem.terms import LazyGradients, Term, TermResult, times
from maskattn._problem.tile import SparseGradient, Tile, distance_range, distances


@record
class RelativeScore(Score):
    table: AnyArray = array("-")
    left: int = static()
    _name = "scores.relative"
    _reads = Reads.DISTANCE

    def _term(self, info: CallInfo, dtype: jnp.dtype) -> Term:
        leading, table = (*info.batch_shape, info.heads), jnp.asarray(self.table, dtype)
        if not checks.broadcasts(table.shape[:-1], leading):
            raise ValueError(
                f"scores.relative's table must have shape [..., heads, L], whose axes before L "
                f"broadcast to {leading}, got {table.shape}"
            )
        table = jnp.expand_dims(table, range(len(leading) + 1 - table.ndim))[..., None, :]
        threshold = mask_threshold(self.table.dtype if self.table.dtype == jnp.float16 else dtype)
        return Relative(table[..., :1], table[..., -1:], table, self.left, threshold)


@record
class Relative(Term):
    """In a long sequence most distances exceed the table, and get its `first` or `last` entry.

    Those two are separate side inputs. A tile of such pairs then needs no gather, and their
    gradients are plain sums instead of atomic adds that contend for one address.
    """

    first: jax.Array
    last: jax.Array
    table: jax.Array = array(TABLE)
    left: int = static()
    threshold: float = static()  # An entry at or below it counts as `-inf`.
    may_give_infinity = True

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        (least, greatest), end = distance_range(tile), self.table.shape[-1] - 1
        all_first, all_last = self.left - least <= 0, self.left - greatest >= max(end, 1)
        needs_lookup = negate(all_first | all_last)
        needs_lookup = needs_lookup.any() if needs_lookup.ndim else needs_lookup
        index = lambda: self.left - distances(tile)
        entry = lambda: jnp.clip(index(), 0, end)
        is_first, is_last = lambda: index() <= 0, lambda: index() >= max(end, 1)
        is_between = lambda: (index() > 0) & (index() < end)

        def pullback(d: jax.Array) -> tuple[jax.Array, LazyGradients]:
            return d, [
                lambda: SparseGradient(d, is_first, needs_lookup, all_first),
                lambda: SparseGradient(d, is_last, needs_lookup, negate(all_first)),
                lambda: SparseGradient(d, is_between, needs_lookup, entry=entry),
            ]

        add = lambda entries: times(x, scale) + self._with_masked(entries)
        scores = lax.cond(
            needs_lookup,
            lambda: add(tile.lookup(self.table, entry())),
            lambda: add(where(all_first, *tile.read((self.first, self.last)))),
        )
        return TermResult(scores, pullback)

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        index = jnp.clip(j - i + self.left, 0, self.table.shape[-1] - 1)
        table = self._with_masked(self.table)
        return scores + jnp.take_along_axis(table, index, -1, mode="promise_in_bounds")

    def _with_masked(self, entries: jax.Array) -> jax.Array:
        return where(entries <= self.threshold, jnp.asarray(-jnp.inf, entries.dtype), entries)
