"""Every implementation inherits the conformance suite. `tiers.py` says in which tier it runs."""

import dataclasses
import functools
from unittest import mock

import jax
import pytest
from absl.testing import absltest

from maskattn._backends import xla_steps
from tests import conformance, kernel_variants, oracle
from tests import conformance_cases as cases

pytestmark = pytest.mark.optimised

_ON_CPU = jax.default_backend() == "cpu"


@pytest.mark.reference
class ReferenceTest(conformance.Suite, conformance.WideFloats):
    implementation = "reference"


@pytest.mark.xla
class XlaTest(conformance.Suite, conformance.WideFloats):
    implementation = "xla"
    tile = 256 if _ON_CPU else None


@pytest.mark.conformance
@pytest.mark.long
@pytest.mark.xla
class XlaLoopsTest(conformance.Table, conformance.Contract):
    """Most cases are one tile for "xla". With small tiles they go through its loops."""

    implementation = "xla"
    tile = 64
    # A new function, since the steps are no part of `oracle.run`'s cache key.
    both_passes = staticmethod(
        jax.jit(functools.partial(oracle.both_passes), static_argnums=(0, 1))
    )

    def setUp(self):
        super().setUp()
        steps = dataclasses.replace(xla_steps.CPU, max_side=(64, 64), single_step=(0, 0))
        self.enter_context(mock.patch.multiple(xla_steps, CPU=steps, ACCELERATOR=steps))
        self.enter_context(mock.patch.object(oracle, "_optimised", self.both_passes))


@pytest.mark.gpu
class _Kernels(conformance.Suite, conformance.SplitFloat32):
    __test__ = False
    kernels: kernel_variants.Variant
    tile = 128

    def __init_subclass__(cls):
        cls.__test__ = True

    def setUp(self):
        self.implementation = self.kernels.implementation()
        self.reproducible = self.implementation.reproducible
        super().setUp()

    @pytest.mark.slow
    def test_same_results_and_dropout_with_other_tiles_64(self):
        self.check_other_tiles((64, 32, 3), (64, 64, 1))

    @pytest.mark.slow_on("mma")
    @pytest.mark.slow_on_gpu("wgmma", "tcgen05")
    def test_same_results_and_dropout_with_other_tiles_128(self):
        self.check_other_tiles((128, 64, 3), (64, 128, 3))

    def check_other_tiles(self, forward, backward):
        tiles = dict(forward_tiles=forward, backward_tiles=backward)
        self.implementation = self.kernels.implementation(**tiles)
        self.conform(*cases.prepared(cases.CASES["dropout"]))


@pytest.mark.wgmma
class Sm90Test(_Kernels):
    kernels = kernel_variants.SM90


@pytest.mark.wgmma
@pytest.mark.reproducible
class Sm90ReproducibleTest(_Kernels):
    kernels = kernel_variants.SM90_REPRODUCIBLE


@pytest.mark.tcgen05
class Sm100Test(_Kernels):
    kernels = kernel_variants.SM100
    tile = 256


@pytest.mark.tcgen05
@pytest.mark.reproducible
class Sm100ReproducibleTest(_Kernels):
    kernels = kernel_variants.SM100_REPRODUCIBLE
    tile = 256


@pytest.mark.mma
@pytest.mark.tma
class MmaTmaTest(_Kernels):
    kernels = kernel_variants.MMA_TMA


@pytest.mark.mma
@pytest.mark.cp_async
class MmaCpAsyncTest(_Kernels):
    kernels = kernel_variants.MMA_CP_ASYNC


if __name__ == "__main__":
    absltest.main()
