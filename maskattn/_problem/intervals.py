"""Interval arithmetic on a mask's program, to classify most tiles without evaluating their pairs.

Only int32 and boolean values are tracked. Any other is unbounded, so its tile counts as partial.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from maskattn._base.checks import INT32
from maskattn._problem.programs import PLAIN, Op, Program

# Monotone in each argument, so their extremes lie at the corners.
_MONOTONE = {"add", "clamp", "ge", "gt", "le", "lt", "max", "min", "mul", "neg", "not", "select_n"}
_MONOTONE |= {"sign", "sub"}
_MAY_OVERFLOW = "abs", "add", "integer_pow", "mul", "neg", "square", "sub"
_NO_OVERFLOW = 0.999 * 2**31  # Overflow is tested in float32, so this allows for its rounding.


class Interval(NamedTuple):
    low: jax.Array
    high: jax.Array

    @staticmethod
    def unbounded(dtype: np.dtype) -> "Interval":
        ends = (False, True) if dtype == np.bool_ else np.array([INT32.min, INT32.max], np.int32)
        return Interval(*map(jnp.asarray, ends))

    @staticmethod
    def around(values: Sequence[jax.Array]) -> "Interval":
        return Interval(*(functools.reduce(fn, values) for fn in (jnp.minimum, jnp.maximum)))

    def where(self, holds: jax.Array, other: "Interval") -> "Interval":
        return Interval(*(jnp.where(holds, *pair) for pair in zip(self, other, strict=True)))


def bounds(program: Program, read: Callable[[Any], Interval]) -> Interval:
    """Bounds on the program's result, given bounds on its inputs."""
    values: dict[int, Interval] = {}
    for n in program.needed(program.outputs):
        op = program.ops[n]
        dtypes = {program.ops[m].dtype for m in (n, *op.args)}
        if not dtypes <= {np.dtype(np.int32), np.dtype(np.bool_)}:
            values[n] = Interval.unbounded(op.dtype)
        elif op.name == "input":
            values[n] = read(*op.settings)
        elif op.name == "constant":
            values[n] = Interval.around([jnp.asarray(op.value)])
        else:
            values[n] = _apply(op, [values[m] for m in op.args]) or Interval.unbounded(op.dtype)
    return values[program.outputs[0]]


def _apply(op: Op, args: Sequence[Interval]) -> Interval | None:
    name, (x, *rest), unbounded = op.name, args, Interval.unbounded(op.dtype)
    corners = list(itertools.product(*args))
    at_corners = lambda: Interval.around([PLAIN[name](*at, *op.settings) for at in corners])
    is_logic = op.dtype == np.bool_ and name in ("and", "or")
    if name in _MONOTONE or is_logic or (name == "convert_element_type" and op.dtype == np.int32):
        result = at_corners()
    elif name in ("abs", "square", "integer_pow"):
        at_zero = PLAIN[name](jnp.clip(0, x.low, x.high), *op.settings)
        result = Interval.around([*at_corners(), at_zero])
    elif name in ("eq", "ne"):
        (y,) = rest
        must, may = (x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high)
        return Interval(must, may) if name == "eq" else Interval(~may, ~must)
    elif name == "div":
        return at_corners().where(rest[0].low > 0, unbounded)
    elif name == "rem":  # Monotone in the dividend while the quotient is constant.
        (y,), most = rest, rest[0].high - 1
        same_quotient = (y.low == y.high) & (lax.div(x.low, y.low) == lax.div(x.high, y.low))
        whole = Interval(jnp.where(x.low < 0, -most, 0), jnp.where(x.high > 0, most, 0))
        return at_corners().where(same_quotient, whole).where(y.low > 0, unbounded)
    else:
        return None
    if name not in _MAY_OVERFLOW:
        return result
    wide = (PLAIN[name](*(jnp.float32(v) for v in at), *op.settings) for at in corners)
    return result.where(functools.reduce(jnp.maximum, map(jnp.abs, wide)) < _NO_OVERFLOW, unbounded)
