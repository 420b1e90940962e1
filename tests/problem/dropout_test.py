"""The dropout pattern is random. The conformance suite shows that all paths have the same one."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from tests import oracle

_SHAPE = 2, 3, 256, 256


def pattern(seed=0, rate=0.5, shape=_SHAPE, **options):
    dropout = dict(dropout_rate=rate, dropout_rng=jax.random.key(seed), **options)
    return oracle.dropout_pattern("xla", shape, np.float32, **dropout)


class DropoutTest(parameterized.TestCase):
    def assert_share(self, draws, chance, axis=None):
        """Within five standard deviations of a binomial draw."""
        shares = draws.mean(axis)
        deviation = np.sqrt(chance * (1 - chance) * shares.size / draws.size)
        np.testing.assert_allclose(shares, chance, rtol=0, atol=5 * deviation)

    @parameterized.parameters(0.01, 0.5, 0.9)
    def test_the_rate_holds_overall_and_for_every_query_and_key(self, rate):
        kept = pattern(rate=rate)
        for axis in None, (0, 1, 2), (0, 1, 3), (2, 3):
            self.assert_share(kept, 1 - rate, axis)

    def test_draws_are_independent_along_every_axis_and_of_another_keys(self):
        kept = pattern()
        self.assert_share(kept == pattern(seed=1), 0.5)
        self.assert_share(kept[0] == kept[1], 0.5)
        self.assert_share(kept[:, 0] == kept[:, 1], 0.5)
        for lag in 1, 2, 8, 32, 64, 128:
            self.assert_share(kept[..., lag:] == kept[..., :-lag], 0.5)
            self.assert_share(kept[..., lag:, :] == kept[..., :-lag, :], 0.5)
            self.assert_share(kept[..., lag:, lag:] == kept[..., :-lag, :-lag], 0.5)

    def test_broadcast_dropout_is_shared_by_batch_entries_and_heads(self):
        kept = pattern(broadcast_dropout=True)
        np.testing.assert_array_equal(kept, np.broadcast_to(kept[0, 0], _SHAPE))
        self.assert_share(kept[0, 0], 0.5)

    def test_more_keys_and_so_other_tiles_extend_the_same_pattern(self):
        np.testing.assert_array_equal(pattern(shape=(2, 3, 256, 600))[..., :256], pattern())


if __name__ == "__main__":
    absltest.main()
