"""Errors for the derivatives that the blockwise backends lack, which say what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


def _refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise TypeError(
        "maskattn's blockwise implementations have first derivatives in reverse mode only, and "
        "came under forward-mode or higher-order differentiation. Pass "
        'implementation="reference", which is differentiable to any order.'
    )


def _map_tangent(_: Any, args: Any, axes: Any) -> Any:
    """A `custom_vjp` refuses many tangents of one primal, as in `jacfwd`, before anything runs."""
    if axes[0] is not None and axes[1] is None:
        _refuse()
    return _tangent_p.bind(*args), axes[0]


# The identity on tangents. Reverse mode only ever transposes it; forward mode would run it. Its
# second argument is an empty slice of the primal, which shows whether `vmap` maps that too.
_tangent_p = Primitive("maskattn_reverse_only")
_tangent_p.def_abstract_eval(lambda x, _: x)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.primitive_jvps[_tangent_p] = _refuse
ad.primitive_transposes[_tangent_p] = lambda cotangent, *_: [cotangent, None]
batching.fancy_primitive_batchers[_tangent_p] = _map_tangent


@jax.custom_jvp
def no_forward_mode(x: jax.Array) -> jax.Array:
    """The identity. It goes before a `custom_vjp`, whose own refusal names no remedy."""
    return x


no_forward_mode.defjvp(lambda xs, tangents: (xs[0], _tangent_p.bind(tangents[0], xs[0][..., :0])))


def no_derivative[F: Callable[..., Any]](fn: F) -> F:
    """`fn`, which refuses to be differentiated."""
    guarded: Any = jax.custom_jvp(lambda *args: fn(*args))
    guarded.defjvp(_refuse)
    return guarded
