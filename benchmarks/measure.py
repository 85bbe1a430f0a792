"""What the benchmarks share: fresh processes, peak memory, the machine's rate and tables."""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that no measurement inherits another's allocator settings, caches or peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


class Turns:
    """Times stretches of work. Under `in_turns`, the other processes work between two of them."""

    def __init__(self, pipe: Connection | None = None):
        self.pipe, self.start = pipe, time.perf_counter()
        self.seconds: list[float] = []

    def end_stretch(self) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        if self.pipe:
            self.pipe.send(None)
            self.pipe.recv()
        self.start = time.perf_counter()

    def median(self) -> float:
        """Of all but the first two stretches, which warm up."""
        return statistics.median(self.seconds[2:])


def _take_turns(work: Callable[..., object], pipe: Connection) -> None:
    pipe.recv()
    pipe.send(work(turns=Turns(pipe)))


def in_turns(works: Mapping[str, Callable[..., T]]) -> dict[str, T]:
    """Call each with `turns=` in a process of its own, so that a noisy machine slows all alike."""
    context, results = multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        pipes = {}
        for name, work in works.items():
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=_take_turns, args=(work, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
        while waiting := [name for name in works if name not in results]:
            for name in waiting:
                pipes[name].send(None)
                if (result := pipes[name].recv()) is not None:
                    results[name] = result
    return {name: results[name] for name in works}


def peak_megabytes() -> float:
    status = Path("/proc/self/status")  # on Linux, ru_maxrss starts at the parent's
    if found := re.search(r"VmHWM:\s*(\d+)", status.read_text() if status.exists() else ""):
        return int(found[1]) * 1024 / 1e6
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def seconds(work: Callable[[], object], repeats: int = 1, warm_ups: int = 0) -> float:
    """The median time of some work."""
    times = []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_ups:])


def matmul_rate(device: str, precision: str) -> float:
    """FLOP/s of a large square matmul at its fastest: the most that training could reach."""
    import torch  # not at the top, where it would count towards every peak

    from runtime.machine import DTYPES, tune_process

    tune_process(device)
    size = 8192 if device == "cuda" else 2048
    x = torch.randn(size, size, device=device, dtype=DTYPES[precision])
    return 2 * size**3 / min(seconds(lambda: (x @ x)[0, 0].item()) for _ in range(100))


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    cpu = name[1] if name else platform.machine()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return f"{cpu}, {cores} cores, torch {version('torch')}"


def table(*rows: Sequence[str]) -> str:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(row).rstrip() for row in cells)
