"""An argument that would be narrowed warns, and a traced one out of range does as documented."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from tests import kernel_variants

_V = np.array([1, 2, 6], jnp.bfloat16).reshape(1, 3, 1, 1)
_REAL = np.array([[1, 1, 0]])
_IMPLEMENTATIONS = "xla", "reference", kernel_variants.SM90.implementation()


def _means(implementation, queries=3, **options):
    """The mean of the values that each row sees."""
    zeros = np.zeros_like(_V)
    output = maskattn.dot_product_attention(
        zeros[:, :queries], zeros, _V, implementation=implementation, **options
    )
    return output.ravel().astype(jnp.float32)


def _quietly():
    return warnings.catch_warnings(action="error", category=UserWarning)


class NarrowedTest(parameterized.TestCase):
    @parameterized.parameters((masks.padding, _REAL), (masks.lengths, 2))
    def test_one_unnamed_side(self, make, x):
        with self.assertWarnsRegex(UserWarning, "query=x and key=x") as caught:
            mask = make(x)
        self.assertEqual(caught.filename, __file__)
        np.testing.assert_allclose(_means("xla", mask=mask), [3, 3, 0])
        with _quietly():
            make(query=x), make(key=x), make(x, x), make(x, key=x)

    @parameterized.product(implementation=("xla", "reference"), queries=(1, 2))
    def test_function_of_i_without_an_offset(self, implementation, queries):
        causal = masks.from_function(lambda b, h, i, j: j <= i)
        with self.assertWarnsRegex(UserWarning, "from_function.*query_offset=0"):
            got = _means(implementation, queries, mask=causal)
        np.testing.assert_allclose(got, [1, 1.5][:queries])
        with _quietly():
            _means(implementation, queries, mask=causal, query_offset=0)
            _means(implementation, queries, mask=masks.from_function(lambda b, h, i, j: j < 2))

    def test_integers_that_do_not_fit(self):
        for make in (
            lambda x: masks.chunked(2, positions=x),
            lambda x: masks.prefix(2, positions=x),
            lambda x: masks.from_function(lambda b, h, i, j, ids: ids[i] == ids[j], x),
        ):
            with self.assertWarnsRegex(UserWarning, "must fit int32.*4294967296"):
                make(np.array([0, 2**32]))
            with _quietly():
                make(np.array([-1, 2**31 - 1]))

    @parameterized.parameters(*_IMPLEMENTATIONS)
    def test_float8_bias(self, implementation):
        with self.assertRaisesRegex(TypeError, "bias must be bfloat16.*got float8_e4m3fn"):
            _means(implementation, bias=np.zeros((3, 3), jnp.float8_e4m3fn))

    def test_float8_parts_to_merge(self):
        with self.assertRaisesRegex(TypeError, "outputs must have at least 16 bits"):
            maskattn.merge_attention(np.zeros((2, 4), jnp.float8_e4m3fn), np.zeros(2))


class TracedTest(parameterized.TestCase):
    """`input_forms_test` has the lengths, window and chunk sizes, and offsets."""

    @parameterized.parameters(*_IMPLEMENTATIONS)
    def test_scale_out_of_range_gives_nan(self, implementation):
        options = dict(softcap=2.0, query_seq_lengths=2, implementation=implementation)
        run = jax.jit(lambda x: maskattn.dot_product_attention(_V, _V, _V, scale=x, **options))
        for scale in np.inf, -np.inf, np.nan, 3e38:
            got = np.float32(run(np.float32(scale))).ravel()
            np.testing.assert_array_equal(got, [np.nan, np.nan, 0])
        np.testing.assert_array_equal(np.float32(run(np.float32(0))).ravel(), [3, 3, 0])

    @parameterized.parameters("xla", "reference")
    def test_positions_beyond_int32(self, implementation):
        run = lambda x: _means(implementation, mask=masks.prefix(2, positions=x))
        with jax.enable_x64():
            got = jax.jit(run)(np.array([[0, 2**32, -(2**32) + 5]]))
        np.testing.assert_allclose(got, [3.5] * 3)

    @parameterized.parameters("xla", "reference")
    def test_prefix_and_padding(self, implementation):
        @jax.jit
        def run(length, flags):
            by_position = masks.prefix(length, positions=[[-1, 0, 1]])
            options = masks.prefix(length), by_position, masks.padding(key=flags)
            return [_means(implementation, mask=mask)[0] for mask in options]

        np.testing.assert_allclose(run(-5, np.array([[7, -1, 0]])), [0, 1, 1.5])
        np.testing.assert_allclose(run(2**31 - 1, _REAL), [3, 3, 1.5])


if __name__ == "__main__":
    absltest.main()
