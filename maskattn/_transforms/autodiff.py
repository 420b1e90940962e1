"""Gives a backend derivatives and `vmap` rules, and adds the sinks' derivatives for it.

The JVP is one linear primitive, which runs the backend's tangent pass. Its transpose runs the
backward pass. Unlike a `custom_vjp`, it has its own `vmap` rule, so an array that a `vmap` does not
map gets one gradient, rather than one per mapped entry that is summed afterwards. Derivatives of
those two passes come from `higher_order.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from maskattn._base import compat
from maskattn._base.arrays import sum_to
from maskattn._base.records import maybe
from maskattn._math import guard, softmax
from maskattn._math.lse import Lse
from maskattn._problem.backend import JvpBackend, JvpInputs, VjpInputs, WantedGradients
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._transforms import higher_order

RESIDUAL_NAME = "maskattn_residual"
"""The `checkpoint_name` of the output and log-sum-exp that the backward pass reads."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(backend: JvpBackend, problem: Problem) -> AttentionResults:
    """The forward pass. The lse includes any sink, and is in `softmax.to_finite_lse`'s form."""
    return _with_sinks(problem, _forward(backend, problem, for_derivative=False))


@functools.partial(jax.jit, static_argnames=("backend", "for_derivative"))
def _forward(backend: JvpBackend, problem: Problem, *, for_derivative: bool) -> AttentionResults:
    forward = _with_vmap_rule(lambda _, problem: backend.forward(problem))
    results = forward(lax.stop_gradient(problem))
    low = results.lse_low if for_derivative else None
    max_logit = maybe(softmax.to_finite_lse, results.max_logit)
    return AttentionResults(results.output, softmax.to_finite_lse(results.lse), low, max_logit)


def _with_vmap_rule[T](fn: Callable[..., T], vmaps: int = 0) -> Callable[..., T]:
    """`fn(vmaps, *trees)` with a `vmap` rule that makes the mapped axis a leading batch axis.

    `vmaps` counts the added axes. An unmapped array has size 1 on them, and so is never copied.
    """
    run = jax.custom_batching.custom_vmap(compat.standard_settings()(functools.partial(fn, vmaps)))

    @run.def_vmap
    def vmap_rule(size: int, mapped: list[Any], *trees: Any) -> tuple[T, Any]:
        if size == 0:
            single = lambda x, m: jax.ShapeDtypeStruct(x.shape[1:] if m else x.shape, x.dtype)
            types = jax.eval_shape(run, *jax.tree.map(single, trees, tuple(mapped)))
            results = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        else:
            trees = jax.tree.map(lambda x, m: x if m else x[None], trees, tuple(mapped))
            results = _with_vmap_rule(fn, vmaps + 1)(*trees)
        return results, jax.tree.map(lambda _: True, results)

    return run


def _with_sinks(problem: Problem, results: AttentionResults) -> AttentionResults:
    sinks = problem.sinks
    lse = results.lse if sinks is None else jnp.logaddexp(results.lse, sinks[..., 0])
    return AttentionResults(results.output, lse, None, results.max_logit)


class _Residuals(NamedTuple):
    problem: Problem
    results: AttentionResults


class _TangentSpec(NamedTuple):
    """The static parameter of `_tangent_p`. Its operands are `_Residuals` leaves, then tangents."""

    backend: JvpBackend
    tree: jax.tree_util.PyTreeDef  # Of the residuals.
    perturbed: tuple[int, ...]  # The indices of the problem's leaves that have a tangent.

    def split(self, operands: Sequence[Any]) -> tuple[_Residuals, Sequence[Any]]:
        count = self.tree.num_leaves
        return jax.tree.unflatten(self.tree, operands[:count]), operands[count:]

    def leaf_indices(self) -> Any:
        """A `_Residuals` that holds each leaf's index in place of the leaf."""
        return jax.tree.unflatten(self.tree, range(self.tree.num_leaves))

    def perturbed_paths(self) -> list[str]:
        paths = list(higher_order.arrays_of(self.leaf_indices().problem))
        return [paths[leaf] for leaf in self.perturbed]


@functools.partial(attend.defjvp, symbolic_zeros=True)
@compat.standard_settings()
def _attend_jvp(backend: JvpBackend, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple:
    (problem,), (tangent,) = primals, tangents
    if fills_nan_last := not problem.nan_gradients_ok:  # So the backward pass never sees the NaN.
        problem, tangent = (dataclasses.replace(x, failed=None) for x in (problem, tangent))
    saved = _forward(backend, problem, for_derivative=True)
    saved = jax.tree.map(lambda x: checkpoint_name(x, RESIDUAL_NAME), saved)
    # `max_logit` has no derivative, so the tangent and backward passes never see it.
    max_logit, saved = saved.max_logit, dataclasses.replace(saved, max_logit=None)
    problem = dataclasses.replace(problem, with_max_logit=False)
    results, d_results = _from_saved_jvp(backend, (problem, saved), (tangent, None))
    results = dataclasses.replace(results, max_logit=max_logit)
    d_results = dataclasses.replace(d_results, max_logit=maybe(jnp.zeros_like, max_logit))
    if fills_nan_last:
        return primals[0].fill_failed(results), primals[0].fill_failed(d_results, 0)
    return results, d_results


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _from_saved(backend: JvpBackend, problem: Problem, saved: AttentionResults) -> AttentionResults:
    """`attend` from a saved forward pass, so that higher orders do not run that pass again."""
    return _with_sinks(problem, saved)


@functools.partial(_from_saved.defjvp, symbolic_zeros=True)
@compat.standard_settings()
def _from_saved_jvp(backend: JvpBackend, primals: tuple, tangents: tuple) -> tuple:
    given = higher_order.nonzero(jax.tree.leaves(tangents[0]))
    leaves, tree = jax.tree.flatten(_Residuals(*primals))
    spec = _TangentSpec(backend, tree, tuple(given))
    d_results = _tangent_p.bind(*leaves, *given.values(), spec=spec)
    return _from_saved(backend, *primals), AttentionResults(*d_results)


def _tangent_types(*operands: Any, spec: _TangentSpec) -> Sequence[Any]:
    (_, results), _ = spec.split(operands)
    return results.output, results.lse


def _tangent_vmap(axis: Any, operands: Sequence, axes: Sequence, *, spec: _TangentSpec) -> tuple:
    """The mapped axis becomes the first batch axis, as in `_with_vmap_rule`."""
    if all(at is None for at in axes):
        return _tangent_p.bind(*operands, spec=spec), [None, None]
    # Broadcast to the axis's full size only the saved results and the tangents of mapped arrays.
    full = {n for n, at in enumerate(axes) if at is not None}
    full |= set(jax.tree.leaves(spec.leaf_indices().results))
    full |= {n for n, leaf in enumerate(spec.perturbed, spec.tree.num_leaves) if leaf in full}
    batched = (
        batching.bdim_at_front(x, at, axis.size if n in full else 1)
        for n, (x, at) in enumerate(zip(operands, axes, strict=True))
    )
    return _tangent_p.bind(*batched, spec=spec), [0, 0]


@functools.partial(jax.jit, static_argnames="spec")
@compat.standard_settings()
def _tangent(*operands: jax.Array, spec: _TangentSpec) -> list[jax.Array]:
    """The tangents of the output and the lse."""
    (problem, results), tangents = spec.split(operands)
    given = dict(zip(spec.perturbed, tangents, strict=True))
    d_problem, d_source = jax.tree.map(given.get, spec.leaf_indices().problem), None
    if jax.tree.leaves(d_problem.source):
        if problem.source.key.dtype != problem.query.dtype:
            raise TypeError(
                f"Keys and values of {problem.source.key.dtype} and their scales have no tangents. "
                "Pass them through lax.stop_gradient, or keep them in the query's dtype."
            )
        kvs = ((x.key, x.value) for x in (problem.source, d_problem.source))
        d_kv = (jnp.zeros_like(x) if dx is None else dx for x, dx in zip(*kvs, strict=True))
        d_source = problem.source.with_storage(*d_kv)
    output, (fully_masked, lse) = results.output, _fully_masked_and_lse(problem, results)
    saved = output, guard.guarded_lse(lse.high, fully_masked), lse.low
    inputs = JvpInputs(*saved, d_problem.query, d_source, d_problem.scoring.terms)
    sums = spec.backend.tangent(problem, inputs)
    d_output, d_lse = sums.output, sums.lse
    if d_problem.sinks is not None:
        by_sink = _times_sink_weight(problem.sinks, lse, d_problem.sinks[..., 0])
        d_output, d_lse = d_output - by_sink.mT[..., None] * output, d_lse + by_sink
    return [jnp.where(fully_masked.mT[..., None], 0, d_output).astype(output.dtype), d_lse]


def _tangent_jvp(operands: Sequence, tangents: Sequence, *, spec: _TangentSpec) -> tuple:
    count, results = spec.tree.num_leaves, _tangent_p.bind(*operands, spec=spec)
    if not higher_order.nonzero(tangents[:count]):  # The primitive is linear in its other operands.
        linear = map(ad.instantiate_zeros, tangents[count:])
        return results, _tangent_p.bind(*operands[:count], *linear, spec=spec)

    def by_chunks(*operands: jax.Array) -> list[jax.Array]:
        (problem, saved), tangents = spec.split(operands)
        by_path = dict(zip(spec.perturbed_paths(), tangents, strict=True))
        sums = higher_order.tangent(spec.backend, problem, by_path)
        pairs = (sums.output, saved.output), (sums.lse, saved.lse)
        return [jnp.broadcast_to(x, like.shape).astype(like.dtype) for x, like in pairs]

    return results, higher_order.jvp(by_chunks, operands, tangents, results)


@compat.standard_settings()
def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, spec: _TangentSpec) -> list[Any]:
    (saved, tangents), (d_output, d_lse) = spec.split(operands), cotangents
    if not saved.problem.source.is_differentiable:
        raise TypeError(
            "Attention over paged, float8 or int8 keys and values is for inference, and has no "
            "gradient. To differentiate, pass dense keys and values in the query's dtype."
        )
    leaves = list(operands[: spec.tree.num_leaves])
    for n, tangent in zip(spec.perturbed, tangents, strict=True):
        if ad.is_undefined_primal(tangent):  # A `vmap` may have mapped only the tangent.
            leaves[n] = jnp.broadcast_to(leaves[n], tangent.aval.shape)
    d_lse = None if type(d_lse) is ad.Zero else d_lse
    d_results = AttentionResults(ad.instantiate_zeros(d_output), d_lse)  # type: ignore[arg-type]
    backward = jax.jit(_backward, static_argnums=0)
    return [None] * len(leaves) + backward(spec, spec.split(leaves)[0], d_results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(
    spec: _TangentSpec, saved: _Residuals, d_results: AttentionResults
) -> list[jax.Array]:
    """The gradients of the perturbed leaves."""
    index = spec.leaf_indices().problem
    arrays = jax.tree.leaves(index.scoring.terms)
    terms = tuple(n for n, leaf in enumerate(arrays, -len(arrays)) if leaf in spec.perturbed)
    qkv = dict(query=index.query, key=index.source.key, value=index.source.value)
    unread = tuple(name for name, leaf in qkv.items() if leaf not in spec.perturbed)

    def run(vmaps: int, saved: _Residuals, d_results: AttentionResults) -> list[jax.Array]:
        (problem, results), wanted = saved, WantedGradients(terms, vmaps, unread)
        fully_masked, lse = _fully_masked_and_lse(problem, results)
        guarded_lse = guard.guarded_lse(lse.high, fully_masked)
        inputs = VjpInputs(d_results.output, results.output, guarded_lse, lse.low, d_results.lse)
        rank = guarded_lse.ndim - 2
        batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(inputs)))
        inputs = jax.tree.map(lambda x: jnp.broadcast_to(x, batch + x.shape[rank:]), inputs)
        gradients = spec.backend.backward(problem, inputs, wanted)
        by_leaf = dict(zip(*map(jax.tree.leaves, (wanted.of(index), gradients)), strict=True))
        if problem.sinks is not None and index.sinks in spec.perturbed:
            # In a fully masked row `delta()` would drop d_lse, which still reaches the sink.
            delta = dataclasses.replace(inputs, d_lse=None).delta()
            delta = delta if inputs.d_lse is None else delta - inputs.d_lse
            by_row = -_times_sink_weight(problem.sinks, lse, delta)
            shape = batch[:vmaps] + problem.sinks.shape[vmaps:-1]
            by_leaf[index.sinks] = sum_to(by_row, shape)[..., None]
        return [by_leaf[leaf] for leaf in spec.perturbed]

    return _with_vmap_rule(run)(saved, d_results)


@functools.partial(_backward.defjvp, symbolic_zeros=True)
def _backward_jvp(spec: _TangentSpec, primals: tuple, tangents: tuple) -> tuple:
    results, (leaves, tree) = _backward(spec, *primals), jax.tree.flatten(primals)

    def by_chunks(*leaves: jax.Array) -> list[jax.Array]:
        (saved, d_results), paths = jax.tree.unflatten(tree, leaves), spec.perturbed_paths()
        gradients = higher_order.backward(spec.backend, saved.problem, paths, d_results)
        return [gradients[path] for path in paths]

    return results, higher_order.jvp(by_chunks, leaves, jax.tree.leaves(tangents), results)


def _fully_masked_and_lse(problem: Problem, saved: AttentionResults) -> tuple[jax.Array, Lse]:
    """Which rows are fully masked, and each row's lse including any sink."""
    lse, sinks = Lse(softmax.from_finite_lse(saved.lse), saved.precise_lse.low), problem.sinks
    return guard.is_fully_masked(lse.high), lse if sinks is None else lse.with_sink(sinks[..., 0])


def _times_sink_weight(sinks: Any, lse: Lse, x: jax.Array) -> jax.Array:
    sink = sinks[..., 0]
    return jnp.where(guard.is_fully_masked(sink) | (x == 0), 0, lse.weights(sink) * x)


_tangent_p = Primitive("maskattn_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_abstract_eval(_tangent_types)
_tangent_p.def_impl(_tangent)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_tangent))
compat.lower_with_devices(_tangent_p)
ad.primitive_jvps[_tangent_p] = _tangent_jvp
ad.primitive_transposes[_tangent_p] = _tangent_transpose
batching.fancy_primitive_batchers[_tangent_p] = _tangent_vmap
