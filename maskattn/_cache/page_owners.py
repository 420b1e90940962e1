"""No slot of a pool has two owners.

`append_to_pages` refuses two tokens of a step that go to one slot, and `paged_attention` two live
tokens of one sequence that lie in one slot. Sequences may read the same pages, and a sequence may
reuse a slot whose token has left its window.

Each check compares all pairs while they are few, which takes the fewest launches. Beyond that it
sorts or counts, so it is never quadratic in a large batch. Both read only the page table and the
lengths, so XLA runs them once for all layers of a step.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base import checks, faults
from maskattn._base.arrays import udivmod
from maskattn._base.checks import AnyArray
from maskattn._cache import storage
from maskattn._cache.ragged import Ragged
from maskattn._sharding import explicit

MOST_ENTRY_PAIRS = 2**21  # Over the rows of a page table.
MOST_TOKENS = 2560  # Of a step. That is a prefill chunk of 2,048 beside 512 decoding sequences.

# An entry's page and index, and another's. They broadcast to `[..., entries, others]`.
type _Pairs = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def read_twice(
    page_size: int,
    table: AnyArray,
    start: jax.Array,
    stop: jax.Array,
    failed: jax.Array,
    missing: jax.Array,
) -> jax.Array:
    """`[...]`: the sequences in which two tokens of `[start, stop)` share a slot. Raises if known.

    The same launch adds those that `failed [...]` or `missing [..., entries]` mark. The caller has
    raised for any of them that is known.
    """
    failed = _read_twice(page_size, table, start, stop, failed, missing)
    message = lambda index: (
        f"page_table{index} names one page for two of the sequence's live tokens, so they share a"
        " slot. Give it another page, or pass local_window_size if the earlier token is behind its"
        " window."
    )
    return faults.raise_or_flag(failed, message)


@functools.partial(jax.jit, static_argnums=0)
def _read_twice(
    page_size: int,
    table: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    failed: jax.Array,
    missing: jax.Array,
) -> jax.Array:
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
    # A CPU has no launch to save.
    return lax.platform_dependent(cpu=lambda: check(_neighbours), default=lambda: check(_all_pairs))


def _all_pairs(page: jax.Array, entry: jax.Array) -> _Pairs:
    return page[..., None], entry[..., None], page[..., None, :], entry[..., None, :]


def _neighbours(page: jax.Array, entry: jax.Array) -> _Pairs:
    """Live entries are consecutive, so once sorted, two that name one page are neighbours."""
    page, entry = (x[..., None] for x in lax.sort((page, entry), num_keys=2, is_stable=False))
    return page, entry, jnp.roll(page, 1, -2), jnp.roll(entry, 1, -2)


def written_twice(
    pool: jax.Array,
    table: AnyArray,
    before: AnyArray,
    added: jax.Array,
    rows: int,
    step: Ragged | None,
    failed: jax.Array,
) -> jax.Array:
    """`[...]`: the sequences with a token that goes to the slot of another token of the step.

    Each sequence appends `added` of the step's `rows` tokens to the `before` that it has. Raises if
    a collision is known. The result includes the sequences that have `failed`, as `read_twice`'s.
    """
    if step is not None and step.is_empty:
        return failed
    whole = lambda x: functools.reduce(explicit.unshard_axis, range(x.ndim), x)
    owners = None if step is None else (step.starts, step.owners()[0])
    arrays = map(whole, (table, before, added, failed))
    found = _written_twice(*pool.shape[:2], rows, *arrays, owners)
    message = lambda index: (
        f"page_table sends two tokens of this step to one slot, one of them of sequence {index}."
        " Give each sequence its own copy of a shared page before it writes there, let only one"
        " write a shared prefix, and give a ring of pages room for a whole step."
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
        start, count, rank = before[..., None], added[..., None], storage.arange(rows, table.ndim)
        page_of = lambda entry: jnp.take_along_axis(table, entry, -1, mode="clip")
    else:
        starts, sequence = owners
        start, count = before[sequence], added[sequence]
        rank = storage.arange(rows, 1) - starts[sequence]
        page_of = lambda entry: table.at[sequence, entry].get(mode="clip")
    entry, row = udivmod(start + rank, page_size)
    page, below = page_of(entry), lambda x, limit: x.astype(jnp.uint32) < limit
    # A token that has no page fails its sequence elsewhere, and collides with nothing.
    has_page = (start >= 0) & below(entry, table.shape[-1]) & below(page, pages)
    is_written, nowhere = has_page & below(rank, count.astype(jnp.uint32)), pages * page_size
    slot = jnp.where(is_written, page * page_size + row, nowhere)

    # `shared` has the axes of `slot`, and a last one over which to take any.
    if _at_most(slot.size, MOST_TOKENS):
        token = jnp.arange(slot.size, dtype=jnp.int32).reshape(slot.shape)
        others = lambda x: jnp.expand_dims(x.ravel(), range(slot.ndim))
        shared = (slot[..., None] == others(slot)) & (token[..., None] != others(token))
        shared &= others(slot) != nowhere
    else:
        writers = jnp.zeros(nowhere, jnp.int32).at[slot].add(1, mode="drop")
        shared = writers.at[slot].get(mode="fill", fill_value=0)[..., None] > 1
    if owners is None:
        return failed | shared.any((-2, -1))
    return failed.at[jnp.where(shared, sequence[:, None], len(failed))].max(True, mode="drop")


def _at_most(size: int, limit: int) -> bool:
    return not checks.is_symbolic(size) and size <= limit
