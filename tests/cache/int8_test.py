"""Int8 caches and pools: what they store, what they refuse, and attention over them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import KVCache
from tests import layers_harness as harness
from tests.layers_harness import normal

Q, K, V = normal(0, 2, 5, 4, 8), normal(1, 2, 5, 2, 8), normal(2, 2, 5, 2, 8)
# The first key head saturates beyond 1.27.
SCALES = dict(key_scale=np.float32([0.01, 0.03]), value_scale=np.float32([0.05, 0.02]))
CAUSAL = np.tri(5, dtype=bool)
TABLE, EMPTY = np.array([[2, 0], [1, 3]]), np.zeros(2, np.int32)


def rounded(key, value):
    """The numbers that int8 storage stands for."""
    scales = (scale[:, None] for scale in SCALES.values())
    return [np.rint(x / s).clip(-127, 127) * s for x, s in zip((key, value), scales)]


def dense(q, k, v, valid=None, window=None):
    cache = KVCache.create(2, 9, 2, 8, dtype=jnp.int8, window=window, **SCALES)
    return cache.append(k, v, valid=valid).attend(q, valid=valid)


def paged(q, k, v, **step):
    pool, step = jnp.zeros((4, 4, 2, 8), jnp.int8), step | SCALES
    *pools, lengths = maskattn.append_to_pages(pool, pool, TABLE, EMPTY, k, v, **step)
    return maskattn.paged_attention(q, *pools, TABLE, lengths, **step)


def ragged(*heads):
    """With a spare row at the end, which holds NaN."""
    rows = (
        jnp.pad(x.reshape(10, -1, 8), ((0, 1), (0, 0), (0, 0)), constant_values=np.nan)
        for x in heads
    )
    return paged(*rows, query_starts=np.array([0, 5, 10]))[:10].reshape(Q.shape)


JITTED = {
    "dense": jax.jit(dense),
    "rolling": jax.jit(functools.partial(dense, window=5)),
    "paged": jax.jit(paged),
    "ragged": jax.jit(ragged),
}


def spoilt(x, fault):
    x = x.copy()
    x[1, 4, 1, 3] = fault
    return x


class Int8Test(parameterized.TestCase):
    @pytest.mark.long
    def test_rounds_to_nearest_even_and_saturates(self):
        x = np.float32([0.9, 1, 1.1, 3, -3, -5, 254, 256, -256, 3e38, -3e38]).reshape(1, 1, -1)
        wanted = [0, 0, 1, 2, -2, -2, 127, 127, -127, 127, -127]
        cache = KVCache.create((), 1, 1, 11, dtype=jnp.int8, key_scale=2).append(x, x)
        self.assertEqual((cache.key.dtype, cache.key[0, 0].tolist()), (jnp.int8, wanted))
        pool = np.zeros((1, 1, 1, 11), np.int8)
        pool, _, _ = maskattn.append_to_pages(pool, None, [0], 0, x, None, key_scale=2)
        self.assertEqual((pool.dtype, pool.ravel().tolist()), (jnp.int8, wanted))

    @pytest.mark.long
    def test_int8_input_is_stored_as_it_is(self):
        stored = [np.int8(np.rint(x / s[:, None])) for x, s in zip(rounded(K, V), SCALES.values())]
        for run in JITTED["dense"], JITTED["paged"]:
            np.testing.assert_array_equal(run(Q, *stored), run(Q, K, V))

    @parameterized.parameters(*JITTED)
    @pytest.mark.long
    def test_is_attention_over_the_rounded_numbers(self, store):
        wanted = harness.attention(Q, *rounded(K, V), CAUSAL)
        np.testing.assert_allclose(JITTED[store](Q, K, V), wanted, atol=1e-5)

    @parameterized.parameters(*JITTED)
    @pytest.mark.long
    def test_a_traced_fault_gives_only_its_sequence_nan(self, store):
        run = JITTED[store]
        for k, v in (spoilt(K, np.nan), V), (K, spoilt(V, np.nan)), (spoilt(K, -np.inf), V):
            output = run(Q, k, v)
            np.testing.assert_array_equal(output[0], run(Q, K, V)[0])
            self.assertTrue(np.isnan(output[1]).all())

    @parameterized.parameters((dense,), (paged,))
    def test_a_known_fault_raises(self, run):
        with self.assertRaisesRegex(ValueError, r"value must be finite .* int8, .* \[1, 4\]"):
            run(Q, K, spoilt(V, np.inf))

    @parameterized.parameters("dense", "paged")
    @pytest.mark.long
    def test_nan_in_padding_changes_nothing(self, store):
        run = functools.partial(JITTED[store], valid=np.arange(5) < np.array([[5], [4]]))
        output = run(Q, spoilt(K, np.nan), spoilt(V, np.inf))
        self.assertTrue(np.isfinite(output).all())
        np.testing.assert_array_equal(output, run(Q, K, V))

    @parameterized.parameters("dense", "paged")
    @pytest.mark.long
    def test_only_the_query_has_a_derivative(self, store):
        run = JITTED[store]
        with self.assertRaisesRegex(TypeError, "int8 are for inference, and have no derivative"):
            jax.grad(lambda v: run(Q, K, v).sum())(V)
        with self.assertRaisesRegex(TypeError, "int8 keys and values is for inference"):
            jax.grad(lambda q: run(q, K, V).sum())(Q)
        at = lambda step: harness.attention(Q + np.float64(step) * Q, *rounded(K, V), CAUSAL)
        _, tangent = jax.jvp(lambda q: run(q, K, V), (Q,), (Q,))
        np.testing.assert_allclose(tangent, (at(1e-5) - at(-1e-5)) / 2e-5, atol=1e-4)

    def test_other_dtypes_are_refused(self):
        pool, fp8 = np.zeros((4, 4, 2, 8), np.int8), jnp.float8_e4m3fn
        attend = lambda *pools: maskattn.paged_attention(Q, *pools, TABLE, EMPTY, **SCALES)
        write = functools.partial(maskattn.append_to_pages, key_scale=1)
        append = lambda pool, k: write(pool, None, TABLE, EMPTY, k, None)
        for message, call in (
            ("key must be .* got int32", lambda: dense(Q, np.int32(K), V)),
            ("key must be .* got float8", lambda: dense(Q, K.astype(fp8), V)),
            ("query must have a floating.* got int8", lambda: dense(np.int8(Q), K, V)),
            ("key must have the pages' dtype int8", lambda: append(pool, K.astype(fp8))),
            ("key must have a floating.* got int8", lambda: append(pool.astype(fp8), np.int8(K))),
            ("key_pages must .* or int8, got uint8", lambda: attend(np.uint8(pool), pool)),
            ("both be float8_e4m3fn or both int8", lambda: attend(pool, pool.astype(fp8))),
            ("key must have a floating", lambda: maskattn.dot_product_attention(Q, np.int8(K), V)),
        ):
            with self.subTest(message), self.assertRaisesRegex(TypeError, message):
                jax.eval_shape(call)

    @parameterized.named_parameters(*harness.APIS)
    def test_in_a_layer(self, api):
        layer, x = harness.Layer(api), normal(3, 2, 5, harness.FEATURES)
        step, cache = jax.jit(layer.step), layer.cache((2,), 5, dtype=jnp.int8, **SCALES)
        prefill, cache = step(cache, x[:, :4])
        last, cache = step(cache, x[:, 4:])
        self.assertEqual((cache.key.dtype, last.dtype), (jnp.int8, jnp.float32))
        q, k, v = (layer.project(name, x) for name in ("query", "key", "value"))
        wanted = layer.project("out", harness.attention(q, *rounded(k, v), CAUSAL))
        np.testing.assert_allclose(np.concatenate([prefill, last], 1), wanted, atol=1e-4)

    @pytest.mark.long
    def test_latent_pages(self):
        @jax.jit
        def run(q, k):
            pool, scale = jnp.zeros((4, 4, 2, 8), jnp.int8), dict(key_scale=SCALES["key_scale"])
            *pools, lengths = maskattn.append_to_pages(pool, None, TABLE, EMPTY, k, None, **scale)
            return maskattn.paged_attention(q, *pools, TABLE, lengths, value_head_dim=6, **scale)

        key = rounded(K, V)[0]
        wanted = harness.attention(Q, key, key[..., :6], CAUSAL)
        np.testing.assert_allclose(run(Q, K), wanted, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
