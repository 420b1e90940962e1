"""What second derivatives, chosen rows of the weights and `return_stats` cost."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from benchmarks import offline
from benchmarks.figures import Figure, Target
from benchmarks.timing import Clock

type Loss = Callable[[Any], jax.Array]  # Of Q, K and V.

_LONG, _SHORT, _WEIGHTS = (1, 32768, 4, 64), (1, 2048, 4, 64), (1, 65536, 8, 64)
_MIB = 2**20


def _squares(tree: Any) -> jax.Array:
    return sum((x.astype(jnp.float32) ** 2).sum() for x in jax.tree.leaves(tree))  # type: ignore[return-value]


ORDERS: dict[str, Callable[[Loss], Callable[[Any], Any]]] = {
    "grad of grad": lambda f: jax.grad(lambda x: _squares(jax.grad(f)(x))),
    "jvp of grad": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,))[1],
    "grad of jvp": lambda f: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1]),
}


def _derivative(order: str, attend: Callable[..., Any], *qkv: jax.Array) -> Any:
    return ORDERS[order](lambda x: _squares(attend(*x, is_causal=True)))(qkv)


def _three_rows(query: jax.Array, key: jax.Array) -> jax.Array:
    rows = np.array([0, query.shape[1] // 2, query.shape[1] - 1], np.int32)
    return maskattn.attention_weights(query, key, is_causal=True, rows=rows)


def _compile(name: str) -> offline.Report:
    if name not in ORDERS:
        x = jax.ShapeDtypeStruct(_WEIGHTS, jnp.float32)
        return offline.compile_for("h100", _three_rows, x, x)
    x = jax.ShapeDtypeStruct(_LONG, jnp.float32)
    fn = functools.partial(_derivative, name, maskattn.dot_product_attention)
    return offline.compile_for("h100", fn, x, x, x)


def scratch() -> Iterator[list[Figure]]:
    rows = [(name, _LONG, 2048) for name in ORDERS] + [("three rows of weights", _WEIGHTS, 512)]
    for name, shape, most in rows:
        case = f"h100, causal, float32, {' x '.join(map(str, shape))}"
        size = offline.run("h100", _compile, name).memory.temp_bytes / _MIB
        yield [Figure("compiled", case, f"{name}: scratch", size, "MiB", Target("<=", most))]


def _causal(return_stats: bool, *qkv: jax.Array) -> Any:
    offset = qkv[1].shape[1] - qkv[0].shape[1]
    options: Any = dict(is_causal=True, query_offset=offset, return_stats=return_stats)
    return maskattn.dot_product_attention(*qkv, **options)


def stats() -> Iterator[list[Figure]]:
    """`return_stats=True` beside the same call without it, in prefill and in split-KV decoding."""
    for queries, head_size in (4096, 64), (4096, 128), (1, 128):
        q, kv = ((4, n, heads, head_size) for n, heads in ((queries, 32), (4096, 8)))
        arrays = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in (q, kv, kv)]
        plain, asked = (
            offline.compile_in_worker("h100", functools.partial(_causal, x), *arrays)
            for x in (False, True)
        )
        launches = len(asked.launches) - len(plain.launches)
        longer = max(a - b for a, b in zip(*map(_main_loops, (asked, plain)), strict=True))
        figure = functools.partial(Figure, "compiled", f"h100, {' x '.join(map(str, q))}")
        yield [
            figure("return_stats: more launches", launches, target=Target("<=", 1)),
            figure("return_stats: more main-loop instructions", longer, target=Target("<=", 0)),
        ]


def _main_loops(report: offline.Report) -> list[int]:
    return [loop.instructions for loop in report.attention_kernels[0].softmax_loops]


def speed(clock: Clock) -> Iterator[list[Figure]]:
    case = f"causal, float32, {' x '.join(map(str, _SHORT))}"
    qkv = jax.random.normal(jax.random.key(0), (3, *_SHORT))
    peers = {"maskattn": maskattn.dot_product_attention, "jax.nn": jax.nn.dot_product_attention}
    for order in ORDERS:
        runs = {n: jax.jit(functools.partial(_derivative, order, fn)) for n, fn in peers.items()}  # type: ignore[arg-type]
        times = clock.measure(order, {n: functools.partial(run, *qkv) for n, run in runs.items()})
        ratio = times["jax.nn"].seconds / times["maskattn"].seconds
        yield [
            Figure(clock.basis, case, f"{order}: speed over jax.nn", ratio, "x", Target(">=", 1))
        ]
