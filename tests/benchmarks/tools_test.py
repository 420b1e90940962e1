"""The SASS reader, the worker process and the adapters to other implementations."""

import os
import pickle
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline, peers, sass


def _listing(*lines):
    """Lays out labels and instructions as nvdisasm does."""
    return "\n".join(
        line if line.endswith(":") else f"        /*{16 * at:04x}*/    {line} ;"
        for at, line in enumerate(lines)
    )


_EXPS = ["MUFU.EX2 R0, R0"] * 8


class SassTest(absltest.TestCase):
    def test_only_innermost_loops_with_exponentials_count(self):
        listing = _listing(
            *(".L_x_0:", "MUFU.EX2 R1, R1"),  # The outer loop.
            *(".L_x_1:", "FADD R0, R0, R1", "@P0 BRA `(.L_x_1)"),  # No exponential.
            *(".L_x_2:", *_EXPS, "MUFU.RCP R0, R0", "HMMA.16816.F32 R0", "FMUL R0, R0, R1"),
            *("@!P0 BRA `(.L_x_2)", "@P1 BRA `(.L_x_0)", "EXIT"),
            "BRA `(.L_x_2)",  # A spin-wait's way back.
        )
        (loop,) = sass.softmax_loops(listing)
        self.assertEqual(loop.opcodes, dict(EX2=8, MUFU=1, HMMA=1, FMUL=1, BRA=1))
        self.assertEqual(loop.per_exp, 12 / 8)

    def test_shortest_path_skips_optional_branches_only(self):
        listing = _listing(
            ".L_x_0:",
            *("BRA.U !UP0, `(.L_x_1)", "MUFU.EX2 R1, R1", "FMUL R0, R0, R1", ".L_x_1:"),
            *("@P0 BRA `(.L_x_2)", "HGMMA.64x64x16.F32 R0", ".L_x_2:"),
            *("@P0 BRA `(.L_x_3)", *_EXPS, ".L_x_3:"),
            *("@P0 BRA `(.L_x_4)", "FADD R0, R0, R1", "BRA `(.L_x_5)"),  # The shorter arm.
            *(".L_x_4:", *["FSEL R0, R0, R1, P0"] * 3, ".L_x_5:"),
            *("@P0 BRA `(.L_x_0)", "EXIT"),
        )
        (loop,) = sass.softmax_loops(listing)
        self.assertEqual(loop.opcodes, dict(EX2=9, HGMMA=1, FADD=1, BRA=6, FMUL=1, FSEL=3))
        self.assertEqual(loop.shortest_path, dict(EX2=8, HGMMA=1, FADD=1, BRA=6))
        self.assertEqual(loop.shortest_path_per_exp, 2.0)

    def test_warnings_and_spills_go_to_their_own_kernel(self):
        def dump(name, spilled):
            return (
                "ptxas info    : 0 bytes gmem\n"
                f"ptxas info    : Compiling entry function '{name}' for 'sm_90a'\n"
                f"    8 bytes stack frame, {spilled} bytes spill stores, 4 bytes spill loads\n"
                "ptxas info    : Used 168 registers, used 2 barriers, 1 bytes smem\n\n"
                "\t.target\tsm_90a\n\n; ModuleID = 'LLVMDialectModule'\n"
                f"  call void @mosaic_gpu_build_kernel_spec(ptr %0{', i32 1' * 6}, "
                "i32 384, i32 1, i32 1, i32 512)\n"
            )

        warning = "ptxas info    : (C7510) Potential Performance Loss: wgmma are serialized"
        first, second = sass.parse_kernels(f"{dump('first', 0)}{warning}\n{dump('second', 152)}")
        self.assertEqual((first.name, first.spill_bytes, first.warnings), ("first", 0, ()))
        self.assertEqual((second.spill_bytes, second.warnings), (152, (warning,)))
        sizes = first.threads, first.shared_memory_bytes, first.static_shared_bytes
        self.assertEqual(sizes, (384, 512, 1))


def _branch_on_a_tracer():
    jax.jit(lambda x: bool(x))(1)


class WorkerTest(absltest.TestCase):
    def call(self, fn, *args, timeout=60):
        return offline.run("gb10", fn, *args, timeout=timeout)

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(offline, "_workers", {}))
        self.addCleanup(offline.close_workers)

    def test_process_outlives_an_exception_and_a_function_that_cannot_be_pickled(self):
        process = self.call(os.getpid)
        self.assertNotEqual(process, os.getpid())
        with self.assertRaisesRegex(ValueError, "invalid literal"):
            self.call(int, "x")
        with self.assertRaisesRegex(RuntimeError, "TracerBoolConversionError: Attempted boolean"):
            self.call(_branch_on_a_tracer)
        with self.assertRaisesRegex((AttributeError, pickle.PicklingError), "local object"):
            self.call(lambda: None)
        self.assertEqual(self.call(os.getpid), process)

    @pytest.mark.long
    def test_new_process_takes_over_after_a_timeout_or_a_crash(self):
        self.enter_context(mock.patch.dict(os.environ, JAX_PLATFORMS="cuda"))
        with self.assertRaises(TimeoutError):
            self.call(time.sleep, 600, timeout=0.1)
        with self.assertRaisesRegex(RuntimeError, "terminated abruptly"):
            self.call(os._exit, 3)
        self.assertEqual(self.call(os.getenv, "JAX_PLATFORMS"), "cpu")


_I, _J = np.ogrid[:64, :64]
_IDS = np.arange(64)[None] // 24
_DENSE = ((_I + _J) % 3 == 0) | (_I == _J)
_MASKS = {
    "none": (peers.Masking(), np.ones((64, 64), bool)),
    "causal": (peers.Masking(causal=True), _J <= _I),
    "window": (peers.Masking(window=(5, 2)), (_I - 5 <= _J) & (_J <= _I + 2)),
    "left_window": (peers.Masking(window=(5, 0)), (_I - 5 <= _J) & (_J <= _I)),
    "documents": (peers.Masking(causal=True, documents=_IDS), (_IDS.T == _IDS) & (_J <= _I)),
    "dense": (peers.Masking(dense=_DENSE[None, None]), _DENSE),
}


class PeersTest(parameterized.TestCase):
    @parameterized.product(name=list(peers.PEERS), mask=list(_MASKS))
    @pytest.mark.long
    def test_peer_computes_the_mask_it_is_given(self, name, mask):
        peer, (masking, visible) = peers.PEERS[name], _MASKS[mask]
        dtype, atol = (jnp.bfloat16, 1e-1) if name in ("cudnn", "tokamax") else (jnp.float32, 1e-2)
        rng = np.random.default_rng(0)
        q, k, v, d_out = (rng.normal(size=(1, 64, n, 64)).astype(dtype) for n in (4, 2, 2, 4))
        reason = peer.why_not(q, k, v, masking, gradient=True)
        if reason and peer is not peers.XLA:
            self.skipTest(f"{name}: {reason}")
        self.assertIsNone(reason)

        def plain(q, k, v):
            scores = jnp.einsum("btnd,bsnd->bnts", q, k.repeat(2, axis=2)) / 8
            weights = jax.nn.softmax(scores, where=visible)
            return jnp.einsum("bnts,bsnd->btnd", weights, v.repeat(2, axis=2))

        out, pull_back = jax.vjp(plain, *(x.astype(np.float32) for x in (q, k, v)))
        expected = out, *pull_back(d_out.astype(np.float32))
        actual = peer.forward(q, k, v, masking)(), *peer.gradient(q, k, v, masking, d_out)()
        for got, want in zip(actual, expected, strict=True):
            np.testing.assert_allclose(np.asarray(got).astype(np.float32), want, atol=atol)

    def test_peer_says_why_it_cannot_serve_a_case(self):
        x, narrow = (jax.ShapeDtypeStruct((1, 8, 2, d), jnp.float32) for d in (64, 32))
        self.assertIn("ValueError", peers.XLA.why_not(x, narrow, x, peers.Masking()))
        absent = peers.JaxPeer("absent", peers.XLA.attend, package="not_a_package")
        self.assertEqual(absent.why_not(x, x, x, peers.Masking()), "not_a_package is not installed")
        with jax.default_device(jax.devices("cpu")[0]):
            self.assertIn("NVIDIA GPU", peers.CUDNN.why_not(x, x, x, peers.Masking()))


if __name__ == "__main__":
    absltest.main()
