"""`explain`."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks

H100 = maskattn.Pallas("sm90")
_IDS = np.stack([np.arange(512) // 200, np.arange(512) // 256])


def explain(length=512, **options):
    x = jax.ShapeDtypeStruct((2, length, 3, 64), jnp.bfloat16)
    return maskattn.explain(x, x, x, **options)


class ExplainTest(parameterized.TestCase):
    @parameterized.product(
        mask=[
            masks.window(left=150, right=0),
            masks.causal() & masks.segments(_IDS),
            ~masks.chunked(256),
        ],
        implementation=["xla", H100],
    )
    @pytest.mark.long
    def test_tiles_are_those_of_the_dense_mask(self, mask, implementation):
        found = explain(mask=mask, implementation=implementation)
        queries, keys = found.tile_shape
        dense = np.broadcast_to(mask.to_array(512, 512, batch_shape=(2,)), (2, 3, 512, 512))
        rows, columns = np.arange(0, 512, queries), np.arange(0, 512, keys)
        by_tile = lambda op: op.reduceat(op.reduceat(dense, rows, 2), columns, 3)
        wanted = by_tile(np.logical_or).astype(int) + by_tile(np.logical_and)
        np.testing.assert_array_equal(found.tiles, wanted)
        counts = found.empty_tiles, found.partial_tiles, found.full_tiles
        self.assertSequenceEqual(counts, np.bincount(wanted.ravel(), minlength=3).tolist())

    @parameterized.parameters(
        masks.causal(),
        masks.causal() & masks.padding(key=np.arange(500) >= np.array([[130], [0]])),
        masks.window(left=3, right=0) & masks.padding(key=np.arange(500) % 7 == 0),
        masks.dense(np.random.default_rng(0).random((3, 500, 500)) < 0.004),
        masks.lengths(query=np.array([500, 77])),
    )
    @pytest.mark.long
    def test_fully_masked_rows_are_those_of_the_dense_mask(self, mask):
        dense = np.asarray(mask.to_array(500, 500, batch_shape=(2,), num_heads=3))
        wanted = int((~dense.any(-1)).sum())
        found = explain(500, mask=mask)
        self.assertEqual(found.fully_masked_rows, wanted)
        self.assertEndsWith(str(found), f"fully masked rows: {wanted}")

    def test_report_and_map(self):
        found = explain(is_causal=True, implementation=H100)
        self.assertEqual(found.tile_shape, (128, 128))
        self.assertEqual(found.draw(), "+...\n#+..\n##+.\n###+")
        self.assertContainsInOrder(["pallas", "4 x 4", "36 full, 24 partial, 36 empty"], str(found))
        wide = explain(384, is_causal=True, implementation=H100)
        self.assertEqual((wide.tile_shape, wide.draw()), ((192, 128), "++.\n#++"))
        with self.assertRaisesRegex(ValueError, "head must be below 3, got 3"):
            found.draw(head=3)

    def test_a_long_call_takes_no_memory_and_draws_a_coarser_map(self):
        x = jax.ShapeDtypeStruct((4096, 2**15, 64, 128), jnp.bfloat16)
        found = maskattn.explain(x, x, x, is_causal=True, implementation=H100)
        self.assertEqual(found.partial_tiles, 4096 * 64 * 256)
        self.assertEqual(found.draw().splitlines()[2], "##+" + "." * 125)

    def test_says_why(self):
        with jax.default_device(jax.devices("cpu")[0]):
            found = explain()
        self.assertEqual(found.implementation, "xla")
        self.assertIn("not an NVIDIA GPU", found.reason)
        self.assertEqual(explain(implementation="reference").tile_shape, (512, 512))
        self.assertEqual(explain(length=0).tiles.size, 0)

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "causal"):
            explain(causal=True)
        with self.assertRaisesRegex(TypeError, "outside of jit"):
            jax.jit(lambda n: explain(mask=masks.prefix(n)))(3)

    @absltest.skipUnless(importlib.util.find_spec("matplotlib"), "needs matplotlib")
    def test_plot(self):
        from matplotlib import figure

        found = explain(is_causal=True, implementation=H100)
        ax = found.plot(ax=figure.Figure().subplots())
        np.testing.assert_array_equal(ax.images[0].get_array(), found.tiles[0, 0])


if __name__ == "__main__":
    absltest.main()
