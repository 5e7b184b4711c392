"""How much memory NumPy and Python allocate."""

import contextlib
import tracemalloc

import cuquant._api  # noqa: F401  # or the library would load, and count, inside a test


@contextlib.contextmanager
def traced():
    """Gives a function that returns the peak so far, in bytes."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
