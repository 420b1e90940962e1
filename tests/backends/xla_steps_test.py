"""The blockwise path is right for any step size, and its steps hold what they should."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn._backends import xla_steps
from tests import calls, oracle
from tests import conformance_cases as cases
from tests import mask_twins as twins

_MIB = 2**20
# Each batch entry and head has a mask of its own, and no axis is a whole number of tiles.
_UNEVEN = cases.Case(
    70,
    150,
    (4,),
    N=4,
    K=2,
    Dk=8,
    dtype=cases.F32,
    mask=lambda rng: twins.dense(
        (rng.random((4, 4, 3, 5)) < 0.7).repeat(32, 2).repeat(32, 3)[..., :70, :150]
    ),
    bias=(4, 1, 70, 150),
    learned=("scale", "sinks"),
)
_SHARED = _UNEVEN.but(mask=lambda _: twins.causal(), data=dict(query_offset=-3))
_ONE_ROW = _UNEVEN.but(
    T=3, bias=None, learned=("scale",), mask=lambda _: twins.lengths(key=[150, 0, 33, 64])
)
_HALF_SHARED_BIAS = _SHARED.but(batch=(2, 2), bias=(2, 1, 1, 70, 150))


def _problem(query, key, **options):
    """Only its shapes are used."""
    query, key = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (query, key))
    return jax.eval_shape(lambda q, k: calls.check(q, k, k, **options).compile(), query, key)


def _scratch(fn, *args):
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def _step(query, cache):
    return cache.attend(query, implementation="xla")


class StepsTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("joined_heads", _UNEVEN, 2),
        ("joined_batches", _UNEVEN, 8),
        ("part_of_a_group", _SHARED.but(K=1), 2),
        ("part_of_the_batch", _SHARED, 8),
        ("one_row", _ONE_ROW, 8),
        ("bias_that_neighbours_share", _HALF_SHARED_BIAS, 8),
    )
    @pytest.mark.optimised
    @pytest.mark.long
    def test_any_box_gives_the_oracles_result(self, case, tiles_a_step):
        steps = xla_steps.StepSizes(
            (32, 32), 32, elements=tiles_a_step, mixes_masks=True, pins_layout=True
        )
        draws = [case.inputs(seed) for seed in range(4)]
        run = jax.jit(functools.partial(oracle.both_passes, "xla", tuple(draws[0].options.items())))
        with (
            mock.patch.multiple(xla_steps, CPU=steps, ACCELERATOR=steps),
            mock.patch.object(xla_steps.StepSizes, "_room", return_value=tiles_a_step) as room,
        ):
            poisoned = [inputs.poisoned() for inputs in draws]
            results = [run(x.arrays, x.data, x.cotangents) for x in poisoned]
        room.assert_called()
        for inputs, found, pooled in zip(draws, results, oracle.expect_pooled(draws, case.learned)):
            oracle.with_lse_roundings(inputs, pooled, "scale").check(found)

    @pytest.mark.optimised
    def test_float32_gradients_of_a_shared_key_head_over_many_draws(self):
        """dK and dV keep rule 7 here. dQ gets the roundings that the contract adds for float32."""
        case = cases.Case(16, 16, (4,), N=4, Dk=8, dtype=cases.F32, lse=False)
        case = case.but(options=dict(is_causal=True))
        for seed in range(150):
            inputs = case.inputs(seed)
            expected = oracle.with_lse_roundings(inputs, oracle.expect(inputs))
            expected.check(oracle.run("xla", inputs), f"Seed {seed}.")

    def test_accelerator_steps_are_large_whatever_the_mask(self):
        steps, lengths = xla_steps.ACCELERATOR, np.arange(8)
        for query, key, options in [
            ((8, 4096, 16, 64), (8, 4096, 16, 64), dict(key_value_seq_lengths=lengths)),
            ((8, 1, 32, 128), (8, 32768, 8, 128), dict(key_value_seq_lengths=lengths)),
            ((1, 16384, 1, 64), (1, 16384, 1, 64), dict(is_causal=True)),
        ]:
            problem = _problem(query, key, **options)
            grid = steps.grid(problem)
            batch, heads = steps.box(problem, problem.batch, grid)
            held = batch * heads * grid.key_tile * (grid.query_tile + 2 * key[3] // problem.group)
            self.assertBetween(held, steps.elements // 4, steps.elements)

    def test_cpu_steps_keep_different_masks_apart(self):
        problem = _problem((4, 1, 2, 8), (4, 1024, 2, 8), key_value_seq_lengths=np.arange(4))
        self.assertEqual(
            xla_steps.CPU.box(problem, problem.batch, xla_steps.CPU.grid(problem)), (1, 2)
        )

    @parameterized.parameters((2, 197, 197), (1, 500, 500), (4, 1, 128))
    @pytest.mark.optimised
    def test_one_tile_has_no_loop_no_padding_and_no_recomputation(self, batch, queries, keys):
        attend = functools.partial(
            maskattn.dot_product_attention, is_causal=True, query_offset=0, implementation="xla"
        )
        q, k = (jax.ShapeDtypeStruct((batch, n, 2, 16), jnp.float32) for n in (queries, keys))
        loss = lambda *qkv: (attend(*qkv) ** 2).sum()
        text = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(q, k, k).compile().as_text()
        self.assertNotRegex(text, r" (while|pad)\(")
        if jax.default_backend() == "cpu":  # A GPU repeats an exponential in each fusion.
            self.assertEqual(text.count(" exponential("), 1)

    def test_scratch_does_not_grow_with_the_batch(self):
        attend = functools.partial(maskattn.dot_product_attention, implementation="xla")
        small, large = (
            _scratch(attend, *[jax.ShapeDtypeStruct((batch, 256, 16, 8), jnp.float32)] * 3)
            for batch in (64, 256)
        )
        self.assertLess(large, 1.5 * small)

    @parameterized.parameters((jnp.float32, 99_999), (jnp.float8_e4m3fn, 2**17))
    @pytest.mark.long
    def test_short_query_copies_no_cache(self, dtype, keys):
        query = jax.ShapeDtypeStruct((1, 1, 8, 64), jnp.float32)
        if dtype == jnp.float32:
            cache = jax.ShapeDtypeStruct((1, keys, 8, 64), dtype)
            step = lambda q, x: maskattn.dot_product_attention(q, x, x, implementation="xla")
        else:
            cache = jax.eval_shape(lambda: maskattn.KVCache.create(1, keys, 8, 64, dtype=dtype))
            step = _step
        self.assertLess(_scratch(step, query, cache), 48 * _MIB)

    @pytest.mark.long
    def test_short_query_copies_no_cache_on_a_gpu(self):
        offline.skip_unless_available()
        query = jax.ShapeDtypeStruct((8, 1, 32, 128), jnp.float32)
        cache = jax.eval_shape(lambda: maskattn.KVCache.create(8, 2**16, 8, 128))
        memory = offline.compile_in_worker("a100", _step, query, cache).memory
        self.assertLess(memory.temp_bytes, memory.argument_bytes / 16)


if __name__ == "__main__":
    absltest.main()
