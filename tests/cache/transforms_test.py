"""Caches, pages and layers in loops, under JAX's debugging flags, and through `jax.export`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from maskattn import KVCache, masks
from tests.layers_harness import FEATURES, Layer, normal

FP8 = jnp.float8_e4m3fn
X = normal(0, 2, 3, FEATURES)
VALID = np.array([[0, 1, 1], [1, 1, 0]], bool)


def _heads(x):
    return x.reshape(*x.shape[:2], 2, FEATURES // 2)


def through_cache(x, valid, **create):
    x = _heads(x)
    cache = KVCache.create(x.shape[0], 4, *x.shape[2:], **{"dtype": x.dtype, **create})
    cache = cache.append(x, x, valid=valid)
    mask = masks.window(left=jnp.ones(x.shape[0], jnp.int32), right=None)
    prefill = cache.attend(x, valid=valid, mask=mask)
    step = cache.truncate(2).append(x[:, :1], x[:, :1]).attend(x[:, :1], mask=mask)
    return jnp.concatenate([prefill, step], 1)


def through_pages(x, valid, dtype=None, **scales):
    x, batch = _heads(x), x.shape[0]
    pool = jnp.zeros((4, 4, *x.shape[2:]), dtype or x.dtype)
    table, lengths = jnp.arange(batch)[:, None], jnp.zeros(batch, jnp.int32)
    *pools, lengths = maskattn.append_to_pages(
        pool, pool, table, lengths, x, x, valid=valid, **scales
    )
    call = dict(valid=valid, local_window_size=1, mask=np.ones((3, 4), bool), **scales)
    return maskattn.paged_attention(x, *pools, table, lengths, **call)


def _shift(x, positions):
    return x + positions[..., None, None].astype(x.dtype)


@functools.cache
def _layer(api):
    return Layer(api, rope=_shift, use_sinks=True, alibi_slopes=np.ones(4))


def through_layer(api, x, valid, **options):
    layer = _layer(api)
    cache = layer.cache(x.shape[:1], 4, **options)
    return layer.step(cache, x, valid=valid)[0] + layer(x, valid=valid, query_offset=1)


PROGRAMS = (
    ("dense", through_cache),
    ("rolling_fp8", functools.partial(through_cache, window=2, dtype=FP8, key_scale=0.5)),
    ("pages", through_pages),
    ("fp8_pages", functools.partial(through_pages, dtype=FP8, key_scale=1, value_scale=0.5)),
    ("nnx", functools.partial(through_layer, "nnx")),
    ("linen_rolling", functools.partial(through_layer, "linen", window=2)),
)


class FlagsTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        _layer("nnx"), _layer("linen")  # Their parameters are made outside any trace.

    @parameterized.named_parameters(*PROGRAMS)
    @pytest.mark.long
    def test_no_leak_and_no_implicit_promotion(self, program):
        with (
            jax.checking_leaks(),
            jax.numpy_rank_promotion("raise"),
            jax.numpy_dtype_promotion("strict"),
        ):
            for valid in VALID, VALID.astype(np.int32), VALID.astype(np.float32):
                self.assertEqual(jax.eval_shape(program, X, valid).dtype, jnp.float32)

    @parameterized.named_parameters(*PROGRAMS)
    @pytest.mark.slow  # Outside `jit`, each operation is compiled and checked.
    def test_no_nan_or_infinity_on_the_way(self, program):
        with jax.debug_nans(True), jax.debug_infs(True):
            output = program(jnp.asarray(X), VALID)
        np.testing.assert_allclose(output, jax.jit(program)(X, VALID), atol=1e-4)

    @parameterized.named_parameters(*PROGRAMS)
    @pytest.mark.long
    def test_export_with_a_symbolic_batch(self, program):
        shapes = jax.export.symbolic_args_specs((X, VALID), "b, ...")
        exported = jax.export.export(jax.jit(program))(*shapes)
        np.testing.assert_allclose(exported.call(X, VALID), jax.jit(program)(X, VALID), atol=1e-4)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_flaxs_ways_of_calling_under_all_of_those_at_once(self, dtype):
        def program(x, mask):
            settings = dict(num_heads=2, in_features=FEATURES, dtype=dtype, rngs=nnx.Rngs(0))
            ours = maskattn.MultiHeadAttention(**settings, rope=_shift, use_sinks=True)
            plugged = nnx.MultiHeadAttention(**settings, attention_fn=maskattn.flax_attention_fn)
            ours.init_cache(x.shape, FP8)
            return [
                layer(x, mask=mask, decode=False, sow_weights=sow)
                for layer in (ours, plugged)
                for sow in (False, True)
            ] + [ours(x, mask=mask, decode=True, sow_weights=True)]

        shapes = jax.export.symbolic_args_specs((X, np.ones((2, 1, 3, 3), np.float32)), "b, ...")
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            outputs = jax.eval_shape(program, *shapes)
        self.assertEqual(
            {(x.shape, x.dtype) for x in outputs}, {(shapes[0].shape, jnp.dtype(dtype))}
        )

    def test_other_symbolic_sizes_are_refused_by_name(self):
        (n,) = jax.export.symbolic_shape("n")
        with self.assertRaisesRegex(ValueError, "capacity must be a fixed size"):
            KVCache.create(1, n, 1, 1)
        for program in through_cache, through_pages:
            x = jax.ShapeDtypeStruct((2, n, FEATURES), jnp.float32)
            with self.assertRaisesRegex(ValueError, "tokens in key must be a fixed size"):
                jax.export.export(jax.jit(program))(x, None)


class ExplicitAxesTest(parameterized.TestCase):
    @parameterized.named_parameters(*PROGRAMS[:4])
    @pytest.mark.long
    def test_a_padded_step_with_a_sharded_batch(self, program):
        if jax.device_count() < 2:
            self.skipTest("Needs two devices.")
        valid = VALID.astype(np.int32)
        with jax.set_mesh(jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))):
            output = jax.jit(program)(*jax.device_put((X, valid), jax.P("batch")))
        np.testing.assert_allclose(output, jax.jit(program)(X, valid), atol=1e-5)


class LoopTest(parameterized.TestCase):
    """With no `dtype`, only the inputs show what a layer with narrow parameters computes in."""

    def start(self, layer_class):
        layer = layer_class(2, FEATURES, param_dtype=jnp.bfloat16, decode=True, rngs=nnx.Rngs(0))
        layer.init_cache(X.shape)
        graph, cache, rest = nnx.split(layer, nnx.Cache, ...)

        def step(cache, x):
            layer = nnx.merge(graph, cache, rest, copy=True)
            output = layer(x[:, None])
            return nnx.state(layer, nnx.Cache), output

        return step, cache

    @pytest.mark.lower_bound
    def test_scan_equals_flaxs(self):
        ours, theirs = (
            jax.lax.scan(*self.start(layer_class), X.swapaxes(0, 1))[1]
            for layer_class in (maskattn.MultiHeadAttention, nnx.MultiHeadAttention)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

    @parameterized.parameters(jnp.float32, jnp.bfloat16)
    def test_every_loop_leaves_a_cache_in_the_compute_dtype(self, dtype):
        step, cache = self.start(maskattn.MultiHeadAttention)
        advance = lambda cache: step(cache, X[:, 0].astype(dtype))[0]
        for loop in (
            lambda n: jax.lax.fori_loop(0, n, lambda _, cache: advance(cache), cache),
            lambda n: jax.lax.while_loop(lambda _: n > 0, advance, cache),
            lambda n: jax.lax.scan(lambda cache, _: (advance(cache), None), cache, length=2)[0],
        ):
            self.assertEqual(jax.eval_shape(loop, 2)["cache"].get_value().key.dtype, dtype)

    def test_a_step_in_the_parameters_dtype_keeps_the_caches_type_and_so_compiles_once(self):
        step, cache = self.start(maskattn.MultiHeadAttention)
        after, _ = jax.eval_shape(step, cache, X[:, 0].astype(jnp.bfloat16))
        types = lambda tree: [jax.typeof(x) for x in jax.tree.leaves(tree)]
        self.assertEqual(types(after), types(cache))


if __name__ == "__main__":
    absltest.main()
