"""The first-use check: a kernel is tested on the GPU before a program relies on it."""
