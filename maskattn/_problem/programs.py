"""Traces a caller's elementwise function into a flat list of scalar operations, run per tile.

Programs compare by their operations, so an identical `lambda` does not recompile. A pickled layer
names `Program` and `Op`.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.typing import ArrayLike

from maskattn._base.arrays import where
from maskattn._problem.terms import times

type Operations = Mapping[str, Callable[..., jax.Array]]

# A program's named inputs. The entries of the caller's arrays are numbered inputs.
SCORE, I, J, DISTANCE, COTANGENT = "score", "i", "j", "i - j", "cotangent"  # noqa: E741

# The function that evaluates each operation, unless `Tile.operations` replaces it.
PLAIN: Operations = {
    name: vars(lax)[name]
    for name in """abs add bitcast_convert_type ceil convert_element_type div eq exp exp2 expm1
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg pow rem round
    rsqrt shift_left shift_right_arithmetic shift_right_logical sign sqrt square sub
    tanh""".split()  # noqa: SIM905
} | {
    **{name: vars(lax)[f"bitwise_{name}"] for name in ("and", "or", "xor", "not")},
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "log2": jnp.log2,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "select_n": lambda which, no, yes: where(which, yes, no),
}
_SETTINGS = "new_dtype", "y", "rounding_method"  # The jaxpr parameters that `PLAIN` takes.
# These are no-ops when they keep the shape.
_IDENTITIES = "broadcast_in_dim", "copy", "name", "reduce_sum", "reshard", "stop_gradient"
_CALLS = "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit", "remat2"
_KEEP_FINITE = {"abs", "add", "convert_element_type", "logistic", "max", "min", "mul", "neg"}
_KEEP_FINITE |= {"one_minus_square", "select_n", "square", "sub", "tanh"}
_APPROXIMATED = {"exp", "exp2", "expm1", "log", "log1p", "log2", "logistic", "pow", "rsqrt"}
_APPROXIMATED |= {"sqrt", "tanh"}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# Prefixes of primitives that keep an array's shape, and yet mix its entries.
_MIXING = "cum", "dynamic_", "fft", "gather", "iota", "pad", "random", "rev", "scatter", "sort"
_PROBE = 2, 3  # A function is also traced at this shape, to check that it is elementwise.
_MAX_FACTOR = 2.0**20  # Bounds a `Scaled.factor` and its inverse.


class Op(NamedTuple):
    name: str  # A primitive's, or "input", or "constant".
    args: tuple[int, ...]  # Indices of earlier operations.
    dtype: np.dtype
    settings: tuple[Any, ...] = ()  # Parameters; an input's name or number; a constant's bytes.

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def value(self) -> Any:
        """None unless this is a constant."""
        return np.frombuffer(self.settings[0], self.dtype)[0] if self.name == "constant" else None


class Scaled(NamedTuple):
    """`array * factor`. Constant factors are folded together, and multiply a tile only once."""

    array: jax.Array
    factor: float = 1.0

    def multiplied(self) -> jax.Array:
        if self.factor == 1:
            return self.array
        return times(self.array, float(self.array.dtype.type(self.factor)))


@dataclasses.dataclass(frozen=True)
class Program:
    """A score's `outputs` are its result, then the cotangents of the score and float entries."""

    name: str  # Of the public function, for messages.
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    inputs: tuple[tuple[Hashable, np.dtype], ...]
    fn: Callable[..., ArrayLike] = dataclasses.field(compare=False)

    def needed(self, outputs: Sequence[int]) -> list[int]:
        """The operations that `outputs` depend on, in order."""
        live = set(outputs)
        for n in reversed(range(len(self.ops))):
            if n in live:
                live.update(self.ops[n].args)
        return sorted(live)

    def used(self) -> list[Op]:
        return [self.ops[n] for n in self.needed(self.outputs)]

    def reads(self, *names: str) -> bool:
        return not self._inputs(*names).isdisjoint(self.needed(self.outputs))

    @property
    def is_shift_invariant(self) -> bool:
        """Whether the result depends on positions only through `i - j`."""
        rates: dict[int, int] = {}  # Each value's change when `i` and `j` both grow by 1.
        for n in self.needed(self.outputs[:1]):
            name, args = self.ops[n].name, [rates[arg] for arg in self.ops[n].args]
            if name in ("add", "sub", "neg", "convert_element_type"):
                rates[n] = sum(args[:-1]) + (-args[-1] if name in ("sub", "neg") else args[-1])
            elif not any(args) or (name in _COMPARISONS and args[0] == args[1]):
                rates[n] = n in self._inputs(I, J)
            else:
                return False
        return rates[self.outputs[0]] == 0

    @property
    def is_nonlinear(self) -> bool:
        return any(op.name in _APPROXIMATED for op in self.used())

    @property
    def needs_exact_math(self) -> bool:
        """Whether it rounds or compares what a GPU approximates, as in `floor(log(j - i))`."""
        approximated = {n for n, op in enumerate(self.ops) if op.name in _APPROXIMATED}
        inexact = self._dependents(approximated) - self._score_dependents
        steps = (self.ops[n] for n in self.needed(self.outputs) if n in inexact)
        return any(not op.is_float or op.name in ("floor", "ceil", "round") for op in steps)

    def is_finite(self, output: int) -> bool:
        """Whether `output` is finite for all finite scores, whatever the entries hold."""
        finite: list[bool] = []
        for op in self.ops:
            by_constant = op.name == "div" and bool(self.ops[op.args[1]].value)
            keeps = (op.name in _KEEP_FINITE or by_constant) and all(finite[n] for n in op.args)
            is_given = op.name == "input" and op.settings[0] in (SCORE, COTANGENT)
            is_number = op.value is not None and bool(np.isfinite(op.value))
            finite.append(not op.is_float or keeps or is_given or is_number)
        return finite[output]

    def run(
        self,
        output: int,
        values: dict[int, Scaled],
        read: Callable[[Any], Scaled],
        operations: Operations,
    ) -> jax.Array:
        """Evaluates `output`, memoising in `values`. `read` gives an input by name or number."""
        for n in self.needed([output]):
            op = self.ops[n]
            if n in values:
                continue
            if op.name in ("input", "constant"):
                values[n] = read(*op.settings) if op.name == "input" else Scaled(op.value)
                continue
            args = [values[arg] for arg in op.args]
            # Folding changes the rounding, so it applies only to values that depend on the score.
            folded = self._fold(op, args) if n in self._score_dependents and op.is_float else None
            fn = operations.get(op.name) or PLAIN.get(op.name, _bind_primitive)
            values[n] = folded or Scaled(fn(*(x.multiplied() for x in args), *op.settings))
        return jnp.asarray(values[output].multiplied())

    def _fold(self, op: Op, args: Sequence[Scaled]) -> Scaled | None:
        """`op`'s result with its constant factors left unapplied, or None if they cannot be."""
        if op.name in ("add", "sub") and args[0].factor == args[1].factor:
            return Scaled(PLAIN[op.name](args[0].array, args[1].array), args[0].factor)
        if op.name not in ("mul", "div"):
            return None
        (a, b), (first, second) = args, (self.ops[n].value for n in op.args)
        if op.name == "div":
            factor = a.factor / float(second) if second else 0
        else:
            factor = (float(first) if first else a.factor) * (float(second) if second else b.factor)
        if not 1 / _MAX_FACTOR < abs(factor) < _MAX_FACTOR:
            return None
        return Scaled(a.array if second else b.array if first else a.array * b.array, factor)

    @functools.cached_property
    def _score_dependents(self) -> set[int]:
        return self._dependents(self._inputs(SCORE, COTANGENT))

    def _inputs(self, *names: str) -> set[int]:
        is_named = lambda op: op.name == "input" and op.settings[0] in names
        return {n for n, op in enumerate(self.ops) if is_named(op)}

    def _dependents(self, sources: set[int]) -> set[int]:
        """`sources`, and the operations that depend on them."""
        reached = set(sources)
        for n, op in enumerate(self.ops):
            if reached.intersection(op.args):
                reached.add(n)
        return reached


def _bind_primitive(*args: Any) -> jax.Array:
    """Runs a primitive that is not in `PLAIN`. The last argument is (primitive, params)."""
    *arrays, (primitive, params) = args
    return jnp.vectorize(functools.partial(primitive.bind, **dict(params)))(*arrays)


def programs_in(tree: object) -> Iterator[Program]:
    """The programs of all masks, patterns, scores and terms in `tree`."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: hasattr(x, "program"))
    return (x.program for x in leaves if hasattr(x, "program"))


def trace(
    name: str, fn: Callable[..., ArrayLike], inputs: Sequence[tuple[Hashable, np.dtype]]
) -> Program:
    """Traces and checks `fn`. It returns a score if its first input is `SCORE`, else a boolean."""
    is_score, dtypes = inputs[0][0] == SCORE, [dtype for _, dtype in inputs]
    named = [x for x, _ in inputs if isinstance(x, str)]
    check_signature(name, fn, named, "entries", len(inputs) - len(named))
    floats = [n for n, dtype in enumerate(dtypes) if jnp.issubdtype(dtype, jnp.floating)]

    def checked(*args: jax.Array) -> jax.Array:
        result = _checked_result(name, fn(*args), is_score)
        return result.astype(dtypes[0]) if is_score else result

    def with_pullback(*args: jax.Array) -> tuple[jax.Array, ...]:
        of_floats = lambda varied: checked(*(varied.get(n, x) for n, x in enumerate(args[:-1])))
        result, pullback = jax.vjp(of_floats, {n: args[n] for n in floats})
        return result, *jax.tree.leaves(pullback(args[-1]))

    def flatten(fn: Callable[..., Any], given: Sequence[Any], shape: tuple[int, ...]) -> Program:
        jaxpr = jax.make_jaxpr(fn)(*(jax.ShapeDtypeStruct(shape, dtype) for _, dtype in given))
        builder = _ProgramBuilder(name, shape)
        args = [builder.add(Op("input", (), dtype, (which,))) for which, dtype in given]
        outputs = builder.inline(jaxpr, args)
        return Program(name, tuple(builder.ops), tuple(outputs), tuple(inputs), fn)

    with jax.enable_x64(np.dtype(np.float64) in dtypes), int32_constants(name):
        try:
            program = flatten(checked, inputs, ())
            flatten(checked, inputs, _PROBE)
            if is_score:
                program = flatten(with_pullback, [*inputs, (COTANGENT, dtypes[0])], ())
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                f"{name}'s fn gets traced numbers, so it must use jnp in place of NumPy and math, "
                "jnp.where in place of `if`, and &, | and ~ in place of `and`, `or` and `not`. "
                "To index an array, pass it after fn, which then gets each pair's entry."
            ) from error
        except (IndexError, ValueError) as error:
            if isinstance(error, ValueError) and "out of bounds" not in str(error):
                raise
            raise _not_elementwise(name, "an argument's axes") from error
    return dataclasses.replace(program, fn=fn)


@contextlib.contextmanager
def int32_constants(name: str) -> Iterator[None]:
    """Explains the `OverflowError` of a caller's function that has a constant such as `2**40`."""
    try:
        yield
    except OverflowError as error:
        raise ValueError(
            f"{name}'s fn gets 32-bit integers, and has a constant that does not fit int32. Write "
            "it as a float, or use a smaller one: every position is below 2**31."
        ) from error


def check_signature(name: str, fn: object, first: Sequence[str], rest: str, count: int) -> None:
    """`fn` must take the arguments named in `first`, and `count` more, which are called `rest`."""
    if not callable(fn):
        raise TypeError(f"{name}'s fn must be callable, got {type(fn).__name__}")
    with contextlib.suppress(ValueError):  # Not every callable has a signature.
        try:
            inspect.signature(fn).bind(*first, *range(count))
        except TypeError as error:
            raise TypeError(
                f"{name} calls fn({', '.join(first)}, *{rest}), here with {count} {rest}, which "
                f"this fn does not take: {error}"
            ) from None


def _checked_result(name: str, result: object, is_score: bool) -> jax.Array:
    got = type(result).__name__
    if isinstance(result, jax.Array | np.ndarray | np.generic | float | int):
        x = jnp.asarray(result)
        if jnp.issubdtype(x.dtype, jnp.floating if is_score else jnp.bool_):
            return x
        got = str(x.dtype)
    wanted = "one boolean, such as a comparison. To change scores, use scores.elementwise"
    if is_score:
        wanted = "one floating-point score. To mask pairs, pass mask=masks.elementwise(...)"
    raise TypeError(f"{name}'s fn gave {got}, but must return {wanted}.")


def _not_elementwise(name: str, what: str) -> ValueError:
    return ValueError(
        f"{name}'s fn must be elementwise, since it sees one pair at a time, but it uses {what}. "
        "Index or reduce outside, and pass the result after fn, as an array that broadcasts to "
        "[..., N, T, S]. For a table that j - i indexes, use scores.relative."
    )


@dataclasses.dataclass
class _ProgramBuilder:
    """Inlines a jaxpr into a list of operations, and merges duplicates."""

    name: str
    shape: tuple[int, ...]
    ops: list[Op] = dataclasses.field(default_factory=list)
    numbers: dict[Op, int] = dataclasses.field(default_factory=dict)

    def add(self, op: Op) -> int:
        if op.name == "sub" and {self.ops[n].settings for n in op.args} == {(I,), (J,)}:
            distance = self.add(Op("input", (), op.dtype, (DISTANCE,)))
            is_forward = self.ops[op.args[0]].settings == (I,)
            return distance if is_forward else self.add(Op("neg", (distance,), op.dtype))
        if op.name == "convert_element_type":
            source = self.ops[op.args[0]]
            if source.dtype == op.dtype:
                return op.args[0]
            if source.value is not None:
                return self.constant(source.value, op.dtype)
            if source.name == "abs" and op.is_float:  # A GPU gets float abs for free.
                return self.add(Op("abs", (self.add(op._replace(args=source.args)),), op.dtype))
        if self.numbers.setdefault(op, len(self.ops)) == len(self.ops):
            self.ops.append(op)
        return self.numbers[op]

    def constant(self, x: Any, dtype: np.dtype) -> int:
        if isinstance(x, jax.core.Tracer) or np.ndim(x):
            raise ValueError(
                f"{self.name}'s fn closes over an array, {dtype}{list(np.shape(x))}. Pass it after "
                "fn, shaped to broadcast to [..., N, T, S], and fn gets each pair's entry. For a "
                "table that j - i indexes, use scores.relative."
            )
        return self.add(Op("constant", (), dtype, (np.asarray(x).astype(dtype).tobytes(),)))

    def inline(self, jaxpr: Any, args: Sequence[int]) -> list[int]:
        consts = zip(getattr(jaxpr, "consts", ()), jaxpr.constvars, strict=True)
        numbers = {var: self.constant(x, var.aval.dtype) for x, var in consts}
        numbers.update(zip(jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[int]:
            literal = lambda x: self.constant(x.val, x.aval.dtype)
            return [literal(x) if isinstance(x, Literal) else numbers[x] for x in atoms]

        for eqn in jaxpr.eqns:
            numbers.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: Any, args: list[int]) -> list[int]:
        name = eqn.primitive.name.replace("add_any", "add")
        if name in _CALLS:
            return self.inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        given = max((x.aval.shape for x in eqn.invars), default=())
        keeps_shape = [x.aval.shape in (given, self.shape) for x in eqn.outvars] == [True]
        if not keeps_shape or eqn.primitive.multiple_results or name.startswith(_MIXING):
            raise _not_elementwise(self.name, f"the operation {name}")
        if name in _IDENTITIES:
            return args
        settings = tuple(eqn.params[x] for x in _SETTINGS if x in eqn.params)
        if name not in PLAIN or (name == "select_n" and self.ops[args[0]].dtype != bool):
            name = name.replace("select_n", "switch")
            settings = ((eqn.primitive, (*eqn.params.items(),)),)
        return [self.add(Op(name, tuple(args), eqn.outvars[0].aval.dtype, settings))]
