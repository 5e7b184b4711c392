"""How much memory NumPy and Python allocate."""

import contextlib
import tracemalloc


@contextlib.contextmanager
def traced():
    """Gives a function that returns the peak so far, in bytes."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
