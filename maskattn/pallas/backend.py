"""The Pallas kernels as a `Backend`: checks their limits, and picks the kernels and tiles."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from maskattn._base import checks
from maskattn._base.arrays import round_up
from maskattn._base.records import TABLE, axes_of
from maskattn._math import limits
from maskattn._problem import subproblems
from maskattn._problem.backend import Gradients, VjpInputs, WantedGradients
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.problem import AttentionResults, Problem
from maskattn._problem.ranges import Range
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.kernels import backward, decode, forward, mma, tcgen05, wgmma
from maskattn.pallas.kernels.base import Kernel, KernelName, KernelShapes, Tiles, by_padded_work
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.family import MAX_HEAD_SIZE, Family
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.parts import dense_bias, launch
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import TILING_ROWS

FAMILIES: dict[str, type[Family]] = {
    "mma": mma.MmaFamily,
    "wgmma": wgmma.WgmmaFamily,
    "tcgen05": tcgen05.Tcgen05Family,
}

_PAGE_MULTIPLE = 16
_MAX_INDEX = 2**31 - 1
_MAX_BIAS_LENGTH = 2**24  # Offsets within a tile have 32 bits.
_MAX_REPRODUCIBLE_TABLE = 1024
_MIN_SWIZZLE = 32  # Bytes.
_BACKWARD_FEATURE_MULTIPLE = 32  # The narrowest feature slice is half of this.

type _BackwardKernels = tuple[DkvKernel, DqKernel | None]  # None if the dK/dV kernel also gives dQ.


@dataclasses.dataclass(frozen=True)
class PallasBackend:
    gpu: Gpu
    reproducible: bool = False
    forward_tiles: tuple[int, int, int] | None = None
    backward_tiles: tuple[int, int, int] | None = None
    persistent: bool | None = None

    def check(self, problem: Problem) -> None:
        """Raises `UnsupportedError` unless the kernels can serve a problem of these shapes."""
        dtype, sizes, source = problem.query.dtype, problem.head_sizes, problem.source
        if dtype == jnp.float64:
            raise UnsupportedError(
                f"the kernels take bfloat16, float16 and float32, got {dtype}; cast query, key "
                "and value"
            )
        if dtype == jnp.float32 and not source.is_latent and max(sizes) > MAX_HEAD_SIZE // 2:
            raise UnsupportedError(
                f"shared memory holds float32 head sizes up to {MAX_HEAD_SIZE // 2}, got "
                f"{max(sizes)}; cast query, key and value, or give the layer dtype=jnp.bfloat16"
            )
        if source.is_latent or max(sizes) > MAX_HEAD_SIZE:
            self._family.check_large_heads(problem)
        if source.key.dtype == jnp.float8_e4m3fn and not self.gpu.converts_float8:
            raise UnsupportedError(
                f"float8 keys and values need sm89 or later, got {self.gpu.arch}; keep the cache "
                f"in {dtype} or int8"
            )
        if (source.page_size or 0) % _PAGE_MULTIPLE:
            raise UnsupportedError(
                f"the page size must be a multiple of {_PAGE_MULTIPLE}, got {source.page_size}"
            )
        for name, x in ("query", problem.query), ("key", source.key):
            if math.prod(x.shape[:-3]) * round_up(x.shape[-3], 2 * ROWS) > _MAX_INDEX:
                raise UnsupportedError(
                    f"{name} can have at most {_MAX_INDEX} tokens in all, got shape {x.shape}; "
                    "split the batch"
                )
        for x, axes in zip(*map(jax.tree.leaves, (problem.scoring, axes_of(problem.scoring)))):
            if axes == TABLE and self.reproducible and x.shape[-1] > _MAX_REPRODUCIBLE_TABLE:
                raise UnsupportedError(
                    "a reproducible gradient keeps a score's table for each key, so it can have at "
                    f"most {_MAX_REPRODUCIBLE_TABLE} entries, got {x.shape[-1]}"
                )
            sides = x.shape[-2:]
            if min(sides) > 1 and max(sides) > _MAX_BIAS_LENGTH:
                raise UnsupportedError(
                    f"a bias over both queries and keys can have at most {_MAX_BIAS_LENGTH} of "
                    f"either, got {sides}"
                )
        scratch = self.forward_kernel(problem).scratch()
        if source.page_size is not None and not source.is_latent:
            pools = (source.key, scratch.key.buffer), (source.value, scratch.value.buffer)
            padded = tuple(
                GmemArray.result(self.gpu, x.shape, x.dtype, 1, b.shape[2], b).shape[-1]
                for x, b in pools
            )
            if padded != sizes:
                checks.warn(
                    f"The kernels copy all pages on each call, to pad head sizes {sizes} to "
                    f"{padded}. Allocate the pages and the query padded with zeros, or take "
                    'implementation="xla".'
                )
        if source.is_differentiable:
            self.backward_kernels(problem, WantedGradients())

    def grid(self, problem: Problem) -> TileGrid:
        """The forward pass's tiles."""
        return self.forward_kernel(problem).tiles.grid(problem)

    def forward(self, problem: Problem) -> AttentionResults:
        results = self.forward_kernel(problem)(problem)
        is_inexact = limits.is_lse_too_large(results.lse, problem.query.dtype)
        low = jnp.where(is_inexact, jnp.nan, jnp.zeros_like(results.lse))  # See `Lse`.
        return dataclasses.replace(results, lse_low=low)

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        types = wanted.types(problem, cotangent.batch)
        for axis, size in enumerate(cotangent.batch):
            # Batch entries that share K or V add to its gradient atomically, in a varying order.
            if self.reproducible and any(x.shape[axis] != size for x in (types.key, types.value)):
                return subproblems.BatchLoop(self, axis).backward(problem, cotangent, wanted)
        dkv, dq = self.backward_kernels(problem, wanted)
        return backward.run(dkv, dq, problem, cotangent, wanted, self.reproducible)

    def families(self, problem: Problem) -> tuple[str, str, str | None]:
        """The forward and backward family, and the reason if either is a fallback."""
        forward, why = self._or_fallback(lambda x: x._forward_kernel(problem))
        wanted = WantedGradients()
        (dkv, _), why_too = self._or_fallback(lambda x: x._backward_kernels(problem, wanted))
        return forward.gpu.family, dkv.gpu.family, why or why_too

    def forward_kernel(self, problem: Problem) -> ForwardKernel:
        kernel, _ = self._or_fallback(lambda x: x._forward_kernel(problem))
        return dataclasses.replace(kernel, with_max_logit=problem.with_max_logit)

    def backward_kernels(self, problem: Problem, wanted: WantedGradients) -> _BackwardKernels:
        return self._or_fallback(lambda x: x._backward_kernels(problem, wanted))[0]

    def _or_fallback[T](self, make: Callable[[Self], T]) -> tuple[T, str | None]:
        """`make` with this family, or with the GPU's fallback family and the reason for that."""
        try:
            return make(self), None
        except UnsupportedError as why:
            if self.gpu.fallback is None:
                raise
            reason = str(why)
        try:
            return make(dataclasses.replace(self, gpu=self.gpu.fallback)), reason
        except UnsupportedError as why:
            raise UnsupportedError(f"{reason}, and for mma {why}") from None

    def _forward_kernel(self, problem: Problem) -> ForwardKernel:
        family, given, source = self._family, self.forward_tiles, problem.source
        is_decode = decode.has_few_queries(problem)
        rows = problem.queries * (problem.group if is_decode else 1)
        row_bytes = _MIN_SWIZZLE * forward.min_strips(self.gpu, source.page_size)
        shapes = self._shapes(problem, rows, row_bytes // min(source.key.dtype.itemsize, 2))
        # XLA would split a whole float32 cache or pool into limbs, though a step reads only some.
        reads_cache = is_decode or source.page_size is not None
        converts = source.key.dtype != shapes.dtype or (shapes.limbs == 2 and reads_cache)
        shapes = shapes._replace(
            page_size=source.page_size, converts_kv=converts, is_latent=source.is_latent
        )
        if not is_decode and not converts:  # Only a single warpgroup can convert K and V.
            make = functools.partial(family.forward_kernel, small=False)
            return self._fit(make, "forward", shapes, given, (problem.queries, problem.keys))
        # From here on, tiles must not depend on the key length: in paged KV it varies by batch.
        if is_decode:
            decoder = self._fit(family.decode_kernel, "decode", shapes, given)
            decoder = dataclasses.replace(decoder, reproducible=self.reproducible)
            if decoder.is_worthwhile(problem):
                return family.tune_decode(decoder, problem, keep_tiles=bool(given))
        make = functools.partial(family.forward_kernel, small=True)
        kernel = self._fit(make, "decode", shapes, given)
        if is_decode and not given and problem.keys <= kernel.tiles.keys:
            # One tile of keys needs one stage, which leaves SMEM for more resident thread blocks.
            return dataclasses.replace(kernel, tiles=kernel.tiles._replace(stages=1))
        return kernel

    def _backward_kernels(self, problem: Problem, wanted: WantedGradients) -> _BackwardKernels:
        fused = not (self.reproducible or backward.by_query(problem, wanted))
        shapes = self._shapes(problem, problem.queries, _BACKWARD_FEATURE_MULTIPLE)
        make = functools.partial(self._family.dkv_kernel, fused=fused)
        lengths = problem.queries, problem.keys
        dkv = self._fit(make, "backward", shapes, self.backward_tiles, lengths)
        return dkv, None if dkv.fused else self._fit(self._family.dq_kernel, "backward_dq", shapes)

    @property
    def _family(self) -> Family:
        return FAMILIES[self.gpu.family](self.gpu)

    def _shapes(self, problem: Problem, queries: int, feature_multiple: int) -> KernelShapes:
        multiple = max(feature_multiple, self._family.feature_multiple(problem))
        key_features, value_features = (round_up(n, multiple) for n in problem.head_sizes)
        pads_features = (key_features, value_features) != problem.head_sizes
        clips = lambda length: self.gpu.has_tma and (pads_features or length % TILING_ROWS != 0)
        dtypes = problem.query.dtype, problem.source.key.dtype
        shapes = KernelShapes(
            *dtypes, key_features, value_features, clips(queries), clips(problem.keys)
        )
        scoring, is_range = problem.scoring, isinstance(problem.pattern, Range | None)
        is_plain = is_range and scoring.dropout is None and not scoring.terms and shapes.limbs == 1
        return shapes._replace(biases=dense_bias.find(problem), is_plain=is_plain)

    def _fit[K: Kernel](
        self,
        make: Callable[[KernelShapes, Tiles], K],
        name: KernelName,
        shapes: KernelShapes,
        given: tuple[int, int, int] | None = None,
        lengths: tuple[int, int] | None = None,
    ) -> K:
        """The kernel with the `given` tiles, or the first in the family's table that fit SMEM.

        Tiles that would pad the `lengths` of queries and keys by much are tried last.
        """
        self._family.check_shapes(name, shapes)
        options = [Tiles(*given)] if given else self._family.tile_options(name, shapes)
        for option in by_padded_work(options, *lengths) if lengths else options:
            kernel = make(shapes, option)
            if kernel.persistent is None:
                kernel = dataclasses.replace(kernel, persistent=self.persistent)
            for stages in (2, 1, 0) if shapes.biases and kernel.streams_bias else (0,):
                kernel = dataclasses.replace(kernel, bias_stages=stages)
                if (needed := launch.shared_bytes(kernel.scratch())) <= self.gpu.smem_bytes:
                    return kernel
        raise UnsupportedError(
            f"the {name} kernel with {option} needs {needed} bytes of shared memory at head size "
            f"{max(shapes.features)}, and {self.gpu.arch} has {self.gpu.smem_bytes}; use smaller "
            "tiles or fewer stages"
        )
