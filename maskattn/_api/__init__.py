"""The public functions. Each checks its arguments once, chooses a backend, and runs it."""
