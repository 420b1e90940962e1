"""Faults with tensor memory that the interpreter must catch, in a kernel that passes without."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn.pallas import interpreter

pytestmark = pytest.mark.lower_bound

N, STEPS = 128, 3
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
# Small integers, so that every product is exact.
X = np.random.default_rng(0).integers(-1, 2, (STEPS, N, N)).astype(jnp.bfloat16)


def sum_of_cubes(fault, issuer):
    """One warp multiplies. A warpgroup narrows each square in place, to be the next left factor."""
    wait, arrive, commit = plgpu.barrier_wait, plgpu.barrier_arrive, plgpu.tcgen05_commit_arrive

    def unless(name, fn, *args):
        if fault != name:
            fn(*args)

    def body(x_ref, out_ref, tile, room, total, loaded, squared, narrowed, used, done):
        square, halves = room
        narrow = halves.at[:, :N]

        def issue():
            @pl.loop(0, STEPS)
            def _(i):
                plgpu.copy_gmem_to_smem(x_ref.at[i], tile, loaded)
                unless("no_wait_for_the_tile", wait, loaded)
                if fault == "early_commit":
                    commit(squared)
                barrier = None if fault == "early_commit" else squared
                plgpu.tcgen05_mma(square, tile, tile, barrier, accumulate=False)
                unless("no_wait_for_the_factor", wait, narrowed)
                plgpu.tcgen05_mma(total, narrow, tile, accumulate=i > 0)
                if fault == "next_product_too_soon":
                    plgpu.tcgen05_mma(square, tile, tile, accumulate=False)
                (arrive if fault == "plain_arrival" else commit)(used)
                wait(used)

            commit(done)
            if fault == "commit_in_flight":
                commit(used)
            if fault == "product_in_flight":
                plgpu.tcgen05_mma(square, tile, tile, accumulate=False)

        @pl.when(lax.axis_index("wg") == issuer)
        def _():
            plgpu.warp_map(lambda warp: pl.when(warp == 2)(issue))
            if fault == "other_warps_wait":
                wait(used)

        @pl.when(lax.axis_index("wg") != issuer)
        def _():
            @pl.loop(0, STEPS)
            def _(_):
                unless("no_wait_for_the_product", wait, squared)
                x = plgpu.async_load_tmem(square)
                unless("no_wait_load", plgpu.wait_load_tmem)
                plgpu.async_store_tmem(narrow, x.astype(jnp.bfloat16))
                unless("no_commit_tmem", plgpu.commit_tmem)
                arrive(narrowed)

            wait(done)
            out_ref[...] = plgpu.async_load_tmem(total)
            unless("load_in_flight", plgpu.wait_load_tmem)

    wide, ordered = plgpu.TMEM((N, N), jnp.float32), plgpu.Barrier(orders_tensor_core=True)
    scratch = (
        plgpu.SMEM((N, N), jnp.bfloat16, transforms=SWIZZLED),
        mosaic.ref_union(wide, plgpu.TMEM((N, 2 * N), jnp.bfloat16, packed=True)),
        wide,
        plgpu.Barrier(),
        ordered,
        plgpu.Barrier() if fault == "unordered_barrier" else ordered,
        ordered,
        ordered,
    )
    out_type = jax.ShapeDtypeStruct((N, N), jnp.float32)
    threads = dict(num_threads=2, thread_name="wg")
    return interpreter.kernel(body, out_type=out_type, scratch_types=scratch, **threads)(X)


FAULTS = dict(
    no_wait_for_the_tile="race on tile.*no barrier_wait",
    no_wait_for_the_product="race on room",
    no_wait_for_the_factor="race on room",
    early_commit="race on room.*no wait for a later tcgen05_commit_arrive",
    plain_arrival="race on tile.*no wait for a later tcgen05_commit_arrive",
    next_product_too_soon="race on room.*no wait for a later tcgen05_commit_arrive",
    no_wait_load="race on room.*no wait_load_tmem",
    no_commit_tmem="race on room.*no commit_tmem",
    unordered_barrier="race on room.*lacks orders_tensor_core",
    other_warps_wait="disagree on the phase of used",
    load_in_flight="still in flight.*needs a wait_load_tmem",
    product_in_flight="tcgen05_mma is still in flight",
    commit_in_flight="arrival is still in flight when used",
)


class TensorMemoryTest(parameterized.TestCase):
    # `issuer` swaps the roles of the warpgroups, and so the order in which they run.
    @parameterized.parameters(0, 1)
    def test_passes_without_a_fault(self, issuer):
        x = X.astype(np.float32)
        np.testing.assert_array_equal(sum_of_cubes("", issuer), (x @ x @ x).sum(0))

    @parameterized.product(fault=list(FAULTS), issuer=[0, 1])
    def test_is_caught(self, fault, issuer):
        message = rf"(?s){FAULTS[fault]}.*tensor_faults_test\.py:\d+"
        with self.assertRaisesRegex(interpreter.KernelFault, message):
            sum_of_cubes(fault, issuer)

    def test_several_working_warps_are_refused(self):
        def body(out_ref, barrier):
            plgpu.warp_map(lambda _: plgpu.barrier_arrive(barrier))

        out_type, scratch = jax.ShapeDtypeStruct((1,), jnp.int32), [plgpu.Barrier(num_arrivals=4)]
        with self.assertRaisesRegex(NotImplementedError, "several warps"):
            interpreter.kernel(body, out_type=out_type, scratch_types=scratch)()


if __name__ == "__main__":
    absltest.main()
