"""The array boundary, the launch boundary and the CuPy backend."""
