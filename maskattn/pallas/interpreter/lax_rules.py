"""NumPy versions of the pure primitives, with a GPU's overflow, rounding and NaN behaviour.

Values are NumPy arrays and scalars of exactly the jaxpr's dtypes, and are never changed in place.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

type Function = Callable[..., Any]


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _is_narrow_float(dtype: Any) -> bool:
    return _is_float(dtype) and dtype.itemsize < 4


def _shift_right(kind: str, x: Any, n: Any) -> Any:
    """`kind` is NumPy's "i" for an arithmetic shift, or "u" for a logical one."""
    dtype = f"{kind}{x.dtype.itemsize}"
    return (x.view(dtype) >> n.view(dtype)).view(x.dtype)


def _select_n(eqn: Any) -> Function:
    which, *cases = (var.aval for var in eqn.invars)
    if which.shape != cases[0].shape:
        raise NotImplementedError("an implicit broadcast in select_n, which does not compile")
    if not which.shape:
        return lambda which, *cases: cases[min(max(int(which), 0), len(cases) - 1)]
    if which.dtype == np.bool_:
        return lambda which, *cases: np.where(which, cases[-1], cases[0])
    return lambda which, *cases: np.choose(which, cases, mode="clip")


# Python's operators are far faster than ufuncs on scalars, and wrap around just the same.
_OPERATORS = "abs", "add", "eq", "ge", "gt", "le", "lt", "ne", "neg", "sub", "xor"
_UFUNCS = "ceil", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "sign", "sqrt", "tanh"
_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(np, name) for name in (*_UFUNCS, "cos", "sin")},
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "is_finite": np.isfinite,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "max": np.maximum,
    "min": np.minimum,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": operator.or_,
    "pow": lambda x, y: np.power(x, y.astype(x.dtype)),
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": operator.lshift,
    "shift_right_arithmetic": functools.partial(_shift_right, "i"),
    "shift_right_logical": functools.partial(_shift_right, "u"),
    "square": np.square,
}

REDUCTIONS: dict[str, np.ufunc] = {
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "sum": np.add,
}


def _in_float32(function: Function, eqn: Any) -> Function:
    """Makes `function` compute on 8- and 16-bit floats in float32, and round once."""
    if not _is_narrow_float(eqn.invars[0].aval.dtype):
        return function
    dtype = eqn.outvars[0].aval.dtype
    return lambda *args: function(*[x.astype(np.float32) for x in args]).astype(dtype)


def _convert(eqn: Any) -> Function:
    old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if old == new:
        return lambda x: x
    if _is_float(old) and jnp.issubdtype(new, jnp.integer):  # Saturates, and NaN gives 0.
        low, high = jnp.iinfo(new).min, jnp.iinfo(new).max
        return lambda x: np.clip(np.nan_to_num(x.astype(np.float64)), low, high).astype(new)
    if _is_float(new) and new.itemsize == 1:  # Mosaic converts with `satfinite`.
        limit = float(jnp.finfo(new).max)
        return lambda x: np.clip(x.astype(np.float32), -limit, limit).astype(new)
    if _is_narrow_float(old) and new != np.float32:
        return lambda x: x.astype(np.float32).astype(new)
    return lambda x: x.astype(new)


def _bitcast_convert(eqn: Any) -> Function:
    aval = eqn.outvars[0].aval
    return lambda x: np.ascontiguousarray(x).view(aval.dtype).reshape(aval.shape)[()]


def _broadcast_in_dim(eqn: Any) -> Function:
    shape = eqn.params["shape"]
    sizes = dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape, strict=True))
    aligned = tuple(sizes.get(dim, 1) for dim in range(len(shape)))
    return lambda x: np.broadcast_to(x.reshape(aligned), shape)


def _iota(eqn: Any) -> Function:
    shape, dim, dtype = (eqn.params[name] for name in ("shape", "dimension", "dtype"))
    return lambda: np.indices(shape)[dim].astype(dtype)


def _div(eqn: Any) -> Function:
    if _is_float(eqn.outvars[0].aval.dtype):
        return _in_float32(operator.truediv, eqn)
    return lambda x, y: (x - np.fmod(x, y)) // y  # Rounds towards zero.


def _mul(eqn: Any) -> Function:
    dtype = eqn.outvars[0].aval.dtype
    if all(var.aval.dtype == dtype for var in eqn.invars):
        return _in_float32(operator.mul, eqn)
    return lambda x, y: x.astype(dtype) * y.astype(dtype)


def _round(eqn: Any) -> Function:
    def away_from_zero(x: Any) -> Any:
        whole = np.trunc(x)
        return whole + np.copysign(abs(x - whole) >= 0.5, x).astype(x.dtype)

    to_even = eqn.params["rounding_method"].name == "TO_NEAREST_EVEN"
    return _in_float32(np.rint if to_even else away_from_zero, eqn)


def _reduce(ufunc: np.ufunc, eqn: Any) -> Function:
    axes = tuple(eqn.params["axes"])
    return _in_float32(lambda x: ufunc.reduce(x, axis=axes, dtype=x.dtype), eqn)


def _reshape(eqn: Any) -> Function:
    shape, order = eqn.outvars[0].aval.shape, eqn.params.get("dimensions")
    if eqn.primitive.name == "squeeze" or order is None:
        return lambda x: x.reshape(shape)[()]
    return lambda x: x.transpose(order).reshape(shape)[()]


def _slice(eqn: Any) -> Function:
    starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
    strides = eqn.params["strides"] or (1,) * len(starts)
    return operator.itemgetter(tuple(map(slice, starts, limits, strides)))


def _split(eqn: Any) -> Function:
    cuts = np.cumsum(eqn.params["sizes"])[:-1]
    return lambda x: np.split(x, cuts, eqn.params["axis"])


# Each takes an equation, and returns the function from its operands to its result.
RULES: dict[str, Callable[[Any], Function]] = {
    "bitcast_convert_type": _bitcast_convert,
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda eqn: lambda *xs: np.concatenate(xs, eqn.params["dimension"]),
    "convert_element_type": _convert,
    "div": _div,
    "integer_pow": lambda eqn: _in_float32(lambda x: x ** eqn.params["y"], eqn),
    "iota": _iota,
    "mul": _mul,
    "reshape": _reshape,
    "round": _round,
    "select_n": _select_n,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": lambda eqn: lambda *xs: np.stack(xs, eqn.params["axis"]),
    "transpose": lambda eqn: lambda x: x.transpose(eqn.params["permutation"]),
    "unstack": lambda eqn: lambda x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    **{name: functools.partial(_in_float32, f) for name, f in _ELEMENTWISE.items()},
    **{f"reduce_{name}": functools.partial(_reduce, f) for name, f in REDUCTIONS.items()},
    **{f"mosaic_gpu_reduce_{n}": functools.partial(_reduce, f) for n, f in REDUCTIONS.items()},
}
