"""`return_stats` and `sow_stats`: each row's log-sum-exp and largest logit, on every path."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from benchmarks import offline
from maskattn import masks
from tests import sharding_harness
from tests.kernel_variants import MMA_CP_ASYNC, MMA_TMA, SM90, SM100
from tests.serving_steps import Step

VARIANTS = dict(sm90=SM90, sm100=SM100, sm120=MMA_TMA, sm89=MMA_CP_ASYNC)
# Queries, keys, query heads over one KV head, and head size.
SHAPES = dict(
    prefill=(136, 264, 1, 64),
    decode=(2, 100, 4, 64),
    split_kv=(2, 1100, 4, 64),
    wide=(72, 72, 1, 512),
)
KERNEL_CASES = [(v, s) for v in VARIANTS for s in SHAPES if s != "wide" or v == "sm90"]
# The forward kernel's store, with and without a lagging maximum, and the combine kernel's.
EACH_STORE = [("sm90", "prefill"), ("sm100", "prefill"), ("sm90", "split_kv")]
CHUNKS = Step((600, 300, 40, 19), (70, 1, 0, 19), spare=(21, 3), page_size=64)
STEPS = dict(
    one_token=Step(counts=None, lengths=(300, 45, 1)),
    ragged=Step(),
    long_chunks=CHUNKS,
    latent=Step((200, 9), None, heads=(16, 1), head_size=192, latent=128, page_size=64),
)


def inputs(queries, keys, heads=2, size=16, dtype=jnp.float32):
    """Two sequences. Logits rise slowly along the keys, so that a lagging maximum stays behind."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, *x, size)) for x in ((queries, heads), (keys, 1), (keys, 1)))
    q[..., 0], k[..., 0] = size**0.5, np.linspace(0, 3, keys)[:, None]
    return [x.astype(dtype) for x in (q, k, v)]


def logits(q, k):
    q, k = (np.asarray(x, np.float64) for x in (q, k))
    k = np.repeat(k, q.shape[-2] // k.shape[-2], -2)
    return np.einsum("...tnd,...snd->...nts", q, k) / q.shape[-1] ** 0.5


def expected(scores, visible=True, sinks=-np.inf):
    scores = np.where(visible, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, -1).swapaxes(-1, -2)
    return maskattn.Stats(np.logaddexp(lse, sinks), scores.max(-1).swapaxes(-1, -2))


def assert_stats(found, wanted):
    assert isinstance(found, maskattn.Stats)
    for x, y in zip(found, wanted, strict=True):
        assert (x.shape, x.dtype) == (y.shape, jnp.float32)
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-4)


def left_padded(implementation, q, k, v, **options):
    """Causal, and the second sequence's first rows are fully masked."""
    queries, keys = q.shape[1], k.shape[1]
    real = np.arange(keys) >= np.array([[0], [keys - queries // 2]])
    visible = np.tri(queries, keys, keys - queries, bool) & real[:, None, None]
    options |= dict(is_causal=True, query_offset=keys - queries, implementation=implementation)
    return maskattn.dot_product_attention(q, k, v, mask=masks.padding(key=real), **options), visible


def output_and_stats(implementation, *qkv):
    return left_padded(implementation, *qkv, return_stats=True)[0]


class StatsTest(chex.TestCase):
    @chex.variants(with_jit=True)
    @parameterized.parameters(("xla", 9), ("xla", 1100), ("reference", 9))
    def test_after_every_score_step_and_without_the_sink(self, implementation, length):
        q, k, v = inputs(length, length)
        bias = np.random.default_rng(1).normal(size=(2, length, length)).astype(np.float32)
        bias[:, 3], bias[:, :, 5] = -1e9, -1e9
        sinks = np.array([50.0, -1.0], np.float32)
        attend = functools.partial(
            maskattn.dot_product_attention,
            is_causal=True,
            softcap=4.0,
            sinks=sinks,
            dropout_rate=0.5,
            dropout_rng=jax.random.key(0),
            implementation=implementation,
        )
        output, stats = self.variant(functools.partial(attend, return_stats=True))(q, k, v, bias)
        visible = np.tri(length, dtype=bool) & (bias > -1e9)
        assert_stats(stats, expected(4 * np.tanh(logits(q, k) / 4) + bias, visible, sinks))
        np.testing.assert_array_equal(stats.max_logit[:, 3], -np.inf)
        np.testing.assert_allclose(output, self.variant(attend)(q, k, v, bias), atol=1e-6)

    @parameterized.parameters("xla", "reference")
    @pytest.mark.long
    def test_max_logit_has_no_derivative_and_lse_has(self, implementation):
        q, k, v = inputs(6, 6)
        attend = functools.partial(maskattn.dot_product_attention, implementation=implementation)

        def with_stats(q):
            output, stats = attend(q, k, v, return_stats=True)
            return (output**2).sum() + stats.lse.sum() + stats.max_logit.sum()

        def with_residual(q):
            output, lse = attend(q, k, v, return_residual=True)
            return (output**2).sum() + lse.sum()

        def derivatives(f):
            return jax.jit(lambda q: (jax.jvp(f, (q,), (q,))[1], jax.jvp(jax.grad(f), (q,), (q,))))

        found, wanted = (derivatives(f)(q) for f in (with_stats, with_residual))
        chex.assert_trees_all_close(found, wanted, rtol=1e-5, atol=1e-5)

    def test_as_an_auxiliary_result_under_remat_and_vmap(self):
        def loss(q, k, v):
            output, stats = maskattn.dot_product_attention(q, k, v, return_stats=True)
            return output.sum(), stats

        q, k, v = inputs(6, 7)
        _, stats = jax.jit(jax.vmap(jax.grad(jax.checkpoint(loss), has_aux=True)))(q, k, v)
        assert_stats(stats, expected(logits(q, k)))

    def test_a_failed_sequence_is_nan(self):
        @jax.jit
        def overflow(q, k, v, valid):
            cache = maskattn.KVCache.create(
                (2,), capacity=3, num_kv_heads=1, head_dim=16, dtype=k.dtype
            )
            return cache.append(k, v, valid=valid).attend(q, valid=valid, return_stats=True)[1]

        stats = overflow(*inputs(4, 4), np.arange(4) < np.array([[4], [3]]))
        self.assertTrue(np.isnan(stats.max_logit[0]).all() and np.isnan(stats.lse[0]).all())
        self.assertTrue(np.isfinite(stats.max_logit[1, :3]).all())

    def test_no_keys(self):
        _, stats = maskattn.dot_product_attention(*inputs(3, 0), return_stats=True)
        np.testing.assert_array_equal(stats, np.full((2, 2, 3, 2), -np.inf))

    def test_bad_input(self):
        attend = functools.partial(maskattn.dot_product_attention, *inputs(3, 3))
        with self.assertRaisesRegex(ValueError, "return_residual and return_stats cannot both"):
            attend(return_stats=True, return_residual=True)
        with self.assertRaisesRegex(TypeError, "return_stats"):
            attend(return_stats="yes")

    @pytest.mark.long
    def test_symbolic_lengths(self):
        attend = jax.jit(functools.partial(maskattn.dot_product_attention, return_stats=True))
        q, k, v = inputs(5, 2100)
        shapes = jax.export.symbolic_args_specs((q, k, v), ("2, t, ...", "2, s, ...", "2, s, ..."))
        _, stats = jax.export.export(attend)(*shapes).call(q, k, v)
        assert_stats(stats, expected(logits(q, k)))


@pytest.mark.long
class ShardingTest(parameterized.TestCase):
    @parameterized.parameters(("explicit", "y"), ("auto", "y"), ("explicit", None))
    def test_keys_split_over_devices(self, kind, query_axis):
        mesh, (q, k, v) = sharding_harness.make_mesh(2, 2, kind), inputs(16, 16)
        query = sharding_harness.put(q, mesh, ("x", query_axis))
        stored = sharding_harness.put((k, v), mesh, ("x", "y"))
        attend = functools.partial(output_and_stats, "xla")
        (_, stats), _ = sharding_harness.run(attend, mesh, query, *stored)
        assert_stats(stats, expected(logits(q, k), left_padded("xla", q, k, v)[1]))

    def test_ring_attention_in_zigzag_order(self):
        mesh, (q, k, v) = sharding_harness.make_mesh(1, 4, "auto"), inputs(16, 16)
        options = dict(axis_name="y", order="zigzag", is_causal=True, return_stats=True)
        ring = functools.partial(maskattn.ring_attention, **options)
        ring = jax.shard_map(ring, mesh=mesh, in_specs=jax.P(None, "y"), out_specs=jax.P(None, "y"))
        _, stats = jax.jit(ring)(*(maskattn.zigzag(x, 4, 1) for x in (q, k, v)))
        stats = jax.tree.map(lambda x: maskattn.unzigzag(np.asarray(x), 4, 1), stats)
        assert_stats(stats, expected(logits(q, k), np.tri(16, dtype=bool)))


def paged_stats(implementation, latent, arguments):
    options = dict(value_head_dim=latent, implementation=implementation, return_stats=True)
    return maskattn.paged_attention(**arguments, **options)[1]


@pytest.mark.gpu
@pytest.mark.long
class KernelTest(parameterized.TestCase):
    @parameterized.parameters(KERNEL_CASES)
    def test_values(self, variant, shape):
        q, k, v = inputs(*SHAPES[shape], dtype=jnp.bfloat16)
        attend = functools.partial(output_and_stats, VARIANTS[variant].implementation())
        output, stats = jax.jit(attend)(q, k, v)
        wanted, visible = left_padded("reference", q, k, v)
        assert_stats(stats, expected(logits(q, k), visible))
        np.testing.assert_allclose(*(np.float32(x) for x in (output, wanted)), atol=2**-6)

    @parameterized.parameters(*STEPS)
    def test_pages(self, name):
        step = STEPS[name]
        arguments, dense = step.build()
        attend = functools.partial(paged_stats, SM90.implementation(), step.latent)
        stats = jax.jit(attend)(arguments)
        if step.counts:  # The last spare row stands in for the padding.
            stats = jax.tree.map(lambda x: x[step.rows], stats)
        scores = logits(dense.arrays["query"], dense.arrays["key"])
        assert_stats(stats, expected(scores, dense.allowed))


class CompileTest(parameterized.TestCase):
    def check(self, variant, fn, *arguments):
        offline.skip_unless_available()
        report = offline.compile_in_worker(variant.target, fn, *arguments)
        self.assertNotEmpty(report.attention_kernels[0].tensor_core_opcodes)

    def check_dense(self, variant, shape):
        attend = functools.partial(output_and_stats, VARIANTS[variant].config)
        self.check(VARIANTS[variant], attend, *inputs(*SHAPES[shape], dtype=jnp.bfloat16))

    @parameterized.parameters(EACH_STORE)
    @pytest.mark.long
    def test_each_store(self, variant, shape):
        self.check_dense(variant, shape)

    @parameterized.parameters(x for x in KERNEL_CASES if x not in EACH_STORE)
    @pytest.mark.slow
    def test_the_other_kernels(self, variant, shape):
        self.check_dense(variant, shape)

    @parameterized.parameters(*STEPS)
    @pytest.mark.slow
    def test_pages(self, name):
        attend = functools.partial(paged_stats, SM90.config, STEPS[name].latent)
        self.check(SM90, attend, STEPS[name].build()[0])


class LayerTest(parameterized.TestCase):
    X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)

    def test_nnx_in_training_and_decoding(self):
        layer = maskattn.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        wanted = expected(logits(layer.query(self.X), layer.key(self.X)), np.tri(5, dtype=bool))

        @nnx.jit(static_argnames="decode")
        def stats(layer, x, decode):
            run = lambda layer: layer(x, is_causal=True, decode=decode, sow_stats=True)
            return nnx.capture(run, nnx.Intermediate)(layer)[1]["attention_stats"].get_value()[0]

        assert_stats(stats(layer, self.X, False), wanted)
        layer.init_cache(self.X.shape)
        steps = [stats(layer, x, True) for x in (self.X[:, :4], self.X[:, 4:])]
        assert_stats(jax.tree.map(lambda *xs: np.concatenate(xs, 1), *steps), wanted)

    def test_linen(self):
        layer = maskattn.linen.SelfAttention(2)
        variables = jax.jit(layer.init)(jax.random.key(0), self.X)
        apply = functools.partial(layer.apply, mutable="intermediates")
        _, sown = jax.jit(functools.partial(apply, sow_stats=True))(variables, self.X)
        kernels = (variables["params"][name]["kernel"] for name in ("query", "key"))
        q, k = (np.einsum("btf,fnd->btnd", self.X, x) for x in kernels)
        assert_stats(sown["intermediates"]["attention_stats"][0], expected(logits(q, k)))
        self.assertEmpty(jax.eval_shape(apply, variables, self.X)[1])


if __name__ == "__main__":
    absltest.main()
