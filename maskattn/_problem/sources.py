"""K/V storage (dense, paged or MLA's latent pool): how to address it and how to dequantise it."""

import abc
import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Index, broadcast_index, cdiv, pad_to, udivmod
from maskattn._base.records import array, record, static
from maskattn._problem.coordinates import TokenRuns
from maskattn._problem.terms import Scale, Term
from maskattn._problem.tile import ArrayTile


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _KVScales:
    """Dequantisation scales for FP8 or int8 storage. They are per head or per token.

    `*_scale` is a side input with one entry per query head. `*_token_scale` is `[*batch, K, 1, S]`,
    not repeated over a GQA group, so that the decode kernel reads it in place from the cache.
    K's scales multiply QK^T, `value_token_scale` multiplies P, and `value_scale` multiplies O.
    """

    key_scale: jax.Array | None = None
    key_token_scale: jax.Array | None = array("n-s", default=None)  # noqa: RUF009
    value_scale: jax.Array | None = None
    value_token_scale: jax.Array | None = array("n-s", default=None)  # noqa: RUF009

    @property
    def is_quantised(self) -> bool:
        return self.key_scale is not None or self.key_token_scale is not None

    @property
    def terms(self) -> tuple[Term, ...]:
        """The score terms that dequantise QK^T."""
        return tuple(Scale(x) for x in (self.key_scale, self.key_token_scale) if x is not None)


class KVSource(_KVScales, abc.ABC):
    """`key` and `value` are the storage arrays. Each ends with the axes `[rows, K, D]`."""

    key: jax.Array
    value: jax.Array
    is_latent: ClassVar[bool] = False  # Whether `value` is `key`, so that a tile is loaded once.

    @property
    @abc.abstractmethod
    def length(self) -> int:
        """The number of keys per sequence."""

    @property
    def page_size(self) -> int | None:
        """None if each sequence is contiguous."""
        return None

    @property
    def value_size(self) -> int:
        """V's head size: V is this many leading features of `value`."""
        return self.value.shape[-1]

    @property
    def is_differentiable(self) -> bool:
        return self.page_size is None and not self.is_quantised

    @abc.abstractmethod
    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        """A token's index into the storage, up to the `rows` axis. Batch axes may broadcast."""

    def read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        """K or V of a tile, `[*batch, token, K, D]`. The tile's head axis counts KV heads."""
        if self.is_quantised:  # Stops XLA from converting all of the storage ahead of the loop.
            assert tile.start is not None
            storage, token = lax.optimization_barrier((storage, jnp.int32(tile.start[-1])))
            tile = dataclasses.replace(tile, start=(*tile.start[:-1], token))
        return self._read(storage, tile)

    @abc.abstractmethod
    def _read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array: ...

    @abc.abstractmethod
    def take(self, keys: TokenRuns) -> Self:
        """The source of only these keys."""

    def define(self, storage: jax.Array) -> jax.Array:
        """All of K or V, `[*batch, S, K, D]`, for the reference."""
        return storage

    def addressable(self, length: int) -> Self:
        """Makes `locate` valid for `length` tokens. The added tokens may hold anything."""
        return self

    def with_storage(self, key: jax.Array, value: jax.Array) -> Self:
        return dataclasses.replace(self, key=key, value=value)  # type: ignore[call-arg]


@record
class DenseKV(KVSource):
    key: jax.Array = array("kn-")
    value: jax.Array = array("kn-")

    @property
    def length(self) -> int:
        return self.key.shape[-3]

    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        return *batch, token

    def _read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        *batch, length, heads, features = storage.shape
        (*first, head, _, token), (*sizes, count, _, _) = tile.window((*batch, heads, 1, length))
        start, sizes = (*first, token, head), [*sizes, tile.shape[-1], count]
        if length % tile.shape[-1] == 0:
            return lax.dynamic_slice(storage, (*start, jnp.int32(0)), (*sizes, features))
        box = jnp.indices(sizes, jnp.int32, sparse=True)  # The last tile reaches past the keys.
        return storage.at[tuple(map(jnp.add, start, box))].get(mode="fill", fill_value=0)

    def take(self, keys: TokenRuns) -> Self:
        return self.with_storage(*(keys.take(x, x.ndim - 3) for x in (self.key, self.value)))


@record
class _Pages(KVSource):
    """Pools `[P, page_size, K, D]` and a page table, whose entries are clamped into range."""

    table: jax.Array = array("-")
    key: jax.Array = array("--n-")

    @property
    def length(self) -> int:
        return self.table.shape[-1] * self.page_size

    @property
    def page_size(self) -> int:
        return self.key.shape[-3]

    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        entry, row = udivmod(token, self.page_size)
        page = self.table[(*broadcast_index(batch, self.table.shape), entry)]
        return *batch, jnp.clip(page, 0, self.key.shape[-4] - 1), row

    def _read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        assert tile.start is not None
        *first, head, _, token = tile.start
        *sizes, heads, _, count = tile.shape
        *batch, entry = jnp.indices((*sizes, count // self.page_size), jnp.int32, sparse=True)
        sequences = tuple(map(jnp.add, first, batch))
        *_, pages, _ = self.locate(sequences, token + entry * self.page_size)
        index = *broadcast_index(sequences, storage.shape), pages
        tokens = storage.at[index].get(mode="promise_in_bounds")
        tokens = tokens.reshape(*tokens.shape[:-4], count, *storage.shape[-2:])
        return lax.dynamic_slice_in_dim(tokens, head, heads, -2)

    def take(self, keys: TokenRuns) -> Self:
        entries = keys.indices()[:: self.page_size] // self.page_size
        return dataclasses.replace(self, table=jnp.take(self.table, entries, -1, mode="clip"))

    def define(self, storage: jax.Array) -> jax.Array:
        pages = jnp.take(storage.reshape(storage.shape[-4:]), self.table, 0, mode="clip")
        return pages.reshape(*self.table.shape[:-1], self.length, *storage.shape[-2:])

    def addressable(self, length: int) -> Self:
        return dataclasses.replace(self, table=pad_to(self.table, -1, cdiv(length, self.page_size)))


@record
class PagedKV(_Pages):
    """In a ragged step, adjacent batch entries may be consecutive query tiles of one sequence.

    `partner` is then a side input: 1 for the first of such a pair, -1 for the second, otherwise 0.
    It changes no result, but lets a kernel load the pair's K and V once.
    """

    value: jax.Array = array("--n-")
    partner: jax.Array | None = None


@record
class LatentKV(_Pages):
    """MLA's single pool: V is the first `size` features of K."""

    size: int = static()
    is_latent = True
    value = property(lambda self: self.key)  # type: ignore[assignment]
    value_size = property(lambda self: self.size)

    def with_storage(self, key: jax.Array, value: jax.Array) -> Self:
        return dataclasses.replace(self, key=key)
