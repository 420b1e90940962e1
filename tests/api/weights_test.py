"""`attention_weights` and `sow_weights=rows` give rows of the dense weights, in `R x S` memory."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import nnx

import maskattn
from maskattn import masks, scores
from tests import layers_harness as harness
from tests import padded_runs
from tests.layers_harness import FEATURES, HEADS, Layer, normal
from tests.sharding_harness import make_mesh, put

_T = padded_runs.CAPACITY
Q, K = normal(0, 3, _T, HEADS, 8), normal(1, 3, _T, 2, 8)
ROWS = np.array([11, 0, 5, 11])
close = functools.partial(np.testing.assert_allclose, atol=1e-6, rtol=1e-5)


def _through_values(**options):
    """The weights, as the output for values that are the rows of the identity."""
    one_hot = np.broadcast_to(np.eye(_T, dtype=np.float32)[:, None], (3, _T, 2, _T))
    output = maskattn.dot_product_attention(Q, K, one_hot, implementation="xla", **options)
    return output.swapaxes(1, 2)


class FunctionTest(parameterized.TestCase):
    def test_rows_under_some_masks_and_scores(self):
        self.check(0)

    @parameterized.parameters(1, 2, 3)
    @pytest.mark.long
    def test_rows_under_the_others(self, group):
        self.check(group)

    def check(self, group):
        kinds = list(padded_runs.MASKS)[3 * group :][:3], list(padded_runs.SCORES)[1 + group :]
        run = padded_runs.Run("dense", *kinds, np.random.default_rng(group))
        options = dict(run.arguments(lambda x, _: x), sinks=normal(2, HEADS), softcap=3.0)
        options |= dict(alibi_slopes=np.full(HEADS, 0.1), query_offset=np.array([0, 2, -1]))
        options |= dict(dropout_rate=0.25, dropout_rng=jax.random.key(0))

        @jax.jit
        def all_three(rows):
            weights = functools.partial(maskattn.attention_weights, Q, K, **options)
            return weights(rows=rows), weights(), _through_values(**options)

        some, every, wanted = all_three(ROWS)
        close(every, wanted)
        close(some, wanted[:, :, ROWS])

    def test_a_fully_masked_row_is_zero_whatever_padding_holds(self):
        real = np.arange(_T) >= 2
        q, k = (np.where(real[:, None, None], x, np.nan) for x in (Q, K))
        mask = masks.causal() & masks.padding(key=real)
        weights = jax.jit(lambda q, k: maskattn.attention_weights(q, k, mask=mask, rows=[1, 2]))
        self.assertEqual(weights(q, k)[0, 0].tolist(), [[0] * _T, np.eye(_T)[2].tolist()])

    def test_rows_out_of_range(self):
        weights = lambda rows: maskattn.attention_weights(Q, K, rows=rows)
        for rows, message in (
            ([0, _T], "from 0 to 15, got 16"),
            ([-1], "got -1"),
            (3, r"shape \[R\]"),
        ):
            with self.assertRaisesRegex(ValueError, message):
                weights(rows)
        is_nan = np.isnan(jax.jit(weights)(np.array([3, _T, -1])))
        self.assertEqual((is_nan[:, :, 0].any(), is_nan[:, :, 1:].all()), (False, True))

    @pytest.mark.optimised
    def test_no_array_has_all_pairs(self):
        length = 2**14
        mask = masks.from_function(lambda b, h, i, j: (i - j) % 3 > 0) & masks.causal()
        options = dict(mask=mask, score=scores.relative(np.ones((1, 5)), left=2), rows=[0, 7, 99])
        x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
        compiled = jax.jit(lambda x: maskattn.attention_weights(x, x, **options)).lower(x).compile()
        self.assertLess(compiled.memory_analysis().temp_size_in_bytes, length**2 // 64)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.long
    def test_a_sharded_sequence(self, kind):
        mesh = make_mesh(2, 2, kind)
        weights = lambda q, k: maskattn.attention_weights(q, k, is_causal=True, rows=ROWS)
        with jax.set_mesh(mesh):
            got = jax.jit(weights)(*put((Q, K), mesh, jax.P(None, "x", "y")))
        close(got, jax.jit(weights)(Q, K))


class LayersTest(parameterized.TestCase):
    X, VALID = normal(0, 2, 5, FEATURES), np.array([[0, 1, 1, 0, 1], [1, 1, 1, 1, 0]], bool)

    def sown(self, layer, cache, **call):
        if layer.api == "linen":
            variables = {"params": layer.params} | ({"cache": {"kv": cache}} if cache else {})
            module = layer._linen(decode=cache is not None)
            output, state = module.apply(variables, self.X, mutable=True, **call)
            return output, state["intermediates"]["attention_weights"][0]
        module = layer._nnx(layer.params)
        module.cache = nnx.Cache(cache)
        output = module(self.X, decode=cache is not None, **call)
        return output, module.attention_weights[0]

    @parameterized.parameters(("nnx", None), ("linen", {}))
    @pytest.mark.long
    def test_sown_rows(self, *case):
        self.check(*case)

    @parameterized.parameters(
        ("linen", None), ("nnx", dict(window=3)), ("nnx", dict(dtype=jnp.int8))
    )
    @pytest.mark.long
    def test_other_sown_rows(self, *case):
        self.check(*case)

    def check(self, api, options):
        settings = dict(rope=harness.rope, alibi_slopes=(0.5, 0.25, 0.1, 0.0))
        fast, dense = (Layer(api, implementation=x, **settings) for x in ("xla", "reference"))
        cache = None if options is None else fast.cache((2,), 8, **options)
        call = dict(valid=self.VALID, mask=masks.causal() & masks.chunked(2))
        run = lambda rows: self.sown(fast, cache, sow_weights=rows, **call)
        with warnings.catch_warnings(action="error", category=UserWarning):  # It stays on "xla".
            output, rows = jax.jit(run)(np.array([4, 0, 2]))
        wanted, every = jax.jit(lambda: self.sown(dense, cache, sow_weights=True, **call))()
        close(output, wanted, atol=1e-5)
        close(rows, every[:, :, [4, 0, 2]])


if __name__ == "__main__":
    absltest.main()
