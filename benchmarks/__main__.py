"""Runs the benchmarks, and prints each figure beside its target.

With no part named, it runs what suits this machine within a time limit. Named parts run in full.
A missed target is printed. Only a wrong result or an error makes the exit status non-zero.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import math
import os
import pathlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax

import maskattn
from benchmarks import (
    cases,
    decode,
    figures,
    guard,
    machine_code,
    offline,
    peers,
    skipping,
    speed,
    sweep,
)
from benchmarks.figures import Figure
from benchmarks.timing import Clock

_MINUTES = 6.5  # A case that starts just before the limit still ends within 8.
_BASES = {
    "GPU time": "the device's busy time in a profile, schedule included",
    "CPU time": "the least wall-clock time of rounds in which the calls take turns",
    "compiled": "read from the compiler's output for that GPU; not run, and not a time",
    "interpreted": "counted while the kernel ran in the interpreter; not a time",
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """What the timed parts take from this machine and from the command line."""

    clock: Clock
    flags: argparse.Namespace

    @property
    def is_h100(self) -> bool:
        return "H100" in jax.devices()[0].device_kind

    @property
    def config(self) -> maskattn.Pallas:
        is_sm90 = jax.devices()[0].compute_capability == "9.0"
        return maskattn.Pallas(family=self.flags.family or ("wgmma" if is_sm90 else "mma"))

    @property
    def cases(self) -> list[cases.Case]:
        return [c for c in speed.gpu_cases(self.flags.full) if c.shape[3] in self.flags.head_sizes]


class Part(NamedTuple):
    """`share` is its weight in a run with a time limit. A part with none runs only by name."""

    help: str
    needs: Literal["gpu", "cpu", "compiler", None]
    share: float
    run: Callable[[Machine], Iterator[list[Figure]]]


PARTS = {
    "bandwidth": Part(
        "decoding beside a copy and cuDNN",
        "gpu",
        2,
        lambda m: decode.bandwidth(m.clock, m.config, is_h100=m.is_h100),
    ),
    "guard-time": Part("the guard's time", "gpu", 3, lambda m: guard.times(m.clock, m.config)),
    "speed": Part(
        "the kernels beside cuDNN, tokamax and jax.nn",
        "gpu",
        24,
        lambda m: speed.kernels(m.clock, m.cases, m.config, is_h100=m.is_h100),
    ),
    "cpu": Part('"xla" beside jax.nn and PyTorch', "cpu", 3, lambda m: speed.blockwise(m.clock)),
    "reads": Part("the bytes that decoding reads", None, 0.5, lambda _: decode.reads()),
    "tiles": Part("the tiles that each mask visits", None, 1.5, lambda _: skipping.tiles()),
    "code": Part(
        "H100 and A100 code beside tokamax's", "compiler", 3, lambda _: machine_code.main_cards()
    ),
    "guard": Part("the guard's instructions", "compiler", 2, lambda _: guard.instructions()),
    "memory": Part(
        "scratch at long context and in decoding",
        "compiler",
        2,
        lambda _: itertools.chain(machine_code.memory(), decode.scratch()),
    ),
    "cards": Part("code for the other cards", "compiler", 0, lambda _: machine_code.other_cards()),
    "sweep": Part(
        "entries for the tile table",
        "gpu",
        0,
        lambda m: sweep.Sweep(m.clock, m.config).run(m.flags.passes, m.flags.head_sizes),
    ),
}


def _why_not(part: Part) -> str | None:
    device = jax.devices()[0]
    if part.needs == "gpu" and "NVIDIA" not in device.device_kind:
        return "it needs an NVIDIA GPU"
    if part.needs == "cpu" and device.platform != "cpu":
        return "it needs JAX_PLATFORMS=cpu"
    return offline.unavailable_reason() if part.needs == "compiler" else None


def _environment() -> dict[str, str]:
    device = jax.devices()[0]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    found = {"device": device.device_kind, "cores": str(cores)}
    for package in "jax", "nvidia-cuda-nvcc", "tokamax", "torch":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


class Record:
    """Prints figures, and saves them as they come, so that an interrupted run keeps its own."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder, self.environment = folder, _environment()
        self.figures: list[Figure] = []
        self.incomplete: dict[str, str] = {}
        self.title = ", ".join(f"{name} {value}" for name, value in self.environment.items())

    def add(self, new: Sequence[Figure]) -> None:
        for figure in new:
            if not self.figures or self.figures[-1].case != figure.case:
                print(f"  {figure.case} [{figure.basis}]")
            print(f"    {figure.describe()}", flush=True)
            self.figures.append(figure)
        self._save()

    def stop(self, part: str, why: str) -> None:
        print(f"  {why}", flush=True)
        self.incomplete[part] = why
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
        print(f"Parts not run in full: {', '.join(self.incomplete) or 'none'}.")
        print(f"Results are in {self.folder}")

    def _save(self) -> None:
        rows = [figure.to_json() for figure in self.figures]
        results = dict(environment=self.environment, figures=rows, incomplete=self.incomplete)
        (self.folder / "results.json").write_text(json.dumps(results, indent=1))
        if picture := figures.plot(self.figures, self.title):
            (self.folder / "throughput.svg").write_text(picture)


def run(parts: dict[str, Part], machine: Machine, record: Record, seconds: float) -> bool:
    """Returns whether no part failed. Time that one part leaves goes to the later ones."""
    reasons = {name: _why_not(part) for name, part in parts.items()}
    shares = {name: part.share or 1 for name, part in parts.items() if reasons[name] is None}
    end, passed = time.monotonic() + seconds, True
    for name, part in parts.items():
        print(f"\n{name}: {part.help}", flush=True)
        if reasons[name] is not None:
            record.stop(name, f"Not run: {reasons[name]}.")
            continue
        now, left = time.monotonic(), sum(shares.values())
        deadline = now + (end - now) * shares.pop(name) / left
        try:
            groups = part.run(machine)
            while time.monotonic() < deadline:
                if (group := next(groups, None)) is None:
                    break
                record.add(group)
            else:
                record.stop(name, f"Out of time. `python -m benchmarks {name}` runs all of it.")
        except Exception as error:  # The other parts are still worth having.
            traceback.print_exc()
            record.stop(name, f"FAILED: {peers.one_line(error)}")
            passed = False
    return passed


def _parser() -> argparse.ArgumentParser:
    lines = [f"  {n:<12}{p.help}{' (only by name)' * (not p.share)}" for n, p in PARTS.items()]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["parts:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help="see below")
    add("--minutes", type=float, help=f"start no case after this long ({_MINUTES} with no part)")
    add("--out", type=pathlib.Path, default="benchmarks/results", help="for JSON, plot and traces")
    add("--traces", action=argparse.BooleanOptionalAction, help="keep profiles (default on a GPU)")
    add("--repeats", type=int, help="timed calls (20 on a GPU, 3 on a CPU)")
    add("--full", action="store_true", help="speed: every mask, length and head size")
    add("--family", choices=("wgmma", "mma"), help="the kernels to time, in place of the card's")
    sizes, passes = cases.HEAD_SIZES, tuple(sweep.CHOICES)
    add("--head-sizes", nargs="+", type=int, choices=sizes, default=sizes, help="speed, sweep")
    add("--passes", nargs="+", choices=passes, default=passes, help="sweep")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse_args(arguments)
    for name in flags.parts:
        if name not in PARTS:
            parser.error(f"part must be one of {', '.join(PARTS)}, got {name!r}")
        if reason := _why_not(PARTS[name]):
            parser.error(f"cannot run {name}: {reason}")
    for name in "minutes", "repeats":
        if (value := getattr(flags, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive, got {value}")
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
        (flags.out / "throughput.svg").unlink(missing_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")

    on_gpu = jax.default_backend() == "gpu"
    traces = flags.out / "traces" if (on_gpu if flags.traces is None else flags.traces) else None
    clock = Clock(on_gpu, flags.repeats or (20 if on_gpu else 3), traces)
    names = flags.parts or [name for name, part in PARTS.items() if part.share]
    minutes = flags.minutes or (math.inf if flags.parts else _MINUTES)
    record = Record(flags.out)
    print(record.title)
    passed = run({name: PARTS[name] for name in names}, Machine(clock, flags), record, 60 * minutes)
    record.summarise()
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
