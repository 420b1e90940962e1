"""The kernels as a `Backend`: which of them serve a problem, and with which tiles."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maskattn import _checks
from maskattn._coverage import Grid
from maskattn._problem import Cotangent, Gradients, Problem
from maskattn._tile import round_up
from maskattn.pallas import backward, decode, launch, split, tiles, tokens
from maskattn.pallas.backward_layout import BackwardKeys
from maskattn.pallas.backward_queries import BackwardQueries
from maskattn.pallas.forward import Forward
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.registers import ROWS
from maskattn.pallas.walk import Shapes, Tiles

MAX_HEAD_SIZE = 256
PAGE_MULTIPLE = 16
_MAX_INDEX = 2**31 - 1
_MAX_BIAS_LENGTH = 2**24  # Offsets within a tile have 32 bits.
_MAX_STAGES = 8
_BACKWARD_FEATURES = 64  # Halves of it are the narrowest that the backward kernels can cut.


@dataclasses.dataclass(frozen=True)
class Kernels:
    gpu: Gpu
    reproducible: bool = False
    forward_tiles: tuple[int, int, int] | None = None
    backward_tiles: tuple[int, int, int] | None = None

    def check(self, problem: Problem) -> None:
        """Raises `UnsupportedError` unless the kernels can serve a problem of these shapes."""
        dtype, sizes = problem.query.dtype, (problem.query.shape[3], problem.value.shape[3])
        if dtype == jnp.float64:
            raise UnsupportedError(
                f"the kernels take bfloat16, float16 and float32, got {dtype}; cast query, key "
                "and value"
            )
        if max(sizes) > MAX_HEAD_SIZE:
            raise UnsupportedError(f"head sizes can be at most {MAX_HEAD_SIZE}, got {max(sizes)}")
        if max(sizes) * split.count(dtype) > MAX_HEAD_SIZE:
            raise UnsupportedError(
                f"shared memory holds float32 head sizes up to {MAX_HEAD_SIZE // 2}, got "
                f"{max(sizes)}; cast query, key and value, or give the layer dtype=jnp.bfloat16"
            )
        if problem.key.dtype != dtype and not self.gpu.converts_float8:
            raise UnsupportedError(
                f"float8 keys and values need sm89 or later, got {self.gpu.arch}; keep the cache "
                f"in {dtype}"
            )
        if problem.page_table is not None and problem.key.shape[1] % PAGE_MULTIPLE:
            raise UnsupportedError(
                f"the page size must be a multiple of {PAGE_MULTIPLE}, got {problem.key.shape[1]}"
            )
        for name, x in ("query", problem.query), ("key", problem.key):
            if x.shape[0] * round_up(x.shape[1], 2 * ROWS) > _MAX_INDEX:
                raise UnsupportedError(
                    f"{name} can have at most {_MAX_INDEX} tokens in all, got shape {x.shape}; "
                    "split the batch"
                )
        pairs = (1, 1) if problem.scoring.bias is None else problem.scoring.bias.shape[2:]
        if min(pairs) > 1 and max(pairs) > _MAX_BIAS_LENGTH:
            raise UnsupportedError(
                f"a bias over both queries and keys can have at most {_MAX_BIAS_LENGTH} of either, "
                f"got {pairs}"
            )
        shapes = self.forward_kernel(problem).shapes
        padded = shapes.key_features, shapes.value_features
        if problem.page_table is not None and padded != sizes:
            _checks.warn(
                f"The kernels copy all pages on each call, to pad head sizes {sizes} to {padded}. "
                'Allocate the pages and the query padded with zeros, or take implementation="xla".'
            )
        if self.backward_tiles is not None:
            self.backward_kernels(problem)

    def grid(self, problem: Problem) -> Grid:
        """The forward pass's tiles."""
        return problem.grid(*self.forward_kernel(problem).tiles[:2])

    def forward(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        kernel = self.forward_kernel(problem)
        output, lse = decode.run(kernel, problem) if decode.suits(problem) else kernel(problem)
        return output, lse

    def backward(self, problem: Problem, cotangent: Cotangent, wanted: frozenset[str]) -> Gradients:
        keys, queries = self.backward_kernels(problem)
        return backward.run(keys, queries, problem, cotangent, wanted, self.reproducible)

    def forward_kernel(self, problem: Problem) -> Forward:
        # A swizzled row has at least 32 bytes.
        page_size = None if problem.page_table is None else problem.key.shape[1]
        row_bytes = 32 * tokens.column_tiles(self.gpu, page_size)
        shapes = _shapes(problem, row_bytes // min(problem.key.dtype.itemsize, 2))
        # XLA would split a whole float32 cache or pool, of which a step reads only a part.
        reads_a_cache = decode.suits(problem) or page_size is not None
        converts = shapes.stored_dtype != shapes.dtype or (shapes.parts == 2 and reads_a_cache)
        shapes = shapes._replace(page_size=page_size, converts=converts)
        # A warpgroup converts tiles for itself, so it works alone then too.
        alone = decode.suits(problem) or converts
        given = self.forward_tiles
        if given is not None:
            paired = self.gpu.family == "wgmma" and given[0] > ROWS and not alone
            _require("forward_tiles", given, (64, 128), (32, 64, 128, 256), 2 if paired else 1)
            given = (ROWS, *given[1:]) if alone else given
        return self._fitting(Forward, "decode" if alone else "forward", shapes, given)

    def backward_kernels(self, problem: Problem) -> tuple[BackwardKeys, BackwardQueries | None]:
        is_wgmma = self.gpu.family == "wgmma"
        if self.backward_tiles is not None:
            queries = (64, 128) if is_wgmma else (32, 64, 128)
            _require("backward_tiles", self.backward_tiles, queries, (64, 128), 1)
        make = functools.partial(BackwardKeys, fused=is_wgmma and not self.reproducible)
        shapes = _shapes(problem, _BACKWARD_FEATURES)
        keys = self._fitting(make, "backward", shapes, self.backward_tiles)
        if keys.fused:
            return keys, None
        return keys, self._fitting(BackwardQueries, "backward_dq", shapes, None)

    def _fitting(
        self,
        make: Callable[[Gpu, Shapes, Tiles], Any],
        name: tiles.Pass,
        shapes: Shapes,
        given: tuple[int, int, int] | None,
    ) -> Any:
        """The kernel with the first tiles whose real allocation fits the card."""
        size = max(shapes.key_features, shapes.value_features)
        options = tiles.candidates(tiles.group_of(self.gpu), name, size * shapes.parts)
        for option in [Tiles(*given)] if given else options:
            kernel = make(self.gpu, shapes, option)
            needed = launch.shared_bytes(kernel.scratch())
            if needed <= self.gpu.shared_bytes:
                return kernel
        raise UnsupportedError(
            f"the {name} kernel with {option} needs {needed} bytes of shared memory at head size "
            f"{size}, and {self.gpu.arch} has {self.gpu.shared_bytes}; take smaller tiles or "
            "fewer stages"
        )


def _shapes(problem: Problem, multiple: int) -> Shapes:
    sizes = (round_up(x.shape[3], multiple) for x in (problem.key, problem.value))
    return Shapes(problem.query.dtype, problem.key.dtype, next(sizes), next(sizes))


def _require(
    name: str,
    given: tuple[int, int, int],
    queries: tuple[int, ...],
    keys: tuple[int, ...],
    stages: int,
) -> None:
    if given[0] not in queries or given[1] not in keys or not stages <= given[2] <= _MAX_STAGES:
        raise UnsupportedError(
            f"{name} must have queries in {queries}, keys in {keys} and {stages} to {_MAX_STAGES} "
            f"stages, got {given}"
        )
