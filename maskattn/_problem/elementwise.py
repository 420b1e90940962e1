"""`scores.elementwise` and `masks.elementwise`: a program, and the operands that it reads."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from maskattn._base import checks
from maskattn._base.checks import AnyArray
from maskattn._base.records import record, static
from maskattn._problem import intervals, programs
from maskattn._problem.frame import Frame
from maskattn._problem.intervals import Interval
from maskattn._problem.masks import Mask
from maskattn._problem.patterns import Coverage, Extent, Pattern, by_tile
from maskattn._problem.programs import COTANGENT, DISTANCE, SCORE, I, J, Program, Scaled
from maskattn._problem.scores import Score, value_of
from maskattn._problem.terms import Shares, Step, Term
from maskattn._problem.tile import ArrayTile, Tile, distances, key_positions, query_positions

_INT32 = np.dtype(np.int32)


def _checked(name: str, arrays: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
    for x in map(value_of, arrays):
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise TypeError(f"{name}'s arrays must be real, got {x.dtype}")
        if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == 8:
            checks.warn_if_narrowed(f"{name}'s arrays", x, _INT32)
    return tuple(arrays)


def score(fn: Callable[..., ArrayLike], arrays: Sequence[AnyArray]) -> Score:
    name, inputs = "scores.elementwise", _inputs([value_of(x) for x in arrays], np.float32)
    return ScoreFunction(_checked(name, arrays), programs.trace(name, fn, inputs))


def mask(fn: Callable[..., ArrayLike], arrays: Sequence[AnyArray]) -> Mask:
    name = "masks.elementwise"
    return MaskFunction(_checked(name, arrays), programs.trace(name, fn, _inputs(arrays)))


def _inputs(
    arrays: Sequence[AnyArray], score_dtype: DTypeLike | None = None
) -> tuple[tuple[Hashable, np.dtype], ...]:
    """Floats come to a function as wide as the scores, and integers with 32 bits."""
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays]
    wide = np.dtype(score_dtype or (np.float64 if np.float64 in dtypes else np.float32))

    def widened(dtype: np.dtype) -> np.dtype:
        if jnp.issubdtype(dtype, jnp.floating):
            return wide
        return dtype if dtype in (np.bool_, np.uint32) else _INT32

    first = [] if score_dtype is None else [(SCORE, wide)]
    return *first, (I, _INT32), (J, _INT32), *enumerate(map(widened, dtypes))


@record
class Function:
    """As a mask or score it has the caller's arrays, and as a pattern or term their operands."""

    arrays: tuple[AnyArray, ...]
    program: Program = static()

    def _fitted(
        self, frame: Frame, score_dtype: DTypeLike | None = None
    ) -> tuple[tuple[jax.Array, ...], Program]:
        program, inputs = self.program, _inputs(self.arrays, score_dtype)
        if inputs != program.inputs:
            program = programs.trace(program.name, program.fn, inputs)
        if program.reads(I, DISTANCE):
            frame.require_alignment(f"{program.name}'s i")

        def operand(n: int, x: AnyArray) -> jax.Array:
            name, dtype = f"{program.name}'s array {n}", dict(inputs)[n]
            x = frame.per_pair(name, checks.int32s(name, x) if dtype == _INT32 else x)
            is_half = x.dtype in (jnp.bfloat16, jnp.float16)
            return x if is_half else x.astype(_INT32 if dtype == np.bool_ else dtype)

        return tuple(operand(n, x) for n, x in enumerate(self.arrays)), program

    def _entry(self, n: int, stored: AnyArray) -> jax.Array:
        dtype = dict(self.program.inputs)[n]
        return jnp.asarray(stored != 0 if dtype == np.bool_ else stored.astype(dtype))

    def _read(self, tile: Tile, which: str | int) -> Scaled:
        if isinstance(which, int):
            return Scaled(self._entry(which, tile.read(self.arrays[which])))
        return Scaled({I: query_positions, J: key_positions, DISTANCE: distances}[which](tile))

    def _call(self, *first: jax.Array) -> jax.Array:
        """The caller's own function, on whole arrays."""
        entries = (self._entry(n, x) for n, x in enumerate(self.arrays))
        return jnp.asarray(self.program.fn(*jnp.broadcast_arrays(*first, *entries)))


def _on_every_pair(tile: Tile, x: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts `x`. In a kernel, a scalar that is only broadcast would lack a tile's layout."""
    return x if x.shape == like.shape else jnp.where(tile.per_key(lambda s: s >= 0), x, like)


@record
class ScoreFunction(Function, Score):
    @property
    def _reads_positions(self) -> bool:
        return self.program.reads(I, J, DISTANCE)

    def _compile(self, frame: Frame, dtype: jnp.dtype) -> Term:
        return Mapped(*self._fitted(frame, dtype))


@record
class Mapped(Function, Term):
    @property
    def may_give_infinity(self) -> bool:  # type: ignore[override]
        return not self.program.is_finite(self.program.outputs[0])

    @property
    def is_singular(self) -> bool:  # type: ignore[override]
        return not self.program.is_finite(self.program.outputs[1])

    @property
    def is_nonlinear(self) -> bool:  # type: ignore[override]
        return self.program.is_nonlinear

    def factor_after(self, factor: float | None) -> float | None:
        return self._capped()[1]

    def apply(self, tile: Tile, x: jax.Array, factor: float) -> Step:
        program, forward = self.program, dict[int, Scaled]()

        def run(output: int, values: dict[int, Scaled], d: jax.Array | None = None) -> jax.Array:
            given = {SCORE: Scaled(x, factor), COTANGENT: d if d is None else Scaled(d)}
            read = lambda which: given.get(which) or self._read(tile, which)
            found = program.run(output, values, read, tile.operations)
            return _on_every_pair(tile, found, x if d is None else d)

        def pullback(d: jax.Array) -> tuple[jax.Array, Shares]:
            values = dict(forward)
            d_score, *shares = (functools.partial(run, n, values, d) for n in program.outputs[1:])
            is_float = lambda x: jnp.issubdtype(x, jnp.floating)
            entries = (dtype for which, dtype in program.inputs if isinstance(which, int))
            return d_score(), [shares.pop(0) if is_float(dtype) else None for dtype in entries]

        return Step(run(self._capped()[0], forward), pullback)

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return self._call(scores, i, j).astype(scores.dtype)

    def _capped(self) -> tuple[int, float | None]:
        """The result, less the constant of a last `c * tanh(x)`, which the softmax takes over."""
        ops, result = self.program.ops, self.program.outputs[0]
        for a, b in (ops[result].args, ops[result].args[::-1]) if ops[result].name == "mul" else ():
            if ops[a].name == "tanh" and 0 < (ops[b].value or 0) < 2**16:
                return a, float(ops[b].value)
        return result, None


@record
class MaskFunction(Function, Mask):
    def _define(self, frame: Frame) -> jax.Array:
        shown = Function(*self._fitted(frame))._call(frame.query_positions(), frame.key_positions())
        return shown if shown.ndim else frame.per_pair("mask", shown)

    def _compile(self, frame: Frame) -> Pattern:
        return Predicate(*self._fitted(frame))


@record
class Predicate(Function, Pattern):
    def visible(self, tile: Tile) -> jax.Array:
        read = functools.partial(self._read, tile)
        return self.program.run(self.program.outputs[0], {}, read, tile.operations)

    def coverage(self, region: ArrayTile, extent: Extent) -> Coverage:
        at = region.coordinates
        i = Interval(*(at.query_position(t.clip(0, at.grid.queries - 1)) for t in extent.queries))
        j = Interval(*map(at.key_position, extent.keys))

        def read(which: str | int) -> Interval:
            if isinstance(which, str):
                return {I: i, J: j, DISTANCE: Interval(i.low - j.high, i.high - j.low)}[which]
            entries = self._read(region, which).array
            return Interval(*(by_tile(fn, entries, region) for fn in (jnp.min, jnp.max)))

        return Coverage(*intervals.bounds(self.program, read)[::-1])
