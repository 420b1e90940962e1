"""Attention over several devices: sharded batches and heads, and ring attention for sequences."""
