"""Draws the diagrams of docs/design.md and docs/caches.md from real calls."""

import pathlib
from collections.abc import Sequence
from typing import IO

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

import maskattn
from maskattn import masks

DOCS = pathlib.Path(__file__).resolve().parents[1] / "docs"

_GREY, _ORANGE, _BLUE, _RED = "#e9ecef", "#f0b54a", "#2b6cb0", "#c53030"
_TILE_COLOURS = {"empty: skipped": _GREY, "partial: masked": _ORANGE, "full": _BLUE}


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Axes in units of one cell, with y going down."""
    figure = Figure(figsize=(9, 9 * height / width))
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return figure, ax


def _text(ax: Axes, x: float, y: float, words: object, **style: object) -> None:
    ax.text(x, y, str(words), **{"va": "center", "fontsize": 10, **style})


def _cell(ax: Axes, x: float, y: float, colour: str, label: object = "") -> None:
    ax.add_patch(Rectangle((x, y), 1, 1, facecolor=colour, edgecolor="white", linewidth=1.5))
    if label != "":
        _text(ax, x + 0.5, y + 0.5, label, ha="center", color="white" if colour == _BLUE else "k")


def design() -> Figure:
    """An H100's forward tiles for a left-padded causal sequence, and their thread blocks."""
    tokens, padding = 768, 200
    x = jax.ShapeDtypeStruct((tokens, 1, 128), jnp.bfloat16)
    mask = masks.causal() & masks.padding(key=np.arange(tokens) >= padding)
    report = maskattn.explain(x, x, x, mask=mask, implementation=maskattn.Pallas("sm90"))
    tiles, masked_rows = report.tiles[0, 0], report.fully_masked_rows
    size, edge, colours = len(tiles), masked_rows / report.tile_shape[0], [*_TILE_COLOURS.values()]

    figure, ax = _canvas(23, 9.4)
    top, matrix, blocks, output = 2, 1, 10.4, 16.6
    for left, title, detail in (
        (matrix, "Tiles of the score matrix", f"causal, {padding} of {tokens} tokens are padding"),
        (blocks - 2.2, "The no-loop grid", "each row of tiles gets a thread block"),
        (output, "Output", "after the guard"),
    ):
        _text(ax, left, 0.55, title, weight="bold", fontsize=11)
        _text(ax, left, 1.25, detail, fontsize=9)
    _text(ax, matrix - 0.4, top + size / 2, "queries", rotation=90, ha="center")
    _text(ax, matrix + size / 2, top + size + 1, "keys", ha="center")

    for row, kinds in enumerate(tiles):
        y = top + row
        _text(ax, matrix + row + 0.5, top + size + 0.4, f"K{row}", ha="center", fontsize=9)
        for column, kind in enumerate(kinds):
            _cell(ax, matrix + column, y, colours[kind])
        _text(ax, blocks - 0.2, y + 0.5, f"→  block {size - 1 - row}", ha="right")
        visited = [*np.flatnonzero(kinds == 1), *np.flatnonzero(kinds == 2)]
        for step, column in enumerate(visited):
            _cell(ax, blocks + step, y, colours[kinds[column]], f"K{column}")
        if not visited:
            _text(ax, blocks + 0.1, y + 0.5, "visits no tile", style="italic")
        _text(ax, output - 0.4, y + 0.5, "→", ha="right")

    corners = [(edge, edge), (size, size), (edge, size), (edge, edge)]  # Round the visible pairs.
    ax.plot(*np.add(corners, (matrix, top)).T, color="k", linewidth=1)
    ax.add_patch(Rectangle((matrix, top), size, edge, fill=False, edgecolor=_RED, linewidth=1.5))
    ax.add_patch(Rectangle((output, top + edge), 2, size - edge, facecolor=_BLUE))
    ax.add_patch(Rectangle((output, top), 2, edge, fill=False, edgecolor=_RED, linewidth=1.5))
    _text(ax, output + 1, top + edge / 2, "0", ha="center", color=_RED, weight="bold")
    _text(ax, output + 1, top + (size + edge) / 2, "O / sum", ha="center", color="white")
    _text(
        ax, output + 2.2, top + edge / 2, f"{masked_rows} fully masked\nrows: sum = 0", color=_RED
    )
    handles = [Patch(color=colour, label=label) for label, colour in _TILE_COLOURS.items()]
    handles.append(Patch(fill=False, edgecolor="k", label="visible pairs"))
    ax.legend(handles=handles, loc="lower right", ncols=4, frameon=False, fontsize=9)
    return figure


def _tokens(ax: Axes, x: float, y: float, numbers: Sequence[float]) -> None:
    """Token `n` is the `n`th letter. 0 is padding or an unused slot, and 6 the decoded token."""
    for slot, number in enumerate(map(int, numbers)):
        colour = _GREY if number == 0 else _ORANGE if number == 6 else _BLUE
        _cell(ax, x + slot, y, colour, " abcdef"[number].strip())


def slots() -> Figure:
    """Where a padded prompt and then one decoded token go, in a `KVCache` and in pages."""
    prompt, decoded, table = np.array([0, 0, 1, 2, 3, 4, 5, 0]), np.array([6]), np.array([2, 0])
    cache, pool, length = maskattn.KVCache.create((), 12, 1, 1), jnp.zeros((3, 4, 1, 1)), 0
    for step in prompt, decoded:
        key, valid = jnp.float32(step)[:, None, None], step > 0
        cache = cache.append(key, key, valid=valid)
        pool, _, length = maskattn.append_to_pages(
            pool, None, table, length, key, None, valid=valid
        )

    figure, ax = _canvas(23, 9.4)
    left, right = 3.6, 17
    for y, title in (0.4, "Steps"), (3.3, "KVCache"), (7, "Pages"):
        _text(ax, 0.3, y + 0.5, title, weight="bold", fontsize=11)

    _tokens(ax, left, 0.4, prompt)
    _tokens(ax, left + 9, 0.4, decoded)
    _text(ax, left + 4, 1.8, "prefill, padded on both sides", ha="center", fontsize=9)
    _text(ax, left + 9.5, 1.8, "decode", ha="center", fontsize=9)

    valid = np.asarray(cache.valid)
    _tokens(ax, left, 3.3, np.where(valid, cache.key[: cache.capacity, 0, 0], 0))
    for y, name in (2.95, "slot"), (4.7, "position"):
        _text(ax, left - 0.1, y, name, ha="right", fontsize=9)
    for slot, position in enumerate(valid.cumsum() - 1):
        _text(ax, left + slot + 0.5, 2.95, slot, ha="center", fontsize=9)
        if valid[slot]:
            _text(ax, left + slot + 0.5, 4.7, position, ha="center", fontsize=9)
    state = f"lengths = {cache.lengths}\nnum_tokens = {cache.num_tokens}"
    _text(ax, right, 3.8, state, family="monospace")

    for page, numbers in enumerate(pool[..., 0, 0]):
        x = left + 4.3 * page
        _tokens(ax, x, 7, numbers)
        _text(ax, x + 2, 6.6, f"page {page}", ha="center", fontsize=9)
        for slot in np.flatnonzero(numbers):
            position = 4 * table.tolist().index(page) + slot
            _text(ax, x + slot + 0.5, 8.4, position, ha="center", fontsize=9)
    _text(ax, left - 0.1, 8.4, "position", ha="right", fontsize=9)
    _text(ax, right, 7.5, f"page_table = {table.tolist()}\nlengths = {length}", family="monospace")
    return figure


def save(figure: Figure, target: pathlib.Path | IO[str]) -> None:
    """As an SVG whose labels stay text, and which is the same on every run."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "maskattn"}):
        figure.savefig(target, format="svg", metadata={"Date": None, "Creator": None})


DIAGRAMS = {"design.svg": design, "slots.svg": slots}

if __name__ == "__main__":
    for name, draw in DIAGRAMS.items():
        save(draw(), DOCS / name)
