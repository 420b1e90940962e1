"""Makes a backend differentiable, and does the parts of the derivative that need no tiles.

The derivative is one linear primitive, which runs the backend's tangent pass, and whose transpose
is its backward pass. Unlike a `custom_vjp`, it has a `vmap` rule of its own, so an array that the
members of a `vmap` share gets one gradient, and not one for each member that is summed afterwards.
Each pass has `higher_order`'s version of itself for its own derivative.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from maskattn._base import compat
from maskattn._base.arrays import sum_to
from maskattn._base.records import maybe, record
from maskattn._math import guard, softmax
from maskattn._math.lse import Lse
from maskattn._problem.problem import (
    AttentionResults,
    JvpBackend,
    JvpInputs,
    Problem,
    VjpInputs,
    WantedGradients,
)
from maskattn._transforms import higher_order
from maskattn._transforms.vmap import over_batch_axes

RESIDUAL_NAME = "maskattn_residual"
"""The `checkpoint_name` of the output and log-sum-exp that the backward pass reads."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(backend: JvpBackend, problem: Problem) -> AttentionResults:
    """The output, and the log-sum-exp with any sink in it, as `softmax.to_finite_lse` has it."""
    return _with_sinks(problem, _forward(backend, problem, for_derivative=False))


@functools.partial(jax.jit, static_argnames=("backend", "for_derivative"))
def _forward(backend: JvpBackend, problem: Problem, *, for_derivative: bool) -> AttentionResults:
    results = over_batch_axes(lambda _, problem: backend.forward(problem))(
        lax.stop_gradient(problem)
    )
    low = results.lse_low if for_derivative else None
    max_logit = maybe(softmax.to_finite_lse, results.max_logit)
    return AttentionResults(results.output, softmax.to_finite_lse(results.lse), low, max_logit)


def _with_sinks(problem: Problem, results: AttentionResults) -> AttentionResults:
    sinks = problem.sinks
    lse = results.lse if sinks is None else jnp.logaddexp(results.lse, sinks[..., 0])
    return AttentionResults(results.output, lse, None, results.max_logit)


@record
class _Saved:
    problem: Problem
    results: AttentionResults


class _Linear(NamedTuple):
    """The primitive's operands are the leaves of a `_Saved`, and then the tangents."""

    backend: JvpBackend
    saved: jax.tree_util.PyTreeDef
    perturbed: tuple[int, ...]  # The leaves of the problem that have a tangent.


@functools.partial(attend.defjvp, symbolic_zeros=True)
@compat.standard_settings()
def _(
    backend: JvpBackend, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[AttentionResults, AttentionResults]:
    (problem,), (tangent,) = primals, tangents
    if marks_last := not problem.nan_gradients_ok:  # So the backward pass never sees the NaN.
        problem, tangent = (dataclasses.replace(x, failed=None) for x in (problem, tangent))
    saved = _forward(backend, problem, for_derivative=True)
    saved = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), saved)
    # `max_logit` has no derivative, so the tangent and backward passes never see it.
    max_logit, saved = saved.max_logit, dataclasses.replace(saved, max_logit=None)
    problem = dataclasses.replace(problem, with_max_logit=False)
    results, d_results = _resumed_jvp(backend, (problem, saved), (tangent, None))
    results = dataclasses.replace(results, max_logit=max_logit)
    d_results = dataclasses.replace(d_results, max_logit=maybe(jnp.zeros_like, max_logit))
    if marks_last:
        return primals[0].fill_failed(results), primals[0].fill_failed(d_results, 0)
    return results, d_results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _resumed(backend: JvpBackend, problem: Problem, saved: AttentionResults) -> AttentionResults:
    """`attend`, given its forward pass, so that each further order runs that no second time."""
    return _with_sinks(problem, saved)


@compat.standard_settings()
def _resumed_jvp(
    backend: JvpBackend, primals: tuple[Problem, AttentionResults], tangents: tuple[Problem, Any]
) -> tuple[AttentionResults, AttentionResults]:
    given = {n: x for n, x in enumerate(jax.tree.leaves(tangents[0])) if higher_order.is_given(x)}
    leaves, tree = jax.tree.flatten(_Saved(*primals))
    found = _tangent_p.bind(*leaves, *given.values(), linear=_Linear(backend, tree, tuple(given)))
    return _resumed(backend, *primals), AttentionResults(*found)


_resumed.defjvp(_resumed_jvp, symbolic_zeros=True)


def _tangent_types(*operands: Any, linear: _Linear) -> Sequence[Any]:
    results = jax.tree.unflatten(linear.saved, operands[: linear.saved.num_leaves]).results
    return results.output, results.lse


def _map_tangent(
    axis: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, linear: _Linear
) -> tuple[Sequence[jax.Array], list[int | None]]:
    """The mapped axis becomes the first batch axis, as in `over_batch_axes`."""
    if all(at is None for at in axes):
        return _tangent_p.bind(*operands, linear=linear), [None, None]
    count = linear.saved.num_leaves
    results = jax.tree.leaves(jax.tree.unflatten(linear.saved, range(count)).results)
    mapped = {n for n, at in enumerate(axes) if at is not None} | set(results)
    for pair in enumerate(linear.perturbed, count):  # A tangent is no smaller than its array.
        mapped |= {pair[0]} if pair[1] in mapped else set()
    moved = (
        batching.bdim_at_front(x, at, axis.size if n in mapped else 1)
        for n, (x, at) in enumerate(zip(operands, axes, strict=True))
    )
    return _tangent_p.bind(*moved, linear=linear), [0, 0]


@functools.partial(jax.jit, static_argnames="linear")
@compat.standard_settings()
def _tangent(*operands: jax.Array, linear: _Linear) -> list[jax.Array]:
    count = linear.saved.num_leaves
    saved = jax.tree.unflatten(linear.saved, operands[:count])
    given = dict(zip(linear.perturbed, operands[count:], strict=True))
    moved = jax.tree.unflatten(linear.saved, map(given.get, range(count))).problem
    problem, output, source = saved.problem, saved.results.output, None
    if jax.tree.leaves(moved.source):
        if problem.source.key.dtype != problem.query.dtype:
            raise TypeError(
                f"Keys and values of {problem.source.key.dtype} and their scales have no tangents. "
                "Pass them through lax.stop_gradient, or keep them in the query's dtype."
            )
        pairs = ((x.key, x.value) for x in (problem.source, moved.source))
        storage = (jnp.zeros_like(x) if dx is None else dx for x, dx in zip(*pairs, strict=True))
        source = problem.source.with_storage(*storage)
    empty, lse = _rows(saved)
    rows = output, guard.guarded_lse(lse.high, empty), lse.low
    direction = JvpInputs(*rows, moved.query, source, moved.scoring.terms)
    sums = linear.backend.tangent(problem, direction)
    d_output, d_lse = sums.output, sums.lse
    if moved.sinks is not None:
        by_sink = _times_sink_weight(problem, lse, moved.sinks[..., 0])
        d_output, d_lse = d_output - by_sink.mT[..., None] * output, d_lse + by_sink
    return [jnp.where(empty.mT[..., None], 0, d_output).astype(output.dtype), d_lse]


def _tangent_jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, linear: _Linear
) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
    count, found = linear.saved.num_leaves, _tangent_p.bind(*operands, linear=linear)
    if not any(map(higher_order.is_given, tangents[:count])):  # It is linear in the rest.
        moved = map(ad.instantiate_zeros, tangents[count:])
        return found, _tangent_p.bind(*operands[:count], *moved, linear=linear)

    def by_strips(*operands: jax.Array) -> list[jax.Array]:
        saved = jax.tree.unflatten(linear.saved, operands[:count])
        moved = dict(zip(_names(linear), operands[count:], strict=True))
        sums = higher_order.tangent(linear.backend, saved.problem, moved)
        pairs = zip((sums.output, sums.lse), _tangent_types(*operands, linear=linear), strict=True)
        return [jnp.broadcast_to(x, like.shape).astype(like.dtype) for x, like in pairs]

    return found, higher_order.jvp(by_strips, operands, tangents, found)


def _names(linear: _Linear) -> list[str]:
    """Of the perturbed leaves, as `higher_order` knows them."""
    numbers = jax.tree.unflatten(linear.saved, range(linear.saved.num_leaves)).problem
    names = list(higher_order.arrays_of(numbers))
    return [names[leaf] for leaf in linear.perturbed]


@compat.standard_settings()
def _transpose(cotangents: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    leaves, (d_output, d_lse) = list(operands[: linear.saved.num_leaves]), cotangents
    if not jax.tree.unflatten(linear.saved, leaves).problem.source.is_differentiable:
        raise TypeError(
            "Attention over paged, float8 or int8 keys and values is for inference, and has no "
            "gradient. To differentiate, pass dense keys and values in the query's dtype."
        )
    for n, tangent in zip(linear.perturbed, operands[len(leaves) :], strict=True):
        if ad.is_undefined_primal(tangent):  # A `vmap` may have mapped the tangent alone.
            leaves[n] = jnp.broadcast_to(leaves[n], tangent.aval.shape)
    d_results = AttentionResults(
        ad.instantiate_zeros(d_output), None if type(d_lse) is ad.Zero else d_lse
    )  # type: ignore[arg-type]
    found = _backward(linear, jax.tree.unflatten(linear.saved, leaves), d_results)
    return [None] * len(leaves) + found


@functools.partial(jax.jit, static_argnums=0)
def _backward(linear: _Linear, saved: _Saved, d_results: AttentionResults) -> list[jax.Array]:
    return _gradients(linear, saved, d_results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gradients(linear: _Linear, saved: _Saved, d_results: AttentionResults) -> list[jax.Array]:
    """The gradients of the perturbed leaves."""
    numbers = jax.tree.unflatten(linear.saved, range(linear.saved.num_leaves)).problem
    arrays = jax.tree.leaves(numbers.scoring.terms)
    terms = enumerate(arrays, -len(arrays))
    qkv = dict(query=numbers.query, key=numbers.source.key, value=numbers.source.value)
    unread = tuple(name for name, leaf in qkv.items() if leaf not in linear.perturbed)
    wanted = WantedGradients(
        tuple(n for n, leaf in terms if leaf in linear.perturbed), unread=unread
    )

    def run(vmaps: int, saved: _Saved, d_results: AttentionResults) -> list[jax.Array]:
        problem, (cotangent, lse) = saved.problem, _cotangent(saved, d_results)
        gradients = linear.backend.backward(problem, cotangent, wanted._replace(vmap_axes=vmaps))
        found = dict(zip(*map(jax.tree.leaves, (wanted.of(numbers), gradients)), strict=True))
        if numbers.sinks in linear.perturbed:
            # A row that holds only a sink has a delta too, from its log-sum-exp alone.
            delta = dataclasses.replace(cotangent, d_lse=None).delta()
            delta = delta if cotangent.d_lse is None else delta - cotangent.d_lse
            shares = _times_sink_weight(problem, lse, delta)
            shape = cotangent.batch[:vmaps] + problem.sinks.shape[vmaps:-1]  # type: ignore[union-attr]
            found[numbers.sinks] = sum_to(-shares, shape)[..., None]
        return [found[leaf] for leaf in linear.perturbed]

    return over_batch_axes(run)(saved, d_results)


@functools.partial(_gradients.defjvp, symbolic_zeros=True)
def _(
    linear: _Linear,
    primals: tuple[_Saved, AttentionResults],
    tangents: tuple[_Saved, AttentionResults],
) -> tuple[list[jax.Array], list[jax.Array]]:
    found, (leaves, tree) = _gradients(linear, *primals), jax.tree.flatten(primals)

    def by_strips(*leaves: jax.Array) -> list[jax.Array]:
        (saved, d_results), names = jax.tree.unflatten(tree, leaves), _names(linear)
        gradients = higher_order.backward(linear.backend, saved.problem, names, d_results)
        return [gradients[name] for name in names]

    return found, higher_order.jvp(by_strips, leaves, jax.tree.leaves(tangents), found)


def _rows(saved: _Saved) -> tuple[jax.Array, Lse]:
    """Which rows see no key, and their log-sum-exp with the sink."""
    lse, sinks = saved.results.precise_lse, saved.problem.sinks
    lse = Lse(softmax.from_finite_lse(lse.high), lse.low)
    return guard.is_fully_masked(lse.high), lse if sinks is None else lse.with_sink(sinks[..., 0])


def _times_sink_weight(problem: Problem, lse: Lse, x: jax.Array) -> jax.Array:
    sink = problem.sinks[..., 0]  # type: ignore[index]
    return jnp.where(guard.is_fully_masked(sink) | (x == 0), 0, lse.weights(sink) * x)


def _cotangent(saved: _Saved, d_results: AttentionResults) -> tuple[VjpInputs, Lse]:
    """Also returns the log-sum-exp with the sink."""
    empty, lse = _rows(saved)
    guarded_lse = guard.guarded_lse(lse.high, empty)
    found = VjpInputs(d_results.output, saved.results.output, guarded_lse, lse.low, d_results.lse)
    rank = guarded_lse.ndim - 2
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(found)))
    return jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[rank:]), found), lse


_tangent_p = Primitive("maskattn_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(_tangent_types)
_tangent_p.def_impl(_tangent)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent))
compat.lower_with_devices(_tangent_p)
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.fancy_primitive_batchers[_tangent_p] = _map_tangent
