import pytest

from tests.emulator import emulated_gpu


@pytest.fixture
def hopper():
    with emulated_gpu("sm_90") as gpu:
        yield gpu
