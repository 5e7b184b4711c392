import pytest

from examples import generate


@pytest.fixture
def place(device, monkeypatch):
    """The `device` argument for `generate.Decoder`. The emulator stands in for CuPy."""
    if not device.is_host and not device.is_real:
        monkeypatch.setattr(generate, "upload", device.upload)
    return "cpu" if device.is_host else "cuda"
