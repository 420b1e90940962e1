"""The calls that `python -m maskattn.selfcheck` makes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import maskattn
from maskattn import masks, scores
from maskattn._base import compat
from maskattn._config import PallasOnFewSms
from maskattn._firstuse.check_cache import CheckOutcome
from maskattn._firstuse.gate import Launching
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._processes import jobs
from maskattn._selfcheck import comparison, synthetic
from maskattn._selfcheck.comparison import CheckCase, Outputs, TracedCase, with_lse
from maskattn.pallas.gpu import ARCHS, Gpu, UnsupportedError
from maskattn.pallas.kernels.tcgen05 import MAX_HEAD_SIZE
from maskattn.pallas.kernels.wgmma import wide

_MAX_FLOAT32_HEAD_SIZE = 128

# More tiles than any pipeline has stages, and a last one that is not a multiple of 8 rows.
_TOKENS = 651
_PADDING = 150  # Leaves a whole tile of queries empty, and a part of the next.
_SEQUENCES, _SHORT = 60, 300
_ALIGNED = 768  # A multiple of every tile.
_MANY = (
    14  # Such sequences, of 4 query heads, are more work items than any card has multiprocessors.
)
_CAPACITY, _PAGE_SIZES = 1024, (16, 64)  # A tile of keys spans several pages, or one.
_LENGTHS = np.array([901, 37, 0], np.int32)
_QUANTISED_SCALE = 2.0**-5


def _arrays(
    seed: int, dtype: DTypeLike, hidden: np.ndarray, head_size: int, *heads: int
) -> list[np.ndarray]:
    return comparison.normals(seed, dtype, hidden, *((n, head_size) for n in heads))


def _padded(
    head_size: int,
    dtype: DTypeLike,
    *,
    gradients: bool = False,
    features: bool = False,
    many: bool = False,
) -> CheckCase:
    """Causal attention with grouped heads, over a left-padded sequence and a full one.

    With `many`, there are more work items than any card has multiprocessors, and some are empty.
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


def _rising(head_size: int, dtype: DTypeLike) -> CheckCase:
    """Keys that grow, so that some rows of a tile find a much larger score and others do not."""
    nothing = np.zeros((1, _TOKENS), bool)
    q, k, v = _arrays(5, dtype, nothing, head_size, 2, 2, 2)
    k = (k * np.linspace(1, 12, _TOKENS)[:, None, None]).astype(dtype)

    def run(implementation: Any, _: None, *arrays: Any) -> Outputs:
        return {"output": maskattn.dot_product_attention(*arrays, implementation=implementation)}

    return CheckCase(run, None, (q, k, v), nothing)


def _scores(head_size: int, dtype: DTypeLike) -> CheckCase:
    """`_padded` with a table, a function for each of score and mask, and blocks."""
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
        d_table = jnp.where(plain.empty[..., None, None], 0, d_table)  # The same for each token.
        return dict(zip(("output", "dQ", "dK", "dV", "dTable"), (output, *d_qkv, d_table)))

    return plain._replace(
        run=run, data=dict(mask=plain.data["mask"] & mask, table=table, gain=gain)
    )


def _decoding(
    head_size: int, dtype: DTypeLike, page_size: int = 0, *, narrow: DTypeLike | None = None
) -> CheckCase:
    """One step over a long sequence, a short one and an empty one."""
    empty, unused = _LENGTHS[:, None] == 0, np.arange(_CAPACITY) >= _LENGTHS[:, None]
    (query,) = _arrays(2, dtype, empty, head_size, 8)
    stored = _arrays(3, dtype, unused, head_size, 2, 2)
    cache_dtype, scale = (narrow, _QUANTISED_SCALE) if narrow else (dtype, 1.0)
    if narrow == jnp.int8:  # Which has no NaN.
        stored = [np.nan_to_num(x.astype(np.float32), nan=3).clip(-3, 3) for x in stored]
    scales: dict[str, Any] = dict(key_scale=scale, value_scale=scale) if narrow else {}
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
        order = np.random.default_rng(4).permutation(unused.size // page_size)
        cut = lambda x: (x / scale).astype(cache_dtype).reshape(-1, page_size, *x.shape[2:])
        table = np.where(unused[:, ::page_size], -1, np.argsort(order).reshape(len(q), -1))
        options: Any = dict(scales, implementation=implementation, return_residual=True)
        keys, values = cut(k)[order], cut(v)[order]
        return with_lse(*maskattn.paged_attention(q, keys, values, table, lengths, **options))

    return CheckCase(from_pages if page_size else from_cache, _LENGTHS, arrays, empty, dense)


def _serving(
    head_size: int, dtype: DTypeLike, page_size: int, *, latent: bool = False
) -> CheckCase:
    """A ragged step: single tokens, a prefill chunk, an empty sequence and spare rows."""
    lengths, starts = np.array([901, 150, 0, 37]), np.array([0, 1, 71, 71, 72])
    spare, unused = np.arange(80)[None] >= starts[-1], np.arange(_CAPACITY) >= lengths[:, None]
    # At head size 128 and 256, the keys have 288 and 576 features, and the values 256 and 512.
    size, heads = (head_size * 9 // 4, (16, 1)) if latent else (head_size, (8, 2))
    (query,) = _arrays(2, dtype, spare, size, heads[0])
    order = np.random.default_rng(4).permutation(unused.size // page_size)
    stored = _arrays(3, dtype, unused, size, heads[1], heads[1])
    pools = [x.reshape(-1, page_size, *x.shape[2:])[order] for x in stored]
    table = np.where(unused[:, ::page_size], -1, np.argsort(order).reshape(len(lengths), -1))

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any) -> Outputs:
        options: Any = dict(data, implementation=implementation, return_residual=True)
        options["value_head_dim"] = 2 * head_size if latent else None
        results = maskattn.paged_attention(q[0], k, None if latent else v, **options)
        return with_lse(*(x[None] for x in results))

    data = dict(page_table=table, lengths=lengths, query_starts=starts)
    return CheckCase(run, data, (query, *pools), spare)


def _on_both_grids(
    signature: PassSignature, config: maskattn.Pallas
) -> Iterator[tuple[CheckCase, Any]]:
    """With a block for each work item, and with persistent blocks where the card has them.

    The interpreter would take minutes over a full card's work, so it gets a part of the card.
    """
    has_persistent_blocks = Gpu.named(str(config.arch)).family != "mma"
    entries = _MANY * _ALIGNED // max(signature.queries, 128) * 2 // signature.group
    if config.interpret:
        entries = 2
        config = PallasOnFewSms(**vars(config), multiprocessors=synthetic.FEW_MULTIPROCESSORS)
    for persistent in (False, True) if has_persistent_blocks else (False,):
        yield synthetic.case(signature, entries), dataclasses.replace(config, persistent=persistent)


def _self_attention(
    *features: str, tokens: int = _ALIGNED, group: int = 2, dtype: str = "bfloat16"
) -> PassSignature:
    """Both passes."""
    return PassSignature(
        dtype, dtype, (0, 0), tokens, tokens, group, features=features, backward=True
    )


@dataclasses.dataclass(frozen=True)
class SelfCheck:
    """A table row: the case of `make(head_size, dtype)`, or one for each of `signatures`."""

    make: Callable[..., CheckCase] | None = None
    dtype: DTypeLike = jnp.bfloat16
    reproducible: bool = False
    needs_float8: bool = False
    needs_int8: bool = False
    on_kernels: bool = True
    is_latent: bool = False
    persistent: bool | None = None
    family: Literal["mma"] | None = None
    is_step: bool = False  # Whether it only decodes.
    is_paged: bool = False  # Then `make` also takes each page size.
    signatures: tuple[PassSignature, ...] = ()  # Each gets the head size that is checked.

    def runs(self, head_size: int, arch: str, interpret: bool) -> Iterator[tuple[CheckCase, Any]]:
        """Each case, with its implementation."""
        options: Any = {x: getattr(self, x) for x in ("reproducible", "persistent", "family")}
        config = maskattn.Pallas(arch, interpret, **options)
        if self.make is not None:
            for paging in zip(_PAGE_SIZES) if self.is_paged else [()]:
                case = self.make(head_size, self.dtype, *paging)
                repeated = case._replace(repeats=3 if self.reproducible else 1)
                yield repeated, config if self.on_kernels else "xla"
        for signature in self.signatures:
            sized = signature._replace(head_sizes=(head_size, head_size))
            yield from _on_both_grids(sized, config)

    def why_not(self, arch: str, head_size: int) -> str | None:
        if self.on_kernels and arch not in ARCHS:
            return f'{arch} has no kernels, and gets "xla"'
        if self.needs_float8 and not Gpu.named(arch).converts_float8:
            return f'{arch} gets "xla" for FP8'
        if self.persistent and Gpu.named(arch).family == "mma":
            return f"{arch} has no persistent blocks"
        if self.family and Gpu.named(arch).fallback is None:
            return f"{arch} has no tcgen05 kernels for mma to stand in for"
        if self.is_latent and arch != "sm90":
            return f'{arch} gets "xla" for latent attention'
        if self.is_latent and head_size % 64:
            return "latent attention is checked at multiples of 64"
        if self.dtype == jnp.float32 and head_size > _MAX_FLOAT32_HEAD_SIZE:
            return f'float32 gets "xla" above head size {_MAX_FLOAT32_HEAD_SIZE}'
        if self.on_kernels and head_size > wide.ABOVE:
            if arch != "sm90":
                return f'{arch} gets "xla" above head size {wide.ABOVE}'
            if self.needs_float8 or self.needs_int8 or self.is_latent or self.persistent:
                return f"there is no such kernel above head size {wide.ABOVE}"
        return None

    def runs_tcgen05(self, arch: str, head_size: int) -> bool:
        is_served = self.dtype != jnp.float32 and not self.is_step and head_size <= MAX_HEAD_SIZE
        has_it = arch in ARCHS and Gpu.named(arch, self.family).family == "tcgen05"
        return self.on_kernels and is_served and has_it


_both_passes = functools.partial(_padded, gradients=True)
_from_float8 = functools.partial(_decoding, narrow=jnp.float8_e4m3fn)
_from_int8 = functools.partial(_decoding, narrow=jnp.int8)

CHECKS = {
    "training": SelfCheck(signatures=(_self_attention("Range"), _self_attention())),
    "documents": SelfCheck(signatures=(_self_attention("Range", "Ids"),)),
    "forward": SelfCheck(_padded),
    "backward": SelfCheck(_both_passes),
    "short": SelfCheck(
        signatures=tuple(_self_attention(tokens=n, group=1) for n in (64, 197, 512))
    ),
    "reproducible": SelfCheck(_both_passes, reproducible=True),
    "persistent": SelfCheck(functools.partial(_both_passes, many=True), persistent=True),
    "rescale": SelfCheck(_rising),
    "features": SelfCheck(functools.partial(_both_passes, features=True)),
    "scores": SelfCheck(_scores),
    "decode": SelfCheck(_decoding, is_step=True),
    "paged": SelfCheck(_decoding, is_step=True, is_paged=True),
    "fp8": SelfCheck(_from_float8, needs_float8=True, is_step=True),
    "paged-fp8": SelfCheck(_from_float8, needs_float8=True, is_step=True, is_paged=True),
    "int8": SelfCheck(_from_int8, needs_int8=True, is_step=True),
    "paged-int8": SelfCheck(_from_int8, needs_int8=True, is_step=True, is_paged=True),
    "ragged": SelfCheck(_serving, is_step=True, is_paged=True),
    "latent": SelfCheck(functools.partial(_serving, latent=True), is_latent=True, is_paged=True),
    "float32": SelfCheck(
        _both_passes, jnp.float32, signatures=(_self_attention("Range", dtype="float32"),)
    ),
    "float32-decode": SelfCheck(_decoding, jnp.float32),
    # The remedies for a fault in the others.
    "mma": SelfCheck(_both_passes, family="mma"),
    "xla": SelfCheck(_both_passes, on_kernels=False),
}


class DeviceInfo(NamedTuple):
    kind: str
    arch: str | None  # Of an NVIDIA GPU.
    memory_bytes: int | None
    card: GpuIdentity | None = None


def find_device() -> DeviceInfo:
    kind = jax.local_devices()[0].device_kind
    return DeviceInfo(kind, compat.device_arch(), jobs.device_bytes(), GpuIdentity.current())


def run_check(
    name: str, head_size: int, arch: str, interpret: bool
) -> Iterator[Launching | CheckOutcome]:
    """The job that runs one check at one head size."""
    check = CHECKS[name]
    try:
        yield from comparison.compare(
            TracedCase.of(*run) for run in check.runs(head_size, arch, interpret)
        )
    except ValueError as fault:
        # Only float32, whose tiles are twice as large, may be more than a card can hold.
        refusal = fault if isinstance(fault, UnsupportedError) else fault.__context__
        too_large = isinstance(refusal, UnsupportedError) and "shared memory" in str(refusal)
        if not (too_large and check.dtype == jnp.float32):
            raise
        yield CheckOutcome("skipped", str(refusal))
