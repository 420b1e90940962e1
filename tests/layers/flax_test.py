"""Our layers and `flax_attention_fn` beside Flax's own layers, over seeded random arguments."""

import functools
import inspect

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
from tests.layers_harness import normal

SEEDS = range(3)
MORE_SEEDS = range(3, 30)


def doubled_dot(*args, out_sharding=None, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def halved_einsum(*args, **kwargs):
    return jnp.einsum(*args, **kwargs) / 2


def negated_promotion(arrays, *, dtype=None, **kwargs):
    first, *rest = nnx.nn.dtypes.promote_dtype(arrays, dtype=dtype, **kwargs)
    return (-first, *rest)


# Each argument's values. The odd functions change the result, so ignoring one cannot pass.
SHARED = dict(
    num_heads=(2, 4),
    qkv_features=(None, 32),
    out_features=(None, 5),
    dtype=(None, jnp.float32, jnp.bfloat16),
    param_dtype=(jnp.float32, jnp.float16),
    broadcast_dropout=(True, False),
    dropout_rate=(0.0, 0.3),
    deterministic=(True, None),
    precision=(None, "highest"),
    kernel_init=(nn.initializers.lecun_normal(), nn.initializers.normal(0.2)),
    out_kernel_init=(None, nn.initializers.uniform(0.5)),
    bias_init=(nn.initializers.zeros, nn.initializers.normal(0.3)),
    out_bias_init=(None, nn.initializers.ones),
    use_bias=(True, True, False),
    normalize_qk=(False, True),
    qkv_dot_general=(None, None, doubled_dot),
    out_dot_general=(None, doubled_dot),
    qkv_dot_general_cls=(None, None, lambda: doubled_dot),
    out_dot_general_cls=(None, lambda: doubled_dot),
)
NNX = SHARED | dict(
    in_features=(16, 24),  # A norm over heads of size 2 would leave only rounding noise to compare.
    num_kv_heads=(None, 1, 2),
    in_kv_features=(None, 6),
    qkv_promote_dtype=(nnx.nn.dtypes.promote_dtype, negated_promotion),
    out_promote_dtype=(nnx.nn.dtypes.promote_dtype, negated_promotion),
    ln_promote_dtype=(nnx.nn.dtypes.promote_dtype, negated_promotion),
    keep_rngs=(True, False),
    **{
        f"{name}_metadata": ({}, {"tag": name})
        for name in ("kernel", "out_kernel", "bias", "out_bias", "query_ln_scale", "key_ln_scale")
    },
)
LINEN = SHARED | dict(
    force_fp32_for_softmax=(False, True),
    qk_attn_weights_einsum_cls=(None, None, lambda: halved_einsum),
)
CALL = dict(
    batch=((), (2,), (2, 3)),
    inputs=(1, 2, 3),
    mask=(None, "per pair", "per head"),
    mask_dtype=(np.float32, bool, np.int32),
    mask_rows=(5, 5, 1),
    is_causal=(False, True),
    sow_weights=(False, True),
)


def draw(space, seed):
    """One value an argument. Three seeds from a multiple of three cover every value of each."""
    block, turn = divmod(seed, 3)
    rng = np.random.default_rng([block, len(space)])
    return {name: values[rng.permutation(3)[turn] % len(values)] for name, values in space.items()}


def draw_call(seed, settings, features, kv_features):
    call = draw(CALL, seed)
    batch, count = call.pop("batch"), call.pop("inputs")
    count = max(count, 1 if features == kv_features else 2)
    key_length = 5 if count == 1 else 7
    inputs = [normal(seed, *batch, 5, features)]
    inputs += [normal(seed + i, *batch, key_length, kv_features) for i in range(1, count)]
    dtype, rows = call.pop("mask_dtype"), call.pop("mask_rows")
    if call["is_causal"]:  # NNX cannot always combine that with a mask of one row.
        rows = 5
    if call["mask"] is not None:
        heads = settings["num_heads"] if call["mask"] == "per head" else 1
        mask = normal(seed, *batch, heads, rows, key_length) > -0.3
        mask[..., 0] = True  # On a row that sees nothing we differ on purpose.
        call["mask"] = mask.astype(dtype)
    if settings["deterministic"] is None:
        call["deterministic"] = True
    return inputs, call


def with_gradients(forward, params, inputs):
    """`forward`'s output and sown weights, and the gradients of the parameters and inputs."""

    def run(params, inputs):
        output, pullback, sown = jax.vjp(forward, params, inputs, has_aux=True)
        return output, sown, pullback(jnp.asarray(normal(9, *output.shape), output.dtype))

    return jax.jit(run)(params, inputs)


def assert_same_results(ours, theirs):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    # The output and weights have a scale each. Gradients share one: the key bias's is noise.
    for got, expected in zip(ours, theirs):
        leaves = [np.asarray(x, np.float32) for x in jax.tree.leaves(expected)]
        size = max((np.abs(x).max() for x in leaves), default=0)
        for x, y in zip(jax.tree.leaves(got), leaves):
            epsilon = max(jnp.finfo(x.dtype).eps, jnp.finfo(theirs[0].dtype).eps)
            roundings = 100 if epsilon < 1e-6 else 8
            tolerance = roundings * float(epsilon) * size
            np.testing.assert_allclose(np.asarray(x, np.float32), y, atol=tolerance, rtol=0)


class DifferentialTest(parameterized.TestCase):
    def check_nnx(self, seed):
        settings = draw(NNX, seed)
        features = settings["in_features"]
        inputs, call = draw_call(seed, settings, features, settings["in_kv_features"] or features)
        theirs = nnx.MultiHeadAttention(**settings, decode=False, rngs=nnx.Rngs(seed))
        ours = maskattn.MultiHeadAttention(**settings, decode=False, rngs=nnx.Rngs(seed))
        # The trees' structure includes each variable's type and metadata.
        self.assertEqual(jax.tree.structure(nnx.state(ours)), jax.tree.structure(nnx.state(theirs)))
        params = nnx.state(theirs, nnx.Param)
        chex.assert_trees_all_equal(nnx.state(ours, nnx.Param), params)
        plugged = nnx.clone(theirs)
        # Flax always aligns the first query with the first key, where we ask.
        aligned = dict(query_offset=0) if call["is_causal"] and len(inputs) > 1 else {}
        plugged.attention_fn = functools.partial(maskattn.flax_attention_fn, **aligned)

        def results(layer, **more):
            graph, _, rest = nnx.split(layer, nnx.Param, ...)

            def forward(params, inputs):
                layer = nnx.merge(graph, params, rest, copy=True)
                return layer(*inputs, **call, **more), nnx.state(layer, nnx.Intermediate)

            return with_gradients(forward, params, inputs)

        expected = results(theirs)
        assert_same_results(results(ours, **aligned), expected)
        if seed % 2:
            assert_same_results(results(plugged), expected)

    def check_linen(self, seed):
        settings = draw(LINEN, seed)
        if einsum := settings["qk_attn_weights_einsum_cls"]:
            settings |= dict(attn_weights_value_einsum_cls=einsum, precision=None)
        inputs, call = draw_call(seed, settings, 16, (16, 6)[seed % 3 == 0])
        del call["is_causal"]
        theirs = nn.MultiHeadDotProductAttention(**settings)
        ours = maskattn.linen.MultiHeadDotProductAttention(**settings)
        init = lambda layer: jax.jit(lambda: layer.init(jax.random.key(seed), *inputs, **call))()
        params = init(theirs)["params"]
        chex.assert_trees_all_equal(init(ours)["params"], params)

        def results(layer):
            def forward(params, inputs):
                variables = {"params": params}
                output, sown = layer.apply(variables, *inputs, mutable="intermediates", **call)
                # force_fp32_for_softmax makes Flax sow float32.
                return output, jax.tree.map(lambda x: x.astype(output.dtype), sown)

            return with_gradients(forward, params, inputs)

        expected = results(theirs)
        assert_same_results(results(ours), expected)
        if seed % 2:
            plugged = theirs.clone(attention_fn=maskattn.flax_attention_fn)
            assert_same_results(results(plugged), expected)

    @parameterized.parameters(*SEEDS)
    @pytest.mark.long
    def test_nnx(self, seed):
        self.check_nnx(seed)

    @parameterized.parameters(*SEEDS)
    @pytest.mark.long
    def test_linen(self, seed):
        self.check_linen(seed)

    @pytest.mark.lower_bound
    def test_the_spaces_name_every_argument_that_flax_has(self):
        """A new argument in Flax fails here, until it is tested."""
        names = lambda fn: set(inspect.signature(fn).parameters)
        elsewhere = {"attention_fn", "decode"}
        self.assertEqual(names(nnx.MultiHeadAttention.__init__), {*NNX, *elsewhere, "self", "rngs"})
        elsewhere |= {"attn_weights_value_einsum_cls", "name", "parent"}
        self.assertEqual(names(nn.MultiHeadDotProductAttention), {*LINEN, *elsewhere})
        for ours, theirs in (
            (maskattn.MultiHeadAttention.__call__, nnx.MultiHeadAttention.__call__),
            (maskattn.linen.MultiHeadAttention.__call__, nn.MultiHeadAttention.__call__),
            (maskattn.linen.SelfAttention.__call__, nn.SelfAttention.__call__),
            (maskattn.flax_attention_fn, nnx.dot_product_attention),
            (maskattn.flax_attention_fn, nn.dot_product_attention),
        ):
            self.assertContainsSubset(names(theirs), names(ours))


@pytest.mark.slow
class LongDifferentialTest(parameterized.TestCase):
    @parameterized.parameters(*MORE_SEEDS)
    def test_both(self, seed):
        DifferentialTest.check_nnx(self, seed)
        DifferentialTest.check_linen(self, seed)


class FlaxDecodingCodeTest(absltest.TestCase):
    """The same decoding loop runs on either class, with Flax's float mask over cache slots."""

    x = normal(0, 2, 5, 8)
    mask = nn.make_attention_mask(np.ones((2, 1)), np.array([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1]]))

    @pytest.mark.long
    def test_nnx(self):
        def decode(layer_class, **settings):
            layer = layer_class(2, 8, decode=True, rngs=nnx.Rngs(0), **settings)
            layer.init_cache(self.x.shape)
            step = nnx.jit(lambda layer, x: layer(x, mask=self.mask, is_causal=True))
            return np.stack([step(layer, self.x[:, t : t + 1]) for t in range(5)])

        # With narrow parameters, only the inputs show that the computation is in float32.
        for settings in ({}, dict(param_dtype=jnp.bfloat16)):
            expected = decode(nnx.MultiHeadAttention, **settings)
            ours = decode(maskattn.MultiHeadAttention, **settings)
            np.testing.assert_allclose(ours, expected, atol=1e-5)
        plugged = decode(
            nnx.MultiHeadAttention, attention_fn=maskattn.flax_attention_fn, **settings
        )
        np.testing.assert_allclose(plugged, expected, atol=1e-5)

    @pytest.mark.long
    def test_linen_with_beams_reordered(self):
        def decode(layer_class):
            layer = layer_class(2, decode=True)
            variables = jax.jit(layer.init)(jax.random.key(0), self.x)

            def step(cache, x):
                state = dict(params=variables["params"], cache=cache)
                output, state = layer.apply(state, x[:, None], mask=self.mask, mutable=["cache"])
                return jax.tree.map(lambda x: x[::-1] if x.ndim else x, state["cache"]), output

            return jax.lax.scan(step, variables["cache"], self.x.swapaxes(0, 1))[1]

        ours = decode(maskattn.linen.MultiHeadDotProductAttention)
        np.testing.assert_allclose(ours, decode(nn.MultiHeadDotProductAttention), atol=1e-5)

    def test_nnx_view_and_isinstance(self):
        layer = maskattn.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0))
        self.assertIsInstance(layer, nnx.MultiHeadAttention)
        view = nnx.view(layer, decode=True, deterministic=True, batch_size=2, max_length=5)
        self.assertEqual((view.decode, view.deterministic), (True, True))
        self.assertEqual((view.cache.get_value().capacity, layer.cache), (5, None))
        self.assertIn("that cache's capacity", nnx.view_info(layer))


class LinenNamesTest(absltest.TestCase):
    @pytest.mark.filterwarnings("ignore::DeprecationWarning")
    @pytest.mark.long
    def test_scopes_intermediates_and_old_call_forms_are_flaxs(self):
        class Model(nn.Module):
            classes: object

            @nn.compact
            def __call__(self, x):
                x = self.classes.MultiHeadDotProductAttention(2)(x, inputs_kv=x[::-1])
                x = self.classes.MultiHeadAttention(2)(x)
                return self.classes.SelfAttention(2)(x, nn.make_causal_mask(x[..., 0]))

        def run(classes):
            init = functools.partial(Model(classes).init, capture_intermediates=True, mutable=True)
            return jax.jit(init)(jax.random.key(0), normal(0, 2, 3, 8))

        chex.assert_trees_all_close(run(maskattn.linen), run(nn), atol=1e-5)


class AttentionFnTest(absltest.TestCase):
    @pytest.mark.lower_bound
    def test_guards_empty_rows_in_flaxs_layers(self):
        x, valid = normal(0, 1, 5, 8), np.array([[0, 0, 0, 1, 1]])
        mask = nn.combine_masks(nn.make_causal_mask(valid), nn.make_attention_mask(valid, valid))
        for attention_fn, leaks in (
            (nn.dot_product_attention, True),
            (maskattn.flax_attention_fn, False),
        ):
            layer = nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
            output, _ = jax.jit(layer.init_with_output)(jax.random.key(0), x, mask=mask)
            self.assertEqual(bool(output[0, :3].any()), leaks)

    def test_arguments_that_no_layer_passes(self):
        q, k, v, bias = normal(0, 3, 2, 4), normal(1, 5, 2, 4), normal(2, 5, 2, 4), normal(3, 3, 5)
        for theirs, arguments in (
            (nn.dot_product_attention, dict(einsum_dot_general=doubled_dot, precision="highest")),
            (nnx.dot_product_attention, dict(promote_dtype=negated_promotion)),
        ):
            ours = jax.jit(functools.partial(maskattn.flax_attention_fn, **arguments))
            expected = jax.jit(functools.partial(theirs, **arguments))(q, k, v, bias)
            np.testing.assert_allclose(ours(q, k, v, bias), expected, atol=1e-5)

    def test_takes_the_functions_extras(self):
        q, k, v = normal(0, 3, 2, 4), normal(1, 5, 2, 4), normal(2, 5, 2, 4)
        extras = dict(scale=0.3, softcap=1.0, query_offset=2, implementation="reference")
        extras |= dict(sinks=normal(3, 2), alibi_slopes=normal(4, 2), mask=maskattn.masks.causal())
        ours = jax.jit(functools.partial(maskattn.flax_attention_fn, **extras))(q, k, v)
        expected = jax.jit(functools.partial(maskattn.dot_product_attention, **extras))(q, k, v)
        np.testing.assert_array_equal(ours, expected)


if __name__ == "__main__":
    absltest.main()
