"""One pass of a backend over a mesh: what it takes and gives, and one device's part of it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._batching import Batched
from maskattn._problem import Backend, Problem
from maskattn._sharding import layout as layouts
from maskattn._sharding.layout import Axes, Layout
from maskattn._sharding.ring import Ring


@dataclasses.dataclass(frozen=True)
class Task:
    """A forward pass if `wanted` is None, and otherwise a backward pass.

    Its `args` are those of the backend's method, as global arrays. Before their own axes, all of
    them have one for each `vmap` that the task is under, of size 1 where it does not map them.
    """

    backend: Backend
    wanted: frozenset[str] | None
    mapped_sizes: tuple[int, ...] = ()

    def arg_roles(self, problem: Problem) -> tuple[Any, ...]:
        roles = layouts.problem_roles(problem)
        return (roles,) if self.wanted is None else (roles, layouts.COTANGENT_ROLES)

    def result_roles(self, problem: Problem) -> Any:
        if self.wanted is None:
            return layouts.FORWARD_ROLES
        return layouts.differentiated(layouts.problem_roles(problem), self.wanted)

    def result_shapes(self, problem: Problem) -> Any:
        rank = len(self.mapped_sizes)
        shapes = jax.tree.map(lambda x: self.mapped_sizes + x.shape[rank:], problem)
        if self.wanted is not None:
            return layouts.differentiated(shapes, self.wanted)
        *batch, queries, heads, _ = shapes.query
        return (*batch, queries, heads, shapes.value[-1]), (*batch, heads, queries)

    def specs(self, layout: Layout, args: tuple[Any, ...]) -> tuple[Any, Any]:
        """The `PartitionSpec`s of the arguments and of the results."""
        spec = lambda roles, shape: layouts.as_partition_spec(layout.spec(roles, shape))
        return (
            jax.tree.map(lambda roles, x: spec(roles, x.shape), self.arg_roles(args[0]), args),
            jax.tree.map(spec, self.result_roles(args[0]), self.result_shapes(args[0])),
        )

    def run_whole(self, args: tuple[Any, ...]) -> Any:
        return _under_vmaps(
            lambda *xs: self.call(Batched(self.backend), xs), self.mapped_sizes, args
        )

    def communicates(self, layout: Layout, whole: tuple[Any, ...]) -> bool:
        """Whether a device's part needs a collective, or to know which device it is."""
        parts = self._parts(layout, whole)
        summed: Any = [] if self.wanted is None else layouts.differentiated(parts[0], self.wanted)
        return (
            bool(layout.queries or layout.keys)
            or any(part.short_axes for part in jax.tree.leaves(parts))
            or any(part.shared_over for part in jax.tree.leaves(summed))
        )

    def run_part(self, layout: Layout, whole: tuple[Any, ...], args: tuple[Any, ...]) -> Any:
        """One device's results, from its `args`. `whole` has the global shapes."""
        parts, backend = self._parts(layout, whole), self.backend
        if layout.queries or layout.keys:
            backend = Ring(backend, tuple(dict(layout.sizes)), layout.queries, layout.keys)

        def run(*xs: Any) -> Any:
            results = self.call(Batched(backend), jax.tree.map(_Part.select, parts, xs))
            if self.wanted is None:
                return results
            return jax.tree.map(_Part.total, layouts.differentiated(parts[0], self.wanted), results)

        sizes = [n // layout.count(axes) for n, axes in zip(self.mapped_sizes, layout.leading)]
        return _under_vmaps(run, tuple(sizes), args)

    def call(self, backend: Backend, args: tuple[Any, ...]) -> Any:
        if self.wanted is None:
            return backend.forward(args[0])
        return backend.backward(args[0], args[1], self.wanted)

    def _parts(self, layout: Layout, whole: tuple[Any, ...]) -> Any:
        rank = len(self.mapped_sizes)
        batch, _, heads, _ = whole[0].query.shape[rank:]
        part = lambda roles, x: _Part(layout, roles, x.shape[rank:], {"b": batch, "n": heads})
        return jax.tree.map(part, self.arg_roles(whole[0]), whole)


def _under_vmaps(fn: Any, sizes: tuple[int, ...], args: tuple[Any, ...]) -> Any:
    if not sizes:
        return fn(*args)
    in_axes = jax.tree.map(lambda x: 0 if x.shape[0] == sizes[0] else None, args)
    args = jax.tree.map(lambda x: x if x.shape[0] == sizes[0] else x[0], args)
    inner = lambda *xs: _under_vmaps(fn, sizes[1:], xs)
    return jax.vmap(inner, in_axes, axis_size=sizes[0])(*args)


@dataclasses.dataclass(frozen=True)
class _Part:
    """What a device holds of one array, some of which other devices may hold too."""

    layout: Layout
    roles: str
    shape: tuple[int, ...]  # The global one.
    users: dict[str, int]  # How many batch entries and query heads there are in all.

    @property
    def shared_over(self) -> Axes:
        """The mesh axes that split the work, but not this array."""
        own = sum(self.layout.spec(self.roles, self.shape), ())
        used = dict.fromkeys(name for role in "btsn" for name in self.layout.axes(role))
        return tuple(name for name in used if name not in own)

    @property
    def short_axes(self) -> list[tuple[int, int, Axes]]:
        """Each axis of which a device holds more than it uses: its size there, and who else does.

        Neighbouring query heads share a key head, and neighbouring batch entries may share a bias.
        """
        found = []
        for axis, split in enumerate(self.layout.spec(self.roles, self.shape)):
            held = self.shape[axis] // self.layout.count(split)
            if held > 1 and (rest := self.layout.axes(self.roles[axis])[len(split) :]):
                found.append((axis, held, rest))
        return found

    def select(self, x: jax.Array) -> jax.Array:
        for axis, _, rest in self.short_axes:
            x = jnp.take(x, self._used(axis, rest), axis, mode="clip")
        return x

    def total(self, share: jax.Array) -> jax.Array:
        """The array's gradient, from each device's gradient of what it selected."""
        if not self.shared_over:
            return share
        x = share if share.dtype == jnp.float64 else share.astype(jnp.float32)
        for axis, held, rest in self.short_axes:
            zeros = jnp.zeros((*x.shape[:axis], held, *x.shape[axis + 1 :]), x.dtype)
            x = zeros.at[(slice(None),) * axis + (self._used(axis, rest),)].add(x)
        return lax.psum(x, self.shared_over).astype(share.dtype)

    def _used(self, axis: int, rest: Axes) -> jax.Array:
        """An entry for each equal group of this device's users, so that they too share evenly."""
        role = self.roles[axis]
        here = self.users[role] // self.layout.count(self.layout.axes(role))
        sharers = self.users[role] // self.shape[axis]
        firsts = jnp.arange(0, here, math.gcd(here, sharers), dtype=jnp.int32)
        return (lax.axis_index(rest) * here + firsts) // sharers
