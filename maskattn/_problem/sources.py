"""Sources of K and V: where a sequence's tokens are stored, and what a stored number stands for."""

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


class KVSource(abc.ABC):
    """`key` and `value` are the storage. Each ends with the axes `[rows, K, D]`."""

    key: jax.Array
    value: jax.Array
    is_differentiable: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def length(self) -> int:
        """How many keys a sequence has."""

    @property
    def page_size(self) -> int | None:
        """How many tokens lie side by side, or None if all of a sequence's do."""
        return None

    @property
    def value_size(self) -> int:
        """How many of the features of `value`, from the first, are the values."""
        return self.value.shape[-1]

    @property
    def is_latent(self) -> bool:
        """Whether `value` is `key`, so that a tile needs loading only once."""
        return False

    @property
    def terms(self) -> tuple[Term, ...]:
        """The score terms that dequantise QK^T. Their operands may have one entry a KV head."""
        return ()

    @property
    def value_token_scale(self) -> jax.Array | None:
        """`[*batch, K, 1, S]`: each value's dequantisation scale, which multiplies P before PV."""
        return None

    @property
    def value_scale(self) -> jax.Array | None:
        """An operand with each head's dequantisation scale for V, which multiplies the output."""
        return None

    @abc.abstractmethod
    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        """A token's index on all axes of the storage up to its rows. Batch axes may broadcast."""

    @abc.abstractmethod
    def read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        """`[*batch, token, K, D]` for the keys of `tile`, whose head axis counts key heads."""

    @abc.abstractmethod
    def take(self, keys: TokenRuns) -> Self:
        """The source of these keys alone."""

    def define(self, storage: jax.Array) -> jax.Array:
        """All keys or values, `[*batch, S, K, D]`, for the reference."""
        return storage

    def addressable(self, length: int) -> Self:
        """This source, with `locate` valid for so many tokens. The added ones hold anything."""
        return self

    def with_storage(self, key: jax.Array, value: jax.Array) -> Self:
        return dataclasses.replace(self, key=key, value=value)  # type: ignore[type-var]


@record
class DenseKV(KVSource):
    key: jax.Array = array("kn-")
    value: jax.Array = array("kn-")
    is_differentiable = True

    @property
    def length(self) -> int:
        return self.key.shape[-3]

    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        return *batch, token

    def read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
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
    """Pools `[P, page_size, K, D]`, and a `table` of each sequence's pages.

    An entry that is out of range stands for the nearest page.
    """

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

    def read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        assert tile.start is not None
        *first, head, _, token = tile.start
        *sizes, heads, _, count = tile.shape
        *batch, entry = jnp.indices((*sizes, count // self.page_size), jnp.int32, sparse=True)
        entries = tuple(map(jnp.add, first, batch))
        *_, pages, _ = self.locate(entries, token + entry * self.page_size)
        at = *broadcast_index(entries, storage.shape), pages
        block = storage.at[at].get(mode="promise_in_bounds")
        block = block.reshape(*block.shape[:-4], count, *storage.shape[-2:])
        return lax.dynamic_slice_in_dim(block, head, heads, -2)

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
    """In a ragged step, two neighbouring batch entries may be consecutive queries of one sequence.

    `partner` is then an operand that is 1 for the first of such a pair, -1 for the second, and
    otherwise 0. It changes no result: a kernel can use it to load their K and V once.
    """

    value: jax.Array = array("--n-")
    partner: jax.Array | None = None


@record
class LatentKV(_Pages):
    """One pool, whose first `size` features are the values too."""

    size: int = static()

    value = property(lambda self: self.key)  # type: ignore[assignment]
    value_size = property(lambda self: self.size)
    is_latent = property(lambda self: True)

    def with_storage(self, key: jax.Array, value: jax.Array) -> Self:
        return dataclasses.replace(self, key=key)


@record
class QuantisedKV(KVSource):
    """FP8 or int8 storage, in which a key or value stands for itself times a scale.

    K and V each have one kind of scale: an operand with an entry a query head, or
    `[*batch, K, 1, S]` with an entry for each token and KV head. The latter is not repeated over
    a GQA group here, so that the decoding kernel reads it where the cache holds it.
    """

    stored: KVSource
    key_scale: jax.Array | None = None
    value_scale: jax.Array | None = None
    key_token_scale: jax.Array | None = array("n-s", default=None)
    value_token_scale: jax.Array | None = array("n-s", default=None)

    key = property(lambda self: self.stored.key)  # type: ignore[assignment]
    value = property(lambda self: self.stored.value)  # type: ignore[assignment]
    length = property(lambda self: self.stored.length)
    page_size = property(lambda self: self.stored.page_size)
    value_size = property(lambda self: self.stored.value_size)
    is_latent = property(lambda self: self.stored.is_latent)

    @property
    def terms(self) -> tuple[Term, ...]:
        return tuple(Scale(x) for x in (self.key_scale, self.key_token_scale) if x is not None)

    def locate(self, batch: tuple[Index, ...], token: Index) -> tuple[Index, ...]:
        return self.stored.locate(batch, token)

    def read(self, storage: jax.Array, tile: ArrayTile) -> jax.Array:
        assert tile.start is not None
        # Or XLA widens the whole of the storage ahead of the loop over tiles.
        storage, token = lax.optimization_barrier((storage, jnp.int32(tile.start[-1])))
        return self.stored.read(storage, dataclasses.replace(tile, start=(*tile.start[:-1], token)))

    def take(self, keys: TokenRuns) -> Self:
        return dataclasses.replace(self, stored=self.stored.take(keys))

    def define(self, storage: jax.Array) -> jax.Array:
        return self.stored.define(storage)

    def addressable(self, length: int) -> Self:
        return dataclasses.replace(self, stored=self.stored.addressable(length))

    def with_storage(self, key: jax.Array, value: jax.Array) -> Self:
        return dataclasses.replace(self, stored=self.stored.with_storage(key, value))
