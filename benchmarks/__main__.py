"""Runs the benchmarks, and prints each figure beside its target.

With no part named, it runs what suits this machine within a time limit. Named parts run in full.
Each case has a process of its own. Cases compile side by side, and are timed one at a time.
A missed target is printed. A wrong result, an error, a crash or a hang makes the exit status 1.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import math
import pathlib
import sys
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import maskattn
from benchmarks import (
    cases,
    cpu,
    decode,
    derivatives,
    figures,
    guard,
    machine_code,
    modelled,
    offline,
    overheads,
    serving,
    side_by_side,
    skipping,
    speed,
    sweep,
    timing,
    variants,
)
from benchmarks.figures import Figure
from maskattn._processes import jobs as _jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn._selfcheck.cases import DeviceInfo, find_device

type Job = _jobs.Job[list[Figure]]

_MINUTES = 7.5
_GPU_LIMITS = TimeLimits(total=180, hang=30)
_CPU_LIMITS = TimeLimits(total=600)
_JOB_BYTES = 4 * 2**30  # A waiting case holds a third of this. The rest is for the one being timed.
_BASES = {
    "GPU time": "the device's busy time in a profile, schedule included",
    "GPU wall time": "the least wall-clock time of a call, launch included",
    "CPU time": "the least wall-clock time of rounds in which the calls take turns",
    "compiled": "read from the compiler's output for that GPU; not run, and not a time",
    "interpreted": "counted while the kernel ran in the interpreter; not a time",
    "modelled": "the kernels' real work order in a model of an H100; not run, and not a time",
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the timed parts take from this machine and from the command line."""

    device: DeviceInfo
    clock: timing.Clock
    flags: argparse.Namespace

    @property
    def is_hopper(self) -> bool:
        return self.device.arch == "sm90"

    @property
    def config(self) -> maskattn.Pallas:
        return maskattn.Pallas(family=self.flags.family)


class Part(NamedTuple):
    """A group of cases that is named on the command line.

    Attributes:
      needs: "gpu" and "cpu" are for parts that time that device.
      jobs: By the name of their case, the most telling first.
      by_default: Whether it runs when no part is named.
      targets: Printed where the part cannot run, and so has no figures to print them beside.
    """

    help: str
    needs: Literal["gpu", "cpu", "compiler", None]
    jobs: Callable[[Machine], Mapping[str, Job]]
    by_default: bool = True
    targets: Sequence[str] = ()


def _speed(m: Machine) -> dict[str, Job]:
    # Not every card can hold float32 tiles, so that case takes whatever an ordinary call gets.
    config = lambda case: m.config if case.dtype != "float32" or m.flags.family else None
    return {
        str(c): functools.partial(speed.kernels, m.clock, c, config(c), is_hopper=m.is_hopper)
        for c in speed.gpu_cases(m.flags.full)
        if c.shape[3] in m.flags.head_sizes
    }


def _bandwidth(m: Machine) -> dict[str, Job]:
    runs: list[Any] = [(decode.bandwidth, x) for x in decode.LONG]
    runs += [(serving.bandwidth, x) for x in serving.TIMED]
    return {
        str(x): functools.partial(fn, m.clock, x, m.config, is_hopper=m.is_hopper) for fn, x in runs
    }


def _guard_time(m: Machine) -> dict[str, Job]:
    return {str(c): functools.partial(guard.times, m.clock, c, m.config) for c in guard.CASES}


def _sweeps(m: Machine) -> dict[str, Job]:
    return {
        f"{name}, head size {size}": functools.partial(sweep.tune, m.config, name, size)
        for name, size in itertools.product(m.flags.passes, m.flags.head_sizes)
    }


PARTS = {
    "speed": Part(
        "the kernels beside cuDNN, tokamax and jax.nn", "gpu", _speed, targets=speed.gpu_targets()
    ),
    "bandwidth": Part(
        "decoding beside a copy and cuDNN", "gpu", _bandwidth, targets=decode.BANDWIDTH_TARGETS
    ),
    "guard-time": Part("the time that the fully masked row's guard takes", "gpu", _guard_time),
    "blocks": Part(
        "a block mask of density 10% beside no mask",
        "gpu",
        lambda m: {"32k tokens": functools.partial(variants.block_speed, m.clock, m.config)},
        targets=[f"speed over no mask, in both passes: target {variants.BLOCKS_SPEEDUP}"],
    ),
    "cpu": Part(
        '"xla" beside jax.nn and PyTorch',
        "cpu",
        lambda m: {
            str(speed.CPU_CASE): functools.partial(speed.blockwise, m.clock),
            "8 to 512 tokens": functools.partial(cpu.short_calls, m.clock),
            "compile time": functools.partial(cpu.compile_time, m.clock),
            "2k and 4k tokens": functools.partial(cpu.long_calls, m.clock),
            "side by side": functools.partial(side_by_side.gradients, m.clock),
        },
    ),
    "derivatives-cpu": Part(
        "second derivatives beside jax.nn's",
        "cpu",
        lambda m: {"2,048 tokens": functools.partial(derivatives.speed, m.clock)},
    ),
    "derivatives": Part(
        "scratch of second derivatives and of three rows of weights; the cost of return_stats",
        "compiler",
        lambda _: {"scratch": derivatives.scratch, "stats": derivatives.stats},
    ),
    "reads": Part(
        "the bytes that decoding reads",
        None,
        lambda _: {"decoding": decode.reads, "pages": serving.reads},
    ),
    "tiles": Part(
        "the tiles that each mask visits",
        None,
        lambda _: {"masks": skipping.tiles, "blocks": variants.block_reads},
    ),
    "model": Part(
        "load balance and L2 misses in a model of an H100",
        None,
        lambda _: {"load balance": modelled.balance, "L2": modelled.locality},
    ),
    "overheads": Part(
        "launches, scratch, spills and compile time",
        "compiler",
        lambda _: overheads.JOBS,
    ),
    "code": Part(
        "H100 and A100 code beside tokamax's",
        "compiler",
        lambda _: {"H100 and A100": machine_code.main_gpus},
    ),
    "guard": Part("the guard's instructions", "compiler", lambda _: {"H100": guard.instructions}),
    "memory": Part(
        "scratch at long context and in decoding",
        "compiler",
        lambda _: {"long context": machine_code.memory, "decoding": decode.scratch},
    ),
    "variants": Part(
        "scratch and code of score functions, function masks, blocks and jvp",
        "compiler",
        lambda _: {"scratch": variants.scratch, "main loops": variants.main_loops},
    ),
    "serving": Part(
        "launches, scratch and main loops of a paged decode step",
        "compiler",
        lambda _: {"steps": serving.compiled, "main loops": serving.main_loops},
    ),
    "cards": Part(
        "code for the other GPUs",
        "compiler",
        lambda _: {"other GPUs": machine_code.other_gpus},
        by_default=False,
    ),
    "sweep": Part("maskattn.autotune for each tile table entry", "gpu", _sweeps, by_default=False),
}


def _why_not(part: Part, device: DeviceInfo) -> str | None:
    if part.needs == "gpu" and device.arch is None:
        return "it needs an NVIDIA GPU"
    if part.needs == "cpu" and device.kind != "cpu":
        return "it needs JAX_PLATFORMS=cpu"
    return offline.unavailable_reason() if part.needs == "compiler" else None


def _environment(device: DeviceInfo) -> dict[str, str]:
    found = {"device": device.kind, "cores": str(_jobs.cores())}
    for package in "jax", "nvidia-cuda-nvcc", "tokamax", "torch":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


class ResultsLog:
    """Prints figures, and saves them as they come, so that an interrupted run keeps its own."""

    def __init__(self, folder: pathlib.Path, device: DeviceInfo) -> None:
        self.folder, self.environment = folder, _environment(device)
        self.figures: list[Figure] = []
        self.incomplete: dict[str, str] = {}
        self.title = ", ".join(f"{name} {value}" for name, value in self.environment.items())
        self._heading: tuple[str, ...] = ()
        self._save()

    def add(self, part: str, new: Sequence[Figure]) -> None:
        for figure in new:
            if self._heading != (heading := (part, figure.case, figure.basis)):
                print("\n{}: {} [{}]".format(*heading))
                self._heading = heading
            print(f"    {figure.describe()}", flush=True)
            self.figures.append(figure)
        self._save()

    def stop(self, what: str, why: str, details: str = "") -> None:
        """`what` is a part, or one of its cases."""
        print(f"\n{what}: {why}\n{textwrap.indent(details, '    ')}".rstrip(), flush=True)
        self.incomplete[what], self._heading = why, ()
        self._save()

    def summarise(self) -> None:
        print()
        for basis in dict.fromkeys(figure.basis for figure in self.figures):
            print(f"[{basis}] is {_BASES[basis]}.")
        verdicts = [figure.met for figure in self.figures if figure.target is not None]
        met, missed, unknown = map(verdicts.count, (True, False, None))
        print(f"Targets: {met} met, {missed} missed, {unknown} not measured.")
        for figure in self.figures:
            if figure.met is False:
                print(f"  {figure.case}: {' '.join(figure.describe().split())}")
        for what, why in self.incomplete.items():
            print(f"{what}: {why}")
        print(f"Results are in {self.folder}")

    def plot(self) -> None:
        try:
            figures.plot(self.figures, self.title, self.folder / "throughput.svg")
        except ImportError as error:  # An ambient Python need not have it.
            print(f"There is no chart, since it needs matplotlib: {error}")

    def _save(self) -> None:
        rows = [figure.to_json() for figure in self.figures]
        results = dict(environment=self.environment, figures=rows, incomplete=self.incomplete)
        draft = self.folder / "results.json.new"  # So that being killed leaves a whole file.
        draft.write_text(json.dumps(results, indent=1))
        draft.replace(self.folder / "results.json")


def run(parts: dict[str, Part], machine: Machine, log: ResultsLog, stop: float) -> bool:
    """Returns whether no case failed. `stop` is by `time.monotonic()`."""
    timed, untimed = {}, {}
    for name, part in parts.items():
        if reason := _why_not(part, machine.device):
            log.stop(name, f"Not run: {reason}.", "\n".join(part.targets))
        elif part.needs in ("gpu", "cpu"):
            timed[name] = part
        else:
            untimed[name] = part
    # The others would disturb the timing, so they come after it.
    passed = _run_together(timed, machine, log, stop, on_gpu=machine.clock.on_gpu)
    return _run_together(untimed, machine, log, stop, on_gpu=False) and passed


def _run_together(
    parts: dict[str, Part], machine: Machine, log: ResultsLog, stop: float, *, on_gpu: bool
) -> bool:
    # The parts alternate, so that a run that is cut short has the first cases of each.
    queues = [[((n, c), job) for c, job in p.jobs(machine).items()] for n, p in parts.items()]
    jobs = dict(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*queues))))
    memory = machine.device.memory_bytes if on_gpu else None
    events = _jobs.run(
        jobs,
        _GPU_LIMITS if on_gpu else _CPU_LIMITS,
        workers=machine.flags.workers or _jobs.default_workers(memory, _JOB_BYTES),
        on_cpu=not on_gpu,
        seconds=stop - time.monotonic(),
    )
    passed = True
    for (name, case), event in events:
        if not isinstance(event, _jobs.JobExit):
            log.add(name, event)
        elif event.verdict == "out of time":
            if name not in log.incomplete:
                log.stop(name, f"Out of time. `python -m benchmarks {name}` runs all of it.")
        elif event.verdict != "done":
            log.stop(f"{name}: {case}", f"FAILED, {event.verdict}: {event.detail}", event.log)
            passed = False
    return passed


def _profiler_fault() -> str | None:
    """Tried in a process of its own, since a broken CUPTI can crash or hang one."""
    found = _jobs.call(timing.try_profiler, _GPU_LIMITS)
    return f"{found.verdict}: {found.detail}" if isinstance(found, _jobs.JobExit) else found


def _parser() -> argparse.ArgumentParser:
    lines = [f"  {n:<17}{p.help}{' (only by name)' * (not p.by_default)}" for n, p in PARTS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["parts:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help="see below")
    add("--minutes", type=float, help=f"stop after this long ({_MINUTES} with no part)")
    add("--workers", type=int, help="cases that compile at once (one for each core)")
    add("--out", type=pathlib.Path, default="benchmarks/results", help="for JSON, plot and traces")
    add("--traces", action=argparse.BooleanOptionalAction, help="keep profiles (default on a GPU)")
    add("--repeats", type=int, help="timed calls (20 on a GPU, 3 on a CPU)")
    add("--full", action="store_true", help="speed: every mask, length and head size")
    add(
        "--family",
        choices=("tcgen05", "wgmma", "mma"),
        help="the kernels to time, in place of the GPU's",
    )
    sizes, passes = cases.HEAD_SIZES, sweep.PASSES
    add("--head-sizes", nargs="+", type=int, choices=sizes, default=sizes, help="speed, sweep")
    add("--passes", nargs="+", choices=passes, default=passes, help="sweep")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser, start = _parser(), time.monotonic()
    flags = parser.parse_args(arguments)
    for name in flags.parts:
        if name not in PARTS:
            parser.error(f"part must be one of {', '.join(PARTS)}, got {name!r}")
    for name in "minutes", "repeats", "workers":
        if (value := getattr(flags, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, got {value}")
    device = _jobs.call(find_device, _GPU_LIMITS)  # This process never holds the device.
    if isinstance(device, _jobs.JobExit):
        print(f"JAX cannot start here. {device.verdict}: {device.detail}\n\n{device.log}")
        return 1
    for name in flags.parts:
        if reason := _why_not(PARTS[name], device):
            parser.error(f"cannot run {name}: {reason}")
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        (flags.out / "throughput.svg").unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")

    log = ResultsLog(flags.out, device)
    print(log.title, flush=True)
    on_gpu = device.arch is not None
    traces = flags.out / "traces" if (on_gpu if flags.traces is None else flags.traces) else None
    fault = _profiler_fault() if on_gpu else None
    clock = timing.Clock(on_gpu, flags.repeats or (20 if on_gpu else 3), traces, fault)
    names = flags.parts or [name for name, part in PARTS.items() if part.by_default]
    stop = start + 60 * (flags.minutes or (math.inf if flags.parts else _MINUTES))
    try:
        passed = run({n: PARTS[n] for n in names}, Machine(device, clock, flags), log, stop)
    finally:
        log.plot()  # Not after each case: drawing would disturb the one that is being timed.
    log.summarise()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
