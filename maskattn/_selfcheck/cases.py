"""The calls that `python -m maskattn.selfcheck` makes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from maskattn import masks, scores
from maskattn._base import compat
from maskattn._config import Pallas, PallasOnFewSms
from maskattn._firstuse.check_cache import CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature, ScoreArray
from maskattn._selfcheck import comparison, synthetic
from maskattn._selfcheck.comparison import CheckCase, Outputs, TracedCase, with_lse
from maskattn.pallas.gpu import ARCHS, Gpu, UnsupportedError
from maskattn.pallas.kernels.tcgen05 import MAX_HEAD_SIZE
from maskattn.pallas.kernels.wgmma import wide

_MAX_FLOAT32_HEAD_SIZE = 128
_FP8 = "float8_e4m3fn"

# More tiles than any pipeline has stages, and a last one that is not a multiple of 8 rows.
_TOKENS = 651
_ALIGNED = 768  # A multiple of every tile.
_FILLING_BATCH = 14  # With `_ALIGNED` tokens and 4 heads: more work items than any GPU has SMs.
_CAPACITY = 1024
_PAGE_SIZES = 16, 64  # A tile of keys spans several pages, or one.


def _left_padded(padding: Any = (150, 0), tokens: int = _TOKENS) -> masks.Mask:
    """A causal mask. The default padding fully masks one tile of queries and part of the next."""
    return masks.causal() & masks.padding(key=np.arange(tokens) >= np.array(padding)[:, None])


def _forward(sig: PassSignature) -> CheckCase:
    return synthetic.build(sig._replace(backward=False), _left_padded())


def _both_passes(sig: PassSignature) -> CheckCase:
    return synthetic.build(sig, _left_padded())


def _many_work_items(sig: PassSignature) -> CheckCase:
    """More work items than any GPU has SMs, of which some are fully masked."""
    batch, tokens = 60, 300
    mask = _left_padded(np.arange(batch) * 37 % tokens, tokens)
    return synthetic.build(sig._replace(queries=tokens, keys=tokens), mask, batch)


def _growing_keys(sig: PassSignature) -> CheckCase:
    """Keys of growing norm, so that the online softmax rescales some rows of a tile, not all."""
    no_rows = np.zeros((1, _TOKENS), bool)
    q, k, v = comparison.normals(5, sig.dtype, no_rows, *[(2, sig.head_sizes[0])] * 3)
    k = (k * np.linspace(1, 12, _TOKENS)[:, None, None]).astype(sig.dtype)

    def run(implementation: Any, _: None, *arrays: Any) -> Outputs:  # exp(lse) could overflow.
        return {"output": maskattn.dot_product_attention(*arrays, implementation=implementation)}

    return CheckCase(run, None, (q, k, v), no_rows)


def _features(sig: PassSignature) -> CheckCase:
    """Documents, a dense mask, a bias, a soft cap, ALiBi, sinks and dropout."""
    dense = np.random.default_rng(0).random((_TOKENS, _TOKENS)) < 0.8
    dense |= np.eye(_TOKENS, dtype=bool)
    mask = _left_padded() & (masks.segments(np.arange(_TOKENS)[None] // 400) & dense)
    bias = ScoreArray(is_bias=True, dtype="float32", by_query=True, by_key=True)
    features = "SoftCap", "Alibi", "sinks", "dropout"
    return synthetic.build(sig._replace(score_arrays=(bias,), features=features), mask)


def _scores(sig: PassSignature) -> CheckCase:
    """A relative bias table, a score function, a mask function and a block mask."""
    rng = np.random.default_rng(0)
    chosen = (rng.random((2, 7, 7)) < 0.7) | np.eye(7, dtype=bool)
    sparse = masks.blocks(chosen, size=100) & masks.elementwise(lambda i, j: (i - j) % 9 != 4)
    table, gain = (rng.standard_normal(shape, np.float32) for shape in ((2, 70), (2, 1, _TOKENS)))

    def gated(score: Any, i: Any, j: Any, gain: Any) -> jax.Array:
        return score * jax.nn.sigmoid(gain) - jnp.log1p(1.0 * (i - j)) / 4  # NaN for later keys.

    def keywords(arrays: Any) -> dict[str, Any]:
        relative = scores.relative(jnp.stack([arrays[name] for name in learned]), left=60)
        return dict(score=(scores.elementwise(gated, arrays["gain"]), relative))

    learned = {f"head {n}'s table": x for n, x in enumerate(table)}  # Each is compared on its own.
    terms = synthetic.ScoreTerms(learned, dict(gain=gain), keywords)
    return synthetic.build(sig, _left_padded() & sparse, terms=terms)


def _decoding(sig: PassSignature) -> CheckCase:
    """One decode step over a long sequence, a short one and an empty one."""
    lengths, head_size = np.array([901, 37, 0], np.int32), sig.head_sizes[0]
    empty, unused = lengths[:, None] == 0, np.arange(_CAPACITY) >= lengths[:, None]
    (query,) = comparison.normals(2, sig.dtype, empty, (8, head_size))
    stored = comparison.normals(3, sig.dtype, unused, (2, head_size), (2, head_size))
    is_quantised = sig.stored_dtype != sig.dtype
    scale = synthetic.QUANTISED_SCALE if is_quantised else 1.0
    scales: dict[str, Any] = dict(key_scale=scale, value_scale=scale) if is_quantised else {}
    if is_quantised:  # Rounded beforehand, so that the reference sees what the cache holds.
        stored = [(synthetic.quantise(x, sig) * scale).astype(sig.dtype) for x in stored]

    def without_cache(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        options = dict(mask=masks.lengths(key=lengths), implementation=implementation)
        return with_lse(*maskattn.dot_product_attention(q, k, v, return_residual=True, **options))

    def from_cache(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        cache = maskattn.KVCache.create(len(q), *k.shape[1:], dtype=sig.stored_dtype, **scales)
        cache = cache.append(k, v).truncate(lengths)
        return with_lse(*cache.attend(q, implementation=implementation, return_residual=True))

    def from_pages(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        quantised = [(x / scale).astype(sig.stored_dtype) for x in (k, v)]
        (keys, values), table = synthetic.to_pages(quantised, unused, sig.page_size)
        options: Any = dict(scales, implementation=implementation, return_residual=True)
        return with_lse(*maskattn.paged_attention(q, keys, values, table, lengths, **options))

    run = from_pages if sig.page_size else from_cache
    return CheckCase(run, lengths, (query, *stored), empty, run_reference=without_cache)


def _serving(sig: PassSignature) -> CheckCase:
    """A ragged step: single tokens, a prefill chunk, an empty sequence and spare rows."""
    lengths, starts = np.array([901, 150, 0, 37]), np.array([0, 1, 71, 71, 72])
    spare, unused = np.arange(80)[None] >= starts[-1], np.arange(_CAPACITY) >= lengths[:, None]
    heads, key_heads, key_size, latent_size = 8, 2, sig.head_sizes[0], None
    if sig.is_latent:  # Head size 256 stands for MLA's keys of 576 features and values of 512.
        heads, key_heads, key_size, latent_size = 16, 1, key_size * 9 // 4, key_size * 2
    (query,) = comparison.normals(2, sig.dtype, spare, (heads, key_size))
    stored = comparison.normals(3, sig.dtype, unused, *[(key_heads, key_size)] * 2)
    pools, table = synthetic.to_pages(stored, unused, sig.page_size)

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any) -> Outputs:
        options: Any = dict(data, implementation=implementation, return_residual=True)
        v = None if sig.is_latent else v
        results = maskattn.paged_attention(q[0], k, v, value_head_dim=latent_size, **options)
        return with_lse(*(x[None] for x in results))

    data = dict(page_table=table, lengths=lengths, query_starts=starts)
    return CheckCase(run, data, (query, *pools), spare)


class _Training(NamedTuple):
    """Both passes of self-attention, under a mask that has these classes of leaves."""

    leaves: tuple[str, ...] = ()
    tokens: int = _ALIGNED
    group: int = 2

    def runs(self, sig: PassSignature, config: Pallas) -> Iterator[tuple[CheckCase, Pallas]]:
        """On the no-loop grid, and on the persistent grid if the GPU's kernels have one."""
        leaves, tokens, group = self
        sig = sig._replace(queries=tokens, keys=tokens, group=group, features=leaves)
        has_persistent = Gpu.named(str(config.arch)).family != "mma"
        batch = _FILLING_BATCH * _ALIGNED // max(tokens, 128) * 2 // group
        if config.interpret:  # Filling all SMs would take the interpreter minutes.
            batch = 2
            config = PallasOnFewSms(**vars(config), sm_count=synthetic.FEW_SMS)
        for persistent in (False, True) if has_persistent else (False,):
            yield synthetic.case(sig, batch), dataclasses.replace(config, persistent=persistent)


@dataclasses.dataclass(frozen=True)
class SelfCheck:
    """A row of the table: `make`'s case at each page size, then each of `training` on each grid."""

    make: Callable[[PassSignature], CheckCase] | None = None
    dtype: str = "bfloat16"
    config: Pallas = Pallas()  # noqa: RUF009
    quantised: str | None = None  # The dtype of an FP8 or int8 cache.
    page_sizes: tuple[int | None, ...] = (None,)
    training: tuple[_Training, ...] = ()
    on_kernels: bool = True  # False checks "xla".
    is_latent: bool = False
    only_decodes: bool = False

    def runs(self, head_size: int, arch: str, interpret: bool) -> Iterator[tuple[CheckCase, Any]]:
        """Each case, with its implementation."""
        config = dataclasses.replace(self.config, arch=arch, interpret=interpret)
        dtypes, sizes = (self.dtype, self.quantised or self.dtype), (head_size, head_size)
        sig = PassSignature(*dtypes, sizes, _TOKENS, _TOKENS, group=2, backward=True)
        if self.make is not None:
            for page_size in self.page_sizes:
                case = self.make(sig._replace(page_size=page_size, is_latent=self.is_latent))
                repeated = case._replace(repeats=3 if config.reproducible else 1)
                yield repeated, config if self.on_kernels else "xla"
        for training in self.training:
            yield from training.runs(sig, config)

    def why_not(self, arch: str, head_size: int) -> str | None:
        """The reason to skip this check, if there is one."""
        if self.on_kernels and arch not in ARCHS:
            return f'{arch} has no kernels, and gets "xla"'
        if self.quantised == _FP8 and not Gpu.named(arch).converts_float8:
            return f'{arch} gets "xla" for FP8'
        if self.config.persistent and Gpu.named(arch).family == "mma":
            return f"{arch} has no persistent grid"
        if self.config.family and Gpu.named(arch).fallback is None:
            return f"{arch} has no tcgen05 kernels, so needs no mma workaround"
        if self.is_latent and arch != "sm90":
            return f'{arch} gets "xla" for latent attention'
        if self.is_latent and head_size % 64:
            return "latent attention is checked at multiples of 64"
        if self.dtype == "float32" and head_size > _MAX_FLOAT32_HEAD_SIZE:
            return f'float32 gets "xla" above head size {_MAX_FLOAT32_HEAD_SIZE}'
        if self.on_kernels and head_size > wide.NEEDED_ABOVE:
            if arch != "sm90":
                return f'{arch} gets "xla" above head size {wide.NEEDED_ABOVE}'
            if self.quantised or self.is_latent or self.config.persistent:
                return f"there is no such kernel above head size {wide.NEEDED_ABOVE}"
        return None

    def runs_tcgen05(self, arch: str, head_size: int) -> bool:
        is_served = self.dtype != "float32" and not self.only_decodes and head_size <= MAX_HEAD_SIZE
        has_tcgen05 = arch in ARCHS and Gpu.named(arch, self.config.family).family == "tcgen05"
        return self.on_kernels and is_served and has_tcgen05


_CAUSAL = _Training(("Range",))
_decode_check = functools.partial(SelfCheck, _decoding, only_decodes=True)

CHECKS = {
    "training": SelfCheck(training=(_CAUSAL, _Training())),
    "documents": SelfCheck(training=(_Training(("Range", "Ids")),)),
    "forward": SelfCheck(_forward),
    "backward": SelfCheck(_both_passes),
    "short": SelfCheck(training=tuple(_Training(tokens=n, group=1) for n in (64, 197, 512))),
    "reproducible": SelfCheck(_both_passes, config=Pallas(reproducible=True)),
    "persistent": SelfCheck(_many_work_items, config=Pallas(persistent=True)),
    "rescale": SelfCheck(_growing_keys),
    "features": SelfCheck(_features),
    "scores": SelfCheck(_scores),
    "decode": _decode_check(),
    "paged": _decode_check(page_sizes=_PAGE_SIZES),
    "fp8": _decode_check(quantised=_FP8),
    "paged-fp8": _decode_check(quantised=_FP8, page_sizes=_PAGE_SIZES),
    "int8": _decode_check(quantised="int8"),
    "paged-int8": _decode_check(quantised="int8", page_sizes=_PAGE_SIZES),
    "ragged": SelfCheck(_serving, page_sizes=_PAGE_SIZES, only_decodes=True),
    "latent": SelfCheck(_serving, page_sizes=_PAGE_SIZES, is_latent=True),
    "float32": SelfCheck(_both_passes, "float32", training=(_CAUSAL,)),
    "float32-decode": SelfCheck(_decoding, "float32"),
    # The workarounds that the report suggests when a check above fails.
    "mma": SelfCheck(_both_passes, config=Pallas(family="mma")),
    "xla": SelfCheck(_both_passes, on_kernels=False),
}


class DeviceInfo(NamedTuple):
    kind: str
    arch: str | None  # Of an NVIDIA GPU.
    memory_bytes: int | None
    gpu: GpuIdentity | None = None


def find_device() -> DeviceInfo:
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return DeviceInfo(device.device_kind, compat.device_arch(), memory, GpuIdentity.current())


def run_check(name: str, head_size: int, arch: str, interpret: bool) -> comparison.Events:
    """The job that runs one check at one head size."""
    check = CHECKS[name]
    try:
        runs = check.runs(head_size, arch, interpret)
        yield from comparison.compare(TracedCase.of(*run) for run in runs)
    except ValueError as fault:
        # Only float32, whose tiles are twice as large, may not fit a GPU's SMEM.
        refusal = fault if isinstance(fault, UnsupportedError) else fault.__context__
        too_large = isinstance(refusal, UnsupportedError) and "shared memory" in str(refusal)
        if not (too_large and check.dtype == "float32"):
            raise
        yield CheckOutcome("skipped", str(refusal))
