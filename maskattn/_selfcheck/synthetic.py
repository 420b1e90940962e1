"""Makes a small case that launches the same kinds of kernel as a caller's own call.

Nothing here knows how kernels are chosen. Candidates are traced until one launches what is wanted.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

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
from maskattn._firstuse.gate import Launching
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.unpadded import Spans
from maskattn._processes import jobs
from maskattn._selfcheck import comparison
from maskattn._selfcheck.comparison import CheckCase, Outputs, TracedCase
from maskattn.pallas.kinds import KernelKind

# A stand-in length has more tiles than any pipeline has stages, and the caller's remainder.
_LONGEST, _LARGEST_TILE = 768, 256
FEW_MULTIPROCESSORS = 4
_KEY_HEADS = 2
_FEWEST_FEATURES = 8
_QUANTISED_SCALE = 2.0**-5


def check(card: GpuIdentity, signature: PassSignature) -> Iterator[Launching | CheckOutcome]:
    """The job of a first-use check."""
    here = GpuIdentity.interpreted(card.arch) if card.is_interpreted else GpuIdentity.current()
    if here is None or here[:2] != card[:2]:
        yield CheckOutcome(NOT_RUN, f"its process found {here.name if here else 'no GPU'}")
        return
    # Without x64 a float64 bias would become a float32 one, which gets another kernel.
    with jax.enable_x64(any(x.dtype == "float64" for x in signature.score_arrays)):
        if (trial := find_case(card, signature)) is None:
            yield CheckOutcome(NOT_RUN, "no test case launches this kernel")
        else:
            yield from comparison.compare([trial])


def find_case(card: GpuIdentity, signature: PassSignature) -> TracedCase | None:
    """One that launches the signature's kinds, with as many of their features as any does."""
    best, most = None, -1
    for variant, config in _candidates(card, signature):
        try:
            trial = TracedCase.of(case(variant, 1 if variant.chunk_tile else 2), config)
        except ValueError:  # The kernels refuse these tiles at these lengths.
            continue
        launched = {kind.without_features(): kind.features for kind in trial.kinds}
        if any(kind.without_features() not in launched for kind in signature.kinds):
            continue
        shared = sum(
            len({*x.features} & {*launched[x.without_features()]}) for x in signature.kinds
        )
        if shared == sum(len(kind.features) for kind in signature.kinds):
            return trial
        if shared > most:
            best, most = trial, shared
    return best


def _candidates(
    card: GpuIdentity, signature: PassSignature
) -> Iterator[tuple[PassSignature, Pallas]]:
    """The longest come first, since a pass also vouches for longer calls than the caller's."""
    # A row of very few features cannot average its rounding errors, and is padded to the same size.
    sizes = [n + _FEWEST_FEATURES * (n < _FEWEST_FEATURES) for n in signature.head_sizes]
    signature = signature._replace(head_sizes=(sizes[0], sizes[1]))
    main = next(kind for kind in signature.kinds if kind.name != "preprocess")
    queries, keys = (_LONGEST - -n % _LARGEST_TILE for n in (signature.queries, signature.keys))
    if signature.page_size:
        keys += -keys % signature.page_size
    own_queries = signature.queries if signature.queries <= _LONGEST else queries
    shapes = [
        (own_queries, keys, signature.group),
        (own_queries, min(keys, signature.keys), signature.group),
    ]
    if main.name == "forward" or signature.backward:
        shapes.insert(0, (queries, keys, min(signature.group, 2)))
    variants = [
        signature._replace(queries=shape[0], keys=shape[1], group=shape[2], chunk_tile=None)
        for shape in dict.fromkeys(shapes)
    ]
    if signature.chunk_tile:  # A ragged step of one chunk: two pairs of tiles, and a lone one.
        variants.append(signature._replace(queries=5 * signature.chunk_tile, keys=keys))
    for variant in variants:
        yield from ((variant, config) for config in _configs(card, signature, main))


def _configs(card: GpuIdentity, signature: PassSignature, main: KernelKind) -> Iterator[Pallas]:
    """First the tables choose the family and tiles, since not all their choices can be named."""
    reproducible = any(
        x.name == "backward_dq" or "reproducible" in x.layout for x in signature.kinds
    )
    config: Any = dict(persistent=main.persistent, reproducible=reproducible)
    tiles = "backward_tiles" if signature.backward else "forward_tiles"
    named: Any = {"family": main.family, tiles: main.tiles}
    # With few multiprocessors a persistent block takes many items, and decoding splits no keys.
    makers: list[Any] = [Pallas] if signature.backward else [Pallas, PallasOnFewSms]
    if main.persistent:
        makers = [functools.partial(PallasOnFewSms, multiprocessors=FEW_MULTIPROCESSORS)]
    for given, make in itertools.product([{}, named], makers):
        yield make(card.arch, card.is_interpreted, **config, **given)


@functools.lru_cache(1)
def case(signature: PassSignature, entries: int = 2) -> CheckCase:
    """A call with exactly the signature's shapes and features, over so many sequences."""
    with jobs.without_hang_limit(), jax.default_device(jax.devices("cpu")[0]):
        return _case(signature, entries)


def _case(signature: PassSignature, entries: int) -> CheckCase:
    rng, (key_size, value_size) = np.random.default_rng(0), signature.head_sizes
    key_heads = 1 if signature.is_latent else _KEY_HEADS
    heads, pairs = key_heads * signature.group, (entries, signature.queries, signature.keys)
    mask, offset = _mask(signature, entries, rng), max(signature.keys - signature.queries, 0)
    visible = np.ones(pairs, bool)
    if mask is not None:
        dense = mask.to_array(*pairs[1:], query_offset=offset, batch_shape=(entries,))
        visible = np.asarray(dense)[:, 0]
    empty, unseen = ~visible.any(2), ~visible.any(1)
    query, cotangent = comparison.normals(
        1, signature.dtype, empty, (heads, key_size), (heads, value_size)
    )
    stored = comparison.normals(
        2, signature.dtype, unseen, (key_heads, key_size), (key_heads, value_size)
    )
    stored, storage = _storage(signature, stored, rng)
    learned, fixed = _score_arrays(signature, heads, rng)

    def attend(implementation: Any, data: Any, q: Any, k: Any, v: Any, learned: Any) -> Any:
        if signature.stored_dtype != signature.dtype:
            k, v = (x.astype(signature.stored_dtype) for x in (k, v))
        latent_size = value_size if signature.is_latent else None
        source = StoredKV(k, k if latent_size else v, **data["storage"], latent_size=latent_size)
        options = Options(
            mask=data["mask"],
            query_offset=offset,
            implementation=implementation,
            return_residual=not signature.with_max_logit,
            return_stats=signature.with_max_logit,
            **_scoring(signature, data["fixed"] | learned),
        )
        if signature.chunk_tile is None:
            return attention.attend(q, source, options)
        tiles = QueryTiles(
            jnp.array([0, signature.queries]), signature.queries, signature.chunk_tile
        )
        by_tile = attention.attend(q, dataclasses.replace(source, query_tiles=tiles), options)
        return jax.tree.map(
            lambda x: x.reshape(1, -1, *x.shape[2:])[:, : signature.queries], by_tile
        )

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Outputs:
        call = functools.partial(attend, implementation, data)
        if not signature.backward:
            output, rows = call(q, k, v, data["learned"])
            lse = rows.lse if signature.with_max_logit else rows
            # A row that holds only a sink has a log-sum-exp.
            found = comparison.with_lse(output, jnp.where(empty[..., None], -jnp.inf, lse))
            if signature.with_max_logit:
                found["exp(max_logit)"] = jnp.exp(rows.max_logit)[..., None]
            return found
        output, backward = jax.vjp(lambda *xs: call(*xs)[0], q, k, v, data["learned"])
        *d_qkv, d_learned = backward(cotangent)
        found = dict(zip(("output", "dQ", "dK", "dV"), (output, *d_qkv), strict=True))
        return found | {f"the gradient of {name}": x.ravel() for name, x in d_learned.items()}

    data = dict(mask=mask, storage=storage, learned=learned, fixed=fixed)
    return CheckCase(run, jax.device_get(data), (query, *stored, cotangent), empty, unseen=unseen)


def _mask(signature: PassSignature, entries: int, rng: np.random.Generator) -> masks.Mask | None:
    """A part for each kind of leaf. Of several sequences, only the first keeps all its tokens."""
    has, queries, keys = signature.features.__contains__, signature.queries, signature.keys
    shares = np.r_[1 if entries > 1 else 0.9, rng.uniform(0.3, 0.8, entries - 1)]
    real_queries, real_keys = (np.ceil(shares * n).astype(np.int32) for n in (queries, keys))
    parts = [masks.causal()] if has("Range") else []
    if has("Range") and has("zeroing"):
        parts.append(masks.lengths(query=real_queries, key=real_keys))
    if has("Flags"):
        parts.append(masks.padding(key=np.arange(keys) >= (keys - real_keys[:, None]) // 3))
    if has("Holes"):
        held = (rng.random((entries, keys)) < 0.9) & (np.arange(keys) >= keys - real_keys[:, None])
        parts.append(RealSlots(jnp.asarray(held), jnp.asarray(held.sum(-1, np.int32))))
    if has("Ids"):  # Four documents of uneven lengths. The later sequences end in padding.
        ends = np.sort(rng.integers(0, real_keys[:, None], (entries, 3)))
        ids = (np.arange(keys)[:, None] >= ends[:, None]).sum(-1, np.int32)
        ids = np.where(np.arange(keys) < np.maximum(real_keys, keys * 0.9)[:, None], ids, -1)
        of_queries = ids[:, np.clip(np.arange(queries) + max(keys - queries, 0), 0, keys - 1)]
        parts.append(masks.segments(ids) if queries == keys else masks.segments(of_queries, ids))
    if has("Spans"):
        stop = np.arange(queries, dtype=np.int32)[None] + max(keys - queries, 0) + 1
        parts.append(_Band(jnp.asarray(stop - 300), jnp.asarray(stop)))
    if has("Bits"):
        parts.append(masks.dense(rng.random((queries, keys)) < 0.8))
    if has("Blocks"):
        rows, columns = np.indices((-(-queries // 128), -(-keys // 128)))
        parts.append(masks.blocks((rows - columns) % 3 != 1, size=128))
    if has("Predicate"):
        parts.append(masks.elementwise(_not_every_ninth))
    return functools.reduce(lambda a, b: a & b, parts) if parts else None


@record
class _Band(masks.Mask):
    """Each query's range of key slots, as a window has it in a layer with padding."""

    start: jax.Array = array("t")
    stop: jax.Array = array("t")
    _reads = Reads.NOTHING

    def _visible(self, info: CallInfo) -> jax.Array:
        return (self.start <= info.key_slots()) & (info.key_slots() < self.stop)

    def _pattern(self, info: CallInfo) -> Spans:
        return Spans(self.start, self.stop)


def _not_every_ninth(i: jax.Array, j: jax.Array) -> jax.Array:
    return (i - j) % 9 != 4


def _storage(
    signature: PassSignature, arrays: list[np.ndarray], rng: np.random.Generator
) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """K and V as they are stored, but in the query's dtype, and the other fields of `StoredKV`."""
    entries, keys, heads, _ = arrays[0].shape
    fields: dict[str, np.ndarray] = {}
    if signature.stored_dtype != signature.dtype:
        shape = (entries, heads, keys) if signature.has_token_scales else (heads,)
        for name in "key_scale", "value_scale":
            fields[name] = rng.uniform(0.5, 1, shape).astype(np.float32) * _QUANTISED_SCALE
        scaled = ((x.astype(np.float32) / _QUANTISED_SCALE).clip(-127, 127) for x in arrays)
        if signature.stored_dtype == "int8":  # Which has no NaN.
            scaled = (np.nan_to_num(x, nan=127) for x in scaled)
        arrays = [x.astype(signature.stored_dtype).astype(signature.dtype) for x in scaled]
    if signature.page_size:
        order = rng.permutation(entries * keys // signature.page_size)
        arrays = [x.reshape(-1, signature.page_size, *x.shape[2:])[order] for x in arrays]
        fields["page_table"] = np.argsort(order).reshape(entries, -1).astype(np.int32)
    return arrays, fields


def _score_arrays(
    signature: PassSignature, heads: int, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The arrays of the score terms: those whose gradient is checked, and the others."""
    has = signature.features.__contains__
    normal = lambda *shape: np.asarray(rng.standard_normal(shape) / 4, np.float32)
    arrays: dict[str, np.ndarray] = {}
    for n, x in enumerate(signature.score_arrays):
        shape = heads, signature.queries if x.by_query else 1, signature.keys if x.by_key else 1
        # A bias that is constant along a row has a gradient of 0, against which no error is small.
        name = ("bias" if x.by_key else "row bias") if x.is_bias else f"score array {n}"
        arrays[name] = normal(*shape).astype(x.dtype)
    if has("Relative"):
        arrays["table"] = normal(heads, 70)
    is_learned = any(feature.startswith("gradient") for feature in signature.features)
    learned = {name: x for name, x in arrays.items() if is_learned and name != "row bias"}
    fixed = {name: x for name, x in arrays.items() if name not in learned}
    if has("Scale") and signature.stored_dtype == signature.dtype:
        fixed["scale"] = np.array(signature.head_sizes[0] ** -0.5, np.float32)
    if has("Alibi"):
        fixed["alibi_slopes"] = np.geomspace(2**-8, 2**-10, heads, dtype=np.float32)
    if has("sinks"):
        fixed["sinks"] = 4 * normal(heads)
    return learned, fixed


def _scoring(signature: PassSignature, arrays: dict[str, jax.Array]) -> dict[str, Any]:
    """The keywords of a call whose score terms read these arrays."""
    has = signature.features.__contains__
    options: dict[str, Any] = {x: arrays.get(x) for x in ("scale", "alibi_slopes", "sinks")}
    options["bias"], options["score"] = arrays.get("bias", arrays.get("row bias")), ()
    if has("ElementwiseTerm"):
        read = [x for name, x in sorted(arrays.items()) if name.startswith("score array")]
        options["score"] += (scores.elementwise(_gated, *read),)
    if has("Relative"):
        options["score"] += (scores.relative(arrays["table"], left=60),)
    if has("SoftCap"):
        options["softcap"] = 20.0
    if has("dropout"):
        options |= dict(dropout_rate=0.1, dropout_rng=jax.random.key(0))
    return options


def _gated(score: jax.Array, i: jax.Array, j: jax.Array, *gains: jax.Array) -> jax.Array:
    for gain in gains:
        score *= 1 + gain.astype(score.dtype) / 2
    return score - jnp.abs(i - j) / 1024
