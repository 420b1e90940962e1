"""Argument checks, records, array helpers, and the code that depends on JAX's version."""
