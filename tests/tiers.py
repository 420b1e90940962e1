"""How a conformance test, or a case of its table, says in which tier each implementation runs it.

Any other test just carries the mark `long` or `slow`, or neither.
"""

import dataclasses
import functools

import pytest
from absl.testing import parameterized

KERNELS = "sm90 reproducible tma cp_async"  # The `tcgen05` kernels go by the first two.
ALL = f"reference xla {KERNELS}"


@dataclasses.dataclass(frozen=True)
class Tiers:
    """The fields name implementations out of `ALL`. One that is neither quick nor slow is long.

    It also serves as a decorator, directly above the test.

    Attributes:
      quick: Run by `make test`.
      slow: Left out of CI and of `make test-gpu`.
      lower_bound: Also run on the oldest JAX.
      slow_on_gpu: Left out of `make test-gpu`, which has only minutes.
      spot_check: Run by `make test-gpu` even on a card whose first choice is other kernels.
      headline: Go first in `make test-gpu`.
    """

    quick: str = "xla"
    slow: str = "reproducible"
    lower_bound: str = ""
    slow_on_gpu: str = ""
    spot_check: str = ""
    headline: str = ""

    def __post_init__(self):
        if unknown := set(" ".join(dataclasses.astuple(self)).split()) - set(ALL.split()):
            raise ValueError(f"Tiers take names out of {ALL!r}, got {unknown}.")

    def __call__(self, test):
        test.tiers = self
        return test

    def marks(self, name, on_gpu, is_first_choice):
        has = lambda names: name in names.split()
        has_time = not has(self.slow_on_gpu) and (is_first_choice or has(self.spot_check))
        if has(self.slow) or (on_gpu and not has_time):
            return ["slow"]
        found = dict(
            long=not has(self.quick), lower_bound=has(self.lower_bound), headline=has(self.headline)
        )
        return [mark for mark, applies in found.items() if applies]


USUAL = Tiers()
SLOW = Tiers(slow=ALL)


def each(table, tiers_of):
    """A test for each case of `table`, in the tiers that `tiers_of(case)` gives."""

    def decorate(test):
        tests = parameterized.named_parameters(*table.items())(test)
        return [tiers_of(case)(x) for x, case in zip(tests, table.values(), strict=True)]

    return decorate


def of(name, *, on_gpu=False, is_first_choice=True):
    """Marks a class's tests, inherited ones too, as their tiers say for this implementation."""

    def own_copy(test):
        return functools.wraps(test)(lambda self: test(self))

    def decorate(cls):
        for attribute in (x for x in dir(cls) if x.startswith("test_")):
            test = own_copy(getattr(cls, attribute))
            for mark in getattr(test, "tiers", USUAL).marks(name, on_gpu, is_first_choice):
                test = getattr(pytest.mark, mark)(test)
            setattr(cls, attribute, test)
        return cls

    return decorate
