"""The base class of all kernels, their tile sizes, and the stream that loads a tile each step."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp

from maskattn._base import compat
from maskattn._base.arrays import Index, Shape, cdiv, round_up, udivmod
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.patterns import Pattern
from maskattn._problem.problem import Problem
from maskattn._problem.programs import programs_in
from maskattn._problem.sources import KVSource
from maskattn._problem.terms import Term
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
_PADDING_ALLOWED = 1.1  # A table's first tiles are assumed to be this much faster than its next.

type KernelName = Literal["forward", "decode", "backward", "backward_dq"]
# For each kernel and maximum head size: (queries, keys, stages), best first. The backend takes the
# first that fits SMEM, in the order of `by_padded_work`. Float32 counts as twice its head size.
type TileTable = Mapping[KernelName, Mapping[int, Sequence[tuple[int, int, int]]]]


def extended(table: TileTable, changes: TileTable) -> TileTable:
    return {name: {**entries, **changes.get(name, {})} for name, entries in table.items()}


class Tiles(NamedTuple):
    queries: int
    keys: int
    stages: int

    def grid(self, problem: Problem) -> TileGrid:
        return problem.grid(self.queries, self.keys)

    def require(self, name: str, queries: Shape, keys: Shape, stages: int) -> None:
        """Raises `UnsupportedError` unless the sizes are among these. `stages` is a minimum."""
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
    """Moves to the end the options that pad QK^T clearly more than the tightest one does."""
    work = lambda tiles: round_up(queries, tiles.queries) * round_up(keys, tiles.keys)
    limit = _PADDING_ALLOWED * min(map(work, options))
    return sorted(options, key=lambda tiles: work(tiles) > limit)


class KernelShapes(NamedTuple):
    """The static facts of a problem that decide a kernel's SMEM layout and tile sizes."""

    dtype: jnp.dtype
    stored_dtype: jnp.dtype  # Of K and V.
    key_features: int  # The padded head size of Q and K.
    value_features: int  # The padded head size of V and O.
    clips_queries: bool  # Whether TMA clips Q and O: for padded features, or a length % 8 != 0.
    clips_keys: bool  # The same for K and V.
    page_size: int | None = None
    converts_kv: bool = False  # Whether the kernel dequantises K and V, or splits them into limbs.
    is_latent: bool = False  # MLA.
    biases: tuple[DenseBias, ...] = ()
    is_plain: bool = True  # Half precision, at most a range mask, no score term or dropout.

    @property
    def limbs(self) -> int:
        return limbs.count(self.dtype)

    @property
    def features(self) -> tuple[int, int]:
        return self.key_features, self.value_features

    def key_bytes(self, problem: Problem) -> int:
        """The bytes of K and V per query head."""
        return cdiv(problem.keys * sum(self.features) * self.stored_dtype.itemsize, problem.group)


@dataclasses.dataclass(frozen=True)
class Kernel[In, Out, Scratch](abc.ABC):
    """A subclass declares its SMEM in `scratch`, and one work item's loads and code in `plan`."""

    gpu: Gpu
    matmul: Matmul  # For the matmuls that accumulate in registers.
    shapes: KernelShapes
    tiles: Tiles
    consumers: int = 1  # Warpgroups that compute. If there are several, a producer loads for them.
    persistent: bool | None = None  # None leaves the choice to `_choose_grid`.
    bias_stages: int = 0  # Of a dense bias in SMEM. With 0, threads load it straight from GMEM.

    streams_bias: ClassVar[bool] = False  # Whether it can take `bias_stages`.
    consumers_share_rows: ClassVar[bool] = False  # If so, each accumulates a feature slice.

    @property
    def layout(self) -> Layout:
        """The register layout of a consumer's scores."""
        return LAYOUT

    def row_slice(self, consumer: Index) -> tuple[Index, int]:
        """The index of a consumer's slice of the tile's rows, and the number of slices."""
        return (0, 1) if self.consumers_share_rows else (consumer, self.consumers)

    def feature_slice(self, consumer: Index) -> tuple[Index, int]:
        """The index of a consumer's feature slice of the result, and the number of slices."""
        return (consumer, self.consumers) if self.consumers_share_rows else (0, 1)

    @abc.abstractmethod
    def scratch(self) -> Scratch: ...

    @abc.abstractmethod
    def plan(self, inputs: In, outputs: Out, scratch: Scratch, item: WorkItem) -> WorkPlan: ...

    def bias_buffers(self) -> tuple[Stages, ...]:
        shape, biases = (self.bias_stages, *self.tiles[:2]), self.shapes.biases
        return tuple(x.stages(self.gpu, self.consumers, shape) for x in biases if self.bias_stages)

    def init_barriers(self, scratch: Scratch) -> None:  # noqa: B027
        """Runs once in each warpgroup, before its first work item."""

    def bind(self, scheduler: Scheduler, inputs: In) -> Scheduler:
        """Runs inside the kernel, to give the scheduler the inputs that it reads."""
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
        inputs: In,
        outputs: Out,
        side: SideInputs | None,
        scheduler: Scheduler,
        *,
        zeroes: bool,
    ) -> Out:
        """`zeroes` says whether any stream zeroes rows of its tiles in SMEM."""
        if side is not None:
            scheduler = self._choose_grid(scheduler, side)

        def body(inputs: In, outputs: Out, scratch: Scratch) -> None:
            plan = lambda item: self.plan(inputs, outputs, scratch, item)
            self.init_barriers(scratch)
            self.run(scratch, self.bind(scheduler, inputs), plan, zeroes)

        # The GPU's fast `tanh` has 11 good bits, which is too few for float32.
        terms = () if side is None else side.scoring.terms
        is_nonlinear = any(term.is_nonlinear for term in terms)
        is_exact = any(program.needs_exact_math for program in programs_in(side))
        persistent = scheduler.resident is not None
        kinds.note(lambda: self._kind(name, outputs, side, persistent, zeroes))
        return launch.launch(
            self.gpu,
            name,
            body,
            (inputs, outputs, self.scratch()),
            scheduler,
            warpgroups=self.warpgroups,
            approximate=(self.shapes.limbs == 1 or not is_nonlinear) and not is_exact,
        )

    def _kind(
        self, name: str, outputs: Out, side: SideInputs | None, persistent: bool, zeroes: bool
    ) -> kinds.KernelKind:
        shapes = self.shapes
        layout = [type(self).__name__, f"writes {type(outputs).__name__}"]
        layout += [flag for flag, x in vars(self).items() if x is True and flag != "persistent"]
        layout += ["clips queries"] * shapes.clips_queries + ["clips keys"] * shapes.clips_keys
        for bias in shapes.biases if self.bias_stages else ():
            layout.append(f"streams {bias.dtype} bias" + " with clipping" * bias.clips)
        return kinds.KernelKind(
            name,
            self.gpu.family,
            shapes.dtype.name,
            shapes.stored_dtype.name,
            shapes.features,
            shapes.page_size,
            tuple(dict.fromkeys(layout)),
            (*self.tiles,),
            persistent,
            _features(outputs, side, zeroes),
        )

    def _choose_grid(self, scheduler: Scheduler, side: SideInputs) -> Scheduler:
        """The persistent grid, or the no-loop grid in which each work item has a thread block."""
        if self.consumers == 1 or self.persistent is False:  # Small CTAs overlap each other.
            return scheduler
        persistent = scheduler.persistent(self.gpu.sm_count, side.balance)
        if self.persistent:
            return persistent
        if compat.is_multi_device():  # A persistent grid would leave NCCL no SM.
            return scheduler
        steps = side.coordinates.grid.shape[not side.key_major]
        return persistent if persistent.beats_no_loop_grid(steps, side.balance) else scheduler


def _features(outputs: Any, side: SideInputs | None, zeroes: bool) -> tuple[str, ...]:
    """A launch's `KernelKind.features`."""
    found = {"zeroing"} if zeroes else set()
    if side is not None:
        found |= {*_classes(side.pattern), *_classes(side.scoring.terms)}
        optional = dict(dropout=side.scoring.dropout, sinks=side.sinks)
        found |= {feature for feature, x in optional.items() if x is not None}
    for field in dataclasses.fields(outputs):
        if isinstance(sums := getattr(outputs, field.name), dict) and sums:
            found.add(f"gradient {field.name}")
    return tuple(sorted(found))


def _classes(x: Any) -> list[str]:
    """The class names of the terms in a tuple, or of the leaves of a pattern."""
    if isinstance(x, tuple):
        return [name for child in x for name in _classes(child)]
    if not dataclasses.is_dataclass(x) or isinstance(x, type):
        return []
    inside = _classes(tuple(getattr(x, field.name) for field in dataclasses.fields(x)))
    return inside or [type(x).__name__] * isinstance(x, Pattern | Term)


def stream(
    stages: Stages,
    array: GmemArray,
    batch: tuple[Index, ...],
    tile_and_head: Callable[[Index], tuple[Index, Index]],
    *,
    group: int = 1,
    source: KVSource | None = None,
    live: Live | None = None,
) -> Stream:
    """Loads one tile of `array` each step, given the tile's index and the query head.

    `group` is the GQA group size, `source` maps tokens to pages, and rows not `live` are zeroed.
    """
    rows = stages.buffer.shape[1]

    def copies(step: Index, stage: Index) -> list[Copy]:
        index, head = tile_and_head(step)
        head, tile = udivmod(head, group)[0], stages.buffer.whole(stage)
        if source is None:
            return array.copies(lambda row: (*batch, index * rows + row), head, tile)
        locate = lambda row: source.locate(batch, index * rows + row)
        return array.copies(locate, head, tile, source.page_size)

    def zeroing(step: Index, stage: Index) -> Zeroing:
        assert live is not None
        index, head = tile_and_head(step)
        return live.zeroing((*batch, head), index, stages.buffer.whole(stage))

    return Stream(stages, copies, None if live is None else zeroing)
