"""Translates a kernel's jaxpr, once, into steps that a warpgroup can run quickly.

This module owns control flow and allocation. Calls are inlined and constants folded.
"""

import dataclasses
import enum
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend import core

from maskattn.pallas.interpreter import gpu_rules, lax_rules, tensor_rules
from maskattn.pallas.interpreter.block import (
    Barrier,
    Barriers,
    Coroutine,
    Registers,
    Scope,
    Warpgroup,
)
from maskattn.pallas.interpreter.gpu_rules import Args, Effect
from maskattn.pallas.interpreter.memory import Memory, SharedMemory, TensorMemory, unwritten
from maskattn.pallas.interpreter.views import logical_shape

# For each primitive that only calls a jaxpr, the parameter that holds it.
_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}
_WARPS = 4
_RULES = gpu_rules.RULES | tensor_rules.RULES


class Origin(NamedTuple):
    """What messages need to know about a kernel's source."""

    site: Callable[[Sequence[core.JaxprEqn]], object]  # Prints as the lines of nested equations.
    names: Mapping[core.Var, str]  # What the body calls its scratch.
    callers: tuple[core.JaxprEqn, ...] = ()  # Around the jaxpr at hand, innermost first.

    def inside(self, eqn: core.JaxprEqn) -> "Origin":
        return self._replace(callers=(eqn, *self.callers))

    def here(self) -> object:
        return self.site(self.callers)


class _Kind(enum.Enum):
    VALUE = enum.auto()  # function(*args) is the result.
    VALUES = enum.auto()  # function(*args) is a sequence of results.
    EFFECT = enum.auto()  # function(thread, args) is the result, if there is one.
    BLOCKING = enum.auto()  # function(thread, args) is a coroutine that returns the results.


class _Step(NamedTuple):
    kind: _Kind
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Args]
    results: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Program:
    """Steps over a list of slots, which starts as the arguments followed by `constants`."""

    constants: Sequence[Any]
    steps: Sequence[_Step]
    outputs: Sequence[int]

    def run(self, thread: Warpgroup, args: Args) -> Coroutine[list[Any]]:
        slots = [*args, *self.constants]
        value, effect, blocking = _Kind.VALUE, _Kind.EFFECT, _Kind.BLOCKING
        for kind, function, operands, results in self.steps:
            if kind is value:
                slots[results[0]] = function(*operands(slots))
            elif kind is effect:
                result = function(thread, operands(slots))
                if results:
                    slots[results[0]] = result
            else:
                if kind is blocking:
                    values = yield from function(thread, operands(slots))
                else:
                    values = function(*operands(slots))
                for slot, result in zip(results, values, strict=True):
                    slots[slot] = result
        return [slots[slot] for slot in self.outputs]


def translate(jaxpr: Any, source: Origin, *, open_consts: bool = False) -> Program:
    """Returns the program of `jaxpr`. With `open_consts`, its constants are arguments too."""
    count = len(jaxpr.invars) + (len(jaxpr.constvars) if open_consts else 0)
    builder = _Builder(count)
    outputs = builder.inline(jaxpr, range(count), source)
    return Program(builder.slots[count:], builder.steps, outputs)


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Args]:
    if len(slots) > 1:
        return operator.itemgetter(*slots)
    return operator.itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


class _Builder:
    """Collects the steps of one program. A slot holds None unless its value is a constant."""

    def __init__(self, num_args: int) -> None:
        self.slots: list[Any] = [None] * num_args
        self.steps: list[_Step] = []

    def inline(self, jaxpr: Any, args: Sequence[int], source: Origin) -> list[int]:
        variables = [*jaxpr.constvars, *jaxpr.invars]
        if len(args) < len(variables):
            consts = map(self._constant, jaxpr.consts, jaxpr.constvars)
            args = [*consts, *args]
        env = dict(zip(variables, args, strict=True))

        def slot(atom: Any) -> int:
            return self._constant(atom.val, atom) if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.eqns:
            results = self._add(eqn, [slot(atom) for atom in eqn.invars], source.inside(eqn))
            env.update(zip(eqn.outvars, results, strict=True))
        return [slot(atom) for atom in jaxpr.outvars]

    def _new_slot(self, value: Any = None) -> int:
        self.slots.append(value)
        return len(self.slots) - 1

    def _constant(self, value: Any, atom: Any) -> int:
        return self._new_slot(np.asarray(value).astype(atom.aval.dtype)[()])

    def _add(self, eqn: Any, operands: list[int], source: Origin) -> list[int]:
        name = eqn.primitive.name.removesuffix("_p")  # JAX 0.11 has a few such names.
        if name in _CALLS:
            return self.inline(eqn.params[_CALLS[name]], operands, source)
        if name in lax_rules.IDENTITIES:
            return operands
        if name in _CONTROL_FLOW:
            kind, function = _Kind.BLOCKING, _CONTROL_FLOW[name](eqn, source)
        else:
            kind, function = self._leaf(name, eqn, source.here())
        known = [self.slots[slot] for slot in operands]
        if kind is _Kind.VALUE and all(value is not None for value in known):
            with np.errstate(all="ignore"):
                return [self._new_slot(function(*known))]
        results = [self._new_slot() for _ in eqn.outvars]
        self.steps.append(_Step(kind, function, _getter(operands), results))
        return results

    def _leaf(self, name: str, eqn: Any, site: object) -> tuple[_Kind, Callable[..., Any]]:
        try:
            if name in _RULES:
                effect = _RULES[name](eqn, site)
                blocks = inspect.isgeneratorfunction(effect)
                return _Kind.BLOCKING if blocks else _Kind.EFFECT, effect
            kind = _Kind.VALUES if eqn.primitive.multiple_results else _Kind.VALUE
            return kind, lax_rules.function(eqn)
        except NotImplementedError as what:
            raise _unsupported(what, site) from None


def _unsupported(what: object, site: object) -> NotImplementedError:
    return NotImplementedError(f"The interpreter does not model {what}, used at {site}")


def _cond(eqn: Any, source: Origin) -> Effect:
    branches = [translate(branch, source) for branch in eqn.params["branches"]]
    return lambda thread, args: branches[int(args[0])].run(thread, args[1:])


def _while(eqn: Any, source: Origin) -> Effect:
    cond, body = (translate(eqn.params[name], source) for name in ("cond_jaxpr", "body_jaxpr"))
    body_start = eqn.params["cond_nconsts"]
    carry_start = body_start + eqn.params["body_nconsts"]

    def loop(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        cond_consts, body_consts = args[:body_start], args[body_start:carry_start]
        carry = args[carry_start:]
        while (yield from cond.run(thread, (*cond_consts, *carry)))[0]:
            carry = yield from body.run(thread, (*body_consts, *carry))
        return carry

    return loop


def _scan(eqn: Any, source: Origin) -> Effect:
    body = translate(eqn.params["jaxpr"], source)
    num_consts, num_carry, _ = (len(list(part)) for part in eqn.params["ft_in"].unpack())
    order = range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]
    stacked = [var.aval for var in eqn.outvars[num_carry:]]

    def scan(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        consts, rest = args[:num_consts], args[num_consts:]
        carry, xs = rest[:num_carry], rest[num_carry:]
        ys = [np.empty(aval.shape, aval.dtype) for aval in stacked]
        for i in order:
            results = yield from body.run(thread, (*consts, *carry, *[x[i] for x in xs]))
            carry = results[:num_carry]
            for y, result in zip(ys, results[num_carry:], strict=True):
                y[i] = result
        return [*carry, *ys]

    return scan


def _is_accumulator(aval: Any) -> bool:
    return type(aval).__name__ == "WGMMAAbstractAccumulatorRef"


def _allocator(
    name: str, aval: Any, transforms: Sequence[Any], site: object
) -> Callable[[int], Memory]:
    """Returns a function from the number of warpgroups to a fresh allocation."""
    if _is_accumulator(aval):
        return lambda _: Registers("accumulator", np.zeros(aval.shape, aval.dtype))
    if type(getattr(aval, "dtype", None)).__name__ == "BarrierType":

        def barriers(num_threads: int) -> Memory:
            data = np.empty(aval.shape, object)
            for i in np.ndindex(*aval.shape):
                kind = aval.dtype.num_arrivals, num_threads, aval.dtype.orders_tensor_core
                data[i] = Barrier(f"{name}{list(i) or ''}", *kind)
            return Barriers(name, data)

        return barriers
    if type(aval).__name__ == "AbstractRefUnion":
        # Members whose slots are as large overlap slot by slot. 0xFF bytes are NaN in any float.
        members = jax.tree.leaves(aval.refs, is_leaf=lambda x: hasattr(x, "transforms"))
        named = transforms or [getattr(x, "transforms", ()) for x in members]  # As in JAX 0.11.
        slots = {(x.shape[0], math.prod(x.shape[1:]) * x.dtype.itemsize) for x in members}
        if len(slots) > 1 or len(members) > len(aval.refs):
            raise _unsupported(
                "a RefUnion whose members differ in the number or size of their slots", site
            )
        if aval.memory_space == plgpu.TMEM:
            return lambda _: TensorMemory(name, np.full(min(slots), 0xFF, np.uint8))
        return lambda _: SharedMemory(name, np.full(min(slots), 0xFF, np.uint8), named)
    if aval.memory_space == plgpu.TMEM and len(aval.shape) == 2 and not transforms:
        return lambda _: TensorMemory(name, unwritten(aval.shape, aval.dtype))
    is_plain = type(aval).__name__ == "AbstractRef" and isinstance(aval.dtype, np.dtype)
    if not is_plain or aval.memory_space != plgpu.SMEM:
        raise _unsupported(f"an allocation of {aval}", site)
    fresh = unwritten(logical_shape(aval.shape, transforms), aval.dtype)
    return lambda _: SharedMemory(name, fresh.copy(), [transforms])


def _run_scoped(eqn: Any, source: Origin) -> Effect:
    jaxpr, site = eqn.params["jaxpr"], source.here()
    body = translate(jaxpr, source, open_consts=True)
    allocated = [*jaxpr.constvars, *jaxpr.invars][len(eqn.invars) :]
    allocators = [
        _allocator(source.names.get(var, f"scoped_{i}"), var.aval, transforms, site)
        for i, (var, transforms) in enumerate(zip(allocated, eqn.params["ref_transforms"]))
    ]

    def run_scoped(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        count, is_collective = thread.block.num_threads, bool(eqn.params["collective_axes"])
        scopes = thread.block.collective_scopes if is_collective else {}
        thread.scopes_entered[site] += 1
        if (key := (site, thread.scopes_entered[site])) not in scopes:
            buffers = [allocate(count) for allocate in allocators]
            scopes[key] = Scope(buffers, users=count if is_collective else 1)
        results = yield from body.run(thread, (*args, *scopes[key].buffers))
        scopes[key].leave()
        return results

    return run_scoped


def _run_state(eqn: Any, source: Origin) -> Effect:
    jaxpr = eqn.params["jaxpr"]
    body = translate(jaxpr, source)
    if not any(_is_accumulator(var.aval) for var in jaxpr.invars):
        raise _unsupported("run_state without an accumulator", source.here())

    def run_state(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        # The values that the body closes over become refs too.
        refs = [x if isinstance(x, Memory) else Registers("value", np.array(x)) for x in args]
        yield from body.run(thread, refs)
        thread.wait(thread.products, 0)
        return [x if x is ref else ref.data[()] for x, ref in zip(args, refs, strict=True)]

    return run_state


def _warp_map(eqn: Any, source: Origin) -> Effect:
    """The warps run in turn on their warpgroup's clock, which is sound if only one works."""
    (mesh,), (jaxpr,), site = eqn.params["meshes"], eqn.params["jaxprs"], source.here()
    body = translate(jaxpr, source)

    def warp_map(thread: Warpgroup, args: Args) -> Coroutine[Args]:
        busy = 0
        for thread.warp in range(_WARPS):
            thread.axes[mesh.axis_name], before = np.int32(thread.warp), thread.tick()
            yield from body.run(thread, args)
            busy += thread.clock.seen[thread.index] > before[1]
        thread.warp = None
        if busy > 1:
            raise _unsupported("a warp_map in which several warps use memory or barriers", site)
        return ()

    return warp_map


_CONTROL_FLOW: dict[str, Callable[[Any, Origin], Effect]] = {
    "cond": _cond,
    "mpmd_map": _warp_map,
    "run_scoped": _run_scoped,
    "run_state": _run_state,
    "scan": _scan,
    "while": _while,
}
