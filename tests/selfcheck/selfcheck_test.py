"""`python -m maskattn.selfcheck` passes right kernels, and reports every kind of fault."""

import contextlib
import functools
import io
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline
from maskattn import selfcheck
from maskattn._firstuse.check_cache import CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._processes import jobs as _jobs
from maskattn._selfcheck import cases, comparison
from maskattn.pallas import gpu, interpreter
from tests import planted

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_REMEDY = "export MASKATTN_IMPLEMENTATION=xla"

_CPU = cases.DeviceInfo("cpu", None, None)


def _device(arch, memory_bytes):
    return cases.DeviceInfo(
        "Some card", arch, memory_bytes, GpuIdentity("Some card", arch, "580.1", 0)
    )


def _error(case, implementation):
    trial = comparison.TracedCase.of(case, implementation)
    return trial.largest_error(trial.reference())


def _rows(output):
    """The table's checks and verdicts, as printed."""
    cells = [line.split("|") for line in output.splitlines() if line.startswith("| ")][2:]
    return [(row[1].strip(), row[2].strip()) for row in cells]


def _run(*argv, judge=cases.run_check, device=_CPU):
    """The exit status and the output."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MASKATTN_CACHE_DIR=folder),
        mock.patch.object(selfcheck, "run_check", judge),
        mock.patch.object(_jobs, "call", return_value=device),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return selfcheck._main(argv), output.getvalue()


def _pretend(*argv, end="done", device=_CPU):
    """`_run` with no processes, in which every job ends alike. Also gives what was asked for."""

    def run(jobs, *args, **kwargs):
        for row in jobs:
            yield from [(row, CheckOutcome("ok", "fine")), (row, _jobs.JobExit(end))]

    with mock.patch.object(_jobs, "run", side_effect=run) as runner:
        return *_run(*argv, device=device), runner.call_args


class CommandTest(parameterized.TestCase):
    def command(self, *argv):
        command = sys.executable, "-m", "maskattn.selfcheck", *argv
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(done.stdout, r"(?s)Python 3.*Packages: .*jaxlib \d.*Device: \w")
        self.assertNotIn(_REMEDY, done.stdout)
        return done.stdout

    @pytest.mark.gpu
    @pytest.mark.timeout(300)  # It waits for a subprocess that compiles, which is no hang.
    @pytest.mark.long
    def test_one_check(self):
        self.assertEqual(_rows(self.command("decode", "--head-sizes", "64")), [("decode", "ok")])

    @parameterized.parameters("sm89", "sm90", "sm100", "sm120")
    @pytest.mark.slow
    def test_every_check(self, arch):
        output = self.command(*cases.CHECKS, "--interpret", arch, "--head-sizes", "64", "256")
        wanted = [
            (name, "skipped" if check.why_not(arch, size) else "ok")
            for name, check in cases.CHECKS.items()
            for size in (64, 256)
        ]
        self.assertCountEqual(_rows(output), wanted)
        self.assertIn(f"those for {arch}, interpreted", output)

    @parameterized.parameters(
        *("sideways", "--head-sizes 513", "--interpret sm75"),
        *("--timeout 0", "--hang-timeout -1", "--workers 0"),
    )
    def test_bad_arguments(self, arguments):
        with contextlib.redirect_stderr(io.StringIO()) as errors, self.assertRaises(SystemExit):
            selfcheck._main(arguments.split())
        self.assertIn(arguments.split()[-1], errors.getvalue().splitlines()[-1])


@pytest.mark.long
class FaultTest(parameterized.TestCase):
    def assert_reports(self, verdicts, text, result):
        status, output = result
        self.assertEqual((status, dict(_rows(output))), (1, verdicts), output)
        self.assertIn(text, output)
        self.assertEndsWith(output.strip(), _REMEDY)

    def test_a_kernel_without_the_guard(self):
        result = _run("forward", "--head-sizes", "32", judge=planted.judge_without_guard)
        self.assert_reports({"forward": "WRONG"}, "output is not finite", result)

    def test_an_exception(self):
        result = _run("decode", "--head-sizes", "32", judge=planted.judge_refusing_kernel)
        self.assert_reports({"decode": "ERROR"}, "RuntimeError: ptxas gave up\n", result)
        self.assertIn("in refuse", result[1])

    def test_a_hang_and_a_crash_cost_one_check_each(self):
        checks = dict(backward="TIMEOUT", decode="CRASH", paged="ok")
        result = _run(*checks, "--hang-timeout=4", "--workers=2", judge=planted.judge_badly)
        self.assert_reports(checks, "hung: no result for 4 s", result)
        self.assertRegex(result[1], r"(?s)log of backward at head size 128.*in hang")
        self.assertRegex(result[1], r"(?s)log of decode at head size 128.*illegal memory access")

    def test_a_pass_takes_both_an_answer_and_a_clean_exit(self):
        self.assert_reports({"paged": "CRASH"}, "1 failed", _pretend("paged", end="CRASH")[:2])

    def test_xla_is_not_advised_where_it_fails_too(self):
        status, output, _ = _pretend("xla", end="CRASH")
        self.assertEqual(status, 1)
        self.assertEndsWith(output.strip(), "MASKATTN_IMPLEMENTATION=reference")

    @parameterized.parameters(
        ("sm100", "backward --head-sizes 64 128", True),
        ("sm103", "forward --head-sizes 64", True),
        ("sm100", "backward mma --head-sizes 64", False),
        ("sm100", "backward decode --head-sizes 64", False),
        ("sm100", "backward --head-sizes 256", False),
        ("sm90", "backward --head-sizes 64", False),
    )
    def test_mma_is_advised_where_only_tcgen05_fails(self, arch, argv, is_advised):
        card = _device(arch, 2**36)
        status, output, _ = _pretend(*argv.split(), end="TIMEOUT", device=card)
        self.assertEqual((status, 'Pallas(family="mma")' in output), (1, is_advised))

    def test_a_jax_that_cannot_start(self):
        status, output = _run(device=_jobs.JobExit("ERROR", "RuntimeError", "no such driver"))
        self.assertEqual(status, 1)
        self.assertRegex(output, r"(?s)JAX cannot start.*no such driver")


class GpuTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm90", {"mma"}),
        ("sm100", {"latent"}),
        ("sm80", {"fp8", "paged-fp8", "latent", "persistent", "mma"}),
        ("sm75", set(cases.CHECKS) - {"xla"}),
    )
    def test_a_card_runs_the_checks_that_it_has_kernels_for(self, arch, skipped):
        card = _device(arch, 2**36)
        status, output, _ = _pretend("--head-sizes", "64", device=card)
        wanted = {name: "skipped" if name in skipped else "ok" for name in cases.CHECKS}
        self.assertEqual((status, dict(_rows(output))), (0, wanted), output)
        self.assertIn(f"Device: Some card, {arch}", output)
        self.assertNotIn("interpreted", output)

    @parameterized.parameters((60, 16), (6, 6))
    def test_a_card_gets_the_headline_first_side_by_side_with_a_short_limit(self, gib, workers):
        with mock.patch.object(_jobs, "cores", return_value=16):
            *_, asked = _pretend(device=_device("sm90", gib * 2**30))
        jobs, limits = asked.args
        self.assertEqual(
            [job.args for job in jobs.values()][:2],
            [("training", 128, "sm90", False), ("documents", 128, "sm90", False)],
        )
        self.assertEqual({row.head_size for row in jobs}, {64, 128, 256})
        self.assertEqual((limits, asked.kwargs["workers"]), ((300, 20), workers))
        self.assertEqual(asked.kwargs["environment"]["JAX_PLATFORMS"], "cuda,cpu")

    def test_a_card_that_jax_does_not_see_is_pointed_out(self):
        with mock.patch.object(selfcheck, "_gpus", lambda: ["Some card, 580.1"]):
            _, output, _ = _pretend("forward")
        self.assertRegex(output, r"(?s)Some card, 580.1.*interpreted.*JAX does not see")

    @parameterized.product(target=("a100", "h100", "b200", "rtx5090"), name=tuple(cases.CHECKS))
    @pytest.mark.slow
    def test_the_checks_compile(self, target, name):
        offline.skip_unless_available()
        arch = offline.TARGETS[target].arch
        sizes = [x for x in selfcheck._HEAD_SIZES if not cases.CHECKS[name].why_not(arch, x)]
        if not sizes:
            self.skipTest(f"{arch} has no such kernel.")
        for size in sizes:
            for report in offline.run(target, _compile, target, arch, name, size, timeout=900):
                self.assertEqual(bool(report.kernels), cases.CHECKS[name].on_kernels)


def _compile(target, arch, name, size):
    return [
        offline.compile_for(target, functools.partial(case.run, config), case.data, *case.arrays)
        for case, config in cases.CHECKS[name].runs(size, arch, interpret=False)
    ]


class CasesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("reproducible", ["forward", "preprocess", "backward_dkv", "backward_dq"]),
        ("paged-fp8", ["decode", "combine"]),
        ("latent", ["latent", "combine"]),
        ("float32", ["forward", "preprocess", "backward"]),
        ("float32-decode", ["decode", "combine"]),
    )
    @pytest.mark.long
    def test_a_check_runs_the_kernels_that_it_is_named_for(self, name, kernels):
        check = cases.CHECKS[name]
        with interpreter.count_reads() as launches:
            _error(*next(check.runs(64 if check.is_latent else 32, "sm90", interpret=True)))
        self.assertSameElements(
            [x.name for x in launches], [f"maskattn_{k}_wgmma" for k in kernels]
        )

    @parameterized.parameters(x for x, check in cases.CHECKS.items() if not check.is_latent)
    @pytest.mark.long
    def test_a_check_knows_whether_it_runs_tcgen05(self, name):
        check = cases.CHECKS[name]
        *_, (case, implementation) = check.runs(32, "sm100", interpret=True)
        program = jax.make_jaxpr(functools.partial(case.run, implementation))
        has_it = "_tcgen05" in str(program(case.data, *case.arrays))
        self.assertEqual(check.runs_tcgen05("sm100", 32), has_it)

    @parameterized.parameters(
        (np.s_[1, 3], 1.03, r"off by 3% at \[1, 3, 0\]"),
        (np.s_[1, 3, 0, 0], np.nan, "not finite"),
        (np.s_[0, 0, 0, 0], 1e-30, "not 0 in a fully masked row"),
    )
    def test_one_wrong_row_is_found(self, at, value, message):
        empty = np.arange(5) < np.array([[2], [0]])
        right = np.where(empty[..., None, None], 0, np.ones((1, 8), np.float32))
        wrong = jnp.asarray(right).at[at].set(value)
        run = lambda implementation, _: {"dK": wrong if implementation == "wrong" else right}
        self.assertEqual(_error(comparison.CheckCase(run, None, (), empty), "right"), 0)
        with self.assertRaisesRegex(comparison.WrongResultError, f"dK is {message}"):
            _error(comparison.CheckCase(run, None, (), empty), "wrong")

    def test_float32_is_not_passed_with_the_error_of_bfloat16(self):
        x = next(cases.CHECKS["float32"].runs(8, "sm90", interpret=True))[0].arrays[0][1:]
        run = lambda how, _, x: {"dK": jax.lax.reduce_precision(x, 8, 7) if how == "coarse" else x}
        with self.assertRaisesRegex(comparison.WrongResultError, "dK is off by 0.[1-3]"):
            _error(comparison.CheckCase(run, None, (x,), np.zeros(x.shape[:2], bool)), "coarse")

    def test_only_float32_is_skipped_where_shared_memory_is_too_small(self):
        with mock.patch.object(gpu.Gpu, "smem_bytes", 1024):
            (outcome,) = cases.run_check("float32-decode", 16, "sm89", True)
            with self.assertRaisesRegex(ValueError, "shared memory"):
                list(cases.run_check("decode", 16, "sm89", True))
        self.assertEqual(outcome.verdict, "skipped")
        self.assertRegex(outcome.detail, "shared memory .* sm89 has 1024")

    def test_a_last_bit_that_differs_between_runs_is_found(self):
        ones = np.ones((1, 1, 1, 1), np.float32)
        runs = [{"dK": x} for x in (ones, ones, np.nextafter(ones, 2))]
        case = comparison.CheckCase(
            lambda *_: {"dK": ones}, None, (), np.zeros((1, 1), bool), repeats=3
        )
        with (
            mock.patch.object(comparison.jax, "device_get", side_effect=[runs[0], *runs]),
            self.assertRaisesRegex(comparison.WrongResultError, "dK differs from run to run"),
        ):
            _error(case, "any")


if __name__ == "__main__":
    absltest.main()
