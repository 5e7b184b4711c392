"""Host work on a few threads. NumPy releases the GIL inside its loops, so slabs run side by side."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

Item = TypeVar("Item")

MOST_THREADS = 8  # beyond this they queue for the GIL, and each holds a slab's temporaries
_ITEMS_PER_THREAD = 2  # starting a thread costs about as much as a slab

_this_thread = threading.local()


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def for_each(function: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `function` on every item, in any order, under the caller's `np.errstate`.

    The threads last for one call only, so a fork inherits no pool. After a failure no further item is begun, and
    the earliest item's exception is raised, as a plain loop would.
    """
    pending = list(enumerate(items))[::-1]
    threads = min(usable_cpus(), MOST_THREADS, len(pending) // _ITEMS_PER_THREAD)
    if threads <= 1 or getattr(_this_thread, "is_working", False):
        for _, item in reversed(pending):
            function(item)
        return

    error_handling: dict[str, Any] = {**np.geterr(), "call": np.geterrcall()}
    failures: dict[int, BaseException] = {}

    def work() -> None:
        _this_thread.is_working = True
        try:
            with np.errstate(**error_handling):
                while True:
                    try:
                        index, item = pending.pop()
                    except IndexError:
                        return
                    try:
                        function(item)
                    except BaseException as error:
                        failures[index] = error
                        pending.clear()
        finally:
            _this_thread.is_working = False

    started = []
    try:
        for _ in range(threads - 1):
            thread = threading.Thread(target=work, name="cuquant")
            try:
                thread.start()
            except RuntimeError:  # the process is at its limit of threads, or is exiting
                break
            started.append(thread)
        work()
    finally:
        pending.clear()
        for thread in started:
            thread.join()
    if failures:
        raise failures[min(failures)]
