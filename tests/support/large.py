"""Arrays past 2^31 values that are zero but for their ends, and running only the blocks that reach those."""

import contextlib


def ending_in(device, values, length):
    array = device.zeros((length, *values.shape[1:]), values.dtype)
    device.write(array[-len(values) :], values)
    return array


@contextlib.contextmanager
def only_last_blocks(device, count):
    """A real GPU runs them all, and afterwards gets its memory back from CuPy's pool."""
    with device.only_blocks(range(-count, 0)):
        yield
    if device.is_real:
        device.cupy.get_default_memory_pool().free_all_blocks()
