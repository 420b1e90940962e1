"""MLA decoding on sm90. Each tile of K is loaded once, and its first features are also V.

An O of 64 x 512 exceeds one warpgroup's registers. So both consumers compute all of the scores,
and each accumulates half of O's features.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index
from maskattn._math.softmax import broadcast_rows
from maskattn.pallas.gpu import UnsupportedError
from maskattn.pallas.kernels.decode import DecodeKernel
from maskattn.pallas.kernels.forward import ForwardConsumer, ForwardScratch, SoftmaxAndO
from maskattn.pallas.parts import limbs
from maskattn.pallas.parts.pipeline import Stages
from maskattn.pallas.parts.shared_memory import SmemBuffer

_MAX_KEY_SIZE, _MAX_VALUE_SIZE = 576, 512


def check(dtype: jnp.dtype, stored: jnp.dtype, k_size: int, v_size: int) -> None:
    if dtype.itemsize != 2 or stored.itemsize != 2:
        raise UnsupportedError(
            f"latent attention takes bfloat16 and float16, got query {dtype} and key_pages {stored}"
        )
    if k_size > _MAX_KEY_SIZE or v_size > _MAX_VALUE_SIZE or k_size % 16 or v_size % 32:
        raise UnsupportedError(
            f"latent attention takes a head size up to {_MAX_KEY_SIZE} in steps of 16, and a "
            f"value_head_dim up to {_MAX_VALUE_SIZE} in steps of 32, got {k_size} and {v_size}"
        )


@dataclasses.dataclass(frozen=True)
class LatentKernel(DecodeKernel):
    name = "latent"

    def main_loop(self, wg: ForwardConsumer) -> SoftmaxAndO:
        def step(n: Index, state: SoftmaxAndO) -> SoftmaxAndO:
            (softmax, o), k = state, wg.wait(wg.key, n)
            # Otherwise the compiler keeps the addresses of Q's 36 slices in registers, and spills.
            q = wg.q._replace(stage=lax.optimization_barrier(jnp.int32(0)))
            softmax, p, rescale = wg.softmax_step(n, self.matmul(q, k.T), wg.side.pattern, softmax)
            v = self.own_features(wg, k)
            o *= broadcast_rows(rescale, o)
            o = self.matmul(limbs.of(p, self.shapes.dtype), v, o)
            wg.pipe.release(wg.key, n)
            return softmax, o

        # Masking full tiles costs little beside these matmuls, and a second loop would spill.
        start = self.initial_state(wg)
        softmax, o = lax.fori_loop(jnp.int32(0), jnp.int32(wg.steps.total), step, start)
        return softmax, wg.normalise(softmax, o)

    def scratch(self) -> ForwardScratch:
        """O is not staged: SMEM is full, and the other consumer may still be reading Q."""
        shapes, consumers, (queries, keys, stages) = self.shapes, self.consumers, self.tiles
        width, size = math.gcd(self.width, shapes.value_features // consumers), shapes.key_features
        q = SmemBuffer.of((1, queries, size), shapes.dtype, width, panels=shapes.clips_queries)
        k = SmemBuffer.of((stages, keys, size), shapes.dtype, width)
        key = Stages.of(self.gpu, consumers, k, self.pages_per_tile)
        return ForwardScratch(Stages.of(self.gpu, consumers, q), key)
