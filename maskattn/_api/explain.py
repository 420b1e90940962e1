"""`explain`: which implementation a call gets, and which of its tiles are skipped."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._api import call as calls
from maskattn._api import dispatch
from maskattn._api.options import Keywords, Options, Shaped, StoredKV, check_keywords
from maskattn._backends.xla import XlaBackend
from maskattn._base import checks, compat
from maskattn._base.arrays import cdiv, unravel
from maskattn._firstuse.signature import PassSignature
from maskattn._problem import coverage, fully_masked_rows, schedule
from maskattn._problem.backend import Backend
from maskattn._problem.masks import Mask
from maskattn._problem.problem import Problem
from maskattn._problem.tile import ArrayTile
from maskattn._sharding import explicit
from maskattn._transforms import autodiff
from maskattn.pallas import kinds

_WIDEST_MAP = 128  # Characters.
_MAX_TILES = 2**30  # The tile map takes one byte per tile.
_TILES_AT_ONCE = 2**22
_MARKS, _COLOURS = ".+#", ("#f2f2f2", "#f0b54a", "#2b6cb0")  # By `TileKind`.


class TileKind(enum.IntEnum):
    EMPTY = 0
    PARTIAL = 1
    FULL = 2


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The result of `explain`. It prints as a short report.

    Attributes:
      implementation: `"pallas"`, `"xla"` or `"reference"`.
      reason: Why the call gets that implementation.
      tile_shape: The queries and keys of a tile in the forward pass.
      tiles: `[batch, head, query tile, key tile]`, with the batch axes flattened: 0 for an empty
        tile, which is skipped, 1 for a partial one, which evaluates the mask, and 2 for a full one.
      family: For `"pallas"`, the forward pass's kernels: `"tcgen05"`, `"wgmma"` or `"mma"`.
      backward_family: The same for the backward pass.
      check: The forward kernels' first-use check on this GPU: `"passed"`, `"failed"`, `"due"` if
        the call would run it, or `"skipped"` if the kernels are named or the GPU is compile-only.
        None where the call would not get the kernels anyway.
      backward_check: The same for the backward pass.
    """

    implementation: str
    reason: str
    tile_shape: tuple[int, int]
    tiles: np.ndarray
    family: str | None = None
    backward_family: str | None = None
    check: str | None = None
    backward_check: str | None = None
    _count_rows: Callable[[], int] = dataclasses.field(kw_only=True)

    @functools.cached_property
    def fully_masked_rows(self) -> int:
        """The number of queries that see no key under the mask, over all sequences and heads."""
        return self._count_rows()

    @property
    def empty_tiles(self) -> int:
        return self._count(TileKind.EMPTY)

    @property
    def partial_tiles(self) -> int:
        return self._count(TileKind.PARTIAL)

    @property
    def full_tiles(self) -> int:
        return self._count(TileKind.FULL)

    def draw(self, batch: int = 0, head: int = 0) -> str:
        """The tile map as text, with queries down and keys across: `#` full, `+` partial.

        Beyond 128 tiles per side, a mark covers several tiles, and is `+` if they differ.
        """
        tiles = self._map(batch, head)
        step = cdiv(max(*tiles.shape, 1), _WIDEST_MAP)
        low = high = tiles
        for axis in 0, 1:
            starts = np.arange(0, tiles.shape[axis], step)
            low = np.minimum.reduceat(low, starts, axis)
            high = np.maximum.reduceat(high, starts, axis)
        marks = np.where(low == high, low, TileKind.PARTIAL)
        return "\n".join("".join(_MARKS[kind] for kind in row) for row in marks)

    def plot(self, batch: int = 0, head: int = 0, ax: Any = None) -> Any:
        """Draws the tile map on matplotlib axes, new ones by default, and returns them."""
        try:
            from matplotlib import colors, patches, pyplot
        except ImportError:
            raise ImportError("plot needs matplotlib: install it, or use draw for text") from None
        tiles = self._map(batch, head)
        ax = pyplot.subplots()[1] if ax is None else ax
        height, width = np.multiply(tiles.shape, self.tile_shape)
        palette = colors.ListedColormap(_COLOURS)
        extent = 0, width, height, 0
        ax.imshow(tiles, cmap=palette, vmin=0, vmax=2, extent=extent, interpolation="nearest")
        ax.set(xlabel="key", ylabel="query")
        labels = [patches.Patch(color=_COLOURS[k], label=k.name.lower()) for k in TileKind]
        ax.legend(handles=labels, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def __repr__(self) -> str:
        batch, heads, rows, columns = self.tiles.shape
        skipped = self.empty_tiles / max(self.tiles.size, 1)
        kernels = (
            f"kernels: {self.family} forward, {self.backward_family or 'xla'} backward\n"
            f"first-use check: {self.check} forward, {self.backward_check} backward\n"
            'forward mode: tangents run on "xla"\n'
        )
        return (
            f"implementation: {self.implementation}, since {self.reason}\n"
            f"{kernels if self.implementation == 'pallas' else ''}"
            f"tiles: {rows} x {columns} of {self.tile_shape[0]} queries x {self.tile_shape[1]} "
            f"keys, for a batch of {batch} and {heads} heads\n"
            f"{self.full_tiles} full, {self.partial_tiles} partial, {self.empty_tiles} empty"
            f" ({skipped:.0%} skipped)\n"
            f"fully masked rows: {self.fully_masked_rows}"
        )

    def _count(self, kind: TileKind) -> int:
        # Count a broadcast axis, whose stride is 0, only once.
        distinct = self.tiles[tuple(slice(None if stride else 1) for stride in self.tiles.strides)]
        return int((distinct == kind).sum()) * (self.tiles.size // max(distinct.size, 1))

    def _map(self, batch: int, head: int) -> np.ndarray:
        for name, index, size in zip(("batch", "head"), (batch, head), self.tiles.shape):
            if checks.static_int(name, index) >= size:
                raise ValueError(f"{name} must be below {size}, got {index}")
        return self.tiles[batch, head]


def explain(
    query: Shaped,
    key: Shaped,
    value: Shaped,
    bias: Shaped | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Explanation:
    """Reports which implementation and which tiles a `dot_product_attention` call would get.

    It takes the arguments of `dot_product_attention`, outside `jit`, and runs no attention. Only
    the shapes and dtypes of `query`, `key`, `value` and `bias` matter, so `jax.ShapeDtypeStruct`s
    will do. To see a GPU's tiles on a machine without one, pass `implementation=Pallas("sm90")`.
    """
    check_keywords("explain", keywords, Keywords)
    options = Options(
        None, mask, return_residual=return_residual, return_stats=return_stats, **keywords
    )
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(options)):
        raise TypeError("explain needs the values of mask and options; call it outside of jit")
    types = []  # Shapes and dtypes only, so that the result keeps no array alive.
    for name, x in dict(query=query, key=key, value=value, bias=bias).items():
        if checks.is_symbolic(*(shape := getattr(x, "shape", ()))):
            raise ValueError(f"explain counts tiles, so {name} needs fixed sizes, got {shape}")
        is_array = isinstance(x, jax.Array | np.ndarray)
        types.append(jax.ShapeDtypeStruct(shape, x.dtype) if is_array else x)  # type: ignore[union-attr]
    options = explicit.on_host(options)
    fields: dict[str, Any] = {}  # Of the `Explanation`. Tracing `tile_map` fills them in.

    def checked_call() -> calls.CheckedCall:
        q, k, v, bias = map(_zeros, types)
        return calls.check(q, StoredKV(k, v), dataclasses.replace(options, bias=bias))

    def count_rows() -> int:
        if 0 in (info.batch, info.queries, info.keys):
            return info.batch * info.heads * info.queries
        counts = _evaluate(lambda: fully_masked_rows.count(checked_call().compile()))
        return int(counts.sum(dtype=np.int64)) * (info.batch * info.heads // len(counts))

    def tile_map() -> jax.Array:
        call = checked_call()
        choice, problem = dispatch.select(call, options.implementation), call.compile()
        fields.update(info=call.info, implementation=choice.name, reason=choice.reason)
        if choice.unwrapped is None:  # The reference computes every pair, as one tile.
            fields["tile_shape"] = problem.queries, problem.keys
            kind = TileKind.FULL if call.mask is None else TileKind.PARTIAL
            return jnp.full((int(not call.is_empty),) * 2, int(kind), jnp.int8)
        if choice.name == "pallas":
            fields.update(_describe_kernels(choice, problem))
        is_xla = fields["implementation"] == "xla"
        grid = (XlaBackend(call.precision) if is_xla else choice.unwrapped).grid(problem)
        fields["tile_shape"] = grid[2:]
        return tile_kinds(problem.tiled(grid))

    tiles, info = _evaluate(tile_map), fields.pop("info")
    shape = (1, *tiles.shape)[-3:]  # Heads are broadcast last, since `reshape` may copy.
    tiles = np.broadcast_to(tiles, info.batch_shape + shape).reshape(info.batch, *shape)
    tiles = np.broadcast_to(tiles, (info.batch, info.heads, *shape[1:]))
    return Explanation(tiles=tiles, **fields, _count_rows=count_rows)


def _describe_kernels(choice: Any, problem: Problem) -> dict[str, Any]:
    """The `Explanation` fields of a "pallas" choice. A failed first-use check means "xla"."""
    from maskattn._firstuse import gate

    family, backward_family, why = choice.unwrapped.families(problem)
    fields = dict(family=family, backward_family=backward_family)
    fields.update(check="skipped", backward_check="skipped")
    reasons = [choice.reason, why]
    signatures = [] if choice.checked_on is None else _signatures(choice.unwrapped, problem)
    for prefix, signature in zip(("", "backward_"), signatures):
        outcome = gate.known_outcome(choice.checked_on, signature)
        fields[f"{prefix}check"] = "due" if outcome is None else "passed"
        if outcome is not None and outcome.is_fault:
            reasons.append(f"the {signature} {gate.describe_fault(outcome)}")
            if not signature.backward:
                return dict(implementation="xla", reason=reasons[-1], check="failed")
            fields.update(backward_check="failed", backward_family=None)
    return fields | dict(reason="; ".join(filter(None, reasons)))


class _Uncached:
    """A backend that equals no other, so that `jit` traces its kernels again."""

    def __init__(self, backend: Backend) -> None:
        self.forward, self.backward = backend.forward, backend.backward


def _signatures(kernels: Backend, problem: Problem) -> list[PassSignature]:
    """Traces the forward pass, and the backward pass for dQ, dK and dV, to see what they launch."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        source = problem.source.with_storage(key, value)
        traced = dataclasses.replace(problem, query=query, source=source)
        return autodiff.attend(_Uncached(kernels), traced).output  # type: ignore[arg-type]

    def both_passes(*qkv: jax.Array) -> object:
        output, backward = jax.vjp(attend, *qkv)
        return backward(output)

    with kinds.recording() as launched:
        jax.eval_shape(both_passes, problem.query, problem.source.key, problem.source.value)
    of_pass = lambda backward: (x for x in dict.fromkeys(launched) if x.is_backward == backward)
    return [PassSignature.of(problem, tuple(of_pass(backward))) for backward in (False, True)]


def tile_kinds(problem: Problem, *, key_major: bool = False) -> jax.Array:
    """Each tile's `TileKind` in the schedule of a tiled problem: `[*batch, head, row, column]`."""
    pattern, coords = problem.pattern, problem.coordinates
    shape = coverage.batch_head_shape(pattern, coords)
    rows, columns = coords.grid.shape[:: -1 if key_major else 1]
    if (count := math.prod(shape) * rows * columns) > _MAX_TILES:
        raise ValueError(
            f"explain can map at most {_MAX_TILES} tiles, and this call has {count}. Ask about "
            "fewer or shorter sequences."
        )
    table = schedule.plan(pattern, coords, key_major=key_major).table
    steps = jnp.arange(columns, dtype=jnp.int32)

    def of_row(index: jax.Array) -> jax.Array:
        *batch_head, row = unravel(index, (*shape, rows))
        tile = ArrayTile((1,) * (len(shape) + 2), coords, (*batch_head, 0, 0), key_major)
        visits = schedule.row_schedule(pattern, table, tile, (*batch_head,), row)
        visited = jnp.where(steps < visits.total, jax.vmap(visits.column)(steps), columns)
        kind = jnp.where(steps < visits.partial, int(TileKind.PARTIAL), int(TileKind.FULL))
        return jnp.zeros(columns, jnp.int8).at[visited].add(kind.astype(jnp.int8), mode="drop")

    indices = jnp.arange(math.prod(shape) * rows, dtype=jnp.int32)
    by_row = jax.lax.map(of_row, indices, batch_size=max(1, _TILES_AT_ONCE // columns))
    return by_row.reshape(*shape, rows, columns)


def _evaluate(fn: Callable[[], jax.Array]) -> np.ndarray:
    return np.asarray(jax.jit(compat.standard_settings()(fn)).lower().compile()())


def _zeros(x: Any) -> ArrayLike:
    """Zeros for a `ShapeDtypeStruct`. XLA drops them as unused, so they take no memory."""
    is_type = isinstance(x, jax.ShapeDtypeStruct)
    return jnp.zeros(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) if is_type else x
