"""Draws the pictures of docs/masks.md from `to_array` and `explain`. Run it after a change."""

import itertools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from maskattn import masks

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"

_COLOURS = "#e9ecef", "#f0b54a", "#2b6cb0"  # Hidden or empty, partial, visible or full.
_SIDE, _WIDTH, _HEIGHT, _COLUMNS = 144, 210, 200, 4  # A map, and the panel round it, in pixels.
_FONT = 'font-family="monospace" font-size="12" text-anchor="middle"'


def pairs() -> dict[str, np.ndarray]:
    """Which of 12 x 12 pairs each mask shows."""
    causal, real = masks.causal(), np.arange(12) >= 4
    strided = masks.from_function(lambda batch, head, i, j: (i - j) % 3 == 0)
    gallery = {
        "causal()": causal,
        "window(left=3, right=1)": masks.window(left=3, right=1),
        "chunked(4)": masks.chunked(4),
        "causal() | prefix(5)": causal | masks.prefix(5),
        "lengths(query=9, key=7)": masks.lengths(query=9, key=7),
        "causal() & padding(key=real)": causal & masks.padding(key=real),
        "causal() & segments(ids)": causal & masks.segments(np.repeat([0, 1, 2, -1], [3, 5, 2, 2])),
        "causal() & from_function(fn)": causal & strided,
    }
    return {title: 2 * np.asarray(mask.to_array(12, 12)[0]) for title, mask in gallery.items()}


def tiles() -> dict[str, np.ndarray]:
    """The tiles of an H100's forward kernel at 2048 tokens."""
    x = jax.ShapeDtypeStruct((2048, 1, 128), jnp.bfloat16)
    causal, slots = masks.causal(), np.arange(2048)
    gallery = {
        "causal()": causal,
        "window(left=512, right=0)": masks.window(left=512, right=0),
        "700 tokens of left padding": causal & masks.padding(key=slots >= 700),
        "3 packed documents": causal & masks.segments(np.digitize(slots, [500, 1400])),
    }
    h100 = maskattn.Pallas("sm90")
    return {
        title: maskattn.explain(x, x, x, mask=mask, implementation=h100).tiles[0, 0]
        for title, mask in gallery.items()
    }


def svg(maps: dict[str, np.ndarray]) -> str:
    width, height = _COLUMNS * _WIDTH, -(-len(maps) // _COLUMNS) * _HEIGHT
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, (title, cells) in enumerate(maps.items()):
        row, column = divmod(number, _COLUMNS)
        x, y = column * _WIDTH + _WIDTH // 2, row * _HEIGHT + 26
        lines.append(f'<text x="{x}" y="{y}" {_FONT}>{title.replace("&", "&amp;")}</text>')
        place = f"translate({x - _SIDE // 2} {y + 12}) scale({_SIDE // len(cells)})"
        lines += [f'<g transform="{place}">', *_cells(cells), "</g>"]
    return "\n".join([*lines, "</svg>", ""])


def _cells(cells: np.ndarray) -> list[str]:
    """One path for each colour, a rectangle for each run in a row, and then the grid."""
    paths, size = [""] * len(_COLOURS), len(cells)
    for y, row in enumerate(cells):
        x = 0
        for kind, run in itertools.groupby(row):
            length = len(list(run))
            paths[kind] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    grid = "".join(f"M0 {n}h{size}M{n} 0v{size}" for n in range(1, size))
    filled = [f'<path fill="{colour}" d="{d}"/>' for colour, d in zip(_COLOURS, paths) if d]
    return [*filled, f'<path stroke="white" stroke-width="0.08" d="{grid}"/>']


PICTURES = {"masks.svg": pairs, "tiles.svg": tiles}

if __name__ == "__main__":
    for name, maps in PICTURES.items():
        (DOCS / name).write_text(svg(maps()))
