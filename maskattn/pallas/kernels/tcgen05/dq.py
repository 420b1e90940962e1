"""sm100's separate dQ kernel: the loop of `kernels/dq.py`, on the forward kernel's TMEM ping-pong.

It has the no-loop grid, and each of two consumers has half of a thread block's queries:

    for each tile n of K and V that the mask leaves, partial tiles first:
        issuer:    QK^T and dP = dO V^T for tile n;  dQ += dS K for tile n - 1
        consumer:  dS = exp(QK^T - lse) * (dP - delta)    # The guard: lse = +inf if fully masked.
"""

import dataclasses

import jax

from maskattn._base.arrays import Index
from maskattn._problem.patterns import Pattern
from maskattn.pallas.kernels.dq import DqConsumer, DqKernel, DqScratch, DqSums
from maskattn.pallas.kernels.gradients import TermSums
from maskattn.pallas.kernels.tcgen05.issuer import IssuerKernel, IssuerPipeline, released_by_issuer
from maskattn.pallas.kernels.tcgen05.ping_pong import TmemPingPong
from maskattn.pallas.parts.registers import TALL_LAYOUT, zeros
from maskattn.pallas.parts.side_inputs import for_each_tile


@dataclasses.dataclass(frozen=True)
class Tcgen05DqKernel(IssuerKernel, DqKernel):
    layout = TALL_LAYOUT

    def main_loop(self, wg: DqConsumer, term_sums: TermSums) -> DqSums:
        tmem: TmemPingPong = wg.scratch.ping_pong

        def step(n: Index, pattern: Pattern | None, term_sums: TermSums) -> TermSums:
            backward = wg.tile_backward(n, pattern, term_sums)
            qk, dp = tmem.load_products(wg.number, self.layout)
            ds, term_sums = backward.ds(backward.recompute_p(qk), dp)
            tmem.store_operand(wg.number, n, ds)
            return term_sums

        term_sums = for_each_tile(wg.steps, wg.pattern, step, term_sums)
        if_no_tiles = zeros(wg.q.shape, self.layout)
        return tmem.load_accumulator(wg.number, wg.steps.total, if_no_tiles, self.layout), term_sums

    def scratch(self) -> DqScratch:
        tmem = TmemPingPong.of(2, self.tiles.keys, self.shapes.key_features, self.shapes.dtype)
        return DqScratch([released_by_issuer(x) for x in super().scratch().stages], tmem)

    def init_barriers(self, scratch: DqScratch) -> None:
        scratch.ping_pong.init_barriers()

    def issue(self, scratch: DqScratch, pipe: IssuerPipeline, steps: jax.Array) -> None:
        (q, do), (v, k) = pipe.work.resident, pipe.work.streams
        scratch.ping_pong.issue([(q, k), (do, v)], k, steps, pipe)
