"""Which implementation a call gets, and what it is told when it cannot have the kernels."""

import functools
import os
import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import Pallas
from maskattn._api import dispatch
from maskattn._base import compat
from tests import calls


def arrays(dtype=jnp.bfloat16, head_size=64):
    return [np.ones((1, 72, 1, head_size), dtype)] * 3


def on(capability, version="cuda 13000", platform="gpu"):
    """Makes dispatch take the default device for this one."""
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(
        platform=platform, client=client, compute_capability=capability, core_count=100
    )
    return mock.patch.object(compat, "get_default_device", lambda: device)


def select(implementation=None, **how):
    return dispatch.select(calls.check(*arrays(**how)), implementation)


def compile_default(target):
    return offline.compile_for(target, maskattn.dot_product_attention, *arrays())


class DispatchTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(dispatch, "_warned", set()))
        offline.unavailable_reason()  # Imports Mosaic, whose variables must outlive the patch.
        self.enter_context(mock.patch.dict(os.environ, {dispatch.DEFAULT_VARIABLE: ""}))

    @parameterized.parameters(
        ("8.0", "mma", False),
        ("8.6", "mma", False),
        ("8.9", "mma", False),
        ("9.0", "wgmma", True),
        ("10.0", "tcgen05", True),
        ("10.3", "tcgen05", True),
        ("11.0", "mma", True),
        ("12.0", "mma", True),
        ("12.1", "mma", True),
    )
    def test_goes_by_compute_capability(self, capability, family, has_tma):
        for implementation in None, "pallas", "cudnn":
            with on(capability), mock.patch.object(compat, "SM120_TMA_CALLS_DRIVER", False):
                gpu = select(implementation).unwrapped.gpu
            self.assertEqual((gpu.family, gpu.has_tma), (family, has_tma))

    @parameterized.parameters(
        ("7.5", "cuda 12000", "gpu", True),
        ("gfx942", "rocm 60300", "gpu", False),
        (None, "tpu", "tpu", False),
    )
    def test_other_devices_get_xla(self, capability, version, platform, warns):
        with on(capability, version, platform):
            choice = select()
        self.assertEqual((choice.name, choice.is_fallback), ("xla", warns))

    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_reads_a_described_device(self):
        """Its mask is the same in every row, which must not slow the lowering down."""
        offline.skip_unless_available()
        report = offline.run("h100", compile_default, "h100")
        self.assertEqual([kernel.name for kernel in report.kernels], ["maskattn_forward_wgmma"])

    @parameterized.parameters(
        (None, None, "pallas"),
        ("high", "highest", "pallas"),
        (None, "tensorfloat32", "pallas"),
        ("highest", None, "xla"),
        (("default", "highest"), None, "xla"),
        (None, "highest", "xla"),
        (None, "BF16_BF16_F32_X6", "xla"),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, None, "xla"),
    )
    def test_float32_takes_the_kernels_unless_it_must_be_full(self, given, default, name):
        with on("9.0"), jax.default_matmul_precision(default):
            wide, half = (calls.check(*arrays(x), precision=given) for x in ("f4", "f2"))
            choice = dispatch.select(wide, None)
            self.assertEqual((choice.name, choice.is_fallback), (name, False))
            self.assertEqual(dispatch.select(half, None).name, "pallas")
            if name == "xla":
                with self.assertRaisesRegex(ValueError, "default_matmul_precision asks for more"):
                    dispatch.select(wide, "pallas")

    def test_a_fallback_warns_once_with_the_fix_at_the_callers_line(self):
        with on("9.0"), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                output = maskattn.dot_product_attention(*arrays(np.float32, 136))
        (warning,) = caught
        self.assertContainsInOrder(['"xla"', "float32", "dtype=jnp.bfloat16"], str(warning.message))
        self.assertEqual(warning.filename, __file__)
        np.testing.assert_allclose(output, 1, rtol=1e-3)

    def test_arrays_on_the_host_of_a_gpu_take_xla(self):
        query, key, value = jax.device_put(arrays(), jax.devices("cpu")[0])
        with on("9.0"):
            output, backward = jax.vjp(
                functools.partial(maskattn.dot_product_attention, query, key), value
            )
            (d_value,) = backward(output)
        np.testing.assert_allclose(np.float32([output, d_value]), 1, rtol=2**-7)

    @parameterized.parameters("pallas", "cudnn", Pallas(), Pallas("sm90"))
    def test_kernels_on_a_cpu_name_interpret(self, implementation):
        with (
            jax.default_device(jax.devices("cpu")[0]),
            self.assertRaisesRegex(ValueError, "interpret=True"),
        ):
            maskattn.dot_product_attention(*arrays(), implementation=implementation)

    @parameterized.parameters(
        ("9.0", "pallas", dict(dtype=np.float32, head_size=136), "up to 128, got 136"),
        ("9.0", "pallas", dict(head_size=520), "on sm90 can be at most 512, got 520"),
        ("8.0", "pallas", dict(head_size=264), "on sm80 .* at most 256, got 264"),
        ("7.5", "pallas", {}, "no kernel for sm75"),
        ("9.0", Pallas("sm80"), {}, "this GPU, which is sm90"),
        ("8.6", Pallas("sm80"), {}, "this GPU, which is sm86"),
        ("12.0", Pallas("sm90"), {}, "needs sm90, got sm120"),
        ("9.0", Pallas(forward_tiles=(128, 128, 1)), {}, "2 to 8 stages"),
        ("9.0", Pallas(backward_tiles=(32, 128, 2)), {}, r"queries in \(64, 128\)"),
        ("8.9", Pallas(forward_tiles=(128, 128, 4)), {}, "needs 147472 bytes.*sm89 has 101376"),
    )
    def test_a_named_implementation_says_why_it_cannot_serve(self, card, implementation, how, why):
        with on(card), self.assertRaisesRegex(ValueError, why):
            select(implementation, **how)

    @parameterized.parameters("12.0", "12.1")
    @pytest.mark.lower_bound
    def test_an_rtx_50_on_jax_0_11_falls_back_and_names_the_upgrade(self, capability):
        with on(capability):
            choice, named = select(), select("pallas")
        self.assertEqual(named.name, "pallas")
        if jax.__version__.startswith("0.11."):
            self.assertEqual((choice.name, choice.is_fallback), ("xla", True))
            self.assertIn("upgrade to JAX 0.12", choice.reason)
        else:
            self.assertEqual(choice.name, "pallas")

    def test_another_card_runs_sm100s_mma_kernels_unless_tcgen05_is_named(self):
        with on("9.0"):
            self.assertEqual(select(maskattn.Pallas("sm100")).unwrapped.gpu.family, "mma")
            with self.assertRaisesRegex(ValueError, "'tcgen05' needs sm100 or sm103, got sm90"):
                select(maskattn.Pallas("sm100", family="tcgen05"))

    def test_the_tma_variant_of_mma_can_be_forced_on_an_h100(self):
        with on("9.0"):
            gpu = select(Pallas(family="mma")).unwrapped.gpu
        self.assertEqual((gpu.arch, gpu.family, gpu.has_tma), ("sm90", "mma", True))

    def test_float8_takes_xla_before_sm89(self):
        query, *stored = arrays()
        call = calls.check(
            query, *(x.astype(jnp.float8_e4m3fn) for x in stored), scales=jnp.ones(1)
        )
        for capability, name in ("8.6", "xla"), ("8.9", "pallas"):
            with on(capability):
                self.assertEqual(dispatch.select(call, None).name, name)

    @parameterized.parameters(
        ("", False),
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_gpu_deterministic_ops=true --other", True),
        ("--xla_gpu_exclude_nondeterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=false", False),
    )
    def test_xla_flags_select_the_reproducible_kernels(self, flags, reproducible):
        call = calls.check(*arrays())
        with on("9.0"), mock.patch.dict(os.environ, XLA_FLAGS=flags):
            self.assertEqual(dispatch.select(call, None).unwrapped.reproducible, reproducible)

    def test_the_environment_sets_the_default_only(self):
        with on("9.0"), mock.patch.dict(os.environ, MASKATTN_IMPLEMENTATION="xla"):
            self.assertEqual((select().name, select("pallas").name), ("xla", "pallas"))
            os.environ["MASKATTN_IMPLEMENTATION"] = "flash"
            with self.assertRaisesRegex(ValueError, "MASKATTN_IMPLEMENTATION must be.*'flash'"):
                select()


if __name__ == "__main__":
    absltest.main()
