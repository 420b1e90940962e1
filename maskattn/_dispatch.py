"""Chooses the implementation of a call."""

from __future__ import annotations

from typing import Any, NamedTuple

from maskattn._call import Call
from maskattn._config import Pallas
from maskattn._problem import Backend
from maskattn._xla import Xla

type Implementation = str | Pallas | None


class Choice(NamedTuple):
    backend: Backend | None  # None stands for the reference.
    reason: str


def choose(call: Call, implementation: Any) -> Choice:
    if implementation == "reference" or call.is_empty:
        return Choice(None, "")
    if implementation in (None, "xla"):
        return Choice(Xla(call.precision), "")
    raise NotImplementedError("The kernels are not written yet.")
