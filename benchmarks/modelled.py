"""Load balance and L2 misses in a model of an H100. Nothing here is a measured time.

The work order is the real one: a call is traced with its launches replaced by a walk over the
kernels' own scheduler and tile schedule. Only the costs are assumed, and all are for head size 128.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from benchmarks import cases, speed
from benchmarks.cases import RAGGED_PADDING, UNEVEN_DOCUMENTS, Case
from benchmarks.figures import Figure, Target
from maskattn._base import compat
from maskattn.pallas.parts import launch
from maskattn.pallas.parts.scheduler import Scheduler

SM_COUNT = 132
# Forward, in microseconds: a 128 x 128 step, and what a work item adds on the no-loop grid and on
# the persistent grid. They are fitted to the H100 timings of tokamax and cuDNN that tokamax ships.
_STEP, _NO_LOOP_ITEM, _PERSISTENT_ITEM = 1.51, 4.2, 2.0
# Backward: a step of 64 queries in microseconds, and the steps that an item's start and end take.
_BACKWARD_STEP, _IDLE_STEPS = 2.3, 2
# A step's Q, dO and float32 dQ take 64 KiB of L2. A miss reads them, and writes dQ back.
_TILE_BYTES, _MISS_BYTES, _BYTES_A_MICROSECOND = 64 * 2**10, 96 * 2**10, 2.9e6
L2_MIB = 30  # Of 50: the two halves of an H100's L2 hold copies of each other's lines.
DRAWS = 12

BALANCE_CASES = (
    Case(UNEVEN_DOCUMENTS, (1, 16384, 16, 128)),
    Case(UNEVEN_DOCUMENTS, (2, 8192, 16, 128)),
    Case(UNEVEN_DOCUMENTS, (2, 8192, 16, 128), model="longer", documents=4),
    Case(UNEVEN_DOCUMENTS, (1, 8192, 32, 128), documents=4),
    Case(UNEVEN_DOCUMENTS, (8, 2048, 16, 128), documents=4),
    Case(RAGGED_PADDING, (4, 4096, 16, 128)),
    Case(RAGGED_PADDING, (8, 2048, 16, 128)),
    Case(RAGGED_PADDING, (8, 2048, 32, 128)),
    Case(RAGGED_PADDING, (16, 1024, 16, 128)),
)
LOCALITY_CASES = (
    *speed.GROUPED,
    dataclasses.replace(speed.GROUPED[0], family=UNEVEN_DOCUMENTS, documents=4),
    dataclasses.replace(speed.GROUPED[0], family="window"),
)


class Order(NamedTuple):
    """One launch's work items, in the order in which its thread blocks take them."""

    is_persistent: bool
    fold: int  # The query heads that take turns at each tile of an item.
    block: np.ndarray
    owner: np.ndarray  # The item's batch entry and head, as one number.
    row: np.ndarray
    tiles: np.ndarray  # How many it visits.
    columns: np.ndarray  # `[item, visit]`: which, up to `tiles`.

    def items_by_sm(self, cost: np.ndarray) -> list[list[int]]:
        """Each SM's work items. The GPU gives the next thread block to the first free SM."""
        sms: list[list[int]] = [[] for _ in range(SM_COUNT)]
        free = [(0.0, sm) for sm in range(SM_COUNT)]
        for item, (block, time) in enumerate(zip(self.block.tolist(), cost.tolist())):
            if not self.is_persistent:
                start, block = free[0]
                heapq.heapreplace(free, (start + time, block))
            sms[block].append(item)
        return sms


def _walk(scheduler: Scheduler, operands: Any) -> tuple[jax.Array, ...]:
    """Whether each place in the grid has an item, and the arrays of `Order`."""
    visits = jnp.arange(operands.coordinates.grid.shape[not operands.key_major], dtype=jnp.int32)

    def one(block: jax.Array, n: jax.Array) -> tuple[Any, ...]:
        owner, row = scheduler.item(block, n)
        row = row if operands.key_major else scheduler.rows - 1 - row
        steps = operands.row_schedule(operands.first_tile(owner, row), row)
        flat = jnp.ravel_multi_index(owner, scheduler.owners, mode="clip")
        is_item = n < scheduler.item_count(block)
        return is_item, block, flat, row, steps.total, jax.vmap(steps.column)(visits)

    most = -(-scheduler.items // scheduler.blocks) + (scheduler.resident is not None)
    return jax.vmap(one)(*jnp.divmod(jnp.arange(scheduler.blocks * most, dtype=jnp.int32), most))


def orders(kernel: str, draws: Sequence[Case], **config: Any) -> list[Order]:
    """What the "forward" or "backward" kernel would do, for cases that differ in their seed."""
    found: list[Order] = []

    def record(is_persistent: bool, fold: int, is_item: Any, *arrays: Any) -> None:
        found.append(Order(is_persistent, fold, *(np.asarray(x)[is_item] for x in arrays)))

    def fake(_gpu: Any, name: str, _body: Any, arguments: Any, scheduler: Any, **_: Any) -> Any:
        inputs, results, _scratch = arguments
        if name == kernel:
            facts = scheduler.resident is not None, getattr(inputs, "fold", 1)
            jax.debug.callback(functools.partial(record, *facts), *_walk(scheduler, inputs.side))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)

    @jax.jit
    def run(mask: Any) -> None:
        attend = cases.ours(maskattn.Pallas("sm90", interpret=True, **config))
        query, key, value = (jnp.zeros(x.shape, x.dtype) for x in draws[0].abstract_inputs())
        if kernel == "forward":
            attend.attend(query, key, value, mask)
        else:
            attend.both_passes(query, key, value, mask, query)

    with (
        mock.patch.object(launch, "launch", fake),
        mock.patch.object(compat, "device_sm_count", lambda: SM_COUNT),
        cases.traced_afresh(),
    ):
        for case in draws:
            run(case.mask())
            jax.effects_barrier()
    return found


def over_ideal(order: Order) -> float:
    """A forward pass's time, over that of a perfectly balanced persistent grid."""
    cost = order.tiles * _STEP + (_PERSISTENT_ITEM if order.is_persistent else _NO_LOOP_ITEM)
    ideal = (order.tiles * _STEP + _PERSISTENT_ITEM).sum() / SM_COUNT
    return float(max(cost[sm].sum() for sm in order.items_by_sm(cost)) / ideal)


def misses(order: Order, l2_mib: int = L2_MIB) -> tuple[float, float]:
    """The share of a backward pass's steps that miss an LRU cache, and its time over no misses.

    All SMs step together, and a step lasts until memory has served its misses.
    """

    def steps(sm: list[int]) -> Iterator[tuple[int, int, int] | None]:
        for item in sm:
            columns = order.columns[item, : order.tiles[item]].tolist()
            yield from itertools.product([int(order.owner[item])], columns, range(order.fold))
            yield from [None] * _IDLE_STEPS

    cache = collections.OrderedDict[Any, None]()
    missed, times = 0, []
    sms = order.items_by_sm(order.tiles * order.fold + _IDLE_STEPS)
    for tiles in itertools.zip_longest(*map(steps, sms)):
        before = missed
        for tile in filter(None, tiles):
            missed += tile not in cache
            cache[tile] = None
            cache.move_to_end(tile)
            if len(cache) * _TILE_BYTES > l2_mib * 2**20:
                cache.popitem(last=False)
        times.append(max(_BACKWARD_STEP, (missed - before) * _MISS_BYTES / _BYTES_A_MICROSECOND))
    return missed / int(order.tiles.sum() * order.fold), float(np.mean(times)) / _BACKWARD_STEP


def balance(chosen: Sequence[Case] = BALANCE_CASES) -> Iterator[list[Figure]]:
    for case in chosen:
        draws = [dataclasses.replace(case, seed=seed) for seed in range(DRAWS)]
        found = orders("forward", draws)
        plain = orders("forward", draws, persistent=False) if found[0].is_persistent else found
        ours, no_loop = (np.array([over_ideal(x) for x in each]) for each in (found, plain))
        figure: Callable[..., Figure] = functools.partial(Figure, "modelled", f"H100, {case}")
        note = f"{_grid(found[0])}; the mean of {DRAWS} draws, whose worst is {ours.max():.2f}"
        ratio = float(ours.mean() / no_loop.mean())
        yield [
            figure("forward time over the ideal", float(ours.mean()), "x", Target("<=", 1.3), note),
            figure("forward time over the no-loop grid", ratio, "x", Target("<=", 1)),
        ]


def locality(chosen: Sequence[Case] = LOCALITY_CASES) -> Iterator[list[Figure]]:
    """On the default grid, and on the no-loop grid, which a sharded call gets."""
    for case in chosen:
        found = orders("backward", [case])
        if found[0].is_persistent:
            found += orders("backward", [case], persistent=False)
        for order in found:
            share, cost = misses(order)
            figure = functools.partial(Figure, "modelled", f"H100, {case}, {_grid(order)}")
            yield [
                figure("backward steps that miss L2", 100 * share, "%", note=f"LRU, {L2_MIB} MiB"),
                figure("backward time over no misses", cost, "x", Target("<=", 1.12)),
            ]


def _grid(order: Order) -> str:
    return "persistent grid" if order.is_persistent else "no-loop grid"
