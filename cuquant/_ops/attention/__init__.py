"""Attention and its cache: validate, then run NumPy or plan the launches."""
