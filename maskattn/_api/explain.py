"""`explain`: which implementation a call gets, and which of its tiles are worked on."""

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
from maskattn._api import dispatch, launches
from maskattn._api.options import Keywords, Options, StoredKV, check_keywords
from maskattn._backends.xla import XlaBackend
from maskattn._base import checks, compat
from maskattn._base.arrays import unravel
from maskattn._problem import coverage, fully_masked_rows, schedule
from maskattn._problem.masks import Mask
from maskattn._problem.problem import Problem
from maskattn._problem.tile import ArrayTile
from maskattn._sharding import explicit

type _Shaped = ArrayLike | jax.ShapeDtypeStruct

_WIDEST_MAP = 128  # Characters.
_MAX_TILES = 2**30  # Of the map, which takes a byte for each.
_TILES_AT_ONCE = 2**22


class TileKind(enum.IntEnum):
    EMPTY = 0
    PARTIAL = 1
    FULL = 2


_MARKS = ".+#"
_COLOURS = "#f2f2f2", "#f0b54a", "#2b6cb0"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `explain` found. It prints as a short report.

    Attributes:
      implementation: `"pallas"`, `"xla"` or `"reference"`.
      reason: Why the call gets that one.
      tile_shape: The queries and keys of a tile in the forward pass.
      tiles: `[batch, head, query tile, key tile]`, with the batch axes flattened: 0 for an empty
        tile, which is skipped, 1 for a partial one, which evaluates the mask, and 2 for a full one.
      family: For `"pallas"`, the forward pass's kernels: `"tcgen05"`, `"wgmma"` or `"mma"`.
      backward_family: The same for the backward pass.
      check: The forward kernels' first-use check on this card: `"passed"`, `"failed"`, `"due"` if
        the call would run it, or `"skipped"` if the kernels are named or the GPU only described.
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
        """How many queries the mask shows no key, over all sequences and heads. They give 0."""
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

        Beyond 128 tiles a side, a mark stands for several, and is `+` unless they are alike.
        """
        tiles = self._map(batch, head)
        step = -(-max(*tiles.shape, 1) // _WIDEST_MAP)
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
        # The array repeats itself where it has no stride.
        distinct = self.tiles[tuple(slice(None if stride else 1) for stride in self.tiles.strides)]
        return int((distinct == kind).sum()) * (self.tiles.size // max(distinct.size, 1))

    def _map(self, batch: int, head: int) -> np.ndarray:
        for name, index, size in zip(("batch", "head"), (batch, head), self.tiles.shape):
            if checks.static_int(name, index) >= size:
                raise ValueError(f"{name} must be below {size}, got {index}")
        return self.tiles[batch, head]


def explain(
    query: _Shaped,
    key: _Shaped,
    value: _Shaped,
    bias: _Shaped | None = None,
    mask: Mask | ArrayLike | None = None,
    *,
    return_residual: bool = False,
    return_stats: bool = False,
    **keywords: Unpack[Keywords],
) -> Explanation:
    """Says what `dot_product_attention` would do with these arguments, without doing it.

    Only the shapes and dtypes of the first four count, so they may be `jax.ShapeDtypeStruct`s. To
    see a GPU's tiles on a machine without one, pass `implementation=Pallas("sm90")`.
    """
    check_keywords("explain", keywords, Keywords)
    options = Options(
        None, mask, return_residual=return_residual, return_stats=return_stats, **keywords
    )
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(options)):
        raise TypeError("explain needs the values of mask and options; call it outside of jit")
    for name, x in dict(query=query, key=key, value=value, bias=bias).items():
        if checks.is_symbolic(*(shape := getattr(x, "shape", ()))):
            raise ValueError(f"explain counts tiles, so {name} needs fixed sizes, got {shape}")
    options = explicit.on_host(options)
    found: list[Any] = []
    kernels: dict[str, str | None] = {}

    given = [_type_of(x) for x in (query, key, value, bias)]  # The result must keep no array alive.

    def checked() -> calls.Call:
        q, k, v, added = map(_stand_in, given)
        return calls.check(q, StoredKV(k, v), dataclasses.replace(options, bias=added))

    @compat.standard_settings()
    def count_rows() -> int:
        if info.keys == 0 or info.batch * info.queries == 0:
            return info.batch * info.heads * info.queries
        counts = np.asarray(
            jax.jit(lambda: fully_masked_rows.count(checked().compile())).lower().compile()()
        )
        return int(counts.sum(dtype=np.int64)) * (info.batch * info.heads // len(counts))

    @compat.standard_settings()
    def kinds() -> jax.Array:
        call = checked()
        choice, problem = dispatch.select(call, options.implementation), call.compile()
        if choice.name == "pallas":
            choice = _describe_kernels(choice, call, problem, kernels)
        if choice.tiled is None:  # The reference works on every pair, as one tile.
            found.extend([choice, call.info, (problem.queries, problem.keys)])
            kind = TileKind.FULL if call.mask is None else TileKind.PARTIAL
            return jnp.full((int(not call.is_empty),) * 2, int(kind), jnp.int8)
        grid = choice.tiled.grid(problem)
        found.extend([choice, call.info, grid[2:]])
        return tile_kinds(problem.tiled(grid))

    # The compiler drops the stand-ins, so they take no memory.
    tiles = np.asarray(jax.jit(kinds).lower().compile()())
    choice, info, tile_shape = found
    *batch, heads, rows, columns = (1,) * (len(info.batch_shape) + 3 - tiles.ndim) + tiles.shape
    if math.prod(batch) > 1:
        tiles = np.broadcast_to(tiles, (*info.batch_shape, heads, rows, columns))
    tiles = tiles.reshape(info.batch if math.prod(batch) > 1 else 1, heads, rows, columns)
    tiles = np.broadcast_to(tiles, (info.batch, info.heads, rows, columns))
    return Explanation(
        choice.name, choice.reason, tile_shape, tiles, **kernels, _count_rows=count_rows
    )


def _describe_kernels(
    choice: dispatch.Choice[Any], call: calls.Call, problem: Problem, fields: dict[str, str | None]
) -> dispatch.Choice[Any]:
    """Fills in the `fields` on kernels, and returns the choice as their checks leave it."""
    from maskattn._firstuse import gate

    assert choice.tiled is not None and not isinstance(choice.tiled, XlaBackend)
    fields["family"], fields["backward_family"], why = choice.tiled.families(problem)
    fields.update(check="skipped", backward_check="skipped")
    reasons = [choice.reason, why]
    if choice.card is not None:
        for prefix, signature in zip(("", "backward_"), launches.signatures(choice.tiled, problem)):
            outcome = gate.known_outcome(choice.card, signature)
            fields[f"{prefix}check"] = "due" if outcome is None else "passed"
            if outcome is None or not outcome.is_fault:
                continue
            fields[f"{prefix}check"], fields[f"{prefix}family"] = "failed", None
            reasons.append(f"the {signature} {gate.describe_fault(outcome)}")
            if not signature.backward:
                fields.update(backward_family=None, backward_check=None)
                return choice._replace(
                    name="xla", reason=str(reasons[-1]), tiled=XlaBackend(call.precision)
                )
    return choice._replace(reason="; ".join(filter(None, reasons)))


def tile_kinds(problem: Problem, *, key_major: bool = False) -> jax.Array:
    """`[*batch, head, row, column]`, as the schedule of a `tiled` problem has them."""
    pattern, at = problem.pattern, problem.coordinates
    owners = coverage.batch_head_shape(pattern, at)
    rows, columns = at.grid.shape[:: -1 if key_major else 1]
    if (count := math.prod(owners) * rows * columns) > _MAX_TILES:
        raise ValueError(
            f"explain can map at most {_MAX_TILES} tiles, and this call has {count}. Ask about "
            "fewer or shorter sequences."
        )
    table = schedule.plan(pattern, at, key_major=key_major).table
    steps = jnp.arange(columns, dtype=jnp.int32)

    def of_row(index: jax.Array) -> jax.Array:
        *owner, row = unravel(index, (*owners, rows))
        tile = ArrayTile((1,) * (len(owners) + 2), at, (*owner, 0, 0), key_major)
        found = schedule.row_schedule(pattern, table, tile, (*owner,), row)
        visited = jnp.where(steps < found.total, jax.vmap(found.column)(steps), columns)
        kind = jnp.where(steps < found.partial, int(TileKind.PARTIAL), int(TileKind.FULL))
        return jnp.zeros(columns, jnp.int8).at[visited].add(kind.astype(jnp.int8), mode="drop")

    indices = jnp.arange(math.prod(owners) * rows, dtype=jnp.int32)
    kinds = jax.lax.map(of_row, indices, batch_size=max(1, _TILES_AT_ONCE // columns))
    return kinds.reshape(*owners, rows, columns)


def _type_of(x: Any) -> Any:
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if isinstance(x, jax.Array | np.ndarray) else x


def _stand_in(x: Any) -> ArrayLike:
    is_array = isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray)
    return jnp.zeros(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) if is_array else x
