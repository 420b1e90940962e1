"""What sharded attention compiles to for several H100s. Nothing here is run."""

import re

import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

from benchmarks import offline, sharding

_STEPS = re.compile(r" (collective-permute(?:-start|-done)?|conditional|custom-call)\(")


def _compile(*args, **options):
    offline.skip_unless_available()
    return offline.run("h100", sharding.compile_gradient, *args, **options)


def _kinds(report):
    return {c.kind for c in sharding.collectives(report.hlo)}


class CompileTest(parameterized.TestCase):
    def _assert_has_both_kernels(self, report):
        for name in "forward", "backward":
            self.assertIn("HGMMA", report.kernel(name).sass)

    def _assert_transfers_overlap_the_kernels(self, report):
        """In the loop of either pass, the one transfer starts before the kernel and ends after."""
        bodies = re.findall(r" while\(.*body=(%[\w.-]+)", report.hlo)
        texts = [report.hlo.split(f"\n{body} (")[1].split("\n}")[0] for body in bodies]
        rings = [_STEPS.findall(text) for text in texts if "collective-permute" in text]
        overlapped = ["collective-permute-start", "conditional", "collective-permute-done"]
        self.assertEqual(rings, [overlapped] * 2)

    @pytest.mark.long
    def test_heads_on_an_automatic_axis_need_no_collective(self):
        report = _compile("heads", 4, 1024, axis_type=AxisType.Auto)
        self._assert_has_both_kernels(report)
        self.assertEmpty(_kinds(report))

    @parameterized.product(
        split=("batch", "heads", "sequence"), axis_type=(AxisType.Explicit, AxisType.Auto)
    )
    @pytest.mark.slow
    def test_collectives(self, split, axis_type):
        report = _compile(split, 4, 16384, batch=4, axis_type=axis_type)
        self._assert_has_both_kernels(report)
        self.assertEqual(_kinds(report), {"collective-permute"} if split == "sequence" else set())
        if split == "sequence":
            self._assert_transfers_overlap_the_kernels(report)

    @pytest.mark.slow
    def test_a_million_tokens_fit_eight_devices(self):
        report = _compile("zigzag", 8, sharding.LONGEST)
        self._assert_has_both_kernels(report)
        self.assertEqual(_kinds(report), {"collective-permute"})
        self._assert_transfers_overlap_the_kernels(report)
        self.assertLess(report.memory.total_bytes, offline.TARGETS["h100"].memory_gib * 2**30)

    # A ring of two takes less than its share.
    @parameterized.parameters(("heads", 2), ("heads", 4), ("sequence", 4))
    @pytest.mark.slow
    def test_twice_the_devices_halve_the_memory(self, split, devices):
        few, many = (_compile(split, n, 16384).memory.total_bytes for n in (devices, 2 * devices))
        self.assertLessEqual(2 * many, sharding.SCALING_SLACK * few)

    def test_zigzag_balances_causal_tiles_in_every_step(self):
        contiguous, zigzag = (sharding.causal_tiles(8, 16384, order) for order in (False, True))
        self.assertEqual(zigzag.sum(), contiguous.sum())
        np.testing.assert_array_equal(zigzag, np.broadcast_to(zigzag[0], zigzag.shape))
        self.assertGreater(contiguous.sum(1).max(), 10 * contiguous.sum(1).min())

    def test_collectives_are_found_in_plain_and_asynchronous_form(self):
        hlo = """
          %a = bf16[2,8]{1,0} all-gather(%x), dimensions={0}
          %b = ((f32[4]{0}), f32[4]{0}, u32[]) collective-permute-start(%y)
          %c = f32[4]{0} collective-permute-done(%b)
          %d = f32[4]{0} add(%all-reduce.1, %c)
        """
        wanted = [("all-gather", "bf16", 16), ("collective-permute", "f32", 4)]
        self.assertEqual(sharding.collectives(hlo), wanted)


if __name__ == "__main__":
    absltest.main()
