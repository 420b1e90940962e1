"""Score terms: each is one step from `q . k` towards a score, with that step's derivative."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from maskattn._base.arrays import negate
from maskattn._base.records import record, static
from maskattn._math.limits import mask_threshold
from maskattn._problem.tile import PairGradient, Tile, distances

type LazyGradients = Sequence[Callable[[], PairGradient] | None]


class TermResult(NamedTuple):
    """What a term makes of a tile.

    Attributes:
      scores: Its result, which still lacks the term's `factor_after`.
      pullback: Takes the cotangent of the whole result. Gives that of the term's whole input, and
        for each array of the term a function that gives each pair's share in its gradient.
      visible: The pairs that the term leaves visible, if it hides any.
    """

    scores: jax.Array
    pullback: Callable[[jax.Array], tuple[jax.Array, LazyGradients]]
    visible: jax.Array | None = None


class Term(abc.ABC):
    """A record whose arrays are operands, unless they declare other axes.

    A tile's scores travel as `x * factor`, for a constant `factor` that nobody has multiplied by
    yet. One that is left at the end costs nothing, since the softmax folds it into its exponent.
    """

    may_mask: ClassVar[bool] = False  # Whether its `TermResult.visible` can leave a row empty.
    may_give_infinity: ClassVar[bool] = False  # Whether a visible pair's score can become -inf.
    masks_low_scores: ClassVar[bool] = (
        False  # Whether it makes a final score of -2^24 or less hide.
    )
    is_singular: ClassVar[bool] = False  # Whether its derivative can be infinite or NaN.
    allows_zero_fill: ClassVar[bool] = False  # Whether it stays finite where its arrays hold 0.
    is_nonlinear: ClassVar[bool] = False  # Whether it calls a function that a GPU approximates.

    def factor_after(self, factor: float | None) -> float | None:
        """The factor that the result lacks. None if there is none to fold into the softmax."""
        return None

    @abc.abstractmethod
    def apply(self, tile: Tile, x: jax.Array, factor: float) -> TermResult: ...

    @abc.abstractmethod
    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """The plain definition over all pairs, for the reference. `i` and `j` are positions."""

    def define_visible(self) -> jax.Array | None:
        """The plain definition of `TermResult.visible`."""
        return None


def times(x: jax.Array, factor: float) -> jax.Array:
    return x if factor == 1 else x * factor


@record
class Scale(Term):
    """A scale that is traced, or that differs from head to head."""

    scale: jax.Array

    def factor_after(self, factor: float | None) -> float | None:
        return factor

    def apply(self, tile: Tile, x: jax.Array, factor: float) -> TermResult:
        scale = tile.read(self.scale)
        return TermResult(x * scale, lambda d: (d * scale, [lambda: d * x * factor]))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores * self.scale


@record
class SoftCap(Term):
    cap: float = static()
    is_nonlinear = True

    def factor_after(self, factor: float | None) -> float:
        return self.cap

    def apply(self, tile: Tile, x: jax.Array, factor: float) -> TermResult:
        tanh = jnp.tanh(x * (factor / self.cap))
        return TermResult(tanh, lambda d: (d * (1 - tanh * tanh), []))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.cap * jnp.tanh(scores / self.cap)


@record
class Bias(Term):
    """An entry of -2^24 or less hides its pair, whatever `q . k` is."""

    bias: jax.Array
    may_mask = allows_zero_fill = True

    def apply(self, tile: Tile, x: jax.Array, factor: float) -> TermResult:
        bias = tile.read(self.bias)
        wide = bias.astype(jnp.promote_types(bias.dtype, x.dtype))
        shown = negate(wide <= mask_threshold(bias.dtype))  # True for NaN.
        return TermResult(
            times(x, factor) + wide.astype(x.dtype), lambda d: (d, [lambda: d]), shown
        )

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores + jnp.where(self.define_visible(), self.bias, 0).astype(scores.dtype)

    def define_visible(self) -> jax.Array:
        return ~(self.bias <= mask_threshold(self.bias.dtype))


@record
class Alibi(Term):
    slopes: jax.Array

    def apply(self, tile: Tile, x: jax.Array, factor: float) -> TermResult:
        distance = lambda: jnp.abs(distances(tile).astype(x.dtype))
        scores = times(x, factor) - tile.read(self.slopes) * distance()
        return TermResult(scores, lambda d: (d, [lambda: -d * distance()]))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores - self.slopes * jnp.abs(i - j).astype(scores.dtype)
