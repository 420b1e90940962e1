"""A score term, a mask leaf and a source are one class each. Nothing else has to learn of them."""

import dataclasses
import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn._api.call import Call
from maskattn._base.records import record
from maskattn._problem import ranges, sources, terms
from maskattn._problem.patterns import Pattern
from tests import kernel_variants
from tests.sharding_harness import make_mesh, moved_floats, put, run

_LENGTH, _HEADS, _SIZE = 72, 2, 16


@record
class Wave(terms.Term):
    """Adds `amplitude * sin(score)`."""

    amplitude: jax.Array

    def apply(self, tile, x, factor):
        x, amplitude = x * factor, tile.read(self.amplitude)
        pullback = lambda d: (d * (1 + amplitude * jnp.cos(x)), [lambda: d * jnp.sin(x)])
        return terms.Step(x + amplitude * jnp.sin(x), pullback)

    def define(self, scores, i, j):
        return scores + self.amplitude * jnp.sin(scores)


@record
class Cleared(Pattern):
    """A query sees the keys whose level is no higher than its own."""

    clearance: jax.Array
    level: jax.Array

    def visible(self, tile):
        return tile.read(self.level) <= tile.read(self.clearance)


@record
class ScaledByToken(sources.Dense):
    """A stored key stands for itself times a scale of its own."""

    key_scale: jax.Array
    terms = property(lambda self: (terms.Scale(self.key_scale),))


def _with_new_parts(implementation, x, data):
    compile_call = Call.compile

    def compile_with_them(call):
        problem = compile_call(call)
        return dataclasses.replace(
            problem,
            source=ScaledByToken(problem.source.key, problem.source.value, data["key_scale"]),
            scoring=dataclasses.replace(problem.scoring, terms=(Wave(x["amplitude"]),)),
            pattern=ranges.intersect(problem.pattern, Cleared(data["clearance"], data["level"])),
        )

    arrays = x["query"], x["key"], x["value"]
    with mock.patch.object(Call, "compile", compile_with_them):
        return maskattn.dot_product_attention(
            *arrays, is_causal=True, implementation=implementation
        )


def _plain(x, data):
    scores = jnp.einsum("btnd,bsnd->bnts", x["query"], x["key"], precision="highest")
    scores *= data["key_scale"] / _SIZE**0.5
    scores += x["amplitude"] * jnp.sin(scores)
    visible = (data["level"] <= data["clearance"]) & np.tri(_LENGTH, dtype=bool)
    weights = jax.nn.softmax(scores, where=visible)
    return jnp.einsum("bnts,bsnd->btnd", weights, x["value"], precision="highest")


def _arguments(*members):
    """Only the queries, the amplitudes and the levels have an axis for the `members`."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.normal(size=shape).astype(np.float32)
    levels = lambda *shape: rng.integers(0, 4, shape, np.int32)
    key, value = normal(2, 1, _LENGTH, _HEADS, _SIZE)
    query, amplitude = normal(*members, *key.shape), normal(*members, 1, _HEADS, 1, _LENGTH) / 2
    data = dict(
        clearance=levels(1, 1, _LENGTH, 1),
        level=levels(*members, 1, 1, 1, _LENGTH),
        key_scale=1 + normal(1, _HEADS, 1, _LENGTH) / 4,
    )
    return dict(query=query, key=key, value=value, amplitude=amplitude), data


def _mapped(attend):
    x = dict(query=0, key=None, value=None, amplitude=0)
    return jax.vmap(attend, (x, dict(clearance=None, level=0, key_scale=None)))


def _both_passes(attend, x, data):
    output, backward = jax.vjp(lambda x: attend(x, data), x)
    return output, backward(jnp.cos(jnp.arange(output.size, dtype=float)).reshape(output.shape))


class NewPartsTest(parameterized.TestCase):
    def check_vmap(self, implementation, tolerance):
        attend = functools.partial(_with_new_parts, implementation)
        got, wanted = (
            jax.jit(functools.partial(_both_passes, _mapped(fn)))(*_arguments(2))
            for fn in (attend, _plain)
        )
        chex.assert_trees_all_close(got, wanted, atol=tolerance)

    def test_gradient_of_vmap(self):
        self.check_vmap("xla", 2e-5)

    @parameterized.parameters(kernel_variants.SM90, kernel_variants.MMA_TMA)
    @pytest.mark.long
    def test_gradient_of_vmap_on_the_kernels(self, variant):
        self.check_vmap(variant.implementation(), 2e-3)  # Their products have 14 bits.

    def test_gradient_of_a_ring_with_sharded_heads(self):
        mesh, (x, data) = make_mesh(2, 2, "auto"), _arguments()
        split = {n: put(x[n], mesh, jax.P(None, "y", "x")) for n in ("query", "key", "value")}
        attend = functools.partial(_with_new_parts, "xla")
        got, sent = run(functools.partial(_both_passes, attend), mesh, x | split, data)
        self.assertIn("collective-permute", moved_floats(sent))
        wanted = jax.jit(functools.partial(_both_passes, _plain))(x, data)
        chex.assert_trees_all_close(jax.device_get(got), wanted, atol=2e-5)


if __name__ == "__main__":
    absltest.main()
