"""`maskattn.rotary`, against complex multiplication in float64."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from tests import sharding_harness

FREQUENCIES = 100.0 ** -(np.arange(3) / 3)


def _expected(x, positions, interleaved, gain):
    x = np.array(x, np.float64)
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if interleaved else (slice(3), slice(3, 6))
    turn = gain * np.exp(1j * np.asarray(positions)[..., None, None] * FREQUENCIES)
    turned = (x[..., first] + 1j * x[..., second]) * turn
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


class RotaryTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters((False, 6, 1.0), (True, 6, 1.0), (False, 9, 1.5), (True, 9, 1.5))
    def test_rotates_the_first_features(self, interleaved, size, gain):
        x = np.random.default_rng(0).normal(size=(2, 5, 3, size)).astype(np.float32)
        rope = self.variant(maskattn.rotary(FREQUENCIES, interleaved=interleaved, gain=gain))
        for positions in np.arange(10).reshape(2, 5), np.arange(5) - 1.5:
            with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
                got = rope(x, positions)
            np.testing.assert_allclose(got, _expected(x, positions, interleaved, gain), atol=2e-6)

    def test_half_precision_is_rounded_once_and_float64_never(self):
        x = np.random.default_rng(0).normal(size=(2, 1, 6))
        rope, positions = maskattn.rotary(FREQUENCIES), np.array([1001, 4097])
        half = jnp.asarray(x, jnp.bfloat16)
        wide = rope(half.astype(jnp.float32), positions)
        chex.assert_trees_all_equal(rope(half, positions), wide.astype(jnp.bfloat16), strict=True)
        with jax.enable_x64():
            got = rope(x, positions)
        np.testing.assert_allclose(got, _expected(x, positions, False, 1), atol=1e-11, rtol=0)

    def test_explicit_mesh_axes_move_nothing(self):
        mesh, spec = sharding_harness.make_mesh(2, 2), jax.P("x", None, "y")
        x, positions = np.ones((2, 5, 2, 8), np.float32), np.arange(10).reshape(2, 5)
        placed = sharding_harness.put((x, positions), mesh, spec)
        got, sent = sharding_harness.run(maskattn.rotary(FREQUENCIES), mesh, *placed)
        np.testing.assert_allclose(got, _expected(x, positions, False, 1), atol=2e-6)
        self.assertEmpty(sent)

    def test_is_a_value_outside_the_state(self):
        rope, same = maskattn.rotary([1, 0.5]), maskattn.rotary(jnp.array([1, 0.5]))
        self.assertLen({rope, same, pickle.loads(pickle.dumps(rope))}, 1)
        others = maskattn.rotary([1, 0.5], gain=2), maskattn.rotary([1, 0.5], interleaved=True)
        self.assertLen({rope, maskattn.rotary([1, 0.25]), *others}, 4)

        layer = lambda rope: maskattn.MultiHeadAttention(2, 8, rope=rope, rngs=nnx.Rngs(0))
        self.assertEqual(nnx.graphdef(layer(rope)), nnx.graphdef(layer(same)))
        chex.assert_trees_all_equal(nnx.state(layer(rope)), nnx.state(layer(None)))
        self.assertLen({maskattn.linen.SelfAttention(2, rope=r) for r in (rope, same)}, 1)

    def test_refuses_bad_input(self):
        for frequencies in 1.0, [], [[1.0]], [True], [1j], [np.nan]:
            with self.assertRaisesRegex(ValueError, "frequencies must be"):
                maskattn.rotary(frequencies)
        with self.assertRaisesRegex(TypeError, "with NumPy"):
            jax.jit(maskattn.rotary)(FREQUENCIES)
        with self.assertRaisesRegex(ValueError, "gain must be finite"):
            maskattn.rotary(FREQUENCIES, gain=np.inf)
        rope, x = maskattn.rotary(FREQUENCIES), jnp.ones((4, 2, 6))
        with self.assertRaisesRegex(ValueError, "D >= 6"):
            rope(x[..., :5], np.arange(4))
        with self.assertRaisesRegex(ValueError, "several axes"):
            rope(x, np.zeros((4, 3)))
        with self.assertRaisesRegex(TypeError, "real numbers"):
            rope(x, np.ones(4, bool))


if __name__ == "__main__":
    absltest.main()
