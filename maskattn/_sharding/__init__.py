"""Attention over several devices: sharded batches and heads, and the ring for sharded sequences."""
