"""Runs a call on the kernels and on the reference, and compares the results row by row."""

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

# Rounding the weights and the result to bfloat16 costs about a quarter of this.
_TOLERANCE = 2.0**-6
_FLOAT32_TOLERANCE = 2.0**-11  # One rounding to TF32. Plain bfloat16 is several times that.
_BY_KEY = "dK", "dV"


class WrongResultError(Exception):
    """A kernel ran, and gave something else than the reference."""


class CheckCase(NamedTuple):
    """A call whose inputs hold NaN wherever the contract says that it changes nothing.

    `run(implementation, data, *arrays)` gives results `[B, token, head, feature]`. A result of one
    axis, such as a bias's flattened gradient, counts as one row.
    """

    run: Callable[..., Outputs]
    data: Any  # Masks and the like. As constants, they would let the compiler build the schedule.
    arrays: tuple[np.ndarray, ...]  # In the dtype that is checked.
    empty: np.ndarray  # `[B, query]`: where every result must be exactly 0.
    dense: Callable[..., Outputs] | None = None  # The reference's `run`, where that has a cache.
    repeats: int = 1  # How many runs must give the same bits.
    unseen: np.ndarray | None = None  # `[B, key]`: `empty` for dK and dV, if that differs.

    @property
    def tolerance(self) -> float:
        is_float32 = any(x.dtype == np.float32 for x in self.arrays)
        return _FLOAT32_TOLERANCE if is_float32 else _TOLERANCE


class TracedCase(NamedTuple):
    """A case that has been traced for one implementation."""

    case: CheckCase
    run: Callable[..., Outputs]
    kinds: tuple[kinds.KernelKind, ...]  # Without those that this process had traced before.

    @staticmethod
    def of(case: CheckCase, implementation: Any) -> "TracedCase":
        run = jax.jit(functools.partial(case.run, implementation))
        with kinds.recording() as found:
            run.trace(case.data, *case.arrays)
        return TracedCase(case, run, tuple(dict.fromkeys(found)))

    def reference(self) -> Outputs:
        """In float32 on the CPU, so that it needs neither a sound GPU nor any of its memory."""
        case = self.case
        clean = [np.nan_to_num(x.astype(np.float32)) for x in case.arrays]
        run = jax.jit(functools.partial(case.dense or case.run, "reference"))
        with jobs.without_hang_limit(), jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(run(case.data, *clean))

    def error(self, wanted: Outputs) -> float:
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


def compare(trials: Iterable[TracedCase]) -> Iterator[Launching | CheckOutcome]:
    """A check's job: announces the kernels of each trial, and ends with one outcome for all."""
    worst = allowed = 0.0
    for trial in trials:
        wanted, allowed = trial.reference(), trial.case.tolerance
        yield Launching(trial.kinds)
        try:
            worst = max(worst, trial.error(wanted))
        except WrongResultError as fault:
            yield CheckOutcome("WRONG", str(fault))
            return
    yield CheckOutcome(
        "ok", f"largest error of a row {_percent(worst)}, of {_percent(allowed)} allowed"
    )


def with_lse(output: jax.Array, lse: jax.Array) -> Outputs:
    # An empty row's -inf becomes 0, and an absolute error a relative one.
    return {"output": output, "exp(lse)": jnp.exp(lse)[..., None]}


def normals(
    seed: int, dtype: jax.typing.DTypeLike, hidden: np.ndarray, *shapes: tuple[int, int]
) -> list[np.ndarray]:
    """An array for each `(heads, head_size)`, with NaN in the tokens that are `hidden`."""
    rng = np.random.default_rng(seed)
    drawn = (rng.standard_normal((*hidden.shape, *shape), np.float32) for shape in shapes)
    return [np.where(hidden[..., None, None], np.nan, x).astype(dtype) for x in drawn]


def _row_error(name: str, results: Outputs, reference: Outputs, case: CheckCase) -> float:
    got, wanted = (np.asarray(x[name], np.float64) for x in (results, reference))
    empty = case.unseen if name in _BY_KEY and case.unseen is not None else case.empty
    if got.ndim == 1:
        got, wanted, empty = got[None], wanted[None], np.zeros(1, bool)
    if not np.isfinite(got).all():
        raise WrongResultError(f"{name} is not finite")
    if got[empty].any():
        raise WrongResultError(f"{name} is not 0 in an empty row")
    # A row whose terms cancel still has their rounding errors, so none counts as smaller than the
    # mean. Those of dQ are as large as the row's output, and cancel fully if it sees one key.
    sizes = np.linalg.norm(wanted, axis=-1)
    sizes = np.maximum(sizes, sizes[~empty].mean())
    if name == "dQ":
        sizes = np.maximum(sizes, np.linalg.norm(reference["output"], axis=-1))
    errors = np.linalg.norm(got - wanted, axis=-1) / sizes
    if not errors.max() <= case.tolerance:
        where = [int(i) for i in np.unravel_index(errors.argmax(), errors.shape)]
        raise WrongResultError(f"{name} is off by {_percent(errors.max())} at {where}")
    return float(errors.max())


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
