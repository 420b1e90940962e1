"""Bad input raises while tracing, naming the argument, what came and what is wanted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from maskattn import masks

pytestmark = pytest.mark.lower_bound

B, T, S, N, K, D = 2, 5, 7, 4, 2, 8
_IDS = np.zeros((B, T), int)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def attend(implementation="xla", **arguments):
    """Traces a call that is good but for `arguments`."""
    good = dict(query=zeros(B, T, N, D), key=zeros(B, S, K, D), value=zeros(B, S, K, D))
    good |= dict(query_offset=0, implementation=implementation)
    return jax.eval_shape(lambda: maskattn.dot_product_attention(**good | arguments))


def table(**rows):
    return parameterized.named_parameters((name, *row) for name, row in rows.items())


def _dropout(rng):
    return dict(dropout_rate=0.1, dropout_rng=rng)


class FunctionTest(parameterized.TestCase):
    def test_the_call_that_the_others_spoil_is_good(self):
        self.assertEqual(attend().shape, (B, T, N, D))

    @table(
        query_rank=(dict(query=zeros(T, D)), ValueError, r"query must have shape.*\(5, 8\)"),
        query_ints=(dict(query=zeros(B, T, N, D, dtype=int)), TypeError, "query.*floating.*int64"),
        query_complex=(dict(query=zeros(B, T, N, D, dtype="F")), TypeError, "query.*complex64"),
        query_float8=(
            dict(query=zeros(B, T, N, D, dtype=jnp.float8_e5m2)),
            TypeError,
            "query.*e5m2",
        ),
        query_none=(dict(query=None), TypeError, "query must be an array.*NoneType"),
        query_ragged=(dict(query=[[1.0], [1.0, 2.0]]), ValueError, "query must be a rectangular"),
        query_no_heads=(dict(query=zeros(B, T, 0, D)), ValueError, "query.*at least one head"),
        query_heads=(dict(query=zeros(B, T, 3, D)), ValueError, r"multiple.*\(2, 5, 3, 8\)"),
        key_rank=(dict(key=zeros(S, K, D)), ValueError, r"same batch axes.*key \(7, 2, 8\)"),
        key_batch=(dict(key=zeros(3, S, K, D)), ValueError, "query and key.*same batch axes"),
        key_size=(dict(key=zeros(B, S, K, 4)), ValueError, "query and key.*same head size"),
        key_dtype=(dict(key=zeros(B, S, K, D, dtype="e")), TypeError, "query's dtype.*key float16"),
        value_dtype=(dict(value=zeros(B, S, K, D, dtype="e")), TypeError, "value float16"),
        value_length=(dict(value=zeros(B, 6, K, D)), ValueError, "value may differ only in head"),
        value_heads=(dict(value=zeros(B, S, 1, D)), ValueError, "value may differ only in head"),
        value_no_features=(dict(value=zeros(B, S, K, 0)), ValueError, "value.*one feature"),
        bias_is_a_mask=(dict(bias=masks.causal()), TypeError, "bias.*masks.Mask.*mask="),
        bias_bools=(dict(bias=zeros(T, S, dtype=bool)), TypeError, "bias.*got bool.*mask="),
        bias_ints=(dict(bias=zeros(T, S, dtype=int)), TypeError, "bias.*floating.*int64"),
        bias_shape=(dict(bias=zeros(S, T)), ValueError, r"bias.*\(2, 4, 5, 7\).*\(7, 5\)"),
        bias_rank=(dict(bias=zeros(3, B, N, T, S)), ValueError, "bias must broadcast"),
        bias_key_heads=(dict(bias=zeros(K, T, S)), ValueError, "bias must broadcast"),
        mask_floats=(dict(mask=np.tri(T, S)), TypeError, "mask must be boolean.*float64.*!= 0"),
        mask_additive=(dict(mask=np.full((T, S), -np.inf)), TypeError, "mask.*goes in `bias`"),
        mask_ints=(dict(mask=zeros(T, S, dtype=int)), TypeError, "mask must be boolean.*int64"),
        mask_shape=(dict(mask=zeros(B, S, dtype=bool)), ValueError, r"mask must broad.*\(2, 7\)"),
        mask_not_called=(dict(mask=masks.causal), TypeError, "mask must be a masks.Mask.*function"),
        mask_name=(dict(mask="causal"), TypeError, "mask must be a masks.Mask.*str"),
        mask_list=(dict(mask=[masks.causal()] * 2), TypeError, "mask must be a masks.Mask.*list"),
        scale_text=(dict(scale="1"), TypeError, "scale must be a number, got '1'"),
        scale_nan=(dict(scale=np.nan), ValueError, "scale must be finite, got nan"),
        scale_beyond_float32=(dict(scale=1e39), ValueError, r"scale.*float32.*1e\+39"),
        scale_vector=(dict(scale=np.ones(N)), TypeError, "scale must be a number"),
        scale_complex=(dict(scale=1j), TypeError, "scale must be a number"),
        is_causal_text=(dict(is_causal="no"), TypeError, "is_causal must be True or False"),
        is_causal_mask=(dict(is_causal=masks.causal()), TypeError, "is_causal must be True or"),
        is_causal_array=(dict(is_causal=np.ones(B, bool)), TypeError, "is_causal must be True or"),
        lengths_floats=(dict(query_seq_lengths=[1.0, 2]), TypeError, "query_seq_lengths.*integer"),
        lengths_shape=(dict(query_seq_lengths=[1] * 3), ValueError, r"query_seq_lengths.*\(2,\)"),
        lengths_rank=(dict(key_value_seq_lengths=_IDS), ValueError, r"value_seq_lengths.*\(2, 5\)"),
        lengths_negative=(dict(key_value_seq_lengths=[1, -1]), ValueError, "at least 0, got -1"),
        lengths_bools=(dict(key_value_seq_lengths=[True] * 2), TypeError, "lengths.*integer.*bool"),
        window_three=(dict(local_window_size=(1, 2, 3)), ValueError, "local_window_size.*pair"),
        window_float=(dict(local_window_size=1.5), TypeError, "local_window_size.*integer"),
        window_negative=(dict(local_window_size=(-1, 0)), ValueError, "window_size.*least 0.*-1"),
        window_none=(dict(local_window_size=(1, None)), TypeError, "local_window_size.*NoneType"),
        residual_text=(dict(return_residual="yes"), TypeError, "return_residual must be True or"),
        offset_float=(dict(query_offset=2.0), TypeError, "query_offset.*integer.*float64"),
        offset_shape=(dict(query_offset=_IDS), ValueError, r"query_offset.*\(2,\).*\(2, 5\)"),
        offset_range=(dict(query_offset=2**31), ValueError, "query_offset must be at most"),
        softcap_zero=(dict(softcap=0), ValueError, "softcap must be positive.*got 0"),
        softcap_infinite=(dict(softcap=np.inf), ValueError, "softcap must be finite"),
        softcap_beyond_float32=(dict(softcap=1e39), ValueError, r"softcap.*float32.*1e\+39"),
        softcap_below_float32=(dict(softcap=1e-45), ValueError, "softcap.*float32.*1e-45"),
        softcap_bool=(dict(softcap=True), TypeError, "softcap must be a number, got True"),
        sinks_shape=(dict(sinks=zeros(K)), ValueError, r"sinks.*\(4,\), got \(2,\)"),
        sinks_bool=(dict(sinks=True), TypeError, "sinks.*floating.*bool"),
        slopes_rank=(dict(alibi_slopes=zeros(B, N)), ValueError, r"alibi_slopes.*\(4,\)"),
        slopes_ints=(dict(alibi_slopes=[1] * N), TypeError, "alibi_slopes.*floating"),
        rate_one=(dict(dropout_rate=1), ValueError, "dropout_rate.*below 1, got 1"),
        rate_negative=(dict(dropout_rate=-0.1), ValueError, "dropout_rate must be at least 0"),
        rate_none=(dict(dropout_rate=None), TypeError, "dropout_rate must be a number"),
        rng_missing=(_dropout(None), TypeError, "dropout_rng must be one PRNG key.*None"),
        rng_seed=(_dropout(42), TypeError, "dropout_rng must be one PRNG key.*42"),
        rng_two=(_dropout(zeros(2, 2, dtype="I")), TypeError, r"dropout_rng.*uint32\[2, 2\]"),
        rng_length=(_dropout(zeros(3, dtype="I")), TypeError, r"dropout_rng.*uint32\[3\]"),
        broadcast_axes=(
            dict(broadcast_dropout=(0, 1)),
            TypeError,
            "broadcast_dropout must be True",
        ),
        precision_name=(dict(precision="best"), ValueError, "precision must be.*'best'"),
        precision_dtype=(dict(precision=jnp.float32), ValueError, "precision must be.*float32"),
    )
    def test_refuses(self, arguments, error, message):
        for implementation in "xla", "reference":
            with self.assertRaisesRegex(error, message):
                attend(implementation, **arguments)

    @table(
        unknown=("flash", ValueError, "implementation.*'xla'.*'flash'"),
        uncalled=(maskattn.Pallas, (TypeError, ValueError), "implementation.*Pallas"),
        array=(np.ones(2), (TypeError, ValueError), "implementation"),
    )
    def test_refuses_the_implementation_even_with_nothing_to_do(self, name, error, message):
        for queries in T, 0:
            with self.assertRaisesRegex(error, message):
                attend(name, query=zeros(B, queries, N, D))

    @parameterized.parameters(
        "is_causal", "return_residual", "softcap", "dropout_rate", "broadcast_dropout"
    )
    def test_an_argument_that_shapes_the_program_cannot_be_traced(self, name):
        with self.assertRaisesRegex(TypeError, f"{name} must be a Python.*static"):
            jax.eval_shape(lambda x: attend(**{name: x}), 0.5)

    def test_device_arrays_are_checked_too(self):
        for name, x, message in (
            ("scale", jnp.ones(N), r"scale must be a real scalar, got float32\[4\]"),
            ("scale", jnp.array(True), "scale must be a real scalar, got bool"),
            ("scale", jax.random.key(0), "scale must be a real scalar, got key"),
            ("key_value_seq_lengths", jnp.array([-3, 1]), "at least 0, got -3"),
            ("dropout_rng", jax.random.split(jax.random.key(0)), r"dropout_rng.*\[2\]"),
            ("mask", jax.random.key(0), "mask must be boolean.*key"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), message):
                attend(**_dropout(jax.random.key(0)) | {name: x})

    def test_lengths_beyond_the_limit_are_refused_before_any_work(self):
        x = jax.ShapeDtypeStruct((2**29 + 1, 1, 8), jnp.bfloat16)
        with self.assertRaisesRegex(ValueError, "length must be at most 536870912, got 536870913"):
            jax.eval_shape(maskattn.dot_product_attention, x, x, x)


class AlignmentTest(parameterized.TestCase):
    @table(
        causal=(dict(mask=masks.causal()), r"masks.causal\(\)"),
        window=(dict(mask=masks.window(left=1, right=0)), "masks.window"),
        chunked=(dict(mask=masks.prefix(1) | ~masks.chunked(2)), "masks.chunked"),
        alibi=(dict(alibi_slopes=zeros(N)), "alibi_slopes"),
        is_causal=(dict(is_causal=True), "is_causal"),
        local_window=(dict(local_window_size=1), "local_window_size"),
    )
    def test_unequal_lengths_need_an_offset(self, arguments, name):
        for implementation in "xla", "reference":
            with self.assertRaisesRegex(ValueError, f"{name}.*query_offset=0.*query_offset=2"):
                attend(implementation, query_offset=None, **arguments)


def _function(fn):
    return lambda: masks.from_function(fn)


class MasksTest(parameterized.TestCase):
    @table(
        window_nothing=(lambda: masks.window(left=None, right=None), ValueError, "left or right"),
        window_negative=(lambda: masks.window(left=-1, right=0), ValueError, "left.*least 0.*-1"),
        window_float=(lambda: masks.window(left=1, right=np.inf), TypeError, "right.*integer"),
        window_shape=(lambda: masks.window(left=[1] * 3, right=0), ValueError, r"window.*\(3,\)"),
        chunked_zero=(lambda: masks.chunked(0), ValueError, "chunked's size.*at least 1, got 0"),
        chunked_none=(lambda: masks.chunked(None), TypeError, "chunked's size.*NoneType"),
        chunked_shape=(lambda: masks.chunked(_IDS + 1), ValueError, r"chunked's size.*\(2, 5\)"),
        chunked_cross=(lambda: masks.chunked(2, positions=_IDS), ValueError, "positions.*5 and 7"),
        chunked_floats=(lambda: masks.chunked(2, positions=[0.5]), TypeError, "positions.*integer"),
        prefix_negative=(lambda: masks.prefix(-1), ValueError, "prefix's length.*at least 0"),
        prefix_float=(lambda: masks.prefix(1.0), TypeError, "prefix's length.*integer"),
        prefix_shape=(lambda: masks.prefix([1] * 3), ValueError, r"prefix's length.*\(2,\).*\(3,"),
        prefix_cross=(lambda: masks.prefix(2, positions=_IDS), ValueError, "positions.*5 and 7"),
        lengths_nothing=(masks.lengths, ValueError, "masks.lengths needs query or key"),
        lengths_negative=(lambda: masks.lengths([-1, 1]), ValueError, "lengths' query.*least 0"),
        lengths_flags=(lambda: masks.lengths(key=_IDS == 0), TypeError, "lengths' key.*integer"),
        lengths_rank=(lambda: masks.lengths(key=_IDS), ValueError, r"lengths' key.*\(2, 5\)"),
        padding_nothing=(masks.padding, ValueError, "masks.padding needs query or key"),
        padding_floats=(lambda: masks.padding(zeros(B, T)), TypeError, "padding's query.*float32"),
        padding_ids=(lambda: masks.padding(_IDS + 2), ValueError, "only 0 and 1.*masks.segments"),
        padding_length=(lambda: masks.padding(key=_IDS), ValueError, r"key.*\(2, 7\).*\(2, 5\)"),
        padding_scalar=(lambda: masks.padding(key=True), ValueError, r"key.*\(2, 7\), got \(\)"),
        padding_rank=(
            lambda: masks.padding(query=_IDS[:, None]),
            ValueError,
            r"query.*\(2, 1, 5\)",
        ),
        segments_floats=(lambda: masks.segments(zeros(B, T)), TypeError, "query_ids.*integer"),
        segments_bools=(lambda: masks.segments(_IDS, _IDS == 0), TypeError, "key_ids.*integer"),
        segments_cross=(lambda: masks.segments(_IDS), ValueError, r"key_ids.*\(2, 7\).*\(2, 5\)"),
        segments_batch=(lambda: masks.segments(_IDS[[0] * 3]), ValueError, r"query_ids.*\(3, 5\)"),
        segments_scalar=(lambda: masks.segments(2**40), ValueError, r"query_ids.*got \(\)"),
        dense_floats=(
            lambda: masks.dense(np.tri(T, S)),
            TypeError,
            "dense's array must be boolean",
        ),
        dense_shape=(lambda: masks.dense(_IDS == 0), ValueError, r"must broadcast.*\(2, 5\)"),
        function_array=(_function(_IDS), TypeError, "fn must be callable, got ndarray"),
        function_ints=(_function(lambda b, h, i, j: i - j), TypeError, "fn must be boolean.*int32"),
        function_none=(_function(lambda b, h, i, j: None), TypeError, "fn must be.*NoneType"),
        function_shape=(_function(lambda b, h, i, j: (i < j).mT), ValueError, "elementwise"),
        function_arity=(_function(lambda i, j: i < j), TypeError, r"fn\(batch, head, i, j"),
        function_text=(lambda: masks.from_function(max, "x"), TypeError, "arrays must be.*str"),
        and_floats=(lambda: masks.causal() & np.tri(T, S), TypeError, "operand of &.*boolean"),
        or_none=(lambda: masks.causal() | None, TypeError, r"operand of \|.*NoneType"),
        python_and=(
            lambda: masks.causal() and masks.prefix(1),
            TypeError,
            r"operators &, \| and ~",
        ),
        python_or=(lambda: masks.causal() or masks.prefix(1), TypeError, r"operators &, \| and ~"),
        python_not=(lambda: not masks.causal(), TypeError, r"operators &, \| and ~"),
    )
    def test_refuses(self, make, error, message):
        for use in (
            lambda mask: attend("xla", mask=mask),
            lambda mask: attend("reference", mask=mask),
            lambda mask: mask.to_array(T, S, query_offset=0, batch_shape=(B,), num_heads=N),
        ):
            with self.assertRaisesRegex(error, message):
                use(make())

    @table(
        length_negative=(dict(T=-1), ValueError, "T must be at least 0, got -1"),
        length_float=(dict(S=4.0), TypeError, "S must be a Python int, got 4.0"),
        batch_int=(dict(batch_shape=2), TypeError, "batch_shape must be a tuple"),
        batch_negative=(dict(batch_shape=(-2,)), ValueError, "batch_shape must be at least 0"),
        heads_none=(dict(num_heads=None), TypeError, "num_heads must be a Python int"),
        offset_missing=(dict(S=6), ValueError, "query_offset=0.*query_offset=2"),
        offset_shape=(dict(query_offset=[1, 2]), ValueError, r"query_offset.*\(2,\)"),
    )
    def test_to_array_refuses(self, arguments, error, message):
        with self.assertRaisesRegex(error, message):
            masks.causal().to_array(**dict(T=4, S=4) | arguments)


class MergeTest(parameterized.TestCase):
    @table(
        shapes=(zeros(2, T, N, D), zeros(2, N, T), ValueError, r"\(2, 5, 4, 8\) and \(2, 4, 5\)"),
        swapped=(zeros(2, T, N), zeros(2, T, N, D), ValueError, "outputs must be"),
        no_parts=(zeros(0, T, N, D), zeros(0, T, N), ValueError, "at least one split"),
        scalars=(1.0, 1.0, ValueError, "outputs must be"),
        ints=(zeros(2, D), zeros(2, dtype=int), TypeError, "lses.*floating.*int64"),
        none=(None, zeros(2), TypeError, "outputs must be an array.*NoneType"),
        ragged=([zeros(T, D), zeros(S, D)], zeros(2, T), ValueError, "outputs must be a rectang"),
        dtypes=(
            [zeros(D), zeros(D, dtype="e")],
            zeros(2),
            TypeError,
            "outputs.*one dtype.*float16",
        ),
    )
    def test_refuses(self, outputs, lses, error, message):
        with self.assertRaisesRegex(error, message):
            maskattn.merge_attention(outputs, lses)
        with self.assertRaisesRegex(error, message.split(".")[0]):
            jax.eval_shape(maskattn.merge_attention, outputs, lses)


def _loss(implementation, x):
    x = x.reshape(4, 1, 2)
    call = dict(is_causal=True, key_value_seq_lengths=3, query_seq_lengths=3)
    return (
        maskattn.dot_product_attention(x, x, x, implementation=implementation, **call) ** 2
    ).sum()


_FORWARD_MODE = dict(
    jvp=lambda f, x: jax.jvp(f, (x,), (x,))[1],
    jacfwd=lambda f, x: jax.jacfwd(f)(x),
    vmap_and_remat=lambda f, x: jax.jvp(jax.vmap(jax.checkpoint(f)), (x[None],), (x[None],))[1],
    linearize=lambda f, x: jax.linearize(f, x)[1](x),
    transposed_vmap=lambda f, x: jax.linear_transpose(
        jax.vmap(jax.linearize(f, x)[1]), jnp.stack([x, x])
    )(x[:2])[0],
)
_OTHER_DERIVATIVES = dict(
    jvp_of_jvp=lambda f, x: jax.jacfwd(jax.jacfwd(f))(x),
    hessian=lambda f, x: jax.hessian(f)(x),
    grad_of_grad=lambda f, x: jax.grad(lambda x: jax.grad(f)(x).sum())(x),
    grad_of_jvp=lambda f, x: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1])(x),
    grad_by_cotangent=lambda f, x: jax.grad(lambda c: jax.vjp(f, x)[1](c)[0].sum())(1.0),
)


class DerivativeTest(parameterized.TestCase):
    @parameterized.named_parameters(*_FORWARD_MODE.items())
    @pytest.mark.long
    def test_forward_mode(self, derivative):
        x = np.linspace(-1, 1, 8, dtype=np.float32)
        of = lambda name: functools.partial(derivative, functools.partial(_loss, name))
        wanted = jax.jit(of("reference"))(x)
        for transform in jax.jit, lambda fn: fn:
            np.testing.assert_allclose(transform(of("xla"))(x), wanted, atol=1e-5)

    def test_jacfwd_copies_no_keys_for_its_members(self):
        def by_query(q, k):
            return jax.jacfwd(lambda q: maskattn.dot_product_attention(q, k, k))(q)

        q, k = (jax.ShapeDtypeStruct((n, 1, 64), np.float32) for n in (1, 2**16))
        memory = jax.jit(by_query).lower(q, k).compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, 2 * 4 * k.size)

    @parameterized.named_parameters(*_OTHER_DERIVATIVES.items())
    @pytest.mark.long
    def test_second_order(self, derivative):
        x = np.linspace(-1, 1, 8, dtype=np.float32)
        of = lambda name: functools.partial(derivative, functools.partial(_loss, name))
        wanted = jax.jit(of("reference"))(x)
        self.assertTrue(np.isfinite(wanted).all() and wanted.any())
        np.testing.assert_allclose(jax.jit(of("xla"))(x), wanted, atol=1e-5)

    def test_forward_mode_may_pass_by_attention_that_it_does_not_reach(self):
        x = np.linspace(-1, 1, 8, dtype=np.float32)
        value, slope = jax.jvp(jax.jit(lambda w: w * _loss("xla", x)), (1.0,), (1.0,))
        self.assertEqual(value, slope)


if __name__ == "__main__":
    absltest.main()
