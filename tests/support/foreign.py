"""Arrays of an unknown library, each with a single way in."""


class InterfaceOnly:
    """`changes` replace entries of the array's `__cuda_array_interface__`."""

    def __init__(self, array, **changes):
        self.dtype, self._array = array.dtype, array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
