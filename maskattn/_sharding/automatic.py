"""Automatic mesh axes, whose shardings only the compiler knows: `custom_partitioning`."""

import functools
import math
from collections.abc import Callable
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

from maskattn._base import compat
from maskattn._base.arrays import Shape
from maskattn._base.records import axes_of
from maskattn._sharding import layout as layouts
from maskattn._sharding.layout import Layout, Spec
from maskattn._sharding.task import Args, Task


def run(task: Task, args: Args) -> Any:
    # `custom_partitioning` refuses a function with constants, and `jit` keeps them to itself.
    partitioned = custom_partitioning(lambda args: jax.jit(lambda args: task.call(args))(args))
    partitioned.def_partition(
        functools.partial(_partition, task, _current_settings()),
        decode_shardings=False,  # JAX cannot name a part of a mesh axis, which few key heads get.
        sharding_rule=_rule(task, args),
    )
    return partitioned(args)


def _rule(task: Task, args: Args) -> SdyShardingRule:
    """Tells the compiler which axes of the arguments and results go together."""
    problem, batch = args[0], task.batch(args)
    heads, key_heads = problem.heads, problem.key_heads
    factors: dict[tuple[str, int], Any] = {("t", problem.queries): "t", ("k", problem.keys): "s"}
    factors |= {(str(i), size): f"batch{i}" for i, size in enumerate(batch)}
    factors["n", key_heads] = "k"
    grouped = 1 < key_heads < heads
    factors["n", heads] = CompoundFactor("k", "g") if grouped else "n"
    unrelated: list[str] = []

    def mapping(axes: str, x: jax.Array) -> ArrayMapping:
        names = []
        for key in zip((*map(str, range(len(batch))), *axes), x.shape, strict=True):
            if key not in factors:
                unrelated.append(f"whole{len(unrelated)}")
            names.append(factors[key] if key in factors else unrelated[-1])
        return ArrayMapping(*names)

    def mappings(axes: object, arrays: object) -> tuple[ArrayMapping, ...]:
        nested = jax.tree.map(mapping, axes, arrays)
        return tuple(jax.tree.leaves(nested, is_leaf=lambda x: isinstance(x, ArrayMapping)))

    return SdyShardingRule(
        mappings(axes_of(args), args),
        mappings(*task.results(args)),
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
        functools.partial(compat.partitioning, True),
    ]


def _partition(task: Task, settings: Any, _mesh: Any, operands: tuple[Any], _results: Any) -> Any:
    (whole,) = operands
    mesh, layout = _find_layout(whole[0], task.batch(whole))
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
            stack.enter_context(compat.standard_settings())
            return task.run_part(layout, whole, args)

    return mesh, part, place(out_specs), (place(in_specs),)


def _find_layout(problem: Any, batch: Shape) -> tuple[Mesh, Layout]:
    """A mesh of axes of prime size, on which any split of the query and the key has a name."""
    query, key, rank = problem.query, problem.source.key, problem.query.ndim
    by_key = compat.shard_indices(key)
    if key.ndim > rank:  # A pool's pages and their tokens stand for a sequence, and stay whole.
        by_key = np.delete(by_key, -4, axis=1)
        by_key[:, -3] = 0
    query_parts, key_parts = np.broadcast_arrays(compat.shard_indices(query), by_key)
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
    devices = np.array(list(query.sharding.device_set)[: len(query_parts)])
    mesh = Mesh(devices.reshape(tuple(sizes.values())), tuple(sizes), (AxisType.Auto,) * len(sizes))
    shapes = batch + query.shape[-3:], key.shape
    return mesh, layouts.choose(sizes, shapes, (spec[:rank], spec[rank:]))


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
