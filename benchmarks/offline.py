"""Compiles a JAX function for an NVIDIA GPU, down to machine code, on a machine that has none.

JAX's CUDA plugin can compile for a GPU that is only described. That finds every lowering error,
and gives memory use, registers, spills and SASS. It runs nothing, so it says nothing of values
or of time. It needs Linux and the `offline` extra, and no driver.

    x = jax.ShapeDtypeStruct((2, 8192, 16, 128), jnp.bfloat16)
    attend = functools.partial(maskattn.dot_product_attention, is_causal=True)
    report = offline.compile_in_worker("h100", attend, x, x, x)
    print(report.describe())
    print(report.kernels[0].sass)

The same from a shell, for any function of query, key and value:

    python -m benchmarks.offline h100 --causal --grad --sass
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import hashlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import pathlib
import pickle
import pkgutil
import re
import signal
import sys
import tempfile
import threading
import types
import unittest
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import IO, Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from benchmarks import sass

DEFAULT_TIMEOUT_S = 240.0
# Allocations between garbage collections. At Python's default, those slow tracing down by a tenth.
GC_THRESHOLD = 100_000
_NO_WORK = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier"}
_workers: dict[str, tuple[ProcessPoolExecutor, int]] = {}  # By target, each with its process id.


@dataclasses.dataclass(frozen=True)
class Target:
    """What the compiler is told of a GPU. `shared_memory_bytes` is the limit per thread block."""

    device_kind: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    shared_memory_bytes: int
    memory_gib: int

    @property
    def arch(self) -> str:
        """The name that `maskattn.Pallas(arch=...)` takes, such as "sm90"."""
        major, minor = self.compute_capability
        return f"sm{major}{minor}"


TARGETS = {
    "a100": Target("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 * 1024, 80),
    "rtx3090": Target("NVIDIA GeForce RTX 3090", (8, 6), 82, 99 * 1024, 24),
    "l4": Target("NVIDIA L4", (8, 9), 58, 99 * 1024, 24),
    "h100": Target("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 * 1024, 80),
    "b200": Target("NVIDIA B200", (10, 0), 148, 227 * 1024, 180),
    "b300": Target("NVIDIA B300", (10, 3), 160, 227 * 1024, 288),
    "rtx5090": Target("NVIDIA GeForce RTX 5090", (12, 0), 170, 99 * 1024, 32),
    "gb10": Target("NVIDIA GB10", (12, 1), 48, 99 * 1024, 128),
}


@dataclasses.dataclass(frozen=True)
class Memory:
    """XLA's memory analysis, for one device. `temp_bytes` is the scratch memory."""

    argument_bytes: int
    output_bytes: int
    alias_bytes: int
    temp_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes - self.alias_bytes + self.temp_bytes


@dataclasses.dataclass(frozen=True)
class Report:
    """One compiled program.

    Attributes:
      target: A key of `TARGETS`.
      memory: The memory that the program needs on each device.
      kernels: Each distinct Mosaic GPU kernel, once, however often the program launches it.
      hlo: The optimised HLO, without the kernels' serialised bodies.
    """

    target: str
    memory: Memory
    kernels: tuple[sass.Kernel, ...]
    hlo: str = dataclasses.field(repr=False)

    @property
    def attention_kernels(self) -> list[sass.Kernel]:
        """Without the preprocess and split-KV combine kernels, which have no matmul."""
        return [x for x in self.kernels if not re.search("_(preprocess|combine)", x.name)]

    @property
    def launches(self) -> list[str]:
        """The opcode of each instruction that gives the GPU work. One in a loop counts once."""
        found = []
        for computation in re.split(r"\n(?=\S)", self.hlo):
            name = re.match(r"(?:ENTRY )?(%\S+)", computation)
            if name and not re.search(rf"(?:calls|to_apply)={re.escape(name[1])}[,\s]", self.hlo):
                found += re.findall(
                    r"^\s+(?:ROOT )?%\S+ = .*?[\])}] ([a-z-]+)\((?!.*Allocate)", computation, re.M
                )
        return [opcode for opcode in found if opcode not in _NO_WORK]

    def kernel(self, name: str) -> sass.Kernel:
        """The one kernel whose name contains `name`."""
        found = [kernel for kernel in self.kernels if name in kernel.name]
        if len(found) != 1:
            names = [kernel.name for kernel in self.kernels]
            raise ValueError(f"{name!r} must match exactly one of the kernels {names}.")
        return found[0]

    def describe(self) -> str:
        scratch = self.memory.temp_bytes / 2**20
        title = f"Compiled for {self.target}, not run: {scratch:.1f} MiB of scratch"
        return "\n".join([title, *(kernel.describe() for kernel in self.kernels)])


@functools.cache
def unavailable_reason() -> str | None:
    """Why this machine cannot compile offline, or None if it can."""
    if sys.platform != "linux":
        return "JAX's CUDA plugin exists for Linux only"
    remedy = "install the extra with `pip install -e '.[offline]'`"
    plugins = [f"jax_cuda{major}_plugin" for major in (12, 13)]
    versions = [importlib.metadata.version(p) for p in plugins if importlib.util.find_spec(p)]
    if (jaxlib := importlib.metadata.version("jaxlib")) not in versions:
        return f"there is no CUDA plugin for jaxlib {jaxlib}; {remedy}"
    _mosaic_core()  # Importing it sets the variable.
    tools = pathlib.Path(os.environ["MOSAIC_GPU_CUDA_ROOT"], "bin")
    for tool in "ptxas", "nvdisasm":
        if not (tools / tool).exists():
            return f"there is no {tool} in {tools}; {remedy}"
    return None


def skip_unless_available() -> None:
    """Skips the calling test, with the reason, where offline compiling cannot work.

    With `MASKATTN_REQUIRE_OFFLINE=1`, which CI sets, the test fails instead.
    """
    try:
        _require_available()
    except RuntimeError as error:
        if os.environ.get("MASKATTN_REQUIRE_OFFLINE") == "1":
            raise
        raise unittest.SkipTest(str(error)) from None


def run[T](
    target: str,
    fn: Callable[..., T],
    /,
    *args: Any,
    timeout: float = DEFAULT_TIMEOUT_S,
    **kwargs: Any,
) -> T:
    """Returns `fn(*args, **kwargs)`, called in the subprocess that serves `target`.

    Mosaic keeps the first architecture that a process compiles for, so each target gets a process
    of its own, which later calls reuse. `fn` is a top-level function, and typically builds a case
    and returns `compile_for(target, ...)`. Its arguments, result and exceptions travel by pickle.
    Patches and JAX settings of the calling process do not travel: apply them inside `fn`. As with
    any use of `multiprocessing`, a script that calls this needs an `if __name__ == "__main__"`.
    """
    _target(target)
    if target in _workers and not _is_running(_workers[target][1]):
        _close_worker(target)
    if target not in _workers:
        spawn = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(1, spawn, initializer=_start_worker)
        with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):
            _workers[target] = pool, pool.submit(os.getpid).result()
    try:
        future = _workers[target][0].submit(_call, functools.partial(fn, *args, **kwargs))
        future.exception(timeout)
    except BaseException:
        _close_worker(target)  # The next call would wait behind this one.
        raise
    if isinstance(future.exception(), BrokenExecutor):
        _close_worker(target)
    return future.result()


def compile_in_worker(target: str, fn: Callable[..., Any], /, *args: Any, **options: Any) -> Report:
    """`compile_for` through `run`, for a top-level `fn` or a `functools.partial` of one."""
    shapes = jax.tree.map(_abstract, args)
    return run(target, compile_for, target, fn, *shapes, **options)


def close_workers() -> None:
    """Ends the subprocesses of `run`, to free their memory. The next call starts a new one."""
    for target in list(_workers):
        _close_worker(target)


@functools.cache
def devices(target: str, count: int = 1) -> tuple[Any, ...]:
    """`count` compile-only devices, from which a caller can make a mesh for `compile_for`."""
    gpu = _target(target)
    _require_available()
    major, minor = gpu.compute_capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # Clock, bandwidth and L2 size are an H100's for all: they only steer XLA's own fusions.
    config = f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.device_kind}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {gpu.multiprocessors}
          device_memory_size: {gpu.memory_gib * 2**30}
          shared_memory_per_block: {48 * 1024}
          shared_memory_per_block_optin: {gpu.shared_memory_bytes}
          shared_memory_per_core: {gpu.shared_memory_bytes + 1024}
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          fpus_per_core: 128 clock_rate_ghz: 1.98
          memory_bandwidth: 3352320000000 l2_cache_size: 52428800
        }}
    """
    jax.devices()  # Loads the CUDA plugin, which registers the maker of topologies.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=f"1x1x{count}"
    )
    return tuple(topology.devices)


def lower_for(target: str, fn: Callable[..., Any], /, *args: Any) -> jax.stages.Lowered:
    """The first step of `compile_for`, in which Mosaic refuses what it cannot lay out."""
    (device,) = devices(target)
    sharding = jax.sharding.make_single_device_sharding(device)
    with jax.default_device(device):
        return jax.jit(fn).lower(*jax.tree.map(lambda x: _abstract(x, sharding), args))


_mosaic_target: str | None = None  # The target of this process' first Mosaic kernel.


def compile_for(
    target: str,
    fn: Callable[..., Any],
    /,
    *args: Any,
    mesh: jax.sharding.Mesh | None = None,
    **jit_options: Any,
) -> Report:
    """Compiles `fn(*args)` in this process, which must run under `JAX_PLATFORMS=cpu`.

    Args:
      target: A key of `TARGETS`. A process can serve only one: see `run`.
      fn: Any function that `jax.jit` takes.
      *args: Pytrees of arrays or `jax.ShapeDtypeStruct`s. Their values are not used.
      mesh: A mesh of `devices(target, count)`, which is also set as the current one. Arguments
        with a sharding on it keep that, and the others are replicated.
      **jit_options: For `jax.jit`, such as `donate_argnums` or `out_shardings`.

    Raises:
      ValueError: If a kernel needs more shared memory than the target has.
    """
    global _mosaic_target
    device = devices(target)[0] if mesh is None else mesh.devices.flat[0]
    if _mosaic_target not in (None, target):
        raise RuntimeError(
            f"This process has compiled kernels for {_mosaic_target}, and Mosaic would keep that "
            f"architecture for {target}. Use `offline.run` or `offline.compile_in_worker`."
        )

    def place(x: Any) -> jax.ShapeDtypeStruct:
        if mesh is None:
            return _abstract(x, jax.sharding.make_single_device_sharding(device))
        on_mesh = getattr(getattr(x, "sharding", None), "mesh", None) == mesh
        return _abstract(x, x.sharding if on_mesh else jax.NamedSharding(mesh, jax.P()))

    # Mosaic reads the architecture off the default device. Custom partitioning lowers its kernels
    # during compilation, so all of this must hold for both steps.
    with (
        jax.default_device(device),
        contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh),
        _unseen_kernels(),
    ):
        # A new function object keeps JAX from answering out of its own caches.
        lowered = jax.jit(lambda *xs: fn(*xs), **jit_options).lower(*jax.tree.map(place, args))
        with _mosaic_dumps() as dump:
            # One thread, so that the dumps of different kernels do not interleave.
            compiled = lowered.compile({"xla_gpu_force_compilation_parallelism": 1})
            dump.seek(0)
            kernels = sass.parse_kernels(dump.read())

    if kernels:
        _mosaic_target = target
    hlo = re.sub(r'\bmodule = "(?:[^"\\]|\\.)*+"', 'module = "..."', compiled.as_text() or "")
    _check_kernels(target, kernels, hlo)
    stats: Any = compiled.memory_analysis()
    memory = Memory(
        argument_bytes=stats.argument_size_in_bytes,
        output_bytes=stats.output_size_in_bytes,
        alias_bytes=stats.alias_size_in_bytes,
        temp_bytes=stats.temp_size_in_bytes,
    )
    return Report(target, memory, kernels, hlo)


def _check_kernels(target: str, kernels: tuple[sass.Kernel, ...], hlo: str) -> None:
    launched = set(re.findall(r'kernel_hash = "((?:[^"\\]|\\.)*)"', hlo))
    if len(kernels) != len(launched):
        raise RuntimeError(
            f"The program has {len(launched)} Mosaic kernels, but the compiler reported on "
            f"{len(kernels)}. This module needs adapting to JAX {jax.__version__}."
        )
    # Mosaic checks against the machine's own first device, and allows a CPU as much as an H100.
    limit = TARGETS[target].shared_memory_bytes
    for kernel in kernels:
        if kernel.shared_memory_bytes > limit:
            raise ValueError(
                f"Kernel {kernel.name} exceeds available shared memory on {target}: "
                f"{kernel.shared_memory_bytes} > {limit} bytes."
            )


def _target(name: str) -> Target:
    if name not in TARGETS:
        raise ValueError(f"`target` must be one of {list(TARGETS)}, got {name!r}.")
    return TARGETS[name]


def _require_available() -> None:
    if reason := unavailable_reason():
        raise RuntimeError(f"Cannot compile for a GPU offline: {reason}.")


def _is_running(pid: int) -> bool:
    return any(child.pid == pid for child in multiprocessing.active_children())


def _close_worker(target: str) -> None:
    pool, pid = _workers.pop(target)
    if _is_running(pid):
        os.kill(pid, signal.SIGKILL)
    pool.shutdown()


def _start_worker() -> None:
    gc.set_threshold(GC_THRESHOLD)
    # An executor's worker would otherwise outlive a parent that is killed.
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


def _call[T](fn: Callable[[], T]) -> T:
    try:
        return fn()
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:  # As for JAX's tracer errors, which would break the executor.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error
        raise


def _abstract(x: Any, sharding: jax.sharding.Sharding | None = None) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def _mosaic_core() -> types.ModuleType:
    return importlib.import_module("jax.experimental.mosaic.gpu.core")


def _unseen_kernels() -> contextlib.AbstractContextManager[Any]:
    """Salts the kernels' hashes: Mosaic compiles, and reports on, each hash once a process."""
    salt = uuid.uuid4().bytes
    salted = types.SimpleNamespace(sha256=lambda data: hashlib.sha256(salt + data))
    return mock.patch.object(_mosaic_core(), "hashlib", salted)


@contextlib.contextmanager
def _mosaic_dumps() -> Iterator[IO[str]]:
    """Turns on the dumps that `sass.parse_kernels` reads, and collects them from native stdout."""
    flags = {f"MOSAIC_GPU_DUMP_{name}": "1" for name in ("PTXAS", "SASS", "HOST_LLVM")}
    with mock.patch.dict(os.environ, flags), tempfile.TemporaryFile("w+", errors="replace") as file:
        os.environ.pop("MOSAIC_GPU_DUMP_TO", None)
        sys.stdout.flush()
        stdout = os.dup(1)
        os.dup2(file.fileno(), 1)
        try:
            yield file
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.offline",
        description="Compiles attention for a GPU that need not be here, and shows its kernels.",
    )
    add = parser.add_argument
    add("target", choices=TARGETS)
    add("--function", default="maskattn:dot_product_attention", help="module:name of f(q, k, v)")
    add("--shape", nargs=4, type=int, default=(2, 8192, 16, 128), metavar=("B", "T", "N", "D"))
    add("--dtype", default="bfloat16")
    add("--causal", action="store_true", help="pass is_causal=True")
    add("--grad", action="store_true", help="compile the backward pass too")
    add("--sass", action="store_true", help="print each kernel's machine code")
    add("--hlo", action="store_true", help="print the optimised HLO")
    flags = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")
    if reason := unavailable_reason():
        parser.error(reason)
    attend = pkgutil.resolve_name(flags.function)
    if flags.causal:
        attend = functools.partial(attend, is_causal=True)

    def both_passes(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
        return jax.vjp(attend, query, key, value)[1](cotangent)

    x = jax.ShapeDtypeStruct(flags.shape, jnp.dtype(flags.dtype))
    if flags.grad:
        report = compile_for(flags.target, both_passes, x, x, x, x)
    else:
        report = compile_for(flags.target, attend, x, x, x)
    if flags.hlo:
        print(report.hlo)
    if flags.sass:
        print(*(kernel.sass for kernel in report.kernels), sep="\n")
    print(report.describe())


if __name__ == "__main__":
    _main()
