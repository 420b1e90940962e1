"""`ring_attention`, for a caller's own `shard_map`."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from maskattn._api import attention, dispatch
from maskattn._api import call as calls
from maskattn._api.options import AttentionOutput, Keywords, Options, StoredKV, check_keywords
from maskattn._api.stats import Stats
from maskattn._api.zigzag import unzigzag
from maskattn._backends import reference
from maskattn._base import compat
from maskattn._base.checks import AnyArray
from maskattn._problem.call_info import CallInfo
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.masks import Mask
from maskattn._problem.problem import AttentionResults
from maskattn._problem.scoring import Scoring
from maskattn._sharding import manual, placement
from maskattn._sharding.layout import Axes, Layout
from maskattn._sharding.ring import Ring


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    order: Literal["contiguous", "zigzag"] = "contiguous",
    return_residual: Literal[False] = False,
    return_stats: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> jax.Array: ...
@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    order: Literal["contiguous", "zigzag"] = "contiguous",
    return_residual: Literal[True],
    return_stats: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    order: Literal["contiguous", "zigzag"] = "contiguous",
    return_residual: Literal[False] = False,
    return_stats: Literal[True],
    **keywords: Unpack[Keywords],
) -> tuple[jax.Array, Stats]: ...
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    order: Literal["contiguous", "zigzag"] = "contiguous",
    return_residual: bool = False,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> AttentionOutput:
    """Attention over a sequence that a `shard_map` has split along `axis_name`.

    Keys and values go round the devices, in both passes, and no device ever holds all of them. The
    result is this device's rows of `dot_product_attention` over the whole sequence. Positions,
    lengths, window sizes and `query_offset` are global, and count in the sequence's true order.

    Args:
      query: `[..., T / n, N, Dk]`: this device's share, of `n`.
      key: `[..., S / n, K, Dk]`.
      value: `[..., S / n, K, Dv]`.
      bias: Broadcasts to `[..., N, T / n, S]`: this device's queries, and all keys in true order.
        So do the arrays of `masks.elementwise` and `scores.elementwise`.
      mask: A `masks.Mask`, or a boolean array of the bias's shape. Arrays with an entry a token,
        such as those of `masks.padding` and `masks.segments`, are split as the tokens are.
      axis_name: The mesh axis that splits the sequence, or a tuple of them, major first.
      order: `"zigzag"` if the tokens were put through `zigzag` before they were split. Under a
        causal mask, every device then has the same amount of work in every step.
      return_residual: Also returns the log-sum-exp over all keys, `[..., T / n, N]`.
      return_stats: Also returns `Stats` over all keys.
      **keywords: Any other of `dot_product_attention`. `implementation` is not `"reference"`.

    Returns:
      The output `[..., T / n, N, Dv]`, and any log-sum-exp or `Stats` beside it.
    """
    axes = _manual_axes(axis_name)
    if not isinstance(order, str) or order not in ("contiguous", "zigzag"):
        raise ValueError(f'order must be "contiguous" or "zigzag", got {order!r}')
    check_keywords("ring_attention", keywords, Keywords)
    options = Options(
        bias, mask, return_residual=return_residual, return_stats=return_stats, **keywords
    )
    if isinstance(options.implementation, str) and options.implementation == "reference":
        raise ValueError(
            'implementation must not be "reference", which has no ring. Pass "xla", or call '
            "dot_product_attention on the whole sequence."
        )
    run = functools.partial(_run_ring, axes, order == "zigzag")
    with compat.standard_settings():
        results = attention.on_mesh(
            run, attention.result_axes(options), query, StoredKV(key, value), options
        )
        return attention.returned(results, options)


def _manual_axes(axis_name: object) -> Axes:
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or any(name not in mapped for name in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis_name must be an axis of an enclosing shard_map, {mapped}, or a tuple of "
            f"distinct ones, got {axis_name!r}. Outside a shard_map, call dot_product_attention, "
            "which runs a ring on inputs that are sharded along the sequence."
        )
    return axes


def _run_ring(
    axes: Axes,
    zigzag: bool,
    layout: Layout | None,
    query: ArrayLike,
    stored: StoredKV,
    options: Options,
) -> AttentionResults:
    devices = lax.axis_size(axes)

    def make_info(
        batch: tuple[int, ...], heads: int, queries: int, keys: int, offset: ArrayLike | None
    ) -> CallInfo:
        if zigzag and (queries % 2 or keys % 2):
            raise ValueError(
                'order="zigzag" needs an even number of queries and of keys on each device, got '
                f"{queries} and {keys}. Pad the sequence to a multiple of {2 * devices}."
            )
        return _RingCallInfo(batch, heads, queries * devices, keys * devices, offset, axes, zigzag)

    call = calls.check(query, stored, options, make_info)
    choice = dispatch.choose(call, options.implementation)
    if choice.backend is None:  # There are no pairs, and so nothing to mask or to score.
        bare = dataclasses.replace(call.unmasked, scoring=Scoring(1.0))
        return reference.run(bare, jnp.array(True), None)
    problem = call.compile()
    if manual.varying_axes(lax.axis_index(axes)):  # Results vary even if no argument does.
        problem = manual.vary(problem, frozenset(axes))
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    ring = lambda backend: Ring(backend, mesh_axes, axes, axes, zigzag)
    return placement.run(choice.backend, problem, layout, choice.is_interpreted, ring)


@dataclasses.dataclass(frozen=True)
class _RingCallInfo(CallInfo):
    """Has the global sizes, and makes operands of this device's queries and of all keys."""

    axes: Axes = ()
    zigzag: bool = False

    @property
    def rows(self) -> int:
        return self.queries // lax.axis_size(self.axes)

    def local_queries(self, x: jax.Array) -> jax.Array:
        own = TokenRuns.of(
            lax.axis_index(self.axes), lax.axis_size(self.axes), self.rows, self.zigzag
        )
        return own.take(x, x.ndim - 2)

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        devices = lax.axis_size(self.axes)
        own = self._per_token(name, x, self.keys // devices)
        gathered = lax.all_gather(own, self.axes, axis=own.ndim - 1, tiled=True)
        return (unzigzag(gathered, devices, -1) if self.zigzag else gathered)[..., None, None, :]
