"""What a compiled call costs beside its main loop: launches, scratch, spills and compile time."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import maskattn
from benchmarks import machine_code, offline
from benchmarks.figures import Figure, Target
from maskattn import masks


@dataclasses.dataclass(frozen=True)
class Call:
    """Self-attention in bfloat16, with the `features` that `_attend` knows."""

    shape: tuple[int, int, int, int]
    features: tuple[str, ...] = ()
    gradient: bool = True
    target: str = "h100"

    def __str__(self) -> str:
        features, shape = ", ".join(self.features) or "no mask", " x ".join(map(str, self.shape))
        return (
            f"{self.target}, {features}, {shape}, {'both passes' if self.gradient else 'forward'}"
        )

    @functools.cache  # noqa: B019
    def compile(self) -> tuple[offline.Report, float]:
        """Also returns the CPU seconds that it took."""
        return offline.run(self.target, _compile, self)

    def launches(self) -> list[str]:
        return self.compile()[0].launches

    def spill_bytes(self) -> int:
        return sum(kernel.spill_bytes for kernel in self.compile()[0].kernels)

    def scratch_over_query(self) -> float:
        return self.compile()[0].memory.temp_bytes / (2 * math.prod(self.shape))

    def backward_hmma_a_score(self) -> float:
        kernels = machine_code.by_pass(self.compile()[0])["backward"]
        loops = map(machine_code.full_tile_loop, kernels)
        return sum(loop.opcodes["HMMA"] / loop.exponentials for loop in loops)


@dataclasses.dataclass(frozen=True)
class SharedKV:
    """48 sequences of `queries` tokens over one K and V of 32 MiB in all, for an H100."""

    queries: int
    gradient: bool
    implementation: str = "pallas"

    def __str__(self) -> str:
        passes = "both passes" if self.gradient else "forward"
        return f"h100, {self.implementation}, 48 x {self.queries} sharing 32 MiB of KV, {passes}"

    @functools.cache  # noqa: B019
    def compile(self) -> offline.Report:
        query = jax.ShapeDtypeStruct((48, self.queries, 8, 128), jnp.bfloat16)
        key = jax.ShapeDtypeStruct((1, 8192, 8, 128), jnp.bfloat16)
        return offline.compile_in_worker("h100", self.run, query, key, key)

    def run(self, *arrays: jax.Array) -> Any:
        attend = functools.partial(
            maskattn.dot_product_attention, implementation=self.implementation
        )
        output, pull_back = jax.vjp(attend, *arrays)
        return pull_back(output) if self.gradient else output

    def scratch_mib(self) -> float:
        return self.compile().memory.temp_bytes / 2**20


_SHORT, _BERT = (16, 1024, 16, 128), (32, 512, 12, 64)
LAUNCHES = {
    Call(_SHORT, ("causal",), gradient=False): 2,
    Call((256, 64, 12, 64), gradient=False): 1,
    Call((512, 49, 3, 32), gradient=False): 1,
    Call(_SHORT, ("causal",)): 5,
    Call(_SHORT, ("causal", "padding")): 9,
    Call(_SHORT, ("causal", "segments")): 9,
}
SCRATCH = {
    Call(shape, gradient=gradient): bound
    for shape in [(64, 197, 12, 64), (16, 729, 16, 80), *((8, 1024, 8, n) for n in (32, 72, 96))]
    for gradient, bound in ((False, 0.25), (True, 3.5))
}
SHARED_MEMORY = {
    SharedKV(queries, gradient, implementation): 256
    for implementation in ("pallas", "xla")
    for queries, gradient in ((1, False), (128, True))
}
NO_SPILLS = (
    Call(_SHORT),
    Call(_SHORT, ("causal", "dropout")),
    Call(_BERT, ("padding", "dropout")),
    Call(_BERT, ("bias",)),
    Call(_BERT, ("dense",)),
    Call((2, 4096, 8, 256), ("window", "segments", "soft cap")),
)
HMMA = {Call(_SHORT, ("causal",), target=target): 10 for target in ("a100", "rtx5090")}


def launches() -> Iterator[list[Figure]]:
    for call, most in LAUNCHES.items():
        yield _figure(call, "launches", len(call.launches()), "", most)


def scratch() -> Iterator[list[Figure]]:
    for call, bound in SCRATCH.items():
        yield _figure(call, "scratch over Q's bytes", call.scratch_over_query(), "x", bound)
    for shared, most in SHARED_MEMORY.items():
        yield _figure(shared, "scratch", shared.scratch_mib(), "MiB", most)


def kernels() -> Iterator[list[Figure]]:
    for call in NO_SPILLS:
        yield _figure(call, "spills", call.spill_bytes(), "B", 0)
    for call, most in HMMA.items():
        yield _figure(call, "HMMA per score, backward", call.backward_hmma_a_score(), "", most)


def long_context() -> Iterator[list[Figure]]:
    Call(_BERT, gradient=False).compile()  # The first in a process also loads the compiler.
    for features in ("causal",), ("causal", "segments"):
        short, long = (Call((1, 2**n, 8, 128), features) for n in (14, 20))
        seconds = short.compile()[1]
        yield _figure(long, "compile time over 2^14 tokens'", long.compile()[1] / seconds, "x", 1.5)
        growth = long.scratch_over_query() / short.scratch_over_query()
        yield _figure(long, "scratch per token over 2^14 tokens'", growth, "x", 1.1)


JOBS = {"launches": launches, "scratch": scratch, "kernels": kernels, "long context": long_context}


def _figure(call: object, name: str, value: float, unit: str, bound: float) -> list[Figure]:
    return [Figure("compiled", str(call), name, value, unit, Target("<=", bound))]


def _compile(call: Call) -> tuple[offline.Report, float]:
    (batch, length, heads, _), shaped = call.shape, jax.ShapeDtypeStruct
    data = {
        "padding": shaped((batch, length), bool),
        "segments": shaped((batch, length), jnp.int32),
        "dense": shaped((batch, 1, length, length), bool),
        "dropout": shaped((2,), jnp.uint32),
    }
    data = {name: x for name, x in data.items() if name in call.features}
    x = shaped(call.shape, jnp.bfloat16)
    arrays = [x] * 3 + [shaped((1, heads, length, length), x.dtype)] * ("bias" in call.features)

    def run(arrays: list[jax.Array], data: dict[str, jax.Array], cotangent: jax.Array) -> Any:
        attend = functools.partial(_attend, call.features, data)
        if not call.gradient:
            return attend(*arrays)
        output, pull_back = jax.vjp(attend, *arrays)
        return output, pull_back(cotangent)

    start = time.process_time()
    return offline.compile_for(call.target, run, arrays, data, x), time.process_time() - start


def _attend(features: tuple[str, ...], data: dict[str, jax.Array], *arrays: jax.Array) -> jax.Array:
    makers = dict(
        padding=lambda x: masks.padding(key=x), segments=masks.segments, dense=masks.dense
    )
    parts = [makers[name](x) for name, x in data.items() if name in makers]
    query, key, value, *bias = arrays
    return maskattn.dot_product_attention(
        query,
        key,
        value,
        bias[0] if bias else None,
        mask=functools.reduce(operator.and_, parts) if parts else None,
        is_causal="causal" in features,
        local_window_size=(511, 0) if "window" in features else None,
        softcap=30.0 if "soft cap" in features else None,
        dropout_rate=0.1 if "dropout" in features else 0.0,
        dropout_rng=data.get("dropout"),
        implementation="pallas",
    )
