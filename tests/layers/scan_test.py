"""The manual's recipe for layers under `scan`: its results, and that a step copies no cache."""

import functools
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest
from flax import nnx

import maskattn
from benchmarks import offline
from tests.layers_harness import normal

LAYERS, PAGE_SIZE = 3, 64
_MANUAL = pathlib.Path(__file__).parents[2] / "docs/serving.md"


def recipe(graph):
    """`scanned_step`, as the manual has it."""
    source = re.search(r"^def scanned_step.*?\n\n\n", _MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    names = dict(jax=jax, jnp=jnp, nnx=nnx, maskattn=maskattn, graph=graph, LAYERS=LAYERS)
    exec(source[0], names)
    return names["scanned_step"]


def stack(heads, features, capacity=None, **settings):
    def make(key):
        rngs = nnx.Rngs(key)
        layer = maskattn.MultiHeadAttention(heads, features, num_kv_heads=2, rngs=rngs, **settings)
        if capacity is not None:
            layer.init_cache((4, capacity, features), layer.param_dtype)
        return layer

    return nnx.vmap(make)(jax.random.split(jax.random.key(0), LAYERS))


def sliced_step(graph, stacked, caches, x):
    """What the recipe avoids: a scan over layers that each hold a cache."""

    def block(x, state):
        layer = nnx.merge(graph, *state)
        return x + layer(x, decode=True), nnx.state(layer, nnx.Cache)

    return jax.lax.scan(block, x, (stacked, caches))


def steps(dtype, capacity=8192):
    """Both steps and their arguments, for 4 sequences, and the bytes of one layer's keys."""
    shape, pages = jax.ShapeDtypeStruct, capacity // PAGE_SIZE
    make = functools.partial(stack, 4, 512, param_dtype=dtype)
    x, pool = shape((4, 1, 512), dtype), shape((LAYERS * 4 * pages, PAGE_SIZE, 2, 128), dtype)
    graph, stacked = nnx.split(nnx.eval_shape(make))
    paged = (
        recipe(graph),
        stacked,
        [pool, pool],
        shape((4, pages), "int32"),
        shape((4,), "int32"),
        x,
    )
    graph, caches, stacked = nnx.split(nnx.eval_shape(lambda: make(capacity)), nnx.Cache, ...)
    sliced = functools.partial(sliced_step, graph), stacked, caches, x
    return paged, sliced, pool.size * pool.dtype.itemsize // LAYERS


def compile_for_h100():
    *both, key_bytes = steps(jnp.bfloat16)
    return *(offline.compile_for("h100", *step, donate_argnums=1) for step in both), key_bytes


class ScanTest(absltest.TestCase):
    @pytest.mark.long
    def test_a_prefill_and_a_step_equal_one_pass_through_each_layer(self):
        graph, stacked = nnx.split(nnx.jit(lambda: stack(4, 32))())
        step, x = jax.jit(recipe(graph)), normal(0, 2, 6, 32)
        pools, table = [np.full((4 * LAYERS, 4, 2, 8), np.nan, "float32")] * 2, [[3, 0], [1, 2]]
        table, empty = np.array(table), np.zeros(2, np.int32)
        prefill, pools, lengths = step(stacked, pools, table, empty, x[:, :5])
        last, _, after = step(stacked, pools, table, lengths, x[:, 5:])

        @jax.jit
        def one_pass(x):
            block = lambda x, own: (
                x + nnx.merge(graph, own)(x, decode=False, is_causal=True),
                None,
            )
            return jax.lax.scan(block, x, stacked)[0]

        np.testing.assert_allclose(np.concatenate([prefill, last], 1), one_pass(x), atol=2e-5)
        self.assertEqual(after.tolist(), [6, 6])
        table[1, 1] = -1  # A missing page does not become another layer's.
        self.assertEqual(step(stacked, pools, table, lengths, x[:, 5:])[2].tolist(), [6, -1])

    @pytest.mark.long
    @pytest.mark.optimised
    def test_a_step_copies_no_cache(self):
        (step, *arguments), _, key_bytes = steps(jnp.float32)
        memory = jax.jit(step, donate_argnums=1).lower(*arguments).compile().memory_analysis()
        self.assertGreaterEqual(memory.alias_size_in_bytes, 2 * LAYERS * key_bytes)
        self.assertLess(memory.temp_size_in_bytes, key_bytes / 2)

    @pytest.mark.long
    def test_nor_on_an_h100_where_a_scan_over_caches_does(self):
        offline.skip_unless_available()
        paged, sliced, key_bytes = offline.run("h100", compile_for_h100)
        self.assertNotEmpty(paged.kernels)
        self.assertGreaterEqual(paged.memory.alias_bytes, 2 * LAYERS * key_bytes)
        self.assertLess(paged.memory.temp_bytes, key_bytes / 4)
        self.assertGreaterEqual(sliced.memory.temp_bytes, key_bytes)


if __name__ == "__main__":
    absltest.main()
