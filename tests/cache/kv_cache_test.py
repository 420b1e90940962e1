"""`KVCache` on its own."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from maskattn import KVCache, masks
from tests.layers_harness import attention, normal

FP8 = jnp.float8_e4m3fn
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
SLOPES = np.array([0.5, 0.25, 0.1, 0.0], np.float32)


def qkv(seed, batch, length, dtype=jnp.float32):
    shapes = ((4, 8), (2, 8), (2, 8))
    return [
        jnp.asarray(normal(3 * seed + i, *batch, length, *shape), dtype)
        for i, shape in enumerate(shapes)
    ]


@functools.partial(jax.jit, static_argnames="implementation")
def step(cache, q, k, v, valid=None, **options):
    cache = cache.append(k, v, valid=valid)
    return cache.attend(q, valid=valid, **options), cache


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-5)


class HistoryTest(parameterized.TestCase):
    """Random steps and rollbacks, beside a plain list of each sequence's real tokens."""

    @parameterized.named_parameters(
        ("linear", 200, None, None, None),
        ("linear_with_window_mask_and_alibi", 200, None, 3, SLOPES),
        ("rolling", 9, 5, None, None),
        ("rolling_with_narrower_mask", 9, 5, 2, None),
        ("rolling_with_alibi", 9, 5, None, SLOPES),
    )
    @pytest.mark.long
    def test_matches_the_unpadded_sequences(self, capacity, window, left, slopes):
        rng = np.random.default_rng(0)
        cache = KVCache.create(3, capacity, 2, 8, window=window)
        mask = None if left is None else masks.window(left=left, right=0)
        reach = min(np.inf if left is None else left, (window or np.inf) - 1)
        history = [[], [], []]
        for turn in range(40):
            length = rng.choice([1, 5])
            q, k, v = map(np.asarray, qkv(turn, (3,), length))
            first, end = np.sort(rng.integers(0, length + 1, (2, 3, 1)), axis=0)
            valid = (first <= np.arange(length)) & (np.arange(length) < end)
            valid[rng.integers(3)] = True
            dirty = [np.where(valid[..., None, None], x, np.nan) for x in (q, k, v)]
            output, cache = step(cache, *dirty, valid, mask=mask, alibi_slopes=slopes)

            expected = np.zeros(q.shape)
            for b, t in zip(*np.nonzero(valid)):
                history[b].append((k[b, t], v[b, t]))
                age = np.arange(len(history[b]))[::-1]
                bias = 0 if slopes is None else -slopes[:, None, None] * age
                keys, values = map(np.stack, zip(*history[b]))
                expected[b, t] = attention(q[b, t, None], keys, values, age <= reach, bias=bias)[0]
            assert_close(output, expected)
            np.testing.assert_array_equal(cache.num_tokens, [len(h) for h in history])

            # Rejects some of the tokens just drafted, and now and then resets a sequence.
            rejected = rng.integers(0, valid.sum(-1) // 2 + 1)
            reset = rng.random(3) < 0.04
            cache = cache.truncate(np.where(reset, 0, np.asarray(cache.lengths) - rejected))
            history = [[] if r else h[: len(h) - n] for h, n, r in zip(history, rejected, reset)]
        self.assertGreater(max(map(len, history)), 2 * 9, "The rolling caches never wrapped.")

    @parameterized.parameters(None, 4)
    @pytest.mark.long
    def test_holes_stay_hidden_and_take_a_slot_unless_the_cache_rolls(self, window):
        q, k, v = qkv(0, (), 24)
        valid = np.tile([True, False, True], 8)
        cache = KVCache.create((), 7 if window else 24, 2, 8, window=window)
        outputs = []
        for i in range(0, 24, 3):
            output, cache = step(cache, *(x[i : i + 3] for x in (q, k, v, valid)))
            outputs.append(output)
        age = valid.cumsum()[:, None] - valid.cumsum()
        visible = (age >= 0) & (age < (window or 24)) & valid & valid[:, None]
        assert_close(np.concatenate(outputs), attention(q, k, v, visible))
        self.assertEqual((cache.lengths, cache.num_tokens), (16 if window else 24, 16))

    def test_only_the_left_padding_of_an_empty_sequence_takes_slots(self):
        _, k, v = qkv(0, (3,), 4)
        valid = np.array([[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
        cache = KVCache.create(3, 8, 2, 8).append(k, v, valid=valid)
        np.testing.assert_array_equal(cache.lengths, [4, 2, 0])
        np.testing.assert_array_equal(cache.valid[:, :4], valid)
        np.testing.assert_array_equal(cache.append(k, v, valid=valid).lengths, [6, 4, 0])


class AttendTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_nan_in_unused_slots_changes_nothing(self):
        lengths = np.array([32, 64, 96, 48])
        q, k, v = qkv(0, (4,), 128)
        clean = KVCache.create(4, 128, 2, 8).append(k, v).truncate(lengths)
        used = (np.arange(128) < lengths[:, None])[..., None, None]
        dirty = dataclasses.replace(
            clean, key=jnp.where(used, k, jnp.nan), value=jnp.where(used, v, jnp.inf)
        )
        attend = self.variant(lambda cache: cache.attend(q[:, :1]))
        np.testing.assert_array_equal(attend(dirty), attend(clean))
        assert_close(attend(dirty), attention(q[:, :1], k, v, used[:, None, None, :, 0, 0]))

    @parameterized.parameters(None, 3)
    @pytest.mark.long
    def test_real_rows_are_right_without_valid(self, window):
        q, k, v = qkv(0, (3,), 4)
        valid = np.array([[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]], bool)

        @jax.jit
        def run(cache):
            cache = cache.append(k, v, valid=valid)
            return cache.attend(q), cache.attend(q[:, 2:])

        whole, tail = run(KVCache.create(3, 8, 2, 8, window=window))
        expected = attention(q, k, v, np.tri(4, dtype=bool) & valid[:, None, None])
        assert_close(whole[valid], expected[valid])
        assert_close(tail[valid[:, 2:]], expected[:, 2:][valid[:, 2:]])

    def test_two_batch_axes_other_value_size_and_options(self):
        q, k, v = qkv(0, (2, 3), 5)
        cache = KVCache.create((2, 3), 5, 2, 8, value_head_dim=4).append(k, v[..., :4])
        options = dict(scale=0.2, softcap=1.5, sinks=normal(1, 4))
        output, lse = jax.jit(lambda c: c.attend(q, return_residual=True, **options))(cache)
        assert_close(output, attention(q, k, v[..., :4], np.tri(5, dtype=bool), **options))
        chex.assert_shape(lse, (2, 3, 5, 4))

    def test_masks_and_bias_address_capacity_slots(self):
        q, k, v = qkv(0, (2,), 6)
        cache = KVCache.create(2, 10, 2, 8).append(k, v)
        rng = np.random.default_rng(0)
        dense, keys = rng.random((2, 1, 3, 10)) < 0.8, rng.random((2, 10)) < 0.8
        ids, bias = rng.integers(0, 2, (2, 10)), normal(1, 4, 3, 10)
        mask = masks.dense(dense) & (masks.padding(key=keys) | ~masks.segments(ids[:, 3:6], ids))
        visible = dense & (keys[:, None] | (ids[:, 3:6, None] != ids[:, None]))[:, None]
        visible = visible[..., :6] & np.tri(3, 6, 3, dtype=bool)
        output = jax.jit(KVCache.attend)(cache, q[:, 3:], bias, mask)
        assert_close(output, attention(q[:, 3:], k, v, visible, bias=bias[..., :6]))

    def test_vmap_and_scan(self):
        q, k, v = qkv(0, (2,), 4)

        def decode(q, k, v):
            body = lambda cache, token: step(cache, *(x[None] for x in token))[::-1]
            return jax.lax.scan(body, KVCache.create((), 4, 2, 8), (q, k, v))[1][:, 0]

        assert_close(jax.jit(jax.vmap(decode))(q, k, v), attention(q, k, v, np.tri(4, dtype=bool)))

    def test_empty_batch_and_empty_step(self):
        for batch, length in ((0, 2), (2, 0)):
            output, cache = step(KVCache.create(batch, 4, 2, 8), *qkv(0, (batch,), length))
            chex.assert_shape(output, (batch, length, 4, 8))
            self.assertFalse(cache.valid.any())

    def test_x64(self):
        with jax.enable_x64(True):
            q, k, v = qkv(0, (2,), 3, jnp.float64)
            cache = KVCache.create(2, 4, 2, 8, dtype=jnp.float64)
            output, after = step(cache, q, k, v, np.ones((2, 3), np.int64))
            chex.assert_trees_all_equal_dtypes(cache, after, after.truncate(np.array([1, 2])))
            expected = attention(q, k, v, np.tri(3, dtype=bool))
            np.testing.assert_allclose(output, expected, atol=1e-12, rtol=0)


class OverflowTest(absltest.TestCase):
    @pytest.mark.lower_bound
    def test_six_steps_into_four_slots_under_jit(self):
        q, k, v = qkv(0, (2,), 6)
        cache = KVCache.create(2, 4, 2, 8)
        valid = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], bool)
        expected = attention(q, k, v, np.tri(6, dtype=bool) & valid[:, None, None])
        expected[0, 4:] = np.nan
        for t in range(6):
            output, cache = step(cache, *(x[:, t : t + 1] for x in (q, k, v, valid)))
            assert_close(output[:, 0], expected[:, t])
            np.testing.assert_array_equal(cache.overflowed, [t >= 4, False])
        np.testing.assert_array_equal(cache.key[:, :4], [k[0, :4], k[1, 2:]])
        np.testing.assert_array_equal(cache.value[:, 4:], 0)
        np.testing.assert_array_equal(cache.lengths, [4, 4])

    def test_raises_where_the_length_is_known(self):
        _, k, v = qkv(0, (2,), 3)
        cache = KVCache.create(2, 4, 2, 8).append(k, v).truncate(np.array([1, 3]))
        with self.assertRaisesRegex(ValueError, r"full: sequence \[1\] has length 3.*is 4"):
            cache.append(k, v)
        with self.assertRaisesRegex(ValueError, "step of 3 tokens.*capacity is 2"):
            jax.jit(KVCache.append)(KVCache.create(2, 2, 2, 8), k, v)

    def test_lasts_until_the_sequence_is_shortened(self):
        q, k, v = qkv(0, (2,), 3)
        cache = step(step(KVCache.create(2, 4, 2, 8), q, k, v)[1], q, k, v)[1]
        # This token would fit, but it would follow a gap.
        output, cache = step(cache, q, k, v, np.array([True, False, False]))
        self.assertTrue(np.isnan(output).all())
        np.testing.assert_array_equal(cache.lengths, [3, 3])
        cache = cache.truncate(np.array([3, 1]))
        np.testing.assert_array_equal(cache.overflowed, [True, False])
        self.assertTrue(np.isfinite(step(cache, q, k, v)[0][1]).all())

    def test_rolling_back_to_forgotten_tokens_fails_visibly(self):
        _, k, v = qkv(0, (3,), 10)
        cache = KVCache.create(3, 5, 2, 8, window=4).append(k, v)
        with self.assertRaisesRegex(ValueError, r"sequence \[1\].*evicted.*go back 2"):
            cache.truncate(np.array([8, 7, 0]))
        with self.assertRaisesRegex(ValueError, "evicted"):
            cache.truncate(8).truncate(7)
        truncated = jax.jit(KVCache.truncate)(cache, np.array([8, 7, 0]))
        np.testing.assert_array_equal(truncated.overflowed, [False, True, False])

    def test_truncate_never_lengthens_or_goes_below_zero(self):
        _, k, v = qkv(0, (3,), 3)
        cache = KVCache.create(3, 8, 2, 8).append(k, v)
        truncate = jax.jit(KVCache.truncate)
        np.testing.assert_array_equal(truncate(cache, np.array([-2, 2, 7])).lengths, [0, 2, 3])
        np.testing.assert_array_equal(truncate(cache, np.uint32(2**32 - 1)).lengths, [3, 3, 3])
        np.testing.assert_array_equal(cache.truncate(2**32 + 1).lengths, [3, 3, 3])


class CompiledStepTest(parameterized.TestCase):
    @parameterized.parameters((jnp.float32, None), (jnp.bfloat16, None), (jnp.float32, 8192))
    @pytest.mark.long
    def test_updates_in_place_and_compiles_once(self, dtype, window):
        chex.clear_trace_counter()
        once = jax.jit(chex.assert_max_traces(step.__wrapped__, 1), donate_argnums=0)
        cache = KVCache.create(2, 8192, 2, 64, dtype=dtype, window=window)
        token = [jnp.tile(x, 8) for x in qkv(0, (2,), 1, dtype)]
        memory = once.lower(cache, *token).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, cache.key.nbytes / 2)
        address = cache.key.unsafe_buffer_pointer()
        for _ in range(3):
            _, cache = once(cache, *token)
        self.assertEqual(cache.key.unsafe_buffer_pointer(), address)


class ShardingTest(parameterized.TestCase):
    @parameterized.product(kinds=[(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], jit=[0, 1])
    @pytest.mark.lower_bound
    def test_every_array_is_created_split(self, kinds, jit):
        if jax.device_count() < 4:
            self.skipTest("Needs four devices.")
        mesh, spec = jax.make_mesh((2, 2), ("data", "heads"), kinds), jax.P("data", None, "heads")

        def check(sharding):
            create = lambda: KVCache.create(4, 6, 2, 8, dtype=FP8, sharding=sharding)
            cache = jax.jit(create)() if jit else create()
            local = jax.tree.map(lambda x: np.array(x.addressable_data(0).shape), cache)
            np.testing.assert_array_equal([local.key, local.value], [[2, 128, 1, 8]] * 2)
            self.assertEqual({shape[0] for shape in jax.tree.leaves(local)}, {2})

        with jax.set_mesh(mesh):
            check(spec)
        # With no mesh set, a jit that has no inputs replicates the explicit axes of a mixed mesh.
        if not jit or kinds[0] == kinds[1]:
            check(jax.NamedSharding(mesh, spec))


class RollingHolesTest(absltest.TestCase):
    def test_padding_between_real_tokens_takes_no_slot(self):
        """Each sequence stores what it would if its steps' holes were at their ends."""
        rng, append = np.random.default_rng(0), jax.jit(KVCache.append)
        with_holes = closed = KVCache.create(32, 5, 1, 1, window=3)
        for _ in range(3):
            valid, x = rng.random((32, 7)) < 0.6, rng.normal(size=(32, 7, 1, 1)).astype(np.float32)
            is_hole = ~valid & np.logical_or.accumulate(valid, -1)
            order = np.argsort(is_hole, -1, kind="stable")
            moved = np.take_along_axis(x, order[..., None, None], 1)
            with_holes = append(with_holes, x, -x, valid=valid)
            closed = append(closed, moved, -moved, valid=np.take_along_axis(valid, order, 1))
            for name in "key", "value", "valid", "lengths", "num_tokens", "evicted":
                np.testing.assert_array_equal(getattr(with_holes, name), getattr(closed, name))


class Fp8Test(absltest.TestCase):
    def test_attends_over_the_rounded_values(self):
        q, k, v = qkv(0, (2,), 6)
        key_scale, value_scale = np.array([[2.0**-6], [0.5]], np.float32), 2.0**-5
        scales = dict(key_scale=key_scale[:, 0], value_scale=value_scale)
        k8 = np.asarray(k / key_scale).astype(FP8).astype(np.float32) * key_scale
        v8 = np.asarray(v / value_scale).astype(FP8).astype(np.float32) * value_scale
        for window in (None, 3):
            output, cache = step(
                KVCache.create(2, 8, 2, 8, dtype=FP8, window=window, **scales), q, k, v
            )
            self.assertEqual((cache.key.dtype, output.dtype), (FP8, jnp.float32))
            visible = np.tri(6, dtype=bool) & ~np.tri(6, k=-(window or 6), dtype=bool)
            assert_close(output, attention(q, k8, v8, visible))

    def test_each_sequence_keeps_its_scales_when_beams_are_reordered(self):
        q, k, v = qkv(0, (2,), 3)
        scales = np.array([[2.0**-9, 0.5], [4.0, 2.0**-6]], np.float32)
        output, cache = step(
            KVCache.create(2, 4, 2, 8, dtype=FP8, key_scale=scales, value_scale=scales), q, k, v
        )
        each = scales[:, None, :, None]
        k8, v8 = (
            np.clip(x / each, -448, 448).astype(FP8).astype(float) * each
            for x in (np.array(k), np.array(v))
        )
        assert_close(output, attention(q, k8, v8, np.tri(3, dtype=bool)))
        swapped = jax.tree.map(lambda x: x[::-1], cache)
        assert_close(jax.jit(KVCache.attend)(swapped, q[::-1]), output[::-1])

    def test_outliers_saturate_but_faults_stay_visible(self):
        x = jnp.array([[[1e6, -1e6, jnp.inf, jnp.nan, 3.0]]])
        cache = KVCache.create((), 1, 1, 5, dtype=FP8, key_scale=2.0).append(x, x)
        stored = cache.key[0, 0].astype(jnp.float32)
        np.testing.assert_array_equal(stored, [448, -448, np.nan, np.nan, 1.5])

    def test_donation_spares_the_callers_scales(self):
        scale = jnp.ones(2)
        cache = KVCache.create(1, 4, 2, 8, dtype=FP8, key_scale=scale, value_scale=scale)
        jax.jit(KVCache.append, donate_argnums=0)(cache, *qkv(0, (1,), 1)[1:])
        self.assertFalse(scale.is_deleted())


class BadInputTest(parameterized.TestCase):
    @parameterized.parameters(
        (dict(batch_shape=2.0), TypeError, "batch_shape must be a Python int"),
        (dict(batch_shape=(-1,)), ValueError, "batch_shape must be at least 0"),
        (dict(capacity=0), ValueError, "capacity must be at least 1"),
        (dict(capacity=2**31), ValueError, "capacity must be at most 536870912"),
        (dict(num_kv_heads=True), TypeError, "num_kv_heads must be a Python int"),
        (dict(head_dim=None), TypeError, "head_dim must be a Python int"),
        (dict(value_head_dim=0), ValueError, "value_head_dim must be at least 1"),
        (dict(window=5), ValueError, "window must be at most the capacity, 4"),
        (dict(dtype=jnp.uint8), TypeError, "dtype must be .* got uint8"),
        (dict(dtype=jnp.float8_e5m2), TypeError, "dtype must be .* got float8_e5m2"),
        (dict(dtype="half float"), TypeError, "dtype must be"),
        (dict(key_scale=2.0), ValueError, "key_scale is for .* but got float32"),
        (dict(dtype=FP8, value_scale=0.0), ValueError, "value_scale must be positive"),
        (dict(dtype=FP8, key_scale=np.ones(3)), ValueError, r"key_scale .* shape \(2,\)"),
        (dict(dtype=FP8, key_scale=1e-60), ValueError, "key_scale must be positive .* float32"),
        (dict(dtype=FP8, key_scale=1j), TypeError, "key_scale must hold real numbers"),
        (dict(sharding="data"), TypeError, "sharding must be a NamedSharding"),
        (dict(sharding=jax.P("data")), ValueError, "no mesh is set"),
    )
    def test_create(self, change, error, message):
        with self.assertRaisesRegex(error, message):
            KVCache.create(**dict(batch_shape=2, capacity=4, num_kv_heads=2, head_dim=8) | change)

    def test_methods(self):
        q, k, v = qkv(0, (2,), 3)
        cache, rolling = KVCache.create(2, 4, 2, 8), KVCache.create(2, 4, 2, 8, window=3)
        cases = (
            (lambda: cache.append(k[0], v), r"key must have shape \(2, T, 2, 8\)"),
            (lambda: cache.append(q, v), r"key must .* got \(2, 3, 4, 8\)"),
            (lambda: cache.append(k, v[:, :2]), r"value must have shape \(2, 3, 2, 8\)"),
            (lambda: cache.append(k[:, :0], v), r"value must have shape \(2, 0, 2, 8\)"),
            (lambda: cache.append(k, None), "value must be an array"),
            (
                lambda: cache.append(k.astype(jnp.float16), v),
                "float16, but the cache holds float32",
            ),
            (lambda: cache.append(k, v.astype(int)), "value must be float16.* got int32"),
            (lambda: cache.append(k, v, valid=np.ones((2, 4))), r"valid must have shape \(2, 3\)"),
            (lambda: cache.append(k, v, valid=np.array([0, 1, 2])), "valid must be .* holds 2"),
            (lambda: cache.attend(q[0]), r"query must have shape \(2, T, N, 8\)"),
            (lambda: cache.attend(q.astype(jnp.bfloat16)), "query has dtype bfloat16"),
            (lambda: cache.attend(q, query_offset=1), "argument 'query_offset'. Valid keywords"),
            (lambda: cache.attend(q, mask=np.ones((3, 3), bool)), "mask.* slots.* 4"),
            (lambda: cache.attend(q, mask=masks.padding(key=np.ones((2, 3), bool))), "slots.* 4"),
            (lambda: cache.attend(q, np.ones((3, 3))), "bias.* slots.* 4"),
            (lambda: rolling.attend(q), "query has 3 tokens.* at most 2"),
            (lambda: rolling.attend(q[:, :1], mask=masks.prefix(2)), "rolling cache.*prefix"),
            (lambda: cache.attend(q, mask=masks.chunked(2, positions=[0, 1, 2])), "positions= out"),
            (lambda: cache.truncate(1.0), "lengths must have an integer dtype"),
            (lambda: cache.truncate(-1), "lengths must be at least 0"),
            (lambda: cache.truncate(np.ones(3, int)), r"lengths must .* shape \(2,\)"),
        )
        for call, message in cases:
            with self.subTest(message), self.assertRaisesRegex((TypeError, ValueError), message):
                call()


if __name__ == "__main__":
    absltest.main()
