"""Kernel kinds: what makes two launches different machine code, apart from lengths and batch sizes.

A kind is noted where the kernel is launched, so it cannot disagree with the selection code.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self


class KernelKind(NamedTuple):
    name: str  # As in a profile: "forward", "decode", "backward", ...
    family: str
    dtype: str
    stored_dtype: str  # Of K and V.
    head_sizes: tuple[int, int]  # Of K and V, padded.
    page_size: int | None
    layout: tuple[str, ...]  # The kernel's class and flags, and how it loads and stores tiles.
    tiles: tuple[int, int, int]
    persistent: bool
    # The classes of its mask's leaves and score terms; "dropout", "sinks" and "zeroing"; and the
    # gradients of side inputs that it accumulates.
    features: tuple[str, ...] = ()

    @property
    def is_backward(self) -> bool:
        return self.name.startswith(("preprocess", "backward"))

    def without_features(self) -> Self:
        return self._replace(features=())


_recorded = contextvars.ContextVar[list[KernelKind] | None]("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[KernelKind]]:
    """Lists the kernels that this Python thread traces, which omits those in `jit`'s cache."""
    found: list[KernelKind] = []
    token = _recorded.set(found)
    try:
        yield found
    finally:
        _recorded.reset(token)


def note(kind: Callable[[], KernelKind]) -> None:
    """Adds a launch's kind to the current recording, if there is one."""
    if (found := _recorded.get()) is not None:
        found.append(kind())
