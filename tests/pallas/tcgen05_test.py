"""What is particular to the `tcgen05` family: what it serves, its lazy rescale, and its waits."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import maskattn
from benchmarks import machine_code, offline
from benchmarks.cases import Case
from maskattn import Pallas
from maskattn._base import mosaic
from maskattn.pallas.kernels.tcgen05 import dkv, issuer, ping_pong
from tests.kernel_variants import SM100


class ChoiceTest(parameterized.TestCase):
    @parameterized.parameters(
        (dict(), "tcgen05 tcgen05", "asked for$"),
        (dict(arch="sm103", size=24, dtype="float16"), "tcgen05 tcgen05", "asked for$"),
        (dict(reproducible=True), "tcgen05 tcgen05", "asked for$"),
        (dict(family="mma"), "mma mma", "asked for$"),
        (dict(size=136), "mma mma", "head sizes up to 128"),
        (dict(dtype="float32"), "mma mma", "bfloat16 and float16, got float32"),
        (dict(queries=1), "mma tcgen05", "so few queries"),
        (dict(queries=1, forward_tiles=(256, 128, 2)), "mma tcgen05", "so few queries"),
        (dict(forward_tiles=(64, 64, 2)), "mma tcgen05", "forward_tiles must have"),
        (dict(backward_tiles=(32, 64, 1)), "tcgen05 mma", "backward_tiles must have"),
        (dict(arch="sm90"), "wgmma wgmma", "asked for$"),
    )
    @pytest.mark.long
    def test_explain_names_the_kernels_that_are_traced(self, options, families, reason):
        options = dict(arch="sm100", size=128, dtype="bfloat16", queries=512) | options
        size, dtype, queries = map(options.pop, ("size", "dtype", "queries"))
        q, k = (jax.ShapeDtypeStruct((1, n, 2, size), dtype) for n in (queries, 512))
        config, (forward, backward) = Pallas(interpret=True, **options), families.split()
        found = maskattn.explain(q, k, k, implementation=config)
        self.assertEqual((found.family, found.backward_family), (forward, backward))
        self.assertIn(f"kernels: {forward} forward, {backward} backward", str(found))
        self.assertRegex(found.reason, reason)
        attend = lambda *x: maskattn.dot_product_attention(*x, implementation=config)
        program = str(jax.make_jaxpr(lambda *x: jax.vjp(attend, *x)[1](x[0]))(q, k, k))
        self.assertRegex(program, f"maskattn_(forward|decode)_{forward}")
        self.assertRegex(program, f"maskattn_backward(_dq)?_{backward}")

    def test_tiles_that_neither_family_takes_get_both_reasons(self):
        x = jax.ShapeDtypeStruct((1, 512, 2, 64), jnp.bfloat16)
        with self.assertRaisesRegex(
            ValueError, r"queries in \(256,\).*mma.*queries in \(64, 128\)"
        ):
            maskattn.explain(x, x, x, implementation=Pallas("sm100", forward_tiles=(192, 64, 2)))


def _arrays(queries=128, keys=384):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, n, 1, 64), np.float32) for n in (queries, keys, keys)]


@pytest.mark.gpu
class RescaleTest(parameterized.TestCase):
    def attend(self, arrays, dtype=jnp.bfloat16, implementation=None, **options):
        found = maskattn.dot_product_attention(
            *(jnp.asarray(x).astype(dtype) for x in arrays),
            implementation=implementation or SM100.implementation(),
            return_residual=True,
            **options,
        )
        return [np.asarray(x, np.float32) for x in found]

    @parameterized.parameters(
        (dict(is_causal=True, query_offset=256),),
        (dict(mask=np.arange(384) <= 256 + np.arange(128)[:, None]),),
        (dict(bias=np.where(np.arange(384) <= 256 + np.arange(128)[:, None], 0, -np.inf)),),
    )
    def test_a_key_that_moves_one_rows_maximum_changes_no_bit_of_the_others(self, options):
        q, k, v = _arrays(keys=384)
        if "bias" not in options:  # Partial tiles come first, so this one must follow another.
            options = dict(options, local_window_size=(300, 0), query_offset=256)
        moved = k.copy()
        moved[0, -1] = 8 * q[0, -1]  # Only the last query sees it.
        for before, after in zip(*(self.attend((q, x, v), **options) for x in (k, moved))):
            np.testing.assert_array_equal(before[0, :-1], after[0, :-1])
            self.assertTrue((before[0, -1] != after[0, -1]).any())

    @parameterized.product(rise=(0, 5.4, 5.7, 40), dtype=(jnp.bfloat16, jnp.float16))
    def test_scores_that_rise_by_about_the_slack_a_tile(self, rise, dtype):
        """Even rows rise, and odd rows fall."""
        q, k, v = _arrays()
        q, k = q / 64, k / 64
        q[0, :, 0, 0], k[0, :, 0, 0] = (-1) ** np.arange(128), np.arange(384) // 128 * rise
        arrays = [x.astype(dtype) for x in (q, k, v)]
        output, lse = self.attend(arrays, dtype, scale=1.0)
        wanted = self.attend(arrays, jnp.float32, "reference", scale=1.0)
        np.testing.assert_allclose(output, wanted[0], atol=float(jnp.finfo(dtype).eps))
        np.testing.assert_allclose(lse, wanted[1], rtol=float(jnp.finfo(dtype).eps))


class LazinessTest(parameterized.TestCase):
    @parameterized.parameters((1, False), (30, True))
    def test_sums_are_rescaled_only_after_a_large_rise(self, gain, is_needed):
        q, k, v = _arrays()
        k[0, 256:] *= gain
        attend = lambda: maskattn.dot_product_attention(
            *(x.astype(jnp.bfloat16) for x in (q, k, v)), implementation=Pallas("sm100", True)
        )
        usual = attend()
        jax.clear_caches()
        with mock.patch.object(mosaic, "any_differs", lambda *_: False):
            self.assertEqual(bool((attend() != usual).any()), is_needed)
        jax.clear_caches()


class _WithoutOneCall:
    """Stands in for `plgpu` in one module, and leaves out its `n`th wait or fence."""

    def __init__(self, n):
        self.n, self.calls = n, itertools.count()

    def __getattr__(self, name):
        fn = getattr(plgpu, name)
        if name not in ("barrier_wait", "wait_load_tmem", "commit_tmem", "commit_smem"):
            return fn
        return lambda *args: None if next(self.calls) == self.n else fn(*args)


@pytest.mark.long
class PlantedFaultTest(parameterized.TestCase):
    def run_both_passes(self):
        jax.clear_caches()
        config, x = Pallas("sm100", True), jnp.ones((1, 256, 1, 32), jnp.bfloat16)
        attend = lambda x: maskattn.dot_product_attention(x, x, x, implementation=config)
        jax.block_until_ready(jax.vjp(attend, x)[1](x))

    @parameterized.named_parameters(("ping_pong", ping_pong), ("dkv", dkv))
    def test_no_wait_or_fence_can_be_left_out(self, module):
        self.addCleanup(jax.clear_caches)
        with mock.patch.object(module, "plgpu", _WithoutOneCall(None)) as intact:
            self.run_both_passes()
        count = next(intact.calls)
        self.assertGreater(count, 8)
        for n in range(count):
            with (
                self.subTest(n),
                mock.patch.object(module, "plgpu", _WithoutOneCall(n)),
                self.assertRaisesRegex(RuntimeError, "Kernel maskattn_.*_tcgen05"),
            ):
                self.run_both_passes()

    def test_a_block_waits_for_its_last_releases(self):
        self.addCleanup(jax.clear_caches)
        with (
            mock.patch.object(issuer, "_await_releases"),
            self.assertRaisesRegex(RuntimeError, "arrival is still in flight"),
        ):
            self.run_both_passes()


@pytest.mark.long
class MachineCodeTest(parameterized.TestCase):
    """These figures are exact for a compiler version, which the longer tier pins."""

    @parameterized.parameters(("b200", 64), ("b200", 128), ("b300", 128))
    def test_causal_attention_has_short_loops_and_no_spills(self, target, size):
        offline.skip_unless_available()
        report = machine_code.gradient(target, Case.standard("causal", head_size=size))
        for name, kernels in machine_code.by_pass(report).items():
            (kernel,) = kernels
            self.assertEqual((kernel.spill_bytes, kernel.warnings), (0, ()))
            self.assertEqual(list(kernel.tensor_core_opcodes), ["UTCHMMA"])
            self.assertLessEqual(
                machine_code.per_score(kernels), machine_code.TCGEN05_A_SCORE[name]
            )

    def test_the_issuers_waits_are_not_copied_for_its_idle_lanes(self):
        offline.skip_unless_available()
        hidden, known = (offline.run("b200", _waits_in_one_step, x) for x in (True, False))
        self.assertLess(hidden, known)


def _waits_in_one_step(hides_steps):
    x = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)
    lax = mock.Mock(wraps=jax.lax)
    if not hides_steps:
        lax.optimization_barrier = lambda x: x
    jax.clear_caches()
    with mock.patch.object(issuer, "lax", lax):
        both_passes = lambda *x: jax.vjp(maskattn.dot_product_attention, *x)[1](x[0])
        report = offline.compile_for("b200", both_passes, x, x, x)
    jax.clear_caches()
    return report.kernel("backward").sass.count("TRYWAIT")


if __name__ == "__main__":
    absltest.main()
