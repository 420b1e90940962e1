"""Moves a padded step's real queries to its end, with their rows of each mask and score term.

Paged attention takes a step to be a sequence's last tokens, so no padding may lie among them.
"""

import dataclasses

import jax
import jax.numpy as jnp

from maskattn import masks
from maskattn._api import call as _call
from maskattn._api.options import Options
from maskattn._base.checks import AnyArray
from maskattn._base.records import maybe
from maskattn._cache import addressing, checks, storage
from maskattn._problem import masks as _masks
from maskattn._problem.frame import Frame
from maskattn._problem.masks import Mask
from maskattn._problem.scores import Score, as_scores


def real_rows_last(real: jax.Array) -> jax.Array:
    """`[..., T]`: where each row goes so that the real ones come last, in their order."""
    padding = jnp.cumsum(~real, -1, dtype=jnp.int32)
    later = padding[..., -1:] - padding
    return jnp.where(real, storage.arange(real.shape[-1], real.ndim) + later, padding - 1)


def move_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Moves row `t` of `[..., T, *rest]` to `rows[..., t]`."""
    return storage.write(x, rows, x, jnp.ones_like(rows, jnp.bool_))


def move_option_rows(options: Options, mask: Mask | None, rows: jax.Array, frame: Frame) -> Options:
    pairs = lambda x: _move_pair_rows(frame.per_pair("bias", _call.check_bias(x)), rows)
    mask = addressing.map_parts(lambda part: _move_mask_rows(part, rows, frame), mask)
    score = tuple(_move_part_rows(x, rows, frame) for x in as_scores(options.score))
    return dataclasses.replace(options, bias=maybe(pairs, options.bias), mask=mask, score=score)


def _move_pair_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`move_rows` for an operand `[..., N, T, S]`."""
    if x.shape[-2] == 1:
        return x
    x = jnp.broadcast_to(x, rows.shape[:-1] + x.shape[-3:]).swapaxes(-3, -2)
    return move_rows(storage.shard_like(x, rows, rows.ndim - 1), rows).swapaxes(-3, -2)


def _move_mask_rows(part: Mask, rows: jax.Array, frame: Frame) -> Mask:
    """`move_rows` for what a mask holds for each query. Other masks go by its position."""

    def per_query(name: str, x: AnyArray) -> jax.Array:
        x = jnp.broadcast_to(checks.per_token(name, x, rows.shape), rows.shape)
        return move_rows(storage.shard_like(x, rows), rows)

    addressing.refuse_positions(part)
    match part:
        case _masks.Padding() if part.query is not None:
            return dataclasses.replace(part, query=per_query("masks.padding's query", part.query))
        case _masks.Segments():
            digits = tuple(per_query("masks.segments' query_ids", x) for x in part.query_digits)
            return dataclasses.replace(part, query_digits=digits)
        case _masks.FirstQueries():
            shown = part.to_array(frame.queries, 1, batch_shape=frame.batch_shape)[..., 0, :, 0]
            return masks.padding(query=per_query(part.name, shown))
        case _masks.Dense():
            return masks.dense(_move_pair_rows(frame.per_pair("mask", part.array), rows))
    return _move_part_rows(part, rows, frame)


def _move_part_rows[P: Mask | Score](part: P, rows: jax.Array, frame: Frame) -> P:
    return addressing.map_rows(lambda x: _move_pair_rows(x, rows), part, frame)
