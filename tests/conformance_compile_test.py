"""The conformance cases compile for each GPU family. The interpreter cannot tell that."""

import functools
import itertools

import jax
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from tests import conformance, oracle
from tests import conformance_cases as cases
from tests.kernel_variants import (
    MMA_CP_ASYNC,
    MMA_TMA,
    SM90,
    SM90_REPRODUCIBLE,
    SM100,
    SM100_REPRODUCIBLE,
)

_CASES = cases.CASES | cases.BIAS_CASES | dict(long_sums=cases.LONG_SUMS, layer=cases.LAYER)
_CASES |= {f"float32_{name}": case for name, case in cases.FLOAT32_CASES.items()}
_BUILDS = dict(
    sm90=(SM90.target, SM90.config),
    sm90_reproducible=(SM90_REPRODUCIBLE.target, SM90_REPRODUCIBLE.config),
    sm90_mma=("h100", maskattn.Pallas("sm90", family="mma")),
    sm120=(MMA_TMA.target, MMA_TMA.config),
    sm89=(MMA_CP_ASYNC.target, MMA_CP_ASYNC.config),
    sm80=("a100", maskattn.Pallas("sm80")),
    sm100=(SM100.target, SM100.config),
    sm100_reproducible=(SM100_REPRODUCIBLE.target, SM100_REPRODUCIBLE.config),
)
_FAMILIES = dict(sm90=["wgmma"], sm100=["tcgen05", "mma"])
# Every feature for the H100 and the B200, and ragged lengths with a mask for the other families.
_OLDEST_JAX_TOO = [("sm90", "padding"), ("sm120", "padding"), ("sm89", "dense_bias")]
_OLDEST_JAX_TOO += [("sm100", "padding"), ("sm100_reproducible", "padding")]
_NOTHING_NEW = "causal_130 causal_192 decode_dense_dropout more_queries_than_keys one_token padding"
_NOTHING_NEW += " score_functions function_mask_capped_bias decode_scores_blocks"
_ALWAYS = [
    *itertools.product(
        ("sm90", "sm100"), (x for x in cases.CASES if x not in _NOTHING_NEW.split())
    ),
    ("sm90_reproducible", "long_sums"),
    *((build, "float32_causal_192") for build in ("sm90", "sm120", "sm89")),
    ("sm90", "float32_decode_drafts"),
]
_THE_REST = [x for x in itertools.product(_BUILDS, _CASES) if x not in _OLDEST_JAX_TOO + _ALWAYS]


def _each(pairs):
    return parameterized.named_parameters((f"{build}_{name}", build, name) for build, name in pairs)


def _compile_case(target, config, name):
    inputs = _CASES[name].inputs()
    fn = functools.partial(oracle.both_passes, config, inputs.options.items())
    return offline.compile_for(target, fn, inputs.arrays, inputs.data, inputs.cotangents)


def _compile_vmap(target, config):
    arguments, axes = conformance.stacked_arguments(("mask", "scale", "dropout_rng"))
    fn = functools.partial(oracle.both_passes, config, cases.LAYER.options.items())
    return offline.compile_for(target, jax.vmap(fn, axes), *arguments)


class _Base(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        offline.skip_unless_available()

    def check(self, build, name=None):
        target, config = _BUILDS[build]
        compile_it = functools.partial(_compile_case, name=name) if name else _compile_vmap
        kernels = offline.run(target, compile_it, target, config).attention_kernels
        opcodes = dict(mma="HMMA", wgmma="HGMMA", tcgen05="UTCHMMA")
        self.assertGreaterEqual(len(kernels), 2)
        for kernel in kernels:
            family = kernel.name.rpartition("_")[2]
            self.assertIn(family, _FAMILIES.get(build.removesuffix("_reproducible"), ["mma"]))
            self.assertIn(opcodes[family], kernel.tensor_core_opcodes, kernel.name)


@pytest.mark.lower_bound
class FamilyTest(_Base):
    @_each(_OLDEST_JAX_TOO)
    @pytest.mark.long
    def test_both_passes(self, build, name):
        self.check(build, name)


@pytest.mark.long
class FeatureTest(_Base):
    @_each(_ALWAYS)
    def test_both_passes(self, build, name):
        self.check(build, name)


def _key_gradient(config, query, key):
    attend = functools.partial(maskattn.dot_product_attention, implementation=config)
    return jax.grad(lambda key: attend(query, key, key).astype(float).sum())(key)


class LargeOffsetTest(_Base):
    def arguments(self, batch):
        query, key = ((batch, length, 8, 64) for length in (128, 2**21))
        return [jax.ShapeDtypeStruct(shape, cases.BF16) for shape in (query, key)]

    @parameterized.parameters("sm90", "sm89")
    @pytest.mark.long
    def test_keys_of_over_2_to_the_32_elements_compile(self, build):
        target, config = _BUILDS[build]
        fn = functools.partial(_key_gradient, config)
        report = offline.compile_in_worker(target, fn, *self.arguments(batch=5))
        self.assertGreaterEqual(len(report.kernels), 2)
        self.assertEqual(report.memory.output_bytes, 5 * 2**31)

    def test_more_tokens_than_int32_counts_are_refused(self):
        fn = functools.partial(_key_gradient, SM90.config)
        with self.assertRaisesRegex(ValueError, "key can have at most 2147483647 tokens"):
            jax.eval_shape(fn, *self.arguments(batch=2**10))


@pytest.mark.slow
class EverythingElseTest(_Base):
    @_each(_THE_REST)
    def test_both_passes(self, build, name):
        self.check(build, name)

    @parameterized.parameters(*_BUILDS)
    def test_vmap(self, build):
        self.check(build)


if __name__ == "__main__":
    absltest.main()
