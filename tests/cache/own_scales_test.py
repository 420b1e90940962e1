"""A quantised `KVCache` without scales finds one for each token and head."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import KVCache, Pallas
from tests import layers_harness as harness
from tests import sharding_harness
from tests.layers_harness import normal

INT8, FP8 = jnp.int8, jnp.float8_e4m3fn
DTYPES = ("int8", INT8), ("fp8", FP8)
LARGEST = {INT8: 127, FP8: 448}


def rounded(x, dtype):
    """The float64 numbers that the cache's storage stands for."""
    x = np.asarray(x, np.float32)
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(LARGEST[dtype])
    scaled = x / np.where(scale > 0, scale, 1)
    stored = np.rint(scaled) if dtype == INT8 else scaled.clip(-448, 448).astype(FP8)
    return stored.astype(np.float64) * scale


def tokens(length, size=8, batch=2):
    """Q, K and V, in which each token and head has a magnitude of its own."""
    q, k, v = (normal(i, batch, length, n, size) for i, n in enumerate((4, 2, 2)))
    k, v = (x * np.exp(s * normal(7, batch, length, 2, 1)) for x, s in ((k, 0.5), (v, 2)))
    return q, k, v


def band(length, window=None):
    return np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)


def filled(k, v, dtype, capacity=None, valid=None, **options):
    batch, length, heads, size = k.shape
    cache = KVCache.create(batch, capacity or length, heads, size, dtype=dtype, **options)
    return cache.append(k, v, valid=valid)


def poisoned(cache):
    """With NaN, or its like, in the storage and scales of every slot that holds no token."""
    held = jnp.pad(cache.valid, ((0, 0), (0, cache.key.shape[1] - cache.capacity)))
    junk = jnp.asarray(-128 if cache.key.dtype == INT8 else jnp.nan, cache.key.dtype)
    return dataclasses.replace(
        cache,
        key=jnp.where(held[..., None, None], cache.key, junk),
        value=jnp.where(held[..., None, None], cache.value, junk),
        key_scale=jnp.where(held[:, None], cache.key_scale, jnp.nan),
        value_scale=jnp.where(held[:, None], cache.value_scale, jnp.nan),
    )


def assert_rows_close(got, wanted, tolerance):
    """Relative to each row's own largest entry, so that large rows cannot excuse small ones."""
    size = np.abs(wanted).max(-1, keepdims=True)
    size = np.where(size > 0, size, 1e-300)
    np.testing.assert_allclose(np.float64(got) / size, wanted / size, rtol=0, atol=tolerance)


class StorageTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(*DTYPES)
    def test_small_and_large_values_both_survive(self, dtype):
        v = np.float32([0.01, 100, 1000]).reshape(1, 3, 1, 1)
        output = self.variant(lambda v: filled(0 * v, v, dtype).attend(0 * v))(v)
        np.testing.assert_allclose(output.ravel(), [0.01, 50.005, 366.67], rtol=1e-6)

    @parameterized.named_parameters(*DTYPES)
    def test_nothing_finite_saturates(self, dtype):
        sizes = np.float32([0, 1e-30, 1e-6, 1, 1e6, 1e30, np.finfo(np.float32).max])
        x = sizes[None, :, None, None] * np.float32([-1, 0.3, 0])
        cache = filled(x, x, dtype)
        self.assertEqual(cache.key_scale.shape, (1, 1, 128))
        back = np.float32(cache.key[0, :7, 0]) * cache.key_scale[0, 0, :7, None]
        assert_rows_close(back[:, ::2], np.float64(x[0, :, 0, ::2]), 1e-6)
        assert_rows_close(back, np.float64(x[0, :, 0]), 1 / 254 if dtype == INT8 else 0.3 / 16)

    def test_input_in_the_caches_dtype_has_a_scale_of_one(self):
        v = np.int8([3, -128]).reshape(1, 2, 1, 1)
        output = filled(v, v, INT8).attend(np.zeros(v.shape, np.float32))
        self.assertEqual(output.ravel().tolist(), [3, -62.5])

    def test_a_token_that_is_not_finite_shows(self):
        q, k, v = tokens(3)
        v[1, 2, 0, 0] = np.inf
        for dtype in INT8, FP8:
            output = jax.jit(lambda *x, dtype=dtype: filled(*x, dtype).attend(q))(k, v)
            self.assertTrue(np.isfinite(output[0]).all() and np.isnan(output[1, 2, :2, 0]).all())

    def test_a_given_scale_and_a_found_one_mix(self):
        q, k, v = tokens(5)
        output = jax.jit(lambda: filled(k, v, INT8, key_scale=0.25).attend(q))()
        wanted = harness.attention(q, np.rint(k * 4) / 4, rounded(v, INT8), band(5))
        assert_rows_close(output, wanted, 1e-5)

    @parameterized.named_parameters(*DTYPES)
    def test_pools_have_no_default_scale(self, dtype):
        pool, x = np.zeros((1, 16, 1, 1), dtype), np.full((1, 1, 1, 1), 0.5, np.float32)
        scales = dict(key_scale=0.01, value_scale=0.01)
        *pools, lengths = maskattn.append_to_pages(pool, pool, [[0]], [0], x, x, **scales)
        for missing in scales:
            given = scales | {missing: None}
            with self.assertRaisesRegex(ValueError, f"{missing} is required"):
                maskattn.paged_attention(x, *pools, [[0]], lengths, **given)
            with self.assertRaisesRegex(ValueError, f"{missing} is required"):
                maskattn.append_to_pages(*pools, [[0]], lengths, x, x, **given)


class StepsTest(parameterized.TestCase):
    @parameterized.parameters((INT8, None), (FP8, 3))
    @pytest.mark.long
    def test_steps_truncate_and_beams(self, dtype, window):
        q, k, v = tokens(9)
        swap = lambda x: x[::-1]

        @jax.jit
        def run(q, k, v):
            cache = filled(k[:, :4], v[:, :4], dtype, 6 if window else 12, window=window)
            outputs = [cache.attend(q[:, :4])]
            cache = cache.append(1e9 * k[:, :2], 1e-9 * v[:, :2]).truncate(4)  # Rejected drafts.
            cache, (q, k, v) = jax.tree.map(swap, (cache, (q, k, v)))
            for at in slice(4, 8), slice(8, 9):
                cache = cache.append(k[:, at], v[:, at])
                outputs.append(swap(cache.attend(q[:, at])))
            return jnp.concatenate(outputs, 1)

        wanted = harness.attention(q, rounded(k, dtype), rounded(v, dtype), band(9, window))
        assert_rows_close(run(q, k, v), wanted, 1e-5)

    @pytest.mark.long
    def test_forward_mode(self):
        q, k, v = tokens(5)
        stored = rounded(k, INT8), rounded(v, INT8)
        at = lambda step: harness.attention(q + np.float64(step) * q, *stored, band(5))
        cache = filled(k, v, INT8)
        _, tangent = jax.jvp(poisoned(cache).attend, (q,), (q,))
        np.testing.assert_allclose(tangent, (at(1e-5) - at(-1e-5)) / 2e-5, atol=1e-4)
        with self.assertRaisesRegex(TypeError, "have no tangents"):
            jax.jvp(lambda v: filled(k, v, FP8).attend(q), (v,), (v,))

    @parameterized.parameters(("nnx", INT8, 3, False), ("linen", FP8, None, True))
    @pytest.mark.long
    def test_in_a_layer(self, api, dtype, window, sow):
        layer, x = harness.Layer(api), normal(3, 2, 6, harness.FEATURES)
        step = jax.jit(functools.partial(layer.step, sow_weights=sow))
        prefill, cache = step(layer.cache((2,), 6, dtype=dtype, window=window), x[:, :5])
        last, cache = step(cache, x[:, 5:])
        q, k, v = (layer.project(name, x) for name in ("query", "key", "value"))
        stored = rounded(k, dtype), rounded(v, dtype)
        wanted = layer.project("out", harness.attention(q, *stored, band(6, window)))
        np.testing.assert_allclose(np.concatenate([prefill, last], 1), wanted, atol=1e-4)

        cross = lambda x: layer(x, layer.project_kv(x, dtype=dtype), sow_weights=not sow)
        wanted = layer.project("out", harness.attention(q, *stored, True))
        np.testing.assert_allclose(jax.jit(cross)(x), wanted, atol=1e-4)

    def check_on_a_mesh(self, kind, shape, window, is_placed):
        q, k, v = tokens(6)
        mesh = sharding_harness.make_mesh(*shape, kind)
        arrays = sharding_harness.put((q, k, v), mesh, ("x", None, "y"))
        sharding = arrays[1].sharding if is_placed else None
        cache = KVCache.create(2, 8, 2, 8, dtype=FP8, window=window, sharding=sharding)

        def run(cache, q, k, v):
            cache = cache.append(k, v)
            return cache.attend(q), cache

        (output, cache), sent = sharding_harness.run(run, mesh, cache, *arrays)
        wanted = harness.attention(q, rounded(k, FP8), rounded(v, FP8), band(6, window))
        assert_rows_close(np.asarray(output), wanted, 1e-5)
        if kind == "explicit" or shape[1] <= 2:  # With spare devices, XLA splits the quantising.
            self.assertEmpty(sent)
        batch, _, heads, _ = cache.key.sharding.shard_shape(cache.key.shape)
        self.assertEqual(cache.key_scale.sharding.shard_shape((2, 2, 128)), (batch, heads, 128))

    @parameterized.parameters(("explicit", (2, 2), 3, False), ("auto", (2, 2), None, True))
    @pytest.mark.long
    def test_scales_are_sharded_like_their_heads(self, *case):
        self.check_on_a_mesh(*case)

    @parameterized.parameters(
        ("explicit", (2, 2), None, True),
        ("auto", (2, 2), 3, True),
        ("explicit", (1, 4), None, True),
        ("auto", (1, 4), 3, True),
    )
    @pytest.mark.slow
    def test_on_other_meshes(self, *case):
        self.check_on_a_mesh(*case)


def attend_to_poisoned(implementation, q, k, v, valid):
    cache = filled(k, v, INT8 if q.dtype == jnp.bfloat16 else FP8, k.shape[1] + 9, valid)
    return poisoned(cache).attend(q, implementation=implementation)


def compile_step(target, *arrays):
    return offline.compile_for(target, functools.partial(attend_to_poisoned, Pallas()), *arrays)


class ContractTest(parameterized.TestCase):
    def check(self, implementation, dtype, length=12, steps=4, size=8):
        """Returns the arrays of the call."""
        q, k, v = tokens(length, size, batch=1)
        valid = np.arange(length)[None] != 2
        k[:, 3], v[:, 3:5] = 0, 0
        k[:, 2] = v[:, 2] = np.nan
        q, v = q[:, -steps:].astype(dtype), v.clip(-5, 5)
        run = jax.jit(functools.partial(attend_to_poisoned, implementation))
        cache_dtype, eps = INT8 if dtype == jnp.bfloat16 else FP8, float(jnp.finfo(dtype).eps)
        # Float16's values then span its range, and their scales lie far below it.
        for factor in 1, 2.0**-12, 2.0**13:
            stored = (rounded(np.nan_to_num(x), cache_dtype) for x in (k, v * factor))
            wanted = harness.attention(q, *stored, (band(length) & valid)[-steps:])
            output = run(q, k, v * factor, valid)
            self.assertEqual(output.dtype, dtype)
            assert_rows_close(output, wanted, max(2 * eps, 1e-4))

        output, other_k, other_v = run(q, k, v / 1024, valid), k.copy(), v / 1024
        other_k[:, -1], other_v[:, -1] = 1e4, 6e4  # Only the last query sees this token.
        np.testing.assert_array_equal(run(q, other_k, other_v, valid)[:, :-1], output[:, :-1])
        return q, k, v, valid

    @parameterized.parameters(("xla", jnp.float16), ("reference", jnp.float32))
    def test_without_kernels(self, implementation, dtype):
        self.check(implementation, dtype)

    def check_kernels(self, target, dtype, length, steps):
        config = Pallas(offline.TARGETS[target].arch, interpret=True)
        arrays = self.check(config, dtype, length, steps, size=64)
        offline.skip_unless_available()
        compiled = offline.run(target, compile_step, target, *arrays)
        self.assertIn("MMA", compiled.kernel("decode" if steps <= 32 else "forward").sass)

    @pytest.mark.long
    def test_the_decoding_kernel(self):
        self.check_kernels("h100", jnp.bfloat16, 140, 2)

    @parameterized.parameters(
        ("h100", jnp.float16, 140, 2),
        ("h100", jnp.bfloat16, 70, 66),
        ("a100", jnp.bfloat16, 140, 2),
        ("rtx5090", jnp.float16, 70, 66),
    )
    @pytest.mark.slow
    def test_other_kernels(self, *case):
        self.check_kernels(*case)


if __name__ == "__main__":
    absltest.main()
