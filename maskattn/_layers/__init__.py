"""The NNX and Linen layers. All that they share is in `core.py`."""
