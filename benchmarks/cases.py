"""The shapes and masks that are measured, and the check that comes before any timing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import maskattn
from benchmarks import peers
from maskattn import masks

OURS = "maskattn"
FEATURES = 2048  # Heads times head size.
TOKENS = 16384  # Batch times length.
HEAD_SIZES = 64, 128, 256
_DOCUMENTS = 8
_BLOCKS = 8  # Along each side of a block-sparse mask.


class WrongResultError(Exception):
    """An implementation disagrees with the reference."""


def _documents(length: int) -> np.ndarray:
    return np.arange(length, dtype=np.int32)[None] * _DOCUMENTS // length


def _block_sparse(length: int) -> jax.Array:
    """A quarter of the blocks: the diagonal, and one more in each row."""
    block = jnp.arange(length) * _BLOCKS // length
    return (block[:, None] == block) | ((3 * block[:, None] + 1) % _BLOCKS == block)


def _left_padding(length: int) -> masks.Mask:
    real = np.arange(length)[None] >= length * 3 // 10
    return masks.causal() & masks.padding(query=real, key=real)


MASKS: dict[str, Callable[[int], masks.Mask | None]] = {
    "no mask": lambda _: None,
    "causal": lambda _: masks.causal(),
    "window": lambda length: masks.window(left=length // 8, right=0),
    "documents": lambda length: masks.segments(_documents(length)),
    "block-sparse": lambda length: masks.dense(_block_sparse(length)),
    "dense documents": lambda length: masks.dense(_documents(length) == _documents(length).T),
    "chunked": lambda length: masks.causal() & masks.chunked(length * 3 // 10),
    "prefix-LM": lambda length: masks.causal() | masks.prefix(length * 3 // 10),
    "left padding": _left_padding,
    "key padding": lambda length: masks.padding(key=np.arange(length)[None] < length * 7 // 10),
}

# Masks that differ from one sequence to the next. Both are causal.
UNEVEN_DOCUMENTS, RAGGED_PADDING = "uneven documents", "ragged padding"


def lognormal_documents(batch: int, length: int, mean: float, seed: int = 0) -> np.ndarray:
    """`[batch, length]` ids of packed documents whose lengths are lognormal with sigma 1."""
    sizes = np.random.default_rng(seed).lognormal(np.log(mean) - 0.5, 1, (batch, length))
    ends = np.maximum(sizes, 16).astype(np.int64).cumsum(-1)
    return np.stack([np.searchsorted(x, np.arange(length), "right") for x in ends]).astype(np.int32)


def ragged_lengths(batch: int, length: int, seed: int = 0) -> np.ndarray:
    """`[batch]` lengths, uniform between a tenth of `length` and all of it."""
    shares = np.random.default_rng(seed).uniform(0.1, 1, batch)
    return np.ceil(shares * length).astype(np.int32)


def ours(implementation: Any, **options: Any) -> peers.JaxPeer:
    """This library as a peer. Where the others take a `Masking`, it takes `Case.mask()`."""
    return peers.JaxPeer(OURS, functools.partial(_attend, implementation, **options))


def _attend(
    implementation: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any
) -> jax.Array:
    return maskattn.dot_product_attention(
        query, key, value, mask=mask, implementation=implementation, **options
    )


@dataclasses.dataclass(frozen=True)
class Case:
    """Self-attention over `[batch, length, heads, head_size]`, under the mask `family`.

    That is one of `MASKS`, `UNEVEN_DOCUMENTS` or `RAGGED_PADDING`.
    """

    family: str
    shape: tuple[int, int, int, int]
    dtype: str = "bfloat16"
    model: str = ""
    group: int = 1  # GQA: query heads per KV head.
    dropout_rate: float = 0.0
    documents: int = _DOCUMENTS  # How many uneven documents of the mean length fill a sequence.
    seed: int = 0  # Of uneven documents and ragged padding.

    @staticmethod
    def standard(family: str, length: int = 8192, head_size: int = 128) -> Case:
        return Case(family, (TOKENS // length, length, FEATURES // head_size, head_size))

    def __str__(self) -> str:
        parts = self.model, self.family, " x ".join(map(str, self.shape)), self.dtype
        return ", ".join(filter(None, parts))

    @property
    def length(self) -> int:
        return self.shape[1]

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))

    def abstract_inputs(self) -> list[jax.ShapeDtypeStruct]:
        return jax.eval_shape(self.arrays)[:3] if self.group > 1 else [self.abstract()] * 3

    def arrays(self) -> list[jax.Array]:
        """Query, key, value, and a cotangent that is 0 in fully masked rows."""
        query, key, value, cotangent = normal(4, self.shape, self.dtype)
        inputs = query, key[:, :, :: self.group], value[:, :, :: self.group]
        return [*inputs, jnp.where(self._visible().any(-1)[..., None, None], cotangent, 0)]

    def mask(self) -> Any:
        batch, length = self.shape[:2]
        if self.family == UNEVEN_DOCUMENTS:
            ids = lognormal_documents(batch, length, length / self.documents, self.seed)
            return masks.causal() & masks.segments(ids)
        if self.family == RAGGED_PADDING:
            lengths = ragged_lengths(batch, length, self.seed)
            return masks.causal() & masks.lengths(query=lengths, key=lengths)
        return MASKS[self.family](length)

    def masking(self) -> peers.Masking:
        """The mask in the cheapest form that the peers take."""
        match self.family:
            case "no mask" | "causal":
                return peers.Masking(causal=self.family == "causal")
            case "window":
                return peers.Masking(window=(self.length // 8, 0))
        if self.family == RAGGED_PADDING:
            lengths = jnp.asarray(ragged_lengths(*self.shape[:2], self.seed))
            return peers.Masking(causal=True, lengths=lengths)
        return peers.Masking(dense=self._visible()[:, None])

    def visible(self) -> jax.Array:
        """Boolean `[T, S]` of the last batch entry, which is the one that `Expected` checks."""
        return self._visible()[-1]

    def _visible(self) -> jax.Array:
        """Boolean `[B or 1, T, S]`, which all heads share."""
        size, batch = (self.length,) * 2, 1 if self.family in MASKS else self.shape[0]
        if (mask := self.mask()) is None:
            return jnp.ones((batch, *size), bool)
        return mask.to_array(*size, batch_shape=(batch,)).reshape(batch, *size)

    def forward_flops(self) -> float:
        """Of QK^T and PV, over visible pairs only. The backward pass has five such matmuls."""
        batch, _, heads, head_size = self.shape
        pairs = np.asarray(self._visible().sum((1, 2))).mean()
        return 4.0 * batch * heads * head_size * float(pairs)


def normal(count: int, shape: tuple[int, ...], dtype: str) -> list[jax.Array]:
    return [
        jax.random.normal(key, shape, dtype) for key in jax.random.split(jax.random.key(0), count)
    ]


@contextlib.contextmanager
def traced_afresh() -> Iterator[None]:
    """Keeps JAX's caches from carrying traces into or out of a block that patches the library."""
    jax.clear_caches()
    try:
        yield
    finally:
        jax.clear_caches()


class Expected:
    """What the reference gives in float32, for the last key head of the last batch entry."""

    def __init__(self, arrays: Sequence[jax.Array], visible: jax.Array) -> None:
        self._dtype, self._key_heads = arrays[0].dtype, arrays[1].shape[2]
        # The peers give anything in a fully masked row.
        self._rows = np.asarray(visible.any(1))[:, None, None]
        heads = [self._last_group(x).astype(jnp.float32) for x in arrays]
        self._call = functools.partial(_reference.lower(*heads, visible).compile(), *heads, visible)

    def _last_group(self, x: Any) -> Any:
        return x[-1:, :, -(x.shape[2] // self._key_heads) :]

    @functools.cached_property
    def _results(self) -> Any:
        """Not computed until needed, since it takes gigabytes that a process never gives back."""
        return jax.device_get(self._call())

    def check_output(self, output: Any) -> None:
        output = np.where(self._rows, np.asarray(self._last_group(output)).astype(np.float32), 0)
        require_close("output", output, self._results[0], self._dtype)

    def check_gradients(self, gradients: Sequence[Any]) -> None:
        for name, got, wanted in zip(("dQ", "dK", "dV"), gradients, self._results[1], strict=True):
            require_close(name, self._last_group(got), wanted, self._dtype)


# Untuned, since tuning would allocate the scores, and the reference is not timed.
@functools.partial(jax.jit, compiler_options={"xla_gpu_autotune_level": 0})
def _reference(query: Any, key: Any, value: Any, cotangent: Any, visible: Any) -> Any:
    with jax.default_matmul_precision("highest"):
        attend = functools.partial(_attend, "reference", mask=visible)
        output, pull_back = jax.vjp(attend, query, key, value)
        return output, pull_back(cotangent)


def require_close(name: str, got: Any, wanted: Any, dtype: Any) -> None:
    """Rounding alone gives a relative error of under 0.5% in bfloat16.

    A GPU multiplies float32 as TF32 by default, which has three bits more than bfloat16.
    """
    bound = 2e-2
    if dtype == jnp.float32:
        bound = bound / 8 if jax.default_backend() == "gpu" else 1e-4
    got, wanted = (np.asarray(x).astype(np.float64) for x in (got, wanted))
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    if not error <= bound:
        raise WrongResultError(f"its {name} is off by {error:.2g} of the reference's norm")
