"""The benchmarks' own logic. The code that times a GPU runs here on small cases, for its values."""

import contextlib
import io
import json
import pathlib
from unittest import mock
from xml.etree import ElementTree

import jax
import numpy as np
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import __main__ as command
from benchmarks import cases, decode, guard, machine_code, peers, skipping, speed, sweep, timing
from benchmarks.cases import Case
from benchmarks.figures import THROUGHPUT, Figure, Target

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


class _Ticks:
    """A clock that runs each call, and gives it the time of the first key that its name holds."""

    basis = "GPU time"

    def __init__(self, seconds):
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

    def test_profile_without_a_gpu_is_an_error(self):
        with self.assertRaisesRegex(RuntimeError, "no GPU activity"):
            timing.Clock(True, 1).measure("case", {"ours": lambda: None})

    def test_cpu_calls_take_turns_and_the_least_time_counts(self):
        order = []
        calls = {name: (lambda name=name: order.append(name)) for name in "ab"}
        with mock.patch.object(timing.time, "perf_counter", side_effect=[0, 5, 0, 1, 0, 3, 0, 2]):
            times = timing.Clock(False, 2).measure("case", calls)
        self.assertEqual("".join(order), "ababab")
        self.assertEqual([times[name].seconds for name in "ab"], [3, 1])


class SpeedTest(parameterized.TestCase):
    def test_rates_ratios_and_a_wrong_peer(self):
        ignores_the_mask = peers.JaxPeer(
            "cudnn", lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v)
        )
        clock = _Ticks({"maskattn f": 1, "maskattn g": 3, "forward": 4, "gradient": 6})
        case = Case("causal", _SMALL.shape, "float32")
        tokamax = peers.JaxPeer("tokamax", peers.XLA.attend)
        with (
            mock.patch.multiple(peers, CUDNN=ignores_the_mask, TOKAMAX=tokamax),
            jax.default_matmul_precision("highest"),
        ):
            found = _by_name(speed.kernels(clock, [case], "xla", is_h100=True))
        self.assertIn("WrongResultError", found["cudnn"].note)
        self.assertNotIn("cudnn forward", found)
        flops = 4 * 2 * 8 * (32 * 33 // 2)
        self.assertAlmostEqual(found["maskattn forward"].value * 1e12, flops)
        self.assertAlmostEqual(found["maskattn backward"].value * 1e12, 2.5 * flops / 2)
        forward, backward = (
            found[f"{name} speed over the fastest rival"] for name in ("forward", "backward")
        )
        self.assertEqual((forward.value, forward.met), (4, True))
        self.assertEqual((backward.value, backward.met), (1, False))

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
        self.assertEqual({case.length for case in chosen}, {1024, 2048, 4096, 8192, 16384})
        self.assertEqual({case.shape[3] for case in chosen}, {64, 128, 256})
        self.assertContainsSubset(chosen, speed.gpu_cases(full=True))

    def test_decode_bandwidth_counts_a_copy_twice(self):
        shape = decode.Shape(2, 40, 128, heads=4, kv_heads=2, head_size=64)
        clock = _Ticks({"maskattn": 5e-9, "": 8e-9})
        found = _by_name(decode.bandwidth(clock, "xla", [shape], is_h100=True))
        self.assertAlmostEqual(found["maskattn bandwidth"].value, 2 * 2 * 40 * 2 * 64 * 2 / 5)
        self.assertAlmostEqual(found["share of a copy's bandwidth"].value, 80)


class GuardTest(absltest.TestCase):
    def test_only_the_unguarded_side_is_nan_in_empty_rows(self):
        has_nan = {}

        class Watching(_Ticks):
            def measure(self, label, calls):
                has_nan.update({n: np.isnan(call()).any() for n, call in calls.items()})
                return super().measure(label, calls)

        clock = Watching({"unguarded f": 3, "unguarded g": 7, "forward": 4, "gradient": 8})
        with jax.default_matmul_precision("highest"):
            found = _by_name(guard.times(clock, "xla", [_SMALL]))
        self.assertEqual([figure.value for figure in found.values()], [25, 0])
        self.assertEqual(has_nan, {name: name.startswith("unguarded") for name in has_nan})


class CountsTest(absltest.TestCase):
    def test_tiles_visited(self):
        found = _by_name(skipping.tiles(["causal"], length=256))
        self.assertEqual(
            [(f.value, f.note) for f in found.values()], [(1, "3 of 4"), (1, "6 of 8")]
        )

    def test_other_readers_follow_views_and_spare_kernels(self):
        self.assertEqual(machine_code.other_readers(_HLO, (1, 2)), ["%scrubbed"])
        self.assertEqual(machine_code.other_readers(_HLO, (1,)), [])

    def test_sweep_skips_refused_tiles_and_ranks_the_fastest_first(self):
        config = maskattn.Pallas("sm120", interpret=True, family="mma")
        step = decode.Shape(1, 40, 128, heads=2, kv_heads=1)
        run = sweep.Sweep(_Ticks({"(64, 32, 3)": 1, "": 2}), config, step=step)
        found = _by_name(run.entry("decode", 64, [(64, 64, 1), (64, 48, 2), (64, 32, 3)]))
        self.assertIn("forward_tiles", found["(64, 48, 2)"].note)
        self.assertStartsWith(found["table entry"].note, "64: [(64, 32, 3), ")


class CommandTest(parameterized.TestCase):
    def run_command(self, parts, *arguments):
        self.folder = pathlib.Path(self.create_tempdir())
        with (
            mock.patch.object(command, "PARTS", parts),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.redirect_stderr(printed),
        ):
            status = command.main(["--out", str(self.folder), *arguments])
        return status, printed.getvalue(), json.loads((self.folder / "results.json").read_text())

    def test_prints_saves_and_plots_and_outlives_a_failure(self):
        def failing(_):
            raise cases.WrongResultError("off")

        group = [
            Figure("CPU time", "a < b", "maskattn forward", 2.0, THROUGHPUT, Target(">=", 3)),
            Figure("CPU time", "a < b", "absent", target=Target(">=", 1)),
        ]
        parts = dict(
            bad=command.Part("", None, 1, failing),
            good=command.Part("", None, 1, lambda _: iter([group])),
            by_name=command.Part("", None, 0, failing),
        )
        status, printed, results = self.run_command(parts)
        self.assertEqual((status, list(results["incomplete"])), (1, ["bad"]))
        self.assertIn("0 met, 1 missed, 1 not measured", printed)
        self.assertEqual([row["met"] for row in results["figures"]], [False, None])
        self.assertIn(
            "maskattn forward",
            ElementTree.parse(self.folder / "throughput.svg").getroot().itertext(),
        )
        self.assertEqual(self.run_command(parts, "good")[0], 0)

    def test_time_limit_is_shared_and_reported(self):
        clock = mock.Mock(**{"monotonic.return_value": 0})

        def endless(_):
            while True:
                clock.monotonic.return_value += 10
                yield [Figure("compiled", "case", "figure", 1)]

        parts = dict(a=command.Part("", None, 1, endless), b=command.Part("", None, 2, endless))
        with mock.patch.object(command, "time", clock):
            status, _, results = self.run_command(parts, "--minutes", "1")
        self.assertEqual((status, len(results["figures"])), (0, 6))
        self.assertIn("Out of time", results["incomplete"]["a"])

    @parameterized.parameters("nothing", "--repeats=0", "--minutes=nan", "--head-sizes=72")
    def test_bad_argument_is_refused(self, argument):
        with self.assertRaises(SystemExit) as caught:
            self.run_command({}, argument)
        self.assertEqual(caught.exception.code, 2)


if __name__ == "__main__":
    absltest.main()
