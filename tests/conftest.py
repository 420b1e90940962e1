"""Devices, time and memory for every test, and how `make test-gpu` outlives a bad kernel."""

import gc
import itertools
import os
import pathlib
import shutil

import pytest
from absl import flags

# JAX and NumPy read these when they are first imported, which is after this file.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Test workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# First-use checks are recorded in the checkout, and not in the user's own cache.
os.environ.setdefault(
    "MASKATTN_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / ".pytest_cache")
)
# Each core has a test worker already, and OpenBLAS's idle threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if not shutil.which("nvidia-smi") and not os.path.exists("/dev/nvidiactl"):
    # The CUDA plugin is here for offline compiling only, and would print a traceback at start-up.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np

from benchmarks import offline
from maskattn._processes.watchdog import TimeLimits, Watchdog
from tests import tiers

_ON_CPU = os.environ.get("JAX_PLATFORMS") == "cpu"
_TIMEOUT_S = 300
_SLOW_TIMEOUT_S = 1800
_FREE_EVERY = 50
_SLOW_TESTS_RUN = itertools.count(1)
_STDERR = pytest.StashKey[int]()
_WATCHDOG = pytest.StashKey[Watchdog]()


def pytest_addoption(parser):
    parser.addoption(
        "--tier",
        metavar="MARKEXPR",
        help="Select tests as -m does. The Makefile uses it, so that a -m in ARGS narrows a tier.",
    )
    parser.addoption(
        "--hang-timeout",
        type=float,
        metavar="SECONDS",
        help="Expect bad kernels: end a test that waits this long while not compiling, replace a "
        "worker whose device breaks, run the headline first, and print each failure at once.",
    )


def pytest_configure(config):
    if tier := config.getoption("tier"):
        config.option.markexpr = f"({tier}) and ({config.option.markexpr or tier})"
    if (seconds := config.getoption("hang_timeout")) is not None:
        if not seconds > 0:
            raise pytest.UsageError(f"--hang-timeout must be positive, got {seconds}")
        config.pluginmanager.register(_BadKernels(config))
    flags.FLAGS.mark_as_parsed()  # absltest's temporary files read flags that only its main parses.
    config.stash[_STDERR] = os.dup(2)  # pytest captures descriptor 2 while a test runs.
    gc.set_threshold(offline.GC_THRESHOLD)
    if _ON_CPU:  # Workers, tiers and later runs share the programs that XLA has compiled.
        jax.config.update("jax_compilation_cache_dir", str(config.rootpath / ".pytest_cache/xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_unconfigure(config):
    os.close(config.stash[_STDERR])


def pytest_itemcollected(item):
    tiers.add_markers(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends a test that outlasts its limit, with its process, and prints every thread's stack.

    Under xdist the test is reported as failed, and a new worker runs the rest.
    """
    if marker := item.get_closest_marker("timeout"):
        limits = TimeLimits(marker.args[0])
    else:
        seconds = _SLOW_TIMEOUT_S if item.get_closest_marker("slow") else _TIMEOUT_S
        limits = TimeLimits(seconds, item.config.getoption("hang_timeout"))
    # Most programs here take a CPU far longer to optimise than to run.
    optimised = not _ON_CPU or item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not optimised)
    with Watchdog(limits, item.config.stash[_STDERR]) as item.stash[_WATCHDOG]:
        return (yield)


@pytest.fixture(autouse=True)
def _free_compiled_programs(request):
    """JAX keeps what it compiles, here and in the offline compiler's subprocesses.

    Over the slow tier that would pass 22 GB, and near the 65,530 memory mappings that Linux allows
    a process. The other tiers are short enough to keep their programs, and faster for it.
    """
    yield
    is_slow = request.node.get_closest_marker("slow")
    if is_slow and next(_SLOW_TESTS_RUN) % _FREE_EVERY == 0:
        offline.close_workers()
        jax.clear_caches()
        gc.unfreeze()
    # Later collections then skip what JAX keeps. `jax.checking_leaks` makes one for each trace.
    gc.collect()
    gc.freeze()


class _BadKernels:
    def __init__(self, config):
        self._config = config
        self._is_worker = hasattr(config, "workerinput")

    def pytest_collection_modifyitems(self, items):
        jax.devices()  # Starting CUDA in many workers at once is slow, and is no hang.
        items.sort(key=lambda item: not item.get_closest_marker("headline"))

    def pytest_runtest_logreport(self, report):
        if report.failed and not self._is_worker:  # The summary is lost if the run is cut short.
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_line(f"\nFailure of {report.nodeid}:\n{report.longreprtext}")
            terminal.flush()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item):
        """A CUDA fault is sticky, and would fail every later test of this process."""
        item.stash[_WATCHDOG].restart()  # pytest stops the timer when a test fails.
        try:
            return (yield)
        finally:
            self._require_working_device(item)

    def _require_working_device(self, item):
        try:
            np.asarray(-jax.device_put(np.ones(1, np.float32)))
        except RuntimeError as error:
            message = f"{item.nodeid} has left the device broken: {error}"
            if not self._is_worker:
                pytest.exit(f"{message}\nWith -n, a new worker would run the other tests.", 1)
            os.write(self._config.stash[_STDERR], f"\n{message}\n".encode())
            os._exit(1)
