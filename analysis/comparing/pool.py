"""Runs side by side: a process for each core or GPU."""

import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import torch

import train
from analysis.comparing import worker
from common.files import cores
from common.messages import ROOT, UserError, few
from configs.settings import Settings
from model import Llama
from runtime import memory

OVERHEAD = 6 * 10**8  # bytes that a process takes before it has a model


class Task(NamedTuple):
    name: str
    checkout: Path
    request: dict[str, Any]  # as worker.py takes it
    model: type[Llama] = Llama  # Only this process can train another.


def usual_size(variants: list[Settings]) -> int:
    if (device := variants[0].device) != "cpu":
        return torch.cuda.device_count() if device == "cuda" else 1
    needs = ((s, *memory.memory_needed(s, s.model_config())) for s in variants)
    most = max(OVERHEAD + fixed + each * (s.micro_batch_size or 1) for s, fixed, each in needs)
    return max(1, min(cores(), memory.memory_size(device) // 2 // most))


class Pool:
    """Each slot starts a process for a checkout when it first needs one."""

    def __init__(self, size: int, device: str):
        self.size, self.device, self.closed = size, device, False
        self.processes: dict[tuple[int, Path], subprocess.Popen] = {}
        self.waiters, self.free = ThreadPoolExecutor(size), queue.Queue[int]()
        for slot in range(size):
            self.free.put(slot)

    def close(self) -> None:
        """Runs that are under way save first. They do the same if this process is killed."""
        self.closed = True
        for process in list(self.processes.values()):
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]
        self.waiters.shutdown(cancel_futures=True)
        for process in self.processes.values():
            process.terminate()
            process.wait()

    def run(self, tasks: list[Task], on_step: Callable[[], object] = lambda: None) -> list[Any]:
        """Every task's result. If some fail, the others still finish."""
        if self.size == 1 and all(task.checkout == ROOT for task in tasks):
            answers = [self._in_this_process(task, on_step) for task in tasks]
        else:
            # The tasks of a last round that does not fill the pool share all the cores.
            rest = len(tasks) % self.size
            sharing = [self.size] * (len(tasks) - rest) + [rest] * rest
            threads = [max(1, cores() // number) for number in sharing]
            answers = list(self.waiters.map(self._in_a_slot, tasks, threads, repeat(on_step)))
        pairs = zip(tasks, answers, strict=True)
        if errors := [
            f"{task.name}: {answer['error']}" for task, answer in pairs if "error" in answer
        ]:
            raise UserError(few(errors, 1))
        return [answer["done"] for answer in answers]

    def _in_this_process(self, task: Task, on_step: Callable[[], object]) -> dict[str, Any]:
        try:
            return {"done": worker.serve(train, task.request, lambda step: on_step(), task.model)}
        except (UserError, OSError) as error:
            return {"error": error}

    def _in_a_slot(self, task: Task, threads: int, on_step: Callable[[], object]) -> dict[str, Any]:
        place = self.free.get(), task.checkout
        try:
            with suppress(OSError, ValueError):  # Its pipe is broken or closed.
                if not self.closed and place not in self.processes:
                    self.processes[place] = self._start(*place)
                if (process := self.processes.get(place)) and process.stdout and not self.closed:
                    print(
                        json.dumps(task.request | {"threads": threads}),
                        file=process.stdin,
                        flush=True,
                    )
                    for answer in map(json.loads, process.stdout):
                        if "step" not in answer:
                            return answer
                        on_step()
                    self.processes.pop(place).wait()  # The next task gets a new one.
            return {"error": "its process has ended; any error of that is above"}
        finally:
            self.free.put(place[0])

    def _start(self, slot: int, checkout: Path) -> subprocess.Popen:
        environment = {"OMP_NUM_THREADS": str(max(1, cores() // self.size))}
        if self.device == "cuda":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else range(torch.cuda.device_count())
            environment["CUDA_VISIBLE_DEVICES"] = str(gpus[slot % len(gpus)])
        command, pipe = (
            [sys.executable, "-B", "-P", worker.__file__, str(checkout)],
            subprocess.PIPE,
        )
        # In a session of its own, Ctrl-C reaches it only through `close`.
        return subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            env=os.environ | environment,
            text=True,
            start_new_session=True,
        )
