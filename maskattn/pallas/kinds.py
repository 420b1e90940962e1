"""Kernel kinds: what makes two launches different machine code, apart from lengths and batch sizes.

A kind is noted where the kernel is launched, so it cannot disagree with the selection code.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from maskattn._problem.patterns import Pattern
from maskattn._problem.terms import Term

if TYPE_CHECKING:
    from maskattn.pallas.parts.side_inputs import SideInputs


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

    def without_features(self) -> KernelKind:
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


def features(outputs: Any, side: SideInputs | None, zeroes: bool) -> tuple[str, ...]:
    """A launch's `KernelKind.features`."""
    found = {"zeroing"} if zeroes else set()
    if side is not None:
        found |= {*_classes(side.pattern), *_classes(side.scoring.terms)}
        optional = dict(dropout=side.scoring.dropout, sinks=side.sinks)
        found |= {feature for feature, x in optional.items() if x is not None}
    for field in dataclasses.fields(outputs):
        if isinstance(sums := getattr(outputs, field.name), dict) and sums:
            found.add(f"gradient {field.name}")
    return tuple(sorted(found))


def _classes(x: Any) -> list[str]:
    """The class names of the terms in a tuple, or of the leaves of a pattern."""
    if isinstance(x, tuple):
        return [name for child in x for name in _classes(child)]
    if not dataclasses.is_dataclass(x) or isinstance(x, type):
        return []
    inside = _classes(tuple(getattr(x, field.name) for field in dataclasses.fields(x)))
    return inside or [type(x).__name__] * isinstance(x, Pattern | Term)
