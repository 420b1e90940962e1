"""A backend's forward, tangent or backward pass as a value, and how one device runs its shard."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Shape
from maskattn._base.records import axes_of
from maskattn._problem.backend import JvpBackend, WantedGradients
from maskattn._sharding.layout import Axes, MeshLayout, Spec, as_partition_spec
from maskattn._sharding.ring import RingBackend

type Args = tuple[Any, ...]  # A `Problem`, and then any `VjpInputs` or `JvpInputs`.


@dataclasses.dataclass(frozen=True)
class BackendPass:
    """The backward pass if `wanted` is set; else the forward (one arg) or tangent pass (two)."""

    backend: JvpBackend
    wanted: WantedGradients | None = None

    def run(self, args: Args) -> Any:
        if self.wanted is None:
            return self.backend.forward(*args) if len(args) == 1 else self.backend.tangent(*args)
        return self.backend.backward(args[0], args[1], self.wanted)

    def result_axes_and_types(self, args: Args) -> tuple[Any, Any]:
        problem, batch = args[0], args[-1].batch
        if self.wanted is not None:
            return self.wanted.axes(problem), self.wanted.types(problem, batch)
        with_batch = lambda x: jax.ShapeDtypeStruct(batch + x.shape[len(batch) :], x.dtype)
        types = jax.tree.map(with_batch, problem.result_types())
        if len(args) > 1:  # The lse's tangent has no low part.
            types = dataclasses.replace(types, lse_low=None)
        return axes_of(types), types

    def specs(self, layout: MeshLayout, args: Args) -> tuple[Any, Any]:
        """The `PartitionSpec`s of the arguments and of the results."""
        return jax.tree.map(lambda x: as_partition_spec(x.spec), self._shards(layout, args))

    def communicates(self, layout: MeshLayout, global_args: Args) -> bool:
        """Whether `run_shard` needs a collective, or the device's index."""
        inputs, results = map(jax.tree.leaves, self._shards(layout, global_args))
        return (
            bool(layout.queries or layout.keys)
            or any(shard.spare_heads for shard in inputs)
            or (self.wanted is not None and any(shard.replicated_over for shard in results))
        )

    def run_shard(self, layout: MeshLayout, global_args: Args, args: Args) -> Any:
        """One device's results from its own `args`. Only the shapes of `global_args` are read."""
        (inputs, results), backend = self._shards(layout, global_args), self.backend
        if layout.queries or layout.keys:
            backend = RingBackend(backend, tuple(dict(layout.sizes)), layout.queries, layout.keys)
        local = BackendPass(backend, self.wanted).run(jax.tree.map(_Shard.used_heads, inputs, args))
        return local if self.wanted is None else jax.tree.map(_Shard.sum_gradient, results, local)

    def _shards(self, layout: MeshLayout, args: Args) -> tuple[Any, Any]:
        """A `_Shard` for each argument, and for each result."""
        shard = lambda axes, x: _Shard(layout, axes, x.shape, args[0].heads)
        results = self.result_axes_and_types(args)
        return jax.tree.map(shard, axes_of(args), args), jax.tree.map(shard, *results)


@dataclasses.dataclass(frozen=True)
class _Shard:
    """One device's shard of an array, which other devices may hold too."""

    layout: MeshLayout
    axes: str
    global_shape: Shape
    query_heads: int

    @property
    def spec(self) -> Spec:
        return self.layout.spec(self.axes, self.global_shape)

    @property
    def replicated_over(self) -> Axes:
        """The mesh axes that shard the work, but not this array."""
        layout, own = self.layout, sum(self.spec, ())
        used = dict.fromkeys(sum((*layout.batch, layout.queries, layout.keys, layout.heads), ()))
        return tuple(name for name in used if name not in own)

    @property
    def spare_heads(self) -> tuple[int, int, Axes] | None:
        """(Head axis, heads held, replicating mesh axes), if a device holds unused KV heads."""
        if "n" not in self.axes:
            return None
        axis = self.axes.index("n") - len(self.axes)
        own = self.spec[axis]
        held = self.global_shape[axis] // self.layout.shards(own)
        replicas = self.layout.heads[len(own) :]
        return (axis, held, replicas) if held > 1 and replicas else None

    def used_heads(self, x: jax.Array) -> jax.Array:
        if self.spare_heads is None:
            return x
        axis, _, replicas = self.spare_heads
        return jnp.take(x, self._used_indices(axis, replicas), axis, mode="clip")

    def sum_gradient(self, local: jax.Array) -> jax.Array:
        """The shard's gradient, from each device's gradient of its `used_heads`."""
        if not self.replicated_over:
            return local
        x = local if local.dtype == jnp.float64 else local.astype(jnp.float32)
        if self.spare_heads is not None:
            axis, held, replicas = self.spare_heads
            index = (slice(None),) * (x.ndim + axis) + (self._used_indices(axis, replicas),)
            x = jnp.zeros((*x.shape[:axis], held, *x.shape[axis + 1 :]), x.dtype).at[index].add(x)
        return lax.psum(x, self.replicated_over).astype(local.dtype)

    def _used_indices(self, axis: int, replicas: Axes) -> jax.Array:
        """KV heads for this device's query heads, repeated so that the GQA groups are equal."""
        local_heads = self.query_heads // self.layout.shards(self.layout.heads)
        group = self.query_heads // self.global_shape[axis]
        firsts = jnp.arange(0, local_heads, math.gcd(local_heads, group), dtype=jnp.int32)
        return (lax.axis_index(replicas) * local_heads + firsts) // group
