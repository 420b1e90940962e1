"""`query_starts`: which rows of a ragged step belong to which sequence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks, faults
from maskattn._cache import cache_checks
from maskattn._sharding import explicit


class RaggedStep(NamedTuple):
    """A checked `query_starts`. If it is traced and invalid, `failed` is set and `starts` is 0."""

    starts: jax.Array
    failed: jax.Array
    tokens: int

    @property
    def is_empty(self) -> bool:
        return len(self.starts) == 1 or self.tokens == 0

    @property
    def counts(self) -> jax.Array:
        return jnp.diff(self.starts)

    def row_sequences(self) -> tuple[jax.Array, jax.Array]:
        """`[tokens]`: each row's sequence (the nearest for a spare row), and whether it is real."""
        row = jnp.arange(self.tokens, dtype=jnp.int32)
        sequence = (self.starts[1:-1] <= row[:, None]).sum(-1, dtype=jnp.int32)
        return sequence, (self.starts[0] <= row) & (row < self.starts[-1])

    def any(self, flags: jax.Array) -> jax.Array:
        """`[sequences]`: whether `flags [tokens]` marks one of a sequence's rows."""
        flags, row = jnp.asarray(explicit.unshard_axis(flags, 0)), jnp.arange(self.tokens)[None]
        owned = (self.starts[:-1, None] <= row) & (row < self.starts[1:, None])
        return (owned & flags[None]).any(-1)


def check_query_starts(
    given: ArrayLike | None, name: str, step: jax.Array, valid: object
) -> RaggedStep | None:
    """Checks `query_starts` against `step`, the queries or keys, which errors call `name`."""
    if given is None:
        return None
    if valid is not None:
        raise ValueError(
            "valid and query_starts both say which tokens are real, so pass only one. In a ragged "
            "step, the spare rows are those after query_starts[-1]."
        )
    if len(shape := step.shape) != 3:
        raise ValueError(f"With query_starts, {name} must be [tokens, heads, D], got {shape}")
    starts, tokens = checks.int32s("query_starts", given), len(step)
    if starts.ndim != 1 or not cache_checks.fixed_size("The size of query_starts", starts.shape[0]):
        raise ValueError(f"query_starts must have shape [sequences + 1], got {starts.shape}")
    message = lambda _, x, before: (
        f"query_starts must lie from 0 to {name}'s {tokens} tokens and never go down, got {x} "
        f"after {before}"
    )

    def check_order(starts: Any, xp: Any) -> Any:
        before = xp.pad(starts, (1, 0))[:-1]
        return faults.raise_or_flag((starts < before) | (starts > tokens), message, starts, before)

    if (known := checks.concrete(starts)) is not None:
        check_order(known, np)  # NumPy raises even inside `jit`.
    starts = jnp.asarray(explicit.unshard_axis(starts, 0))
    failed = check_order(starts, jnp).any()
    return RaggedStep(jnp.where(failed, 0, starts), failed, tokens)
