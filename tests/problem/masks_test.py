"""What each mask means, and that random compositions mean the same on every path."""

import dataclasses
import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from maskattn._backends import xla_steps
from tests import conformance_cases as cases
from tests import kernel_variants, oracle, random_masks

_TOP = cases.INT32_MAX
_POSITIONS = [0, 1, 2, 0]


def picture(mask, queries=4, keys=4, **options):
    """Rows of 0s and 1s, with a space between them."""
    rows = np.asarray(mask.to_array(queries, keys, **options)).reshape(-1, keys)
    return " ".join("".join(str(int(x)) for x in row) for row in rows)


@pytest.mark.lower_bound
class MeaningTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("causal", masks.causal(), "1000 1100 1110 1111"),
        ("window", masks.window(left=1, right=2), "1110 1111 0111 0011"),
        ("diagonal", masks.window(left=0, right=0), "1000 0100 0010 0001"),
        ("open_window", masks.window(left=1, right=None), "1111 1111 0111 0011"),
        ("largest_window", masks.window(left=_TOP, right=2**40), "1111 1111 1111 1111"),
        ("chunked", masks.chunked(3), "1110 1110 1110 0001"),
        ("chunked_positions", masks.chunked(2, positions=_POSITIONS), "1101 1101 0010 1101"),
        ("prefix", masks.prefix(2), "1100 1100 1100 1100"),
        ("prefix_positions", masks.prefix(1, positions=_POSITIONS), "1001 1001 1001 1001"),
        ("lengths", masks.lengths(query=3, key=2), "1100 1100 1100 0000"),
        ("padding", masks.padding(query=[0, 1, 1, 1], key=[1, 0, 1, 0]), "0000 1010 1010 1010"),
        ("segments", masks.segments([5, 0, 5, -1]), "1010 0100 1010 0000"),
        ("two_segments", masks.segments([1, 2, -2, 0], [2, 1, -2, 1]), "0101 1000 0000 0000"),
        ("wide_ids", masks.segments([1, 2**32 + 1, -(2**40), 1]), "1001 0100 0000 1001"),
        ("mixed_ids", masks.segments([1, 0, -1, 1], [2**31, 1, 0, -1]), "0100 0010 0000 0100"),
        ("dense", masks.dense(np.eye(4, k=1, dtype=bool)), "0100 0010 0001 0000"),
        ("function", masks.from_function(lambda b, h, i, j: i + j == 3), "0001 0010 0100 1000"),
        ("prefix_lm", masks.causal() | masks.prefix(2), "1100 1100 1110 1111"),
        ("and_not", masks.causal() & ~masks.chunked(2), "0000 0000 1100 1100"),
    )
    def test_dense_form_and_attention_agree_with_the_picture(self, mask, wanted):
        self.assertEqual(picture(mask), wanted)
        zeros, one_hot = np.zeros((4, 1, 1), np.float32), np.eye(4, dtype=np.float32)[:, None]
        attend = functools.partial(maskattn.dot_product_attention, implementation="xla")
        weights = jax.jit(attend)(zeros, zeros, one_hot, mask=mask)
        self.assertEqual(picture(masks.dense(weights[:, 0] > 0)), wanted)

    def test_the_offset_moves_positions_but_not_slots(self):
        draw = functools.partial(picture, queries=2, query_offset=[2, -1], batch_shape=(2,))
        self.assertEqual(draw(masks.causal()), "1110 1111 0000 1000")
        self.assertEqual(draw(masks.chunked(3)), "1110 0001 0000 1110")
        self.assertEqual(
            draw(masks.from_function(lambda b, h, i, j: i == j)), "0010 0001 0000 1000"
        )
        self.assertEqual(draw(masks.lengths(query=1)), "1111 0000 1111 0000")

    def test_a_function_counts_batch_entries_in_row_major_order(self):
        mask = masks.from_function(lambda b, h, i, j, table: table[b] + h == j, np.arange(6) * 2)
        array = mask.to_array(1, 12, batch_shape=(2, 3), num_heads=2)
        chex.assert_shape(array, (2, 3, 2, 1, 12))
        np.testing.assert_array_equal(array.reshape(12, 12), np.eye(12))

    def test_arrays_join_masks_from_either_side(self):
        for eye in np.eye(4, dtype=bool), jnp.eye(4, dtype=bool):
            for mask in eye & masks.prefix(2), masks.prefix(2) & eye:
                self.assertEqual(picture(mask), "1000 0100 0000 0000")
            for mask in eye | masks.prefix(1), masks.prefix(1) | eye:
                self.assertEqual(picture(mask), "1000 1100 1010 1001")

    def test_new_sizes_and_data_do_not_trace_again(self):
        def build(n):
            local = masks.window(left=n, right=0) & masks.chunked(n + 1) & masks.lengths(key=n + 2)
            return local & masks.segments(np.arange(4) // (n + 2)) | masks.prefix(n)

        chex.clear_trace_counter()
        to_array = jax.jit(chex.assert_max_traces(lambda mask: mask.to_array(4, 4), n=1))
        for n in range(3):
            np.testing.assert_array_equal(to_array(build(n)), build(n).to_array(4, 4))


class _RandomCompositions(parameterized.TestCase):
    def check_xla(self, seed):
        """With tiles of 32, in steps of one tile, or of several whose masks differ."""
        base = (xla_steps.CPU, xla_steps.ACCELERATOR)[seed % 2]
        steps = dataclasses.replace(
            base, max_side=(32, 32), multiple=32, elements=2**13, single_step=(0, 0)
        )
        case = random_masks.case(seed, Dk=8, dtype=cases.F16)
        # A new function, since the patch is no part of `oracle.run`'s cache key.
        run = jax.jit(functools.partial(oracle.both_passes, "xla", ()))
        inputs = case.inputs()
        poisoned = inputs.poisoned()
        with mock.patch.object(xla_steps, "CPU", steps):
            results = run(poisoned.arrays, poisoned.data, poisoned.cotangents)
        oracle.expect(inputs).check(results, case.mask(None).text)

    def check_kernels(self, seed):
        variant = kernel_variants.ALL[seed % len(kernel_variants.ALL)]
        case = random_masks.case(seed, stretch=3, Dk=32)
        inputs = case.inputs()
        results = oracle.run(variant.implementation(), inputs.poisoned())
        oracle.expect(inputs).check(results, case.mask(None).text)


@pytest.mark.long
class RandomCompositionTest(_RandomCompositions):
    @parameterized.parameters(range(8))
    def test_xla(self, seed):
        self.check_xla(seed)

    @parameterized.parameters(range(100, 104))
    def test_kernels(self, seed):
        self.check_kernels(seed)


@pytest.mark.slow
class LongRandomCompositionTest(_RandomCompositions):
    @parameterized.parameters(range(8, 100))
    def test_xla(self, seed):
        self.check_xla(seed)

    @parameterized.parameters(range(104, 200))
    def test_kernels(self, seed):
        self.check_kernels(seed)


if __name__ == "__main__":
    absltest.main()
