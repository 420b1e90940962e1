"""Masks that say which keys each query sees, without a `T x S` array.

Query `t` sits at position `i = t + query_offset`, and key `s` at `j = s`. Under a layer's or a
cache's `valid`, `i` and `j` count real tokens. Combine masks with `&`, `|` and `~`. Sizes and data
may be traced. A per-batch array has all of the query's batch axes, each of full size or 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._problem import elementwise as _elementwise
from maskattn._problem import mask_kinds as _kinds
from maskattn._problem import masks as _masks
from maskattn._problem import programs as _programs
from maskattn._problem.blocks import BlockMask
from maskattn._problem.coordinates import MAX_LENGTH
from maskattn._problem.masks import Mask

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "chunked",
    "dense",
    "elementwise",
    "from_function",
    "lengths",
    "padding",
    "prefix",
    "segments",
    "window",
]


def causal() -> Mask:
    """`j <= i`."""
    return _kinds.Causal()


def window(*, left: ArrayLike | None, right: ArrayLike | None) -> Mask:
    """`i - left <= j <= i + right`. One of the two may be None, for no bound on that side."""
    _require_one("masks.window", left=left, right=right)
    size = lambda side, x: None if x is None else checks.int32s(f"masks.window's {side}", x, low=0)
    return _kinds.Window(size("left", left), size("right", right), "masks.window")


def chunked(size: ArrayLike, *, positions: ArrayLike | None = None) -> Mask:
    """`i // size == j // size`.

    `positions [..., T]` stands for both `i` and `j` in self-attention over packed rows, where a
    token's position is not its slot.
    """
    size = checks.int32s("masks.chunked's size", size, low=1)
    if positions is None:
        return _kinds.Chunked(size)
    return _kinds.ChunkedAt(size, *_positions("masks.chunked", positions))


def prefix(length: ArrayLike, *, positions: ArrayLike | None = None) -> Mask:
    """`j < length`, an int or a per-batch array. `causal() | prefix(n)` is a prefix LM.

    `positions [..., T]` stands for `j` in self-attention over packed rows.
    """
    length = checks.int32s("masks.prefix's length", length, low=0)
    if positions is None:
        return _kinds.Prefix(length)
    return _kinds.PrefixAt(length, *_positions("masks.prefix", positions))


def lengths(
    both: ArrayLike | None = None,
    /,
    *,
    query: ArrayLike | None = None,
    key: ArrayLike | None = None,
) -> Mask:
    """`t < query[b]` and `s < key[b]`: right padding, by slot and not by position.

    The unnamed argument stands for both.
    """
    query, key = _sides("masks.lengths", both, query, key)
    mask = _kinds.lengths(("masks.lengths' query", query), ("masks.lengths' key", key))
    return mask[0] if len(mask) == 1 else mask[0] & mask[1]


def padding(
    both: ArrayLike | None = None,
    /,
    *,
    query: ArrayLike | None = None,
    key: ArrayLike | None = None,
) -> Mask:
    """`query[b, t]` and `key[b, s]`: booleans, or integer 0s and 1s, that mark real tokens.

    The unnamed argument stands for both. It only hides padding, and moves no position.
    """
    query, key = _sides("masks.padding", both, query, key)
    flags = lambda side, x: None if x is None else checks.flags(f"masks.padding's {side}", x)
    return _kinds.Padding(flags("query", query), flags("key", key), symmetric=query is key)


def segments(query_ids: ArrayLike, key_ids: ArrayLike | None = None) -> Mask:
    """The ids of query and key are equal and not negative. They may come in any order."""
    query = _digits(checks.integers("masks.segments' query_ids", query_ids))
    key = query
    if key_ids is not None:
        key = _digits(checks.integers("masks.segments' key_ids", key_ids))
    count = max(len(query), len(key))
    query, key = (x + (x[0] * 0,) * (count - len(x)) for x in (query, key))
    return _kinds.Segments(query, key, symmetric=key_ids is None or key_ids is query_ids)


def dense(array: ArrayLike) -> Mask:
    """A boolean array that broadcasts to `[..., N, T, S]`. True attends."""
    return _masks.Dense(checks.booleans("masks.dense's array", array))


def blocks(array: ArrayLike, *, size: int | tuple[int, int]) -> Mask:
    """`array[..., n, t // size[0], s // size[1]]`, by slot. One int stands for both sizes.

    The booleans may be traced, as for blocks that are chosen at run time. Any size works, and at
    multiples of 128 the kernels work on the chosen blocks alone. On sm100 and sm103 that takes
    multiples of `(256, 128)`.
    """
    sizes = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"masks.blocks' size must be an int or a pair of ints, got {size!r}")
    height, width = (min(checks.static_int("masks.blocks' size", n, 1), MAX_LENGTH) for n in sizes)
    return BlockMask(checks.booleans("masks.blocks' array", array), (height, width))


def elementwise(fn: Callable[..., ArrayLike], *arrays: ArrayLike) -> Mask:
    """`fn(i, j, *entries)`: `jnp` code that sees one pair at a time, and returns a boolean.

    Each array broadcasts to `[..., N, T, S]`, and `fn` gets the pair's entry, as in
    `scores.elementwise`. The kernels evaluate it, so nothing is stored per pair.
    """
    checked = tuple(checks.array("masks.elementwise's arrays", x) for x in arrays)
    return _elementwise.MaskFunction(checked, _elementwise.trace("masks.elementwise", fn, checked))


def from_function(fn: Callable[..., ArrayLike], *arrays: Any) -> Mask:
    """`fn(batch, head, i, j, *arrays)`: elementwise `jnp` code that returns booleans.

    The four indices are int32 arrays that broadcast together, and `batch` counts through all batch
    axes in row-major order. Pass data in `arrays`: `fn` is static, so a new function recompiles.
    """
    _programs.check_signature(
        "masks.from_function", fn, ("batch", "head", "i", "j"), "arrays", len(arrays)
    )
    arrays = jax.tree.map(lambda x: checks.array("masks.from_function's arrays", x), arrays)
    for x in jax.tree.leaves(arrays):
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        checks.require_fit("masks.from_function's arrays", x, dtype)
    return _kinds.Function(arrays, fn)


def _require_one(name: str, **arguments: object) -> None:
    if all(x is None for x in arguments.values()):
        raise ValueError(f"{name} needs {' or '.join(arguments)}, got None for both")


def _sides[T](name: str, both: T | None, query: T | None, key: T | None) -> tuple[T | None, ...]:
    if both is None:
        _require_one(name, query=query, key=key)
        return query, key
    if query is not None or key is not None:
        raise ValueError(
            f"{name}'s unnamed argument marks queries and keys alike, so it cannot come with "
            "query= or key=. For two arrays, name both."
        )
    return both, both


def _positions(name: str, positions: ArrayLike) -> tuple[checks.AnyArray, checks.AnyArray]:
    """Checks `positions=`, for queries and keys. Traced ones keep their dtype until `_checked`."""
    name = f"{name}'s positions"
    positions = checks.integers(name, positions)
    checks.require_fit(name, positions, np.dtype(np.int32))
    if checks.concrete(positions) is not None:
        positions = checks.int32s(name, positions)
    return positions, positions


def _digits(ids: checks.AnyArray) -> tuple[checks.AnyArray, ...]:
    """Splits ids into 31-bit digits, lowest first, so that none is truncated to int32."""
    if isinstance(ids, np.ndarray):  # Host ids nearly always fit, whatever their dtype.
        largest = int(ids.max(initial=0))
    else:
        largest = jax.numpy.iinfo(ids.dtype).max
    if largest <= checks.INT32.max:
        return (checks.int32s("ids", ids),)
    shifts = range(0, largest.bit_length(), 31)
    low, *high = (((ids >> shift) & checks.INT32.max).astype(np.int32) for shift in shifts)
    return (low | -(ids < 0).astype(np.int32), *high)
