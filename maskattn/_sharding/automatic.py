"""Automatic mesh axes, whose shardings only the compiler knows: `custom_partitioning`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from maskattn._sharding import layout as layouts
from maskattn._sharding.layout import Layout, Spec
from maskattn._sharding.task import Task


def run(task: Task, args: tuple[Any, ...]) -> Any:
    # `custom_partitioning` refuses a function with constants, and `jit` keeps them to itself.
    partitioned = custom_partitioning(lambda args: jax.jit(task.run_whole)(args))
    partitioned.def_partition(
        functools.partial(_partition, task, _current_settings()),
        decode_shardings=False,  # JAX cannot name a part of a mesh axis, which few key heads get.
        sharding_rule=_rule(task, args),
    )
    return partitioned(args)


def _rule(task: Task, args: tuple[Any, ...]) -> SdyShardingRule:
    """Tells the compiler which axes of the arguments and results go together."""
    rank, problem = len(task.mapped_sizes), args[0]
    batch, queries, heads, _ = problem.query.shape[rank:]
    _, keys, key_heads, _ = problem.key.shape[rank:]
    factors: dict[tuple[str, int], Any] = {("b", batch): "b", ("t", queries): "t", ("s", keys): "s"}
    factors |= {(str(i), size): f"vmap{i}" for i, size in enumerate(task.mapped_sizes)}
    factors["n", key_heads] = "k"
    grouped = 1 < key_heads < heads
    factors["n", heads] = CompoundFactor("k", "g") if grouped else "n"
    unrelated: list[str] = []

    def mapping(roles: str, shape: Sequence[int]) -> ArrayMapping:
        names = []
        for key in zip((*map(str, range(rank)), *roles), shape, strict=True):
            if key not in factors:
                unrelated.append(f"whole{len(unrelated)}")
            names.append(factors[key] if key in factors else unrelated[-1])
        return ArrayMapping(*names)

    def mappings(roles: Any, shapes: Any) -> tuple[ArrayMapping, ...]:
        nested = jax.tree.map(mapping, roles, shapes)
        return tuple(jax.tree.leaves(nested, is_leaf=lambda x: isinstance(x, ArrayMapping)))

    return SdyShardingRule(
        mappings(task.arg_roles(problem), jax.tree.map(lambda x: x.shape, args)),
        mappings(task.result_roles(problem), task.result_shapes(problem)),
        need_replication_factors=tuple(unrelated),
        **({"g": heads // key_heads} if grouped else {}),
    )


def _current_settings() -> list[Callable[[], AbstractContextManager[Any]]]:
    """A device's part is traced during compilation, after the caller's `with` blocks have ended."""
    config: Any = jax.config
    return [
        functools.partial(jax.enable_x64, config.jax_enable_x64),
        functools.partial(jax.default_matmul_precision, config.jax_default_matmul_precision),
        functools.partial(jax.default_device, config.jax_default_device),
        functools.partial(jax.sharding.use_abstract_mesh, AbstractMesh((), ())),
    ]


def _partition(task: Task, settings: Any, _mesh: Any, operands: tuple[Any], _results: Any) -> Any:
    (whole,) = operands
    mesh, layout = _find_layout(task, whole[0])
    if mesh.size < whole[0].query.sharding.num_devices and task.communicates(layout, whole):
        # XLA shows this callback one instance of the `shard_map`, and cannot place its collectives.
        raise ValueError(
            "Inside a shard_map over only some of a mesh's axes, attention cannot communicate "
            "along the automatic ones, as it must for a sharded sequence, for fewer key heads "
            "than devices, and for the gradient of a bias, scale or slopes that devices share. "
            "Make the other axes explicit, or add them to the shard_map's axis_names."
        )
    in_specs, out_specs = task.specs(layout, whole)
    place = functools.partial(jax.tree.map, lambda spec: NamedSharding(mesh, spec))

    def part(args: tuple[Any, ...]) -> Any:
        with ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting())
            return task.run_part(layout, whole, args)

    return mesh, part, place(out_specs), (place(in_specs),)


def _find_layout(task: Task, problem: Any) -> tuple[Mesh, Layout]:
    """A mesh of axes of prime size, on which any split of the query and the key has a name."""
    query, key, rank = problem.query, problem.key, problem.query.ndim
    query_parts, key_parts = map(np.array, np.broadcast_arrays(_parts(query), _parts(key)))
    if problem.page_table is not None:
        key_parts[:, -4:-2] = 0  # A pool has no batch or sequence axis.
    for parts in key_parts, 0 * key_parts:
        if (axes := _prime_axes(np.column_stack([query_parts, parts]))) is not None:
            break
    else:
        raise ValueError(
            f"query has the sharding {query.sharding}, which does not follow the order of the "
            "program's devices. Use one mesh for the whole program."
        )
    sizes = {f"axis{i}": size for i, (size, _) in enumerate(axes)}
    steps = dict(zip(sizes, (step for _, step in axes), strict=True))
    spec: Spec = tuple(
        tuple(sorted((name for name in sizes if steps[name][dim]), key=lambda n: -steps[n][dim]))
        for dim in range(2 * rank)
    )
    # Only the mesh's shape counts: the compiled part knows a device by its place in the program.
    devices = np.array(list(query.sharding.device_set)[: len(query_parts)]).reshape(
        tuple(sizes.values())
    )
    layout = layouts.choose(
        sizes, (task.mapped_sizes + query.shape[-4:], key.shape), (spec[:rank], spec[rank:])
    )
    return Mesh(devices, tuple(sizes), (AxisType.Auto,) * len(sizes)), layout


def _parts(x: Any) -> np.ndarray:
    """`[device, axis]`: which part of each axis a device holds. One row if `x` is not split."""
    # The public `devices_indices_map` fails inside a `shard_map` over some of a mesh's axes.
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.zeros((1, x.ndim), int)
    order = np.argsort(sharding.tile_assignment_devices())
    places = np.unravel_index(order, sharding.tile_assignment_dimensions())
    return np.column_stack(places[: x.ndim])


def _prime_axes(parts: np.ndarray) -> list[tuple[int, np.ndarray]] | None:
    """Folds the devices into axes, along each of which `parts` rises by a constant step."""
    count = len(parts)
    if count == 1:
        return None if parts.any() else []
    for size in range(2, count + 1):
        if count % size or any(size % n == 0 for n in range(2, math.isqrt(size) + 1)):
            continue
        rows, step = parts.reshape(-1, size, parts.shape[1]), parts[1] - parts[0]
        regular = (step >= 0).all() and (np.diff(rows, axis=1) == step).all()
        if regular and (major := _prime_axes(rows[:, 0])) is not None:
            return [*major, (size, step)]
    return None
