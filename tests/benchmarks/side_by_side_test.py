"""The benchmark behind the README's table."""

import jax
import pytest
from absl.testing import absltest

from benchmarks import side_by_side, timing


class SideBySideTest(absltest.TestCase):
    @pytest.mark.long
    def test_only_jax_nn_holds_the_score_matrix(self):
        if jax.default_backend() != "cpu":
            self.skipTest("It compares the three on a CPU.")
        (figures,) = side_by_side.gradients(timing.Clock(False, 1), [(1, 2048, 1, 16)])
        found = {figure.name: figure.value for figure in figures}
        scores, gradients = 2048 * 2048 * 4 / 2**20, 3 * 2048 * 16 * 4 / 2**20
        self.assertGreater(found.pop("jax.nn: memory"), scores)
        self.assertBetween(found["maskattn: memory"], gradients, scores / 2)
        self.assertGreater(min(found.values()), 0)


if __name__ == "__main__":
    absltest.main()
