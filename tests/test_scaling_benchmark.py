"""The scaling benchmark does its work once, with made-up times."""

from itertools import cycle

import pytest
from click.testing import CliRunner

from benchmarks import scaling


@pytest.mark.parametrize(("large", "status"), [(0.011, 0), (0.1, 1)])
def test_the_ratio_is_held_to_its_target(monkeypatch, large, status):
    times = cycle([0.001, large])

    def seconds(work, rounds):
        work()
        return next(times)

    monkeypatch.setattr(scaling, "seconds", seconds)
    result = CliRunner().invoke(scaling.main, ["--scale=0.02"], catch_exceptions=False)
    assert result.exit_code == status
    assert f"| Kimi K3 | Tool call | 200 characters | 1.0 | {1000 * large:.1f} |" in result.stdout
    assert ("Granite: history takes 100.0 times" in result.stderr) == bool(status)
