"""`jax.export`: symbolic sizes, and platforms that the exporting host lacks."""

import functools
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import export

import maskattn
from maskattn import masks
from maskattn._base import compat
from maskattn._transforms import symbolic
from tests import conformance_cases as cases
from tests import mask_twins as twins
from tests import oracle, score_twins
from tests.sharding_harness import make_mesh

attend = maskattn.dot_product_attention
B, T, S = export.symbolic_shape("b, t, s")


def _stripes(batch, head, i, j):
    return (i + 2 * j + batch + head) % 5 > 0


def _every_leaf(rng):
    ids = twins.segments(*(np.sort(rng.integers(-1, 2, (3, n))) for n in (41, 70)))
    real = twins.padding(key=np.arange(70) >= [[0], [35], [5]])
    near = twins.window(45, 1) | twins.dense(rng.random((41, 70)) < 0.05)
    return ids & real & near & twins.from_function(_stripes) & twins.lengths([41, 41, 30])


# The sizes 3, 41 and 70 occur only as the batch size and the two lengths.
_EVERYTHING = cases.Case(
    41,
    70,
    (3,),
    N=4,
    K=2,
    Dk=16,
    mask=_every_leaf,
    bias=(4, 41, 70),
    learned=("scale", "sinks", "alibi_slopes"),
    data=dict(query_offset=np.array([29, 0, -2])),
    options=dict(dropout_rate=0.25, softcap=5.0),
)
_SCORES = _EVERYTHING.but(
    mask=lambda _: twins.elementwise(lambda i, j: (i + j) % 5 > 0),
    bias=None,
    learned=(),
    score_arrays=dict(table=(4, 9), gain=(3, 1, 1, 70)),
    options=dict(
        score=(
            score_twins.relative("table", 5),
            score_twins.elementwise(lambda s, i, j, gain: s * gain, "gain"),
        )
    ),
)
_TWO_BATCH_AXES = cases.Case(8, 8, (2, 3), Dk=8, bias=(3, 1, 1, 8), options=dict(is_causal=True))
_DECODE = cases.Case(1, 70, (3,), N=2, Dk=8, mask=lambda _: twins.lengths(key=[70, 0, 33]))


def _specs(tree, symbols):
    """The shapes of `tree`, with each size in `symbols` replaced by its symbol."""
    spec = lambda x: jax.ShapeDtypeStruct([symbols.get(n, n) for n in x.shape], x.dtype)
    return jax.tree.map(lambda x: spec(jnp.asarray(x)), tree)


def _array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


class SymbolicTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(symbolic, "CHUNK", 32))

    @parameterized.named_parameters(
        ("batch", "xla", _EVERYTHING, {3: B}),
        ("all", None, _EVERYTHING, {3: B, 41: T, 70: S}),
        ("all_on_the_reference", "reference", _EVERYTHING, {3: B, 41: T, 70: S}),
        ("inner_batch_axis", "xla", _TWO_BATCH_AXES, {3: B}),
        ("outer_batch_axis_on_the_reference", "reference", _TWO_BATCH_AXES, {2: B}),
        ("keys", "xla", _DECODE, {70: S}),
    )
    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_both_passes_give_the_oracles_result(self, implementation, case, symbols):
        self.check(implementation, case, symbols)

    @pytest.mark.slow
    def test_scores_and_function_masks(self):
        self.check("xla", _SCORES, {3: B, 41: T, 70: S})

    def check(self, implementation, case, symbols):
        inputs, expected = cases.prepared(case)
        inputs = inputs.poisoned()
        args = inputs.arrays, inputs.data, inputs.cotangents
        fn = functools.partial(oracle.both_passes, implementation, inputs.options)
        exported = export.export(jax.jit(fn))(*_specs(args, symbols))
        expected.check(jax.jit(exported.call)(*args))

    @parameterized.parameters("xla", "reference")
    def test_one_program_serves_every_size_down_to_1(self, implementation):
        def fn(x):
            length = x.shape[1]
            mask = masks.causal() | masks.prefix(length // 2)
            return attend(
                x, x, x, mask=mask, local_window_size=length, implementation=implementation
            )

        blob = export.export(jax.jit(fn))(_array(B, T, 1, 4, dtype=jnp.float32))
        for batch, length in (1, 1), (2, 65):
            x = np.random.default_rng(0).normal(size=(batch, length, 1, 4)).astype(np.float32)
            np.testing.assert_allclose(blob.call(x), jax.jit(fn)(x), atol=1e-5)

    @pytest.mark.long
    def test_vmap_over_a_symbolic_axis(self):
        query, key = np.random.default_rng(0).normal(size=(2, 3, 2, 5, 1, 4)).astype(np.float32)
        loss = lambda query, key: (attend(query, key, key, is_causal=True) ** 2).sum()
        fn = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))
        exported = export.export(fn)(*_specs((query, key[0]), {3: B}))
        for got, wanted in zip(exported.call(query, key[0]), fn(query, key[0])):
            np.testing.assert_allclose(got, wanted, atol=1e-5)

    def test_merge_zigzag_and_to_array(self):
        def fn(x, lse):
            output, _ = maskattn.merge_attention(x, lse)
            length = x.shape[2]
            return maskattn.zigzag(output, 2), masks.causal().to_array(length, length)

        x = np.random.default_rng(0).normal(size=(3, 5, 8, 1, 2)).astype(np.float32)
        args = x, x[..., 0]
        exported = export.export(jax.jit(fn))(*_specs(args, {3: S, 5: B, 8: 4 * T}))
        for got, wanted in zip(exported.call(*args), jax.jit(fn)(*args)):
            np.testing.assert_allclose(got, wanted, atol=1e-6)

    @parameterized.parameters(((B, 256, 2, 64),), ((B, T, 2, 64),))
    @pytest.mark.long
    def test_kernels_are_lowered_for_both_passes(self, shape):
        implementation = maskattn.Pallas("sm90")
        loss = lambda x: attend(x, x, x, is_causal=True, implementation=implementation).sum()
        with mock.patch.object(symbolic, "CHUNK", 256):
            exported = export.export(jax.jit(jax.grad(loss)), platforms=["cuda"])(_array(*shape))
        self.assertGreaterEqual(exported.mlir_module().count("@mosaic_gpu"), 2)

    @pytest.mark.long
    def test_interpreted_kernels_serve_the_pieces(self):
        """A host callback cannot be exported, so here fixed sizes are taken for symbolic."""
        inputs, expected = cases.prepared(_DECODE.but(T=41, bias=(41, 70)))
        with mock.patch.object(symbolic, "is_symbolic_dim", lambda n: n in (3, 41, 70)):
            expected.check(oracle.run(maskattn.Pallas("sm90", interpret=True), inputs.poisoned()))

    @parameterized.parameters(((2, 8, S, 4),), ((2, 8, 1, S),))
    def test_symbolic_heads_are_refused(self, shape):
        with self.assertRaisesRegex(ValueError, "query cannot have a symbolic number of heads"):
            export.export(jax.jit(attend))(*[_array(*shape)] * 3)

    def test_explain_refuses_symbolic_sizes(self):
        with self.assertRaisesRegex(ValueError, "query needs fixed sizes"):
            maskattn.explain(*[_array(B, 8, 1, 4)] * 3)

    @parameterized.parameters("explicit", "auto")
    def test_a_mesh_needs_fixed_sizes(self, kind):
        sharding = jax.NamedSharding(make_mesh(2, 1, kind), jax.P("x"))
        x = jax.ShapeDtypeStruct((2 * B, 8, 1, 4), jnp.float32, sharding=sharding)
        with self.assertRaisesRegex(ValueError, "symbolic sizes on the mesh.*fixed sizes"):
            export.export(jax.jit(attend))(x, x, x)


class PlatformTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(compat, "device_arch", return_value=None))

    def _export(self, platforms, **options):
        fn = jax.jit(lambda x: attend(x, x, x, **options))
        return export.export(fn, platforms=platforms)(_array(1, 8, 1, 64))

    @parameterized.parameters((["cuda"],), (["cpu", "cuda"],))
    @pytest.mark.lower_bound
    def test_cuda_on_a_host_without_a_gpu_warns(self, platforms):
        with self.assertWarnsRegex(UserWarning, r"Pallas\(arch="):
            self._export(platforms)

    def test_nothing_else_warns(self):
        with warnings.catch_warnings(action="error", category=UserWarning):
            self._export(["cpu", "tpu"])
            self._export(["cuda"], implementation="xla")


if __name__ == "__main__":
    absltest.main()
