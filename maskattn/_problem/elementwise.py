"""`scores.elementwise` and `masks.elementwise`: a program, and the arrays that it reads."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from maskattn._base import checks
from maskattn._base.checks import AnyArray
from maskattn._base.records import SIDE_INPUT, array, record, static
from maskattn._problem import intervals, programs
from maskattn._problem.call_info import CallInfo, Reads
from maskattn._problem.declared import Declared
from maskattn._problem.intervals import Interval
from maskattn._problem.masks import Mask
from maskattn._problem.patterns import Coverage, Pattern, TileExtent, extremes
from maskattn._problem.programs import COTANGENT, DISTANCE, SCORE, I, J, Program, Scaled
from maskattn._problem.scores import Score
from maskattn._problem.terms import LazyGradients, Term, TermResult
from maskattn._problem.tile import (
    ArrayTile,
    PositionedTile,
    Tile,
    distances,
    key_positions,
    query_positions,
)

_INT32 = np.dtype(np.int32)


def trace(
    name: str,
    fn: Callable[..., ArrayLike],
    arrays: Sequence[AnyArray],
    score_dtype: DTypeLike | None = None,
) -> Program:
    """Checks `arrays` and traces `fn`, as a score if `score_dtype` is given and else as a mask."""
    for x in arrays:
        if jnp.issubdtype(x.dtype, jnp.complexfloating):
            raise TypeError(f"{name}'s arrays must be real, got {x.dtype}")
        if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize == 8:
            checks.require_fit(f"{name}'s arrays", x, _INT32)
    return programs.trace(name, fn, _inputs(arrays, score_dtype))


def _inputs(
    arrays: Sequence[AnyArray], score_dtype: DTypeLike | None = None
) -> tuple[tuple[Hashable, np.dtype], ...]:
    """The name or number and dtype of each argument. Floats are widened; integers are 32-bit."""
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays]
    wide = np.dtype(score_dtype or (np.float64 if np.float64 in dtypes else np.float32))

    def widened(dtype: np.dtype) -> np.dtype:
        if jnp.issubdtype(dtype, jnp.floating):
            return wide
        return dtype if dtype in (np.bool_, np.uint32) else _INT32

    first = [] if score_dtype is None else [(SCORE, wide)]
    return *first, (I, _INT32), (J, _INT32), *enumerate(map(widened, dtypes))


@record
class ProgramWithArrays:
    """In a mask or score, `arrays` are the caller's. In a pattern or term they are side inputs."""

    arrays: tuple[AnyArray, ...] = array(SIDE_INPUT)
    program: Program = static()

    def _entry(self, n: int, stored: AnyArray) -> jax.Array:
        dtype = dict(self.program.inputs)[n]
        return jnp.asarray(stored != 0 if dtype == np.bool_ else stored.astype(dtype))

    def _read(self, tile: Tile, which: str | int) -> Scaled:
        if isinstance(which, int):
            return Scaled(self._entry(which, tile.read(self.arrays[which])))
        return Scaled({I: query_positions, J: key_positions, DISTANCE: distances}[which](tile))

    def _call(self, *first: jax.Array) -> jax.Array:
        """Calls the caller's own function on whole arrays, for the reference."""
        entries = (self._entry(n, x) for n, x in enumerate(self.arrays))
        return jnp.asarray(self.program.fn(*jnp.broadcast_arrays(*first, *entries)))


def _on_every_pair(tile: Tile, x: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts `x` by a select. A plain broadcast would lack the tile's register layout."""
    return x if x.shape == like.shape else jnp.where(tile.per_key(lambda s: s >= 0), x, like)


@record
class _DeclaredFunction(ProgramWithArrays, Declared):
    @property
    def _name(self) -> str:
        return self.program.name + "'s i"  # Only errors about `i` use this name.

    @property
    def _reads(self) -> Reads:
        program = self.program
        if program.reads(I, J, DISTANCE) and program.is_shift_invariant:
            return Reads.DISTANCE
        uses = {I: Reads.QUERY, J: Reads.KEY, DISTANCE: Reads.DISTANCE}
        return Reads(sum(x.value for name, x in uses.items() if program.reads(name)))

    def _label(self, field: str, index: int) -> str:
        return f"{self.program.name}'s array {index}"

    def _checked(self, info: CallInfo, label: str, field: str, x: AnyArray) -> AnyArray:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        if dtype in (np.int64, np.uint64):
            info.require(label, x, lambda x: checks.fits(x, _INT32), "fit int32", axes=3)
        is_int32 = jnp.issubdtype(dtype, jnp.integer) and dtype != np.uint32
        return checks.int32s(label, x) if is_int32 else x

    def _typed(self, score_dtype: DTypeLike | None = None) -> tuple[tuple[jax.Array, ...], Program]:
        """The arrays in the dtypes that a tile reads, and the program retraced for them."""
        program, inputs = self.program, _inputs(self.arrays, score_dtype)
        if inputs != program.inputs:
            program = programs.trace(program.name, program.fn, inputs)

        def typed(x: jax.Array, dtype: np.dtype) -> jax.Array:
            is_half = x.dtype in (jnp.bfloat16, jnp.float16)
            return x if is_half else x.astype(_INT32 if dtype == np.bool_ else dtype)

        arrays = (typed(jnp.asarray(x), dict(inputs)[n]) for n, x in enumerate(self.arrays))
        return tuple(arrays), program


@record
class ScoreFunction(_DeclaredFunction, Score):
    def _term(self, info: CallInfo, dtype: jnp.dtype) -> Term:
        return ElementwiseTerm(*self._typed(dtype))


@record
class ElementwiseTerm(ProgramWithArrays, Term):
    masks_low_scores = True

    @property
    def may_give_infinity(self) -> bool:  # type: ignore[override]
        return not self.program.is_finite(self.program.outputs[0])

    @property
    def is_singular(self) -> bool:  # type: ignore[override]
        return not self.program.is_finite(self.program.outputs[1])

    @property
    def is_nonlinear(self) -> bool:  # type: ignore[override]
        return self.program.is_nonlinear

    def deferred_scale(self, scale: float | None) -> float | None:
        return self._deferred_output()[1]

    def apply(self, tile: Tile, x: jax.Array, scale: float) -> TermResult:
        program, forward = self.program, dict[int, Scaled]()

        def run(output: int, values: dict[int, Scaled], d: jax.Array | None = None) -> jax.Array:
            given = {SCORE: Scaled(x, scale), COTANGENT: d if d is None else Scaled(d)}
            read = lambda which: given.get(which) or self._read(tile, which)
            result = program.run(output, values, read, tile.operations)
            return _on_every_pair(tile, result, x if d is None else d)

        def pullback(d: jax.Array) -> tuple[jax.Array, LazyGradients]:
            values = dict(forward)
            d_score, *lazy = (functools.partial(run, n, values, d) for n in program.outputs[1:])
            is_float = lambda x: jnp.issubdtype(x, jnp.floating)
            entries = (dtype for which, dtype in program.inputs if isinstance(which, int))
            return d_score(), [lazy.pop(0) if is_float(dtype) else None for dtype in entries]

        return TermResult(run(self._deferred_output()[0], forward), pullback)

    def define(self, scores: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        return self._call(scores, i, j).astype(scores.dtype)

    def _deferred_output(self) -> tuple[int, float | None]:
        """The output operation and its deferred scale. A final `c * tanh(x)` defers `c`."""
        ops, result = self.program.ops, self.program.outputs[0]
        for a, b in (ops[result].args, ops[result].args[::-1]) if ops[result].name == "mul" else ():
            if ops[a].name == "tanh" and 0 < (ops[b].value or 0) < 2**16:
                return a, float(ops[b].value)
        return result, None


@record
class MaskFunction(_DeclaredFunction, Mask):
    def _visible(self, info: CallInfo) -> jax.Array:
        function = ProgramWithArrays(*self._typed())
        visible = function._call(info.query_positions(), info.key_positions())
        return visible if visible.ndim else info.per_batch("mask", visible)

    def _pattern(self, info: CallInfo) -> Pattern:
        return Predicate(*self._typed())


@record
class Predicate(ProgramWithArrays, Pattern):
    def visible(self, tile: Tile) -> jax.Array:
        read = functools.partial(self._read, tile)
        return self.program.run(self.program.outputs[0], {}, read, tile.operations)

    def coverage(self, region: ArrayTile, extent: TileExtent) -> Coverage:
        coords, bounds = region.coordinates, lambda x: Interval(*extremes(x, region))
        last = coords.grid.queries - 1
        i = Interval(*(coords.query_position(t.clip(0, last)) for t in extent.queries))
        j = Interval(*map(coords.key_position, extent.keys))
        if isinstance(region, PositionedTile):
            i, j = bounds(query_positions(region)), bounds(key_positions(region))

        def read(which: str | int) -> Interval:
            if isinstance(which, str):
                return {I: i, J: j, DISTANCE: Interval(i.low - j.high, i.high - j.low)}[which]
            return bounds(self._read(region, which).array)

        return Coverage(*intervals.bounds(self.program, read)[::-1])
