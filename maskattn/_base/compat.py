"""Code that depends on JAX's version or private names. For Mosaic GPU, see `mosaic.py`."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import checkify, dispatch
from jax.extend.backend import get_default_device
from jax.extend.core import Primitive, primitives

# Whether each TMA load of a kernel for sm120 also compiles to a call into the driver.
SM120_TMA_CALLS_DRIVER = jax.version.__version_info__ < (0, 12)


@contextlib.contextmanager
def standard_settings() -> Iterator[None]:
    """Resets JAX's debugging flags to their defaults, in every entry point and transform rule.

    Strict promotion would reject the deliberate upcasts from half precision. Under `disable_jit`,
    `debug_infs` would report the `-inf` of masked scores. Tracing a kernel fails JAX's check for
    leaked tracers. The caller's own traces keep their flags.
    """
    promotion, ranks = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with promotion, ranks, jax.disable_jit(False), jax.check_tracer_leaks(False):
        yield


def device_arch() -> str | None:
    """The default device's architecture, such as "sm90", if it is a real or compile-only GPU."""
    device = get_default_device()
    # JAX 0.11 gives a compile-only device's name in place of the CUDA version.
    if device.platform != "gpu" or not re.search("(?i)cuda|nvidia", device.client.platform_version):
        return None
    return "sm" + device.compute_capability.replace(".", "")


def device_sm_count() -> int | None:
    return None if device_arch() is None else get_default_device().core_count


# True while `custom_partitioning` traces the per-device function, which it does with no mesh set.
partitioning = jax.make_user_context(False)


def is_multi_device() -> bool:
    """Whether the program being traced runs on several devices."""
    return partitioning.value or jax.sharding.get_abstract_mesh().size > 1


def mesh_of(tree: object) -> jax.sharding.AbstractMesh:
    """The current mesh, or else that of the first array in `tree` that has one. May be empty."""
    current = jax.sharding.get_abstract_mesh()
    typed = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return next((mesh for mesh in (current, *typed) if not mesh.empty), current)


def await_dispatched_work() -> None:
    for array in jax.live_arrays():
        # A failed computation reports its error to whoever reads its result.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()


def weakly_typed(x: jax.Array) -> jax.Array:
    return primitives.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )


def einsum_with(
    dot_general: Callable[..., jax.Array], precision: jax.lax.PrecisionLike
) -> Callable[..., jax.Array]:
    return functools.partial(jax.numpy.einsum, precision=precision, _dot_general=dot_general)


def lower_with_devices(primitive: Primitive) -> None:
    """Has `jit` pass devices to the primitive's lowering, as `custom_partitioning` requires."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def under_checkify(primitive: Primitive, fn: Callable[..., Sequence[jax.Array]]) -> None:
    """Makes `checkify` run `fn` and its checks in place of a single-result primitive."""

    def rule(context: Any, error: Any, enabled: Any, *operands: Any, **params: Any) -> Any:
        with standard_settings():
            jaxpr = jax.make_jaxpr(functools.partial(fn, **params))(*operands)
            error, (result,) = checkify.checkify_jaxpr(context, jaxpr, enabled, error, *operands)
        return error, result

    checkify.error_checks[primitive] = rule


def shard_indices(x: jax.ShapeDtypeStruct) -> np.ndarray:
    """`[device, axis]`: which shard of each axis a device holds. One row if `x` is replicated."""
    # The public `devices_indices_map` fails inside a `shard_map` over some of a mesh's axes.
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.zeros((1, x.ndim), int)
    order = np.argsort(sharding.tile_assignment_devices())
    places = np.unravel_index(order, sharding.tile_assignment_dimensions())
    return np.column_stack(places[: x.ndim])
