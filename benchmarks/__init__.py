"""Benchmarks, and the offline GPU compiler that the tests share with them."""
