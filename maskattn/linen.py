"""Linen's three attention layers, on maskattn's attention.

The class names are Linen's, because a module's class names its scope in a checkpoint.
"""

from maskattn._layers.linen import MultiHeadAttention, MultiHeadDotProductAttention, SelfAttention

__all__ = ["MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention"]
