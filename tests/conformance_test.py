"""Every implementation inherits the conformance suite."""

import pytest
from absl.testing import absltest

from tests import conformance, kernel_variants


class ReferenceTest(conformance.Suite):
    implementation = "reference"


class XlaTest(conformance.Suite, conformance.BiasShapes):
    implementation = "xla"


class _Kernels:
    variant_under_test: kernel_variants.Variant

    def setUp(self):
        self.implementation = self.variant_under_test.implementation()
        self.reproducible = self.implementation.reproducible
        super().setUp()


@pytest.mark.gpu
class Sm90Test(_Kernels, conformance.Suite):
    variant_under_test = kernel_variants.SM90


@pytest.mark.gpu
class Sm90ReproducibleTest(_Kernels, conformance.Suite):
    variant_under_test = kernel_variants.SM90_REPRODUCIBLE


@pytest.mark.gpu
class MmaTmaTest(_Kernels, conformance.Suite):
    variant_under_test = kernel_variants.MMA_TMA


@pytest.mark.gpu
class MmaCpAsyncTest(_Kernels, conformance.Suite):
    variant_under_test = kernel_variants.MMA_CP_ASYNC


if __name__ == "__main__":
    absltest.main()
