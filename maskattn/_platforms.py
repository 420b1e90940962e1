"""Backends that depend on where a program runs, which is known only when it is lowered."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from maskattn import _checks
from maskattn._problem import Backend, Cotangent, Gradients, Problem


@dataclasses.dataclass(frozen=True)
class CudaOr:
    cuda: Backend
    other: Backend

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return lax.platform_dependent(problem, cuda=self.cuda.forward, default=self.other.forward)

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        cuda, other = (
            functools.partial(x.backward, wanted=wanted) for x in (self.cuda, self.other)
        )
        return lax.platform_dependent(problem, cotangent, cuda=cuda, default=other)


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Traces like any backend, and raises `ValueError(message)` if it is lowered."""

    message: str

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        query = _refuse_p.bind(problem.query, message=self.message)
        rows = query[..., :1].repeat(problem.value.shape[3], axis=3)
        return rows, query[..., 0].swapaxes(1, 2).astype(problem.score_dtype)

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        query = _refuse_p.bind(problem.query, message=self.message)
        scoring = {name: getattr(problem.scoring, name) for name in wanted}
        return Gradients(query, problem.key, problem.value, scoring)


@dataclasses.dataclass(frozen=True)
class WarnsOnCuda:
    """Runs `backend`, and warns with `message` if it is lowered for an NVIDIA GPU."""

    backend: Backend
    message: str

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        query = _warn_p.bind(problem.query, message=self.message)
        return self.backend.forward(dataclasses.replace(problem, query=query))

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        return self.backend.backward(problem, cotangent, wanted)


def _warn(_: Any, x: Any, *, message: str) -> list[Any]:
    _checks.warn(message)
    return [x]


# The identity, and no instruction.
_warn_p = Primitive("maskattn_warn_on_cuda")
_warn_p.def_abstract_eval(lambda x, message: x)
_warn_p.def_impl(lambda x, message: x)
mlir.register_lowering(_warn_p, lambda _, x, message: [x])
mlir.register_lowering(_warn_p, _warn, platform="cuda")


def _refuse(*_: Any, message: str) -> NoReturn:
    raise ValueError(message)


_refuse_p = Primitive("maskattn_refuse")
_refuse_p.def_abstract_eval(lambda x, message: x)
_refuse_p.def_impl(_refuse)
mlir.register_lowering(_refuse_p, _refuse)
