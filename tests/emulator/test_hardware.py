"""The emulator against what an H200 (sm_90) did with the same kernels and inputs."""

from pathlib import Path

import pytest

from tests.emulator.probes import all_probes
from tests.emulator.replay import differences, load_recordings


@pytest.fixture(scope="module")
def recordings():
    return load_recordings(Path(__file__).parent / "fixtures" / "h200.npz")


@pytest.mark.parametrize("name", all_probes())
def test_emulator_repeats_the_h200(recordings, name):
    assert differences(name, recordings[name]) == []
