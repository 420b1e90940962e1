"""What the benchmarks yield, and how it is printed, saved and drawn."""

from __future__ import annotations

import dataclasses
import html
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

type Basis = Literal["GPU time", "GPU wall time", "CPU time", "compiled", "interpreted", "modelled"]

THROUGHPUT = "TFLOP/s"
_RELATIONS = {"<=": operator.le, ">=": operator.ge, ">": operator.gt, "==": operator.eq}


class Target(NamedTuple):
    relation: Literal["<=", ">=", ">", "=="]
    bound: float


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
            parts.append(f"target {self.target.relation} {self.target.bound:g}: {verdict}")
        return "  ".join([*parts, self.note]).rstrip()

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"met": self.met}


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def plot(figures: Sequence[Figure], title: str) -> str | None:
    """An SVG bar chart of the throughputs among `figures`, if there are any."""
    bars = [(f, f.value) for f in figures if f.unit == THROUGHPUT and f.value is not None]
    if not bars:
        return None
    left, width, pitch = 150, 560, 16
    scale, y, case = width / max(value for _, value in bars), pitch, None

    def text(x: float, y: float, words: str, attributes: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y + 12}" {attributes}>{html.escape(words)}</text>'

    parts = [text(8, 2, f"{THROUGHPUT}: {title}", 'font-weight="bold"')]
    for figure, value in bars:
        if figure.case != case:
            case, y = figure.case, y + 2 * pitch
            parts.append(text(8, y - pitch, f"{case} ({figure.basis})", 'font-weight="bold"'))
        colour = "#1f6fb5" if figure.name.startswith("maskattn") else "#a8adb3"
        length = math.ceil(value * scale)
        parts += [
            text(left - 6, y, figure.name, 'text-anchor="end"'),
            f'<rect x="{left}" y="{y + 2}" width="{length}" height="12" fill="{colour}"/>',
            text(left + length + 4, y, _number(value)),
        ]
        y += pitch
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 70}" '
            f'height="{y + pitch}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
