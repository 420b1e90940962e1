"""One pass of a backend over a mesh: what it takes and gives, and one device's part of it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from maskattn._base.arrays import Shape
from maskattn._base.records import axes_of
from maskattn._problem.problem import JvpBackend, WantedGradients
from maskattn._sharding import layout as layouts
from maskattn._sharding.layout import Axes, Layout
from maskattn._sharding.ring import Ring

type Args = tuple[Any, ...]  # A `Problem`, and then any `VjpInputs` or `JvpInputs`.


@dataclasses.dataclass(frozen=True)
class Task:
    """A backward pass if there is a `wanted`. Otherwise the arguments tell which pass it is."""

    backend: JvpBackend
    wanted: WantedGradients | None

    def batch(self, args: Args) -> Shape:
        return args[-1].batch

    def results(self, args: Args) -> tuple[Any, Any]:
        """The axes of the results, and their types."""
        problem, batch = args[0], self.batch(args)
        if self.wanted is not None:
            return self.wanted.axes(problem), self.wanted.types(problem, batch)
        by_row = lambda x: jax.ShapeDtypeStruct(batch + x.shape[len(batch) :], x.dtype)
        types = jax.tree.map(by_row, problem.result_types())
        if len(args) > 1:  # A tangent's log-sum-exp is one float.
            types = dataclasses.replace(types, lse_low=None)
        return axes_of(types), types

    def specs(self, layout: Layout, args: Args) -> tuple[Any, Any]:
        """The `PartitionSpec`s of the arguments and of the results."""
        spec = lambda axes, x: layouts.as_partition_spec(layout.spec(axes, x.shape))
        return jax.tree.map(spec, axes_of(args), args), jax.tree.map(spec, *self.results(args))

    def call(self, args: Args) -> Any:
        if self.wanted is None:
            return self.backend.forward(*args) if len(args) == 1 else self.backend.tangent(*args)
        return self.backend.backward(args[0], args[1], self.wanted)

    def communicates(self, layout: Layout, whole: Args) -> bool:
        """Whether a device's part needs a collective, or to know which device it is."""
        given, results = self._parts(layout, whole)
        return (
            bool(layout.queries or layout.keys)
            or any(part.spare_heads for part in jax.tree.leaves(given))
            or (self.wanted is not None and any(x.shared_over for x in jax.tree.leaves(results)))
        )

    def run_part(self, layout: Layout, whole: Args, args: Args) -> Any:
        """One device's results, from its `args`. `whole` has the global shapes."""
        (given, results), backend = self._parts(layout, whole), self.backend
        if layout.queries or layout.keys:
            backend = Ring(backend, tuple(dict(layout.sizes)), layout.queries, layout.keys)
        found = Task(backend, self.wanted).call(jax.tree.map(_Part.select, given, args))
        return found if self.wanted is None else jax.tree.map(_Part.total, results, found)

    def _parts(self, layout: Layout, whole: Args) -> tuple[Any, Any]:
        part = lambda axes, x: _Part(layout, axes, x.shape, whole[0].heads)
        return jax.tree.map(part, axes_of(whole), whole), jax.tree.map(part, *self.results(whole))


@dataclasses.dataclass(frozen=True)
class _Part:
    """What a device holds of one array, some of which other devices may hold too."""

    layout: Layout
    axes: str
    shape: Shape  # The global one.
    query_heads: int

    @property
    def shared_over(self) -> Axes:
        """The mesh axes that split the work, but not this array."""
        layout, own = self.layout, sum(self.layout.spec(self.axes, self.shape), ())
        used = dict.fromkeys(sum((*layout.leading, layout.queries, layout.keys, layout.heads), ()))
        return tuple(name for name in used if name not in own)

    @property
    def spare_heads(self) -> tuple[int, int, Axes] | None:
        """If a device holds more key heads than it uses: their axis, count and other holders."""
        if "n" not in self.axes:
            return None
        axis = self.axes.index("n") - len(self.axes)
        split = self.layout.spec(self.axes, self.shape)[axis]
        held, rest = self.shape[axis] // self.layout.count(split), self.layout.heads[len(split) :]
        return (axis, held, rest) if held > 1 and rest else None

    def select(self, x: jax.Array) -> jax.Array:
        if self.spare_heads is None:
            return x
        axis, _, rest = self.spare_heads
        return jnp.take(x, self._used(axis, rest), axis, mode="clip")

    def total(self, share: jax.Array) -> jax.Array:
        """The array's gradient, from each device's gradient of what it selected."""
        if not self.shared_over:
            return share
        x = share if share.dtype == jnp.float64 else share.astype(jnp.float32)
        if self.spare_heads is not None:
            axis, held, rest = self.spare_heads
            zeros = jnp.zeros((*x.shape[:axis], held, *x.shape[axis + 1 :]), x.dtype)
            x = zeros.at[(slice(None),) * (x.ndim + axis) + (self._used(axis, rest),)].add(x)
        return lax.psum(x, self.shared_over).astype(share.dtype)

    def _used(self, axis: int, rest: Axes) -> jax.Array:
        """A head for each equal group of this device's query heads, so that they share evenly."""
        here = self.query_heads // self.layout.count(self.layout.heads)
        sharers = self.query_heads // self.shape[axis]
        firsts = jnp.arange(0, here, math.gcd(here, sharers), dtype=jnp.int32)
        return (lax.axis_index(rest) * here + firsts) // sharers
