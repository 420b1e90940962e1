"""Checks the kernels that this machine's GPU gets against the reference.

Each check and head size gets a process, so a crash or a hang is reported like a wrong result.
Without an NVIDIA GPU the kernels are interpreted. The exit status is 1 if any check fails. The
outcomes replace those in the check cache, which programs consult before they use a kernel.
"""

import argparse
import collections
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from maskattn._api import dispatch
from maskattn._firstuse import gate
from maskattn._firstuse.check_cache import FOLDER_VARIABLE, NOT_RUN, CheckCache, CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._processes import jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn._selfcheck.cases import CHECKS, find_device, run_check
from maskattn.pallas.gpu import ARCHS
from maskattn.pallas.kernels.wgmma.wide import MAX_HEAD_SIZE
from maskattn.pallas.kinds import KernelKind

__all__: list[str] = []  # It is a command, not a library.

_HEAD_SIZES = 128, 64, 256  # Each has tiles of its own. The most used comes first.
_RECORDED = "recorded"  # Repeats each first-use check in the check cache.
_NAMES = *CHECKS, _RECORDED
_JOB_BYTES = 2**30  # The GPU memory that one check needs, mostly for its CUDA context.
_PACKAGES = re.compile(r"maskattn|jax|jaxlib|flax|numpy|jax-cuda\d+-plugin|nvidia-cuda-nvcc.*")
_VARIABLES: tuple[str, ...] = "JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES", FOLDER_VARIABLE
_VARIABLES += dispatch.DEFAULT_VARIABLE, dispatch.INTERPRET_VARIABLE
_COLUMNS = "| {:<16} | {:<7} | {:>9} | {:>7} | {}"


class _CheckRow(NamedTuple):
    check: str
    head_size: int
    signature: PassSignature | None = None  # For a "recorded" row.

    def runs_tcgen05(self, arch: str) -> bool:
        if self.signature is not None:
            return any(kind.family == "tcgen05" for kind in self.signature.kinds)
        return CHECKS[self.check].runs_tcgen05(arch, self.head_size)


def _main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    _describe_software()
    # In a process of its own, so that this one never holds the device.
    device = jobs.call(find_device, TimeLimits(gate.TIMEOUT_S), on_cpu=bool(args.interpret))
    if isinstance(device, jobs.JobExit):
        print(f"\nJAX cannot start here. {device.verdict}: {device.detail}\n\n{device.log}")
        return 1
    gpu = device.gpu or GpuIdentity.interpreted(args.interpret or "sm90")
    interpret, arch, cache = gpu.is_interpreted, gpu.arch, CheckCache(gpu)
    print(f"Device: {device.kind}" + ("" if interpret else f", {arch}"))
    if interpret:
        print(f"Kernels: those for {arch}, interpreted on the CPU. This says nothing of any GPU.")
        if args.interpret is None and _gpus():
            print("JAX does not see this machine's GPU. Install the cuda13 or cuda12 extra.")

    head_sizes = args.head_sizes or ([128] if interpret else _HEAD_SIZES)
    named = [name for name in args.checks if name != _RECORDED]
    rows = [_CheckRow(name, size) for size in dict.fromkeys(head_sizes) for name in named]
    if _RECORDED in args.checks:
        rows += [_CheckRow(_RECORDED, x.head_sizes[0], x) for x in cache.signatures()]
    limits = TimeLimits(args.timeout, args.hang_timeout or gate.limits(gpu).hang)
    workers = args.workers or jobs.default_workers(device.memory_bytes, _JOB_BYTES)
    print(f"Running {len(rows)} checks, up to {workers} at a time.\n")
    print(_COLUMNS.format("Check", "Result", "Head size", "Seconds", "Detail"))
    print(_COLUMNS.format("-" * 16, "-" * 7, "-" * 9, "-" * 7, "-" * 6), flush=True)
    outcomes = {}
    faulty: set[KernelKind] = set()
    for row, events in _run(rows, gpu, limits, workers):
        outcomes[row] = outcome = gate.outcome_of(events)
        detail = f"{row.signature}: {outcome.detail}" if row.signature else outcome.detail
        cells = row.check, outcome.verdict, row.head_size, round(events[-1].seconds), detail
        print(_COLUMNS.format(*cells), flush=True)
        _update_cache(cache, row, events, faulty)
    print(f"\nThe check cache is in {cache.folder}")
    return _conclude(outcomes, arch)


def _run(
    rows: Sequence[_CheckRow], gpu: GpuIdentity, limits: TimeLimits, workers: int
) -> Iterator[tuple[_CheckRow, list[Any]]]:
    """Yields each row as it ends, with its job's events. Skipped rows come last."""
    work: dict[_CheckRow, jobs.Job[Any]] = {}
    skipped = {}
    for row in rows:
        if row.signature is not None:
            work[row] = gate.job(gpu, row.signature)
        elif reason := CHECKS[row.check].why_not(gpu.arch, row.head_size):
            skipped[row] = [CheckOutcome("skipped", reason), jobs.JobExit("done")]
        else:
            work[row] = functools.partial(run_check, *row[:2], gpu.arch, gpu.is_interpreted)
    events = collections.defaultdict(list)
    for row, event in jobs.run(work, limits, workers=workers, environment=gpu.environment()):
        events[row].append(event)
        if isinstance(event, jobs.JobExit):
            yield row, events.pop(row)
    yield from skipped.items()


def _update_cache(
    cache: CheckCache, row: _CheckRow, events: list[Any], faulty: set[KernelKind]
) -> None:
    """Caches a row's outcome for its kernels. An "ok" never overwrites a fault from this run."""
    outcome = gate.outcome_to_cache(events)
    launched = [x.kinds for x in events if isinstance(x, gate.Launching)]
    if row.signature is not None:
        launched = [row.signature.kinds]
    if outcome.verdict in ("skipped", NOT_RUN):
        return
    # A fault belongs to the last case launched, since a job stops at its first.
    kinds = {kind for kinds in (launched[-1:] if outcome.is_fault else launched) for kind in kinds}
    for kind in kinds - faulty:
        cache.write(kind, outcome, row.signature)
    if outcome.is_fault:
        faulty |= kinds


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m maskattn.selfcheck", description=__doc__)
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help=f"of {', '.join(_NAMES)}; by default all")
    add("--head-sizes", nargs="+", type=int, metavar="N", help="64 128 256, or 128 if interpreted")
    add("--interpret", choices=ARCHS, metavar="ARCH", help="interprets that GPU's kernels: sm120")
    add("--timeout", type=float, default=gate.TIMEOUT_S, help="seconds per check: %(default)g")
    hang = f"seconds that a check may go without a result or a compile; {gate.HANG_S:g} on a GPU"
    add("--hang-timeout", type=float, metavar="SECONDS", help=hang)
    add("--workers", type=int, metavar="N", help="checks at a time; by default one for each core")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.checks if name not in _NAMES]:
        parser.error(f"a check must be one of {', '.join(_NAMES)}, got {', '.join(unknown)}")
    if not all(1 <= size <= MAX_HEAD_SIZE for size in args.head_sizes or ()):
        parser.error(f"--head-sizes must be from 1 to {MAX_HEAD_SIZE}, got {args.head_sizes}")
    for name in "timeout", "hang_timeout", "workers":
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    args.interpret = args.interpret or dispatch.interpreted_arch()
    args.checks = list(dict.fromkeys(args.checks or _NAMES))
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
    """The distinct GPU models that the driver lists, each with the driver's version."""
    command = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    try:
        listed = subprocess.check_output(command, text=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(set(listed.splitlines()))


def _conclude(outcomes: dict[_CheckRow, CheckOutcome], arch: str) -> int:
    faults = {row: outcome for row, outcome in outcomes.items() if outcome.is_fault}
    passed = sum(outcome.verdict == "ok" for outcome in outcomes.values())
    for (name, size, _), outcome in faults.items():
        if outcome.log:
            print(f"\nThe log of {name} at head size {size} ends:\n```\n{outcome.log}\n```")
    skipped = len(outcomes) - passed - len(faults)
    print(f"\n{passed} passed, {len(faults)} failed, {skipped} skipped.")
    if not faults:
        return 0
    remedy = "reference" if any(row.check == "xla" for row in faults) else "xla"
    print("Please paste all of this into a bug report.")
    if all(row.runs_tcgen05(arch) for row in faults):
        print("Only the tcgen05 kernels failed. The fastest workaround is:\n")
        print('    implementation=maskattn.Pallas(family="mma")\n')
    print("To avoid the failing code in every call that names no implementation:\n")
    print(f"    export {dispatch.DEFAULT_VARIABLE}={remedy}")
    return 1


if __name__ == "__main__":
    sys.exit(_main())
