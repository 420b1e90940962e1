"""What a user gets from installing and importing the package."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile
import venv

import pytest
from absl.testing import absltest

_ROOT = pathlib.Path(__file__).resolve().parents[2]

_IMPORT_HAS_NO_EFFECTS = """
import sys

import flax.linen, flax.nnx, jax
import jax.experimental.pallas.mosaic_gpu


def definitions():
    # Each function and class of JAX and Flax, and each method of those classes.
    found = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("jax", "flax"):
            for name, value in list(vars(module).items()):
                found[module_name, name] = value
                if isinstance(value, type):
                    found |= {(module_name, name, k): v for k, v in vars(value).items()}
    return {name: value for name, value in found.items() if callable(value)}


before, settings = definitions(), dict(jax.config.values)
import maskattn
from maskattn import *
after = definitions()

patched = [name for name, value in before.items() if after.get(name) is not value]
assert not patched, f"patched: {patched}"
changed = [name for name, value in settings.items() if jax.config.values[name] != value]
assert not changed, f"settings changed: {changed}"
loaded = [name for name in sys.modules if name.startswith("maskattn.pallas.interpreter")]
assert not loaded, f"loaded: {loaded}"
assert callable(maskattn.dot_product_attention)
"""

_INSTALLED_KERNEL_RUNS = """
import importlib.metadata, importlib.resources, pathlib, sys

import jax, jax.numpy as jnp, numpy as np
import maskattn

assert pathlib.Path(maskattn.__file__).is_relative_to(sys.prefix), maskattn.__file__
assert importlib.resources.files("maskattn").joinpath("py.typed").is_file()
shipped = {file.parts[0] for file in importlib.metadata.files("maskattn")}
assert {name for name in shipped if not name.endswith(".dist-info")} == {"maskattn"}, shipped

q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 128, 1, 64), jnp.bfloat16)
kernel = maskattn.Pallas(arch="sm90", interpret=True)
out = maskattn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
expected = jax.nn.dot_product_attention(*(x.astype(jnp.float32) for x in (q, k, v)), is_causal=True)
assert out.dtype == jnp.bfloat16
np.testing.assert_allclose(out.astype(jnp.float32), expected, atol=3e-2)
"""


def _run(*command, cwd, platform="cpu"):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["JAX_PLATFORMS"] = platform
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise AssertionError(f"Exit status {result.returncode}:\n{result.stdout}{result.stderr}")


class ImportTest(absltest.TestCase):
    def test_import_touches_no_device_patches_nothing_and_leaves_the_interpreter_out(self):
        # With no such platform, the first use of any device raises.
        _run(sys.executable, "-c", _IMPORT_HAS_NO_EFFECTS, cwd=_ROOT, platform="absent")


@pytest.mark.slow
class InstallTest(absltest.TestCase):
    """Each test installs into an empty environment, so an undeclared dependency fails too."""

    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())).resolve()
        venv.create(self.folder / "venv", with_pip=True, symlinks=True)

    def python(self, *args):
        _run(self.folder / "venv/bin/python", *args, cwd=self.folder)

    def install_and_run(self, requirement):
        self.python("-m", "pip", "install", "--no-compile", requirement)
        self.python("-c", _INSTALLED_KERNEL_RUNS)

    def test_wheel(self):
        # Build from a copy: setuptools would pack whatever an earlier build left in `build/`.
        source = self.folder / "source"
        shutil.copytree(
            _ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        )
        self.python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", source)
        (wheel,) = self.folder.glob("dist/maskattn-*.whl")
        self.install_and_run(wheel)

    def test_git_url(self):
        self.install_and_run(f"git+{_ROOT.as_uri()}")  # This installs HEAD, not the working tree.


if __name__ == "__main__":
    absltest.main()
