"""Draws the pictures of docs/masks.md from `to_array` and `explain`. Run it after a change."""

import hashlib
import pathlib

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import maskattn
from maskattn import masks

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"

_COLOURS = ListedColormap(["#e9ecef", "#f0b54a", "#2b6cb0"])  # Empty, partial and full tiles.
_COLUMNS = 4


def pairs() -> dict[str, np.ndarray]:
    """Which of 12 x 12 pairs are visible under each mask, in the colours of empty and full."""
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


def digest(maps: dict[str, np.ndarray]) -> str:
    """Stored in each picture. Unlike the SVG's paths, it does not vary with matplotlib."""
    data = repr({title: cells.tolist() for title, cells in maps.items()})
    return hashlib.sha256(data.encode()).hexdigest()


def draw(maps: dict[str, np.ndarray], path: pathlib.Path) -> None:
    rows = -(-len(maps) // _COLUMNS)
    figure = Figure(figsize=(2.4 * _COLUMNS, 2.1 * rows), layout="constrained")
    for ax, (title, cells) in zip(figure.subplots(rows, _COLUMNS).flat, maps.items(), strict=True):
        edges = np.arange(1, len(cells)) - 0.5
        ax.imshow(cells, cmap=_COLOURS, vmin=0, vmax=2, interpolation="none")
        for lines in ax.hlines, ax.vlines:
            lines(edges, -0.5, len(cells) - 0.5, colors="white", linewidth=0.6)
        ax.set_title(title, family="monospace", fontsize=9)
        ax.set_axis_off()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "maskattn"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Identifier": digest(maps)})


PICTURES = {"masks.svg": pairs, "tiles.svg": tiles}

if __name__ == "__main__":
    for name, maps in PICTURES.items():
        draw(maps(), DOCS / name)
