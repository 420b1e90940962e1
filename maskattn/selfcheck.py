"""Checks the kernels that this machine's GPU gets against the reference.

Each check runs in a process of its own, so that a crash or a hang is reported like a wrong result.
Without an NVIDIA GPU the kernels are interpreted. The exit status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from maskattn import _dispatch
from maskattn._selfcheck_cases import CHECKS, TOLERANCE, WrongResultError, error
from maskattn.pallas.gpu import ARCHS, Gpu

__all__: list[str] = []  # It is a command, not a library.

_CHILD = sys.executable, "-m", "maskattn.selfcheck"
_ANSWER = "maskattn.selfcheck answers: "
_DEVICE = "device"  # The job that asks JAX for its device, so that this process never holds one.
_HEAD_SIZES = 64, 128, 256  # Each has tiles of its own.
_TIMEOUT_S = 300.0
_KILL_S = 10.0
_LOG_LINES = 20
_PACKAGES = re.compile(r"maskattn|jax|jaxlib|flax|numpy|jax-cuda\d+-plugin|nvidia-cuda-nvcc.*")
_VARIABLES = "JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES", _dispatch.DEFAULT_VARIABLE
_ROW = "| {:<12} | {:<7} | {:>7} | {}"


class _Outcome(NamedTuple):
    verdict: str  # "ok" or "skipped", or else a fault: "WRONG", "ERROR", "CRASH" or "TIMEOUT".
    detail: Any
    log: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("ok", "skipped")


def _main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    if args.job is not None:
        print(f"\n{_ANSWER}{json.dumps(_do(**json.loads(args.job)))}", flush=True)
        return 0

    _describe_software()
    found = _in_subprocess(dict(name=_DEVICE), _TIMEOUT_S, on_cpu=args.interpret is not None)
    if found.is_fault:
        print(f"\nJAX cannot start here. {found.verdict}: {found.detail}\n\n{found.log}")
        return 1
    kind, present = found.detail
    interpret, arch = present is None, present or args.interpret or "sm90"
    head_sizes = args.head_sizes or ([128] if interpret else _HEAD_SIZES)
    print(f"Device: {kind}" + ("" if interpret else f", {arch}"))
    if interpret:
        print(f"Kernels: those for {arch}, interpreted on the CPU. This says nothing of any GPU.")
        if args.interpret is None and _gpus():
            print("JAX does not see this machine's GPU. Install the cuda13 or cuda12 extra.")
    print(f"Head sizes: {', '.join(map(str, head_sizes))}, in bfloat16\n")

    print(_ROW.format("Check", "Result", "Seconds", "Detail"))
    print(_ROW.format("-" * 12, "-" * 7, "-" * 7, "-" * 6), flush=True)
    outcomes = {}
    for number, name in enumerate(args.checks, 1):
        _progress(f"Running {name}, {number} of {len(args.checks)} ...")
        start = time.monotonic()
        job = dict(name=name, arch=arch, interpret=interpret, head_sizes=head_sizes)
        outcome = _skipped(name, arch) or _in_subprocess(job, args.timeout, on_cpu=interpret)
        seconds = round(time.monotonic() - start)
        _progress("")
        print(_ROW.format(name, outcome.verdict, seconds, outcome.detail), flush=True)
        outcomes[name] = outcome
    return _conclude(outcomes)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m maskattn.selfcheck", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    add("--head-sizes", nargs="+", type=int, metavar="N", help="64 128 256, or 128 if interpreted")
    add("--interpret", choices=ARCHS, metavar="ARCH", help="interprets that GPU's kernels: sm120")
    add("--timeout", type=float, default=_TIMEOUT_S, help="seconds a check; %(default)g by default")
    add("--job", help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if unknown := [name for name in args.checks if name not in CHECKS]:
        parser.error(f"a check must be one of {', '.join(CHECKS)}, got {', '.join(unknown)}")
    if not all(1 <= size <= max(_HEAD_SIZES) for size in args.head_sizes or ()):
        parser.error(f"--head-sizes must be from 1 to {max(_HEAD_SIZES)}, got {args.head_sizes}")
    if not args.timeout > 0:
        parser.error(f"--timeout must be positive, got {args.timeout}")
    args.checks = list(dict.fromkeys(args.checks or CHECKS))
    return args


def _describe_software() -> None:
    versions = {
        name: package.version
        for package in importlib.metadata.distributions()
        if _PACKAGES.fullmatch(name := (package.name or "").lower().replace("_", "-"))
    }
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print("Packages:", ", ".join(f"{name} {versions[name]}" for name in sorted(versions)))
    for name in _VARIABLES:
        if name in os.environ:
            print(f"{name}={os.environ[name]}")
    for line in _gpus():
        print(f"GPU and driver: {line}")
    sys.stdout.flush()


def _gpus() -> list[str]:
    """The distinct cards that the driver knows, each with the driver's version."""
    command = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    try:
        listed = subprocess.check_output(command, text=True, timeout=_KILL_S)
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(set(listed.splitlines()))


def _progress(text: str) -> None:
    """A line that the next one replaces. In a log, the table's own rows show the progress."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _skipped(name: str, arch: str) -> _Outcome | None:
    if CHECKS[name].on_kernels and arch not in ARCHS:
        return _Outcome("skipped", f'{arch} has no kernels, and gets "xla"')
    if CHECKS[name].needs_float8 and not Gpu.named(arch).converts_float8:
        return _Outcome("skipped", f'{arch} gets "xla" for FP8')
    return None


def _in_subprocess(job: dict[str, Any], timeout: float, *, on_cpu: bool) -> _Outcome:
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONFAULTHANDLER": "1"}
    environment |= {**os.environ, **({"JAX_PLATFORMS": "cpu"} if on_cpu else {})}
    command = *_CHILD, "--job", json.dumps(job)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            status = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            child.kill()
            # A process that is stuck in the GPU's driver can outlive even that.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_KILL_S)
        log.seek(0)
        lines = log.read().splitlines()
    answers = [line.removeprefix(_ANSWER) for line in lines if line.startswith(_ANSWER)]
    rest = [line for line in lines if line and not line.startswith(_ANSWER)]
    tail = "\n".join(rest[-_LOG_LINES:])
    if status is None:
        return _Outcome("TIMEOUT", f"not finished after {timeout:g} s; see --timeout", tail)
    if status or not answers:
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return _Outcome("CRASH", f"the process ended: {cause}", tail)
    verdict, detail = json.loads(answers[-1])
    return _Outcome(verdict, detail, tail)


def _do(name: str, arch: str = "", interpret: bool = False, head_sizes: Any = ()) -> Any:
    """The subprocess' side: a verdict and its detail."""
    if name == _DEVICE:
        return "ok", (jax.local_devices()[0].device_kind, _dispatch.device_arch())
    check, errors = CHECKS[name], []
    for size in head_sizes:
        print(f"Head size {size}", flush=True)  # The log of a crash or a hang ends with this.
        try:
            errors.append(error(check.case(size), check.implementation(arch, interpret)))
        except WrongResultError as fault:
            return "WRONG", f"head size {size}: {fault}"
        except Exception as fault:
            traceback.print_exc()
            first_line = str(fault).strip().partition("\n")[0]
            return "ERROR", f"head size {size}: {type(fault).__name__}: {first_line:.200}"
    return "ok", f"largest error of a row {max(errors):.2%}, of {TOLERANCE:.2%} allowed"


def _conclude(outcomes: dict[str, _Outcome]) -> int:
    faults = {name: outcome for name, outcome in outcomes.items() if outcome.is_fault}
    passed = sum(outcome.verdict == "ok" for outcome in outcomes.values())
    for name, outcome in faults.items():
        if outcome.verdict != "WRONG" and outcome.log:
            print(f"\nThe log of {name} ends:\n```\n{outcome.log}\n```")
    print(
        f"\n{passed} passed, {len(faults)} failed, {len(outcomes) - passed - len(faults)} skipped."
    )
    if not faults:
        return 0
    remedy = "reference" if "xla" in faults else "xla"
    print(
        "Please paste all of this into a bug report. Meanwhile, this keeps a whole program off\n"
        "the code that failed, in every call that does not name an implementation:\n\n"
        f"    export {_dispatch.DEFAULT_VARIABLE}={remedy}"
    )
    return 1


if __name__ == "__main__":
    sys.exit(_main())
