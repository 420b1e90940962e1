"""Automatic mesh axes, whose shardings only the compiler knows: `custom_partitioning`."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.experimental import custom_partitioning as partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from maskattn._base import compat
from maskattn._base.arrays import Shape
from maskattn._base.records import axes_of
from maskattn._sharding.backend_pass import Args, BackendPass
from maskattn._sharding.layout import MeshLayout


def run(pass_: BackendPass, args: Args) -> Any:
    # Each shard is traced at compile time, after the caller's `with` blocks have ended.
    config: Any = jax.config
    settings = config.jax_enable_x64, config.jax_default_matmul_precision, config.jax_default_device
    # `custom_partitioning` rejects a function that has constants, and `jit` hides them.
    fn = partitioning.custom_partitioning(lambda args: jax.jit(lambda args: pass_.run(args))(args))
    fn.def_partition(
        functools.partial(_partition, pass_, settings),
        decode_shardings=False,  # Few KV heads get part of a mesh axis, which JAX cannot decode.
        sharding_rule=_sharding_rule(pass_, args),
    )
    return fn(args)


def _sharding_rule(pass_: BackendPass, args: Args) -> partitioning.SdyShardingRule:
    """Tells Shardy which axes of the arguments and results are sharded alike."""
    problem, batch = args[0], args[-1].batch
    heads, key_heads = problem.heads, problem.key_heads
    # Shardy's factor for each (axis letter or batch axis, size). Other axes are replicated.
    factors: dict[tuple[str, int], Any] = {("t", problem.queries): "T", ("k", problem.keys): "S"}
    factors |= {(str(i), size): f"batch{i}" for i, size in enumerate(batch)}
    factors["n", key_heads] = "K"
    is_gqa = 1 < key_heads < heads
    factors["n", heads] = partitioning.CompoundFactor("K", "group") if is_gqa else "N"
    replicated: list[str] = []

    def mapping(axes: str, x: jax.Array) -> partitioning.ArrayMapping:
        names = []
        for axis in zip((*map(str, range(len(batch))), *axes), x.shape, strict=True):
            if axis not in factors:
                replicated.append(f"whole{len(replicated)}")
            names.append(factors[axis] if axis in factors else replicated[-1])
        return partitioning.ArrayMapping(*names)

    mappings = lambda *trees: tuple(map(mapping, *map(jax.tree.leaves, trees)))
    return partitioning.SdyShardingRule(
        mappings(axes_of(args), args),
        mappings(*pass_.result_axes_and_types(args)),
        need_replication_factors=tuple(replicated),
        **({"group": heads // key_heads} if is_gqa else {}),
    )


def _partition(pass_: BackendPass, settings: Any, _mesh: Any, types: Any, _results: Any) -> Any:
    (global_args,), (x64, precision, device) = types, settings
    mesh, layout = _infer_layout(global_args[0], global_args[-1].batch)
    in_shard_map = mesh.size < global_args[0].query.sharding.num_devices
    if in_shard_map and pass_.communicates(layout, global_args):
        # XLA shows this callback one instance of the `shard_map`, and cannot place its collectives.
        raise ValueError(
            "Inside a shard_map over only some of a mesh's axes, attention cannot communicate "
            "along the automatic ones, as it must for a sharded sequence, for fewer key heads "
            "than devices, and for the gradient of a bias, scale or slopes that devices share. "
            "Make the other axes explicit, or add them to the shard_map's axis_names."
        )

    @compat.standard_settings()
    def run_shard(args: Args) -> Any:
        with (
            jax.enable_x64(x64),
            jax.default_matmul_precision(precision),
            jax.default_device(device),
            jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
            compat.partitioning(True),
        ):
            return pass_.run_shard(layout, global_args, args)

    specs = pass_.specs(layout, global_args)
    in_shardings, out_shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return mesh, run_shard, out_shardings, (in_shardings,)


def _infer_layout(problem: Any, batch: Shape) -> tuple[Mesh, MeshLayout]:
    """Recovers the shardings of Q and K. A mesh of prime-sized axes can express any of them."""
    query, key, rank = problem.query, problem.source.key, problem.query.ndim
    key_shards = compat.shard_indices(key)
    if key.ndim > rank:  # Paged KV: the page and token axes count as one unsharded sequence axis.
        key_shards = np.delete(key_shards, -4, axis=1)
        key_shards[:, -3] = 0
    query_shards, key_shards = np.broadcast_arrays(compat.shard_indices(query), key_shards)
    for shards in key_shards, 0 * key_shards:  # If no mesh fits both, K is treated as replicated.
        if (axes := _prime_axes(np.column_stack([query_shards, shards]))) is not None:
            break
    else:
        raise ValueError(
            f"query has the sharding {query.sharding}, which does not follow the order of the "
            "program's devices. Use one mesh for the whole program."
        )
    sizes = {f"axis{i}": size for i, (size, _) in enumerate(axes)}
    steps = dict(zip(sizes, (step for _, step in axes), strict=True))
    spec = tuple(
        tuple(sorted((name for name in sizes if steps[name][dim]), key=lambda n: -steps[n][dim]))
        for dim in range(2 * rank)
    )
    # Only the mesh's shape matters: compiled code identifies a device by its index in the program.
    devices = np.array(list(query.sharding.device_set)[: len(query_shards)])
    mesh = Mesh(devices.reshape(tuple(sizes.values())), tuple(sizes), (AxisType.Auto,) * len(sizes))
    shapes = batch + query.shape[-3:], key.shape
    return mesh, MeshLayout.choose(sizes, shapes, (spec[:rank], spec[rank:]))


def _prime_axes(shards: np.ndarray) -> list[tuple[int, np.ndarray]] | None:
    """Factors the devices into mesh axes `(size, step)`. Along one, `shards` rises by `step`."""
    if (count := len(shards)) == 1:
        return None if shards.any() else []
    for size in range(2, count + 1):
        if count % size or any(size % n == 0 for n in range(2, math.isqrt(size) + 1)):
            continue
        rows, step = shards.reshape(-1, size, shards.shape[1]), shards[1] - shards[0]
        is_regular = (step >= 0).all() and (np.diff(rows, axis=1) == step).all()
        if is_regular and (major := _prime_axes(rows[:, 0])) is not None:
            return [*major, (size, step)]
    return None
