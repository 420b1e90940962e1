"""Both layers with a cache."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import linen as nn
from flax import nnx

import maskattn
import maskattn.linen
from maskattn import masks
from tests.layers_harness import APIS, FEATURES, Layer, normal, rope

X = normal(0, 3, 14, FEATURES)
SLOPES = (0.5, 0.25, 0.1, 0.0)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)


def decode(step, cache, x, lengths, **call):
    outputs = []
    for piece in np.split(x, np.cumsum(lengths), axis=1)[:-1]:
        output, cache = step(cache, piece, **call)
        outputs.append(output)
    return np.concatenate(outputs, 1), cache


class DecodeTest(parameterized.TestCase):
    @parameterized.named_parameters(*APIS)
    @pytest.mark.lower_bound
    def test_six_single_steps_with_the_causal_flag(self, api):
        layer = Layer(api)
        step = jax.jit(functools.partial(layer.step, is_causal=True))
        output, _ = decode(step, layer.cache((3,), 6), X, [1] * 6)
        assert_close(output, jax.jit(functools.partial(layer, is_causal=True))(X[:, :6]))

    @parameterized.parameters(("nnx", None), ("linen", 4))
    @pytest.mark.long
    def test_padded_prompts_then_steps_equal_one_causal_pass(self, api, window):
        self.check_padded_prompts_then_steps(api, window)

    @parameterized.parameters(("nnx", 4), ("linen", None))
    @pytest.mark.slow
    def test_padded_prompts_then_steps_with_the_other_cache(self, api, window):
        self.check_padded_prompts_then_steps(api, window)

    def check_padded_prompts_then_steps(self, api, window):
        """Padding on the left, on the right and nowhere. The prompt is longer than the window."""
        slopes = SLOPES if api == "nnx" else None
        layer = Layer(api, rope=rope, normalize_qk=True, use_sinks=True, alibi_slopes=slopes)
        mask = masks.window(left=3, right=0)
        expected = np.asarray(jax.jit(layer)(X, mask=mask))
        valid = np.array([[0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1]], bool)
        done = np.zeros((3, 1), int)
        cache, step = layer.cache((3,), 14, window=window), jax.jit(layer.step)
        self.assertEqual(cache.capacity, window or 14)
        single = np.ones((3, 1), bool)
        for real in (valid, single, single, valid[:, ::-1]):
            tokens = (np.arange(3)[:, None], np.minimum(done + real.cumsum(-1) - 1, 13))
            x = np.where(real[..., None], X[tokens], np.nan)
            output, cache = step(cache, x, valid=real, mask=mask)
            assert_close(output[real], expected[tokens][real])
            done += real.sum(-1, keepdims=True)

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_rejected_drafts_leave_no_trace(self, api):
        layer = Layer(api, rope=rope)
        step = jax.jit(layer.step)
        _, cache = step(layer.cache((3,), 8), X[:, :4])
        expected, _ = step(cache, X[:, 4:8])
        _, drafted = step(cache, np.full((3, 4, FEATURES), np.nan, np.float32))
        np.testing.assert_array_equal(step(drafted.truncate(4), X[:, 4:8])[0], expected)

    @parameterized.named_parameters(*APIS)
    def test_full_cache(self, api):
        layer = Layer(api)
        step = jax.jit(layer.step)
        before, full = decode(step, layer.cache((3,), 4), X, [1] * 4)
        after, cache = decode(step, full.truncate(np.array([4, 4, 0])), X, [1] * 2)
        self.assertTrue(np.isnan(after[:2]).all())
        np.testing.assert_array_equal(after[2], before[2, :2])
        np.testing.assert_array_equal(cache.overflowed, [True, True, False])
        chex.assert_trees_all_equal((cache.key, cache.value), (full.key, full.value))
        with self.assertRaisesRegex(ValueError, "The cache is full"):
            layer.step(full, X[:, :1])

    @parameterized.named_parameters(*APIS)
    def test_cache_has_the_compute_dtype_though_rope_widens(self, api):
        layer = Layer(api, dtype=jnp.bfloat16, rope=rope)
        output, cache = jax.eval_shape(layer.step, layer.cache((3,), 14), X)
        self.assertEqual((output.dtype, cache.key.dtype), (jnp.bfloat16, jnp.bfloat16))
        with self.assertRaisesRegex(TypeError, "bfloat16, but the cache holds float32"):
            jax.eval_shape(layer.step, layer.cache((3,), 14, dtype=jnp.float32), X)

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_fp8_cache_is_as_near_as_three_bits_allow(self, api):
        layer = Layer(api)
        cache = layer.cache((3,), 14, dtype=jnp.float8_e4m3fn, key_scale=0.02, value_scale=0.03)
        output, cache = jax.jit(layer.step)(cache, X)
        self.assertEqual(cache.value.dtype, jnp.float8_e4m3fn)
        expected = jax.jit(functools.partial(layer, is_causal=True))(X)
        self.assertLess(np.linalg.norm(output - expected), 2.0**-4 * np.linalg.norm(expected))

    @parameterized.parameters(None, 3)
    @pytest.mark.slow
    def test_sown_weights_cover_the_capacity(self, window):
        layer = maskattn.MultiHeadAttention(2, FEATURES, decode=False, rngs=nnx.Rngs(0))
        mask = masks.window(left=2, right=0)
        whole = nnx.clone(layer)
        nnx.jit(lambda layer: layer(X[:, :5], mask=mask, sow_weights=True))(whole)
        layer.init_cache((3, 5, FEATURES), window=window)

        @nnx.jit
        def run(layer):
            layer(X[:, :4], decode=True)
            layer(X[:, 4:5], decode=True, mask=mask, sow_weights=True)

        run(layer)
        expected = whole.attention_weights.get_value()[0][:, :, 4:, -(window or 5) :]
        assert_close(layer.attention_weights.get_value()[0], expected)

    @pytest.mark.slow
    def test_linen_layers_under_scan_roll_back_together(self):
        class Block(nn.Module):
            @nn.compact
            def __call__(self, x, _):
                return x + maskattn.linen.MultiHeadAttention(2, decode=True, rope=rope)(x), None

        axes = dict(variable_axes=dict(params=0, cache=0), split_rngs=dict(params=True))
        model = nn.scan(Block, length=2, **axes)()
        variables = jax.jit(model.init)(jax.random.key(0), X, None)
        step = jax.jit(lambda variables, x: model.apply(variables, x, None, mutable=True))
        _, variables = step(variables, X[:, :2])
        first, variables = step(variables, X[:, 2:4])
        is_cache = lambda x: isinstance(x, maskattn.KVCache)
        variables["cache"] = jax.tree.map(
            lambda cache: cache.truncate(np.array([2, 2, 2])), variables["cache"], is_leaf=is_cache
        )
        np.testing.assert_array_equal(step(variables, X[:, 2:4])[0][0], first[0])

    @parameterized.named_parameters(*APIS)
    def test_bad_input(self, api):
        layer = Layer(api, rope=rope)
        step = functools.partial(layer.step, layer.cache((3,), 14))
        for call, message in (
            (lambda: step(X[:2]), r"inputs_q has batch axes \(2,\).*\(3,\)"),
            (lambda: step(X[:, :1], X), "decode applies to queries and keys alike"),
            (lambda: step(X, query_offset=0), "query_offset must be None while decoding.*cache"),
            (lambda: step(X[:, :2], mask=np.ones((2, 2))), "mask.* slots.* 14"),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                jax.eval_shape(call)


if __name__ == "__main__":
    absltest.main()
