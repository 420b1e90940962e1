"""Sequences that are split over devices: the ring, on explicit axes and as `ring_attention`."""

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
from maskattn._base.arrays import pack_bits
from maskattn._problem.coordinates import TokenRuns
from maskattn.pallas import interpreter
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests import sharding_harness as harness
from tests.conformance_cases import BF16, CASES, F16, F32, Case, prepared
from tests.sharding_harness import make_mesh, moved_floats, put

BY_BATCH_AND_SEQUENCE = P("x", "y")


def _documents(_):
    """The first row's first device is all padding, and the second row's last."""
    real = np.stack([twins.runs([0, 1], [13, 27]), twins.runs([1, 0], [29, 11])])
    ids = np.stack([twins.runs([0, 1], [22, 18]), twins.runs([3, -1, 1], [7, 2, 31])])
    return twins.window(17, 2) & twins.padding(real, real) & twins.segments(ids)


def _stripes(batch, head, i, j):
    return (i + 2 * j + batch + head) % 7 < 4


def _tree(rng):
    nearby = twins.chunked(15) | twins.prefix(np.array([3, 0]))
    lengths = twins.lengths([40, 33], [51, 56])
    return (nearby | ~twins.from_function(_stripes)) & lengths


class _EveryOtherFeature(Case):
    """Two of its 16-bit keys or values side by side have the bits of a subnormal float32."""

    def inputs(self, seed=0):
        inputs, even = super().inputs(seed), np.arange(self.Dk) % 2 == 0
        return inputs.replace(**{name: inputs.arrays[name] * even for name in ("key", "value")})


CAUSAL = Case(40, 40, (2,), N=4, K=2, Dk=16, dtype=F16, options=dict(is_causal=True))
RING_CASES = dict(
    documents=CAUSAL.but(mask=_documents, options={}, learned=("sinks",)),
    every_score=CAUSAL.but(
        S=56,
        Dv=8,
        dtype=BF16,
        mask=_tree,
        bias=(4, 40, 56),
        learned=("scale", "sinks", "alibi_slopes"),
        data=dict(query_offset=np.array([16, -3])),
        options=dict(dropout_rate=0.25, softcap=5.0),
    ),
    unmasked=_EveryOtherFeature(40, 40, (2,), N=2, Dk=16, lse=False),
    dense=CAUSAL.but(
        S=200, options={}, mask=lambda rng: twins.dense(rng.random((2, 1, 40, 200)) < 0.02)
    ),
    key_bias=CAUSAL.but(bias=(2, 1, 1, 40)),
    row_bias=CAUSAL.but(bias=(2, 1, 40, 1)),
    positions=CAUSAL.but(
        options={},
        mask=lambda _: (
            twins.chunked(6, twins.positions_in_runs([9, 31]))
            | twins.prefix(2, twins.positions_in_runs([9, 31]))
        ),
    ),
)


class ShardedSequenceTest(parameterized.TestCase):
    def _check(self, case, mesh, spec=BY_BATCH_AND_SEQUENCE, **options):
        sent = harness.check(case, mesh, spec, **options)
        self.assertEqual(moved_floats(sent), {"collective-permute"})

    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_masks_count_in_global_positions(self):
        self._check(RING_CASES["documents"], make_mesh(2, 4), mask=P("x", "y"))

    @pytest.mark.slow
    def test_every_score_feature(self):
        self._check(RING_CASES["every_score"], make_mesh(2, 4), bias=P(None, "y"))

    @pytest.mark.long
    def test_automatic_axis_with_sharded_heads(self):
        self._check(CAUSAL, make_mesh(4, 2, "auto"), P(None, "x", "y"))

    def test_float32(self):
        self._check(CAUSAL.but(dtype=F32), make_mesh(2, 4))

    @pytest.mark.long
    def test_eight_devices_on_two_axes(self):
        self._check(RING_CASES["unmasked"], make_mesh(2, 4), P(None, ("y", "x")))

    @pytest.mark.long
    def test_interpreted_kernel(self):
        case = RING_CASES["documents"].but(batch=(2,), N=1, K=1)
        self._check(case, make_mesh(2, 2), implementation=kernel_variants.SM90.implementation())

    @pytest.mark.slow
    def test_whole_keys_do_not_travel(self):
        sent = harness.check(CAUSAL, make_mesh(2, 2), P("x", "y"), key=P("x"), value=P("x"))
        self.assertEqual({c.kind for c in sent}, {"all-reduce"})

    @pytest.mark.long
    def test_sharded_keys_stay_for_whole_queries(self):
        keys = dict(key=P("x", "y"), value=P("x", "y"))
        sent = harness.check(RING_CASES["documents"], make_mesh(2, 4), P("x"), **keys)
        self.assertEqual({c.kind for c in sent}, {"all-reduce"})

    @parameterized.product(name=tuple(RING_CASES), kind=("explicit", "auto", "mixed"))
    @pytest.mark.slow
    def test_every_case(self, name, kind):
        by_row = P(None, "y") if name == "every_score" else P("x", None, "y")
        self._check(RING_CASES[name], make_mesh(2, 4, kind), bias=by_row)

    @parameterized.product(
        name=("causal_192", "padding", "window_softcap_256", "dense_bias", "empty_at_first"),
        variant=("SM90", "SM90_REPRODUCIBLE", "MMA_TMA", "MMA_CP_ASYNC"),
    )
    @pytest.mark.slow
    def test_conformance_cases_on_every_kernel(self, name, variant):
        implementation = getattr(kernel_variants, variant).implementation()
        harness.check(CASES[name], make_mesh(2, 2), P(None, "y"), implementation=implementation)

    @pytest.mark.slow
    def test_one_token_a_device(self):
        self._check(CAUSAL.but(T=4, S=4, bias=(4, 4, 4)), make_mesh(2, 4), bias=P(None, "y"))

    @pytest.mark.slow
    def test_queries_and_keys_on_different_axes(self):
        keys = dict(key=P(None, "x"), value=P(None, "x"))
        harness.check(RING_CASES["every_score"], make_mesh(2, 4), P(None, "y"), **keys)

    @pytest.mark.slow
    def test_gradient_under_remat_and_scan(self):
        mesh, (inputs, _) = make_mesh(1, 4), prepared(CAUSAL)
        arrays = jax.tree.map(lambda x: x.astype(F32), inputs.arrays)
        policy = jax.checkpoint_policies.save_only_these_names(maskattn.RESIDUAL_NAME)

        def loss(arrays, implementation):
            @functools.partial(jax.checkpoint, policy=policy)
            def layer(query, left):
                mask = masks.window(left=left, right=0)
                given = arrays | dict(query=query, mask=mask, implementation=implementation)
                return maskattn.dot_product_attention(**given), None

            return jnp.sin(jax.lax.scan(layer, arrays["query"], np.array([3, 99]))[0]).sum()

        gradient = lambda name: jax.grad(functools.partial(loss, implementation=name))
        got, _ = harness.run(gradient("xla"), mesh, put(arrays, mesh, P(None, "y")))
        chex.assert_trees_all_close(got, jax.jit(gradient("reference"))(arrays), atol=1e-5)


def _ring_attention(case, devices, order, implementation="xla", **shard_map_options):
    """Runs a case as a user would: reorders on the host, maps, and restores the order."""
    inputs, expected = prepared(case)
    inputs, mesh = inputs.poisoned(), make_mesh(1, devices, "auto")
    into, back = (
        functools.partial(fn, num_shards=devices) if order == "zigzag" else lambda x, axis: x
        for fn in (maskattn.zigzag, maskattn.unzigzag)
    )

    def token_axis(path, x):
        name = jax.tree_util.keystr(path)
        if "bias" in name or name.endswith(".array"):
            return -2 if x.shape[-2] > 1 else None
        if "mask" in name:
            return -1 if np.shape(x)[-1:] == (case.T,) else None
        return 1 if x.ndim > 2 else None

    def each(fn, tree):
        return jax.tree.map_with_path(lambda path, x: fn(x, token_axis(path, x)), tree)

    reorder = lambda fn: lambda x, axis: x if axis is None else fn(x, axis=axis)
    spec = lambda x, axis: P() if axis is None else P(*[None] * (axis % x.ndim), "y")

    def attend(arrays, data):
        options = dict(axis_name="y", order=order, implementation=implementation, **inputs.options)
        results = maskattn.ring_attention(**arrays, **data, **options, return_residual=True)
        return {n: x for n, x in zip(("output", "lse"), results) if n in inputs.cotangents}

    def both_passes(arrays, data, cotangents):
        specs = each(spec, (arrays, data))
        mapped = jax.shard_map(attend, in_specs=specs, out_specs=P(None, "y"), **shard_map_options)
        return oracle.with_gradients(lambda arrays: mapped(arrays, data), arrays, cotangents)

    args = each(reorder(into), (inputs.arrays, inputs.data, inputs.cotangents))
    results, sent = harness.run(both_passes, mesh, *args)
    expected.check(each(reorder(back), jax.device_get(results)))
    return sent


class RingAttentionTest(parameterized.TestCase):
    @parameterized.parameters(
        ("documents", 4, "zigzag"), ("every_score", 2, "zigzag"), ("dense", 8, "contiguous")
    )
    @pytest.mark.long
    def test_equals_the_whole_sequence(self, name, devices, order):
        sent = _ring_attention(RING_CASES[name], devices, order)
        self.assertEqual(moved_floats(sent), {"collective-permute"})

    @parameterized.product(
        name=tuple(RING_CASES), order=("contiguous", "zigzag"), check_vma=(True, False)
    )
    @pytest.mark.slow
    def test_every_case(self, name, order, check_vma):
        _ring_attention(RING_CASES[name], 4, order, check_vma=check_vma)

    @parameterized.parameters("SM90", "SM90_REPRODUCIBLE", "MMA_TMA", "MMA_CP_ASYNC")
    @pytest.mark.slow
    def test_every_score_on_every_kernel(self, variant):
        implementation = getattr(kernel_variants, variant).implementation()
        _ring_attention(RING_CASES["every_score"], 2, "zigzag", implementation)

    @parameterized.parameters(("contiguous", 10), ("zigzag", 16))
    @pytest.mark.long
    def test_hidden_steps_launch_no_kernel(self, order, steps):
        case = Case(256, 256, Dv=17, Dk=16, options=dict(is_causal=True))
        prepared(case)
        with interpreter.count_reads() as launches:
            _ring_attention(case, 4, order, maskattn.Pallas("sm90", interpret=True))
        backward = [launch for launch in launches if "backward" in launch.name]
        self.assertLen(backward, steps)
        self.assertLen(launches, 3 * steps)  # With the forward kernel and the preprocessing.

    @pytest.mark.long
    def test_a_hidden_block_adds_exactly_nothing(self):
        arrays = [x.astype(F32) for x in prepared(CAUSAL)[0].arrays.values()]
        ring = functools.partial(maskattn.ring_attention, is_causal=True, axis_name="y")
        mesh = make_mesh(1, 4, "auto")
        mapped = jax.jit(
            jax.shard_map(ring, mesh=mesh, in_specs=P(None, "y"), out_specs=P(None, "y"))
        )
        query, *pair = arrays
        changed = [np.where(np.arange(40)[:, None, None] < 25, x, 1e30) for x in pair]
        before, after = (np.asarray(mapped(query, *x))[:, :25] for x in (pair, changed))
        np.testing.assert_array_equal(after, before)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.slow
    def test_heads_sharded_outside_the_shard_map(self, kind):
        def around(_):
            def attend(arrays, data):
                results = maskattn.ring_attention(**arrays, is_causal=True, axis_name="y")
                return dict(output=results)

            specs = dict(in_specs=P(None, "y"), out_specs=P(None, "y"))
            return jax.shard_map(attend, axis_names={"y"}, **specs)

        case, mesh = CAUSAL.but(lse=False), make_mesh(2, 2, kind)
        sent = harness.check(case, mesh, P(None, "y", "x"), around=around)
        self.assertEqual(moved_floats(sent), {"collective-permute"})

    @pytest.mark.long
    def test_two_axes_in_another_order_than_the_mesh_has_them(self):
        rng, axes = np.random.default_rng(0), ("y", "x")
        x, ids = rng.normal(size=(1, 16, 1, 4)).astype(F32), rng.integers(0, 2, (1, 16))

        def attend(fn, x, ids, **options):
            return fn(x, x, x, mask=masks.causal() & masks.segments(ids), **options)

        ring = functools.partial(attend, maskattn.ring_attention, axis_name=axes, order="zigzag")
        mapped = jax.shard_map(ring, in_specs=P(None, axes), out_specs=P(None, axes))
        output, _ = harness.run(mapped, make_mesh(2, 2, "auto"), *maskattn.zigzag((x, ids), 4))
        whole = functools.partial(
            attend, maskattn.dot_product_attention, implementation="reference"
        )
        output = maskattn.unzigzag(np.asarray(output), 4)
        chex.assert_trees_all_close(output, jax.jit(whole)(x, ids), atol=1e-5)

    def _trace(self, shape=(1, 8, 2, 4), key_shape=None, **options):
        def attend():
            query, key = jnp.ones(shape), jnp.ones(key_shape or shape)
            return maskattn.ring_attention(query, key, key, **dict(axis_name="y") | options)

        mapped = jax.shard_map(attend, mesh=make_mesh(1, 4), in_specs=(), out_specs=P(None, "y"))
        return jax.jit(mapped).trace()

    @parameterized.parameters(
        (dict(axis_name="z"), ValueError, r"axis_name must be an axis .*\('x', 'y'\).*got 'z'"),
        (dict(axis_name=("y", "y")), ValueError, "distinct"),
        (dict(axis_name=()), ValueError, "axis_name must be"),
        (dict(axis_name=["y"]), ValueError, "axis_name must be"),
        (dict(order="striped"), ValueError, "order must be"),
        (dict(order="zigzag", shape=(1, 7, 2, 4)), ValueError, "multiple of 8"),
        (dict(implementation="reference"), ValueError, "has no ring"),
        (dict(mask=np.ones((8, 8), bool)), ValueError, r"mask must broadcast .*\(1, 2, 8, 32\)"),
        (dict(mask=masks.padding(key=np.ones(32, bool))), ValueError, r"shape \(1, 8\)"),
        (dict(mask=masks.causal(), key_shape=(1, 6, 2, 4)), ValueError, "query_offset=-8"),
        (dict(key_scale=1.0), TypeError, "ring_attention.* keyword argument 'key_scale'"),
        (dict(causal=True), TypeError, "ring_attention.* keyword argument 'causal'"),
    )
    def test_bad_input(self, options, error, message):
        with self.assertRaisesRegex(error, message):
            self._trace(**options)

    def test_outside_a_shard_map(self):
        x = np.ones((1, 8, 2, 4), F32)
        with self.assertRaisesRegex(ValueError, "Outside a shard_map, call dot_product_attention"):
            maskattn.ring_attention(x, x, x, axis_name="y")

    def test_no_keys(self):
        output = self._trace(key_shape=(1, 0, 2, 4)).lower().compile()()
        np.testing.assert_array_equal(output, np.zeros((1, 32, 2, 4)), strict=False)


class OrderTest(parameterized.TestCase):
    def test_each_shard_gets_a_chunk_from_either_end(self):
        order = maskattn.zigzag(np.arange(12), 3, axis=0)
        self.assertIsInstance(order, np.ndarray)
        self.assertEqual(order.tolist(), [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7])

    @parameterized.parameters(1, 2, 3, 8)
    def test_unzigzag_undoes_it(self, shards):
        tree = dict(tokens=jnp.arange(96).reshape(2, 48), x=np.arange(288.0).reshape(2, 48, 3))
        restored = maskattn.unzigzag(maskattn.zigzag(tree, shards), shards)
        chex.assert_trees_all_equal(restored, tree)

    @parameterized.parameters("explicit", "auto")
    def test_sharded_argument(self, kind):
        mesh, x = make_mesh(2, 4, kind), np.arange(32).reshape(2, 16)
        result = maskattn.zigzag(put(x, mesh, P("x", "y")), 4, axis=-1)
        np.testing.assert_array_equal(result, maskattn.zigzag(x, 4))
        self.assertEqual(jax.typeof(result), jax.typeof(put(x, mesh, P("x", "y"))))

    @parameterized.parameters(
        ((np.ones((2, 12)), 4), ValueError, r"multiple of 2 \* num_shards = 8, got shape \(2, 12"),
        ((np.ones(8), 4), ValueError, "must have an axis 1"),
        ((np.ones((2, 8)), 0), ValueError, "num_shards must be at least 1"),
        ((np.ones((2, 8)), 2.0), TypeError, "num_shards must be a Python int"),
        ((np.ones((2, 8)), 2, None), TypeError, "axis must be a Python int"),
        (("tokens", 2), TypeError, "x must be an array"),
    )
    def test_bad_input(self, args, error, message):
        for fn in maskattn.zigzag, maskattn.unzigzag:
            with self.assertRaisesRegex(error, message):
                fn(*args)

    @parameterized.product(length=(2, 46, 64, 70), balanced=(False, True))
    def test_packed_bits_are_cut_at_any_offset(self, length, balanced):
        visible = np.random.default_rng(0).random((1, 1, 3, 3 * length)) < 0.5

        @jax.jit
        def cut_and_expected(device):
            keys = TokenRuns.of(device, 3, length, balanced)
            cut = keys.take_bits(pack_bits(jnp.asarray(visible)), 3)
            return cut, pack_bits(jnp.asarray(visible)[..., keys.indices()])

        for device in range(3):
            np.testing.assert_array_equal(*cut_and_expected(device))


if __name__ == "__main__":
    absltest.main()
