"""Times each choice of tiles on this GPU, and prints entries for its kernel family's `TILES`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax

import maskattn
from benchmarks import cases, decode, peers
from benchmarks.cases import Case
from benchmarks.figures import Figure
from benchmarks.timing import Clock
from maskattn.pallas.backend import FAMILIES, Kernels
from maskattn.pallas.gpu import Family, Gpu
from maskattn.pallas.kernels.base import Pass, TileTable

type Tiles = tuple[int, int, int]

# Queries, keys and stages. The kernels refuse those that they cannot build or the card cannot hold.
CHOICES: dict[Pass, list[Any]] = {
    "forward": list(itertools.product((64, 128, 192, 256), (32, 64, 128, 256), (1, 2, 3, 4))),
    "backward": list(itertools.product((32, 64, 128), (64, 128), (1, 2, 3))),
    "backward_dq": list(itertools.product((64, 128, 256), (32, 64, 128), (1, 2, 3))),
    "decode": list(itertools.product((64,), (32, 64, 128), (1, 2, 3, 4))),
}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The search for one entry of the table, on a GPU of architecture `arch`."""

    clock: Clock
    config: maskattn.Pallas
    arch: str
    name: Pass
    size: int
    length: int = 8192
    features: int = cases.FEATURES
    step: decode.Shape = decode.LONG[1]

    @property
    def gpu(self) -> Gpu:
        """With the family whose table has this entry."""
        gpu = Gpu.named(self.arch, self.config.family)
        sizes = FAMILIES[gpu.family].tile_table(gpu, True).get(self.name, [0])
        return gpu.fallback if gpu.fallback and self.size > max(sizes) else gpu

    def __str__(self) -> str:
        return f"({self.gpu.family!r}, {self.name!r}), head size {self.size}"

    def time(self, choice: Tiles) -> Iterator[list[Figure]]:
        """A backward kernel's time includes the forward pass, which is the same for each."""
        label = str(self)
        try:
            family = self.gpu.family
            with mock.patch.object(Gpu, "fallback", None):  # It would time another family.
                call = self._build(choice, family)
        except (cases.WrongResultError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # The kernels' refusal, or Mosaic's.
            yield [Figure(self.clock.basis, label, str(choice), note=peers.one_line(error))]
            return
        (time,) = self.clock.measure(label, {str(choice): call}).values()
        figure = Figure(self.clock.basis, label, str(choice), time.seconds * 1e3, "ms")
        yield [*self.clock.notes(label), figure]

    def entry(self, figures: Sequence[Figure]) -> list[Figure]:
        """Ranks the choices that `time` has given figures for."""
        choices = {str(choice): choice for choice in CHOICES[self.name]}
        timed = [f for f in figures if f.case == str(self) and f.name in choices and f.value]
        if not timed:
            return []
        # The table's own stay behind the winner, for cards with less shared memory.
        best = min(timed, key=lambda figure: figure.value or 0)
        listed = map(tuple, Kernels(self.gpu).tile_options(self.name, self.size))
        ranked = list(dict.fromkeys([choices[best.name], *listed]))
        note = f"{self.size}: {ranked},  # The fastest of {len(timed)} on {self.arch}."
        return [dataclasses.replace(best, name="table entry", note=note)]

    def _build(self, choice: Tiles, family: Family) -> Callable[[], Any]:
        """Compiles a choice, and checks its values."""
        config = functools.partial(dataclasses.replace, self.config, family=family)
        if self.name == "decode":
            step = decode.Step(self.step._replace(head_size=self.size))
            return step.ours(config(forward_tiles=choice))
        case = Case("causal", (2, self.length, self.features // self.size, self.size))
        query, key, value, cotangent = arrays = case.arrays()
        expected, inputs = cases.Expected(arrays, case.visible()), (query, key, value, case.mask())
        if self.name == "forward":
            call = cases.ours(config(forward_tiles=choice)).forward(*inputs)
            expected.check_output(call())
            return call
        if self.name == "backward":
            call = cases.ours(config(backward_tiles=choice)).gradient(*inputs, cotangent)
        else:
            with self._dq_tiles(choice, family):
                call = cases.ours(config(reproducible=True)).gradient(*inputs, cotangent)
        expected.check_gradients(call())
        return call

    @contextlib.contextmanager
    def _dq_tiles(self, choice: Tiles, name: Family) -> Iterator[None]:
        """`Pallas` has no argument for the separate dQ kernel, so this edits the table."""
        family = FAMILIES[name]
        entry: TileTable = {"backward_dq": {size: [choice] for size in cases.HEAD_SIZES}}
        table = {**family.tile_table(self.gpu, True), **entry}
        with mock.patch.object(family, "tile_table", lambda *_: table), cases.traced_afresh():
            yield
