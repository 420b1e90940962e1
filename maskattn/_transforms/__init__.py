"""Fits a backend to gradients, `vmap` and symbolic sizes."""
