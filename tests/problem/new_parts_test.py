"""A new mask or score is one class. Transforms, meshes and caches need not learn of it."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks, scores
from maskattn._base.records import array, record
from maskattn._problem import terms, tile
from maskattn._problem.call_info import Reads
from maskattn._problem.patterns import Pattern
from tests import kernel_variants, padded_runs
from tests.sharding_harness import make_mesh, moved_floats, put, run

_LENGTH, _HEADS, _SIZE = 72, 2, 16


@record
class Wave(scores.Score, terms.Term):
    """Adds `amplitude * sin(score)`."""

    amplitude: jax.Array = array("nts")
    _reads = Reads.NOTHING

    def _term(self, info, dtype):
        return self

    def apply(self, tile, x, factor):
        x, amplitude = x * factor, tile.read(self.amplitude)
        pullback = lambda d: (d * (1 + amplitude * jnp.cos(x)), [lambda: d * jnp.sin(x)])
        return terms.TermResult(x + amplitude * jnp.sin(x), pullback)

    def define(self, scores, i, j):
        return scores + self.amplitude * jnp.sin(scores)


@record
class Cleared(masks.Mask):
    """A query sees the keys whose level is no higher than its own."""

    clearance: jax.Array = array("t")
    level: jax.Array = array("s")
    _reads = Reads.NOTHING

    def _visible(self, info):
        return self.level <= self.clearance

    def _pattern(self, info):
        return _AtMost(self.level, self.clearance)


@record
class _AtMost(Pattern):
    low: jax.Array
    high: jax.Array

    def visible(self, tile):
        return tile.read(self.low) <= tile.read(self.high)


@record
class Early(masks.Mask):
    """A query sees the keys whose position is at most its own `limit`."""

    limit: jax.Array = array("t")
    _reads = Reads.KEY

    def _visible(self, info):
        return info.key_positions() <= self.limit

    def _pattern(self, info):
        return _AtMost(info.key_positions(), self.limit)


@record
class Decay(scores.Score):
    """ALiBi with a slope for each query, and a sign."""

    rate: jax.Array = array("t")
    _reads = Reads.DISTANCE

    def _term(self, info, dtype):
        return _Decay(self.rate)


@record
class _Decay(terms.Term):
    rate: jax.Array

    def apply(self, pairs, x, factor):
        distance = tile.distances(pairs).astype(x.dtype)
        pullback = lambda d: (d, [lambda: -d * distance])
        return terms.TermResult(x * factor - pairs.read(self.rate) * distance, pullback)

    def define(self, scores, i, j):
        return scores - self.rate * (i - j)


def _early(rng):
    limit = rng.integers(0, 8, (padded_runs.BATCH, padded_runs.CAPACITY), np.int32)
    return lambda rows: Early(rows(limit, 1)), lambda p: p.j <= limit[p.b, p.q]


def _cleared(rng):
    query, key = rng.integers(0, 3, (2, padded_runs.BATCH, padded_runs.CAPACITY), np.int32)
    return lambda rows: Cleared(rows(query, 1), key), lambda p: key[p.b, p.k] <= query[p.b, p.q]


def _decay(rng):
    rate = rng.random((padded_runs.BATCH, padded_runs.CAPACITY), np.float32)
    return lambda rows: dict(score=Decay(rows(rate, 1))), lambda p: -rate[p.b, p.q] * (p.i - p.j)


def _with_new_parts(implementation, x, data):
    options = dict(score=Wave(x["amplitude"]), is_causal=True, implementation=implementation)
    mask = Cleared(data["clearance"], data["level"])
    return maskattn.dot_product_attention(x["query"], x["key"], x["value"], mask=mask, **options)


def _plain(x, data):
    scores = jnp.einsum("btnd,bsnd->bnts", x["query"], x["key"], precision="highest") / _SIZE**0.5
    scores += x["amplitude"] * jnp.sin(scores)
    visible = (data["level"] <= data["clearance"].mT) & np.tri(_LENGTH, dtype=bool)
    weights = jax.nn.softmax(scores, where=visible)
    return jnp.einsum("bnts,bsnd->btnd", weights, x["value"], precision="highest")


def _arguments(*members):
    """Only the queries, the amplitudes and the levels have an axis for the `members`."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    levels = lambda *shape: rng.integers(0, 4, shape, np.int32)
    key, value = normal(2, 1, _LENGTH, _HEADS, _SIZE)
    query, amplitude = normal(*members, *key.shape), normal(*members, 1, _HEADS, 1, _LENGTH) / 2
    data = dict(clearance=levels(1, _LENGTH), level=levels(*members, 1, _LENGTH))
    return dict(query=query, key=key, value=value, amplitude=amplitude), data


def _mapped(attend):
    x = dict(query=0, key=None, value=None, amplitude=0)
    return jax.vmap(attend, (x, dict(clearance=None, level=0)))


def _both_passes(attend, x, data):
    output, backward = jax.vjp(lambda x: attend(x, data), x)
    return output, backward(jnp.cos(jnp.arange(output.size, dtype=float)).reshape(output.shape))


class NewPartsTest(parameterized.TestCase):
    @pytest.mark.long
    def test_a_padded_paged_step(self):
        self.check_padded("pages")

    @parameterized.parameters("dense", "rolling", "nnx", "linen_rolling", "nnx_memory")
    @pytest.mark.long
    def test_other_padded_steps(self, store):
        self.check_padded(store)

    def check_padded(self, store):
        rng = np.random.default_rng(1)
        padded_runs.Run(store, [_early, _cleared], [_decay], rng).check(jax.jit)

    def test_one_that_does_not_declare_itself_raises(self):
        @record
        class NoAxes(Early):
            limit: jax.Array

        @record
        class NoReads(scores.Score):
            def _term(self, info, dtype):
                return terms.SoftCap(1.0)

        x = np.zeros((1, 2, 1, 1), np.float32)
        cache = maskattn.KVCache.create(1, 4, 1, 1).append(x, x)
        for attend in (
            cache.attend,
            lambda q, **call: maskattn.dot_product_attention(q, x, x, **call),
        ):
            with self.assertRaisesRegex(TypeError, "NoAxes's limit must declare its axes"):
                attend(x, mask=NoAxes(np.zeros((1, 2), np.int32)))
            with self.assertRaisesRegex(TypeError, "NoReads must declare which positions it reads"):
                attend(x, score=NoReads())

    def check_vmap(self, implementation, tolerance):
        attend = functools.partial(_with_new_parts, implementation)
        got, wanted = (
            jax.jit(functools.partial(_both_passes, _mapped(fn)))(*_arguments(2))
            for fn in (attend, _plain)
        )
        chex.assert_trees_all_close(got, wanted, atol=tolerance)

    def test_gradient_of_vmap(self):
        self.check_vmap("xla", 2e-5)

    @parameterized.parameters(kernel_variants.SM90, kernel_variants.MMA_TMA)
    @pytest.mark.long
    def test_gradient_of_vmap_on_the_kernels(self, variant):
        self.check_vmap(variant.implementation(), 2e-3)  # Their products have 14 bits.

    @pytest.mark.long
    def test_gradient_of_a_ring_with_sharded_heads(self):
        mesh, (x, data) = make_mesh(2, 2, "auto"), _arguments()
        split = {n: put(x[n], mesh, jax.P(None, "y", "x")) for n in ("query", "key", "value")}
        attend = functools.partial(_with_new_parts, "xla")
        got, sent = run(functools.partial(_both_passes, attend), mesh, x | split, data)
        self.assertIn("collective-permute", moved_floats(sent))
        wanted = jax.jit(functools.partial(_both_passes, _plain))(x, data)
        chex.assert_trees_all_close(jax.device_get(got), wanted, atol=2e-5)


if __name__ == "__main__":
    absltest.main()
