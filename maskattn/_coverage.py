"""Which tiles a pattern leaves empty, partial or full, and which keys it lets no query see.

Patterns here are padded to whole tiles. Nothing here holds an array with an entry a pair.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn import _pattern
from maskattn._pattern import All, AnyOf, Band, Bits, Ids, Not, Pattern, Side
from maskattn._tile import WORD, ArrayTile

# Doubtful tiles are settled in rounds of at most this many pairs.
_PAIRS_A_ROUND = 2**22
MAX_TILES = 2**31 - 1  # Of a survey, which numbers them in int32.


class Grid(NamedTuple):
    """How many queries and keys there are, and how many of each a tile holds."""

    queries: int
    keys: int
    query_tile: int
    key_tile: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.queries // self.query_tile, self.keys // self.key_tile


class Coverage(NamedTuple):
    """`[batch, head, query tile, key tile]`: whether some, and whether all pairs are visible."""

    some: jax.Array
    full: jax.Array


class Hull(NamedTuple):
    """`[batch, head, tile]`: the range that any row of a tile reaches, and that all rows do."""

    any_start: jax.Array
    any_stop: jax.Array
    all_start: jax.Array
    all_stop: jax.Array


def survey(pattern: Pattern, grid: Grid) -> tuple[Coverage, jax.Array]:
    """The coverage of every tile, and the keys that some query sees, `[batch, head, key]`."""
    shape = *_pattern.extent(pattern), *grid.shape
    if math.prod(shape) > MAX_TILES:
        raise ValueError(
            f"A mask with |, ~, masks.dense or masks.from_function can have at most {MAX_TILES} "
            f"tiles, got [batch, head, query tile, key tile] = {list(shape)}. Split the batch, or "
            "join only the other masks, with &, which has no such limit."
        )
    coverage = Coverage(*(jnp.broadcast_to(x, shape) for x in _estimate(pattern, grid)))
    if isinstance(pattern, Band):
        return coverage, seen_keys(pattern, grid)
    if isinstance(pattern, Bits):
        words = jnp.bitwise_or.reduce(pattern.words, axis=2, keepdims=True)
        whole = ArrayTile((0, 0, 0, 0), (*shape[:2], 1, grid.keys), shape[0])
        return coverage, whole.read_bits(words)[:, :, 0]
    return _settle(pattern, grid, coverage)


def may_show_a_pair(pattern: Pattern, queries: int, keys: int) -> jax.Array:
    """False only if every pair is hidden. It is cheap, and the pattern need not be padded."""
    return _estimate(pattern, Grid(queries, keys, queries, keys)).some.any()


def hull(side: Side, rows: int, tile: int, columns: int) -> Hull:
    """Joins the ranges of each `tile` rows."""
    start, stop = (_tiled(x, tile) for x in _ranges(side, rows, columns))
    live = start < stop
    return Hull(
        jnp.where(live, start, columns).min(-1),
        jnp.where(live, stop, 0).max(-1),
        start.max(-1),
        stop.min(-1),
    )


def seen_keys(band: Band, grid: Grid) -> jax.Array:
    """`[batch, head, key]`: whether a valid query lies in each key's range."""
    start, stop = _ranges(band.keys, grid.keys, grid.queries)
    if band.queries.valid is not None:
        before = _valid_before(band.queries.valid, grid.queries)
        start, stop = _look_up(before, start), _look_up(before, stop)
    return start < stop


def is_conjunction(pattern: Pattern) -> bool:
    """Whether the pattern is bands and ids joined by `&`."""
    parts = pattern.parts if isinstance(pattern, All) else [pattern]
    return all(isinstance(part, Band | Ids) for part in parts)


def conjunction_hull(pattern: Pattern, grid: Grid, *, key_major: bool) -> tuple[Hull, jax.Array]:
    """The hull of a conjunction's rows of tiles, and which tokens have a partner, in linear memory.

    Once the other axis is sorted by ids and then by slot, a token's partners are one run of it.
    """
    rows, columns = (grid.keys, grid.queries) if key_major else (grid.queries, grid.keys)
    ranges, ids = Side(), list[tuple[Any, Any]]()
    for part in pattern.parts if isinstance(pattern, All) else [pattern]:
        assert isinstance(part, Band | Ids)
        own, other = (part.keys, part.queries) if key_major else (part.queries, part.keys)
        if isinstance(part, Ids):
            ids.append((own, other))
            continue
        ranges = ranges.intersect(own)
        if other.valid is not None:
            ids.append((jnp.ones((1, 1, 1, 1), jnp.int32), other.valid))
    extent = _pattern.extent(pattern)
    slots = lax.broadcasted_iota(jnp.int32, (*extent, columns), 2)
    table = [jnp.broadcast_to(_tokens(x, columns), slots.shape) for _, x in ids]
    table = list(lax.sort([*table, slots], num_keys=len(table) + 1))
    low, high = (
        _search(table, [*(_tokens(x, rows) for x, _ in ids), bound], (*extent, rows))
        for bound in _ranges(ranges, rows, columns)
    )
    live = low < high
    start, stop = _look_up(table[-1], low), _look_up(table[-1], jnp.maximum(high - 1, 0)) + 1
    gapless = live & (stop - start == high - low)
    tile = grid.key_tile if key_major else grid.query_tile
    return Hull(
        _tiled(jnp.where(live, start, columns), tile).min(-1),
        _tiled(jnp.where(live, stop, 0), tile).max(-1),
        _tiled(start, tile).max(-1),
        _tiled(jnp.where(gapless, stop, 0), tile).min(-1),
    ), live


def _search(table: list[jax.Array], wanted: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """How many entries of a sorted table come before each wanted one. Both have several fields."""
    length = table[0].shape[-1]

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle, before = (low + high) // 2, jnp.zeros(shape, bool)
        for field, x in zip(table[::-1], wanted[::-1], strict=True):
            entry = _look_up(field, middle)
            before = (entry < x) | ((entry == x) & before)
        before &= low < high
        return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

    bounds = jnp.zeros(shape, jnp.int32), jnp.full(shape, length, jnp.int32)
    return lax.fori_loop(0, length.bit_length(), halve, bounds)[0]


def _tokens(operand: jax.Array, length: int) -> jax.Array:
    """A per-query or per-key operand as `[batch, head, length]`."""
    return jnp.broadcast_to(operand.reshape(*operand.shape[:2], -1), (*operand.shape[:2], length))


def _tiled(x: jax.Array, tile: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, tile)


def _ranges(side: Side, rows: int, columns: int) -> tuple[jax.Array, jax.Array]:
    start, stop = (
        jnp.full((1, 1, rows), default, jnp.int32) if x is None else _tokens(x, rows)
        for x, default in ((side.start, 0), (side.stop, columns))
    )
    if side.valid is not None:
        stop = stop * _tokens(side.valid, rows)
    start, stop = jnp.broadcast_arrays(start, stop)
    return start, stop


def _valid_before(valid: jax.Array, length: int) -> jax.Array:
    """`[batch, head, length + 1]`: how many valid tokens lie before each slot."""
    return jnp.pad(jnp.cumsum(_tokens(valid, length), -1), ((0, 0), (0, 0), (1, 0)))


def _look_up(table: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, index, axis=-1, mode="clip")


def _estimate(pattern: Pattern, grid: Grid) -> Coverage:
    """A safe estimate, which errs only towards partial. It is exact for a lone band or bits."""
    match pattern:
        case Band():
            return _band_coverage(pattern, grid)
        case Ids():
            return _id_coverage(pattern, grid)
        case Bits():
            return _bit_coverage(pattern, grid)
        case Not():
            some, full = _estimate(pattern.part, grid)
            return Coverage(~full, ~some)
        case All() | AnyOf():
            join = jnp.logical_and if isinstance(pattern, All) else jnp.logical_or
            parts = [_estimate(part, grid) for part in pattern.parts]
            return Coverage(*(functools.reduce(join, xs) for xs in zip(*parts, strict=True)))


def _band_coverage(band: Band, grid: Grid) -> Coverage:
    rows = hull(band.queries, grid.queries, grid.query_tile, grid.keys)
    edges = jnp.arange(0, grid.keys + 1, grid.key_tile, dtype=jnp.int32)[None, None]
    full = (rows.all_start[..., None] <= edges[..., None, :-1]) & (
        rows.all_stop[..., None] >= edges[..., None, 1:]
    )
    start, stop = rows.any_start, rows.any_stop
    if band.keys.valid is not None:  # Measure in valid keys, not in slots.
        before = _valid_before(band.keys.valid, grid.keys)
        start, stop, edges = (_look_up(before, x) for x in (start, stop, edges))
        full &= (jnp.diff(edges) == grid.key_tile)[..., None, :]
    first = jnp.maximum(start[..., None], edges[..., None, :-1])
    return Coverage(first < jnp.minimum(stop[..., None], edges[..., None, 1:]), full)


def _id_coverage(ids: Ids, grid: Grid) -> Coverage:
    queries = _tiled(_tokens(ids.queries, grid.queries), grid.query_tile)[..., :, None, :]
    keys = _tiled(_tokens(ids.keys, grid.keys), grid.key_tile)[..., None, :, :]
    some = (queries.min(-1) <= keys.max(-1)) & (keys.min(-1) <= queries.max(-1))
    return Coverage(some, (queries.min(-1) == keys.max(-1)) & (keys.min(-1) == queries.max(-1)))


def _bit_coverage(bits: Bits, grid: Grid) -> Coverage:
    count, spare = -(-grid.key_tile // WORD), -grid.key_tile % WORD
    extent, (rows, columns) = bits.words.shape[:2], grid.shape
    words = jnp.broadcast_to(bits.words, (*extent, grid.queries, columns * count))
    words = words.reshape(*extent, rows, grid.query_tile, columns, count)
    # Only a tile that spans all keys can end inside a word.
    used = jnp.full(count, 2**WORD - 1, jnp.uint32).at[-1].set(jnp.uint32((2**WORD - 1) >> spare))
    used = jnp.broadcast_to(used, words.shape)
    return Coverage((words & used != 0).any((3, 5)), (words & used == used).all((3, 5)))


def _settle(pattern: Pattern, grid: Grid, estimate: Coverage) -> tuple[Coverage, jax.Array]:
    """Makes an estimate exact by evaluating the tiles that it calls partial, and only those."""
    shape, size = estimate.some.shape, estimate.some.size
    doubtful = (estimate.some & ~estimate.full).reshape(-1)
    a_round = max(1, min(size, _PAIRS_A_ROUND // (grid.query_tile * grid.key_tile)))
    rank = jnp.cumsum(doubtful, dtype=jnp.int32)

    def evaluate(b: jax.Array, h: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
        box = 1, 1, grid.query_tile, grid.key_tile
        tile = ArrayTile((b, h, row * grid.query_tile, column * grid.key_tile), box, shape[0])
        return jnp.broadcast_to(pattern.visible(tile), box)[0, 0]

    def settle_round(n: jax.Array, state: tuple[Coverage, jax.Array]) -> tuple[Coverage, jax.Array]:
        (some, full), seen = state
        first = n * a_round + 1
        wanted = first + jnp.minimum(jnp.arange(a_round, dtype=jnp.int32), rank[-1] - first)
        at = jnp.unravel_index(jnp.searchsorted(rank, wanted, method="scan_unrolled"), shape)
        visible = jax.vmap(evaluate)(*(x.astype(jnp.int32) for x in at))
        keys = visible.any(1)
        coverage = Coverage(some.at[at].set(keys.any(1)), full.at[at].set(visible.all((1, 2))))
        return coverage, seen.at[at[0], at[1], at[3]].max(keys.astype(seen.dtype))

    seen = jnp.repeat(estimate.full.any(2)[..., None], grid.key_tile, axis=-1).astype(jnp.int32)
    rounds = (rank[-1] - 1) // a_round + 1
    coverage, seen = lax.fori_loop(jnp.int32(0), rounds, settle_round, (estimate, seen))
    return coverage, seen.reshape(*shape[:2], grid.keys) != 0
