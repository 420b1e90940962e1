"""The layers and the cache on the kernels: run or interpreted, and compiled for real GPUs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import cache_step, offline
from tests import kernel_variants
from tests.layers_harness import FEATURES, Layer, normal, rope

X = normal(0, 2, 12, FEATURES)
VALID = np.array([[0, 0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0, 0]], bool)
CACHES = dict(
    linear={},
    rolling=dict(window=4),
    fp8=dict(dtype=jnp.float8_e4m3fn, key_scale=np.array([0.02, 0.5]), value_scale=0.03),
    int8=dict(dtype=jnp.int8, key_scale=np.array([0.04, 0.5]), value_scale=0.03),
)


def assert_as_accurate_as_the_reference(run, implementation):
    """`run(layer)` in float16 is at most twice as far from float32 as it is on the reference."""

    def results(dtype, implementation):
        settings = dict(dtype=dtype, implementation=implementation, precision="highest")
        layer = Layer("nnx", qkv_features=256, rope=rope, use_sinks=True, **settings)
        leaves = jax.tree.leaves(run(layer))
        return np.concatenate([np.asarray(x, np.float64).ravel() for x in leaves])

    exact = results(jnp.float32, "reference")
    error = lambda implementation: np.linalg.norm(results(jnp.float16, implementation) - exact)
    np.testing.assert_array_less(error(implementation), 2 * error("reference"))


def check_decoding(variant, options):
    def run(layer):
        step, cache = jax.jit(layer.step), layer.cache((2,), 12, **options)
        prompt = np.where(VALID[..., None], X[:, :9], np.nan)
        prefill, cache = step(cache, prompt, valid=VALID)
        first, cache = step(cache, X[:, 9:10])
        return prefill, first, step(cache, X[:, 10:11])[0]

    assert_as_accurate_as_the_reference(run, variant.implementation())


@pytest.mark.gpu
class KernelTest(parameterized.TestCase):
    @pytest.mark.long
    def test_padded_prefill_then_steps(self):
        check_decoding(kernel_variants.SM90, CACHES["fp8"])

    @parameterized.product(variant=("SM90", "MMA_TMA", "MMA_CP_ASYNC"), cache=tuple(CACHES))
    @pytest.mark.slow
    def test_every_cache_on_every_family(self, variant, cache):
        check_decoding(getattr(kernel_variants, variant), CACHES[cache])

    @pytest.mark.long
    def test_gradients_of_a_padded_batch(self):
        def run(layer):
            x = np.where(VALID[..., None], X[:, :9], np.nan)
            forward = functools.partial(layer, x, valid=VALID, is_causal=True)
            loss = lambda params: (forward(params=params) * X[:, :9]).sum()
            return jax.jit(jax.grad(loss))(layer.params)

        assert_as_accurate_as_the_reference(run, kernel_variants.SM90.implementation())


@pytest.mark.long
class CompiledStepTest(parameterized.TestCase):
    def check(self, target, **shape):
        offline.skip_unless_available()
        shape = cache_step.Shape(heads=16, kv_heads=2, dtype="bfloat16", **shape)
        report, cache_bytes = offline.run(target, cache_step.compile_step, target, shape)
        self.assertNotEmpty(report.kernels)
        self.assertGreaterEqual(report.memory.alias_bytes, cache_bytes)
        # A copy of the keys or of the values would be half of the cache.
        self.assertLess(report.memory.temp_bytes, cache_bytes / 4)

    def test_h100_step_is_in_place_and_copies_no_cache(self):
        self.check("h100", head_dim=128)

    def test_fp8_step_with_heads_of_256_on_an_rtx_5090(self):
        self.check("rtx5090", head_dim=256, cache_dtype="float8_e4m3fn")

    @parameterized.parameters(
        ("h100", dict(head_dim=128, capacity=8000)),
        ("h100", dict(head_dim=128, cache_dtype="float8_e4m3fn")),
        ("h100", dict(head_dim=128, window=8192)),
        ("a100", dict(head_dim=128)),
        # As many bytes as the last, since about 4 MiB of scratch come with any capacity.
        ("a100", dict(head_dim=128, cache_dtype="int8", capacity=16384)),
    )
    @pytest.mark.slow
    def test_other_cards_and_caches(self, target, shape):
        self.check(target, **shape)


if __name__ == "__main__":
    absltest.main()
