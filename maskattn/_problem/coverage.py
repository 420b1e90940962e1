"""Which tiles a pattern leaves empty, partial or full, and which keys it lets no query see.

Patterns here are padded to whole tiles. Nothing here holds an array with an entry a pair.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index, Shape
from maskattn._problem import unpadded
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.patterns import AllOf, Coverage, Flags, Pattern, TileExtent
from maskattn._problem.ranges import Range
from maskattn._problem.tile import ArrayTile
from maskattn._problem.unpadded import Spans

# Doubtful tiles are settled in rounds of at most this many pairs.
_PAIRS_A_ROUND = 2**22


def batch_head_shape(pattern: Pattern | None, at: Coordinates) -> Shape:
    """The sizes of the batch axes and the head axis over which a pattern varies."""
    shapes = (x.shape[:-2] for x in jax.tree.leaves((pattern, at)))
    return jnp.broadcast_shapes((1,) * (at.batch_rank + 1), *shapes)


def estimate(pattern: Pattern, region: ArrayTile) -> Coverage:
    """The coverage of each tile of `region`, from summaries. It errs only towards partial."""
    height, width = region.unread.grid[2:]
    queries = region.per_query(lambda t: (t[..., ::height, :], t[..., height - 1 :: height, :]))
    keys = region.per_key(lambda s: (s[..., ::width], s[..., width - 1 :: width]))
    shape = *region.shape[:-2], region.shape[-2] // height, region.shape[-1] // width
    found = pattern.coverage(region, TileExtent(queries, keys))
    return Coverage(*(jnp.broadcast_to(x, shape) for x in found))


def seen_keys(pattern: Pattern, whole: ArrayTile) -> jax.Array | None:
    """An operand of the keys that some query sees, or None if only `settle` can tell."""
    parts = pattern.children if isinstance(pattern, AllOf) else (pattern,)
    is_flags_by = lambda part, axis: isinstance(part, Flags) and part.flags.shape[-3 - axis] == 1
    by_key = [part for part in parts if is_flags_by(part, -1)]
    by_query = [part for part in parts if is_flags_by(part, -2) and part not in by_key]
    rest = [part for part in parts if part not in by_key + by_query]
    found: jax.Array | None = None
    if all(isinstance(part, Range) for part in rest):
        (ranges,) = rest or [Range(())]
        assert isinstance(ranges, Range)
        found = ranges.seen_keys(whole, AllOf(tuple(by_query)).visible(whole) if by_query else None)
    elif whole.unread.is_aligned and pattern.is_reflexive:
        diagonal = _Diagonal(whole.shape, whole.unread)
        each = (x.seen_keys(whole) if isinstance(x, Range) else x.visible(diagonal) for x in rest)
        found = functools.reduce(jnp.logical_and, each)
    elif all(isinstance(part, Range | Spans) for part in rest):
        real_queries = AllOf(tuple(by_query)).visible(whole) if by_query else None
        found = unpadded.seen_through_spans(rest, whole, real_queries)
    elif len(rest) == 1 and not by_query:
        found = rest[0].seen_keys(whole)
    if found is None:
        return None
    found = functools.reduce(jnp.logical_and, [part.visible(whole) for part in by_key], found)
    return jnp.broadcast_to(found, (*found.shape[:-1], whole.shape[-1]))


class _Diagonal(ArrayTile):
    """Pairs each key with its own query."""

    def read[T](self, operands: T) -> T:
        def along_keys(x: jax.Array) -> jax.Array:
            if x.shape[-2] == 1:
                return x
            widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, self.shape[-1] - x.shape[-2], 0)]
            return lax.pad(x.mT, jnp.zeros((), x.dtype), widths)

        return jax.tree.map(along_keys, operands)


def settle(
    pattern: Pattern, region: ArrayTile, found: Coverage, seen: jax.Array
) -> tuple[Coverage, jax.Array]:
    """Makes an estimate exact by evaluating the tiles that it calls partial, and only those.

    It also adds the keys that the region's queries see to `seen`, an operand over all keys.
    """
    assert region.start is not None
    (height, width), shape = region.unread.grid[2:], found.some.shape
    first_query, first_key = region.start[-2:]
    rank = jnp.cumsum((found.some & ~found.full).reshape(-1), dtype=jnp.int32)
    a_round = max(1, min(found.some.size, _PAIRS_A_ROUND // (height * width)))
    box = (1,) * (len(shape) - 2) + (height, width)

    def evaluate(*at: Index) -> jax.Array:
        start = *at[:-2], first_query + at[-2] * height, first_key + at[-1] * width
        tile = dataclasses.replace(region, shape=box, start=start)
        return jnp.broadcast_to(pattern.visible(tile), box).reshape(height, width)

    def settle_round(n: jax.Array, state: tuple[Coverage, jax.Array]) -> tuple[Coverage, jax.Array]:
        (some, full), seen = state
        wanted = jnp.minimum(n * a_round + 1 + jnp.arange(a_round, dtype=jnp.int32), rank[-1])
        at = jnp.unravel_index(jnp.searchsorted(rank, wanted, method="scan_unrolled"), shape)
        visible = jax.vmap(evaluate)(*(x.astype(jnp.int32) for x in at))
        keys = visible.any(1)
        exact = Coverage(some.at[at].set(keys.any(1)), full.at[at].set(visible.all((1, 2))))
        return exact, seen.at[(*at[:-2], at[-1])].max(keys.astype(seen.dtype))

    own = jnp.repeat(found.full.any(-2)[..., None], width, axis=-1).astype(jnp.int32)
    rounds = (rank[-1] + a_round - 1) // a_round
    found, own = lax.fori_loop(jnp.int32(0), rounds, settle_round, (found, own))
    own = (own.reshape(*shape[:-2], 1, -1) != 0) | region.read(seen)
    return found, lax.dynamic_update_slice_in_dim(seen, own, first_key, -1)
