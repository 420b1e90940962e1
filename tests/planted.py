"""Faults for the tests of what survives them. Each is meant for a process of its own."""

import atexit
import dataclasses
import os
import resource
import sys
import time

import jax
import numpy as np

from maskattn._firstuse.check_cache import CheckOutcome
from maskattn._firstuse.gate import Launching
from maskattn._math import guard
from maskattn._processes import jobs
from maskattn._selfcheck import cases, synthetic


def launch_endless_program():
    """Returns as soon as it is dispatched, as a deadlocked kernel does."""
    # Large enough that XLA's CPU client does not run it on the calling thread.
    x = np.ones((256, 256), np.float32)
    return jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0, 0] > 0, abs, x @ x))(x)


def hang():
    launch_endless_program().block_until_ready()


def hang_behind_a_compile():
    """The compile waits for the device, as autotuning does."""
    result = launch_endless_program()
    jax.jit(lambda: (result.block_until_ready(), 0)[1])()


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("illegal memory access", file=sys.stderr, flush=True)
    os.abort()


def sticky_fault():
    """Like a CUDA fault, it breaks the device for the rest of the process."""

    def broken(*args, **kwargs):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")

    jax.device_put = broken
    broken()


def compile_slowly(seconds):
    return int(jax.jit(lambda: (time.sleep(seconds), 7)[1])())


def fail_at_exit():
    atexit.register(os._exit, 3)


def prepare_then_time(folder, name, seconds, company):
    """Yields when each phase began and ended. `company` jobs must be preparing at once."""
    start = time.time()
    (folder / name).touch()
    while len(list(folder.iterdir())) < company:
        time.sleep(0.01)
    time.sleep(seconds)
    prepared = time.time()
    jobs.wait_for_turn()
    turn = time.time()
    time.sleep(0.2)
    yield (start, prepared), (turn, time.time())


def judge_without_guard(*args):
    guard.zero_fully_masked = lambda total, x: x
    return cases.run_check(*args)


def judge_refusing_kernel(*args):
    from maskattn.pallas.backend import PallasBackend

    def refuse(self, problem):
        raise RuntimeError("ptxas gave up\nat length")

    PallasBackend.forward = refuse
    return cases.run_check(*args)


def judge_badly(name, *_):
    dict(backward=hang, decode=crash).get(name, lambda: None)()
    yield CheckOutcome("ok", "fine")


# Jobs in place of `synthetic.check`, the first-use check's own.


def check_passing(card, signature):
    yield Launching(signature.kinds)
    yield CheckOutcome("ok", "fine")


def _check_with(name, spoil, card, signature):
    """The real check, of kernels whose pass `name` has its results go through `spoil`."""
    from maskattn.pallas.backend import PallasBackend

    sound = getattr(PallasBackend, name)
    setattr(PallasBackend, name, lambda *args, **kwargs: spoil(sound(*args, **kwargs)))
    return synthetic.check(card, signature)


def one_wrong_row(results, name="output"):
    x = getattr(results, name)
    return dataclasses.replace(results, **{name: x.at[..., -1, 0, :].multiply(1.5)})


def _calling(fault):
    def spoil(results):
        output = results.output
        spoilt = jax.pure_callback(lambda _: fault(), jax.typeof(output), output)
        return dataclasses.replace(results, output=spoilt)

    return spoil


def check_wrong(card, signature):
    return _check_with("forward", one_wrong_row, card, signature)


def check_wrong_backward(card, signature):
    if not signature.backward:
        return check_passing(card, signature)
    return _check_with("backward", lambda x: one_wrong_row(x, "query"), card, signature)


def check_crashing(card, signature):
    return _check_with("forward", _calling(crash), card, signature)


def check_hanging(card, signature):
    """It hangs ahead of the kernel, so that the short limit need not allow for the interpreter."""
    yield Launching(signature.kinds)
    hang()
