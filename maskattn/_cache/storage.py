"""Reads and writes a cache's slots, sequence by sequence, without moving data between devices.

The leading axes of every array are the batch. The scatter and the gather are `vmap`ped over those
axes rather than indexed by them, so that XLA can partition them.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from maskattn._base.arrays import pad_to, round_up

SLOT_MULTIPLE = 128  # Storage is padded to this, so that no backend has to pad and copy it.


def num_slots(capacity: int) -> int:
    return round_up(capacity, SLOT_MULTIPLE)


def arange(length: int, rank: int) -> jax.Array:
    """`[0, length)` along the last of `rank` axes."""
    return jax.lax.broadcasted_iota(jnp.int32, (1,) * (rank - 1) + (length,), rank - 1)


def write(stored: jax.Array, slots: jax.Array, new: jax.Array, keep: jax.Array) -> jax.Array:
    """Sets `stored[..., slots[..., t]] = new[..., t]` wherever `keep[..., t]`."""
    axis = slots.ndim - 1
    if slots.size == 1:  # XLA would turn a scatter of one token into three kernels.
        slots, new, keep = (jnp.repeat(x, 2, axis) for x in (slots, new, keep))
        keep &= arange(2, keep.ndim) == 0
    # Skipped tokens get distinct out-of-bounds indices, so the indices stay unique.
    dropped = stored.shape[axis] + arange(slots.shape[-1], slots.ndim)
    scatter = lambda x, slots, new: x.at[slots].set(new, mode="drop", unique_indices=True)
    slots = shard_like(jnp.where(keep, slots, dropped), stored, axis)
    return vmap_leading(scatter, axis)(stored, slots, shard_like(new, stored))


def read(stored: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns `stored[..., slots[..., i]]`."""
    axis = slots.ndim - 1
    return vmap_leading(lambda x, i: x[i], axis)(stored, shard_like(slots, stored, axis))


def read_or_false(flags: jax.Array, index: jax.Array) -> jax.Array:
    """`read`, with False out of range. XLA fuses this into its consumer, unlike a `write`."""
    inside = (index >= 0) & (index < flags.shape[-1])
    if flags.shape[-1] <= 1:
        return inside & flags.any(-1, keepdims=True)
    return inside & read(flags, jnp.where(inside, index, 0))


def or_any(failed: jax.Array, flags: jax.Array) -> jax.Array:
    """`failed [...]`, or whether any of a sequence's `flags [..., *rest]` is True.

    XLA fuses the computation of `flags` into this scatter, as one kernel. A reduction over a small
    batch would take two or three.
    """
    mark = lambda x, flags: x[None].at[jnp.where(flags, 0, 1)].max(True, mode="drop")[0]
    return vmap_leading(mark, failed.ndim)(shard_like(failed, flags, failed.ndim), flags)


def logical_slots(lengths: jax.Array, capacity: int) -> jax.Array:
    """`[..., capacity]`: the logical slot that each physical slot holds; negative if unused."""
    last = lengths[..., None] - 1
    return last - (last - arange(capacity, last.ndim)) % capacity


def pad_slots(x: jax.Array) -> jax.Array:
    """Pads `[..., capacity]` with zeros to the length of the storage."""
    return pad_to(x, -1, num_slots(x.shape[-1]))


def real_span(valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The index of a step's first real token, and one past its last: (0, 0) if it has none."""
    length = valid.shape[-1]
    token = arange(length, valid.ndim)
    end = jnp.max(jnp.where(valid, token + 1, 0), axis=-1, initial=0)
    first = jnp.min(jnp.where(valid, token, length), axis=-1, initial=length)
    return jnp.minimum(first, end), end


def zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding | None) -> jax.Array:
    """Zeros, sharded by as many leading entries of `sharding` as they have axes."""
    if sharding is None:
        return jnp.zeros(shape, dtype)
    sharding = _leading(sharding, len(shape))
    # Compiled, so that no device ever holds the whole array.
    make = jax.jit(_sharded_zeros, static_argnums=(0, 1, 2), out_shardings=sharding)
    return make(shape, dtype, sharding)


def _sharded_zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> jax.Array:
    """An outer `jit` needs explicit mesh axes in the type, and auto axes in a constraint."""
    mesh = sharding.mesh
    typed = _over_axes(sharding, mesh.explicit_axes) if mesh.explicit_axes else None
    x = jnp.zeros(shape, dtype, out_sharding=typed)
    if mesh.auto_axes:
        x = jax.lax.with_sharding_constraint(x, _over_axes(sharding, mesh.auto_axes))
    return x


def _over_axes(sharding: NamedSharding, axes: Sequence[object]) -> NamedSharding:
    kept = (tuple(a for a in jax.tree.leaves(entry) if a in axes) for entry in sharding.spec)
    return NamedSharding(sharding.mesh, PartitionSpec(*(entry or None for entry in kept)))


def kv_sharding(key: jax.Array) -> NamedSharding | None:
    """The explicit sharding of the batch and heads of `[..., T, K, D]`, or None if replicated."""
    sharding = jax.typeof(key).sharding
    *batch, _, heads, _ = sharding.spec
    if all(axis is None for axis in (*batch, heads)):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*batch, None, heads, None))


def token_scale_sharding(sharding: NamedSharding, batch_rank: int) -> NamedSharding:
    """The sharding of per-token scales `[..., K, slots]`, from that of `[..., slots, K, D]`."""
    spec = tuple(sharding.spec)
    return sharding.update(spec=PartitionSpec(*spec[:batch_rank], *spec[batch_rank + 1 :]))


def reshard(x: jax.Array, sharding: NamedSharding, rank: int | None = None) -> jax.Array:
    """Shards the first `rank` axes of `x`, or all, by the leading entries of `sharding`."""
    return jax.sharding.reshard(x, _leading(sharding, x.ndim if rank is None else rank))


def shard_like(x: jax.Array, like: jax.Array, rank: int | None = None) -> jax.Array:
    """Shards the first `rank` axes of `x` as those of `like`. Only explicit mesh axes need it."""
    wanted = jax.typeof(like).sharding
    for sharding in (wanted, jax.typeof(x).sharding):
        if any(axis is not None for axis in sharding.spec):
            return reshard(x, NamedSharding(sharding.mesh, wanted.spec), rank)
    return x


def _leading(sharding: NamedSharding, rank: int) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:rank]))


def vmap_leading(fn: Callable[..., jax.Array], batch_rank: int) -> Callable[..., jax.Array]:
    for _ in range(batch_rank):
        fn = jax.vmap(fn)
    return fn
