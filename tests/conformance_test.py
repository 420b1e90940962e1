"""Every implementation inherits the conformance suite. Each new program costs seconds to build, so
`make test` runs a share of it on the kernels, and `make test-slow` the rest."""

import functools
import re

import jax
import pytest
from absl.testing import absltest, parameterized

from tests import conformance, kernel_variants
from tests import conformance_cases as cases

pytestmark = pytest.mark.optimised

_ON_CPU = jax.default_backend() == "cpu"
_ON_SM90 = getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def _marked(**patterns):
    """Gives each mark to the tests, inherited ones too, whose names match its pattern."""

    def own_copy(test):
        return functools.wraps(test)(lambda self: test(self))

    def decorate(cls):
        for mark, pattern in patterns.items():
            names = [n for n in dir(cls) if n.startswith("test_") and re.search(pattern, n)]
            if not names:
                raise ValueError(f"No test of {cls.__name__} matches {pattern!r}.")
            for name in names:
                setattr(cls, name, getattr(pytest.mark, mark)(own_copy(getattr(cls, name))))
        return cls

    return decorate


def _all_but(*patterns):
    return f"^(?!.*({'|'.join(patterns)}))"


_CAUSAL_LAWS = "case_causal_130|diagonal|sum_to_one|first_row_is_the|from_the_future"
_FEATURES = "case_(padding|dense_bias|decode_drafts)"
_MORE_FEATURES = "case_(window|prefix_lm|more_queries|dropout|packed)|any_finite_number[12]|visit"
_LONG = "in_float32_(?!causal_192|decode_drafts|padding)|bias_gradient|vmap_of_the_gradient|other_tiles_64"


@_marked(
    slow="bias_gradient|in_float32|in_float64_(?!decode_drafts|nested|tiny)|over_only|scan",
    lower_bound="in_float64_tiny",
)
class ReferenceTest(conformance.Suite, conformance.WideFloats):
    implementation = "reference"


@_marked(
    slow="in_float(32|64)_(?!causal_130|padding|prefix_lm|tiny)",
    lower_bound="case_(padding|nested)|vmap_over_every|only_mask|remat",
)
class XlaTest(conformance.Suite, conformance.WideFloats):
    implementation = "xla"
    tile = 256 if _ON_CPU else None


@_marked(headline="case_causal_130$")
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

    @parameterized.named_parameters(
        ("64", (64, 32, 3), (64, 64, 1)), ("128", (128, 64, 3), (64, 128, 3))
    )
    def test_same_results_and_dropout_with_other_tiles(self, forward, backward):
        tiles = dict(forward_tiles=forward, backward_tiles=backward)
        self.implementation = self.kernels.implementation(**tiles)
        self.conform(*cases.prepared(cases.CASES["dropout"]))


@pytest.mark.gpu
@_marked(
    slow=_LONG
    if _ON_CPU
    else f"{_LONG}|scan|case_(chunked|decode_dense)|other_tiles|grad__without",
    lower_bound="case_(padding|dense_bias|decode_drafts)",
)
class Sm90Test(_Kernels):
    kernels = kernel_variants.SM90


@pytest.mark.gpu
@_marked(
    slow=_all_but(_FEATURES, _MORE_FEATURES) if _ON_CPU else _all_but("case_dropout", "number2"),
    lower_bound="case_dropout",
)
class Sm90ReproducibleTest(_Kernels):
    kernels = kernel_variants.SM90_REPRODUCIBLE


_MMA_LONG = f"{_LONG}|scan|other_tiles|test_grad_"


@pytest.mark.gpu
@_marked(
    slow=_all_but(_CAUSAL_LAWS, _FEATURES) if _ON_SM90 else f"{_MMA_LONG}|case_decode_dense",
    lower_bound="case_padding",
)
class MmaTmaTest(_Kernels):
    kernels = kernel_variants.MMA_TMA


@pytest.mark.gpu
@_marked(slow=f"{_MMA_LONG}|case_nested", lower_bound="case_padding")
class MmaCpAsyncTest(_Kernels):
    kernels = kernel_variants.MMA_CP_ASYNC


if __name__ == "__main__":
    absltest.main()
