"""Runs `maskattn.autotune`'s search for each entry of the tile tables, and prints every time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import maskattn
from benchmarks import cases, decode
from benchmarks.figures import Figure
from maskattn._api.autotune import AutotuneSearch
from maskattn._api.options import Options
from maskattn._processes import jobs

PASSES = "forward", "backward", "decode"


def shapes(name: str, head_size: int) -> list[tuple[int, ...]]:
    """Of Q, K and V: the standard training case, or one step over a long cache."""
    if name != "decode":
        return [cases.Case.standard("causal", head_size=head_size).shape] * 3
    step = decode.LONG[1]._replace(head_size=head_size)
    return [step.tokens(1, step.heads), *[step.tokens(step.live, step.kv_heads)] * 2]


def tune(config: maskattn.Pallas, name: str, head_size: int) -> Iterator[list[Figure]]:
    jobs.wait_for_turn()  # The search compiles and times in turns.
    query, key, value = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes(name, head_size))
    options = Options(is_causal=name != "decode", implementation=config)
    search = AutotuneSearch(query, key, value, options, backward=name == "backward")
    figure = functools.partial(Figure, "GPU wall time", f"{name}, head size {head_size}")
    timings = []
    for timing in search:
        timings.append(timing)
        label = f"{_describe(timing.config)}{', both passes' * timing.backward}"
        milliseconds = None if timing.note else timing.seconds * 1e3
        yield [figure(label, milliseconds, "ms", note=timing.note)]
    best, default = search.best(), timings[0]
    gain = None if default.note else default.seconds / best.seconds
    yield [figure("best over the default", gain, "x", note=_describe(best.config))]


def _describe(config: maskattn.Pallas) -> str:
    """The call that makes it, without the fields that have their defaults."""
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return f"Pallas({', '.join(f'{f.name}={x!r}' for f, x in values if x != f.default)})"
