"""Flash attention for JAX and Flax that is exact under every mask."""

import importlib as _importlib
import typing as _typing

from maskattn import masks, scores
from maskattn._api.attention import dot_product_attention
from maskattn._api.autotune import autotune
from maskattn._api.explain import explain
from maskattn._api.merge import merge_attention
from maskattn._api.options import Stats
from maskattn._api.ring import ring_attention
from maskattn._api.weights import attention_weights
from maskattn._api.zigzag import unzigzag, zigzag
from maskattn._cache.paged import append_to_pages, paged_attention
from maskattn._config import Pallas
from maskattn._layers.rotary import rotary
from maskattn._transforms.autodiff import RESIDUAL_NAME

__all__ = [
    "RESIDUAL_NAME",
    "KVCache",
    "MultiHeadAttention",
    "Pallas",
    "Stats",
    "append_to_pages",
    "attention_weights",
    "autotune",
    "dot_product_attention",
    "explain",
    "flax_attention_fn",
    "linen",
    "masks",
    "merge_attention",
    "paged_attention",
    "ring_attention",
    "rotary",
    "scores",
    "unzigzag",
    "zigzag",
]

# These names need Flax, so they are imported on first use.
_NEEDS_FLAX = {
    "KVCache": "maskattn._cache.kv_cache",
    "MultiHeadAttention": "maskattn._layers.nnx",
    "flax_attention_fn": "maskattn._layers.attention_fn",
    "linen": "maskattn.linen",
}

if _typing.TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept any misspelt name.
    from maskattn import linen
    from maskattn._cache.kv_cache import KVCache
    from maskattn._layers.attention_fn import flax_attention_fn
    from maskattn._layers.nnx import MultiHeadAttention
else:

    def __getattr__(name: str) -> object:
        if name not in _NEEDS_FLAX:
            raise AttributeError(f"module 'maskattn' has no attribute {name!r}")
        module = _importlib.import_module(_NEEDS_FLAX[name])
        globals()[name] = module if name == "linen" else getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
