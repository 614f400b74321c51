import os
import threading

import pytest

from qconvert.engine.threads import default_threads, in_order


def test_results_come_in_order_even_when_the_first_is_last_to_finish():
    others_done = threading.Event()

    def work(item):
        if item == 0:
            assert others_done.wait(60)
        elif item == 3:
            others_done.set()
        return item * item

    assert list(in_order(work, range(50), 3)) == [item * item for item in range(50)]


def test_threads_run_only_a_window_ahead_and_stop_with_the_caller():
    before, started = threading.active_count(), []
    results = in_order(started.append, range(10_000), 2)
    next(results)
    results.close()
    assert len(started) < 10
    assert threading.active_count() == before


def test_an_error_reaches_the_caller_after_the_results_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(in_order(lambda item: 6 // (3 - item), range(100), 4))
    assert seen == [2, 3, 6]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000\n"}, 12),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 12),
    ],
)
def test_the_default_respects_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_threads(tmp_path) == expected
