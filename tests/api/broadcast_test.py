"""Batch axes broadcast between Q and K, V: results are as over copies, and gradients add up."""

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
from maskattn import masks
from maskattn.pallas import interpreter
from tests import kernel_variants, sharding_harness
from tests.layers_harness import FEATURES, Layer, attention, normal

_close = functools.partial(chex.assert_trees_all_close, atol=2e-5, rtol=1e-5)


def _qkv(query_batch, key_batch, queries=5, keys=7, size=8):
    return normal(0, *query_batch, queries, 4, size), *normal(1, 2, *key_batch, keys, 2, size)


def _repeated(tree, batch):
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[len(batch) :]), tree)


def _both_passes(attend, *arrays):
    output, pull_back = jax.vjp(attend, *arrays)
    return output, pull_back(jnp.asarray(normal(2, *output.shape), output.dtype))


def _over_copies(batch, **options):
    attend = functools.partial(maskattn.dot_product_attention, implementation="reference")
    return lambda *arrays: attend(*_repeated(arrays, batch), **options)


class FunctionTest(chex.TestCase):
    @chex.variants(with_jit=True)
    @parameterized.parameters(("xla", (2, 3), (2, 1)), ("reference", (1, 3), (2, 1)))
    def test_each_entry_has_its_own_mask(self, implementation, query_batch, key_batch):
        q, k, v = _qkv(query_batch, key_batch)
        lengths = np.array([[0, 3, 6], [5, 1, 2]])
        visible = np.arange(7) < lengths[..., None, None, None]
        copies = (np.broadcast_to(x, (2, 3, *x.shape[2:])) for x in (q, k, v))
        expected = attention(*copies, visible)
        k[..., 6:, :, :] = v[..., 6:, :, :] = np.nan
        options = dict(key_value_seq_lengths=lengths, implementation=implementation)
        attend = functools.partial(maskattn.dot_product_attention, **options)
        found = self.variant(functools.partial(_both_passes, attend))(q, k, v)
        np.testing.assert_allclose(found[0], expected, atol=2e-5)
        wanted = jax.jit(functools.partial(_both_passes, _over_copies((2, 3), mask=visible)))
        chex.assert_tree_all_finite(found)
        _close(found, wanted(q, k, v))

    @parameterized.parameters((3, 1), (1, 3), (0, 1), (1, 0))
    def test_shapes(self, queries, keys):
        arrays, batch = _qkv((queries,), (keys,)), keys if queries == 1 else queries
        run = functools.partial(_both_passes, maskattn.dot_product_attention)
        output, gradients = jax.eval_shape(run, *arrays)
        self.assertEqual(output.shape, (batch, 5, 4, 8))
        chex.assert_trees_all_equal_shapes(gradients, arrays)

    def test_ranks_must_agree(self):
        with self.assertRaisesRegex(ValueError, "same batch axes, each of equal size or 1"):
            maskattn.dot_product_attention(*_qkv((3, 3), (3,)))

    @pytest.mark.long
    def test_forward_mode_and_vmap(self):
        arrays = _qkv((3,), (1,), keys=5)
        options = dict(is_causal=True, sinks=normal(3, 4))

        def derived(attend, q, k, v):
            tangent = jax.jvp(attend, (q, k, v), (q[::-1], v, k))[1]
            mapped = jax.vmap(lambda q: _both_passes(attend, q, k, v))(jnp.stack([q, -q]))
            return tangent, mapped

        attend = functools.partial(maskattn.dot_product_attention, implementation="xla", **options)
        run = jax.jit(derived, static_argnums=0)
        _close(run(attend, *arrays), run(_over_copies((3,), **options), *arrays))

    @pytest.mark.slow
    def test_second_derivatives_and_weights(self):
        q, k, v = _qkv((3,), (1,), keys=5)

        def second(attend):
            first = jax.grad(lambda *xs: jnp.sin(attend(*xs)).sum(), (0, 1, 2))
            size = lambda *xs: sum((x**2).sum() for x in first(*xs))
            return jax.jit(jax.grad(size, (0, 1, 2)))(q, k, v)

        found = second(functools.partial(maskattn.dot_product_attention, is_causal=True))
        for got, x in zip(found, second(_over_copies((3,), is_causal=True)), strict=True):
            np.testing.assert_allclose(got, x, 0, 1e-5 * float(np.abs(x).max()), strict=True)
        weights = jax.jit(
            functools.partial(maskattn.attention_weights, rows=[4, 1], is_causal=True)
        )
        _close(weights(q, k), weights(q, _repeated(k, (3,))))

    def check_kernels(self, variant, queries):
        arrays = [jnp.asarray(x, jnp.float16) for x in _qkv((2,), (1,), queries, 130, 64)]
        arrays[1:] = (x.at[:, 129].set(np.nan) for x in arrays[1:])
        options = dict(key_value_seq_lengths=np.array([129, 70]))
        config = variant.implementation()
        attend = functools.partial(maskattn.dot_product_attention, implementation=config, **options)
        with interpreter.count_reads() as launches:
            found = jax.device_get(jax.jit(functools.partial(_both_passes, attend))(*arrays))
        self.assertLessEqual(sum("_backward_" in x.name for x in launches), 1)
        wide = [x.astype(jnp.float32) for x in arrays]
        wanted = jax.jit(functools.partial(_both_passes, _over_copies((2,), **options)))(*wide)
        for got, x in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
            # Four roundings to float16 of the largest entry.
            tolerance = 2**-9 * float(np.abs(x).max())
            np.testing.assert_allclose(np.float32(got), x, 0, tolerance, False, strict=True)

    @pytest.mark.gpu
    @pytest.mark.long
    def test_the_kernels_take_the_gradient_in_one_launch(self):
        self.check_kernels(kernel_variants.SM90, 70)

    @parameterized.parameters(
        (kernel_variants.SM90, 1), (kernel_variants.SM100, 70), (kernel_variants.MMA_CP_ASYNC, 70)
    )
    @pytest.mark.gpu
    @pytest.mark.slow
    def test_other_kernels(self, variant, queries):
        self.check_kernels(variant, queries)


class CacheTest(parameterized.TestCase):
    def check(self, window, length, queries, sequences):
        """The last step is padded, differently in each sequence."""
        valid = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 1, 1]], bool)[:sequences, -length:]
        q, k, v = _qkv((queries,), (sequences,), length, 7 + length)

        @jax.jit
        def run():
            cache = maskattn.KVCache.create(sequences, 8 if window else 12, 2, 8, window=window)
            cache = cache.append(k[:, :7], v[:, :7]).append(k[:, 7:], v[:, 7:], valid=valid)
            options = dict(valid=valid, mask=masks.window(left=np.arange(3), right=0))
            copies, repeated = _repeated((cache, q), (3,))
            return cache.attend(q, **options), copies.attend(repeated, **options)

        found, wanted = run()
        chex.assert_tree_all_finite(found)
        _close(found, wanted)

    @pytest.mark.long
    def test_queries_share_a_cache(self):
        self.check(None, 4, 3, 1)

    @parameterized.parameters((None, 4, 1, 3), (4, 4, 3, 1), (4, 1, 3, 1), (4, 4, 1, 3))
    @pytest.mark.slow
    def test_rolling_caches_and_shared_queries(self, *call):
        self.check(*call)


class MeshTest(parameterized.TestCase):
    def check(self, kind, query_batch, key_batch, spec):
        mesh, arrays = sharding_harness.make_mesh(2, 2, kind), _qkv(query_batch, key_batch, 8, 8)
        both = lambda f: jax.value_and_grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))
        attend = functools.partial(maskattn.dot_product_attention, is_causal=True)
        placed = sharding_harness.put(arrays, mesh, spec)
        found, _ = sharding_harness.run(both(attend), mesh, *placed)
        _close(jax.device_get(found), jax.jit(both(_over_copies((4,), is_causal=True)))(*arrays))

    @parameterized.parameters(("explicit", (1,), (4,)), ("auto", (4,), (1,)))
    @pytest.mark.long
    def test_batch_and_heads(self, *call):
        self.check(*call, P("x", None, "y"))

    @parameterized.parameters(("explicit", (4,), (1,)), ("auto", (1,), (4,)))
    @pytest.mark.slow
    def test_batch_and_sequence(self, *call):
        self.check(*call, P("x", "y"))

    @pytest.mark.slow
    def test_split_beams_over_one_memory(self):
        mesh, layer = sharding_harness.make_mesh(2, 2), Layer("nnx")
        x, encoded, valid = (
            normal(0, 4, 2, FEATURES),
            normal(1, 1, 7, FEATURES),
            np.tri(4, 2, 0, int),
        )
        run = lambda x, valid: layer(x, layer.project_kv(encoded), valid=valid)
        found, _ = sharding_harness.run(run, mesh, *sharding_harness.put((x, valid), mesh, P("x")))
        _close(jax.device_get(found), jax.jit(run)(x, valid))


class LayersTest(parameterized.TestCase):
    @pytest.mark.long
    def test_beams_over_one_encoder(self):
        self.check_beams("nnx")

    @pytest.mark.slow
    def test_beams_in_linen(self):
        self.check_beams("linen")

    def check_beams(self, api):
        layer = Layer(api, rope=maskattn.rotary([1, 0.1]), alibi_slopes=[0.1, 0.2, 0.3, 0.4])
        x, encoded = normal(0, 2, 3, 2, FEATURES), normal(1, 2, 1, 7, FEATURES)
        valid = np.array([[[0, 1, 1, 0, 1, 1, 0]], [[1, 1, 1, 1, 1, 1, 1]]])
        options = dict(query_offset=np.arange(6).reshape(2, 3))

        def run(batch, x, encoded):
            encoded, real = _repeated((encoded, valid), batch)
            memory = layer.project_kv(encoded, valid=real)
            direct = layer(x, encoded, mask=masks.padding(key=real), **options)
            return jnp.stack([layer(x, memory, **options), direct])

        both = jax.jit(
            lambda batch: _both_passes(functools.partial(run, batch), x, encoded), static_argnums=0
        )
        _close(both((2, 1)), both((2, 3)))

    def test_three_beams_over_a_quantised_memory_of_batch_one(self):
        layer, x = Layer("nnx"), normal(0, 3, 1, FEATURES)
        memory = jax.jit(lambda: layer.project_kv(normal(1, 1, 7, FEATURES), dtype=jnp.int8))()
        attend = jax.jit(lambda memory: layer(x, memory))
        _close(attend(memory), attend(_repeated(memory, (3,))))
        for shape in (3, 1, 1), ():
            with self.assertRaisesRegex(ValueError, r"pass encoded\[:, None\] to project_kv"):
                layer(np.zeros((*shape, 1, FEATURES), np.float32), memory)

    @pytest.mark.slow
    def test_given_positions_and_sown_weights(self):
        make = functools.partial(maskattn.MultiHeadAttention, 2, 8, decode=False, rope=nnx.RoPE())
        x, encoded = normal(0, 3, 4, 8), normal(1, 1, 4, 8)

        @jax.jit
        def run(encoded, positions):
            layer = make(rngs=nnx.Rngs(0))
            output = layer(x, encoded, input_positions=positions, sow_weights=True)
            shared = layer(x, layer.project_kv(encoded), sow_weights=True)
            return output, shared, layer.attention_weights.get_value()

        positions = np.array([3, 0, 1, 1])
        _close(run(encoded, positions), run(_repeated(encoded, (3,)), positions))
        with self.assertRaisesRegex(ValueError, r"input_positions must have shape \(1, 4\)"):
            run(encoded, np.zeros((3, 4), int))  # A shared key has one position.


if __name__ == "__main__":
    absltest.main()
