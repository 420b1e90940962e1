"""`paged_attention` and `append_to_pages`, and float8 keys and values inside the kernels."""

import dataclasses
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import masks
from tests import kernel_variants, oracle

FLOAT8 = jnp.float8_e4m3fn
VARIANTS = {
    "sm90": kernel_variants.SM90,
    "mma_tma": kernel_variants.MMA_TMA,
    "mma_cp_async": kernel_variants.MMA_CP_ASYNC,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Sequences scattered over a pool that holds NaN wherever no sequence has a token."""

    lengths: tuple[int, ...] = (300, 0, 37)
    steps: int = 1
    page_size: int = 16
    heads: tuple[int, int] = 4, 2
    head_size: int = 64
    float8: bool = False
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False

    def build(self):
        """The arguments of `paged_attention`, and the same call over dense keys."""
        rng, (heads, key_heads) = np.random.default_rng(0), self.heads
        lengths, size = np.array(self.lengths), self.page_size
        batch, entries = len(lengths), max(lengths) // size + 2
        normal = lambda *shape: rng.standard_normal(shape).astype(jnp.bfloat16)
        query = normal(batch, self.steps, heads, self.head_size)
        table = rng.permutation(batch * entries + 1)[1:].reshape(batch, entries)
        token = np.arange(entries * size)
        position = (lengths[:, None] - self.steps + np.arange(self.steps))[..., None]
        allowed = (token <= position) & (token >= position - (self.window or token.size))
        live = allowed.any(1)

        arguments, dense = dict(query=query, lengths=lengths), dict(query=query)
        for name, scales in ("key", [0.5, 0.25]), ("value", [2.0, 0.125]):
            stored = dense[name] = normal(batch, token.size, key_heads, self.head_size)
            if self.float8:  # Powers of two, so that the dense twin is exact.
                scale = arguments[f"{name}_scale"] = np.resize(np.float32(scales), key_heads)
                stored = stored.astype(FLOAT8)
                dense[name] = (stored.astype(np.float32) * scale[:, None]).astype(jnp.bfloat16)
            pool = np.full((batch * entries + 1, size, *stored.shape[2:]), np.nan, stored.dtype)
            poisoned = np.where(live[..., None, None], stored, pool[0, 0])
            pool[table] = poisoned.reshape(batch, entries, *pool.shape[1:])
            arguments[f"{name}_pages"] = pool
        used = live.reshape(batch, entries, size).any(-1)
        arguments["page_table"] = np.where(used, table, rng.choice([-7, 0, 2**30], table.shape))
        if self.sinks:
            arguments["sinks"] = dense["sinks"] = rng.standard_normal(heads).astype(np.float32)
        cotangents = dict(output=query, lse=np.zeros(query.shape[:-1], np.float32))
        allowed = np.broadcast_to(allowed[:, None], (batch, heads, *allowed.shape[1:]))
        return arguments, oracle.Inputs(dense, {}, dict(softcap=self.softcap), cotangents, allowed)

    def attend(self, implementation, arguments):
        return maskattn.paged_attention(
            **arguments,
            local_window_size=self.window,
            softcap=self.softcap,
            implementation=implementation,
            return_residual=True,
        )

    def check(self, results, inputs):
        expected = oracle.expect(inputs)
        values = {name: expected.values[name] for name in ("output", "lse")}
        expected._replace(values=values).check(dict(zip(values, results)))


CASES = {
    "decode": Case(),
    "drafts_window_softcap_sinks": Case(
        steps=3, page_size=48, head_size=96, window=70, softcap=4.0, sinks=True
    ),
    "prefill": Case(lengths=(290, 100), steps=140, page_size=32, heads=(1, 1)),
    "float8_head_256": Case(lengths=(150,), heads=(16, 2), head_size=256, float8=True),
    "float8_prefill": Case(lengths=(140, 9), steps=70, page_size=256, heads=(2, 2), float8=True),
}
_QUICK = [
    ("float8_prefill", "sm90"),
    ("decode", "mma_tma"),
    ("drafts_window_softcap_sinks", "mma_cp_async"),
]


def compile_case(target, config, case):
    arguments, _ = case.build()
    return offline.compile_for(target, functools.partial(case.attend, config), arguments)


class ValueTest(chex.TestCase):
    @parameterized.product(name=list(CASES), implementation=["xla", "reference"])
    @pytest.mark.long
    def test_equals_dense_attention(self, name, implementation):
        case = CASES[name]
        arguments, inputs = case.build()
        case.check(jax.jit(functools.partial(case.attend, implementation))(arguments), inputs)

    @parameterized.product(name=list(CASES), variant=list(VARIANTS))
    @pytest.mark.gpu
    @pytest.mark.long
    def test_kernels_equal_dense_attention(self, name, variant):
        case, implementation = CASES[name], VARIANTS[variant].implementation()
        if case.float8 and getattr(jax.devices()[0], "compute_capability", "") in ("8.0", "8.6"):
            self.skipTest("This GPU cannot convert float8.")
        arguments, inputs = case.build()
        case.check(jax.jit(functools.partial(case.attend, implementation))(arguments), inputs)

    @parameterized.parameters(*_QUICK)
    @pytest.mark.long
    def test_kernels_compile_with_no_gather_of_the_pages(self, name, variant):
        self._compile(name, variant)

    @parameterized.parameters(*(x for x in itertools.product(CASES, VARIANTS) if x not in _QUICK))
    @pytest.mark.slow
    def test_the_other_kernels_compile(self, name, variant):
        self._compile(name, variant)

    def _compile(self, name, variant):
        offline.skip_unless_available()
        target, config = VARIANTS[variant].target, VARIANTS[variant].config
        report = offline.run(target, compile_case, target, config, CASES[name])
        (kernel,) = (x for x in report.kernels if "combine" not in x.name)
        self.assertNotEmpty(kernel.tensor_core_opcodes)
        self.assertNotRegex(report.hlo, r"= (bf16|f8e4m3fn)\S* gather\(")

    @chex.variants(with_jit=True, without_jit=True)
    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_a_page_size_of_the_callers_choice_and_a_mask(self):
        case = Case(lengths=(11, 4), steps=2, page_size=3, head_size=8)
        arguments, _ = case.build()
        results = self.variant(functools.partial(case.attend, "xla"))(
            arguments | dict(mask=masks.window(left=2, right=0))
        )
        case.check(results, dataclasses.replace(case, window=2).build()[1])

    @parameterized.parameters("xla", maskattn.Pallas(interpret=True))
    @pytest.mark.long
    def test_vmap_shares_the_pool(self, implementation):
        case = Case(lengths=(40, 7))
        arguments, inputs = case.build()
        mapped = {name: arguments.pop(name) for name in ("query", "page_table", "lengths")}
        case.check(jax.vmap(lambda x: case.attend(implementation, arguments | x))(mapped), inputs)

    def test_warns_where_the_kernels_have_to_copy_the_pool(self):
        case = Case(lengths=(20,), head_size=48)
        arguments, inputs = case.build()
        with self.assertWarnsRegex(UserWarning, r"copy all pages.*\(48, 48\) to \(64, 64\)"):
            case.check(case.attend(maskattn.Pallas("sm80", True), arguments), inputs)

    def test_has_no_gradient(self):
        arguments, _ = Case().build()
        loss = lambda query: Case().attend(None, arguments | dict(query=query))[1].sum()
        with self.assertRaisesRegex(TypeError, "inference"):
            jax.grad(loss)(arguments["query"])


def _with_fault(fault):
    case = Case(lengths=(40, 20))
    arguments, _ = case.build()
    name, index, value = fault
    spoilt = arguments[name].copy()
    spoilt[index] = value
    return case, arguments, arguments | {name: spoilt}


FAULTS = {
    "page_past_the_pool": ("page_table", (1, 1), 9),
    "negative_page": ("page_table", (1, 0), -1),
    "length_past_the_table": ("lengths", 1, 65),
    "negative_length": ("lengths", 1, -1),
}


class OutOfRangeTest(parameterized.TestCase):
    @parameterized.product(
        fault=list(FAULTS), implementation=["xla", maskattn.Pallas("sm89", True)]
    )
    def test_traced_gives_nan_in_that_sequence_alone(self, fault, implementation):
        case, sound, spoilt = _with_fault(FAULTS[fault])
        attend = _jitted(case, implementation)
        for got, wanted in zip(attend(spoilt), attend(sound)):
            np.testing.assert_array_equal(got[0], wanted[0])
            self.assertTrue(jnp.isnan(got[1]).all())

    @parameterized.parameters(*FAULTS)
    def test_known_raises(self, fault):
        case, _, spoilt = _with_fault(FAULTS[fault])
        with self.assertRaisesRegex(ValueError, f"{FAULTS[fault][0]}.*got {FAULTS[fault][2]}"):
            case.attend("xla", spoilt)

    @parameterized.parameters(
        ("key_pages", lambda x: x[0], ValueError),
        ("value_pages", lambda x: x[:, :8], ValueError),
        ("value_pages", lambda x: x.astype(np.float32), TypeError),
        ("page_table", lambda x: x[:1], ValueError),
        ("page_table", lambda x: x.astype(np.float32), TypeError),
        ("lengths", lambda x: x[:, None], ValueError),
        ("query", lambda x: x[0, 0], ValueError),
        ("key_scale", lambda _: 2.0, ValueError),
    )
    def test_bad_argument_is_named(self, name, spoil, error):
        arguments, _ = Case().build()
        with self.assertRaisesRegex(error, name):
            Case().attend("xla", arguments | {name: spoil(arguments.get(name))})


@functools.cache
def _jitted(case, implementation):
    return jax.jit(functools.partial(case.attend, implementation))


class AppendTest(chex.TestCase):
    TABLE = np.array([[4, 1, 5], [2, 0, 99]])

    def setUp(self):
        super().setUp()
        self.pools = np.full((2, 6, 4, 1, 8), -1, np.float32)
        self.tokens = np.random.default_rng(0).standard_normal((3, 2, 7, 1, 8), np.float32)

    @chex.variants(with_jit=True, without_jit=True)
    @pytest.mark.long
    def test_left_padded_prefill_then_steps_equals_one_causal_pass(self):
        append = self.variant(maskattn.append_to_pages)
        valid = np.arange(7) >= np.array([[0], [3]])
        state, outputs = (*self.pools, np.zeros(2, int)), []
        for step in slice(0, 5), slice(5, 6), slice(6, 7):
            query, key, value = self.tokens[:, :, step]
            state = append(*state[:2], self.TABLE, state[2], key, value, valid=valid[:, step])
            outputs.append(maskattn.paged_attention(query, *state[:2], self.TABLE, state[2]))
        mask = masks.causal() & masks.padding(key=valid)
        wanted = maskattn.dot_product_attention(*self.tokens, mask=mask, implementation="reference")
        np.testing.assert_array_equal(state[2], [7, 4])
        chex.assert_trees_all_close(jnp.concatenate(outputs, 1), wanted, atol=1e-6)
        self.assertEqual(int((state[0] != -1).all((2, 3)).sum()), 11)

    @parameterized.named_parameters(
        ("bad_entry", [0, 7], 1), ("full_table", [11, 0], 0), ("failed_before", [-1, 0], 0)
    )
    def test_a_step_that_does_not_fit_writes_nothing(self, lengths, failed):
        arguments = *self.pools, self.TABLE, np.array(lengths), *self.tokens[1:, :, :2]
        with self.assertRaisesRegex(ValueError, "page_table|lengths"):
            maskattn.append_to_pages(*arguments)
        keys, values, after = jax.jit(maskattn.append_to_pages)(*arguments)
        self.assertEqual((after[failed], after[1 - failed]), (-1, 2))
        wanted = self.pools.copy()
        wanted[:, self.TABLE[1 - failed, 0], :2] = self.tokens[1:, 1 - failed, :2]
        np.testing.assert_array_equal(np.stack([keys, values]), wanted)

    def test_float8_pages_hold_scaled_and_saturated_values(self):
        pool, step = np.zeros((1, 4, 2, 1), FLOAT8), np.full((1, 1, 2, 1), 896, np.float32)
        keys, values, _ = maskattn.append_to_pages(
            pool, pool, [[0]], [0], step, step, key_scale=[4.0, 1.0], value_scale=8.0
        )
        np.testing.assert_array_equal(keys[0, 0, :, 0].astype(np.float32), [224, 448])
        np.testing.assert_array_equal(values[0, 0, :, 0].astype(np.float32), [112, 112])

    def test_refuses_to_narrow_a_step(self):
        pools = self.pools.astype(jnp.bfloat16)
        with self.assertRaisesRegex(TypeError, "key must have the pages' dtype"):
            maskattn.append_to_pages(*pools, self.TABLE, [0, 0], *self.tokens[1:])

    def test_updates_donated_pools_in_place(self):
        pool = jax.ShapeDtypeStruct((512, 16, 2, 64), jnp.float32)
        step = jax.ShapeDtypeStruct((2, 1, 2, 64), jnp.float32)
        append = jax.jit(maskattn.append_to_pages, donate_argnums=(0, 1))
        compiled = append.lower(pool, pool, self.TABLE, np.zeros(2, int), step, step).compile()
        memory = compiled.memory_analysis()
        self.assertEqual(memory.alias_size_in_bytes, 2 * pool.size * 4)
        self.assertLess(memory.temp_size_in_bytes, pool.size)


if __name__ == "__main__":
    absltest.main()
