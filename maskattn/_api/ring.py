"""`ring_attention`, for a caller's own `shard_map`. The ring itself is in `_sharding/ring.py`."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from maskattn._api import attention, dispatch
from maskattn._api import call as calls
from maskattn._api.options import (
    AttentionOutput,
    Keywords,
    Options,
    Stats,
    StoredKV,
    check_keywords,
)
from maskattn._api.zigzag import unzigzag
from maskattn._backends import reference
from maskattn._base.checks import AnyArray
from maskattn._problem.call_info import CallInfo
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.masks import Mask
from maskattn._problem.scoring import Scoring
from maskattn._sharding import manual, placement
from maskattn._sharding.layout import Axes, MeshLayout
from maskattn._sharding.ring import RingBackend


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
    """Ring attention over a sequence that an enclosing `shard_map` shards along `axis_name`.

    K and V pass from device to device, in both passes, and no device ever holds all of them. The
    result is this device's rows of `dot_product_attention` over the whole sequence. Positions,
    lengths, window sizes and `query_offset` are global, and count in the sequence's true order.

    Args:
      query: `[..., T / n, N, Dk]`: this device's shard, one of `n`.
      key: `[..., S / n, K, Dk]`.
      value: `[..., S / n, K, Dv]`.
      bias: Broadcasts to `[..., N, T / n, S]`: this device's queries, and all keys in true order.
        So do the arrays of `masks.elementwise` and `scores.elementwise`.
      mask: A `masks.Mask`, or a boolean array of the bias's shape. Arrays with per-token entries,
        such as those of `masks.padding` and `masks.segments`, are sharded as the tokens are.
      axis_name: The mesh axis that shards the sequence, or a tuple of them, major first.
      order: `"zigzag"` if the tokens were put through `zigzag` before being sharded. Under a
        causal mask, every device then has the same amount of work in every step.
      return_residual: Also returns the log-sum-exp over all keys, `[..., T / n, N]`.
      return_stats: Also returns `Stats` over all keys.
      **keywords: Those of `dot_product_attention`. `implementation` cannot be `"reference"`.

    Returns:
      The output `[..., T / n, N, Dv]`, then the log-sum-exp or `Stats` if asked.
    """
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or any(name not in mapped for name in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis_name must be an axis of an enclosing shard_map, {mapped}, or a tuple of "
            f"distinct ones, got {axis_name!r}. Outside a shard_map, call dot_product_attention, "
            "which runs a ring on inputs that are sharded along the sequence."
        )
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
    zigzag, devices = order == "zigzag", lax.axis_size(axes)

    def make_info(batch: Any, heads: int, queries: int, keys: int, offset: Any) -> CallInfo:
        if zigzag and (queries % 2 or keys % 2):
            raise ValueError(
                'order="zigzag" needs an even number of queries and of keys on each device, got '
                f"{queries} and {keys}. Pad the sequence to a multiple of {2 * devices}."
            )
        return _RingCallInfo(batch, heads, queries * devices, keys * devices, offset, axes, zigzag)

    def run(layout: MeshLayout | None, query: Any, stored: StoredKV, options: Options) -> Any:
        call = calls.check(query, stored, options, make_info)
        backend, is_interpreted = dispatch.backend_to_run(call, options.implementation)
        if backend is None:  # The call is empty, so there is nothing to mask or to score.
            unscored = dataclasses.replace(call.without_mask, scoring=Scoring(1.0))
            return reference.run(unscored, jnp.array(True), None)
        problem = call.compile()
        # Under `check_vma`, the results vary along the ring even if no argument does.
        if manual.varying_axes(lax.axis_index(axes)):
            problem = manual.vary(problem, frozenset(axes))
        mesh_axes = jax.sharding.get_abstract_mesh().axis_names
        as_ring = lambda backend: RingBackend(backend, mesh_axes, axes, axes, zigzag)
        return placement.attend(backend, problem, layout, is_interpreted, as_ring)

    return attention.attend(query, StoredKV(key, value), options, run)


@dataclasses.dataclass(frozen=True)
class _RingCallInfo(CallInfo):
    """Its lengths are global. Its side inputs have this device's queries, and all keys."""

    axes: Axes = ()
    zigzag: bool = False

    @property
    def local_length(self) -> int:
        return self.queries // lax.axis_size(self.axes)

    def local_queries(self, x: jax.Array) -> jax.Array:
        device, devices = lax.axis_index(self.axes), lax.axis_size(self.axes)
        return TokenRuns.of(device, devices, self.local_length, self.zigzag).take(x, x.ndim - 2)

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        devices = lax.axis_size(self.axes)
        local = self._per_token(name, x, self.keys // devices)
        gathered = lax.all_gather(local, self.axes, axis=local.ndim - 1, tiled=True)
        return (unzigzag(gathered, devices, -1) if self.zigzag else gathered)[..., None, None, :]
