"""The products of the `mma` family's backward pass that follow a tile's scores."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from maskattn._base import compat
from maskattn._base.arrays import Index
from maskattn.pallas.kernels.dkv import Consumer, KeyGradientsInRegisters, Scratch, Sums
from maskattn.pallas.kernels.gradients import Factors, TileGradients
from maskattn.pallas.kernels.mma.matmul import NARROW, short_product
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import Buffer

_FEATURES_IN_REGISTERS = 256  # Of dK and dV together.
_D_QUERY_ENTRIES = 2048  # At a time, which take 16 registers a thread.


@dataclasses.dataclass(frozen=True)
class MmaKeyGradients(KeyGradientsInRegisters):
    """dQ contracts over the keys, which lie across warps, so dS goes through shared memory.

    It takes the place of dO where it fits. Beside it, a multiprocessor would hold one block fewer.
    """

    @property
    def slices(self) -> int:
        return 2 if sum(self.shapes.features) > _FEATURES_IN_REGISTERS else 1

    def scratch(self) -> Scratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        scratch = self.inputs_scratch(
            math.gcd(NARROW, *(n // self.parts for n in shapes.features)), stages
        )
        if not self.fused:
            return scratch
        if keys > shapes.value_features:
            return dataclasses.replace(
                scratch, d_dots=Buffer.for_factor((1, keys, queries), shapes.dtype, NARROW)
            )
        d_dots = Buffer.for_factor((stages, shapes.value_features, queries), shapes.dtype, NARROW)
        d_output = dataclasses.replace(
            scratch.d_output, buffer=scratch.d_output.buffer.overlaid(d_dots)
        )
        return dataclasses.replace(scratch, d_output=d_output)

    def staging(self, scratch: Scratch, dtype: jnp.dtype) -> tuple[Buffer, Buffer] | None:
        """The buffers of K and V, if their gradients fit them."""
        fits = self.parts == 1 and dtype == scratch.key.buffer.dtype
        return (scratch.key.buffer, scratch.value.buffer) if fits else None

    def products(
        self,
        me: Consumer,
        n: Index,
        tile: RegisterTile,
        found: TileGradients,
        queries: Factors,
        sums: Sums,
    ) -> tuple[jax.Array, jax.Array]:
        d_value = self.matmul(found.weights, self.own_features(me, queries.weighted), sums.d_value)
        if self.fused:
            self._add_d_query(me, n, tile, found.d_dots)
        me.pipe.release(me.d_output, n)
        d_key = self.matmul(found.d_dots, self.own_features(me, queries.scored), sums.d_key)
        me.pipe.release(me.query, n)
        return d_key, d_value

    def _add_d_query(
        self, me: Consumer, n: Index, tile: RegisterTile, d_dots: tuple[jax.Array, ...]
    ) -> None:
        scratch, result, (keys, queries) = me.scratch, me.results.d_query, tile.shape
        assert result is not None
        if scratch.d_dots is None:
            room = scratch.d_output.buffer.overlay(0)[me.pipe.slot(me.d_output, n)].cut(0, 0, keys)
        else:
            room = scratch.d_dots[0]
        room.store(*d_dots)
        own = self.own_features(me, me.keys(n).scored)
        step = max(math.gcd(own.shape[1], _D_QUERY_ENTRIES // queries), own.buffer.width)
        at, head = (*tile.owner[:-1], tile.start[1]), tile.owner[-1]
        for first in range(0, own.shape[1], step):
            target = result.window(at, head, own.start[1] + first, (queries, step))
            compat.add_scattered(target, short_product(room.T, own.cut(1, first, step)))
