"""Scores, function masks, blocks and forward mode on several devices."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import P

import maskattn
from maskattn import masks, scores
from tests import kernel_variants
from tests import sharding_harness as harness
from tests.sharding_harness import make_mesh, put

_RNG = np.random.default_rng(0)
normal = lambda *shape: _RNG.normal(size=shape).astype(np.float32)
CHOSEN = _RNG.random((4, 5, 4)) < 0.7


def arrays():
    qkv = dict(q=normal(2, 24, 4, 8), k=normal(2, 24, 2, 8), v=normal(2, 24, 2, 8))
    return qkv | dict(table=normal(4, 9), by_key=normal(2, 4, 1, 24), sinks=normal(4))


ARRAYS, TANGENTS = arrays(), arrays()


def call(attend, x, **options):
    gated = scores.elementwise(lambda s, i, j, gate: s * jnp.tanh(gate + i / 20), x["by_key"])
    mask = masks.blocks(CHOSEN, size=(5, 7)) & masks.elementwise(lambda i, j: (i + 2 * j) % 5 > 0)
    score = scores.relative(x["table"], left=6), gated
    return attend(x["q"], x["k"], x["v"], mask=mask, score=score, sinks=x["sinks"], **options)


def derivatives(fn, x, tangents):
    gradients = jax.grad(lambda x: jnp.sin(fn(x)).sum())(x)
    return *jax.jvp(fn, (x,), (tangents,)), gradients


def on(implementation):
    return functools.partial(call, maskattn.dot_product_attention, implementation=implementation)


@functools.cache
def expected():
    return jax.device_get(
        jax.jit(functools.partial(derivatives, on("reference")))(ARRAYS, TANGENTS)
    )


def placed(mesh, query, key):
    specs = dict(q=query, k=key, v=key)
    return [{n: put(x, mesh, specs.get(n, ())) for n, x in y.items()} for y in (ARRAYS, TANGENTS)]


class ShardingTest(parameterized.TestCase):
    def check(self, fn, mesh, given, atol=5e-5):
        found, _ = harness.run(functools.partial(derivatives, fn), mesh, *given)
        chex.assert_trees_all_close(jax.device_get(found), expected(), atol=atol)

    @pytest.mark.slow
    def test_sequence_and_heads_on_automatic_axes(self):
        mesh, spec = make_mesh(2, 2, "auto"), P(None, "x", "y")
        self.check(on("xla"), mesh, placed(mesh, spec, spec))

    @parameterized.parameters(
        (P("x", "y"), P("x", "y")), (P("x", None, "y"), P("x")), (P("x"), P("x", "y"))
    )
    @pytest.mark.slow
    def test_explicit_axes(self, query, key):
        mesh = make_mesh(2, 4)
        self.check(on("xla"), mesh, placed(mesh, query, key))

    @pytest.mark.slow
    def test_a_linearised_call_alone_in_a_program(self):
        mesh, spec = make_mesh(2, 2, "auto"), P("x", None, "y")
        x, tangents = placed(mesh, spec, spec)
        linear = jax.linearize(jax.jit(on("xla")), x)[1]
        np.testing.assert_allclose(
            jax.jit(lambda f, x: f(x))(linear, tangents), expected()[1], atol=5e-5
        )

    def ring(self, implementation, atol):
        def attend(q, k, v, **given):
            def part(q, k, v, given):
                options = dict(axis_name="y", order="zigzag", implementation=implementation)
                return maskattn.ring_attention(q, k, v, **given, **options)

            specs = dict(in_specs=(*[P(None, "y")] * 3, P()), out_specs=P(None, "y"))
            qkv = (maskattn.zigzag(x, 2) for x in (q, k, v))
            return maskattn.unzigzag(jax.shard_map(part, **specs)(*qkv, given), 2)

        mesh = make_mesh(1, 2, "auto")
        self.check(functools.partial(call, attend), mesh, (ARRAYS, TANGENTS), atol)

    @pytest.mark.long
    def test_zigzag_ring(self):
        self.ring("xla", 5e-5)

    @pytest.mark.slow
    def test_zigzag_ring_on_the_kernels(self):
        self.ring(kernel_variants.SM90.implementation(), 1e-3)  # Their products have 14 bits.


if __name__ == "__main__":
    absltest.main()
