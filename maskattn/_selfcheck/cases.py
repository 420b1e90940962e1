"""The calls that `python -m maskattn.selfcheck` makes, and how it judges their results."""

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
from maskattn._processes import jobs
from maskattn.pallas.gpu import ARCHS, Gpu, UnsupportedError
from maskattn.pallas.kernels.tcgen05 import MAX_HEAD_SIZE

type Outputs = dict[str, Any]

# Rounding the weights and the result to bfloat16 costs about a quarter of this.
_TOLERANCE = 2.0**-6
_FLOAT32_TOLERANCE = 2.0**-11  # One rounding to TF32. Plain bfloat16 is several times that.
_MAX_FLOAT32_HEAD_SIZE = 128

# More tiles than any pipeline has stages, and a last one that is not a multiple of 8 rows.
_TOKENS = 651
_PADDING = 150  # Leaves a whole tile of queries empty, and a part of the next.
_SEQUENCES, _SHORT = 60, 300
_CAPACITY, _PAGE_SIZE = 1024, 16
_LENGTHS = np.array([901, 37, 0], np.int32)
_QUANTISED_SCALE = 2.0**-5
_UNTUNED = {"xla_gpu_autotune_level": 0}  # Tuning the reference would take longer than running it.


class WrongResultError(Exception):
    """A kernel ran, and gave something else than the reference."""


class Case(NamedTuple):
    """A call whose inputs hold NaN wherever the contract says that it changes nothing."""

    run: Callable[..., Outputs]  # Of `(implementation, data, *arrays)`. Each is `[B, token, ...]`.
    data: Any  # Masks and the like. As constants, they would let the compiler build the schedule.
    arrays: tuple[np.ndarray, ...]  # In bfloat16 or float32.
    empty: np.ndarray  # `[B, token]`: where every result must be exactly 0.
    dense: Callable[..., Outputs] | None = None  # The reference's `run`, where that has a cache.
    repeats: int = 1  # How many runs must give the same bits.

    @property
    def tolerance(self) -> float:
        is_float32 = any(x.dtype == np.float32 for x in self.arrays)
        return _FLOAT32_TOLERANCE if is_float32 else _TOLERANCE


def error(case: Case, implementation: Any) -> float:
    """The largest relative error of any row. Raises `WrongResultError` if it is too large."""
    clean = [np.nan_to_num(x.astype(np.float32)) for x in case.arrays]
    with jax.default_matmul_precision("highest"):
        reference = functools.partial(case.dense or case.run, "reference")
        wanted = jax.jit(reference, compiler_options=_UNTUNED)(case.data, *clean)
    run = jax.jit(functools.partial(case.run, implementation))
    got, *others = (jax.device_get(run(case.data, *case.arrays)) for _ in range(case.repeats))
    worst = max(_row_error(name, got, wanted, case) for name in wanted)
    for name, x in got.items():
        if any(other[name].tobytes() != x.tobytes() for other in others):
            raise WrongResultError(f"{name} differs from run to run")
    return worst


def _row_error(name: str, results: Outputs, reference: Outputs, case: Case) -> float:
    got, wanted = (np.asarray(x[name], np.float64) for x in (results, reference))
    if not np.isfinite(got).all():
        raise WrongResultError(f"{name} is not finite")
    if got[case.empty].any():
        raise WrongResultError(f"{name} is not 0 in an empty row")
    # A row whose terms cancel still has their rounding errors, so none counts as smaller than the
    # mean. Those of dQ are as large as the row's output, and cancel fully if it sees one key.
    sizes = np.linalg.norm(wanted, axis=-1)
    sizes = np.maximum(sizes, sizes[~case.empty].mean())
    if name == "dQ":
        sizes = np.maximum(sizes, np.linalg.norm(reference["output"], axis=-1))
    errors = np.linalg.norm(got - wanted, axis=-1) / sizes
    if not errors.max() <= case.tolerance:
        where = [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]
        raise WrongResultError(f"{name} is off by {_percent(errors.max())} at {where}")
    return float(errors.max())


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _arrays(
    seed: int, dtype: DTypeLike, hidden: np.ndarray, head_size: int, *heads: int
) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    normals = [rng.standard_normal((*hidden.shape, n, head_size)) for n in heads]
    return [np.where(hidden[..., None, None], np.nan, x).astype(dtype) for x in normals]


def _named(output: jax.Array, lse: jax.Array) -> Outputs:
    # An empty row's -inf becomes 0, and an absolute error a relative one.
    return {"output": output, "exp(lse)": jnp.exp(lse)[..., None]}


def _training(
    head_size: int,
    dtype: DTypeLike,
    *,
    gradients: bool = False,
    features: bool = False,
    many: bool = False,
) -> Case:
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
            return _named(*attend(q, k, v, return_residual=True))
        output, backward = jax.vjp(attend, q, k, v)
        return dict(zip(("output", "dQ", "dK", "dV"), (output, *backward(cotangent))))

    return Case(run, data, tuple(_arrays(1, dtype, padded, head_size, 2, 1, 1, 2)), padded)


def _rising(head_size: int, dtype: DTypeLike) -> Case:
    """Keys that grow, so that some rows of a tile find a much larger score and others do not."""
    nothing = np.zeros((1, _TOKENS), bool)
    q, k, v = _arrays(5, dtype, nothing, head_size, 2, 2, 2)
    k = (k * np.linspace(1, 12, _TOKENS)[:, None, None]).astype(dtype)

    def run(implementation: Any, _: None, *arrays: Any) -> Outputs:
        return {"output": maskattn.dot_product_attention(*arrays, implementation=implementation)}

    return Case(run, None, (q, k, v), nothing)


def _scores(head_size: int, dtype: DTypeLike) -> Case:
    """`_training` with a table, a function for each of score and mask, and blocks."""
    plain, rng = _training(head_size, dtype), np.random.default_rng(0)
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
    head_size: int, dtype: DTypeLike, *, paged: bool = False, narrow: DTypeLike | None = None
) -> Case:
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
        return _named(*maskattn.dot_product_attention(q, k, v, return_residual=True, **options))

    def from_cache(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        cache = maskattn.KVCache.create(len(q), *k.shape[1:], dtype=cache_dtype, **scales)
        cache = cache.append(k, v).truncate(lengths)
        return _named(*cache.attend(q, implementation=implementation, return_residual=True))

    def from_pages(implementation: Any, lengths: Any, q: Any, k: Any, v: Any) -> Outputs:
        order = np.random.default_rng(4).permutation(unused.size // _PAGE_SIZE)
        cut = lambda x: (x / scale).astype(cache_dtype).reshape(-1, _PAGE_SIZE, *x.shape[2:])
        table = np.where(unused[:, ::_PAGE_SIZE], -1, np.argsort(order).reshape(len(q), -1))
        options: Any = dict(scales, implementation=implementation, return_residual=True)
        keys, values = cut(k)[order], cut(v)[order]
        return _named(*maskattn.paged_attention(q, keys, values, table, lengths, **options))

    return Case(from_pages if paged else from_cache, _LENGTHS, arrays, empty, dense)


def _serving(head_size: int, dtype: DTypeLike, *, latent: bool = False) -> Case:
    """A ragged step: single tokens, a prefill chunk, an empty sequence and spare rows."""
    lengths, starts = np.array([901, 150, 0, 37]), np.array([0, 1, 71, 71, 72])
    spare, unused = np.arange(80)[None] >= starts[-1], np.arange(_CAPACITY) >= lengths[:, None]
    # At head size 128 and 256, the keys have 288 and 576 features, and the values 256 and 512.
    size, heads = (head_size * 9 // 4, (16, 1)) if latent else (head_size, (8, 2))
    (query,) = _arrays(2, dtype, spare, size, heads[0])
    order = np.random.default_rng(4).permutation(unused.size // _PAGE_SIZE)
    stored = _arrays(3, dtype, unused, size, heads[1], heads[1])
    pools = [x.reshape(-1, _PAGE_SIZE, *x.shape[2:])[order] for x in stored]
    table = np.where(unused[:, ::_PAGE_SIZE], -1, np.argsort(order).reshape(len(lengths), -1))

    def run(implementation: Any, data: Any, q: Any, k: Any, v: Any) -> Outputs:
        options: Any = dict(data, implementation=implementation, return_residual=True)
        options["value_head_dim"] = 2 * head_size if latent else None
        results = maskattn.paged_attention(q[0], k, None if latent else v, **options)
        return _named(*(x[None] for x in results))

    data = dict(page_table=table, lengths=lengths, query_starts=starts)
    return Case(run, data, (query, *pools), spare)


@dataclasses.dataclass(frozen=True)
class Check:
    """A line of the table. `make(head_size, dtype)` gives its case."""

    make: Callable[[int, DTypeLike], Case]
    dtype: DTypeLike = jnp.bfloat16
    reproducible: bool = False
    needs_float8: bool = False
    on_kernels: bool = True
    is_latent: bool = False
    persistent: bool | None = None
    family: Literal["mma"] | None = None
    is_step: bool = False  # Whether it only decodes.

    def case(self, head_size: int) -> Case:
        return self.make(head_size, self.dtype)._replace(repeats=3 if self.reproducible else 1)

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
        return None

    def implementation(self, arch: str | None, interpret: bool) -> maskattn.Pallas | str:
        options: Any = {x: getattr(self, x) for x in ("reproducible", "persistent", "family")}
        return maskattn.Pallas(arch, interpret, **options) if self.on_kernels else "xla"

    def runs_tcgen05(self, arch: str, head_size: int) -> bool:
        is_served = self.dtype != jnp.float32 and not self.is_step and head_size <= MAX_HEAD_SIZE
        has_it = arch in ARCHS and Gpu.named(arch, self.family).family == "tcgen05"
        return self.on_kernels and is_served and has_it


_both_passes = functools.partial(_training, gradients=True)

CHECKS = {
    "forward": Check(_training),
    "backward": Check(_both_passes),
    "reproducible": Check(_both_passes, reproducible=True),
    "persistent": Check(functools.partial(_both_passes, many=True), persistent=True),
    "rescale": Check(_rising),
    "features": Check(functools.partial(_both_passes, features=True)),
    "scores": Check(_scores),
    "decode": Check(_decoding, is_step=True),
    "paged": Check(functools.partial(_decoding, paged=True), is_step=True),
    "fp8": Check(
        functools.partial(_decoding, narrow=jnp.float8_e4m3fn), needs_float8=True, is_step=True
    ),
    "paged-fp8": Check(
        functools.partial(_decoding, paged=True, narrow=jnp.float8_e4m3fn),
        needs_float8=True,
        is_step=True,
    ),
    "int8": Check(functools.partial(_decoding, narrow=jnp.int8), is_step=True),
    "ragged": Check(_serving, is_step=True),
    "latent": Check(functools.partial(_serving, latent=True), is_latent=True),
    "float32": Check(_both_passes, jnp.float32),
    "float32-decode": Check(_decoding, jnp.float32),
    # The remedies for a fault in the others.
    "mma": Check(_both_passes, family="mma"),
    "xla": Check(_both_passes, on_kernels=False),
}


class Device(NamedTuple):
    kind: str
    arch: str | None  # Of an NVIDIA GPU.
    memory_bytes: int | None


def find_device() -> Device:
    return Device(jax.local_devices()[0].device_kind, compat.device_arch(), jobs.device_bytes())


class Outcome(NamedTuple):
    verdict: str  # "ok" or "skipped", or else a fault: "WRONG", "ERROR", "CRASH" or "TIMEOUT".
    detail: str
    log: str = ""

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("ok", "skipped")


def judge(name: str, head_size: int, arch: str, interpret: bool) -> Iterator[Outcome]:
    """The job that runs one check at one head size."""
    check = CHECKS[name]
    case = check.case(head_size)
    try:
        with jax.default_matmul_precision("default"):  # A higher one keeps float32 off the kernels.
            worst = error(case, check.implementation(arch, interpret))
    except WrongResultError as fault:
        yield Outcome("WRONG", str(fault))
    except ValueError as fault:
        # Only float32, whose tiles are twice as large, may be more than a card can hold.
        refusal = fault if isinstance(fault, UnsupportedError) else fault.__context__
        too_large = isinstance(refusal, UnsupportedError) and "shared memory" in str(refusal)
        if not (too_large and check.dtype == jnp.float32):
            raise
        yield Outcome("skipped", str(refusal))
    else:
        allowed = _percent(case.tolerance)
        yield Outcome("ok", f"largest error of a row {_percent(worst)}, of {allowed} allowed")
