"""A one-token step over a `KVCache`: its bandwidth, the bytes that it reads, and its scratch."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import maskattn
from benchmarks import cases, offline, peers, skipping
from benchmarks.cases import OURS
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock
from maskattn.pallas import interpreter


class Shape(NamedTuple):
    batch: int
    live: int
    capacity: int
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128

    def __str__(self) -> str:
        return (
            f"decode, batch {self.batch}, {self.live} of {self.capacity} tokens, "
            f"{self.heads} / {self.kv_heads} heads of {self.head_size}, bfloat16"
        )

    def empty_cache(self) -> maskattn.KVCache:
        sizes = self.batch, self.capacity, self.kv_heads, self.head_size
        return maskattn.KVCache.create(*sizes, dtype=jnp.bfloat16)

    def tokens(self, count: int, heads: int) -> tuple[int, ...]:
        return self.batch, count, heads, self.head_size


LONG = Shape(1, 32768, 32768), Shape(8, 32768, 32768)
# One token into a new tile, which is the worst case.
PART_FULL = Shape(1, 8193, 32768, heads=8, kv_heads=2)
COPY_SHARE, _OVER_CUDNN = Target(">=", 85), Target(">", 1)
BANDWIDTH_TARGETS = (
    f"H100 or H200, dense and paged: % of a copy's bandwidth, target {COPY_SHARE}",
    f"H100 or H200, dense: speed over cudnn, target {_OVER_CUDNN}",
)


class Step:
    """A filled cache, a query, and the reference's result."""

    def __init__(self, shape: Shape) -> None:
        self.key, self.value = cases.normal(2, shape.tokens(shape.live, shape.kv_heads), "bfloat16")
        *_, self.query = cases.normal(3, shape.tokens(1, shape.heads), "bfloat16")
        self.cache = shape.empty_cache().append(self.key, self.value)
        self.live_bytes = self.key.nbytes + self.value.nbytes
        last = (x[-1:].astype(jnp.float32) for x in (self.query, self.key, self.value))
        self._expected = maskattn.dot_product_attention(
            *last, implementation="reference", precision="highest"
        )

    def checked(self, call: Any) -> Any:
        cases.require_close("output", call()[-1:], self._expected, jnp.bfloat16)
        return call

    def ours(self, implementation: Any) -> Any:
        attend = lambda cache, query: cache.attend(query, implementation=implementation)
        return self.checked(peers.bind(attend, self.cache, self.query))


def bandwidth(
    clock: Clock, shape: Shape, implementation: Any, *, is_hopper: bool
) -> Iterator[list[Figure]]:
    step = Step(shape)
    inputs = step.query, step.key, step.value, peers.Masking()
    # Negating moves as many bytes as copying, and cannot be optimised away.
    copy = peers.bind(lambda key, value: (-key, -value), step.key, step.value)
    calls = {OURS: step.ours(implementation), "copy": copy}
    if not (reason := peers.CUDNN.why_not(*inputs)):
        try:
            calls["cudnn"] = step.checked(peers.CUDNN.forward(*inputs))
        except Exception as error:
            reason = peers.one_line(error)
    rates = {
        name: step.live_bytes * (2 if name == "copy" else 1) / time.seconds / 1e9
        for name, time in clock.measure(str(shape), calls).items()
    }
    over_cudnn = None if reason else rates[OURS] / rates["cudnn"]
    share, lead = (COPY_SHARE, _OVER_CUDNN) if is_hopper else (None, None)
    figure = functools.partial(Figure, clock.basis, str(shape))
    yield [
        *clock.notes(str(shape)),
        *(figure(f"{name} bandwidth", rate, "GB/s") for name, rate in rates.items()),
        figure("share of a copy's bandwidth", 100 * rates[OURS] / rates["copy"], "%", share),
        figure("speed over cudnn", over_cudnn, "x", lead, reason or ""),
    ]


def reads(
    shape: Shape = PART_FULL, archs: Iterable[str] = ("sm90", "sm89")
) -> Iterator[list[Figure]]:
    step = Step(shape)
    for arch in archs:
        with interpreter.count_reads() as launches:
            step.ours(maskattn.Pallas(arch, interpret=True))
        ratio = sum(skipping.bytes_read(launches, x) for x in ("key", "value")) / step.live_bytes
        name, note = "K and V bytes read over live", f"in {launches[0].blocks} thread blocks"
        yield [Figure("interpreted", f"{arch}, {shape}", name, ratio, "x", Target("<=", 1.1), note)]


def _append_and_attend(arch: str, cache: maskattn.KVCache, query: Any, key: Any, value: Any) -> Any:
    cache = cache.append(key, value)
    return cache, cache.attend(query, implementation=maskattn.Pallas(arch))


def compile_step(target: str, shape: Shape = LONG[1]) -> offline.Report:
    """A step that appends to a donated cache, and attends."""
    query, token = (
        jax.ShapeDtypeStruct(shape.tokens(1, heads), jnp.bfloat16)
        for heads in (shape.heads, shape.kv_heads)
    )
    step = functools.partial(_append_and_attend, offline.TARGETS[target].arch)
    arguments = jax.eval_shape(shape.empty_cache), query, token, token
    return offline.compile_in_worker(target, step, *arguments, donate_argnums=0)


def scratch(shape: Shape = LONG[1]) -> Iterator[list[Figure]]:
    for target in "h100", "l4":
        memory = compile_step(target, shape).memory
        extra = memory.total_bytes - memory.argument_bytes
        name, note = "memory beyond the cache, over the cache", f"{extra / 2**20:.2f} MiB"
        share = 100 * extra / memory.argument_bytes
        yield [Figure("compiled", f"{target}, {shape}", name, share, "%", Target("<=", 5), note)]
