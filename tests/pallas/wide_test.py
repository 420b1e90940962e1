"""Head sizes over 256, which have kernels on sm90 alone."""

import functools

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import Pallas
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._selfcheck import cases as checks
from maskattn._selfcheck import synthetic
from tests import conformance, oracle
from tests import conformance_cases as cases
from tests.kernel_variants import SM90
from tests.selfcheck import coverage_test
from tests.serving_steps import Step

STEPS = dict(
    pages=Step((200, 45, 0), None, heads=(8, 2), head_size=512),
    ragged=Step((150, 45, 9), (70, 1, 0), head_size=320, page_size=64, features=True),
)
# The whole table again, so that these kernels meet every mask and score.
_WIDENED = {name: case.but(Dk=512, Dv=512) for name, case in cases.CASES.items()}
_MOST_SPILLED = 64  # Bytes.
# This case misses that. It trains a relative table, whose gradient spills at head size 128 too.
_KNOWN_SPILLS = {
    ("every_gradient", "maskattn_backward_dkv_wgmma"): 264,
    ("every_gradient", "maskattn_backward_dq_wgmma"): 100,
}


def _compile(name):
    if name in STEPS:
        attend = functools.partial(STEPS[name].attend, SM90.config)
        return offline.compile_for("h100", attend, STEPS[name].build()[0])
    inputs = cases.WIDE_CASES[name].inputs()
    fn = functools.partial(oracle.both_passes, SM90.config, inputs.options.items())
    return offline.compile_for("h100", fn, inputs.arrays, inputs.data, inputs.cotangents)


def _shape(tokens, heads, size=512, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((1, tokens, heads, size), dtype)


@pytest.mark.gpu
class ValueTest(conformance.Base):
    def setUp(self):
        super().setUp()
        self.implementation = SM90.implementation()

    @parameterized.parameters(*cases.WIDE_CASES)
    @pytest.mark.long
    def test_both_passes(self, name):
        self.conform(*cases.prepared(cases.WIDE_CASES[name]))

    @parameterized.parameters(*STEPS)
    @pytest.mark.long
    def test_a_step_over_pages(self, name):
        STEPS[name].check(self.implementation)

    @parameterized.parameters(*_WIDENED)
    @pytest.mark.slow
    def test_every_conformance_case(self, name):
        self.conform(_WIDENED[name].inputs())


class MachineCodeTest(parameterized.TestCase):
    def check(self, name):
        offline.skip_unless_available()
        report = offline.run("h100", _compile, name)
        for kernel in report.kernels:
            most = _KNOWN_SPILLS.get((name, kernel.name), _MOST_SPILLED)
            self.assertLessEqual(kernel.spill_bytes, most, kernel.name)
            self.assertEmpty([x for x in kernel.warnings if "spill" not in x], kernel.name)
        self.assertNotEmpty(report.attention_kernels)
        for kernel in report.attention_kernels:
            self.assertIn("HGMMA", kernel.tensor_core_opcodes, kernel.name)

    @parameterized.parameters("causal", "pages")
    @pytest.mark.long
    def test_it_compiles_and_hardly_spills(self, name):
        self.check(name)

    @parameterized.parameters(sorted({*cases.WIDE_CASES, *STEPS} - {"causal", "pages"}))
    @pytest.mark.slow
    def test_with_other_features(self, name):
        self.check(name)


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        (Pallas("sm80"), 512, "on sm80 .* at most 256, got 512"),
        (Pallas("sm100"), 264, "on sm100 .* at most 256, got 264"),
        (Pallas("sm90", family="mma"), 512, "on sm90 with the family 'mma' .* at most 256"),
        (Pallas("sm90"), 520, "on sm90 can be at most 512, got 520"),
        (Pallas("sm90", forward_tiles=(128, 64, 1)), 512, r"queries in \(64,\)"),
    )
    def test_it_names_the_card_and_the_limit(self, config, size, why):
        attend = functools.partial(maskattn.dot_product_attention, implementation=config)
        with self.assertRaisesRegex(ValueError, why):
            jax.eval_shape(attend, *[_shape(128, 1, size)] * 3)

    @parameterized.parameters("int8", "float8_e4m3fn")
    def test_a_quantised_cache(self, dtype):
        def step(x):
            cache = maskattn.KVCache.create(1, 128, 1, 512, dtype=dtype).append(x, x)
            return cache.attend(x, implementation=Pallas("sm90"))

        with self.assertRaisesRegex(ValueError, f"with {dtype} keys .* sm90 can be at most 256"):
            jax.eval_shape(step, _shape(1, 1))


class ChecksTest(parameterized.TestCase):
    def test_the_self_check_skips_what_has_no_kernel(self):
        skipped = lambda arch: {n for n, x in checks.CHECKS.items() if x.why_not(arch, 512)}
        self.assertEqual(skipped("sm100"), set(checks.CHECKS) - {"xla"})
        quantised = {"fp8", "paged-fp8", "int8", "paged-int8"}
        others = {"persistent", "latent", "float32", "float32-decode", "mma"}
        self.assertEqual(skipped("sm90"), quantised | others)

    @pytest.mark.long
    def test_the_first_use_check_finds_each_kernel(self):
        def program(q, token, k):
            loss = lambda q: maskattn.dot_product_attention(q, k, k, is_causal=True).sum()
            return jax.grad(loss)(q), maskattn.dot_product_attention(token, k, k)

        arguments = _shape(4096, 8), _shape(1, 8), _shape(4096, 2)
        classes = set()
        for signature in coverage_test._signatures_of("sm90", program, arguments):
            with coverage_test.launches_only():
                trial = synthetic.find_case(GpuIdentity.interpreted("sm90"), signature)
            self.assertContainsSubset(signature.kinds, trial.kinds)
            classes |= {kind.layout[0] for kind in signature.kinds}
        wanted = "WideForwardKernel", "WideDecodeKernel", "WideDkvKernel", "WideDqKernel"
        self.assertContainsSubset(wanted, classes)

    @parameterized.parameters("backward", "decode", "paged", "ragged")
    @pytest.mark.slow
    def test_the_self_check_passes(self, name):
        *_, outcome = checks.run_check(name, 512, "sm90", True)
        self.assertEqual(outcome.verdict, "ok", outcome)


if __name__ == "__main__":
    absltest.main()
