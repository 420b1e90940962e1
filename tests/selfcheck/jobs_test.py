"""Isolated jobs: what counts as a hang, and who runs beside whom."""

import functools
import os
import pathlib
import subprocess
import time
from unittest import mock

import pytest
from absl.testing import absltest

from maskattn._processes import jobs as _jobs
from maskattn._processes.watchdog import TimeLimits
from tests import planted


def _call(fn, *args, total=200, hang=None):
    return _jobs.call(functools.partial(fn, *args), TimeLimits(total, hang), on_cpu=True)


class JobsTest(absltest.TestCase):
    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_a_slow_compile_is_no_hang(self):
        self.assertEqual(_call(planted.compile_slowly, 3, hang=2), 7)

    @pytest.mark.lower_bound
    @pytest.mark.long
    def test_a_hang_gets_the_short_limit_even_if_a_compile_follows(self):
        end = _call(planted.hang_behind_a_compile, hang=2)
        self.assertEqual(end[:2], ("TIMEOUT", "hung: no result for 2 s, and not compiling"))
        self.assertIn("in hang_behind_a_compile", end.log)

    def test_a_process_that_never_answers_is_killed(self):
        started = []

        def popen(*args, real=subprocess.Popen, **kwargs):
            started.append(real(*args, **kwargs))
            return started[-1]

        with (
            mock.patch.multiple(_jobs, _CHILD="import time; time.sleep(3600)", _GRACE_S=0),
            mock.patch.object(subprocess, "Popen", popen),
        ):
            end = _call(time.time, total=0.5)
        self.assertEqual(end[:2], ("TIMEOUT", "not finished after 0.5 s"))
        with self.assertRaises(ProcessLookupError):
            os.kill(started[-1].pid, 0)

    def test_a_result_takes_both_an_answer_and_a_clean_exit(self):
        end = _call(planted.fail_at_exit)
        self.assertEqual(end[:2], ("CRASH", "the process ended: exit status 3"))
        with mock.patch.object(_jobs, "_CHILD", "pass"):
            self.assertEqual(_call(time.time)[:2], ("CRASH", "the process ended: exit status 0"))

    @pytest.mark.long
    def test_jobs_prepare_side_by_side_and_take_their_turns_alone_and_in_order(self):
        job = functools.partial(planted.prepare_then_time, pathlib.Path(self.create_tempdir()))
        seconds = dict(a=0.5, b=0, c=0)
        jobs = {name: functools.partial(job, name, x, 2) for name, x in seconds.items()}
        events = list(_jobs.run(jobs, TimeLimits(200), workers=2, on_cpu=True))
        self.assertEqual([name for name, _ in events], list("aabbcc"))
        self.assertEqual([end.verdict for _, end in events[1::2]], ["done"] * 3)
        (a, a_turn), (b, b_turn), (c, c_turn) = (spans for _, spans in events[::2])
        self.assertLess(max(a[0], b[0]), min(a[1], b[1]))
        moments = [max(a[1], b[1]), *a_turn, *b_turn, *c, *c_turn]
        self.assertEqual(moments, sorted(moments))

    def test_the_run_stops_on_time(self):
        jobs = dict.fromkeys("ab", functools.partial(time.sleep, 3600))
        events = _jobs.run(jobs, TimeLimits(200), on_cpu=True, seconds=0.1)
        self.assertEqual(list(events), [(name, _jobs.JobExit("out of time")) for name in "ab"])


if __name__ == "__main__":
    absltest.main()
