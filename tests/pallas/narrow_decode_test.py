"""The decoding kernel for at most 16 rows, whose warps split the keys."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn._api import attention
from maskattn._api.options import Options, StoredKV
from maskattn.pallas import kinds
from tests import mask_twins as twins
from tests import oracle
from tests.conformance_cases import CASES, F16, F32, Case
from tests.kernel_variants import MMA_CP_ASYNC, MMA_TMA, SM90, SM100

FP8, INT8 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.int8)
VARIANTS = dict(sm90=SM90, sm100=SM100, tma=MMA_TMA, cp_async=MMA_CP_ASYNC)


@dataclasses.dataclass(frozen=True)
class Step:
    """A case's forward pass, with NaN wherever nobody looks, over K and V in a `stored` dtype."""

    case: Case
    stored: jnp.dtype | None = None
    has_token_scales: bool = False

    def scale(self):
        """Powers of two, so that the query's dtype holds the dequantised K and V exactly."""
        case = self.case
        shape = (*case.batch, case.K, case.S) if self.has_token_scales else (*case.batch, case.K)
        return np.exp2(np.random.default_rng(0).integers(-6, -4, shape), dtype=np.float32)

    def steps(self):
        """The scale, in the shape of K."""
        return (self.scale().mT if self.has_token_scales else self.scale()[..., None, :])[..., None]

    def inputs(self):
        inputs = self.case.inputs()
        if self.stored is None:
            return inputs

        def rounded(x):
            x = np.float32(x) / self.steps()
            x = np.round(x).clip(-128, 127) if self.stored == INT8 else x.astype(self.stored)
            return np.float32(x) * self.steps()

        return inputs.replace(**{name: rounded(inputs.arrays[name]) for name in ("key", "value")})

    def attend(self, config, arrays, data):
        def quantised(query, key, value, **options):
            key, value = ((x / self.steps()).astype(self.stored) for x in (key, value))
            scale = jnp.asarray(self.scale())
            return attention.attend(
                query, StoredKV(key, value, None, scale, scale), Options(**options)
            )

        attend = quantised if self.stored else maskattn.dot_product_attention
        with mock.patch.object(maskattn, "dot_product_attention", attend):
            return oracle.attend(config, self.case.options.items(), arrays, data)

    def check(self, run):
        """`run(arrays, data)` is `attend` on some kernels."""
        inputs = self.inputs()
        expected, poisoned = oracle.expect(inputs), inputs.poisoned()
        found = jax.device_get(run(poisoned.arrays, poisoned.data))
        expected._replace(values={name: expected.values[name] for name in found}).check(found)


_GQA = Case(1, 600, (3,), N=8, K=2, Dk=128, mask=lambda _: twins.lengths(key=[600, 131, 0]))
_PAIRS = _GQA.but(T=3, S=256, batch=(1,), N=2, K=1, mask=None, bias=(2, 3, 256))
STEPS = dict(
    gqa=Step(_GQA),
    gqa_fp8=Step(_GQA, FP8),
    gqa_int8=Step(_GQA, INT8, has_token_scales=True),
    drafts=Step(CASES["decode_drafts"]),
    drafts_fp8=Step(CASES["decode_drafts"], FP8, has_token_scales=True),
    drafts_int8=Step(CASES["decode_drafts"].but(Dk=96, Dv=32), INT8),
    dense_dropout=Step(CASES["decode_dense_dropout"]),
    dense_dropout_fp8=Step(CASES["decode_dense_dropout"], FP8),
    scores_blocks=Step(CASES["decode_scores_blocks"]),
    scores_blocks_int8=Step(CASES["decode_scores_blocks"].but(Dk=64, Dv=192), INT8),
    pair_bias=Step(_PAIRS.but(Dk=80, Dv=48, dtype=F16)),
    fewer_tiles_than_stages=Step(Case(1, 64, N=4, Dk=32)),
    tiny=Step(CASES["tiny"]),
)
_QUICK = [("sm90", "gqa_fp8")]
_LONG = [("cp_async", "gqa"), ("tma", "drafts_int8"), ("sm90", "dense_dropout_fp8")]
_LONG += [("cp_async", "scores_blocks_int8"), ("cp_async", "fewer_tiles_than_stages")]
_SLOW = [
    (variant, name)
    for variant in VARIANTS
    for name, step in STEPS.items()
    if (step.stored or variant != "sm90") and (variant, name) not in _QUICK + _LONG
]


def compile_step(target, config, name):
    inputs = STEPS[name].inputs()
    attend = functools.partial(STEPS[name].attend, config)
    return offline.compile_for(target, attend, inputs.arrays, inputs.data)


class ValueTest(parameterized.TestCase):
    def check(self, variant, name):
        config, step = VARIANTS[variant].implementation(), STEPS[name]
        if step.stored == FP8 and getattr(jax.devices()[0], "compute_capability", "9") < "8.9":
            self.skipTest("This GPU cannot convert float8.")
        step.check(jax.jit(functools.partial(step.attend, config)))

    def check_compiles(self, variant, name):
        offline.skip_unless_available()
        target, config = VARIANTS[variant].target, VARIANTS[variant].config
        kernel = offline.run(target, compile_step, target, config, name).kernel("decode_mma")
        self.assertEqual(list(kernel.tensor_core_opcodes), ["HMMA"])

    @parameterized.parameters(*_QUICK)
    @pytest.mark.gpu
    @pytest.mark.lower_bound
    def test_one_token_over_fp8(self, variant, name):
        self.check(variant, name)

    @parameterized.parameters(*_LONG)
    @pytest.mark.gpu
    @pytest.mark.long
    def test_masks_and_scores(self, variant, name):
        self.check(variant, name)

    @parameterized.parameters(*_LONG[1:3])
    @pytest.mark.long
    def test_they_compile(self, variant, name):
        self.check_compiles(variant, name)

    @parameterized.parameters(*_SLOW)
    @pytest.mark.slow
    def test_every_step_is_right_and_compiles(self, variant, name):
        self.check(variant, name)
        self.check_compiles(variant, name)


class SelectionTest(parameterized.TestCase):
    @parameterized.parameters(
        ("sm89", Step(_PAIRS.but(T=8, bias=None)), True),
        ("sm89", Step(_PAIRS.but(T=9, bias=None)), False),
        ("sm89", Step(_PAIRS.but(dtype=F32)), False),
        ("sm90", Step(_PAIRS), False),
        ("sm90", Step(_PAIRS, INT8), True),
        ("sm90", Step(_PAIRS.but(Dk=32), INT8), False),
    )
    def test_who_gets_it(self, arch, step, is_narrow):
        inputs, config = step.inputs(), maskattn.Pallas(arch, interpret=True)
        with kinds.recording() as found:
            jax.eval_shape(functools.partial(step.attend, config), inputs.arrays, inputs.data)
        self.assertEqual("NarrowDecodeKernel" in found[0].layout, is_narrow)


if __name__ == "__main__":
    absltest.main()
