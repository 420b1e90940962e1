"""Makes a backend differentiable, and does the parts of the backward pass that need no tiles."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from maskattn import _guard, _settings, _softmax
from maskattn._problem import Backend, Cotangent, Problem
from maskattn._reverse_only import no_derivative, no_forward_mode
from maskattn._tile import maybe, record, static, sum_to

RESIDUAL_NAME = "maskattn_residual"
"""The `checkpoint_name` of the output and log-sum-exp that the backward pass reads."""

_SCORING_FIELDS = "scale", "bias", "slopes"


def attend(problem: Problem, backend: Backend) -> tuple[jax.Array, jax.Array]:
    """The output `[B, T, N, Dv]` and the log-sum-exp `[B, N, T]`, as `_softmax.finite_lse`.

    `vmap` and sharding are left to `backend`, which `_sharding.placement` wraps for them.
    """
    inexact = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    problem = jax.tree.map(lambda x: no_forward_mode(x) if inexact(x) else x, problem)
    return _attend(backend, problem)


@functools.partial(jax.jit, static_argnums=0)
def _run_forward(backend: Backend, problem: Problem) -> tuple[jax.Array, jax.Array]:
    output, key_lse = no_derivative(backend.forward)(problem)
    return output, _softmax.finite_lse(key_lse)


def _with_sinks(problem: Problem, key_lse: jax.Array) -> jax.Array:
    return key_lse if problem.sinks is None else jnp.logaddexp(key_lse, problem.sinks[..., 0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(backend: Backend, problem: Problem) -> tuple[jax.Array, jax.Array]:
    output, key_lse = _run_forward(backend, problem)
    return output, _with_sinks(problem, key_lse)


@record
class _Saved:
    problem: Problem
    output: jax.Array
    key_lse: jax.Array
    wanted: frozenset[str] = static()


@_settings.standard()
def _forward_rule(backend: Backend, primals: Problem) -> tuple[Any, _Saved]:
    fields = {name: getattr(primals.scoring, name) for name in _SCORING_FIELDS}
    wanted = frozenset(name for name, x in fields.items() if x is not None and x.perturbed)
    problem = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    if problem.page_table is not None or problem.key.dtype != problem.query.dtype:
        raise TypeError(
            "Attention over paged or float8 keys and values is for inference, and has no gradient. "
            "To differentiate, pass dense keys and values in the query's dtype."
        )
    output, key_lse = (checkpoint_name(x, RESIDUAL_NAME) for x in _run_forward(backend, problem))
    return (output, _with_sinks(problem, key_lse)), _Saved(problem, output, key_lse, wanted)


@_settings.standard()
def _backward_rule(backend: Backend, saved: _Saved, cotangents: Any) -> tuple[Problem]:
    d_output, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    d_output = jnp.zeros_like(saved.output) if d_output is None else d_output
    return (_run_backward(backend, saved, d_output, d_lse),)


_attend.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=0)
def _run_backward(
    backend: Backend, saved: _Saved, d_output: jax.Array, d_lse: jax.Array | None
) -> Problem:
    problem, wanted, dtype = saved.problem, saved.wanted, saved.key_lse.dtype
    key_lse = _softmax.true_lse(saved.key_lse)
    empty, lse = _guard.is_empty(key_lse), _with_sinks(problem, key_lse)
    along = (saved.output.astype(dtype) * d_output.astype(dtype)).sum(-1).swapaxes(1, 2)
    along = jnp.where(empty, 0, along)
    delta = along if d_lse is None else along - d_lse

    def share(logit: jax.Array) -> jax.Array:
        """`delta` times the part of a row's weight that has this log-sum-exp."""
        return jnp.where(_guard.is_empty(logit), 0, jnp.exp(logit - lse) * delta)

    fields: dict[str, Any] = dict.fromkeys(("positions", "seeds", *_SCORING_FIELDS))
    if "bias" in wanted and problem.scoring.bias.shape[3] == 1:  # It moves whole rows.
        wanted -= {"bias"}
        fields["bias"] = sum_to((along - share(key_lse))[..., None], problem.scoring.bias)
    cotangent = Cotangent(d_output, _guard.normaliser(lse, empty), jnp.where(empty, 0, delta))
    run = functools.partial(backend.backward, wanted=wanted)
    gradients = no_derivative(run)(problem, cotangent)
    return Problem(
        gradients.query,
        gradients.key,
        gradients.value,
        pattern=None,
        scoring=dataclasses.replace(problem.scoring, **(fields | gradients.scoring)),
        sinks=maybe(lambda x: sum_to(-share(x[..., 0])[..., None], x), problem.sinks),
    )
