"""An argument that would be narrowed raises, and a traced one out of range gives NaN."""

import ast
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks, scores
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


class WarningsTest(absltest.TestCase):
    def test_the_only_warnings_are_about_speed_or_memory(self):
        """Each of these calls still gives the right number. Anything else has to raise."""
        allowed = {
            ("_api/dispatch.py", "backend_to_run"): 'a GPU has to take the slower "xla"',
            ("_backends/platforms.py", "_warn"): 'a program for CUDA was traced with "xla"',
            ("_layers/weight_hooks.py", "run"): "dense weights take T x S memory",
            ("pallas/backend.py", "check"): "a pool's head size makes the kernels copy it",
            ("_firstuse/gate.py", "_report"): 'a kernel failed its check, so "xla" runs',
            ("_base/checks.py", "warn"): "the others warn through this",
        }
        root, found = pathlib.Path(maskattn.__file__).parent, set()
        is_warning = lambda x: isinstance(x, ast.Call) and "warn" in ast.unparse(x.func).split(".")
        for path in root.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.FunctionDef) and any(map(is_warning, ast.walk(node))):
                    found.add((path.relative_to(root).as_posix(), node.name))
        self.assertSetEqual(found, set(allowed))


class NarrowedTest(parameterized.TestCase):
    @parameterized.product(
        implementation=_IMPLEMENTATIONS, case=((masks.padding, _REAL), (masks.lengths, 2))
    )
    @pytest.mark.long
    def test_the_unnamed_argument_marks_both_sides(self, implementation, case):
        make, x = case
        np.testing.assert_allclose(_means(implementation, mask=make(x)), [1.5, 1.5, 0])
        with self.assertRaisesRegex(ValueError, "queries and keys alike.*name both"):
            make(x, key=x)

    @parameterized.product(implementation=("xla", "reference"), queries=(1, 2))
    @pytest.mark.long
    def test_function_of_i_without_an_offset(self, implementation, queries):
        causal = masks.from_function(lambda b, h, i, j: j <= i)
        with self.assertRaisesRegex(ValueError, "from_function.*query_offset=0"):
            _means(implementation, queries, mask=causal)
        got = _means(implementation, queries, mask=causal, query_offset=0)
        np.testing.assert_allclose(got, [1, 1.5][:queries])
        got = _means(implementation, queries, mask=masks.from_function(lambda b, h, i, j: j < 2))
        np.testing.assert_allclose(got, [1.5] * queries)

    def test_integers_that_do_not_fit(self):
        for make in (
            lambda x: masks.chunked(2, positions=x),
            lambda x: masks.prefix(2, positions=x),
            lambda x: masks.from_function(lambda b, h, i, j, ids: ids[i] == ids[j], x),
            lambda x: masks.elementwise(lambda i, j, ids: ids > 0, x),
            lambda x: scores.elementwise(lambda s, i, j, ids: s + ids, x),
        ):
            with self.assertRaisesRegex(ValueError, "must fit int32.*4294967296"):
                make(np.array([0, 2**32]))
            make(np.array([-1, 2**31 - 1]))

    def test_constants_that_do_not_fit(self):
        for make in (
            lambda: dict(mask=masks.from_function(lambda b, h, i, j: j < 2**40)),
            lambda: dict(mask=masks.elementwise(lambda i, j: j < 2**40)),
            lambda: dict(score=scores.elementwise(lambda s, i, j: s + j % 2**40)),
        ):
            with self.assertRaisesRegex(ValueError, "does not fit int32. Write it as a float"):
                _means("xla", **make())

    @parameterized.parameters(np.nan, np.inf)
    def test_alibi_slopes_that_are_not_finite(self, slope):
        attend = lambda x: _means("xla", 1, alibi_slopes=x, query_offset=5)
        with self.assertRaisesRegex(ValueError, "alibi_slopes must be finite"):
            attend(np.float32([slope]))
        self.assertTrue(np.isnan(jax.jit(attend)(np.float32([slope]))).all())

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
    def test_integers_beyond_int32(self, implementation):
        @jax.jit
        def run(x):
            options = masks.prefix(2, positions=x), masks.elementwise(lambda i, j, x: x < 2, x)
            return [_means(implementation, mask=mask)[0] for mask in options]

        with jax.enable_x64():
            np.testing.assert_allclose(run(np.array([0, 2**32, 5])), [np.nan] * 2)
            np.testing.assert_allclose(run(np.array([0, 2**31 - 1, -(2**31)])), [3.5] * 2)

    @parameterized.parameters(*_IMPLEMENTATIONS)
    def test_only_the_sequence_with_a_bad_mask_gives_nan(self, implementation):
        @jax.jit
        def run(left, size, length, flags):
            mask = masks.window(left=left, right=2) & masks.chunked(size) & masks.prefix(length)
            v, mask = np.tile(_V, (5, 1, 1, 1)), mask & masks.padding(key=flags)
            return maskattn.dot_product_attention(0 * v, v, v, None, mask, **options)[:, 0, 0, 0]

        options, flags = dict(implementation=implementation), np.tile(_REAL, (5, 1))
        flags[3] = 0, 0, -10000
        got = run(*np.array([[-1, 2, 2, 2, 2], [3, 0, 3, 3, 3], [3, 3, -5, 3, 3]]), flags)
        np.testing.assert_array_equal(np.float32(got), [np.nan] * 4 + [1.5])

    @parameterized.parameters(kernel_variants.SM90, kernel_variants.SM100)
    @pytest.mark.long
    def test_a_bad_length_in_both_passes_of_the_forward_kernel(self, variant):
        x = np.random.default_rng(0).normal(size=(2, 72, 1, 16)).astype(jnp.bfloat16)

        @jax.jit
        def run(lengths):
            options = dict(key_value_seq_lengths=lengths, implementation=variant.implementation())
            attend = lambda x: maskattn.dot_product_attention(
                x, x, x, return_residual=True, **options
            )
            results, backward = jax.vjp(attend, x)
            return *results, *backward(jax.tree.map(jnp.ones_like, results))

        good, bad = run(np.array([50, 9])), run(np.array([50, -1]))
        for a, b in zip(good, bad, strict=True):
            np.testing.assert_array_equal(np.float32(a[0]), np.float32(b[0]))
        self.assertTrue(jnp.isnan(bad[0][1]).all() and jnp.isnan(bad[1][1]).all())


if __name__ == "__main__":
    absltest.main()
