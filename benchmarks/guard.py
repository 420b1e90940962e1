"""What the guard for fully masked rows costs: the same kernels with and without it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp

from benchmarks import cases, machine_code, offline, sass, speed
from benchmarks.cases import Case
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock
from maskattn._math import guard

CASES = tuple(map(Case.standard, ("causal", "left padding", "no mask")))

# What an implementation without a guard does in place of each part.
UNGUARDED: dict[str, Any] = dict(
    initial_row_max=lambda dtype: -jnp.inf,
    zero_fully_masked=lambda total, x: x,
    is_fully_masked=lambda lse: jnp.zeros(lse.shape, bool),
    guarded_lse=lambda lse, empty: lse,
)


@contextlib.contextmanager
def patched_out() -> Iterator[None]:
    """Whatever is traced in here has a plain online softmax, and NaN in fully masked rows."""
    with mock.patch.multiple(guard, **UNGUARDED), cases.traced_afresh():
        yield


def _compile_unguarded(target: str, case: Case) -> offline.Report:
    x, peer = case.abstract(), machine_code.ours(target)
    with patched_out():
        return offline.compile_for(target, peer.both_passes, x, x, x, case.mask(), x)


def instructions(target: str = "h100") -> Iterator[list[Figure]]:
    for case in CASES:
        guarded = machine_code.by_pass(machine_code.gradient(target, case))
        plain = machine_code.by_pass(offline.run(target, _compile_unguarded, target, case))
        yield [
            figure
            for name in guarded
            for figure in _compare(f"{target}, {case}", name, guarded[name], plain[name])
        ]


def _compare(
    case: str, name: str, guarded: list[sass.Kernel], plain: list[sass.Kernel]
) -> Iterator[Figure]:
    counts: dict[str, Any] = {
        "main loop": lambda kernel: machine_code.full_tile_loop(kernel).instructions,
        "whole kernel": lambda kernel: kernel.opcodes.total() - kernel.opcodes["NOP"],
        "registers": lambda kernel: kernel.registers,
    }
    for what, count in counts.items():
        used, without = (sum(map(count, kernels)) for kernels in (guarded, plain))
        target = Target("<=", 2) if what == "main loop" else None
        share, note = 100 * (used - without) / used, f"{used} with it, {without} without"
        yield Figure("compiled", case, f"guard's share, {name}, {what}", share, "%", target, note)


def times(clock: Clock, case: Case, implementation: Any) -> Iterator[list[Figure]]:
    trial = speed.Trial(case)
    trial.enter("guarded", cases.ours(implementation), case.mask())
    with patched_out():
        trial.enter("unguarded", cases.ours(implementation), case.mask(), checked=False)
    guarded, plain = trial.run(clock).values()
    figure, figures = functools.partial(Figure, clock.basis, str(case)), clock.notes(str(case))
    for name in "forward", "backward":
        used, without = guarded.seconds(name), plain.seconds(name)
        note = f"{used * 1e3:.4g} ms with it, {without * 1e3:.4g} without"
        share = 100 * (used - without) / used
        figures.append(figure(f"guard's share, {name}", share, "%", note=note))
    yield figures
