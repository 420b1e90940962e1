"""`explain`: which implementation a call gets, and which of its tiles are worked on."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maskattn import _attention, _call, _checks, _dispatch, _schedule, _settings
from maskattn._coverage import Grid
from maskattn._schedule import Schedule
from maskattn._sharding import explicit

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
    """

    implementation: str
    reason: str
    tile_shape: tuple[int, int]
    tiles: np.ndarray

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
            low, high = (
                np.minimum.reduceat(low, starts, axis),
                np.maximum.reduceat(high, starts, axis),
            )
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
        return (
            f"implementation: {self.implementation}, since {self.reason}\n"
            f"tiles: {rows} x {columns} of {self.tile_shape[0]} queries x {self.tile_shape[1]} "
            f"keys, for a batch of {batch} and {heads} heads\n"
            f"{self.full_tiles} full, {self.partial_tiles} partial, {self.empty_tiles} empty"
            f" ({skipped:.0%} skipped)"
        )

    def _count(self, kind: TileKind) -> int:
        # The array repeats itself where it has no stride.
        distinct = self.tiles[tuple(slice(None if stride else 1) for stride in self.tiles.strides)]
        return int((distinct == kind).sum()) * (self.tiles.size // max(distinct.size, 1))

    def _map(self, batch: int, head: int) -> np.ndarray:
        for name, index, size in zip(("batch", "head"), (batch, head), self.tiles.shape):
            if _checks.count(name, index) >= size:
                raise ValueError(f"{name} must be below {size}, got {index}")
        return self.tiles[batch, head]


def explain(
    query: Any, key: Any, value: Any, bias: Any = None, mask: Any = None, **options: Any
) -> Explanation:
    """Says what `dot_product_attention` would do with these arguments, without doing it.

    Only the shapes and dtypes of the first four count, so they may be `jax.ShapeDtypeStruct`s. To
    see a GPU's tiles on a machine without one, pass `implementation=Pallas("sm90")`.
    """
    inspect.signature(_attention.dot_product_attention).bind(query, key, value, **options)
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((mask, options))):
        raise TypeError("explain needs the values of mask and options; call it outside of jit")
    implementation = options.pop("implementation", None)
    _checks.switch("return_residual", options.pop("return_residual", False))
    for name, x in dict(query=query, key=key, value=value, bias=bias).items():
        if _checks.is_symbolic(*getattr(x, "shape", ())):
            raise ValueError(f"explain counts tiles, so {name} needs fixed sizes, got {x.shape}")
    mask, options = explicit.on_host((mask, options))
    found: list[Any] = []

    @_settings.standard()
    def kinds() -> jax.Array:
        q, k, v, added = map(_stand_in, (query, key, value, bias))
        call = _call.check(q, k, v, added, mask, **options)
        choice, problem = _dispatch.select(call, implementation), call.compile()
        if choice.tiled is None:  # The reference works on every pair, as one tile.
            found.extend([choice, problem, (problem.queries, problem.keys)])
            kind = TileKind.FULL if call.mask is None else TileKind.PARTIAL
            return jnp.full((1, 1, *[int(not call.is_empty)] * 2), int(kind), jnp.int8)
        grid: Grid = choice.tiled.grid(problem)
        found.extend([choice, problem, grid[2:]])
        plan = _schedule.plan(problem.with_padded_operands(grid).pattern, grid)
        return tile_kinds(plan.by_query, grid.shape[0])

    # The compiler drops the stand-ins, so they take no memory.
    tiles = np.asarray(jax.jit(kinds).lower().compile()())
    choice, problem, tile_shape = found
    tiles = np.broadcast_to(tiles, (problem.batch, problem.heads, *tiles.shape[2:]))
    return Explanation(choice.name, choice.reason, tile_shape, tiles)


def tile_kinds(schedule: Schedule, rows: int) -> jax.Array:
    """`[batch, head, row, column]`, as a walk along the schedule finds them."""
    batch, heads = schedule.total.shape[:2] if schedule.has_partial else (1, 1)
    if (count := batch * heads * rows * schedule.columns) > _MAX_TILES:
        raise ValueError(
            f"explain can map at most {_MAX_TILES} tiles, and this call has {count}. Ask about "
            "fewer or shorter sequences."
        )
    steps = jnp.arange(schedule.columns, dtype=jnp.int32)

    def walk(b: jax.Array, head: jax.Array, row: jax.Array) -> jax.Array:
        visits = schedule.visits((b, batch), (head, heads), row)
        at = jnp.where(steps < visits.total, jax.vmap(visits.tile)(steps), schedule.columns)
        kind = jnp.where(steps < visits.partial, int(TileKind.PARTIAL), int(TileKind.FULL))
        return jnp.zeros(schedule.columns, jnp.int8).at[at].set(kind.astype(jnp.int8), mode="drop")

    indices = jnp.indices((batch, heads, rows), jnp.int32).reshape(3, -1)
    at_once = max(1, _TILES_AT_ONCE // schedule.columns)
    kinds = jax.lax.map(lambda at: walk(*at), indices.T, batch_size=at_once)
    return kinds.reshape(batch, heads, rows, schedule.columns)


def _stand_in(x: Any) -> Any:
    is_array = isinstance(x, jax.Array | jax.ShapeDtypeStruct | np.ndarray)
    return jnp.zeros(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) if is_array else x
