"""Ends a process that hangs, without taking a slow compile for a hang."""

import contextlib
import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax

from maskattn._base import compat

_COMPILING = "/jax/core/compile/"  # JAX's events for tracing, lowering and compiling start so.


class TimeLimits(NamedTuple):
    """In seconds. `hang` is for each stretch in which JAX compiles nothing."""

    total: float
    hang: float | None = None


class Watchdog:
    """Within its `with` block, ends the process at either limit, and prints each thread's stack.

    A deadlocked kernel is waited for in native code, where no exception reaches, so the whole
    process has to go. Its exit status is then 1.
    """

    def __init__(
        self,
        limits: TimeLimits,
        descriptor: int = 2,
        announce: Callable[[float, str], object] = lambda deadline, overrun: None,
    ) -> None:
        """`announce` is told each new deadline, in `time.time()`, and what passing it means."""
        self._limits, self._descriptor, self._announce = limits, descriptor, announce
        self._thread = threading.current_thread()
        self._depth = 0  # Traces nest.

    def __enter__(self) -> Self:
        if self._limits.hang is not None:
            jax.monitoring.register_scalar_listener(self._compile_starts)
            jax.monitoring.register_event_duration_secs_listener(self._compile_ends)
        self.restart()
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()
        if self._limits.hang is not None:
            jax.monitoring.unregister_scalar_listener(self._compile_starts)
            jax.monitoring.unregister_event_duration_listener(self._compile_ends)

    def pause(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def restart(self) -> None:
        """Both limits count from now."""
        self._end = time.time() + self._limits.total
        self._arm()

    @contextlib.contextmanager
    def without_hang_limit(self) -> Iterator[None]:
        """Treats the block like a compile."""
        self._depth += 1
        self._arm()
        try:
            yield
        finally:
            self._depth -= 1
            self._arm()

    def _arm(self) -> None:
        total, hang = self._limits
        seconds, overrun = self._end - time.time(), f"not finished after {total:g} s"
        if self._depth:
            overrun = f"still compiling after {total:g} s"
        elif hang is not None and hang < seconds:
            seconds, overrun = hang, f"hung: no result for {hang:g} s, and not compiling"
        self._announce(time.time() + seconds, overrun)
        seconds = min(max(seconds, 1e-3), threading.TIMEOUT_MAX)
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._descriptor)

    def _concerns(self, event: str) -> bool:
        return event.startswith(_COMPILING) and threading.current_thread() is self._thread

    def _compile_starts(self, event: str, value: float, **_: str | int) -> None:
        if not self._concerns(event):
            return
        if not self._depth:
            # Dispatch is asynchronous, and a compile may wait for the device. So a kernel that is
            # still running must finish under the short limit.
            compat.await_dispatched_work()
        self._depth += 1
        if self._depth == 1:
            self._arm()

    def _compile_ends(self, event: str, duration_secs: float, **_: str | int) -> None:
        if self._concerns(event):
            self._depth -= 1
            if not self._depth:
                self._arm()
