"""A call pays for visible tiles only, and for no array with an entry a pair."""

import collections
import functools
import math
import operator
import re
import types
from unittest import mock

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import masks
from maskattn._api import explain
from maskattn._problem import coverage, schedule
from maskattn._problem.tile import ArrayTile
from tests import calls, random_masks
from tests import conformance_cases as cases
from tests import mask_twins as twins
from tests.mask_twins import runs

# No sum of these is another of them, so a tile that is visited twice shows.
_EMPTY, _PARTIAL, _FULL = 0, 2, 3


def _scheduled_tiles(problem, key_major):
    """What a walk over the schedule takes each tile for."""
    kinds = types.SimpleNamespace(PARTIAL=_PARTIAL, FULL=_FULL)
    with mock.patch.object(explain, "TileKind", kinds):
        found = explain.tile_kinds(problem, key_major=key_major)
    return found.mT if key_major else found


class _ExactSchedule(parameterized.TestCase):
    # Where the seen keys have a closed form, no loop settles a table. This share of its tiles may
    # then be partial without need.
    estimates_slack = 0.0

    def check(self, case, tiles):
        inputs, note = case.inputs(), case.mask(None).text
        grid = calls.check(**inputs.arrays).without_mask.grid(*tiles)
        allowed = inputs.allowed.reshape(-1, case.N, case.T, case.S)
        shape, (queries, keys) = (*allowed.shape[:2], *grid.shape), grid.padded

        @jax.jit
        def survey(arrays, data):
            problem = calls.check(**arrays, **data).compile().tiled(grid)
            pattern, at = problem.pattern, problem.coordinates
            whole = ArrayTile((*coverage.batch_head_shape(pattern, at), queries, keys), at)
            table, seen = schedule.plan(pattern, at)
            known = coverage.seen_keys(pattern, whole)
            seen = known if table is None else seen
            is_estimate = table is not None and known is not None
            offset = data.get("query_offset")
            dense = data["mask"].to_array(
                case.T, case.S, query_offset=offset, batch_shape=case.batch, num_heads=case.N
            )
            maps = [_scheduled_tiles(problem, key_major) for key_major in (False, True)]
            return dense, maps, True if seen is None else seen, is_estimate

        dense, maps, seen, is_estimate = jax.device_get(survey(inputs.arrays, inputs.data))
        spread = lambda x, *rest: np.broadcast_to(x, (*case.batch, case.N, *rest))
        np.testing.assert_array_equal(dense, inputs.allowed, note)

        # Queries added to fill a tile copy the last one, and added keys are hidden.
        padded = np.pad(allowed, [(0, 0), (0, 0), (0, queries - case.T), (0, 0)], "edge")
        padded = np.pad(padded, [(0, 0), (0, 0), (0, 0), (0, keys - case.S)])
        tiled = padded.reshape(*shape[:3], tiles[0], shape[3], tiles[1])
        wanted = np.select([tiled.all((3, 5)), tiled.any((3, 5))], [_FULL, _PARTIAL], _EMPTY)
        for got in (spread(x, *grid.shape).reshape(shape) for x in maps):
            needless = (got == _PARTIAL) & (wanted != _PARTIAL)
            self.assertLessEqual(needless.mean(), self.estimates_slack * is_estimate, note)
            np.testing.assert_array_equal(got[~needless], wanted[~needless], note)
        seen = spread(seen, 1, keys).reshape(*shape[:2], keys)[..., : case.S]
        np.testing.assert_array_equal(seen, allowed.any(2), note)

    def check_random(self, seed):
        tiles = [(16, 32), (32, 64), (64, 32)][seed % 3]
        self.check(random_masks.case(seed, Dk=1), tiles)


def families(length):
    """The masks in common use, for two rows of `length` tokens."""
    rng, slots = np.random.default_rng(0), np.arange(length)
    counts = [length // 3, 1, length // 4]
    documents = runs([2, 0, 7, 1], [*counts, length - sum(counts)])
    blocks = np.array([[1, 0, 0, 1], [0, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1]], bool)
    return dict(
        causal=twins.causal(),
        window=twins.window(length // 5, 3),
        chunked=twins.chunked(length // 3) & twins.causal(),
        prefix_lm=twins.causal() | twins.prefix([length // 3, 0]),
        documents=twins.causal() & twins.segments(np.stack([documents, documents[::-1]])),
        interleaved_ids=twins.segments(np.where(slots * 4 // length % 2, 1, slots % 2 * 2)),
        no_arrays=~twins.causal(),
        left_padding=twins.causal() & twins.padding(key=slots >= [[length // 2 + 1], [0]]),
        block_sparse=twins.dense(
            blocks[slots * 4 // length][:, slots * 4 // length] & (rng.random(length) < 0.99)
        ),
    )


class ExactScheduleTest(_ExactSchedule):
    """In both directions: visited tiles are those with a visible pair, and masked ones need it."""

    @parameterized.named_parameters(*families(500).items())
    @pytest.mark.lower_bound
    def test_common_mask(self, mask):
        self.check(cases.Case(500, 500, (2,), Dk=1, mask=lambda _: mask), (32, 64))

    @parameterized.parameters(range(1000, 1006))
    @pytest.mark.long
    def test_random_composition(self, seed):
        self.check_random(seed)

    @parameterized.parameters(range(1006, 1024))
    @pytest.mark.long
    def test_further_random_composition(self, seed):
        self.check_random(seed)

    def test_the_largest_sizes_and_offsets_do_not_overflow(self):
        top = cases.INT32_MAX
        left, right, size = [top, top, 2**30, 0], [top, top, 0, 2**30], [top, top, 2**30 + 9, top]
        offsets = dict(query_offset=np.array([2**30, -(2**30)] * 2))
        for mask in twins.window(left, right), twins.chunked(size):
            self.check(cases.Case(40, 70, (4,), mask=lambda _, m=mask: m, data=offsets), (16, 32))

    def test_masks_that_leave_no_key_unseen_need_no_search_for_one(self):
        x = np.zeros((100, 1, 1), np.float32)
        for arguments in (
            {},
            dict(is_causal=True),
            dict(mask=masks.causal(), query_offset=0),
            dict(local_window_size=(3, 0)),
            dict(mask=masks.causal() | masks.prefix(3)),
        ):
            problem = calls.check(x, x, x, **arguments).compile()
            pattern, at = problem.pattern, problem.coordinates
            self.assertTrue(schedule.no_token_fully_masked(pattern, at), arguments)


@pytest.mark.slow
class LongExactScheduleTest(_ExactSchedule):
    estimates_slack = 0.1  # Only seed 1152 needs it: a window and ids that recur, in 6 tiles of 64.

    @parameterized.parameters(range(1024, 1400))
    def test_random_composition(self, seed):
        self.check_random(seed)


def _largest_array(jaxpr):
    """In elements, among all that a program computes."""
    sizes = [math.prod(v.aval.shape) for eqn in jaxpr.eqns for v in eqn.outvars]
    return max([0, *sizes, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


_LONG = 2**17
_IMPLEMENTATIONS = "xla", maskattn.Pallas("sm90", interpret=True)


def _gradient(implementation, x, bias=None, **arguments):
    def loss(x, bias):
        attend = functools.partial(maskattn.dot_product_attention, implementation=implementation)
        return attend(x, x, x, bias, **arguments).astype(jnp.float32).sum()

    return jax.grad(loss, (0, 1))(x, bias)


def _structured(ids):
    local = masks.window(left=ids[0], right=0) & masks.chunked(ids[1], positions=ids)
    real = masks.padding(query=ids > 0, key=ids > 0) & masks.lengths(query=ids[2], key=ids[3])
    return (masks.segments(ids) & ~masks.chunked(9) | local | masks.prefix(ids[4])) & real


class MemoryTest(parameterized.TestCase):
    def largest(self, implementation, make_arguments, length=_LONG):
        x = jax.ShapeDtypeStruct((length, 1, 16), jnp.bfloat16)
        ids = jax.ShapeDtypeStruct((length,), jnp.int32)
        fn = lambda x, ids: _gradient(implementation, x, **make_arguments(ids))
        return _largest_array(jax.make_jaxpr(fn)(x, ids).jaxpr)

    def test_the_measure_sees_the_references_scores(self):
        self.assertGreaterEqual(self.largest("reference", lambda _: {}), _LONG**2)

    @parameterized.parameters(*_IMPLEMENTATIONS)
    def test_structured_masks_and_score_steps_hold_no_entry_a_pair(self, implementation):
        def arguments(ids):
            learned = dict(sinks=jnp.ones(1), alibi_slopes=jnp.ones(1), bias=ids.astype(float))
            dropout = dict(dropout_rate=0.1, dropout_rng=jax.random.key(0))
            return dict(mask=_structured(ids), is_causal=True, softcap=9.0, **learned, **dropout)

        self.assertLessEqual(self.largest(implementation, arguments), _LONG**2 // 256)

    @parameterized.parameters(*_IMPLEMENTATIONS)
    def test_a_function_holds_one_bit_a_pair(self, implementation):
        fn = lambda b, h, i, j, ids: ids[i] > ids[j]
        arguments = lambda ids: dict(mask=masks.from_function(fn, ids))
        self.assertLessEqual(self.largest(implementation, arguments), _LONG**2 // 32)

    @pytest.mark.long
    def test_compiled_scratch_memory_grows_linearly(self):
        def scratch(length):
            x = jax.ShapeDtypeStruct((length, 2, 64), jnp.float32)
            fn = jax.jit(functools.partial(_gradient, "xla", local_window_size=(4096, 0)))
            return fn.lower(x).compile().memory_analysis().temp_size_in_bytes

        self.assertLessEqual(scratch(_LONG), 8.5 * scratch(_LONG // 8))

    @parameterized.product(
        implementation=_IMPLEMENTATIONS,
        shape=[(1, 8, 8192, 8192), (4, 1, 1, 8192, 8192), (1, 2, 1, 1, 8192), (4, 2, 8, 8192, 1)],
    )
    @pytest.mark.long
    def test_a_broadcast_bias_gradient_is_no_larger_than_the_bias(self, implementation, shape):
        x = jax.ShapeDtypeStruct((4, 2, 8192, 8, 16), jnp.bfloat16)
        bias = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        program = jax.make_jaxpr(functools.partial(_gradient, implementation))(x, bias)
        # Kernels widen heads to 64 features, and an accelerator's step holds 2**25 scores.
        self.assertLessEqual(_largest_array(program.jaxpr), max(bias.size, 4 * x.size, 2**25))


def _layers_gradient(implementation, join, rows, x, ids):
    """Each layer builds its own mask, from its row of `ids`."""

    def loss(x):
        for row in rows:
            mask = join(masks.causal(), masks.segments(ids[row]))
            x = maskattn.dot_product_attention(x, x, x, mask=mask, implementation=implementation)
        return x.astype(jnp.float32).sum()

    return jax.grad(loss)(x)


class SharingTest(parameterized.TestCase):
    def work(self, join, rows, target=None):
        """The loops and reductions that build schedules."""
        fn = functools.partial(_layers_gradient, "pallas" if target else "xla", join, rows)
        arguments = np.zeros((2048, 1, 64), jnp.bfloat16), np.zeros((2, 2048), np.int32)
        if target:
            hlo = offline.compile_in_worker(target, fn, *arguments).hlo
        else:
            hlo = jax.jit(fn).lower(*arguments).compile().as_text()
        return collections.Counter(re.findall(r" (while|reduce)\(.*maskattn_schedule", hlo))

    @parameterized.parameters((operator.and_, 0), (operator.or_, 1))
    @pytest.mark.long
    def test_layers_that_share_a_mask_share_one_schedule(self, join, loops):
        one = self.work(join, [0])
        self.assertEqual(one["while"], loops)
        self.assertNotEmpty(one)
        self.assertEqual(self.work(join, [0, 0, 0]), one)
        self.assertEqual(self.work(join, [0, 1]), one + one)

    @pytest.mark.slow
    def test_on_a_gpu_they_share_one_for_each_pass(self):
        offline.skip_unless_available()
        self.assertIn(self.work(operator.or_, [0, 0, 0], "h100")["while"], (1, 2))


class UnusedFeatureTest(parameterized.TestCase):
    @parameterized.parameters(
        (dict(softcap=5.0), "tanh"),
        (dict(alibi_slopes=np.ones(1, np.float32)), "abs"),
        (dict(dropout_rate=0.5, dropout_rng=np.zeros(2, np.uint32)), "xor"),
    )
    def test_adds_no_instruction(self, arguments, primitive):
        x = jax.ShapeDtypeStruct((512, 1, 64), jnp.bfloat16)
        uses = lambda **more: (
            f" {primitive} "
            in str(jax.make_jaxpr(functools.partial(_gradient, "xla", is_causal=True, **more))(x))
        )
        self.assertEqual((uses(**arguments), uses()), (True, False))


if __name__ == "__main__":
    absltest.main()
