"""No cache, page table or layer narrows or ignores an argument in silence, known or traced."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx, serialization

import maskattn
from maskattn import KVCache, append_to_pages, masks, paged_attention
from tests import kernel_variants
from tests.layers_harness import APIS, FEATURES, Layer, normal, rope

FP8 = jnp.float8_e4m3fn
X = normal(0, 2, 3, FEATURES)
V = np.float32([1, 2, 6]).reshape(1, 3, 1, 1)
Z = 0 * V
PREFIX_LM = masks.causal() | masks.prefix(3)


def dense(q, k, v, valid=None, *, create=(), **call):
    cache = KVCache.create(len(k), 4, *k.shape[2:], **{"dtype": k.dtype, **dict(create)})
    return cache.append(k, v, valid=valid).attend(q, valid=valid, **call)


def paged(q, k, v, valid=None, *, create=(), **call):
    scales = dict(create)
    pool = jnp.zeros((len(k), 16, *k.shape[2:]), scales.pop("dtype", k.dtype))
    table, lengths = np.arange(len(k))[:, None], np.zeros(len(k), int)
    *pools, lengths = append_to_pages(pool, pool, table, lengths, k, v, valid=valid, **scales)
    return paged_attention(q, *pools, table, lengths, valid=valid, **call, **scales)


STORES = ("dense", dense), ("paged", paged)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)


def running_means(test, store, implementation):
    """With zero queries and keys, a row is the mean of the values that it sees."""
    v = np.tile(V, (4, 1, 1, 64)).astype(jnp.bfloat16)
    valid = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])
    mask = masks.causal() | masks.prefix(np.array([3, 0, 0, 0]))
    run = jax.jit(functools.partial(store, implementation=implementation))
    output = run(0 * v, 0 * v, v, valid, mask=mask)[:, :, 0, 0]
    test.assertEqual(output.tolist(), [[3, 3, 3], [1, 1.5, 0], [1, 0, 3.5], [0, 2, 4]])


def bad_scales(test, store, implementation):
    v = np.tile(V, 64).astype(jnp.bfloat16)

    @jax.jit
    def run(key_scale, value_scale):
        create = dict(dtype=FP8, key_scale=key_scale, value_scale=value_scale)
        return store(0 * v, v, v, create=create, implementation=implementation)[0, :, 0, 0]

    test.assertEqual(run(1.0, 0.5).tolist(), [1, 1.5, 3])
    for bad in 0.0, -1.0, np.inf, np.nan, 1e-42:
        test.assertTrue(jnp.isnan(run(bad, 1.0)).all() and jnp.isnan(run(1.0, bad)).all(), bad)


class EveryImplementationTest(parameterized.TestCase):
    @parameterized.product(
        check=[running_means, bad_scales], store=[dense, paged], name=["xla", "reference"]
    )
    @pytest.mark.long
    def test_without_kernels(self, check, store, name):
        check(self, store, name)

    @parameterized.product(check=[running_means, bad_scales], store=[dense, paged])
    @pytest.mark.gpu
    @pytest.mark.long
    def test_kernels(self, check, store):
        check(self, store, kernel_variants.SM90.implementation())


class OrderTest(parameterized.TestCase):
    @parameterized.named_parameters(*STORES)
    def test_causal_is_added_unless_named_or_turned_off(self, store):
        @jax.jit
        def run():
            attend = lambda q=Z, **call: store(q, Z, V, implementation="reference", **call).ravel()
            return (
                attend(mask=np.ones((3, 1), bool)),
                attend(mask=masks.causal() | masks.prefix(99)),  # Empty slots stay hidden.
                attend(mask=~masks.causal()),
                attend(np.zeros((1, 20, 1, 1), np.float32), causal_step=False),
            )

        for got, wanted in zip(run(), ([1, 1.5, 3], [3, 3, 3], [4, 6, 0], [3] * 20)):
            assert_close(got, wanted)
        with self.assertRaisesRegex(TypeError, "causal_step must be True or False"):
            jax.eval_shape(lambda: store(Z, Z, V, causal_step="no"))

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_a_layers_prefill_is_its_pass_without_a_cache(self, api):
        layer = Layer(api, rope=rope, implementation="reference")

        @jax.jit
        def run(cache):
            step = lambda *inputs, **call: layer.step(cache, *inputs, **call)[0]
            return (
                (step(X, mask=PREFIX_LM), layer(X)),
                (step(X, causal_step=False), layer(X)),
                (step(X, mask=PREFIX_LM, is_causal=True), layer(X, is_causal=True)),
                (step(X[:, 1:], X, causal_step=False), layer(X[:, 1:], X, query_offset=1)),
            )

        for got, wanted in run(layer.cache((2,), 4)):
            assert_close(got, wanted)

    def test_a_step_longer_than_its_sequence_in_pages(self):
        pool = np.ones((1, 4, 1, 1), np.float32)
        attend = lambda lengths: paged_attention(Z, pool, pool, [[0]], lengths, valid=[1, 0, 1])
        with self.assertRaisesRegex(ValueError, "lengths must include the step's real tokens"):
            attend(np.array([1]))
        self.assertTrue(np.isnan(jax.jit(attend)(np.array([1]))).all())


class PrecisionTest(absltest.TestCase):
    def test_a_float64_layer_keeps_its_slopes_whole(self):
        slopes, age = np.array([0.1, 0.3, 0.7, 0.9]), abs(np.arange(3)[:, None] - np.arange(3))
        with jax.enable_x64(True):
            settings = dict(dtype=jnp.float64, implementation="reference")
            given = jax.jit(Layer("nnx", alibi_slopes=slopes, **settings))(X)
            as_bias = jax.jit(Layer("nnx", **settings))(X, bias=-slopes[:, None, None] * age)
            np.testing.assert_allclose(given, as_bias, atol=1e-12, rtol=0)


def _values(*values):
    return np.float32(values).reshape(1, -1, 1, 1)


_IMPLEMENTATIONS = "xla", "reference"


class PositionsTest(parameterized.TestCase):
    """With zero queries and keys, a row is the mean of the values that it sees."""

    @parameterized.parameters(*_IMPLEMENTATIONS)
    @pytest.mark.long
    def test_left_padding(self, implementation):
        self.check_left_padding(implementation)

    @pytest.mark.long
    def test_left_padding_on_the_kernels(self):
        self.check_left_padding(kernel_variants.SM90.implementation())

    def check_left_padding(self, implementation):
        @jax.jit
        def run(v, valid):
            cache = KVCache.create(1, 8, 1, 1).append(0 * v, v, valid=valid)
            attend = functools.partial(cache.attend, 0 * v, implementation=implementation)
            prefix_lm = masks.causal() | masks.prefix(2)
            return attend(mask=prefix_lm, valid=valid), attend(mask=masks.chunked(3))

        prefix, chunks = run(_values(100, 100, 1, 3, 8), np.array([0, 0, 1, 1, 1]))
        np.testing.assert_allclose(prefix.ravel(), [0, 0, 2, 2, 4], rtol=1e-4)
        np.testing.assert_allclose(chunks.ravel()[2:], [1, 2, 4], rtol=1e-4)

    def test_holes_of_an_earlier_step(self):
        v = _values(1, 100, 3)
        cache = KVCache.create(1, 8, 1, 1).append(0 * v, v, valid=[1, 0, 1])
        step = lambda cache, **call: cache.append(Z[:, :1], _values(8)).attend(Z[:, :1], **call)
        assert_close(jax.jit(step)(cache, mask=masks.window(left=2, right=0)).ravel(), [4])
        weights = np.exp([-2, -1, 0])
        got = jax.jit(step)(cache, alibi_slopes=np.ones(1)).ravel()
        assert_close(got, [weights @ [1, 3, 8] / weights.sum()])

    @parameterized.product(implementation=_IMPLEMENTATIONS, last=(1, 3))
    @pytest.mark.long
    def test_blocks_for_the_whole_capacity(self, implementation, last):
        @jax.jit
        def run(v):
            cache = KVCache.create(1, 4, 1, 1).append(0 * v, v)
            mask = masks.blocks(np.eye(2, dtype=bool), size=2)
            return cache.attend(0 * v[:, -last:], mask=mask, implementation=implementation)

        assert_close(run(_values(1, 2, 4, 8)).ravel(), [1.5, 4, 6][-last:])

    @pytest.mark.long
    def test_segments_in_a_rolling_cache(self):
        mask = masks.causal() | masks.segments([-1, 0, 0, -1])
        v, empty = _values(1, 2, 4, 8), KVCache.create(1, 5, 1, 1, window=2)
        got = jax.jit(lambda: empty.append(0 * v, v).attend(0 * v, mask=mask))()
        assert_close(got.ravel(), [1, 7 / 3, 3, 6])

    def test_an_array_that_a_rolling_sequence_has_outgrown(self):
        cache = KVCache.create(2, 2, 1, 1, window=2)
        cache = cache.append(*[np.tile(V, (2, 1, 1, 1))] * 2, valid=[[1, 1, 1], [1, 1, 0]])
        attend = lambda cache: cache.attend(np.zeros((2, 1, 1, 1)), bias=np.zeros(2))
        with self.assertRaisesRegex(ValueError, "lengths must be at most 2.*bias"):
            attend(cache)
        assert_close(jax.jit(attend)(cache).ravel(), [np.nan, 1.5])


class RefusalTest(parameterized.TestCase):
    @parameterized.product(
        window=(None, 4),
        earlier=(0, 2),
        case=(
            ([1, 1, 1, 1], [0, 1, 1, 1]),
            ([1, 1, 1, 1], [1, 0, 1, 1]),
            ([1, 1, 1, 1], [1, 1, 1, 0]),
            ([0, 1, 1, 1], [0, 0, 1, 1]),
            ([1, 0, 1, 1], [1, 1, 1, 1]),
            ([1, 1, 1, 1], [0, 0, 0, 0]),
        ),
    )
    @pytest.mark.long
    def test_valid_that_append_did_not_get(self, window, earlier, case):
        v = np.tile(_values(100, 1, 3, 8), (2, 1, 1, 1))
        cache = KVCache.create(2, 8, 1, 1, window=window)
        cache = cache.append(v[:, :earlier], v[:, :earlier]).append(v, v, valid=case[0])
        with self.assertRaisesRegex(
            ValueError, r"not that of the step last appended.*\[1\].*own valid"
        ):
            cache.attend(0 * v, valid=np.array(case))
        failed = np.isnan(_attend(cache, 0 * v, np.array(case))).reshape(2, -1)
        self.assertEqual(failed.tolist(), [[False] * 4, [True] * 4])

    def test_other_queries_have_a_valid_of_their_own(self):
        cache = KVCache.create(1, 4, 1, 1).append(Z, V)
        got = cache.attend(Z, valid=[1, 1, 0], causal_step=False, implementation="reference")
        assert_close(got.ravel(), [3, 3, 0])

    def test_a_rolling_cache_needs_the_valid_of_a_step_with_gaps(self):
        cache = KVCache.create(1, 4, 1, 1, window=2).append(Z, V, valid=[1, 0, 1])
        with self.assertRaisesRegex(ValueError, "Pass the same valid to append and attend"):
            cache.attend(Z)
        self.assertTrue(np.isnan(_attend(cache, Z, None)).all())
        assert_close(_attend(cache, Z[:, :1], None).ravel(), [3.5])

    @pytest.mark.long
    def test_a_mask_wider_than_a_rolling_cache(self):
        attend = lambda left: dense(
            Z, Z, V, create=dict(window=2), mask=masks.window(left=left, right=0)
        )
        with self.assertRaisesRegex(ValueError, "left must be below .* window=2.*got 2"):
            jax.eval_shape(lambda: attend(2))
        self.assertTrue(np.isnan(jax.jit(attend)(2)).all())
        assert_close(jax.jit(attend)(1).ravel(), [1, 1.5, 4])

    def test_a_rolled_sequence_in_a_cache_without_a_window(self):
        rolled = KVCache.create(1, 2, 1, 1, window=2).append(Z, V)
        restored = serialization.from_bytes(
            KVCache.create(1, 2, 1, 1), serialization.to_bytes(rolled)
        )
        with self.assertRaisesRegex(ValueError, "comes from a rolling cache"):
            restored.attend(Z[:, :1])
        self.assertTrue(np.isnan(_attend(restored, Z[:, :1], None)).all())

    def test_a_traced_truncate_to_a_negative_length(self):
        cache = jax.jit(KVCache.truncate)(KVCache.create(2, 4, 1, 1), np.array([-1, 0]))
        self.assertEqual(cache.overflowed.tolist(), [True, False])

    def test_arguments_that_would_have_no_effect(self):
        make = lambda **settings: maskattn.MultiHeadAttention(
            2, FEATURES, decode=False, rngs=nnx.Rngs(0), **settings
        )

        def view_twice():
            view = nnx.view(make(), decode=True, batch_size=2, max_length=4)
            nnx.view(view, decode=True, batch_size=2, max_length=8)

        int8 = KVCache.create(2, 4, 2, 8, dtype=jnp.int8, key_scale=2.0)
        step = lambda **options: lambda: Layer("linen", cache_options=options).step(int8, X)
        for call, message in (
            (lambda: make()(X, input_positions=np.arange(3)), "input_positions would have no"),
            (lambda: maskattn.flax_attention_fn(Z, Z, V, input_positions=[0]), "have no effect"),
            (view_twice, "max_length=8 would not be used"),
            (step(window=2), "cache_options has window=2"),
            (step(capacity=8), "cache_options has capacity=8"),
            (step(dtype=FP8), "cache_options has dtype"),
            (step(key_scale=1.0), "cache_options has key_scale=1.0"),
            (step(value_scale=1.0), "cache_options has value_scale=1.0"),
            (lambda: KVCache.create(1, 1, 1, 1, dtype=np.float64), "would hold only float32"),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                jax.eval_shape(call)
        jax.eval_shape(step(capacity=4, dtype=jnp.int8, key_scale=2.0))

    @parameterized.named_parameters(*APIS)
    def test_what_is_ambiguous_in_cross_attention(self, api):
        layer, valid, encoded = Layer(api, rope=rope), np.array([1, 1, 0]), X + 1
        memory = lambda: layer.project_kv(encoded)
        for call, message in (
            (lambda: layer(X, encoded, valid=valid), r"valid is ambiguous.*masks.padding\(query="),
            (lambda: layer(X[:, :1], memory()), "rope is ambiguous.*query_offset"),
            (lambda: layer(X[:, :1], encoded), "rope is ambiguous.*query_offset"),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                jax.eval_shape(call)
        jax.eval_shape(lambda: layer(X, X, encoded, valid=valid))
        jax.eval_shape(lambda: layer(X[:, :1], memory(), input_positions=[2]))


@jax.jit
def _attend(cache, query, valid):
    return cache.attend(query, valid=valid, implementation="reference")


class ValidTest(parameterized.TestCase):
    TWICE = tuple(np.tile(x, (2, 1, 1, 1)) for x in (Z, Z, V))

    @parameterized.named_parameters(*STORES)
    @pytest.mark.long
    def test_one_rule(self, store):
        attend = functools.partial(store, *self.TWICE, implementation="reference")
        for valid in [1.0, 1.0, 0.0], [[True, True, False]]:
            assert_close(jax.jit(functools.partial(attend, valid))().ravel(), [1, 1.5, 0] * 2)
        for valid, message in (
            ([0, 1, 2], "valid must be boolean.* holds 2"),
            ([0, 1, np.nan], "valid must be boolean.* holds nan"),
            ([0, 1j, 1], "valid must be boolean.* complex"),
            ([1, 1], r"valid must have shape \(2, 3\)"),
        ):
            with self.subTest(message), self.assertRaisesRegex((TypeError, ValueError), message):
                jax.eval_shape(functools.partial(attend, valid))

        traced = jax.jit(attend)
        for bad in -1, -np.inf, np.nan, 2, 0.5:
            output = traced(np.float32([[1, 1, 0], [0, 0, bad]])).reshape(2, 3)
            assert_close(output, [[1, 1.5, 0], [np.nan] * 3])

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_a_traced_additive_valid_or_mask_fails_its_sequence_in_a_layer(self, api):
        layer = Layer(api, implementation="reference")

        @jax.jit
        def run(cache, flags):
            mask = flags[:, None, None]
            return (
                layer(X, valid=flags),
                layer(X, mask=mask),
                layer.step(cache, X, valid=flags)[0],
                layer.step(cache, X, mask=mask)[0],
                maskattn.flax_attention_fn(*self.TWICE, mask=mask, implementation="reference"),
            )

        for output in run(layer.cache((2,), 3), np.float32([[1, 1, 0], [0, 0, -1e9]])):
            self.assertTrue(np.isfinite(output[0]).all() and np.isnan(output[1]).all())


class TracedTest(absltest.TestCase):
    def test_a_bad_scale_fails_its_own_sequence_and_writes_no_page(self):
        run = jax.jit(lambda s: dense(*ValidTest.TWICE, create=dict(dtype=FP8, key_scale=s)))
        assert_close(run(np.float32([[1], [0]])).reshape(2, 3), [[1, 1.5, 3], [np.nan] * 3])
        pool = np.zeros((1, 4, 1, 1), FP8)
        scales = dict(key_scale=0.0, value_scale=1.0)
        _, values, lengths = jax.jit(append_to_pages)(pool, pool, [[0]], [0], V, V, **scales)
        self.assertEqual((lengths.tolist(), values.astype(float).any()), ([-1], False))

    def test_a_negative_window_over_pages(self):
        pool = np.ones((1, 4, 1, 1), np.float32)
        attend = lambda size: paged_attention(Z, pool, pool, [[0]], [3], local_window_size=size)
        self.assertTrue(np.isnan(jax.jit(attend)(-5)).all())

    def test_attending_to_what_a_truncated_rolling_cache_has_forgotten(self):
        tokens = np.arange(10, dtype=np.float32).reshape(1, 10, 1, 1)
        cache = KVCache.create(1, 5, 1, 1, window=4).append(0 * tokens, tokens).truncate(8)
        with self.assertRaisesRegex(ValueError, "has evicted"):
            cache.attend(Z[:, :1])
        attend = jax.jit(lambda c, n: c.attend(Z[:, :1], mask=masks.window(left=n, right=0)).sum())
        assert_close([attend(cache, 2), attend(cache, 3)], [6, np.nan])


class LimitTest(absltest.TestCase):
    def test_pages(self):
        def trace(function, pages, page_size, entries):
            pool = jax.ShapeDtypeStruct((pages, page_size, 1, 1), np.float32)
            table = jax.ShapeDtypeStruct((1, entries), np.int32)
            jax.eval_shape(function, pool, table)

        for function in (
            lambda pool, table: paged_attention(Z, pool, pool, table, [3], valid=[1, 1, 0]),
            lambda pool, table: append_to_pages(pool, pool, table, [0], Z, V),
        ):
            trace(function, 2**11 - 1, 2**20, 2**9)
            for sizes, message in (
                ((1, 2**20, 2**11), "page_table's entries .* at most 536870912"),
                ((1, 1, 2**29 + 1), "page_table's entries .* at most 536870912"),
                ((2**31, 1, 1), "key_pages' number of pages .* at most 2147483647"),
            ):
                with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                    trace(function, *sizes)

    def test_caches(self):
        def step(capacity, window, k):
            return KVCache.create(1, capacity, 1, 1, window=window).append(k, k).attend(Z)

        for window in None, 2:
            jax.eval_shape(functools.partial(step, 2**29, window), Z)
        with self.assertRaisesRegex(ValueError, "tokens in key must be at most 536870912"):
            step(4, 2, np.broadcast_to(np.float32(0), (1, 2**31, 1, 1)))

    def test_a_rolling_cache_counts_to_the_end_of_int32_and_no_further(self):
        start = jnp.array([2**31 - 4], jnp.int32)
        cache = KVCache.create(1, 5, 1, 1, window=2).replace(lengths=start, evicted=start - 5)
        step = jax.jit(lambda cache: ((new := cache.append(Z, V)).attend(Z).ravel(), new))
        output, cache = step(cache)
        assert_close(output, [1, 1.5, 4])
        self.assertTrue(np.isnan(step(cache)[0]).all())
        with self.assertRaisesRegex(ValueError, "would pass 2147483647 slots"):
            cache.append(Z, V)


if __name__ == "__main__":
    absltest.main()
