"""Below a stated limit a call works, and above it the error is ours. No long call is run."""

import functools
import operator
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from maskattn._api.explain import TileKind, tile_kinds
from maskattn._problem import masks as _masks
from maskattn._problem import schedule
from tests import calls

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


def _in_groups(kinds, listed):
    """Neighbouring tiles share a kind, which is partial unless they are alike."""
    columns = kinds.shape[-1]
    size = -(-columns // listed)
    groups = np.pad(kinds, [(0, 0)] * 3 + [(0, -columns % size)])
    groups = groups.reshape(*kinds.shape[:-1], -1, size)
    shared = np.where(groups.min(-1) == groups.max(-1), groups[..., 0], TileKind.PARTIAL)
    return shared.repeat(size, -1)[..., :columns]


class LargeMaskTest(parameterized.TestCase):
    @parameterized.parameters("xla", "reference")
    def test_a_chain_of_500(self, implementation):
        mask = functools.reduce(operator.or_, [masks.causal()] * 499, masks.prefix(2))
        np.testing.assert_allclose(_means(mask, implementation), [1.5, 1.5, 3], rtol=1e-6)

    @parameterized.parameters(operator.or_, operator.and_)
    def test_a_chain_from_either_end_is_shallow_and_keeps_its_parts(self, join):
        parts = [masks.prefix(n) for n in range(_masks.MAX_LEAVES)]
        rightwards = functools.reduce(join, parts)
        leftwards = functools.reduce(lambda a, b: join(b, a), parts[::-1])
        for mask in rightwards, leftwards:
            self.assertEqual(jax.tree.leaves(mask), list(range(_masks.MAX_LEAVES)))
            self.assertLessEqual(mask._depth, 20)
            with self.assertRaisesRegex(ValueError, "at most 1024 leaves, got 1025.*from_function"):
                join(mask, parts[0])

    def test_2001_complements(self):
        mask = functools.reduce(lambda mask, _: ~mask, range(2001), masks.causal())
        np.testing.assert_allclose(_means(mask, "xla"), [4, 6, 0], rtol=1e-6)

    @parameterized.parameters("xla", "reference")
    @pytest.mark.long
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
    @pytest.mark.long
    def test_packed_documents_have_a_linear_schedule(self, implementation, batch, length):
        text = _lower(implementation, batch, length, lambda x: masks.causal() & masks.segments(x))
        for tile in 64, 128, 256:
            self.assertNotIn(f"{length // tile}x{length // tile}x", text)

    @parameterized.parameters("xla", maskattn.Pallas("sm90"))
    @pytest.mark.long
    def test_a_union_of_over_2_to_the_31_tiles_has_a_linear_schedule(self, implementation):
        text = _lower(implementation, 1, 2**26, lambda x: masks.causal() | masks.segments(x))
        for tile in 64, 128, 256:
            self.assertNotIn(f"{2**26 // tile}x{2**26 // tile}x", text)

    @parameterized.parameters((True, 512), (True, 3), (False, 5))
    @pytest.mark.long
    def test_a_table_made_in_passes_and_listed_in_groups(self, is_sorted, listed):
        """12 x 8 tiles. The last pass overlaps the one before, and the last group is short."""
        rng = np.random.default_rng(0)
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
            problem = calls.check(query, key, key, mask=mask, query_offset=16).compile()
            problem = problem.tiled(problem.grid(4, 8))
            table, seen = schedule.plan(problem.pattern, problem.coordinates)
            self.assertLessEqual(table.rows.shape[-1], schedule._HEADER + listed)
            with mock.patch.object(schedule, "plan", functools.partial(schedule.plan, box=(2, 1))):
                joined = tile_kinds(problem)
            return tile_kinds(problem), tile_kinds(problem, key_major=True), joined, seen

        limits = dict(_MAX_BITMAP_TILES=0, _MAX_ENTRIES=listed, _TILES_PER_PASS=80)
        with mock.patch.multiple(schedule, plan=schedule.plan.__wrapped__, **limits):
            results = run(np.zeros((2, 48, 1, 1)), np.zeros((2, 64, 1, 1)))
        by_query, by_key, joined, seen = jax.device_get(results)
        np.testing.assert_array_equal(seen[:, :, 0], visible.any(2))
        for got, exact in (by_query, wanted), (by_key, wanted.mT):
            fits = np.count_nonzero(exact, axis=-1) <= listed
            np.testing.assert_array_equal(got[fits], exact[fits])
            np.testing.assert_array_equal(got[~fits], _in_groups(exact, listed)[~fits])
        self.assertTrue(((joined == wanted) | (joined == TileKind.PARTIAL)).all())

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
