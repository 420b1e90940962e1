"""Gives any backend derivatives of any order, a `vmap` rule and symbolic sizes."""
