"""Reads what the compiler says of a Mosaic GPU kernel: its resources and its machine code (SASS).

The headline figure is a softmax loop's instructions per exponential, which is one thread's work
per attention score. It is a proxy for speed, and not a time.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence

_EXP = "EX2"

# Mosaic prints three things for each kernel that it compiles, in this order.
_DUMP = re.compile(
    r"(?P<ptxas>^ptxas .*?)(?P<sass>^\s*\.target\s.*?)(?P<host>^; ModuleID.*?)(?=^ptxas |\Z)",
    re.MULTILINE | re.DOTALL,
)
# Its first ten integers are the grid, the cluster, the block, and the bytes of shared memory.
_LAUNCH = re.compile(
    r"call \w+ @mosaic_gpu_(?:launch_kernel|build_kernel_spec)\(ptr [^,]+"
    r"(?:, i32 [^,]+){6}, i32 (?P<threads>\d+)(?:, i32 [^,]+){2}, i32 (?P<shared>\d+)"
)
_LABEL = re.compile(r"\.L_x_\d+")
_LINE = re.compile(
    rf"^(?P<label>{_LABEL.pattern}):"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<mnemonic>[A-Z][\w.]*)(?P<operands>[^;]*);",
    re.MULTILINE,
)


@dataclasses.dataclass(frozen=True)
class Loop:
    """An innermost loop that holds exponentials.

    Attributes:
      opcodes: Every instruction from the loop's head to its backward branch. A branch inside the
        loop counts in full, however seldom it runs.
      shortest_path: The instructions of one iteration that skips every optional branch: one with
        no tensor-core instruction and under a quarter of the exponentials, such as a conditional
        mask or rescale. The code does not say how often those run, so this is a lower bound.
    """

    opcodes: collections.Counter[str]
    shortest_path: collections.Counter[str]

    @property
    def instructions(self) -> int:
        return self.opcodes.total()

    @property
    def exponentials(self) -> int:
        return self.opcodes[_EXP]

    @property
    def per_exp(self) -> float:
        """Instructions per exponential: the figure by which kernels are compared."""
        return self.instructions / self.exponentials

    @property
    def shortest_path_per_exp(self) -> float:
        """The same along `shortest_path`. Compare it with its like only, never with `per_exp`."""
        return self.shortest_path.total() / self.shortest_path[_EXP]

    @property
    def barriers_for_32_scores(self) -> float:
        """`bar.sync`s for 32 scores of a thread, which is a step of FlashAttention-2's backward."""
        return 32 * self.opcodes["BAR"] / self.exponentials

    def describe(self) -> str:
        mix = " ".join(f"{opcode}={count}" for opcode, count in self.opcodes.most_common(12))
        return (
            f"{self.instructions} instructions, {self.per_exp:.1f} per exp "
            f"(shortest path {self.shortest_path_per_exp:.1f}); {mix}"
        )


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled Mosaic GPU kernel.

    Attributes:
      name: The kernel's name, without the suffix that Mosaic adds.
      arch: What ptxas compiled for, such as "sm_90a".
      threads: Threads a block.
      registers: Registers a thread at launch, before any `set_max_registers`.
      spill_bytes: Bytes of spill stores.
      shared_memory_bytes: Dynamic shared memory a block, barriers included.
      static_shared_bytes: Static shared memory a block, of which Mosaic's kernels have a byte.
      warnings: ptxas' warnings and performance notes. Serialised `wgmma` and an ignored
        `setmaxnreg` are among them, and both cost dearly.
      sass: The disassembly.
    """

    name: str
    arch: str
    threads: int
    registers: int
    spill_bytes: int
    shared_memory_bytes: int
    static_shared_bytes: int
    warnings: tuple[str, ...]
    sass: str = dataclasses.field(repr=False)

    @functools.cached_property
    def opcodes(self) -> collections.Counter[str]:
        """Instruction counts by opcode, without modifiers. `MUFU.EX2` counts as "EX2"."""
        return _count(_disassemble(self.sass))

    @property
    def tensor_core_opcodes(self) -> collections.Counter[str]:
        """Matrix instructions: HGMMA is `wgmma`, HMMA is `mma`, and UTCHMMA is `tcgen05.mma`."""
        return collections.Counter({op: n for op, n in self.opcodes.items() if _is_matrix(op)})

    @functools.cached_property
    def softmax_loops(self) -> tuple[Loop, ...]:
        """The innermost loops that hold exponentials, in address order."""
        return softmax_loops(self.sass)

    def describe(self) -> str:
        matrix = " ".join(f"{opcode}={n}" for opcode, n in self.tensor_core_opcodes.items())
        lines = [
            f"{self.name} ({self.arch}): {self.registers} registers, {self.spill_bytes} B spilled, "
            f"{self.shared_memory_bytes} B shared, {matrix or 'no tensor-core instruction'}",
            *self.warnings,
            *(f"loop: {loop.describe()}" for loop in self.softmax_loops),
        ]
        return "\n  ".join(lines)


def parse_kernels(dump: str) -> tuple[Kernel, ...]:
    """Parses what Mosaic prints under `MOSAIC_GPU_DUMP_PTXAS`, `_SASS` and `_HOST_LLVM`."""
    return tuple(_parse_kernel(**match.groupdict()) for match in _DUMP.finditer(dump))


def _parse_kernel(ptxas: str, sass: str, host: str) -> Kernel:
    def field(pattern: str | re.Pattern[str], text: str = ptxas, group: int | str = 1) -> str:
        if match := re.search(pattern, text):
            return match[group]
        raise ValueError(f"The compiler's output has changed: no {pattern!r} in\n{text[-2000:]}")

    return Kernel(
        name=field(r"entry function '([^']+)'").removesuffix("_mosaic_gpu_kernel"),
        arch=field(r"entry function '[^']+' for '(\w+)'"),
        threads=int(field(_LAUNCH, host, "threads")),
        registers=int(field(r"Used (\d+) registers")),
        spill_bytes=int(field(r"(\d+) bytes spill stores")),
        shared_memory_bytes=int(field(_LAUNCH, host, "shared")),
        static_shared_bytes=sum(map(int, re.findall(r"(\d+) bytes smem", ptxas))),
        warnings=tuple(re.findall(r"ptxas .*(?:warning\s*:|Performance Loss|\(C7\d+\)).*", ptxas)),
        sass=sass.strip("\n"),
    )


def softmax_loops(sass: str) -> tuple[Loop, ...]:
    """The innermost loops of a disassembly that hold exponentials, in address order."""
    code = _disassemble(sass)
    # Barrier spin-waits sit after the last EXIT and jump back into the kernel: they are no loops.
    end = max((at for at, step in enumerate(code) if step.opcode == "EXIT"), default=len(code))
    spans = {
        step.target: at
        for at, step in enumerate(code[:end])
        if step.target is not None and any(x.opcode == _EXP for x in code[step.target : at])
    }
    return tuple(
        Loop(_count(code[head : tail + 1]), _count(_shortest_path(code, head, tail)))
        for head, tail in sorted(spans.items())
        if not any(head < start and stop <= tail for start, stop in spans.items())
    )


@dataclasses.dataclass(frozen=True)
class _Instruction:
    opcode: str
    target: int | None  # For a branch, the index of the instruction that it jumps to.
    always_jumps: bool


def _disassemble(sass: str) -> list[_Instruction]:
    labels: dict[str, int] = {}
    lines: list[re.Match[str]] = []
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(lines)
        else:
            lines.append(line)

    def instruction(line: re.Match[str]) -> _Instruction:
        mnemonic, operands = line["mnemonic"], line["operands"]
        opcode = _EXP if mnemonic.startswith("MUFU.EX2") else mnemonic.partition(".")[0]
        label = _LABEL.search(operands) if opcode == "BRA" else None
        if label is None:
            return _Instruction(opcode, target=None, always_jumps=False)
        # A condition is a guard (`@P0 BRA ...`) or a first operand (`BRA.U !UP0, ...`).
        conditional = line["guard"] or "," in operands
        return _Instruction(opcode, labels[label[0]], always_jumps=not conditional)

    return [instruction(line) for line in lines]


def _shortest_path(code: Sequence[_Instruction], head: int, tail: int) -> list[_Instruction]:
    """The fewest instructions that lead from `head` to `tail`, skipping only optional code."""
    exponentials = _count(code[head:tail])[_EXP]

    def optional(skipped: Sequence[_Instruction]) -> bool:
        counts = _count(skipped)
        return 4 * counts[_EXP] < exponentials and not any(map(_is_matrix, counts))

    # Only forward branches matter, so one backward sweep finds each instruction's best successor.
    distance, successor = {tail: 0}, {}
    for at in reversed(range(head, tail)):
        step, choices = code[at], [at + 1]
        if step.target is not None and at < step.target <= tail:
            if step.always_jumps:
                choices = [step.target]
            elif optional(code[at + 1 : step.target]):
                choices.append(step.target)
        successor[at] = min(choices, key=distance.__getitem__)
        distance[at] = distance[successor[at]] + 1

    path = [head]
    while path[-1] != tail:
        path.append(successor[path[-1]])
    steps = [code[at] for at in path]
    # Control flow that this walk cannot follow leaves the whole loop as the honest answer.
    return steps if _count(steps)[_EXP] else list(code[head : tail + 1])


def _count(code: Iterable[_Instruction]) -> collections.Counter[str]:
    return collections.Counter(step.opcode for step in code)


def _is_matrix(opcode: str) -> bool:
    return opcode.endswith("MMA")
