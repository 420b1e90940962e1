"""Test cases for the self-check and the first-use check, which run in child processes."""
