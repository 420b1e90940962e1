"""What the benchmarks yield, and how it is printed, saved and drawn."""

from __future__ import annotations

import collections
import dataclasses
import operator
import pathlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

type Basis = Literal["GPU time", "GPU wall time", "CPU time", "compiled", "interpreted", "modelled"]

THROUGHPUT = "TFLOP/s"
_RELATIONS = {"<=": operator.le, ">=": operator.ge, ">": operator.gt, "==": operator.eq}


class Target(NamedTuple):
    relation: Literal["<=", ">=", ">", "=="]
    bound: float

    def __str__(self) -> str:
        return f"{self.relation} {self.bound:g}"


@dataclasses.dataclass(frozen=True)
class Figure:
    """One number about one case. Without a `value`, `note` says why there is none."""

    basis: Basis
    case: str
    name: str
    value: float | None = None
    unit: str = ""
    target: Target | None = None
    note: str = ""

    @property
    def met(self) -> bool | None:
        """Whether the value meets its target, or None if either is missing."""
        if self.value is None or self.target is None:
            return None
        return bool(_RELATIONS[self.target.relation](self.value, self.target.bound))

    def describe(self) -> str:
        value = "-" if self.value is None else _number(self.value)
        parts = [f"{self.name:<44}{value:>9} {self.unit:<8}"]
        if self.target is not None:
            verdict = {True: "met", False: "MISSED", None: "not measured"}[self.met]
            parts.append(f"target {self.target}: {verdict}")
        return "  ".join([*parts, self.note]).rstrip()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"met": self.met}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def plot(figures: Sequence[Figure], title: str, path: pathlib.Path) -> None:
    """Saves a bar chart of the throughputs among `figures`, if any. It needs matplotlib."""
    cases = collections.defaultdict(list)
    for figure in figures:
        if figure.unit == THROUGHPUT and figure.value is not None:
            cases[f"{figure.case} ({figure.basis})"].append(figure)
    if not cases:
        return
    import matplotlib.figure

    heights = [len(bars) + 2 for bars in cases.values()]
    chart = matplotlib.figure.Figure(figsize=(10, 1 + 0.22 * sum(heights)), layout="constrained")
    chart.suptitle(f"{THROUGHPUT}: {title}")
    axes = chart.subplots(len(cases), sharex=True, squeeze=False, height_ratios=heights)
    for ax, (case, bars) in zip(axes.flat, cases.items(), strict=True):
        colours = ["#1f6fb5" if x.name.startswith("maskattn") else "#a8adb3" for x in bars]
        drawn = ax.barh([x.name for x in bars], [x.value for x in bars], color=colours)
        ax.bar_label(drawn, fmt=_number, padding=3)
        ax.set_title(case, loc="left", fontsize=10)
        ax.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Labels stay searchable text.
        chart.savefig(path)
