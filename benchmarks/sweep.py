"""Times each choice of tiles on this GPU, and prints entries for `maskattn/pallas/tiles.py`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import jax

import maskattn
from benchmarks import cases, decode, peers
from benchmarks.cases import Case
from benchmarks.figures import Figure
from benchmarks.timing import Clock
from maskattn import _dispatch
from maskattn.pallas import gpu, tiles

type Tiles = tuple[int, int, int]

# Queries, keys and stages. The kernels refuse those that they cannot build or the card cannot hold.
CHOICES: dict[tiles.Pass, list[Any]] = {
    "forward": list(itertools.product((64, 128), (32, 64, 128, 256), (1, 2, 3, 4))),
    "backward": list(itertools.product((32, 64, 128), (64, 128), (1, 2, 3))),
    "backward_dq": list(itertools.product((64, 128), (32, 64, 128), (1, 2, 3))),
    "decode": list(itertools.product((64,), (32, 64, 128), (1, 2, 3, 4))),
}


@dataclasses.dataclass(frozen=True)
class Sweep:
    """A case's head size is replaced by each one that is swept."""

    clock: Clock
    config: maskattn.Pallas
    length: int = 8192
    features: int = cases.FEATURES
    step: decode.Shape = decode.LONG[1]

    @property
    def group(self) -> tiles.Group:
        """Whose entries of the table this GPU takes."""
        arch = self.config.arch or _dispatch.device_arch() or "sm90"
        return tiles.group_of(gpu.Gpu.named(arch, self.config.family))

    def run(self, passes: Iterable[tiles.Pass], sizes: Iterable[int]) -> Iterator[list[Figure]]:
        for name, size in itertools.product(passes, sizes):
            yield from self.entry(name, size, CHOICES[name])

    def entry(self, name: tiles.Pass, size: int, choices: list[Tiles]) -> Iterator[list[Figure]]:
        """A backward kernel's time includes the forward pass, which is the same for each."""
        label = f"({self.group!r}, {name!r}), head size {size}"
        figure = functools.partial(Figure, self.clock.basis, label)
        build, times = self._builder(name, size), {}
        for choice in choices:
            try:
                call = build(choice)
            except cases.WrongResultError as error:
                error.add_note(f"With {label} and tiles {choice}.")
                raise
            except Exception as error:  # The kernels' refusal, or the compiler's.
                yield [figure(str(choice), note=peers.one_line(error))]
                continue
            (time,) = self.clock.measure(label, {str(choice): call}).values()
            times[choice] = time.seconds * 1e3
            yield [figure(str(choice), times[choice], "ms")]
        if times:
            # The table's own stay behind the winner, for cards with less shared memory.
            best = min(times, key=times.__getitem__)
            listed = map(tuple, tiles.candidates(self.group, name, size))
            ranked = list(dict.fromkeys([best, *listed]))
            reason = f"The fastest of {len(times)} on {jax.devices()[0].device_kind}."
            yield [figure("table entry", times[best], "ms", note=f"{size}: {ranked},  # {reason}")]

    def _builder(self, name: tiles.Pass, size: int) -> Callable[[Tiles], Callable[[], Any]]:
        """Returns what compiles a choice, and checks its values."""
        config = functools.partial(dataclasses.replace, self.config)
        if name == "decode":
            step = decode.Step(self.step._replace(head_size=size))
            return lambda choice: step.ours(config(forward_tiles=choice))
        case = Case("causal", (2, self.length, self.features // size, size))
        query, key, value, cotangent = arrays = case.arrays()
        expected, inputs = cases.Expected(arrays, case.visible()), (query, key, value, case.mask())

        def build(choice: Tiles) -> Callable[[], Any]:
            if name == "forward":
                call = cases.ours(config(forward_tiles=choice)).forward(*inputs)
                expected.check_output(call())
                return call
            if name == "backward":
                call = cases.ours(config(backward_tiles=choice)).gradient(*inputs, cotangent)
            else:
                with self._dq_tiles(choice):
                    call = cases.ours(config(reproducible=True)).gradient(*inputs, cotangent)
            expected.check_gradients(call())
            return call

        return build

    @contextlib.contextmanager
    def _dq_tiles(self, choice: Tiles) -> Iterator[None]:
        """`Pallas` has no argument for the separate dQ kernel, so this edits the table."""
        entry = {(self.group, "backward_dq"): {size: [choice] for size in cases.HEAD_SIZES}}
        with mock.patch.dict(tiles.TABLE, entry), cases.traced_afresh():
            yield
