"""What every kernel is made of: tiles in registers and memory, their pipeline, and the launch."""
