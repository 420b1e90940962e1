"""The first-use check, with the interpreter for a card and planted faults for bad kernels."""

import concurrent.futures
import contextlib
import functools
import io
import os
import pathlib
import pickle
import subprocess
import sys
import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import maskattn
from benchmarks import offline
from maskattn import selfcheck
from maskattn._base import compat
from maskattn._firstuse import check_cache, gate, gpu_identity
from maskattn._firstuse.check_cache import NOT_RUN, CheckCache, CheckOutcome
from maskattn._firstuse.gpu_identity import GpuIdentity
from maskattn._firstuse.signature import PassSignature
from maskattn._processes import jobs
from maskattn._processes.watchdog import TimeLimits
from maskattn._selfcheck import cases, synthetic
from maskattn.pallas import interpreter
from maskattn.pallas.kinds import KernelKind

_ROOT = pathlib.Path(__file__).resolve().parents[2]
_X = np.random.default_rng(0).standard_normal((2, 72, 1, 16)).astype(jnp.bfloat16)
_INTERPRETER = GpuIdentity.interpreted("sm89")
_H100 = GpuIdentity("NVIDIA H100", "sm90", "580.65", 0)
_KIND = KernelKind(
    "forward", "wgmma", "bfloat16", "bfloat16", (64, 64), None, (), (128, 128, 2), False
)
_SIGNATURE = PassSignature("bfloat16", "bfloat16", (64, 64), 512, 512, kinds=(_KIND,))

_LAUNCHING, _DONE = gate.Launching((_KIND,)), jobs.JobExit("done")
_PASS = _LAUNCHING, CheckOutcome("ok", "fine"), _DONE
_WRONG = _LAUNCHING, CheckOutcome("WRONG", "output is off"), _DONE


def _attend(x, implementation=None):
    return maskattn.dot_product_attention(x, x, x, is_causal=True, implementation=implementation)


def _gradient(x, implementation=None):
    return jax.grad(lambda x: _attend(x, implementation).astype(jnp.float32).sum())(x)


def _in_shard_map(x, implementation=None):
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    fn = functools.partial(_attend, implementation=implementation)
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(x)


def _in_threads(x, implementation=None):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(_attend, np.split(x, 2), [implementation] * 2)))


_CONTEXTS = dict(
    eager=_attend,
    jit=jax.jit(_attend, static_argnums=1),
    grad=_gradient,
    shard_map=_in_shard_map,
    thread=_in_threads,
)
_FAULTS = dict(
    wrong="WRONG: output is off by",
    crashing="CRASH: the process ended: Aborted",
    hanging="TIMEOUT: hung",
)


class _Base(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        offline.unavailable_reason()  # Imports Mosaic, whose variables must outlive the patch.
        self.folder = pathlib.Path(self.create_tempdir())
        variables = dict(MASKATTN_CACHE_DIR=str(self.folder), MASKATTN_IMPLEMENTATION="")
        self.enter_context(mock.patch.dict(os.environ, variables, MASKATTN_INTERPRET="sm89"))
        self.stderr = self.enter_context(contextlib.redirect_stderr(io.StringIO()))
        self.caught = self.enter_context(warnings.catch_warnings(record=True, action="always"))
        self.enter_context(mock.patch.multiple(gate, _outcomes={}, _reported=[]))

    def new_process(self):
        """Forgets all that is not on disk."""
        gate._outcomes.clear()
        gate._reported.clear()
        self.caught.clear()

    def pretend(self, *events):
        """Each check's job gives these events, and no process starts."""
        run = lambda work, *_, **__: [(key, event) for key in work for event in events]
        return self.enter_context(mock.patch.object(jobs, "run", side_effect=run))

    def fallbacks(self):
        return [str(x.message) for x in self.caught if "falls back" in str(x.message)]

    def checks(self):
        return [x for x in self.stderr.getvalue().splitlines() if "maskattn: checking" in x]


class RecordTest(_Base):
    def test_a_pass_is_remembered_and_announced_in_one_line(self):
        run = self.pretend(*_PASS)
        for _ in range(2):
            self.assertTrue(gate.may_run(_H100, _SIGNATURE))
            self.new_process()
        self.assertEqual(run.call_count, 1)
        self.assertEqual(
            self.stderr.getvalue(),
            "maskattn: checking the wgmma forward kernel (bfloat16, head size 64) on the NVIDIA "
            "H100. This happens once.\n",
        )

    def test_a_pass_is_for_one_model_of_card_driver_software_and_kind(self):
        run = self.pretend(*_PASS)
        gate.may_run(_H100, _SIGNATURE)
        gate.may_run(_H100._replace(ordinal=3), _SIGNATURE._replace(queries=8192))
        self.assertEqual(run.call_count, 1)
        gate.may_run(_H100._replace(name="NVIDIA H200"), _SIGNATURE)
        gate.may_run(_H100._replace(driver="590.1"), _SIGNATURE)
        for change in dict(persistent=True), dict(dtype="float16"), dict(features=("Bias",)):
            gate.may_run(_H100, _SIGNATURE._replace(kinds=(_KIND._replace(**change),)))
        self.assertEqual(run.call_count, 6)

    def test_another_jax_or_an_edit_of_our_code_changes_the_key(self):
        source = self.folder / "package/pallas/kernel.py"
        source.parent.mkdir(parents=True)
        keys = set()
        for code, version in ("a", "1"), ("a", "1"), ("b", "1"), ("a", "2"):
            source.write_text(code)
            with (
                mock.patch("importlib.resources.files", return_value=source.parents[1]),
                mock.patch("importlib.metadata.version", return_value=version),
                mock.patch.object(check_cache, "_software", check_cache._software.__wrapped__),
            ):
                keys.add(CheckCache(_H100).folder)
        self.assertLen(keys, 3)

    @parameterized.parameters(
        (_WRONG, "failed its check (WRONG: output is off)", True),
        ((_LAUNCHING, jobs.JobExit("CRASH", "Aborted")), "(CRASH: Aborted)", True),
        ((*_PASS[:2], jobs.JobExit("CRASH", "exit status 3")), "(CRASH: exit status 3)", True),
        ((_LAUNCHING, jobs.JobExit("TIMEOUT", "hung")), "(TIMEOUT: hung)", True),
        ((_LAUNCHING, jobs.JobExit("ERROR", "RESOURCE_EXHAUSTED")), "could not be checked", False),
        ((_LAUNCHING, jobs.JobExit("CRASH", "the process ended: Killed")), "could not be", False),
        (
            (jobs.JobExit("ERROR", "no CUDA context"),),
            "could not be checked (no CUDA context)",
            False,
        ),
        ((_DONE,), "could not be checked", False),
    )
    def test_a_fault_warns_once_and_is_remembered_if_it_is_the_kernels(self, events, why, is_kept):
        run = self.pretend(*events)
        for _ in range(2):
            self.new_process()
            variant = _SIGNATURE._replace(kinds=(_KIND._replace(persistent=True),))
            self.assertFalse(any(gate.may_run(_H100, x) for x in (_SIGNATURE, _SIGNATURE, variant)))
            (message,) = self.fallbacks()
            self.assertContainsInOrder(['"xla"', why, "maskattn.selfcheck", "bug report"], message)
        self.assertEqual(run.call_count, 1 if is_kept else 2)

    def test_a_python_that_cannot_start(self):
        with mock.patch.object(sys, "executable", str(self.folder / "missing")):
            self.assertFalse(gate.may_run(_H100, _SIGNATURE))
        self.assertRegex(self.fallbacks()[0], "could not be started.*missing")

    def test_a_child_that_finds_another_card_checks_nothing(self):
        (outcome,) = synthetic.check(_H100._replace(name="No such card"), _SIGNATURE)
        self.assertEqual(outcome.verdict, NOT_RUN)

    def test_a_program_of_several_processes_raises_also_from_the_record(self):
        run = self.pretend(*_WRONG)
        for forget in False, True, False:
            with (
                mock.patch.object(jax, "process_count", return_value=2),
                self.assertRaisesRegex(RuntimeError, "output is off.*MASKATTN_IMPLEMENTATION=xla"),
            ):
                gate.may_run(_H100, _SIGNATURE)
            if forget:
                self.new_process()
        self.assertEqual(run.call_count, 1)

    @parameterized.parameters(
        b"", b"\xff\x00", b"[]", b"null", b'{"verdict": "ok"}', b'{"signature": [1]}', b"[" * 10**5
    )
    def test_a_corrupt_record_costs_a_new_check(self, content):
        run = self.pretend(*_PASS)
        gate.may_run(_H100, _SIGNATURE)
        (path,) = self.folder.rglob("*.json")
        path.write_bytes(content)
        self.assertEmpty(CheckCache(_H100).signatures())
        for _ in range(2):
            self.new_process()
            self.assertTrue(gate.may_run(_H100, _SIGNATURE))
        self.assertEqual((run.call_count, self.caught), (2, []))
        self.assertEqual(CheckCache(_H100).signatures(), [_SIGNATURE])

    def test_a_folder_that_cannot_be_written_costs_a_check_a_process(self):
        (self.folder / "file").touch()
        os.environ["MASKATTN_CACHE_DIR"] = str(self.folder / "file")  # Root could write a folder.
        run = self.pretend(*_PASS)
        for _ in range(2):
            self.new_process()
            self.assertTrue(gate.may_run(_H100, _SIGNATURE) and gate.may_run(_H100, _SIGNATURE))
        self.assertEqual((run.call_count, self.caught), (2, []))

    def run_selfcheck(self, *argv):
        device = cases.DeviceInfo(_H100.name, _H100.arch, None, _H100)
        with (
            mock.patch.object(jobs, "call", return_value=device),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            return selfcheck._main(argv), output.getvalue()

    @parameterized.parameters([_WRONG], [(jobs.JobExit("ERROR", "the card is taken"),)])
    def test_the_self_check_repeats_a_programs_check_and_renews_it(self, events):
        self.pretend(*events)
        gate.may_run(_H100, _SIGNATURE)
        run = self.pretend(*_PASS[1:])
        status, output = self.run_selfcheck()
        self.assertEqual(status, 0)
        self.assertRegex(output, r"recorded +\| ok .*wgmma forward kernel \(bfloat16")
        self.new_process()
        self.assertTrue(gate.may_run(_H100, _SIGNATURE))
        self.assertEqual(run.call_count, 1)

    def test_a_fault_that_the_self_check_finds_replaces_a_pass(self):
        self.pretend(*_PASS)
        gate.may_run(_H100, _SIGNATURE)
        ends = dict(training=_WRONG, documents=_PASS, recorded=_PASS)
        run = lambda work, *_, **__: [(row, event) for row in work for event in ends[row.check]]
        with mock.patch.object(jobs, "run", run):
            self.assertEqual(self.run_selfcheck(*ends)[0], 1)
        self.new_process()
        self.assertFalse(gate.may_run(_H100, _SIGNATURE))

    @pytest.mark.long
    def test_eight_processes_that_start_together_check_once(self):
        program = """
import pickle, sys
from maskattn._firstuse import gate
gate._JOB = "tests.planted:check_passing"
print(flush=True)
assert gate.may_run(*pickle.load(sys.stdin.buffer))
"""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        start = lambda: subprocess.Popen([sys.executable, "-c", program], cwd=_ROOT, **pipes)
        processes = [start() for _ in range(8)]
        for process in processes:
            process.stdout.readline()  # All have imported JAX before any goes on.
        for process in processes:
            process.stdin.write(pickle.dumps((_INTERPRETER, _SIGNATURE)))
            process.stdin.flush()
        errors = b"".join(process.communicate()[1] for process in processes).decode()
        self.assertEqual([process.returncode for process in processes], [0] * 8, errors)
        self.assertEqual(errors.count("maskattn: checking"), 1, errors)
        self.assertIn("maskattn: waiting for another process", errors)


class CardTest(_Base):
    @parameterized.parameters((None, 2, "2"), ("5, 3", 1, "3"), ("MIG-ab", 0, "MIG-ab"))
    def test_the_child_sees_the_parents_card_alone(self, visible, ordinal, wanted):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
        found = _H100._replace(ordinal=ordinal).environment()
        self.assertEqual(found["CUDA_VISIBLE_DEVICES"], wanted)

    def test_the_child_preallocates_nothing_takes_no_jax_flags_and_cannot_recurse(self):
        flags = dict(JAX_DEBUG_NANS="1", XLA_PYTHON_CLIENT_MEM_FRACTION=".95")
        os.environ.update(flags, XLA_PYTHON_CLIENT_PREALLOCATE="true", LD_LIBRARY_PATH="/cuda")
        found = _H100.environment()
        self.assertNoCommonElements(flags, found)
        wanted = dict(XLA_PYTHON_CLIENT_PREALLOCATE="false", MASKATTN_IMPLEMENTATION="xla")
        self.assertDictContainsSubset(wanted | dict(LD_LIBRARY_PATH="/cuda"), found)

    def test_the_driver_is_the_loaded_library(self):
        library, maps = self.folder / "libcuda.so.580.65.06", self.folder / "maps"
        library.write_text("abc")
        lines = [f"7f00-7f01 r-xp 0 08:01 12   {x}\n" for x in (library, library, "/lib/libc.so.6")]
        maps.write_text("".join(lines))
        self.assertEqual(gpu_identity._loaded_driver(str(maps)), "libcuda.so.580.65.06 (3 B)")

    def test_a_real_gpu_is_checked_behind_the_choice_of_platform(self):
        """Under `vmap`, on eight devices that XLA may partition the call over."""
        client = types.SimpleNamespace(platform_version="cuda 13000")
        gpu = types.SimpleNamespace(platform="gpu", client=client, device_kind="NVIDIA L4")
        vars(gpu).update(compute_capability="8.9", core_count=58, local_hardware_id=1)
        os.environ["MASKATTN_INTERPRET"], run = "", self.pretend(*_WRONG)
        with (
            mock.patch.object(compat, "get_default_device", lambda: gpu),
            mock.patch.object(gpu_identity, "backends", lambda: dict(cuda=client)),
            mock.patch.object(gpu_identity, "_loaded_driver", lambda: "580"),
        ):
            program = jax.make_jaxpr(jax.vmap(_gradient))(_X[:, None])
        self.assertNotIn("maskattn_forward", str(program))
        self.assertEqual((run.call_count, len(self.fallbacks())), (1, 1))
        self.assertIn("on the NVIDIA L4", self.fallbacks()[0])


class _Calls(_Base):
    def setUp(self):
        super().setUp()
        # An equal backend would be served from `jit`'s cache, as it is in a program.
        self.card = _INTERPRETER._replace(driver=self.id())
        self.enter_context(mock.patch.object(GpuIdentity, "interpreted", lambda arch: self.card))

    def run_checked(self, fn):
        """The names of the kernels that `fn(_X)` ran. Its results must be right."""
        with interpreter.count_reads() as launches:
            got = np.float32(fn(_X))
        np.testing.assert_allclose(got, np.float32(fn(_X, "reference")), rtol=2**-5, atol=2**-5)
        return {launch.name.split("_")[1] for launch in launches}

    def explain(self, implementation=None):
        found = maskattn.explain(_X, _X, _X, is_causal=True, implementation=implementation)
        return found.implementation, found.check, found.backward_check


class CallTest(_Calls):
    def test_each_pass_is_checked_when_it_is_first_traced_and_explain_starts_nothing(self):
        run = self.pretend(*_PASS)
        self.assertEqual((self.explain(), run.call_count), (("pallas", "due", "due"), 0))
        jax.eval_shape(lambda: _attend(_X))
        self.assertEqual((self.explain(), run.call_count), (("pallas", "passed", "due"), 1))
        jax.eval_shape(lambda: _gradient(_X))
        self.assertEqual((self.explain(), run.call_count), (("pallas", "passed", "passed"), 2))
        self.assertRegex("".join(self.checks()), "mma forward kernel.*mma backward kernel")

    def test_naming_the_kernels_skips_the_check(self):
        run, named = self.pretend(*_WRONG), maskattn.Pallas("sm89", interpret=True)
        jax.eval_shape(lambda: _attend(_X, named))
        self.assertEqual(self.explain(named), ("pallas", "skipped", "skipped"))
        run.assert_not_called()

    def test_a_described_device_skips_the_check(self):
        offline.skip_unless_available()
        os.environ["MASKATTN_INTERPRET"], run = "", self.pretend(*_WRONG)
        with jax.default_device(offline.devices("l4")[0]):
            self.assertIn("maskattn_forward", str(jax.make_jaxpr(lambda x: _attend(x))(_X)))
        run.assert_not_called()

    def test_an_unknown_card_to_interpret(self):
        os.environ["MASKATTN_INTERPRET"] = "h100"
        with self.assertRaisesRegex(ValueError, "MASKATTN_INTERPRET must be one of sm80.*'h100'"):
            _attend(_X)


@pytest.mark.long
class ProcessTest(_Calls):
    """Each check runs in a process of its own, as it does for a user."""

    def plant(self, fault):
        self.enter_context(mock.patch.object(gate, "_JOB", f"tests.planted:check_{fault}"))
        if fault == "hanging":
            self.enter_context(mock.patch.object(gate, "limits", lambda card: TimeLimits(200, 2)))

    def test_sound_kernels_pass_and_then_run(self):
        self.assertEqual(self.run_checked(_gradient), {"forward", "preprocess", "backward"})
        self.assertEqual((len(self.checks()), self.fallbacks()), (2, []))

    def check_fault(self, fault, context):
        self.plant(fault)
        _CONTEXTS["jit"].clear_cache()
        self.assertEmpty(self.run_checked(_CONTEXTS[context]))
        (message,) = self.fallbacks()
        self.assertContainsInOrder(["mma forward kernel", _FAULTS[fault], "selfcheck"], message)
        self.assertLen(self.checks(), 1)
        self.assertEqual(self.explain(), ("xla", "failed", None))

    @parameterized.parameters(
        ("wrong", "grad"), ("crashing", "jit"), ("hanging", "shard_map"), ("hanging", "thread")
    )
    def test_a_fault_gives_xla_and_one_warning(self, fault, context):
        self.check_fault(fault, context)

    @parameterized.product(fault=tuple(_FAULTS), context=tuple(_CONTEXTS))
    @pytest.mark.slow
    def test_every_fault_from_everywhere(self, fault, context):
        self.check_fault(fault, context)

    def test_a_wrong_backward_pass_leaves_the_forward_pass_on_the_kernels(self):
        self.plant("wrong_backward")
        self.assertEqual(self.run_checked(_gradient), {"forward"})
        (message,) = self.fallbacks()
        self.assertContainsInOrder(["mma backward kernel", "dQ is off"], message)
        self.assertEqual(self.explain(), ("pallas", "passed", "failed"))


if __name__ == "__main__":
    absltest.main()
