"""Times both passes beside the peers. A GPU and a CPU differ in their cases and clock alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

import maskattn
from benchmarks import cases, peers
from benchmarks.cases import OURS, Case
from benchmarks.figures import THROUGHPUT, Figure, Target
from benchmarks.timing import Clock, Time
from maskattn._processes import jobs

_LENGTHS = 1024, 2048, 4096, 8192, 16384
_RIVALS = "cudnn", "tokamax"
# Times the faster rival on an H100 or H200, forward and backward.
_GPU_TARGETS = {
    "no mask": (1.05, 1.2),
    "causal": (1.05, 1.2),
    "window": (2.0, 2.0),
    "documents": (2.0, 2.0),
    "block-sparse": (2.0, 2.0),
    "dense documents": (2.0, 2.0),
}
FLOAT32_CASE = Case("causal", (4, 4096, 16, 128), "float32")
_FLOAT32_TARGETS = {"jax.nn": 3.0}  # In both passes, on any GPU.
MODELS = (
    Case("causal", (2, 8192, 32, 128), model="Llama 3 8B", group=4),
    Case("no mask", (128, 197, 12, 64), model="ViT-B/16"),
    Case("key padding", (32, 512, 12, 64), model="BERT base", dropout_rate=0.1),
    Case("window", (2, 8192, 16, 256), model="Gemma 3 12B", group=2),
)
UNEVEN = (
    Case.standard(cases.UNEVEN_DOCUMENTS),
    Case.standard(cases.RAGGED_PADDING, 4096),
    Case.standard(cases.UNEVEN_DOCUMENTS, 16384),
    Case.standard(cases.RAGGED_PADDING, 1024),
)
GROUPED = MODELS[0], Case("causal", (1, 8192, 64, 128), model="Llama 3 70B", group=8)
SHORT = Case("no mask", (256, 64, 12, 64)), MODELS[1], Case("no mask", (32, 512, 12, 64))
_LEVEL_WITH_CUDNN = *UNEVEN, *GROUPED, *SHORT  # In both passes, on an H100 or H200.
_CUDNN_TARGETS = {"cudnn": 1.0}
CPU_CASE = Case("causal", (1, 4096, 8, 64), "float32")


class Passes(NamedTuple):
    forward: Time
    gradient: Time  # Both passes.

    def seconds(self, name: str) -> float:
        if name == "backward":
            return self.gradient.seconds - self.forward.seconds
        return getattr(self, name).seconds


class Trial:
    """A case's data, and the implementations that have been entered for timing on it."""

    def __init__(self, case: Case) -> None:
        self.case, self._arrays = case, case.arrays()
        self._expected = cases.Expected(self._arrays, case.visible())
        self._calls: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {}
        self._unchecked: set[str] = set()
        self.absent: dict[str, str] = {}

    def enter(self, name: str, peer: peers.Peer, mask: Any, *, checked: bool = True) -> None:
        """Compiles both passes, and runs them once."""
        *inputs, cotangent = self._arrays
        query, key, value = inputs
        forward = peer.forward(query, key, value, mask)
        gradient = peer.gradient(query, key, value, mask, cotangent)
        forward()
        gradient()
        self._calls[name] = forward, gradient
        if not checked:
            self._unchecked.add(name)

    def invite(self, peer: peers.Peer) -> None:
        """Enters a peer, or notes why it cannot take part."""
        masking, (query, key, value) = self.case.masking(), self.case.abstract_inputs()
        try:
            if reason := peer.why_not(query, key, value, masking, gradient=True):
                self.absent[peer.name] = reason
            else:
                self.enter(peer.name, peer, masking)
        except Exception as error:  # Running out of memory, above all.
            self.absent[peer.name] = peers.one_line(error)

    def run(self, clock: Clock) -> dict[str, Passes]:
        """Times those that are right. Raises `WrongResultError` if the first entry is not."""
        jobs.wait_for_turn()
        calls: dict[str, Callable[[], Any]] = {}
        for name, (forward, gradient) in self._calls.items():
            try:
                if name not in self._unchecked:
                    self._expected.check_output(forward())
                    self._expected.check_gradients(gradient())
            except cases.WrongResultError as error:
                if not calls:
                    raise
                self.absent[name] = peers.one_line(error)
            else:
                calls |= {f"{name} forward": forward, f"{name} gradient": gradient}
        times = clock.measure(str(self.case), calls)
        names = [name for name in self._calls if name not in self.absent]
        return {n: Passes(times[f"{n} forward"], times[f"{n} gradient"]) for n in names}


def gpu_targets() -> list[str]:
    """The targets that `kernels` applies, as lines of text."""
    over_rivals = [
        f"H100 or H200, {mask}: speed over the faster of {' and '.join(_RIVALS)}, "
        f"target >= {forward:g} forward and >= {backward:g} backward"
        for mask, (forward, backward) in _GPU_TARGETS.items()
    ]
    over_one = [(f"H100 or H200, {case}", _CUDNN_TARGETS) for case in _LEVEL_WITH_CUDNN]
    over_one.append((f"any GPU, {FLOAT32_CASE}", _FLOAT32_TARGETS))
    return over_rivals + [
        f"{case}: speed over {peer}, target >= {bound:g} in both passes"
        for case, bounds in over_one
        for peer, bound in bounds.items()
    ]


def gpu_cases(full: bool) -> list[Case]:
    """Every combination, or one that varies each factor in turn. The most telling come first."""
    ordered = [
        Case.standard("causal"),
        FLOAT32_CASE,
        *(Case.standard(family) for family in list(cases.MASKS)[:5]),
        *(Case.standard("causal", head_size=size) for size in cases.HEAD_SIZES),
        *MODELS,
        *_LEVEL_WITH_CUDNN,
        *(Case.standard("causal", length) for length in (1024, 16384, *_LENGTHS)),
        *(Case.standard("no mask", head_size=size) for size in cases.HEAD_SIZES),
        *(Case.standard(family) for family in cases.MASKS if family != "dense documents"),
    ]
    if full:
        product = itertools.product(cases.MASKS, _LENGTHS, cases.HEAD_SIZES)
        ordered += itertools.starmap(Case.standard, product)
    return list(dict.fromkeys(ordered))


def kernels(
    clock: Clock, case: Case, implementation: Any, *, is_hopper: bool
) -> Iterator[list[Figure]]:
    """The kernels beside cuDNN, tokamax and XLA. The backward pass is both minus the forward.

    With no `implementation`, it times what an ordinary call gets, and says what that is.
    """
    chosen = None
    if implementation is None:
        x = case.abstract()
        chosen = maskattn.explain(x, x, x, mask=case.mask())
    trial, times = _race(clock, case, implementation, [peers.CUDNN, peers.TOKAMAX, peers.XLA])
    figures = _remarks(clock, trial)
    if chosen is not None:
        note = f'"{chosen.implementation}", since {chosen.reason}'
        figures.append(Figure(clock.basis, str(case), "implementation", note=note))
    is_float32 = case.dtype == "float32"
    has_target = is_hopper and not is_float32 and not case.model and case not in SHORT
    bounds = _GPU_TARGETS.get(case.family) if has_target else None
    over_each = _FLOAT32_TARGETS if is_float32 else {}
    if is_hopper and case in _LEVEL_WITH_CUDNN:
        over_each = _CUDNN_TARGETS
    for at, (name, work) in enumerate([("forward", 1.0), ("backward", 2.5)]):
        figures += _throughputs(clock, case, times, name, work, over_each)
        figures.append(against_rivals(clock, case, times, name, bounds and bounds[at]))
    yield figures


def against_rivals(
    clock: Clock, case: Case, times: dict[str, Passes], name: str, bound: float | None
) -> Figure:
    rivals = [rival for rival in _RIVALS if rival in times]
    best = min((times[rival].seconds(name) for rival in rivals), default=None)
    ratio = None if best is None else best / times[OURS].seconds(name)
    label, note = f"{name} speed over the fastest rival", f"of {', '.join(rivals) or 'none'}"
    target = None if bound is None else Target(">=", bound)
    return Figure(clock.basis, str(case), label, ratio, "x", target, note)


def blockwise(clock: Clock, case: Case = CPU_CASE) -> Iterator[list[Figure]]:
    """The "xla" path beside `jax.nn`, and then what it saves on packed documents."""
    trial, times = _race(clock, case, "xla", [peers.XLA])
    yield [
        *_remarks(clock, trial),
        *_throughputs(clock, case, times, "forward", 1.0, {"jax.nn": 4.0}),
        *_throughputs(clock, case, times, "gradient", 3.5, {"jax.nn": 3.0}),
    ]
    calls, ours = {}, cases.ours("xla")
    for family in "no mask", "documents", "dense documents":
        variant = Case(family, case.shape, case.dtype)
        query, key, value, cotangent = arrays = variant.arrays()
        calls[family] = ours.gradient(query, key, value, variant.mask(), cotangent)
        cases.Expected(arrays, variant.visible()).check_gradients(calls[family]())
    label = str(Case("8 packed documents", case.shape, case.dtype))
    figure = functools.partial(Figure, clock.basis, label)
    gradients = clock.measure(label, calls)
    plain = gradients.pop("no mask")
    yield [
        figure(
            f"{name}: gradient speed over no mask",
            plain.seconds / time.seconds,
            "x",
            Target(">=", 4.0),
            f"{_describe(time)} against {_describe(plain)}",
        )
        for name, time in gradients.items()
    ]


def _race(
    clock: Clock, case: Case, implementation: Any, others: Sequence[peers.Peer]
) -> tuple[Trial, dict[str, Passes]]:
    trial = Trial(case)
    trial.enter(OURS, cases.ours(implementation), case.mask())
    if case.dropout_rate:  # No peer's public API has dropout, so they are timed without.
        rng = jax.random.key(0)
        dropping = cases.ours(implementation, dropout_rate=case.dropout_rate, dropout_rng=rng)
        trial.enter(f"{OURS} with dropout", dropping, case.mask(), checked=False)
    for peer in others:
        if peer is peers.XLA:
            # Compiling it times XLA's candidate kernels, and its scores fill much of a GPU.
            jobs.wait_for_turn()
        trial.invite(peer)
    return trial, trial.run(clock)


def _remarks(clock: Clock, trial: Trial) -> list[Figure]:
    case = str(trial.case)
    absences = [Figure(clock.basis, case, name, note=why) for name, why in trial.absent.items()]
    return clock.notes(case) + absences


def _throughputs(
    clock: Clock,
    case: Case,
    times: dict[str, Passes],
    name: str,
    work: float,
    bounds: dict[str, float],
) -> list[Figure]:
    """`work` is in forward passes. `bounds` are targets for the speed over each peer."""
    figure, flops = functools.partial(Figure, clock.basis, str(case)), work * case.forward_flops()
    figures, ratios = [], []
    for peer, passes in times.items():
        seconds = passes.seconds(name)
        time = Time(seconds) if name == "backward" else getattr(passes, name)
        note = _describe(time)
        figures.append(figure(f"{peer} {name}", flops / seconds / 1e12, THROUGHPUT, note=note))
        if peer != OURS:
            target = Target(">=", bounds[peer]) if peer in bounds else None
            ratio = seconds / times[OURS].seconds(name)
            ratios.append(figure(f"{name} speed over {peer}", ratio, "x", target))
    for peer in bounds.keys() - times.keys():
        ratios.append(figure(f"{name} speed over {peer}", None, "x", Target(">=", bounds[peer])))
    return figures + ratios


def _describe(time: Time) -> str:
    text = f"{time.seconds * 1e3:.4g} ms"
    if time.process_seconds is None:
        return text
    return f"{text} ({time.process_seconds * 1e3:.4g} ms of process time)"
