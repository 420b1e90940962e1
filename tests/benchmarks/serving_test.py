"""The targets of a decoding step that need no GPU, and the arithmetic of those that do."""

import types

import pytest
from absl.testing import absltest, parameterized

from benchmarks import decode, offline, serving


class CompiledTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        offline.skip_unless_available()

    @pytest.mark.long
    def test_a_step_through_a_cache_takes_six_launches(self):
        self.assertLessEqual(len(decode.compile_step("h100").launches), 6)

    @pytest.mark.long
    def test_one_over_pages_takes_one_more_to_check_their_owners_which_layers_share(self):
        one, two = (len(serving.compile_step(serving.EVEN, n).launches) for n in (1, 2))
        self.assertLessEqual(one, 7)
        self.assertLessEqual(two - one, 4)  # Two writes, the decoding kernel and the combine.

    @parameterized.parameters((serving.MIXED, 96, 1), (serving.LATENT, 160, 2))
    @pytest.mark.long
    def test_scratch_is_small_and_nothing_spills(self, mix, mib, kernels):
        report = serving.compile_step(mix)
        self.assertLessEqual(report.memory.temp_bytes, mib * 2**20)
        self.assertEqual([kernel.spill_bytes for kernel in report.kernels], [0] * kernels)

    @pytest.mark.long
    def test_a_chunk_runs_the_forward_kernels_loop_even_with_splits(self):
        mix = serving.MIXED._replace(lengths=(2048,) + (32768,) * 7, counts=(2048,) + (1,) * 7)
        self.assertTrue(all(figure.met for figure in serving.chunks(mix)))

    @parameterized.parameters(("h100", "float8_e4m3fn"), ("h100", "int8"), ("l4", "bfloat16"))
    @pytest.mark.long
    def test_the_loop_for_one_token_meets_its_targets(self, target, stored):
        figures = serving.main_loop(target, serving.EVEN._replace(stored=stored))
        self.assertEmpty([x.describe() for x in figures if x.met is False])

    @pytest.mark.slow
    def test_each_further_layer_of_a_ragged_step_takes_six_launches(self):
        one, two = (len(serving.compile_step(serving.MIXED, n).launches) for n in (1, 2))
        self.assertLessEqual(two - one, 6)


class RunTest(parameterized.TestCase):
    @parameterized.parameters(
        [serving.SMALL], [serving.Mix("", (700, 1500), None, 16, 1, 96, latent=64)]
    )
    @pytest.mark.slow
    def test_a_query_tile_reads_its_keys_once(self, mix):
        ((figure,),) = serving.reads(mix)
        self.assertBetween(figure.value, 1, 1.1)

    @pytest.mark.long
    def test_bandwidth_counts_live_tokens_and_a_copy_twice(self):
        mix = serving.Mix("", (64, 32), None, 2, 1, 8, stored="float8_e4m3fn")
        tick = types.SimpleNamespace(seconds=1e-9)
        clock = types.SimpleNamespace(
            basis="", notes=lambda _: [], measure=lambda _, calls: dict.fromkeys(calls, tick)
        )
        (figures,) = serving.bandwidth(clock, mix, "xla", is_hopper=True)
        for figure, wanted in zip(figures, (96 * 16, 2 * 128 * 16, 37.5), strict=True):
            self.assertAlmostEqual(figure.value, wanted)


if __name__ == "__main__":
    absltest.main()
