"""Functions as scores and masks, relative tables and blocks, beyond the conformance cases."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import maskattn
from benchmarks import offline
from maskattn import masks, scores
from maskattn._base import mosaic
from maskattn._problem import coverage, programs
from maskattn._problem.call_info import CallInfo
from maskattn._problem.coordinates import Coordinates, TileGrid
from maskattn._problem.tile import ArrayTile
from maskattn.pallas.parts import arithmetic
from tests import conformance_cases as cases
from tests import kernel_variants, oracle, score_twins
from tests import mask_twins as twins

attend = maskattn.dot_product_attention
X = np.random.default_rng(0).normal(size=(1, 6, 2, 4)).astype(np.float32)
TABLE = np.linspace(-1, 1, 10, dtype=np.float32).reshape(2, 5)
HEADS = np.arange(2)[:, None, None]


def everything(s, i, j, gain):
    """Each operation that the manual lists."""
    far, head = jnp.abs(i - j), (gain > 0).astype(jnp.int32)
    parts = [
        jnp.clip(s, -1, 2) + jax.nn.relu(s) * jnp.sign(j - i) + jnp.minimum(s, gain),
        jax.nn.sigmoid(s) + jax.nn.softplus(gain * s) + jnp.tanh(s) + jnp.exp(-s * s),
        jnp.log(1 + s**2) + jnp.log1p(jnp.abs(s)) + jnp.expm1(s / 8) + jnp.sqrt(1.0 + far),
        (2 + s * s) ** -2 + (1 + s * s) ** (gain / 4) + 2.0**-head + (-1.0) ** far + s**3 / 50,
        (j - i) // 7 % 3
        + (j - i + 0.5) // 3.0 / 30
        + (j - i + 0.5) % 2.5
        + jnp.round(far / 4) / 30,
        jnp.where(~(i < j) & (i != 3) | (j >> 2 & 1 == 0), jnp.ceil(far / 8) / 9, jnp.isfinite(s)),
    ]
    return sum(parts) / 2


EVERYTHING = cases.Case(
    70,
    70,
    N=2,
    Dk=16,
    score_arrays=dict(gain=lambda _: np.array([0.7, -1.3])[:, None, None]),
    options=dict(score=(score_twins.elementwise(everything, "gain"),)),
)


def _compile_everything(target, config, dtype):
    inputs = EVERYTHING.but(dtype=dtype).inputs()
    fn = functools.partial(oracle.both_passes, config, inputs.options.items())
    return offline.compile_for(target, fn, inputs.arrays, inputs.data, inputs.cotangents)


def _lower_operations(is_tile):
    """Operand `n` of each operation is a tile, a scalar or a constant, as `is_tile[n]` says."""
    f, i, u, b = map(np.dtype, (np.float32, np.int32, np.uint32, bool))
    known = {*arithmetic.NATIVE, *arithmetic.REWRITTEN} - {"input", "constant"}
    binary = "add", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne", "rem", "sub"
    calls = [(name, [x] * 2, ()) for name in binary for x in (f, i, u)] + [("clamp", [f] * 3, ())]
    calls += [(name, [x] * 2, ()) for name in ("and", "or", "xor", "eq") for x in (i, b)]
    calls += [(name, [i, i], ()) for name in known if name.startswith("shift")]
    calls += [("pow", [f, x], ()) for x in (f, i)] + [("select_n", [b, x, x], ()) for x in (f, b)]
    calls += [
        ("convert_element_type", [x], (y,)) for x, y in itertools.permutations((f, i, u, b), 2)
    ]
    calls += [("integer_pow", [f], (n,)) for n in (-2, 0, 3)] + [("not", [x], ()) for x in (i, b)]
    calls += [("round", [f], (method,)) for method in lax.RoundingMethod]
    calls += [(name, [f], ()) for name in sorted(known - {call[0] for call in calls})]
    calls += [(name, [i], ()) for name in ("abs", "neg", "sign", "square")]
    operations = {**programs.PLAIN, **arithmetic.REWRITTEN}
    convert = lambda x, dtype: (
        x if x.dtype == dtype else operations["convert_element_type"](x, dtype)
    )

    def kernel(given, result):
        total = tile = plgpu.load(given, layout=plgpu.Layout.WGMMA, optimized=False)
        sources = [np.float32(2) if x is None else tile if x else given[0, 0] for x in is_tile]
        for name, dtypes, settings in calls:
            args = (convert(jnp.asarray(x), dtype) for x, dtype in zip(sources, dtypes))
            total += convert(jnp.asarray(operations[name](*args, *settings)), f)
        mosaic.store_uncoalesced(result, total)

    x, approximate = jax.ShapeDtypeStruct((64, 8), f), plgpu.CompilerParams(approx_math=True)
    return offline.compile_for(
        "h100", plgpu.kernel(kernel, out_type=x, compiler_params=approximate), x
    )


def conform(case, implementation="xla"):
    inputs, expected = cases.prepared(case)
    expected.check(oracle.run(implementation, inputs.poisoned()))


def small(fn, **arrays):
    score = (score_twins.elementwise(fn, *arrays),)
    return cases.Case(70, 70, N=2, Dk=16, score_arrays=arrays, options=dict(score=score))


class OperationsTest(parameterized.TestCase):
    @pytest.mark.gpu
    @pytest.mark.long
    def test_every_listed_operation_runs_in_the_kernels(self):
        conform(EVERYTHING, kernel_variants.SM90.implementation())

    @parameterized.parameters(cases.BF16, cases.F32)
    @pytest.mark.slow
    def test_every_listed_operation_compiles(self, dtype):
        offline.skip_unless_available()
        report = offline.run("h100", _compile_everything, "h100", maskattn.Pallas("sm90"), dtype)
        self.assertLen(report.attention_kernels, 2)

    @parameterized.parameters(
        (True, True, True), (False, False, False), (False, True, None), (None, None, False)
    )
    @pytest.mark.long
    def test_each_operation_compiles_on_tiles_scalars_and_constants(self, *is_tile):
        offline.skip_unless_available()
        self.assertLen(offline.run("h100", _lower_operations, is_tile).kernels, 1)

    def test_the_kernels_rewrites_agree_with_lax_at_the_edges(self):
        sizes = np.array([0, 1e-9, 0.06, 0.49999997, 0.5, 1, 2, 2.5, 3, 7.25, 21], np.float32)
        x = np.concatenate([sizes, -sizes])
        wide, y = np.append(x, np.float32([np.inf, -np.inf, np.nan, 2**23 + 1])), x[:, None]
        calls = [(name, wide) for name in "ceil expm1 floor is_finite log1p sign".split()]  # noqa: SIM905
        calls += [("round", wide, method) for method in lax.RoundingMethod]
        calls += [("integer_pow", wide, n) for n in (-2, -1, 0, 1, 3)]
        calls += [("pow", *np.broadcast_arrays(x, y)), ("sign", np.arange(-2, 3, dtype=np.int32))]
        calls += [("rem", *np.broadcast_arrays(x[abs(x) > 0.1], y))]

        def both(arrays):
            return [
                [
                    ops[name](*given, *rest[len(given) :])
                    for (name, *rest), given in zip(calls, arrays)
                ]
                for ops in (arithmetic.REWRITTEN, programs.PLAIN)
            ]

        arrays = [[x for x in call if isinstance(x, np.ndarray)] for call in calls]
        for call, got, wanted in zip(calls, *jax.jit(both)(arrays)):
            atol = 1e-6 * (call[0] == "rem")
            np.testing.assert_allclose(got, wanted, 2e-5, atol, err_msg=call[0])

    @parameterized.named_parameters(
        ("score", "scores.elementwise's fn uses the operation atan", lambda s, i, j: lax.atan(s)),
        ("special", "uses the operation (erf|polynomial)", lambda s, i, j: lax.erf(s)),
        ("dtype", "uses bfloat16 values", lambda s, i, j: s.astype(jnp.bfloat16)),
        ("mask", "masks.elementwise's fn uses the operation sin", lambda i, j: jnp.sin(i * j) > 0),
    )
    def test_what_the_kernels_lack_is_named_and_runs_on_xla(self, message, fn):
        is_mask = fn.__code__.co_argcount == 2
        given = dict(mask=masks.elementwise(fn)) if is_mask else dict(score=scores.elementwise(fn))
        with self.assertRaisesRegex(ValueError, message):
            attend(X, X, X, **given, implementation=maskattn.Pallas(interpret=True))
        run = jax.jit(lambda name: attend(X, X, X, **given, implementation=name), static_argnums=0)
        np.testing.assert_allclose(run("xla"), run("reference"), atol=1e-5)

    def test_rounding_a_logarithm_turns_approximations_off(self):
        bucket = lambda s, i, j: s + jnp.floor(jnp.log2(1.0 + i - j))
        self.assertTrue(scores.elementwise(bucket).program.needs_exact_math)
        self.assertTrue(
            masks.elementwise(lambda i, j: jnp.sqrt(i * j) < 5).program.needs_exact_math
        )
        smooth = lambda s, i, j: jax.nn.softplus(s) + jnp.log(1.0 + i)
        self.assertFalse(scores.elementwise(smooth).program.needs_exact_math)


class GuardTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("xla", "xla"), ("reference", "reference"), ("kernels", kernel_variants.SM90)
    )
    @pytest.mark.slow
    def test_nan_for_the_zeroed_queries_of_empty_and_padding_rows_stays_there(self, which):
        fn = lambda s, i, j: jnp.where(i == 2, -jnp.inf, s * s / s) + 0 * jnp.log(70.0 - i)
        conform(
            small(fn).but(dtype=cases.F16),
            which if isinstance(which, str) else which.implementation(),
        )

    @parameterized.parameters("xla", "reference")
    def test_an_infinite_entry_hides_its_pair_and_spoils_no_gradient(self, implementation):
        closed = np.where(np.arange(6)[:, None] > np.arange(6), 0, -np.inf).astype(np.float32)

        def loss(x, gain, **given):
            fn = lambda s, i, j, gain, closed: (s + closed) * gain
            score = scores.elementwise(fn, gain, given.pop("closed"))
            return (attend(x, x, x, score=score, **given) ** 2).sum()

        gradient = lambda **given: jax.jit(jax.grad(functools.partial(loss, **given), (0, 1)))(
            X, 2.0
        )
        chex.assert_trees_all_close(
            gradient(closed=closed, implementation=implementation),
            gradient(closed=0.0, mask=closed == 0, implementation="reference"),
            atol=1e-4,
        )

    @pytest.mark.slow
    def test_functions_that_ignore_their_arguments(self):
        case = small(lambda s, i, j, x: x + 1, x=(2, 1, 1)).but(
            mask=lambda _: twins.elementwise(lambda i, j, shown: shown, HEADS == 0)
        )
        conform(case, kernel_variants.SM90.implementation())

    @parameterized.parameters((1, 0), (2, 0), (3, -4), (150, 75))
    @pytest.mark.slow
    def test_tables_of_any_size(self, size, left):
        score = dict(score=(score_twins.relative("table", left),))
        conform(cases.Case(70, 70, Dk=8, score_arrays=dict(table=(size,)), options=score))


class TransformsTest(absltest.TestCase):
    def test_new_arrays_and_the_same_lambda_again_compile_nothing(self):
        traces = []

        @jax.jit
        def run(score, mask):
            traces.append(None)
            return attend(X, X, X, mask=mask, score=score)

        def call(n, power=2):
            scaled = scores.elementwise(lambda s, i, j, x: s * x**power, n + 1.0)
            mask = masks.elementwise(lambda i, j, x: i + x >= j, n)
            mask &= masks.blocks(np.array([True, n > 0]), size=3)
            return run((scaled, scores.relative(TABLE * n, left=2)), mask)

        self.assertGreater(np.abs(call(0) - call(1)).max(), 0.1)
        self.assertLen(traces, 1)
        call(1, power=3)
        self.assertLen(traces, 2)

    @pytest.mark.long
    def test_vmap_and_remat_over_scores_and_masks(self):
        def loss(implementation, table, gate, chosen):
            gated = scores.elementwise(lambda s, i, j, x: s * x, gate)
            given = dict(score=(scores.relative(table, left=2), gated))
            mask = masks.blocks(chosen, size=(2, 3)) | masks.elementwise(lambda i, j: i == j)
            return jnp.sin(attend(X, X, X, mask=mask, implementation=implementation, **given)).sum()

        def gradients(name):
            each = jax.grad(jax.checkpoint(functools.partial(loss, name)), (0, 1))
            chosen = np.random.default_rng(0).random((3, 3, 2)) < 0.6
            return jax.jit(jax.vmap(each, (None, 0, 0)))(TABLE, X.reshape(-1, 6)[:3], chosen)

        chex.assert_trees_all_close(gradients("xla"), gradients("reference"), atol=1e-5)

    def test_a_custom_derivative_is_kept(self):
        halved = jax.custom_vjp(lambda s: s)
        halved.defvjp(lambda s: (s, None), lambda _, d: (d / 2,))
        score = scores.elementwise(lambda s, i, j: halved(s))
        gradient = jax.jit(jax.grad(lambda q, score: (attend(q, X, X, score=score) ** 2).sum()))
        np.testing.assert_allclose(2 * gradient(X, score), gradient(X, None), atol=1e-5)


class TilesTest(parameterized.TestCase):
    def explain(self, mask, length=512):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
        return maskattn.explain(x, x, x, mask=mask, implementation=maskattn.Pallas("sm90"))

    @parameterized.parameters(128, ((256, 128),), ((100, 48),))
    def test_blocks_give_exactly_their_tiles(self, size):
        counts = [-(-512 // n) for n in np.broadcast_to(size, 2)]
        twin = twins.blocks(np.random.default_rng(0).random((2, *counts)) < 0.2, size)
        tiles = twin.dense((1, 2, 512, 512)).reshape(1, 2, 4, 128, 4, 128)
        wanted = tiles.any((3, 5)).astype(int) + tiles.all((3, 5))
        np.testing.assert_array_equal(self.explain(twin.mask).tiles, wanted)

    def test_a_function_masks_empty_tiles_are_skipped(self):
        found = self.explain(masks.elementwise(lambda i, j: (i >= j) & (i - j < 256)))
        self.assertEqual(found.draw(), "+...\n#+..\n+#+.\n.+#+")


_IDS = np.random.default_rng(0).integers(0, 3, 16).repeat(16)


class IntervalsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("window", 0, lambda i, j, a, b: (i >= j) & ~(j - i < -40)),
        ("ids", 0, lambda i, j, a, b: (a == b) | (jnp.maximum(a, 1) != 1)),
        (
            "image",
            0.1,
            lambda i, j, a, b: (abs(i // 64 - j // 64) <= 1) & (abs(i % 64 - j % 64) < 9),
        ),
        ("disc", 0.05, lambda i, j, a, b: (i - 9) ** 2 + jnp.square(j - 100) < 5000),
        (
            "negative",
            0.2,
            lambda i, j, a, b: jnp.where(a > 0, (i - j) % 90, lax.rem(i - j, 70)) < 30,
        ),
        ("divisors", 1, lambda i, j, a, b: (i // (b - 1) > 20) ^ (j % (i - 50) > 3)),
        ("overflow", 1, lambda i, j, a, b: (i * j * 99991 > 0) & (abs(j * 2**24) - i**5 > 0)),
        ("floats", 1, lambda i, j, a, b: (i / 2 < j) & (j >> 4 & 1 == 0)),
    )
    def test_tiles_are_never_misjudged_and_seldom_in_needless_doubt(self, share, fn):
        mask = masks.elementwise(fn, _IDS[:, None], _IDS)
        at = Coordinates(np.full((1, 1, 1), -70, np.int32), False, grid=TileGrid(256, 256, 8, 8))

        @jax.jit
        def survey(mask, at):
            pattern, whole = mask._compile(CallInfo((), 1, 256, 256)), ArrayTile((1, 256, 256), at)
            return coverage.estimate(pattern, whole), mask.to_array(256, 256, query_offset=-70)

        (some, full), pairs = jax.device_get(survey(mask, at))
        tiles = pairs.reshape(1, 32, 8, 32, 8)
        any_pair, all_pairs = tiles.any((2, 4)), tiles.all((2, 4))
        self.assertFalse((any_pair & ~some).any() or (full & ~all_pairs).any())
        self.assertLessEqual(((some != any_pair) | (full != all_pairs)).mean(), share)


class BadInputTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda s, i, j: s - s.max(), ValueError, "must be elementwise.*reduce_max"),
        (lambda s, i, j: jax.nn.softmax(s), ValueError, "must be elementwise"),
        (lambda s, i, j: s[::-1], ValueError, "must be elementwise"),
        (lambda s, i, j: s / s.shape[-1], ValueError, "must be elementwise.*axes"),
        (lambda s, i, j: s + jnp.asarray(TABLE)[0, j], ValueError, "closes over.*after fn"),
        (lambda s, i, j: s + TABLE[0, j], TypeError, "To index an array, pass it after fn"),
        (lambda s, i, j: s + TABLE, ValueError, "closes over.*after fn"),
        (lambda s, i, j: s if i > j else 0.0, TypeError, "jnp.where in place of `if`"),
        (lambda s, i, j: i > j, TypeError, "gave bool.*masks.elementwise"),
        (lambda s, i, j: (s, s), TypeError, "gave tuple"),
        (lambda s: s, TypeError, r"calls fn\(score, i, j, \*entries\)"),
        (3, TypeError, "must be callable"),
    )
    def test_a_bad_function(self, fn, error, message):
        with self.assertRaisesRegex(error, message):
            scores.elementwise(fn)

    def test_closing_over_a_traced_scalar(self):
        with self.assertRaisesRegex(ValueError, "closes over.*after fn"):
            jax.eval_shape(lambda x: scores.elementwise(lambda s, i, j: s * x), 1.0)

    @parameterized.parameters(
        (lambda: dict(mask=masks.elementwise(lambda i, j: i - j)), TypeError, "gave int32"),
        (lambda: dict(score=lambda s, i, j: s), TypeError, "Wrap a function"),
        (lambda: dict(score=masks.causal()), TypeError, "Pass a mask as mask="),
        (lambda: dict(score=scores.relative(HEADS, left=0)), TypeError, "floating-point"),
        (lambda: dict(score=scores.relative(TABLE[:, :0], left=0)), ValueError, "L from 1"),
        (lambda: dict(score=scores.relative(TABLE, left=0.5)), TypeError, "left must be"),
        (lambda: dict(score=scores.relative(TABLE.T, left=0)), ValueError, r"to \(1, 2\)"),
        (lambda: dict(mask=masks.blocks(TABLE > 0, size=2)), ValueError, r"= \(1, 2, 3, 3\)"),
        (lambda: dict(mask=masks.blocks(TABLE, size=2)), TypeError, "must be boolean"),
        (lambda: dict(mask=masks.blocks(True, size=(2, 0))), ValueError, "at least 1"),
        (
            lambda: dict(score=scores.elementwise(lambda s, i, j, x: s * x, TABLE)),
            ValueError,
            "array 0 must broadcast",
        ),
    )
    def test_a_bad_argument(self, make, error, message):
        with self.assertRaisesRegex(error, message):
            jax.eval_shape(lambda: attend(X, X, X, **make()))

    def test_only_what_reads_i_needs_an_offset(self):
        call = lambda **given: jax.eval_shape(lambda: attend(X[:, :2], X, X, **given))
        for given in (
            dict(score=scores.relative(TABLE, left=2)),
            dict(score=scores.elementwise(lambda s, i, j: s + i)),
            dict(mask=masks.elementwise(lambda i, j: i > j)),
        ):
            with self.assertRaisesRegex(ValueError, "query_offset=0.*query_offset=4"):
                call(**given)
        self.assertEqual(call(score=scores.elementwise(lambda s, i, j: s + j)).shape, (1, 2, 2, 4))


if __name__ == "__main__":
    absltest.main()
