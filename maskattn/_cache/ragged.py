"""`query_starts`: which rows of a ragged step belong to which sequence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from maskattn._base import checks, faults
from maskattn._cache import cache_checks
from maskattn._sharding import explicit


class Ragged(NamedTuple):
    """A checked `query_starts`. If a traced one has `failed`, every sequence is empty."""

    starts: jax.Array
    failed: jax.Array
    tokens: int

    @property
    def batch(self) -> tuple[int]:
        return (len(self.starts) - 1,)

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.batch, self.tokens)

    @property
    def counts(self) -> jax.Array:
        return jnp.diff(self.starts)

    def owners(self) -> tuple[jax.Array, jax.Array]:
        """`[tokens]`: each row's sequence, and whether it has one. If not, it gets the nearest."""
        row = jnp.arange(self.tokens, dtype=jnp.int32)
        sequence = (self.starts[1:-1] <= row[:, None]).sum(-1, dtype=jnp.int32)
        return sequence, (self.starts[0] <= row) & (row < self.starts[-1])

    def any(self, flags: jax.Array) -> jax.Array:
        """`[sequences]`: whether `flags [tokens]` marks one of a sequence's rows."""
        flags, row = jnp.asarray(explicit.unshard_axis(flags, 0)), jnp.arange(self.tokens)[None]
        owned = (self.starts[:-1, None] <= row) & (row < self.starts[1:, None])
        return (owned & flags[None]).any(-1)


def check(given: ArrayLike | None, name: str, step: jax.Array, valid: object) -> Ragged | None:
    """For a step whose queries or keys are `step`, the argument `name`."""
    if given is None:
        return None
    if valid is not None:
        raise ValueError(
            "valid and query_starts both say which tokens are real, so pass only one. In a ragged "
            "step, the spare rows are those after query_starts[-1]."
        )
    if step.ndim != 3:
        raise ValueError(
            f"With query_starts, {name} must have shape [tokens, heads, head_size], got "
            f"{step.shape}"
        )
    starts, tokens = checks.int32s("query_starts", given), len(step)
    if starts.ndim != 1 or not cache_checks.fixed("The size of query_starts", starts.shape[0]):
        raise ValueError(f"query_starts must have shape [sequences + 1], got {starts.shape}")
    message = lambda _, x, before: (
        f"query_starts must lie from 0 to {name}'s {tokens} tokens and never go down, got {x} "
        f"after {before}"
    )

    def is_wrong(starts: Any, xp: Any) -> Any:
        before = xp.pad(starts, (1, 0))[:-1]
        return faults.raise_or_flag((starts < before) | (starts > tokens), message, starts, before)

    if (known := checks.concrete(starts)) is not None:
        is_wrong(known, np)
    starts = jnp.asarray(explicit.unshard_axis(starts, 0))
    failed = is_wrong(starts, jnp).any()
    return Ragged(jnp.where(failed, 0, starts), failed, tokens)
