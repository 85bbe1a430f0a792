"""The processes of one launch: their shares of a batch, and how they agree to go on or to fail."""

import atexit
import math
import os
import pickle
import random
import sys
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
from torch import Tensor, nn

from common.messages import UserError, listed
from model import Llama
from runtime import checks
from runtime.machine import to_device, tune_process

T = TypeVar("T")
LAUNCHER = os.getppid()
CONNECT_TIMEOUT, STEP_TIMEOUT = timedelta(seconds=60), timedelta(minutes=30)
SETUP_TIMEOUT = timedelta(days=7)  # Preparing data takes as long as it takes.


@cache
def side_groups() -> dict[str, Any]:
    """Process groups for steps and for setup, on the CPU so that asking never waits for a GPU."""
    # Not after an error: NCCL would wait there for the other processes, and they for this one.
    atexit.register(lambda: hasattr(sys, "last_value") or dist.destroy_process_group())
    # NCCL connects only when it is first used, so the others may not even have started yet.
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    store.set(f"started {dist.get_rank()}", "")
    store.wait([f"started {rank}" for rank in range(dist.get_world_size())], STEP_TIMEOUT)
    # gloo waits out its whole timeout for a host that it cannot reach, so a short one finds out.
    timeouts = {"connect": CONNECT_TIMEOUT, "step": STEP_TIMEOUT, "setup": SETUP_TIMEOUT}
    return {name: dist.new_group(backend="gloo", timeout=t) for name, t in timeouts.items()}


class Job:
    """This process and any others of its launch, and how they agree to go on or to fail."""

    def __init__(self, device: str, precision: str):
        from accelerate import Accelerator, InitProcessGroupKwargs
        from accelerate.state import AcceleratorState

        tune_process(device)
        self.started = time.monotonic()
        lacks_nccl = device == "cuda" and not dist.is_nccl_available()
        needs_gloo = lacks_nccl and "LOCAL_RANK" in os.environ
        group = InitProcessGroupKwargs(backend="gloo" if needs_gloo else None, timeout=STEP_TIMEOUT)
        AcceleratorState._reset_state(True)  # Or a process's first run fixes the device of all.
        try:
            mixed, cpu = precision.replace("fp32", "no"), device == "cpu"
            self.accelerator = Accelerator(
                cpu=cpu, mixed_precision=mixed, dynamo_backend="no", kwargs_handlers=[group]
            )
            self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
            self.groups = side_groups() if self.size > 1 else {}
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            raise UserError(
                "the processes cannot reach each other; on each machine, set GLOO_SOCKET_IFNAME to "
                f"the interface that leads to the others: {listed(psutil.net_if_addrs())}"
            ) from error
        self.device: torch.device = self.accelerator.device
        # Asked for several processes without --multi_gpu, accelerate starts one and sets these.
        alone = {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys() and self.size == 1
        if int(os.environ.get("WORLD_SIZE", 0 if alone else 1)) != self.size:
            raise UserError(
                "the launcher was asked for several processes but they did not form one job; "
                "use torchrun or accelerate launch --multi_gpu, with --device cuda or cpu"
            )
        if self.accelerator.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UserError("only data parallel is supported: turn FSDP and DeepSpeed off")
        if self.device.type != device:
            raise UserError(f"accelerate put the run on {self.device.type}, not on {device}")

    def wrap(self, model: Llama, optimizer: Any) -> tuple[Any, Any]:
        """Add mixed precision, fp16's loss scaling and, with several processes, DDP."""
        from accelerate import DistributedDataParallelKwargs

        # Any other model may leave a parameter out of a step, or change its buffers.
        other = self.size > 1 and not checks.is_llama(model)
        options = {"find_unused_parameters": other, "broadcast_buffers": other}
        # torch.compile cuts the model at each bucket, so larger ones let it fuse more.
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(
            **options, bucket_cap_mb=100, gradient_as_bucket_view=True
        )
        warnings.filterwarnings("ignore", ".*broadcast_buffers")  # accelerate lacks its new name.
        self.wrapped = self.accelerator.prepare_model(model)
        return self.wrapped, self.accelerator.prepare_optimizer(optimizer, device_placement=False)

    def has_lost_its_launcher(self) -> bool:
        """One that is killed outright cannot end its processes."""
        return "TORCHELASTIC_RUN_ID" in os.environ and os.getppid() != LAUNCHER

    def own_rows(self, batch_size: int) -> slice:
        """The sequences of each batch that this process trains on."""
        each = batch_size // self.size
        return slice(self.rank * each, (self.rank + 1) * each)

    def micro_batches(
        self, batch: np.ndarray, rows: int, step: int, seed: int
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        """This process's sequences, `rows` at a time: the inputs, the targets, and their share of
        the loss. Only the last one's backward pass averages the gradients over the processes."""
        is_scored, each = batch[1] >= 0, len(batch[1])
        scored_by_each = self.sum(int(is_scored.sum())) / self.size
        for first in range(0, each, rows):
            inputs, targets = to_device(batch[:, first : first + rows].copy(), self.device)
            share = float(is_scored[first : first + rows].sum() / scored_by_each)
            # Dropout follows from the seed too, which leaves no random state to save.
            row = ((step - 1) * self.size + self.rank) * each + first
            number = random.Random(f"dropout {seed} {row}").getrandbits(32)
            if self.device.type == "cpu":  # Seeding every kind of device takes a millisecond.
                torch.default_generator.manual_seed(number)
            else:
                torch.manual_seed(number)
            if first + rows < each:
                with self.accelerator.no_sync(self.wrapped):
                    yield inputs, targets, share
            else:
                yield inputs, targets, share

    def scale_for_fp16(self, loss: Tensor) -> Tensor:
        """In fp16 small gradients would round to zero, so the loss is scaled up, and clipping
        scales the gradients back. In any other precision this does nothing."""
        if self.accelerator.scaler:
            return self.accelerator.scaler.scale(loss)
        return loss

    def clip_gradient(self, model: nn.Module, longest: float) -> Tensor:
        """torch's clip_grad_norm_, which returns the norm. A `longest` of 0 is no limit."""
        return self.accelerator.clip_grad_norm_(model.parameters(), longest or math.inf)

    def gather(self, value: T) -> list[T]:
        """Every process's value, however long the others take to get here."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.groups["setup"])
        return values

    def sum(self, value: Any) -> Any:
        """A number, or an array of them, added up over the processes."""
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total, group=self.groups["step"])
        return total.numpy() if total.ndim else total.item()

    @contextmanager
    def together(self) -> Iterator[None]:
        """All processes leave this block at once, and all fail if one does."""
        try:
            yield
        except (UserError, OSError) as error:
            self.gather(str(error))
            raise
        if problems := [problem for problem in self.gather("") if problem]:
            raise UserError(problems[0])

    def ask_first(self, question: Callable[[], T]) -> T:
        """Call a function in the first process only, and give all of them its answer."""
        answer: Any = None
        with self.together():
            if self.rank == 0:
                answer = question()
        return self.gather(answer)[0]

    def ask_each_machine(self, question: Callable[[], T]) -> T:
        """Call a function in each machine's first process, and give the others there its answer."""
        if self.size == 1:
            return question()
        packed, first = b"", self.rank - self.accelerator.local_process_index
        with self.together():
            if self.rank == first:
                packed = pickle.dumps(question())
        # Only this machine's answer is unpacked, since another's may name files that are not here.
        return pickle.loads(self.gather(packed)[first])
