"""The emulator against what an H200 (sm_90) did with the same kernels and inputs."""

from pathlib import Path

import pytest

from tests.emulator.replay import differences, load_recordings

RECORDINGS = load_recordings(Path(__file__).parent / "fixtures" / "h200.npz")


@pytest.mark.parametrize("name", RECORDINGS)
def test_emulator_repeats_the_h200(name):
    assert differences(name, RECORDINGS[name]) == []
