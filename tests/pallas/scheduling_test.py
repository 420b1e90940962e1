"""The order of work items and of their tiles: that it covers everything, and what it costs."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import cases, modelled, speed
from benchmarks.cases import Case
from maskattn import Pallas
from maskattn._backends.xla import XlaBackend
from maskattn._base import compat
from maskattn._problem.schedule import RowSchedule
from maskattn.pallas import gpu, interpreter, kinds
from maskattn.pallas.kernels import backward
from maskattn.pallas.parts.scheduler import Balance, Scheduler
from maskattn.pallas.parts.tile_order import Downwards, InPhase
from tests import conformance_cases, kernel_variants
from tests import mask_twins as twins
from tests.pallas.kernels_test import check


def _persistence(fn, *arguments):
    """Whether the forward and the backward kernel that `fn` traces are persistent."""
    with kinds.recording() as found, cases.traced_afresh():
        jax.eval_shape(fn, *arguments)
    return [x.persistent for x in dict.fromkeys(found) if x.name in ("forward", "backward")]


def _gradient(attend, x, **options):
    config = Pallas("sm90", interpret=True)
    return jax.grad(lambda x: attend(x, x, x, implementation=config, **options).sum())(x)


class GridTest(parameterized.TestCase):
    @parameterized.parameters(
        ("no mask", 8192, [True, True]),
        ("causal", 8192, [True, True]),
        ("window", 8192, [True, False]),
        ("key padding", 1024, [True, True]),
        (cases.UNEVEN_DOCUMENTS, 8192, [False, False]),
        (cases.RAGGED_PADDING, 4096, [False, False]),
        (cases.RAGGED_PADDING, 1024, [True, False]),
    )
    @pytest.mark.long
    def test_long_rows_whose_work_depends_on_data_get_a_block_each(self, family, length, wanted):
        case = Case.standard(family, length)
        run = functools.partial(_gradient, maskattn.dot_product_attention, mask=case.mask())
        self.assertEqual(_persistence(run, case.abstract()), wanted)

    @parameterized.parameters((1, True), (2, False))
    @pytest.mark.long
    def test_a_shard_map_over_several_devices_leaves_room_for_nccl(self, devices, wanted):
        mesh = jax.sharding.AbstractMesh((devices,), ("x",), (jax.sharding.AxisType.Auto,))
        run = functools.partial(_gradient, maskattn.dot_product_attention)
        mapped = jax.shard_map(run, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        found = _persistence(mapped, Case.standard("no mask").abstract())
        self.assertEqual(found, [wanted] * 2)

    @pytest.mark.long
    def test_so_does_the_ring(self):
        mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        run, spec = (
            functools.partial(_gradient, maskattn.ring_attention, axis_name="x"),
            jax.P(None, "x"),
        )
        mapped = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
        self.assertEqual(set(_persistence(mapped, Case.standard("no mask").abstract())), {False})

    def test_so_does_a_program_that_only_the_compiler_knows_to_be_sharded(self):
        if jax.device_count() < 2:
            self.skipTest("It needs two devices.")
        seen, forward = [], XlaBackend.forward

        def spy(*arguments):
            seen.append(compat.is_multi_device())
            return forward(*arguments)

        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        attend = lambda x: maskattn.dot_product_attention(x, x, x, implementation="xla")
        sharded = jax.jit(attend, in_shardings=jax.NamedSharding(mesh, jax.P("x")))
        with mock.patch.object(XlaBackend, "forward", spy):
            sharded.lower(jax.ShapeDtypeStruct((2, 24, 1, 8), jnp.float32)).compile()
        self.assertEqual((seen[0], seen[-1]), (False, True))

    @parameterized.parameters(
        (Scheduler((3, 8), 8, 2**23), 12, Balance.UNEVEN, 12),
        (Scheduler((16, 16), 8, 2**19), 132, Balance.RAGGED, 128),
        (Scheduler((5,), 14, 2**30), 4, Balance.BANDED, 4),
    )
    def test_a_rotating_deal_takes_each_item_once(self, plain, multiprocessors, balance, blocks):
        scheduler = plain.persistent(multiprocessors, balance)
        self.assertEqual((scheduler.rotates, scheduler.blocks), (True, blocks))
        block, n = np.mgrid[:blocks, :32].reshape(2, -1).astype(np.int32)
        place = lambda block, n: (n < scheduler.item_count(block), scheduler.item(block, n))
        is_item, (owner, row) = jax.jit(jax.vmap(place))(block, n)
        taken = np.stack([*owner, row], -1)[np.asarray(is_item)]
        self.assertCountEqual(map(tuple, taken.tolist()), np.ndindex(*plain.owners, plain.rows))

    @pytest.mark.long
    def test_the_kernels_follow_a_rotating_deal(self):
        ids = np.arange(512)[None] // 200
        case = conformance_cases.Case(512, 512, N=3, K=3, mask=lambda _: twins.segments(ids))
        card = mock.patch.dict(gpu._ARCH_SPECS, sm90=gpu._ARCH_SPECS["sm90"]._replace(sm_count=2))
        small_l2 = mock.patch("maskattn.pallas.parts.scheduler._L2_BYTES", 1)
        self.assertTrue(Scheduler((3,), 4, 2**30).persistent(2, Balance.UNEVEN).rotates)
        with card, small_l2, interpreter.count_reads() as launches:
            check(Pallas("sm90", True, persistent=True), case)
        self.assertEqual([x.blocks for x in launches if "preprocess" not in x.name], [2, 2])


class WalkTest(parameterized.TestCase):
    @parameterized.parameters(
        (kernel_variants.SM90, twins.causal()),
        (kernel_variants.SM100, twins.causal()),
        (
            kernel_variants.MMA_CP_ASYNC,
            twins.causal() & twins.segments(np.arange(450)[None] // 400),
        ),
    )
    @pytest.mark.gpu
    @pytest.mark.long
    def test_grouped_heads_walk_their_queries_downwards(self, variant, mask):
        check(variant.implementation(), conformance_cases.Case(450, 450, N=2, mask=lambda _: mask))

    @pytest.mark.gpu
    @pytest.mark.long
    def test_or_in_phase_under_a_window(self):
        case = conformance_cases.Case(640, 640, N=2, Dk=128, mask=lambda _: twins.window(330, 0))
        check(kernel_variants.SM90.implementation(), case)

    @parameterized.parameters(Downwards(1), InPhase())
    def test_a_walk_permutes_the_full_tiles_alone(self, walk):
        def columns(partial, full, first, row):
            steps = RowSchedule(partial, partial + full, lambda step: first + step)
            return jax.vmap(walk(steps, row).column)(jnp.arange(8, dtype=jnp.int32)) - first

        rows = np.mgrid[:3, :6, :7, :2].reshape(4, -1).astype(np.int32)
        for (partial, full, *_), found in zip(rows.T, jax.jit(jax.vmap(columns))(*rows).tolist()):
            self.assertSequenceEqual(found[:partial], range(partial))
            self.assertCountEqual(found[: partial + full], range(partial + full))


class ModelTest(parameterized.TestCase):
    @pytest.mark.long
    def test_documents_and_windows_with_grouped_heads_meet_their_target(self):
        costs = [cost for _, cost in modelled.locality(modelled.LOCALITY_CASES[-2:])]
        self.assertEqual([cost.met for cost in costs], [True, True])

    def test_the_order_has_exactly_the_tiles_with_a_visible_pair(self):
        case = Case(cases.UNEVEN_DOCUMENTS, (2, 1024, 2, 128), group=2, documents=2)
        (order,) = modelled.orders("backward", [case])
        found = np.zeros((2, 16, 8), int)
        for entry, row, tiles, columns in zip(order.owner, order.row, order.tiles, order.columns):
            np.add.at(found, (entry, columns[:tiles], row), 1)
        visible = np.asarray(case.masking().dense).reshape(2, 16, 64, 8, 128).any((2, 4))
        np.testing.assert_array_equal(found, visible)

    @pytest.mark.long
    def test_uneven_batches_meet_their_targets_and_persistence_would_not(self):
        long_documents, short_padding = modelled.BALANCE_CASES[0], modelled.BALANCE_CASES[-1]
        figures = [x for group in modelled.balance([long_documents, short_padding]) for x in group]
        self.assertEqual([figure.met for figure in figures], [True] * 4)
        draws = [dataclasses.replace(long_documents, seed=seed) for seed in range(4)]
        forced = modelled.orders("forward", draws, persistent=True)
        self.assertGreater(np.mean([modelled.over_ideal(x) for x in forced]), figures[0].value)

    @pytest.mark.long
    def test_llama_hits_l2_and_would_not_by_walking_up(self):
        for share, cost in modelled.locality([speed.GROUPED[0]]):
            self.assertLessEqual(share.value, 10)
            self.assertTrue(cost.met)
        with mock.patch.object(backward, "_tile_order", return_value=None):
            (upwards,) = modelled.orders("backward", [speed.GROUPED[0]])
        self.assertGreater(modelled.misses(upwards)[0], 0.5)


if __name__ == "__main__":
    absltest.main()
