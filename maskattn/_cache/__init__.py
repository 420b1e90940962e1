"""Dense, rolling and paged caches. Only `kv_cache` imports Flax, for `flax.serialization`."""
