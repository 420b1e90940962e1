"""What `tcgen05`'s products, and the loads and stores of tensor memory, do in the interpreter."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from maskattn.pallas.interpreter.block import Group, Warpgroup
from maskattn.pallas.interpreter.gpu_rules import (
    Args,
    Effect,
    Rule,
    barrier_at,
    multiply_add,
    predicated,
    touch,
)
from maskattn.pallas.interpreter.memory import Epoch, Mode, Operation
from maskattn.pallas.interpreter.views import View, views

_COMMIT = "wait for a later tcgen05_commit_arrive"
_LOAD = Operation("async_load_tmem", Mode.READ, "wait_load_tmem")
_STORE = Operation("async_store_tmem", Mode.WRITE, "commit_tmem")
_FACTOR = Operation("tcgen05_mma", Mode.READ, _COMMIT, async_proxy=True)
# Of all pairs of products, only those with one accumulator are taken to run in order.
_ACCUMULATOR = Operation("tcgen05_mma", Mode.WRITE, _COMMIT, pipelined=True)


class _LaterCommits:
    """The waits that cover a product: those for any commit that its thread makes after it."""

    def __init__(self, thread: Warpgroup) -> None:
        self._commits, self._first = thread.commits, len(thread.commits)

    def __iter__(self) -> Iterator[Epoch]:
        return itertools.chain.from_iterable(self._commits[self._first :])


def _commit(thread: Warpgroup, args: Args, barrier: View, site: object) -> None:
    thread.commits.append([])
    barrier_at(barrier, args, site).arrive(thread, site, copy=thread.commits[-1])


def _mma(eqn: Any, site: object) -> Effect:
    params = eqn.params
    if params["collective_axis"] is not None or params["scaled"] or params["sparse"]:
        raise NotImplementedError("a collective, scaled or sparse tcgen05_mma")
    trees = [params[f"{x}_transforms_tree"] for x in ("acc", "a", "b")]
    if params["arrive"]:  # `accumulate` comes before the barrier.
        trees += [None, params["barrier_transforms_tree"]]
    acc, lhs, rhs, *rest = views(eqn, *trees, first_leaf=4 + params["arrive"])

    def mma(thread: Warpgroup, args: Args) -> None:
        ended = _LaterCommits(thread)
        a, b = (touch(thread, args, x, _FACTOR, site, ended) for x in (lhs, rhs))
        window = touch(thread, args, acc, _ACCUMULATOR, site, ended)
        start = window if args[3] else np.zeros_like(window)
        window[...] = multiply_add(thread, "tcgen05", start, a, b)
        if rest:
            _commit(thread, args, rest[1], site)

    return mma


def _commit_arrive(eqn: Any, site: object) -> Effect:
    if eqn.params["collective_axis"] is not None or eqn.params.get("commit_a_read_only"):
        raise NotImplementedError("a collective or partial tcgen05_commit_arrive")
    (barrier,) = views(eqn, eqn.params["barrier_transforms_tree"])
    return predicated(eqn, lambda thread, args: _commit(thread, args, barrier, site))


def _load(eqn: Any, site: object) -> Effect:
    if eqn.params.get("reduce") is not None:
        raise NotImplementedError("an async_load_tmem that reduces")
    (view,) = views(eqn, eqn.params["tree"])

    def load(thread: Warpgroup, args: Args) -> np.ndarray:
        thread.tensor_loads.append(group := Group())
        return touch(thread, args, view, _LOAD, site, group.ended).copy()

    return load


def _store(eqn: Any, site: object) -> Effect:
    (view,) = views(eqn, eqn.params["tree"], first_leaf=2)

    def store(thread: Warpgroup, args: Args) -> None:
        thread.tensor_stores.append(group := Group())
        touch(thread, args, view, _STORE, site, group.ended)[...] = args[1]

    return store


RULES: dict[str, Rule] = {
    "tcgen05_mma": _mma,
    "tcgen05_commit_arrive": _commit_arrive,
    "async_load": _load,
    "async_store_tmem": _store,
    "wait_load_tmem": lambda eqn, site: lambda wg, _: wg.wait(wg.tensor_loads, 0),
    "commit_tmem": lambda eqn, site: lambda wg, _: wg.wait(wg.tensor_stores, 0),
}
