"""The interface of a backend, and what its backward and tangent passes take and give."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from maskattn._base.arrays import Shape
from maskattn._base.records import array, axes_of, record
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.sources import KVSource
from maskattn._problem.terms import Term


@record
class VjpInputs:
    """The saved forward results and their cotangents, for the whole batch."""

    d_output: jax.Array = array("tn-")  # dO. It may hold anything in a fully masked row.
    output: jax.Array = array("tn-")
    guarded_lse: jax.Array = array("nt")  # +inf in a fully masked row.
    lse_low: jax.Array = array("nt")
    d_lse: jax.Array | None = array("nt")

    @property
    def batch(self) -> Shape:
        return self.guarded_lse.shape[:-2]

    def delta(self) -> jax.Array:
        wide = self.guarded_lse.dtype
        o_do = (self.output.astype(wide) * self.d_output.astype(wide)).sum(-1).mT
        return compute_delta(o_do, self.guarded_lse, self.d_lse)


def compute_delta(o_do: jax.Array, guarded_lse: jax.Array, d_lse: jax.Array | None) -> jax.Array:
    """delta (the paper's D), from `o_do` = rowsum(O * dO), less dLSE. 0 if fully masked."""
    return jnp.where(guarded_lse == jnp.inf, 0, o_do if d_lse is None else o_do - d_lse)


@record
class JvpInputs:
    """The saved forward results, and the tangents of a problem's arrays (None for 0)."""

    output: jax.Array = array("tn-")
    guarded_lse: jax.Array = array("nt")
    lse_low: jax.Array = array("nt")
    query: jax.Array | None = array("tn-")  # This field and those below are tangents.
    source: KVSource | None
    terms: tuple[Term, ...]

    @property
    def batch(self) -> Shape:
        return self.guarded_lse.shape[:-2]


@record
class Gradients:
    query: jax.Array
    key: jax.Array
    value: jax.Array
    terms: dict[int, jax.Array]  # Keyed by `WantedGradients.terms`.


class WantedGradients(NamedTuple):
    """Which gradients a backward pass gives, beside those of Q, K and V."""

    # Indices into the score terms' arrays, counted from the end, since K's scales are prepended.
    terms: tuple[int, ...] = ()
    # The number of leading batch axes from `vmap`. A shared array's gradient is not summed on them.
    vmap_axes: int = 0
    # Any of "query", "key" and "value" whose gradient is unused, and so is summed on `vmap_axes`.
    unread: tuple[str, ...] = ()

    def of(self, problem: Problem) -> Gradients:
        """The arrays that get a gradient, in the structure of their gradients."""
        arrays = jax.tree.leaves(problem.scoring.terms)
        terms = {n: arrays[n] for n in self.terms}
        return Gradients(problem.query, problem.source.key, problem.source.value, terms)

    def axes(self, problem: Problem) -> Gradients:
        return self.of(axes_of(problem))

    def types(self, problem: Problem, batch: Shape) -> Gradients:
        """The shapes and dtypes of the gradients."""

        def typed(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.ShapeDtypeStruct:
            count = 0 if path[0].name in self.unread else self.vmap_axes
            return jax.ShapeDtypeStruct(batch[:count] + x.shape[count:], x.dtype)

        return jax.tree.map_with_path(typed, self.of(problem))


class Backend(Protocol):
    """Runs a problem. Backends are hashable, and equal ones compile to the same program."""

    def forward(self, problem: Problem) -> AttentionResults: ...

    def backward(
        self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients
    ) -> Gradients: ...


class JvpBackend(Backend, Protocol):
    def tangent(self, problem: Problem, inputs: JvpInputs) -> AttentionResults:
        """The tangents dO = sum(P * (dS * (V - O) + dV)) and dLSE = sum(P * dS), over keys.

        Both have the scores' dtype.
        """

    def for_reference(self, problem: Problem) -> tuple[Problem, jax.lax.PrecisionLike]:
        """For higher derivatives: the problem with all keys on this device, and the precision."""
