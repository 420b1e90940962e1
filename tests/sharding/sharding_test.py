"""Sharded batches and heads, on automatic and explicit axes and inside a caller's `shard_map`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import maskattn
from maskattn import masks
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests import sharding_harness as harness
from tests.conformance_cases import BF16, F32, Case
from tests.sharding_harness import make_mesh, moved_floats, prepared, put

BY_BATCH_AND_HEAD = P("x", None, "y")


def _stripes(batch, head, i, j):
    return (i + j + batch + 2 * head) % 5 != 0


def _varied(rng):
    """It differs between batch entries and heads, and leaves rows empty and keys unseen."""
    real = np.arange(24) >= np.array([[0], [7], [24], [13]])
    ids = twins.segments(np.sort(rng.integers(0, 2, (4, 24))))
    return twins.causal() & twins.padding(key=real) & ids & twins.from_function(_stripes)


SMALL = Case(16, 16, (4,), N=4, K=2, Dk=8, dtype=F32, lse=False, options=dict(is_causal=True))
EVERYTHING = Case(
    24,
    24,
    (4,),
    N=4,
    K=2,
    Dk=16,
    Dv=8,
    dtype=BF16,
    mask=_varied,
    bias=(4, 24, 24),
    learned=("scale", "sinks", "alibi_slopes"),
    data=dict(query_offset=np.array([0, 1, 0, -2])),
    options=dict(dropout_rate=0.25, softcap=5.0),
)
OPERAND_SPECS = dict(bias=P("y"), sinks=P("y"), alibi_slopes=P("y"), mask=P("x"))


def causal(query, key, value, **options):
    return maskattn.dot_product_attention(query, key, value, is_causal=True, **options)


def qkv(case=SMALL, dtype=F32):
    arrays = prepared(case)[0].arrays
    return tuple(arrays[name].astype(dtype) for name in ("query", "key", "value"))


class BatchAndHeadTest(parameterized.TestCase):
    @parameterized.parameters("explicit", "auto")
    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_every_operand_follows_its_axes(self, kind):
        sent = harness.check(EVERYTHING, make_mesh(4, 2, kind), BY_BATCH_AND_HEAD, **OPERAND_SPECS)
        self.assertEqual({c.kind for c in sent}, {"all-reduce"})  # Of the shared arrays' gradients.

    @parameterized.parameters(("explicit", False), ("auto", False), ("mixed", True))
    def test_devices_send_nothing(self, kind, set_mesh):
        mesh = make_mesh(2, 2, kind)
        self.assertEmpty(harness.check(SMALL, mesh, BY_BATCH_AND_HEAD, set_mesh=set_mesh))

    def test_shardings_that_only_jit_knows(self):
        sharding = jax.NamedSharding(make_mesh(2, 2, "auto"), BY_BATCH_AND_HEAD)
        compiled = jax.jit(causal, in_shardings=sharding).lower(*qkv()).compile()
        self.assertEmpty(harness.collectives(compiled.as_text()))
        output = compiled(*qkv())
        self.assertTrue(output.sharding.is_equivalent_to(sharding, 4))
        chex.assert_trees_all_close(output, prepared(SMALL)[1].values["output"], atol=1e-5)

    @parameterized.named_parameters(
        ("two_key_heads_on_four", "explicit", 4, SMALL),
        ("two_key_heads_on_four_auto", "auto", 4, SMALL),
        ("one_key_head", "auto", 4, SMALL.but(K=1)),
        ("devices_straddle_groups", "explicit", 2, SMALL.but(N=6, K=3)),
    )
    @pytest.mark.long
    def test_fewer_key_heads_than_devices(self, kind, devices, case):
        sent = harness.check(case, make_mesh(2, devices, kind), BY_BATCH_AND_HEAD)
        # Keys that come whole get a whole gradient, so XLA may gather that, and nothing larger.
        keys_a_device = qkv(case)[1].size // 2
        self.assertLessEqual(max(c.size for c in sent), keys_a_device)
        self.assertContainsSubset(moved_floats(sent), {"all-gather"} if kind == "auto" else ())

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_second_batch_axis(self, kind):
        case = SMALL.but(
            batch=(4, 4),
            bias=(4, 1, 4, 16, 16),
            mask=lambda _: twins.from_function(_stripes),
            options=dict(dropout_rate=0.25),
        )
        sent = harness.check(case, make_mesh(2, 2, kind), P("x", "y"), bias=P("x"))
        self.assertEmpty(moved_floats(sent))

    @pytest.mark.slow
    def test_bias_that_the_entries_of_several_devices_share(self):
        case = SMALL.but(batch=(2, 2, 1), bias=(2, 1, 1, 1, 16, 16))
        sent = harness.check(case, make_mesh(2, 2, "auto"), P("x", "y"))
        self.assertIn("all-reduce", {c.kind for c in sent})

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.long
    def test_vmap_over_a_sharded_axis(self, kind):
        mapped = lambda attend: jax.vmap(attend, (0, None))
        mesh = make_mesh(2, 2, kind)
        self.assertEmpty(harness.check(SMALL.but(batch=(4, 4)), mesh, P("x", "y"), around=mapped))

    @pytest.mark.long
    def test_cotangent_sharded_unlike_the_output(self):
        for cotangent in P(), P("y", "x"):
            harness.check(SMALL, make_mesh(2, 2, "auto"), P("x"), output=cotangent)

    @pytest.mark.slow
    def test_cotangent_that_an_explicit_reshard_brings(self):
        mesh, (inputs, expected) = make_mesh(2, 2), prepared(SMALL)

        def loss(arrays, weights):
            return (jax.reshard(causal(**arrays), P()) * weights).sum()

        arrays = put(inputs.arrays, mesh, BY_BATCH_AND_HEAD)
        gradients, _ = harness.run(jax.grad(loss), mesh, arrays, inputs.cotangents["output"])
        for name, x in gradients.items():
            self.assertEqual(jax.typeof(x), jax.typeof(arrays[name]))
            np.testing.assert_allclose(
                np.float64(x), expected.values[name], 0, expected.tolerances[name]
            )

    @parameterized.parameters("explicit", "auto")
    def test_without_jit(self, kind):
        mesh = make_mesh(2, 2, kind)
        arrays = put(qkv(), mesh, BY_BATCH_AND_HEAD)
        output = causal(*arrays)
        self.assertTrue(output.sharding.is_equivalent_to(arrays[0].sharding, 4))
        chex.assert_trees_all_close(output, prepared(SMALL)[1].values["output"], atol=1e-5)

    def test_reference_and_settings_held_in_arrays(self):
        mesh = make_mesh(2, 2)
        with jax.set_mesh(mesh):
            softcap = jnp.float32(5.0)
        fn = functools.partial(causal, softcap=softcap, implementation="reference")
        output, sent = harness.run(fn, mesh, *put(qkv(), mesh, BY_BATCH_AND_HEAD))
        chex.assert_trees_all_close(
            output, jax.jit(lambda *x: fn(*x, softcap=5))(*qkv()), atol=1e-5
        )
        self.assertEmpty(sent)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_pages_follow_the_heads(self, kind):
        mesh, step = make_mesh(1, 2, kind), qkv()
        pools = [np.zeros((8, 16, 2, 8), jnp.float8_e4m3fn)] * 2
        scales = dict(key_scale=np.array([0.5, 2.0]), value_scale=np.array([3.0, 0.25]))
        table = np.arange(8).reshape(4, 2)

        def attend(pools, lengths, query, *pair):
            *pools, lengths = maskattn.append_to_pages(*pools, table, lengths, *pair, **scales)
            return maskattn.paged_attention(query, *pools, table, lengths, **scales)

        lengths, by_head = np.array([16, 5, 0, 9]), P(None, None, "y")
        placed = put(pools, mesh, by_head), lengths, *put(step, mesh, BY_BATCH_AND_HEAD)
        output, sent = harness.run(attend, mesh, *placed)
        chex.assert_trees_all_close(output, jax.jit(attend)(pools, lengths, *step), atol=1e-5)
        self.assertEmpty(sent)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_so_does_a_ragged_step(self, kind):
        mesh, step = make_mesh(1, 2, kind), [x[0] for x in qkv()]
        pools, table = [np.zeros((8, 16, 2, 8), F32)] * 2, np.arange(8).reshape(4, 2)

        def attend(pools, lengths, starts, query, *pair):
            ragged = dict(query_starts=starts)
            *pools, lengths = maskattn.append_to_pages(*pools, table, lengths, *pair, **ragged)
            return maskattn.paged_attention(query, *pools, table, lengths, **ragged)

        addresses = np.array([16, 5, 0, 9]), np.array([0, 1, 11, 11, 14])
        placed = put(pools, mesh, P(None, None, "y")), *addresses, *put(step, mesh, P(None, "y"))
        output, sent = harness.run(attend, mesh, *placed)
        chex.assert_trees_all_close(output, jax.jit(attend)(pools, *addresses, *step), atol=1e-5)
        self.assertEmpty(sent)

    def test_explain_takes_a_sharded_mask(self):
        mesh, ids = make_mesh(2, 2), np.arange(64).reshape(4, 16) % 3
        wanted = maskattn.explain(*qkv(), mask=masks.segments(ids))
        with jax.set_mesh(mesh):
            got = maskattn.explain(*qkv(), mask=masks.segments(put(ids, mesh, P("x", "y"))))
        np.testing.assert_array_equal(got.tiles, wanted.tiles)

    @pytest.mark.slow
    def test_six_devices_out_of_order_and_heads_cut_by_a_reshape(self):
        make_mesh(1, 6)  # Skips without the devices.
        mesh = jax.sharding.Mesh(jax.devices()[5::-1], "y", (jax.sharding.AxisType.Auto,))
        flat = [x.reshape(4, 16, -1) for x in qkv(SMALL.but(N=6, K=3))]
        fn = lambda *xs: causal(*(x.reshape(4, 16, -1, 8) for x in xs))
        output, _ = harness.run(fn, mesh, *put(flat, mesh, P(None, None, "y")))
        chex.assert_trees_all_close(np.asarray(output), jax.jit(fn)(*flat), atol=1e-5)
        self.assertEqual(output.sharding.shard_shape(output.shape), (4, 16, 1, 8))

    def test_settings_reach_the_part_that_is_traced_while_compiling(self):
        mesh = make_mesh(2, 2, "auto")
        with jax.enable_x64(True), jax.default_matmul_precision("highest"):
            arrays = put(qkv(dtype=np.float64), mesh, BY_BATCH_AND_HEAD)
            lowered = jax.jit(causal).lower(*arrays)
        compiled = lowered.compile()
        self.assertIn("highest", compiled.as_text())
        with jax.enable_x64(True):
            output = np.asarray(compiled(*arrays))
        np.testing.assert_allclose(output, prepared(SMALL)[1].values["output"], 0, 1e-13)

    @pytest.mark.slow
    def test_interpreted_kernel_on_explicit_axes(self):
        sent = harness.check(
            EVERYTHING,
            make_mesh(2, 2),
            BY_BATCH_AND_HEAD,
            implementation=kernel_variants.SM90.implementation(),
            **OPERAND_SPECS,
        )
        self.assertEmpty(moved_floats(sent))


def _mapped(specs, out_spec, **options):
    """Puts `attend(arrays, data)` in a `shard_map`. Arrays that `specs` does not name are whole."""

    def around(attend):
        def run(*args):
            in_specs = tuple({name: specs.get(name, P()) for name in group} for group in args)
            return jax.shard_map(attend, in_specs=in_specs, out_specs=out_spec, **options)(*args)

        return run

    return around


class InsideShardMapTest(parameterized.TestCase):
    # Indices and random numbers are the instance's own there, so these cases use neither.
    CASE = EVERYTHING.but(
        mask=lambda rng: twins.causal() & twins.segments(np.sort(rng.integers(-1, 2, (4, 24)))),
        data={},
        options={},
    )
    SPECS = dict.fromkeys(("query", "key", "value"), BY_BATCH_AND_HEAD) | OPERAND_SPECS

    def _check(self, mesh, implementation="xla", **options):
        around = _mapped(self.SPECS, BY_BATCH_AND_HEAD, **options)
        sent = harness.check(
            self.CASE,
            mesh,
            BY_BATCH_AND_HEAD,
            implementation=implementation,
            around=around,
            **OPERAND_SPECS,
        )
        self.assertEmpty(moved_floats(sent))

    def test_xla(self):
        self._check(make_mesh(2, 2))

    @pytest.mark.slow
    def test_without_check_vma(self):
        self._check(make_mesh(2, 2), check_vma=False)

    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_interpreted_kernel(self):
        self._check(make_mesh(2, 2, "auto"), kernel_variants.SM90.implementation())

    @parameterized.parameters("SM90_REPRODUCIBLE", "MMA_TMA", "MMA_CP_ASYNC")
    @pytest.mark.slow
    def test_other_kernels(self, name):
        self._check(make_mesh(4, 2), getattr(kernel_variants, name).implementation())

    def test_without_jit(self):
        mesh, (inputs, expected) = make_mesh(2, 2), prepared(SMALL)
        attend = lambda arrays: dict(output=causal(**arrays))
        mapped = jax.shard_map(attend, mesh=mesh, out_specs=BY_BATCH_AND_HEAD)
        arrays, cotangents = put((inputs.arrays, inputs.cotangents), mesh, BY_BATCH_AND_HEAD)
        with jax.set_mesh(mesh):
            results = jax.device_get(oracle.with_gradients(mapped, arrays, cotangents))
            np.testing.assert_array_equal(mapped(arrays)["output"], results["output"])
        expected.check(results)

    @parameterized.parameters("explicit", "auto")
    def test_over_some_axes_only(self, kind):
        around = _mapped(dict.fromkeys(("query", "key", "value"), P("x")), P("x"), axis_names={"x"})
        mesh = make_mesh(2, 2, kind)
        self.assertEmpty(harness.check(SMALL, mesh, BY_BATCH_AND_HEAD, around=around))


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        (P(None, None, None, "x"), P(), "query is sharded along its head size.*jax.reshard"),
        (P(), P(None, None, None, "y"), "key is sharded along its head size"),
        (P("x"), P("y"), r"query float32\[4@x,.* disagree.*jax.reshard"),
        (P("x"), P(None, None, "x"), "disagree"),
        (P(None, "x"), P("x"), "disagree"),
        (P(None, ("x", "y")), P(None, ("y", "x")), "disagree"),
    )
    def test_explicit_shardings(self, query_spec, key_spec, message):
        mesh, (query, *pair) = make_mesh(2, 2), qkv()
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(causal, put(query, mesh, query_spec), *put(pair, mesh, key_spec))

    def test_key_and_value_that_disagree(self):
        mesh = make_mesh(2, 2)
        arrays = [put(x, mesh, spec) for x, spec in zip(qkv(), (P(), P("x"), P("y")))]
        with self.assertRaisesRegex(ValueError, "disagree"):
            jax.eval_shape(causal, *arrays)

    def test_pool_sharded_by_pages(self):
        arrays = put(qkv(), make_mesh(2, 2), P("x"))
        with self.assertRaisesRegex(ValueError, "key_pages is sharded along its pages.*shard_map"):
            maskattn.paged_attention(*arrays, np.zeros((4, 1), int), np.full(4, 16))

    def test_mask_function_that_closes_over_an_array_on_the_mesh(self):
        mesh = make_mesh(2, 2)
        ids = put(np.zeros((4, 16), int), mesh, P("x"))
        mask = masks.from_function(lambda b, h, i, j: ids[b, i] == ids[b, j])
        with self.assertRaisesRegex(ValueError, "Pass them to masks.from_function"):
            jax.eval_shape(functools.partial(causal, mask=mask), *put(qkv(), mesh, P("x")))

    def test_bad_shapes_keep_their_own_errors(self):
        query, key, value = put(qkv(), make_mesh(2, 2), P("x"))
        for arguments, message in (
            ((query, key[:, 0, 0], value), "key must have shape"),
            ((query, np.ones((3, 16, 2, 8), F32), value), "same batch axes"),
            ((query, *np.ones((2, 4, 16, 3, 8), F32)), "multiple"),
        ):
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                causal(*arguments)

    def test_ring_on_an_automatic_axis_inside_a_partial_shard_map(self):
        mesh = make_mesh(2, 2, "auto")
        mapped = jax.shard_map(causal, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        # Only the compiler knows the sharding, so JAX wraps the error in one of its own.
        with self.assertRaisesRegex(jax.errors.JaxRuntimeError, "Make the other axes explicit"):
            harness.run(mapped, mesh, *put(qkv(), mesh, P("x", "y")))


if __name__ == "__main__":
    absltest.main()
