"""Checks that no two tokens share a slot of a pool of pages.

`append_to_pages` checks the tokens of a step, and `paged_attention` each sequence's live tokens:
those in its window. So sequences may read the same pages, and reuse the slots behind a window.

Each check compares all pairs while they are few, which takes the fewest kernels, and otherwise
sorts or counts. Both read only the page table and lengths, so XLA can run them once for all layers.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base import checks, faults
from maskattn._base.arrays import udivmod
from maskattn._cache import storage
from maskattn._cache.page_checks import RaggedStep, TokenSpan
from maskattn._sharding import explicit

# The sizes up to which all pairs are compared.
MOST_ENTRY_PAIRS = 2**21  # Summed over the rows of a page table.
MOST_TOKENS = 2560  # Of a step. That is a prefill chunk of 2,048 beside 512 decoding sequences.

# An entry's page and index, and another's. They broadcast to `[..., entries, others]`.
type _Pairs = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def read_twice(page_size: int, span: TokenSpan, failed: jax.Array, missing: jax.Array) -> jax.Array:
    """`[...]`: the sequences in which two tokens of `span` share a slot.

    The same kernel also flags the sequences that `failed [...]` or `missing [..., entries]` mark.
    """
    message = lambda index: (
        f"page_table{index} names one page for two of the sequence's live tokens, so they share a"
        " slot. Give it another page, or pass local_window_size if the earlier token is behind its"
        " window."
    )
    return faults.raise_or_flag(_read_twice(page_size, span, failed, missing), message)


@functools.partial(jax.jit, static_argnums=0)
def _read_twice(
    page_size: int, span: TokenSpan, failed: jax.Array, missing: jax.Array
) -> jax.Array:
    table, start, stop = span

    def check(candidates: Callable[[jax.Array, jax.Array], _Pairs]) -> jax.Array:
        entry = lax.broadcasted_iota(jnp.int32, table.shape, table.ndim - 1)
        page, entry, other_page, earlier = candidates(table, storage.shard_like(entry, table))
        # The earlier entry's live rows run to the page's end, and the later one's from its start.
        first_row = jnp.maximum(start[..., None, None] - earlier * page_size, 0)
        end_row = jnp.minimum(stop[..., None, None] - entry * page_size, page_size)
        twice = (page == other_page) & (earlier < entry) & (first_row < end_row)
        return storage.or_any(failed, twice | missing[..., None])

    if not _at_most(table.size * table.shape[-1], MOST_ENTRY_PAIRS):
        return check(_neighbours)
    # A CPU has no kernel launches to save, so it sorts.
    return lax.platform_dependent(cpu=lambda: check(_neighbours), default=lambda: check(_all_pairs))


def _all_pairs(page: jax.Array, entry: jax.Array) -> _Pairs:
    return page[..., None], entry[..., None], page[..., None, :], entry[..., None, :]


def _neighbours(page: jax.Array, entry: jax.Array) -> _Pairs:
    """Live entries are consecutive, so once sorted, two that name one page are neighbours."""
    page, entry = (x[..., None] for x in lax.sort((page, entry), num_keys=2, is_stable=False))
    return page, entry, jnp.roll(page, 1, -2), jnp.roll(entry, 1, -2)


def written_twice(
    pool: jax.Array,
    span: TokenSpan,
    added: jax.Array,
    rows: int,
    ragged: RaggedStep | None,
    failed: jax.Array,
) -> jax.Array:
    """`[...]`: `failed`, and the sequences with a token whose slot another token also writes.

    Each sequence writes `added` of the step's `rows` tokens, from `span.start` on.
    """
    if ragged is not None and ragged.is_empty:
        return failed
    replicate = lambda x: functools.reduce(explicit.unshard_axis, range(x.ndim), x)
    owners = None if ragged is None else (ragged.starts, ragged.row_sequences()[0])
    arrays = map(replicate, (span.table, span.start, added, failed))
    found = _written_twice(*pool.shape[:2], rows, *arrays, owners)
    message = lambda index: (
        f"page_table sends two tokens of this step to one slot, one of them of sequence {index}."
        " Copy a shared page before a sequence writes to it, let only one sequence write a shared"
        " prefix, and give a sequence that reuses its own pages room for a whole step."
    )
    return storage.shard_like(faults.raise_or_flag(found, message), failed)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _written_twice(
    pages: int,
    page_size: int,
    rows: int,
    table: jax.Array,
    before: jax.Array,
    added: jax.Array,
    failed: jax.Array,
    owners: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """`owners` are a ragged step's `query_starts`, and each row's sequence."""
    if owners is None:  # A padded step's real tokens are written with no gaps.
        start, count = before[..., None], added[..., None]
        index = storage.arange(rows, table.ndim)
        page_of = lambda entry: jnp.take_along_axis(table, entry, -1, mode="clip")
    else:
        starts, sequence = owners
        start, count = before[sequence], added[sequence]
        index = storage.arange(rows, 1) - starts[sequence]
        page_of = lambda entry: table.at[sequence, entry].get(mode="clip")
    entry, row = udivmod(start + index, page_size)
    page = page_of(entry)
    in_range = lambda x, limit: x.astype(jnp.uint32) < limit  # A negative `x` wraps around.
    # A token that has no page fails its sequence elsewhere, and collides with nothing.
    has_page = (start >= 0) & in_range(entry, table.shape[-1]) & in_range(page, pages)
    is_written, no_slot = has_page & in_range(index, count.astype(jnp.uint32)), pages * page_size
    slot = jnp.where(is_written, page * page_size + row, no_slot)

    # `shared` has the axes of `slot`, and then one over the tokens that each is compared with.
    if _at_most(slot.size, MOST_TOKENS):
        token = jnp.arange(slot.size, dtype=jnp.int32).reshape(slot.shape)
        others = lambda x: jnp.expand_dims(x.ravel(), range(slot.ndim))
        shared = (slot[..., None] == others(slot)) & (token[..., None] != others(token))
        shared &= others(slot) != no_slot
    else:
        writers = jnp.zeros(no_slot, jnp.int32).at[slot].add(1, mode="drop")
        shared = writers.at[slot].get(mode="fill", fill_value=0)[..., None] > 1
    if owners is None:
        return failed | shared.any((-2, -1))
    return failed.at[jnp.where(shared, sequence[:, None], len(failed))].max(True, mode="drop")


def _at_most(size: int, limit: int) -> bool:
    return not checks.is_symbolic(size) and size <= limit
