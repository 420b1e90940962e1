"""Runs the oracle's cases on a mesh, and reads off what the devices send each other."""

import contextlib
import functools
import math
import unittest

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks.sharding import collectives
from tests import conformance_cases, oracle

AXIS_TYPES = dict(
    explicit=(AxisType.Explicit, AxisType.Explicit),
    auto=(AxisType.Auto, AxisType.Auto),
    mixed=(AxisType.Explicit, AxisType.Auto),
)


def make_mesh(x, y, kind="explicit"):
    """A mesh with the axes "x" and "y"."""
    if jax.device_count() < x * y:
        raise unittest.SkipTest(f"This needs {x * y} devices.")
    return Mesh(np.reshape(jax.devices()[: x * y], (x, y)), ("x", "y"), AXIS_TYPES[kind])


def put(tree, mesh, spec):
    """Shards each array's leading axes as `spec` says, wherever the sizes allow it."""

    def place(x):
        parts = [() if a is None else np.atleast_1d(a) for a in spec]
        counts = [math.prod(mesh.shape[name] for name in names) for names in parts]
        fitting = [None if n % count else a for a, count, n in zip(spec, counts, np.shape(x))]
        return jax.device_put(x, NamedSharding(mesh, jax.P(*fitting)))

    return jax.tree.map(place, tree)


def run(fn, mesh, *args, set_mesh=True):
    """The results of `fn` under `jit`, and the collectives in its program."""
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        compiled = jax.jit(fn).lower(*args).compile()
        return jax.block_until_ready(compiled(*args)), collectives(compiled.as_text())


@functools.cache
def prepared(case):
    """`conformance_cases.prepared`, with the contract's bound for float32."""
    inputs, expected = conformance_cases.prepared(case)
    return inputs, oracle.with_lse_roundings(inputs, expected)


def check(case, mesh, spec, *, implementation="xla", around=None, set_mesh=True, **specs):
    """Holds both passes to the oracle, with NaN in all that is hidden. Returns the collectives.

    Args:
      case: A `conformance_cases.Case`.
      mesh: From `make_mesh`.
      spec: Of the query, key, value and cotangents.
      implementation: What runs the case.
      around: Makes the function under test from `attend(arrays, data)`.
      set_mesh: Whether `mesh` is made the current one.
      **specs: For any argument by name. Those that are neither named nor take `spec` are whole.
    """
    inputs, expected = prepared(case)
    inputs = inputs.poisoned()
    specs = dict.fromkeys(("query", "key", "value", "output", "lse"), spec) | specs
    arrays, data, cotangents = (
        {name: put(x, mesh, specs.get(name, ())) for name, x in given.items()}
        for given in (inputs.arrays, inputs.data, inputs.cotangents)
    )
    attend = functools.partial(oracle.attend, implementation, inputs.options, residual=case.lse)
    attend = attend if around is None else around(attend)

    def both_passes(arrays, data, cotangents):
        return oracle.with_gradients(lambda arrays: attend(arrays, data), arrays, cotangents)

    results, sent = run(both_passes, mesh, arrays, data, cotangents, set_mesh=set_mesh)
    expected.check(jax.device_get(results))
    wanted, ndim = arrays["query"].sharding, arrays["query"].ndim
    # On automatic axes, the compiler may give the output the sharding of its cotangent.
    if specs["output"] == spec and not results["output"].sharding.is_equivalent_to(wanted, ndim):
        raise AssertionError(f"The output has {results['output'].sharding}, not {wanted}.")
    return sent


def moved_floats(sent):
    """The kinds of collective that move floating-point arrays, other than by summing them."""
    return {c.kind for c in sent if c.dtype.startswith(("f", "bf"))} - {"all-reduce"}
