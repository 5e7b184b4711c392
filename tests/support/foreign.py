"""Arrays of an unknown library, which have nothing but an exchange protocol."""


class InterfaceOnly:
    """`changes` replace entries of the array's `__cuda_array_interface__`."""

    def __init__(self, array, **changes):
        self.dtype, self._array = array.dtype, array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class BothProtocols(InterfaceOnly, DLPackOnly):
    def __init__(self, array, **changes):
        InterfaceOnly.__init__(self, array, **changes)
        DLPackOnly.__init__(self, array)
