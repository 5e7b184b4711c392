"""NVRTC and the disassembler, with no GPU or driver. Needs the `dev` extra."""

from __future__ import annotations

import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

# What RawModule appends to the caller's options. Flush-to-zero cannot be turned off.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


class CompileError(RuntimeError):
    """NVRTC refused the source; the message is its log."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    spill_bytes: int
    stack_bytes: int
    static_shared_bytes: int


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


def _compile(source: str, options: tuple[str, ...], get_size: Any, get_bytes: Any) -> tuple[bytes, str]:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        flags = [option.encode() for option in (*options, *CUPY_OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(log)
        return _fetch(program, get_size, get_bytes), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def nvrtc_version() -> tuple[int, int]:
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def compile_ptx(source: str, options: tuple[str, ...], arch: int) -> str:
    flags = (*options, f"-arch=compute_{arch}")
    ptx, _ = _compile(source, flags, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    return ptx.rstrip(b"\0").decode()


def compile_binary(source: str, options: tuple[str, ...], arch: int) -> Binary:
    """Compile a source that has one kernel, and read what ptxas says it uses."""
    flags = (*options, f"-arch=sm_{arch}", "--ptxas-options=-v")
    if nvrtc_version() >= (12, 9):
        flags += ("--no-cache",)  # a hit in the driver's cache would skip ptxas, and its report with it
    cubin, log = _compile(source, flags, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)

    def counts(pattern: str) -> list[int]:
        return [int(count) for count in re.findall(pattern, log)]

    return Binary(
        cubin,
        registers=max(counts(r"Used (\d+) registers")),
        spill_bytes=max(counts(r"(\d+) bytes spill")),
        stack_bytes=max(counts(r"(\d+) bytes stack frame")),
        static_shared_bytes=sum(counts(r"(\d+) bytes smem")),
    )


@functools.cache
def _nvdisasm() -> str:
    try:
        files = metadata.files("nvidia-cuda-nvdisasm") or []
    except metadata.PackageNotFoundError:
        files = []
    found = next((str(file.locate()) for file in files if file.stem == "nvdisasm"), shutil.which("nvdisasm"))
    if found is None:
        raise FileNotFoundError("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")
    return found


def disassemble(binary: Binary) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.cubin)
        return subprocess.run([_nvdisasm(), "-c", path], check=True, capture_output=True, text=True).stdout
