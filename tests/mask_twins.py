"""Each constructor of `maskattn.masks`, paired with its definition in NumPy's 64-bit integers."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maskattn import masks


class Indices(NamedTuple):
    """Arrays that broadcast to `[..., N, T, S]`."""

    batch: np.ndarray
    head: np.ndarray
    t: np.ndarray
    i: np.ndarray
    j: np.ndarray


def indices(shape, query_offset=None):
    *batch_shape, heads, queries, keys = shape
    batch = np.arange(math.prod(batch_shape)).reshape(batch_shape)
    head, t, j = np.ogrid[:heads, :queries, :keys]
    offset = 0 if query_offset is None else query_offset
    return Indices(_per_batch(batch), head, t, t + _per_batch(offset), j)


@dataclasses.dataclass(frozen=True)
class Twin:
    mask: masks.Mask
    sees: Callable[[Indices], np.ndarray]
    text: str

    def dense(self, shape, query_offset=None):
        return np.broadcast_to(self.sees(indices(shape, query_offset)), shape)

    def __and__(self, other):
        sees = lambda at: self.sees(at) & other.sees(at)
        return Twin(self.mask & other.mask, sees, f"({self.text} & {other.text})")

    def __or__(self, other):
        sees = lambda at: self.sees(at) | other.sees(at)
        return Twin(self.mask | other.mask, sees, f"({self.text} | {other.text})")

    def __invert__(self):
        return Twin(~self.mask, lambda at: ~self.sees(at), f"~{self.text}")


def _per_batch(x):
    return np.asarray(x, np.int64)[..., None, None, None]


def _per_query(x):
    return np.asarray(x)[..., None, :, None]


def _per_key(x):
    return np.asarray(x)[..., None, None, :]


def _unless_none(x, test):
    return np.True_ if x is None else test(x)


def causal():
    return Twin(masks.causal(), lambda at: at.j <= at.i, "causal")


def window(left, right):
    def sees(at):
        behind = _unless_none(left, lambda n: at.i - _per_batch(n) <= at.j)
        return behind & _unless_none(right, lambda n: at.j <= at.i + _per_batch(n))

    return Twin(masks.window(left=left, right=right), sees, f"window({left}, {right})")


def chunked(size, positions=None):
    def sees(at):
        i, j = (at.i, at.j) if positions is None else (_per_query(positions), _per_key(positions))
        return i // _per_batch(size) == j // _per_batch(size)

    return Twin(masks.chunked(size, positions=positions), sees, f"chunked({size})")


def prefix(length, positions=None):
    sees = lambda at: (at.j if positions is None else _per_key(positions)) < _per_batch(length)
    return Twin(masks.prefix(length, positions=positions), sees, f"prefix({length})")


def lengths(query=None, key=None):
    def sees(at):
        real = _unless_none(query, lambda n: at.t < _per_batch(n))
        return real & _unless_none(key, lambda n: at.j < _per_batch(n))

    return Twin(masks.lengths(query=query, key=key), sees, f"lengths({query}, {key})")


def padding(query=None, key=None):
    visible = (_unless_none(query, _per_query) != 0) & (_unless_none(key, _per_key) != 0)
    return Twin(masks.padding(query=query, key=key), lambda _: visible, "padding")


def segments(query_ids, key_ids=None):
    query, key = _per_query(query_ids), _per_key(query_ids if key_ids is None else key_ids)
    sees = lambda _: (query == key) & (key >= 0)
    return Twin(masks.segments(query_ids, key_ids), sees, "segments")


def dense(array):
    return Twin(masks.dense(array), lambda _: array, f"dense{list(array.shape)}")


def blocks(array, size):
    height, width = np.broadcast_to(size, 2)

    def sees(at):
        rows = np.take(array, at.t.ravel() // height, -2, mode="clip")
        return np.take(rows, at.j.ravel() // width, -1, mode="clip")

    return Twin(masks.blocks(array, size=size), sees, f"blocks({list(array.shape)}, {size})")


def elementwise(fn, *arrays):
    """`fn` may use only operators, which NumPy and JAX share."""
    return Twin(masks.elementwise(fn, *arrays), lambda at: fn(at.i, at.j, *arrays), fn.__name__)


def from_function(fn, *arrays):
    """`fn` may use only operators and indexing, which NumPy and JAX share."""
    sees = lambda at: fn(at.batch, at.head, at.i, at.j, *arrays)
    return Twin(masks.from_function(fn, *arrays), sees, fn.__name__)


def runs(values, counts):
    """`counts[n]` tokens of `values[n]`, one run after another."""
    return np.repeat(values, counts)


def positions_in_runs(counts):
    return np.concatenate([np.arange(count) for count in counts])
