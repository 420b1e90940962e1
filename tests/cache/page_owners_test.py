"""No slot of a pool has two owners, while shared prefixes and rings of pages stay valid."""

import collections
import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from maskattn import append_to_pages, masks, paged_attention
from maskattn._cache import page_owners
from tests import sharding_harness


def pool(pages, page_size=16):
    return np.zeros((pages, page_size, 1, 1), np.float32)


def step(pages, table, lengths, values, attend=None, **layout):
    """With Q = K = 0, an output is the mean of the visible `values`. Returns also the new state."""
    v = jnp.asarray(values, jnp.float32)[..., None, None]
    keys, pages, lengths = append_to_pages(0 * pages, pages, table, lengths, 0 * v, v, **layout)
    output = paged_attention(0 * v, keys, pages, table, lengths, **layout, **attend or {})
    return output[..., 0, 0], pages, lengths


def traced(pages, *arrays, **options):
    return jax.jit(functools.partial(step, **options))(pages, *map(np.asarray, arrays))


@contextlib.contextmanager
def patched(**changes):
    jitted = page_owners._read_twice, page_owners._written_twice
    with mock.patch.multiple(page_owners, **changes):
        try:
            [f.clear_cache() for f in jitted]
            yield
        finally:
            [f.clear_cache() for f in jitted]


class OwnersTest(parameterized.TestCase):
    @pytest.mark.long
    def test_two_requests_append_to_a_shared_page(self):
        pages = pool(2)
        pages[:, 0] = 1
        arguments = pages, [[0], [0], [1]], [1, 1, 1]
        for values, layout in (
            ([[3], [101], [5]], {}),
            ([3, 101, 5], dict(query_starts=[0, 1, 2, 3])),
        ):
            output, written, lengths = traced(*arguments, values, **layout)
            np.testing.assert_array_equal(output.ravel(), [np.nan, np.nan, 3])
            np.testing.assert_array_equal(lengths, [-1, -1, 2])
            np.testing.assert_array_equal(written[0], pages[0])
            v = np.float32(values)[..., None, None]
            with self.assertRaisesRegex(ValueError, r"one slot, one of them of sequence \[0\]\."):
                append_to_pages(pages, *arguments, v, v, **layout)

    @parameterized.parameters(0, 16)
    @pytest.mark.long
    def test_a_page_comes_twice_in_one_sequence(self, before):
        arguments = pool(1), [[0, 0]], [before], np.ones((1, 17 - before))
        self.assertTrue(np.isnan(traced(*arguments)[0]).all())
        message = r"page_table\[0\] names one page for two" if before else "to one slot"
        with self.assertRaisesRegex(ValueError, message):
            step(*arguments)

    def test_a_prefix_is_shared_in_the_step_that_writes_it(self):
        """The first sequence writes a page and a half, and the second goes on in the half."""
        table, starts = [[0, 1, -1], [0, 1, 2], [0, 3, -1]], [0, 3, 5, 6]
        values = [1, 2, 6, 3, 8, 9]
        output, _, lengths = traced(pool(4, 2), table, [0, 3, 2], values, query_starts=starts)
        np.testing.assert_allclose(output, [1, 1.5, 3, 3, 4, 4], rtol=1e-6)
        np.testing.assert_array_equal(lengths, [3, 5, 3])

    @parameterized.named_parameters(
        ("keyword", dict(local_window_size=3), lambda i: max(i - 3, 0)),
        (
            "mask",
            dict(mask=masks.causal() & masks.window(left=3, right=None)),
            lambda i: max(i - 3, 0),
        ),
        ("chunks", dict(mask=masks.chunked(4)), lambda i: i - i % 4),
    )
    def test_pages_are_reused_as_a_ring_behind_a_window(self, attend, first):
        """Four slots serve a window of four, so its two ends share a page but no slot."""
        run, values = jax.jit(functools.partial(step, attend=attend)), np.arange(10.0) ** 2
        pages, lengths, table = pool(2, 2), np.zeros(1, np.int32), np.arange(5)[None] % 2
        for i in range(10):
            output, pages, lengths = run(pages, table, lengths, values[None, i : i + 1])
            np.testing.assert_allclose(output[0, 0], values[first(i) : i + 1].mean(), rtol=1e-6)

    def test_a_large_batch_is_not_quadratic(self):
        def scratch(batch, width):
            shape = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
            x, pages = jax.ShapeDtypeStruct((batch, 1, 1, 1), jnp.float32), pool(64)

            def run(table, lengths, x):
                *pools, after = append_to_pages(pages, pages, table, lengths, x, x)
                return paged_attention(x, *pools, table, after)

            sizes = [0]
            jaxprs = [jax.make_jaxpr(run)(shape((batch, width)), shape((batch,)), x).jaxpr]
            while jaxprs:
                jaxprs += jax.extend.core.subjaxprs(own := jaxprs.pop())
                sizes += [v.aval.size for equation in own.eqns for v in equation.outvars]
            return max(sizes)

        for batch, width in (2**16, 4), (2, 2**16):
            self.assertLessEqual(scratch(batch, width), 16 * batch * width)

    @parameterized.parameters("explicit", "auto")
    @pytest.mark.long
    def test_sequences_on_different_devices_collide(self, kind):
        mesh = sharding_harness.make_mesh(2, 1, kind)
        table, lengths = np.array([[0, 4], [1, 1], [2, 5], [0, 6]]), np.array([1, 16, 0, 1])
        arrays = sharding_harness.put((table, lengths, np.ones((4, 1))), mesh, ("x",))
        pages = sharding_harness.put(pool(7), mesh, ())
        (output, _, after), _ = sharding_harness.run(step, mesh, pages, *arrays)
        np.testing.assert_array_equal(np.asarray(output).ravel(), [np.nan, np.nan, 1, np.nan])
        np.testing.assert_array_equal(after, [-1, 17, 1, -1])


class RandomTablesTest(parameterized.TestCase):
    """Against a count of each slot's owners in plain Python."""

    BATCH, WIDTH, PAGES, SIZE, STEP, WINDOW = 4, 4, 14, 3, 5, 4

    def expected(self, table, before, added):
        """Which sequences fail in the append, and which in the attention."""

        def slots(b, first, stop):
            has_page = lambda j: j < self.WIDTH * self.SIZE and table[b, j // self.SIZE] >= 0
            tokens = range(first, stop) if before[b] >= 0 else ()
            return [
                (table[b, j // self.SIZE], j % self.SIZE) if has_page(j) else None for j in tokens
            ]

        after, batch = before + added, range(self.BATCH)
        written = [slots(b, before[b], after[b]) for b in batch]
        writers = collections.Counter(slot for own in written for slot in own)
        appending = [any(x is None or writers[x] > 1 for x in own) for own in written]
        appending |= (before < 0) | (after > self.WIDTH * self.SIZE)
        live = [slots(b, max(before[b] - self.WINDOW, 0), after[b]) for b in batch]
        return appending, appending | [None in own or len(set(own)) < len(own) for own in live]

    def check(self, is_ragged):
        rng, seen = np.random.default_rng(0), collections.Counter()
        attend = dict(local_window_size=self.WINDOW)
        run = jax.jit(lambda *x, **layout: step(*x, attend, **layout))
        for _ in range(200):
            table = rng.integers(-1, self.PAGES, (self.BATCH, self.WIDTH))
            before = rng.integers(-1, 10, self.BATCH)
            valid = rng.random((self.BATCH, self.STEP)) < rng.random((self.BATCH, 1))
            values, layout, added = np.ones(valid.shape), dict(valid=valid), valid.sum(1)
            if is_ragged:
                values, layout = np.ones(valid.size + 2), dict(query_starts=np.cumsum([1, *added]))
            output, _, after = run(pool(self.PAGES, self.SIZE), table, before, values, **layout)
            appending, attending = self.expected(table, before, added)
            np.testing.assert_array_equal(after, np.where(appending, -1, before + added))
            rows = (
                np.asarray(output)[1 : 1 + added.sum()] if is_ragged else np.asarray(output)[valid]
            )
            np.testing.assert_array_equal(np.isnan(rows), np.repeat(attending, added))
            seen.update(zip(appending, attending))
        self.assertGreater(min(seen.values()), 50)
        self.assertLen(seen, 3)

    @parameterized.parameters(False, True)
    @pytest.mark.long
    def test_by_pairs_as_in_a_small_batch_on_a_gpu(self, is_ragged):
        with patched(_neighbours=page_owners._all_pairs):
            self.check(is_ragged)

    @parameterized.parameters(False, True)
    @pytest.mark.long
    def test_by_sorting_and_counting_as_in_a_large_batch(self, is_ragged):
        with patched(MOST_ENTRY_PAIRS=0, MOST_TOKENS=0):
            self.check(is_ragged)


if __name__ == "__main__":
    absltest.main()
