"""The B200's forward main loop, after FlashAttention-4. The softmax is the bottleneck here.

On the no-loop grid, each thread block takes one work item: 256 queries of one head. (On the
persistent grid it takes several in turn.) The issuer warp runs QK^T and PV in TMEM, in
`TmemPingPong.issue`. Each of two consumer warpgroups has 128 queries, and runs:

    m, l = lowest finite float, 0            # The guard: exp(-inf - m) is 0, never NaN.
    for each K/V tile that the mask does not leave empty, partial tiles first:
        load Q K^T from TMEM;  S = mask(score terms(Q K^T))
        m, l, P, rescale = online softmax of S     # m moves only when P would exceed 256.
        O *= rescale in TMEM, only if some row's m has moved
        store P to TMEM, for the issuer's O += P V
    load O from TMEM
    O = O / l if l > 0 else 0                # The guard: a fully masked row gives exactly 0.
"""

import dataclasses
import functools
import math

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._base import mosaic
from maskattn._base.arrays import Index
from maskattn._math.softmax import OnlineSoftmax
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.forward import (
    ForwardConsumer,
    ForwardKernel,
    ForwardScratch,
    SoftmaxAndO,
)
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.kernels.tcgen05.tensor_memory import LANES, TmemSlice
from maskattn.pallas.parts.registers import ROW_LAYOUT, TALL_LAYOUT, Layout, spread
from maskattn.pallas.parts.shared_memory import opaque_zero
from maskattn.pallas.parts.side_inputs import for_each_tile

_STAGED_BYTES = 128  # The epilogue stages this much of each row of O at a time.
_RESCALED_FEATURES = 16  # Of O at a time.
_RESCALE_THRESHOLD = math.log(256)  # A rescale is a round trip to TMEM, so it should be rare.


@dataclasses.dataclass(frozen=True)
class Tcgen05ForwardKernel(IssuerKernel, ForwardKernel):
    streams_bias = True
    value_lag = 1

    def main_loop(self, wg: ForwardConsumer) -> SoftmaxAndO:
        tmem: TmemPingPong = wg.scratch.ping_pong

        def step(n: Index, pattern: Pattern | None, softmax: OnlineSoftmax) -> OnlineSoftmax:
            (qk,) = tmem.load_products(wg.number, self.layout)
            softmax, p, rescale = wg.softmax_step(n, qk, pattern, softmax, _RESCALE_THRESHOLD)
            p = lax.optimization_barrier(p)  # Otherwise dropout's mask would spill.
            tmem.store_operand(wg.number, n, p, functools.partial(self._rescale, n, rescale))
            return softmax

        softmax, zero_o = self.initial_state(wg)
        if self.with_max_logit:
            softmax = dataclasses.replace(softmax, exact_max=softmax.row_max)
        softmax = for_each_tile(wg.steps, wg.side.pattern, step, softmax)
        o = tmem.load_accumulator(wg.number, wg.steps.total, zero_o, self.layout)
        o = wg.normalise(softmax, o)
        if self.layout is ROW_LAYOUT:  # Only stores of 16 bytes a thread avoid bank conflicts.
            o = plgpu.layout_cast(o.astype(self.shapes.dtype), ROW_LAYOUT(8))
        return softmax, o

    def issue(self, scratch: ForwardScratch, pipe: IssuerPipeline, steps: jax.Array) -> None:
        (query,), (key, value, *_) = pipe.work.resident, pipe.work.streams
        scratch.ping_pong.issue([(query, key)], value, steps, pipe)

    def _rescale(self, step: Index, rescale: jax.Array, o: TmemSlice) -> None:
        """A row whose maximum has not moved is multiplied by 1, and so keeps its bits."""

        @pl.when(mosaic.any_differs(rescale, 1, self.layout.reduce(1)))
        def _() -> None:
            # The compiler would unroll known bounds, into much code that seldom runs.
            @pl.loop(opaque_zero(step), o.size // _RESCALED_FEATURES)
            def _(n: jax.Array) -> None:
                piece = o.cut(n * _RESCALED_FEATURES, _RESCALED_FEATURES)
                x = piece.load(self.layout)
                plgpu.wait_load_tmem()
                piece.store(x * spread(0, rescale, x.shape, self.layout))

    @property
    def layout(self) -> Layout:
        """A thread with a whole row needs no shuffles, but would load every key's side inputs."""
        return ROW_LAYOUT if self.shapes.is_plain else TALL_LAYOUT

    def scratch(self) -> ForwardScratch:
        shapes, scratch = self.shapes, ForwardKernel.scratch(self)
        return dataclasses.replace(
            scratch,
            query=released_by_issuer(scratch.query),
            key=released_by_issuer(scratch.key),
            value=released_by_issuer(scratch.value),
            staging=self.new_staging(LANES, _STAGED_BYTES),
            ping_pong=TmemPingPong.of(1, self.tiles.keys, shapes.value_features, shapes.dtype),
        )

    def init_barriers(self, scratch: ForwardScratch) -> None:
        scratch.ping_pong.init_barriers()
