"""The checks launch the kernels that programs get. Kinds are read off the real launches."""

import argparse
import contextlib
import functools
import os
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import __main__ as bench
from benchmarks import cases as bench_cases
from benchmarks import decode, serving, timing, variants
from maskattn import masks, scores, selfcheck
from maskattn._firstuse import gate
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._selfcheck import cases, comparison, synthetic
from maskattn.pallas import kinds
from maskattn.pallas.gpu import ARCHS
from maskattn.pallas.parts import launch
from tests.pallas.lowering_test import random_call

_ONE_OF_EACH_FAMILY = "sm89", "sm90", "sm100"


@contextlib.contextmanager
def launches_only():
    """Records launches without tracing the kernels' bodies or drawing the checks' inputs."""

    def skip(gpu, name, body, arguments, *args, **kwargs):
        launched.add(name)
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), arguments[1])

    def zeros(seed, dtype, hidden, *shapes):
        return [np.zeros((*hidden.shape, *shape), dtype) for shape in shapes]

    launched = set()
    with (
        mock.patch.object(launch, "launch", skip),
        mock.patch.object(comparison, "normals", zeros),
        mock.patch.object(synthetic, "case", functools.cache(synthetic.case.__wrapped__)),
        bench_cases.traced_afresh(),
        kinds.recording() as found,
    ):
        yield found
    # `combine` runs exactly where a decoding kernel writes partial results, which its kind says.
    assert launched - {"combine"} <= {kind.name for kind in found} or not found


def _trace_bench_job(job, config):
    """Traces the library's calls in one job of `make bench`."""
    ours = bench_cases.ours(config)
    match job.args[1]:
        case bench_cases.Case() as case:
            dropout = dict(dropout_rate=case.dropout_rate, dropout_rng=jax.random.key(0))
            x, *stored = case.abstract_inputs()
            for peer in ours, *[bench_cases.ours(config, **dropout)] * bool(case.dropout_rate):
                jax.eval_shape(peer.both_passes, x, *stored, jax.eval_shape(case.mask), x)
        case decode.Shape() as shape:
            query = jax.ShapeDtypeStruct(shape.tokens(1, shape.heads), jnp.bfloat16)
            attend = lambda cache, query: cache.attend(query, implementation=config)
            jax.eval_shape(attend, jax.eval_shape(shape.empty_cache), query)
        case serving.Mix() as mix:
            query = jax.ShapeDtypeStruct(mix.tokens(mix.heads), jnp.bfloat16)
            pool = jax.ShapeDtypeStruct(mix.pool(), mix.stored)
            pools = pool, None if mix.latent else pool
            jax.eval_shape(functools.partial(mix.attend, config), query, pools, mix.addresses())
        case _ if job.func is variants.block_speed:
            x = jax.ShapeDtypeStruct(variants.BLOCKS_SHAPE, jnp.bfloat16)
            chosen = np.ones((x.shape[2], x.shape[1] // 128, x.shape[1] // 128), bool)
            for mask in masks.blocks(chosen, size=128), None:
                jax.eval_shape(ours.both_passes, x, x, x, mask, x)
        case _:
            raise NotImplementedError(f"Say here which calls {job} makes.")


def _kinds_of_bench(arch, full):
    """Each kind, with the first case that selects it."""
    flags = argparse.Namespace(family=None, full=full, head_sizes=bench_cases.HEAD_SIZES)
    machine = bench.Machine(cases.DeviceInfo("card", arch, None), timing.Clock(True, 1), flags)
    parts = [part for part in bench.PARTS.values() if part.needs == "gpu" and part.by_default]
    selected = {}
    with launches_only() as found:
        for name, job in (item for part in parts for item in part.jobs(machine).items()):
            try:
                _trace_bench_job(job, maskattn.Pallas(arch))
            except ValueError as refusal:  # As for FP8 on an A100.
                assert "cannot serve this call" in str(refusal), refusal
            selected = {kind.without_features(): name for kind in found} | selected
    return selected


def _kinds_of_checks(arch, names=tuple(cases.CHECKS), head_sizes=selfcheck._HEAD_SIZES):
    with launches_only() as found:
        for check, size in ((cases.CHECKS[name], size) for name in names for size in head_sizes):
            if check.on_kernels and not check.why_not(arch, size):
                for case, config in check.runs(size, arch, interpret=False):
                    try:
                        jax.eval_shape(functools.partial(case.run, config), case.data, *case.arrays)
                    except ValueError as refusal:
                        assert check.dtype == "float32", refusal
    return {kind.without_features() for kind in found}


class BenchTest(parameterized.TestCase):
    def check(self, arch, full):
        selected, checked = _kinds_of_bench(arch, full), _kinds_of_checks(arch)
        self.assertContainsSubset(["forward", "backward", "decode"], {x.name for x in selected})
        missed = [f"{case}: {kind}" for kind, case in selected.items() if kind not in checked]
        self.assertEmpty(missed, "No check selects these:\n" + "\n".join(missed))

    @parameterized.parameters(*_ONE_OF_EACH_FAMILY)
    @pytest.mark.long
    def test_some_check_selects_each_kind_of_kernel_that_the_benchmarks_do(self, arch):
        self.check(arch, full=False)

    @parameterized.parameters(*ARCHS)
    @pytest.mark.slow
    def test_on_every_card_and_with_every_case(self, arch):
        self.check(arch, full=True)

    @pytest.mark.long
    def test_training_and_documents_come_first_and_fill_the_card(self):
        self.assertEqual(list(cases.CHECKS)[:2], ["training", "documents"])
        with launches_only(), mock.patch.object(launch, "launch", wraps=launch.launch) as spy:
            for case, config in cases.CHECKS["documents"].runs(64, "sm103", interpret=False):
                jax.eval_shape(functools.partial(case.run, config), case.data, *case.arrays)
            grids = [x.args[4] for x in spy.call_args_list if x.args[1] != "preprocess"]
        self.assertEqual([x.resident is not None for x in grids], [False, False, True, True])
        self.assertGreater(min(x.items for x in grids), 160)  # A B300's multiprocessors.


def _long_call(seed):
    """Like `random_call`, at the sizes of real models, and with the masks and scores it lacks."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    dtype = pick("bfloat16", "bfloat16", "float16", "float32")
    B, (N, K), T = pick(1, 8, 64), pick((8, 8), (32, 8), (12, 4)), pick(49, 64, 197, 1000, 8192)
    S, (Dk, Dv) = pick(T, T, T, 77, 4096), pick((64, 64), (80, 80), (128, 128), (192, 128))
    Dk = min(Dk, 128) if dtype == "float32" else Dk
    zeros = lambda *shape, dtype=np.int32: np.zeros(shape, dtype)
    mask = pick(
        None,
        masks.causal(),
        masks.window(left=100, right=0) & masks.lengths(query=zeros(B), key=zeros(B)),
        masks.causal() & masks.segments(zeros(B, T), zeros(B, S)),
        masks.blocks(zeros(-(-T // 128), -(-S // 128), dtype=bool), size=128),
        masks.elementwise(lambda i, j: i % 2 == j % 2),
    )
    make_score, shape = pick(
        *[(lambda x: None, ())] * 3,
        (lambda x: scores.relative(x, left=4), (N, 9)),
        *((functools.partial(scores.elementwise, _added), x) for x in ((T, 1), (S,), (T, S))),
    )

    def gradient(q, k, v, array, mask):
        def loss(q, k, v, array):
            options = dict(mask=mask, score=make_score(array), query_offset=0)
            return maskattn.dot_product_attention(q, k, v, **options).astype(float).sum()

        return jax.grad(loss, range(4))(q, k, v, array)

    shapes = (B, T, N, Dk), (B, S, K, Dk), (B, S, K, Dv), shape
    return gradient, (*(jax.ShapeDtypeStruct(x, dtype) for x in shapes), mask)


def _added(score, i, j, x):
    return score + x


def _step(seed):
    """A decoding step over a cache or pages, or a ragged one."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    dtype = pick("bfloat16", "float16", "float32")
    stored = pick(dtype, dtype, "int8", "float8_e4m3fn")
    B, (N, K), T = pick(1, 20, 512), pick((8, 8), (32, 8), (28, 4)), pick(1, 1, 4, 300)
    S, D, page_size = pick(512, 32768), pick(64, 128), pick(16, 48, 256)
    scales = dict(key_scale=1.0, value_scale=1.0) if stored != dtype else {}
    array = lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    own_scales = pick(scales, {})

    def cached(q, k):
        return (
            maskattn.KVCache.create(B, S, K, D, dtype=stored, **own_scales).append(k, k).attend(q)
        )

    def paged(q, pool, table, lengths, starts=None):
        pages = pool, None if is_latent else pool, table, lengths
        options = dict(scales, query_starts=starts, value_head_dim=512 if is_latent else None)
        return maskattn.paged_attention(q, *pages, **options)

    if is_latent := dtype == stored != "float32" and pick(False, False, True):
        K, D = 1, 576
    addresses = array(B, S // page_size, dtype="int32"), array(B, dtype="int32")
    pages = array(B * 4, page_size, K, D, dtype=stored), *addresses
    calls = (
        (paged, (array(B, T, N, D), *pages)),
        (paged, (array(B + 8 * T, N, D), *pages, array(B + 1, dtype="int32"))),
    )
    return pick(*calls, *[(cached, (array(B, T, N, D), array(B, T, K, D)))] * (not is_latent))


_CALLS = dict(short=lambda seed: random_call(seed)[:2], long=_long_call, step=_step)


def first_use_signatures(arch, name, seed):
    """What the first-use check is asked about in a random call."""
    return _signatures_of(arch, *_CALLS[name](seed))


def _signatures_of(arch, fn, arguments):
    with (
        launches_only(),
        mock.patch.dict(os.environ, MASKATTN_INTERPRET=arch),
        mock.patch.object(gate, "may_run", return_value=True) as asked,
        warnings.catch_warnings(action="ignore"),  # Of calls that the kernels do not serve.
    ):
        jax.eval_shape(fn, *arguments)
    return list(dict.fromkeys(call.args[1] for call in asked.call_args_list))


class FirstUseTest(parameterized.TestCase):
    def check(self, arch, name, seeds):
        signatures = [x for seed in seeds for x in first_use_signatures(arch, name, seed)]
        self.assert_covered(arch, signatures)

    def assert_covered(self, arch, signatures):
        self.assertNotEmpty(signatures)
        for signature in signatures:
            with launches_only():
                trial = synthetic.find_case(GpuIdentity.interpreted(arch), signature)
            self.assertIsNotNone(trial, signature)
            launched = {kind.without_features(): kind.features for kind in trial.kinds}
            for kind in signature.kinds:
                self.assertContainsSubset(
                    kind.features, launched[kind.without_features()], signature
                )

    @parameterized.parameters(*zip(_ONE_OF_EACH_FAMILY, ("short", "long", "step")))
    @pytest.mark.long
    def test_a_call_is_checked_on_its_own_kinds_of_kernel(self, arch, name):
        self.check(arch, name, range(5))

    @pytest.mark.long
    def test_a_layer_whose_positions_skip_padding(self):
        layer = maskattn.linen.SelfAttention(1, dtype=jnp.bfloat16, alibi_slopes=np.ones(1, "f4"))
        x, valid = jnp.zeros((1, 128, 16)), jnp.ones((1, 128), bool)
        call = lambda x, valid: layer.init_with_output(
            jax.random.key(0), x, mask=masks.window(left=9, right=0), valid=valid
        )
        (signature,) = _signatures_of("sm89", call, (x, valid))
        self.assertContainsSubset(["Spans", "Alibi"], signature.features)
        self.assert_covered("sm89", [signature])
        *_, outcome = synthetic.check(GpuIdentity.interpreted("sm89"), signature)
        self.assertEqual(outcome.verdict, "ok", outcome)

    @pytest.mark.long
    def test_a_float64_bias_and_a_scores_integers(self):
        def attend(x, bias, ids):
            score = scores.elementwise(_added, ids)
            return maskattn.dot_product_attention(x, x, x, bias, score=score)

        arrays = np.zeros((1, 128, 1, 16), "f2"), np.zeros((128, 128)), np.zeros(128, np.int32)
        with jax.enable_x64():
            (signature,) = _signatures_of("sm90", attend, arrays)
        self.assertEqual([x.dtype for x in signature.score_arrays], ["float64"])
        *_, outcome = synthetic.check(GpuIdentity.interpreted("sm90"), signature)
        self.assertEqual(outcome.verdict, "ok", outcome)

    @pytest.mark.long
    def test_the_max_logit_is_checked_too(self):
        attend = lambda x: maskattn.dot_product_attention(x, x, x, return_stats=True)
        (signature,) = _signatures_of("sm89", attend, [jnp.zeros((1, 128, 1, 16), "bfloat16")])
        gpu = GpuIdentity.interpreted("sm89")
        self.assertIn("exp(max_logit)", synthetic.find_case(gpu, signature).reference())
        *_, outcome = synthetic.check(gpu, signature)
        self.assertEqual(outcome.verdict, "ok", outcome)

    @pytest.mark.long
    def test_a_trained_bias_that_is_constant_along_a_row(self):
        attend = lambda bias, x: maskattn.dot_product_attention(x, x, x, bias).sum()
        arrays = jnp.zeros((2, 1, 1)), jnp.zeros((1, 128, 2, 16), "bfloat16")
        _, backward = _signatures_of("sm89", jax.grad(attend), arrays)
        self.assertIn("gradient sums", backward.features)
        self.assert_covered("sm89", [backward])
        *_, outcome = synthetic.check(GpuIdentity.interpreted("sm89"), backward)
        self.assertEqual(outcome.verdict, "ok", outcome)

    @pytest.mark.long
    def test_rounding_does_not_fail_head_size_1(self):
        attend = lambda x: maskattn.dot_product_attention(x, x, x, is_causal=True).sum()
        _, backward = _signatures_of(
            "sm90", jax.grad(attend), [jnp.zeros((1, 128, 1, 1), "bfloat16")]
        )
        *_, outcome = synthetic.check(GpuIdentity.interpreted("sm90"), backward)
        self.assertEqual(outcome.verdict, "ok", outcome)

    @parameterized.product(arch=("sm80", *_ONE_OF_EACH_FAMILY, "sm120"), name=tuple(_CALLS))
    @pytest.mark.slow
    def test_many_calls(self, arch, name):
        self.check(arch, name, range(5, 30))

    @parameterized.product(arch=_ONE_OF_EACH_FAMILY, name=tuple(_CALLS), seed=tuple(range(8)))
    @pytest.mark.slow
    def test_sound_kernels_pass(self, arch, name, seed):
        for signature in first_use_signatures(arch, name, seed):
            *_, outcome = synthetic.check(GpuIdentity.interpreted(arch), signature)
            self.assertEqual(outcome.verdict, "ok", (outcome, signature))


if __name__ == "__main__":
    absltest.main()
