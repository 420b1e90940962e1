"""Ragged steps, latent attention, and a bias on pages."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import masks
from tests.kernel_variants import MMA_CP_ASYNC, MMA_TMA, SM90
from tests.serving_steps import Step

VARIANTS = dict(sm90=SM90, tma=MMA_TMA, cp_async=MMA_CP_ASYNC)
MIXED = Step()
FEATURES = Step(heads=(6, 2), spare=(23, 1), features=True)
BY_TOKEN = FEATURES.but(
    lengths=(300, 9, 45, 0, 37, 9, 1), counts=(1, 0, 3, 0, 1, 0, 0), spare=(1, 1)
)
DEEPSEEK = Step((200, 0, 70), None, heads=(128, 1), head_size=576, latent=512, page_size=64)
RAGGED_LATENT = Step(heads=(16, 1), head_size=96, latent=64, features=True)


def compile_step(target, config, step):
    return offline.compile_for(target, functools.partial(step.attend, config), step.build()[0])


def check_compiles(variant, step):
    offline.skip_unless_available()
    report = offline.run(variant.target, compile_step, variant.target, variant.config, step)
    name = "latent" if step.latent else "decode" if step.heads[0] <= 64 else "forward"
    assert report.kernel(name).tensor_core_opcodes


class ValueTest(parameterized.TestCase):
    @parameterized.parameters(("xla", FEATURES), ("xla", RAGGED_LATENT), ("xla", BY_TOKEN))
    @pytest.mark.long
    def test_equals_a_padded_batch(self, implementation, step):
        step.check(implementation)

    @parameterized.parameters(FEATURES, RAGGED_LATENT)
    @pytest.mark.long
    def test_so_does_the_reference(self, step):
        step.check("reference")

    @pytest.mark.gpu
    def test_so_do_the_kernels(self):
        MIXED.check(SM90.implementation())

    @parameterized.parameters(
        ("sm90", DEEPSEEK),
        ("sm90", RAGGED_LATENT),
        ("tma", FEATURES),
        ("cp_async", MIXED),
        ("cp_async", BY_TOKEN),
    )
    @pytest.mark.gpu
    @pytest.mark.long
    def test_every_kernel(self, variant, step):
        step.check(VARIANTS[variant].implementation())

    @parameterized.parameters(
        ("sm90", FEATURES),
        ("cp_async", FEATURES),
        ("sm90", MIXED.but(dtype="float32")),
        ("tma", MIXED.but(dtype="float16", heads=(80, 1))),
        ("sm90", Step((150,), (70,), heads=(1, 1), head_size=72)),
        ("sm90", Step((1, 700), (1, 0), spare=(0, 1))),
        ("sm90", DEEPSEEK.but(heads=(16, 1), page_size=16, dtype="float16")),
        ("sm90", DEEPSEEK.but(lengths=(90, 3), counts=(2, 3), heads=(128, 2), features=True)),
        ("sm90", DEEPSEEK.but(lengths=(60, 3), heads=(12, 1), head_size=48, latent=32)),
    )
    @pytest.mark.slow
    def test_other_shapes_are_right_and_compile(self, variant, step):
        step.check(VARIANTS[variant].implementation())
        check_compiles(VARIANTS[variant], step)

    @parameterized.parameters(("sm90", RAGGED_LATENT), ("tma", FEATURES), ("cp_async", MIXED))
    @pytest.mark.long
    def test_kernels_compile(self, variant, step):
        check_compiles(VARIANTS[variant], step)

    @pytest.mark.long
    def test_vmap_over_steps_shares_the_pool(self):
        arguments, inputs = MIXED.build()
        starts = np.stack([0 * arguments["query_starts"], arguments["query_starts"]])
        results = jax.vmap(lambda x: MIXED.attend("xla", arguments | dict(query_starts=x)))(starts)
        np.testing.assert_array_equal(results[0][0].astype(np.float32), 0)
        MIXED.check_results([x[1] for x in results], inputs)

    def test_a_bias_follows_its_rows_past_padding(self):
        values = np.arange(1, 5, dtype=np.float32).reshape(1, 4, 1, 1)
        bias = np.where([[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]], 0, -np.inf)
        attend = jax.jit(maskattn.paged_attention)
        query, addresses = np.zeros((1, 3, 1, 1), np.float32), (np.array([[0]]), np.array([3]))
        output = attend(query, values, values, *addresses, bias=bias, valid=np.array([1, 0, 1]))
        np.testing.assert_array_equal(output.ravel(), [1, 0, 2])


@jax.jit
def engine_step(pool, table, lengths, x, starts):
    """Latent attention in which the queries are the keys."""
    pool, nothing, lengths = maskattn.append_to_pages(
        pool, None, table, lengths, x, None, query_starts=starts
    )
    output = maskattn.paged_attention(
        x, pool, nothing, table, lengths, query_starts=starts, value_head_dim=3
    )
    return pool, lengths, output


class EngineTest(parameterized.TestCase):
    TABLE = np.array([[4, 1, 5], [2, 0, 99], [3, 6, -1]])
    POOL = np.full((7, 4, 1, 8), np.nan, np.float32)
    TOKENS = np.random.default_rng(0).standard_normal((3, 12, 1, 8), np.float32)

    def run_step(self, pool, lengths, counts, starts=None):
        x = np.full((8, 1, 8), np.nan, np.float32)
        x[: sum(counts)] = np.concatenate(
            [row[n : n + count] for row, n, count in zip(self.TOKENS, lengths, counts)]
        )
        starts = np.cumsum([0, *counts]) if starts is None else np.array(starts)
        return jax.device_get(engine_step(pool, self.TABLE, np.int32(lengths), x, starts))

    def test_one_program_serves_every_mix_as_one_causal_pass_does(self):
        x, pool, lengths = self.TOKENS, self.POOL, np.zeros(3, int)
        wanted = np.asarray(maskattn.dot_product_attention(x, x, x[..., :3], is_causal=True))
        for counts in (8, 0, 0), (1, 5, 1), (0, 0, 0), (1, 1, 6), (2, 2, 1):
            pool, after, output = self.run_step(pool, lengths, counts)
            np.testing.assert_array_equal(after, lengths + counts)
            rows = [own[start:stop] for own, start, stop in zip(wanted, lengths, after)]
            np.testing.assert_allclose(output[: sum(counts)], np.concatenate(rows), atol=1e-6)
            np.testing.assert_array_equal(output[sum(counts) :], 0)
            lengths = after
        self.assertEqual(np.isfinite(pool).all((2, 3)).sum(), lengths.sum())
        self.assertEqual(engine_step._cache_size(), 1)

    def test_a_sequence_without_a_page_fails_alone(self):
        pool, lengths, output = self.run_step(self.POOL, (0, 7, 0), (2, 2, 1))
        np.testing.assert_array_equal(lengths, [2, -1, 1])
        np.testing.assert_array_equal(np.isnan(output).all((1, 2)), [0, 0, 1, 1, 0, 0, 0, 0])
        self.assertEqual(np.isfinite(pool).all((2, 3)).sum(), 3)

    @parameterized.parameters(
        [[0, 3, 2, 4]], [[0, 1, 2, 9]], [[-1, 1, 2, 3]], [[0, 2**31 - 1, -9, 3]]
    )
    def test_starts_out_of_order_raise_if_known_and_give_nan_if_traced(self, starts):
        pool, lengths, output = self.run_step(self.POOL, (0, 0, 0), (4, 2, 2), starts)
        self.assertTrue(np.isnan(output).all() and np.isnan(pool).all())
        np.testing.assert_array_equal(lengths, -1)
        x, pools = self.TOKENS[0, :8], (np.zeros_like(self.POOL),) * 2
        attend = functools.partial(maskattn.paged_attention, x, *pools, self.TABLE, [8, 8, 8])
        self.assertTrue(np.isnan(_traced_starts(x, pools, self.TABLE, np.array(starts))).all())
        with self.assertRaisesRegex(ValueError, "query_starts must lie from 0 to query's 8"):
            attend(query_starts=starts)

    @parameterized.parameters((0, 3), (5, 0))
    def test_no_rows_or_no_sequences(self, tokens, batch):
        x, lengths = self.TOKENS[0, :tokens], np.ones(batch, np.int32)
        step = self.POOL, self.TABLE[:batch], lengths, x, np.zeros(batch + 1, int)
        found = jax.jit(lambda *x: engine_step.__wrapped__(*x))(*step)
        wanted = self.POOL, lengths, np.zeros((tokens, 1, 3), np.float32)
        for got, right in zip(found, wanted):
            np.testing.assert_array_equal(got, right, strict=True)

    @parameterized.parameters(
        (dict(query_starts=[0, 1, 2]), "page_table must have the batch axes \\(2,\\)"),
        (dict(query_starts=[[0, 1, 2, 3]]), "query_starts must have shape"),
        (dict(query_starts=[]), "query_starts must have shape"),
        (dict(query=TOKENS), "With query_starts, query must have shape"),
        (dict(valid=np.ones(12, bool)), "pass only one"),
        (dict(lengths=[1, 0, 1]), "sequence \\[1\\] has length 0 and query_starts gives 1"),
        (dict(mask=masks.prefix(1, positions=np.arange(12))), "positions"),
        (dict(value_head_dim=None), "value_head_dim must be from 1 to 8, got None"),
        (dict(value_head_dim=9), "value_head_dim must be from 1 to 8, got 9"),
        (dict(value_pages=POOL), "value_head_dim is for latent attention"),
        (dict(value_scale=2.0), "value_scale must be None"),
    )
    def test_bad_argument_is_named(self, changes, message):
        arguments = dict(query=self.TOKENS[0], key_pages=self.POOL, value_pages=None)
        arguments |= dict(page_table=self.TABLE, lengths=[1, 1, 1], query_starts=[0, 1, 2, 3])
        with self.assertRaisesRegex(ValueError, message):
            maskattn.paged_attention(**arguments | dict(value_head_dim=3) | changes)

    def test_values_need_pages(self):
        x = self.TOKENS[:, :1]
        with self.assertRaisesRegex(ValueError, "None only for value_pages"):
            maskattn.append_to_pages(self.POOL, None, self.TABLE, [0, 0, 0], x, x)

    @parameterized.parameters(
        ("sm80", DEEPSEEK, "needs sm90's own kernels, got sm80"),
        ("sm90", DEEPSEEK.but(dtype="float32"), "takes bfloat16 and float16"),
        ("sm90", DEEPSEEK.but(latent=576), "value_head_dim up to 512"),
    )
    def test_the_latent_kernel_says_what_it_cannot_serve(self, arch, step, message):
        step = step.but(lengths=(1,))
        with self.assertRaisesRegex(ValueError, f"latent attention .*{message}"):
            step.attend(maskattn.Pallas(arch, interpret=True), step.build()[0])

    def test_a_quantised_latent_pool_has_one_scale(self):
        x, pool = np.float32([2, 4]).reshape(1, 1, 1, 2), np.zeros((1, 2, 1, 2), jnp.float8_e4m3fn)

        @jax.jit
        def step(x):
            table, options = np.array([[0]]), dict(key_scale=0.5)
            *pools, lengths = maskattn.append_to_pages(pool, None, table, [0], x, None, **options)
            return maskattn.paged_attention(x, *pools, table, lengths, value_head_dim=1, **options)

        chex.assert_trees_all_equal(step(x), x[..., :1])


@jax.jit
def _traced_starts(x, pools, table, starts):
    return maskattn.paged_attention(x, *pools, table, np.full(3, 8), query_starts=starts)


if __name__ == "__main__":
    absltest.main()
