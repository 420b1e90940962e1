"""The offline compiler, on toy kernels whose machine code is easy to predict."""

import functools
import os
import unittest
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from absl.testing import absltest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import mosaic_gpu as plgpu

from benchmarks import offline

pytestmark = pytest.mark.lower_bound

_TILE = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16)
_VECTOR = jax.ShapeDtypeStruct((512,), jnp.float32)


def _repeated_exp(x):
    """Squares a 64 x 64 tile on the tensor cores, then loops over its exponential."""

    def body(x_ref, out_ref, lhs, rhs, ready):
        plgpu.copy_gmem_to_smem(x_ref, lhs, ready)
        plgpu.copy_gmem_to_smem(x_ref, rhs, ready)
        plgpu.barrier_wait(ready)

        def square(acc):
            plgpu.wgmma(acc, lhs, rhs)
            return acc[...]

        scores = pl.run_scoped(square, plgpu.ACC((64, 64), jnp.float32))
        out_ref[...] = lax.fori_loop(0, 1001, lambda _, s: jnp.exp2(-s), scores)

    swizzled = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    tile = plgpu.SMEM(x.shape, x.dtype, transforms=swizzled)
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, jnp.float32),
        scratch_types=[tile, tile, plgpu.Barrier(num_arrivals=2)],
        compiler_params=plgpu.CompilerParams(approx_math=True),
        kernel_name="repeated_exp",
    )(x)


def _add(x, amount=1.0, scratch_bytes=16):
    def body(x_ref, out_ref, _):
        out_ref[...] = x_ref[...] + amount

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        scratch_types=[plgpu.SMEM((scratch_bytes,), jnp.int8)],
        kernel_name=f"add_{amount:.0f}",
    )(x)


def _three_launches_of_two_kernels(x):
    add_one = jax.jit(_add)
    return add_one(_add(add_one(x), amount=2.0, scratch_bytes=4096))


def _compile_on_four_devices():
    mesh = jax.sharding.Mesh(offline.devices("h100", 4), ("x",))
    split = jax.NamedSharding(mesh, jax.P("x"))
    add = custom_partitioning(lambda x: _add(x))
    add.def_partition(lambda mesh, *_: (mesh, _add, split, (split,)), sharding_rule="i -> i")
    x = jax.ShapeDtypeStruct(_VECTOR.shape, _VECTOR.dtype, sharding=split)
    return offline.compile_for("h100", lambda x: add(x).sum(), x, mesh=mesh)


class CompileTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        offline.skip_unless_available()

    def test_report_describes_the_machine_code(self):
        report = offline.compile_in_worker("h100", _repeated_exp, _TILE)
        self.assertEqual(report.memory, offline.Memory(64 * 64 * 2, 64 * 64 * 4, 0, 0))
        self.assertIn("mosaic_gpu", report.hlo)
        (kernel,) = report.kernels
        self.assertEqual((kernel.name, kernel.arch), ("repeated_exp", "sm_90a"))
        self.assertEqual((kernel.spill_bytes, kernel.warnings), (0, ()))
        self.assertBetween(kernel.registers, 32, 255)
        self.assertBetween(kernel.shared_memory_bytes, 16 * 1024, 20 * 1024)
        self.assertEqual(kernel.tensor_core_opcodes, {"HGMMA": 64 // 16})
        (loop,) = kernel.softmax_loops
        self.assertEqual(loop.exponentials % (64 * 64 // 128), 0)  # It may be unrolled.
        self.assertBetween(loop.per_exp, 1.0, 3.0)

    def test_each_kernel_is_reported_once_and_again_on_a_second_compile(self):
        for _ in range(2):
            report = offline.compile_in_worker("h100", _three_launches_of_two_kernels, _VECTOR)
            self.assertCountEqual([kernel.name for kernel in report.kernels], ["add_1", "add_2"])
            self.assertLess(report.kernel("add_1").shared_memory_bytes, 4096)
            self.assertGreaterEqual(report.kernel("add_2").shared_memory_bytes, 4096)

    def test_sharded_program_is_reported_for_one_device_of_the_mesh(self):
        for _ in range(2):
            report = offline.run("h100", _compile_on_four_devices)
            self.assertEqual(report.memory.argument_bytes, 512 * 4 // 4)
            self.assertIn("all-reduce", report.hlo)
            self.assertNotIn("all-gather", report.hlo)
            self.assertLen(report.kernels, 1)

    def test_target_sets_architecture_and_shared_memory_and_cannot_change(self):
        (kernel,) = offline.compile_in_worker("l4", _add, _VECTOR).kernels
        self.assertEqual(kernel.arch, "sm_89")
        too_large = functools.partial(_add, scratch_bytes=100 * 1024)
        with self.assertRaisesRegex(ValueError, "exceeds available shared memory"):
            offline.compile_in_worker("l4", too_large, _VECTOR)
        with self.assertRaisesRegex(RuntimeError, "has compiled kernels for l4"):
            offline.run("l4", offline.compile_for, "h100", _add, _VECTOR)

    @pytest.mark.slow
    def test_every_target_compiles_for_its_own_architecture(self):
        for name, target in offline.TARGETS.items():
            (kernel,) = offline.compile_in_worker(name, _add, _VECTOR).kernels
            self.assertEqual(kernel.arch.replace("_", "").rstrip("af"), target.arch)


class AvailabilityTest(absltest.TestCase):
    def test_missing_compiler_skips_unless_it_is_required(self):
        self.enter_context(mock.patch.object(offline, "unavailable_reason", lambda: "no ptxas"))
        for required, outcome in ("0", unittest.SkipTest), ("1", RuntimeError):
            with (
                mock.patch.dict(os.environ, MASKATTN_REQUIRE_OFFLINE=required),
                self.assertRaisesRegex(outcome, "no ptxas"),
            ):
                offline.skip_unless_available()


if __name__ == "__main__":
    absltest.main()
