"""Derivatives of any order equal those of plain attention, and keep the guard."""

import functools
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from flax import linen

import maskattn
from maskattn import masks, scores
from maskattn._transforms import higher_order
from tests import kernel_variants
from tests.layers_harness import APIS, FEATURES, Layer, normal
from tests.sharding_harness import make_mesh, put

_T = 40
_REAL = np.arange(_T) >= np.array([[3], [0]])  # The first sequence has fully masked rows.
_MASK = masks.window(left=25, right=0) & masks.padding(key=_REAL)
_VISIBLE = np.asarray(_MASK.to_array(_T, _T, batch_shape=(2,)))
_QKV = dict(q=normal(0, 2, _T, 4, 8), k=normal(1, 2, _T, 2, 8), v=normal(2, 2, _T, 2, 8))
_TERMS = dict(
    bias=normal(3, 4, _T, _T),
    sinks=normal(4, 4),
    table=normal(5, 4, 7),
    gate=normal(6, 2, 1, 1, _T),
    scale=np.float32(0.3),
)


def _dot(a, b):
    return sum(jnp.vdot(x, y) for x, y in zip(*map(jax.tree.leaves, (a, b))))


def _direction(x):
    return jax.tree.map(lambda x: jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape), x)


def _along(f):
    return lambda x: jax.jvp(f, (x,), (_direction(x),))[1]


def _penalty(f):
    return lambda x: _dot(*[jax.grad(f)(x)] * 2)


ORDERS = dict(
    grad_of_grad=lambda f: jax.grad(_penalty(f)),
    jvp_of_grad=lambda f: _along(jax.grad(f)),
    grad_of_jvp=lambda f: jax.grad(_along(f)),
    jvp_of_jvp=lambda f: _along(_along(f)),
    third=lambda f: jax.grad(_along(_penalty(f))),
)


def _attend(x, implementation="xla", attend=maskattn.dot_product_attention, **options):
    if "bias" in x:
        gated = scores.elementwise(lambda s, i, j, gate: s * jax.nn.sigmoid(gate), x["gate"])
        options |= dict(bias=x["bias"], sinks=x["sinks"], scale=x["scale"], softcap=5.0)
        options["score"] = scores.relative(x["table"], left=5), gated
    options = dict(mask=_MASK, implementation=implementation, return_residual=True) | options
    return attend(x["q"], x["k"], x["v"], **options)


def _plain(x):
    k, v = (jnp.repeat(x[name], 2, -2) for name in "kv")
    s = jnp.einsum("btnd,bsnd->bnts", x["q"], k) * x.get("scale", 8**-0.5)
    sink = 0
    if "bias" in x:
        ahead = np.arange(_T) - np.arange(_T)[:, None]
        s = 5 * jnp.tanh(s / 5) + x["bias"] + x["table"][:, np.clip(ahead + 5, 0, 6)]
        s, sink = s * jax.nn.sigmoid(x["gate"]), jnp.exp(x["sinks"])[:, None, None]
    weights = jnp.exp(s) * _VISIBLE
    total = weights.sum(-1, keepdims=True) + sink
    total = jnp.where(total == 0, 1, total)
    return jnp.einsum("bnts,bsnd->btnd", weights / total, v), jnp.log(total[..., 0]).mT


def _loss(attend):
    def loss(x):
        output, lse = attend(x)
        return jnp.sin(output).sum() + jnp.sin(jnp.where(_REAL[..., None], lse, 0)).sum()

    return loss


def _spoilt(x):
    """With NaN wherever the contract allows it."""
    x = x | {name: np.where(_REAL[..., None, None], x[name], np.nan) for name in "qkv"}
    return x | ({"bias": np.where(_VISIBLE.any(0), x["bias"], np.nan)} if "bias" in x else {})


def _close(got, wanted, tolerance=2e-5):
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((got, wanted))), strict=True):
        np.testing.assert_allclose(np.float32(a), b, atol=tolerance * np.abs(b).max(), rtol=0)


class _Chunks(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(higher_order, "_MAX_ROWS", 16))  # The last is short.

    def check(self, order, x, attend=_attend, tolerance=2e-5):
        got = jax.jit(ORDERS[order](_loss(attend)))(_spoilt(x))
        _close(got, jax.jit(ORDERS[order](_loss(_plain)))(x), tolerance)


class FunctionTest(_Chunks):
    @pytest.mark.lower_bound
    def test_the_gradient_of_a_gradient_penalty(self):
        def total(x):
            return maskattn.dot_product_attention(*[x.reshape(1, 2, 1, 1)] * 3).sum()

        got = jax.jit(ORDERS["grad_of_grad"](total))(np.float32([1, 2]))
        np.testing.assert_allclose(got, [-0.742, 1.741], atol=1e-3)

    @parameterized.parameters("jvp_of_grad", "grad_of_jvp")
    def test_with_nan_in_padding(self, order):
        self.check(order, _QKV)

    @parameterized.parameters(*ORDERS)
    @pytest.mark.long
    def test_with_every_score_term(self, order):
        self.check(order, _QKV | _TERMS)

    @parameterized.parameters("grad_of_grad", "grad_of_jvp")
    @pytest.mark.long
    @pytest.mark.gpu
    def test_on_the_kernels(self, order):
        implementation = kernel_variants.SM90.implementation()
        self.check(order, _QKV, functools.partial(_attend, implementation=implementation), 2e-3)

    @pytest.mark.long
    def test_dropout_in_bfloat16(self):
        attend = functools.partial(_attend, dropout_rate=0.25, dropout_rng=jax.random.key(0))
        run = lambda name: ORDERS["grad_of_grad"](_loss(lambda x: attend(x, name)))
        narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), _QKV)
        wanted = jax.jit(run("reference"))(jax.tree.map(np.float32, narrow))
        _close(jax.jit(run("xla"))(narrow), wanted, 2**-5)

    @pytest.mark.long
    def test_hessians(self):
        def total(name, x):
            x = x.reshape(1, 3, 1, 2)
            attend = maskattn.dot_product_attention
            return jnp.sin(attend(x, x, x, is_causal=True, implementation=name)).sum()

        x, wanted = normal(0, 6), jax.jit(jax.hessian(functools.partial(total, "reference")))
        for outer, inner in (jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacfwd), (jax.jacrev,) * 2:
            _close(jax.jit(outer(inner(functools.partial(total, "xla"))))(x), wanted(x))

    @parameterized.parameters("grad_of_grad", "grad_of_jvp")
    @pytest.mark.long
    def test_vmap_remat_and_scan(self, order):
        policy = jax.checkpoint_policies.save_only_these_names(maskattn.RESIDUAL_NAME)

        def stacked(attend, x):
            layer = jax.checkpoint(lambda q: attend(x | dict(q=q)), policy=policy)
            run = lambda q: jax.lax.scan(lambda q, _: layer(q), q, length=2)
            output, lse = jax.vmap(run)(jnp.stack([x["q"], x["q"] / 2]))
            return output.sum(0), lse.sum((0, 1))

        run = lambda attend: jax.jit(ORDERS[order](_loss(functools.partial(stacked, attend))))
        _close(run(_attend)(_spoilt(_QKV)), run(_plain)(_QKV))

    @parameterized.parameters("stopped", "unused", "used")
    def test_only_a_tangent_that_is_differentiated_takes_second_order_work(self, how):
        def loss(x):
            y, tangent = jax.jvp(lambda x: _attend(x)[0], (x,), (x,))
            target = dict(stopped=jax.lax.stop_gradient(tangent), unused=0, used=tangent)[how]
            return ((y - target) ** 2).sum()

        text = jax.jit(jax.grad(loss)).lower(_QKV).as_text(debug_info=True)
        self.assertEqual("maskattn_second_order" in text, how == "used")

    @parameterized.parameters("grad_of_grad", "jvp_of_grad", "grad_of_jvp")
    @pytest.mark.long
    def test_no_array_has_all_pairs(self, order):
        length = 2**13
        x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
        f = lambda x: jnp.sin(maskattn.dot_product_attention(x, x, x, is_causal=True)).sum()
        shapes = re.findall(r"tensor<([\dx]+)x\w+>", jax.jit(ORDERS[order](f)).lower(x).as_text())
        self.assertLess(max(np.prod(np.int64(x.split("x"))) for x in shapes), length**2 // 64)


@pytest.mark.long
class MeshTest(_Chunks):
    @parameterized.parameters(
        ("explicit", "grad_of_grad", jax.P("x", "y")),
        ("explicit", "grad_of_jvp", jax.P(None, "x", "y")),
        ("auto", "jvp_of_grad", jax.P(None, "x", "y")),
    )
    def test_sharded_inputs(self, kind, order, spec):
        mesh, derivative = make_mesh(2, 2, kind), self.derivative(order)
        with jax.set_mesh(mesh):
            got = jax.jit(derivative(_attend))(put(_QKV, mesh, spec))
        _close(got, jax.jit(derivative(_plain))(_QKV))

    @parameterized.parameters(("grad_of_grad", "zigzag"), ("grad_of_jvp", "contiguous"))
    def test_the_ring(self, order, token_order):
        mesh, by_token = make_mesh(2, 2, "auto"), jax.P(None, "x")
        ring = functools.partial(maskattn.ring_attention, axis_name="x", order=token_order)

        def share(x, real):
            return _attend(
                x, attend=ring, mask=masks.window(left=25, right=0) & masks.padding(key=real)
            )

        def attend(x):
            if token_order == "contiguous":
                return jax.shard_map(share, mesh=mesh, in_specs=by_token, out_specs=by_token)(
                    x, _REAL
                )
            run = jax.shard_map(share, mesh=mesh, in_specs=by_token, out_specs=by_token)
            return maskattn.unzigzag(run(*maskattn.zigzag((x, _REAL), 2)), 2)

        self.check(order, _QKV, attend)

    def derivative(self, order):
        """Without `ORDERS`' directions, whose shardings would not be those of the inputs."""
        squares = lambda x: sum((x**2).sum() for x in jax.tree.leaves(x))
        return lambda attend: dict(
            grad_of_grad=jax.grad(lambda x: squares(jax.grad(_loss(attend))(x))),
            jvp_of_grad=lambda x: jax.jvp(jax.grad(_loss(attend)), (x,), (x,))[1],
            grad_of_jvp=jax.grad(lambda x: jax.jvp(_loss(attend), (x,), (x,))[1]),
        )[order]


@pytest.mark.long
class LayersTest(parameterized.TestCase):
    @parameterized.named_parameters(*APIS)
    def test_a_gradient_penalty_and_mean_flow_equal_flaxs(self, api):
        layer, x = Layer(api, num_kv_heads=None), normal(0, 2, 5, FEATURES)
        flax = linen.MultiHeadDotProductAttention(4, qkv_features=32)

        def losses(apply, params):
            y, tangent = jax.jvp(lambda x: apply(params, x), (x,), (x,))
            mean_flow = ((y - jax.lax.stop_gradient(tangent)) ** 2).sum()
            return mean_flow + _penalty(lambda x: apply(params, x).sum())(x)

        ours, theirs = (
            jax.jit(jax.grad(functools.partial(losses, apply)))(layer.params)
            for apply in (
                lambda p, x: layer(x, params=p),
                lambda p, x: flax.apply({"params": p}, x),
            )
        )
        size = max(abs(x).max() for x in jax.tree.leaves(theirs))
        chex.assert_trees_all_close(ours, theirs, atol=1e-5 * size)


if __name__ == "__main__":
    absltest.main()
