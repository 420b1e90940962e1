"""The interpreter's arithmetic against XLA's, on ordinary values and at the edges."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax import lax

from maskattn.pallas import interpreter
from maskattn.pallas.interpreter import lax_rules
from maskattn.pallas.parts import arithmetic

pytestmark = pytest.mark.lower_bound

FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 3.14159, -200.0, 1e4, 3e38, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 5, -7, 31, 32, 40, 0x12345678, 2**31 - 1, -(2**31) + 1]


def elementwise(names, arity):
    return {name: lambda *xs, name=name: getattr(lax, name)(*xs[:arity]) for name in names.split()}


COMMON = {
    **elementwise("add sub mul max min eq ne lt le gt ge", 2),
    "clamp": lambda x, y: lax.clamp(jnp.ones_like(x), x, y),
    "select": lambda x, y: jnp.where(x < y, x, y),
    "logic": lambda x, y: ~(x < y) & (x > 0) | (y > 1) ^ (x == y),
    "integer_pow": lambda x, y: x**2,
    "to_bool": lambda x, y: x.astype(bool),
    "to_int32": lambda x, y: x.astype(jnp.int32),
    "to_float32": lambda x, y: x.astype(jnp.float32),
    "to_bfloat16": lambda x, y: x.astype(jnp.bfloat16),
    "barrier": lambda x, y: lax.optimization_barrier((x, y))[1],
}
ON_FLOATS = {
    **COMMON,
    **elementwise("abs neg sign floor ceil round is_finite sqrt rsqrt square", 1),
    **elementwise("exp expm1 log log1p tanh logistic", 1),
    **elementwise("div rem", 2),
    "exp2": lambda x, y: jnp.exp2(x.astype(jnp.float32)),
    "log2": lambda x, y: jnp.log2(x.astype(jnp.float32)),
    "round_to_even": lambda x, y: jnp.round(x),
    "to_float16": lambda x, y: x.astype(jnp.float16),
}
ON_INTEGERS = {
    **COMMON,
    **elementwise("bitwise_not", 1),
    **elementwise("bitwise_and bitwise_or bitwise_xor", 2),
    **elementwise("shift_left shift_right_logical shift_right_arithmetic", 2),
    "div": lambda x, y: lax.div(x, y | 1),
    "rem": lambda x, y: lax.rem(x, y | 1),
    "floor_divide": lambda x, y: x // (y | 1),
    "select_n": lambda x, y: lax.select_n((x & 1).astype(jnp.int32) * 2, x, x, y),
    "bitcast": lambda x, y: lax.bitcast_convert_type(x, jnp.int32),
    "bitcast_to_bytes": lambda x, y: lax.bitcast_convert_type(x, jnp.uint8),
}
ON_MATRICES = {
    "max": lambda x, y: x.max(1),
    "min": lambda x, y: y.min(0),
    "sum": lambda x, y: (x < y).sum(1),
    "any": lambda x, y: (x < y).any(1),
    "all": lambda x, y: (x <= y).all(),
    "broadcast": lambda x, y: lax.broadcast_in_dim(x.max(1), (len(x), 3), [0]),
    "concatenate": lambda x, y: jnp.concatenate([x, y], 1),
    "iota": lambda x, y: lax.broadcasted_iota(jnp.int32, (3, 4), 1),
    "reshape": lambda x, y: x.reshape(3, -1),
    "slice": lambda x, y: x[2:7:2, 3],
    "split": lambda x, y: jnp.split(y, [5], 1)[1],
    "stack": lambda x, y: jnp.stack([x, y], 1),
    "transpose": lambda x, y: x.T,
}


def interpret(functions, x, y, *, scalars=False):
    """Applies each function to `x` and `y`, or to their elements one at a time."""
    apply = lambda x, y: {name: f(x, y) for name, f in functions.items()}

    def body(x_ref, y_ref, out_refs):
        at = lax.axis_index("i") if scalars else ...
        for name, value in apply(x_ref[at], y_ref[at]).items():
            out_refs[name][at] = value

    out_type = jax.eval_shape(apply, x, y)
    grid = (len(x) if scalars else 1,)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        return interpreter.kernel(body, out_type=out_type, grid=grid, grid_names=("i",))(x, y)


class LaxTest(parameterized.TestCase):
    def assert_matches_xla(self, functions, x, y, **options):
        expected = jax.jit(lambda x, y: {name: f(x, y) for name, f in functions.items()})(x, y)
        for name, actual in interpret(functions, x, y, **options).items():
            is_float = jnp.issubdtype(actual.dtype, jnp.floating)
            np.testing.assert_allclose(
                np.float64(actual),
                np.float64(expected[name]),
                rtol=2 * float(jnp.finfo(actual.dtype).eps) if is_float else 0,
                atol=1e-37,  # XLA flushes subnormals.
                err_msg=name,
            )

    @parameterized.product(dtype=["float32", "bfloat16", "int32", "uint32"], scalars=[False, True])
    @pytest.mark.long
    def test_elementwise(self, dtype, scalars):
        values, functions = (FLOATS, ON_FLOATS) if "float" in dtype else (INTEGERS, ON_INTEGERS)
        x, y = (v.ravel().astype(jnp.dtype(dtype)) for v in np.meshgrid(values, values))
        if scalars:
            x, y = x[::5], y[::5]
        self.assert_matches_xla(functions, x, y, scalars=scalars)

    def test_each_operation_that_a_score_or_mask_function_may_use_has_a_rule(self):
        allowed = {*arithmetic.NATIVE, *arithmetic.REWRITTEN} - {"input", "constant"}
        self.assertContainsSubset(allowed, lax_rules.RULES)

    def test_shapes_and_reductions(self):
        self.assert_matches_xla(ON_MATRICES, *np.float32(np.meshgrid(FLOATS, FLOATS)))

    def test_a_scalar_condition_is_refused_as_the_compiler_refuses_it(self):
        x = np.ones(4, np.float32)
        with self.assertRaisesRegex(NotImplementedError, "implicit broadcast in select_n"):
            interpret({"": lambda x, y: jnp.where(x.sum() > 0, x, y)}, x, x)

    def test_float32_is_not_widened(self):
        x = np.float32([2**24, 1])
        cancel = {"scalar": lambda x, y: (x + 1.0) - y, "sum": lambda x, y: x.sum() - y}
        out = interpret(cancel, x, np.float32([2**24] * 2))
        self.assertEqual((out["scalar"][0], out["sum"][0]), (0, 0))

    def test_fp8_saturates(self):
        x = np.float32([0.3, -1e4, np.inf, np.nan])
        round_trip = {"": lambda x, y: x.astype(jnp.float8_e4m3fn).astype(jnp.bfloat16)}
        out = np.float32(interpret(round_trip, x, x)[""])
        np.testing.assert_array_equal(out, [0.3125, -448, 448, np.nan])


if __name__ == "__main__":
    absltest.main()
