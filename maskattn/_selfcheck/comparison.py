"""Runs a call on the kernels and on the reference, and compares the results row by row."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maskattn._firstuse.check_cache import CheckOutcome
from maskattn._firstuse.gate import Launching
from maskattn._processes import jobs
from maskattn.pallas import kinds

type Outputs = dict[str, Any]
type Events = Iterator[Launching | CheckOutcome]

# Rounding the weights and the result to bfloat16 costs about a quarter of this.
_TOLERANCE = 2.0**-6
_FLOAT32_TOLERANCE = 2.0**-11  # One rounding to TF32. Plain bfloat16 is several times that.


class WrongResultError(Exception):
    """A kernel ran, and its result differs from the reference's."""


class CheckCase(NamedTuple):
    """A call whose inputs hold NaN wherever the contract says that it changes nothing.

    `run(implementation, data, *arrays)` gives results `[B, token, head, feature]`. A 1-D
    result, such as a bias's flattened gradient, counts as one row.
    """

    run: Callable[..., Outputs]
    data: Any  # Masks and side inputs. They are arguments, so that XLA cannot fold the schedule.
    arrays: tuple[np.ndarray, ...]  # In the dtype that is checked.
    masked_rows: np.ndarray  # `[B, query]`: the fully masked rows, whose results must be 0.
    run_reference: Callable[..., Outputs] | None = None  # Replaces `run` for the reference.
    repeats: int = 1  # How many runs must give the same bits.
    masked_keys: np.ndarray | None = None  # `[B, key]`: keys whose dK and dV must be 0.

    @property
    def tolerance(self) -> float:
        is_float32 = any(x.dtype == np.float32 for x in self.arrays)
        return _FLOAT32_TOLERANCE if is_float32 else _TOLERANCE


class TracedCase(NamedTuple):
    """A case that has been traced for one implementation."""

    case: CheckCase
    run: Callable[..., Outputs]
    kinds: tuple[kinds.KernelKind, ...]  # Those traced now, so none that `jit` had cached.

    @staticmethod
    def of(case: CheckCase, implementation: Any) -> "TracedCase":
        run = jax.jit(functools.partial(case.run, implementation))
        with kinds.recording() as found:
            run.trace(case.data, *case.arrays)
        return TracedCase(case, run, tuple(dict.fromkeys(found)))

    def reference(self) -> Outputs:
        """In float32 on the CPU, so that it needs neither a working GPU nor any of its memory."""
        case = self.case
        clean = [np.nan_to_num(x.astype(np.float32)) for x in case.arrays]
        run = jax.jit(functools.partial(case.run_reference or case.run, "reference"))
        with on_cpu():
            return jax.device_get(run(case.data, *clean))

    def largest_error(self, wanted: Outputs) -> float:
        """The largest relative error of any row. Raises `WrongResultError` if it is too large."""
        case = self.case
        runs = (self.run(case.data, *case.arrays) for _ in range(case.repeats))
        got, *others = map(jax.device_get, runs)
        with jobs.without_hang_limit():
            worst = max(_row_error(name, got, wanted, case) for name in wanted)
        for name, x in got.items():
            if any(other[name].tobytes() != x.tobytes() for other in others):
                raise WrongResultError(f"{name} differs from run to run")
        return worst


def compare(cases: Iterable[TracedCase]) -> Events:
    """A check's job: announces the kernels of each case, and ends with one outcome for all."""
    worst = allowed = 0.0
    for traced in cases:
        wanted, allowed = traced.reference(), traced.case.tolerance
        yield Launching(traced.kinds)
        try:
            worst = max(worst, traced.largest_error(wanted))
        except WrongResultError as fault:
            yield CheckOutcome("WRONG", str(fault))
            return
    yield CheckOutcome("ok", f"largest row error {_percent(worst)}, of {_percent(allowed)} allowed")


@contextlib.contextmanager
def on_cpu() -> Iterator[None]:
    with jobs.without_hang_limit(), jax.default_device(jax.devices("cpu")[0]):
        yield


def with_lse(output: jax.Array, lse: jax.Array) -> Outputs:
    # exp turns a fully masked row's -inf into 0, and lse's absolute error into a relative one.
    return {"output": output, "exp(lse)": jnp.exp(lse)[..., None]}


def normals(seed: int, dtype: Any, masked: np.ndarray, *shapes: tuple[int, int]) -> list[Any]:
    """A random array for each `(heads, head_size)`, with NaN in the `[B, token]` of `masked`."""
    rng = np.random.default_rng(seed)
    drawn = (rng.standard_normal((*masked.shape, *shape), np.float32) for shape in shapes)
    return [np.where(masked[..., None, None], np.nan, x).astype(dtype) for x in drawn]


def _row_error(name: str, results: Outputs, reference: Outputs, case: CheckCase) -> float:
    got, wanted = (np.asarray(x[name], np.float64) for x in (results, reference))
    is_by_key = name in ("dK", "dV") and case.masked_keys is not None
    masked: Any = case.masked_keys if is_by_key else case.masked_rows
    if got.ndim == 1:
        got, wanted, masked = got[None], wanted[None], np.zeros(1, bool)
    if not np.isfinite(got).all():
        raise WrongResultError(f"{name} is not finite")
    if got[masked].any():
        raise WrongResultError(f"{name} is not 0 in a fully masked row")
    # A row whose terms cancel keeps their rounding errors, so no norm counts as below the mean.
    # dQ's terms are as large as the row's output, and cancel fully if the row sees one key.
    norms = np.linalg.norm(wanted, axis=-1)
    norms = np.maximum(norms, norms[~masked].mean())
    if name == "dQ":
        norms = np.maximum(norms, np.linalg.norm(reference["output"], axis=-1))
    errors = np.linalg.norm(got - wanted, axis=-1) / norms
    if not errors.max() <= case.tolerance:
        where = [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]
        raise WrongResultError(f"{name} is off by {_percent(errors.max())} at {where}")
    return float(errors.max())


def _percent(fraction: float) -> str:
    return f"{100 * fraction:.3g}%"
