"""Times one decoding step of the NNX layer beside Flax's, with a cache that is mostly empty.

    python -m benchmarks.cache_step
    python -m benchmarks.cache_step --compile-for h100 --dtype bfloat16

Both layers have the same weights and tokens, and both steps are compiled with the cache donated.
It checks that their outputs agree, and on a CPU exits with 1 if the target is missed.
`--compile-for` needs no GPU: it runs nothing, and reports the memory of maskattn's step.
"""

import argparse
import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import maskattn
from benchmarks import offline

TARGET = 5.0
"""How many times as fast as Flax's a step must be on a CPU, with the default shapes."""

_TIMED = 32  # A time is the median of this many steps, centred on `live` tokens.
_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Shape:
    """Flax's cache has no `cache_dtype` or `window`, so those are for compiling only."""

    batch: int = 4
    heads: int = 8
    kv_heads: int = 8
    head_dim: int = 64
    capacity: int = 8192
    live: int = 256
    dtype: str = "float32"
    cache_dtype: str = ""
    window: int = 0

    @property
    def token(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, 1, self.heads * self.head_dim), self.dtype)


def _make_layer(layer_class: type[nnx.MultiHeadAttention], shape: Shape) -> nnx.Module:
    features, dtype = shape.token.shape[-1], shape.token.dtype
    settings: dict[str, Any] = dict(num_kv_heads=shape.kv_heads, dtype=dtype, param_dtype=dtype)
    layer = layer_class(shape.heads, features, decode=True, rngs=nnx.Rngs(0), **settings)
    rolling = dict(window=shape.window) if shape.window else {}
    cache_dtype = jnp.dtype(shape.cache_dtype or dtype)
    layer.init_cache((shape.batch, shape.capacity, features), cache_dtype, **rolling)
    return layer


def _as_function(layer: nnx.Module) -> tuple[Callable[..., Any], list[Any], list[Any]]:
    """`step(cache, weights, x)` and its first two arguments.

    They are flat lists, so that the time is the step's rather than that of flattening NNX's state.
    """
    graph, *states = nnx.split(layer, nnx.Cache, ...)
    cache, cache_tree = jax.tree.flatten(states[0])
    weights, weight_tree = jax.tree.flatten(states[1])

    def step(cache: list[Any], weights: list[Any], x: jax.Array) -> tuple[jax.Array, list[Any]]:
        layer: Any = nnx.merge(
            graph, *map(jax.tree.unflatten, (cache_tree, weight_tree), (cache, weights))
        )
        return layer(x), jax.tree.leaves(nnx.state(layer, nnx.Cache))

    return step, cache, weights


def _key_value_bytes(cache: list[Any]) -> int:
    return sum(x.size * x.dtype.itemsize for x in cache if x.ndim == 4)


def compile_step(target: str, shape: Shape) -> tuple[offline.Report, int]:
    """maskattn's step for a GPU, and the size of its keys and values. For `offline.run`."""
    layer = nnx.eval_shape(lambda: _make_layer(maskattn.MultiHeadAttention, shape))
    step, cache, weights = _as_function(layer)
    report = offline.compile_for(target, step, cache, weights, shape.token, donate_argnums=0)
    return report, _key_value_bytes(cache)


def _time(name: str, layer: nnx.Module, tokens: list[jax.Array]) -> tuple[np.ndarray, float]:
    """Prints a row of the table, and returns every step's output and the seconds for one."""
    step, cache, weights = _as_function(layer)
    compiled = jax.jit(step, donate_argnums=0).lower(cache, weights, tokens[0]).compile()
    outputs, seconds = [], []
    for token in tokens:
        start = time.perf_counter()
        output, cache = compiled(cache, weights, token)
        outputs.append(output.block_until_ready())
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds[-_TIMED:])
    memory: Any = compiled.memory_analysis()
    held, scratch = _key_value_bytes(cache) / _MIB, memory.temp_size_in_bytes / _MIB
    print(f"{name:<10}{median * 1e3:>12.3f}{held:>14.1f}{scratch:>16.2f}")
    return np.array(outputs, np.float32), median


def _compare(shape: Shape) -> int:
    size = (shape.live + _TIMED // 2, *shape.token.shape)
    tokens = [jnp.asarray(x, shape.dtype) for x in np.random.default_rng(0).normal(size=size)]
    print(f"{shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'layer':<10}{'step (ms)':>12}{'cache (MiB)':>14}{'scratch (MiB)':>16}")
    expected, theirs = _time("flax", _make_layer(nnx.MultiHeadAttention, shape), tokens)
    outputs, ours = _time("maskattn", _make_layer(maskattn.MultiHeadAttention, shape), tokens)

    on_cpu = jax.default_backend() == "cpu"
    tolerance = 1e-4 if on_cpu and shape.dtype == "float32" else 5e-2
    np.testing.assert_allclose(outputs, expected, atol=tolerance, equal_nan=False)
    print(f"The outputs agree. maskattn's step is {theirs / ours:.1f} times as fast.")
    if not on_cpu or shape != Shape():
        return 0
    is_met = theirs / ours >= TARGET
    print(f"target >= {TARGET:g}: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile-for", choices=tuple(offline.TARGETS))
    for field in dataclasses.fields(Shape):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default)
    arguments = vars(parser.parse_args())
    target, shape = arguments.pop("compile_for"), Shape(**arguments)
    if target is not None:
        report, cache_bytes = compile_step(target, shape)
        print(f"{shape}\n{report.describe()}")
        held, in_place = cache_bytes / _MIB, report.memory.alias_bytes / _MIB
        print(f"The cache holds {held:.1f} MiB, and {in_place:.1f} MiB are updated in place.")
        return 0
    if shape.cache_dtype or shape.window:
        parser.error("--cache-dtype and --window need --compile-for, since Flax has neither")
    if not _TIMED // 2 <= shape.live <= shape.capacity - _TIMED // 2:
        parser.error(f"--live must be from {_TIMED // 2} to {shape.capacity - _TIMED // 2}")
    return _compare(shape)


if __name__ == "__main__":
    sys.exit(main())
