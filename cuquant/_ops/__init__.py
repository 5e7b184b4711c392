"""One module per family of ops: validate, allocate, launch, with the NumPy version beside it."""
