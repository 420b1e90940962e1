"""A bias or score of -2^24 or less is a mask, and any other finite score is a number.

"xla" and the reference are held to rule 7 with no further allowance. A kernel may give NaN instead.
"""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from maskattn import masks, scores
from tests import kernel_variants, oracle, score_twins, sharding_harness
from tests.conformance_cases import BF16, F16, F32, F64, Case
from tests.tiers import FAMILIES

pytestmark = pytest.mark.optimised  # Fused multiply-adds are what used to go wrong.

equal = np.testing.assert_array_equal
BOUND = -(2.0**24)
SIZES = 1e8, 1e9, 1e12, 1e20, 1e30
_NOT_ON_A_GPU = pytest.mark.slow_on_gpu(*FAMILIES)


def _added(score, i, j, entry):
    return score + entry


def _scaled_sum(score, i, j, entry):
    return (score + entry) * 1.3


def floats(x):
    return np.asarray(x).astype(np.float64)


def times(inputs, size):
    return inputs.replace(query=floats(inputs.arrays["query"]) * size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tangents(implementation, options, arrays, tangents, data):
    fn = functools.partial(oracle.attend, implementation, options, data=data)
    return jax.jvp(fn, (arrays,), (tangents,))[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _three_tokens(implementation, form, query, additive):
    """V = [1, 2, 6] and K = 1. Gives the output, and the gradient of V from row 0."""
    as_tokens = lambda x: jnp.asarray(x, jnp.float32).reshape(3, 1, 1)
    if form == "bias":
        given = dict(bias=additive)
    elif form == "relative":
        given = dict(score=scores.relative(additive, left=2))
    else:
        given = dict(score=scores.elementwise(_added, additive))
    attend = functools.partial(maskattn.dot_product_attention, implementation=implementation)
    fn = lambda value: attend(as_tokens(query), as_tokens([1, 1, 1]), value, **given).ravel()
    output, backward = jax.vjp(fn, as_tokens([1, 2, 6]))
    return output, backward(np.float32([1, 0, 0]))[0].ravel()


def right_or_nan(expected, results):
    """Returns the names of the results that have NaN."""
    nans = {name: np.isnan(floats(x)) for name, x in results.items()}
    values = {n: np.where(nans[n], 0, x) for n, x in expected.values.items()}
    cleaned = {n: np.where(nans[n], x.dtype.type(0), x) for n, x in results.items()}
    expected._replace(values=values).check(cleaned)
    return {name for name, x in nans.items() if x.any()}


@pytest.mark.conformance
class _Suite(parameterized.TestCase):
    __test__ = False
    implementation: str | maskattn.Pallas

    def __init_subclass__(cls):
        cls.__test__ = not cls.__name__.startswith("_")

    @property
    def is_kernel(self):
        return isinstance(self.implementation, maskattn.Pallas)

    def check(self, inputs, *, tangents=None, may_be_nan=False):
        """Both passes, or forward mode along `tangents`."""
        if tangents is None:
            expected = oracle.expect(inputs, tf32=self.is_kernel)
            results = oracle.run(self.implementation, inputs)
        else:
            expected, options = oracle.expect_tangents(inputs, tangents), inputs.options.items()
            results = _tangents(
                self.implementation, tuple(options), inputs.arrays, tangents, inputs.data
            )
        nans = right_or_nan(expected, jax.device_get(results))
        if not (may_be_nan and self.is_kernel):
            self.assertEmpty(nans)
        return results

    def three_tokens(self, form, additive, query=0.0):
        return _three_tokens(self.implementation, form, np.full(3, query), additive)

    @pytest.mark.slow_on("mma")
    def test_left_padding_as_a_bias(self):
        shown = np.tri(3, dtype=bool) & [False, True, True]
        for entry, query in (-1e9, 0), (BOUND, 0), (-1e9, 4096), (-1e30, -4096):
            bias = np.where(shown, 0, entry).astype(F32)
            output, d_value = self.three_tokens("bias", bias, query)
            equal(output, [0, 2, 4])
            equal(d_value, 0)

    @parameterized.parameters((BF16, -1e9), (F16, -32752), (F64, -1e9), (F64, -1e300))
    @pytest.mark.long
    @pytest.mark.slow_on("reference", *FAMILIES)
    def test_a_bias_of_another_dtype(self, dtype, entry):
        bias = np.where(np.tri(3, dtype=bool) & [False, True, True], 0, entry).astype(dtype)
        with jax.enable_x64(dtype == F64):
            equal(self.three_tokens("bias", bias)[0], [0, 2, 4])

    @parameterized.parameters("bias", "score")
    @pytest.mark.long
    @pytest.mark.slow_on("mma")
    @_NOT_ON_A_GPU
    def test_the_bound_is_sharp(self, form):
        additive = np.float32([[BOUND] * 3, [BOUND, -1e4, -1e4], [BOUND, BOUND + 1, BOUND]])
        output = np.asarray(self.three_tokens(form, additive)[0])
        equal(output, [0, 4, np.nan if self.is_kernel and form == "score" else 2])

    @parameterized.parameters(
        ("bias", np.float32([-1e9, 0, 0]), [4, 4, 4]),
        ("relative", np.float32([0, 0, -1e9]), [0, 1, 1.5]),
        ("relative", np.float16([0, 0, -65504]), [0, 1, 1.5]),
    )
    @pytest.mark.long
    @pytest.mark.slow_on("mma")
    @_NOT_ON_A_GPU
    def test_an_additive_mask_hides_whatever_the_logit(self, form, additive, wanted):
        """Nor does a visible pair turn hidden because `q . k` is very negative."""
        equal(self.three_tokens(form, additive)[0], wanted)
        for query in 2e9, -2e9:
            output, huge = self.three_tokens(form, additive, query)[0], np.not_equal(wanted, 0)
            equal(output, np.where(huge & self.is_kernel, np.nan, wanted))

    @parameterized.parameters("bias", "score", "scaled score")
    @pytest.mark.long
    @pytest.mark.slow_on("reference", "mma")
    @_NOT_ON_A_GPU
    def test_padded_rows_give_the_boolean_masks_gradients(self, form):
        shown = np.tri(128, dtype=bool) & (np.arange(128) >= 8)
        additive = lambda _: np.where(shown, 0, -1e9).astype(F32)
        case = Case(128, 128, Dk=16, bias=additive)
        if form != "bias":
            twin = score_twins.elementwise(_added if form == "score" else _scaled_sum, "added")
            case = case.but(
                bias=None, score_arrays=dict(added=additive), options={"score": (twin,)}
            )
        inputs = case.inputs()
        equal(inputs.visible[0, 0], shown)
        equal(self.check(inputs)["output"][:, :8], 0)
        self.check(
            inputs,
            tangents=case.inputs(1).arrays
            | dict.fromkeys(inputs.arrays.keys() & {"bias", "added"}, np.ones((128, 128), F32)),
        )

    @pytest.mark.long
    @_NOT_ON_A_GPU
    def test_split_keys_under_a_score_that_masks(self):
        """One sequence sees nothing, one only its last split, and one everything."""
        additive = np.where(np.arange(600) >= np.reshape([600, 590, 0], (3, 1, 1, 1)), 0, -1e9)
        case = Case(1, 600, (3,), N=2, Dk=16, learned=("sinks",))
        twin = score_twins.elementwise(_added, "added")
        case = case.but(score_arrays=dict(added=lambda _: additive), options={"score": (twin,)})
        equal(self.check(case.inputs())["output"][0], 0)

    @_NOT_ON_A_GPU
    def test_huge_queries(self):
        inputs = Case(64, 64, Dk=128, dtype=F32, lse=False).inputs().replace(output=1)
        for size in SIZES:
            d_value = self.check(times(inputs, size), may_be_nan=True)["value"]
            equal(d_value[..., 0].sum(), np.nan if self.is_kernel else 64)

    @parameterized.named_parameters(
        ("tiles", Case(520, 520, Dk=24, dtype=F32, options=dict(is_causal=True))),
        ("sinks", Case(40, 40, N=2, Dk=24, learned=("sinks", "scale"))),
        ("decoding", Case(1, 600, (2,), N=2, Dk=24, dtype=F32, options=dict(scale=-0.3))),
        ("terms", Case(40, 520, Dk=24, dtype=F32, bias=(520,), options=dict(dropout_rate=0.2))),
    )
    @pytest.mark.long
    @pytest.mark.slow_on("reference", *FAMILIES)
    def test_huge_scores_in_every_pass(self, case):
        for size in SIZES:
            inputs = times(case.inputs(), size)
            self.check(inputs, may_be_nan=True)
            self.check(inputs.replace(lse=0), may_be_nan=True)
            self.check(inputs, tangents=case.inputs(1).arrays, may_be_nan=True)

    @pytest.mark.long
    @pytest.mark.slow_on("mma")
    @_NOT_ON_A_GPU
    def test_huge_negative_scores_hide_nothing(self):
        inputs = Case(64, 64, Dk=128, dtype=F32, lse=False).inputs()
        query, key = (np.abs(inputs.arrays[name]) for name in ("query", "key"))
        for size in SIZES:
            found = self.check(inputs.replace(query=-size * query, key=key), may_be_nan=True)
            self.assertTrue(np.all(found["output"] != 0))

    @pytest.mark.long
    @pytest.mark.slow_on("mma")
    @_NOT_ON_A_GPU
    def test_a_coarse_row_without_a_cotangent_spoils_no_gradient(self):
        """-1e6 is a number, and a loss leaves out the rows that it was meant to empty."""
        bias = np.where(np.arange(3)[:, None] == 2, -1e6, np.zeros((3, 3))).astype(F32)
        np.testing.assert_allclose(self.three_tokens("bias", bias)[1], 1 / 3, rtol=2**-12)

    @parameterized.parameters(False, True)
    @pytest.mark.long
    @pytest.mark.slow_on("reference", "mma")
    @_NOT_ON_A_GPU
    def test_a_ring(self, has_ties):
        """With ties, each device's share of a row is known only from the low part of its lse."""
        if self.implementation == "reference":
            self.skipTest("The reference has no ring.")
        case = Case(12, 12, Dk=24, dtype=F32, learned=("sinks",), options=dict(is_causal=True))
        inputs, mesh = times(case.inputs(), 1e9), sharding_harness.make_mesh(1, 2)
        if has_ties:
            inputs = inputs.replace(query=2.0**18, key=np.eye(24)[0] * 64, lse=0)
        put = lambda x: sharding_harness.put(x, mesh, (None, "y"))
        with jax.set_mesh(mesh):
            placed = dataclasses.replace(
                inputs, arrays=put(inputs.arrays), cotangents=put(inputs.cotangents)
            )
            results = oracle.run(self.implementation, placed)
        nans = right_or_nan(oracle.expect(inputs), results)
        self.assertEqual(bool(nans), self.is_kernel)


@pytest.mark.reference
class ReferenceTest(_Suite):
    implementation = "reference"


@pytest.mark.xla
class XlaTest(_Suite):
    implementation = "xla"


class _Kernels(_Suite):
    kernels: kernel_variants.Variant

    def setUp(self):
        super().setUp()
        self.implementation = self.kernels.implementation()


@pytest.mark.gpu
@pytest.mark.wgmma
class Sm90Test(_Kernels):
    kernels = kernel_variants.SM90


@pytest.mark.gpu
@pytest.mark.tcgen05
@pytest.mark.slow
class Sm100Test(_Kernels):
    kernels = kernel_variants.SM100


@pytest.mark.gpu
@pytest.mark.mma
class MmaTest(_Kernels):
    kernels = kernel_variants.MMA_CP_ASYNC


class OtherEntriesTest(chex.TestCase):
    @pytest.mark.long
    def test_merge_attention_of_huge_scores(self):
        def in_halves(arrays):
            halves = (
                arrays | {name: arrays[name][:, keys] for name in ("key", "value")}
                for keys in (slice(0, 9), slice(9, None))
            )
            parts = (oracle.attend("xla", (), half, {}).values() for half in halves)
            return dict(output=maskattn.merge_attention(*zip(*parts))[0])

        case = Case(16, 16, Dk=24, dtype=F32, lse=False)
        run = jax.jit(functools.partial(oracle.with_gradients, in_halves))
        for size in SIZES:
            inputs = times(case.inputs(), size)
            oracle.expect(inputs).check(run(inputs.arrays, inputs.cotangents))

    @chex.variants(with_jit=True, without_jit=True)
    @pytest.mark.long
    def test_a_layers_bias_is_its_mask(self):
        layer = maskattn.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        x = np.random.default_rng(0).normal(size=(1, 5, 8)).astype(F32)
        real = np.arange(5) >= 2
        by_bias = self.variant(lambda bias: layer(x, bias=bias))
        chex.assert_trees_all_close(
            by_bias(np.where(np.tri(5) * real, 0, -1e9).astype(F32)),
            layer(x, mask=masks.causal() & masks.padding(key=real)),
            atol=1e-6,
        )


if __name__ == "__main__":
    absltest.main()
