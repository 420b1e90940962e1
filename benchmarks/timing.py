"""Times calls that wait for their results: by the GPU's own clock, or else by the wall's."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from benchmarks import peers
from benchmarks.figures import Basis, Figure
from maskattn._processes import jobs


class Time(NamedTuple):
    """Of one call. `process_seconds` adds up all threads, and is known only on a CPU."""

    seconds: float
    process_seconds: float | None = None


@dataclasses.dataclass
class Clock:
    """How calls are timed.

    Attributes:
      on_gpu: Whether to read the device's time from a profile.
      repeats: How many timed calls follow the first.
      traces: A folder in which to keep a `jax.profiler` trace of each call.
      profiler_fault: Why there are no profiles. Once it is set, a GPU is timed by the wall's clock.
    """

    on_gpu: bool
    repeats: int
    traces: pathlib.Path | None = None
    profiler_fault: str | None = None

    @property
    def basis(self) -> Basis:
        """The clock that the latest `measure` used."""
        if not self.on_gpu:
            return "CPU time"
        return "GPU wall time" if self.profiler_fault else "GPU time"

    def notes(self, case: str) -> list[Figure]:
        if not self.profiler_fault:
            return []
        return [Figure(self.basis, case, "no profile", note=self.profiler_fault)]

    def measure(self, label: str, calls: Mapping[str, Callable[[], Any]]) -> dict[str, Time]:
        """Times all calls by one clock, while every other job is idle.

        A profile gives the mean. The wall gives the least of rounds in which the calls take turns.
        """
        jobs.wait_for_turn()
        for call in calls.values():
            jobs.report_progress()
            call()
        if self.basis == "GPU time":
            try:
                return {name: self._on_device(f"{label} {name}", c) for name, c in calls.items()}
            except Exception as error:  # If the fault is a call's own, it comes again below.
                self.profiler_fault = peers.one_line(error)
        rounds = [{name: _on_host(c) for name, c in calls.items()} for _ in range(self.repeats)]
        if self.on_gpu:
            return {name: Time(min(r[name].seconds for r in rounds)) for name in calls}
        for name, call in calls.items() if self.traces else ():
            self._profile(f"{label} {name}", call, 1)
        return {name: Time(*map(min, zip(*(r[name] for r in rounds)))) for name in calls}

    def _on_device(self, label: str, call: Callable[[], Any]) -> Time:
        return Time(busy_seconds(self._profile(label, call, self.repeats)) / self.repeats)

    def _profile(self, label: str, call: Callable[[], Any], repeats: int) -> Any:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with self._folder(label) as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                for _ in range(repeats):
                    _on_host(call)
            newest = max(folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
            return jax.profiler.ProfileData.from_file(str(newest))

    @contextlib.contextmanager
    def _folder(self, label: str) -> Iterator[pathlib.Path]:
        if self.traces is not None:
            yield self.traces / re.sub(r"\W+", "_", label)
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield pathlib.Path(folder)


def try_profiler() -> str | None:
    """Why this process cannot profile its GPU, or None if it can."""
    clock = Clock(on_gpu=True, repeats=1)
    clock.measure("trial", {"negation": peers.bind(jax.lax.neg, jax.numpy.ones(1024))})
    return clock.profiler_fault


def busy_seconds(profile: Any) -> float:
    """How long at least one kernel or copy was running on a GPU, in a `ProfileData`."""
    spans = sorted(
        (event.start_ns, event.start_ns + event.duration_ns)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")  # The other lines summarise these, gaps and all.
        for event in line.events
    )
    if not spans:
        raise RuntimeError(
            "The profile holds no GPU activity. Device time needs CUPTI, which `jax[cuda13]` "
            "installs, and no other profiler running."
        )
    busy, reached = 0.0, spans[0][0]
    for start, stop in spans:
        busy += max(0.0, stop - max(start, reached))
        reached = max(reached, stop)
    return busy * 1e-9


def _on_host(call: Callable[[], Any]) -> Time:
    jobs.report_progress()
    wall, process = time.perf_counter(), time.process_time()
    call()
    return Time(time.perf_counter() - wall, time.process_time() - process)
