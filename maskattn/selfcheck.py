"""Checks the kernels that this machine's GPU gets against the reference.

The checks run side by side, in a process for each head size, so that a crash or a hang is reported
like a wrong result. Without an NVIDIA GPU the kernels are interpreted. The exit status is 1 if any
check fails.
"""

import argparse
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from maskattn._api import dispatch
from maskattn._processes import jobs
from maskattn._processes.watchdog import Limits
from maskattn._selfcheck.cases import CHECKS, Outcome, find_device, judge
from maskattn.pallas.gpu import ARCHS

__all__: list[str] = []  # It is a command, not a library.

_HEAD_SIZES = 128, 64, 256  # Each has tiles of its own. The most used comes first.
_TIMEOUT_S = 300.0
_HANG_S = 20.0
_JOB_BYTES = 2**30  # Of the GPU's memory, most of it for the CUDA context.
_PACKAGES = re.compile(r"maskattn|jax|jaxlib|flax|numpy|jax-cuda\d+-plugin|nvidia-cuda-nvcc.*")
_VARIABLES = "JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES", dispatch.DEFAULT_VARIABLE
_ROW = "| {:<16} | {:<7} | {:>9} | {:>7} | {}"


class _Row(NamedTuple):
    check: str
    head_size: int


def _main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    _describe_software()
    # In a process of its own, so that this one never holds the device.
    device = jobs.call(find_device, Limits(_TIMEOUT_S), on_cpu=args.interpret is not None)
    if isinstance(device, jobs.End):
        print(f"\nJAX cannot start here. {device.verdict}: {device.detail}\n\n{device.log}")
        return 1
    interpret, arch = device.arch is None, device.arch or args.interpret or "sm90"
    print(f"Device: {device.kind}" + ("" if interpret else f", {arch}"))
    if interpret:
        print(f"Kernels: those for {arch}, interpreted on the CPU. This says nothing of any GPU.")
        if args.interpret is None and _gpus():
            print("JAX does not see this machine's GPU. Install the cuda13 or cuda12 extra.")

    head_sizes = args.head_sizes or ([128] if interpret else _HEAD_SIZES)
    rows = [_Row(name, size) for size in dict.fromkeys(head_sizes) for name in args.checks]
    # The interpreter takes long over a sound kernel, and reports a deadlock by itself.
    limits = Limits(args.timeout, args.hang_timeout or (None if interpret else _HANG_S))
    workers = args.workers or jobs.default_workers(device.memory_bytes, _JOB_BYTES)
    print(f"Running {len(rows)} checks, up to {workers} at a time.\n")
    print(_ROW.format("Check", "Result", "Head size", "Seconds", "Detail"))
    print(_ROW.format("-" * 16, "-" * 7, "-" * 9, "-" * 7, "-" * 6), flush=True)
    outcomes = {}
    for row, outcome, seconds in _run(rows, arch, interpret, limits, workers):
        cells = row.check, outcome.verdict, row.head_size, round(seconds), outcome.detail
        print(_ROW.format(*cells), flush=True)
        outcomes[row] = outcome
    return _conclude(outcomes, arch)


def _run(
    rows: Sequence[_Row], arch: str, interpret: bool, limits: Limits, workers: int
) -> Iterator[tuple[_Row, Outcome, float]]:
    """Each row as it ends, with its seconds. The skipped ones come last."""
    reasons = {row: CHECKS[row.check].why_not(arch, row.head_size) for row in rows}
    runnable = (row for row in rows if not reasons[row])
    work = {row: functools.partial(judge, *row, arch, interpret) for row in runnable}
    answers = {}
    for row, event in jobs.run(work, limits, workers=workers, on_cpu=interpret):
        if not isinstance(event, jobs.End):
            answers[row] = event  # It counts only if the process then exits cleanly.
        elif event.verdict == "done":
            yield row, answers[row], event.seconds
        else:
            yield row, Outcome(event.verdict, event.detail, event.log), event.seconds
    for row, reason in reasons.items():
        if reason:
            yield row, Outcome("skipped", reason), 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m maskattn.selfcheck", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)}; by default all")
    add("--head-sizes", nargs="+", type=int, metavar="N", help="64 128 256, or 128 if interpreted")
    add("--interpret", choices=ARCHS, metavar="ARCH", help="interprets that GPU's kernels: sm120")
    add("--timeout", type=float, default=_TIMEOUT_S, help="seconds a check; %(default)g by default")
    stall = f"seconds that a check may wait while not compiling; {_HANG_S:g} on a GPU"
    add("--hang-timeout", type=float, metavar="SECONDS", help=stall)
    add("--workers", type=int, metavar="N", help="checks at a time; by default one for each core")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.checks if name not in CHECKS]:
        parser.error(f"a check must be one of {', '.join(CHECKS)}, got {', '.join(unknown)}")
    if not all(1 <= size <= max(_HEAD_SIZES) for size in args.head_sizes or ()):
        parser.error(f"--head-sizes must be from 1 to {max(_HEAD_SIZES)}, got {args.head_sizes}")
    for name in "timeout", "hang_timeout", "workers":
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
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
        listed = subprocess.check_output(command, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(set(listed.splitlines()))


def _conclude(outcomes: dict[_Row, Outcome], arch: str) -> int:
    faults = {row: outcome for row, outcome in outcomes.items() if outcome.is_fault}
    passed = sum(outcome.verdict == "ok" for outcome in outcomes.values())
    for (name, size), outcome in faults.items():
        if outcome.log:
            print(f"\nThe log of {name} at head size {size} ends:\n```\n{outcome.log}\n```")
    skipped = len(outcomes) - passed - len(faults)
    print(f"\n{passed} passed, {len(faults)} failed, {skipped} skipped.")
    if not faults:
        return 0
    remedy = "reference" if any(row.check == "xla" for row in faults) else "xla"
    print("Please paste all of this into a bug report.")
    if all(CHECKS[name].runs_tcgen05(arch, size) for name, size in faults):
        print(
            "Only the tcgen05 kernels failed. Meanwhile, the others are the fastest remedy:\n\n"
            '    implementation=maskattn.Pallas(family="mma")\n'
        )
    print(
        "This keeps a whole program off the code that failed, in every call that does not name\n"
        "an implementation:\n\n"
        f"    export {dispatch.DEFAULT_VARIABLE}={remedy}"
    )
    return 1


if __name__ == "__main__":
    sys.exit(_main())
