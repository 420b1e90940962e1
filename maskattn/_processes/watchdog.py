"""Ends a process that hangs, without mistaking a slow compile for a hang."""

import contextlib
import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax

from maskattn._base import compat

_COMPILE_EVENTS = "/jax/core/compile/"  # The prefix of JAX's trace, lower and compile events.


class TimeLimits(NamedTuple):
    """In seconds. `hang` limits each stretch in which JAX is not compiling."""

    total: float
    hang: float | None = None


class Watchdog:
    """Within its `with` block, prints each thread's stack and exits with 1 at either limit.

    A deadlocked kernel is awaited in native code, which no Python exception can interrupt.
    `announce` is told each new deadline, in `time.time()`, and the message for missing it.
    """

    def __init__(
        self,
        limits: TimeLimits,
        descriptor: int = 2,  # Of the file that gets the stacks.
        announce: Callable[[float, str], object] = lambda deadline, message: None,
    ) -> None:
        self._limits, self._descriptor, self._announce = limits, descriptor, announce
        self._thread = threading.current_thread()
        self._compile_depth = 0  # Of nested traces, compiles and `without_hang_limit` blocks.

    def __enter__(self) -> Self:
        if self._limits.hang is not None:
            jax.monitoring.register_scalar_listener(self._compile_starts)
            jax.monitoring.register_event_duration_secs_listener(self._compile_ends)
        self.restart()
        return self

    def __exit__(self, *_: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self._limits.hang is not None:
            jax.monitoring.unregister_scalar_listener(self._compile_starts)
            jax.monitoring.unregister_event_duration_listener(self._compile_ends)

    def restart(self) -> None:
        """Both limits count from now."""
        self._end = time.time() + self._limits.total
        self._arm()

    @contextlib.contextmanager
    def without_hang_limit(self) -> Iterator[None]:
        self._nest(1)
        try:
            yield
        finally:
            self._nest(-1)

    def _nest(self, change: int) -> None:
        self._compile_depth += change
        if self._compile_depth in (0, change):  # The outermost compile has ended or begun.
            self._arm()

    def _arm(self) -> None:
        total, hang = self._limits
        seconds, message = self._end - time.time(), f"not finished after {total:g} s"
        if self._compile_depth:
            message = f"still compiling after {total:g} s"
        elif hang is not None and hang < seconds:
            seconds, message = hang, f"hung: no result for {hang:g} s, and not compiling"
        self._announce(time.time() + seconds, message)
        seconds = min(max(seconds, 1e-3), threading.TIMEOUT_MAX)
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._descriptor)

    def _is_own_compile(self, event: str) -> bool:
        return event.startswith(_COMPILE_EVENTS) and threading.current_thread() is self._thread

    def _compile_starts(self, event: str, value: float, **_: str | int) -> None:
        if self._is_own_compile(event):
            # A compile may wait for the device, so running kernels finish under the hang limit.
            if not self._compile_depth:
                compat.await_dispatched_work()
            self._nest(1)

    def _compile_ends(self, event: str, duration_secs: float, **_: str | int) -> None:
        if self._is_own_compile(event):
            self._nest(-1)
