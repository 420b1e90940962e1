"""The conformance suite fails when the guard is patched out."""

import contextlib
import inspect
from unittest import mock

import jax
import pytest
from absl.testing import absltest, parameterized

from benchmarks.guard import UNGUARDED
from maskattn._math import guard
from tests import conformance_cases as cases
from tests import kernel_variants, oracle

# What goes wrong first without each part.
_SPOILT = dict(
    initial_row_max="output",
    zero_fully_masked="output",
    is_fully_masked="query|key|value",
    guarded_lse="query|key|value",
)
_OVER_TILES = cases.CASES["more_queries_than_keys"].but(T=520, N=1, K=1)


@contextlib.contextmanager
def _without(*names):
    jax.clear_caches()
    try:
        with mock.patch.multiple(guard, **{name: UNGUARDED[name] for name in names}):
            yield
    finally:
        jax.clear_caches()


class GuardTest(parameterized.TestCase):
    def assert_fails_without(self, name, implementation, case="more_queries_than_keys"):
        """The inputs are all finite here, so any NaN is the implementation's own."""
        inputs, expected = cases.prepared(cases.CASES.get(case, case))
        with _without(name):
            results = oracle.run(implementation, inputs)
        with self.assertRaisesRegex(AssertionError, f"({_SPOILT[name]}) is wrong"):
            expected.check(results)

    def test_every_part_of_the_guard_has_an_unguarded_twin(self):
        parts = [name for name, _ in inspect.getmembers(guard, inspect.isfunction)]
        self.assertCountEqual(parts, UNGUARDED)

    @parameterized.parameters(*UNGUARDED)
    def test_xla_needs(self, name):
        self.assert_fails_without(name, "xla", _OVER_TILES)

    @parameterized.parameters("initial_row_max", "zero_fully_masked")
    @pytest.mark.long
    def test_one_tile_of_xla_needs(self, name):
        """Its backward pass finds the empty rows as its forward pass does."""
        self.assert_fails_without(name, "xla")

    @parameterized.parameters(
        (kernel_variants.SM90, "initial_row_max", "more_queries_than_keys"),
        (kernel_variants.SM90, "guarded_lse", "more_queries_than_keys"),
        (kernel_variants.SM90, "zero_fully_masked", "decode_unused_cache"),
        (kernel_variants.MMA_TMA, "zero_fully_masked", "more_queries_than_keys"),
        (kernel_variants.MMA_CP_ASYNC, "initial_row_max", "more_queries_than_keys"),
    )
    @pytest.mark.long
    def test_kernels_need(self, variant, name, case):
        self.assert_fails_without(name, variant.implementation(), case)

    def test_the_reference_does_not_share_it(self):
        inputs, expected = cases.prepared(cases.CASES["more_queries_than_keys"])
        with _without(*UNGUARDED):
            expected.check(oracle.run("reference", inputs))


if __name__ == "__main__":
    absltest.main()
