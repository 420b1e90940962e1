"""What open models set once in the constructor, and caches for layers that are stacked."""

import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import linen, nnx

import maskattn
from maskattn import masks
from tests import layers_harness as harness
from tests.layers_harness import APIS, FEATURES, HEAD_DIM, HEADS, KV_HEADS, Layer, normal

X = normal(0, 2, 5, FEATURES)
I, J = np.indices((5, 5))  # noqa: E741
_close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=0)


def _nnx(seed=0, **settings):
    return maskattn.MultiHeadAttention(HEADS, FEATURES, rngs=nnx.Rngs(seed), **settings)


def _expected(layer, visible, qk=lambda x: x, v=lambda x: x):
    query, key, value = (layer.project(name, X) for name in ("query", "key", "value"))
    return layer.project("out", harness.attention(qk(query), qk(key), v(value), visible))


def _decoded(layer, cache, **call):
    """A prefill of four tokens, and a step."""
    step = jax.jit(lambda cache, x: layer.step(cache, x, **call))
    first, cache = step(cache, X[:, :4])
    return np.concatenate([first, step(cache, X[:, 4:])[0]], 1)


class MaskTest(chex.TestCase):
    @chex.variants(with_jit=True)
    @parameterized.named_parameters(*APIS)
    def test_it_intersects_with_the_calls(self, api):
        layer = Layer(api, mask=masks.window(left=1, right=2))
        run = self.variant(lambda mask: layer(X, mask=mask))
        band, flax_mask = (I - J <= 1) & (J - I <= 2), (J != 2).astype(np.float32)
        _close(run(None), _expected(layer, band))
        _close(run(flax_mask), _expected(layer, band & (J != 2)))
        self.assertTrue(np.isnan(run(-flax_mask)).all())  # An additive mask is still refused.

    @parameterized.parameters(
        ("nnx", "window", None, {}),
        ("linen", "window", None, dict(window=3)),
        ("linen", "prefix_lm", "window", {}),
        ("nnx", "window", "prefix_lm", {}),
    )
    @pytest.mark.long
    def test_a_step_is_causal_unless_either_mask_names_causal(self, api, own, given, options):
        made = dict(
            window=masks.window(left=2, right=2), prefix_lm=masks.causal() | masks.prefix(3)
        )
        layer = Layer(api, mask=made[own])
        visible = (abs(I - J) <= 2) & ((J <= I) | ((J < 3) & (given is not None)))
        got = _decoded(layer, layer.cache((2,), 5, **options), mask=made.get(given))
        _close(got, _expected(layer, visible))

    def test_it_is_a_value_outside_the_state(self):
        window = lambda left: masks.window(left=left, right=0) & masks.causal()
        layers = [_nnx(mask=window(left)) for left in (2, jnp.int32(2), 3)]
        chex.assert_trees_all_equal(nnx.state(layers[0]), nnx.state(_nnx()))
        graphs = [nnx.graphdef(x) for x in (*layers, pickle.loads(pickle.dumps(layers[0])))]
        self.assertEqual([x == graphs[0] for x in graphs], [True, True, False, True])
        zeros = dict(kernel_init=jax.nn.initializers.zeros)  # Flax's default does not pickle.
        modules = [maskattn.linen.SelfAttention(2, mask=window(n), **zeros) for n in (2, 2, 3)]
        self.assertLen({*modules, modules[0].clone(), pickle.loads(pickle.dumps(modules[0]))}, 2)

    def test_linen_takes_a_traced_one(self):
        layer = Layer("linen")
        make = lambda n: layer._linen(mask=masks.window(left=n, right=0))
        got = jax.jit(lambda n: make(n).apply({"params": layer.params}, X))(1)
        _close(got, _expected(layer, (J <= I) & (I - J <= 1)))


class ProjectionsTest(parameterized.TestCase):
    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_values_have_their_own_size_and_norm(self, api):
        layer = Layer(api, value_head_dim=5, value_norm=jnp.tanh)
        self.assertEqual(layer.params["key"]["kernel"].shape, (FEATURES, KV_HEADS, HEAD_DIM))
        self.assertEqual(layer.params["value"]["kernel"].shape, (FEATURES, KV_HEADS, 5))
        self.assertEqual(layer.params["out"]["kernel"].shape, (HEADS, 5, FEATURES))
        expected = _expected(layer, J <= I, v=np.tanh)
        _close(jax.jit(lambda: layer(X, is_causal=True))(), expected)
        _close(jax.jit(lambda: layer(X, layer.project_kv(X), is_causal=True))(), expected)
        _close(jax.jit(layer.step)(layer.cache((2,), 5), X)[0], expected)
        with self.assertRaisesRegex(ValueError, "heads of size 8 and 5"):
            layer(X, maskattn.KVCache.create(2, 5, KV_HEADS, HEAD_DIM))

    def test_a_norm_module_is_stored_as_value_norm(self):
        layer = _nnx(value_norm=nnx.RMSNorm(5, rngs=nnx.Rngs(0)), value_head_dim=5)
        self.assertEqual(nnx.state(layer, nnx.Param)["value_norm"]["scale"].shape, (5,))
        params = Layer("linen", value_norm=linen.RMSNorm(), value_head_dim=5).params
        self.assertEqual(params["value_norm"]["scale"].shape, (5,))

    @parameterized.product(api=("nnx", "linen"), names=(["out", "query", "value"], ()))
    def test_use_bias_names_projections(self, api, names):
        layer = Layer(api, use_bias=names, value_head_dim=5)
        self.assertCountEqual([name for name, x in layer.params.items() if "bias" in x], names)
        got = jax.jit(lambda: layer(X))()
        layer.params = {name: {"bias": 0.0} | x for name, x in layer.params.items()}
        _close(got, _expected(layer, True))

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_several_axes_of_position_reach_rope(self, api):
        def rope(x, at):  # Linen's `init` has no `input_positions`, and so one axis.
            return harness.rope(x, at if at.ndim < x.ndim - 1 else at[..., 0] - 2 * at[..., 2])

        layer, positions = Layer(api, rope=rope), np.arange(15).reshape(1, 5, 3) ** 2 % 7
        expected = _expected(layer, J <= I, qk=lambda x: rope(x, positions))
        _close(jax.jit(lambda: layer(X, input_positions=positions, is_causal=True))(), expected)
        step = jax.jit(lambda cache: layer.step(cache, X, input_positions=positions))
        _close(step(layer.cache((2,), 5))[0], expected)
        with self.assertRaisesRegex(ValueError, r"input_positions must have shape \(2, 5\)"):
            layer(X, input_positions=np.zeros((3, 2, 5)))

    @parameterized.named_parameters(*APIS)
    def test_bad_settings(self, api):
        for settings, error, message in (
            (dict(use_bias="query"), TypeError, "a tuple of names from .*query"),
            (dict(use_bias={"key": False}), TypeError, "a tuple of names from .*query"),
            (dict(use_bias=("q",)), ValueError, "may name only.*'q'"),
            (dict(value_head_dim=0), ValueError, "value_head_dim must be at least 1"),
            (dict(value_norm=nnx.RMSNorm), TypeError, "value_norm must be a module instance"),
            (dict(mask=np.ones((5, 5))), TypeError, "layer's mask must be boolean"),
            (dict(mask=masks.causal), TypeError, "layer's mask must be a masks.Mask"),
        ):
            with self.assertRaisesRegex(error, message):
                Layer(api, **settings)

    def test_what_only_nnx_refuses(self):
        with self.assertRaisesRegex(TypeError, r"Pass it to the call.*nnx.Variable\(mask\)"):
            jax.eval_shape(lambda n: _nnx(mask=masks.window(left=n, right=0)), 1)
        with self.assertRaisesRegex(ValueError, "nnx.RoPE takes one position per token"):
            Layer("nnx", rope=nnx.RoPE())(X, input_positions=np.zeros((2, 5, 3), int))


class StackedTest(parameterized.TestCase):
    LEFTS = 1, 4, 2

    def stack(self):
        window = lambda left: nnx.Variable(masks.window(left=left, right=0))
        make = lambda key, left: _nnx(key, mask=window(left), value_head_dim=5, decode=False)
        keys = jax.random.split(jax.random.key(0), 3)
        return nnx.jit(nnx.vmap(make))(keys, np.array(self.LEFTS))

    @parameterized.parameters("init_cache", "view")
    @pytest.mark.long
    def test_scan_decodes_through_a_cache_for_each_layer(self, how):
        stack, expected = self.stack(), X
        for n, left in enumerate(self.LEFTS):
            own = jax.tree.map(lambda x: x[n], nnx.to_pure_dict(nnx.state(stack, nnx.Param)))  # noqa: B023
            layer = Layer("nnx", qkv_features=None, num_kv_heads=None, value_head_dim=5)
            call = functools.partial(layer, params=own, mask=(J <= I) & (left >= I - J))
            expected = expected + jax.jit(call)(expected)
        if how == "init_cache":
            stack.init_cache((2, 5, FEATURES))
        for _ in range(2 * (how == "view")):  # The second finds the cache of the first.
            stack = nnx.view(stack, decode=True, batch_size=2, max_length=5)
        step = nnx.jit(
            nnx.scan(
                lambda x, layer: x + layer(x, decode=True),
                in_axes=(nnx.Carry, 0),
                out_axes=nnx.Carry,
            )
        )
        _close(np.concatenate([step(X[:, :4], stack), step(X[:, 4:], stack)], 1), expected)
        self.assertEqual(stack.cache.get_value().lengths.tolist(), [[5, 5]] * 3)

    def test_a_stack_on_another_axis_is_refused(self):
        make = nnx.vmap(lambda key: _nnx(key, use_bias=False), out_axes=1)
        stack = nnx.eval_shape(lambda: make(jax.random.split(jax.random.key(0), 3)))
        with self.assertRaisesRegex(ValueError, "stacked on leading axes"):
            stack.init_cache((2, 5, FEATURES))


if __name__ == "__main__":
    absltest.main()
