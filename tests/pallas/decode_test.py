"""How the decoding kernels divide their work, what they read, and whose bits they keep."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline, skipping
from maskattn import Pallas
from maskattn._base import compat
from maskattn.pallas import gpu, interpreter
from maskattn.pallas.kernels import splits
from tests import kernel_variants
from tests.serving_steps import Step

SM90 = Pallas("sm90", interpret=True)


def tiles_by_block(step, multiprocessors):
    """How many tiles of keys each block of the decoding kernel reads, with the results checked."""
    found, end_block = [0], interpreter.GlobalMemory.end_block

    def record(buffer, block):
        if buffer.name == "inputs.key.data":
            found.append(buffer.bytes_read // (64 * step.head_size * 2))
        end_block(buffer, block)

    with (
        mock.patch.object(compat, "device_sm_count", lambda: multiprocessors),
        mock.patch.object(interpreter.GlobalMemory, "end_block", record),
    ):
        arguments, inputs = step.build()
        attend = functools.partial(maskattn.paged_attention, return_residual=True)
        step.check_results(jax.jit(lambda x: attend(**x, implementation=SM90))(arguments), inputs)
    return [int(n) for n in np.diff(found) if n]


class DivisionTest(parameterized.TestCase):
    @pytest.mark.long
    def test_a_long_sequence_gets_the_blocks_that_short_ones_do_not_need(self):
        step = Step((64, 2048, 0, 100), None, page_size=64)
        self.assertEqual(tiles_by_block(step, 6), [1, 3, 3, 3, 3, 4, 3, 3, 3, 3, 4, 2])

    @pytest.mark.long
    def test_so_it_does_in_a_batch_whose_tiles_xla_adds_up(self):
        step = Step((64,) * 9 + (4096,) + (0, 10) * 4, None, page_size=64)
        self.assertGreater(len(step.lengths), splits._SUMMED_IN_KERNEL)
        self.assertEqual(tiles_by_block(step, 1), [1] * 9 + [10, 11, 11] * 2 + [1] * 4)

    @parameterized.parameters(17, 2048, 2049)
    def test_the_running_sum_of_tiles(self, entries):
        tiles = np.random.default_rng(0).integers(0, 99, entries, np.int32)
        budget = splits.SplitBudget(entries, max_splits=8, target_splits=33)
        found = jax.jit(lambda x: budget.running_sum((entries,), lambda at: x[at]))(tiles)
        np.testing.assert_array_equal(found, np.cumsum([0, *tiles]))

    def test_a_large_batch_of_short_sequences_is_not_split(self):
        most = lambda entries: (
            splits.SplitBudget.filling(entries, 16, 33, is_ragged=True).max_splits
        )
        self.assertEqual((most(8), most(1024)), (8, 1))

    def test_the_card_that_is_there_says_how_many_multiprocessors_it_has(self):
        self.assertEqual(gpu.Gpu.named("sm120").sm_count, compat.device_sm_count() or 188)
        offline.skip_unless_available()
        with jax.default_device(offline.devices("rtx5090")[0]):
            self.assertEqual(gpu.Gpu.named("sm120").sm_count, 170)

    @pytest.mark.long
    def test_a_cache_skips_its_left_padding_and_hides_its_holes(self):
        key, value = np.random.default_rng(0).standard_normal((2, 2, 600, 1, 64), np.float32)
        valid = np.arange(600) >= np.array([[330], [0]])
        valid[1, 100:300:3] = False
        query = key[:, -1:].repeat(2, 2)

        @functools.partial(jax.jit, static_argnums=0)
        def attend(implementation, query, key, value, valid):
            cache = maskattn.KVCache.create(2, 1024, 1, 64).append(key, value, valid=valid)
            nan = lambda x: jnp.where(cache.valid[..., None, None], x, jnp.nan)
            cache = dataclasses.replace(cache, key=nan(cache.key), value=nan(cache.value))
            return cache.attend(query, implementation=implementation, scale=1 / 64)

        with interpreter.count_reads() as launches:
            found = attend(SM90, query, key, value, valid)
        np.testing.assert_allclose(found, attend("reference", query, key, value, valid), atol=1e-5)
        self.assertEqual(skipping.bytes_read(launches, "key"), (5 + 10) * 64 * 64 * 4)


class FailureTest(parameterized.TestCase):
    @parameterized.parameters("xla", SM90)
    @pytest.mark.long
    def test_an_overflowed_sequence_gives_nan_and_takes_no_gradient(self, implementation):
        x = np.random.default_rng(0).standard_normal((2, 256, 1, 16), np.float32)

        def attend(query):
            cache = maskattn.KVCache.create(2, 256, 1, 16).append(x, x).truncate(np.array([9, 256]))
            cache = cache.append(query, query)
            return cache.attend(query, implementation=implementation, return_residual=True)

        for found in jax.jit(attend)(x[:, :1]):
            self.assertTrue(np.isfinite(found[0]).all() and np.isnan(found[1]).all())
        gradient = jax.jit(jax.grad(lambda query: attend(query)[0][0].sum()))(x[:, :1])
        self.assertTrue(np.isfinite(gradient[0]).all() and gradient[0].any())
        np.testing.assert_array_equal(gradient[1], 0)


class BatchInvarianceTest(parameterized.TestCase):
    def check(self, variant, step, batches):
        """Sequence 0 gives the same bits in batches of these sequences, in this order."""
        arguments, inputs = step.build()
        implementation, bits = variant.implementation(reproducible=True), set()
        step.check_results(step.attend(implementation, arguments), inputs)
        for batch in map(np.array, batches):
            lengths, rows = arguments["lengths"][batch], step.rows[batch]
            table = arguments["page_table"][batch, : lengths.max() // step.page_size + 1]
            own = dict(lengths=lengths, page_table=table, query=arguments["query"][batch])
            if step.counts:
                starts = np.cumsum([0, *(rows >= 0).sum(1)])
                own |= dict(query=arguments["query"][rows[rows >= 0]], query_starts=starts)
            row = starts[batch.argmin()] if step.counts else batch.argmin()
            results = step.attend(implementation, arguments | own)
            bits.add(b"".join(np.asarray(x[row]).tobytes() for x in results))
        self.assertLen(bits, 1)

    @pytest.mark.gpu
    @pytest.mark.long
    def test_in_a_ragged_step(self):
        step = Step((1700, 2500, 30), (1, 1, 20), page_size=64)
        self.check(kernel_variants.SM90, step, [[0], [1, 2, 0]])

    @parameterized.parameters(
        (kernel_variants.MMA_CP_ASYNC, Step((1700, 2500, 30), None, page_size=64)),
        (kernel_variants.MMA_TMA, Step((1100, 2500, 30), None, page_size=64, dtype="float32")),
        (kernel_variants.SM90, Step((1700, 2500, 30), None, page_size=64, latent=32)),
    )
    @pytest.mark.slow
    def test_in_batches_of_every_size(self, variant, step):
        self.check(variant, step, [[0], [1, 0], [2] * 20 + [0, 1]])


def int8_attention(config, query, key, value):
    """The kernels and the reference, on a cache that stores int8."""
    scales = dict(key_scale=2**-6, value_scale=0.25)
    cache = maskattn.KVCache.create(*key.shape, dtype=jnp.int8, **scales).append(key, value)
    return [cache.truncate(250).attend(query, implementation=x) for x in (config, "reference")]


def compile_int8(target, *arrays):
    return offline.compile_for(target, lambda *x: int8_attention(Pallas(), *x)[0], *arrays)


class Int8Test(parameterized.TestCase):
    def check(self, target, dtype, size):
        rng = np.random.default_rng(0)
        key, value = rng.integers(-128, 128, (2, 1, 256, 1, size), np.int8)
        query = (rng.standard_normal((1, 1, 2, size))).astype(jnp.dtype(dtype))
        config = Pallas(offline.TARGETS[target].arch, interpret=True)
        found = jax.jit(functools.partial(int8_attention, config))(query, key, value)
        got, wanted = np.float32(found)
        np.testing.assert_allclose(got, wanted, atol=2**-7 * np.abs(wanted).max())
        offline.skip_unless_available()
        kernel = offline.run(target, compile_int8, target, query, key, value).kernel("decode")
        self.assertRegex(kernel.sass, r"LDS\.64")

    @pytest.mark.long
    def test_an_a100_widens_it_with_wide_loads(self):
        self.check("a100", "bfloat16", 128)

    @parameterized.parameters(
        ("h100", "float16", 64),
        ("h100", "bfloat16", 256),
        ("rtx5090", "float32", 96),
        ("rtx3090", "bfloat16", 32),
    )
    @pytest.mark.slow
    def test_so_do_other_cards(self, target, dtype, size):
        self.check(target, dtype, size)


if __name__ == "__main__":
    absltest.main()
