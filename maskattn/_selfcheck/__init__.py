"""The cases of the self-check, and the processes that they and the benchmarks run in."""
