"""Lets a forward or backward pass use the kernels only once a check on this GPU has cleared them.

`CheckedBackend` is the innermost backend, so it sees one device's problem, after `vmap`, sharding
and ring attention. It acts at trace time. The check runs in a child process, which contains any
crash or hang, and leaves the caller's trace and CUDA context alone.
"""

import dataclasses
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from maskattn._base import checks
from maskattn._firstuse.check_cache import NOT_RUN, CheckCache, CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._problem.backend import Backend, Gradients, VjpInputs, WantedGradients
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._processes import jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn.pallas.kinds import KernelKind, recording

TIMEOUT_S = 300.0
HANG_S = 20.0  # Without a result, and while not compiling.

_JOB = "maskattn._selfcheck.synthetic:check"  # Loaded late: its module imports this one.
_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory", "MemoryError"
_ENDED_FROM_OUTSIDE = "Killed", "Terminated", "Interrupt", "Hangup"

_lock = threading.Lock()
_outcomes: dict[tuple[GpuIdentity, KernelKind], CheckOutcome] = {}  # In case the disk is read-only.
_reported: list[tuple[GpuIdentity, PassSignature, CheckOutcome]] = []  # Faults already warned of.


class Launching(NamedTuple):
    """What a check's job yields just before it compiles and runs these kernels."""

    kinds: tuple[KernelKind, ...]


@dataclasses.dataclass(frozen=True)
class CheckedBackend:
    """Runs each pass on `kernels` if their check succeeds, and otherwise on `fallback`."""

    kernels: Backend
    fallback: Backend
    gpu: GpuIdentity

    def forward(self, problem: Problem) -> AttentionResults:
        return self._run(lambda backend, *xs: backend.forward(*xs), problem)

    def backward(self, problem: Problem, inputs: VjpInputs, wanted: WantedGradients) -> Gradients:
        return self._run(lambda backend, *xs: backend.backward(*xs, wanted), problem, inputs)

    def _run[T](self, run_pass: Callable[..., T], problem: Problem, *rest: Any) -> T:
        # One trace tells which kernels the pass launches, and `jit` reuses it for the call.
        on_kernels = jax.jit(lambda *args: run_pass(self.kernels, *args), inline=True)
        with recording() as kinds:
            on_kernels.trace(problem, *rest)
        if may_run(self.gpu, PassSignature.of(problem, tuple(dict.fromkeys(kinds)))):
            return on_kernels(problem, *rest)
        return run_pass(self.fallback, problem, *rest)


def may_run(gpu: GpuIdentity, signature: PassSignature) -> bool:
    """Whether these kernels may run. Checks them if that is due, and warns once of a fault."""
    outcome = _cached(gpu, signature.kinds)
    if outcome is not None and not outcome.is_fault:
        return True
    with _lock:
        outcome = known_outcome(gpu, signature) or _check_once(gpu, signature)
        if outcome.is_fault and _related_fault(gpu, signature) is None:
            _report(gpu, signature, outcome)
        return not outcome.is_fault


def known_outcome(gpu: GpuIdentity, signature: PassSignature) -> CheckOutcome | None:
    """None if a check is still due. It never starts one."""
    return _cached(gpu, signature.kinds) or _related_fault(gpu, signature)


def _cached(gpu: GpuIdentity, kinds: Iterable[KernelKind]) -> CheckOutcome | None:
    """The first fault among the kernels; else None if any is unchecked; else an "ok"."""
    found = [_outcomes.get((gpu, kind)) or CheckCache(gpu).read(kind) for kind in kinds]
    faults = [outcome for outcome in found if outcome and outcome.is_fault]
    return faults[0] if faults else None if None in found else found[0]


def _related_fault(gpu: GpuIdentity, signature: PassSignature) -> CheckOutcome | None:
    """A reported fault that makes a further check, and a further warning, pointless.

    Another variant of a kernel that hung is likely to hang too, and the check of a backward pass
    runs the forward pass.
    """
    inputs = lambda x: (x.dtype, x.stored_dtype, x.head_sizes, x.page_size)
    for other_gpu, other, outcome in _reported:
        is_related = signature.backward or other.kinds[0].name == signature.kinds[0].name
        if other_gpu == gpu and inputs(other) == inputs(signature) and is_related:
            return outcome
    return None


def _check_once(gpu: GpuIdentity, signature: PassSignature) -> CheckOutcome:
    """Of processes that start together, one checks, and the others read its outcome."""
    cache = CheckCache(gpu)
    say = lambda line: print(f"maskattn: {line}", file=sys.stderr, flush=True)
    with cache.locked(lambda: say(f"waiting for another process to check the {signature}")):
        if outcome := _cached(gpu, signature.kinds):
            return outcome
        say(f"checking the {signature} on the {gpu.name}. This happens once.")
        try:
            events = jobs.run({0: job(gpu, signature)}, limits(gpu), environment=gpu.environment())
            outcome = outcome_to_cache([event for _, event in events])
        except OSError as error:
            outcome = CheckOutcome(NOT_RUN, f"its process could not be started: {error}")
        for kind in signature.kinds:
            # A kernel that has passed before stays passed: the fault is another kernel's.
            if not (outcome.is_fault and _cached(gpu, [kind])):
                _outcomes[gpu, kind] = outcome
                cache.write(kind, outcome, signature)
    return outcome


def limits(gpu: GpuIdentity) -> TimeLimits:
    """The interpreter gets no hang limit: it is slow, and detects deadlocks by itself."""
    return TimeLimits(TIMEOUT_S, None if gpu.is_interpreted else HANG_S)


def job(gpu: GpuIdentity, signature: PassSignature) -> jobs.Job[Launching | CheckOutcome]:
    return functools.partial(pkgutil.resolve_name(_JOB), gpu, signature)


def outcome_of(events: list[Any]) -> CheckOutcome:
    """From a job's results and its `JobExit`. Success needs both an "ok" and a clean exit."""
    *results, end = events
    answers = [x for x in results if isinstance(x, CheckOutcome)]
    if answers and (end.verdict == "done" or answers[-1].is_fault):
        return answers[-1]
    return CheckOutcome("ERROR" if end.verdict == "done" else end.verdict, end.detail, end.log)


def outcome_to_cache(events: list[Any]) -> CheckOutcome:
    """`outcome_of`, but `NOT_RUN` for a fault of the environment rather than of the kernel."""
    outcome = outcome_of(events)
    has_launched = any(isinstance(x, Launching) for x in events)
    is_unrelated = any(x in outcome.detail for x in (*_OUT_OF_MEMORY, *_ENDED_FROM_OUTSIDE))
    if outcome.is_fault and (is_unrelated or not has_launched):
        return outcome._replace(verdict=NOT_RUN)
    return outcome


def describe_fault(outcome: CheckOutcome) -> str:
    """Completes a sentence that starts with a kernel's name."""
    if outcome.verdict == NOT_RUN:
        return f"could not be checked ({outcome.detail})"
    return f"failed its check ({outcome.verdict}: {outcome.detail})"


def _report(gpu: GpuIdentity, signature: PassSignature, outcome: CheckOutcome) -> None:
    what = f"on the {gpu.name}, the {signature} {describe_fault(outcome)}"
    how = "Run `python -m maskattn.selfcheck` to check again, and put its output in a bug report."
    if jax.process_count() > 1:
        raise RuntimeError(
            f"maskattn cannot use its kernels: {what}. All processes of a program must run the "
            f"same code, so set MASKATTN_IMPLEMENTATION=xla in each. {how}"
        )
    checks.warn(f'maskattn falls back to the slower "xla" implementation: {what}. {how}')
    _reported.append((gpu, signature, outcome))
