"""The backend for real devices. It is the only code that needs a GPU to run, so it decides nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuquant._runtime import installation
from cuquant._runtime.backend import DeviceInfo, Gemm, Geometry, Memory
from cuquant._runtime.cublas import Cublas
from cuquant._runtime.driver_launch import EarlyLauncher


class _Stream(NamedTuple):
    ptr: int  # all that a CuPy launch reads of its stream


@dataclass
class _Function:
    kernel: Any  # a cupy.cuda.Function
    early_launcher: EarlyLauncher | None = None


class CupyBackend:
    def __init__(self) -> None:
        self._cupy = installation.usable_cupy()
        self._runtime = self._cupy.cuda.runtime
        self._infos: dict[int, DeviceInfo] = {}
        self._cublas: dict[int, Cublas | None] = {}

    def device_count(self) -> int:
        return int(self._runtime.getDeviceCount())

    def current_device(self) -> int:
        return int(self._runtime.getDevice())

    def use_device(self, device: int) -> None:
        self._runtime.setDevice(device)

    def device_info(self, device: int) -> DeviceInfo:
        if device not in self._infos:
            properties = self._runtime.getDeviceProperties(device)
            info = DeviceInfo(
                name=properties["name"].decode(),
                arch=10 * properties["major"] + properties["minor"],
                sm_count=properties["multiProcessorCount"],
                max_shared_bytes=properties["sharedMemPerBlockOptin"],
                l2_bytes=properties["l2CacheSize"],
            )
            if info.arch < installation.MINIMUM_ARCH:
                raise installation.CudaUnavailableError(
                    f"{info.name} is sm_{info.arch}", "use a Turing card (sm_75) or later, or host arrays"
                )
            self._infos[device] = info
        return self._infos[device]

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def order_streams(self, first: int, then: int, device: int) -> None:
        with self._cupy.cuda.Device(device):
            event = self._cupy.cuda.Event(disable_timing=True)
            self._runtime.eventRecord(event.ptr, first)
            self._runtime.streamWaitEvent(then, event.ptr)

    def compile(self, source: str, entry: str, options: tuple[str, ...], device: int) -> _Function:
        with self._cupy.cuda.Device(device):
            try:
                kernel = self._cupy.RawModule(code=source, options=options).get_function(entry)
            except RuntimeError as error:
                if "CUDA headers" in str(error):
                    raise installation.missing_headers_error() from error
                raise
            kernel.max_dynamic_shared_size_bytes = self.device_info(device).max_shared_bytes - kernel.shared_size_bytes
            return _Function(kernel.kernel)

    def launch(
        self, function: _Function, geometry: Geometry, arguments: Sequence[np.generic], device: int, stream: int
    ) -> None:
        previous = self._runtime.getDevice()
        self._runtime.setDevice(device)  # even if it is current: a new thread has no context until then
        try:
            if geometry.early_start:
                if function.early_launcher is None:
                    function.early_launcher = EarlyLauncher(function.kernel.ptr, arguments)
                function.early_launcher(geometry, arguments, stream)
            else:
                grid, block = (geometry.blocks,), (geometry.threads,)
                function.kernel(grid, block, arguments, shared_mem=geometry.shared_bytes, stream=_Stream(stream))
        finally:
            if previous != device:
                self._runtime.setDevice(previous)

    def has_gemm(self, device: int) -> bool:
        if device not in self._cublas:
            with self._cupy.cuda.Device(device):
                self._cublas.setdefault(device, Cublas.open())
        return self._cublas[device] is not None

    def gemm(self, gemm: Gemm, stream: int) -> None:
        cublas = self._cublas[gemm.out.device]
        assert cublas is not None
        with self._cupy.cuda.Device(gemm.out.device):
            cublas.gemm(gemm, stream)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.empty(shape, dtype)

    def upload(self, array: NDArray[Any], device: int) -> Any:
        with self._cupy.cuda.Device(device):
            copy = self._cupy.empty(array.shape, array.dtype)
            stream = self._cupy.cuda.get_current_stream()
            copy.data.copy_from_host_async(array.ctypes.data, array.nbytes, stream)
            stream.synchronize()
        return copy

    def download(self, array: Any) -> NDArray[Any]:
        with array.device:
            return np.asarray(array.get())

    def describe(self, array: Any) -> Memory | None:
        if not isinstance(array, self._cupy.ndarray):
            return None
        return Memory(array.data.ptr, array.shape, array.strides, array.dtype, array.data.device_id)

    def from_dlpack(self, array: Any) -> Any:
        return self._cupy.from_dlpack(array)

    def device_of(self, pointer: int) -> int:
        return int(self._runtime.pointerGetAttributes(pointer).device)
