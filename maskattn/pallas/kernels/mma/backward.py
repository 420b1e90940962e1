"""The products of the `mma` family's backward pass that follow a tile's scores."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from maskattn._base.arrays import Index, Shape
from maskattn.pallas.kernels.dkv import Consumer, KeyGradients, Scratch, Sums
from maskattn.pallas.kernels.gradients import Factors, TileGradients
from maskattn.pallas.kernels.mma.matmul import NARROW
from maskattn.pallas.parts.global_memory import Tensor
from maskattn.pallas.parts.registers import RegisterTile
from maskattn.pallas.parts.shared_memory import Buffer

_FEATURES_IN_REGISTERS = 256  # Of dK and dV together.


@dataclasses.dataclass(frozen=True)
class MmaKeyGradients(KeyGradients):
    @property
    def slices(self) -> int:
        return 2 if sum(self.shapes.features) > _FEATURES_IN_REGISTERS else 1

    def scratch(self) -> Scratch:
        width = math.gcd(NARROW, *(n // self.parts for n in self.shapes.features))
        return self.inputs_scratch(width, self.tiles.stages)

    def d_query_zeros(self, shape: Shape) -> Tensor:
        raise NotImplementedError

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
        me.pipe.release(me.d_output, n)
        d_key = self.matmul(found.d_dots, self.own_features(me, queries.scored), sums.d_key)
        me.pipe.release(me.query, n)
        return d_key, d_value
