"""The operations that an `elementwise` function may use in a kernel, as Mosaic GPU lowers them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from maskattn._base.arrays import negate, where
from maskattn._problem.programs import Operations, Program
from maskattn.pallas.gpu import UnsupportedError

_DTYPES = np.float32, np.int32, np.uint32, np.bool_
_SERIES_BELOW = 1 / 16  # Below this, five Taylor terms are as exact as float32.


def _nearest(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _floor(x: jax.Array) -> jax.Array:
    return where(_nearest(x) > x, _nearest(x) - 1, _nearest(x))


def _with_sign_of(x: jax.Array, size: jax.Array) -> jax.Array:
    return where(x < 0, -size, size)


def _round(x: jax.Array, method: lax.RoundingMethod) -> jax.Array:
    if method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _nearest(x)
    whole = _floor(abs(x))
    return _with_sign_of(x, where(abs(x) - whole >= 0.5, whole + 1, whole))


def _rem(x: jax.Array, y: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.rem(x, y)
    rest = abs(x) - abs(y) * _floor(abs(x) / abs(y))
    rest = where(rest < 0, rest + abs(y), rest)  # The quotient was rounded up.
    return where(abs(x) < abs(y), x, _with_sign_of(x, rest))


def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    y = y.astype(x.dtype)
    size = jnp.exp2(y * jnp.log2(abs(x)))
    is_whole, has_sign = _nearest(y) == y, (x < 0) | (1 / x < 0)
    signed = where(has_sign & is_whole & (_nearest(y / 2) != y / 2), -size, size)
    return where((y == 0) | (x == 1), 1, where((x < 0) & negate(is_whole), jnp.nan, signed))


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    if y < 2:
        return x if y == 1 else jnp.ones((), x.dtype) if y == 0 else 1 / _integer_pow(x, -y)
    half = _integer_pow(x, y // 2)
    return half * half * x if y % 2 else half * half


def _log1p(x: jax.Array) -> jax.Array:
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5)))))
    return where(abs(x) < _SERIES_BELOW, series, jnp.log(1 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return where(abs(x) < _SERIES_BELOW, series, jnp.exp(x) - 1)


def _sign(x: jax.Array) -> jax.Array:
    signed = x if x.dtype == jnp.uint32 else where(x < 0, -1, x)
    return where(x > 0, 1, signed)


def _convert(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    if x.dtype == jnp.bool_:
        return where(x, jnp.ones((), dtype), jnp.zeros((), dtype))
    return x != 0 if dtype == jnp.bool_ else x.astype(dtype)


REWRITTEN: Operations = {
    "ceil": lambda x: -_floor(-x),
    "convert_element_type": _convert,
    "expm1": _expm1,
    "floor": _floor,
    "integer_pow": _integer_pow,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": _log1p,
    "not": lambda x: negate(x) if x.dtype == jnp.bool_ else ~x,
    "one_minus_square": lambda x: 1 - x * x,
    "pow": _pow,
    "rem": _rem,
    "round": _round,
    "sign": _sign,
    "square": lambda x: x * x,
}
NATIVE = """abs add and clamp constant div eq exp exp2 ge gt input le log log2
logistic lt max min mul ne neg or rsqrt select_n shift_left shift_right_arithmetic
shift_right_logical sqrt sub tanh xor""".split()  # noqa: SIM905


def check(program: Program) -> None:
    """Raises `UnsupportedError` unless a kernel can run the program."""
    for op in program.used():
        is_known = op.name in REWRITTEN or op.name in NATIVE
        if not is_known or op.dtype not in _DTYPES:
            what = f"{op.dtype} values" if is_known else f"the operation {op.name}"
            raise UnsupportedError(
                f"{program.name}'s fn uses {what}, which the kernels lack; rewrite it, or compute "
                "that part outside and pass it as an array"
            )
