"""What all kernels have."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

import jax.numpy as jnp

from maskattn._base import compat
from maskattn._base.arrays import Index, Shape, cdiv, round_up, udivmod
from maskattn._problem.problem import Problem
from maskattn._problem.programs import programs_in
from maskattn._problem.sources import KVSource
from maskattn.pallas import kinds
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.parts import launch, limbs, pipeline
from maskattn.pallas.parts.dense_bias import DenseBias
from maskattn.pallas.parts.global_memory import Copy, GmemArray
from maskattn.pallas.parts.matmul import Matmul
from maskattn.pallas.parts.pipeline import Stages, Stream, WorkPlan
from maskattn.pallas.parts.registers import LAYOUT, Layout
from maskattn.pallas.parts.scheduler import Scheduler, WorkItem
from maskattn.pallas.parts.side_inputs import SideInputs
from maskattn.pallas.parts.zeroing import Live, Zeroing

_MAX_STAGES = 8
_PADDING_ALLOWED = 1.1  # What a table's better tiles are taken to gain over its next ones.

type KernelName = Literal["forward", "decode", "backward", "backward_dq"]
# For head sizes up to the key: (queries, keys, stages), best first. The first that fits is taken,
# after `by_padded_work` has put back those that are too coarse for a call's lengths.
# Float32 takes the entries of twice its head size, whose tiles have as many bytes.
type TileTable = Mapping[KernelName, Mapping[int, Sequence[tuple[int, int, int]]]]


def extended(table: TileTable, changes: TileTable) -> TileTable:
    return {name: {**entries, **changes.get(name, {})} for name, entries in table.items()}


class Tiles(NamedTuple):
    queries: int
    keys: int
    stages: int

    def require(self, name: str, queries: Shape, keys: Shape, stages: int) -> None:
        """Refuses a caller's tiles unless they are among these, with at least so many stages."""
        if (
            self.queries not in queries
            or self.keys not in keys
            or not stages <= self.stages <= _MAX_STAGES
        ):
            raise UnsupportedError(
                f"{name} must have queries in {queries}, keys in {keys} and {stages} to "
                f"{_MAX_STAGES} stages, got {tuple(self)}"
            )


def by_padded_work(options: Sequence[Tiles], queries: int, keys: int) -> list[Tiles]:
    """`options` in their order, but those last that pad QK^T clearly more than another does."""
    work = lambda tiles: round_up(queries, tiles.queries) * round_up(keys, tiles.keys)
    most = _PADDING_ALLOWED * min(map(work, options))
    return sorted(options, key=lambda tiles: work(tiles) > most)


class KernelShapes(NamedTuple):
    """What the size of a kernel's shared memory depends on, beside its tiles."""

    dtype: jnp.dtype
    stored_dtype: jnp.dtype  # Of K and V.
    key_features: int  # Padded, like the next.
    value_features: int
    clips_queries: bool  # Whether copies must stop at a ragged edge of Q and the output.
    clips_keys: bool  # The same for K and V.
    page_size: int | None = None
    converts_kv: bool = False  # Whether the kernel turns K and V into factors, tile by tile.
    biases: tuple[DenseBias, ...] = ()  # The operands that could stream.
    is_plain: bool = (
        True  # Whether a tile's mask and scores take few registers beside the products.
    )

    @property
    def limbs(self) -> int:
        return limbs.count(self.dtype)

    @property
    def features(self) -> tuple[int, int]:
        return self.key_features, self.value_features

    def key_bytes(self, problem: Problem) -> int:
        """A query head's share of K and V."""
        return cdiv(problem.keys * sum(self.features) * self.stored_dtype.itemsize, problem.group)


@dataclasses.dataclass(frozen=True)
class Kernel[Inputs, Results, Scratch](abc.ABC):
    """`consumers` warpgroups compute. If there are several, one more loads for them.

    `matmul` serves the products that are summed in registers.
    """

    gpu: Gpu
    matmul: Matmul
    shapes: KernelShapes
    tiles: Tiles
    consumers: int = 1
    persistent: bool | None = None
    bias_stages: int = 0  # With none, threads load operands straight from global memory.

    streams_bias: ClassVar[bool] = False  # Whether it can take `bias_stages`.
    # Whether the consumers have the same rows, and each accumulates a part of the features.
    consumers_share_rows: ClassVar[bool] = False

    @property
    def layout(self) -> Layout:
        """Of a consumer's scores."""
        return LAYOUT

    def row_slice(self, consumer: Index) -> tuple[Index, int]:
        """Which part of a tile's rows a consumer has, and of how many."""
        return (0, 1) if self.consumers_share_rows else (consumer, self.consumers)

    def feature_slice(self, consumer: Index) -> tuple[Index, int]:
        """Which part of the result's features a consumer has, and of how many."""
        return (consumer, self.consumers) if self.consumers_share_rows else (0, 1)

    @abc.abstractmethod
    def scratch(self) -> Scratch: ...

    @abc.abstractmethod
    def plan(
        self, inputs: Inputs, results: Results, scratch: Scratch, item: WorkItem
    ) -> WorkPlan: ...

    def bias_buffers(self) -> tuple[Stages, ...]:
        shape = self.bias_stages, *self.tiles[:2]
        return tuple(
            x.stages(self.gpu, self.consumers, shape)
            for x in self.shapes.biases
            if self.bias_stages
        )

    def init_barriers(self, scratch: Scratch) -> None:  # noqa: B027
        """Runs once in each warpgroup, before its first item."""

    def inside(self, scheduler: Scheduler, inputs: Inputs) -> Scheduler:
        """The scheduler as the kernel has it, which may read its inputs."""
        return scheduler

    @property
    def warpgroups(self) -> int:
        return self.consumers + (self.consumers > 1)

    def run(
        self, scratch: Scratch, scheduler: Scheduler, plan: pipeline.Planner, zeroes: bool
    ) -> None:
        if self.consumers == 1:
            pipeline.run_single_warpgroup(self.gpu, self.matmul, scheduler, plan)
        else:
            pipeline.run_warp_specialized(self.consumers, zeroes, scheduler, plan)

    def launch(
        self,
        name: str,
        inputs: Inputs,
        results: Results,
        side: SideInputs | None,
        scheduler: Scheduler,
        *,
        zeroes: bool,
    ) -> Results:
        if side is not None:
            scheduler = self._choose_grid(scheduler, side)

        def body(inputs: Inputs, results: Results, scratch: Scratch) -> None:
            plan = lambda item: self.plan(inputs, results, scratch, item)
            self.init_barriers(scratch)
            self.run(scratch, self.inside(scheduler, inputs), plan, zeroes)

        # The GPU's fast `tanh` has 11 good bits, which is too few for float32.
        terms = () if side is None else side.scoring.terms
        is_nonlinear = any(term.is_nonlinear for term in terms)
        is_exact = any(program.needs_exact_math for program in programs_in(side))
        persistent = scheduler.resident is not None
        kinds.note(self, name, results, side, persistent=persistent, zeroes=zeroes)
        return launch.launch(
            self.gpu,
            name,
            body,
            (inputs, results, self.scratch()),
            scheduler,
            warpgroups=self.warpgroups,
            approximate=(self.shapes.limbs == 1 or not is_nonlinear) and not is_exact,
        )

    def _choose_grid(self, scheduler: Scheduler, side: SideInputs) -> Scheduler:
        """Persistent blocks, or the no-loop grid in which each item has a block."""
        if self.consumers == 1 or self.persistent is False:  # Small blocks overlap each other.
            return scheduler
        persistent = scheduler.persistent(self.gpu.sm_count, side.balance)
        if self.persistent:
            return persistent
        if compat.is_multi_device():  # Persistent blocks would leave NCCL no multiprocessor.
            return scheduler
        steps = side.coordinates.grid.shape[not side.key_major]
        return persistent if persistent.beats_no_loop_grid(steps, side.balance) else scheduler


def stream(
    stages: Stages,
    tensor: GmemArray,
    batch: tuple[Index, ...],
    place: Callable[[Index], tuple[Index, Index]],
    *,
    group: int = 1,
    source: KVSource | None = None,
    live: Live | None = None,
) -> Stream:
    """Brings a tile of `tensor` a step. `place(step)` is its index and its query head.

    `group` query heads share one of the tensor's. `source` says where its tokens lie.
    """
    rows = stages.buffer.shape[1]

    def copies(step: Index, slot: Index) -> list[Copy]:
        index, head = place(step)
        head, tile = udivmod(head, group)[0], stages.buffer.whole(slot)
        if source is None:
            return tensor.copies(lambda row: (*batch, index * rows + row), head, tile)
        locate = lambda row: source.locate(batch, index * rows + row)
        return tensor.copies(locate, head, tile, source.page_size)

    def zeroing(step: Index, slot: Index) -> Zeroing:
        assert live is not None
        index, head = place(step)
        return live.zeroing((*batch, head), index, stages.buffer.whole(slot))

    return Stream(stages, copies, None if live is None else zeroing)
