"""Each fault that the interpreter must catch, planted in a small kernel that passes without it."""

import functools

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

N = 64
STEPS = 3
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
TILE = plgpu.SMEM((N, N), jnp.bfloat16, transforms=SWIZZLED)
IN_BOUNDS = plgpu.OOBFillMode.PROMISE_IN_BOUNDS

# Small integers, so that every product below is exact.
X = np.random.default_rng(0).integers(-1, 2, (STEPS, N, N)).astype(jnp.bfloat16)
SQUARES = X.astype(np.float32) @ X.astype(np.float32)


def launch(body, *scratch, out=X, threads=1, blocks=1, operands=(X,)):
    return interpreter.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(out.shape, out.dtype),
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=threads,
        thread_name="wg",
    )(*operands)


def as_warpgroup(index):
    return pl.when(lax.axis_index("wg") == index)


def pipeline(fault, first):
    """A loader feeds one stage to a consumer that squares it."""

    def body(x_ref, out_ref, stage, ready, free):
        def square(acc):
            if fault not in ("no_wait", "late_wait"):
                plgpu.barrier_wait(ready)
            if fault == "release_before_wgmma":
                plgpu.barrier_arrive(free)
            plgpu.wgmma(acc, stage, stage)
            if fault == "late_wait":
                plgpu.barrier_wait(ready)
            if fault == "release_before_wgmma_wait":
                plgpu.barrier_arrive(free)
            result = acc[...]
            if "release" not in fault:
                plgpu.barrier_arrive(free)
            return result

        @as_warpgroup(first)
        def _():
            @pl.loop(0, STEPS)
            def _(i):
                if fault != "no_wait_for_free":
                    pl.when(i > 0)(lambda: plgpu.barrier_wait(free))
                plgpu.copy_gmem_to_smem(x_ref.at[i], stage, ready)

        @as_warpgroup(1 - first)
        def _():
            @pl.loop(0, STEPS)
            def _(i):
                out_ref[i] = pl.run_scoped(square, plgpu.ACC((N, N)))

    return launch(body, TILE, plgpu.Barrier(), plgpu.Barrier(), out=SQUARES, threads=2), SQUARES


def handover(fault, first, *, reader, fence="writer"):
    """One warpgroup writes a tile, and another passes it to TMA or to the tensor cores."""

    def body(x_ref, out_ref, tile, written):
        @as_warpgroup(first)
        def _():
            if fault == "early_commit":
                plgpu.commit_smem()
            tile[...] = x_ref[0]
            if fence == "writer" and "commit" not in fault:
                plgpu.commit_smem()
            plgpu.barrier_arrive(written)
            if fault == "late_commit":
                plgpu.commit_smem()

        @as_warpgroup(1 - first)
        def _():
            plgpu.barrier_wait(written)
            if fence == "reader":
                plgpu.commit_smem()
            if reader == "tma":
                plgpu.copy_smem_to_gmem(tile, out_ref)
                plgpu.wait_smem_to_gmem(0)
            else:

                @functools.partial(pl.run_scoped, acc=plgpu.ACC((N, N), jnp.float32))
                def _(acc):
                    plgpu.wgmma(acc, tile, tile)
                    out_ref[...] = acc[...]

    expected = X[0] if reader == "tma" else SQUARES[0]
    return launch(body, TILE, plgpu.Barrier(), out=expected, threads=2), expected


def refill(fault, first):
    """Plain loads read a stage that TMA then refills."""

    def body(x_ref, out_ref, stage, ready):
        for i in range(STEPS):
            plgpu.copy_gmem_to_smem(x_ref.at[i], stage, ready)
            plgpu.barrier_wait(ready)
            out_ref[i] = stage[...]
            if fault != "no_commit":
                plgpu.commit_smem()
        if fault == "load_in_flight":
            plgpu.copy_gmem_to_smem(x_ref.at[0], stage, ready)

    return launch(body, TILE, plgpu.Barrier()), X


def accumulators(fault, first):
    """Two products are in flight, and each accumulator is used as soon as it may be."""

    def body(x_ref, out_ref, tile):
        tile[...] = x_ref[0]
        if fault != "no_commit":
            plgpu.commit_smem()

        def products(a, b):
            plgpu.wgmma(a, tile, tile)
            plgpu.wgmma(b, tile, tile)
            allowed = {"no_wait": None, "weak_wait": 2}.get(fault, 1)
            square = plgpu.wgmma_accumulator_load(a, wait_n=allowed)
            if fault != "early_assignment":
                plgpu.wgmma_wait(0)
            b[...] = 2 * square
            plgpu.wgmma(b, tile, tile)
            out_ref[...] = b[...]
            if fault == "in_flight":
                plgpu.wgmma(a, tile, tile)

        pl.run_scoped(products, plgpu.ACC((N, N)), plgpu.ACC((N, N)))

    return launch(body, TILE, out=SQUARES[0]), 3 * SQUARES[0]


def stores(fault, first):
    """Two buffers take turns to be stored."""

    def body(x_ref, out_ref, tiles):
        for i in range(STEPS):
            if fault != "no_wait":
                plgpu.wait_smem_to_gmem(2 if fault == "weak_wait" else 1, wait_read_only=True)
            tiles[i % 2] = x_ref[i]
            if fault != "no_commit":
                plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(tiles.at[i % 2], out_ref.at[i], commit_group=False)
            if fault != "no_group":
                plgpu.commit_smem_to_gmem_group()
        if fault != "in_flight":
            plgpu.wait_smem_to_gmem(0, wait_read_only=fault == "read_back_early")
            out_ref[0] = out_ref[0]

    return launch(body, plgpu.SMEM((2, N, N), jnp.bfloat16, transforms=SWIZZLED)), X


def cp_async(fault, first):
    def body(x_ref, out_ref, tiles):
        for i in range(STEPS):
            plgpu.copy_gmem_to_smem(x_ref.at[i], tiles.at[i], oob_mode=IN_BOUNDS)
        for i in range(STEPS - (fault == "in_flight")):
            if fault != "no_wait":
                plgpu.wait_gmem_to_smem(STEPS - 1 - i + (fault == "weak_wait"))
            out_ref[i] = tiles[i]

    return launch(body, plgpu.SMEM(X.shape, X.dtype)), X


def ping_pong(fault, first):
    """Two warpgroups take turns to add to one tile."""

    def body(x_ref, out_ref, turn):
        me = lax.axis_index("wg")

        @as_warpgroup(first)
        def _():
            out_ref[...] = jnp.zeros(out_ref.shape, out_ref.dtype)
            if fault != "no_first_turn":
                plgpu.barrier_arrive(turn.at[me])

        @pl.loop(0, STEPS)
        def _(i):
            plgpu.barrier_wait(turn.at[me])
            if fault == "early_turn":
                plgpu.barrier_arrive(turn.at[1 - me])
            out_ref[...] += x_ref[i]
            if fault != "early_turn":
                plgpu.barrier_arrive(turn.at[1 - me])

    return launch(body, plgpu.Barrier(num_barriers=2), out=X[0], threads=2), 2 * X.sum(0)


def phases(fault, first):
    """One warpgroup signals twice to another. No memory is shared, so only parity can go wrong."""

    def body(x_ref, out_ref, signal, seen):
        @as_warpgroup(first)
        def _():
            plgpu.barrier_arrive(signal)
            plgpu.barrier_wait(seen)
            plgpu.barrier_arrive(signal)
            if fault == "skipped_phase":
                plgpu.barrier_wait(signal)

        @as_warpgroup(1 - first)
        def _():
            if fault == "early_reply":
                plgpu.barrier_arrive(seen)
            plgpu.barrier_wait(signal)
            if fault != "early_reply":
                plgpu.barrier_arrive(seen)
            plgpu.barrier_wait(signal)
            out_ref[...] = x_ref[...]

    return launch(body, plgpu.Barrier(), plgpu.Barrier(), threads=2), X


def mixed_arrivals(fault, first):
    """Two copies end a barrier's first phase, and two plain arrivals its second."""

    def body(x_ref, out_ref, tiles, ready):
        for i in range(2):
            plgpu.copy_gmem_to_smem(x_ref.at[i], tiles.at[i], ready)
        if fault == "early_arrival":
            plgpu.barrier_arrive(ready)
        plgpu.barrier_wait(ready)
        if fault != "early_arrival":
            plgpu.barrier_arrive(ready)
        plgpu.barrier_arrive(ready)
        plgpu.barrier_wait(ready)
        out_ref[...] = tiles[...]

    scratch = plgpu.SMEM((2, N, N), X.dtype), plgpu.Barrier(num_arrivals=2)
    return launch(body, *scratch, out=X[:2]), X[:2]


def blocks(fault, first):
    """Each of two blocks writes half of the rows, and both add to a total."""

    def body(x_ref, total_ref, out_ref):
        i = lax.axis_index("block")
        rows = pl.ds(i * (N // 2 - (fault == "overlap")), N // 2)
        out_ref[rows] = x_ref[0, rows]
        plgpu.atomic_add(total_ref, x_ref[0, 0])

        @pl.when(i == first)
        def _():
            if fault == "read":
                out_ref[i * (N // 2)] = out_ref[(1 - i) * (N // 2)]
            if fault == "plain_add":
                total_ref[...] += x_ref[0, 0]

    total = jax.new_ref(jnp.zeros(N, X.dtype))
    return launch(body, out=X[0], blocks=2, operands=(X, total)), X[0]


handover_to_tma = functools.partial(handover, reader="tma")
handover_to_wgmma = functools.partial(handover, reader="wgmma")
KERNELS = {
    "handover_to_tma": handover_to_tma,
    "handover_to_wgmma": handover_to_wgmma,
    "handover_fenced_by_reader": functools.partial(handover_to_tma, fence="reader"),
    **{f.__name__: f for f in (pipeline, refill, accumulators, stores, cp_async, ping_pong)},
    **{f.__name__: f for f in (phases, mixed_arrivals, blocks)},
}

FAULTS = [
    ("pipeline", "no_wait", "race on stage"),
    ("pipeline", "late_wait", "race on stage"),
    ("pipeline", "release_before_wgmma", "race on stage.*no wgmma_wait"),
    ("pipeline", "release_before_wgmma_wait", "race on stage.*no wgmma_wait"),
    ("pipeline", "no_wait_for_free", "race on stage"),
    ("pipeline", "no_release", "deadlock.*phase 0 of free, which has 0 of 1 arrivals"),
    ("handover_to_tma", "no_commit", "race on tile.*no commit_smem"),
    ("handover_to_tma", "early_commit", "race on tile.*no commit_smem"),
    ("handover_to_tma", "late_commit", "race on tile.*no commit_smem"),
    ("handover_to_wgmma", "no_commit", "race on tile.*no commit_smem"),
    ("refill", "no_commit", "race on stage.*no commit_smem"),
    ("refill", "load_in_flight", "still in flight.*needs a barrier_wait"),
    ("accumulators", "no_commit", "race on tile.*no commit_smem"),
    ("accumulators", "no_wait", "accumulator is read before"),
    ("accumulators", "weak_wait", "accumulator is read before"),
    ("accumulators", "early_assignment", "accumulator is assigned before"),
    ("accumulators", "in_flight", "still in flight.*needs a wgmma_wait"),
    ("stores", "no_commit", "race on tiles.*no commit_smem"),
    ("stores", "no_wait", "race on tiles.*no wait_smem_to_gmem"),
    ("stores", "weak_wait", "race on tiles.*no wait_smem_to_gmem"),
    ("stores", "no_group", "race on tiles.*no wait_smem_to_gmem"),
    ("stores", "read_back_early", "race on out_ref.*no wait_smem_to_gmem"),
    ("stores", "in_flight", "still in flight.*needs a wait_smem_to_gmem"),
    ("cp_async", "no_wait", "race on tiles.*no wait_gmem_to_smem"),
    ("cp_async", "weak_wait", "race on tiles.*no wait_gmem_to_smem"),
    ("cp_async", "in_flight", "still in flight.*needs a wait_gmem_to_smem"),
    ("ping_pong", "no_first_turn", "deadlock"),
    ("ping_pong", "early_turn", "race on out_ref.*no barrier orders"),
    ("phases", "early_reply", "signal may run two phases ahead"),
    ("phases", "skipped_phase", "signal may run two phases ahead"),
    ("mixed_arrivals", "early_arrival", "phase 1 of ready may come before phase 0 has ended"),
    ("blocks", "overlap", "race on out_ref.*two blocks"),
    ("blocks", "read", "race on out_ref.*two blocks"),
    ("blocks", "plain_add", "race on total_ref.*two blocks"),
]


class FaultTest(parameterized.TestCase):
    def assert_faults(self, message):
        where = r"faults_test\.py:\d+"
        return self.assertRaisesRegex(interpreter.KernelFault, f"(?s){message}.*{where}")

    # `first` swaps the roles of the warpgroups or blocks, and so the order in which they run.
    @parameterized.product(kernel=list(KERNELS), first=[0, 1])
    def test_passes_without_a_fault(self, kernel, first):
        np.testing.assert_array_equal(*KERNELS[kernel]("", first))

    @parameterized.named_parameters((f"{k}_{f}", k, f, message) for k, f, message in FAULTS)
    def test_catches_in_either_order(self, kernel, fault, message):
        for first in 0, 1:
            with self.assert_faults(message):
                KERNELS[kernel](fault, first)

    def test_fault_survives_jit(self):
        run = jax.jit(lambda: refill("no_commit", 0)[0])
        with self.assertRaisesRegex(RuntimeError, r"(?s)no commit_smem.*faults_test\.py:\d+"):
            run().block_until_ready()

    @parameterized.parameters("load", "store", "atomic", "smem", "view", "cp_async", "promise")
    def test_bounds(self, access):
        def body(start_ref, x_ref, out_ref, smem, ready):
            rows = pl.ds(start_ref[0], 8)
            if access == "load":
                out_ref[:8] = x_ref[rows]
            elif access == "store":
                out_ref[rows] = x_ref[:8]
            elif access == "atomic":
                plgpu.atomic_add(out_ref.at[rows], x_ref[:8])
            elif access == "smem":
                smem.at[8 : 8 + N][rows] = x_ref[:8]
            elif access == "view":
                out_ref[:8] = smem.at[8 : 8 + N].T[:, rows].T
            elif access == "cp_async":
                plgpu.copy_gmem_to_smem(x_ref.at[rows], smem.at[:8], oob_mode=IN_BOUNDS)
                plgpu.wait_gmem_to_smem(0)
            else:
                plgpu.copy_gmem_to_smem(x_ref.at[rows], smem.at[:8], ready, oob_mode=IN_BOUNDS)
                plgpu.barrier_wait(ready)

        def run(start):
            scratch = plgpu.SMEM((2 * N, N), X.dtype), plgpu.Barrier()
            launch(body, *scratch, out=X[0], operands=(np.int32([start]), X[0]))

        run(0)
        run(N - 8)
        for start in -1, N - 7:
            with self.assert_faults("is out of bounds"):
                run(start)

    @parameterized.named_parameters(
        ("integer_index", (STEPS, 0), "TMA does not clip an integer index"),
        ("inside_a_tile", (0, 4), "misaligned"),
    )
    def test_tma_start(self, bad, message):
        def body(at_ref, x_ref, out_ref, tile, ready):
            plgpu.copy_gmem_to_smem(x_ref.at[at_ref[0], pl.ds(at_ref[1], N)], tile, ready)
            plgpu.barrier_wait(ready)

        launch(body, TILE, plgpu.Barrier(), operands=(np.int32([STEPS - 1, 8]), X))
        with self.assert_faults(message):
            launch(body, TILE, plgpu.Barrier(), operands=(np.int32(bad), X))

    def test_contiguous_store_is_clipped_only_by_the_end_of_the_array(self):
        def body(row_ref, out_ref, smem):
            smem[...] = jnp.ones(N, smem.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, out_ref.at[row_ref[0], pl.ds(row_ref[1], N)])
            plgpu.wait_smem_to_gmem(0)

        def run(row):
            return launch(body, plgpu.SMEM((N,), X.dtype), out=X[0], operands=(np.int32([row, 8]),))

        np.testing.assert_array_equal(run(N - 1)[-1, 8:], 1)
        with self.assert_faults("not clipped by row"):
            run(N - 2)

    def test_write_to_an_input(self):
        def body(x_ref, out_ref):
            x_ref[0] = x_ref[1]

        # JAX 0.12 refuses it while tracing.
        with self.assertRaisesRegex((interpreter.KernelFault, ValueError), "writes? to.* input"):
            launch(body)

    def test_multiple_of(self):
        def body(x_ref, out_ref):
            out_ref[0] = pl.multiple_of(x_ref[0], 8)

        self.assertEqual(launch(body, out=np.int32([0]), operands=(np.int32([16]),)), 16)
        with self.assert_faults("12 is not a multiple_of 8"):
            launch(body, out=np.int32([0]), operands=(np.int32([12]),))

    def test_the_members_of_a_union_alias_each_other(self):
        def run(fence, other=(N, N // 2)):
            def body(x_ref, out_ref, union, ready):
                halves, words = union
                words[...] = jnp.zeros(other, jnp.float32)
                if fence:
                    plgpu.commit_smem()
                plgpu.copy_gmem_to_smem(x_ref, halves, ready)
                plgpu.barrier_wait(ready)
                out_ref[...] = words[...]

            union = mosaic.ref_union(plgpu.SMEM((N, N), X.dtype), plgpu.SMEM(other, jnp.float32))
            return launch(body, union, plgpu.Barrier(), out=np.zeros(other, "f"), operands=(X[0],))

        np.testing.assert_array_equal(np.asarray(run(True)).view(X.dtype), X[0])
        with self.assert_faults("no commit_smem lies between them"):
            run(False)
        with self.assertRaisesRegex(NotImplementedError, "differ in the number or size"):
            run(True, other=(N // 2, N))


if __name__ == "__main__":
    absltest.main()
