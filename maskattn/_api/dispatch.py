"""Chooses the backend of a call: the Pallas kernels, "xla" or the reference."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax

from maskattn._api.call import CheckedCall, resolve_precision
from maskattn._backends.platforms import ByPlatform, Unavailable, WarnsOnCuda
from maskattn._backends.xla import XlaBackend
from maskattn._base import checks, compat
from maskattn._config import Pallas, PallasOnFewSms
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._problem.backend import Backend, JvpBackend
from maskattn._problem.programs import programs_in
from maskattn._transforms import symbolic

if TYPE_CHECKING:
    from maskattn.pallas.backend import PallasBackend

DEFAULT_VARIABLE = "MASKATTN_IMPLEMENTATION"  # Stands in for `implementation=None`.
INTERPRET_VARIABLE = "MASKATTN_INTERPRET"  # An arch: `implementation=None` interprets its kernels.

_NAMES = "pallas", "cudnn", "xla", "reference"
_DETERMINISTIC_FLAG = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|True|1))?(\s|$)"
)
_KERNEL_PRECISIONS = {  # No finer than the kernels' three bfloat16 matmuls for float32.
    None,
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.F16_F16_F32,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
}
_NEEDS_GPU = (
    "The Pallas kernels need an NVIDIA GPU, but this call is on another kind of device. Leave "
    "implementation out, or pass implementation=maskattn.Pallas(interpret=True) to run the kernels "
    "slowly on a CPU."
)
_LOWERED_FOR_GPU = (
    'This program is lowered for CUDA, but maskattn chose the slower "xla" implementation, since '
    "the default device was not an NVIDIA GPU while tracing. Name the GPU, as in "
    'implementation=maskattn.Pallas(arch="sm90"), or pass implementation="xla" to accept that.'
)

_warned: set[str] = set()  # Each reason for a fallback is warned about once.


class BackendChoice(NamedTuple):
    name: str
    reason: str
    backend: Backend | None = None  # None for the reference.
    unwrapped: XlaBackend | PallasBackend | None = None  # The innermost backend, with tile sizes.
    is_fallback: bool = False  # "xla" on a GPU, because the kernels cannot serve the call.
    is_interpreted: bool = False
    checked_on: GpuIdentity | None = None  # The GPU of the first-use check, if there is one.


def backend_to_run(call: CheckedCall, implementation: object) -> tuple[JvpBackend | None, bool]:
    """`select`'s backend (None for the reference), and whether it is interpreted."""
    choice = select(call, implementation)
    if choice.is_fallback and choice.reason not in _warned:
        checks.warn(
            f'maskattn falls back to the slower "xla" implementation: {choice.reason}. Pass '
            'implementation="xla" to accept that without this warning.'
        )
        _warned.add(choice.reason)
    if choice.backend is None:
        return None, False
    backend = symbolic.SymbolicSizeBackend(choice.backend, XlaBackend(call.precision))
    return backend, choice.is_interpreted


def select(call: CheckedCall, implementation: object) -> BackendChoice:
    reason = "it was asked for"
    if implementation is None and (implementation := os.environ.get(DEFAULT_VARIABLE) or None):
        _check_implementation(DEFAULT_VARIABLE, implementation)
        reason = f"{DEFAULT_VARIABLE} names it"
    _check_implementation("implementation", implementation)
    if implementation == "reference" or call.is_empty:
        return BackendChoice("reference", "the call is empty" if call.is_empty else reason)
    xla = XlaBackend(call.precision)
    if implementation == "xla":
        return BackendChoice("xla", reason, xla, xla)
    arch = interpreted_arch() if implementation is None else None
    if implementation is None and arch is None and compat.device_arch() is None:
        backend = WarnsOnCuda(xla, _LOWERED_FOR_GPU)
        return BackendChoice("xla", "the default device is not an NVIDIA GPU", backend, xla)

    cannot_serve = f"implementation={implementation!r} cannot serve this call"
    is_float32 = call.without_mask.query.dtype == jnp.float32
    if is_float32 and not _KERNEL_PRECISIONS.issuperset(resolve_precision(call.precision)):
        if implementation is None:
            return BackendChoice("xla", "the precision asks for full float32 matmuls", xla, xla)
        raise ValueError(
            f"{cannot_serve}: the kernels' float32 matmuls are accurate to 14 bits, and precision "
            'or jax.default_matmul_precision asks for more. Unset it, or pass implementation="xla".'
        )

    from maskattn.pallas.gpu import UnsupportedError

    config = implementation if isinstance(implementation, Pallas) else Pallas(arch, bool(arch))
    try:
        kernels = _kernels(config, call)
        if implementation is None:
            kernels.gpu.require_suitable_jax()
    except UnsupportedError as why:
        if implementation is None:
            return BackendChoice("xla", str(why), xla, xla, is_fallback=True)
        raise ValueError(f"{cannot_serve}: {why}.") from None
    if implementation is None:
        return _with_first_use_check(kernels, xla)
    if config.interpret:
        return BackendChoice("pallas", reason, kernels, kernels, is_interpreted=True)
    return BackendChoice("pallas", reason, ByPlatform(kernels, Unavailable(_NEEDS_GPU)), kernels)


def _with_first_use_check(kernels: PallasBackend, xla: XlaBackend) -> BackendChoice:
    """The choice for `implementation=None`. A compile-only GPU gets no check."""
    from maskattn._firstuse.gate import CheckedBackend

    interpret = kernels.gpu.interpret
    gpu = GpuIdentity.interpreted(kernels.gpu.arch) if interpret else GpuIdentity.current()
    backend: Backend = kernels if gpu is None else CheckedBackend(kernels, xla, gpu)
    if not interpret:
        backend = ByPlatform(backend, xla)  # Arrays that are placed on the host CPU get "xla".
    reason = f"{INTERPRET_VARIABLE} is set" if interpret else "it is the fastest that fits"
    return BackendChoice("pallas", reason, backend, kernels, False, interpret, gpu)


def interpreted_arch() -> str | None:
    if not (arch := os.environ.get(INTERPRET_VARIABLE)):
        return None
    from maskattn.pallas.gpu import ARCHS

    if arch not in ARCHS:
        raise ValueError(f"{INTERPRET_VARIABLE} must be one of {', '.join(ARCHS)}, got {arch!r}")
    return arch


def is_reproducible(implementation: object) -> bool:
    """Whether the caller, or XLA's flags, ask for the kernels' reproducible mode."""
    is_asked = isinstance(implementation, Pallas) and implementation.reproducible
    return is_asked or bool(_DETERMINISTIC_FLAG.search(os.environ.get("XLA_FLAGS", "")))


def _check_implementation(name: str, given: object) -> None:
    if not (isinstance(given, Pallas | None) or (isinstance(given, str) and given in _NAMES)):
        error = ValueError if isinstance(given, str) else TypeError
        others = "" if name == DEFAULT_VARIABLE else "None, a maskattn.Pallas(...) or "
        raise error(f"{name} must be {others}one of {_NAMES}, got {given!r}")


def _kernels(config: Pallas, call: CheckedCall) -> PallasBackend:
    """Raises `UnsupportedError` if the kernels cannot serve the call."""
    # Importing Pallas is slow, and a program without a GPU never gets here.
    from maskattn.pallas.backend import PallasBackend
    from maskattn.pallas.gpu import Gpu, UnsupportedError
    from maskattn.pallas.parts import arithmetic

    present = compat.device_arch()
    if present is None and config.arch is None and not config.interpret:
        raise ValueError(_NEEDS_GPU)
    gpu = Gpu.named(config.arch or present or "sm90", config.family, config.interpret)
    if present is not None and not config.interpret:
        if config.family is None and Gpu.named(present).fallback is None:
            gpu = gpu.fallback or gpu  # A GPU without tcgen05 runs arch sm100 on `mma`.
        gpu.require_runs_on(present)
    if isinstance(config, PallasOnFewSms):
        gpu = dataclasses.replace(gpu, sm_count=config.sm_count)
    tiles = config.forward_tiles, config.backward_tiles
    kernels = PallasBackend(gpu, is_reproducible(config), *tiles, config.persistent)
    problem = symbolic.fixed_size_problem(call.without_mask)
    if checks.is_symbolic(*(shape := problem.source.key.shape)):
        raise UnsupportedError(
            f"the kernels need a fixed number of pages, got key_pages of shape {shape[-4:]}"
        )
    for program in programs_in((call.mask, problem)):
        arithmetic.check(program)
    kernels.check(problem)
    return kernels
