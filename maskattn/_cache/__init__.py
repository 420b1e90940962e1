"""The dense key/value cache. `kv_cache` holds its state, and `view` says what a step sees of it."""

from maskattn._cache.kv_cache import KVCache

__all__ = ["KVCache"]
