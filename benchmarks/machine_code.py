"""What the compiler makes of the kernels, beside tokamax's. Nothing here runs on a GPU."""

from __future__ import annotations

import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import maskattn
from benchmarks import atomics, cases, offline, peers, residency, sass
from benchmarks.cases import Case
from benchmarks.figures import Figure, Target
from maskattn import masks

# This library's forward kernels, and tokamax's.
_FORWARD = re.compile(r"maskattn_forward|flash_attention_sm")
_ZERO = Target("==", 0)
_SCRATCH_MIB = Target("<=", 256)
# At head size 128: instructions per score over tokamax's, forward and backward.
_RATIOS = {"h100": (1.0, 0.65), "a100": (1.0, 1.0)}
_ARCH_SPECS = "a100", "l4", "b200", "rtx5090"
TCGEN05_A_SCORE = {"forward": 3.6, "backward": 10}  # Instructions, at most.
# The GPUs of the `mma` family, each with the most barriers for 32 scores, if that is a target.
MMA_BARRIERS = {"a100": Target("<=", 13), "l4": None, "rtx5090": None}


def ours(target: str, **options: Any) -> peers.JaxPeer:
    return cases.ours(maskattn.Pallas(offline.TARGETS[target].arch, **options))


@functools.cache
def gradient(target: str, case: Case, reproducible: bool = False) -> offline.Report:
    """Both passes of this library."""
    x, peer = case.abstract(), ours(target, reproducible=reproducible)
    return offline.compile_in_worker(target, peer.both_passes, x, x, x, case.mask(), x)


def by_pass(report: offline.Report) -> dict[str, list[sass.Kernel]]:
    return {
        "forward": [k for k in report.attention_kernels if _FORWARD.match(k.name)],
        "backward": [k for k in report.attention_kernels if not _FORWARD.match(k.name)],
    }


def full_tile_loop(kernel: sass.Kernel) -> sass.Loop:
    """The loop that evaluates no mask is the one with the least work per score."""
    return min(kernel.softmax_loops, key=lambda loop: loop.per_exp)


def per_score(kernels: Iterable[sass.Kernel]) -> float:
    return sum(full_tile_loop(kernel).per_exp for kernel in kernels)


def main_gpus() -> Iterator[list[Figure]]:
    """An H100 at each head size, a B200 at those of its own kernels, and an A100 at 128."""
    gpus = ("h100", 128), ("b200", 128), ("a100", 128), ("h100", 64), ("b200", 64), ("h100", 256)
    for target, size in gpus:
        case = Case.standard("causal", head_size=size)
        yield _health(target, case) + _beside_tokamax(target, case)
    yield from map(mma_backward, MMA_BARRIERS)


def mma_backward(target: str) -> list[Figure]:
    """Occupancy, barriers and atomics of the `mma` family's backward kernel, at head size 128."""
    case = Case.standard("causal", head_size=128)
    (kernel,) = by_pass(gradient(target, case))["backward"]
    x, loop = case.abstract(), full_tile_loop(kernel)
    arguments = ours(target).both_passes, x, x, x, case.mask(), x
    sectors = max(offline.run(target, atomics.sectors_an_atomic, target, *arguments))
    figure = functools.partial(Figure, "compiled", f"{target}, backward, {case}")
    warps = residency.compiled_warps(target, kernel)
    room = f"{kernel.shared_memory_bytes} B of shared memory, {kernel.registers} registers"
    return [
        figure("resident warps", warps, target=Target(">=", 8), note=room),
        figure("barriers per 32 scores", loop.barriers_for_32_scores, target=MMA_BARRIERS[target]),
        figure("L2 sectors per warp-wide atomic", sectors, target=Target("<=", 4)),
        figure("ldmatrix per score", loop.opcodes["LDSM"] / loop.exponentials),
        figure("spills", kernel.spill_bytes, "B", _ZERO),
    ]


def other_gpus() -> Iterator[list[Figure]]:
    """Each head size on the other GPUs, and an H100's reproducible backward pass."""
    for size in cases.HEAD_SIZES:
        case = Case.standard("causal", head_size=size)
        for target in _ARCH_SPECS:
            yield _health(target, case)
        yield _health("h100", case, reproducible=True)


def _health(target: str, case: Case, reproducible: bool = False) -> list[Figure]:
    report, is_h100 = gradient(target, case, reproducible), target == "h100"
    label = f"{target}{', reproducible' * reproducible}, {case}"
    figure, figures = functools.partial(Figure, "compiled", label), []
    spills = _ZERO if is_h100 or case.shape[3] < 256 else None
    is_tcgen05 = target == "b200" and case.shape[3] <= 128
    for name, kernels in by_pass(report).items():
        most = Target("<=", TCGEN05_A_SCORE[name]) if is_tcgen05 else None
        loops = " + ".join(f"{full_tile_loop(kernel).per_exp:.2f}" for kernel in kernels)
        note = f"{', '.join(str(kernel.registers) for kernel in kernels)} registers"
        warps = ", ".join(str(residency.compiled_warps(target, kernel)) for kernel in kernels)
        note += f"; {warps} resident warps" + f"; {loops}" * (len(kernels) > 1)
        figures += [
            figure(f"{name} instructions per score", per_score(kernels), target=most, note=note),
            figure(f"{name} spills", sum(k.spill_bytes for k in kernels), "B", spills),
        ]
    opcode, instruction = ("HGMMA", "wgmma") if is_h100 else ("HMMA", "mma")
    opcode, instruction = ("UTCHMMA", "tcgen05") if is_tcgen05 else (opcode, instruction)
    without = sum(opcode not in kernel.opcodes for kernel in report.attention_kernels)
    names = f"of {len(report.attention_kernels)}"
    figures.append(figure(f"kernels without {instruction}", without, target=_ZERO, note=names))
    if is_h100:
        warnings = [warning for kernel in report.kernels for warning in kernel.warnings]
        name = "ptxas warnings, serialised wgmma included"
        figures.append(figure(name, len(warnings), target=_ZERO, note="; ".join(warnings)))
    limit = _SCRATCH_MIB if is_h100 and case.shape[3] == 128 else None
    return [*figures, figure("gradient's scratch", report.memory.temp_bytes / 2**20, "MiB", limit)]


def _beside_tokamax(target: str, case: Case) -> list[Figure]:
    figure = functools.partial(Figure, "compiled", f"{target}, {case}")
    bounds: Sequence[float | None] = (None, None)
    if case.shape[3] == 128:
        bounds = _RATIOS.get(target, bounds)
    mine, theirs = by_pass(gradient(target, case)), None
    if importlib.util.find_spec("tokamax"):
        x, attend = case.abstract(), peers.TOKAMAX.both_passes
        theirs = by_pass(offline.compile_in_worker(target, attend, x, x, x, case.masking(), x))
    figures = []
    for name, bound in zip(mine, bounds, strict=True):
        label, limit = f"{name} instructions over tokamax's", None
        if bound is not None:
            limit = Target("<=", bound)
        if theirs is None:
            figures.append(figure(label, target=limit, note="tokamax is not installed"))
            continue
        count, spilled = per_score(theirs[name]), sum(k.spill_bytes for k in theirs[name])
        note = f"it has {count:.2f}, and spills {spilled} B"
        figures.append(figure(label, per_score(mine[name]) / count, "x", limit, note))
        # tokamax's backward loop on an H100 holds the mask in a branch, which full tiles skip.
        least, its_least = (
            sum(full_tile_loop(kernel).shortest_path_per_exp for kernel in kernels[name])
            for kernels in (mine, theirs)
        )
        note = f"{least:.2f} over {its_least:.2f}"
        figures.append(
            figure(f"{name}, optional branches skipped", least / its_least, "x", note=note)
        )
    return figures


def memory() -> Iterator[list[Figure]]:
    """Scratch at long context, and what besides the kernel reads K and V."""
    peer, window = ours("h100"), masks.window(left=4095, right=0)
    figure = functools.partial(Figure, "compiled", "h100, window of 4096, 1 x T x 16 x 128")
    scratch = {}
    for length in 13_056, 131_072:  # A tenth, in whole tiles.
        x = Case("window", (1, length, 16, 128)).abstract()
        report = offline.compile_in_worker("h100", peer.both_passes, x, x, x, window, x)
        scratch[length] = report.memory.temp_bytes
    short, long = (size / length for length, size in scratch.items())
    yield [
        *(figure(f"gradient's scratch, T = {n}", x / 2**20, "MiB") for n, x in scratch.items()),
        figure("scratch per token, long over short", long / short, "x", Target("<=", 1.05)),
    ]
    for family in "no mask", "causal", "window":
        case = Case.standard(family)
        readers = other_readers(gradient("h100", case).hlo, parameters=(1, 2))
        name, note = "passes over K or V outside the kernels", ", ".join(readers)
        yield [Figure("compiled", f"h100, {case}", name, len(readers), target=_ZERO, note=note)]


def other_readers(hlo: str, parameters: Sequence[int]) -> list[str]:
    """The instructions of an optimised program, but for Mosaic kernels, that read `parameters`."""
    views: set[str] = set()
    readers = []
    for line in hlo[hlo.index("\nENTRY") :].splitlines():
        if not (match := re.match(r"\s+(?:ROOT )?(%\S+) = .*? ([a-z-]+)\(([^)]*)\)", line)):
            continue
        name, opcode, operands = match.groups()
        reads = not views.isdisjoint(re.findall(r"%[\w.-]+", operands))
        if int(operands) in parameters if opcode == "parameter" else reads and opcode == "bitcast":
            views.add(name)
        elif reads and "mosaic_gpu" not in line:
            readers.append(name)
    if len(views) < len(parameters):
        raise ValueError(f"The program lacks some of the parameters {parameters}.")
    return readers
