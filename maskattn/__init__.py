"""Flash attention for JAX and Flax that is exact under every mask."""

from maskattn import linen, masks
from maskattn._attention import dot_product_attention
from maskattn._cache import KVCache
from maskattn._config import Pallas
from maskattn._explain import explain
from maskattn._flash import RESIDUAL_NAME
from maskattn._layers.attention_fn import flax_attention_fn
from maskattn._layers.nnx import MultiHeadAttention
from maskattn._merge import merge_attention
from maskattn._paged import append_to_pages, paged_attention
from maskattn._sharding.order import unzigzag, zigzag
from maskattn._sharding.ring_attention import ring_attention

__all__ = [
    "RESIDUAL_NAME",
    "KVCache",
    "MultiHeadAttention",
    "Pallas",
    "append_to_pages",
    "dot_product_attention",
    "explain",
    "flax_attention_fn",
    "linen",
    "masks",
    "merge_attention",
    "paged_attention",
    "ring_attention",
    "unzigzag",
    "zigzag",
]
