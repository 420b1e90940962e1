"""What both layers add to Flax's, without a cache."""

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
from tests.layers_harness import APIS, FEATURES, HEADS, Layer, attention, normal, rope

X = normal(0, 2, 6, FEATURES)
VALID = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 0]], bool)
CAUSAL = np.tri(6, dtype=bool)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)


def by_hand(layer, visible, x=X, memory=X, prepare=lambda x: x, **options):
    q, k = prepare(layer.project("query", x)), prepare(layer.project("key", memory))
    return layer.project("out", attention(q, k, layer.project("value", memory), visible, **options))


class ExtrasTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_all_at_once(self, api):
        slopes, bias = np.array([0.5, 0.25, 0.1, 0.0]), normal(1, HEADS, 6, 6)
        # This norm does not commute with rope, so their order shows.
        norm = lambda x: x * np.linspace(0.5, 1.5, 8, dtype=np.float32)
        settings = dict(scale=0.2, softcap=1.5, alibi_slopes=slopes, use_sinks=True, rope=rope)
        layer = Layer(api, query_norm=norm, key_norm=norm, **settings)
        call = dict(bias=bias, valid=VALID.astype(np.int64), mask=masks.window(left=3, right=1))
        output = self.variant(functools.partial(layer, is_causal=True))(X, **call)

        age = (VALID.cumsum(-1)[:, :, None] - VALID.cumsum(-1)[:, None])[:, None]
        expected = by_hand(
            layer,
            CAUSAL & (age <= 3) & VALID[:, None, None] & VALID[:, None, :, None],
            prepare=lambda x: rope(norm(x), np.cumsum(VALID, -1) - 1),
            scale=0.2,
            softcap=1.5,
            bias=bias - slopes[:, None, None] * np.abs(age),
            sinks=np.asarray(layer.params["sinks"]),
        )
        assert_close(output, expected)

    @parameterized.named_parameters(*APIS)
    def test_input_positions_and_a_dense_mask_with_valid(self, api):
        layer, positions = Layer(api, rope=rope), np.array([[0, 1, 2, 0, 1, 2], [9, 7, 5, 3, 1, 0]])
        output = jax.jit(layer)(X, input_positions=positions, valid=VALID, mask=1.0 * CAUSAL)
        visible = CAUSAL & VALID[:, None, None] & VALID[:, None, :, None]
        assert_close(output, by_hand(layer, visible, prepare=lambda x: rope(x, positions)))

    @parameterized.named_parameters(*APIS)
    def test_query_offset_aligns_mask_and_rope(self, api):
        layer = Layer(api, rope=rope)
        output = jax.jit(layer)(X[:, 4:], X, mask=masks.causal(), query_offset=4)
        expected = by_hand(layer, CAUSAL, prepare=lambda x: rope(x, np.arange(6)))
        assert_close(output, expected[:, 4:])

    def test_flaxs_rope_module_gives_flaxs_result(self):
        flax_rope, settings = nnx.RoPE(theta=50.0), dict(qkv_features=48, decode=False)
        attention_fn = functools.partial(nnx.dot_product_attention_with_rope, rope=flax_rope)
        # As many heads as tokens, so that confusing their axes would not raise.
        theirs = nnx.MultiHeadAttention(
            6, 12, attention_fn=attention_fn, rngs=nnx.Rngs(0), **settings
        )
        ours = maskattn.MultiHeadAttention(6, 12, rope=flax_rope, rngs=nnx.Rngs(0), **settings)
        run = nnx.jit(lambda layer: layer(X))
        assert_close(run(ours), run(theirs))

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_left_padding_in_float16_through_two_layers(self, api):
        layer, x = Layer(api, dtype=jnp.float16, rope=rope), X[:1, :5]
        once = functools.partial(layer, is_causal=True)
        twice = jax.jit(lambda x, valid: once(once(x, valid=valid), valid=valid))
        output = twice(x, np.array([[0, 0, 0, 1, 1]]))
        self.assertEqual(output.dtype, jnp.float16)
        np.testing.assert_array_equal(output[:, 3:], twice(x[:, 3:], np.array([[1, 1]])))
        np.testing.assert_array_equal(output[0, 0], layer.params["out"]["bias"].astype(jnp.float16))

    @parameterized.named_parameters(*APIS)
    def test_nan_in_padding_reaches_no_gradient(self, api):
        layer = Layer(api, use_sinks=True, normalize_qk=True)
        loss = lambda params, x: (layer(x, params=params, valid=VALID, is_causal=True) ** 2).sum()
        gradients = jax.jit(jax.grad(loss, (0, 1)))
        dirty = gradients(layer.params, np.where(VALID[..., None], X, np.nan))
        chex.assert_tree_all_finite(dirty)
        chex.assert_trees_all_equal(dirty, gradients(layer.params, X))
        np.testing.assert_array_equal(dirty[1][~VALID], 0)
        self.assertTrue(dirty[0]["sinks"].all())

    @parameterized.named_parameters(*APIS)
    def test_empty_batch_queries_or_keys(self, api):
        layer = Layer(api)
        chex.assert_shape(jax.jit(layer)(X[:0]), (0, 6, FEATURES))
        chex.assert_shape(jax.jit(layer)(X[:, :0], X), (2, 0, FEATURES))
        assert_close(jax.jit(layer)(X, X[:, :0])[0, 0], layer.params["out"]["bias"])

    def test_linen_module_with_array_settings_hashes(self):
        make = lambda: maskattn.linen.MultiHeadAttention(
            2, alibi_slopes=np.ones(2), scale=jnp.ones(()), cache_options=dict(key_scale=np.ones(2))
        )
        self.assertEqual(hash(make()), hash(make()))

    def test_nnx_layers_stacked_with_a_scale_each(self):
        make = lambda scale: maskattn.MultiHeadAttention(
            2, FEATURES, scale=scale, decode=False, rngs=nnx.Rngs(0)
        )
        scales = jnp.array([0.1, 0.7])
        stacked = nnx.vmap(lambda scale: make(nnx.Param(scale)))(scales)
        outputs = nnx.jit(nnx.vmap(lambda layer: layer(X)))(stacked)
        assert_close(outputs[1], nnx.jit(lambda layer: layer(X))(make(0.7)))
        np.testing.assert_array_equal(nnx.state(stacked, nnx.Param)["scale"][...], scales)
        with self.assertRaisesRegex(TypeError, r"traced value.*nnx.Variable\(scale\)"):
            nnx.vmap(make)(scales)


class WeightsTest(parameterized.TestCase):
    def test_sown_weights_come_before_dropout_and_empty_rows_are_zero(self):
        layer = maskattn.MultiHeadAttention(
            2, FEATURES, dropout_rate=0.5, deterministic=False, decode=False, rngs=nnx.Rngs(0)
        )
        run = lambda sow: nnx.jit(
            lambda layer: layer(X, valid=VALID, rngs=nnx.Rngs(dropout=1), sow_weights=sow)
        )
        assert_close(run(False)(layer), run(True)(layer))
        (weights,) = layer.attention_weights.get_value()
        assert_close(weights.sum(-1), np.broadcast_to(VALID[:, None], (2, 2, 6)))

    def test_custom_einsums_keep_the_guard_and_the_extras(self):
        settings = dict(use_sinks=True, softcap=2.0, dropout_rate=0.5, deterministic=True)
        einsums = dict.fromkeys(
            ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum
        )
        memory = np.where(VALID[..., None], X, np.nan)
        mask = masks.causal() & masks.padding(key=VALID)
        layer = Layer("linen", **settings, **einsums)
        sinks, visible = np.asarray(layer.params["sinks"]), CAUSAL & VALID[:, None, None]
        expected = by_hand(layer, visible, softcap=2.0, sinks=sinks)
        assert_close(jax.jit(layer)(X, memory, mask=mask), expected)


class DropoutTest(parameterized.TestCase):
    twins = np.stack([X[0], X[0]])

    @parameterized.parameters(True, False)
    def test_nnx_draws_a_new_pattern_each_call(self, broadcast):
        settings = dict(dropout_rate=0.5, broadcast_dropout=broadcast, decode=False)
        layer = maskattn.MultiHeadAttention(2, FEATURES, rngs=nnx.Rngs(0), **settings)
        run = nnx.jit(lambda layer: layer(self.twins, deterministic=False))
        first, second = run(layer), run(layer)
        self.assertFalse(np.allclose(first, second))
        self.assertEqual(np.allclose(first[0], first[1], atol=1e-6), broadcast)

    @pytest.mark.slow
    def test_linen_takes_either_kind_of_key_and_matches_the_attention_fn(self):
        settings = dict(dropout_rate=0.5, deterministic=False)
        ours = maskattn.linen.MultiHeadAttention(2, **settings)
        theirs = nn.MultiHeadAttention(2, attention_fn=maskattn.flax_attention_fn, **settings)
        variables = jax.jit(theirs.init)(jax.random.key(0), X)
        run = lambda layer, **call: jax.jit(layer.apply)(variables, X, **call)
        from_stream = run(ours, rngs=dict(dropout=jax.random.key(1)))
        assert_close(from_stream, run(theirs, rngs=dict(dropout=jax.random.key(1))))
        given = run(ours, dropout_rng=jax.random.key(2))
        assert_close(given, run(ours, dropout_rng=jax.random.PRNGKey(2)))
        self.assertFalse(np.allclose(given, from_stream))


class BadInputTest(parameterized.TestCase):
    def check(self, cases):
        for call, message in cases:
            with self.subTest(message), self.assertRaisesRegex((TypeError, ValueError), message):
                jax.eval_shape(call)

    @parameterized.named_parameters(*APIS)
    def test_constructor(self, api):
        make = lambda **settings: lambda: Layer(api, **settings)(X)
        self.check((
            (make(attention_fn=lambda q, k, v, **_: v), "attention_fn must be left out.*rope="),
            (make(qkv_features=6), "qkv_features must be divisible by num_heads, 4, but is 6"),
            (make(num_kv_heads=3), "num_kv_heads must divide num_heads, 4, but got 3"),
            (make(num_kv_heads=0), "num_kv_heads must be at least 1"),
            (make(alibi_slopes=[1.0, 2.0]), r"alibi_slopes must be 4 real numbers.*\[2\]"),
            (make(scale=np.ones(4)), "scale must be a real number"),
            (make(scale="big"), "scale must be"),
            (make(softcap=-1.0), "softcap"),
            (make(dtype=jnp.int32), "dtype must be a floating-point dtype.*int32"),
            (make(param_dtype="half float"), "param_dtype must be a floating-point dtype"),
            (make(out_features=-1), "out_features must be at least 1"),
            (make(implementation="flash"), "implementation"),
            (make(dropout_rate=-0.1, deterministic=True), "dropout_rate must be at least 0 and"),
            (make(use_sinks=np.zeros(4)), "use_sinks must be True or False"),
            (make(rope=True), "rope must be a module instance or a function"),
            (make(rope=lambda x, _: x[..., :4]), "rope must return its input's shape"),
            (make(query_norm=nn.RMSNorm), "query_norm must be a module instance"),
            (make(key_norm=jnp.tanh, normalize_qk=True), "normalise twice"),
        ))  # fmt: skip

    @parameterized.named_parameters(*APIS)
    def test_call(self, api):
        layer = Layer(api, rope=rope)
        call = lambda *inputs, **keywords: lambda: layer(*inputs, **keywords)
        additive = np.where(CAUSAL, 0, -np.inf)
        self.check((
            (call(X[0, 0]), r"inputs_q must have shape \[..., T, features\]"),
            (call(None), "inputs_q must be an array"),
            (call(X, np.concatenate([X, X])), "inputs_k must have shape"),
            (call(X, X, CAUSAL), "inputs_v must .* pass it as mask="),
            (call(X, None, X), "inputs_v without inputs_k"),
            (call(X, mask=additive), "mask must be boolean.*-inf.*bias="),
            (call(X, mask=jnp.asarray(np.maximum(additive, -1e9))), "mask must be boolean"),
            (call(X, mask=CAUSAL[:5]), "mask"),
            (call(X, mask=masks.causal), "mask must be"),
            (call(X, bias=CAUSAL), "bias"),
            (call(X, bias=masks.causal()), "bias"),
            (call(X, valid=VALID.T), r"valid must have shape \(2, 6\)"),
            (call(X, valid=np.arange(6)), "valid must be boolean.* holds 2"),
            (call(X, X[:, :3], valid=VALID), "valid applies to queries and keys.*masks.padding"),
            (call(X, input_positions=np.arange(5)), "input_positions must have shape"),
            (call(X, input_positions=VALID), "input_positions must be real numbers"),
            (call(X, query_offset=np.arange(3)), "query_offset must be"),
            (call(X, X[:, :3], mask=masks.causal()), "query_offset"),
        ))  # fmt: skip

    def test_nnx_only(self):
        make = lambda **settings: maskattn.MultiHeadAttention(2, 12, rngs=nnx.Rngs(0), **settings)
        dropping, key = dict(dropout_rate=0.1, decode=False), jax.random.key(0)
        self.check((
            (lambda: make(in_kv_features=2.5), "in_kv_features must be a Python int"),
            (lambda: maskattn.MultiHeadAttention(2, 12, rngs=key), "rngs must be an nnx.Rngs"),
            (lambda: make(**dropping)(X, deterministic=False, rngs=key), "rngs must be an nnx"),
            (lambda: make()(X), "decode must be True or False"),
            (lambda: make(decode=True)(X), "call init_cache"),
            (lambda: make(decode=False)(X[..., :4]), "inputs_q must have in_features=12"),
            (lambda: make(decode=False)(X, X[..., :4]), "inputs_k must have in_kv_features=12"),
            (lambda: make(**dropping)(X), "deterministic must be True or False"),
            (lambda: make(keep_rngs=False, **dropping)(X, deterministic=False), "needs rngs="),
            (lambda: make().init_cache((12,)), "input_shape must be"),
            (lambda: make().init_cache(X), "input_shape must be"),
            (lambda: make().init_cache(X.shape, windows=2), "got 'windows'"),
        ))  # fmt: skip

    def test_linen_only(self):
        def init(*inputs, call=(), **settings):
            layer = maskattn.linen.MultiHeadAttention(2, **settings)
            return layer.init(jax.random.key(0), *inputs, **dict(call))

        def with_flaxs_cache():
            variables = nn.MultiHeadAttention(2, decode=True).init(jax.random.key(0), X)
            layer = maskattn.linen.MultiHeadAttention(2, decode=True)
            return layer.apply(variables, X[:, :1], mutable="cache")

        qk = dict(qk_attn_weights_einsum_cls=lambda: jnp.einsum)
        both = dict(qk, attn_weights_value_einsum_cls=lambda: jnp.einsum)
        self.check((
            (lambda: init(X, X, call=dict(inputs_kv=X)), "inputs_kv as well as inputs_k"),
            (lambda: init(X, **qk), "must be given together"),
            (lambda: init(X, precision="highest", **both), "precision='highest' as well as"),
            (lambda: init(X, cache_options=4), "cache_options must be a dict"),
            (with_flaxs_cache, "Flax's own layer made it"),
        ))  # fmt: skip


if __name__ == "__main__":
    absltest.main()
