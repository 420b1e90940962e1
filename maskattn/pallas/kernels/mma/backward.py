"""The `mma` family's dK/dV kernel. One step of its main loop, for a tile of queries:

for each strip of 32 or 64 queries:
    S = Q K^T;  dP = dO V^T;  P and dS from those
    dV += P^T dO
    dK += dS^T Q
    store dS to SMEM, since dQ contracts over the keys, which lie across warps
start to load the next dO and Q
dQ += dS K, atomically
"""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from maskattn._base import mosaic
from maskattn._base.arrays import Index, divisors
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dkv import DkvConsumer, DkvKernel, DkvScratch, DkvSums
from maskattn.pallas.kernels.gradients import Factors, Terms
from maskattn.pallas.kernels.mma.matmul import NARROW, product_for_atomics
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.pipeline import Stream
from maskattn.pallas.parts.registers import ROWS, RegisterTile, zeros
from maskattn.pallas.parts.shared_memory import SmemBuffer, SmemTile
from maskattn.pallas.parts.side_inputs import for_each_tile

_FEATURES_IN_REGISTERS = 256  # Of dK and dV together.
_D_QUERY_ENTRIES = 8192  # Added at a time. They take the 64 registers that S and dP have left.
_BLOCKS = 2  # Resident on a multiprocessor. With 255 registers a thread, no more fit.


@dataclasses.dataclass(frozen=True)
class MmaDkvKernel(DkvKernel):
    """With `overlays_d_dots`, dS takes the place of Q or dO, whose next load then waits for dQ."""

    _: dataclasses.KW_ONLY
    overlays_d_dots: bool = True

    def fitted(self) -> MmaDkvKernel:
        """Gives dS and the statistics SMEM of their own, unless that costs a resident block."""
        options = [self, dataclasses.replace(self, stages_statistics=False)]
        if self.tiles.stages == 1:  # With more, a load that starts late still has a whole step.
            options.insert(0, dataclasses.replace(self, overlays_d_dots=False))
        blocks = lambda x: launch.blocks_in_smem(x.gpu, launch.shared_bytes(x.scratch()))
        return max(options, key=lambda x: min(blocks(x), _BLOCKS))  # The first of the best.

    @property
    def slices(self) -> int:
        return 2 if sum(self.shapes.features) > _FEATURES_IN_REGISTERS else 1

    @property
    def strips(self) -> int:
        """Where dK and dV take over 64 registers, S and dP have room for only 32 queries."""
        (queries, keys, _), features = self.tiles, sum(self.shapes.features) * self.shapes.limbs
        return queries // min(queries, ROWS if keys * features <= ROWS * 128 else NARROW)

    def scratch(self) -> DkvScratch:
        shapes, (queries, keys, stages) = self.shapes, self.tiles
        scratch = self.inputs_scratch(
            math.gcd(NARROW, *(n // self.parts for n in shapes.features)), stages
        )
        if not self.fused:
            return scratch
        if not self.overlays_d_dots or keys > max(shapes.features):
            d_qk = SmemBuffer.for_operand((1, keys, queries), shapes.dtype, NARROW)
            return dataclasses.replace(scratch, d_qk=d_qk)
        name = "query" if keys <= shapes.key_features else "d_output"  # Q is released later anyway.
        host = getattr(scratch, name)
        d_qk = SmemBuffer.for_operand((stages, host.buffer.shape[2], queries), shapes.dtype, NARROW)
        host = dataclasses.replace(host, buffer=host.buffer.overlaid(d_qk))
        return dataclasses.replace(scratch, **{name: host})

    def staging(
        self, scratch: DkvScratch, dtype: jnp.dtype
    ) -> tuple[SmemBuffer, SmemBuffer] | None:
        """The buffers of K and V, if their gradients fit them."""
        fits = self.parts == 1 and dtype == scratch.key.buffer.dtype
        return (scratch.key.buffer, scratch.value.buffer) if fits else None

    def main_loop(self, me: DkvConsumer, terms: Terms) -> DkvSums:
        pipe, scratch, strips = me.pipe, me.scratch, self.strips
        # Streams are released in this order. From one that dS overlays, that happens after dQ.
        streams = [me.d_output, me.query]
        held = next((streams[i:] for i, x in enumerate(streams) if x.stages.buffer.others), [])

        def step(n: jax.Array, pattern: Pattern | None, sums: DkvSums) -> DkvSums:
            (d_key, d_value, terms), whole, unstored = sums, me.whole(n), []
            d_output, query = (x.stages.buffer[pipe.wait(x, n)] for x in streams)
            for i in range(strips):
                own = me.own.subtile(1, i, strips)
                queries = Factors(query, d_output).cut(own.start[1], own.shape[1])
                strip = me._replace(own=own), n, whole.subtile(1, i, strips)
                # With a number of its own, a strip loads K and V anew, and keeps no registers.
                derivative = self.derivative_of_loaded(*strip, pattern, terms)
                weights, d_qk, terms = derivative.in_registers(self, me.keys(n + i), queries)
                d_value = self.matmul(weights, self.own_features(me, queries.weighted), d_value)
                d_key = self.matmul(d_qk, self.own_features(me, queries.scored), d_key)
                if held:
                    unstored.append(d_qk)
                elif scratch.d_qk is not None:
                    scratch.d_qk[0].cut(1, own.start[1], own.shape[1]).store(*d_qk)
            # dO could go after dV, but the branch that refills it causes spills there.
            for stream in streams[: len(streams) - len(held)]:
                pipe.release(stream, n)
            if held:
                room = held[0].stages.buffer.overlay(0)[pipe.stage(held[0], n)]
                room = room.cut(0, 0, self.tiles.keys)
                room.store(*(jnp.concatenate(part, axis=1) for part in zip(*unstored)))
                self._add_d_query(me, n, whole, room, held)
            elif scratch.d_qk is not None:
                self._add_d_query(me, n, whole, scratch.d_qk[0], held)
            return DkvSums(d_key, d_value, terms)

        d_key, d_value = (zeros((self.tiles.keys, n // self.parts)) for n in self.shapes.features)
        return for_each_tile(me.steps, me.pattern, step, DkvSums(d_key, d_value, terms))

    def _add_d_query(
        self, me: DkvConsumer, n: Index, tile: RegisterTile, d_qk: SmemTile, held: list[Stream]
    ) -> None:
        """Releases the `held` streams before the last atomics, which then overlap their loads."""
        result, queries = me.results.d_query, tile.shape[1]
        assert result is not None
        keys = self.own_features(me, me.keys(n).scored)
        features, unit = keys.shape[1], keys.buffer.width
        width = unit * divisors(features // unit, _D_QUERY_ENTRIES // (queries * unit))[0]
        at, head = (*tile.owner[:-1], tile.start[1]), tile.owner[-1]
        for first in range(0, features, width):
            d_query = product_for_atomics(d_qk.T, keys.cut(1, first, width))
            for stream in held if first + width == features else ():
                me.pipe.release(stream, n)
            target = result.window(at, head, keys.start[1] + first, d_query.shape)
            mosaic.atomic_add(target, d_query)
