from types import SimpleNamespace

import pytest

from fl_crypt.runs import commit_timer


@pytest.mark.parametrize(("commit_seconds", "interval_seconds"), [(0.02, 1), (5, 30)])
def test_interval_is_proportional_and_bounded(monkeypatch, commit_seconds, interval_seconds):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(commit_timer, "time", clock)
    timer = commit_timer.CommitTimer()
    assert timer.is_commit_due()

    with timer.measure_commit():
        clock.seconds += commit_seconds
    clock.seconds += 0.99 * interval_seconds
    assert not timer.is_commit_due()
    clock.seconds += 0.02 * interval_seconds
    assert timer.is_commit_due()
