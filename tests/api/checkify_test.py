"""Under `checkify`, a traced fault that gives NaN reports the message that it raises when known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.experimental import checkify

import maskattn
from maskattn import KVCache, masks
from tests.sharding_harness import make_mesh, put

X, POOL = np.ones((2, 3, 1, 4), np.float32), np.ones((4, 4, 1, 4), np.float32)
TABLE, LENGTHS = np.array([[0, 1], [2, 3]]), np.array([5, 6])
ALL = np.ones((2, 3), int)


def _attend(**options):
    return maskattn.dot_product_attention(X, X, X, implementation="reference", **options)


def _step(cache, key=X, valid=None, **options):
    return cache.append(key, X, valid=valid).attend(X, implementation="reference", **options)


def _cache(capacity=4, **options):
    return KVCache.create(2, capacity, 1, 4, **options)


def _paged(table=TABLE, lengths=LENGTHS, query=X, **options):
    return maskattn.paged_attention(query, POOL, POOL, table, lengths, **options)


def _appended(table):
    *_, lengths = maskattn.append_to_pages(POOL, POOL, table, [0, 0], X, X)
    return _paged(lengths=lengths)


def _rolled(lengths):
    return _cache(3, window=3).append(X, X).append(X, X).truncate(lengths).attend(X[:, :1])


# A function of one array, a good value for it, and a bad one.
FAULTS = dict(
    full_cache=(lambda n: _step(_cache().append(X, X).truncate(n)), [1, 1], [1, 2]),
    page_out_of_range=(_paged, TABLE, [[0, 1], [2, 7]]),
    cache_scale=(lambda x: _step(_cache(dtype=jnp.int8, key_scale=x)), 1.0, -2.0),
    window=(lambda n: _attend(mask=masks.window(left=n, right=0)), [1, 1], [1, -3]),
    chunk=(lambda n: _attend(mask=masks.chunked(n)), 1, 0),
    length=(lambda n: _attend(key_value_seq_lengths=n), [0, 9], [-1, 2]),
    offset=(lambda n: _attend(is_causal=True, query_offset=n), 0, 2**30 + 1),
    padding=(lambda x: _attend(mask=masks.padding(key=x)), ALL, [[1, 1, 1], [1, 7, 0]]),
    scale=(lambda x: _attend(scale=x), 1.0, np.inf),
    slopes=(lambda x: _attend(alibi_slopes=x), [1.0], [np.nan]),
    rows=(lambda x: maskattn.attention_weights(X, X, rows=x), [2], [3]),
    layers_mask=(lambda x: maskattn.flax_attention_fn(X, X, X, mask=x), [1.0, 1, 0], [0, 0, -8.0]),
    valid=(lambda x: _step(_cache(), valid=x), ALL, [[1, 1, 1], [1, 2, 0]]),
    other_valid=(lambda x: _cache().append(X, X).attend(X, valid=x), ALL, [[1, 1, 1], [0, 1, 1]]),
    int8_nan=(lambda x: _step(_cache(dtype=jnp.int8), x), X, X * [[[1]], [[np.nan]], [[1]]]),
    truncate=(lambda n: _step(_cache().truncate(n)), [0, 0], [0, -1]),
    forgotten=(_rolled, [6, 0], [6, 2]),
    paged_length=(lambda n: _paged(lengths=n), LENGTHS, [5, 9]),
    short_sequence=(lambda n: _paged(lengths=n, valid=ALL), LENGTHS, [5, 2]),
    page_read_twice=(_paged, TABLE, [[0, 1], [2, 2]]),
    page_written_twice=(_appended, TABLE, [[0, 1], [0, 3]]),
    starts=(lambda x: _paged(query=X[0], query_starts=x), [0, 1, 3], [0, 2, 1]),
)
_QUICK = "full_cache", "page_out_of_range", "cache_scale"


class CheckifyTest(parameterized.TestCase):
    @parameterized.parameters(*_QUICK)
    def test_the_message(self, name):
        self.check(*FAULTS[name])

    @parameterized.parameters(*(name for name in FAULTS if name not in _QUICK))
    @pytest.mark.long
    def test_the_other_messages(self, name):
        self.check(*FAULTS[name])

    def check(self, fn, good, bad):
        good, bad = (np.asarray(x, np.asarray(good).dtype) for x in (good, bad))
        with self.assertRaises(ValueError) as raised:
            fn(bad)
        checked = jax.jit(checkify.checkify(fn))
        error, output = checked(good)
        self.assertEqual((error.get(), bool(np.isnan(output).any())), (None, False))
        error, output = checked(bad)
        self.assertTrue(np.isnan(output).any())
        self.assertStartsWith(error.get(), str(raised.exception))

    @pytest.mark.lower_bound
    def test_under_grad_vmap_and_scan(self):
        def loss(x, left):
            mask = masks.window(left=left, right=0)
            return maskattn.dot_product_attention(x, x, x, mask=mask).sum()

        def run(lefts):
            step = lambda _, lefts: (None, jax.vmap(jax.grad(loss), (None, 0))(X, lefts))
            return jax.lax.scan(step, None, lefts)

        error, _ = jax.jit(checkify.checkify(run))(np.array([[1, 1], [1, -4]]))
        self.assertStartsWith(error.get(), "masks.window's left must be at least 0, got -4")

    @pytest.mark.long
    def test_on_a_mesh(self):
        mesh = make_mesh(2, 1)
        with jax.set_mesh(mesh):
            x, valid = put((X, np.array([[1, 1, 1], [1, 2, 0]])), mesh, jax.P("x"))
            append = lambda x, valid: _cache(sharding=jax.P("x")).append(x, x, valid=valid)
            error, _ = jax.jit(checkify.checkify(append))(x, valid)
        self.assertIn("hold only 0 and 1, but holds 2", error.get())

    def test_without_checkify_a_program_has_no_effect_and_no_callback(self):
        """An effect would take every call of the program off `jit`'s fast dispatch path."""
        traced = jax.jit(FAULTS["full_cache"][0]).trace(np.array([1, 1]))
        self.assertIn("maskattn_fault", str(traced.jaxpr))
        self.assertEmpty(traced.jaxpr.effects)
        self.assertNotIn("callback", traced.lower().as_text())


if __name__ == "__main__":
    absltest.main()
