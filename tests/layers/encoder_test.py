"""`project_kv`: an encoder's keys and values, projected once and read on every step."""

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
from maskattn import masks, scores
from tests import kernel_variants
from tests import layers_harness as harness
from tests.layers_harness import APIS, FEATURES, HEADS, Layer, normal

X, ENCODED = normal(0, 4, 3, FEATURES), normal(1, 4, 7, FEATURES)
# Padding on the right, on the left and between tokens, and a source that is all padding.
VALID = np.array([[1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 1, 1], [1, 0, 0, 1, 1, 0, 1], [0] * 7]) > 0
SPOILT = np.where(VALID[..., None], ENCODED, np.nan)
PADDING = masks.padding(key=VALID)
close = functools.partial(chex.assert_trees_all_close, atol=2e-5)


def by_numpy(layer, stored=lambda x: x):
    key, value = (stored(layer.project(name, ENCODED)) for name in ("key", "value"))
    output = harness.attention(layer.project("query", X), key, value, VALID[:, None, None])
    return layer.project("out", output)


class EncoderTest(parameterized.TestCase):
    @parameterized.named_parameters(*APIS)
    def test_steps_equal_one_pass_and_see_no_padding(self, api):
        layer = Layer(api)
        memory, step = jax.jit(layer.project_kv)(SPOILT, valid=VALID), jax.jit(layer)
        steps = [step(X[:, t : t + 1], memory) for t in range(3)]
        close(np.concatenate(steps, 1), by_numpy(layer))

    @parameterized.named_parameters(*APIS)
    def test_a_step_projects_no_keys_or_values(self, api):
        layer = Layer(api, normalize_qk=True)
        memory = jax.eval_shape(layer.project_kv, ENCODED)

        def parameters_read(source):
            traced = jax.make_jaxpr(lambda p, s: layer(X, s, params=p))(layer.params, source).jaxpr
            read = {id(x) for equation in traced.eqns for x in equation.invars}
            paths = jax.tree.leaves_with_path(layer.params)
            return {path[0].key for (path, _), x in zip(paths, traced.invars) if id(x) in read}

        self.assertEqual(parameters_read(memory), {"query", "query_ln", "out"})
        self.assertEqual(parameters_read(ENCODED), set(layer.params))

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_norms_rope_masks_and_scores_mean_what_they_do_without_it(self, api):
        slopes, table = (0.5, 0.25, 0.1, 0.0), scores.relative(normal(2, HEADS, 5), left=2)
        layer = Layer(api, normalize_qk=True, rope=harness.rope, alibi_slopes=slopes)
        call = dict(bias=normal(3, HEADS, 3, 7), score=table, query_offset=np.array([0, 3, 2, 1]))
        mask, values = masks.window(left=3, right=2), normal(4, *ENCODED.shape)
        cached = lambda: layer(X, layer.project_kv(SPOILT, values, valid=VALID), mask=mask, **call)
        # With the real tokens first, a token's column is its position.
        order = np.argsort(~VALID, stable=True)
        moved = [np.take_along_axis(x, order[..., None], 1) for x in (ENCODED, values)]
        bias = np.take_along_axis(call["bias"][None], order[:, None, None], -1)
        real = masks.lengths(key=VALID.sum(-1))
        plain = lambda: layer(X, *moved, mask=mask & real, **call | dict(bias=bias))
        close(jax.jit(cached)(), jax.jit(plain)())

    def test_the_offset_is_needed_only_where_it_is_without_it(self):
        layer, causal = Layer("linen"), masks.causal()
        run = lambda x, source: layer(x, source, mask=causal)
        memory = jax.jit(layer.project_kv)(ENCODED)
        close(jax.jit(run)(ENCODED, memory), jax.jit(run)(ENCODED, ENCODED))
        with self.assertRaisesRegex(ValueError, "query_offset"):
            jax.eval_shape(run, X, memory)

    def test_valid_and_positions_describe_the_queries(self):
        layer, real = Layer("nnx", rope=harness.rope), np.array([True, False, True])
        call = dict(valid=real, input_positions=np.arange(3) + 5)
        x = np.where(real[:, None], X, np.nan)
        cached = lambda: layer(x, layer.project_kv(ENCODED), **call)
        plain = lambda: layer(X, ENCODED, mask=masks.padding(query=real), query_offset=5)
        close(jax.jit(cached)(), jax.jit(plain)())

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_gradients(self, api):
        layer = Layer(api)
        cached = lambda p, e: layer(X, layer.project_kv(e, valid=VALID, params=p), params=p)
        plain = lambda p, e: layer(X, e, mask=PADDING, params=p)
        gradient = lambda f: jax.jit(jax.grad(lambda *x: (f(*x) * X).sum(), (0, 1)))
        close(gradient(cached)(layer.params, SPOILT), gradient(plain)(layer.params, ENCODED))

    @parameterized.named_parameters(*APIS)
    @pytest.mark.long
    def test_in_int8(self, api):
        layer, options = Layer(api), dict(dtype=jnp.int8, key_scale=0.04, value_scale=0.04)
        run = lambda: layer(X, layer.project_kv(SPOILT, valid=VALID, **options))
        close(jax.jit(run)(), by_numpy(layer, lambda x: np.rint(x / 0.04).clip(-127, 127) * 0.04))

    @pytest.mark.gpu
    @pytest.mark.long
    def test_on_the_kernels(self):
        layer = Layer("nnx", implementation=kernel_variants.SM90.implementation())
        run = lambda: layer(X, layer.project_kv(SPOILT, valid=VALID))
        close(jax.jit(run)(), by_numpy(layer), atol=2e-2)  # A GPU projects in TF32.

    @pytest.mark.long
    def test_an_empty_source(self):
        layer = Layer("nnx")
        output = jax.jit(lambda: layer(X, layer.project_kv(ENCODED[:, :0])))()
        close(output, np.broadcast_to(layer.params["out"]["bias"], X.shape))

    def test_a_decoding_nnx_layer_needs_no_cache_of_its_own(self):
        layer = maskattn.MultiHeadAttention(HEADS, FEATURES, decode=True, rngs=nnx.Rngs(0))

        @nnx.jit
        def both(layer):
            plain = layer(X, ENCODED, mask=PADDING, decode=False, sow_weights=True)
            return layer(X, layer.project_kv(SPOILT, valid=VALID), sow_weights=True), plain

        close(*both(layer))
        close(*jax.tree.leaves(nnx.state(layer, nnx.Intermediate)))
        self.assertIsNone(layer.cache)

    def test_inside_a_linen_module_it_makes_flaxs_parameters_and_no_cache(self):
        class Decoder(nn.Module):
            @nn.compact
            def __call__(self):
                layer = maskattn.linen.MultiHeadAttention(HEADS, decode=True, name="cross")
                return layer(X, layer.project_kv(ENCODED))

        output, variables = jax.jit(Decoder().init_with_output)(jax.random.key(0))
        self.assertEqual(set(variables), {"params"})
        theirs = jax.jit(nn.MultiHeadAttention(HEADS).apply)
        close(output, theirs({"params": variables["params"]["cross"]}, X, ENCODED))

    def test_linen_takes_an_encoder_of_another_width(self):
        layer, wide = maskattn.linen.MultiHeadAttention(HEADS), normal(2, 4, 7, 20)
        output, variables = jax.jit(layer.init_with_output)(jax.random.key(0), X, wide)
        run = lambda: layer.apply(variables, X, layer.apply(variables, wide, method="project_kv"))
        close(jax.jit(run)(), output)

    @parameterized.named_parameters(*APIS)
    def test_bad_input(self, api):
        layer, create = Layer(api), maskattn.KVCache.create
        for error, message, call in (
            (ValueError, "Leave inputs_v out", lambda: layer(X, create(4, 7, 2, 8), ENCODED)),
            (ValueError, "got a rolling one", lambda: layer(X, create(4, 7, 2, 8, window=3))),
            (ValueError, "2 key/value heads of size 8", lambda: layer(X, create(4, 7, 1, 8))),
            (ValueError, r"made for \(3,\)", lambda: layer(X, create(3, 7, 2, 8))),
            (TypeError, "holds bfloat16", lambda: layer(X, create(4, 7, 2, 8, dtype="bfloat16"))),
            (ValueError, "inputs_k must have shape", lambda: layer.project_kv(ENCODED[0, 0])),
            (ValueError, "inputs_v must have", lambda: layer.project_kv(ENCODED, X)),
            (ValueError, "valid must have shape", lambda: layer.project_kv(X, valid=VALID)),
            (TypeError, "project_kv takes .* 'window'", lambda: layer.project_kv(X, window=2)),
        ):
            with self.subTest(message), self.assertRaisesRegex(error, message):
                jax.eval_shape(call)


if __name__ == "__main__":
    absltest.main()
