"""The calls that every implementation runs, and that are compiled for every GPU family.

A kernel's tiles are about 128 x 128, so a case needs some 260 tokens to have empty, partial and
full ones. Each case costs a compilation, so most combine several features.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tests import mask_twins as twins
from tests import oracle, score_twins
from tests.mask_twins import runs

BF16, F16, F32, F64 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64))
INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Sizes are named as in `dot_product_attention`.

    Attributes:
      mask: Makes a `mask_twins.Twin` from a random generator.
      bias: The shape of a random bias in the inputs' dtype, or what makes one from a generator.
      learned: Which of `scale`, `sinks` and `alibi_slopes` are arrays with a gradient.
      score_arrays: For each array of the `score_twins` in `options`, what makes it from a
        generator, or the shape of a random one.
      lse: Whether the call returns its log-sum-exp, which then gets a cotangent.
      data: Further traced arguments.
      options: Static arguments.
    """

    T: int
    S: int
    batch: tuple[int, ...] = (1,)
    N: int = 1
    K: int = 1
    Dk: int = 64
    Dv: int | None = None
    dtype: np.dtype = BF16
    mask: Callable[[np.random.Generator], twins.Twin] | None = None
    bias: Any = None
    learned: tuple[str, ...] = ()
    score_arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    lse: bool = True
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def inputs(self, seed=0):
        rng, wide = np.random.default_rng(seed), jnp.promote_types(self.dtype, F32)
        normal = lambda *shape: rng.normal(size=self.batch + shape).astype(self.dtype)
        arrays = dict(
            query=normal(self.T, self.N, self.Dk),
            key=normal(self.S, self.K, self.Dk),
            value=normal(self.S, self.K, self.Dv or self.Dk),
        )
        cotangents = dict(output=normal(self.T, self.N, self.Dv or self.Dk))
        if self.lse:
            cotangents["lse"] = normal(self.T, self.N).astype(wide)
        learned = dict(
            scale=rng.uniform(0.5, 1.5) * self.Dk**-0.5,
            sinks=rng.normal(2, 1, self.N),
            alibi_slopes=rng.uniform(0.005, 0.05, self.N),
        )
        arrays |= {name: np.asarray(learned[name], wide) for name in self.learned}
        if callable(self.bias):
            arrays["bias"] = self.bias(rng)
        elif self.bias is not None:
            arrays["bias"] = rng.normal(size=self.bias).astype(self.dtype)
        for name, make in self.score_arrays.items():
            arrays[name] = (make(rng) if callable(make) else rng.normal(size=make)).astype(wide)

        data, parts = dict(self.data), _keyword_masks(**self.options, **self.data)
        if "dropout_rate" in self.options:
            data["dropout_rng"] = jax.random.key(seed)
        if self.mask is not None:
            parts.append(self.mask(rng))
            data["mask"] = parts[-1].mask
        allowed = np.ones((*self.batch, self.N, self.T, self.S), bool)
        for part in parts:
            allowed &= part.dense(allowed.shape, data.get("query_offset"))
        return oracle.Inputs(arrays, data, self.options, cotangents, allowed)


def _keyword_masks(
    is_causal=False, local_window_size=None, query_seq_lengths=None, key_value_seq_lengths=None, **_
):
    parts = [twins.causal()] if is_causal else []
    if local_window_size is not None:
        parts.append(twins.window(*np.broadcast_to(local_window_size, 2)))
    if query_seq_lengths is not None or key_value_seq_lengths is not None:
        parts.append(twins.lengths(query_seq_lengths, key_value_seq_lengths))
    return parts


@functools.cache
def prepared(case):
    """A case's inputs and what they should give, worked out once for all implementations."""
    inputs = case.inputs()
    return inputs, oracle.expect(inputs)


def tiny_mask(*, left=INT32_MAX, right=INT32_MAX, ids=(0,) * 8, keys=(1,) * 8, array=True):
    """Masks for `CASES["tiny"]`, which all have one structure, and so share its program."""
    array = np.broadcast_to(array, (8, 8))
    real = twins.padding(key=np.array(keys))
    return twins.window(left, right) & twins.segments(np.array(ids)) & real & twins.dense(array)


def _padded_on_either_side(rng):
    real = np.stack([runs([False, True], [141, 159]), runs([True, False], [203, 97])])
    real[1] &= rng.random(300) < 0.9
    return twins.causal() & twins.padding(query=real | [[True], [False]], key=real)


def _packed_documents(_):
    counts = [300, 1, 211, 432, 2]
    positions = twins.positions_in_runs(counts)
    local = twins.causal() & twins.chunked(260, positions)
    return twins.segments(runs([7, 0, 3, 1, -1], counts)) & (local | twins.prefix(9, positions))


def _block_sparse(rng):
    """For each head: empty, full and speckled blocks, an empty row and an unseen key."""
    density = np.array([[[1, 0, 0.5], [0, 0.1, 1], [0, 0, 0]], [[0, 0, 1], [1, 1, 0], [0.5, 0, 0]]])
    array = rng.random((2, 264, 290)) < density.repeat(128, 1).repeat(128, 2)[:, :264, :290]
    array[:, 200], array[:, :, 270] = False, False
    return twins.dense(array)


def _stripes(batch, head, i, j, periods):
    return (i + 2 * j + head) % periods[batch] == 0


def _nested(rng):
    ids = twins.segments(rng.integers(-1, 3, (2, 1, 136)), rng.integers(-1, 3, (2, 1, 150)))
    stripes = twins.from_function(_stripes, rng.integers(2, 6, 4))
    return (stripes & ~twins.window(20, 3) | ids) & ~twins.prefix(np.array([[0, 131]]))


def _hiding_bias(shape, dtype):
    """Hides scattered pairs, and one whole row, each with an entry of its own kind."""

    def make(rng):
        lowest = float(jnp.finfo(dtype).min)
        hiding = rng.choice([-np.inf, lowest, lowest / 2, -1e9, -(2**24)], shape)
        hidden = rng.random(shape) < 0.2
        hidden[..., 1, :] = True
        return np.where(hidden, hiding, rng.normal(size=shape)).astype(dtype)

    return make


def _late_keys_bias(rng):
    bias = rng.normal(size=(2, 1, 1, 2048)).astype(F32)
    bias[1, ..., :1024] = -np.inf
    return bias


def _gated(score, i, j, temperature, by_query, by_key):
    """It is NaN for later keys, and empties every seventh row."""
    gated = score * jax.nn.softplus(temperature) + by_query * jnp.log(1.0 + i - j) - by_key
    return jnp.where(i % 7 == 3, -jnp.inf, gated)


def _capped(score, i, j, bias):
    return 3 * jnp.tanh((score + bias) / 3)


def _near_on_a_grid(i, j, reach):
    return (abs(i // 20 - j // 20) <= reach) & (abs(i % 20 - j % 20) <= 2 * reach) & (j != 5)


def _chosen_blocks(shape, size):
    """Leaves some queries without keys, and some keys without queries."""

    def make(rng):
        chosen = rng.random(shape) < 0.6
        chosen[..., 0, :, 1], chosen[..., -1, -1, :] = False, False
        return twins.blocks(chosen, size)

    return make


_CAUSAL = dict(is_causal=True)

CASES = dict(
    unmasked=Case(256, 384, N=2, K=2, Dk=128, lse=False),
    # The partial final query tile: its rows past the end see nothing.
    causal_130=Case(
        130,
        130,
        N=2,
        K=2,
        dtype=F16,
        options=_CAUSAL,
    ),
    causal_192=Case(192, 192, Dk=128, mask=lambda _: twins.causal()),
    more_queries_than_keys=Case(
        200,
        70,
        N=4,
        K=2,
        Dk=32,
        mask=lambda _: twins.causal(),
        data=dict(query_offset=-130),
    ),
    padding=Case(
        300,
        300,
        (2,),
        N=2,
        Dk=72,
        dtype=F16,
        mask=_padded_on_either_side,
    ),
    window_softcap_256=Case(
        392,
        392,
        Dk=256,
        data=dict(query_seq_lengths=np.array([371]), key_value_seq_lengths=np.array([330])),
        options=dict(local_window_size=(270, 20), softcap=3.0),
    ),
    prefix_lm_sinks_scale=Case(
        261,
        261,
        (2,),
        N=2,
        K=2,
        Dk=192,
        Dv=128,
        mask=lambda _: (
            (twins.causal() | twins.prefix(np.array([150, 0]))) & twins.lengths([261, 100])
        ),
        learned=("sinks", "scale"),
    ),
    chunked_alibi_offsets=Case(
        140,
        395,
        (2,),
        N=2,
        Dk=40,
        Dv=96,
        dtype=F16,
        mask=lambda _: twins.chunked(270),
        bias=(2, 140, 1),
        learned=("alibi_slopes",),
        data=dict(query_offset=np.array([255, -9])),
        options=dict(scale=-0.2),
    ),
    packed_946=Case(946, 946, Dk=32, mask=_packed_documents),
    dense_bias=Case(
        264,
        290,
        N=2,
        mask=_block_sparse,
        bias=_hiding_bias((1, 2, 264, 290), BF16),
    ),
    nested_masks_two_batch_axes=Case(
        136,
        150,
        (2, 2),
        N=2,
        Dk=16,
        dtype=F16,
        mask=_nested,
        bias=_hiding_bias((1, 2, 1, 136, 150), F32),
        data=dict(query_offset=5),
        options=dict(dropout_rate=0.25, broadcast_dropout=True, softcap=2.0),
    ),
    empty_at_first=Case(
        72,
        2048,
        (2,),
        Dk=32,
        mask=lambda _: twins.padding(key=np.arange(2048) >= [[1024], [0]]),
        bias=_late_keys_bias,
    ),
    score_functions=Case(
        270,
        270,
        N=2,
        Dk=32,
        learned=("scale",),
        score_arrays=dict(temperature=(2, 1, 1), by_query=(1, 2, 270, 1), by_key=(270,)),
        options=_CAUSAL
        | dict(score=(score_twins.elementwise(_gated, "temperature", "by_query", "by_key"),)),
    ),
    relative_blocks=Case(
        300,
        400,
        (2,),
        N=2,
        Dk=16,
        mask=_chosen_blocks((2, 3, 4), 128),
        score_arrays=dict(table=(2, 40)),
        data=dict(query_offset=np.array([100, -7])),
        options=dict(score=(score_twins.relative("table", 30),)),
    ),
    function_mask_capped_bias=Case(
        280,
        280,
        N=2,
        Dk=16,
        dtype=F16,
        mask=lambda _: twins.elementwise(_near_on_a_grid, np.array([1, 9])[:, None, None]),
        score_arrays=dict(added=(280, 280)),
        options=dict(score=(score_twins.elementwise(_capped, "added"),)),
    ),
    decode_scores_blocks=Case(
        3,
        300,
        (2,),
        N=4,
        K=2,
        Dk=32,
        mask=_chosen_blocks((2, 4, 2, 6), (2, 50)),
        score_arrays=dict(table=(2, 4, 90), added=(4, 1, 300)),
        data=dict(query_offset=np.array([297, 20])),
        options=dict(
            score=(score_twins.relative("table", 80), score_twins.elementwise(_capped, "added"))
        ),
    ),
    dropout=Case(
        128,
        128,
        (2,),
        N=2,
        options=_CAUSAL | dict(dropout_rate=0.5),
    ),
    tiny=Case(
        8,
        8,
        (),
        N=4,
        K=2,
        Dk=8,
        dtype=F16,
        mask=lambda _: tiny_mask(array=np.outer(*[np.arange(8) < 4] * 2)),
        bias=lambda rng: rng.normal(size=(8, 8)).astype(F32),
    ),
    # With no axis along queries or keys, these reach a kernel as scalars.
    scalar_mask_and_bias=Case(
        70,
        70,
        (2,),
        Dk=16,
        mask=lambda _: twins.dense(np.reshape([True, False], (2, 1, 1, 1))),
        bias=(),
    ),
    decode_keys_by_head=Case(
        1, 128, N=4, K=2, mask=lambda rng: twins.dense(rng.random((1, 4, 1, 128)) < 0.3)
    ),
    one_token=Case(1, 1, options=_CAUSAL),
    decode_unused_cache=Case(
        1, 128, (5,), N=4, Dk=128, mask=lambda _: twins.lengths(key=[32, 64, 96, 48, 0])
    ),
    decode_drafts=Case(
        4,
        700,
        (3,),
        N=8,
        K=2,
        dtype=F16,
        mask=lambda _: twins.window(400, 0),
        learned=("sinks", "alibi_slopes", "scale"),
        data=dict(query_offset=np.array([696, 255, -2])),
        options=dict(softcap=4.0),
    ),
    decode_dense_dropout=Case(
        3,
        301,
        (2,),
        N=6,
        K=2,
        Dk=256,
        Dv=72,
        mask=lambda rng: twins.dense(rng.random((2, 6, 3, 301)) < [[0.2], [0.2], [0]]),
        bias=(6, 1, 301),
        options=dict(dropout_rate=0.1),
    ),
)

# The kernels take float32 at head sizes up to 128.
FLOAT32_CASES = {
    name: case.but(dtype=F32, Dk=min(case.Dk, 128), Dv=min(case.Dv or case.Dk, 128))
    for name, case in CASES.items()
}

# Head sizes over 256, for which only sm90 has kernels.
WIDE_CASES = dict(
    causal=Case(128, 128, N=2, Dk=512, options=_CAUSAL),
    padding=Case(
        75,
        139,
        (2,),
        N=2,
        Dk=264,
        dtype=F16,
        mask=lambda _: twins.causal() & twins.padding(key=np.arange(139) >= [[70], [0]]),
        learned=("sinks",),
        data=dict(query_offset=64),
    ),
    # Each kind of array whose gradient every consumer finds, and only one may add.
    every_gradient=Case(
        70,
        130,
        N=2,
        Dk=512,
        Dv=72,
        mask=lambda rng: twins.causal() & twins.dense(rng.random((1, 2, 70, 130)) < 0.7),
        data=dict(query_offset=60),
        bias=(70, 130),
        learned=("scale",),
        score_arrays=dict(
            temperature=(2, 1, 1), by_query=(1, 2, 70, 1), by_key=(130,), table=(2, 9)
        ),
        options=dict(
            dropout_rate=0.2,
            score=(
                score_twins.elementwise(_gated, "temperature", "by_query", "by_key"),
                score_twins.relative("table", 4),
            ),
        ),
    ),
    documents_softcap=Case(
        136,
        136,
        N=2,
        Dk=64,
        Dv=512,
        mask=lambda _: twins.causal() & twins.segments(np.arange(136)[None] // 50),
        options=dict(softcap=3.0),
    ),
    decode=Case(
        2,
        300,
        (3,),
        N=4,
        Dk=512,
        mask=lambda _: twins.window(200, 0),
        learned=("sinks",),
        data=dict(query_offset=np.array([298, 70, -1])),
    ),
)

# For `vmap` and `scan`: its mask and every learned array change with the seed.
LAYER = Case(
    40,
    136,
    (2,),
    N=2,
    Dk=32,
    mask=lambda rng: (
        twins.window(rng.integers(5, 140), 0) & twins.padding(key=rng.random(136) < 0.8)
    ),
    bias=(2, 40, 136),
    learned=("scale", "sinks", "alibi_slopes"),
    data=dict(query_offset=np.array([96, -3])),
    options=dict(dropout_rate=0.2),
)

# Every gradient is a sum over several tiles, which a kernel could add up in any order.
LONG_SUMS = Case(264, 264, (2,), N=2, Dk=32, bias=(264,), learned=("scale", "alibi_slopes"))

BIAS_CASES = {
    "".join(axis if full else "1" for axis, full in zip("BNTS", fulls)): Case(
        136,
        264,
        (2,),
        N=2,
        Dk=16,
        bias=tuple(size if full else 1 for size, full in zip((2, 2, 136, 264), fulls)),
        mask=lambda _: twins.causal(),
        data=dict(query_offset=np.array([128, -4])),
    )
    for fulls in np.ndindex(2, 2, 2, 2)
}
