"""The "xla" and "reference" backends, in plain JAX, and the choice of backend by platform."""
