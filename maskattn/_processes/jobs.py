"""Runs jobs in parallel, each in a new process, so that a hang or a crash costs one job.

A CUDA fault is sticky: every later call in its process fails too. So no process is reused.
`multiprocessing` will not do: JAX cannot fork, and spawning would rerun the user's main script.
"""

import contextlib
import faulthandler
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

type Job[T] = Callable[[], Iterable[T]]  # A job and its results are pickled.

# The real stdout carries messages to the parent. All that the job prints goes to its log.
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
_KILL_S = 10.0  # For a killed job to exit.
_LOG_LINES = 40


class JobExit(NamedTuple):
    verdict: Literal["done", "ERROR", "CRASH", "TIMEOUT", "out of time"]
    detail: str = ""
    log: str = ""  # The last lines that the job printed.
    seconds: float = 0.0


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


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

    A job's `limits` restart after each result. After `seconds`, unfinished jobs are "out of time".
    """
    variables = {**_ENVIRONMENT, **environment, **({"JAX_PLATFORMS": "cpu"} if on_cpu else {})}
    pending, stop = list(jobs), time.time() + seconds
    running: dict[_JobProcess, K] = {}
    inbox: queue.SimpleQueue[tuple[_JobProcess, str, Any]] = queue.SimpleQueue()
    try:
        while (pending or running) and time.time() < stop:
            # Once a job is in `wait_for_turn`, no job starts until all running ones have ended.
            if all(process.state == "parallel" for process in running):
                while pending and len(running) < workers:
                    key = pending.pop(0)
                    running[_JobProcess(jobs[key], limits, variables, inbox)] = key
            elif all(process.state == "waiting" for process in running):
                next(iter(running)).give_turn()
            earliest = min(running, key=lambda process: process.deadline)
            try:
                wait = min(earliest.deadline + _GRACE_S, stop) - time.time()
                process, kind, value = inbox.get(timeout=min(max(wait, 0), 60))
            except queue.Empty:
                if time.time() >= earliest.deadline + _GRACE_S:
                    yield running.pop(earliest), earliest.finish(time.time())
                continue
            match kind if process in running else None:
                case "result":
                    yield running[process], value
                case "exit":
                    yield running.pop(process), process.finish(value)
                case "deadline":
                    process.deadline, process.timeout_message = value
                case "waiting":
                    process.state, process.deadline = "waiting", math.inf
                case "done" | "error":
                    process.is_done, process.error = kind == "done", value
    finally:
        for process in running:
            process.child.kill()
        for process in running:
            process.finish(time.time())
    for key in *running.values(), *pending:
        yield key, JobExit("out of time")


def call[T](fn: Callable[[], T], limits: TimeLimits, *, on_cpu: bool = False) -> T | JobExit:
    """`fn()` in a new process, or the `JobExit` that tells why there is no result."""
    *results, (_, end) = run({0: functools.partial(_as_job, fn)}, limits, on_cpu=on_cpu)
    return results[0][1] if isinstance(end, JobExit) and end.verdict == "done" else end


def _as_job[T](fn: Callable[[], T]) -> Iterator[T]:
    yield fn()


class _JobProcess:
    """The parent's handle on a job. A thread forwards the job's messages to `inbox`."""

    def __init__(self, job: Job[Any], limits: TimeLimits, env: dict[str, str], inbox: Any) -> None:
        request = pickle.dumps(sys.path) + pickle.dumps((job, limits))
        self.state: Literal["parallel", "waiting", "alone"] = "parallel"
        self._started, self._limits = time.time(), limits
        self.deadline = self._started + limits.total
        self.timeout_message = f"not finished after {limits.total:g} s"
        self.is_done, self.error = False, ""
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        command = sys.executable, "-P", "-c", _CHILD  # -P: no imports from the working directory.
        self.child: Any = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        threading.Thread(target=self._listen, args=[inbox], daemon=True).start()
        self._write(request)

    def give_turn(self) -> None:
        self.state, self.deadline = "alone", time.time() + self._limits.total
        self._write(b"\n")

    def finish(self, when: float) -> JobExit:
        self.child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the GPU driver.
            self.child.wait(_KILL_S)
        with contextlib.suppress(OSError):
            self.child.stdin.close()
        with self._log:
            self._log.seek(0)
            lines = [line[:300] for line in self._log.read().splitlines() if line]
        log, status = "\n".join(lines[-_LOG_LINES:]), self.child.returncode
        end = functools.partial(JobExit, log=log, seconds=when - self._started)
        if self.error:
            return end("ERROR", self.error)
        if self.is_done and status == 0:
            return end("done")
        if when >= self.deadline or status is None:
            return end("TIMEOUT", self.timeout_message)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return end("CRASH", f"the process ended: {cause}")

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The child has died, which `_listen` reports.
            self.child.stdin.write(data)
            self.child.stdin.flush()

    def _listen(self, inbox: queue.SimpleQueue[Any]) -> None:
        with self.child.stdout as messages, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, *pickle.load(messages)))
        self.child.wait()
        inbox.put((self, "exit", time.time()))


# The rest runs in a job's own process. Elsewhere, its public functions do nothing.
_messages: IO[bytes]
_watchdog: Watchdog | None = None
_has_turn = False


def wait_for_turn() -> None:
    """For timing: blocks until all other jobs are idle, and keeps them so until this one ends."""
    global _has_turn
    if _watchdog is None or _has_turn:
        return
    jax.block_until_ready(jax.live_arrays())
    faulthandler.cancel_dump_traceback_later()  # The watchdog's timer.
    _send("waiting")
    if not sys.stdin.buffer.read(1):
        os._exit(1)  # The parent is gone.
    _has_turn = True
    _watchdog.restart()


def report_progress() -> None:
    """Restarts the job's time limits."""
    if _watchdog is not None:
        _watchdog.restart()


def without_hang_limit() -> contextlib.AbstractContextManager[None]:
    """Lifts the hang limit, for slow host work that waits for no kernel."""
    return contextlib.nullcontext() if _watchdog is None else _watchdog.without_hang_limit()


def _send(kind: str, value: Any = None) -> None:
    _messages.write(pickle.dumps((kind, value)))
    _messages.flush()


def _serve(messages: IO[bytes]) -> None:
    global _messages, _watchdog
    job, limits = pickle.load(sys.stdin.buffer)
    _messages, _watchdog = messages, Watchdog(limits, announce=lambda *x: _send("deadline", x))
    try:
        jax.devices()  # Starting CUDA in many processes at once is slow, and is not a hang.
        with _watchdog:
            for result in job():
                _send("result", result)
                _watchdog.restart()
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        _send("error", f"{type(error).__name__}: {first_line:.200}")
        os._exit(1)  # An orderly exit would wait for a device that may be broken.
    _send("done")
