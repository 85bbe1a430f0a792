"""Staying fast on a CPU that other programs use too."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

PERIOD = 0.5  # seconds between looks
CROWDED = 0.1  # the share of that for which our threads, together, waited for a core


def waited() -> float:
    """The seconds that this process's threads have been ready to run without a core, on Linux."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # a thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9


@contextmanager
def not_spinning() -> Iterator[None]:
    """Make OpenMP's threads sleep between operations, and not spin for the next one.

    GNU OpenMP reads its policy only once, but it stops spinning while it has more threads than
    there are cores. So keep idle teams. Fewer working threads would change a run's last bits.
    """
    over = threading.Event()

    def idle_team() -> None:
        torch.ones(2**17)  # large enough to be filled in parallel
        over.wait()

    teams = -(-(os.cpu_count() or 1) // max(1, torch.get_num_threads() - 1))
    for _ in range(teams):
        threading.Thread(target=idle_team, daemon=True).start()
    try:
        yield
    finally:
        over.set()


@contextmanager
def sharing_cores(device: str, fast: bool = True) -> Iterator[None]:
    """Spinning is a fifth faster on an idle machine, and half as fast beside one busy program."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if device != "cpu" or not fast or chosen or torch.get_num_threads() == 1:
        yield
        return
    over = threading.Event()

    def watch() -> None:
        before, yielding = waited(), False
        with ExitStack() as stack:
            while not over.wait(PERIOD):
                now = waited()
                crowded, before = now - before > CROWDED * PERIOD, now
                if crowded and not yielding:
                    stack.enter_context(not_spinning())
                elif not crowded:
                    stack.close()
                yielding = crowded

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
