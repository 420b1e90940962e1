"""Attention over parts of the keys, merged, is attention over all of them."""

import functools

import chex
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from tests import conformance_cases as cases
from tests import mask_twins as twins
from tests import oracle

# The first rows see nothing at all, and the next ones nothing of the later parts.
_CASE = cases.Case(
    20,
    24,
    (2,),
    N=2,
    Dk=8,
    mask=lambda _: twins.causal(),
    data=dict(query_offset=np.array([4, -3])),
)


def _in_parts(arrays, offset):
    arrays, results = dict(arrays), []
    key, value = arrays.pop("key"), arrays.pop("value")
    for first, stop in (0, 7), (7, 7), (7, 24):
        part = dict(arrays, key=key[:, first:stop], value=value[:, first:stop])
        data = dict(mask=masks.causal(), query_offset=offset - first)
        results.append(oracle.attend("xla", (), part, data).values())
        arrays.pop("sinks", None)
    return dict(zip(("output", "lse"), maskattn.merge_attention(*zip(*results))))


def _both_passes(outputs, lses):
    results, backward = jax.vjp(maskattn.merge_attention, outputs, lses)
    return *results, *backward(jax.tree.map(jnp.ones_like, results))


@pytest.mark.lower_bound
class MergeTest(chex.TestCase):
    @parameterized.parameters((cases.BF16, ()), (cases.F32, ("sinks",)))
    def test_parts_give_the_whole_in_both_passes(self, dtype, learned):
        inputs = _CASE.but(dtype=dtype, learned=learned).inputs()
        fn = functools.partial(_in_parts, offset=inputs.data["query_offset"])
        # A part that holds only a sink is not empty, so a NaN cotangent would reach that sink.
        poisoned = inputs if learned else inputs.poisoned()
        run = jax.jit(functools.partial(oracle.with_gradients, fn))
        oracle.expect(inputs).check(run(poisoned.arrays, poisoned.cotangents))

    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_merging_nothing(self):
        outputs, lses = np.zeros((2, 3, 1, 4), np.float32), np.full((2, 3, 1), -np.inf, np.float32)
        output, lse, d_outputs, d_lses = self.variant(_both_passes)(outputs, lses)
        np.testing.assert_array_equal(lse, -np.inf)
        for x in output, d_outputs, d_lses:
            np.testing.assert_array_equal(x, 0)

    def test_an_empty_part_adds_nothing_whatever_it_holds(self):
        outputs = np.array([[np.nan, np.inf], [3, -5]], np.float32)
        results = _both_passes(outputs, np.array([-np.inf, -1e7], np.float32))
        for got, wanted in zip(results, ([3, -5], -1e7, [[0, 0], [1, 1]], [0, 1]), strict=True):
            np.testing.assert_array_equal(got, wanted)

    def test_a_nan_in_a_part_that_counts_shows(self):
        for outputs, lses in ([[np.nan], [1]], [0.0, 0]), ([[1.0], [1]], [np.nan, -np.inf]):
            self.assertTrue(np.isnan(maskattn.merge_attention(outputs, lses)[0]).all())

    @parameterized.parameters(1e4, -1e4, 1e7, -1e7)
    def test_large_log_sum_exps(self, size):
        lses = np.array([size, size + 1], np.float32)
        output, lse, *gradients = _both_passes(np.eye(2, dtype=np.float32), lses)
        np.testing.assert_allclose(output, np.array([1, np.e]) / (1 + np.e), rtol=1e-6)
        np.testing.assert_allclose(lse, size + np.log(1 + np.e), rtol=2**-23)
        chex.assert_tree_all_finite(gradients)

    @pytest.mark.long
    def test_it_is_associative_and_maps(self):
        rng = np.random.default_rng(0)
        outputs, lses = (rng.normal(size=shape).astype("f") for shape in [(2, 3, 5, 4), (2, 3, 5)])
        lses[0, :, :2] = lses[:, 1, 1:] = -np.inf
        nested = maskattn.merge_attention(*jax.vmap(maskattn.merge_attention)(outputs, lses))
        flat = maskattn.merge_attention(outputs.reshape(6, 5, 4), lses.reshape(6, 5))
        chex.assert_trees_all_close(nested, flat, atol=1e-6)

    @pytest.mark.long
    def test_forward_mode_and_second_derivatives_in_float64(self):
        rng = np.random.default_rng(0)
        hidden = np.array([[0, 0, -np.inf], [0, -np.inf, -np.inf]])

        @jax.jit
        def merged(outputs, lses):
            output, lse = maskattn.merge_attention(outputs, lses + hidden)
            return output, lse[:2]

        with jax.enable_x64():
            arguments = rng.normal(size=(2, 3, 4)), rng.normal(size=(2, 3))
            chex.assert_type(merged(*arguments), [jnp.float64] * 2)
            jax.test_util.check_grads(merged, arguments, order=2)

    @parameterized.parameters((2, 0, 5, 1), (2, 3, 0, 1), (1, 3, 5, 1))
    def test_empty_axes_and_a_single_part(self, *shape):
        outputs, lses = np.full((*shape, 4), 3, np.float16), np.full(shape, 2, np.float32)
        merged = maskattn.merge_attention(outputs, lses)
        chex.assert_trees_all_equal(merged, (outputs[0], lses[0]), strict=True)


if __name__ == "__main__":
    absltest.main()
