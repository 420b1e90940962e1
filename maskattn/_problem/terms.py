"""Score terms: the steps from QK^T to S, such as scale, softcap and bias, each with its VJP."""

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
    """A term applied to a tile.

    Attributes:
      scores: The result, not yet multiplied by the term's `deferred_scale`.
      pullback: Maps the cotangent of the scaled result to that of the scaled input, and to one
        function per array of the term, which computes its `PairGradient`.
      visible: The term's own mask, if it has one.
    """

    scores: jax.Array
    pullback: Callable[[jax.Array], tuple[jax.Array, LazyGradients]]
    visible: jax.Array | None = None


class Term(abc.ABC):
    """A record whose arrays are side inputs, unless they declare other axes.

    Constant multiplications are deferred: the scores are passed on as `x` and a Python float
    `scale`, and stand for `x * scale`. A scale left over at the end is folded into exp2 for free.
    """

    may_mask: ClassVar[bool] = False  # Whether it sets `TermResult.visible`.
    may_give_infinity: ClassVar[bool] = False  # Whether a visible pair's score can become -inf.
    masks_low_scores: ClassVar[bool] = False  # Whether a final score of -2^24 or less then masks.
    is_singular: ClassVar[bool] = False  # Whether its derivative can be infinite or NaN.
    allows_zero_fill: ClassVar[bool] = False  # Whether a load past its arrays' end may give 0.
    is_nonlinear: ClassVar[bool] = False  # Whether it calls a function that a GPU approximates.

    def deferred_scale(self, scale: float | None) -> float | None:
        """The deferred scale after this term, given the one before it. None if there is none."""
        return None

    @abc.abstractmethod
    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult: ...

    @abc.abstractmethod
    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """The dense definition, for the reference. `i` and `j` are positions."""

    def define_visible(self) -> jax.Array | None:
        """The dense definition of `TermResult.visible`."""
        return None


def times(x: jax.Array, scale: float) -> jax.Array:
    return x if scale == 1 else x * scale


@record
class Scale(Term):
    """A scale that is traced, or that differs from head to head."""

    scale: jax.Array

    def deferred_scale(self, scale: float | None) -> float | None:
        return scale

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        own = tile.read(self.scale)
        return TermResult(x * own, lambda d: (d * own, [lambda: d * x * scale]))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores * self.scale


@record
class SoftCap(Term):
    cap: float = static()
    is_nonlinear = True

    def deferred_scale(self, scale: float | None) -> float:
        return self.cap

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        tanh = jnp.tanh(x * (scale / self.cap))
        return TermResult(tanh, lambda d: (d * (1 - tanh * tanh), []))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return self.cap * jnp.tanh(scores / self.cap)


@record
class Bias(Term):
    """An entry of -2^24 or less masks its pair, whatever QK^T is."""

    bias: jax.Array
    may_mask = allows_zero_fill = True

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        bias = tile.read(self.bias)
        wide = bias.astype(jnp.promote_types(bias.dtype, x.dtype))
        visible = negate(wide <= mask_threshold(bias.dtype))  # True for NaN.
        scores = times(x, scale) + wide.astype(x.dtype)
        return TermResult(scores, lambda d: (d, [lambda: d]), visible)

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores + jnp.where(self.define_visible(), self.bias, 0).astype(scores.dtype)

    def define_visible(self) -> jax.Array:
        return ~(self.bias <= mask_threshold(self.bias.dtype))


@record
class Alibi(Term):
    slopes: jax.Array

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        distance = lambda: jnp.abs(distances(tile).astype(x.dtype))
        scores = times(x, scale) - tile.read(self.slopes) * distance()
        return TermResult(scores, lambda d: (d, [lambda: -d * distance()]))

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return scores - self.slopes * jnp.abs(i - j).astype(scores.dtype)
