"""`vmap` over a backend: the mapped axis joins the batch axis, so one launch does it all."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from maskattn._problem import Backend, Cotangent, Gradients, Problem


@dataclasses.dataclass(frozen=True)
class Batched:
    """Gives a backend a `vmap` rule."""

    backend: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        run = jax.custom_batching.custom_vmap(self.backend.forward)

        @run.def_vmap
        def _(size: int, mapped: Any, problem: Problem) -> Any:
            if size == 0:
                return no_results(self.backend.forward, mapped, problem)
            return _unfold(self.forward(_fold_problem(problem, mapped[0], size)), size)

        return run(problem)

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        run = jax.custom_batching.custom_vmap(lambda p, c: self.backend.backward(p, c, wanted))

        @run.def_vmap
        def _(size: int, mapped: Any, problem: Problem, cotangent: Cotangent) -> Any:
            if size == 0:
                return no_results(run.fun, mapped, problem, cotangent)
            problem = _fold_problem(problem, mapped[0], size, wanted)
            cotangent = jax.tree.map(lambda x, m: _fold(x, m, size), cotangent, mapped[1])
            return _unfold(self.backward(problem, cotangent, wanted), size)

        return run(problem, cotangent)


def no_results(fn: Any, mapped: Any, *args: Any) -> tuple[Any, Any]:
    """What `fn` gives when it is mapped over an axis of size 0."""
    member = lambda x, m: jax.ShapeDtypeStruct(x.shape[1:] if m else x.shape, x.dtype)
    shapes = jax.eval_shape(fn, *jax.tree.map(member, args, tuple(mapped)))
    results = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), shapes)
    return results, jax.tree.map(lambda _: True, results)


def _fold(x: jax.Array, mapped: bool, size: int) -> jax.Array:
    x = x if mapped else jnp.broadcast_to(x, (size, *x.shape))
    return x.reshape(size * x.shape[1], *x.shape[2:])


def _unfold(results: Any, size: int) -> tuple[Any, Any]:
    results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
    return results, jax.tree.map(lambda _: True, results)


def _fold_problem(
    problem: Problem, mapped: Any, size: int, wanted: frozenset[str] = frozenset()
) -> Problem:
    """An unmapped operand that the whole batch shares stays shared, unless it needs a gradient."""

    def operand(x: jax.Array, is_mapped: bool) -> jax.Array:
        return x if not is_mapped and x.shape[0] == 1 else _fold(x, is_mapped, size)

    def spread(x: jax.Array) -> jax.Array:
        return x if x.shape[0] == 1 else jnp.repeat(x, query.shape[0] // x.shape[0], axis=0)

    def whole(owner: Any, flags: Any, *names: str) -> dict[str, jax.Array]:
        return {name: _fold(getattr(owner, name), getattr(flags, name), size) for name in names}

    folded = jax.tree.map(operand, problem, mapped)
    query = _fold(problem.query, mapped.query, size)
    arrays = whole(problem, mapped, "key", "value")
    if problem.page_table is not None:
        table = _fold(problem.page_table, mapped.page_table, size)
        if mapped.key or mapped.value:  # The pools lie end to end.
            pool = jnp.arange(len(table), dtype=table.dtype) // (len(table) // size)
            table += pool[:, None] * (len(arrays["key"]) // size)
        else:
            arrays = {"key": problem.key, "value": problem.value}
        arrays["page_table"] = table
    return dataclasses.replace(
        folded,
        query=query,
        pattern=jax.tree.map(spread, folded.pattern),  # Its operands are combined with each other.
        scoring=dataclasses.replace(
            folded.scoring, **whole(problem.scoring, mapped.scoring, *wanted)
        ),
        **arrays,
    )
