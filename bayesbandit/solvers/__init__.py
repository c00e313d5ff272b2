"""Optimisation over the simplex: VBOS, with or without constraints, and matrix games."""
