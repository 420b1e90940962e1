"""Chooses the implementation of a call."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._api.call import Call
from maskattn._api.options import Implementation
from maskattn._backends.platforms import CudaOr, Refusal, WarnsOnCuda
from maskattn._backends.xla import XlaBackend
from maskattn._base import checks, compat
from maskattn._base.records import maybe
from maskattn._config import Pallas, PallasOnFewSms
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._problem.problem import Backend, JvpBackend
from maskattn._problem.programs import programs_in
from maskattn._transforms import symbolic

if TYPE_CHECKING:
    from maskattn.pallas.backend import PallasBackend

DEFAULT_VARIABLE = "MASKATTN_IMPLEMENTATION"  # In the environment: what None stands for.
INTERPRET_VARIABLE = "MASKATTN_INTERPRET"  # A GPU that the interpreter plays for None.

_NAMES = "pallas", "cudnn", "xla", "reference"
_DETERMINISTIC_FLAG = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|True|1))?(\s|$)"
)
_COARSE_PRECISIONS = {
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
    "The Pallas kernels need an NVIDIA GPU, and this call runs on none. Pass "
    "implementation=maskattn.Pallas(interpret=True) to run them slowly on a CPU, or leave "
    "implementation out."
)
_LOWERED_FOR_GPU = (
    'This program is lowered for CUDA, but maskattn chose the slower "xla" implementation, since '
    "the default device was no NVIDIA GPU while tracing. Name the GPU, as in "
    'implementation=maskattn.Pallas(arch="sm90"), or pass implementation="xla" to accept that.'
)

_warned: set[str] = set()


class Choice[B: Backend](NamedTuple):
    name: str
    reason: str
    backend: B | None = None  # None stands for the reference.
    tiled: XlaBackend | PallasBackend | None = (
        None  # What is inside `backend`, and knows the tiles.
    )
    is_fallback: bool = False
    is_interpreted: bool = False
    card: GpuIdentity | None = (
        None  # On which the kernels must pass their first-use check, if they must.
    )


def choose(call: Call, implementation: object) -> Choice[JvpBackend]:
    """`select`, with a warning the first time that a GPU has to do without the kernels.

    Its backend takes symbolic sizes, and has a tangent pass.
    """
    choice = select(call, implementation)
    if choice.is_fallback and choice.reason not in _warned:
        checks.warn(
            f'maskattn falls back to the slower "xla" implementation: {choice.reason}. Pass '
            'implementation="xla" to accept that without this warning.'
        )
        _warned.add(choice.reason)
    whole = lambda backend: symbolic.AnySize(backend, XlaBackend(call.precision))
    return choice._replace(backend=maybe(whole, choice.backend))  # type: ignore[return-value]


def select(call: Call, implementation: object) -> Choice[Backend]:
    reason = "it was asked for"
    if implementation is None and os.environ.get(DEFAULT_VARIABLE):
        implementation = _checked(DEFAULT_VARIABLE, os.environ[DEFAULT_VARIABLE])
        reason = f"{DEFAULT_VARIABLE} names it"
    implementation = _checked("implementation", implementation)
    if implementation == "reference" or call.is_empty:
        return Choice("reference", "the call has no pairs" if call.is_empty else reason)
    xla = XlaBackend(call.precision)
    if implementation == "xla":
        return Choice("xla", reason, xla, xla)
    played = interpreted_arch() if implementation is None else None
    if implementation is None and played is None and compat.device_arch() is None:
        backend = WarnsOnCuda(xla, _LOWERED_FOR_GPU)
        return Choice("xla", "the default device is not an NVIDIA GPU", backend, xla)

    if call.unmasked.query.dtype == jnp.float32 and _wants_full_float32(call.precision):
        if implementation is None:
            return Choice("xla", "the precision asks for full float32 products", xla, xla)
        raise ValueError(
            f"implementation={implementation!r} cannot serve this call: the kernels' float32 "
            "products have 14 bits, and precision or jax.default_matmul_precision asks for more. "
            'Leave it at its default, or take implementation="xla".'
        )

    from maskattn.pallas.gpu import UnsupportedError

    config = implementation if isinstance(implementation, Pallas) else Pallas(played, bool(played))
    try:
        kernels = _kernels(config, call)
        if implementation is None:
            kernels.gpu.require_suitable_jax()
    except UnsupportedError as why:
        if implementation is None:
            return Choice("xla", str(why), xla, xla, is_fallback=True)
        raise ValueError(
            f"implementation={implementation!r} cannot serve this call: {why}."
        ) from None
    if implementation is None:
        return _by_default(kernels, xla)
    if config.interpret:
        return Choice("pallas", reason, kernels, kernels, is_interpreted=True)
    return Choice("pallas", reason, CudaOr(kernels, Refusal(_NEEDS_GPU)), kernels)


def _by_default(kernels: PallasBackend, xla: XlaBackend) -> Choice[Backend]:
    """The kernels behind their first-use check, unless the GPU is only described."""
    from maskattn._firstuse.gate import CheckedBackend

    gpu = kernels.gpu
    card = GpuIdentity.interpreted(gpu.arch) if gpu.interpret else GpuIdentity.current()
    backend: Backend = kernels if card is None else CheckedBackend(kernels, xla, card)
    if not gpu.interpret:
        backend = CudaOr(backend, xla)  # Arrays that are placed on a GPU's host take "xla".
    reason = f"{INTERPRET_VARIABLE} is set" if gpu.interpret else "it is the fastest that fits"
    return Choice("pallas", reason, backend, kernels, is_interpreted=gpu.interpret, card=card)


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


def _wants_full_float32(precision: lax.PrecisionLike) -> bool:
    """Whether `precision`, or else JAX's default, asks for more than three bfloat16 products."""
    x = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    (product,) = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(x).eqns
    resolved = product.params["precision"]
    return not _COARSE_PRECISIONS.issuperset(resolved if type(resolved) is tuple else [resolved])


def _checked(name: str, implementation: object) -> Implementation:
    if implementation is None or isinstance(implementation, Pallas):
        return implementation
    if not isinstance(implementation, str) or implementation not in _NAMES:
        error = ValueError if isinstance(implementation, str) else TypeError
        others = "" if name == DEFAULT_VARIABLE else "None, a maskattn.Pallas(...) or "
        raise error(f"{name} must be {others}one of {_NAMES}, got {implementation!r}")
    return implementation


def _kernels(config: Pallas, call: Call) -> PallasBackend:
    # Importing Pallas takes a while, which a program without a GPU is spared.
    from maskattn.pallas.backend import PallasBackend
    from maskattn.pallas.gpu import Gpu, UnsupportedError
    from maskattn.pallas.parts import arithmetic

    present = compat.device_arch()
    if present is None and config.arch is None and not config.interpret:
        raise ValueError(_NEEDS_GPU)
    gpu = Gpu.named(config.arch or present or "sm90", config.family, config.interpret)
    if present is not None and not config.interpret:
        if config.family is None and Gpu.named(present).fallback is None:
            gpu = gpu.fallback or gpu  # Another card can run sm100's `mma` kernels.
        gpu.require_runs_on(present)
    if isinstance(config, PallasOnFewSms):
        gpu = dataclasses.replace(gpu, sm_count=config.sm_count)
    tiles = config.forward_tiles, config.backward_tiles
    kernels = PallasBackend(gpu, is_reproducible(config), *tiles, config.persistent)
    problem = symbolic.piece(call.unmasked)
    if checks.is_symbolic(*(shape := problem.source.key.shape)):
        raise UnsupportedError(
            f"the kernels need a fixed number of pages, got key_pages of shape {shape[-4:]}"
        )
    for program in programs_in((call.mask, problem)):
        arithmetic.check(program)
    kernels.check(problem)
    return kernels
