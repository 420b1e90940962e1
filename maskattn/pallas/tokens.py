"""Arrays of `[batch, token, head, feature]` in global memory, and their tiles in shared memory."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from maskattn._tile import Index, pad_to, record, round_up, static
from maskattn.pallas import split
from maskattn.pallas.gpu import Gpu
from maskattn.pallas.products import Shared
from maskattn.pallas.registers import span, store_scattered

TILING_ROWS = 8  # Shared memory is tiled by so many rows, and a copy moves whole tiles.
WIDEST = 128  # A swizzle's bytes at most, and so the features of a tile.

type Copy = tuple[Any, Any]  # From global to shared memory.


@record
class Buffer:
    """Shared memory for `[count, rows, features]`, swizzled against bank conflicts."""

    ref: Any
    swizzle: int = static()
    is_split: bool = static(False)  # Whether each row holds a high part, and then a low one.

    @staticmethod
    def for_factor(shape: tuple[int, int, int], dtype: Any, width: int) -> Buffer:
        """Room for a factor of a product in `dtype`."""
        if split.count(dtype) == 1:
            return Buffer.of(shape, dtype, width)
        both = Buffer.of((*shape[:2], 2 * shape[2]), split.PART, math.gcd(shape[2], width))
        return Buffer(both.ref, both.swizzle, is_split=True)

    @staticmethod
    def of(shape: tuple[int, int, int], dtype: Any, width: int) -> Buffer:
        """It can be cut at any multiple of `width` features."""
        swizzle = math.gcd(math.gcd(shape[2], width) * jnp.dtype(dtype).itemsize, WIDEST)
        tile = TILING_ROWS, swizzle // jnp.dtype(dtype).itemsize
        transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
        return Buffer(plgpu.SMEM(shape, dtype, transforms=transforms), swizzle)

    def __getitem__(self, slot: Index) -> Shared:
        whole = self.whole(slot)
        if not self.is_split:
            return whole
        features = whole.shape[1] // 2
        return whole._replace(ref=whole.ref.at[:, :features], low=whole.ref.at[:, features:])

    def whole(self, slot: Index) -> Shared:
        """As copies see it, with a split factor's parts side by side."""
        return Shared(self.ref.at[slot], self.swizzle // self.ref.dtype.itemsize)


@record
class Tokens:
    """`data` joins heads and features, and for cp.async, which takes two axes, batch and tokens.

    Given a head axis, the compiler would make a TMA descriptor whose axes overlap. Blackwell's
    drivers are reported to mishandle those for small arrays.

    With a `table [batch, page]`, the first two axes are a pool of pages and their tokens.
    """

    data: Any
    shape: tuple[int, int, int, int] = static()
    table: Any = None

    @staticmethod
    def of_factor(gpu: Gpu, x: jax.Array, tile: int, features: int) -> Tokens:
        """`of`, for a buffer that `Buffer.for_factor` made."""
        if split.count(x.dtype) == 2:
            x = jnp.concatenate(split.parts(pad_to(x, 3, features), x.dtype), axis=3)
            features *= 2
        return Tokens.of(gpu, x, tile, features)

    @staticmethod
    def of(gpu: Gpu, x: jax.Array, tile: int, features: int, table: Any = None) -> Tokens:
        """Pads `x` with zeros, as far as the GPU's copies need for tiles of this many tokens."""
        if table is None:
            x = pad_to(x, 1, _stored_length(x.shape[1], tile, clipped=gpu.has_tma))
        else:
            table = pad_to(table, 1, -(-round_up(table.shape[1] * x.shape[1], tile) // x.shape[1]))
        x = pad_to(x, 3, features)
        return Tokens(x.reshape(_folded(gpu, x.shape)), x.shape, table)  # type: ignore[arg-type]

    @staticmethod
    def result(gpu: Gpu, shape: tuple[int, ...], dtype: Any, tile: int, *, staged: bool) -> Tokens:
        """Room for a result. `staged` says whether `store` will be given shared memory."""
        batch, length, heads, features = shape
        full = batch, _stored_length(length, tile, clipped=gpu.has_tma and staged), heads, features
        return Tokens(jax.ShapeDtypeStruct(_folded(gpu, full), dtype), full)

    @property
    def _is_for_tma(self) -> bool:
        return len(self.data.shape) == 3

    def unpadded(self, length: int, features: int) -> jax.Array:
        return self.data.reshape(self.shape)[:, :length, :, :features]

    def window(
        self, b: Index, first: Index, head: Index, size: tuple[int, int], feature: Index = 0
    ) -> Any:
        """A block of tokens and features. Its start is a multiple of its size, on both axes."""
        _, length, _, features = self.shape
        columns = span(head * features + feature, size[1])
        if not self._is_for_tma:
            return self.data.at[span(b * length + first, size[0]), columns]
        first = lax.add(jnp.int32(first), jnp.int32(0))  # A static slice may not overhang.
        return self.data.at[b, span(first, size[0]), columns]

    def copies(self, b: Index, first: Index, head: Index, tile: Shared) -> list[Copy]:
        """What fills `tile` with the tokens from `first` on."""
        rows, features = tile.shape
        if self.table is None:
            return [(self.window(b, first, head, tile.shape), tile.ref)]
        page_size = jnp.int32(self.shape[1])
        piece = rows // pieces(rows, self.shape[1])

        def copy(row: int) -> Copy:
            token = jnp.int32(first + row)
            page = self.table[b, lax.div(token, page_size)]
            source = self.window(page, lax.rem(token, page_size), head, (piece, features))
            return source, tile.ref.at[row : row + piece]

        return [copy(row) for row in range(0, rows, piece)]

    def store(
        self, at: tuple[Index, ...], x: jax.Array, staging: Shared | None, feature: Index = 0
    ) -> None:
        """Writes a tile at `(batch, token, head)`, in whole lines if it can go by way of `staging`.

        The caller ends with `finish_stores`.
        """
        b, first, head = at
        target, x = self.window(b, first, head, x.shape, feature), x.astype(self.data.dtype)  # type: ignore[arg-type]
        if staging is None:
            store_scattered(target, x)
            return
        staging.ref[...] = x
        if self._is_for_tma:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.ref, target)
        else:
            swizzle = staging.width * x.dtype.itemsize
            lines = plgpu.Layout.SMEM_GMEM_COPY(x.shape, x.dtype, swizzle=swizzle)
            store_scattered(target, plgpu.load(staging.ref, layout=lines, optimized=False))

    def add(self, at: tuple[Index, ...], x: jax.Array, staging: Shared, feature: Index) -> None:
        """Adds a tile at `(batch, token, head)`, atomically and by TMA."""
        b, first, head = at
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        staging.ref[...] = x
        plgpu.commit_smem()
        target = self.window(b, first, head, staging.shape, feature)
        plgpu.copy_smem_to_gmem(staging.ref, target, reduction_op="add")


def finish_stores(gpu: Gpu) -> None:
    """Keeps the block, and so its shared memory, until TMA has read what it stores."""
    if gpu.has_tma:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def pieces(rows: int, page_size: int | None) -> int:
    """How many copies fill a tile."""
    return 1 if page_size is None else rows // math.gcd(rows, page_size)


def column_tiles(gpu: Gpu, page_size: int | None) -> int:
    """What the tiles across a row must be a multiple of: cp.async gives four warps one each."""
    return 1 if gpu.has_tma or page_size is None or page_size % (4 * TILING_ROWS) == 0 else 2


def _stored_length(length: int, tile: int, *, clipped: bool) -> int:
    return round_up(length, TILING_ROWS if clipped else tile)


def _folded(gpu: Gpu, shape: tuple[int, ...]) -> tuple[int, ...]:
    rows = shape[:2] if gpu.has_tma else (shape[0] * shape[1],)
    return *rows, shape[2] * shape[3]
