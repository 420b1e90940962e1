"""Launches, scratch and spills are exact for a compiler version, which the longer tier pins."""

import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline, overheads


def _each(calls):
    return parameterized.named_parameters((str(call), call) for call in calls)


@pytest.mark.long
class OverheadsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        offline.skip_unless_available()

    @_each(overheads.LAUNCHES)
    def test_launches(self, call):
        self.assertBetween(len(call.launches()), 1, overheads.LAUNCHES[call])
        self.assertNoCommonElements(call.launches(), ["sort", "while"])

    @_each(overheads.SCRATCH)
    def test_scratch(self, call):
        self.assertLessEqual(call.scratch_over_query(), overheads.SCRATCH[call])

    @_each(overheads.SHARED_MEMORY)
    def test_shared_keys_are_not_copied(self, call):
        self.assertLessEqual(call.scratch_mib(), overheads.SHARED_MEMORY[call])
        if call.implementation == "pallas":
            self.assertNotIn("while", call.compile().launches)

    @_each(overheads.NO_SPILLS)
    @pytest.mark.lower_bound
    def test_no_spills(self, call):
        self.assertEqual(call.spill_bytes(), 0)

    @_each(overheads.HMMA)
    def test_the_mma_backward_pass_has_five_products(self, call):
        self.assertEqual(call.backward_hmma_a_score(), overheads.HMMA[call])


if __name__ == "__main__":
    absltest.main()
