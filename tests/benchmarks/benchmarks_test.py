"""The benchmarks' own logic. The code that times a GPU runs here on small cases, for its values."""

import contextlib
import functools
import io
import json
import pathlib
import pickle
from unittest import mock
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from benchmarks import __main__ as command
from benchmarks import (
    cases,
    decode,
    guard,
    machine_code,
    peers,
    skipping,
    speed,
    timing,
    variants,
)
from benchmarks.cases import Case
from benchmarks.figures import THROUGHPUT, Figure, Target
from maskattn._processes import jobs as _jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn._selfcheck.cases import DeviceInfo
from tests import planted

_PROFILE = """
planes {
  name: "/device:GPU:0"
  lines {
    name: "Stream #7(Compute)"
    events { metadata_id: 1 offset_ps: 1000000 duration_ps: 4000000 }
    events { metadata_id: 1 offset_ps: 20000000 duration_ps: 2000000 }
  }
  lines {
    name: "Stream #8(MemcpyD2D)"
    events { metadata_id: 1 offset_ps: 2000000 duration_ps: 1000000 }
    events { metadata_id: 1 offset_ps: 4000000 duration_ps: 3000000 }
  }
  lines { name: "XLA Modules" events { metadata_id: 1 offset_ps: 0 duration_ps: 30000000 } }
  event_metadata { key: 1 value { id: 1 name: "kernel" } }
}
planes {
  name: "/host:CPU"
  lines { name: "Stream" events { metadata_id: 1 offset_ps: 0 duration_ps: 90000000 } }
  event_metadata { key: 1 value { id: 1 name: "host" } }
}
"""
_HLO = """HloModule m
ENTRY %main (q: bf16[8], k: bf16[8], v: bf16[8]) -> bf16[8] {
  %q = bf16[8]{0} parameter(0)
  %k = bf16[8]{0} parameter(1)
  %v = bf16[8]{0} parameter(2)
  %view = bf16[2,4]{1,0} bitcast(%v)
  %scaled = bf16[8]{0} fusion(%q), kind=kLoop, calls=%scale
  %scrubbed = (bf16[8]{0}, f32[]) fusion(%q, %view), kind=kLoop, calls=%scrub
  ROOT %out = bf16[8]{0} custom-call(%scaled, %k, %view), custom_call_target="mosaic_gpu_v2"
}
"""
_SMALL = Case("left padding", (1, 32, 2, 8), "float32")


class _Ticks(timing.Clock):
    """A clock that runs each call, and gives it the time of the first key that its name holds."""

    def __init__(self, seconds):
        super().__init__(on_gpu=True, repeats=1)
        self._seconds = seconds

    def measure(self, label, calls):
        for call in calls.values():
            call()
        first = lambda name: next(x for key, x in self._seconds.items() if key in name)
        return {name: timing.Time(first(name)) for name in calls}


def _by_name(groups):
    return {figure.name: figure for group in groups for figure in group}


class TimingTest(absltest.TestCase):
    def test_device_time_counts_overlaps_once_and_gaps_never(self):
        profile = jax.profiler.ProfileData.from_text_proto(_PROFILE)
        self.assertAlmostEqual(timing.busy_seconds(profile), 8e-6, delta=1e-12)

    def test_device_time_is_a_mean_and_keeps_its_trace(self):
        folder, call = pathlib.Path(self.create_tempdir()), mock.Mock()
        with mock.patch.object(timing, "busy_seconds", return_value=6.0):
            times = timing.Clock(True, 3, folder).measure("a case", {"ours": call})
        self.assertEqual((times, call.call_count), ({"ours": timing.Time(2.0)}, 4))
        self.assertLen(list((folder / "a_case_ours").rglob("*.xplane.pb")), 1)

    def test_if_one_profile_fails_all_calls_get_the_wall_clock_and_say_so(self):
        clock, calls = timing.Clock(True, 2), dict(a=lambda: None, b=lambda: None)
        with (
            mock.patch.object(timing, "busy_seconds", side_effect=[6.0, RuntimeError("CUPTI")]),
            mock.patch.object(timing, "_on_host", return_value=timing.Time(0.5, 0.4)),
        ):
            times = clock.measure("case", calls)
        self.assertEqual(times, dict.fromkeys(calls, timing.Time(0.5)))
        (note,) = clock.notes("case")
        self.assertEqual((note.basis, note.note), ("GPU wall time", "RuntimeError: CUPTI"))

    def test_a_fault_of_the_call_is_not_blamed_on_the_profiler_alone(self):
        call = mock.Mock(side_effect=[None, RuntimeError("CUDA"), RuntimeError("CUDA")])
        with self.assertRaisesRegex(RuntimeError, "CUDA"):
            timing.Clock(True, 1).measure("case", {"ours": call})

    def test_profile_without_a_gpu_is_noticed(self):
        with jax.default_device(jax.devices("cpu")[0]):
            self.assertIn("no GPU activity", timing.try_profiler())

    def test_nothing_is_timed_before_the_turn(self):
        order = mock.Mock()
        with mock.patch.object(_jobs, "wait_for_turn", order.turn):
            timing.Clock(False, 1).measure("case", {"ours": order.run})
        self.assertEqual(order.mock_calls, [mock.call.turn(), mock.call.run(), mock.call.run()])

    def test_cpu_calls_take_turns_and_the_least_time_counts(self):
        order = []
        calls = {name: (lambda name=name: order.append(name)) for name in "ab"}
        with mock.patch.object(timing.time, "perf_counter", side_effect=[0, 5, 0, 1, 0, 3, 0, 2]):
            times = timing.Clock(False, 2).measure("case", calls)
        self.assertEqual("".join(order), "ababab")
        self.assertEqual([times[name].seconds for name in "ab"], [3, 1])


@pytest.mark.long
class SpeedTest(parameterized.TestCase):
    @parameterized.parameters(True, False)
    def test_rates_ratios_and_a_wrong_peer(self, is_hopper):
        ignores_the_mask = peers.JaxPeer(
            "cudnn", lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v)
        )
        clock = _Ticks({"maskattn f": 1, "maskattn g": 3, "forward": 4, "gradient": 6})
        case = Case("causal", _SMALL.shape)
        tokamax = peers.JaxPeer("tokamax", peers.XLA.attend)
        with (
            mock.patch.multiple(peers, CUDNN=ignores_the_mask, TOKAMAX=tokamax),
            jax.default_matmul_precision("highest"),
        ):
            found = _by_name(speed.kernels(clock, case, "xla", is_hopper=is_hopper))
        self.assertIn("WrongResultError", found["cudnn"].note)
        self.assertNotIn("cudnn forward", found)
        flops = 4 * 2 * 8 * (32 * 33 // 2)
        self.assertAlmostEqual(found["maskattn forward"].value * 1e12, flops)
        self.assertAlmostEqual(found["maskattn backward"].value * 1e12, 2.5 * flops / 2)
        forward, backward = (
            found[f"{name} speed over the fastest rival"] for name in ("forward", "backward")
        )
        self.assertEqual((forward.value, backward.value), (4, 1))
        self.assertEqual((forward.met, backward.met), (True, False) if is_hopper else (None, None))

    def test_float32_is_held_to_three_times_jax_nn_and_names_its_implementation(self):
        clock = _Ticks({"maskattn f": 1, "maskattn g": 3, "forward": 4, "gradient": 9})
        case = Case("causal", _SMALL.shape, "float32")
        with jax.default_device(jax.devices("cpu")[0]):
            found = _by_name(speed.kernels(clock, case, None, is_hopper=False))
        ratios = [found[f"{name} speed over jax.nn"] for name in ("forward", "backward")]
        self.assertEqual([(f.value, f.met) for f in ratios], [(4, True), (2.5, False)])
        self.assertStartsWith(found["implementation"].note, '"xla", since')

    def test_a_model_has_grouped_heads_and_its_dropout_is_timed_apart(self):
        clock = _Ticks({"dropout f": 2, "dropout g": 5, "forward": 1, "gradient": 3})
        case = Case("key padding", (1, 32, 4, 8), model="Tiny", group=2, dropout_rate=0.1)
        self.assertEqual([x.shape[2] for x in case.arrays()], [4, 2, 2, 4])
        found = _by_name(speed.kernels(clock, case, "xla", is_hopper=True))
        self.assertIn("jax.nn backward", found)
        self.assertEqual(found["forward speed over maskattn with dropout"].value, 2)

    @parameterized.parameters(cases.UNEVEN_DOCUMENTS, cases.RAGGED_PADDING)
    def test_uneven_batches_count_each_sequence_and_are_held_to_cudnn(self, family):
        clock = _Ticks({"maskattn f": 1, "maskattn g": 3, "forward": 4, "gradient": 5})
        case = Case(family, (3, 64, 2, 8), documents=3)
        with (
            mock.patch.object(peers, "CUDNN", peers.JaxPeer("cudnn", peers.XLA.attend)),
            mock.patch.object(speed, "_LEVEL_WITH_CUDNN", [case]),
        ):
            found = _by_name(speed.kernels(clock, case, "xla", is_hopper=True))
        pairs = np.asarray(case.masking().to_array(64, 64)).sum((1, 2, 3))
        self.assertGreater(len(set(pairs)), 1)
        self.assertAlmostEqual(found["maskattn forward"].value * 1e12, 4 * 2 * 8 * pairs.sum())
        ratios = [found[f"{name} speed over cudnn"] for name in ("forward", "backward")]
        self.assertEqual([(f.value, f.met) for f in ratios], [(4, True), (0.5, False)])

    def test_a_wrong_result_of_ours_is_never_timed(self):
        trial = speed.Trial(_SMALL)
        trial.enter("ours", peers.JaxPeer("ours", lambda q, k, v, _: q + k + v), None)
        with self.assertRaisesRegex(cases.WrongResultError, "output"):
            trial.run(_Ticks({"": 1}))

    @parameterized.parameters(0.0, np.nan)
    def test_wrong_gradient_is_caught(self, fill):
        arrays = _SMALL.arrays()
        with self.assertRaisesRegex(cases.WrongResultError, "dQ"):
            cases.Expected(arrays, _SMALL.visible()).check_gradients([arrays[0] * fill] * 3)

    def test_peers_get_the_same_window(self):
        case = Case("window", _SMALL.shape)
        np.testing.assert_array_equal(case.masking().to_array(32, 32)[0, 0], case.visible())

    def test_short_run_covers_every_length_and_head_size(self):
        chosen = speed.gpu_cases(full=False)
        lengths = {case.length for case in chosen}
        self.assertEqual(lengths, {64, 197, 512, 1024, 2048, 4096, 8192, 16384})
        self.assertContainsSubset(speed.MODELS, chosen)
        self.assertEqual({case.shape[3] for case in chosen}, {64, 128, 256})
        self.assertContainsSubset(chosen, speed.gpu_cases(full=True))

    def test_decode_bandwidth_counts_a_copy_twice(self):
        shape = decode.Shape(2, 40, 128, heads=4, kv_heads=2, head_size=64)
        clock = _Ticks({"maskattn": 5e-9, "": 8e-9})
        found = _by_name(decode.bandwidth(clock, shape, "xla", is_hopper=True))
        self.assertAlmostEqual(found["maskattn bandwidth"].value, 2 * 2 * 40 * 2 * 64 * 2 / 5)
        self.assertAlmostEqual(found["share of a copy's bandwidth"].value, 80)


class GuardTest(absltest.TestCase):
    @pytest.mark.long
    def test_only_the_unguarded_side_is_nan_in_empty_rows(self):
        has_nan = {}

        class Watching(_Ticks):
            def measure(self, label, calls):
                has_nan.update({n: np.isnan(call()).any() for n, call in calls.items()})
                return super().measure(label, calls)

        clock = Watching({"unguarded f": 3, "unguarded g": 7, "forward": 4, "gradient": 8})
        with jax.default_matmul_precision("highest"):
            found = _by_name(guard.times(clock, _SMALL, "xla"))
        self.assertEqual([figure.value for figure in found.values()], [25, 0])
        self.assertEqual(has_nan, {name: name.startswith("unguarded") for name in has_nan})


class CountsTest(absltest.TestCase):
    @pytest.mark.long
    def test_tiles_visited(self):
        found = _by_name(skipping.tiles(["causal"], length=256))
        self.assertEqual(
            [(f.value, f.note) for f in found.values()], [(1, "3 of 4"), (1, "6 of 8")]
        )

    @pytest.mark.long
    def test_only_the_chosen_blocks_are_loaded(self):
        found = _by_name(variants.block_reads())
        self.assertEqual([(f.value, f.note) for f in found.values()], [(1, "20 of 200")] * 2)

    @pytest.mark.slow
    def test_blocks_are_held_to_seven_times_no_mask(self):
        clock = _Ticks({"blocks forward": 1.0, "blocks gradient": 2.0, "no mask": 8.0})
        found = _by_name(variants.block_speed(clock, "xla", (1, 768, 2, 8)))
        self.assertEqual([(f.value, f.met) for f in found.values()], [(8, True), (4, False)])

    def test_other_readers_follow_views_and_spare_kernels(self):
        self.assertEqual(machine_code.other_readers(_HLO, (1, 2)), ["%scrubbed"])
        self.assertEqual(machine_code.other_readers(_HLO, (1,)), [])


def _part(needs=None, by_default=True, **jobs):
    return command.Part("", needs, lambda _: jobs, by_default)


def _in_this_process(jobs, *args, **kwargs):
    for key, job in jobs.items():
        yield from ((key, result) for result in job())
        yield key, _jobs.JobExit("done")


class CommandTest(parameterized.TestCase):
    def run_command(self, parts, *arguments, arch=None, profiler=None):
        self.folder = pathlib.Path(self.create_tempdir())
        device = DeviceInfo("NVIDIA" if arch else "cpu", arch, None)
        with (
            mock.patch.object(command, "PARTS", parts),
            mock.patch.object(_jobs, "call", side_effect=[device, profiler]),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.redirect_stderr(printed),
        ):
            status = command.main(["--out", str(self.folder), *arguments])
        return status, printed.getvalue(), json.loads((self.folder / "results.json").read_text())

    def test_prints_saves_and_plots_as_results_come(self):
        def first():
            yield [Figure("CPU time", "a < b", "maskattn forward", 2.0, THROUGHPUT, Target(">", 3))]

        def second():
            self.assertIn("maskattn forward", (self.folder / "results.json").read_text())
            yield [Figure("CPU time", "a < b", "absent", target=Target(">=", 1))]

        parts = dict(good=_part(a=first, b=second), by_name=_part(by_default=False, a=self.fail))
        with mock.patch.object(_jobs, "run", _in_this_process):
            status, printed, results = self.run_command(parts)
        self.assertEqual((status, results["incomplete"]), (0, {}))
        self.assertIn("0 met, 1 missed, 1 not measured", printed)
        self.assertEqual([row["met"] for row in results["figures"]], [False, None])
        self.assertIn(
            "maskattn forward",
            ElementTree.parse(self.folder / "throughput.svg").getroot().itertext(),
        )

    @pytest.mark.long
    def test_a_hang_a_crash_and_a_sticky_fault_cost_one_case_each(self):
        def jobs(machine):
            shape = decode.Shape(1, 8, 16, heads=1, kv_heads=1, head_size=8)
            good = functools.partial(decode.bandwidth, machine.clock, shape, "xla", is_hopper=True)
            return dict(a=planted.hang, b=planted.crash, c=planted.sticky_fault, d=good)

        parts = dict(speed=command.Part("", "gpu", jobs))
        with mock.patch.object(command, "_GPU_LIMITS", TimeLimits(200, hang=10)):
            status, printed, results = self.run_command(
                parts, "--workers=2", arch="sm90", profiler=_jobs.JobExit("CRASH", "in CUPTI")
            )
        verdicts = {case: why.split(":")[0] for case, why in results["incomplete"].items()}
        wanted = dict(a="TIMEOUT", b="CRASH", c="ERROR")
        self.assertEqual(verdicts, {f"speed: {k}": f"FAILED, {v}" for k, v in wanted.items()})
        self.assertEqual(status, 1)
        self.assertIn("illegal memory access", printed)
        found = {row["name"]: row for row in results["figures"]}
        self.assertGreater(found["maskattn bandwidth"]["value"], 0)
        self.assertEqual({row["basis"] for row in found.values()}, {"GPU wall time"})
        self.assertEqual(found["no profile"]["note"], "CRASH: in CUPTI")

    @parameterized.parameters("sm80", "sm90")
    def test_a_card_gets_the_headline_first_and_every_job_can_travel(self, arch):
        with mock.patch.object(_jobs, "run", return_value=[]) as run:
            self.run_command(command.PARTS, "speed", "bandwidth", "sweep", "reads", arch=arch)
        timed, untimed = run.call_args_list
        jobs = pickle.loads(pickle.dumps(timed.args[0]))
        self.assertEqual(next(iter(jobs)), ("speed", "causal, 2 x 8192 x 16 x 128, bfloat16"))
        self.assertEqual(list(jobs)[3], ("speed", "causal, 4 x 4096 x 16 x 128, float32"))
        self.assertEqual((timed.kwargs["on_cpu"], untimed.kwargs["on_cpu"]), (False, True))

    def test_a_part_that_cannot_run_prints_its_targets(self):
        parts = {name: command.PARTS[name] for name in ("speed", "bandwidth", "blocks")}
        status, printed, _ = self.run_command(parts)
        wanted = ["speed: Not run", "target >= 1.05 forward", "jax.nn, target >= 3"]
        self.assertContainsInOrder([*wanted, "target >= 85", "target >= 7"], printed)
        self.assertEqual(status, 0)

    def test_time_limit_is_kept_and_reported(self):
        parts = dict(a=_part(a=planted.hang), b=_part(a=planted.hang))
        status, _, results = self.run_command(parts, "--minutes", "0.01")
        self.assertEqual((status, list(results["incomplete"])), (0, ["a", "b"]))
        self.assertIn("Out of time", results["incomplete"]["a"])

    @parameterized.parameters("nothing", "--repeats=0", "--minutes=nan", "--head-sizes=72")
    def test_bad_argument_is_refused(self, argument):
        with self.assertRaises(SystemExit) as caught:
            self.run_command({}, argument)
        self.assertEqual(caught.exception.code, 2)


if __name__ == "__main__":
    absltest.main()
