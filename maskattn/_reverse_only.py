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


# The identity on tangents. Reverse mode only ever transposes it; forward mode would run it.
_tangent_p = Primitive("maskattn_reverse_only")
_tangent_p.def_abstract_eval(lambda x: x)
_tangent_p.def_impl(_refuse)
mlir.register_lowering(_tangent_p, _refuse)
ad.deflinear2(_tangent_p, lambda cotangent, _: [cotangent])
# A `custom_vjp` refuses mapped tangents, such as `jacfwd`'s, before anything runs.
batching.fancy_primitive_batchers[_tangent_p] = lambda _, tangents, axes: (
    (_tangent_p.bind(*tangents), None) if axes[0] is None else _refuse()
)


@jax.custom_jvp
def no_forward_mode(x: jax.Array) -> jax.Array:
    """The identity. It goes before a `custom_vjp`, whose own refusal names no remedy."""
    return x


no_forward_mode.defjvp(lambda primals, tangents: (primals[0], _tangent_p.bind(tangents[0])))


def no_derivative[F: Callable[..., Any]](fn: F) -> F:
    """`fn`, which refuses to be differentiated."""
    guarded: Any = jax.custom_jvp(lambda *args: fn(*args))
    guarded.defjvp(_refuse)
    return guarded
