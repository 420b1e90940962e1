"""The `mma` backward kernel in each of its SMEM layouts, and its machine code."""

import dataclasses

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.experimental.mosaic import gpu as mgpu

from benchmarks import atomics, machine_code, offline
from maskattn._api import call
from maskattn._api.options import Options, StoredKV
from maskattn._problem.backend import WantedGradients
from maskattn.pallas.backend import PallasBackend
from maskattn.pallas.gpu import Gpu
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests.conformance_cases import F32, Case

A100 = dataclasses.replace(
    kernel_variants.MMA_CP_ASYNC,
    config=dataclasses.replace(kernel_variants.MMA_CP_ASYNC.config, arch="sm80"),
    target="a100",
)
L4, RTX5090 = kernel_variants.MMA_CP_ASYNC, kernel_variants.MMA_TMA

_REAL = np.arange(150) >= np.array([[0], [70]])
_PADDED = Case(
    150, 150, (2,), N=2, Dk=128, mask=lambda _: twins.causal() & twins.padding(_REAL, _REAL)
)
_TERMS = _PADDED.but(
    bias=(2, 150, 150), learned=("alibi_slopes",), options=dict(dropout_rate=0.25, softcap=4.0)
)
# A card, a case and any given tiles. Then what the kernel must be for the case to test it: where
# dS lies, whether the statistics come through SMEM, and the subtiles of a step.
LAYOUTS = dict(
    a100=(A100, _PADDED, None, ("apart", True, 2)),
    l4=(L4, _PADDED, None, ("query", False, 1)),
    l4_64=(L4, Case(150, 150, mask=lambda _: twins.causal()), None, ("query", False, 1)),
    a100_terms=(A100, _TERMS, None, ("apart", True, 2)),
    a100_float32=(A100, _PADDED.but(Dk=64, dtype=F32), None, ("query", True, 2)),
    rtx5090_clipped=(RTX5090, _PADDED.but(Dk=120), None, ("query", False, 1)),
    rtx5090_96=(RTX5090, _PADDED.but(Dk=96), None, ("apart", True, 1)),
    wider_values=(L4, _PADDED.but(Dk=32, Dv=128), (32, 64, 2), ("d_output", True, 1)),
    subtiles_over_q=(L4, _PADDED, (64, 64, 2), ("query", True, 2)),
)


def _layout(arch, tiles, arrays):
    def problem(query, key, value):
        return call.check(query, StoredKV(key, value), Options()).compile()

    traced = jax.eval_shape(problem, *(arrays[name] for name in ("query", "key", "value")))
    kernels = PallasBackend(Gpu.named(arch, interpret=True), backward_tiles=tiles)
    kernel, _ = kernels.backward_kernels(traced, WantedGradients())
    scratch = kernel.scratch()
    overlaid = (name for name in ("query", "d_output") if getattr(scratch, name).buffer.others)
    return next(overlaid, "apart"), scratch.statistics is not None, kernel.subtiles


@pytest.mark.gpu
class LayoutTest(parameterized.TestCase):
    def check(self, name):
        variant, case, tiles, layout = LAYOUTS[name]
        inputs = case.inputs()
        self.assertEqual(_layout(variant.config.arch, tiles, inputs.arrays), layout)
        found = oracle.run(variant.implementation(backward_tiles=tiles), inputs)
        oracle.expect(inputs, tf32=case.dtype == F32).check(found)

    @parameterized.parameters("a100", "l4")
    @pytest.mark.long
    def test_head_size_128(self, name):
        self.check(name)

    @parameterized.parameters(*list(LAYOUTS)[2:])
    @pytest.mark.long
    def test_the_others(self, name):
        self.check(name)


class MachineCodeTest(parameterized.TestCase):
    def test_an_atomic_in_the_accumulators_own_layout_would_touch_8_sectors(self):
        self.assertEqual(atomics.sectors(mgpu.WGMMA_LAYOUT, (2048, 1)), 8)

    @parameterized.parameters("a100", "l4")
    @pytest.mark.long
    def test_warps_barriers_sectors_and_spills_meet_their_targets(self, target):
        self.check(target)

    @pytest.mark.slow
    def test_so_they_do_on_an_rtx5090(self):
        self.check("rtx5090")

    def check(self, target):
        offline.skip_unless_available()
        figures = [x for x in machine_code.mma_backward(target) if x.target is not None]
        self.assertLen(figures, 4 if target == "a100" else 3)
        self.assertEmpty([x.describe() for x in figures if not x.met])


if __name__ == "__main__":
    absltest.main()
