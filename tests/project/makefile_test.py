"""The Makefile's choice of a Python, and `make test-gpu` on a pretended card with bad kernels."""

import configparser
import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import venv

import pytest
from absl.testing import absltest, parameterized

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_CONFIG = configparser.ConfigParser()
_CONFIG.read(_ROOT / "setup.cfg")
_BOUNDS = dict(x.split(",")[0].split(">=") for x in _CONFIG["options"]["install_requires"].split())

_SUITE = """
import jax, pytest
from tests import planted

pytestmark = pytest.mark.gpu

def test_hang(): planted.hang()
def test_crash(): planted.crash()
def test_sticky_fault(): planted.sticky_fault()
def test_afterwards(): assert jax.device_put(1) == 1
@pytest.mark.headline
def test_slow_compile(): assert planted.compile_slowly(4) == 7
"""


class _Base(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def program(self, name, script):
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def card(self, free_mib):
        self.program(
            "nvidia-smi", f'case "$1" in *free) echo {free_mib} MiB;; *) echo 580.1;; esac'
        )

    def shell(self, *command, **variables):
        inherited = ("MAKE", "PYTEST_", "PYTHONPATH", "WORKERS", "ARGS")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
        environment |= dict(PATH=f"{self.folder}:{os.environ['PATH']}", **variables)
        return subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)


class AmbientTest(_Base):
    def ambient(self, versions, has_pip=True):
        """Asks for a Python where the only one has these packages."""
        venv.create(self.folder / "venv", symlinks=True)
        (site,) = self.folder.glob("venv/lib/*/site-packages")
        if has_pip and (pip := importlib.util.find_spec("pip")):  # Faster than ensurepip's wheel.
            (site / "pip").symlink_to(pathlib.Path(pip.origin).parent)
        for name, version in versions.items():
            record = site / f"{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        for name in "python3", "python":
            self.program(name, f'exec {self.folder}/venv/bin/python "$@"')
        self.program("nvidia-smi", "exit 1")
        return self.shell("bash", "scripts/environment.sh", "ambient", "pytest", PYTHON="")

    def test_the_bounds_themselves_and_later_versions_do(self):
        done = self.ambient(_BOUNDS | dict(pytest="8.0", flax="0.100.0", chex="1.0.dev1"))
        self.assertEqual((done.returncode, done.stdout, done.stderr), (0, "python3\n", ""))

    @parameterized.parameters(*_BOUNDS, "pytest")
    @pytest.mark.long
    def test_any_one_old_package_is_refused_by_name(self, name):
        done = self.ambient(_BOUNDS | dict(pytest="8") | {name: "0.0.9"})
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertRegex(done.stderr, rf"^Not using .*:\n  setup.cfg .* you have {name} 0.0.9.\n$")

    @pytest.mark.long
    def test_every_fault_is_named_also_without_pip(self):
        versions = dict(flax="0.12.9", jax=f"{_BOUNDS['jax']}rc1", jaxlib="9")
        done = self.ambient(_BOUNDS | versions, has_pip=False)
        named = re.findall(r"(?:requires|requirement) (\w+)", done.stderr)
        self.assertCountEqual(named, ["flax", "jax", "jaxlib", "pytest"])


class TestGpuTest(_Base):
    @parameterized.parameters((81000, 64, 16), (81000, 4, 4), (8000, 16, 3), (900, 16, 1))
    def test_workers_suit_the_cores_and_the_card(self, free_mib, cores, workers):
        self.card(free_mib)
        self.program("nproc", f"echo {cores}")
        self.program("echoing", '[ "$1" != -u ] || echo "$@"')
        done = self.shell("make", "test-gpu", PYTHON="echoing")
        self.assertRegex(done.stdout, f"-n {workers} .* --hang-timeout 30")

    @pytest.mark.long
    def test_a_hang_a_crash_and_a_sticky_fault_cost_one_test_each(self):
        self.card(2048)
        (self.folder / "planted_test.py").write_text(_SUITE)
        (self.folder / "jax_cuda12_plugin.py").touch()
        # The Makefile only looks for the plugin, and with no card JAX must not load it.
        self.program(
            "python3",
            f'[ "$1" != - ] || export PYTHONPATH={self.folder}\nexec {sys.executable} "$@"',
        )
        arguments = f"-c pyproject.toml -p tests.conftest -p no:cacheprovider {self.folder}"
        done = self.shell(
            "make", "test-gpu", f"ARGS={arguments} --hang-timeout 3", PYTHON="", JAX_PLATFORMS="cpu"
        )
        log = done.stdout + done.stderr
        results = re.findall(r"^\[gw\d+\] \[.*\] (\w+) \S*::test_(\w+)", done.stdout, re.M)
        self.assertEqual(
            list(dict.fromkeys(results)),
            [
                ("PASSED", "slow_compile"),
                *(("FAILED", name) for name in ("hang", "crash", "sticky_fault")),
                ("PASSED", "afterwards"),
            ],
            log,
        )
        self.assertNotEqual(done.returncode, 0)
        self.assertRegex(done.stderr, r"(?s)Timeout \(0:00:03\).*in hang")
        self.assertRegex(done.stdout, r"(?s)CUDA_ERROR_ILLEGAL_ADDRESS.*PASSED \S*afterwards")


if __name__ == "__main__":
    absltest.main()
