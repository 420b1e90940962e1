"""Other implementations of attention, behind one calling convention.

Arrays are laid out as in `jax.nn.dot_product_attention`: query `[B, T, N, D]`, key and value
`[B, S, K, D]`. Every peer is called through its public API, with its default settings.

    masking = peers.Masking(causal=True)
    for peer in peers.PEERS.values():
        if reason := peer.why_not(query, key, value, masking):
            print(f"{peer.name}: {reason}")
        else:
            call = peer.forward(query, key, value, masking)  # Time `call()`, and nothing else.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Masking:
    """Which keys a query sees: the intersection of the fields that are set.

    Attributes:
      causal: Query `i` sees key `j` when `j <= i`.
      window: `(left, right)`: when `i - left <= j <= i + right`.
      documents: `[B, T]` ids of packed documents, for T = S: when the ids are equal. No peer's
        public API takes ids, so each is given the dense form.
      dense: A boolean `[B or 1, N or 1, T, S]` array.
      lengths: `[B]`: when both `i` and `j` are below the sequence's length.
    """

    causal: bool = dataclasses.field(default=False, metadata=dict(static=True))
    window: tuple[int, int] | None = dataclasses.field(default=None, metadata=dict(static=True))
    documents: jax.Array | None = None
    dense: jax.Array | None = None
    lengths: jax.Array | None = None

    def data_mask(self) -> jax.Array | None:
        """`documents` and `dense` as one four-dimensional boolean array."""
        if self.documents is None:
            return self.dense
        same = self.documents[:, None, :, None] == self.documents[:, None, None, :]
        return same if self.dense is None else same & self.dense

    def to_array(self, query_length: int, key_length: int) -> jax.Array:
        """The whole mask as a boolean `[B or 1, N or 1, T, S]` array."""
        ahead = jnp.arange(key_length) - jnp.arange(query_length)[:, None]
        visible = jnp.ones((1, 1, query_length, key_length), bool)
        if self.causal:
            visible &= ahead <= 0
        if self.window is not None:
            visible &= (-self.window[0] <= ahead) & (ahead <= self.window[1])
        if self.lengths is not None:
            later = jnp.maximum(jnp.arange(key_length), jnp.arange(query_length)[:, None])
            visible &= later < self.lengths[:, None, None, None]
        return visible if (data := self.data_mask()) is None else visible & data


class Peer(Protocol):
    """`forward` and `gradient` do any conversion at once, and return the call to be timed.

    That call waits for its result, which `np.asarray` can read in the layout of the inputs.
    """

    @property
    def name(self) -> str: ...

    def why_not(
        self, query: Any, key: Any, value: Any, masking: Masking, *, gradient: bool = False
    ) -> str | None:
        """Why the peer cannot serve the case here, or None. It reads shapes and dtypes only."""

    def forward(self, query: Any, key: Any, value: Any, masking: Masking) -> Callable[[], Any]:
        """A call that gives the output."""

    def gradient(
        self, query: Any, key: Any, value: Any, masking: Masking, cotangent: Any
    ) -> Callable[[], tuple[Any, ...]]:
        """A call that runs both passes, and gives the gradients of query, key and value."""


@dataclasses.dataclass(frozen=True)
class JaxPeer:
    """A peer written in JAX. `attend` and `both_passes` can also be compiled offline.

    Attributes:
      name: What tables call it.
      attend: `attend(query, key, value, masking)`.
      package: The optional package that it needs.
      needs_gpu: Whether the default device must be an NVIDIA GPU. A compile-only one counts.
    """

    name: str
    attend: Callable[..., jax.Array]
    package: str | None = None
    needs_gpu: bool = False

    def both_passes(
        self, query: Any, key: Any, value: Any, masking: Masking, cotangent: Any
    ) -> tuple[jax.Array, ...]:
        _, pull_back = jax.vjp(lambda *qkv: self.attend(*qkv, masking), query, key, value)
        return pull_back(cotangent)

    def why_not(
        self, query: Any, key: Any, value: Any, masking: Masking, *, gradient: bool = False
    ) -> str | None:
        if self.package and not importlib.util.find_spec(self.package):
            return f"{self.package} is not installed"
        if self.needs_gpu and "NVIDIA" not in backend.get_default_device().device_kind:
            return "it needs an NVIDIA GPU"
        try:  # The peer's own checks know its limits best.
            out = jax.eval_shape(self.attend, query, key, value, masking)
            if gradient:
                jax.eval_shape(self.both_passes, query, key, value, masking, out)
        except Exception as error:  # Of any kind: a missing cuDNN is a SystemError.
            return one_line(error)
        return None

    def forward(self, query: Any, key: Any, value: Any, masking: Masking) -> Callable[[], Any]:
        return bind(self.attend, query, key, value, masking)

    def gradient(
        self, query: Any, key: Any, value: Any, masking: Masking, cotangent: Any
    ) -> Callable[[], tuple[Any, ...]]:
        return bind(self.both_passes, query, key, value, masking, cotangent)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def bind(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Compiles `fn`, and returns a call of it that waits for the result."""
    args = jax.block_until_ready(jax.device_put(args))
    compiled = jax.jit(fn).lower(*args).compile()
    return lambda: jax.block_until_ready(compiled(*args))


def _keywords(masking: Masking) -> dict[str, Any]:
    """The masking arguments that `jax.nn` and tokamax have in common."""
    # A window with no right side is causal, and cuDNN slides a window only over a causal mask.
    causal = masking.causal or (masking.window is not None and masking.window[1] == 0)
    return dict(
        mask=masking.data_mask(),
        is_causal=causal,
        local_window_size=masking.window,
        query_seq_lengths=masking.lengths,
        key_value_seq_lengths=masking.lengths,
    )


def _jax_nn(implementation: Any, query: Any, key: Any, value: Any, masking: Masking) -> jax.Array:
    return jax.nn.dot_product_attention(
        query, key, value, implementation=implementation, **_keywords(masking)
    )


def _tokamax(query: Any, key: Any, value: Any, masking: Masking) -> jax.Array:
    import tokamax

    return tokamax.dot_product_attention(
        query, key, value, implementation="mosaic", **_keywords(masking)
    )


class TorchPeer:
    """PyTorch's `scaled_dot_product_attention` on a CPU, in its own `[B, N, T, D]` layout."""

    name = "torch"

    def why_not(
        self, query: Any, key: Any, value: Any, masking: Masking, *, gradient: bool = False
    ) -> str | None:
        if not importlib.util.find_spec("torch"):
            return "torch is not installed"
        if backend.get_default_device().platform != "cpu":
            return "it is compared on a CPU only"
        if query.dtype not in (jnp.float32, jnp.float64):
            return f"it is compared in float32 and float64 only, not {query.dtype}"
        return None

    def forward(self, query: Any, key: Any, value: Any, masking: Masking) -> Callable[[], Any]:
        attend = self._attend(query, key, masking)
        tensors = [self._tensor(x) for x in (query, key, value)]
        return lambda: attend(*tensors).transpose(1, 2)

    def gradient(
        self, query: Any, key: Any, value: Any, masking: Masking, cotangent: Any
    ) -> Callable[[], tuple[Any, ...]]:
        import torch

        attend = self._attend(query, key, masking)
        tensors = [self._tensor(x).requires_grad_() for x in (query, key, value)]
        d_out = self._tensor(cotangent)
        return lambda: tuple(
            grad.transpose(1, 2) for grad in torch.autograd.grad(attend(*tensors), tensors, d_out)
        )

    @staticmethod
    def _tensor(x: Any) -> Any:
        import torch

        return torch.from_numpy(np.asarray(x).transpose(0, 2, 1, 3).copy())

    @staticmethod
    def _attend(query: Any, key: Any, masking: Masking) -> Callable[..., Any]:
        import torch

        options: dict[str, Any] = dict(enable_gqa=query.shape[2] != key.shape[2])
        if all(x is None for x in (masking.window, masking.lengths, masking.data_mask())):
            options["is_causal"] = masking.causal
        else:  # It has no window, and takes either `is_causal` or an array.
            visible = masking.to_array(query.shape[1], key.shape[1])
            options["attn_mask"] = torch.from_numpy(np.array(visible))
        return functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)


XLA = JaxPeer("jax.nn", functools.partial(_jax_nn, "xla"))
CUDNN = JaxPeer("cudnn", functools.partial(_jax_nn, "cudnn"), needs_gpu=True)
TOKAMAX = JaxPeer("tokamax", _tokamax, package="tokamax", needs_gpu=True)
TORCH = TorchPeer()
PEERS: dict[str, Peer] = {peer.name: peer for peer in (XLA, CUDNN, TOKAMAX, TORCH)}
