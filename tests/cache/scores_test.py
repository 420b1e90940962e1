"""Scores, function masks, blocks and forward mode, through caches, pages and layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import linen, nnx

import maskattn
from maskattn import masks, scores

_RNG = np.random.default_rng(0)
normal = lambda *shape: _RNG.normal(size=shape).astype(np.float32)
Q, K, V = normal(2, 10, 4, 8), normal(2, 10, 2, 8), normal(2, 10, 2, 8)
TABLE, BY_QUERY, BY_KEY = normal(4, 7), normal(2, 4, 10, 1), normal(2, 4, 1, 16)
CHOSEN = _RNG.random((4, 5, 4)) < 0.7  # Blocks of 2 queries and 4 keys.
close = functools.partial(np.testing.assert_allclose, atol=2e-5)


def _gated(s, i, j, by_query, by_key):
    return s * by_query + by_key + j / 8


def everything(rows, keys):
    """For these queries of the sequence, which start a block, over so many keys."""
    gated = scores.elementwise(_gated, BY_QUERY[:, :, rows], BY_KEY[..., :keys])
    blocks = masks.blocks(CHOSEN[:, rows.start // 2 : rows.stop // 2, : -(-keys // 4)], size=(2, 4))
    near = masks.elementwise(lambda i, j, x: (i - j < 3) | (x > 0), BY_KEY[..., :keys])
    return dict(score=(scores.relative(TABLE, left=5), gated), mask=blocks & near)


def whole(q, k, v, **given):
    given = given or everything(slice(0, 10), 10)
    return maskattn.dot_product_attention(
        q, k, v, is_causal=True, implementation="reference", **given
    )


def from_cache(q, k, v):
    cache = maskattn.KVCache.create(2, 13, 2, 8, dtype=jnp.float32).append(k, v)
    return cache.attend(q[:, 6:], **everything(slice(6, 10), 13))


def _pages(k, v):
    pool, table = jnp.zeros((8, 4, 2, 8)), np.arange(8)[::-1].reshape(2, 4)
    keys, values, lengths = maskattn.append_to_pages(pool, pool, table, np.zeros(2, int), k, v)
    return keys, values, table, lengths


def from_pages(q, k, v):
    return maskattn.paged_attention(q[:, 6:], *_pages(k, v), **everything(slice(6, 10), 16))


class CacheTest(parameterized.TestCase):
    @parameterized.named_parameters(("cache", from_cache), ("pages", from_pages))
    @pytest.mark.long
    def test_a_step_and_its_tangent_equal_the_whole_sequence(self, step):
        moved = lambda fn: jax.jit(lambda *qkv: jax.jvp(fn, qkv, (Q[::-1], V, K)))(Q, K, V)
        for got, wanted in zip(moved(step), moved(whole)):
            close(got, wanted[:, 6:])

    @pytest.mark.long
    def test_a_padded_paged_step_takes_its_arrays_rows_along(self):
        valid = np.arange(6) < np.array([[4], [4]])
        given = everything(slice(4, 10), 16)
        step = lambda q, k, v: maskattn.paged_attention(
            q[:, 4:], *_pages(k, v), valid=valid, **given
        )
        got = jax.jit(step)(Q, K[:, :8], V[:, :8])
        close(got[:, :4], jax.jit(whole)(Q, K, V)[:, 4:8])
        self.assertFalse(got[:, 4:].any())

    @parameterized.parameters("xla", maskattn.Pallas("sm90", interpret=True))
    @pytest.mark.slow
    def test_a_ragged_step_addresses_its_rows(self, implementation):
        """Sequence 0 has rows 0 to 3 of the step, and sequence 1 rows 4 to 7."""
        chosen = np.stack([CHOSEN[:, 3:], CHOSEN[:, :2]])
        given = dict(score=scores.relative(TABLE, left=5), implementation=implementation)
        pool, table = jnp.zeros((2, 16, 2, 8)), np.array([[1], [0]])
        keys, values, lengths = maskattn.append_to_pages(pool, pool, table, np.zeros(2, int), K, V)
        mask = masks.blocks(np.concatenate(chosen, 1), size=(2, 4))
        rows, starts = Q[:, 6:].reshape(8, 4, 8), np.array([0, 4, 8])
        step = functools.partial(maskattn.paged_attention, mask=mask, query_starts=starts, **given)
        mask = masks.causal() & masks.blocks(chosen[..., :3], size=(2, 4))
        wanted = maskattn.dot_product_attention(
            Q[:, 6:],
            K,
            V,
            mask=mask,
            score=given["score"],
            query_offset=6,
            implementation="reference",
        )
        close(jax.jit(step)(rows, keys, values, table, lengths), wanted.reshape(8, 4, 8), atol=1e-3)

    @pytest.mark.long
    def test_a_rolling_cache_takes_scores_of_distances(self):
        decay = scores.elementwise(lambda s, i, j, x: s * x / (1 + i - j), TABLE[:, :1, None])
        score = scores.relative(TABLE, left=5), decay
        cache = maskattn.KVCache.create(2, 4, 2, 8, dtype=jnp.float32, window=4)
        got = jax.jit(lambda q, k, v: cache.append(k, v).attend(q[:, 9:], score=score))(Q, K, V)
        wanted = jax.jit(functools.partial(whole, score=score, local_window_size=(3, 0)))(Q, K, V)
        close(got, wanted[:, 9:])

    @pytest.mark.slow
    def test_only_the_query_of_a_float8_cache_has_a_tangent(self):
        empty = maskattn.KVCache.create(
            2, 10, 2, 8, dtype=jnp.float8_e4m3fn, key_scale=2, value_scale=0.5
        )

        def tangent(name, q):
            attend = lambda q: empty.append(K, V).attend(q, implementation=name)
            return jax.jvp(attend, (q,), (Q[::-1],))[1]

        close(*(jax.jit(functools.partial(tangent, name))(Q) for name in ("xla", "reference")))
        with self.assertRaisesRegex(TypeError, "float8_e4m3fn and their scales have no tangents"):
            jax.jit(lambda k: jax.jvp(lambda k: empty.append(k, V).attend(Q), (k,), (k,))).lower(K)


class LayersTest(absltest.TestCase):
    x = normal(2, 10, 16)
    distance = np.arange(10) - np.arange(10)[:, None]
    halved = scores.elementwise(lambda s, i, j: s / 2)

    def bias(self, table):
        return table[:, np.clip(self.distance + 5, 0, 6)] / 2

    def test_nnx_trains_a_table_and_runs_the_calls_score_after_it(self):
        make = functools.partial(maskattn.MultiHeadAttention, 4, 16, decode=False)
        score = scores.relative(nnx.Param(jnp.asarray(TABLE)), left=5)
        layer, plain = make(score=score, rngs=nnx.Rngs(0)), make(scale=0.25, rngs=nnx.Rngs(0))
        got = nnx.jit(nnx.grad(lambda layer: (layer(self.x, score=self.halved) ** 2).sum()))(layer)
        wanted = jax.jit(jax.grad(lambda x: (plain(self.x, bias=self.bias(x)) ** 2).sum()))(TABLE)
        close(*jax.tree.leaves(got["score"]), wanted)

    @pytest.mark.long
    def test_linen_and_flaxs_own_layer(self):
        score = scores.relative(TABLE, left=5)
        make = functools.partial(maskattn.linen.MultiHeadDotProductAttention, 4)
        parameters = jax.jit(make().init)(jax.random.key(0), self.x)
        run = lambda layer, **given: jax.jit(lambda: layer.apply(parameters, self.x, **given))()
        wanted = run(make(scale=0.25), bias=self.bias(TABLE))
        close(run(make(score=score), score=self.halved), wanted)
        fn = functools.partial(maskattn.flax_attention_fn, score=(score, self.halved))
        close(run(linen.MultiHeadDotProductAttention(4, attention_fn=fn)), wanted)


if __name__ == "__main__":
    absltest.main()
