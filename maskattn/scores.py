"""Changes to attention's scores that run fused, without a `T x S` array. Pass them as `score=`.

Query `t` sits at position `i = t + query_offset`, and key `s` at `j = s`. Under a layer's or a
cache's `valid`, `i` and `j` count real tokens. Scores run in the order given, after bias and ALiBi
and before the mask.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import ArrayLike

from maskattn._base import checks
from maskattn._problem import elementwise as _elementwise
from maskattn._problem import scores as _scores
from maskattn._problem.coordinates import MAX_LENGTH
from maskattn._problem.relative import RelativeScore
from maskattn._problem.scores import Score

__all__ = ["Score", "elementwise", "relative"]


def elementwise(fn: Callable[..., ArrayLike], *arrays: ArrayLike) -> Score:
    """The score becomes `fn(score, i, j, *entries)`: `jnp` code that sees one pair at a time.

    Each array broadcasts to `[..., N, T, S]`, and `fn` gets the pair's entry: a head's index is
    `arange(N)[:, None, None]`, and a key's gate `[B, N, 1, S]`. Floats come as wide as the scores,
    and get gradients. `fn` may give `-inf` to mask a pair, and must not close over arrays.
    """
    name = "scores.elementwise"
    held = tuple(_scores.array_or_variable(f"{name}'s arrays", x) for x in arrays)
    program = _elementwise.trace(name, fn, [_scores.value_of(x) for x in held], jnp.float32)
    return _elementwise.ScoreFunction(held, program)


def relative(table: ArrayLike, *, left: int) -> Score:
    """Adds `table[..., n, clip(j - i + left, 0, L - 1)]`, for a differentiable `[..., N, L]`.

    So entry `left` is for a query's own key, and the two ends serve all greater distances.
    """
    name = "scores.relative's table"
    held = _scores.array_or_variable(name, table)
    if not jnp.issubdtype((x := _scores.value_of(held)).dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.ndim == 0 or checks.is_symbolic(x.shape[-1]) or not 0 < x.shape[-1] < MAX_LENGTH:
        raise ValueError(
            f"{name} must have shape [..., heads, L], with a fixed L from 1 to {MAX_LENGTH - 1}, "
            f"got {x.shape}"
        )
    left = checks.static_int("scores.relative's left", left, low=1 - MAX_LENGTH)
    if left >= MAX_LENGTH:
        raise ValueError(f"scores.relative's left must be below {MAX_LENGTH}, got {left}")
    return RelativeScore(held, left)
