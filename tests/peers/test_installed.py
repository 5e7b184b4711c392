"""A peer that is missing, or has drifted from its pin, is a failure here and never a skip."""

import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

PINS = [
    line.split("==")
    for listing in sorted(Path(__file__).parent.glob("requirements*.txt"))
    for line in listing.read_text().splitlines()
    if "==" in line
]


@pytest.mark.parametrize(("package", "pin"), PINS)
def test_the_pinned_version_is_installed(package, pin):
    assert version(package).partition("+")[0] == pin


def test_llama_cpp_is_installed():
    assert shutil.which("llama-simple"), "install llama.cpp, or micromamba so that `make test-peers` can"
