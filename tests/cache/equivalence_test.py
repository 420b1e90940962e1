"""Padding changes nothing: through every layer and cache, a sequence equals its own unpadded run.

That run is worked out in NumPy from the real tokens alone. Masks and scores get their positions,
and arrays are read at the slots that the documentation gives those tokens.
"""

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from tests import kernel_variants, padded_runs
from tests.padded_runs import MASKS, SCORES, STORES

_KINDS_A_SEED = 3
_SEEDS = len(MASKS) // _KINDS_A_SEED  # So many seeds take each store through every kind.
_ON_KERNELS = (
    ("nnx", ("window", "elementwise"), ("alibi", "relative")),
    ("dense", ("window", "blocks"), ("relative", "absolute")),
    ("rolling", ("chunked", "blocks"), ("alibi", "relative")),
    ("pages", ("prefix", "window"), ("relative",)),
)


def _drawn(store, seed):
    rotated = lambda kinds, count: np.roll(list(kinds), -count * (seed + STORES.index(store)))
    kinds = rotated(MASKS, _KINDS_A_SEED)[:_KINDS_A_SEED], rotated(SCORES, 2)[: 1 + (seed < _SEEDS)]
    return padded_runs.Run(store, *kinds, np.random.default_rng([seed, STORES.index(store)]))


class EquivalenceTest(parameterized.TestCase):
    @parameterized.product(store=STORES, seed=[0])
    @pytest.mark.long
    def test_random_steps(self, store, seed):
        _drawn(store, seed).check(jax.jit)

    @parameterized.product(store=STORES, seed=list(range(1, _SEEDS)))
    @pytest.mark.slow
    def test_the_other_kinds(self, store, seed):
        _drawn(store, seed).check(jax.jit)

    @parameterized.parameters("dense", "rolling", "pages", "linen", "nnx_memory")
    @pytest.mark.long
    def test_eager(self, store):
        _drawn(store, _SEEDS).check(lambda fn: fn)

    @parameterized.product(store=STORES, seed=list(range(_SEEDS, 4 * _SEEDS)))
    @pytest.mark.slow
    def test_more_random_steps(self, store, seed):
        _drawn(store, seed).check(jax.jit if seed % 3 else lambda fn: fn)

    @parameterized.product(store=("dense", "rolling", "nnx"), seed=[0])
    @pytest.mark.long
    def test_the_reference(self, store, seed):
        _drawn(store, seed).check(jax.jit, implementation="reference")


class KernelsTest(parameterized.TestCase):
    @parameterized.parameters(*_ON_KERNELS)
    @pytest.mark.long
    @pytest.mark.gpu
    def test_sm90(self, *case):
        self.check(kernel_variants.SM90, *case)

    @parameterized.product(
        case=_ON_KERNELS, variant=(kernel_variants.MMA_CP_ASYNC, kernel_variants.SM100)
    )
    @pytest.mark.slow
    def test_the_other_families(self, case, variant):
        self.check(variant, *case)

    def check(self, variant, *case):
        run = padded_runs.Run(*case, np.random.default_rng(0), steps=2)
        run.check(jax.jit, implementation=variant.implementation(), tolerance=2e-3)


if __name__ == "__main__":
    absltest.main()
