"""The examples that set a peer's call beside ours."""

import numpy as np
import pytest

from tests.support.pages import examples

EXAMPLES = examples("docs/migrating.md")


@pytest.mark.parametrize("index", range(3))
def test_both_calls_give_the_same_values(index):
    assert len(EXAMPLES) == 3
    names = {}
    exec(EXAMPLES[index], names)
    theirs, ours = np.asarray(names["theirs"]), np.asarray(names["ours"])
    assert np.abs(theirs).max() > 1
    np.testing.assert_array_equal(ours, theirs, strict=True)
