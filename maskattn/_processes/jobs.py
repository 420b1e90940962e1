"""Runs jobs side by side, each in a new process, so that a hang or a crash costs one job.

A CUDA fault is sticky: every later call in its process fails too. So no process is used twice.
"""

import contextlib
import functools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, Literal, NamedTuple

import jax

from maskattn._processes.watchdog import TimeLimits, Watchdog

type Job[T] = Callable[[], Iterable[T]]  # It travels by pickle, as does each result.

# Messages keep the real standard output. Whatever the job prints, imports included, is its log.
_CHILD = """
import os, pickle, sys
messages = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
sys.path[:] = pickle.load(sys.stdin.buffer)
from maskattn._processes import jobs
jobs._serve(messages)
"""
_ENVIRONMENT = dict(
    XLA_PYTHON_CLIENT_PREALLOCATE="false", PYTHONFAULTHANDLER="1", PYTHONUNBUFFERED="1"
)
_MAX_WORKERS = 16
_GRACE_S = 2.0  # For a job's own watchdog to print the stacks, before the job is killed.
_KILL_S = 10.0
_LOG_LINES = 40


class JobExit(NamedTuple):
    """How a job ended. `log` is the last of what it printed."""

    verdict: Literal["done", "ERROR", "CRASH", "TIMEOUT", "out of time"]
    detail: str = ""
    log: str = ""
    seconds: float = 0.0


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def device_bytes() -> int | None:
    """The memory that JAX may use on its first device, unless that is a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def default_workers(device_bytes: int | None, job_bytes: int) -> int:
    """One for each core, as far as the device's memory allows."""
    fitting = _MAX_WORKERS if device_bytes is None else device_bytes // job_bytes
    return max(1, min(cores(), fitting, _MAX_WORKERS))


def run[K, T](
    jobs: Mapping[K, Job[T]],
    limits: TimeLimits,
    *,
    workers: int = 1,
    on_cpu: bool = False,
    seconds: float = math.inf,
    environment: Mapping[str, str] = os.environ,
) -> Iterator[tuple[K, T | JobExit]]:
    """Starts the jobs in order. Yields each one's results as they come, and then its `JobExit`.

    Each job has the `limits`, which count anew after each result. `on_cpu` hides the GPU from them.
    After `seconds`, all that have not ended are "out of time".
    """
    variables = {**_ENVIRONMENT, **environment, **({"JAX_PLATFORMS": "cpu"} if on_cpu else {})}
    pending, stop = list(jobs), time.time() + seconds
    running: dict[_Process, K] = {}
    inbox: queue.SimpleQueue[tuple[_Process, str, Any]] = queue.SimpleQueue()
    try:
        while (pending or running) and time.time() < stop:
            # Once a job wants the machine to itself, none starts, and the others get ready too.
            if all(process.state == "sharing" for process in running):
                while pending and len(running) < workers:
                    key = pending.pop(0)
                    running[_Process(jobs[key], limits, variables, inbox)] = key
            elif all(process.state == "waiting" for process in running):
                next(iter(running)).give_turn()
            due = min(running, key=lambda process: process.deadline)
            try:
                wait = min(due.deadline + _GRACE_S, stop) - time.time()
                process, kind, value = inbox.get(timeout=min(max(wait, 0), 60))
            except queue.Empty:
                if time.time() >= due.deadline + _GRACE_S:
                    yield running.pop(due), due.end(time.time())
                continue
            if process not in running:
                continue
            if kind == "result":
                yield running[process], value
            elif kind == "exit":
                yield running.pop(process), process.end(value)
            else:
                process.note(kind, value)
    finally:
        for process in running:
            process.kill()
        for process in running:
            process.close()
    for key in *running.values(), *pending:
        yield key, JobExit("out of time")


def call[T](fn: Callable[[], T], limits: TimeLimits, *, on_cpu: bool = False) -> T | JobExit:
    """`fn()` in a new process, or the `JobExit` that tells why there is no result."""
    *results, (_, end) = run({0: functools.partial(_once, fn)}, limits, on_cpu=on_cpu)
    return results[0][1] if isinstance(end, JobExit) and end.verdict == "done" else end


def _once[T](fn: Callable[[], T]) -> Iterator[T]:
    yield fn()


class _Process:
    """A job, as its parent sees it."""

    def __init__(
        self,
        job: Job[Any],
        limits: TimeLimits,
        variables: dict[str, str],
        inbox: queue.SimpleQueue[Any],
    ) -> None:
        request = pickle.dumps(sys.path) + pickle.dumps((job, limits))
        self.state: Literal["sharing", "waiting", "alone"] = "sharing"
        self._started, self._limits = time.time(), limits
        self.deadline = self._started + limits.total
        self._overrun = f"not finished after {limits.total:g} s"
        self._error: str | None = None
        self._is_done = False
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD],  # -P: no module comes from the working folder.
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        threading.Thread(target=self._listen, args=[inbox], daemon=True).start()
        self._write(request)

    def note(self, kind: str, value: Any) -> None:
        match kind:
            case "deadline":
                self.deadline, self._overrun = value
            case "waiting":
                self.state, self.deadline = "waiting", math.inf
            case "error":
                self._error = value
            case "done":
                self._is_done = True

    def give_turn(self) -> None:
        self.state, self.deadline = "alone", time.time() + self._limits.total
        self._write(b"\n")

    def end(self, when: float) -> JobExit:
        self.kill()
        end = functools.partial(JobExit, log=self.close(), seconds=when - self._started)
        status = self._child.returncode
        if self._error is not None:
            return end("ERROR", self._error)
        if self._is_done and status == 0:
            return end("done")
        if when >= self.deadline:
            return end("TIMEOUT", self._overrun)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return end("CRASH", f"the process ended: {cause}")

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> str:
        """Returns the end of the log."""
        # A process that is stuck in the GPU's driver can outlive being killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_KILL_S)
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        with self._log:
            self._log.seek(0)
            lines = [line[:300] for line in self._log.read().splitlines() if line]
        return "\n".join(lines[-_LOG_LINES:])

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # It has died, which `_listen` reports.
            self._child.stdin.write(data)
            self._child.stdin.flush()

    def _listen(self, inbox: queue.SimpleQueue[Any]) -> None:
        with self._child.stdout as messages, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, *pickle.load(messages)))
        self._child.wait()
        inbox.put((self, "exit", time.time()))


class _Self:
    """A job, in its own process."""

    def __init__(self, messages: IO[bytes], limits: TimeLimits) -> None:
        self._messages = messages
        self.watchdog = Watchdog(limits, announce=lambda *value: self.send("deadline", value))
        self.is_alone = False

    def send(self, kind: str, value: Any = None) -> None:
        self._messages.write(pickle.dumps((kind, value)))
        self._messages.flush()


_self: _Self | None = None


def wait_for_turn() -> None:
    """Returns once every other job is idle, as they then stay until the calling one ends.

    Turns go in the order of the jobs. Outside a job, it returns at once.
    """
    if _self is None or _self.is_alone:
        return
    jax.block_until_ready(jax.live_arrays())
    _self.watchdog.pause()
    _self.send("waiting")
    if not sys.stdin.buffer.read(1):
        os._exit(1)  # The parent is gone.
    _self.is_alone = True
    _self.watchdog.restart()


def report_progress() -> None:
    """The calling job's limits count anew. Outside a job, it does nothing."""
    if _self is not None:
        _self.watchdog.restart()


def without_hang_limit() -> contextlib.AbstractContextManager[None]:
    """Marks work that waits for no kernel, so that the short limit on hangs does not apply."""
    return contextlib.nullcontext() if _self is None else _self.watchdog.without_hang_limit()


def _serve(messages: IO[bytes]) -> None:
    global _self
    job, limits = pickle.load(sys.stdin.buffer)
    _self = _Self(messages, limits)
    try:
        jax.devices()  # Starting CUDA in many processes at once is slow, and is no hang.
        with _self.watchdog:
            for result in job():
                _self.send("result", result)
                report_progress()
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        _self.send("error", f"{type(error).__name__}: {first_line:.200}")
        os._exit(1)  # An orderly exit would wait for a device that may be broken.
    _self.send("done")
