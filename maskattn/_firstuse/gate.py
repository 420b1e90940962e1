"""Lets a pass run on the kernels only once they have passed a check on this card.

The gate is the innermost backend, so it sees the problem that one device really runs, after `vmap`,
sharding and the ring. It acts while JAX traces. The check itself runs in a new process, which
takes any crash or hang with it, and leaves the caller's trace and CUDA context alone.
"""

from __future__ import annotations

import dataclasses
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from maskattn._base import checks
from maskattn._firstuse.check_cache import NOT_RUN, CheckCache, CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._problem.problem import (
    AttentionResults,
    Backend,
    Gradients,
    Problem,
    VjpInputs,
    WantedGradients,
)
from maskattn._processes import jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn.pallas import kinds as kernel_kinds
from maskattn.pallas.kinds import KernelKind

TIMEOUT_S = 300.0
HANG_S = 20.0

# By name, since only the child process imports it: it makes its calls through the public API.
_JOB = "maskattn._selfcheck.synthetic:check"
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory", "MemoryError"
_ENDED_FROM_OUTSIDE = "Killed", "Terminated", "Interrupt", "Hangup"

_lock = threading.Lock()
_outcomes: dict[
    tuple[GpuIdentity, KernelKind], CheckOutcome
] = {}  # Of this process, which may have no folder.
_reported: list[
    tuple[GpuIdentity, PassSignature, CheckOutcome]
] = []  # The faults that it has warned of.


class Launching(NamedTuple):
    """What a check's job yields just before it compiles and runs these kernels."""

    kinds: tuple[KernelKind, ...]


@dataclasses.dataclass(frozen=True)
class CheckedBackend:
    """Runs each pass on `kernels` if they pass their check, and otherwise on `fallback`."""

    kernels: Backend
    fallback: Backend
    card: GpuIdentity

    def forward(self, problem: Problem) -> AttentionResults:
        return self._run(lambda backend: backend.forward, problem)

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        of = lambda backend: functools.partial(backend.backward, wanted=wanted)
        return self._run(of, problem, cotangent)

    def _run[T](self, of: Callable[[Backend], Callable[..., T]], problem: Problem, *rest: Any) -> T:
        # One trace tells which kernels the pass launches, and then serves the call from the cache.
        on_kernels = jax.jit(lambda *args: of(self.kernels)(*args), inline=True)
        with kernel_kinds.recording() as kinds:
            on_kernels.trace(problem, *rest)
        is_sound = passes(self.card, PassSignature.of(problem, tuple(dict.fromkeys(kinds))))
        return (on_kernels if is_sound else of(self.fallback))(problem, *rest)


def passes(card: GpuIdentity, signature: PassSignature) -> bool:
    """Whether the signature's kernels may run, after a check if one is due. Warns once."""
    outcome = _stored(card, signature.kinds)
    if outcome is not None and not outcome.is_fault:
        return True
    with _lock:
        outcome = known_outcome(card, signature) or _check_once(card, signature)
        if outcome.is_fault and _reported_fault(card, signature) is None:
            _report(card, signature, outcome)
        return not outcome.is_fault


def known_outcome(card: GpuIdentity, signature: PassSignature) -> CheckOutcome | None:
    """The outcome for the signature's kernels, or None if a check is still due. It starts none."""
    return _stored(card, signature.kinds) or _reported_fault(card, signature)


def _stored(card: GpuIdentity, kinds: Iterable[KernelKind]) -> CheckOutcome | None:
    found: list[CheckOutcome | None] = []
    for kind in kinds:
        stored = _outcomes.get((card, kind))
        if stored is None and (stored := CheckCache(card).read(kind)) and stored.verdict == NOT_RUN:
            stored = None  # Another process could not start the check. This one tries again.
        found.append(stored)
    faults = [outcome for outcome in found if outcome and outcome.is_fault]
    return faults[0] if faults else None if None in found else found[0]


def _reported_fault(card: GpuIdentity, signature: PassSignature) -> CheckOutcome | None:
    """An earlier fault that makes a further check, and a further warning, pointless.

    Another variant of a kernel that hung is likely to hang too, and the check of a backward pass
    runs the forward pass.
    """
    inputs = lambda x: (x.dtype, x.stored_dtype, x.head_sizes, x.page_size)
    for where, other, outcome in _reported:
        is_related = signature.backward or other.kinds[0].name == signature.kinds[0].name
        if where == card and inputs(other) == inputs(signature) and is_related:
            return outcome
    return None


def _check_once(card: GpuIdentity, signature: PassSignature) -> CheckOutcome:
    """Of processes that start together, one checks, and the others read its outcome."""
    record = CheckCache(card)
    with record.locked(lambda: _say(f"waiting for another process to check the {signature}")):
        if outcome := _stored(card, signature.kinds):
            return outcome
        _say(f"checking the {signature} on the {card.name}. This happens once.")
        outcome = _check(card, signature)
        for kind in signature.kinds:
            # A kernel that has passed before stays passed: the fault is that of another.
            if not (outcome.is_fault and _stored(card, [kind])):
                _outcomes[card, kind] = outcome
                record.write(kind, outcome, signature)
    return outcome


def _check(card: GpuIdentity, signature: PassSignature) -> CheckOutcome:
    work = {0: job(card, signature)}
    try:
        events = [x for _, x in jobs.run(work, limits(card), environment=card.environment())]
    except OSError as error:
        return CheckOutcome(NOT_RUN, f"its process could not be started: {error}")
    return outcome_to_cache(events)


def limits(card: GpuIdentity) -> TimeLimits:
    """The interpreter takes long over a sound kernel, and reports a deadlock by itself."""
    return TimeLimits(TIMEOUT_S, None if card.is_interpreted else HANG_S)


def job(card: GpuIdentity, signature: PassSignature) -> jobs.Job[Launching | CheckOutcome]:
    return functools.partial(_call_by_name, _JOB, card, signature)


def _call_by_name(name: str, *args: Any) -> Iterator[Any]:
    return pkgutil.resolve_name(name)(*args)


def outcome_of(events: list[Any]) -> CheckOutcome:
    """From all that a check's job gave. A pass takes both an answer and a clean exit."""
    *given, end = events
    answers = [x for x in given if isinstance(x, CheckOutcome)]
    if answers and (end.verdict == "done" or answers[-1].is_fault):
        return answers[-1]
    return CheckOutcome("ERROR" if end.verdict == "done" else end.verdict, end.detail, end.log)


def outcome_to_cache(events: list[Any]) -> CheckOutcome:
    """`outcome_of`, but a fault that the next process may not meet is not held against a kernel."""
    outcome = outcome_of(events)
    has_launched = any(isinstance(x, Launching) for x in events)
    is_unrelated = any(x in outcome.detail for x in (*_OUT_OF_MEMORY, *_ENDED_FROM_OUTSIDE))
    if outcome.is_fault and (is_unrelated or not has_launched):
        return outcome._replace(verdict=NOT_RUN)
    return outcome


def describe_fault(outcome: CheckOutcome) -> str:
    """A fault, as the end of a sentence about a kernel."""
    if outcome.verdict == NOT_RUN:
        return f"could not be checked ({outcome.detail})"
    return f"failed its check ({outcome.verdict}: {outcome.detail})"


def _report(card: GpuIdentity, signature: PassSignature, outcome: CheckOutcome) -> None:
    what = f"on the {card.name}, the {signature} {describe_fault(outcome)}"
    how = (
        "Run `python -m maskattn.selfcheck`, which checks it again, and paste the output into a "
        "bug report."
    )
    if jax.process_count() > 1:
        raise RuntimeError(
            f"maskattn cannot use its kernels: {what}. All processes of a program must run the "
            f"same code, so set MASKATTN_IMPLEMENTATION=xla in each. {how}"
        )
    checks.warn(f'maskattn falls back to the slower "xla" implementation: {what}. {how}')
    _reported.append((card, signature, outcome))


def _say(line: str) -> None:
    print(f"maskattn: {line}", file=sys.stderr, flush=True)
