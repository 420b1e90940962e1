"""The ordinary forms that arguments come in all give the clean result."""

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
from tests import kernel_variants, oracle
from tests import mask_twins as twins

_SMALL = cases.Case(6, 6, (2,), N=2, Dk=8, dtype=cases.F32)
_ARRAYS = _SMALL.inputs().arrays
_FLAGS = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 1, 0]])
_IDS = np.array([[3, 3, 0, 0, 3, 1], [2, 2, 2, 2, 1, 1]])
_INTEGER_TYPES = np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64

attend = functools.partial(maskattn.dot_product_attention, **_ARRAYS, implementation="xla")


def _everything(lengths, flags, ids):
    local = masks.window(left=lengths, right=lengths[0]) & masks.chunked(lengths, positions=ids)
    mask = masks.padding(key=flags) & (masks.segments(ids) | local | masks.prefix(lengths[1]))
    return dict(mask=mask, query_seq_lengths=lengths, query_offset=lengths)


class FormsTest(parameterized.TestCase):
    @pytest.mark.long
    def test_integers_of_any_type_on_the_host_or_traced(self):
        arrays = np.array([5, 2]), _FLAGS, _IDS
        traced = jax.jit(lambda *xs: _everything(*xs))
        run = jax.jit(lambda arguments: attend(**arguments))
        wanted = run(_everything(*(x.astype(np.int32) for x in arrays)))
        np.testing.assert_array_equal(run(_everything(*(x.tolist() for x in arrays))), wanted)
        for dtype in _INTEGER_TYPES:
            for build in _everything, traced:
                got = run(build(*(x.astype(dtype) for x in arrays)))
                np.testing.assert_array_equal(got, wanted, str(dtype))

    def test_lists_numpy_scalars_and_device_arrays(self):
        wanted = attend(scale=0.5, softcap=2.0, is_causal=True, local_window_size=(2, 2))
        lists = {name: x.tolist() for name, x in _ARRAYS.items()}
        on_device = jax.device_put(_ARRAYS)
        for arguments in (
            dict(lists, scale=np.float16(0.5), softcap=2, is_causal=1, local_window_size=[2, 2]),
            dict(scale=np.array(0.5), softcap=np.int64(2), is_causal=np.True_, local_window_size=2),
            dict(
                on_device,
                scale=jnp.array(0.5),
                softcap=jnp.array(2.0),
                is_causal=jnp.array(True),
                local_window_size=jnp.array([2, 2]),
            ),
        ):
            np.testing.assert_allclose(attend(**arguments), wanted, atol=1e-6)

    def test_both_kinds_of_key_give_one_pattern(self):
        drop = lambda rng: attend(dropout_rate=0.5, dropout_rng=rng)
        wanted = drop(jax.random.key(3))
        np.testing.assert_array_equal(drop(jax.random.PRNGKey(3)), wanted)
        np.testing.assert_array_equal(drop(np.asarray(jax.random.PRNGKey(3))), wanted)
        for other in jax.random.key(4), jax.random.key(3, impl="rbg"):
            self.assertFalse(np.array_equal(drop(other), wanted))

    def test_a_float64_bias_that_jax_narrows_still_hides_and_two_masks_add_up(self):
        wanted = attend(is_causal=True)
        hidden = 1 - np.tri(6, dtype=np.float32)
        lowest = jnp.asarray(hidden * np.finfo(np.float32).min)
        for bias in hidden.astype(np.float64) * np.finfo(np.float64).min, lowest + lowest:
            np.testing.assert_allclose(attend(bias=bias), wanted, atol=1e-6)

    def test_a_sink_of_minus_infinity_is_no_sink(self):
        inputs = _SMALL.but(learned=("sinks",), mask=lambda _: twins.lengths([0, 6])).inputs()
        inputs = inputs.replace(sinks=[-np.inf, 1])
        # An empty row passes its log-sum-exp's cotangent to a finite sink only.
        inputs = inputs.replace(lse=inputs.cotangents["lse"] * [[[0, 1]], [[1, 1]]])
        expected = oracle.expect(inputs.replace(sinks=[-1e4, 1]))
        for implementation in "xla", "reference":
            results = oracle.run(implementation, inputs)
            np.testing.assert_array_equal(results["lse"][0] == -np.inf, [[True, False]] * 6)
            for name in "output", "query", "sinks":
                np.testing.assert_allclose(results[name], expected.values[name], atol=1e-5)

    @parameterized.parameters("xla", "reference")
    def test_traced_sizes_out_of_range(self, implementation):
        @jax.jit
        def traced(lengths, left, size, offset):
            mask = masks.window(left=left, right=None) & masks.chunked(size)
            arguments = dict(query_seq_lengths=lengths, key_value_seq_lengths=lengths)
            return attend(
                mask=mask, query_offset=offset, implementation=implementation, **arguments
            )

        top, bottom = 2**31 - 1, -(2**31)
        run = lambda *sizes: traced(*map(np.int32, sizes))
        tame = run([6, 0], 6, 6, 0)
        np.testing.assert_array_equal(run([top, 0], top, top, 0), tame)
        np.testing.assert_array_equal(run([7, -1], 6, 6, 0), [tame[0], tame[1] * np.nan])
        for wild in (bottom, 3, 0), (-1, 3, 0), (2, 0, 0), (2, 3, top), (2, 3, bottom):
            self.assertTrue(np.isnan(run([6, 6], *wild)).all(), wild)


def _every_feature(batch, queries, keys, dtype):
    def mask(_):
        ids = (np.zeros((*batch, n), int) for n in (queries, keys))
        array = twins.dense(np.ones((queries, keys), bool))
        function = twins.from_function(lambda b, h, i, j: i + j > b)
        return twins.chunked(4) & twins.segments(*ids) & array | function & twins.causal()

    sizes = dict(T=queries, S=keys, batch=batch, dtype=dtype, bias=(*batch, 1, queries, keys))
    return cases.LAYER.but(**sizes, Dv=24, mask=mask, data=dict(query_offset=1))


@pytest.mark.lower_bound
class NothingToDoTest(parameterized.TestCase):
    @parameterized.parameters(((0,), 3, 5), ((2, 0), 3, 5), ((2,), 0, 5), ((2,), 3, 0), ((), 0, 0))
    @pytest.mark.long
    def test_empty_axes(self, batch, queries, keys):
        inputs = _every_feature(batch, queries, keys, cases.BF16).inputs()
        for implementation in "xla", maskattn.Pallas("sm90", interpret=True):
            results = oracle.run(implementation, inputs)
            chex.assert_trees_all_equal_shapes_and_dtypes(
                results, inputs.arrays | inputs.cotangents
            )
            np.testing.assert_array_equal(results.pop("lse") - inputs.arrays["sinks"], 0)
            through_lse = inputs.cotangents["lse"].reshape(-1, 2).sum(0)
            np.testing.assert_allclose(results.pop("sinks"), through_lse, atol=1e-6)
            self.assertFalse(any(x.any() for x in results.values()))

    def test_no_keys_and_no_sinks(self):
        nothing = np.zeros((2, 0, 1, 8), np.float32)
        output, lse = attend(key=nothing, value=nothing, return_residual=True)
        np.testing.assert_array_equal(output, np.zeros((2, 6, 2, 8)))
        np.testing.assert_array_equal(lse, np.full((2, 6, 2), -np.inf))

    def test_vmap_over_nothing(self):
        loss = lambda key, scale: attend(key=key, scale=scale, is_causal=True).sum()
        keys, scales = np.zeros((0, 2, 6, 1, 8), np.float32), np.zeros(0, np.float32)
        results = jax.jit(jax.vmap(jax.grad(loss, (0, 1))))(keys, scales)
        chex.assert_trees_all_equal_shapes(results, (keys, scales))


class SettingsTest(parameterized.TestCase):
    """JAX's global settings."""

    @parameterized.parameters(
        "xla", "reference", kernel_variants.SM90, kernel_variants.MMA_CP_ASYNC
    )
    @pytest.mark.long
    def test_x64_and_strict_ranks_leave_half_precision_as_it_is(self, implementation):
        if isinstance(implementation, kernel_variants.Variant):
            implementation = implementation.implementation()
        inputs, expected = cases.prepared(_SETTINGS_CASE)
        with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
            results = oracle.run(implementation, inputs)
        expected.check(results)

    @pytest.mark.long
    def test_64_bit_ids_and_lengths_are_not_truncated(self):
        ids, lengths = _IDS * 2**32, np.array([2**32, 2**32 + 1])
        wanted = attend(mask=masks.segments(_IDS))
        run = lambda ids, lengths: attend(mask=masks.segments(ids), query_seq_lengths=lengths)
        np.testing.assert_allclose(run(ids, lengths), wanted, atol=1e-6)
        with jax.enable_x64():
            np.testing.assert_allclose(jax.jit(run)(ids, lengths), wanted, atol=1e-6)

    def test_debug_nans_finds_none_in_a_call_with_empty_rows(self):
        mask = masks.causal() & masks.padding(key=_FLAGS)
        with jax.debug_nans():
            gradient = jax.grad(lambda query: attend(query=query, mask=mask).sum())(
                _ARRAYS["query"]
            )
        np.testing.assert_array_equal(gradient[0, :2], 0)

    @pytest.mark.long
    def test_the_reference_has_right_second_derivatives_beside_empty_rows(self):
        mask = masks.causal() & masks.padding(key=_FLAGS)
        fn = jax.jit(lambda arrays: attend(**arrays, mask=mask, implementation="reference"))
        with jax.enable_x64():
            arrays = _SMALL.but(dtype=cases.F64, bias=(6, 6), learned=("scale",)).inputs().arrays
            jax.test_util.check_grads(fn, (arrays,), order=2)


_SETTINGS_CASE = _every_feature((2,), 72, 264, cases.BF16)

if __name__ == "__main__":
    absltest.main()
