"""`autotune`'s search, on a pretended H100 with a made-up clock. No kernel is really timed."""

import contextlib
import dataclasses
import io
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import cases, sweep
from maskattn import Pallas, masks
from maskattn._api import autotune
from maskattn._backends.xla import XlaBackend
from maskattn.pallas.backend import PallasBackend
from tests import planted

_X = jax.ShapeDtypeStruct((1, 128, 1, 32), jnp.bfloat16)
_H100 = Pallas("sm90", interpret=True)
_FORWARD = (128, 64, 2), (128, 128, 3), (128, 48, 2)  # The kernels refuse the last.
_BACKWARD = ((64, 64, 2),)


def _tune(seconds, implementation=_H100, **keywords):
    """The result and what was printed. `seconds(config)` is the clock."""
    timed = []

    def time_one(self, config, backward):
        timed.append(config)
        return real(self, config, backward)

    real = autotune.AutotuneSearch._time
    with (
        mock.patch.multiple(autotune, FORWARD_TILES=_FORWARD, BACKWARD_TILES=_BACKWARD),
        mock.patch.object(autotune, "_require_gpu"),
        mock.patch.object(autotune.AutotuneSearch, "_time", time_one),
        mock.patch.object(autotune, "seconds_per_call", lambda run: seconds(timed[-1])),
        contextlib.redirect_stderr(io.StringIO()) as printed,
    ):
        found = maskattn.autotune(_X, _X, _X, implementation=implementation, **keywords)
    return found, timed, printed.getvalue()


@contextlib.contextmanager
def _xla_for_kernels(is_wrong=lambda kernels, name: False):
    """Spares the interpreter. The tile tables and the refusals stay the kernels' own."""

    def forward(self, problem):
        results = XlaBackend(None).forward(problem)
        return planted.one_wrong_row(results) if is_wrong(self, "forward") else results

    def backward(self, problem, cotangent, wanted):
        found = XlaBackend(None).backward(problem, cotangent, wanted)
        return planted.one_wrong_row(found, "query") if is_wrong(self, "backward") else found

    with (
        mock.patch.multiple(PallasBackend, forward=forward, backward=backward),
        cases.traced_afresh(),
    ):
        yield


def _favouring(**fields):
    """A clock by which each of these fields saves a tenth."""
    return lambda config: 0.9 ** sum(getattr(config, name) == x for name, x in fields.items())


class SearchTest(parameterized.TestCase):
    @pytest.mark.long
    def test_it_finds_the_best_grid_tiles_and_backward_form(self):
        best = dict(persistent=True, reproducible=True)
        best |= dict(forward_tiles=_FORWARD[1], backward_tiles=_BACKWARD[0])
        clock = lambda x: _favouring(**best)(x) * (1 if x.persistent else 2)
        with _xla_for_kernels():
            found, timed, printed = _tune(clock, is_causal=True)
        self.assertEqual(found, dataclasses.replace(_H100, **best))
        self.assertIn(dataclasses.replace(_H100, family="mma"), timed)
        self.assertNotIn(_FORWARD[2], [config.forward_tiles for config in timed])
        self.assertRegex(printed, rf"autotune: 100%.* {len(timed)}/{len(timed)} ")

    @pytest.mark.long
    def test_the_real_kernels_are_judged_right_and_a_wrong_choice_is_dropped(self):
        sound = PallasBackend.forward

        def forward(self, problem):
            results = sound(self, problem)
            return planted.one_wrong_row(results) if self.forward_tiles == _FORWARD[0] else results

        clock = lambda config: {_FORWARD[0]: 1, _FORWARD[1]: 2}.get(config.forward_tiles, 3)
        start = dataclasses.replace(_H100, family="mma")
        mask = masks.causal() & masks.segments(np.arange(128)[None] // 50 - 1)
        with mock.patch.object(PallasBackend, "forward", forward), cases.traced_afresh():
            found, *_ = _tune(clock, start, mask=mask, backward=False)
        self.assertEqual(found, dataclasses.replace(start, forward_tiles=_FORWARD[1]))

    @pytest.mark.long
    def test_a_wrong_gradient_is_dropped_and_given_fields_are_kept(self):
        start = dataclasses.replace(_H100, family="mma", forward_tiles=_FORWARD[0])
        is_wrong = lambda kernels, name: name == "backward" and not kernels.reproducible
        with _xla_for_kernels(is_wrong):
            found, *_ = _tune(_favouring(reproducible=False), start, bias=_bias())
        self.assertEqual(found, dataclasses.replace(start, reproducible=True))

    def test_noise_does_not_displace_the_default(self):
        start = dataclasses.replace(_H100, family="mma")
        with _xla_for_kernels():
            found, *_ = _tune(lambda x: 1 if x == start else 0.99, start, backward=False)
        self.assertEqual(found, start)

    def test_it_raises_if_nothing_is_right(self):
        start = dataclasses.replace(_H100, family="mma", forward_tiles=_FORWARD[0])
        with (
            _xla_for_kernels(lambda *_: True),
            self.assertRaisesRegex(RuntimeError, "no choice.*its output is off by"),
        ):
            _tune(lambda _: 1, start, backward=False)

    @pytest.mark.long
    def test_the_sweep_prints_each_choice_and_the_best(self):
        config = dataclasses.replace(_H100, family="mma")
        with (
            _xla_for_kernels(lambda kernels, _: kernels.forward_tiles == _FORWARD[0]),
            mock.patch.multiple(autotune, FORWARD_TILES=_FORWARD, _require_gpu=mock.Mock()),
            mock.patch.object(autotune, "seconds_per_call", side_effect=[4e-3, 1e-3]),
            mock.patch.object(sweep, "shapes", lambda *_: [_X.shape] * 3),
        ):
            *_, wrong, fast, best = (x for (x,) in sweep.tune(config, "forward", 32))
        self.assertEqual((wrong.value, fast.value, best.value), (None, 1, 4))
        self.assertIn("output is off", wrong.note)
        self.assertEndsWith(best.note, "family='mma', forward_tiles=(128, 128, 3))")

    def test_a_time_waits_for_the_last_call(self):
        class Pending:
            def block_until_ready(self):
                clock.return_value += 0.5 * len(calls)
                calls.clear()

        calls = []
        with mock.patch.object(time, "perf_counter", return_value=0.0) as clock:
            self.assertEqual(autotune.seconds_per_call(lambda: (calls.append(1), Pending())), 0.5)


def _bias():
    return jax.ShapeDtypeStruct((128, 128), jnp.float32)


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(None, "pallas", Pallas("sm90"), _H100)
    def test_without_a_gpu_it_raises(self, implementation):
        with (
            jax.default_device(jax.devices("cpu")[0]),
            self.assertRaisesRegex(RuntimeError, "on an NVIDIA GPU"),
        ):
            maskattn.autotune(_X, _X, _X, implementation=implementation)

    @parameterized.parameters(
        (dict(implementation="xla"), ValueError, "tunes the kernels"),
        (dict(backward="yes"), TypeError, "backward"),
        (dict(causal=True), TypeError, "causal"),
        (dict(implementation=Pallas("sm75", True)), ValueError, "no kernel for sm75"),
    )
    def test_bad_arguments(self, keywords, error, message):
        with self.assertRaisesRegex(error, message):
            _tune(None, **keywords)

    def test_it_refuses_tracers(self):
        with self.assertRaisesRegex(TypeError, "outside of jit"):
            jax.eval_shape(lambda x: maskattn.autotune(x, x, x), _X)


if __name__ == "__main__":
    absltest.main()
