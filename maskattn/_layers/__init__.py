"""The NNX and Linen layers. `core.py` has the steps of a call, which both run."""
