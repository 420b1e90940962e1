"""What is particular to the kernels: their tiles, memory, division of work and machine code."""

import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.experimental.pallas import mosaic_gpu as plgpu

import maskattn
from benchmarks import offline
from maskattn import Pallas, masks
from maskattn._api import call
from maskattn._api.options import Options, StoredKV
from maskattn._problem.backend import WantedGradients
from maskattn.pallas import gpu, interpreter
from maskattn.pallas.backend import PallasBackend
from maskattn.pallas.kernels import backward
from maskattn.pallas.parts import launch, pipeline
from maskattn.pallas.parts.scheduler import Scheduler
from tests import kernel_variants, oracle
from tests import mask_twins as twins
from tests.conformance_cases import Case

_REAL = np.arange(200) >= 70
PADDED = Case(200, 200, N=2, mask=lambda _: twins.causal() & twins.padding(_REAL, _REAL))


def both_passes(implementation, query, key, value):
    attend = lambda *x: maskattn.dot_product_attention(
        *x, is_causal=True, query_offset=0, implementation=implementation
    )
    output, pull_back = jax.vjp(attend, query, key, value)
    return pull_back(output)


def shapes(key_size, value_size=None, *, batch=1, queries=512, keys=512, heads=2, dtype="bfloat16"):
    sizes = (queries, key_size), (keys, key_size), (keys, value_size or key_size)
    return [jax.ShapeDtypeStruct((batch, n, heads, size), dtype) for n, size in sizes]


def compile_both_passes(target, *arrays):
    return offline.compile_for(target, lambda *x: both_passes("pallas", *x), *arrays)


def check(implementation, case):
    inputs = case.inputs()
    oracle.expect(inputs).check(oracle.run(implementation, inputs))


def problem_of(query, key, value, **options):
    return call.check(query, StoredKV(key, value), Options(**options)).compile()


def chosen_kernels(arch, arrays, reproducible=False, **options):
    problem = jax.eval_shape(lambda *x: problem_of(*x, **options), *arrays)
    kernels = PallasBackend(gpu.Gpu.named(arch, interpret=True), reproducible)
    found = kernels.forward_kernel(problem), *kernels.backward_kernels(problem, WantedGradients())
    return [kernel for kernel in found if kernel]


class TilesTest(parameterized.TestCase):
    @parameterized.product(arch=gpu.ARCHS, dtype=("bfloat16", "float32"))
    @pytest.mark.long
    def test_every_head_size_has_tiles_that_fit(self, arch, dtype):
        sizes, needed = (8, 32, 64, 72, 128) + (192, 256) * (dtype == "bfloat16"), []
        for dk, dv, queries in itertools.product(sizes, sizes, (1, 197, 512)):
            arrays = shapes(dk, dv, queries=queries, keys=max(queries, 197), dtype=dtype)
            for chosen in (
                chosen_kernels(arch, arrays),
                chosen_kernels(arch, arrays, True, softcap=9),
            ):
                needed += [launch.shared_bytes(kernel.scratch()) for kernel in chosen]
        self.assertLessEqual(max(needed), gpu.Gpu.named(arch).smem_bytes)

    @parameterized.product(variant=kernel_variants.ALL, size=(24, 96, 160, 192, 216))
    @pytest.mark.slow
    def test_head_sizes_that_are_no_power_of_two(self, variant, size):
        case = Case(70, 70, N=1, K=1, Dk=size, Dv=size, mask=lambda _: twins.causal())
        check(variant.implementation(), case)

    @parameterized.parameters(
        (kernel_variants.SM90, (64, 32, 1), (64, 64, 1)),
        (kernel_variants.SM90, (128, 64, 3), (64, 128, 3)),
        (kernel_variants.SM100, (256, 64, 3), (128, 128, 2)),
        (kernel_variants.MMA_TMA, (64, 128, 2), (32, 128, 1)),
        (kernel_variants.MMA_CP_ASYNC, (128, 32, 3), (128, 64, 1)),
    )
    @pytest.mark.gpu
    @pytest.mark.long
    def test_other_tiles_give_the_same(self, variant, forward, backward):
        check(variant.implementation(forward_tiles=forward, backward_tiles=backward), PADDED)


class DivisionTest(parameterized.TestCase):
    @pytest.mark.long
    def test_query_heads_spread_over_blocks_when_there_are_too_few(self):
        with (
            mock.patch.object(backward, "_QUERIES_PER_ITEM", 512),
            interpreter.count_reads() as launches,
        ):
            check(Pallas("sm90", True), PADDED.but(N=4))
        self.assertEqual(launches[-1].blocks, 2 * 2)  # Two tiles of keys, two pairs of heads.

    @parameterized.parameters("sm90", "sm100", "sm80")
    @pytest.mark.long
    def test_the_fused_backward_takes_five_products_and_the_reproducible_seven(self, arch):
        x = jnp.ones((1, 256, 1, 128), jnp.bfloat16)
        for reproducible, wanted in (False, 5), (True, 7):
            config = Pallas(arch, True, reproducible=reproducible)
            attend = lambda x, c=config: maskattn.dot_product_attention(x, x, x, implementation=c)
            pull_back = jax.vjp(attend, x)[1]
            with interpreter.count_reads() as launches:
                pull_back(x)
            work = [m * n * k * c for x in launches for (_, m, n, k), c in x.matmuls.items()]
            self.assertEqual(sum(work), wanted * 256**2 * 128)

    @parameterized.parameters("sm90", "sm80")
    def test_decoding_splits_the_live_keys_and_reads_them_once(self, arch):
        query, cache = jnp.ones((1, 1, 8, 64), jnp.bfloat16), jnp.ones((1, 2048, 1, 64), "bfloat16")
        with interpreter.count_reads() as launches:
            maskattn.dot_product_attention(
                query, cache, cache, mask=masks.lengths(key=640), implementation=Pallas(arch, True)
            )
        decode, _ = launches
        self.assertRegex(decode.name, "^maskattn_decode_")
        self.assertGreater(decode.blocks, 1)
        for name in "key", "value":
            self.assertEqual(decode.bytes_read[f"inputs.{name}.data"], 640 * 64 * 2)


class PersistentTest(parameterized.TestCase):
    """Three blocks share the items of a pass. Those of the first 256 tokens have no work."""

    real = np.arange(640) >= 260
    case = Case(640, 640, N=2, K=2, mask=lambda _, x=real: twins.causal() & twins.padding(x, x))

    def run_on_three_blocks(self, persistent, inputs, arch="sm90"):
        card = mock.patch.dict(gpu._ARCH_SPECS, {arch: gpu._ARCH_SPECS[arch]._replace(sm_count=3)})
        with card, interpreter.count_reads() as launches:
            found = oracle.run(Pallas(arch, True, persistent=persistent), inputs)
        return found, [x.blocks for x in launches if "preprocess" not in x.name]

    @parameterized.parameters(("sm90", [10, 10]), ("sm100", [6, 10]))
    @pytest.mark.long
    def test_more_items_than_blocks_give_the_same_bits(self, arch, items):
        inputs = self.case.inputs()
        runs = (self.run_on_three_blocks(x, inputs, arch) for x in (True, False))
        (looped, few), (plain, many) = runs
        self.assertEqual((few, many), ([3, 3], items))
        for found in looped, plain:
            oracle.expect(inputs).check(found)
        np.testing.assert_array_equal(looped["output"], plain["output"])

    @pytest.mark.long
    def test_three_consumers_go_from_item_to_item(self):
        self.assertEqual(chosen_kernels("sm90", shapes(64, queries=650, keys=650))[0].consumers, 3)
        inputs = Case(650, 650, N=1, K=1, mask=lambda _: twins.causal()).inputs()
        found, blocks = self.run_on_three_blocks(True, inputs)
        self.assertEqual(blocks, [3, 3])
        oracle.expect(inputs).check(found)

    @parameterized.parameters(False, True)
    @pytest.mark.long
    def test_tcgen05_streams_a_bias_from_item_to_item(self, ragged):
        size = 640 - 3 * ragged
        case = Case(size, size, N=2, K=2, bias=(2, size, size), mask=lambda _: twins.causal())
        inputs = case.inputs()
        found, blocks = self.run_on_three_blocks(True, inputs, "sm100")
        self.assertEqual(blocks, [3, 3])
        oracle.expect(inputs).check(found)

    @parameterized.product(items=(1, 2, 3, 4, 5, 7, 11, 12, 13), blocks=(1, 2, 3, 5))
    def test_each_item_is_taken_once(self, items, blocks):
        scheduler, taken = Scheduler((1, 1), items, 1, resident=blocks), []
        for block in range(scheduler.blocks):
            with (
                jax.disable_jit(),
                mock.patch.object(jax.lax, "axis_index", return_value=jnp.int32(block)),
            ):
                scheduler.for_each(lambda item, *_: taken.append(int(item.row)), None)
        self.assertCountEqual(taken, range(items))


def _release_at_once(ring, stream, step, wait=pipeline.SpecializedPipeline.wait):
    slot = wait(ring, stream, step)
    if stream.stages.count > 1:
        plgpu.barrier_arrive(stream.stages.empty.at[slot])
    return slot


class PlantedFaultTest(parameterized.TestCase):
    """The interpreter's silence on the real kernels means something."""

    @parameterized.named_parameters(
        (
            "early_release",
            "sm90",
            pipeline.SpecializedPipeline,
            dict(wait=_release_at_once, release=None),
        ),
        (
            "no_wait",
            "sm90",
            pipeline.SpecializedPipeline,
            dict(wait=pipeline.SpecializedPipeline.stage),
        ),
        ("no_commit", "sm90", plgpu, dict(commit_smem=None)),
        ("no_wait_for_a_store", "sm90", plgpu, dict(wait_smem_to_gmem=None)),
        ("no_wait_for_cp_async", "sm80", plgpu, dict(wait_gmem_to_smem=None)),
    )
    def test_is_caught(self, arch, owner, changes):
        changes = {name: fn or (lambda *_, **__: None) for name, fn in changes.items()}
        x = jnp.ones((1, 384, 1, 128), jnp.bfloat16)
        problem, kernels = problem_of(x, x, x), PallasBackend(gpu.Gpu.named(arch, interpret=True))
        with mock.patch.multiple(owner, **changes), self.assertRaises(interpreter.KernelFault):
            kernels.forward(problem)


class MachineCodeTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        offline.skip_unless_available()

    @pytest.mark.long
    def test_head_size_256_takes_the_shared_memory_that_was_counted(self):
        self._check_shared_memory("h100")

    @pytest.mark.slow
    def test_so_it_does_without_barriers(self):
        self._check_shared_memory("a100")

    @pytest.mark.long
    def test_so_does_head_size_128_beside_tensor_memory(self):
        self._check_shared_memory("b200", 128)

    def _check_shared_memory(self, target, size=256):
        arrays = shapes(size)
        report = offline.run(target, compile_both_passes, target, *arrays)
        chosen = chosen_kernels(offline.TARGETS[target].arch, arrays)
        counted = sorted(launch.shared_bytes(kernel.scratch()) for kernel in chosen)
        taken = sorted(kernel.shared_memory_bytes for kernel in report.attention_kernels)
        for ours, compilers in zip(counted, taken, strict=True):
            self.assertBetween(ours - compilers, 16, 1024)  # Buffers are counted in whole KiB.

    @pytest.mark.long
    def test_the_forward_softmax_runs_beside_the_product_with_v(self):
        report = offline.run("h100", compile_both_passes, "h100", *shapes(128))
        pattern = r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0"
        overlaps = re.findall(pattern, report.kernel("forward").sass, re.DOTALL)
        self.assertLen(overlaps, 2)  # One loop for partial tiles, one for full ones.
        for code in overlaps:
            self.assertGreaterEqual(code.count("MUFU.EX2"), 64)

    @parameterized.product(
        target=list(offline.TARGETS),
        sizes=[(16, 16), (64, 64), (80, 96), (128, 128), (192, 128), (64, 256), (256, 256)],
        queries=[1, 512],
    )
    @pytest.mark.slow
    def test_every_card_and_head_size_compiles(self, target, sizes, queries):
        arrays = shapes(*sizes, queries=queries)
        report = offline.run(target, compile_both_passes, target, *arrays)
        self.assertGreaterEqual(len(report.attention_kernels), 2)
        for kernel in report.attention_kernels:
            self.assertNotEmpty(kernel.tensor_core_opcodes)


if __name__ == "__main__":
    absltest.main()
