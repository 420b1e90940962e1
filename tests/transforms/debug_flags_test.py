"""JAX's debugging flags: what is quiet under them with `jax.nn` is quiet here."""

import contextlib
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks
from tests import kernel_variants
from tests.sharding_harness import make_mesh

_REAL = np.array([[False, False, True, True], [False] * 4])
_RNG = np.random.default_rng(0)
_X = _RNG.normal(size=(2, 4, 2, 8)).astype(jnp.bfloat16)
_BIAS = _RNG.normal(size=(4, 4)).astype(jnp.bfloat16)

_NON_FINITE = jax.debug_infs, jax.debug_nans
_FLAGS = dict(
    non_finite=_NON_FINITE,
    non_finite_without_jit=(*_NON_FINITE, jax.disable_jit),
    strict=(
        jax.checking_leaks,
        jax.enable_checks,
        jax.enable_x64,
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ),
)


@contextlib.contextmanager
def _under(flags):
    with contextlib.ExitStack() as stack:
        for flag in flags:
            stack.enter_context(flag())
        yield


def _attend(implementation, x, bias, attend=maskattn.dot_product_attention, **options):
    """Left padding and an empty sequence give it rows that see nothing."""
    mask = masks.causal() & masks.padding(key=options.pop("real", _REAL))
    return attend(x, x, x, bias, mask, implementation=implementation, **options)


def _loss(implementation, x, bias):
    return _attend(implementation, x, bias).astype(jnp.float32).sum()


_grad = functools.partial(jax.value_and_grad, argnums=(0, 1))
_TRANSFORMS = dict(
    eager=_grad,
    jit_of_grad=lambda f: jax.jit(_grad(f)),
    grad_of_jit=lambda f: _grad(jax.jit(f)),
    grad_of_checkpoint=lambda f: _grad(jax.checkpoint(f)),
    grad_of_vmap_of_jit=lambda f: _grad(
        lambda x, b: jax.vmap(jax.jit(f), (0, None))(x[None], b)[0]
    ),
)


@functools.cache
def _wanted(implementation):
    return jax.jit(_grad(functools.partial(_loss, implementation)))(_X, _BIAS)


def _assert_close(got, wanted):
    chex.assert_trees_all_equal_dtypes(got, wanted)
    wide = functools.partial(jax.tree.map, lambda x: np.asarray(x, np.float32))
    chex.assert_trees_all_close(wide(got), wide(wanted), rtol=2**-6, atol=2**-6)


class FlagsTest(parameterized.TestCase):
    @parameterized.product(implementation=("xla", "reference"), flags=["non_finite"])
    @pytest.mark.long
    def test_both_passes_are_quiet_and_unchanged(self, implementation, flags):
        self.check(implementation, flags)

    @parameterized.product(implementation=("xla", "reference"), flags=tuple(_FLAGS)[1:])
    @pytest.mark.long
    def test_the_same_under_further_flags(self, implementation, flags):
        self.check(implementation, flags)

    def check(self, implementation, flags):
        wanted = _wanted(implementation)
        for name, transform in _TRANSFORMS.items():
            replayed = (flags, name) == ("non_finite_without_jit", "grad_of_checkpoint")
            if replayed and implementation == "xla":  # An exception that the contract states.
                continue
            with self.subTest(name):
                with _under(_FLAGS[flags]):
                    got = transform(functools.partial(_loss, implementation))(_X, _BIAS)
                _assert_close(got, wanted)

    @pytest.mark.long
    def test_kernels_under_every_flag(self):
        loss = functools.partial(_loss, kernel_variants.SM90.implementation())
        with _under(_FLAGS["strict"] + _FLAGS["non_finite_without_jit"]):
            got = _grad(loss)(_X, _BIAS)
        _assert_close(got, _wanted("xla"))

    @pytest.mark.long
    def test_kernels_are_lowered_under_strict_flags(self):
        loss = functools.partial(_loss, maskattn.Pallas("sm90"))
        with _under(_FLAGS["strict"][1:]):  # Mosaic's own lowering fails the check for leaks.
            lowered = jax.jit(_grad(loss)).trace(_X, _BIAS).lower(lowering_platforms=("cuda",))
        self.assertIn("mosaic_gpu", lowered.as_text())

    @parameterized.parameters("xla", "reference")
    @pytest.mark.long
    def test_every_score_option(self, implementation):
        def loss(x, per_head):
            options = dict(sinks=per_head, alibi_slopes=per_head, scale=per_head[0], softcap=3.0)
            options |= dict(dropout_rate=0.5, dropout_rng=jax.random.key(0))
            return _attend(implementation, x, None, **options).astype(jnp.float32).sum()

        per_head = np.array([0.5, 1], jnp.bfloat16)
        wanted = jax.jit(_grad(loss))(_X, per_head)
        with _under(_NON_FINITE + _FLAGS["strict"][3:]):
            got = _grad(jax.jit(loss))(_X, per_head)
        _assert_close(got, wanted)

    @parameterized.parameters("ring_attention", "automatic")
    @pytest.mark.long
    def test_on_a_mesh(self, how):
        mesh, tokens = make_mesh(2, 1, "auto"), jax.P(None, "x")

        def part(x, bias, real):
            ring = functools.partial(maskattn.ring_attention, axis_name="x")
            return _attend("xla", x, bias, ring, real=real)

        def loss(x, bias):
            if how == "automatic":
                return _loss("xla", jax.lax.with_sharding_constraint(x, tokens), bias)
            ring = jax.shard_map(part, in_specs=(tokens, jax.P("x"), tokens), out_specs=tokens)
            return ring(x, bias, _REAL).astype(jnp.float32).sum()

        with jax.set_mesh(mesh), _under(_NON_FINITE + _FLAGS["strict"]):
            got = _grad(jax.jit(loss))(_X, _BIAS)
        _assert_close(got, _wanted("xla"))

    @pytest.mark.long
    def test_merge_attention(self):
        lses = np.asarray(_X[..., 0], np.float32)
        loss = lambda *xs: maskattn.merge_attention(*xs)[0].astype(jnp.float32).sum()
        wanted = jax.jit(_grad(loss))(_X, lses)
        with _under(_FLAGS["strict"] + _FLAGS["non_finite_without_jit"]):
            got = _grad(loss)(_X, lses)
        _assert_close(got, wanted)

    @parameterized.parameters("xla", "reference")
    @pytest.mark.long
    def test_what_the_caller_gets_is_still_reported(self, implementation):
        with jax.debug_infs(), self.assertRaisesRegex(FloatingPointError, "inf"):
            _attend(implementation, _X, _BIAS, return_residual=True)
        with jax.debug_nans(), self.assertRaisesRegex(FloatingPointError, "nan"):
            _attend(implementation, _X, np.full_like(_BIAS, np.nan))


if __name__ == "__main__":
    absltest.main()
