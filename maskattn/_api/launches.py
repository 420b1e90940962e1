"""Which kernels a call would launch, found by tracing it."""

import dataclasses

import jax

from maskattn._firstuse.signature import PassSignature
from maskattn._problem.problem import Backend, Problem
from maskattn._transforms import autodiff
from maskattn.pallas import kinds


class _Uncached:
    """A backend that equals no other, so that `jit` traces its kernels again."""

    def __init__(self, backend: Backend) -> None:
        self.forward, self.backward = backend.forward, backend.backward


def signatures(kernels: Backend, problem: Problem) -> list[PassSignature]:
    """That of the forward pass, and that of the backward pass for dQ, dK and dV."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
        source = problem.source.with_storage(key, value)
        moved = dataclasses.replace(problem, query=query, source=source)
        return autodiff.attend(backend, moved).output  # type: ignore[arg-type]

    def both_passes(*arrays: jax.Array) -> object:
        output, backward = jax.vjp(attend, *arrays)
        return backward(output)

    backend = _Uncached(kernels)
    with kinds.recording() as found:
        jax.eval_shape(both_passes, problem.query, problem.source.key, problem.source.value)
    launched = dict.fromkeys(found)
    passes = (tuple(x for x in launched if x.is_backward == backward) for backward in (False, True))
    return [PassSignature.of(problem, of_pass) for of_pass in passes]
