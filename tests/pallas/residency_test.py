"""Every entry of every tile table keeps enough warps resident on every card."""

import collections

import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline, residency
from maskattn.pallas.gpu import ARCHS, Gpu

ENTRIES = list(residency.entries())
_TARGETS = {offline.TARGETS[x].arch: x for x in ("a100", "l4", "h100", "b200", "rtx5090")}
_COMPILED = [
    x
    for x in ENTRIES
    if x.arch in _TARGETS and x.dtype == "bfloat16" and x.value_head_size == x.head_size
]


def wanted_warps(entry):
    """Two for each of the four schedulers, but for the blocks that take over half of SMEM."""
    is_one_warpgroup = entry.family == "mma" or entry.name == "decode"
    if is_one_warpgroup and entry.head_size > 128:  # 64 rows of two operands take 64 KiB.
        return 4
    # Decoding waits for memory, and so spends SMEM on stages. Float32 also converts them there.
    is_small = Gpu.named(entry.arch).smem_bytes < 100 * 1024
    return 4 if entry.name == "decode" and (is_small or entry.dtype == "float32") else 8


class CountTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm89", 128, 255, 50_176, 8),  # With the driver's 1 KiB each, two fill 100 KiB.
        ("sm89", 128, 255, 50_176 + 1, 4),  # Mosaic's static byte is then one too many.
        ("sm80", 128, 255, 1024, 8),
        ("sm80", 128, 168, 1024, 12),
        ("sm80", 128, 169, 1024, 8),  # Which is rounded up to 176.
        ("sm90", 384, 168, 227 * 1024, 12),
        ("sm90", 384, 168, 227 * 1024 + 1, 0),
    )
    def test_shared_memory_and_registers_both_limit(self, arch, threads, registers, smem, warps):
        self.assertEqual(residency.resident_warps(arch, threads, registers, smem), warps)


class TablesTest(parameterized.TestCase):
    @parameterized.parameters(*ARCHS)
    def test_every_entry_that_fits_keeps_its_warps_resident(self, arch):
        found = {x: x.fewest_warps() for x in ENTRIES if x.arch == arch}
        too_few = {str(x): n for x, n in found.items() if n is not None and n < wanted_warps(x)}
        self.assertEmpty(too_few)

    def test_no_entry_escapes_that_by_fitting_nowhere(self):
        fits = collections.defaultdict(bool)
        for x in ENTRIES:
            fits[x.family, x.name, x.head_size, x.tiles] |= x.fewest_warps() is not None
        self.assertEmpty([entry for entry, somewhere in fits.items() if not somewhere])
        self.assertSameElements([family for family, *_ in fits], ["mma", "wgmma", "tcgen05"])


class CompiledTest(parameterized.TestCase):
    """The count without a compiler is a lower bound on that from ptxas' report."""

    def check(self, entry):
        offline.skip_unless_available()
        target = _TARGETS[entry.arch]
        kernel = offline.run(target, entry.compile, target)
        self.assertGreaterEqual(residency.compiled_warps(target, kernel), entry.fewest_warps())

    @parameterized.parameters(("sm89", "mma"), ("sm90", "wgmma"), ("sm100", "tcgen05"))
    @pytest.mark.long
    def test_a_forward_entry(self, arch, family):
        kind = arch, family, "forward", 128
        self.check(next(entry for entry in _COMPILED if entry[:4] == kind))

    @parameterized.named_parameters((str(x), x) for x in _COMPILED if x.is_plain)
    @pytest.mark.slow
    def test_every_plain_entry(self, entry):
        if entry.kernel() is None:
            self.skipTest("The card takes a later entry.")
        self.check(entry)


if __name__ == "__main__":
    absltest.main()
