"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def run_examples(page):
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(example, names)
    return names


def test_the_readme_example_approximates_the_dense_product():
    names = run_examples("README.md")
    exact = names["x"].astype(np.float64) @ names["weight"].astype(np.float64).T
    # A step is amax / 7.5, about 0.37 for 128 normal values, so the error is about 0.37 / sqrt(12) = 11%.
    assert 0.08 < np.linalg.norm(names["y"] - exact) / np.linalg.norm(exact) < 0.14


def test_the_api_example_rotates_q_and_k_in_place():
    qkv = run_examples("docs/api.md")["qkv"]
    np.testing.assert_allclose(qkv[0, :40, 0], np.cos(100) - np.sin(100), atol=1e-3)
    assert (qkv[:, 40:] == 1).all()


def test_the_checkpoint_example_reads_back_what_it_saved():
    names = run_examples("docs/checkpoints.md")
    assert names["names"] == ["fc.weight", "fc.bias"]
    np.testing.assert_array_equal(names["values"], np.ones((4, 64), np.float32), strict=True)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
