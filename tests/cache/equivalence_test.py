"""A prefill and steps, through every cache and layer, equal one pass over the unpadded tokens."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from tests import layers_harness as harness
from tests import mask_twins as twins
from tests.layers_harness import FEATURES, HEAD_DIM, HEADS, KV_HEADS, normal

BATCH, CAPACITY, WINDOW, PAGE = 3, 16, 4, 4
FP8 = jnp.float8_e4m3fn
SCALES = dict(key_scale=np.float32([0.5, 0.125]), value_scale=np.float32([0.25, 2.0]))
SLOPES = np.float32([0.5, 0.25, 0.1, 0.0])
STORES = (
    *("dense", "rolling", "fp8", "pages", "fp8_pages"),
    *("nnx", "nnx_rolling", "linen", "linen_rolling"),
)
_EACH = np.arange(BATCH)[:, None]


def _striped(batch, head, i, j):
    return (i // 2 + j + head) % 3 > 0


def draw_mask(rng, kinds, leaves):
    """A function from the positions `[BATCH, T]` of a step's rows to that step's `Twin`."""
    if leaves > 1:
        a, b = draw_mask(rng, kinds, 1), draw_mask(rng, kinds, leaves - 1)
        return (lambda at: a(at) & b(at)) if rng.random() < 0.4 else (lambda at: a(at) | b(at))
    size = rng.integers(1, WINDOW, BATCH if rng.random() < 0.5 else ())
    ids = rng.integers(-1, 2, (BATCH, CAPACITY))
    pairs = rng.random((BATCH, CAPACITY, HEADS, CAPACITY)) < 0.6
    leaf = dict(
        causal=lambda at: twins.causal(),
        window=lambda at: twins.window(size, size - 1),
        chunked=lambda at: twins.chunked(size + 1),
        prefix=lambda at: twins.prefix(size),
        function=lambda at: twins.from_function(_striped),
        lengths=lambda at: twins.lengths(size, 3 * size),
        segments=lambda at: twins.segments(ids[_EACH, at], ids),
        padding=lambda at: twins.padding(ids[_EACH, at] < 1, ids > -1),
        dense=lambda at: twins.dense(pairs[_EACH, at].swapaxes(1, 2)),
    )[rng.choice(kinds)]
    return (lambda at: ~leaf(at)) if rng.random() < 0.15 else leaf


def draw_padding(rng, anywhere):
    """`valid` for each step. Unless it is `anywhere`, no padding takes a slot."""
    steps = []
    for length in rng.integers(3, 8), 1, rng.integers(2, 5):
        first, end = np.sort(rng.integers(0, length + 1, (2, BATCH, 1)), axis=0)
        if not steps:
            first, end = 0, np.maximum(end, 1)
        valid = (first <= np.arange(length)) & (np.arange(length) < end)
        valid = rng.random(valid.shape) < 0.6 if anywhere else valid
        valid[rng.integers(BATCH)] = True
        steps.append(valid)
    return steps


class Store:
    """One way of decoding: its inputs, its empty state, its step, and the heads that it attends."""

    def __init__(self, name, slopes):
        self.api, self.options = name.partition("_")[0], dict(alibi_slopes=slopes)
        self.window = WINDOW if "rolling" in name else None
        self.is_paged, self.is_layer = "pages" in name, self.api in ("nnx", "linen")
        if self.is_layer:
            self.layer = harness.Layer(self.api, rope=harness.rope, **self.options)
            self.inputs = [normal(0, BATCH, CAPACITY, FEATURES)]
            q, k, v = (self.layer.project(x, *self.inputs) for x in ("query", "key", "value"))
            self.heads = *(harness.rope(x, np.arange(CAPACITY)) for x in (q, k)), v
            self.empty = self.layer.cache((BATCH,), CAPACITY, window=self.window)
            return
        counts = HEADS, KV_HEADS, KV_HEADS
        self.inputs = [normal(i, BATCH, CAPACITY, n, HEAD_DIM) for i, n in enumerate(counts)]
        self.heads = list(self.inputs)
        self.scales, dtype = (SCALES, FP8) if "fp8" in name else ({}, np.float32)
        for i, scale in enumerate(self.scales.values(), 1):
            self.heads[i] = (self.heads[i] / scale[:, None]).astype(FP8) * scale[:, None]
        if self.is_paged:
            pool = np.full((BATCH * CAPACITY // PAGE, PAGE, KV_HEADS, HEAD_DIM), np.nan, dtype)
            self.table = np.random.default_rng(0).permutation(len(pool)).reshape(BATCH, -1)
            self.empty = pool, pool, np.zeros(BATCH, np.int32)
        else:
            sizes = BATCH, WINDOW + 6 if self.window else CAPACITY, KV_HEADS, HEAD_DIM
            settings = dict(dtype=dtype, window=self.window, **self.scales)
            self.empty = maskattn.KVCache.create(*sizes, **settings)

    def step(self, state, inputs, valid, **call):
        if self.is_layer:
            return self.layer.step(state, *inputs, valid=valid, **call)
        (q, k, v), call = inputs, dict(call, valid=valid, **self.options)
        if not self.is_paged:
            state = state.append(k, v, valid=valid)
            return state.attend(q, **call), state
        *pools, lengths = state
        *pools, lengths = maskattn.append_to_pages(
            *pools, self.table, lengths, k, v, valid=valid, **self.scales
        )
        output = maskattn.paged_attention(q, *pools, self.table, lengths, **call, **self.scales)
        return output, (*pools, lengths)


class EquivalenceTest(parameterized.TestCase):
    @parameterized.product(name=STORES, seed=[0])
    def test_random_steps(self, name, seed):
        self.check(name, seed)

    @parameterized.product(name=STORES, seed=[1])
    @pytest.mark.long
    def test_other_random_steps(self, name, seed):
        self.check(name, seed)

    @parameterized.product(name=STORES, seed=list(range(2, 12)))
    @pytest.mark.slow
    def test_more_random_steps(self, name, seed):
        self.check(name, seed)

    def check(self, name, seed):
        rng = np.random.default_rng([seed, STORES.index(name)])
        slopes = SLOPES if rng.random() < 0.3 else None
        store, causal_step = Store(name, slopes), rng.random() < 0.6
        # Pages give padding no slot. Elsewhere it may take some, and then a call may warn instead.
        may_warn = seed % 2 == 1 and not store.is_paged
        kinds = ["causal", "window"]
        if store.window is None:
            kinds += ["chunked", "prefix", "function"]
            kinds += [] if may_warn else ["lengths", "segments", "padding", "dense"]
        mask_at = draw_mask(rng, kinds, rng.integers(1, 5))

        held, calls, expected = np.zeros((BATCH, 1), int), [], []
        for valid in draw_padding(rng, anywhere=may_warn or store.is_paged):
            at = np.maximum(held + valid.cumsum(-1) - 1, 0)
            held = held + valid.sum(-1, keepdims=True)
            twin = mask_at(at)
            blank = lambda x, valid=valid: np.where(valid.T, x.T, np.nan).T
            calls.append(([blank(x[_EACH, at]) for x in store.inputs], valid, twin.mask))

            pairs = twins.indices((BATCH, HEADS, valid.shape[1], CAPACITY))
            pairs = pairs._replace(i=at[:, None, :, None])
            age = pairs.i - pairs.j
            visible = twin.sees(pairs) & valid[:, None, :, None] & (pairs.j < held[..., None, None])
            visible = visible & (age < (store.window or CAPACITY))
            if causal_step and "causal" not in twin.text:
                visible = visible & (age >= 0)
            bias = 0 if slopes is None else -slopes[:, None, None] * abs(age)
            q, k, v = store.heads
            output = harness.attention(q[_EACH, at], k, v, visible, bias=bias)
            expected.append(store.layer.project("out", output) if store.is_layer else output)

        @jax.jit
        def run(state):
            outputs, step = [], functools.partial(store.step, causal_step=causal_step)
            for inputs, valid, mask in calls:
                output, state = step(state, inputs, valid, mask=mask)
                outputs.append(output)
            return outputs

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outputs = run(store.empty)
        rows = slice(None)
        if may_warn and any("count slots" in str(warning.message) for warning in caught):
            rows = np.array([_takes_no_slot([c[1][b] for c in calls]) for b in range(BATCH)])
        got, wanted = (np.concatenate(x, 1)[rows] for x in (outputs, expected))
        np.testing.assert_allclose(got, wanted, atol=3e-5, rtol=1e-5, err_msg=twin.text)


def _takes_no_slot(steps):
    """Whether a sequence starts with a real token, and has no gap inside a step."""
    real = [np.flatnonzero(valid) for valid in steps if valid.any()]
    return not real or (real[0][0] == 0 and all((np.diff(x) == 1).all() for x in real))


if __name__ == "__main__":
    absltest.main()
