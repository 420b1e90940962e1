"""Classifies a pattern's tiles as empty, partial or full, and finds keys that no query sees.

Patterns are already padded to whole tiles. No `T x S` array is built.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index, Shape
from maskattn._problem.coordinates import Coordinates
from maskattn._problem.patterns import AllOf, Coverage, Flags, Pattern, TileExtent
from maskattn._problem.ranges import Range
from maskattn._problem.tile import ArrayTile
from maskattn._problem.unpadded import Spans, seen_through_spans

_PAIRS_PER_ROUND = 2**22  # Bounds the memory of `refine`.


def batch_head_shape(pattern: Pattern | None, coords: Coordinates) -> Shape:
    """The batch and head axes along which the pattern varies, and 1 for the others."""
    shapes = (x.shape[:-2] for x in jax.tree.leaves((pattern, coords)))
    return jnp.broadcast_shapes((1,) * (coords.batch_rank + 1), *shapes)


def estimate(pattern: Pattern, region: ArrayTile) -> Coverage:
    """A cheap coverage of `region`, which may call an empty or full tile partial."""
    height, width = region.global_coordinates.grid[2:]
    queries = region.per_query(lambda t: (t[..., ::height, :], t[..., height - 1 :: height, :]))
    keys = region.per_key(lambda s: (s[..., ::width], s[..., width - 1 :: width]))
    shape = *region.shape[:-2], region.shape[-2] // height, region.shape[-1] // width
    tiles = pattern.coverage(region, TileExtent(queries, keys))
    return Coverage(*(jnp.broadcast_to(x, shape) for x in tiles))


def seen_keys(pattern: Pattern, whole: ArrayTile) -> jax.Array | None:
    """Per key, whether any query sees it. None if only `refine` can tell."""
    children = pattern.children if isinstance(pattern, AllOf) else (pattern,)
    flags = [x for x in children if isinstance(x, Flags)]
    key_flags = [x for x in flags if x.flags.shape[-2] == 1]
    query_flags = [x for x in flags if x.flags.shape[-1] == 1 and x not in key_flags]
    rest = [x for x in children if x not in key_flags + query_flags]
    real_queries = lambda: AllOf(tuple(query_flags)).visible(whole) if query_flags else None
    seen: jax.Array | None = None
    if all(isinstance(x, Range) for x in rest):
        (ranges,) = rest or [Range(())]
        assert isinstance(ranges, Range)
        seen = ranges.seen_keys(whole, real_queries())
    elif whole.global_coordinates.is_aligned and pattern.seen_on_diagonal:
        diagonal = _Diagonal(whole.shape, whole.global_coordinates)
        each = (x.seen_keys(whole) if isinstance(x, Range) else x.visible(diagonal) for x in rest)
        seen = functools.reduce(jnp.logical_and, each)
    elif all(isinstance(x, Range | Spans) for x in rest):
        seen = seen_through_spans(rest, whole, real_queries())
    elif len(rest) == 1 and not query_flags:
        seen = rest[0].seen_keys(whole)
    if seen is None:
        return None
    seen = functools.reduce(jnp.logical_and, [x.visible(whole) for x in key_flags], seen)
    return jnp.broadcast_to(seen, (*seen.shape[:-1], whole.shape[-1]))


class _Diagonal(ArrayTile):
    """Evaluates a pattern on the diagonal only, as one row over the keys."""

    def read[T](self, arrays: T) -> T:
        def along_keys(x: jax.Array) -> jax.Array:
            if x.shape[-2] == 1:
                return x
            widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, self.shape[-1] - x.shape[-2], 0)]
            return lax.pad(x.mT, jnp.zeros((), x.dtype), widths)

        return jax.tree.map(along_keys, arrays)


def refine(
    pattern: Pattern, region: ArrayTile, tiles: Coverage, seen: jax.Array
) -> tuple[Coverage, jax.Array]:
    """Makes an `estimate` exact by evaluating its partial tiles, and marks their `seen` keys."""
    assert region.start is not None
    (height, width), shape = region.global_coordinates.grid[2:], tiles.some.shape
    first_query, first_key = region.start[-2:]
    # Numbers the partial tiles from 1. Each round finds the next `count` by binary search.
    rank = jnp.cumsum((tiles.some & ~tiles.full).reshape(-1), dtype=jnp.int32)
    count = max(1, min(tiles.some.size, _PAIRS_PER_ROUND // (height * width)))
    tile_shape = (1,) * (len(shape) - 2) + (height, width)

    def evaluate(*index: Index) -> jax.Array:
        start = *index[:-2], first_query + index[-2] * height, first_key + index[-1] * width
        tile = dataclasses.replace(region, shape=tile_shape, start=start)
        return jnp.broadcast_to(pattern.visible(tile), tile_shape).reshape(height, width)

    def one_round(n: jax.Array, state: tuple[Coverage, jax.Array]) -> tuple[Coverage, jax.Array]:
        (some, full), seen = state
        ranks = jnp.minimum(n * count + 1 + jnp.arange(count, dtype=jnp.int32), rank[-1])
        index = jnp.unravel_index(jnp.searchsorted(rank, ranks, method="scan_unrolled"), shape)
        visible = jax.vmap(evaluate)(*(x.astype(jnp.int32) for x in index))
        keys = visible.any(1)
        exact = Coverage(some.at[index].set(keys.any(1)), full.at[index].set(visible.all((1, 2))))
        return exact, seen.at[(*index[:-2], index[-1])].max(keys.astype(seen.dtype))

    new = jnp.repeat(tiles.full.any(-2)[..., None], width, axis=-1).astype(jnp.int32)
    rounds = (rank[-1] + count - 1) // count
    tiles, new = lax.fori_loop(jnp.int32(0), rounds, one_round, (tiles, new))
    new = (new.reshape(*shape[:-2], 1, -1) != 0) | region.read(seen)
    return tiles, lax.dynamic_update_slice_in_dim(seen, new, first_key, -1)
