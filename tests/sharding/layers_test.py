"""Both layers and the cache on a mesh, against the same layer on one device."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx
from jax import P

import maskattn
from examples import context_parallel
from tests import sharding_harness as harness
from tests.sharding_harness import make_mesh, moved_floats, put

_RNG = np.random.default_rng(0)
X = _RNG.normal(size=(4, 16, 16)).astype(np.float32)
VALID = np.arange(16) >= np.array([[0], [5], [16], [1]])
HEADS = P("x", None, "y")


def _rope(x, positions):
    return x * jnp.cos(0.1 * positions)[..., None, None]


@functools.cache
def _layer(api):
    """`apply(parameters, x, valid, **options)`, and parameters whose names say what they are."""
    options = dict(rope=_rope, use_sinks=True, dropout_rate=0.25, broadcast_dropout=False)
    if api == "nnx":
        layer = maskattn.MultiHeadAttention(
            4, 16, num_kv_heads=2, decode=False, keep_rngs=False, rngs=nnx.Rngs(0), **options
        )
        graph, parameters = nnx.split(layer)

        def apply(parameters, x, valid, deterministic=False, **options):
            options |= dict(valid=valid, is_causal=True, deterministic=deterministic)
            return nnx.merge(graph, parameters)(x, rngs=nnx.Rngs(dropout=1), **options)

    else:
        module = maskattn.linen.MultiHeadDotProductAttention(4, **options)
        parameters = jax.jit(functools.partial(module.init, deterministic=True))(
            jax.random.key(0), X
        )

        def apply(parameters, x, valid, deterministic=False):
            options = dict(valid=valid, is_causal=True, deterministic=deterministic)
            return module.apply(parameters, x, rngs=dict(dropout=jax.random.key(1)), **options)

    return apply, jax.device_get(parameters)


def _by_head(parameters, mesh):
    def place(path, x):
        is_out = "out" in jax.tree_util.keystr(path)
        specs = {3: P("y"), 1: P()} if is_out else {3: P(None, "y"), 2: P("y"), 1: P("y")}
        return put(x, mesh, specs[x.ndim])

    return jax.tree.map_with_path(place, parameters)


def _both_passes(apply):
    def loss(parameters, x, valid):
        output = apply(parameters, x, valid)
        return jnp.sin(output).sum(), output

    return jax.grad(loss, (0, 1), has_aux=True)


@functools.cache
def _on_one_device(api, deterministic=False):
    apply, parameters = _layer(api)
    fn = _both_passes(functools.partial(apply, deterministic=deterministic))
    return jax.device_get(jax.jit(fn)(parameters, X, VALID))


class LayerTest(parameterized.TestCase):
    def _check(self, wanted, apply, mesh, parameters, spec):
        results, sent = harness.run(
            _both_passes(apply), mesh, parameters, *put((X, VALID), mesh, spec)
        )
        chex.assert_trees_all_close(jax.device_get(results), wanted, atol=2e-5, rtol=1e-5)
        return moved_floats(sent)

    def _check_batch_and_heads(self, api, kind):
        mesh, (apply, parameters) = make_mesh(4, 2, kind), _layer(api)
        if kind == "explicit":
            apply = functools.partial(apply, qkv_sharding=HEADS, out_sharding=P("x"))
        parameters = _by_head(parameters, mesh)
        self.assertEmpty(self._check(_on_one_device(api), apply, mesh, parameters, P("x")))

    def _check_batch_and_sequence(self, api):
        mesh, (apply, parameters) = make_mesh(2, 4), _layer(api)
        moved = self._check(_on_one_device(api), apply, mesh, parameters, P("x", "y"))
        self.assertEqual(moved, {"collective-permute"})

    @pytest.mark.long
    def test_nnx_on_explicit_axes(self):
        self._check_batch_and_heads("nnx", "explicit")
        self._check_batch_and_sequence("nnx")

    @pytest.mark.long
    def test_linen_on_automatic_axes(self):
        self._check_batch_and_heads("linen", "auto")

    @pytest.mark.slow
    def test_nnx_on_automatic_axes(self):
        self._check_batch_and_heads("nnx", "auto")

    @pytest.mark.slow
    def test_linen_on_explicit_axes(self):
        self._check_batch_and_sequence("linen")

    @parameterized.parameters("nnx", "linen")
    @pytest.mark.slow
    def test_inside_shard_map(self, api):
        apply, parameters = _layer(api)
        apply = functools.partial(apply, deterministic=True)
        mapped = jax.shard_map(apply, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
        wanted = _on_one_device(api, deterministic=True)
        self.assertEmpty(self._check(wanted, mapped, make_mesh(4, 1), parameters, P("x")))

    @pytest.mark.slow
    def test_sown_weights_on_explicit_axes(self):
        layer = maskattn.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0))
        graph, parameters = jax.device_get(nnx.split(layer))

        def weights(x):
            layer = nnx.merge(graph, parameters, copy=True)
            layer(x, is_causal=True, sow_weights=True)
            return jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

        mesh = make_mesh(2, 2)
        got, _ = harness.run(weights, mesh, put(X, mesh, P("x", "y")))
        self.assertLen(got, 1)
        chex.assert_trees_all_close(got, jax.jit(weights)(X), atol=1e-6)


def _prefill_and_step(cache, query, key, value, valid):
    cache = cache.append(key[:, :-1], value[:, :-1], valid=valid[:, :-1])
    cache = cache.append(key[:, -1:], value[:, -1:])
    return cache.attend(query), cache


class CacheTest(parameterized.TestCase):
    def _check(self, kind, key_heads=2, **options):
        query = _RNG.normal(size=(4, 1, 4, 8)).astype(np.float32)
        key, value = _RNG.normal(size=(2, 4, 16, key_heads, 8)).astype(np.float32)
        create = functools.partial(maskattn.KVCache.create, 4, 24, key_heads, 8, **options)
        wanted = jax.jit(_prefill_and_step)(create(), query, key, value, VALID)

        mesh = make_mesh(2, 2, kind)
        arrays = put((query, key, value), mesh, HEADS)
        cache = create(sharding=arrays[1].sharding)
        got, sent = harness.run(_prefill_and_step, mesh, cache, *arrays, put(VALID, mesh, P("x")))
        as_floats = lambda tree: jax.tree.map(lambda x: np.asarray(x, np.float32), tree)
        chex.assert_trees_all_close(as_floats(got), as_floats(wanted), atol=1e-5)
        self.assertEmpty(sent)
        self.assertTrue(got[1].key.sharding.is_equivalent_to(cache.key.sharding, 4))

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.long
    def test_follows_the_batch_and_the_heads(self, kind):
        self._check(kind)

    @parameterized.product(
        kind=("explicit", "auto"),
        options=(
            dict(key_heads=1),
            dict(window=9),
            dict(dtype=jnp.float8_e4m3fn, key_scale=[1, 2.0]),
        ),
    )
    @pytest.mark.slow
    def test_other_caches(self, kind, options):
        self._check(kind, **options)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_all_heads_agree_on_what_int8_refuses(self, kind):
        query, key = (_RNG.normal(size=(4, n, 2, 8)).astype(np.float32) for n in (1, 16))
        key[1, -1, 1, 0] = np.nan
        options = dict(dtype=jnp.int8, key_scale=0.05, value_scale=0.05)
        create = functools.partial(maskattn.KVCache.create, 4, 24, 2, 8, **options)
        wanted, _ = jax.jit(_prefill_and_step)(create(), query, key, key, VALID)
        mesh = make_mesh(2, 2, kind)
        arrays = put((query, key, key), mesh, HEADS)
        cache, valid = create(sharding=arrays[1].sharding), put(VALID, mesh, P("x"))
        (output, cache), _ = harness.run(_prefill_and_step, mesh, cache, *arrays, valid)
        self.assertEqual(cache.overflowed.tolist(), [False, True, False, False])
        np.testing.assert_allclose(output, wanted, atol=1e-5)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_an_encoders_cache_follows_the_batch(self, kind):
        layer = maskattn.MultiHeadAttention(4, 16, decode=False, rngs=nnx.Rngs(0))
        graph, parameters = jax.device_get(nnx.split(layer))

        def cross(x, valid):
            layer = nnx.merge(graph, parameters, copy=True)
            return layer(x[:, :1], layer.project_kv(x, valid=valid))

        mesh = make_mesh(2, 2, kind)
        got, sent = harness.run(cross, mesh, *put((X, VALID), mesh, P("x")))
        chex.assert_trees_all_close(got, jax.jit(cross)(X, VALID), atol=1e-5)
        self.assertEmpty(sent)


class ExampleTest(absltest.TestCase):
    def _train(self, data, context, steps):
        devices = list(make_mesh(data, context).devices.flat)
        return context_parallel.train(devices, data, context, length=32, steps=steps)

    @pytest.mark.slow
    def test_it_learns_from_keys_on_other_devices(self):
        losses = self._train(2, 2, steps=45)
        self.assertLess(losses[-1], 0.5 * losses[0])

    @pytest.mark.slow
    def test_losses_are_those_of_one_device(self):
        np.testing.assert_allclose(self._train(2, 4, steps=3), self._train(1, 1, 3), rtol=1e-3)


if __name__ == "__main__":
    absltest.main()
