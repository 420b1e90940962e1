"""The conformance suite. `conformance_test.py` gives each implementation a subclass of it.

Most laws put new values into a case of the table, and so reuse that case's program.
"""

import dataclasses
import functools

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from pytest import mark

import maskattn
from tests import conformance_cases as cases
from tests import mask_twins as twins
from tests import oracle
from tests.conformance_cases import CASES, LAYER, tiny_mask
from tests.tiers import FAMILIES, each

equal = np.testing.assert_array_equal

_XLA_ONLY = mark.slow_on("reference", *FAMILIES)
_SPOT_CHECK = mark.spot_check_on("tma")


def floats(x):
    return np.asarray(x).astype(np.float64)


class Base(parameterized.TestCase):
    implementation: str | maskattn.Pallas
    # Whether dQ is bit-identical from run to run.
    reproducible = True
    # A multiple of both sides of its tiles.
    tile: int | None = None

    def passes(self, inputs):
        """Both passes, in float64."""
        return jax.tree.map(floats, oracle.run(self.implementation, inputs))

    def conform(self, inputs, expected=None):
        """Checks both passes against the oracle, with NaN and Inf wherever they are harmless."""
        results = oracle.run(self.implementation, inputs.poisoned())
        (expected or oracle.expect(inputs)).check(results)
        return jax.tree.map(floats, results)

    def assert_within_a_rounding(self, actual, desired, dtype):
        tolerance = float(jnp.finfo(dtype).eps) * np.abs(floats(desired)).max()
        np.testing.assert_allclose(
            actual, np.broadcast_to(floats(desired), actual.shape), 0, tolerance
        )

    def check_hidden(self, inputs, split, size):
        """Under a causal mask, K and V of this size from `split` on change no earlier row."""
        key, value = inputs.arrays["key"], inputs.arrays["value"]
        future = (np.arange(key.shape[1]) >= split)[:, None, None]
        huge = lambda x: np.where(future, np.copysign(float(size), floats(x)), x)
        before = self.passes(inputs)
        after = self.passes(inputs.replace(key=huge(key), value=huge(value)))
        before, after = ({n: x[:, :split] for n, x in r.items()} for r in (before, after))
        equal(after["output"], before["output"])
        equal(after["lse"], before["lse"])
        if self.reproducible:
            equal(after["query"], before["query"])
        self.assert_within_a_rounding(after["query"], before["query"], key.dtype)


class Table(Base):
    @each(
        CASES,
        causal_130=[mark.headline, _SPOT_CHECK],
        more_queries_than_keys=[mark.long, mark.reproducible_too],
        padding=[mark.reproducible_too, mark.lower_bound_on("xla", *FAMILIES), _SPOT_CHECK],
        window_softcap_256=[mark.reproducible_too],
        prefix_lm_sinks_scale=[mark.reproducible_too],
        chunked_alibi_offsets=[mark.long, mark.slow_on_gpu("wgmma", "tcgen05")],
        packed_946=[mark.reproducible_too],
        dense_bias=[mark.reproducible_too, mark.lower_bound_on("wgmma", "tcgen05"), _SPOT_CHECK],
        nested_masks_two_batch_axes=[
            mark.long,
            mark.slow_on("cp_async"),
            mark.lower_bound_on("xla"),
        ],
        empty_at_first=[mark.long],
        score_functions=[mark.slow_on("mma")],
        relative_blocks=[
            mark.long,
            mark.slow_on("reference", "mma"),
            mark.lower_bound_on("wgmma", "tcgen05"),
        ],
        function_mask_capped_bias=[mark.long, _XLA_ONLY],
        decode_scores_blocks=[mark.slow_on("xla", "mma")],
        dropout=[
            mark.reproducible_too,
            mark.lower_bound_on("reproducible"),
            mark.spot_check_on("reproducible"),
        ],
        decode_drafts=[mark.reproducible_too, mark.lower_bound_on("wgmma", "tcgen05"), _SPOT_CHECK],
        decode_dense_dropout=[mark.long, mark.slow_on("tma"), mark.slow_on_gpu("wgmma", "tcgen05")],
    )
    def test_case(self, case):
        self.conform(*cases.prepared(case))

    @each(cases.BIAS_CASES, mark.long, _XLA_ONLY)
    def test_bias_gradient(self, case):
        self.conform(*cases.prepared(case))


class ForwardMode(Base):
    def check_tangents(self, case):
        """Tangents too hold NaN and Inf wherever their arrays may."""
        inputs, moved = case.inputs(), case.inputs(seed=1).arrays
        moved = {
            name: np.where(np.abs(floats(x)) < 99, x, x.dtype.type(1)) for name, x in moved.items()
        }
        arrays = inputs.poisoned().arrays
        tangents = inputs.replace(**moved)
        tangents = tangents.replace(
            **{n: np.where(np.isfinite(floats(x)), moved[n], np.nan) for n, x in arrays.items()}
        )

        @jax.jit
        def run(arrays, tangents, data):
            fn = functools.partial(oracle.attend, self.implementation, inputs.options, data=data)
            return jax.jvp(fn, (arrays,), (tangents,))[1]

        oracle.expect_tangents(inputs, moved).check(run(arrays, tangents.arrays, inputs.data))

    @_XLA_ONLY
    @mark.lower_bound_on("xla")
    def test_tangents_of_a_layer(self):
        self.check_tangents(LAYER)

    @each(
        {name: case for name, case in CASES.items() if case.lse},
        mark.slow,
        score_functions=[mark.long, _XLA_ONLY],
    )
    def test_tangents(self, case):
        self.check_tangents(case)


class WideFloats(Base):
    """For the implementations that take them."""

    @each(
        CASES,
        mark.slow,
        causal_130=[mark.long, _XLA_ONLY],
        padding=[_XLA_ONLY],
        prefix_lm_sinks_scale=[mark.long, _XLA_ONLY],
        tiny=[mark.long, _XLA_ONLY],
    )
    def test_in_float32(self, case):
        sums = *case.learned, *case.score_arrays
        draws = [case.but(dtype=cases.F32).inputs(seed) for seed in range(4 if sums else 1)]
        for inputs, expected in zip(draws, oracle.expect_pooled(draws, sums)):
            names = [name for name, x in inputs.arrays.items() if oracle.sums_rows(name, x)]
            for name in names + ["query", "key"] * bool(case.score_arrays):  # No other needs them.
                expected = oracle.with_lse_roundings(inputs, expected, name)
            self.conform(inputs, expected)

    @each(
        CASES,
        mark.slow,
        causal_130=[mark.long, _XLA_ONLY],
        padding=[mark.long, _XLA_ONLY],
        prefix_lm_sinks_scale=[mark.long, _XLA_ONLY],
        nested_masks_two_batch_axes=[mark.slow_on("xla")],
        tiny=[mark.lower_bound_on("reference")],
        decode_drafts=[mark.slow_on("xla")],
    )
    def test_in_float64(self, case):
        """The oracle is no more exact than these results, so the bound is 4096 roundings."""
        with jax.enable_x64():
            inputs = case.but(dtype=cases.F64).inputs()
            if "bias" in inputs.arrays:
                bias = np.where(inputs.hidden_by_bias, -np.inf, floats(inputs.arrays["bias"]))
                inputs.arrays["bias"] = bias
            expected = oracle.expect(inputs)
            size = lambda x: np.abs(x[np.isfinite(x)]).max(initial=1)
            tolerances = {name: 2**-40 * size(x) for name, x in expected.values.items()}
            self.conform(inputs, expected._replace(tolerances=tolerances))


class SplitFloat32(Base):
    """For the kernels, whose float32 is held to plain attention with TF32 products."""

    def conform_to_tf32(self, inputs):
        return self.conform(inputs, oracle.expect(inputs, tf32=True))

    @each(cases.FLOAT32_CASES, mark.slow, causal_192=[], padding=[], decode_drafts=[])
    def test_in_float32(self, case):
        self.conform_to_tf32(case.inputs())

    @parameterized.parameters("causal_192", "decode_unused_cache")
    def test_float32_keeps_its_range(self, name):
        inputs = cases.FLOAT32_CASES[name].inputs()
        given = inputs.arrays | inputs.cotangents
        for factors in (
            dict(query=1e6, key=1e-6, value=1e-9, output=1e-9, lse=1e-18),
            dict(query=1e-25, key=1e25, value=1e30, output=1e-30),
        ):
            self.conform_to_tf32(inputs.replace(**{n: given[n] * x for n, x in factors.items()}))

    @parameterized.parameters(1e30, np.finfo(np.float32).max)
    def test_a_hidden_float32_changes_no_bit(self, huge):
        self.check_hidden(cases.FLOAT32_CASES["causal_192"].inputs(), 100, huge)


class CausalLaws(Base):
    def setUp(self):
        super().setUp()
        self.inputs = CASES["causal_130"].inputs()
        self.value = floats(self.inputs.arrays["value"])

    def weights(self, inputs):
        """`[..., N, T, S]` of a case with one value head a query head, read off one-hot values."""
        keys, size = inputs.arrays["value"].shape[-3::2]
        parts = [
            self.passes(inputs.replace(value=np.eye(keys, size, -first)[:, None]))["output"]
            for first in range(0, keys, size)
        ]
        return np.concatenate(parts, -1)[..., :keys].swapaxes(-2, -3)

    @_SPOT_CHECK
    def test_the_diagonal_is_open_the_last_row_sees_everything_and_the_future_weighs_zero(self):
        weights = self.weights(self.inputs.replace(query=self.inputs.arrays["query"] / 4))
        equal(weights > 0, np.broadcast_to(np.tri(130, dtype=bool), weights.shape))
        equal(np.triu(weights, 1), 0)

    @_SPOT_CHECK
    def test_rows_sum_to_one(self):
        self.assert_within_a_rounding(self.weights(self.inputs).sum(-1), 1, cases.F16)

    @_SPOT_CHECK
    def test_the_first_row_is_the_first_value(self):
        equal(self.passes(self.inputs)["output"][:, 0], self.value[:, 0])

    def test_one_token_passes_through(self):
        inputs = CASES["one_token"].inputs()
        results = self.passes(inputs)
        equal(results["output"], floats(inputs.arrays["value"]))
        equal(results["value"], floats(inputs.cotangents["output"]))

    def test_causal_and_padding_block_their_union(self):
        inputs = CASES["padding"].inputs()
        weights = self.weights(inputs.replace(query=0))
        equal(weights != 0, inputs.allowed)
        self.assertFalse(np.triu(weights, 1).any() or weights[0, ..., :141].any())

    @parameterized.parameters(1, 64, 129)
    @_SPOT_CHECK
    def test_no_gradient_flows_from_the_future(self, split):
        past = (np.arange(130) < split)[:, None]
        output, lse = self.inputs.cotangents.values()
        results = self.passes(self.inputs.replace(output=output * past[..., None], lse=lse * past))
        for name in "query", "key", "value":
            equal(results[name][:, split:], 0, name)
            self.assertTrue(results[name][:, split - 1].any(), name)


class Contract(Base):
    @parameterized.parameters(("causal_192", 100), ("causal_130", 129), ("dropout", 33))
    @mark.reproducible_too
    @mark.spot_check_on("reproducible")
    def test_hidden_keys_and_values_may_hold_any_finite_number(self, name, split):
        self.check_hidden(CASES[name].inputs(), split, jnp.finfo(CASES[name].dtype).max)

    def test_an_empty_row_has_its_sinks_logit_as_log_sum_exp(self):
        inputs = CASES["prefix_lm_sinks_scale"].inputs()
        equal(self.passes(inputs)["lse"][1, 100:] - inputs.arrays["sinks"], 0)

    def test_a_batch_that_sees_nothing_gives_zeros(self):
        nothing = np.zeros((2, 300), bool)
        mask = twins.causal() & twins.padding(~nothing, nothing)
        results = self.conform(CASES["padding"].inputs().masked(mask))
        equal(results.pop("lse"), -np.inf)
        for name, x in results.items():
            equal(x, 0, name)

    @parameterized.parameters("query", "key", "value", "bias")
    def test_a_nan_that_a_row_sees_shows_in_that_row(self, name):
        inputs = CASES["tiny"].inputs().masked(tiny_mask(right=0))
        array = inputs.arrays[name].copy()
        array[(5, 2) if name == "bias" else 5] = np.nan
        results = self.passes(inputs.replace(**{name: array}))
        rows = slice(5, 6 if name in ("query", "bias") else 8)
        self.assertTrue(np.isnan(results["output"][rows]).all())
        self.assertTrue(np.isnan(results["query"][rows]).all())
        self.assertEqual(np.isnan(results["lse"][rows]).all(), name != "value")

    def test_a_nan_in_a_full_tile_or_a_short_querys_keys_is_not_cleaned_away(self):
        for name in "unmasked", "decode_unused_cache":
            inputs = CASES[name].inputs()
            key = inputs.arrays["key"].copy()
            key[:, 7, :, 3] = np.nan
            output = self.passes(inputs.replace(key=key))["output"]
            equal(np.isnan(output).all(-1), inputs.allowed[..., 7].mT, name)

    @parameterized.parameters(-np.inf, np.finfo(np.float32).min, -1e9, -(2.0**24))
    def test_a_row_of_very_negative_bias_is_empty(self, entry):
        inputs = CASES["tiny"].inputs().masked(tiny_mask())
        results = self.conform(inputs.replace(bias=np.where(np.arange(8)[:, None] == 3, entry, 0)))
        equal(results["output"][3], 0)
        equal(results["lse"][3], -np.inf)

    @parameterized.parameters(-1e4, 1 - 2.0**24)
    def test_a_row_of_less_negative_bias_is_an_ordinary_row(self, entry):
        inputs = CASES["tiny"].inputs().masked(tiny_mask()).replace(query=0, bias=entry)
        results = self.passes(inputs)
        mean = floats(inputs.arrays["value"]).mean(0).repeat(2, 0)
        self.assert_within_a_rounding(results["output"], mean, cases.F16)
        self.assert_within_a_rounding(results["lse"], entry + np.log(8), cases.F32)

    @parameterized.parameters(("causal_130", 200, 200), ("causal_192", 936, -936))
    def test_equal_huge_scores_give_the_mean_of_the_visible_values(self, name, query, key):
        inputs = CASES[name].inputs().replace(query=query, key=key)
        value = floats(inputs.arrays["value"])
        mean = value.cumsum(1) / np.arange(1, value.shape[1] + 1)[:, None, None]
        results = self.passes(inputs)
        self.assert_within_a_rounding(results["output"], mean, CASES[name].dtype)
        weights = np.tri(value.shape[1]) / np.arange(1, value.shape[1] + 1)[:, None]
        self.check_large_gradients(inputs, results, weights)

    def check_large_gradients(self, inputs, results, weights):
        """The kernels cannot recompute such `weights [T, S]`, and say so with NaN."""
        if isinstance(self.implementation, maskattn.Pallas):
            equal(results["value"][:, weights[1:].any(0)], np.nan)
            return
        chex.assert_tree_all_finite(results)
        d_output = inputs.cotangents["output"]
        d_value = np.einsum("ts,btnd->bsnd", weights, floats(d_output))
        self.assert_within_a_rounding(results["value"], d_value, d_output.dtype)

    def scaled_to(self, size):
        inputs = CASES["causal_192"].inputs()
        query, key = (floats(inputs.arrays[name])[0, :, 0] for name in ("query", "key"))
        factor = size * 128**0.5 / np.abs(np.tril(query @ key.T)).max()
        return inputs.replace(query=factor * query[:, None])

    def test_scores_of_1e7_pick_the_largest_visible_key(self):
        inputs = self.scaled_to(1e7)
        query, key, value = (floats(x)[0, :, 0] for x in inputs.arrays.values())
        best = np.where(np.tri(192), query @ key.T, -np.inf).argmax(1)
        results = self.passes(inputs)
        self.assert_within_a_rounding(results["output"][0, :, 0], value[best], cases.BF16)
        self.check_large_gradients(inputs, results, np.eye(192)[best])

    def test_scores_of_1e4_have_accurate_gradients(self):
        self.conform(self.scaled_to(1e4))

    def test_a_score_common_to_a_row_changes_nothing(self):
        """Plain bfloat16 attention loses all else beside 8000, so it sets no bound of its own."""
        inputs = CASES["causal_192"].inputs()
        query, key = inputs.arrays["query"].copy(), inputs.arrays["key"].copy()
        query[..., 0] = key[..., 0] = 0
        expected = oracle.expect(inputs.replace(query=query, key=key))
        query[..., 0] = key[..., 0] = 300
        results = self.passes(inputs.replace(query=query, key=key))
        for name in "output", "query", "key", "value":
            features = (x[name][..., 1:] for x in (results, expected.values))
            np.testing.assert_allclose(*features, 0, expected.tolerances[name], err_msg=name)

    @mark.long
    def test_the_backward_pass_repeats_bit_for_bit(self):
        # The interpreter runs its blocks in one fixed order, so more runs would show nothing new.
        repeats = 1 if getattr(self.implementation, "interpret", False) else 29
        if isinstance(self.implementation, maskattn.Pallas):
            self.implementation = dataclasses.replace(self.implementation, reproducible=True)
        inputs, expected = cases.prepared(cases.LONG_SUMS)
        first = self.conform(inputs, expected)
        for _ in range(repeats):
            chex.assert_trees_all_equal(self.passes(inputs), first)

    @mark.reproducible_too
    def test_both_passes_visit_exactly_the_tiles_with_a_visible_pair(self):
        """Each tile has NaN in a feature of its own, and `0 * NaN` marks all tiles that meet it."""
        if self.tile is None:
            self.skipTest("This implementation has no tiles that are smaller than the case.")
        inputs = CASES["packed_946"].inputs()
        firsts = np.arange(0, 946, self.tile)
        marks = np.where(np.arange(946)[:, None, None] // self.tile == np.arange(32), np.nan, 1)
        by_tile = lambda x: np.logical_or.reduceat(x, firsts)
        needed = by_tile(by_tile(inputs.allowed[0, 0]).T).T
        forward = self.passes(inputs.replace(value=marks))["output"]
        backward = self.passes(inputs.replace(output=marks))["value"]
        forward, backward = (
            by_tile(np.isnan(x[0, :, 0, : len(firsts)])) for x in (forward, backward)
        )
        equal(forward, needed)
        equal(backward.T, needed)


class KnownFaults(Base):
    """Small inputs on which other libraries have gone wrong. The table holds the larger ones."""

    def tiny(self, **mask):
        return CASES["tiny"].inputs().masked(tiny_mask(**mask)).replace(bias=0)

    def forward(self, inputs):
        options = tuple(inputs.options.items())
        fn = functools.partial(oracle.attend, self.implementation, options)
        return floats(jax.jit(fn)(inputs.arrays, inputs.data)["output"])

    def test_left_padding_through_two_layers_equals_the_unpadded_run(self):
        def two_layers(x, keys):
            inputs = self.tiny(right=0, keys=keys)
            for _ in range(2):
                inputs = inputs.replace(query=x, key=x[:, ::2], value=x[:, 1::2])
                x = self.passes(inputs)["output"]
            return x

        x = self.tiny().arrays["query"]
        padded = two_layers(x, [0, 0, 0, 1, 1, 1, 1, 1])
        unpadded = two_layers(np.roll(x, -3, 0), [1] * 8)
        equal(padded[:3], 0)
        self.assert_within_a_rounding(padded[3:], unpadded[:5], cases.F16)

    def test_a_hidden_nan_key_leaves_the_one_other_value(self):
        inputs = cases.Case(5, 2, mask=lambda _: twins.padding(key=[True, False])).inputs()
        equal(self.conform(inputs)["output"] - floats(inputs.arrays["value"][:, :1]), 0)

    def test_one_query_needs_an_offset_and_then_sees_all_keys(self):
        case = cases.Case(1, 8, Dk=8, mask=lambda _: twins.causal())
        with self.assertRaisesRegex(ValueError, "query_offset=0.*query_offset=7"):
            self.forward(case.inputs())
        inputs = case.but(data=dict(query_offset=7)).inputs()
        equal(self.forward(inputs.replace(query=0, value=np.eye(8)[:, None])), 1 / 8)

    def test_a_window_includes_both_its_ends(self):
        inputs = self.tiny(left=2, right=0).replace(query=0, value=np.eye(8)[:, None])
        equal(np.flatnonzero(self.conform(inputs)["output"][5, 0]), [3, 4, 5])

    def test_a_segments_first_row_is_its_own_value(self):
        inputs = self.tiny(right=0, ids=[1, 1, 2, 2, 2, 2, 2, 2])
        equal(self.conform(inputs)["output"][2], floats(inputs.arrays["value"][2]).repeat(2, 0))

    def test_neighbouring_query_heads_share_a_key_head(self):
        output = self.passes(self.tiny().replace(query=0, value=[[0], [1]]))["output"]
        equal(output - [[0], [0], [1], [1]], 0)


def _stack(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def _named(inputs):
    return inputs.arrays | inputs.data | inputs.cotangents


@functools.cache
def _members(mapped):
    """Three calls that differ in the `mapped` arguments, or in all, and what each should give."""
    first, *others = members = [LAYER.inputs(seed) for seed in range(3)]
    if mapped is not None:
        members = [first]
        for other in others:
            mixed = {
                field: {n: _named(other)[n] if n in mapped else x for n, x in values.items()}
                for field, values in vars(first).items()
                if isinstance(values, dict)
            }
            allowed = (other if "mask" in mapped else first).allowed
            members.append(oracle.Inputs(**mixed, allowed=allowed))
    return members, [oracle.expect(member) for member in members]


def stacked_arguments(mapped=None):
    """The arrays, data and cotangents of `_members`, and their `in_axes`."""
    members, _ = _members(mapped)
    stacked = _stack([_named(member) for member in members])
    fields = members[0].arrays, members[0].data, members[0].cotangents
    axes = [{n: 0 if mapped is None or n in mapped else None for n in field} for field in fields]
    values = [
        {name: x if axis[name] is None else stacked[name] for name, x in field.items()}
        for field, axis in zip(fields, axes)
    ]
    return values, tuple(axes)


def _count_products(jaxpr):
    products = "dot_general", "wgmma", "mma", "maskattn_interpret"
    own = sum(eqn.primitive.name in products for eqn in jaxpr.eqns)
    return own + sum(map(_count_products, jax.extend.core.subjaxprs(jaxpr)))


class Transforms(Base, chex.TestCase):
    def setUp(self):
        super().setUp()
        self.layer = functools.partial(
            oracle.attend, self.implementation, tuple(LAYER.options.items())
        )

    def check_members(self, results, mapped=None):
        for n, expected in enumerate(_members(mapped)[1]):
            expected.check({name: np.asarray(x)[n] for name, x in results.items()}, f"Member {n}.")

    @chex.variants(with_jit=True, without_jit=True)
    @mark.slow_on("mma")
    def test_grad(self):
        inputs, expected = cases.prepared(CASES["causal_130"])

        @self.variant
        @functools.partial(jax.grad, has_aux=True)
        def gradients(arrays):
            results = oracle.attend(self.implementation, inputs.options.items(), arrays, {})
            return sum((results[n] * x).sum() for n, x in inputs.cotangents.items()), results

        d_arrays, results = gradients(inputs.arrays)
        expected.check(results | d_arrays)

    @mark.lower_bound_on("xla")
    @mark.long
    def test_gradient_of_vmap_over_every_argument(self):
        (arrays, data, cotangents), _ = stacked_arguments()
        fn = lambda arrays: jax.vmap(self.layer)(arrays, data)
        self.check_members(jax.jit(oracle.with_gradients, static_argnums=0)(fn, arrays, cotangents))

    @_XLA_ONLY
    @mark.long
    def test_vmap_of_the_gradient_over_only_queries(self):
        self.check_vmap_of_the_gradient("query", "output", "lse")

    @mark.long
    @_XLA_ONLY
    @mark.lower_bound_on("xla")
    def test_vmap_of_the_gradient_over_only_mask_scale_and_dropout(self):
        self.check_vmap_of_the_gradient("mask", "scale", "dropout_rng")

    def check_vmap_of_the_gradient(self, *mapped):
        arguments, axes = stacked_arguments(mapped)
        fn = functools.partial(oracle.both_passes, self.implementation, LAYER.options.items())
        self.check_members(jax.jit(jax.vmap(fn, axes))(*arguments), mapped)

    @mark.long
    @mark.slow_on("reference", "mma")
    @mark.slow_on_gpu(*FAMILIES)
    def test_gradient_of_a_scan_over_checkpointed_layers_with_a_window_each(self):
        (arrays, data, cotangents), _ = stacked_arguments()
        fn = lambda arrays: jax.lax.map(lambda xs: jax.checkpoint(self.layer)(*xs), (arrays, data))
        self.check_members(jax.jit(oracle.with_gradients, static_argnums=0)(fn, arrays, cotangents))

    @mark.lower_bound_on("xla")
    def test_a_remat_policy_that_saves_the_residual_runs_the_forward_pass_once(self):
        if self.implementation == "reference":
            self.skipTest("The reference has no backward rule of its own.")
        inputs, expected = cases.prepared(CASES["causal_130"])
        layer = functools.partial(
            oracle.attend, self.implementation, inputs.options.items(), data={}
        )
        policy = jax.checkpoint_policies.save_only_these_names(maskattn.RESIDUAL_NAME)
        stored, saved, recomputed = (
            jax.jit(functools.partial(oracle.with_gradients, fn)).trace(
                inputs.arrays, inputs.cotangents
            )
            for fn in (layer, jax.checkpoint(layer, policy=policy), jax.checkpoint(layer))
        )
        self.assertEqual(_count_products(saved.jaxpr), _count_products(stored.jaxpr))
        self.assertGreater(_count_products(recomputed.jaxpr), _count_products(stored.jaxpr))
        expected.check(saved.lower().compile()(inputs.arrays, inputs.cotangents))


@mark.conformance
class Suite(Table, ForwardMode, CausalLaws, Contract, KnownFaults, Transforms):
    """All that every implementation must pass."""
