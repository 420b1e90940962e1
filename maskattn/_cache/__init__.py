"""Dense, rolling and paged KV caches. The paged functions do not import Flax."""
