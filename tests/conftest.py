"""Devices and time limits for every test. Nothing here may need a pytest plugin."""

import faulthandler
import os
import shutil

import pytest
from absl import flags

# JAX reads these when it is first imported, which is after this file.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Test workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi") and not os.path.exists("/dev/nvidiactl"):
    # The CUDA plugin is here for offline compiling only, and would print a traceback at start-up.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

_TIMEOUT_S = 300
_SLOW_TIMEOUT_S = 1800
_STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    flags.FLAGS.mark_as_parsed()  # absltest's temporary files read flags that only its main parses.
    config.stash[_STDERR] = os.dup(2)  # pytest captures descriptor 2 while a test runs.


def pytest_unconfigure(config):
    os.close(config.stash[_STDERR])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends a test that outlasts its limit, and prints the stack of every thread.

    A deadlocked kernel waits in native code, where no exception reaches it, so the whole process
    has to go. Under xdist the test is reported as failed, and a new worker runs the rest.
    """
    if marker := item.get_closest_marker("timeout"):
        seconds = marker.args[0]
    else:
        seconds = _SLOW_TIMEOUT_S if item.get_closest_marker("slow") else _TIMEOUT_S
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[_STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()
