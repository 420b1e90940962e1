"""`dot_product_attention` is a drop-in for `jax.nn`'s, but for what docs/differences.md lists."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from tests import conformance_cases as cases

_SEEDS = range(20)


def _draw(seed):
    """A `Case`, and the further arguments, from anywhere in `jax.nn`'s argument space."""
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    batch, queries = pick((), (1,), (3,)), pick(1, 5, 16, 270)
    keys = pick(queries, queries, 1, 9, 300)
    heads, key_heads = pick((1, 1), (2, 2), (4, 1), (6, 2))

    def pairs():
        shape = [pick(1, size, size) for size in (*batch, heads, queries, keys)]
        return tuple(shape[pick(0, 0, 1, 2) :])

    def lengths(length):  # `jax.nn` wants one length for a query without a batch axis.
        return rng.integers(0, length + 3, batch or (1,)).astype(np.int32)

    options = dict(
        scale=pick(None, None, 0.3, -1, 0.0),
        is_causal=pick(False, True),
        local_window_size=pick(None, None, 0, 4, (3, 0), (100, 2)),
        query_seq_lengths=pick(None, None, lengths(queries)),
        key_value_seq_lengths=pick(None, None, lengths(keys)),
    )
    options = {name: x for name, x in options.items() if x is not None}
    dtype = pick(cases.F32, cases.F32, cases.BF16, cases.F16)
    case = cases.Case(queries, keys, batch, heads, key_heads, pick(1, 8, 20), dtype=dtype)
    extra = dict(
        mask=pick(None, rng.random(pairs()) < 0.7),
        implementation=pick(None, "xla"),
        return_residual=pick(False, True),
    )
    return case.but(bias=pick(None, pairs()), lse=False), options, extra


def _both_passes(attend, arrays, cotangent, **arguments):
    def fn(arrays):
        results = attend(**arrays, **arguments)
        return results if arguments["return_residual"] else (results, None)

    output, backward, lse = jax.vjp(fn, arrays, has_aux=True)
    return dict(output=output, lse=lse, **backward(cotangent)[0])


class _Differential(parameterized.TestCase):
    def compare(self, seed):
        case, options, extra = _draw(seed)
        shape = *case.batch, case.N, case.T, case.S
        allowed = (
            case.but(batch=case.batch or (1,), options=options).inputs().allowed.reshape(shape)
        )
        sees = (allowed if extra["mask"] is None else allowed & extra["mask"]).any(-1).mT
        inputs = case.inputs(seed)
        # Rows that see nothing are the deliberate difference, so they get no cotangent.
        cotangent = inputs.cotangents["output"] * sees[..., None]

        def run(attend, dtype):
            fn = jax.jit(functools.partial(_both_passes, attend, **options, **extra))
            arguments = jax.tree.map(lambda x: x.astype(dtype), (inputs.arrays, cotangent))
            with jax.default_matmul_precision("highest"):
                return jax.device_get(fn(*arguments))

        # `jax.nn` always aligns the first query with the first key, where we ask.
        ours = run(functools.partial(maskattn.dot_product_attention, query_offset=0), case.dtype)
        # On a CPU, `jax.nn` has no float16 product.
        theirs = run(jax.nn.dot_product_attention, cases.F32)

        np.testing.assert_array_equal(ours["output"][~sees], 0)
        self.assertEqual(ours["output"].dtype, case.dtype)
        self.assertEqual(jax.tree.map(np.shape, ours), jax.tree.map(np.shape, theirs))
        tolerance = max(2 * float(jnp.finfo(case.dtype).eps), 1e-5)
        for name, wanted in theirs.items():
            if wanted is not None:
                rows = sees if name in ("output", "lse") else ...
                got, wanted = ours[name][rows].astype(np.float32), wanted[rows]
                size = max(np.abs(wanted).max(initial=0), _size_of_cancelled_terms(case, name))
                np.testing.assert_allclose(got, wanted, 0, tolerance * size, err_msg=name)


def _size_of_cancelled_terms(case, name):
    """A row with one key has a gradient of 0 in its scores, as the difference of two products."""
    return 1 if name in ("output", "lse", "value") else (case.Dk * case.T * case.N) ** 0.5


class DifferentialTest(_Differential):
    @parameterized.parameters(_SEEDS[:6])
    @pytest.mark.long
    def test_same_results_on_rows_that_see_a_key(self, seed):
        self.compare(seed)

    @parameterized.parameters(_SEEDS[6:])
    @pytest.mark.long
    def test_same_results_for_further_seeds(self, seed):
        self.compare(seed)

    @pytest.mark.lower_bound
    def test_the_signature_extends_jax_nns(self):
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
            for fn in (maskattn.dot_product_attention, jax.nn.dot_product_attention)
        )
        self.assertEqual(ours[: len(theirs)], theirs)

    def test_the_seeds_reach_every_argument(self):
        used = {"query", "key", "value"}
        for case, options, extra in map(_draw, _SEEDS):
            given = options | extra | dict(bias=case.bias)
            used |= {name for name, x in given.items() if x is not None and x is not False}
        self.assertCountEqual(used, inspect.signature(jax.nn.dot_product_attention).parameters)


@pytest.mark.slow
class LongDifferentialTest(_Differential):
    @parameterized.parameters(range(len(_SEEDS), 300))
    def test_same_results_on_rows_that_see_a_key(self, seed):
        self.compare(seed)


class DeliberateDifferenceTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.arrays = cases.Case(4, 4, Dk=8, dtype=cases.F32).inputs().arrays

    def both(self, **arguments):
        functions = maskattn.dot_product_attention, jax.nn.dot_product_attention
        return [functools.partial(fn, **self.arrays | arguments) for fn in functions]

    @parameterized.named_parameters(
        ("mask", dict(mask=np.zeros((4, 4), bool))),
        ("minimum_bias", dict(bias=np.full((4, 4), np.finfo(np.float32).min))),
    )
    def test_an_empty_row_is_zero_and_not_the_mean(self, arguments):
        ours, theirs = self.both(**arguments)
        np.testing.assert_array_equal(ours(), 0)
        np.testing.assert_allclose(theirs()[:, 0], self.arrays["value"].mean(1), atol=1e-6)

    def test_nan_in_padding_and_rows_of_infinite_bias_do_no_harm(self):
        value = self.arrays["value"].copy()
        value[:, 3] = np.nan
        for arguments in (
            dict(value=value, key_value_seq_lengths=np.int32([3])),
            dict(bias=np.full((4, 4), -np.inf, np.float32)),
        ):
            ours, theirs = self.both(**arguments)
            self.assertTrue(np.isfinite(ours()).all() and np.isnan(theirs()).all())

    def test_the_residual_is_float32_and_differentiable(self):
        self.arrays = jax.tree.map(jnp.bfloat16, self.arrays)
        found = []
        for fn in self.both(return_residual=True):
            lse, gradient = jax.value_and_grad(lambda q, fn=fn: fn(query=q)[1].sum())(
                self.arrays["query"]
            )
            found.append((lse.dtype, bool(gradient.any())))
        self.assertEqual(found, [(cases.F32, True), (cases.BF16, False)])

    @parameterized.named_parameters(
        ("boolean_bias", dict(bias=np.eye(4, dtype=bool))),
        ("integer_bias", dict(bias=np.eye(4, dtype=int))),
        ("negative_window", dict(local_window_size=(2, -1))),
        ("negative_length", dict(key_value_seq_lengths=np.int32([-1]))),
        ("scale_for_each_key", dict(scale=np.ones(4, np.float32))),
        ("mixed_ranks", dict(query=np.zeros((4, 1, 8), np.float32))),
        ("no_length_axis", dict.fromkeys(("query", "key", "value"), np.zeros((1, 8), np.float32))),
        ("integer_inputs", dict.fromkeys(("query", "key", "value"), np.zeros((4, 1, 8), int))),
    )
    def test_only_jax_nn_takes(self, arguments):
        ours, theirs = self.both(**arguments)
        jax.eval_shape(theirs)
        with self.assertRaisesRegex((TypeError, ValueError), next(iter(arguments))):
            ours()


if __name__ == "__main__":
    absltest.main()
