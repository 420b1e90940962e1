"""`python -m maskattn.selfcheck` passes right kernels, and reports every kind of fault."""

import contextlib
import functools
import io
import os
import pathlib
import subprocess
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import offline
from maskattn import _selfcheck_cases as cases
from maskattn import selfcheck
from maskattn.pallas import interpreter

_ROOT = pathlib.Path(__file__).resolve().parents[1]
_REMEDY = "export MASKATTN_IMPLEMENTATION=xla"

_WITHOUT_GUARD = """
from maskattn import _guard, selfcheck
_guard.unless_empty = lambda total, x: x
selfcheck._main()
"""

_REFUSING_KERNEL = """
from maskattn import selfcheck
from maskattn.pallas.backend import Kernels
def refuse(self, problem):
    raise RuntimeError("ptxas gave up\\nat length")
Kernels.forward = refuse
selfcheck._main()
"""

# These stand in for a whole subprocess, which spares them the import of JAX.
_ANSWER_OK = f'print({selfcheck._ANSWER!r} + \'["ok", "fine"]\', flush=True)'
_CRASH_IN_DECODE = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if '"decode"' in sys.argv[-1]:
    print("illegal memory access", file=sys.stderr, flush=True)
    os.abort()
{_ANSWER_OK}
"""


def _rows(output):
    """The table's verdicts, by check."""
    cells = [line.split("|") for line in output.splitlines() if line.startswith("| ")][2:]
    return {row[1].strip(): row[2].strip() for row in cells}


def _run(child, *argv, device=("cpu", None)):
    """The exit status and the output, with `child` as each check's program."""
    real = selfcheck._in_subprocess

    def in_subprocess(job, *args, **kwargs):
        if device is not None and job["name"] == selfcheck._DEVICE:
            return selfcheck._Outcome("ok", device)
        return real(job, *args, **kwargs)

    with (
        mock.patch.object(selfcheck, "_CHILD", (sys.executable, "-c", child)),
        mock.patch.object(selfcheck, "_in_subprocess", in_subprocess),
        contextlib.chdir(_ROOT),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        return selfcheck._main(argv), output.getvalue()


class CommandTest(parameterized.TestCase):
    def command(self, *argv):
        command = sys.executable, "-m", "maskattn.selfcheck", *argv
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertRegex(done.stdout, r"(?s)Python 3.*Packages: .*jaxlib \d.*Device: \w")
        self.assertNotIn(_REMEDY, done.stdout)
        return done.stdout

    @pytest.mark.gpu
    def test_one_check(self):
        self.assertEqual(_rows(self.command("decode", "--head-sizes", "64")), {"decode": "ok"})

    @parameterized.parameters("sm89", "sm90", "sm120")
    @pytest.mark.slow
    def test_every_check(self, arch):
        output = self.command("--interpret", arch, "--head-sizes", "64", "256")
        self.assertEqual(_rows(output), dict.fromkeys(cases.CHECKS, "ok"))
        self.assertIn(f"those for {arch}, interpreted", output)

    @parameterized.parameters("sideways", "--head-sizes 257", "--timeout 0", "--interpret sm75")
    def test_bad_arguments(self, arguments):
        with contextlib.redirect_stderr(io.StringIO()) as errors, self.assertRaises(SystemExit):
            selfcheck._main(arguments.split())
        self.assertIn(arguments.split()[-1], errors.getvalue().splitlines()[-1])


class FaultTest(parameterized.TestCase):
    def assert_reports(self, verdicts, text, result):
        status, output = result
        self.assertEqual((status, _rows(output)), (1, verdicts), output)
        self.assertIn(text, output)
        self.assertEndsWith(output.strip(), _REMEDY)

    def test_a_kernel_without_the_guard(self):
        result = _run(_WITHOUT_GUARD, "forward", "--head-sizes", "32")
        self.assert_reports({"forward": "WRONG"}, "head size 32: output is not finite", result)

    def test_an_exception(self):
        result = _run(_REFUSING_KERNEL, "decode", "--head-sizes", "32")
        self.assert_reports({"decode": "ERROR"}, "RuntimeError: ptxas gave up\n", result)
        self.assertIn("in refuse", result[1])

    def test_a_crash_is_shown_and_the_other_checks_go_on(self):
        result = _run(_CRASH_IN_DECODE, "decode", "paged")
        self.assert_reports({"decode": "CRASH", "paged": "ok"}, "illegal memory access", result)

    @parameterized.parameters("pass", f"{_ANSWER_OK}; raise SystemExit(3)")
    def test_a_pass_takes_both_an_answer_and_a_clean_exit(self, child):
        self.assert_reports({"paged": "CRASH"}, "exit status", _run(child, "paged"))

    def test_a_hang_is_ended(self):
        started = []

        def popen(*args, real=subprocess.Popen, **kwargs):
            started.append(real(*args, **kwargs))
            return started[-1]

        with mock.patch.object(subprocess, "Popen", popen):
            result = _run("import time; time.sleep(3600)", "backward", "--timeout", "0.5")
        self.assert_reports({"backward": "TIMEOUT"}, "after 0.5 s", result)
        with self.assertRaises(ProcessLookupError):
            os.kill(started[-1].pid, 0)

    def test_xla_is_not_advised_where_it_fails_too(self):
        status, output = _run("pass", "xla")
        self.assertEqual(status, 1)
        self.assertEndsWith(output.strip(), "MASKATTN_IMPLEMENTATION=reference")

    def test_a_jax_that_cannot_start(self):
        status, output = _run("raise SystemExit('no such driver')", device=None)
        self.assertEqual(status, 1)
        self.assertRegex(output, r"(?s)JAX cannot start.*no such driver")


class GpuTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm90", set()),
        ("sm80", {"fp8", "paged-fp8"}),
        ("sm75", set(cases.CHECKS) - {"xla"}),
    )
    def test_a_card_runs_the_checks_that_it_has_kernels_for(self, arch, skipped):
        job = f'"arch": "{arch}", "interpret": false, "head_sizes": [64, 128, 256]'
        child = f"import sys; assert {job!r} in sys.argv[-1]; {_ANSWER_OK}"
        status, output = _run(child, device=("Some card", arch))
        wanted = {name: "skipped" if name in skipped else "ok" for name in cases.CHECKS}
        self.assertEqual((status, _rows(output)), (0, wanted), output)
        self.assertIn(f"Device: Some card, {arch}", output)
        self.assertNotIn("interpreted", output)

    def test_a_card_that_jax_does_not_see_is_pointed_out(self):
        with mock.patch.object(selfcheck, "_gpus", lambda: ["Some card, 580.1"]):
            _, output = _run(_ANSWER_OK, "forward")
        self.assertRegex(output, r"(?s)Some card, 580.1.*interpreted.*JAX does not see")

    @parameterized.product(target=("a100", "h100", "rtx5090"), name=tuple(cases.CHECKS))
    @pytest.mark.slow
    def test_the_checks_compile(self, target, name):
        offline.skip_unless_available()
        arch = dict(a100="sm80", h100="sm90", rtx5090="sm120")[target]
        if selfcheck._skipped(name, arch):
            self.skipTest(f"{arch} has no such kernel.")
        for size in selfcheck._HEAD_SIZES:
            kernels = offline.run(target, _compile, target, arch, name, size).kernels
            self.assertEqual(bool(kernels), cases.CHECKS[name].on_kernels)


def _compile(target, arch, name, size):
    check = cases.CHECKS[name]
    case = check.case(size)
    fn = functools.partial(case.run, check.implementation(arch, interpret=False))
    return offline.compile_for(target, fn, case.data, *case.arrays)


class CasesTest(parameterized.TestCase):
    @parameterized.parameters(
        ("reproducible", ["forward", "backward_dkv", "backward_dq"]),
        ("paged-fp8", ["decode"]),
    )
    def test_a_check_runs_the_kernels_that_it_is_named_for(self, name, kernels):
        check = cases.CHECKS[name]
        with interpreter.count_reads() as launches:
            cases.error(check.case(32), check.implementation("sm90", interpret=True))
        self.assertSameElements(
            [x.name for x in launches], [f"maskattn_{k}_wgmma" for k in kernels]
        )

    @parameterized.parameters(
        (np.s_[1, 3], 1.03, r"off by 3.0% at \[1, 3, 0\]"),
        (np.s_[1, 3, 0, 0], np.nan, "not finite"),
        (np.s_[0, 0, 0, 0], 1e-30, "not 0 in an empty row"),
    )
    def test_one_wrong_row_is_found(self, at, value, message):
        empty = np.arange(5) < np.array([[2], [0]])
        right = np.where(empty[..., None, None], 0, np.ones((1, 8), np.float32))
        wrong = jnp.asarray(right).at[at].set(value)
        run = lambda implementation, _: {"dK": wrong if implementation == "wrong" else right}
        self.assertEqual(cases.error(cases.Case(run, None, (), empty), "right"), 0)
        with self.assertRaisesRegex(cases.WrongResultError, f"dK is {message}"):
            cases.error(cases.Case(run, None, (), empty), "wrong")

    def test_a_last_bit_that_differs_between_runs_is_found(self):
        ones = np.ones((1, 1, 1, 1), np.float32)
        runs = [{"dK": x} for x in (ones, ones, np.nextafter(ones, 2))]
        case = cases.Case(lambda *_: {"dK": ones}, None, (), np.zeros((1, 1), bool), repeats=3)
        with (
            mock.patch.object(cases.jax, "device_get", side_effect=runs),
            self.assertRaisesRegex(cases.WrongResultError, "dK differs from run to run"),
        ):
            cases.error(case, "any")


if __name__ == "__main__":
    absltest.main()
