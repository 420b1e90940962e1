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
from maskattn._firstuse.signature import PassSignature
from maskattn._selfcheck import comparison, synthetic
from maskattn._selfcheck.comparison import CheckCase, Outputs, TracedCase, with_lse
from maskattn.pallas.gpu import ARCHS, Gpu, UnsupportedError
from maskattn.pallas.kernels.tcgen05 import MAX_HEAD_SIZE
from maskattn.pallas.kernels.wgmma import wide

_MAX_FLOAT32_HEAD_SIZE = 128
_FP8 = jnp.float8_e4m3fn

# More tiles than any pipeline has stages, and a last one that is not a multiple of 8 rows.
_TOKENS = 651
_PADDING = 150  # Fully masks one tile of queries, and some rows of the next.
_SEQUENCES, _SHORT = 60, 300
_ALIGNED = 768  # A multiple of every tile.
_MANY = 14  # So many sequences of `_ALIGNED` x 4 heads are more work items than any GPU has SMs.
_CAPACITY, _PAGE_SIZES = 1024, (16, 64)  # A tile of keys spans several pages, or one.
_LENGTHS = np.array([901, 37, 0], np.int32)


def _arrays(seed: int, dtype: str, masked: np.ndarray, head_size: int, *heads: int) -> list[Any]:
    return comparison.normals(seed, dtype, masked, *((n, head_size) for n in heads))


def _paging(unused: np.ndarray, page_size: int) -> tuple[np.ndarray, Callable[[Any], Any]]:
    """A shuffled page table, and a function that lays out `[B, slot, ...]` as its pool of pages."""
    order = np.random.default_rng(4).permutation(unused.size // page_size)
    table = np.where(unused[:, ::page_size], -1, np.argsort(order).reshape(len(unused), -1))
    return table, lambda x: x.reshape(-1, page_size, *x.shape[2:])[order]


def _padded(
    head_size: int, dtype: str, gradients: bool = False, features: bool = False, many: bool = False
) -> CheckCase:
    """Causal attention with GQA, over a left-padded sequence and a full one.

    With `many`, there are more work items than any GPU has SMs, and some are fully masked.
    """
    padded = np.arange(_TOKENS) < np.array([[_PADDING], [0]])
    if many:
        padded = np.arange(_SHORT) < np.arange(_SEQUENCES)[:, None] * 37 % _SHORT
    data: dict[str, Any] = dict(mask=masks.causal() & masks.padding(key=~padded))
    options: dict[str, Any] = dict(softcap=20.0, dropout_rate=0.1) if features else {}
    if features:
        rng = np.random.default_rng(0)
        holes = (rng.random((_TOKENS, _TOKENS)) < 0.8) | np.eye(_TOKENS, dtype=bool)
        data["mask"] &= masks.segments(np.arange(_TOKENS)[None] // 400) & holes
        data |= dict(
            bias=rng.standard_normal((2, _TOKENS, _TOKENS), np.float32) / 4,
            sinks=np.array([0.5, -1], np.float32),
            alibi_slopes=np.array([2**-8, 2**-10], np.float32),
            dropout_rng=jax.random.key(0),
        )

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Outputs:
        attend = functools.partial(
            maskattn.dot_product_attention, implementation=implementation, **data, **options
        )
        if not gradients:
            return with_lse(*attend(q, k, v, return_residual=True))
        output, backward = jax.vjp(attend, q, k, v)
        return dict(zip(("output", "dQ", "dK", "dV"), (output, *backward(cotangent))))

    return CheckCase(run, data, tuple(_arrays(1, dtype, padded, head_size, 2, 1, 1, 2)), padded)


def _growing_keys(head_size: int, dtype: str) -> CheckCase:
    """Keys of growing norm, so that the online softmax rescales some rows of a tile, not all."""
    no_rows = np.zeros((1, _TOKENS), bool)
    q, k, v = _arrays(5, dtype, no_rows, head_size, 2, 2, 2)
    k = (k * np.linspace(1, 12, _TOKENS)[:, None, None]).astype(dtype)

    def run(implementation: Any, _: None, *arrays: Any) -> Outputs:
        return {"output": maskattn.dot_product_attention(*arrays, implementation=implementation)}

    return CheckCase(run, None, (q, k, v), no_rows)


def _scores(head_size: int, dtype: str) -> CheckCase:
    """`_padded` with a relative bias table, a score function, a mask function and a block mask."""
    plain, rng = _padded(head_size, dtype), np.random.default_rng(0)
    chosen = (rng.random((2, 7, 7)) < 0.7) | np.eye(7, dtype=bool)
    mask = masks.blocks(chosen, size=100) & masks.elementwise(lambda i, j: (i - j) % 9 != 4)
    table, gain = (rng.standard_normal(shape, np.float32) for shape in ((2, 70), (2, 1, _TOKENS)))

    def gated(score: Any, i: Any, j: Any, gain: Any) -> jax.Array:
        return score * jax.nn.sigmoid(gain) - jnp.log1p(1.0 * (i - j)) / 4  # NaN for later keys.

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any, cotangent: Any) -> Outputs:
        def attend(q: Any, k: Any, v: Any, table: Any) -> jax.Array:
            score = scores.elementwise(gated, data["gain"]), scores.relative(table, left=60)
            options: Any = dict(mask=data["mask"], score=score, implementation=implementation)
            return maskattn.dot_product_attention(q, k, v, **options)

        output, backward = jax.vjp(attend, q, k, v, data["table"])
        *d_qkv, d_table = backward(cotangent)
        d_table = jnp.where(
            plain.masked_rows[..., None, None], 0, d_table
        )  # The same for each token.
        return dict(zip(("output", "dQ", "dK", "dV", "dTable"), (output, *d_qkv, d_table)))

    mask = plain.data["mask"] & mask
    return plain._replace(run=run, data=dict(mask=mask, table=table, gain=gain))


def _decoding(head_size: int, dtype: str, page_size: int = 0, quantised: Any = None) -> CheckCase:
    """One decode step over a long sequence, a short one and an empty one."""
    empty, unused = _LENGTHS[:, None] == 0, np.arange(_CAPACITY) >= _LENGTHS[:, None]
    (query,) = _arrays(2, dtype, empty, head_size, 8)
    stored = _arrays(3, dtype, unused, head_size, 2, 2)
    cache_dtype, scale = (quantised, synthetic.QUANTISED_SCALE) if quantised else (dtype, 1.0)
    if quantised == jnp.int8:  # int8 has no NaN.
        stored = [np.nan_to_num(x.astype(np.float32), nan=3).clip(-3, 3) for x in stored]
    scales: dict[str, Any] = dict(key_scale=scale, value_scale=scale) if quantised else {}
    # Rounded beforehand, so that the reference sees the numbers that the cache holds.
    stored = [(x / scale).astype(cache_dtype).astype(np.float32) * scale for x in stored]
    arrays = query, *(x.astype(dtype) for x in stored)

    def dense(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        options = dict(mask=masks.lengths(key=lengths), implementation=implementation)
        return with_lse(*maskattn.dot_product_attention(q, k, v, return_residual=True, **options))

    def from_cache(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        cache = maskattn.KVCache.create(len(q), *k.shape[1:], dtype=cache_dtype, **scales)
        cache = cache.append(k, v).truncate(lengths)
        return with_lse(*cache.attend(q, implementation=implementation, return_residual=True))

    def from_pages(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        table, to_pool = _paging(unused, page_size)
        options: Any = dict(scales, implementation=implementation, return_residual=True)
        keys, values = (to_pool((x / scale).astype(cache_dtype)) for x in (k, v))
        return with_lse(*maskattn.paged_attention(q, keys, values, table, lengths, **options))

    return CheckCase(from_pages if page_size else from_cache, _LENGTHS, arrays, empty, dense)


def _serving(head_size: int, dtype: str, page_size: int, latent: bool = False) -> CheckCase:
    """A ragged step: single tokens, a prefill chunk, an empty sequence and spare rows."""
    lengths, starts = np.array([901, 150, 0, 37]), np.array([0, 1, 71, 71, 72])
    spare, unused = np.arange(80)[None] >= starts[-1], np.arange(_CAPACITY) >= lengths[:, None]
    # MLA at head size 128 and 256 has keys of 288 and 576 features, and values of 256 and 512.
    size, heads = (head_size * 9 // 4, (16, 1)) if latent else (head_size, (8, 2))
    (query,) = _arrays(2, dtype, spare, size, heads[0])
    table, to_pool = _paging(unused, page_size)
    pools = map(to_pool, _arrays(3, dtype, unused, size, heads[1], heads[1]))

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any) -> Outputs:
        options: Any = dict(data, implementation=implementation, return_residual=True)
        options["value_head_dim"] = 2 * head_size if latent else None
        results = maskattn.paged_attention(q[0], k, None if latent else v, **options)
        return with_lse(*(x[None] for x in results))

    data = dict(page_table=table, lengths=lengths, query_starts=starts)
    return CheckCase(run, data, (query, *pools), spare)


def _on_both_grids(signature: PassSignature, config: Pallas) -> Iterator[tuple[CheckCase, Any]]:
    """On the no-loop grid, and on the persistent grid if the GPU's kernels have one."""
    has_persistent = Gpu.named(str(config.arch)).family != "mma"
    batch = _MANY * _ALIGNED // max(signature.queries, 128) * 2 // signature.group
    if config.interpret:  # Filling all SMs would take the interpreter minutes.
        batch = 2
        config = PallasOnFewSms(**vars(config), sm_count=synthetic.FEW_SMS)
    for persistent in (False, True) if has_persistent else (False,):
        yield synthetic.case(signature, batch), dataclasses.replace(config, persistent=persistent)


def _training(*features: str, tokens: int = _ALIGNED, group: int = 2) -> PassSignature:
    """Both passes of self-attention. `SelfCheck.runs` fills in the dtypes and head sizes."""
    return PassSignature("", "", (0, 0), tokens, tokens, group, features=features, backward=True)


@dataclasses.dataclass(frozen=True)
class SelfCheck:
    """A table row: the case of `make(head_size, dtype)`, or one for each of `signatures`."""

    make: Callable[..., CheckCase] | None = None
    dtype: str = "bfloat16"
    config: Pallas = Pallas()  # noqa: RUF009
    quantised: Any = None  # The dtype of an FP8 or int8 cache, which `make` also takes.
    on_kernels: bool = True
    is_latent: bool = False
    only_decodes: bool = False
    is_paged: bool = False  # Then `make` also takes each page size.
    signatures: tuple[PassSignature, ...] = ()

    def runs(self, head_size: int, arch: str, interpret: bool) -> Iterator[tuple[CheckCase, Any]]:
        """Each case, with its implementation."""
        config = dataclasses.replace(self.config, arch=arch, interpret=interpret)
        if self.make is not None:
            cache = dict(quantised=self.quantised) if self.quantised else {}
            for paging in zip(_PAGE_SIZES) if self.is_paged else [()]:
                case = self.make(head_size, self.dtype, *paging, **cache)
                repeated = case._replace(repeats=3 if config.reproducible else 1)
                yield repeated, config if self.on_kernels else "xla"
        for signature in self.signatures:
            sized = signature._replace(head_sizes=(head_size, head_size))
            typed = sized._replace(dtype=self.dtype, stored_dtype=self.dtype)
            yield from _on_both_grids(typed, config)

    def why_not(self, arch: str, head_size: int) -> str | None:
        """The reason to skip this check, if there is one."""
        if self.on_kernels and arch not in ARCHS:
            return f'{arch} has no kernels, and gets "xla"'
        if self.quantised == _FP8 and not Gpu.named(arch).converts_float8:
            return f'{arch} gets "xla" for FP8'
        if self.config.persistent and Gpu.named(arch).family == "mma":
            return f"{arch} has no persistent grid"
        if self.config.family and Gpu.named(arch).fallback is None:
            return f"{arch} has no tcgen05 kernels for mma to stand in for"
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
        has_it = arch in ARCHS and Gpu.named(arch, self.config.family).family == "tcgen05"
        return self.on_kernels and is_served and has_it


_both_passes = functools.partial(_padded, gradients=True)
_decode_check = functools.partial(SelfCheck, _decoding, only_decodes=True)

CHECKS = {
    "training": SelfCheck(signatures=(_training("Range"), _training())),
    "documents": SelfCheck(signatures=(_training("Range", "Ids"),)),
    "forward": SelfCheck(_padded),
    "backward": SelfCheck(_both_passes),
    "short": SelfCheck(signatures=tuple(_training(tokens=n, group=1) for n in (64, 197, 512))),
    "reproducible": SelfCheck(_both_passes, config=Pallas(reproducible=True)),
    "persistent": SelfCheck(
        functools.partial(_both_passes, many=True), config=Pallas(persistent=True)
    ),
    "rescale": SelfCheck(_growing_keys),
    "features": SelfCheck(functools.partial(_both_passes, features=True)),
    "scores": SelfCheck(_scores),
    "decode": _decode_check(),
    "paged": _decode_check(is_paged=True),
    "fp8": _decode_check(quantised=_FP8),
    "paged-fp8": _decode_check(quantised=_FP8, is_paged=True),
    "int8": _decode_check(quantised=jnp.int8),
    "paged-int8": _decode_check(quantised=jnp.int8, is_paged=True),
    "ragged": SelfCheck(_serving, only_decodes=True, is_paged=True),
    "latent": SelfCheck(functools.partial(_serving, latent=True), is_latent=True, is_paged=True),
    "float32": SelfCheck(_both_passes, "float32", signatures=(_training("Range"),)),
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
