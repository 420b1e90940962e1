"""Checks the arguments of an attention call, and builds its `Problem`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from maskattn._api.options import Options, StoredKV
from maskattn._backends import reference
from maskattn._base import checks, faults
from maskattn._base.records import maybe
from maskattn._problem import mask_kinds, masks, sources, terms
from maskattn._problem.call_info import CallInfo
from maskattn._problem.coordinates import MAX_OFFSET, Picked
from maskattn._problem.masks import Mask
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.query_tiles import QueryTiles
from maskattn._problem.scores import AlibiScore, as_scores
from maskattn._problem.scoring import Dropout, Scoring
from maskattn._problem.sequences import PaddedCallInfo

FLOAT8, INT8 = QUANTISED = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.int8)
_RANGE = "{} must lie in the range of {}, as must its inverse, got {}"


@dataclasses.dataclass(frozen=True)
class CheckedCall:
    """A problem whose mask is not yet compiled, since the reference evaluates masks densely."""

    info: CallInfo
    mask: Mask | None
    without_mask: Problem
    precision: PrecisionLike
    tiles: QueryTiles | None = None  # In a ragged step, the problem's batch is these query tiles.

    @property
    def is_empty(self) -> bool:
        return 0 in (self.info.batch, self.info.queries, self.info.keys)

    def compile(self) -> Problem:
        with jax.named_scope("maskattn_mask"):
            pattern = maybe(lambda mask: self._tiled(mask._compile(self.info)), self.mask)
        return dataclasses.replace(self._with_failed(), pattern=pattern)

    def run_reference(self) -> AttentionResults:
        results = reference.run(self.without_mask, self._dense_mask(), self.precision)
        return self._with_failed().fill_failed(results)

    def reference_weights(self, einsum: Callable | None) -> jax.Array:
        dense = reference.softmax(self.without_mask, self._dense_mask(), self.precision, einsum)
        failed = self._with_failed().failed
        return dense.weights if failed is None else jnp.where(failed, jnp.nan, dense.weights)

    def _dense_mask(self) -> jax.Array:
        return jnp.array(True) if self.mask is None else self._tiled(self.mask._define(self.info))

    def _tiled[T](self, side_inputs: T) -> T:
        return side_inputs if self.tiles is None else self.tiles.take(side_inputs)

    def _with_failed(self) -> Problem:
        """The problem with all `failed` flags. Evaluate the mask first, as that adds flags."""
        problem = self.without_mask
        flags = [*jax.tree.leaves(problem.failed), *map(self._tiled, self.info.faults)]
        failed = functools.reduce(jnp.logical_or, flags) if flags else None
        not_from_cache = failed is not None and problem.failed is None
        return dataclasses.replace(problem, failed=failed, nan_gradients_ok=not_from_cache)


def check(
    query: object, stored: StoredKV, options: Options, make_info: Callable[..., CallInfo] = CallInfo
) -> CheckedCall:
    with_stats = options.wants_stats()
    quantised, table = stored.key_scale is not None, stored.page_table
    q, k, v = _check_qkv(query, stored.key, stored.value, quantised, paged=table is not None)
    *batch_shape, queries, heads, _ = q.shape
    source: sources.KVSource = sources.DenseKV(k, v)
    if table is not None:
        shared = (None,) * len(batch_shape)  # All sequences read one pool.
        batch_shape = [*table.shape[:-1]]  # In a ragged step, the sequences share `query`.
        source = sources.PagedKV(table, k[shared], v[shared])
        if stored.latent_size is not None:
            source = sources.LatentKV(table, k[shared], stored.latent_size)
    if options.sequences is not None:
        make_info = functools.partial(PaddedCallInfo, sequences=options.sequences)
    info = make_info(tuple(batch_shape), heads, queries, source.length, options.query_offset)
    coordinates = info.coordinates()
    if options.rows is not None:
        info = dataclasses.replace(info, picked=options.rows)
        q = jnp.take(q, options.rows, -3, mode="clip")
        coordinates = dataclasses.replace(coordinates, queries=(Picked(info.query_slots()),))
    is_cache_offset = options.sequences is not None and options.sequences.step is not None
    if isinstance(info.query_offset, jax.core.Tracer) and not is_cache_offset:
        require = functools.partial(info.require, "query_offset", info.query_offset)
        require(lambda x: x >= -MAX_OFFSET, f"be at least {-MAX_OFFSET}")
        require(lambda x: x <= MAX_OFFSET, f"be at most {MAX_OFFSET}")
    dtype = jnp.dtype(jnp.float64 if q.dtype == jnp.float64 else jnp.float32)
    if quantised:
        source = _with_scales(source, stored, info, dtype)

    bias = maybe(lambda x: info.pick(info.per_pair("bias", _check_bias(x))), options.bias)
    mask = _combined_mask(options)
    scoring = _scoring(options, info, bias, q.shape[-1], dtype)
    sinks = maybe(lambda x: _per_head("sinks", x, info, dtype), options.sinks)
    failed = maybe(lambda x: info.per_batch("failed", x), stored.failed)
    problem = Problem(
        q, source, coordinates, scoring, sinks=sinks, failed=failed, with_max_logit=with_stats
    )
    if (tiles := stored.query_tiles) is not None:
        problem = tiles.problem(problem)
    return CheckedCall(info, mask, problem, _check_precision(options.precision), tiles)


def _with_scales(
    source: sources.KVSource, stored: StoredKV, info: CallInfo, dtype: jnp.dtype
) -> sources.KVSource:
    scales: dict[str, Any] = {}
    for name, x in ("key", stored.key_scale), ("value", stored.value_scale):
        assert x is not None
        if is_per_token(x, stored.key):
            scales[f"{name}_token_scale"] = x[..., None, :].astype(dtype)
        else:
            group = info.heads // source.key.shape[-2]
            scales[f"{name}_scale"] = info.per_head(jnp.repeat(x, group, -1).astype(dtype))
    return dataclasses.replace(source, **scales)


def is_per_token(scale: jax.Array | None, storage: Any) -> bool:
    """Whether the scale of `storage [..., S, K, D]` is `[..., K, S]`, rather than per head."""
    return scale is not None and scale.ndim == np.ndim(storage) - 1


def check_storage(name: str, x: object) -> jax.Array:
    """Checks that keys or values have a dtype that a cache may hold."""
    x = checks.array(name, x)
    if x.dtype != INT8 and not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype or int8, got {x.dtype}")
    return jnp.asarray(x)


def _check_qkv(
    query: object, key: object, value: object, quantised: bool, paged: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    names = ("query", "key_pages", "value_pages") if paged else ("query", "key", "value")
    storage = check_storage if quantised else checks.floats
    q, k, v = arrays = checks.floats("query", query), *map(storage, names[1:], (key, value))
    for name, x in zip(names, arrays, strict=True):
        if x.ndim < 3 or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} must have shape [..., length, heads, head_size], with at least one head "
                f"and one feature, got {x.shape}"
            )
        fixed = x.shape[-3:] if paged and name != "query" else x.shape[-2:]
        if checks.is_symbolic(*fixed):
            raise ValueError(
                f"{name} cannot have a symbolic number of heads, head size or page size, got shape "
                f"{x.shape}. Export with numbers for those; batch axes and lengths may be symbolic."
            )
    if q.dtype not in checks.FLOATS:
        raise TypeError(f"query must be bfloat16, float16, float32 or float64, got {q.dtype}")
    if k.dtype != v.dtype or k.dtype not in (QUANTISED if quantised else (q.dtype,)):
        wanted = "both be float8_e4m3fn or both int8" if quantised else "have query's dtype"
        raise TypeError(
            f"{names[1]} and {names[2]} must {wanted}, got query {q.dtype}, {names[1]} {k.dtype} "
            f"and {names[2]} {v.dtype}; cast them yourself"
        )
    shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(names, arrays, strict=True))
    batch = q.shape[:-3] if paged else checks.common_batch(q.shape[:-3], k.shape[:-3])
    for holds, wanted in (
        (batch is not None, "query and key must have the same batch axes, each of equal size or 1"),
        (k.shape[:-1] == v.shape[:-1], f"{names[1]} and {names[2]} may differ only in head size"),
        (q.shape[-1] == k.shape[-1], f"query and {names[1]} must have the same head size"),
        (q.shape[-2] % k.shape[-2] == 0, f"query's heads must be a multiple of {names[1]}'s"),
    ):
        if not holds:
            raise ValueError(f"{wanted}, got {shapes}")
    # K and V are never broadcast. Q is, which costs no more memory than the output.
    assert batch is not None
    return q if batch == q.shape[:-3] else jnp.broadcast_to(q, (*batch, *q.shape[-3:])), k, v


def _check_bias(bias: object) -> jax.Array:
    if not isinstance(bias, Mask):
        bias = checks.array("bias", bias)
    if isinstance(bias, Mask) or not jnp.issubdtype(bias.dtype, jnp.floating):
        got = "a masks.Mask" if isinstance(bias, Mask) else bias.dtype
        raise TypeError(
            f"bias must be a floating-point array to add to the scores, got {got}. "
            "Pass a mask by keyword, as mask=..."
        )
    if bias.dtype.itemsize < 2:
        raise TypeError(
            f"bias must be bfloat16, float16, float32 or float64, got {bias.dtype}; cast it"
        )
    if isinstance(bias, np.ndarray) and jax.dtypes.canonicalize_dtype(bias.dtype) != bias.dtype:
        # JAX casts this float64 array to float32, in which a masking entry must not overflow.
        bias = np.maximum(bias, jnp.finfo(jnp.float32).min)
    return jnp.asarray(bias)


def _combined_mask(options: Options) -> Mask | None:
    leaves: list[Mask] = []
    if checks.static_bool("is_causal", options.is_causal):
        leaves.append(mask_kinds.Causal("is_causal"))
    if options.local_window_size is not None:
        left, right = window_sizes(options.local_window_size)
        leaves.append(mask_kinds.Window(left, right, "local_window_size"))
    leaves += mask_kinds.lengths(
        ("query_seq_lengths", options.query_seq_lengths),
        ("key_value_seq_lengths", options.key_value_seq_lengths),
    )
    if options.mask is not None:
        leaves.append(masks.as_mask("mask", options.mask))
    # Not `&`: a call's masking arguments do not count towards the limits on a mask's size.
    return functools.reduce(masks.Intersection, leaves) if leaves else None


def window_sizes(window: Any) -> list[checks.AnyArray]:
    """`local_window_size` as `[left, right]`."""
    name = "local_window_size"
    is_pair = isinstance(window, Sequence) or (not checks.is_symbolic(window) and np.ndim(window))
    sizes = window if is_pair else (window, window)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be an int or a pair (left, right), got {window!r}")
    return [checks.int32s(name, size, low=0) for size in sizes]


def _per_head(name: str, given: object, info: CallInfo, dtype: jnp.dtype) -> jax.Array:
    x, heads = checks.floats(name, given), info.heads
    if x.shape != (heads,):
        raise ValueError(f"{name} must have one entry per head, shape ({heads},), got {x.shape}")
    return info.per_head(x.astype(dtype))


def _slopes(given: object, info: CallInfo, dtype: jnp.dtype) -> jax.Array:
    slopes = _per_head("alibi_slopes", given, info, dtype)
    if (values := checks.concrete(checks.array("alibi_slopes", given))) is None:
        return _nan_out_of_range("alibi_slopes", slopes)
    for x in values[~np.isfinite(values.astype(dtype))]:
        raise ValueError(f"alibi_slopes must be finite, got {x}")
    return slopes


def _static_multiplier(name: str, given: object, dtype: jnp.dtype) -> float:
    """A constant that multiplies or divides scores, and so must not underflow or overflow."""
    x, limits = checks.static_float(name, given), jnp.finfo(dtype)
    if x != 0 and not float(limits.tiny) <= abs(x) <= 1 / float(limits.tiny):
        raise ValueError(_RANGE.format(name, dtype, x))
    return x


def _nan_out_of_range(name: str, x: jax.Array) -> jax.Array:
    """NaN for a huge multiplier, which a soft cap would hide, or which would fully mask a row."""
    dtype, limit = x.dtype, 1 / float(jnp.finfo(x.dtype).tiny)
    bad = faults.raise_or_flag(~jnp.isfinite(x), lambda _, x: f"{name} must be finite, got {x}", x)
    bad |= faults.raise_or_flag(jnp.abs(x) > limit, lambda _, x: _RANGE.format(name, dtype, x), x)
    return x * jnp.where(bad, jnp.nan, 1).astype(x.dtype)


def _scoring(
    options: Options, info: CallInfo, bias: jax.Array | None, head_size: int, dtype: jnp.dtype
) -> Scoring:
    """The order is the contract's: scale, soft cap, bias, ALiBi, `score`, dropout."""
    scale, static_scale = options.scale, head_size**-0.5
    steps: list[terms.Term] = []
    if isinstance(scale, jax.Array):
        real = any(jnp.issubdtype(scale.dtype, kind) for kind in (jnp.floating, jnp.integer))
        if scale.shape != () or not real:
            raise ValueError(f"scale must be a real scalar, got {scale.dtype}{list(scale.shape)}")
        static_scale = 1.0
        steps.append(terms.Scale(info.per_head(_nan_out_of_range("scale", scale.astype(dtype)))))
    elif scale is not None:
        static_scale = _static_multiplier("scale", scale, dtype)
    if options.softcap is not None:
        if (cap := _static_multiplier("softcap", options.softcap, dtype)) <= 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {options.softcap}")
        steps.append(terms.SoftCap(cap))
    if bias is not None:
        steps.append(terms.Bias(bias))
    if options.alibi_slopes is not None:
        steps.append(AlibiScore(_slopes(options.alibi_slopes, info, dtype))._compile(info, dtype))
    steps += [score._compile(info, dtype) for score in as_scores(options.score)]
    rate = checks.dropout_rate(options.dropout_rate)
    shared = checks.static_bool("broadcast_dropout", options.broadcast_dropout)
    dropout = Dropout(_dropout_seeds(info, options.dropout_rng, shared), rate) if rate else None
    return Scoring(static_scale, tuple(steps), dropout)


def _dropout_seeds(info: CallInfo, rng: Any, shared: bool) -> jax.Array:
    is_array = isinstance(rng, jax.Array | np.ndarray)
    typed = is_array and jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) and rng.ndim == 0
    raw = jax.eval_shape(jax.random.PRNGKey, 0)
    if not (typed or (is_array and (rng.dtype, rng.shape) == (raw.dtype, raw.shape))):
        got = f"{rng.dtype}{list(rng.shape)}" if is_array else repr(rng)
        raise TypeError(f"dropout_rng must be one PRNG key when dropout_rate > 0, got {got}")
    batch_heads = (1,) * (len(info.batch_shape) + 1) if shared else (*info.batch_shape, info.heads)
    return info.local_queries(jax.random.bits(rng, (*batch_heads, info.queries, 1), jnp.uint32))


def _check_precision(precision: PrecisionLike) -> PrecisionLike:
    precision = tuple(precision) if isinstance(precision, list) else precision
    try:
        maybe(resolve_precision, precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"precision must be what jnp.dot takes, such as 'highest', got {precision!r}"
        ) from error
    return precision


def resolve_precision(precision: PrecisionLike) -> tuple[object, ...]:
    """The precisions or algorithm that a float32 matmul gets, given JAX's current default."""
    x = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    (matmul,) = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(x).eqns
    return resolved if type(resolved := matmul.params["precision"]) is tuple else (resolved,)
