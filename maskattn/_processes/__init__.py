"""Runs work that may crash or hang in processes of its own."""
