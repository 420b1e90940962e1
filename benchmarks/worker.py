"""A long-lived Python subprocess that runs one function call at a time."""

from __future__ import annotations

import importlib
import io
import multiprocessing.connection
import os
import pathlib
import pickle
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

_ROOT = pathlib.Path(__file__).resolve().parents[1]


class Worker:
    """Starts its process at the first call, and starts another after a crash or a timeout."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        """`environment` is added to this process' own variables."""
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None

    def call[T](self, fn: Callable[[], T], *, timeout: float) -> T:
        """Returns `fn()`, or raises what it raised. `fn` and its result travel by pickle."""
        try:
            job = pickle.dumps(fn)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"A worker needs a top-level function and picklable arguments: {error}"
            ) from error
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send((sys.path, _main_module_name(), job))
            if not self._pipe.poll(timeout):
                raise TimeoutError(f"The worker gave no answer in {timeout} s.")
            result, failure = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The worker died with status {self.close()}.") from None
        except BaseException:
            self.close()  # Or its late answer would be taken for the next call's.
            raise
        if failure is not None:
            raise failure
        return result

    def close(self) -> int | None:
        """Ends the process, if there is one, and returns its exit status."""
        if self._process is None:
            return None
        process, self._process = self._process, None
        self._pipe.close()
        process.kill()
        return process.wait()

    def _start(self) -> None:
        self.close()
        self._pipe, far_end = multiprocessing.connection.Pipe()
        serve = f"from benchmarks import worker; worker.serve({far_end.fileno()})"
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(_ROOT)!r}); {serve}"],
                env={**os.environ, **self._environment},
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
            )


def serve(descriptor: int) -> None:
    """The worker's side: answers calls until the caller goes away."""
    pipe = multiprocessing.connection.Connection(descriptor)
    while True:
        try:
            sys.path[:], main, job = pipe.recv()
        except EOFError:
            return
        try:
            importlib.invalidate_caches()
            answer = pickle.dumps((_JobUnpickler(job, main).load()(), None))
        except Exception as error:
            answer = pickle.dumps((None, _portable(error)))
        pipe.send_bytes(answer)


class _JobUnpickler(pickle.Unpickler):
    """Finds what the caller's `__main__` defines by importing that module under its own name."""

    def __init__(self, job: bytes, main: str) -> None:
        super().__init__(io.BytesIO(job))
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(self._main if module == "__main__" else module, name)


def _main_module_name() -> str:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return spec.name
    return pathlib.Path(getattr(main, "__file__", "__main__")).stem


def _portable(error: Exception) -> Exception:
    """The exception in a form that survives pickling, with its traceback as a note."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In the worker:\n" + "".join(traceback.format_exception(error)))
    return copy
