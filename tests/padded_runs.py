"""Random padded steps through a layer or cache, and the unpadded NumPy run that they must equal."""

import functools
import operator
import types

import jax.numpy as jnp
import numpy as np

import maskattn
from maskattn import masks, scores
from tests import layers_harness as harness
from tests.layers_harness import FEATURES, HEAD_DIM, HEADS, KV_HEADS, normal

BATCH, CAPACITY, WINDOW, PAGE = 3, 16, 4, 16
FP8 = jnp.float8_e4m3fn
SCALES = dict(key_scale=np.float32([0.5, 0.125]), value_scale=np.float32([0.25, 2.0]))
STORES = (
    *("dense", "rolling", "fp8", "pages", "fp8_pages"),
    *(
        f"{api}{cache}"
        for api in ("nnx", "linen")
        for cache in ("", "_dense", "_rolling", "_memory")
    ),
)
_EACH = np.arange(BATCH)[:, None]

# A kind draws its data, and gives two functions. The first makes its argument from `rows`, which
# takes an array's query axis from slots to what the step passes. The second is its definition, over
# each pair's batch `b`, head `h`, row `t`, positions `i` and `j`, and slots `q` and `k`.


def _sizes(rng):
    sizes = rng.integers(1, WINDOW, BATCH if rng.random() < 0.5 else ())
    return sizes, np.reshape(sizes, (-1, 1, 1, 1))


def _causal(rng):
    return lambda rows: masks.causal(), lambda p: p.j <= p.i


def _window(rng):
    given, n = _sizes(rng)
    sees = lambda p: (p.i - n <= p.j) & (p.j < p.i + n)
    return lambda rows: masks.window(left=given, right=given - 1), sees


def _chunked(rng):
    given, n = _sizes(rng)
    return lambda rows: masks.chunked(given + 1), lambda p: p.i // (n + 1) == p.j // (n + 1)


def _prefix(rng):
    given, n = _sizes(rng)
    return lambda rows: masks.prefix(given), lambda p: p.j < n


def _striped(batch, head, i, j):
    return (i // 2 + j + head + batch) % 3 > 0


def _function(rng):
    return lambda rows: masks.from_function(_striped), lambda p: _striped(p.b, p.h, p.i, p.j)


def _elementwise(rng):
    level = rng.integers(0, 3, (BATCH, 1, 1, CAPACITY))
    sees = lambda i, j, level: (2 * i + j + level) % 3 > 0
    return lambda rows: masks.elementwise(sees, level), lambda p: sees(
        p.i, p.j, level[p.b, 0, 0, p.k]
    )


def _by_distance(rng):
    sees = lambda i, j: (i - j) % 3 != 1
    return lambda rows: masks.elementwise(sees), lambda p: sees(p.i, p.j)


def _lengths(rng):
    given, n = _sizes(rng)
    sees = lambda p: (p.t <= n) & (p.k < 3 * n)
    return lambda rows: masks.lengths(query=given + 1, key=3 * given), sees


def _segments(rng):
    ids = rng.choice([-1, 0, 0, 0, 1], (BATCH, CAPACITY))
    sees = lambda p: (ids[p.b, p.q] == ids[p.b, p.k]) & (ids[p.b, p.k] >= 0)
    return lambda rows: masks.segments(rows(ids, 1), ids), sees


def _padding(rng):
    query, key = rng.random((2, BATCH, CAPACITY)) < 0.8
    sees = lambda p: query[p.b, p.q] & key[p.b, p.k]
    return lambda rows: masks.padding(query=rows(query, 1), key=key), sees


def _dense(rng):
    pairs = rng.random((BATCH, HEADS, CAPACITY, CAPACITY)) < 0.7
    return lambda rows: masks.dense(rows(pairs, 2)), lambda p: pairs[p.b, p.h, p.q, p.k]


def _blocks(rng):
    shown = rng.random((BATCH, HEADS, CAPACITY // 2, CAPACITY // 4)) < 0.7

    def make(rows):
        by_row = rows(np.repeat(shown, 2, 2), 2)
        is_whole = by_row.shape[2] == CAPACITY
        return masks.blocks(shown, size=(2, 4)) if is_whole else masks.blocks(by_row, size=(1, 4))

    return make, lambda p: shown[p.b, p.h, p.q // 2, p.k // 4]


def _alibi(rng):
    slopes = np.float32([0.5, 0.25, 0.1, 0.0])
    return lambda rows: dict(alibi_slopes=slopes), lambda p: -slopes[p.h] * abs(p.i - p.j)


def _relative(rng):
    table = rng.normal(size=(HEADS, 5)).astype(np.float32)
    make = lambda rows: dict(score=scores.relative(table, left=3))
    return make, lambda p: table[p.h, np.clip(p.j - p.i + 3, 0, 4)]


def _absolute(rng):
    added = lambda i, j: (i * j % 5) / 4
    make = lambda rows: dict(score=scores.elementwise(lambda x, i, j: x + added(i, j)))
    return make, lambda p: added(p.i, p.j)


def _gated(rng):
    query, key = rng.normal(size=(2, BATCH, HEADS, CAPACITY)).astype(np.float32)
    fn = lambda x, i, j, a, b: x + a * b - (i - j) / 4
    make = lambda rows: dict(
        score=scores.elementwise(fn, rows(query, 2)[..., None], key[:, :, None])
    )
    return make, lambda p: fn(0, p.i, p.j, query[p.b, p.h, p.q], key[p.b, p.h, p.k])


def _bias(rng):
    bias = rng.normal(size=(1, HEADS, CAPACITY, CAPACITY)).astype(np.float32).repeat(BATCH, 0)
    return lambda rows: dict(bias=rows(bias, 2)), lambda p: bias[p.b, p.h, p.q, p.k]


def _by_name(*kinds):
    return {kind.__name__[1:]: kind for kind in kinds}


MASKS = _by_name(
    *(_window, _segments, _causal, _chunked, _blocks, _lengths),
    *(_prefix, _dense, _by_distance, _function, _padding, _elementwise),
)
SCORES = _by_name(_alibi, _relative, _absolute, _gated, _bias)


class Store:
    """One way of running steps: its inputs, its empty state, and the heads that it attends."""

    def __init__(self, name, encoder_valid, **options):
        self.api, self.options = name.partition("_")[0], options
        self.window = WINDOW if "rolling" in name else None
        self.is_paged, self.is_layer = "pages" in name, self.api in ("nnx", "linen")
        self.is_memory, self.is_uncached = "memory" in name, name in ("nnx", "linen")
        if self.is_layer:
            self.layer = harness.Layer(self.api, rope=harness.rope, **options)
            (x,) = self.inputs = [normal(0, BATCH, CAPACITY, FEATURES)]
            encoded = normal(1, BATCH, CAPACITY, FEATURES) if self.is_memory else x
            q = self.layer.project("query", x)
            k, v = (self.layer.project(name, encoded) for name in ("key", "value"))
            self.heads = *(harness.rope(x, np.arange(CAPACITY)) for x in (q, k)), v
            self.empty = None
            if self.is_memory:
                padded = padded_tokens(encoded, encoder_valid.cumsum(-1) - 1, encoder_valid)
                self.empty = self.layer.project_kv(padded, valid=encoder_valid)
            elif not self.is_uncached:
                self.empty = self.layer.cache((BATCH,), CAPACITY, window=self.window)
            return
        counts = HEADS, KV_HEADS, KV_HEADS
        self.inputs = [normal(i, BATCH, CAPACITY, n, HEAD_DIM) for i, n in enumerate(counts)]
        self.heads = list(self.inputs)
        self.scales, dtype = (SCALES, FP8) if "fp8" in name else ({}, np.float32)
        for i, scale in enumerate(self.scales.values(), 1):
            self.heads[i] = (self.heads[i] / scale[:, None]).astype(FP8) * scale[:, None]
        if self.is_paged:
            page = PAGE if isinstance(options.get("implementation"), maskattn.Pallas) else 4
            pool = np.full((BATCH * CAPACITY // page, page, KV_HEADS, HEAD_DIM), np.nan, dtype)
            self.table = np.random.default_rng(0).permutation(len(pool)).reshape(BATCH, -1)
            self.empty = pool, pool, np.zeros(BATCH, np.int32)
        else:
            sizes = BATCH, WINDOW + 6 if self.window else CAPACITY, KV_HEADS, HEAD_DIM
            settings = dict(dtype=dtype, window=self.window, **self.scales)
            self.empty = maskattn.KVCache.create(*sizes, **settings)

    def slots(self, used, valid):
        """Each row's slot, given the slots `used [B, 1]` before. Padding gets any in range."""
        first, column = valid.argmax(-1)[:, None], np.arange(valid.shape[1])
        if self.is_uncached:
            return np.broadcast_to(column, valid.shape)
        start = used if self.is_paged or self.is_memory else np.where(used > 0, used, first)
        closes_gaps = self.is_paged or self.is_memory or self.window
        return (start + (valid.cumsum(-1) - 1 if closes_gaps else column - first)).clip(
            0, CAPACITY - 1
        )

    def step(self, state, inputs, valid, before, causal_step, **call):
        if self.is_uncached:
            return self.layer(*inputs, valid=valid, **call), None
        if self.is_memory:
            return self.layer(*inputs, state, valid=valid, query_offset=before, **call), state
        call = dict(call, valid=valid, causal_step=causal_step)
        if self.is_layer:
            return self.layer.step(state, *inputs, **call)
        (q, k, v), call = inputs, call | self.options
        if not self.is_paged:
            state = state.append(k, v, valid=valid)
            return state.attend(q, **call), state
        *pools, lengths = state
        *pools, lengths = maskattn.append_to_pages(
            *pools, self.table, lengths, k, v, valid=valid, **self.scales
        )
        output = maskattn.paged_attention(q, *pools, self.table, lengths, **call, **self.scales)
        return output, (*pools, lengths)


def padded_tokens(x, positions, valid):
    """The tokens of `x [B, position, ...]` where `valid` has them, and NaN for padding."""
    return np.where(valid.T, x[_EACH, positions].T, np.nan).T


class Run:
    """A store's steps under some kinds of mask and score, given by name or as functions."""

    def __init__(self, store, mask_kinds, score_kinds, rng, steps=3):
        self.name, self.rng, self.steps = store, rng, steps
        mask_kinds = [x for x in mask_kinds if not (x == "prefix" and "rolling" in store)]
        self.names_causal = "causal" in mask_kinds
        self.masks = [MASKS.get(kind, kind)(rng) for kind in mask_kinds]
        self.scores = [SCORES.get(kind, kind)(rng) for kind in score_kinds]
        self.joins = rng.choice([operator.and_, operator.or_, lambda a, b: a | ~b], len(self.masks))

    def joined(self, parts):
        pairs = zip(self.joins, parts[1:])
        return functools.reduce(lambda x, pair: pair[0](x, pair[1]), pairs, parts[0])

    def check(self, transform, implementation=None, tolerance=3e-5):
        """`transform` is `jax.jit`, under which `valid` and all masks are traced, or nothing."""
        rng, options = self.rng, dict(implementation=implementation)
        for make, _ in self.scores:  # A layer takes ALiBi in its constructor.
            options |= {n: x for n, x in make(lambda x, _: x).items() if n == "alibi_slopes"}
        encoder_valid = rng.random((BATCH, CAPACITY)) < 0.6
        store, causal_step = Store(self.name, encoder_valid, **options), rng.random() < 0.6
        lengths = [CAPACITY] if store.is_uncached else [rng.integers(3, 8), 1, rng.integers(3, 6)]
        held, used = np.zeros((2, BATCH, 1), int)
        key_slots, calls, expected = np.zeros((BATCH, CAPACITY), int), [], []
        for length in lengths[: self.steps]:
            valid = rng.random((BATCH, length)) < 0.6
            valid[rng.integers(BATCH)] = True
            at, slots = np.maximum(held + valid.cumsum(-1) - 1, 0), store.slots(used, valid)
            key_slots[np.nonzero(valid)[0], at[valid]] = slots[valid]
            before, held = held[:, 0], held + valid.sum(-1, keepdims=True)
            used = np.maximum(used, np.where(valid, slots + 1, 0).max(-1, keepdims=True))
            keys = key_slots, held
            if store.is_memory:
                keys = np.argsort(~encoder_valid, stable=True), encoder_valid.sum(-1, keepdims=True)

            # An array for the whole capacity is read at the step's own slots.
            is_whole = not store.is_memory and rng.random() < 0.5
            own = lambda x, axis, at=slots: np.moveaxis(np.moveaxis(x, axis, 1)[_EACH, at], 1, axis)
            call = self.arguments((lambda x, axis: x) if is_whole else own)
            inputs = [padded_tokens(x, at, valid) for x in store.inputs]
            calls.append(dict(call, inputs=inputs, valid=valid, before=before))
            is_causal = causal_step and not (store.is_uncached or store.is_memory)
            expected.append(self.unpadded(store, valid, at, slots, *keys, is_causal))

        def run(state, calls):
            outputs = []
            for call in calls:
                output, state = store.step(state, causal_step=causal_step, **call)
                outputs.append(output)
            return outputs

        got, wanted = (np.concatenate(x, 1) for x in (transform(run)(store.empty, calls), expected))
        np.testing.assert_allclose(got, wanted, atol=tolerance, rtol=1e-5)

    def arguments(self, rows):
        terms = [make(rows) for make, _ in self.scores]
        call = {n: x for term in terms for n, x in term.items() if n == "bias"}
        call["score"] = tuple(term["score"] for term in terms if "score" in term)
        return dict(call, mask=self.joined([make(rows) for make, _ in self.masks]))

    def unpadded(self, store, valid, at, slots, key_slots, keys, is_causal):
        b, h, t, j = np.indices((BATCH, HEADS, valid.shape[1], CAPACITY), sparse=True)
        p = types.SimpleNamespace(b=b, h=h, t=t, i=at[b, t], j=j, q=slots[b, t], k=key_slots[b, j])
        visible = self.joined([sees(p) for _, sees in self.masks])
        visible = visible & valid[b, t] & (j < keys[b, 0]) & (p.i - j < (store.window or CAPACITY))
        if is_causal and not self.names_causal:
            visible = visible & (j <= p.i)
        q, k, v = store.heads
        bias = sum(added(p) for _, added in self.scores)
        output = harness.attention(q[_EACH, at], k, v, visible, bias=bias)
        return store.layer.project("out", output) if store.is_layer else output
