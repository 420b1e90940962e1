"""The slow tier frees what it has compiled as it goes, and the other tiers keep it."""

import pathlib
import subprocess
import sys

import pytest
from absl.testing import absltest, parameterized

_ROOT = pathlib.Path(__file__).resolve().parents[2]

_SUITE = """
import os, jax, pytest
from absl.testing import parameterized
from benchmarks import offline

traces, compilers = [], set()
double = jax.jit(lambda x: traces.append(None) or 2 * x)

@pytest.mark.{mark}
class PlantedTest(parameterized.TestCase):
    @parameterized.parameters(range(120))
    def test_compiles(self, i):
        assert double(i) == 2 * i
        compilers.add(offline.run("h100", os.getpid))

def test_counts(): assert (len(traces), len(compilers)) == ({count}, {count})
"""


@pytest.mark.slow
class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(("slow", 3), ("long", 1))
    def test_how_often_one_program_is_compiled(self, mark, count):
        suite = self.create_tempfile("planted_test.py", _SUITE.format(mark=mark, count=count))
        options = ["-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider"]
        command = [sys.executable, "-m", "pytest", *options, suite.full_path]
        done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        self.assertIn("121 passed", done.stdout)


if __name__ == "__main__":
    absltest.main()
