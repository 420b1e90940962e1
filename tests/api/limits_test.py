"""Below a stated limit a call works, and above it the error is ours. No long call is run."""

import functools
import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from maskattn._api import call as _call
from maskattn._api import explain
from maskattn._coverage import Grid
from maskattn._problem import masks as _masks
from maskattn._problem import schedule

attend = maskattn.dot_product_attention
_VALUES = np.array([1, 2, 6], np.float32).reshape(1, 3, 1, 1)


def _means(mask, implementation):
    """The mean of the values that each row sees."""
    fn = lambda v, mask: attend(0 * v, 0 * v, v, mask=mask, implementation=implementation)
    return jax.jit(fn)(_VALUES, mask).ravel()


def _lower(implementation, batch, length, make_mask):
    def loss(x, ids):
        return attend(x, x, x, mask=make_mask(ids), implementation=implementation).sum()

    x = jax.ShapeDtypeStruct((batch, length, 1, 64), jnp.bfloat16)
    traced = jax.jit(jax.grad(loss)).trace(x, jax.ShapeDtypeStruct((batch, length), jnp.int32))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


class LargeMaskTest(parameterized.TestCase):
    @parameterized.parameters("xla", "reference")
    def test_a_chain_of_500(self, implementation):
        mask = functools.reduce(operator.or_, [masks.causal()] * 499, masks.prefix(2))
        np.testing.assert_allclose(_means(mask, implementation), [1.5, 1.5, 3], rtol=1e-6)

    @parameterized.parameters(operator.or_, operator.and_)
    def test_a_chain_from_either_end_is_shallow_and_keeps_its_parts(self, join):
        parts = [masks.prefix(n) for n in range(_masks.MAX_PARTS)]
        rightwards = functools.reduce(join, parts)
        leftwards = functools.reduce(lambda a, b: join(b, a), parts[::-1])
        for mask in rightwards, leftwards:
            self.assertEqual(jax.tree.leaves(mask), list(range(_masks.MAX_PARTS)))
            self.assertLessEqual(mask._depth, 20)
            with self.assertRaisesRegex(ValueError, "at most 1024 parts, got 1025.*from_function"):
                join(mask, parts[0])

    def test_2001_complements(self):
        mask = functools.reduce(lambda mask, _: ~mask, range(2001), masks.causal())
        np.testing.assert_allclose(_means(mask, "xla"), [4, 6, 0], rtol=1e-6)

    @parameterized.parameters("xla", "reference")
    def test_the_deepest_mask(self, implementation):
        mask = masks.causal()
        for _ in range(_masks.MAX_DEPTH // 2):
            mask = ~(mask & np.True_)
        np.testing.assert_allclose(_means(mask, implementation), [1, 1.5, 3], rtol=1e-6)
        with self.assertRaisesRegex(ValueError, "at most 200 levels.*got 201"):
            mask & np.True_


class LongSequenceTest(parameterized.TestCase):
    @parameterized.parameters(
        ("xla", 1, 2**29), (maskattn.Pallas("sm90"), 1, 2**23), (maskattn.Pallas("sm90"), 2, 2**22)
    )
    def test_packed_documents_have_a_linear_schedule(self, implementation, batch, length):
        text = _lower(implementation, batch, length, lambda x: masks.causal() & masks.segments(x))
        for tile in 64, 128, 256:
            self.assertNotIn(f"{length // tile}x{length // tile}x", text)

    @parameterized.parameters("xla", maskattn.Pallas("sm90"))
    def test_too_many_tiles_to_list(self, implementation):
        with self.assertRaisesRegex(ValueError, "at most 2147483647 tiles.*Split the batch"):
            _lower(implementation, 1, 2**28, lambda x: masks.causal() | masks.segments(x))

    @parameterized.parameters(True, False)
    def test_ranges_cover_a_conjunction(self, is_sorted):
        rng, grid = np.random.default_rng(0), Grid(48, 64, 4, 8)
        ids = rng.integers(-1, 2, (2, 64))
        ids = np.sort(ids) if is_sorted else ids
        real = np.arange(64) < [[64], [50]] if is_sorted else rng.random((2, 64)) < 0.7
        mask = masks.window(left=40, right=1) & masks.segments(ids[:, 16:], ids)
        mask &= masks.padding(query=real[:, 16:], key=real)
        visible = np.asarray(mask.to_array(48, 64, query_offset=16, batch_shape=(2,)))
        tiles = visible.reshape(2, 1, 12, 4, 8, 8)
        wanted = tiles.any((3, 5)).astype(int) + tiles.all((3, 5))

        @jax.jit
        def run(query, key):
            pattern = _call.check(query, key, key, mask=mask, query_offset=16).compile().pattern
            by_query, by_key, seen = schedule.plan.__wrapped__(pattern, grid)
            joined, _ = schedule.joined.__wrapped__(pattern, grid, (2, 1))
            self.assertIsNone(by_query.order)
            kinds = explain.tile_kinds
            return kinds(by_query, 12), kinds(by_key, 8).mT, kinds(joined, 12), seen

        with mock.patch.object(schedule, "_MOST_LISTED", 0):
            *maps, joined, seen = run(np.zeros((2, 48, 1, 1)), np.zeros((2, 64, 1, 1)))
        np.testing.assert_array_equal(seen, visible.any(2))
        for got in maps if is_sorted else ():
            np.testing.assert_array_equal(got, wanted)
        for got in *maps, joined:  # Partial is always safe.
            self.assertTrue(((got == wanted) | (got == explain.TileKind.PARTIAL)).all())

    @parameterized.parameters(((2**31, 1, 1, 8), "x heads must"), ((2**9, 2**29, 1, 8), "x length"))
    def test_too_many_rows(self, shape, message):
        with self.assertRaisesRegex(ValueError, f"query's batch.*{message}.*at most"):
            jax.eval_shape(attend, *[jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * 3)

    def test_too_many_tiles_to_explain(self):
        x = jax.ShapeDtypeStruct((1, 2**29, 1, 8), jnp.bfloat16)
        with self.assertRaisesRegex(ValueError, "explain can map at most 1073741824 tiles"):
            maskattn.explain(x, x, x, is_causal=True)


if __name__ == "__main__":
    absltest.main()
