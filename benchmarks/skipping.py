"""Which tiles the kernels visit, told by the bytes that they load in the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import numpy as np

import maskattn
from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.figures import Figure, Target
from maskattn.pallas import interpreter

_FORWARD_TILES, _BACKWARD_TILES = (128, 128, 2), (64, 128, 2)
FAMILIES = "causal", "window", "chunked", "prefix-LM", "documents", "left padding", "block-sparse"


def bytes_read(launches: Iterable[interpreter.LaunchCounts], operand: str) -> int:
    """Of a kernel input such as "key"."""
    counts = [
        count
        for launch in launches
        for name, count in launch.bytes_read.items()
        if name.split(".")[:2] == ["inputs", operand]
    ]
    if not counts:
        raise ValueError(f"No kernel has an input named {operand!r}.")
    return sum(counts)


def tiles(families: Iterable[str] = FAMILIES, length: int = 1280) -> Iterator[list[Figure]]:
    """The default length puts the masks' edges inside tiles."""
    config = maskattn.Pallas(
        "sm90", interpret=True, forward_tiles=_FORWARD_TILES, backward_tiles=_BACKWARD_TILES
    )
    for family in families:
        case = Case(family, (1, length, 1, 64))
        query, key, value, cotangent = arrays = case.arrays()
        call = cases.ours(config).gradient(query, key, value, case.mask(), cotangent)
        with interpreter.count_reads() as launches:
            gradients = call()
        cases.Expected(arrays, case.visible()).check_gradients(gradients)

        figure, figures = functools.partial(Figure, "interpreted", f"sm90, {case}"), []
        token_bytes = query.nbytes // length
        # A forward step loads a tile of values, and a backward step one of queries.
        for name, (rows, columns, _), operand, tokens in (
            ("forward", _FORWARD_TILES, "value", _FORWARD_TILES[1]),
            ("backward", _BACKWARD_TILES, "query", _BACKWARD_TILES[0]),
        ):
            loaded = bytes_read([x for x in launches if name in x.name], operand)
            visited = loaded / (tokens * token_bytes)
            boxes = np.asarray(case.visible()).reshape(-1, rows, length // columns, columns)
            needed = boxes.any((1, 3))
            label, note = f"{name} tiles visited over needed", f"{needed.sum()} of {needed.size}"
            figures.append(figure(label, visited / int(needed.sum()), "x", Target("==", 1), note))
        yield figures
