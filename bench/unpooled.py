"""A pytest plugin that gives every CuPy array an allocation of its own.

Inside a pool's large blocks, compute-sanitizer cannot see a kernel overrun an array.
"""


def pytest_configure() -> None:
    import cupy

    cupy.cuda.set_allocator(None)
