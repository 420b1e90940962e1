"""Stored parameters and caches, which every later release has to open."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from absl.testing import absltest
from flax import linen as nn
from flax import nnx, serialization

import maskattn
import maskattn.linen
from tests.layers_harness import attention, normal

X = normal(0, 2, 5, 8)


def layout(tree):
    """Each array's path, dtype and shape."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): f"{x.dtype}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(tree)
    }


class CheckpointTest(absltest.TestCase):
    def through_orbax(self, saved, target=None):
        path = f"{self.create_tempdir().full_path}/checkpoint"
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(path, target)

    def test_nnx_from_flax_to_ours_and_back(self):
        classes = (nnx.MultiHeadAttention, maskattn.MultiHeadAttention, nnx.MultiHeadAttention)
        settings = dict(num_kv_heads=1, normalize_qk=True, decode=False)
        layers = [c(2, 8, rngs=nnx.Rngs(i), **settings) for i, c in enumerate(classes)]
        for source, target in itertools.pairwise(layers):
            nnx.update(target, self.through_orbax(nnx.state(source), nnx.state(target)))
        outputs = [nnx.jit(lambda layer: layer(X))(layer) for layer in layers]
        np.testing.assert_allclose(outputs[1], outputs[0], atol=1e-5)
        np.testing.assert_array_equal(outputs[2], outputs[0])

    def test_linen_from_flax_to_ours_and_back(self):
        theirs = nn.MultiHeadDotProductAttention(2, normalize_qk=True)
        ours = maskattn.linen.MultiHeadDotProductAttention(2, normalize_qk=True)
        init = lambda layer, seed: jax.jit(layer.init)(jax.random.key(seed), X)
        original = init(theirs, 0)
        loaded = self.through_orbax(original, init(ours, 1))
        expected = jax.jit(theirs.apply)(original, X)
        np.testing.assert_allclose(jax.jit(ours.apply)(loaded, X), expected, atol=1e-5)
        chex.assert_trees_all_equal(self.through_orbax(loaded, init(theirs, 2)), original)

    @pytest.mark.long
    def test_decoding_resumes_from_a_stored_cache(self):
        def fresh(seed):
            layer = maskattn.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(seed))
            layer.init_cache(X.shape, jnp.float8_e4m3fn, window=3, key_scale=0.1 + seed)
            return layer

        step = nnx.jit(lambda layer, x: layer(x))
        layer, resumed = fresh(0), fresh(1)
        step(layer, X)
        nnx.update(resumed, self.through_orbax(nnx.state(layer), nnx.state(resumed)))
        np.testing.assert_array_equal(step(resumed, X), step(layer, X))

    def test_linen_cache_through_orbax_and_flax_serialization(self):
        layer = maskattn.linen.MultiHeadDotProductAttention(2, decode=True)
        empty = jax.jit(layer.init)(jax.random.key(0), X)
        step = jax.jit(lambda variables: layer.apply(variables, X[:, :2], mutable=True))
        _, used = step(empty)
        chex.assert_trees_all_equal(self.through_orbax(used, empty), used)
        restored = serialization.from_bytes(empty, serialization.to_bytes(used))
        np.testing.assert_array_equal(step(restored)[0], step(used)[0])
        with self.assertRaisesRegex(TypeError, "got dict.*fresh cache as the target"):
            step(self.through_orbax(used))

    @pytest.mark.lower_bound
    def test_the_stored_tree_is_fixed(self):
        """Changing an expectation here breaks users' checkpoints."""
        parameters = {
            "query/kernel": "float32[8, 2, 4]",
            "query/bias": "float32[2, 4]",
            "key/kernel": "float32[8, 1, 4]",
            "key/bias": "float32[1, 4]",
            "value/kernel": "float32[8, 1, 4]",
            "value/bias": "float32[1, 4]",
            "out/kernel": "float32[2, 4, 8]",
            "out/bias": "float32[8]",
            "query_norm/scale": "float32[4]",
            "key_norm/scale": "float32[4]",
            "sinks": "float32[2]",
        }
        cache = {
            "key": "float8_e4m3fn[2, 128, 1, 4]",
            "value": "float8_e4m3fn[2, 128, 1, 4]",
            "valid": "bool[2, 5]",
            "lengths": "int32[2]",
            "num_tokens": "int32[2]",
            "evicted": "int32[2]",
            "trailing_padding": "int32[2]",
            "overflowed": "bool[2]",
            "key_scale": "float32[2, 1]",  # Given.
            "value_scale": "float32[2, 1, 128]",  # Found.
        }
        under = lambda prefix, tree: {prefix + path: x for path, x in tree.items()}
        settings = dict(
            num_kv_heads=1, use_sinks=True, alibi_slopes=jnp.ones(2), scale=jnp.ones(())
        )

        rngs = nnx.Rngs(0)
        norms = dict(query_norm=nnx.RMSNorm(4, rngs=rngs), key_norm=nnx.RMSNorm(4, rngs=rngs))
        layer = maskattn.MultiHeadAttention(2, 8, rngs=rngs, **norms, **settings)
        layer.init_cache(X.shape, jnp.float8_e4m3fn, key_scale=1)
        expected = {f"{path}/value": x for path, x in parameters.items()}
        self.assertEqual(layout(nnx.state(layer)), expected | under("cache/value/", cache))

        settings |= dict(query_norm=nn.RMSNorm(), key_norm=nn.RMSNorm(), decode=True)
        settings |= dict(cache_options=dict(dtype=jnp.float8_e4m3fn, key_scale=1))
        module = maskattn.linen.MultiHeadDotProductAttention(2, **settings)
        variables = jax.eval_shape(module.init, jax.random.key(0), X)
        self.assertEqual(
            layout(variables), under("params/", parameters) | under("cache/kv/", cache)
        )

    def test_the_meaning_of_a_stored_rolling_cache_is_fixed(self):
        tokens = jnp.arange(1.0, 8.0).reshape(7, 1, 1)
        valid = np.array([0, 1, 1, 1, 1, 0, 1])
        cache = maskattn.KVCache.create((), 4, 1, 1, window=3).append(tokens, -tokens, valid=valid)
        self.assertEqual(cache.key[:4, 0, 0].tolist(), [5, 7, 3, 4])  # The hole takes no slot.
        self.assertEqual(cache.valid[:4].tolist(), [True] * 4)
        self.assertEqual((cache.lengths, cache.num_tokens, cache.evicted), (6, 5, 2))

    @pytest.mark.lower_bound
    def test_a_cache_as_the_first_release_stored_it_goes_on_decoding(self):
        """Tokens 0 to 5 have passed through four slots, and token 3 was padding."""
        stored = np.zeros((128, 1, 1), jnp.float8_e4m3fn)
        stored[:4, 0, 0] = [4, 5, 2, 3]
        counts = dict(lengths=6, num_tokens=5, evicted=2, trailing_padding=0)
        state = dict(
            {name: np.int32(n) for name, n in counts.items()},
            key=stored,
            value=-stored,
            valid=np.array([True, True, True, False]),
            overflowed=np.False_,
            key_scale=np.float32([0.25]),
            value_scale=np.float32([2.0]),
        )
        target = maskattn.KVCache.create((), 4, 1, 1, dtype=stored.dtype, window=4)
        cache = serialization.from_state_dict(target, state)
        one, seen = np.ones((1, 1, 1), np.float32), np.float32([2, 4, 5, 6]).reshape(4, 1, 1)
        step = jax.jit(lambda cache: cache.append(1.5 * one, -12 * one).attend(one))
        self.assertTrue(np.isnan(step(cache)).all())  # The gap has pushed token 2 out.
        cache = cache.append(one[:0], one[:0])  # The upgrade step.
        np.testing.assert_allclose(step(cache), attention(one, seen / 4, -2 * seen, True), 1e-6)

    def test_a_cache_is_never_read_with_another_capacity(self):
        """Both are stored in 128 slots, and where a rolling cache's tokens lie depends on it."""
        saved, target = (maskattn.KVCache.create(1, n, 1, 1, window=3) for n in (4, 5))
        with self.assertRaisesRegex(ValueError, r"\(1, 5\).*\(1, 4\)"):
            self.through_orbax(saved, target)
        restored = serialization.from_bytes(target, serialization.to_bytes(saved))
        self.assertEqual(restored.capacity, 4)


if __name__ == "__main__":
    absltest.main()
