import threading

import numpy as np
import pytest

from cuquant._runtime import threads
from cuquant._runtime.threads import for_each


@pytest.fixture(autouse=True)
def _three_cpus(monkeypatch):
    monkeypatch.setattr(threads, "usable_cpus", lambda: 3)


def on_every_thread(function):
    """Each of the three threads takes two items, because no item ends until three have begun."""
    barrier = threading.Barrier(3, timeout=30)
    for_each(lambda item: (barrier.wait(), function(item)), range(6))


def threads_used(count):
    used = set()
    for_each(lambda _: used.add(threading.current_thread()), range(count))
    return used


def test_every_item_runs_once_and_no_thread_remains():
    seen, before = [], threading.enumerate()
    on_every_thread(lambda item: seen.append((item, threading.current_thread())))
    assert sorted(item for item, _ in seen) == list(range(6))
    assert len({thread for _, thread in seen}) == 3
    assert threading.enumerate() == before


def test_little_work_and_nested_work_start_no_thread(monkeypatch):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
    assert threads_used(3) == {threading.current_thread()}
    assert not started
    on_every_thread(lambda _: threads_used(100))
    assert len(started) == 2


def test_the_work_is_done_when_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    seen = []
    for_each(seen.append, range(20))
    assert seen == list(range(20))


def test_threads_have_the_callers_errstate():
    seen = []
    with np.errstate(over="raise", divide="ignore"):
        expected = np.geterr()
        on_every_thread(lambda _: seen.append(np.geterr()))
    assert seen == [expected] * 6


def test_the_earliest_failure_is_raised_and_stops_the_rest():
    seen = []

    def fail(item):
        seen.append(item)
        raise KeyError(item)

    with pytest.raises(KeyError, match="0"):
        on_every_thread(fail)
    assert sorted(seen) == [0, 1, 2]
