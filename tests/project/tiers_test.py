"""`make test` has each of the listed quick cases, and a `-m` narrows it to one implementation."""

import functools
import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest

from tests import tiers

_ROOT = pathlib.Path(__file__).resolve().parents[2]


@functools.cache
def _quick_tests(*arguments):
    options = "--collect-only", "-q", "--tier", "not long and not slow", *arguments
    output = subprocess.check_output(
        [sys.executable, "-m", "pytest", *options], cwd=_ROOT, text=True
    )
    return [line for line in output.splitlines() if "::" in line]


@pytest.mark.long
class TiersTest(absltest.TestCase):
    def test_each_quick_case_exists_and_is_quick(self):
        self.assertEmpty([x for x in tiers.QUICK if not any(y.endswith(x) for y in _quick_tests())])

    def test_a_marker_narrows_the_tier(self):
        selected = _quick_tests("-m", "mma", "tests/conformance_test.py")
        self.assertNotEmpty(selected)
        self.assertEqual(selected, [x for x in _quick_tests() if "conformance_test.py::Mma" in x])


if __name__ == "__main__":
    absltest.main()
