"""Checks, records and array helpers, and all that depends on the version of JAX."""
