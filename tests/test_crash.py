"""A short crash drill. `benchmarks/crash.py` has the long one."""

import pytest

from benchmarks.crash import drill


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_kills_lose_nothing(tmp_path, ranks):
    assert drill(tmp_path, 5, ranks, epochs=4)["kills"] == 5
