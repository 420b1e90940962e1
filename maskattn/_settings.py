"""The JAX settings that attention's own code runs under, whatever the caller's are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard() -> Iterator[None]:
    """A context or a decorator, for each place where JAX may enter this package.

    Half precision is widened on purpose, which strict promotion would refuse. And hidden scores are
    `-inf`, which `debug_infs` would report if `disable_jit` showed it every step. Tracing a kernel
    fails JAX's check for leaked tracers, which still covers the caller's own traces.
    """
    promotion = jax.numpy_dtype_promotion("standard")
    with promotion, jax.disable_jit(False), jax.check_tracer_leaks(False):
        yield
