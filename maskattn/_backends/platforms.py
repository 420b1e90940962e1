"""Backends that depend on where a program runs, which is known only when it is lowered."""

import dataclasses
import functools

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from maskattn._base import checks
from maskattn._problem.backend import Backend, Gradients, VjpInputs, WantedGradients
from maskattn._problem.problem import AttentionResults, Problem


@dataclasses.dataclass(frozen=True)
class ByPlatform:
    cuda: Backend
    other: Backend

    def forward(self, problem: Problem) -> AttentionResults:
        return lax.platform_dependent(problem, cuda=self.cuda.forward, default=self.other.forward)

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        cuda = functools.partial(self.cuda.backward, wanted=wanted)
        other = functools.partial(self.other.backward, wanted=wanted)
        return lax.platform_dependent(problem, inputs, cuda=cuda, default=other)


@dataclasses.dataclass(frozen=True)
class Unavailable:
    """Traces like any backend, and raises `ValueError(message)` if it is lowered."""

    message: str

    def forward(self, problem: Problem) -> AttentionResults:
        return self._placeholders(problem, problem.result_types())

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        return self._placeholders(problem, wanted.types(problem, inputs.batch))

    def _placeholders[T](self, problem: Problem, types: T) -> T:
        refused = _refuse_p.bind(problem.query, message=self.message).sum()
        return jax.tree.map(lambda x: lax.full(x.shape, refused, x.dtype), types)


@dataclasses.dataclass(frozen=True)
class WarnsOnCuda:
    """Runs `backend`, and warns with `message` if it is lowered for an NVIDIA GPU."""

    backend: Backend
    message: str

    def forward(self, problem: Problem) -> AttentionResults:
        query = _warn_p.bind(problem.query, message=self.message)
        return self.backend.forward(dataclasses.replace(problem, query=query))

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        return self.backend.backward(problem, inputs, wanted)


def _warn(_: object, x: object, *, message: str) -> list[object]:
    checks.warn(message)
    return [x]


def _refuse(*_: object, message: str) -> list[object]:
    raise ValueError(message)


# Both trace as the identity. They exist to warn or raise when they are lowered.
_warn_p, _refuse_p = Primitive("maskattn_warn_on_cuda"), Primitive("maskattn_refuse")
_warn_p.def_abstract_eval(lambda x, message: x)
_warn_p.def_impl(lambda x, message: x)
mlir.register_lowering(_warn_p, lambda _, x, message: [x])
mlir.register_lowering(_warn_p, _warn, platform="cuda")  # type: ignore[arg-type]
_refuse_p.def_abstract_eval(lambda x, message: x)
_refuse_p.def_impl(_refuse)
mlir.register_lowering(_refuse_p, _refuse)  # type: ignore[arg-type]
