"""Seeded random calls: a shape, an offset, and a random composition of every kind of mask."""

import numpy as np

from tests import conformance_cases as cases
from tests import mask_twins as twins

_LENGTHS = 1, 2, 31, 32, 33, 64, 75, 97, 128, 150
_BATCH_SHAPES = (), (1,), (2,), (3,), (2, 2), (1, 2)


def _checkered(batch, head, i, j, size):
    return (i // size + j // size + batch + head) % 3 == 0


def _early_rows(batch, head, i, j, size):
    return i < size * (head + 1)


def _late_keys(batch, head, i, j, size):
    return j >= size * batch


def _diagonals(i, j, period):
    return (i - j) // 40 % (period % 4 + 1) == 0


class _Draw:
    def __init__(self, rng, case):
        self.rng, self.case = rng, case
        self.longest = max(case.T, case.S)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def batch(self):
        """No batch axes, or all of them, each of full size or 1."""
        return self.pick((), self.case.batch, tuple(self.pick(1, n) for n in self.case.batch))

    def size(self, low=0):
        """An int or a per-batch array, which favours the ends of the range and of tiles."""
        shape = self.batch()
        special = self.rng.choice([low, 1, 31, 32, 33, 64, self.longest, cases.INT32_MAX], shape)
        ordinary = self.rng.integers(low, self.longest + 1, shape)
        return np.where(self.rng.random(shape) < 0.3, special, ordinary)

    def ids(self, length, low, high):
        """Runs of equal numbers, in no order."""
        shape = *self.batch(), length
        run = np.cumsum(self.rng.random(shape) < self.pick(0.02, 0.05, 0.5), -1)
        return self.rng.integers(low, high, length + 1)[run]

    def positions(self):
        if self.case.T != self.case.S or self.rng.random() < 0.5:
            return None
        return (np.arange(self.case.T) + self.ids(self.case.T, 0, 40)) % 70 - 2

    def either_or_both(self, a, b):
        return self.pick((a, b), (a, None), (None, b))

    def array(self):
        full = *self.case.batch, self.case.N, self.case.T, self.case.S
        shape = [self.pick(1, n, n) for n in full][self.pick(0, 0, len(full) - 2) :]
        blocks = self.rng.choice([0, 0, 0.01, 0.5, 1, 1], (*shape[:-2], 12, 12))
        density = blocks.repeat(64, -2).repeat(64, -1)[..., : shape[-2], : shape[-1]]
        return self.rng.random(shape) < density

    def blocks(self):
        size = [self.pick(1, 7, 32, 64, 128, 1000) for _ in range(2)]
        counts = (-(-length // n) for length, n in zip((self.case.T, self.case.S), size))
        shape = [self.pick(1, n, n) for n in (*self.case.batch, self.case.N, *counts)]
        return twins.blocks(self.rng.random(shape) < self.pick(0.1, 0.6), size)

    def leaf(self):
        sizes = self.case.T, self.case.S
        return self.pick(
            twins.causal,
            lambda: twins.window(*self.either_or_both(self.size(), self.size())),
            lambda: twins.chunked(self.size(low=1), self.positions()),
            lambda: twins.prefix(self.size(), self.positions()),
            lambda: twins.lengths(*self.either_or_both(self.size(), self.size())),
            lambda: twins.padding(*self.either_or_both(*(self.ids(n, 0, 3) > 0 for n in sizes))),
            lambda: twins.segments(*(self.ids(n, -1, 3) for n in sizes)),
            lambda: twins.dense(self.array()),
            self.blocks,
            lambda: twins.elementwise(_diagonals, self.size()[..., None, None, None]),
            lambda: twins.from_function(
                self.pick(_checkered, _early_rows, _late_keys), self.rng.integers(1, 70)
            ),
        )()

    def mask(self, leaves):
        if leaves == 1:
            mask = self.leaf()
        else:
            left = self.rng.integers(1, leaves)
            a, b = self.mask(left), self.mask(leaves - left)
            mask = self.pick(a & b, a & b, a | b)
        return ~mask if self.rng.random() < 0.15 else mask


def case(seed, *, stretch=1, **fields):
    """A `Case` whose lengths are up to `150 * stretch`."""
    rng = np.random.default_rng(seed)
    queries, keys = (int(n + (stretch - 1) * rng.integers(n + 1)) for n in rng.choice(_LENGTHS, 2))
    heads, key_heads = [(1, 1), (2, 1), (2, 2), (4, 2)][rng.integers(4)]
    batch = _BATCH_SHAPES[rng.integers(len(_BATCH_SHAPES))]
    keys = queries if rng.random() < 0.4 else keys
    shape = cases.Case(queries, keys, batch, heads, key_heads, **fields)
    draw = _Draw(rng, shape)
    offset = draw.pick(0, keys - queries, rng.integers(-queries, keys + 1, draw.batch()))
    mask = draw.mask(draw.pick(1, 2, 2, 3, 3, 4, 5))
    aligned = queries == keys and not np.any(offset)
    return shape.but(mask=lambda _: mask, data={} if aligned else dict(query_offset=offset))
