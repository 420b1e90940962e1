"""Checks the arguments of an attention call, and flattens them into one record."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import _checks, _masks
from maskattn._frame import Frame
from maskattn._masks import Mask
from maskattn._problem import Problem
from maskattn._scores import Scoring
from maskattn._tile import maybe

_DTYPES = tuple(map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
FLOAT8 = jnp.dtype(jnp.float8_e4m3fn)


@dataclasses.dataclass(frozen=True)
class Call:
    """A problem whose mask is not yet compiled, and the frame that its results go back through."""

    frame: Frame
    mask: Mask | None
    unmasked: Problem
    precision: Any

    @property
    def is_empty(self) -> bool:
        return 0 in (self.frame.batch, self.frame.queries, self.frame.keys)

    def compile(self) -> Problem:
        with jax.named_scope("maskattn_mask"):
            pattern = maybe(lambda mask: mask._compile(self.frame), self.mask)
        return dataclasses.replace(self.unmasked, pattern=pattern)


def check(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    is_causal: Any = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    query_offset: Any = None,
    precision: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    page_table: jax.Array | None = None,
    make_frame: Callable[..., Frame] = Frame,
    **score_options: Any,
) -> Call:
    """Takes the arguments of `dot_product_attention`, and those of float8 and paged caches."""
    quantised = key_scale is not None or value_scale is not None
    query, key, value = _check_arrays(query, key, value, quantised, paged=page_table is not None)
    *batch_shape, queries, heads, _ = query.shape
    keys = key.shape[-3] * (1 if page_table is None else page_table.shape[-1])
    frame = make_frame(tuple(batch_shape), heads, queries, keys, query_offset)
    if bias is not None:
        bias = frame.align_pairs("bias", _check_bias(bias))
        full = tuple(axis for axis, size in enumerate(bias.shape[:-3]) if size != 1)
        frame = dataclasses.replace(frame, leading_axes=full)
        bias = frame.flatten(bias, keep_partial=True)

    parts = _positional_masks(is_causal, local_window_size)
    parts += _masks.lengths(
        ("query_seq_lengths", query_seq_lengths), ("key_value_seq_lengths", key_value_seq_lengths)
    )
    if mask is not None:
        parts.append(_masks.as_mask("mask", mask))

    if page_table is None:
        key, value = frame.flatten(key), frame.flatten(value)
    problem = Problem(frame.flatten(query), key, value, None, Scoring(1.0, bias=bias))
    problem = _with_score_options(problem, frame, **score_options)
    problem = _with_cache_scales(problem, frame, key_scale, value_scale)
    problem = dataclasses.replace(problem, page_table=maybe(frame.flatten, page_table))
    joined = _masks.intersect(parts) if parts else None
    return Call(frame, joined, problem, _check_precision(precision))


def _check_arrays(
    query: Any, key: Any, value: Any, quantised: bool, paged: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    names = ("query", "key_pages", "value_pages") if paged else ("query", "key", "value")
    q, k, v = arrays = [
        _checks.floats(n, x) for n, x in zip(names, (query, key, value), strict=True)
    ]
    for name, x in zip(names, arrays, strict=True):
        if x.ndim < 3 or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} must have shape [..., length, heads, head_size], with at least one head "
                f"and one feature, got {x.shape}"
            )
        fixed = x.shape[-3:] if paged and name != "query" else x.shape[-2:]
        if _checks.is_symbolic(*fixed):
            raise ValueError(
                f"{name} cannot have a symbolic number of heads, head size or page size, got shape "
                f"{x.shape}. Export with numbers for those; batch axes and lengths may be symbolic."
            )
    if q.dtype not in _DTYPES:
        raise TypeError(f"query must be bfloat16, float16, float32 or float64, got {q.dtype}")
    if k.dtype != v.dtype or k.dtype != (FLOAT8 if quantised else q.dtype):
        wanted = "be float8_e4m3fn where scales are given" if quantised else "have query's dtype"
        raise TypeError(
            f"{names[1]} and {names[2]} must {wanted}, got query {q.dtype}, {names[1]} {k.dtype} "
            f"and {names[2]} {v.dtype}; cast them yourself"
        )
    shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(names, arrays, strict=True))
    for holds, wanted in (
        (paged or q.shape[:-3] == k.shape[:-3], "query and key must have the same batch axes"),
        (k.shape[:-1] == v.shape[:-1], f"{names[1]} and {names[2]} may differ only in head size"),
        (q.shape[-1] == k.shape[-1], f"query and {names[1]} must have the same head size"),
        (q.shape[-2] % k.shape[-2] == 0, f"query's heads must be a multiple of {names[1]}'s"),
    ):
        if not holds:
            raise ValueError(f"{wanted}, got {shapes}")
    return q, k, v


def _check_bias(bias: Any) -> jax.Array:
    if not isinstance(bias, Mask):
        bias = _checks.array("bias", bias)
    if isinstance(bias, Mask) or not jnp.issubdtype(bias.dtype, jnp.floating):
        came = "a masks.Mask" if isinstance(bias, Mask) else bias.dtype
        raise TypeError(
            f"bias must be a floating-point array to add to the scores, got {came}. "
            "Pass a mask by keyword, as mask=..."
        )
    if bias.dtype.itemsize < 2:
        raise TypeError(
            f"bias must be bfloat16, float16, float32 or float64, got {bias.dtype}; cast it"
        )
    if isinstance(bias, np.ndarray) and jax.dtypes.canonicalize_dtype(bias.dtype) != bias.dtype:
        # JAX narrows this float64 array. An entry that hides its pair must go on hiding it.
        bias = np.maximum(bias, jnp.finfo(jnp.float32).min)
    return jnp.asarray(bias)


def _positional_masks(is_causal: Any, window: Any) -> list[Mask]:
    """The masks that `jax.nn` has arguments for. Like it, they default to an offset of 0."""
    parts: list[Mask] = []
    if _checks.switch("is_causal", is_causal):
        parts.append(_masks.Window(None, np.int32(0), "is_causal", assumes_offset=True))
    if window is not None:
        left, right = window_sizes(window)
        parts.append(_masks.Window(left, right, "local_window_size", assumes_offset=True))
    return parts


def window_sizes(window: Any) -> list[_checks.AnyArray]:
    """`local_window_size` as `[left, right]`."""
    name = "local_window_size"
    is_pair = isinstance(window, Sequence) or (not _checks.is_symbolic(window) and np.ndim(window))
    sizes = window if is_pair else (window, window)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be an int or a pair (left, right), got {window!r}")
    return [_checks.int32s(name, size, low=0) for size in sizes]


def _per_head(name: str, x: Any, heads: int, dtype: Any) -> jax.Array:
    x = _checks.floats(name, x)
    if x.shape != (heads,):
        raise ValueError(f"{name} must have one entry a head, shape ({heads},), got {x.shape}")
    return x.astype(dtype).reshape(1, heads, 1, 1)


def _factor(name: str, x: Any, dtype: Any) -> float:
    """A constant that multiplies or divides scores, which must not turn into 0 or infinity."""
    x, limits = _checks.number(name, x), jnp.finfo(dtype)
    if x != 0 and not float(limits.tiny) <= abs(x) <= 1 / float(limits.tiny):
        raise ValueError(f"{name} must lie in the range of {dtype}, as must its inverse, got {x}")
    return x


@jax.jit
def _nan_out_of_range(scale: jax.Array) -> jax.Array:
    """An infinite scale would give plausible numbers under a soft cap, or empty a row."""
    in_range = jnp.abs(scale) <= 1 / float(jnp.finfo(scale.dtype).tiny)
    return scale * jnp.where(in_range, 1, jnp.nan).astype(scale.dtype)


def _with_score_options(
    problem: Problem,
    frame: Frame,
    *,
    scale: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    dropout_rate: Any = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: Any = False,
) -> Problem:
    dtype, fields = problem.score_dtype, dict[str, Any]()
    if isinstance(scale, jax.Array):
        real = any(jnp.issubdtype(scale.dtype, kind) for kind in (jnp.floating, jnp.integer))
        if scale.shape != () or not real:
            raise ValueError(f"scale must be a real scalar, got {scale.dtype}{list(scale.shape)}")
        fields["scale"] = _nan_out_of_range(scale.astype(dtype)).reshape(1, 1, 1, 1)
    else:
        default = problem.query.shape[3] ** -0.5
        fields["fixed_scale"] = default if scale is None else _factor("scale", scale, dtype)
    if softcap is not None:
        fields["softcap"] = _factor("softcap", softcap, dtype)
        if fields["softcap"] <= 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    if alibi_slopes is not None:
        frame.require_alignment("alibi_slopes")
        fields["slopes"] = _per_head("alibi_slopes", alibi_slopes, frame.heads, dtype)
        fields["positions"] = frame.query_positions()
    rate = _checks.number("dropout_rate", dropout_rate)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {rate}")
    shared = _checks.switch("broadcast_dropout", broadcast_dropout)
    if rate > 0:
        fields |= {"dropout_rate": rate, "seeds": _dropout_seeds(frame, dropout_rng, shared)}
    return dataclasses.replace(
        problem,
        scoring=dataclasses.replace(problem.scoring, **fields),
        sinks=maybe(lambda x: _per_head("sinks", x, frame.heads, dtype), sinks),
    )


def _dropout_seeds(frame: Frame, rng: Any, shared: bool) -> jax.Array:
    is_array = isinstance(rng, jax.Array | np.ndarray)
    typed = is_array and jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) and rng.ndim == 0
    raw = jax.eval_shape(jax.random.PRNGKey, 0)
    if not (typed or (is_array and (rng.dtype, rng.shape) == (raw.dtype, raw.shape))):
        came = f"{rng.dtype}{list(rng.shape)}" if is_array else repr(rng)
        raise TypeError(f"dropout_rng must be one PRNG key when dropout_rate > 0, got {came}")
    if shared:
        return jax.random.bits(rng, (1, 1, frame.queries, 1), jnp.uint32)
    shape = *frame.batch_shape, frame.heads, frame.queries, 1
    return frame.flatten(jax.random.bits(rng, shape, jnp.uint32))


def _with_cache_scales(problem: Problem, frame: Frame, key_scale: Any, value_scale: Any) -> Problem:
    """A stored key or value stands for itself times its scale: a scalar, `[K]` or `[..., K]`."""

    def per_query_head(name: str, x: Any) -> jax.Array:
        x = _checks.floats(name, x)
        if x.ndim == 0:
            return x.astype(problem.score_dtype).reshape(1, 1, 1, 1)
        if x.ndim > 1 and x.shape == (*frame.batch_shape, problem.key_heads):
            x = frame.flatten(x.astype(problem.score_dtype))[:, :, None, None]
        else:
            x = _per_head(name, x, problem.key_heads, problem.score_dtype)
        return jnp.repeat(x, problem.group, axis=1)

    scoring = problem.scoring
    if key_scale is not None:
        scale = per_query_head("key_scale", key_scale)
        scale = scale if scoring.scale is None else scale * scoring.scale
        scoring = dataclasses.replace(scoring, scale=scale)
    value_scale = maybe(lambda x: per_query_head("value_scale", x), value_scale)
    return dataclasses.replace(problem, scoring=scoring, value_scale=value_scale)


def _check_precision(precision: Any) -> Any:
    precision = tuple(precision) if isinstance(precision, list) else precision
    if precision is not None:
        matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
        try:
            jax.eval_shape(lambda x: jnp.dot(x, x, precision=precision), matrix)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"precision must be what jnp.dot takes, such as 'highest', got {precision!r}"
            ) from error
    return precision
