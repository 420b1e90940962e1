"""A ragged step with long chunks on sm90, whose query tiles share a block in pairs."""

import functools
import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline, skipping
from maskattn import Pallas
from maskattn._firstuse import gate
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._problem.query_tiles import QueryTiles
from maskattn._selfcheck import synthetic
from maskattn.pallas import interpreter, kinds
from tests.kernel_variants import SM90
from tests.serving_steps import Step

# Tiles of 16 tokens: two pairs and a lone tile, a single token, no token, and a part-filled pair.
CHUNKS = Step((600, 300, 40, 19), (70, 1, 0, 19), spare=(21, 3), page_size=64)
STEPS = dict(
    chunks=CHUNKS,
    features=CHUNKS.but(heads=(14, 2), page_size=16, head_size=128, features=True),
    unsplit=Step((150, 130), (150, 129), heads=(1, 1), head_size=80, dtype="float16"),
    large_heads=CHUNKS.but(lengths=(300, 45, 40, 19), heads=(8, 1), head_size=256),
    many_tiles=Step((520, 700, 9), (260, 1, 3), page_size=128, head_size=32),
)


def compile_step(name):
    step = STEPS[name]
    return offline.compile_for("h100", functools.partial(step.attend, SM90.config), step.build()[0])


def kernel_class(step, config):
    arguments = step.build()[0]
    jax.clear_caches()  # A kernel that has been traced before is not recorded.
    with kinds.recording() as found:
        jax.eval_shape(functools.partial(step.attend, config), arguments)
    return found[0].layout[0]


class PairingTest(parameterized.TestCase):
    def test_a_sequences_tiles_pair_up_from_its_first(self):
        tiles = QueryTiles(jnp.array([21, 91, 92, 92, 111]), tokens=114, size=16)
        np.testing.assert_array_equal(tiles._partners(), [0, 1, -1, 1, -1, 0, 0, 0, 1, -1, 0, 0])

    @parameterized.parameters(
        (CHUNKS, Pallas("sm90"), "PairedDecodeKernel"),
        (CHUNKS, Pallas("sm90", reproducible=True), "DecodeKernel"),
        (CHUNKS, Pallas("sm90", family="mma"), "DecodeKernel"),
        (CHUNKS.but(counts=(4, 4, 0, 4), spare=(0, 1)), Pallas("sm90"), "DecodeKernel"),
    )
    @pytest.mark.long
    def test_who_gets_it(self, step, config, name):
        self.assertEqual(kernel_class(step, config), name)


class FirstUseTest(parameterized.TestCase):
    @parameterized.parameters("features", "unsplit")
    @pytest.mark.long
    def test_the_check_runs_this_kernel(self, name):
        step = STEPS[name]
        arguments = step.build()[0]
        with (
            mock.patch.dict(os.environ, MASKATTN_INTERPRET="sm90"),
            mock.patch.object(gate, "may_run", return_value=True) as asked,
        ):
            jax.eval_shape(functools.partial(step.attend, None), arguments)
        signature = asked.call_args.args[1]
        self.assertIn("PairedDecodeKernel", signature.kinds[0].layout)
        *_, outcome = synthetic.check(GpuIdentity.interpreted("sm90"), signature)
        self.assertEqual(outcome.verdict, "ok", outcome)


class ValueTest(parameterized.TestCase):
    @pytest.mark.long
    def test_a_pair_reads_its_keys_once(self):
        with interpreter.count_reads() as launches:
            CHUNKS.check(Pallas("sm90", interpret=True))
        tiles = 3 * 5 + 3 + 1  # Of 128 keys: three blocks over 600 keys, one over 300, one over 19.
        self.assertEqual(skipping.bytes_read(launches, "key"), tiles * 128 * 64 * 2)

    @parameterized.parameters("features", "unsplit")
    @pytest.mark.gpu
    @pytest.mark.long
    def test_equals_a_padded_batch(self, name):
        STEPS[name].check(SM90.implementation())

    @pytest.mark.long
    def test_half_of_a_pair_at_the_edge_of_a_shard_runs_alone(self):
        step, partners = Step((90,), (64,), spare=(0, 1)), jnp.array([-1, 1, -1, 0, 0, 1])
        with mock.patch.object(QueryTiles, "_partners", lambda _: partners):
            step.check(Pallas("sm90", interpret=True))

    @parameterized.parameters(*STEPS)
    @pytest.mark.slow
    def test_every_step_is_right_and_compiles(self, name):
        STEPS[name].check(SM90.implementation())
        offline.skip_unless_available()
        self.assertEmpty(offline.run("h100", compile_step, name).kernel("decode").warnings)


if __name__ == "__main__":
    absltest.main()
