"""The kernels as a `Backend`: which of them serve a problem, and with which tiles."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from maskattn._base import checks
from maskattn._base.arrays import round_up
from maskattn._base.records import TABLE, axes_of
from maskattn._math import limits
from maskattn._problem import subproblems
from maskattn._problem.coordinates import TileGrid
from maskattn._problem.problem import (
    AttentionResults,
    Gradients,
    Problem,
    VjpInputs,
    WantedGradients,
)
from maskattn._problem.ranges import Range
from maskattn.pallas.gpu import Gpu, UnsupportedError
from maskattn.pallas.kernels import backward, decode, forward, mma, tcgen05, wgmma
from maskattn.pallas.kernels.base import Kernel, KernelName, KernelShapes, Tiles, by_padded_work
from maskattn.pallas.kernels.dkv import DkvKernel
from maskattn.pallas.kernels.dq import DqKernel
from maskattn.pallas.kernels.family import Family
from maskattn.pallas.kernels.forward import ForwardKernel
from maskattn.pallas.kernels.mma import narrow_decode
from maskattn.pallas.kernels.wgmma import paired, wide
from maskattn.pallas.parts import dense_bias, launch, limbs
from maskattn.pallas.parts.global_memory import GmemArray
from maskattn.pallas.parts.registers import ROWS
from maskattn.pallas.parts.shared_memory import TILING_ROWS

FAMILIES: dict[str, Family] = {"mma": mma, "wgmma": wgmma, "tcgen05": tcgen05}

MAX_HEAD_SIZE = 256  # On every card.
PAGE_MULTIPLE = 16
_MAX_LATENT = 576, 512  # The features of keys, and those among them that are values.
_MAX_INDEX = 2**31 - 1
_MAX_OPERAND_LENGTH = 2**24  # Offsets within a tile have 32 bits.
_MAX_REPRODUCIBLE_TABLE = 1024
_NARROWEST_SWIZZLE = 32  # Bytes.
_BACKWARD_FEATURES = 32  # Halves of it are the narrowest that the backward kernels can cut.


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
        if source.is_latent:
            self._check_latent(problem)
        elif limbs.count(dtype) > 1 and max(sizes) > MAX_HEAD_SIZE // 2:
            raise UnsupportedError(
                f"shared memory holds float32 head sizes up to {MAX_HEAD_SIZE // 2}, got "
                f"{max(sizes)}; cast query, key and value, or give the layer dtype=jnp.bfloat16"
            )
        elif max(sizes) > MAX_HEAD_SIZE:
            self._check_wide(problem)
        if source.key.dtype == jnp.float8_e4m3fn and not self.gpu.converts_float8:
            raise UnsupportedError(
                f"float8 keys and values need sm89 or later, got {self.gpu.arch}; keep the cache "
                f"in {dtype} or int8"
            )
        if (source.page_size or 0) % PAGE_MULTIPLE:
            raise UnsupportedError(
                f"the page size must be a multiple of {PAGE_MULTIPLE}, got {source.page_size}"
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
            if min(sides) > 1 and max(sides) > _MAX_OPERAND_LENGTH:
                raise UnsupportedError(
                    f"a bias over both queries and keys can have at most {_MAX_OPERAND_LENGTH} of "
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
        return problem.grid(*self.forward_kernel(problem).tiles[:2])

    def forward(self, problem: Problem) -> AttentionResults:
        results = self.forward_kernel(problem)(problem)
        is_coarse = limits.is_lse_too_large(results.lse, problem.query.dtype)
        low = jnp.where(is_coarse, jnp.nan, jnp.zeros_like(results.lse))
        return dataclasses.replace(results, lse_low=low)

    def backward(
        self, problem: Problem, cotangent: VjpInputs, wanted: WantedGradients
    ) -> Gradients:
        types = wanted.types(problem, cotangent.batch)
        for axis, size in enumerate(cotangent.batch):
            # Entries that share K or V add to its gradient atomically, in an order that varies.
            if self.reproducible and any(x.shape[axis] != size for x in (types.key, types.value)):
                return subproblems.BatchLoop(self, axis).backward(problem, cotangent, wanted)
        keys, queries = self.backward_kernels(problem, wanted)
        return backward.run(keys, queries, problem, cotangent, wanted, self.reproducible)

    def families(self, problem: Problem) -> tuple[str, str, str | None]:
        """Those of the two passes, and if either is not the card's first choice, why."""
        forward, why = self._first_served(PallasBackend._forward_kernel, problem)
        (keys, _), why_too = self._first_served(
            PallasBackend._backward_kernels, problem, WantedGradients()
        )
        return forward.gpu.family, keys.gpu.family, why or why_too

    def forward_kernel(self, problem: Problem) -> ForwardKernel:
        kernel = self._first_served(PallasBackend._forward_kernel, problem)[0]
        return dataclasses.replace(kernel, with_max_logit=problem.with_max_logit)

    def backward_kernels(
        self, problem: Problem, wanted: WantedGradients
    ) -> tuple[DkvKernel, DqKernel | None]:
        return self._first_served(PallasBackend._backward_kernels, problem, wanted)[0]

    def _first_served[T, *Ts](
        self, make: Callable[[PallasBackend, *Ts], T], *args: *Ts
    ) -> tuple[T, str | None]:
        try:
            return make(self, *args), None
        except UnsupportedError as why:
            if self.gpu.fallback is None:
                raise
            reason = str(why)
        try:
            return make(dataclasses.replace(self, gpu=self.gpu.fallback), *args), reason
        except UnsupportedError as why:
            raise UnsupportedError(f"{reason}, and for mma {why}") from None

    def _forward_kernel(self, problem: Problem) -> ForwardKernel:
        page_size, stored = problem.source.page_size, problem.source.key.dtype
        row_bytes = _NARROWEST_SWIZZLE * forward.column_tiles(self.gpu, page_size)
        is_decoding = decode.suits(problem)
        rows = problem.queries * (problem.group if is_decoding else 1)
        shapes = self._shapes(problem, rows, row_bytes // min(stored.itemsize, 2))
        # XLA would split a whole float32 cache or pool, of which a step reads only a part.
        reads_a_cache = is_decoding or page_size is not None
        converts = stored != shapes.dtype or (shapes.limbs == 2 and reads_a_cache)
        shapes = shapes._replace(page_size=page_size, converts_kv=converts)
        if problem.source.is_latent:
            tiles = self.forward_tiles or wgmma.LATENT_TILES
            kernel = self._fitting(wgmma.latent, "decode", shapes, tiles)
            return dataclasses.replace(kernel, reproducible=self.reproducible)
        alone = is_decoding or converts  # A warpgroup converts tiles for itself.
        make = functools.partial(self._family.forward, alone=alone)
        # A step's tiles may not follow its keys, since a page table's width depends on the batch.
        name, lengths = ("decode", None) if alone else ("forward", (problem.queries, problem.keys))
        plain = self._fitting(make, name, shapes, self.forward_tiles, lengths)  # type: ignore[arg-type]
        if not is_decoding:
            return plain
        is_wide = isinstance(plain, wide.WideForwardKernel)
        kind = wide.WideDecodeKernel if is_wide else decode.DecodeKernel
        decoding = kind(**vars(plain), reproducible=self.reproducible)
        if not decoding.is_worthwhile(problem):
            if self.forward_tiles or problem.keys > plain.tiles.keys:
                return plain
            # One tile of keys needs one stage, which leaves SMEM for more resident blocks.
            return dataclasses.replace(plain, tiles=plain.tiles._replace(stages=1))
        if is_wide:
            return decoding
        if self.forward_tiles is None:
            decoding = paired.in_place_of(decoding, problem)
        return narrow_decode.in_place_of(decoding, rows, keeps_tiles=bool(self.forward_tiles))

    def _backward_kernels(
        self, problem: Problem, wanted: WantedGradients
    ) -> tuple[DkvKernel, DqKernel | None]:
        fused = not (self.reproducible or backward.by_query(problem, wanted))
        shapes = self._shapes(problem, problem.queries, _BACKWARD_FEATURES)
        make = functools.partial(self._family.dkv_kernel, fused=fused)
        lengths = problem.queries, problem.keys
        keys = self._fitting(make, "backward", shapes, self.backward_tiles, lengths)
        if keys.fused:
            return keys, None
        return keys, self._fitting(self._family.dq_kernel, "backward_dq", shapes, None)

    def tile_options(self, name: KernelName, head_size: int, is_plain: bool = True) -> list[Tiles]:
        entries = self._family.tile_table(self.gpu, is_plain)[name]
        return [Tiles(*tiles) for tiles in entries[min(n for n in entries if n >= head_size)]]

    def _check_wide(self, problem: Problem) -> None:
        gpu, size, stored = self.gpu, max(problem.head_sizes), problem.source.key.dtype
        if gpu.family != "wgmma":
            raise UnsupportedError(
                f"head sizes on {gpu.arch} with the family {gpu.family!r} can be at most "
                f"{MAX_HEAD_SIZE}, got {size}; only sm90's 'wgmma' takes up to {wide.MAX_HEAD_SIZE}"
            )
        if size > wide.MAX_HEAD_SIZE:
            raise UnsupportedError(
                f"head sizes on {gpu.arch} can be at most {wide.MAX_HEAD_SIZE}, got {size}"
            )
        if stored != problem.query.dtype:
            raise UnsupportedError(
                f"with {stored} keys and values, head sizes on {gpu.arch} can be at most "
                f"{MAX_HEAD_SIZE}, got {size}; keep the cache in {problem.query.dtype}"
            )

    def _check_latent(self, problem: Problem) -> None:
        dtypes, (keys, values) = (problem.query.dtype, problem.source.key.dtype), problem.head_sizes
        if self.gpu.family != "wgmma":
            raise UnsupportedError(
                f"latent attention needs sm90's own kernels, got {self.gpu.arch} with the family "
                f"{self.gpu.family!r}"
            )
        if any(dtype.itemsize != 2 for dtype in dtypes):
            raise UnsupportedError(
                f"latent attention takes bfloat16 and float16, got query {dtypes[0]} and key_pages "
                f"{dtypes[1]}"
            )
        if keys > _MAX_LATENT[0] or values > _MAX_LATENT[1] or keys % 16 or values % 32:
            raise UnsupportedError(
                f"latent attention takes a head size up to {_MAX_LATENT[0]} in steps of 16, and a "
                f"value_head_dim up to {_MAX_LATENT[1]} in steps of 32, got {keys} and {values}"
            )

    @property
    def _family(self) -> Family:
        return FAMILIES[self.gpu.family]

    def _shapes(self, problem: Problem, queries: int, multiple: int) -> KernelShapes:
        if max(problem.head_sizes) > wide.ABOVE and not problem.source.is_latent:
            multiple = wide.FEATURE_MULTIPLE
        key_features, value_features = (round_up(n, multiple) for n in problem.head_sizes)
        is_ragged = (key_features, value_features) != problem.head_sizes
        clips = lambda length: self.gpu.has_tma and (is_ragged or length % TILING_ROWS != 0)
        dtypes = problem.query.dtype, problem.source.key.dtype
        shapes = KernelShapes(
            *dtypes, key_features, value_features, clips(queries), clips(problem.keys)
        )
        scoring, is_range = problem.scoring, isinstance(problem.pattern, Range | None)
        is_plain = is_range and scoring.dropout is None and not scoring.terms and shapes.limbs == 1
        return shapes._replace(biases=dense_bias.find(problem), is_plain=is_plain)

    def _fitting[K: Kernel](
        self,
        make: Callable[[Gpu, KernelShapes, Tiles], K],
        name: KernelName,
        shapes: KernelShapes,
        given: tuple[int, int, int] | None,
        lengths: tuple[int, int] | None = None,
    ) -> K:
        """The kernel with the first tiles whose real allocation fits the card.

        Tiles that would pad the `lengths` of queries and keys by much come last.
        """
        self._family.require(name, shapes)
        size = max(shapes.features)
        options = (
            [Tiles(*given)]
            if given
            else self.tile_options(name, size * shapes.limbs, shapes.is_plain)
        )
        for option in by_padded_work(options, *lengths) if lengths else options:
            kernel = make(self.gpu, shapes, option)
            if kernel.persistent is None:
                kernel = dataclasses.replace(kernel, persistent=self.persistent)
            for stages in (2, 1, 0) if shapes.biases and kernel.streams_bias else (0,):
                kernel = dataclasses.replace(kernel, bias_stages=stages)
                if (needed := launch.shared_bytes(kernel.scratch())) <= self.gpu.smem_bytes:
                    return kernel
        raise UnsupportedError(
            f"the {name} kernel with {option} needs {needed} bytes of shared memory at head size "
            f"{size}, and {self.gpu.arch} has {self.gpu.smem_bytes}; take smaller tiles or "
            "fewer stages"
        )
