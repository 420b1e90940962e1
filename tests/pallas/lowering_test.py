"""Any call that "xla" serves either lowers to a kernel for a GPU, or falls back and says why."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import masks
from maskattn._api import dispatch

_TARGETS = "h100", "a100", "rtx5090"
_BROADCASTS = list(itertools.product((False, True), repeat=4))  # Of [B, N, T, S].
_FLOAT32_CACHE, _HALF_GRADIENT = 17, 68  # Seeds that draw such calls.


def _by_head(batch, head, i, j):
    return (j + head) % 3 != 0


def random_call(seed, head_size=None):
    """A function and its arguments. Any 16 seeds in a row have every shape of mask and of bias."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    entry = pick("function", "gradient", "gradient", "cache", "pages")
    dtype = pick(jnp.bfloat16, jnp.float16, jnp.float32)
    stored = pick(dtype, dtype, jnp.float8_e4m3fn)
    B, (N, K), T = pick(1, 2, 3), pick((1, 1), (2, 2), (4, 2), (6, 1)), pick(1, 1, 3, 40, 130)
    Dk = pick(8, 20, 32, 64, 72, 136)
    Dk = head_size or Dk
    Dv = pick(Dk, Dk, 16)
    page_size = pick(8, 16, 16, 48, 64)
    S = dict(cache=pick(130, 256), pages=page_size * pick(1, 9)).get(entry, pick(1, 5, 128, 200))

    def pairs(n):
        return tuple(size if full else 1 for size, full in zip((B, N, T, S), _BROADCASTS[n % 16]))

    flags = lambda *shape: rng.random(shape) < 0.5
    others = (
        masks.window(left=5, right=0),
        masks.padding(query=flags(B, T), key=flags(B, S)),
        masks.lengths(query=np.full(B, 1), key=np.full(B, 1)),
        masks.segments(rng.integers(3, size=(B, T)), rng.integers(3, size=(B, S))),
        masks.from_function(_by_head),
    )
    dense, other = masks.dense(flags(*pairs(seed))), pick(*others)
    data = dict(mask=pick(dense, dense, dense & other, dense | other, ~dense & other))
    learned = dict(query=np.zeros((B, T, N, Dk), dtype))
    learned |= dict(key=np.zeros((B, S, K, Dk), dtype), value=np.zeros((B, S, K, Dv), dtype))
    extras = dict(scale=np.float32(1), sinks=np.zeros(N, "f4"), alibi_slopes=np.ones(N, "f4"))
    learned |= {name: x for name, x in extras.items() if rng.random() < 0.25}
    options = dict(softcap=pick(None, None, 5.0))
    if entry != "pages":
        learned["bias"] = np.zeros(pairs(5 * seed + seed // 16), pick(dtype, np.float32))
        if rng.random() < 0.25:
            options |= dict(dropout_rate=0.1, broadcast_dropout=pick(False, True))
            data["dropout_rng"] = jax.random.key(0)

    def function(learned, data):
        return maskattn.dot_product_attention(**learned, **data, **options, query_offset=S - T)

    def gradient(learned, data):
        return jax.grad(lambda x: function(x, data).astype(float).sum())(learned)

    def cache(learned, data):
        key, value = learned.pop("key")[:, :T], learned.pop("value")[:, :T]
        empty = maskattn.KVCache.create(B, S, K, Dk, value_head_dim=Dv, dtype=stored)
        return empty.append(key, value).attend(**learned, **data, **options)

    def pages(learned, data):
        query, *pools = (learned.pop(name) for name in ("query", "key", "value"))
        pools = (x.reshape(-1, page_size, *x.shape[2:]).astype(stored) for x in pools)
        table, lengths = np.arange(B * S // page_size).reshape(B, -1), np.full(B, S)
        keywords = options | ({} if stored == dtype else dict(key_scale=1.0, value_scale=1.0))
        return maskattn.paged_attention(
            query, *pools, table, lengths, **learned, **data, **keywords
        )

    reasons = {
        "float32 head sizes": dtype == jnp.float32 and Dk > 128,
        "page size": entry == "pages" and page_size % 16 != 0,
        "float8": entry in ("cache", "pages") and stored != dtype,
    }
    fn = dict(function=function, gradient=gradient, cache=cache, pages=pages)[entry]
    return fn, (learned, data), [reason for reason, holds in reasons.items() if holds]


def _lower(target, seed, head_size=None):
    """Whether the program holds a kernel, its fallback warnings, and the reasons allowed."""
    fn, arguments, reasons = random_call(seed, head_size)
    dispatch._warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = offline.lower_for(target, fn, *arguments).as_text()
    fallbacks = [str(x.message) for x in caught if "falls back" in str(x.message)]
    return "mosaic_gpu" in text, fallbacks, reasons


class LoweringTest(parameterized.TestCase):
    def check(self, target, seed, head_size=None):
        offline.skip_unless_available()
        has_kernel, fallbacks, reasons = offline.run(target, _lower, target, seed, head_size)
        self.assertLen(fallbacks, 0 if has_kernel else 1)
        for message in fallbacks:
            self.assertTrue(any(reason in message for reason in reasons), message)

    @parameterized.parameters((_TARGETS[max(seed % 4 - 1, 0)], seed) for seed in range(16))
    @pytest.mark.long
    def test_a_random_call(self, target, seed):
        self.check(target, seed)

    @parameterized.named_parameters(
        ("float32_cache_with_narrow_strips", _FLOAT32_CACHE, 72),
        ("dq_in_parts_of_a_cache_line", _HALF_GRADIENT, 136),
    )
    @pytest.mark.long
    def test_an_odd_head_size(self, seed, head_size):
        self.check("rtx5090", seed, head_size)

    @parameterized.parameters(
        *((_FLOAT32_CACHE, n) for n in range(8, 128, 16)),
        *((_HALF_GRADIENT, n) for n in range(8, 256, 32)),
    )
    @pytest.mark.slow
    def test_head_sizes_with_little_shared_memory(self, seed, head_size):
        self.check("rtx5090", seed, head_size)

    @parameterized.product(target=(*_TARGETS, "b200"), seed=list(range(16, 80)))
    @pytest.mark.slow
    def test_many_more(self, target, seed):
        self.check(target, seed)


if __name__ == "__main__":
    absltest.main()
