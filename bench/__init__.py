"""Benchmarks and checks of the kernels. Not a public API: use the `cuquant` command and the Makefile."""
