"""Checks the memory and the balance of ring attention on up to eight H100s, without a GPU.

    python -m benchmarks.sharding

Memory is XLA's analysis of the compiled gradient, and tiles are counted in the kernels' own
schedules. Nothing is run or timed. It exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import functools
import math
import re
import sys
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

import maskattn
from benchmarks import offline
from maskattn._api import call as calls
from maskattn._api import dispatch, explain
from maskattn._api.options import Options, StoredKV
from maskattn._problem import subproblems
from maskattn._problem.coordinates import TokenRuns

HEADS, HEAD_SIZE = 16, 128
LONGEST = 2**20
SCALING_SLACK = 1.05
"""How far `n` times the memory of one of `n` devices may exceed the same figure for two."""
IMBALANCE = 0.05
"""How much more work than the idlest device the busiest may have, in the zigzag order."""

type Split = Literal["batch", "heads", "sequence", "zigzag"]

_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


class Collective(NamedTuple):
    """One operation between devices, with the dtype and size of the largest array in its type."""

    kind: str
    dtype: str
    size: int


def collectives(hlo: str) -> list[Collective]:
    """The collectives in a compiled program's text."""
    found = []
    for result, kind in _COLLECTIVE.findall(hlo):
        arrays = [
            (math.prod(int(n) for n in shape.split(",") if n), dtype)
            for dtype, shape in re.findall(r"(\w+)\[([\d,]*)\]", result)
        ]
        size, dtype = max(arrays)
        found.append(Collective(kind, dtype, size))
    return found


def compile_gradient(
    split: Split,
    devices: int,
    tokens: int,
    batch: int = 1,
    axis_type: AxisType = AxisType.Explicit,
) -> offline.Report:
    """Both passes of causal attention in bfloat16, compiled for that many H100s."""
    mesh = Mesh(np.array(offline.devices("h100", devices)), ("x",), (axis_type,))
    spec = {"batch": jax.P("x"), "heads": jax.P(None, None, "x")}.get(split, jax.P(None, "x"))
    attend: Any = functools.partial(maskattn.dot_product_attention, is_causal=True)
    if split == "zigzag":
        ring = functools.partial(
            maskattn.ring_attention, is_causal=True, axis_name="x", order="zigzag"
        )
        attend = jax.shard_map(ring, in_specs=spec, out_specs=spec)

    def both_passes(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
        output, backward = jax.vjp(attend, query, key, value)
        return output, backward(cotangent)

    shape = batch, tokens, HEADS, HEAD_SIZE
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    return offline.compile_for("h100", both_passes, x, x, x, x, mesh=mesh)


def causal_tiles(devices: int, tokens: int, balanced: bool) -> np.ndarray:
    """`[device, step]`: the tiles that the sm90 forward kernel visits for one head."""
    length = tokens // devices

    @jax.jit
    def count(device: jax.Array, source: jax.Array) -> jax.Array:
        x = jnp.zeros((1, length, HEADS, HEAD_SIZE), jnp.bfloat16)
        call = calls.check(x, StoredKV(x, x), Options(is_causal=True))
        kernels = dispatch.select(call, maskattn.Pallas("sm90", interpret=True)).unwrapped
        assert kernels is not None
        runs = (TokenRuns.of(i, devices, length, balanced) for i in (device, source))
        block = subproblems.at_tokens(call.compile(), *runs)
        return jnp.count_nonzero(explain.tile_kinds(block.tiled(kernels.grid(block))))

    return np.array([[count(i, (i - n) % devices) for n in range(devices)] for i in range(devices)])


def _gib(report: offline.Report) -> float:
    return report.memory.total_bytes / 2**30


def _check_scaling(tokens: int) -> dict[str, bool]:
    print(f"GiB per device, both passes, 8 x {tokens} x {HEADS} x {HEAD_SIZE}, bfloat16, causal")
    print(f"{'split':10}{'n = 2':>8}{'n = 4':>8}{'n = 8':>8}  collectives")
    met = {}
    splits: tuple[Split, ...] = "sequence", "heads"
    for split in splits:
        reports = {n: compile_gradient(split, n, tokens, batch=8) for n in (2, 4, 8)}
        kinds = sorted({c.kind for report in reports.values() for c in collectives(report.hlo)})
        sizes = "".join(f"{_gib(report):8.2f}" for report in reports.values())
        print(f"{split:10}{sizes}  {', '.join(kinds) or 'none'}", flush=True)
        excess = max(n * _gib(report) for n, report in reports.items()) / (2 * _gib(reports[2]))
        name = f"memory over 1/n scaling, by {split}: {excess:.2f}, target <= {SCALING_SLACK}"
        met[name] = excess <= SCALING_SLACK
    return met


def _check_longest() -> bool:
    limit, met = offline.TARGETS["h100"].memory_gib, True
    print(f"\nBoth passes at 1 x {LONGEST} x {HEADS} x {HEAD_SIZE} on 8 devices of {limit} GiB")
    splits: tuple[Split, ...] = "sequence", "zigzag"
    for split in splits:
        report = compile_gradient(split, 8, LONGEST)
        scratch = report.memory.temp_bytes / 2**30
        print(
            f"{split:10}{_gib(report):8.2f} GiB per device, {scratch:.2f} of it scratch", flush=True
        )
        met &= _gib(report) <= limit
    return met


def _check_balance(tokens: int) -> bool:
    print(f"\nCausal tiles per device and head, forward, {tokens} tokens")
    print(f"{'order':12}{'n':>2}{'fewest':>10}{'most':>10}{'in lockstep':>13}")
    met = True
    for balanced in False, True:
        for n in 2, 4, 8:
            tiles = causal_tiles(n, tokens, balanced)
            fewest, most, lockstep = tiles.sum(1).min(), tiles.sum(1).max(), tiles.max(0).sum()
            order = "zigzag" if balanced else "contiguous"
            print(f"{order:12}{n:2}{fewest:10}{most:10}{lockstep:13}")
            met &= not balanced or most <= (1 + IMBALANCE) * fewest
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--tokens", type=int, default=65536, help="a multiple of 16")
    tokens = parser.parse_args().tokens
    jax.config.update("jax_platforms", "cpu")
    if tokens <= 0 or tokens % 16:
        parser.error(f"--tokens must be a positive multiple of 16, got {tokens}")
    if reason := offline.unavailable_reason():
        parser.error(reason)
    print(f"Compiled for H100s with JAX {jax.__version__}, not run.\n")
    targets = {
        **_check_scaling(tokens),
        f"{LONGEST} tokens fit": _check_longest(),
        f"zigzag tiles differ by at most {IMBALANCE:.0%}": _check_balance(tokens),
    }
    print()
    for name, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {name}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
