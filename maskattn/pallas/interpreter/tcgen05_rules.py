"""The interpreter's rules for `tcgen05` matmuls and commits, and for TMEM loads and stores."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from maskattn.pallas.interpreter import gpu_rules
from maskattn.pallas.interpreter.block import Warpgroup
from maskattn.pallas.interpreter.gpu_rules import Args, Effect, Rule
from maskattn.pallas.interpreter.memory import AccessKind, Epoch, Mode, Site
from maskattn.pallas.interpreter.views import RefView, views

_COMMIT = "wait for a later tcgen05_commit_arrive"
_LOAD = AccessKind("async_load_tmem", Mode.READ, "wait_load_tmem")
_STORE = AccessKind("async_store_tmem", Mode.WRITE, "commit_tmem")
_OPERAND = AccessKind("tcgen05_mma", Mode.READ, _COMMIT, async_proxy=True)
# Only matmuls into the same accumulator are assumed to execute in order.
_ACCUMULATOR = AccessKind("tcgen05_mma", Mode.WRITE, _COMMIT, pipelined=True)


class _LaterCommits:
    """The waits that see a matmul complete: those for any later commit by its warpgroup."""

    def __init__(self, wg: Warpgroup) -> None:
        self._commits, self._first = wg.tcgen05_commits, len(wg.tcgen05_commits)

    def __iter__(self) -> Iterator[Epoch]:
        return itertools.chain.from_iterable(self._commits[self._first :])


def _commit(wg: Warpgroup, args: Args, barrier: RefView) -> None:
    wg.tcgen05_commits.append([])
    barrier.barrier(args).arrive(wg, barrier.site, ended=wg.tcgen05_commits[-1])


def _mma(eqn: Any, site: Site) -> Effect:
    params = eqn.params
    if params["collective_axis"] is not None or params["scaled"] or params["sparse"]:
        raise NotImplementedError("a collective, scaled or sparse tcgen05_mma")
    trees = [params[f"{x}_transforms_tree"] for x in ("acc", "a", "b")]
    if params["arrive"]:  # `accumulate` comes before the barrier.
        trees += [None, params["barrier_transforms_tree"]]
    acc, lhs, rhs, *rest = views(site, *trees, first_leaf=4 + params["arrive"])

    def mma(wg: Warpgroup, args: Args) -> None:
        ended = _LaterCommits(wg)
        a, b = (x.access(wg, args, _OPERAND, ended) for x in (lhs, rhs))
        window = acc.access(wg, args, _ACCUMULATOR, ended)
        start = window if args[3] else np.zeros_like(window)
        window[...] = gpu_rules.matmul_add(wg, "tcgen05", start, a, b)
        if rest:
            _commit(wg, args, rest[1])

    return mma


def _commit_arrive(eqn: Any, site: Site) -> Effect:
    if eqn.params["collective_axis"] is not None or eqn.params.get("commit_a_read_only"):
        raise NotImplementedError("a collective or partial tcgen05_commit_arrive")
    (barrier,) = views(site, eqn.params["barrier_transforms_tree"])
    return gpu_rules.predicated(eqn, lambda wg, args: _commit(wg, args, barrier))


def _load(eqn: Any, site: Site) -> Effect:
    if eqn.params.get("reduce") is not None:
        raise NotImplementedError("an async_load_tmem that reduces")
    (view,) = views(site, eqn.params["tree"])
    return lambda wg, args: view.access(wg, args, _LOAD, wg.issue("tmem_load").ended).copy()


def _store(eqn: Any, site: Site) -> Effect:
    (view,) = views(site, eqn.params["tree"], first_leaf=2)

    def store(wg: Warpgroup, args: Args) -> None:
        view.access(wg, args, _STORE, wg.issue("tmem_store").ended)[...] = args[1]

    return store


RULES: dict[str, Rule] = {
    "tcgen05_mma": _mma,
    "tcgen05_commit_arrive": _commit_arrive,
    "async_load": _load,
    "async_store_tmem": _store,
    "wait_load_tmem": gpu_rules.wait_for("tmem_load"),
    "commit_tmem": gpu_rules.wait_for("tmem_store"),
}
