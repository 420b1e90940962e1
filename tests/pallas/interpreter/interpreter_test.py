"""The interpreter's interface, its copies and products, and its place in JAX's transforms."""

import contextlib
import dataclasses
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import PartitionSpec as P

from maskattn.pallas import interpreter

pytestmark = pytest.mark.lower_bound

N = 64
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
TILE = plgpu.SMEM((N, N), jnp.bfloat16, transforms=SWIZZLED)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    left: object
    right: object


def wgmma(a, b, onto=None):
    """`onto + a @ b`, awaited."""

    def scoped(acc):
        if onto is not None:
            acc[...] = onto
        plgpu.wgmma(acc, a, b)
        return acc[...]

    return pl.run_scoped(scoped, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def like(x, dtype=None):
    return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def square(x):
    """Squares elementwise: each of two blocks adds half of the result into a ref."""

    def body(x_ref, total_ref):
        plgpu.atomic_add(total_ref, x_ref[...] * x_ref[...] / 2)

    total = jax.new_ref(jnp.zeros(x.shape))  # Mosaic refuses a ref that varies over mesh axes.
    interpreter.kernel(body, grid=(2,), grid_names=("i",), kernel_name="square")(x, total)
    return total[...]


def double(x):
    def body(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    return interpreter.kernel(body, out_type=like(x))(x)


@jax.custom_vjp
def differentiable_square(x):
    return square(x)


differentiable_square.defvjp(lambda x: (square(x), x), lambda x, g: (double(x) * g,))


class InterfaceTest(parameterized.TestCase):
    def test_pytrees(self):
        def body(pair, table, out, *, scratch):
            self.assertIsNone(pair.right)
            scratch.right[...] = pair.left[...] + table["offset"][0]
            out["sum"][...] = scratch.right[...]

        x = normal(8)
        run = interpreter.kernel(
            body,
            out_type={"sum": like(x), "none": None},
            scratch_types={"scratch": Pair(None, plgpu.SMEM((8,), x.dtype))},
        )
        out = run(Pair(x, None), {"offset": np.float32([3])})
        self.assertIsNone(out["none"])
        np.testing.assert_array_equal(out["sum"], x + 3)

    def test_unwritten_memory_is_garbage(self):
        def body(from_smem, floats, ints, smem):
            from_smem[...] = smem[...]

        out_type = [like(normal(8), dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.int32)]
        scratch = [plgpu.SMEM((8,), jnp.bfloat16)]
        *floats, ints = interpreter.kernel(body, out_type=out_type, scratch_types=scratch)()
        self.assertTrue(all(jnp.isnan(x).all() for x in floats))
        self.assertTrue((abs(ints) > 2**30).all())

    def test_control_flow(self):
        @jax.custom_jvp
        def halve(x):
            return x // 2

        halve.defjvp(lambda x, t: (halve(*x), t[0]))

        def collatz(n):
            step = lambda n: lax.cond(n % 2 == 0, halve, jax.jit(lambda n: 3 * n + 1), n)
            _, count = lax.while_loop(lambda c: c[0] > 1, lambda c: (step(c[0]), c[1] + 1), (n, 0))
            return lax.fori_loop(0, 3, lambda i, total: 2 * total + i, count)

        def body(out_ref):
            i, j, thread = (lax.axis_index(name) for name in ("i", "j", "wg"))
            out_ref[i, j, thread] = collatz(12 * i + 4 * j + thread)

        starts = jnp.arange(24, dtype=jnp.int32)
        run = interpreter.kernel(
            body,
            out_type=like(starts.reshape(2, 3, 4)),
            grid=(2, 3),
            grid_names=("i", "j"),
            num_threads=4,
            thread_name="wg",
        )
        np.testing.assert_array_equal(run().ravel(), lax.map(collatz, starts))

    def test_debug_print(self):
        def body(x_ref):
            pl.debug_print("{} then {}", 1, x_ref[0])

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            interpreter.kernel(body)(np.int32([7]))
        self.assertEqual(printed.getvalue(), "1 then 7\n")

    def test_refuses_what_it_does_not_model(self):
        def body(x_ref, out_ref):
            out_ref[...] = jnp.sort(x_ref[...])

        x = normal(8)
        with self.assertRaisesRegex(NotImplementedError, r"(?s)sort.*interpreter_test\.py:\d+"):
            interpreter.kernel(body, out_type=like(x))(x)
        with self.assertRaisesRegex(ValueError, "unsafe_no_auto_barriers"):
            params = plgpu.CompilerParams(unsafe_no_auto_barriers=True)
            interpreter.kernel(body, compiler_params=params)

    def test_count_reads(self):
        def body(inputs, out_ref, tile, ready):
            start = inputs.right[lax.axis_index("i")]
            plgpu.copy_gmem_to_smem(inputs.left.at[pl.ds(start, N)], tile, ready)
            plgpu.barrier_wait(ready)
            acc = wgmma(tile, tile)
            out_ref[lax.axis_index("i")] = plgpu.mma(acc, tile[:, :16], tile[:16])

        run = interpreter.kernel(
            body,
            out_type=jax.ShapeDtypeStruct((2, N, N), jnp.float32),
            scratch_types=[TILE, plgpu.Barrier()],
            grid=(2,),
            grid_names=("i",),
            kernel_name="counted",
        )
        run = jax.jit(run)
        inputs = Pair(normal(N + 8, N, dtype=jnp.bfloat16), np.int32([0, N]))
        run(inputs)
        with interpreter.count_reads() as launches:
            run(inputs)
            square(normal(8))
        run(inputs).block_until_ready()
        counted, other = sorted(launches, key=lambda launch: launch.name)
        self.assertEqual((counted.name, counted.blocks, other.name), ("counted", 2, "square"))
        self.assertEqual(
            counted.bytes_read, {"inputs.left": inputs.left.nbytes, "inputs.right": 8, "out_ref": 0}
        )
        self.assertEqual(counted.matmuls, {("wgmma", N, N, N): 2, ("mma", N, N, 16): 2})


class TransformTest(parameterized.TestCase):
    def test_scan(self):
        xs = normal(3, 8)
        _, ys = jax.jit(lambda xs: lax.scan(lambda c, x: (c, square(x)), 0, xs))(xs)
        np.testing.assert_allclose(ys, xs * xs, rtol=1e-6)

    @parameterized.parameters(False, True)
    def test_grad_of_checkpoint(self, jit):
        x = normal(8)
        grad = jax.grad(jax.checkpoint(lambda x: (differentiable_square(x) ** 2).sum()))
        np.testing.assert_allclose((jax.jit(grad) if jit else grad)(x), 4 * x**3, rtol=1e-5)

    @parameterized.product(check_vma=[False, True], jit=[False, True])
    def test_shard_map(self, check_vma, jit):
        if jax.device_count() < 2:
            self.skipTest("needs several devices")
        mesh = jax.sharding.Mesh(jax.devices(), ("x",))
        x = normal(mesh.size, 8)

        @functools.partial(
            jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=check_vma
        )
        def sharded(x):
            return double(square(x) if jit else x * x)  # Eagerly, shard_map allows no refs.

        result = (jax.jit(sharded) if jit else sharded)(x)
        np.testing.assert_allclose(result, 2 * x * x, rtol=1e-6)


class HardwareTest(parameterized.TestCase):
    @parameterized.parameters(-N - 8, -8, 0, 16, 2 * N)
    def test_tma_fills_and_clips_at_the_edges_of_the_whole_array(self, start):
        def body(start_ref, x_ref, loaded_ref, stored_ref, tile, ready):
            rows = pl.ds(start_ref[0], N)
            plgpu.copy_gmem_to_smem(x_ref.at[1, :8].at[rows, 0], tile, ready)
            plgpu.barrier_wait(ready)
            loaded_ref[...] = tile[...]
            plgpu.copy_smem_to_gmem(tile, stored_ref.at[1, rows, 0])
            plgpu.wait_smem_to_gmem(0)

        x = normal(3, N + 8, 2, N, dtype=jnp.bfloat16)
        loaded, stored = interpreter.kernel(
            body, out_type=(like(TILE), like(x)), scratch_types=[TILE, plgpu.Barrier()]
        )(np.int32([start]), x)
        padded = np.pad(x[1, :, 0], ((2 * N, 2 * N), (0, 0)))
        np.testing.assert_array_equal(loaded, padded[2 * N + start :][:N])
        expected = np.full(x.shape, np.nan, np.float32)
        rows = slice(max(start, 0), max(start + N, 0))
        expected[1, rows, 0] = x[1, rows, 0]
        np.testing.assert_array_equal(np.float32(stored), expected)

    def test_predicated_reduce_add(self):
        def body(x_ref, total_ref, smem):
            i = lax.axis_index("i")
            smem[...] = x_ref[i]
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, total_ref, predicate=i != 1, reduction_op="add")
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        x, total = normal(3, 128), jax.new_ref(jnp.ones(128))
        scratch = [plgpu.SMEM((128,), x.dtype)]
        interpreter.kernel(body, scratch_types=scratch, grid=(3,), grid_names=("i",))(x, total)
        np.testing.assert_array_equal(total[...], 1 + x[0] + x[2])

    @parameterized.parameters("smem", "transposed", "registers", "mma")
    def test_products_accumulate_in_float32(self, lhs):
        def body(a_ref, b_ref, c_ref, out_ref, a_smem, b_smem):
            a_smem[1] = a_ref[...].T if lhs == "transposed" else a_ref[...]
            b_smem[...] = b_ref[...].T
            plgpu.commit_smem()
            a = {"smem": a_smem.at[1], "transposed": a_smem.at[1].T}.get(lhs, a_ref[...])
            if lhs == "mma":
                out_ref[...] = plgpu.mma(c_ref[...], a, plgpu.load(b_smem.T))
            else:
                out_ref[...] = wgmma(a, b_smem.T, c_ref[...])

        a, b = normal(N, N, dtype=jnp.bfloat16), normal(N, 4 * N, dtype=jnp.bfloat16, seed=1)
        c = normal(N, 4 * N, seed=2)
        scratch = [plgpu.SMEM(s, a.dtype, transforms=SWIZZLED) for s in ((2, N, N), (4 * N, N))]
        out = interpreter.kernel(body, out_type=like(c), scratch_types=scratch)(a, b, c)
        np.testing.assert_allclose(out, np.float64(a) @ np.float64(b) + c, atol=2e-5)

    @parameterized.parameters(False, True)
    def test_agrees_with_the_interpreter_of_jax(self, racy):
        def body(x_ref, out_ref, tile, ready, doubled):
            @pl.when(lax.axis_index("wg") == 0)
            def _():
                plgpu.copy_gmem_to_smem(x_ref, tile, ready)
                plgpu.barrier_wait(ready)
                tile[...] *= 2
                if not racy:
                    plgpu.commit_smem()
                plgpu.barrier_arrive(doubled)

            @pl.when(lax.axis_index("wg") == 1)
            def _():
                plgpu.barrier_wait(doubled)
                plgpu.copy_smem_to_gmem(tile, out_ref)
                plgpu.wait_smem_to_gmem(0)

        x = normal(N, N, dtype=jnp.bfloat16)
        scratch = [TILE, plgpu.Barrier(), plgpu.Barrier()]
        options = dict(out_type=like(x), scratch_types=scratch, num_threads=2, thread_name="wg")
        theirs = plgpu.kernel(
            body, **options, interpret=plgpu.InterpretGPUParams(detect_races=True)
        )
        # JAX 0.11 prints a race, and later versions raise it.
        with contextlib.redirect_stdout(io.StringIO()) as report:
            try:
                expected = theirs(x).block_until_ready()
            except RuntimeError as error:
                report.write(str(error))
        self.assertEqual("RACE DETECTED" in report.getvalue(), racy)
        if racy:
            self.assertRaises(interpreter.KernelFault, interpreter.kernel(body, **options), x)
        else:
            np.testing.assert_array_equal(interpreter.kernel(body, **options)(x), expected)


if __name__ == "__main__":
    absltest.main()
