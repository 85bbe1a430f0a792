"""The machine: what `auto` means on it, what fits its memory, and the processes of one job."""

import os

# A CPU thread that waits for the others spins this often before it sleeps. With torch's default,
# one busy program beside it leaves training a fifth of its speed. torch reads it once, on import.
if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
    os.environ["GOMP_SPINCOUNT"] = "2000"
    import torch

    del os.environ["GOMP_SPINCOUNT"]

import atexit
import ctypes
import platform
import random
import re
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

from configs.settings import Settings, divisors
from data.files import CGROUP, cores
from data.messages import UserError, listed, note, note_once
from model import ModelConfig

T = TypeVar("T")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Dense bf16 TFLOP/s, from the makers' data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
CONNECT_TIMEOUT, STEP_TIMEOUT = timedelta(seconds=60), timedelta(minutes=30)
SETUP_TIMEOUT = timedelta(days=7)  # Preparing data takes as long as it takes.


def devices() -> list[str]:
    """The kinds of device that are here, the best first."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    return [device for device in found if found[device]]


def _why_cuda_fails() -> str:
    """PyPI's torch needs driver 580 and a Turing GPU or later, and hardly says so."""
    if not torch.cuda.device_count():  # This asks the driver, and works with an old one too.
        return ""
    if not torch.cuda.is_available():
        return f"torch is built for CUDA {torch.version.cuda}, which the GPU's driver cannot start"
    major, minor = torch.cuda.get_device_capability()
    built = map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
    too_old = 10 * major + minor < min(built, default=0) and not torch.version.hip
    return f"torch has no kernels for the {torch.cuda.get_device_name()}" if too_old else ""


def choose_device(asked: str) -> Any:
    if asked in ("auto", "cuda") and (problem := _why_cuda_fails()):
        advice = f"{problem}; install a build that suits it from https://pytorch.org"
        if asked == "cuda" or torch.cuda.is_available():
            raise UserError(f"{advice}, or use --device cpu")
        note_once(f"warning: this runs on the CPU, since {advice}")
    if asked not in ("auto", *devices()):
        raise UserError(f"torch finds no {asked} device here; use --device auto")
    device = devices()[0] if asked == "auto" else asked
    if device == "mps" and torch.__version__ < "2.13":
        raise UserError("on MPS, results are wrong before torch 2.13; upgrade, or use --device cpu")
    return device


def choose_precision(asked: str, device: str) -> Any:
    if asked == "auto" and device == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if asked == "auto":  # oneDNN also offers bf16 where it emulates that, more slowly than fp32.
        native = platform.machine() == "aarch64" or torch.cpu._is_avx512_bf16_supported()
        native = native and device == "cpu" and torch.backends.mkldnn.is_available()
        return "bf16" if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else "fp32"
    if asked == "fp16" and device == "cpu":
        raise UserError("--precision fp16 needs a GPU; on a CPU use bf16 or fp32")
    return asked


def choose_compile(settings: Settings, flops_per_token: int) -> Any:
    # Compiling takes up to a minute, so it is for runs of about five minutes and more.
    flops = flops_per_token * settings.tokens
    repays = {"cpu": flops > 1e14, "cuda": flops > 1e16 or settings.steps >= 10_000, "mps": False}
    if settings.compile == "off" or (settings.compile == "auto" and not repays[settings.device]):
        return "off"
    try:  # A missing compiler shows only when compiled code first runs.
        torch.compile(lambda x: x + 1)(torch.ones(8, device=settings.device))
    except RuntimeError as error:
        problem = f"torch.compile does not work here ({str(error).strip().splitlines()[0]})"
        if settings.compile == "on":
            needs = "Triton and a C compiler" if settings.device == "cuda" else "a C++ compiler"
            raise UserError(f"{problem}; install {needs} or use --compile off") from error
        note(f"{problem}, so training is eager")
        return "off"
    torch.compiler.reset()  # Earlier runs in this process must not use up its cache.
    return "on"


def autocast(device: str, precision: str) -> torch.autocast:
    return torch.autocast(device, DTYPES[precision], enabled=precision != "fp32")


def tune_process(device: str) -> None:
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the system, and every step then faults them in again.
        # Keeping them makes a CPU step about 1.5 times as fast.
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        if mallopt(mmap_max, 0):
            mallopt(trim_threshold, 2**31 - 1)
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(min(cores(), torch.get_num_threads()))  # torch sees no quota.
    if device == "cuda":
        torch.backends.cuda.matmul.fp32_precision = "tf32"  # for what autocast leaves in fp32
    # Compiled CPU code would add up the embedding's gradient in whatever order threads finish.
    torch.use_deterministic_algorithms(device == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def peak_flops(device: str) -> float | None:
    name = torch.cuda.get_device_name() if device == "cuda" else ""
    peaks = (1e12 * peak for card, peak in PEAKS.items() if re.search(rf"{card}\b", name))
    return next(peaks, None)


def memory_size(device: str) -> int:
    """The bytes that one process has to itself."""
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()  # free, or ours already
    size, container = psutil.virtual_memory().total, CGROUP / "memory.max"
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        size = min(size, int(limit))
    return size // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _has_flash_attention(precision: str) -> bool:
    """It alone takes heads of any size. Windows lacks it, and so do cards before Ampere."""
    is_built = torch.backends.cuda.is_flash_attention_available() and torch.cuda.is_available()
    return is_built and precision != "fp32" and torch.cuda.get_device_capability() >= (8, 0)


def memory_needed(settings: Settings, config: ModelConfig, processes: int = 1) -> tuple[int, int]:
    """Estimated bytes for the weights, gradients and optimizer, and for each sequence."""
    activation = 4 if settings.precision == "fp32" else 2
    layer = 16 * config.dim + activation * (8 * config.dim + (2 + 2 * config.gated) * config.width)
    scored = config.vocab_size
    if settings.negatives:  # A sampled softmax scores the batch's targets and those.
        scored = min(scored, settings.batch_size * settings.context + settings.negatives)
    buckets = 4 if processes > 1 else 0  # DDP's own copy of the gradients
    on_gpu = settings.device == "cuda"
    if on_gpu and config.head_dim % 8 and not _has_flash_attention(settings.precision):
        layer += 12 * config.heads * settings.context  # torch's last kernel stores the scores.
    # A GPU evaluates as many sequences at a time as it trains, over the whole vocabulary.
    token = max(config.layers * layer + 14 * scored, on_gpu * 10 * config.vocab_size)
    return (18 + buckets) * config.parameters, token * settings.context


def check_fit(needed: int, device: str, advice: str) -> None:
    if needed > (size := memory_size(device)):
        raise UserError(
            f"this needs about {needed / 1e9:,.2f} GB of memory and a process has "
            f"{size / 1e9:,.2f} GB on the {device}; {advice}"
        )


def micro_batch_size(
    settings: Settings, config: ModelConfig, processes: int, check: bool = True
) -> int:
    """The sequences that each process takes at a time. `check` refuses what cannot fit."""
    share, rest = divmod(settings.batch_size, processes)
    if rest:
        raise UserError(
            f"--batch-size {settings.batch_size} does not divide among {processes} processes; "
            f"it can be {listed(n * processes for n in (share, share + 1) if n)}"
        )
    fixed, each = memory_needed(settings, config, processes)
    room = (memory_size(settings.device) - fixed) // 2
    if settings.device != "cuda":  # More is no faster. With dropout, stored runs took up to 1 GB.
        room = min(room, 10**9 if settings.dropout else 5 * 10**8)
    fitting = max(n for n in divisors(share) if n == 1 or n * each <= room)
    if share % (rows := min(share, settings.micro_batch_size or fitting)):
        raise UserError(
            f"--micro-batch-size {rows} does not divide a process's {share} sequences of the "
            f"batch; it can be {listed(divisors(share))}"
        )
    if check:
        check_fit(fixed + each, settings.device, "lower --dim, --layers or --context")
    if check and settings.device != "cuda":  # A GPU says when it runs out. The system kills.
        check_fit(fixed + rows * each, settings.device, "lower --micro-batch-size")
    return rows


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cuda":  # From pinned memory, the copy makes nothing wait.
        return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)
    return torch.from_numpy(array).to(device)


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

    def wrap(
        self, model: nn.Module, optimizer: Any, is_llama: Callable[[], bool]
    ) -> tuple[Any, Any]:
        """Add mixed precision, fp16's loss scaling and, with several processes, DDP."""
        from accelerate import DistributedDataParallelKwargs

        # Any other model may leave a parameter out of a step, or change its buffers.
        other = self.size > 1 and not is_llama()
        options = {"find_unused_parameters": other, "broadcast_buffers": other}
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(**options)
        warnings.filterwarnings("ignore", ".*broadcast_buffers")  # accelerate lacks its new name.
        wrapped = self.accelerator.prepare_model(model)
        return wrapped, self.accelerator.prepare_optimizer(optimizer, device_placement=False)

    def micro_batches(
        self, batch: np.ndarray, rows: int, step: int, seed: int
    ) -> Iterator[tuple[Tensor, Tensor, float, bool]]:
        """This process's part of a batch, `rows` at a time: the inputs, the targets, their weight
        in the step's loss, and whether they are the last."""
        is_scored, each = batch[1] >= 0, len(batch[1]) // self.size
        end = (self.rank + 1) * each
        for first in range(end - each, end, rows):
            inputs, targets = to_device(batch[:, first : first + rows].copy(), self.device)
            weight = is_scored[first : first + rows].sum() / (is_scored.sum() / self.size)
            # Dropout follows from the seed too, which leaves no random state to save.
            row = (step - 1) * len(batch[1]) + first
            torch.manual_seed(random.Random(f"dropout {seed} {row}").getrandbits(32))
            yield inputs, targets, float(weight), first + rows == end

    def gather(self, value: T) -> list[T]:
        """Every process's value, however long the others take to get here."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.groups["setup"])
        return values

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(total, group=self.groups["step"])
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
