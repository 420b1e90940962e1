"""Translates a kernel's jaxpr, once, into steps that a warpgroup can run quickly.

Calls are inlined and constants folded. This module has the rules for control flow and allocation.
"""

import enum
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from maskattn.pallas.interpreter import block, gpu_rules, lax_rules, tcgen05_rules
from maskattn.pallas.interpreter.block import Coroutine, Warpgroup, WgmmaAccumulator
from maskattn.pallas.interpreter.gpu_rules import Args, Effect, Rule
from maskattn.pallas.interpreter.memory import (
    Buffer,
    SharedMemory,
    Site,
    TensorMemory,
    uninitialised,
)
from maskattn.pallas.interpreter.views import logical_shape

_CALLS = "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"
_IDENTITIES = {"copy", "layout_cast", "name", "optimization_barrier"}
_IDENTITIES |= {"pvary", "reshard", "stop_gradient"}
_WARPS = 4
_RULES = gpu_rules.RULES | tcgen05_rules.RULES


class _StepKind(enum.Enum):
    VALUE = enum.auto()  # function(*args) is the result.
    VALUES = enum.auto()  # function(*args) is a sequence of results.
    EFFECT = enum.auto()  # function(wg, args) is the result, if there is one.
    BLOCKING = enum.auto()  # function(wg, args) is a coroutine that returns the results.


class KernelProgram:
    """A jaxpr as steps over a list of values, `registers`, which starts with its arguments."""

    def __init__(self, jaxpr: Any, site: Site, *, consts_are_args: bool = False) -> None:
        num_args = len(jaxpr.invars) + (len(jaxpr.constvars) if consts_are_args else 0)
        self._registers: list[Any] = [None] * num_args  # None, unless the value is a constant.
        # A step is a kind, a function, a getter for its operands, and its result registers.
        self._steps: list[tuple[_StepKind, Callable[..., Any], Any, list[int]]] = []
        self._outputs = self._inline(jaxpr, range(num_args), site)
        del self._registers[:num_args]

    def run(self, wg: Warpgroup, args: Args) -> Coroutine[list[Any]]:
        registers = [*args, *self._registers]
        value, effect, blocking = _StepKind.VALUE, _StepKind.EFFECT, _StepKind.BLOCKING
        for kind, function, operands, results in self._steps:
            if kind is value:
                registers[results[0]] = function(*operands(registers))
            elif kind is effect:
                result = function(wg, operands(registers))
                if results:
                    registers[results[0]] = result
            else:
                if kind is blocking:
                    values = yield from function(wg, operands(registers))
                else:
                    values = function(*operands(registers))
                for i, result in zip(results, values, strict=True):
                    registers[i] = result
        return [registers[i] for i in self._outputs]

    def _inline(self, jaxpr: Any, args: Sequence[int], site: Site) -> list[int]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        if len(args) < len(variables):
            args = [*map(self._constant, jaxpr.consts, jaxpr.constvars), *args]
        env = dict(zip(variables, args, strict=True))
        read = lambda x: self._constant(x.val, x) if isinstance(x, core.Literal) else env[x]
        for eqn in jaxpr.eqns:
            here = Site(site.scratch_names, (eqn, *site.eqns))
            results = self._add_step(eqn, list(map(read, eqn.invars)), here)
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _new_register(self, value: Any = None) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _constant(self, value: Any, atom: Any) -> int:
        return self._new_register(np.asarray(value).astype(atom.aval.dtype)[()])

    def _add_step(self, eqn: Any, operands: list[int], site: Site) -> list[int]:
        name = eqn.primitive.name.removesuffix("_p")  # JAX 0.11 has a few such names.
        if name in _CALLS:
            callee = eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]
            return self._inline(callee, operands, site)
        if name in _IDENTITIES:
            return operands
        if name in _CONTROL_FLOW:
            kind, function = _StepKind.BLOCKING, _CONTROL_FLOW[name](eqn, site)
        else:
            kind, function = _apply_rule(name, eqn, site)
        constants = [self._registers[i] for i in operands]
        if kind is _StepKind.VALUE and all(value is not None for value in constants):
            with np.errstate(all="ignore"):
                return [self._new_register(function(*constants))]
        results = [self._new_register() for _ in eqn.outvars]
        self._steps.append((kind, function, _getter(operands), results))
        return results


def _getter(indices: Sequence[int]) -> Callable[[list[Any]], Args]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _apply_rule(name: str, eqn: Any, site: Site) -> tuple[_StepKind, Callable[..., Any]]:
    try:
        if name in _RULES:
            effect = _RULES[name](eqn, site)
            may_block = inspect.isgeneratorfunction(effect)
            return _StepKind.BLOCKING if may_block else _StepKind.EFFECT, effect
        if name in lax_rules.RULES:
            kind = _StepKind.VALUES if eqn.primitive.multiple_results else _StepKind.VALUE
            return kind, lax_rules.RULES[name](eqn)
    except NotImplementedError as what:
        raise _unsupported(what, site) from None
    raise _unsupported(f"the primitive {name}", site)


def _unsupported(what: object, site: Site) -> NotImplementedError:
    return NotImplementedError(f"The interpreter does not model {what}, used at {site}")


def _cond(eqn: Any, site: Site) -> Effect:
    branches = [KernelProgram(branch, site) for branch in eqn.params["branches"]]
    return lambda wg, args: branches[int(args[0])].run(wg, args[1:])


def _while(eqn: Any, site: Site) -> Effect:
    cond, body = (KernelProgram(eqn.params[name], site) for name in ("cond_jaxpr", "body_jaxpr"))
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]

    def loop(wg: Warpgroup, args: Args) -> Coroutine[Args]:
        cond_consts, body_consts = args[:body_start], args[body_start:carry_start]
        carry = args[carry_start:]
        while (yield from cond.run(wg, (*cond_consts, *carry)))[0]:
            carry = yield from body.run(wg, (*body_consts, *carry))
        return carry

    return loop


def _scan(eqn: Any, site: Site) -> Effect:
    body = KernelProgram(eqn.params["jaxpr"], site)
    num_consts, num_carry, num_xs = (len(list(x)) for x in eqn.params["ft_in"].unpack())
    if num_xs or len(eqn.outvars) > num_carry:  # Mosaic GPU does not lower one either.
        raise _unsupported("a scan that is not a fori_loop", site)

    def loop(wg: Warpgroup, args: Args) -> Coroutine[Args]:
        consts, carry = args[:num_consts], args[num_consts:]
        for _ in range(eqn.params["length"]):
            carry = yield from body.run(wg, (*consts, *carry))
        return carry

    return loop


def _allocator(
    name: str, aval: Any, transforms: Sequence[Any], site: Site
) -> Callable[[int], Buffer]:
    """A function from the number of warpgroups to a fresh allocation."""
    if type(aval).__name__ == "WGMMAAbstractAccumulatorRef":
        return lambda _: WgmmaAccumulator("accumulator", np.zeros(aval.shape, aval.dtype))
    if type(getattr(aval, "dtype", None)).__name__ == "BarrierType":
        names = [f"{name}{list(i) or ''}" for i in np.ndindex(*aval.shape)]
        return lambda warpgroups: block.MBarrierArray(
            name, np.reshape([block.MBarrier(x, aval.dtype, warpgroups) for x in names], aval.shape)
        )
    if type(aval).__name__ == "AbstractRefUnion":
        # Stored as `[stage, byte]`, over which the members alias. 0xFF bytes are NaN in any float.
        members = jax.tree.leaves(aval.refs, is_leaf=lambda x: hasattr(x, "transforms"))
        layouts = transforms or [getattr(x, "transforms", ()) for x in members]  # As in JAX 0.11.
        shape, *others = {(x.shape[0], math.prod(x.shape[1:]) * x.dtype.itemsize) for x in members}
        if others or len(members) > len(aval.refs):
            what = "a RefUnion whose members differ in the number or size of their stages"
            raise _unsupported(what, site)
        if aval.memory_space == plgpu.TMEM:
            return lambda _: TensorMemory(name, np.full(shape, 0xFF, np.uint8))
        return lambda _: SharedMemory(name, np.full(shape, 0xFF, np.uint8), layouts)
    if aval.memory_space == plgpu.TMEM and len(aval.shape) == 2 and not transforms:
        return lambda _: TensorMemory(name, uninitialised(aval.shape, aval.dtype))
    is_plain = type(aval).__name__ == "AbstractRef" and isinstance(aval.dtype, np.dtype)
    if not is_plain or aval.memory_space != plgpu.SMEM:
        raise _unsupported(f"an allocation of {aval}", site)
    fresh = uninitialised(logical_shape(aval.shape, transforms), aval.dtype)
    return lambda _: SharedMemory(name, fresh.copy(), [transforms])


def _run_scoped(eqn: Any, site: Site) -> Effect:
    jaxpr, is_collective = eqn.params["jaxpr"], bool(eqn.params["collective_axes"])
    body = KernelProgram(jaxpr, site, consts_are_args=True)
    allocated = [*jaxpr.constvars, *jaxpr.invars][len(eqn.invars) :]
    allocators = [
        _allocator(site.scratch_names.get(var, f"scoped_{i}"), var.aval, transforms, site)
        for i, (var, transforms) in enumerate(zip(allocated, eqn.params["ref_transforms"]))
    ]

    def run_scoped(wg: Warpgroup, args: Args) -> Coroutine[Args]:
        scopes = wg.block.collective_scopes if is_collective else {}
        wg.scopes_entered[site] += 1
        if (key := (site, wg.scopes_entered[site])) not in scopes:
            buffers = [allocate(wg.block.num_warpgroups) for allocate in allocators]
            scopes[key] = block.ScopedBuffers(
                buffers, wg.block.num_warpgroups if is_collective else 1
            )
        scope = scopes[key]
        results = yield from body.run(wg, (*args, *scope.buffers))
        scope.users -= 1
        if not scope.users:
            for buffer in scope.buffers:
                buffer.free()
        return results

    return run_scoped


def _warp_map(eqn: Any, site: Site) -> Effect:
    """The warps run in turn on their warpgroup's clock, which is sound if only one does work."""
    (mesh,), (jaxpr,) = eqn.params["meshes"], eqn.params["jaxprs"]
    body = KernelProgram(jaxpr, site)

    def warp_map(wg: Warpgroup, args: Args) -> Coroutine[Args]:
        busy_warps = 0
        for wg.warp in range(_WARPS):
            wg.axes[mesh.axis_name], (_, before) = np.int32(wg.warp), wg.tick()
            yield from body.run(wg, args)
            busy_warps += wg.clock.seen[wg.index] > before
        wg.warp = None
        if busy_warps > 1:
            raise _unsupported("a warp_map in which several warps use memory or barriers", site)
        return ()

    return warp_map


_CONTROL_FLOW: dict[str, Rule] = {
    "cond": _cond,
    "mpmd_map": _warp_map,
    "run_scoped": _run_scoped,
    "scan": _scan,
    "while": _while,
}
