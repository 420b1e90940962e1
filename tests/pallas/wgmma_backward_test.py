"""The machine code of sm90's fused backward kernel."""

import re

import pytest
from absl.testing import absltest, parameterized

from benchmarks import machine_code, offline
from benchmarks.cases import Case


class MachineCodeTest(parameterized.TestCase):
    @parameterized.parameters(
        Case.standard("causal", head_size=64),
        Case.standard("causal", head_size=128),
        Case("causal", (8, 2048, 12, 64)),  # The scheduler divides by 12.
    )
    @pytest.mark.long
    def test_dq_is_stored_while_dk_is_multiplied_and_nothing_spills(self, case):
        offline.skip_unless_available()
        kernel = machine_code.gradient("h100", case).kernel("backward")
        self.assertEqual((kernel.spill_bytes, kernel.warnings), (0, ()))
        # The code before each TMA reduction, of which each loop has one.
        *loops, _ = kernel.sass.split("UTMAREDG")
        self.assertLen(loops, 2)
        for code in loops:
            in_flight = re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)", code)[-1]
            self.assertGreater(int(in_flight, 16), 0)


if __name__ == "__main__":
    absltest.main()
