"""The processes of one training job, and how they agree to go on, stop or fail."""

import atexit
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from data.messages import UserError

T = TypeVar("T")

STEP_TIMEOUT = timedelta(minutes=30)
_CONNECT_TIMEOUT = timedelta(seconds=60)
SETUP_TIMEOUT = timedelta(days=7)  # preparing data takes as long as it takes


@cache
def side_groups() -> tuple[Any, Any]:
    """Process groups for steps and for setup, on the CPU so that asking never waits for a GPU."""
    # Not after an error: NCCL would wait there for the other processes, and they for this one.
    atexit.register(lambda: hasattr(sys, "last_value") or dist.destroy_process_group())
    # NCCL connects only when it is first used, so the others may not even have started yet.
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    store.set(f"started {dist.get_rank()}", "")
    store.wait([f"started {rank}" for rank in range(dist.get_world_size())], STEP_TIMEOUT)
    # gloo waits out its whole timeout for a host that it cannot reach, so a short one finds out.
    dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
    steps, setup = (
        dist.new_group(backend="gloo", timeout=t) for t in (STEP_TIMEOUT, SETUP_TIMEOUT)
    )
    return steps, setup


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":  # From pinned memory, the copy makes nothing wait.
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(array).to(device)


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise UserError(
            "the processes cannot reach each other through gloo; on each machine, set "
            f"GLOO_SOCKET_IFNAME to the interface that leads to the others (here one of "
            f"{', '.join(psutil.net_if_addrs())}): {str(error).splitlines()[0]}"
        ) from error


class Job:
    @_connecting()
    def __init__(self, device: str, precision: str):
        from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
        from accelerate.state import AcceleratorState

        self.started = time.monotonic()
        # Windows has no NCCL.
        backend = "gloo" if device == "cuda" and not dist.is_nccl_available() else None
        AcceleratorState._reset_state(True)  # else a process's first run fixes the device of all
        self.accelerator = Accelerator(
            cpu=device == "cpu",
            mixed_precision="no" if precision == "fp32" else precision,
            dynamo_backend="no",
            kwargs_handlers=[InitProcessGroupKwargs(backend=backend, timeout=STEP_TIMEOUT)],
        )
        # RoPE's table needs no sending. The newer name of this option is unknown to accelerate.
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(broadcast_buffers=False)
        warnings.filterwarnings("ignore", ".*broadcast_buffers")
        self.device: torch.device = self.accelerator.device
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.signal = 0
        self.check_launch()
        if self.device.type != device:
            raise UserError(
                f"accelerate put the run on {self.device.type}, not {device}; check its launch "
                f"flags and ACCELERATE_ variables, or give --device {self.device.type}"
            )
        if self.size > 1:
            self.step_group, self.setup_group = side_groups()

    def check_launch(self) -> None:
        # Asked for several processes without --multi_gpu, accelerate starts one and sets these.
        alone = {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys() and self.size == 1
        if int(os.environ.get("WORLD_SIZE", 0 if alone else 1)) != self.size:
            raise UserError(
                "the launcher was asked for several processes but they did not form one job; "
                "use torchrun or accelerate launch --multi_gpu, with --device cuda or cpu"
            )
        if self.accelerator.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UserError("only data parallel is supported: turn FSDP and DeepSpeed off")

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self.device)

    def expect_unused_parameters(self, expected: bool) -> None:
        """DDP fails on a parameter that a step leaves out, unless it looks for them each step."""
        self.accelerator.ddp_handler.find_unused_parameters = expected

    def gather(self, value: T) -> list[T]:
        """Every process's value, however long the others take to get here."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.setup_group)
        return values

    def sum(self, value: float) -> float:
        if self.size == 1:
            return value
        total = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(total, group=self.step_group)
        return total.item()

    @contextmanager
    def together(self) -> Iterator[None]:
        """All processes leave this block at once, and all fail if one does."""
        try:
            yield
        except (UserError, OSError) as error:
            self.gather(str(error))
            raise
        for problem in filter(None, self.gather("")):
            raise UserError(problem)

    def ask_first(self, question: Callable[[], T]) -> T:
        """Call a function in the first process only, and give all of them its answer."""
        with self.together():
            answer = [question()] if self.rank == 0 else []
        return self.gather(answer)[0][0]

    def deal(self, work: Callable[..., T], tasks: list[tuple]) -> list[T]:
        """Deal the tasks out among the processes, and give each of them all the results."""
        with self.together():
            ours = [work(*task) for task in tasks[self.rank :: self.size]]
        everyones = self.gather(ours)
        return [everyones[n % self.size][n // self.size] for n in range(len(tasks))]

    def should_stop(self) -> bool:
        return self.sum(self.signal) > 0

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Let Ctrl-C, SIGTERM and SIGHUP wait for `should_stop`. A second Ctrl-C leaves at once."""

        def remember(number: int, frame: object) -> None:
            self.signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)

        numbers = [signal.SIGINT, signal.SIGTERM]
        # A terminal that closes sends SIGHUP, unless nohup has it ignored. Windows has none.
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            numbers.append(signal.SIGHUP)
        in_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, remember) for number in numbers if in_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
