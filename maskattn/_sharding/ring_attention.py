"""`ring_attention`, for a caller's own `shard_map`, and the token order that balances it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Hashable
from typing import Any, Literal

import jax
from jax import lax
from jax.typing import ArrayLike

from maskattn import _attention, _call, _checks, _dispatch, _reference, _settings, _softmax
from maskattn._checks import AnyArray
from maskattn._masks import Mask
from maskattn._scores import Scoring
from maskattn._sharding import explicit, manual, placement
from maskattn._sharding.blocks import Tokens
from maskattn._sharding.layout import Axes
from maskattn._sharding.order import unzigzag
from maskattn._sharding.ring import Ring
from maskattn._tile import maybe

_OPTIONS = inspect.signature(_attention.dot_product_attention).parameters


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    axis_name: Hashable | tuple[Hashable, ...],
    order: Literal["contiguous", "zigzag"] = "contiguous",
    implementation: _dispatch.Implementation = None,
    return_residual: bool = False,
    **options: Any,
) -> Any:
    """Attention over a sequence that a `shard_map` has split along `axis_name`.

    Keys and values go round the devices, in both passes, and no device ever holds all of them. The
    result is this device's rows of `dot_product_attention` over the whole sequence. Positions,
    lengths, window sizes and `query_offset` are global, and count in the sequence's true order.

    Args:
      query: `[..., T / n, N, Dk]`: this device's share, of `n`.
      key: `[..., S / n, K, Dk]`.
      value: `[..., S / n, K, Dv]`.
      bias: Broadcasts to `[..., N, T / n, S]`: this device's queries, and all keys in true order.
      mask: A `masks.Mask`, or a boolean array of the bias's shape. Arrays with an entry a token,
        such as those of `masks.padding` and `masks.segments`, are split as the tokens are.
      axis_name: The mesh axis that splits the sequence, or a tuple of them, major first.
      order: `"zigzag"` if the tokens were put through `zigzag` before they were split. Under a
        causal mask, every device then has the same amount of work in every step.
      implementation: As in `dot_product_attention`, but not `"reference"`.
      return_residual: Also returns the log-sum-exp over all keys, `[..., T / n, N]`.
      **options: Any other keyword of `dot_product_attention`.

    Returns:
      The output `[..., T / n, N, Dv]`, and the log-sum-exp if it was asked for.
    """
    axes = _manual_axes(axis_name)
    if not isinstance(order, str) or order not in ("contiguous", "zigzag"):
        raise ValueError(f'order must be "contiguous" or "zigzag", got {order!r}')
    if isinstance(implementation, str) and implementation == "reference":
        raise ValueError(
            'implementation must not be "reference", which has no ring. Pass "xla", or call '
            "dot_product_attention on the whole sequence."
        )
    for name in options:
        if name not in _OPTIONS:
            raise TypeError(f"ring_attention() got an unexpected keyword argument {name!r}")
    return_residual = _checks.switch("return_residual", return_residual)
    run = functools.partial(_attend, axes, order == "zigzag", implementation)
    arguments = dict(query=query, key=key, value=value, bias=bias, mask=mask, **options)
    with _settings.standard():
        output, lse = explicit.run(run, ("tn-", "tn"), arguments)
        return (output, _softmax.true_lse(lse)) if return_residual else output


def _manual_axes(axis_name: Any) -> Axes:
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    if not axes or any(name not in mapped for name in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"axis_name must be an axis of an enclosing shard_map, {mapped}, or a tuple of "
            f"distinct ones, got {axis_name!r}. Outside a shard_map, call dot_product_attention, "
            "which runs a ring on inputs that are sharded along the sequence."
        )
    return axes


def _attend(
    axes: Axes, balanced: bool, implementation: Any, where: explicit.Placement, **arguments: Any
) -> tuple[jax.Array, jax.Array]:
    devices = lax.axis_size(axes)

    def make_frame(batch: tuple[int, ...], heads: int, queries: int, keys: int, offset: Any) -> Any:
        if balanced and (queries % 2 or keys % 2):
            raise ValueError(
                'order="zigzag" needs an even number of queries and of keys on each device, got '
                f"{queries} and {keys}. Pad the sequence to a multiple of {2 * devices}."
            )
        sizes = batch, heads, queries * devices, keys * devices, offset
        return _RingFrame(*sizes, parts=where.parts, axes=axes, balanced=balanced)

    call = _call.check(make_frame=make_frame, **arguments)
    frame: Any = call.frame
    backend = _dispatch.choose(call, implementation).backend
    if backend is None:  # There are no pairs, and so nothing to mask or to score.
        bare = dataclasses.replace(call.unmasked, scoring=Scoring(1.0))
        return frame.results(
            *_reference.attend(dataclasses.replace(call, mask=None, unmasked=bare))
        )
    problem = call.compile()
    seeds = maybe(lambda x: frame.tokens().take(x, axis=2), problem.scoring.seeds)
    problem = dataclasses.replace(
        problem, scoring=dataclasses.replace(problem.scoring, seeds=seeds)
    )
    if manual.varying_axes(lax.axis_index(axes)):  # Results vary even if no argument does.
        problem = manual.vary(problem, frozenset(axes))
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    ring = lambda backend: Ring(backend, mesh_axes, axes, axes, balanced)
    return placement.attend(problem, frame, backend, implementation, where.layout, ring)


@dataclasses.dataclass(frozen=True)
class _RingFrame(explicit.SplitFrame):
    """Has the global sizes, and makes operands of this device's queries and of all keys."""

    axes: Axes = ()
    balanced: bool = False

    @property
    def rows(self) -> int:
        return self.queries // lax.axis_size(self.axes)

    def tokens(self) -> Tokens:
        devices = lax.axis_size(self.axes)
        return Tokens.of(lax.axis_index(self.axes), devices, self.rows, self.balanced)

    def query_slots(self) -> jax.Array:
        return self.tokens().slots().reshape(1, 1, self.rows, 1)

    def per_key(self, name: str, x: AnyArray) -> jax.Array:
        devices = lax.axis_size(self.axes)
        own = self._per_token(name, x, self.keys // devices)
        gathered = lax.all_gather(own, self.axes, axis=1, tiled=True)
        return (unzigzag(gathered, devices) if self.balanced else gathered)[:, None, None, :]
