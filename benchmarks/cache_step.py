"""Times one decoding step of the NNX layer beside Flax's, with a cache that is mostly empty.

    python -m benchmarks.cache_step

Both layers have the same weights and tokens, and both steps are compiled with the cache donated.
It checks that their outputs agree, and on a CPU exits with 1 if the target is missed.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import maskattn

TARGET = 5.0
"""How many times as fast as Flax's a step must be on a CPU, with the default shapes."""


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int = 4
    heads: int = 8
    kv_heads: int = 8
    head_dim: int = 64
    capacity: int = 8192
    live: int = 256
    dtype: str = "float32"


class Decoder:
    """A layer's compiled one-token step, and its cache."""

    def __init__(self, layer_class: type[nnx.MultiHeadAttention], shape: Shape) -> None:
        features, dtype = shape.heads * shape.head_dim, jnp.dtype(shape.dtype)
        layer = layer_class(
            shape.heads,
            features,
            num_kv_heads=shape.kv_heads,
            dtype=dtype,
            param_dtype=dtype,
            decode=True,
            rngs=nnx.Rngs(0),
        )
        layer.init_cache((shape.batch, shape.capacity, features), dtype)
        graph, cache, parameters = nnx.split(layer, nnx.Cache, ...)
        # Flat lists, so that the time is the step's rather than that of flattening NNX's state.
        self._arrays, cache_tree = jax.tree.flatten(cache)
        self._weights, parameter_tree = jax.tree.flatten(parameters)

        @functools.partial(jax.jit, donate_argnames="arrays")
        def step(weights: Any, arrays: Any, x: jax.Array) -> tuple[jax.Array, Any]:
            layer = nnx.merge(
                graph, cache_tree.unflatten(arrays), parameter_tree.unflatten(weights)
            )
            return layer(x), jax.tree.leaves(nnx.state(layer, nnx.Cache))

        token = jax.ShapeDtypeStruct((shape.batch, 1, features), dtype)
        self._step = step.lower(self._weights, self._arrays, token).compile()
        self.cache_bytes = sum(x.nbytes for x in self._arrays)
        memory: Any = self._step.memory_analysis()
        self.scratch_bytes = memory.temp_size_in_bytes

    def decode(self, tokens: list[jax.Array]) -> tuple[np.ndarray, list[float]]:
        """Each step's output, and its wall-clock seconds."""
        outputs, seconds = [], []
        for token in tokens:
            start = time.perf_counter()
            output, self._arrays = self._step(self._weights, self._arrays, token)
            outputs.append(output.block_until_ready())
            seconds.append(time.perf_counter() - start)
        return np.array(outputs, np.float32), seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for field in dataclasses.fields(Shape):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=type(field.default), default=field.default)
    shape = Shape(**vars(parser.parse_args()))
    timed = 32  # The median of this many steps, centred on `live` tokens.
    steps = shape.live + timed // 2
    if not timed <= steps <= shape.capacity:
        parser.error(f"--live must be from {timed // 2} to {shape.capacity - timed // 2}")

    size = (steps, shape.batch, 1, shape.heads * shape.head_dim)
    tokens = [jnp.asarray(x, shape.dtype) for x in np.random.default_rng(0).normal(size=size)]
    print(f"{shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"{'layer':<10}{'step (ms)':>12}{'cache (MiB)':>14}{'scratch (MiB)':>16}")
    outputs, medians = {}, {}
    for name, layer in dict(
        flax=nnx.MultiHeadAttention, maskattn=maskattn.MultiHeadAttention
    ).items():
        decoder = Decoder(layer, shape)
        outputs[name], seconds = decoder.decode(tokens)
        medians[name] = statistics.median(seconds[-timed:])
        memory = f"{decoder.cache_bytes / 2**20:>14.1f}{decoder.scratch_bytes / 2**20:>16.2f}"
        print(f"{name:<10}{medians[name] * 1e3:>12.3f}{memory}")

    on_cpu = jax.default_backend() == "cpu"
    tolerance = 1e-4 if on_cpu and shape.dtype == "float32" else 5e-2
    np.testing.assert_allclose(outputs["maskattn"], outputs["flax"], atol=tolerance)
    speedup = medians["flax"] / medians["maskattn"]
    print(f"The outputs agree. maskattn's step is {speedup:.1f} times as fast.")
    if on_cpu and shape == Shape() and speedup < TARGET:
        print(f"That misses the target of {TARGET:g}.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
