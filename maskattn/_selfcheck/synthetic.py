"""Builds a random call from a `PassSignature`, for the first-use check and the self-check.

Nothing here knows how kernels are chosen: candidates are traced until one launches the user's
`KernelKind`s. A capitalised feature, such as "Range", is the class of a mask leaf or a score term.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import masks, scores
from maskattn._api import attention
from maskattn._api.options import Options, StoredKV
from maskattn._base.records import array, record
from maskattn._cache.cache_masks import RealSlots
from maskattn._config import Pallas, PallasOnFewSms
from maskattn._firstuse.check_cache import NOT_RUN, CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.unpadded import Spans
from maskattn._selfcheck import comparison
from maskattn._selfcheck.comparison import CheckCase, Outputs, TracedCase
from maskattn.pallas.kinds import KernelKind

type _Arrays = dict[str, np.ndarray]

# A test length has more tiles than any pipeline has stages, and the user's length modulo a tile.
_LONGEST, _LARGEST_TILE = 768, 256
FEW_SMS = 4
_MIN_HEAD_SIZE = 8
QUANTISED_SCALE = 2.0**-5


class ScoreTerms(NamedTuple):
    learned: _Arrays  # Their gradients are checked.
    fixed: _Arrays
    keywords: Callable[[dict[str, jax.Array]], dict[str, Any]]  # From both dicts, merged.


def check(gpu: GpuIdentity, sig: PassSignature) -> comparison.Events:
    """The job of a first-use check."""
    here = GpuIdentity.interpreted(gpu.arch) if gpu.is_interpreted else GpuIdentity.current()
    if here is None or (here.name, here.arch) != (gpu.name, gpu.arch):
        yield CheckOutcome(NOT_RUN, f"its process found {here.name if here else 'no GPU'}")
        return
    # Without x64 a float64 bias would become a float32 one, which gets another kernel.
    with jax.enable_x64(any(x.dtype == "float64" for x in sig.score_arrays)):
        if (traced := find_case(gpu, sig)) is None:
            yield CheckOutcome(NOT_RUN, "no test case launches this kernel")
        else:
            yield from comparison.compare([traced])


def find_case(gpu: GpuIdentity, sig: PassSignature) -> TracedCase | None:
    """Of the candidates that launch all of `sig.kinds`, the one with most of their features."""
    best, most_shared = None, -1
    for variant, config in _candidates(gpu, sig):
        try:
            traced = TracedCase.of(case(variant, 1 if variant.chunk_tile else 2), config)
        except ValueError:  # The kernels refuse these tiles at these lengths.
            continue
        launched = {kind.without_features(): kind.features for kind in traced.kinds}
        if any(kind.without_features() not in launched for kind in sig.kinds):
            continue
        shared = sum(len({*x.features} & {*launched[x.without_features()]}) for x in sig.kinds)
        if shared == sum(len(kind.features) for kind in sig.kinds):
            return traced
        if shared > most_shared:
            best, most_shared = traced, shared
    return best


def _candidates(gpu: GpuIdentity, sig: PassSignature) -> Iterator[tuple[PassSignature, Pallas]]:
    """Smaller calls to try. The longest come first, since a check also vouches for longer calls."""
    # Tiny heads cannot average their rounding errors. The larger size is padded to the same kind.
    sizes = [n + _MIN_HEAD_SIZE * (n < _MIN_HEAD_SIZE) for n in sig.head_sizes]
    sig = sig._replace(head_sizes=(sizes[0], sizes[1]))
    main = next(kind for kind in sig.kinds if kind.name != "preprocess")
    queries, keys = (_LONGEST - (-n % _LARGEST_TILE) for n in (sig.queries, sig.keys))
    if sig.page_size:
        keys += -keys % sig.page_size
    own_queries = sig.queries if sig.queries <= _LONGEST else queries
    shapes = [(own_queries, n, sig.group) for n in (keys, min(keys, sig.keys))]
    if main.name == "forward" or sig.backward:
        shapes.insert(0, (queries, keys, min(sig.group, 2)))
    variants = [sig._replace(queries=t, keys=s, group=g, chunk_tile=None) for t, s, g in shapes]
    if sig.chunk_tile:  # A ragged step of one chunk: two pairs of tiles, and a lone one.
        variants.append(sig._replace(queries=5 * sig.chunk_tile, keys=keys))
    return itertools.product(dict.fromkeys(variants), _configs(gpu, sig, main))


def _configs(gpu: GpuIdentity, sig: PassSignature, main: KernelKind) -> Iterator[Pallas]:
    """First the default family and tiles, since `Pallas` cannot name every default."""
    reproducible = any(x.name == "backward_dq" or "reproducible" in x.layout for x in sig.kinds)
    config: Any = dict(persistent=main.persistent, reproducible=reproducible)
    tiles = "backward_tiles" if sig.backward else "forward_tiles"
    explicit: Any = {"family": main.family, tiles: main.tiles}
    # With few SMs, a persistent thread block takes many work items, and decode uses no split-KV.
    makers: list[Any] = [Pallas] if sig.backward else [Pallas, PallasOnFewSms]
    if main.persistent:
        makers = [functools.partial(PallasOnFewSms, sm_count=FEW_SMS)]
    for given, make in itertools.product([{}, explicit], makers):
        yield make(gpu.arch, gpu.is_interpreted, **config, **given)


@functools.lru_cache(1)
@comparison.on_cpu()
def case(sig: PassSignature, batch: int = 2) -> CheckCase:
    """A call with exactly the signature's shapes and features."""
    return build(sig, _mask(sig, batch), batch, key_heads=1 if sig.is_latent else 2)


@comparison.on_cpu()
def build(
    sig: PassSignature,
    mask: masks.Mask | None,
    batch: int = 2,
    key_heads: int = 1,
    terms: ScoreTerms | None = None,
) -> CheckCase:
    """A call under `mask`, with NaN in the tokens that it hides. `terms` default to `sig`'s."""
    key_size, value_size = sig.head_sizes
    heads, offset = key_heads * sig.group, max(sig.keys - sig.queries, 0)
    visible = np.ones((batch, sig.queries, sig.keys), bool)
    if mask is not None:
        layout: Any = dict(query_offset=offset, batch_shape=(batch,), num_heads=heads)
        visible = np.asarray(mask.to_array(sig.queries, sig.keys, **layout)).any(1)  # In any head.
    masked_rows, masked_keys = ~visible.any(2), ~visible.any(1)
    shapes = lambda n: ((n, key_size), (n, value_size))
    query, cotangent = comparison.normals(1, sig.dtype, masked_rows, *shapes(heads))
    stored = comparison.normals(2, sig.dtype, masked_keys, *shapes(key_heads))
    stored, storage = _storage(sig, stored)
    learned, fixed, keywords = terms or _score_terms(sig, heads)

    def attend(implementation: Any, data: Any, q: Any, k: Any, v: Any, learned: Any) -> Any:
        if sig.stored_dtype != sig.dtype:
            k, v = (x.astype(sig.stored_dtype) for x in (k, v))
        latent_size = value_size if sig.is_latent else None
        source = StoredKV(k, k if latent_size else v, **data["storage"], latent_size=latent_size)
        options = Options(
            mask=data["mask"],
            query_offset=offset,
            implementation=implementation,
            return_residual=not sig.with_max_logit,
            return_stats=sig.with_max_logit,
            **keywords(data["fixed"] | learned),
        )
        if sig.chunk_tile is None:
            return attention.attend(q, source, options)
        tiles = QueryTiles(jnp.array([0, sig.queries]), sig.queries, sig.chunk_tile)
        by_tile = attention.attend(q, dataclasses.replace(source, query_tiles=tiles), options)
        by_token = lambda x: x.reshape(1, -1, *x.shape[2:])[:, : sig.queries]
        return jax.tree.map(by_token, by_tile)

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Outputs:
        call = functools.partial(attend, implementation, data)
        if not sig.backward:
            output, stats = call(q, k, v, data["learned"])
            lse = stats.lse if sig.with_max_logit else stats
            if "sinks" in fixed:  # Then even a fully masked row has a finite log-sum-exp.
                lse = jnp.where(masked_rows[..., None], -jnp.inf, lse)
            found = comparison.with_lse(output, lse)
            if sig.with_max_logit:
                found["exp(max_logit)"] = jnp.exp(stats.max_logit)[..., None]
            return found
        output, backward = jax.vjp(lambda *xs: call(*xs)[0], q, k, v, data["learned"])
        *d_qkv, d_learned = backward(cotangent)
        found = dict(zip(("output", "dQ", "dK", "dV"), (output, *d_qkv), strict=True))
        for name in "row bias", "scale", "alibi_slopes":  # These sums cancel: no error is small.
            d_learned.pop(name, None)
        return found | {f"the gradient of {name}": x.ravel() for name, x in d_learned.items()}

    data = jax.device_get(dict(mask=mask, storage=storage, learned=learned, fixed=fixed))
    return CheckCase(run, data, (query, *stored, cotangent), masked_rows, masked_keys=masked_keys)


def _mask(sig: PassSignature, batch: int) -> masks.Mask | None:
    """A leaf of each class in `features`. The first of several sequences has no padding."""
    has, queries, keys = sig.features.__contains__, sig.queries, sig.keys
    rng = np.random.default_rng(0)
    fractions = np.r_[1 if batch > 1 else 0.9, rng.uniform(0.3, 0.8, batch - 1)]
    real_queries, real_keys = (np.ceil(fractions * n).astype(np.int32) for n in (queries, keys))
    leaves = [masks.causal()] if has("Range") else []
    if has("Range") and has("zeroing"):
        leaves.append(masks.lengths(query=real_queries, key=real_keys))
    if has("Flags"):
        leaves.append(masks.padding(key=np.arange(keys) >= (keys - real_keys[:, None]) // 3))
    if has("Holes"):
        held = (rng.random((batch, keys)) < 0.9) & (np.arange(keys) >= keys - real_keys[:, None])
        leaves.append(RealSlots(jnp.asarray(held), jnp.asarray(held.sum(-1, np.int32))))
    if has("Ids"):  # Four documents of uneven lengths. The later sequences end in padding.
        ends = np.sort(rng.integers(0, real_keys[:, None], (batch, 3)))
        ids = (np.arange(keys)[:, None] >= ends[:, None]).sum(-1, np.int32)
        ids = np.where(np.arange(keys) < np.maximum(real_keys, keys * 0.9)[:, None], ids, -1)
        of_queries = ids[:, np.clip(np.arange(queries) + max(keys - queries, 0), 0, keys - 1)]
        leaves.append(masks.segments(ids) if queries == keys else masks.segments(of_queries, ids))
    if has("Spans"):
        stop = np.arange(queries, dtype=np.int32)[None] + max(keys - queries, 0) + 1
        leaves.append(_SpanMask(jnp.asarray(stop - 300), jnp.asarray(stop)))
    if has("Bits"):
        leaves.append(masks.dense(rng.random((queries, keys)) < 0.8))
    if has("Blocks"):
        rows, columns = np.indices((-(-queries // 128), -(-keys // 128)))
        leaves.append(masks.blocks((rows - columns) % 3 != 1, size=128))
    if has("Predicate"):
        leaves.append(masks.elementwise(lambda i, j: (i - j) % 9 != 4))
    return functools.reduce(lambda a, b: a & b, leaves) if leaves else None


@record
class _SpanMask(masks.Mask):
    """A range of key slots for each query, which is what a window becomes in a padded layer."""

    start: jax.Array = array("t")
    stop: jax.Array = array("t")
    _reads = Reads.NOTHING

    def _visible(self, info: CallInfo) -> jax.Array:
        return (self.start <= info.key_slots()) & (info.key_slots() < self.stop)

    def _pattern(self, info: CallInfo) -> Spans:
        return Spans(self.start, self.stop)


def _storage(sig: PassSignature, arrays: list[Any]) -> tuple[list[Any], _Arrays]:
    """K and V as they are stored, but in the query's dtype, and the other fields of `StoredKV`."""
    batch, keys, heads, _ = arrays[0].shape
    fields: _Arrays = {}
    if sig.stored_dtype != sig.dtype:
        shape = (batch, heads, keys) if sig.has_token_scales else (heads,)
        scales = np.random.default_rng(3).uniform(0.5, 1, (2, *shape)) * QUANTISED_SCALE
        fields["key_scale"], fields["value_scale"] = scales.astype(np.float32)
        arrays = [quantise(x, sig) for x in arrays]
    if sig.page_size:
        unused = np.zeros((batch, keys), bool)
        arrays, fields["page_table"] = to_pages(arrays, unused, sig.page_size)
    return arrays, fields


def quantise(x: np.ndarray, sig: PassSignature) -> np.ndarray:
    """`x / QUANTISED_SCALE`, rounded to the stored dtype but held in the query's."""
    scaled = (x.astype(np.float32) / QUANTISED_SCALE).clip(-127, 127)
    if sig.stored_dtype == "int8":  # int8 has no NaN.
        scaled = np.nan_to_num(scaled, nan=127)
    return scaled.astype(sig.stored_dtype).astype(sig.dtype)


def to_pages(arrays: list[Any], unused: np.ndarray, page_size: Any) -> tuple[list[Any], np.ndarray]:
    """Shuffled pools of `[B, slot, ...]` arrays, and their page table, with -1 for unused pages."""
    order = np.random.default_rng(4).permutation(unused.size // page_size)
    pools = [x.reshape(-1, page_size, *x.shape[2:])[order] for x in arrays]
    table = np.argsort(order).reshape(len(unused), -1).astype(np.int32)
    return pools, np.where(unused[:, ::page_size], -1, table)


def _score_terms(sig: PassSignature, heads: int) -> ScoreTerms:
    has, rng = sig.features.__contains__, np.random.default_rng(5)
    normal = lambda *shape: np.asarray(rng.standard_normal(shape) / 4, np.float32)
    arrays: _Arrays = {}
    for n, x in enumerate(sig.score_arrays):
        shape = heads, sig.queries if x.by_query else 1, sig.keys if x.by_key else 1
        name = ("bias" if x.by_key else "row bias") if x.is_bias else f"score array {n}"
        arrays[name] = normal(*shape).astype(x.dtype)
    if has("Relative"):
        arrays["table"] = normal(heads, 70)
    is_learned = any(feature.startswith("gradient") for feature in sig.features)
    learned, fixed = (arrays, {}) if is_learned else ({}, arrays)
    scalars = learned if has("gradient sums") else fixed
    if has("Scale") and sig.stored_dtype == sig.dtype:
        scalars["scale"] = np.array(sig.head_sizes[0] ** -0.5, np.float32)
    if has("Alibi"):
        scalars["alibi_slopes"] = np.geomspace(2**-8, 2**-10, heads, dtype=np.float32)
    if has("sinks"):
        fixed["sinks"] = 4 * normal(heads)

    def keywords(given: dict[str, jax.Array]) -> dict[str, Any]:
        options: dict[str, Any] = {x: given.get(x) for x in ("scale", "alibi_slopes", "sinks")}
        options["bias"], options["score"] = given.get("bias", given.get("row bias")), ()
        if has("ElementwiseTerm"):
            gains = [x for name, x in sorted(given.items()) if name.startswith("score array")]
            options["score"] += (scores.elementwise(_gated, *gains),)
        if has("Relative"):
            options["score"] += (scores.relative(given["table"], left=60),)
        if has("SoftCap"):
            options["softcap"] = 20.0
        if has("dropout"):
            options |= dict(dropout_rate=0.1, dropout_rng=jax.random.key(0))
        return options

    return ScoreTerms(learned, fixed, keywords)


def _gated(score: jax.Array, i: jax.Array, j: jax.Array, *gains: jax.Array) -> jax.Array:
    for gain in gains:
        score *= 1 + gain.astype(score.dtype) / 2
    return score - jnp.abs(i - j) / 1024
