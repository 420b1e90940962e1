"""`Score`, the base class behind `maskattn.scores`."""

import abc

import jax
import jax.numpy as jnp

from maskattn._base import checks
from maskattn._base.records import array, record
from maskattn._problem import unpadded
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.declared import Declared
from maskattn._problem.masks import Mask
from maskattn._problem.terms import Alibi, Term

type Scores = Score | tuple[Score, ...] | None


class Score(Declared, abc.ABC):
    """Changes each score before the softmax. Pass one, or a tuple of them, as `score=`.

    A score is a pytree, so it passes through `jit`, `vmap` and `grad`, and new arrays do not
    recompile. Make one with the functions of `maskattn.scores`; it is not meant to be subclassed.
    """

    def _compile(self, info: CallInfo, dtype: jnp.dtype) -> Term:
        bound, info = self._bound(info)
        term = bound._term(info, dtype)
        return term if info.positions is None else unpadded.term(term, info.positions)

    @abc.abstractmethod
    def _term(self, info: CallInfo, dtype: jnp.dtype) -> Term:
        """Called on a copy whose arrays are side inputs; see `declared`."""


@record
class AlibiScore(Score):
    """`alibi_slopes`, which is already a side input."""

    slopes: jax.Array = array("-")
    _name = "alibi_slopes"
    _reads = Reads.DISTANCE

    def _term(self, info: CallInfo, dtype: jnp.dtype) -> Term:
        return Alibi(self.slopes)


def as_scores(given: object) -> tuple[Score, ...]:
    """`score=` as a tuple, with each Flax variable replaced by its value."""
    scores = () if given is None else tuple(given) if isinstance(given, tuple | list) else (given,)
    for bad in (x for x in scores if not isinstance(x, Score)):
        hint = "Pass a mask as mask=." if isinstance(bad, Mask) else "An array goes in bias=."
        hint = "Wrap a function in scores.elementwise." if callable(bad) else hint
        raise TypeError(
            f"score must be a scores.Score or a tuple of them, got {type(bad).__name__}. {hint}"
        )
    return jax.tree.map(value_of, scores, is_leaf=_is_variable)


def array_or_variable(name: str, x: object) -> checks.AnyArray:
    """Checks an array. A variable such as `nnx.Param` is kept as it is, to stay trainable."""
    return x if _is_variable(x) else checks.array(name, x)  # type: ignore[return-value]


def value_of(x: checks.AnyArray) -> checks.AnyArray:
    return x[...] if _is_variable(x) else x


def _is_variable(x: object) -> bool:
    return hasattr(x, "get_value")
