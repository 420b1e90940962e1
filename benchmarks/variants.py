"""Score functions, relative tables, function masks, blocks and forward mode."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from benchmarks import cases, machine_code, offline, peers, skipping
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock
from maskattn import masks, scores
from maskattn._processes import jobs
from maskattn.pallas import interpreter

_LONG = 1, 65536, 16, 64
_BLOCK, _DENSITY = 128, 0.1
_H100 = maskattn.Pallas("sm90")
BLOCKS_SHAPE = 1, 32768, 16, 128
BLOCKS_SPEEDUP = Target(">=", 7)


def _forgetting(score: Any, i: Any, j: Any, at_query: Any, at_key: Any) -> Any:
    return score + at_query - at_key


def _alibi(score: Any, i: Any, j: Any, slope: Any) -> Any:
    return score - slope * jnp.abs(i - j)


def _neighbours(i: Any, j: Any) -> Any:
    return (jnp.abs(i // 256 - j // 256) <= 3) & (jnp.abs(i % 256 - j % 256) <= 3)


# Each makes a call's keywords from one array.
_VARIANTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "scores.elementwise": lambda x: dict(score=scores.elementwise(_forgetting, x.mT, x)),
    "scores.relative": lambda x: dict(score=scores.relative(x, left=128)),
    "masks.elementwise": lambda _: dict(mask=masks.elementwise(_neighbours)),
    "masks.blocks": lambda x: dict(mask=masks.blocks(x > 0, size=_BLOCK)),
    "ALiBi": lambda x: dict(alibi_slopes=x),
    "ALiBi as a function": lambda x: dict(score=scores.elementwise(_alibi, x[:, None, None])),
    "soft cap": lambda _: dict(softcap=30.0),
    "soft cap as a function": lambda _: dict(
        score=scores.elementwise(lambda score, i, j: 30 * jnp.tanh(score / 30))
    ),
    "jvp": lambda _: {},
}
_LONG_ARRAYS = {
    "scores.elementwise": (16, 1, 65536),
    "scores.relative": (16, 257),
    "masks.elementwise": (),
    "masks.blocks": (16, 512, 512),
    "jvp": (),
}


def _derivative(name: str, trains_array: bool, q: Any, k: Any, v: Any, array: Any, d: Any) -> Any:
    def attend(q: Any, k: Any, v: Any, array: Any = array) -> jax.Array:
        keywords: Any = dict(_VARIANTS[name](array), is_causal=True, implementation=_H100)
        return maskattn.dot_product_attention(q, k, v, **keywords)

    if name == "jvp":
        return jax.jvp(attend, (q, k, v), tuple(d))
    return jax.vjp(attend, q, k, v, *[array] * trains_array)[1](d[0])


def _compile(name: str, shape: tuple[int, ...], array: tuple[int, ...], trains: bool) -> Any:
    x, own = jax.ShapeDtypeStruct(shape, jnp.bfloat16), jax.ShapeDtypeStruct(array, jnp.float32)
    fn = functools.partial(_derivative, name, trains)
    return offline.compile_in_worker("h100", fn, x, x, x, own, (x, x, x))


def scratch() -> Iterator[list[Figure]]:
    figure = functools.partial(Figure, "compiled", f"h100, {cases.Case('causal', _LONG)}")
    for name, array in _LONG_ARRAYS.items():
        report = _compile(name, _LONG, array, trains=True)
        label = "jvp's scratch" if name == "jvp" else f"gradient's scratch, {name}"
        note = f"{' + '.join(str(kernel.spill_bytes) for kernel in report.kernels)} B spilled"
        yield [figure(label, report.memory.temp_bytes / 2**20, "MiB", Target("<=", 1024), note)]


def main_loops() -> Iterator[list[Figure]]:
    """Two built-in terms, beside the same written as functions."""
    for size in 128, 64:
        case = cases.Case.standard("causal", head_size=size)
        figure = functools.partial(Figure, "compiled", f"h100, {case}")
        for name in "ALiBi", "soft cap":
            built_in, written = (
                machine_code.by_pass(_compile(x, case.shape, case.shape[2:3], trains=False))
                for x in (name, f"{name} as a function")
            )
            for which, kernels in written.items():
                ours, theirs = map(machine_code.per_score, (kernels, built_in[which]))
                spills = [sum(k.spill_bytes for k in x) for x in (kernels, built_in[which])]
                label, note = f"{name} as a function, {which}", f"{ours:.2f} over {theirs:.2f}"
                yield [
                    figure(f"{label} loop", ours / theirs, "x", Target("<=", 1.1), note),
                    figure(
                        f"{label} spills", spills[0], "B", Target("==", 0), f"{spills[1]} built in"
                    ),
                ]


def _chosen_blocks(heads: int, length: int) -> np.ndarray:
    """A tenth of each row of blocks, at random."""
    count = length // _BLOCK
    ranks = np.random.default_rng(0).random((heads, count, count)).argsort(-1)
    return ranks < round(count * _DENSITY)


def block_reads(length: int = 1280) -> Iterator[list[Figure]]:
    shape, chosen = (1, length, 2, 64), _chosen_blocks(2, length)
    q, k, v, cotangent = cases.normal(4, shape, "bfloat16")
    ours = cases.ours(maskattn.Pallas("sm90", interpret=True))
    call = peers.bind(ours.both_passes, q, k, v, masks.blocks(chosen, size=_BLOCK), cotangent)
    with interpreter.count_reads() as launches:
        call()
    figure = functools.partial(Figure, "interpreted", f"sm90, {cases.Case('masks.blocks', shape)}")
    needed, note = int(chosen.sum()) * _BLOCK * shape[-1] * 2, f"{chosen.sum()} of {chosen.size}"
    for name, operand in ("forward", "value"), ("backward", "query"):
        loaded = skipping.bytes_read([x for x in launches if name in x.name], operand)
        yield [
            figure(f"{name} tiles loaded over chosen", loaded / needed, "x", Target("==", 1), note)
        ]


def block_speed(
    clock: Clock, implementation: Any, shape: tuple[int, int, int, int] = BLOCKS_SHAPE
) -> Iterator[list[Figure]]:
    """The dense reference would not fit, so the last head is checked against "xla"."""
    *inputs, cotangent = cases.normal(4, shape, "bfloat16")
    chosen, ours = jnp.asarray(_chosen_blocks(shape[2], shape[1])), cases.ours(implementation)
    calls = {}
    for name, mask in ("blocks", masks.blocks(chosen, size=_BLOCK)), ("no mask", None):
        calls[f"{name} forward"] = peers.bind(ours.attend, *inputs, mask)
        calls[f"{name} gradient"] = peers.bind(ours.both_passes, *inputs, mask, cotangent)
    *last, last_cotangent = (x[:, :, -1:] for x in (*inputs, cotangent))
    last_mask = masks.blocks(chosen[-1], size=_BLOCK)
    wanted = peers.bind(cases.ours("xla").both_passes, *last, last_mask, last_cotangent)
    jobs.wait_for_turn()
    for name, got, x in zip(("dQ", "dK", "dV"), calls["blocks gradient"](), wanted(), strict=True):
        cases.require_close(name, got[:, :, -1:], x, got.dtype)
    label = str(cases.Case("a tenth of the blocks", shape))
    times, figures = clock.measure(label, calls), clock.notes(label)
    for name in "forward", "gradient":
        sparse, dense = (times[f"{x} {name}"].seconds for x in ("blocks", "no mask"))
        note, target = f"{sparse * 1e3:.4g} ms against {dense * 1e3:.4g}", BLOCKS_SPEEDUP
        figures.append(
            Figure(
                clock.basis, label, f"{name} speed over no mask", dense / sparse, "x", target, note
            )
        )
    yield figures
