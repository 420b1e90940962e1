"""The README's table: the time and memory of a causal gradient on a CPU, in float32, for maskattn's
"xla" path, `jax.nn` and PyTorch.

Memory is what a call allocates beyond its inputs, results included: XLA's buffer assignment for the
two in JAX, and the peak in its profiler for PyTorch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

import maskattn
from benchmarks import cases, peers
from benchmarks.figures import Figure
from benchmarks.timing import Clock

SHAPES = [(8, 32, 8, 64), (8, 128, 8, 64), (1, 1024, 8, 64), (1, 4096, 8, 64)]
_MIB = 2**20


def _xla_bytes(peer: peers.JaxPeer, *arguments: Any) -> int:
    memory: Any = jax.jit(peer.both_passes).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


def _torch_bytes(call: Callable[[], Any]) -> int:
    import torch

    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def gradients(clock: Clock, shapes: Sequence[tuple[int, ...]] = SHAPES) -> Iterator[list[Figure]]:
    """For each batch x tokens x heads x head size. `benchmarks.cpu` checks the values."""
    causal = peers.Masking(causal=True)
    for shape in shapes:
        case = f"causal gradient, {' x '.join(map(str, shape))}, float32"
        query, key, value, cotangent = cases.normal(4, shape, "float32")
        calls, sizes = {}, {}
        for peer, mask in (cases.ours("xla"), maskattn.masks.causal()), (peers.XLA, causal):
            arguments: Any = query, key, value, mask, cotangent
            calls[peer.name] = peer.gradient(*arguments)
            sizes[peer.name] = _xla_bytes(peer, *arguments)
        if not peers.TORCH.why_not(query, key, value, causal):
            calls["torch"] = peers.TORCH.gradient(query, key, value, causal, cotangent)
            sizes["torch"] = _torch_bytes(calls["torch"])
        rounds = clock.repeats * (10 if shape[1] <= 512 else 1)  # A short call's time is noisy.
        times = dataclasses.replace(clock, repeats=rounds).measure(case, calls)
        yield [
            *(Figure(clock.basis, case, f"{n}: time", times[n].seconds * 1e3, "ms") for n in calls),
            *(Figure(clock.basis, case, f"{n}: memory", sizes[n] / _MIB, "MiB") for n in calls),
        ]
