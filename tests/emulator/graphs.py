"""A stream capture: the work queued meanwhile, which runs only at a replay."""

from __future__ import annotations

from collections.abc import Callable

from tests.emulator.errors import CaptureError
from tests.emulator.memory import Allocation


class Graph:
    """Like a real one, it holds bare addresses: only what was allocated during the capture is kept alive."""

    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] = []
        self.pool: list[Allocation] = []
        self.fault: CaptureError | None = None

    def refuse(self, what: str) -> CaptureError:
        """As in CUDA, the capture is lost even if the error is caught."""
        self.fault = CaptureError(f"{what} is not allowed while a stream is being captured")
        return self.fault
