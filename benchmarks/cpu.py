"""The "xla" path on a CPU, in float32: short calls and compile time beside `jax.nn`, and long calls
beside PyTorch.
"""

from __future__ import annotations

import dataclasses
import functools
import pathlib
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import maskattn
from benchmarks import cases, peers
from benchmarks.cases import OURS
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock
from maskattn._processes import jobs


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    head_size: int
    causal: bool

    def __str__(self) -> str:
        tokens = self.keys if self.queries == self.keys else f"{self.queries} over {self.keys}"
        sizes = f"{self.batch} x {tokens} x {self.heads} x {self.head_size}"
        return f"{'causal' if self.causal else 'no mask'}, {sizes}, float32"

    def arrays(self) -> list[jax.Array]:
        """Query, key, value and cotangent."""
        (query, cotangent), (key, value) = (
            cases.normal(2, (self.batch, n, self.heads, self.head_size), "float32")
            for n in (self.queries, self.keys)
        )
        return [query, jnp.roll(key, 1, -1), jnp.roll(value, 1, -1), cotangent]


def _self_attention(*sizes: tuple[int, int, int, int]) -> list[Shape]:
    return [Shape(b, t, t, n, d, causal) for b, t, n, d in sizes for causal in (True, False)]


SHORT = [
    *_self_attention((32, 8, 4, 16), (8, 32, 4, 32), (8, 64, 8, 64), (8, 128, 8, 64)),
    *_self_attention((4, 197, 12, 64), (1, 512, 8, 64)),
    Shape(8, 1, 128, 8, 64, causal=False),
]
LONG = _self_attention((1, 2048, 8, 64), (1, 4096, 8, 64))
COMPILED_LENGTHS = 128, 1024  # One tile, and loops over tiles.
_SHORT_ROUNDS = 10  # Times the clock's, since a short call's time is noisy.


def processor() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (name[1] if name else platform.processor()) + vectors


def beside(
    clock: Clock, peer: peers.Peer, shapes: Sequence[Shape], bound: float
) -> Iterator[list[Figure]]:
    """The speed of both passes over a peer's, once their results agree."""
    for shape in shapes:
        figure, target = functools.partial(Figure, clock.basis, str(shape)), Target(">=", bound)
        query, key, value, cotangent = shape.arrays()
        masking, ours = peers.Masking(causal=shape.causal), cases.ours("xla")
        if reason := peer.why_not(query, key, value, masking, gradient=True):
            yield [figure(f"speed over {peer.name}", None, "x", target, reason)]
            continue
        calls: dict[str, Callable[[], Any]] = {}
        for one, mask in (ours, maskattn.masks.causal() if shape.causal else None), (peer, masking):
            given: tuple[Any, Any, Any, Any] = query, key, value, mask
            calls[f"{one.name} forward"] = one.forward(*given)
            calls[f"{one.name} gradient"] = one.gradient(*given, cotangent)
        jobs.wait_for_turn()
        got, wanted = (
            [calls[f"{x} forward"](), *calls[f"{x} gradient"]()] for x in (OURS, peer.name)
        )
        for name, x, y in zip(("output", "dQ", "dK", "dV"), got, wanted, strict=True):
            cases.require_close(name, x, y, query.dtype)
        times, figures = clock.measure(str(shape), calls), []
        for name in "forward", "gradient":
            own, theirs = (times[f"{x} {name}"].seconds for x in (OURS, peer.name))
            note = f"{own * 1e3:.4g} ms against {theirs * 1e3:.4g}, on {processor()}"
            figures.append(
                figure(f"{name} speed over {peer.name}", theirs / own, "x", target, note)
            )
        yield figures


def short_calls(clock: Clock) -> Iterator[list[Figure]]:
    clock = dataclasses.replace(clock, repeats=clock.repeats * _SHORT_ROUNDS)
    return beside(clock, peers.XLA, SHORT, 1.0)


def long_calls(clock: Clock) -> Iterator[list[Figure]]:
    return beside(clock, peers.TORCH, LONG, 0.9)


def _seconds_to_compile(attend: Callable[..., jax.Array], length: int, layers: int) -> float:
    """Tracing, lowering and compiling, for a residual stack of projections and causal attention."""
    heads, size = 4, 64

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            qkv = (jnp.einsum("btf,fnd->btnd", x, w[n]) for n in range(3))
            x += jnp.einsum("btnd,fnd->btf", attend(*qkv, is_causal=True), w[3])
        return (x**2).mean()

    weights = [jax.ShapeDtypeStruct((4, heads * size, heads, size), jnp.float32)] * layers
    x = jax.ShapeDtypeStruct((2, length, heads * size), jnp.float32)
    jax.clear_caches()
    jobs.report_progress()
    start = time.perf_counter()
    jax.jit(jax.grad(loss)).lower(weights, x).compile()
    return time.perf_counter() - start


def compile_time(
    clock: Clock, lengths: Sequence[int] = COMPILED_LENGTHS, layers: int = 24
) -> Iterator[list[Figure]]:
    jobs.wait_for_turn()
    ours = functools.partial(maskattn.dot_product_attention, implementation="xla")
    for length in lengths:
        rounds = [
            [_seconds_to_compile(x, length, layers) for x in (ours, jax.nn.dot_product_attention)]
            for _ in range(clock.repeats)
        ]
        own, theirs = map(min, zip(*rounds))
        case, note = f"{layers} layers, {length} tokens", f"{own:.2f} s against {theirs:.2f}"
        name = "time to compile the gradient over jax.nn's"
        yield [Figure(clock.basis, case, name, own / theirs, "x", Target("<=", 1.5), note)]
